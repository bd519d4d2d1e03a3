"""A job's operators, wired together. Like them it does no I/O and reads no clock."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple
from urllib.parse import unquote

from streamjoin.data.batch import Batch, Rejects
from streamjoin.operators.base import Operator, Output, Setup, State, Stateful, Trials
from streamjoin.operators.corrections.base import PREFIX, Correcting, Remembering
from streamjoin.operators.corrections.build import build
from streamjoin.operators.corrections.ledger import FinalRows
from streamjoin.operators.corrections.rows import only
from streamjoin.operators.projection import Projection
from streamjoin.operators.window.folding import folding
from streamjoin.plan.corrections import LEDGER_OF, Ledger
from streamjoin.plan.events import Events
from streamjoin.plan.nodes import Node
from streamjoin.plan.plan import Plan, is_table
from streamjoin.plan.rowwise import event_time_column
from streamjoin.plan.updating import Updating
from streamjoin.runtime.column_check import ColumnCheck, present
from streamjoin.runtime.horizon import HORIZON, Horizon
from streamjoin.runtime.input_times import LATEST_OF, InputTimes
from streamjoin.runtime.netting import Netting
from streamjoin.runtime.renewal import Renewal
from streamjoin.runtime.routing import Router, Sent
from streamjoin.runtime.traffic import Traffic
from streamjoin.state.budget import Budget
from streamjoin.state.store import StateStore
from streamjoin.windows.durations import END, START

# The prefix of sources' own watermarks, which travel in one dict with those of edges.
OF_SOURCE = "(source) "


@dataclass(frozen=True)
class Result:
    output: str
    batch: Batch
    # Among how many partitions rows of these times are placed, though its topic may have more.
    partitions: int | None = None


@dataclass(frozen=True)
class Rejected:
    operator: str
    rejects: Rejects


class Watermarks(NamedTuple):
    job: int
    # Those of edges in a step, and of operators in a snapshot.
    named: Mapping[str, int] = {}

    def stored(self) -> dict[str, int]:
        return {"": self.job, **self.named}

    @staticmethod
    def of(stored: Mapping[str, int]) -> "Watermarks":
        return Watermarks(stored[""], {name: at for name, at in stored.items() if name})


Emitted = Result | Rejected | Sent


class Graph:
    def __init__(
        self,
        job: Plan,
        budget: Budget | None = None,
        *,
        index: int = 0,
        tasks: int = 1,
        bounded: bool = False,
        history_bytes: float = 1e9,
    ) -> None:
        """Among several `tasks`, edges into state that is placed elsewhere are cut."""
        shared, self.router = tasks > 1, Router(index, tasks)
        self.plan, self.names, self._consumers = job, job.names, job.consumers
        self._outputs = {
            node: [n for n, end in job.outputs.items() if end is node] for node in self.names
        }
        self.edges = job.edges if shared else {}
        self.cut = job.exchanged if shared else {}
        # Rows that are to be held or sent first lose the columns that only other steps want.
        self._projections = {
            (node, port): Projection(node.demand(port, job.demands[node]))
            for node, port in job.edges.values()
            if node.holds_rows
            or (node, port) in self.cut
            or (node in job.corrected and node.kind != "rollup")
        }
        # These edges take the lowest watermark of all tasks, even if no rows cross tasks on them.
        # So all tasks' copies of an operator stand at one watermark, and their states can be
        # redistributed.
        self._agreed = {
            (node, port): edge
            for edge, (node, port) in self.edges.items()
            if _follows_state(node.inputs[port])
        }
        self.operators: dict[Node, Operator] = {}
        # How far each node's input may trail the job's watermark.
        self._trail: dict[Node, int] = {}
        self.stores = {name: StateStore(budget) for n, name in self.names.items() if n.stateful}
        self._setups: dict[Node, Setup] = {}
        self._history_bytes, self.trials = history_bytes, Trials()
        self._build(job, bounded=bounded, is_first=not index)
        self._foldings = {
            node: folding(node, self._setups[node])
            for node, port in self.cut
            # A retraction must find its row.
            if node.inputs[port] not in job.retracting
        }
        self.horizon = Horizon(job, self.operators, history_bytes, shared=shared)
        self.renewal = Renewal(job, self.horizon.steps)
        self._input_times = InputTimes(job)
        self._nettings = {name: Netting() for name in job.outputs}
        self.stateful = {
            self.names[n]: op for n, op in self.operators.items() if isinstance(op, Stateful)
        }
        self.column_checks = {
            node: ColumnCheck(
                node.source.name if node.source else f"the result of {self.names[node]}", columns
            )
            for node, columns in job.required.items()
        }
        self.watermark = START
        # The sources' own watermarks, in a job where they differ in lateness.
        self.of_sources: dict[str, int] = {}
        self.traffic = Traffic()
        self.rows_kept = 0
        self._ended: set[Node] = set()

    def _build(self, job: Plan, *, bounded: bool, is_first: bool) -> None:
        watched, lags = job.upstream_of(lambda node: node.stateful), dict.fromkeys(self.names, 0)
        for node in (node for node in self.names if not node.source):
            setup = self._setups[node] = Setup(
                job.timezone,
                tuple(job.order_widths[each] for each in node.inputs),
                tuple(each.schema for each in node.inputs),
                job.key_text,
                time_column=event_time_column(node.inputs[0]),
                ranked=node in job.ranked,
                watched=node in watched,
                rolled_up=any(consumer.kind == "rollup" for consumer, _ in self._consumers[node]),
                late_gaps=node in job.late_gaps,
                is_first=is_first,
                bounded=bounded,
                since=job.added.get(self.names[node], START),
                parts_since=job.added_parts.get(self.names[node], {}),
                trials=self.trials,
                state=self.stores.get(self.names[node]) or StateStore(),
            )
            operator = build(node, setup, job, self._history_bytes, self.operators)
            self.operators[node] = operator
            self._trail[node] = max(lags[each] for each in node.inputs)
            lags[node] = self._trail[node] + (0 if setup.late_gaps else operator.lag)

    def another(self, node: Node, store: StateStore) -> Stateful:
        """A new operator for a stateful step."""
        setup = replace(self._setups[node], state=store, trials=None)
        made = build(node, setup, self.plan, self._history_bytes, self.operators)
        assert isinstance(made, Stateful)
        return made

    def install(self, node: Node, operator: Stateful, store: StateStore) -> None:
        """In place of a step's own, whose state it has taken over."""
        self.operators[node] = self.stateful[self.names[node]] = operator
        self.stores[self.names[node]] = store
        if isinstance(operator, Remembering):
            self.horizon.steps[node] = operator
        for port in (port for port, each in enumerate(node.inputs) if each in self._ended):
            self.operators[node].input_ended(port)

    def push(self, node: Node, batch: Batch) -> Iterator[Emitted]:
        """Send a node's rows on to all that take them."""
        if (check := self.column_checks.get(node)) and check.missing:
            # An empty input has the declared columns, which says nothing of its others.
            declared = node.source.columns if node.source and not len(batch) else ()
            seen = (name for name in batch.rows.columns if name not in declared)
            check.see(seen, present(batch.rows, check.missing), len(batch))
        self.traffic.leaves(node, batch)
        self._input_times.see(node, batch)
        for name in self._outputs[node]:
            own = yield from self._since_edit(name, batch)
            yield from self._results(name, self._nettings[name].add(own))
        for consumer, port in self._consumers[node]:
            if batch.early and consumer.stateful:
                if isinstance(consumer, Ledger) and not consumer.holds:
                    yield from self.push(consumer, batch)
                continue
            own = batch
            if isinstance(consumer, Ledger) and self._outputs[consumer]:
                own = yield from self._since_edit(self._outputs[consumer][0], batch)
            if projection := self._projections.get((consumer, port)):
                own = replace(own, rows=projection.pruned(own.rows))
            if (consumer, port) in self.cut:
                yield from self._exchange(consumer, port, own)
            else:
                yield from self.feed(consumer, port, own)

    def _exchange(self, node: Node, port: int, batch: Batch) -> Iterator[Emitted]:
        own, sent = self.router.route(self.cut[node, port], batch, by_key=node.needs == "key")
        if sent and (fold := self._foldings.get(node)) and not batch.corrects:
            # The receiver's watermark will be no later than what this task has told it.
            is_agreed = (node, port) in self._agreed
            told = self._passed(node.inputs[port], node) if is_agreed else self.router.promised
            watermark = max(told, self.operators[node].watermark)
            sent = replace(sent, fold=lambda rows: fold(rows, watermark))
        if sent:
            yield sent
        if own:
            yield from self.feed(node, port, own)

    def _results(self, output: str, batches: Iterator[Batch]) -> Iterator[Result]:
        counts = self.plan.partitions.get(output, ())
        for batch in batches:
            for (_, count), (until, _) in pairwise(counts):
                if (old := batch.time < until).any():
                    yield Result(output, only(batch, old), count)
                    batch = only(batch, ~old)
            yield Result(output, batch, counts[-1][1] if counts else None)

    def _since_edit(self, output: str, batch: Batch) -> Generator[Rejected, None, Batch]:
        """Reject corrections of results from before an edit, which had another form."""
        if not batch.corrects or not (old := batch.time < self.renewal.since[output]).any():
            return batch
        reason = "late: a retraction" if batch.retracts else "late"
        yield from (Rejected(output, each) for each in batch.rejected({reason: old}))
        return only(batch, ~old)

    def receive(self, edge: str, batch: Batch) -> Iterator[Emitted]:
        """Rows from another task, which may have been sent before the job was edited."""
        if edge in self.edges:
            node, port = self.edges[edge]
            takes = node in self.horizon.steps or isinstance(node, Events | Updating)
            if takes or not batch.retracts:
                width = self.plan.order_widths[node.inputs[port]]
                yield from self.feed(node, port, batch.with_order_width(width))
        elif edge.startswith(LEDGER_OF) and not batch.retracts:
            output = unquote(edge[len(LEDGER_OF) : -2])
            yield from [Result(output, batch)] if output in self.plan.outputs else []

    def feed(self, node: Node, port: int, batch: Batch) -> Iterator[Emitted]:
        self.traffic.enters(node, port, batch)
        self.rows_kept += len(batch) if node.stateful else 0
        operator, corrects = self.operators[node], batch.corrects
        if corrects and not isinstance(operator, Correcting):
            # It may hold the rows, and emit them in their time.
            batch = replace(batch, corrects=False)
        output = operator.process(port, batch)
        if batch.retracts and not node.stateful:
            # A row that this step rejects was rejected when it first came.
            output = (replace(each, retracts=True) for each in output if isinstance(each, Batch))
        if corrects and not isinstance(node, Ledger):
            output = (replace(e, corrects=True) if isinstance(e, Batch) else e for e in output)
        yield from self._route(node, output)
        self._fit(node)

    def _fit(self, node: Node) -> None:
        if operator := self.stateful.get(self.names[node]):
            self.stores[self.names[node]].fit(operator)

    def _route(self, node: Node, output: Output) -> Iterator[Emitted]:
        for each in output:
            if isinstance(each, Batch):
                yield from self.push(node, each)
            else:
                yield Rejected(self.names[node], each)

    def advance(self, watermark: int, edges: Mapping[str, int] = {}) -> Iterator[Emitted]:
        """Move every operator to the watermark.

        `edges` has the lowest `sent_watermarks` of all tasks.
        """
        self.watermark = watermark
        self.of_sources = {name: at for name, at in edges.items() if name.startswith(OF_SOURCE)}
        self.horizon.agree(edges)
        self._input_times.agree(edges)
        remote = {port: edges.get(edge, START) for port, edge in self._agreed.items()}
        for node, operator in self.operators.items():
            passed = [
                min(remote.get((node, port), END), self._passed(each, node))
                for port, each in enumerate(node.inputs)
                if not is_table(each)
            ]
            reached = max(min(passed), operator.watermark)
            operator.input_reached(self._input_times.of(node))
            yield from self._route(node, operator.advance(reached))
            if isinstance(operator, Remembering):
                yield from self._route(node, operator.settle(self.horizon.floors(node, watermark)))
            if isinstance(operator, Stateful):
                operator.tidy()
                self._fit(node)
        for name, netting in self._nettings.items():
            yield from self._results(name, netting.flush())
        for check in self.column_checks.values() if self.ended else ():
            check.conclude()

    def end(self, source: Node) -> None:
        """A source has no more rows, in any task. Nor have the steps that only pass those on."""
        self._ended.add(source)
        for node, operator in self.operators.items():
            ports = [port for port, each in enumerate(node.inputs) if each in self._ended]
            for port in ports:
                operator.input_ended(port)
            if len(ports) == len(node.inputs) and not node.stateful:
                self._ended.add(node)

    def release(self) -> Iterator[Emitted]:
        """The results that are held until they are final, once nothing more will be read."""
        for node in self.plan.outputs.values():
            if isinstance(operator := self.operators.get(node), FinalRows):
                yield from self._route(node, operator.release())

    @property
    def ended(self) -> bool:
        return min([self.watermark, *(each.watermark for each in self.operators.values())]) == END

    def _passed(self, node: Node, consumer: Node) -> int:
        if node not in self.operators:
            return self.watermark_of(node)
        # A rollup takes states, which never wait as the results of empty windows do.
        operator = self.operators[node]
        return operator.watermark if consumer.kind == "rollup" else operator.passed()

    def watermark_of(self, source: Node) -> int:
        return max(self.watermark, self.of_sources.get(OF_SOURCE + self.names[source], START))

    def sent_watermarks(self) -> dict[str, int]:
        """For each edge between tasks, the time before which this task will send no more rows.

        Edges straight from a source are left out, since the job's watermark covers them.
        """
        return (
            self.horizon.proposal(self.watermark)
            | self._input_times.times
            | {
                edge: self._passed(node.inputs[port], node)
                for (node, port), edge in self._agreed.items()
            }
        )

    def tick(self, now: int) -> Iterator[Emitted]:
        for node, operator in self.operators.items():
            # Early results are not repeated in recovery, and the final one is rejected if need be.
            emitted = self._route(node, operator.tick(now))
            yield from (each for each in emitted if not isinstance(each, Rejected))

    def pending(self) -> int:
        """The job's watermark at which all that waits now would be emitted."""
        needed = (
            (operator.pending(), self._trail[node]) for node, operator in self.operators.items()
        )
        return max((min(at + trail, END - 1) for at, trail in needed if at > START), default=START)

    def forget(self, table: Node) -> None:
        """Empty a table, which is about to be loaded again."""
        for consumer, port in self._consumers[table]:
            self.operators[consumer].forget(port)

    def has_stale(self, table: Node) -> bool:
        """Whether a table was stored under another rule, and so must be loaded again."""
        return any(p in self.operators[node].stale_tables() for node, p in self._consumers[table])

    def save(self) -> tuple[Watermarks, dict[str, State]]:
        watermarks = {name: operator.watermark for name, operator in self.stateful.items()}
        states = {name: operator.save() for name, operator in self.stateful.items()}
        watermarks |= {HORIZON: self.horizon.time} | self.renewal.save() | self._input_times.times
        return Watermarks(self.watermark, watermarks | self.of_sources), states

    def restore(self, watermarks: Watermarks, states: Mapping[str, State]) -> None:
        self.watermark = watermarks.job
        self.of_sources = {n: at for n, at in watermarks.named.items() if n.startswith(OF_SOURCE)}
        self.horizon.agree(watermarks.named)
        self._input_times.agree(watermarks.named)
        for name, operator in self.stateful.items():
            operator.watermark = watermarks.named.get(name, watermarks.job)
            # A step that is new starts empty.
            operator.restore(states[name] if name in states else operator.save())
            if name not in states and isinstance(operator, Remembering):
                operator.is_stale = True
        self.renewal.restore(watermarks.named)

    def renew_history(self) -> bool:
        """Once it is restored: drop all that is of no more use. Returns whether there was any."""
        renewed = self.renewal.renew()
        unused = [
            table
            for step, store in self.stores.items()
            for name, table in store.tables.items()
            if table
            and name.startswith(PREFIX)
            and not isinstance(self.stateful[step], Remembering)
        ]
        for table in unused:
            table.clear()
        return renewed or bool(unused)


def lowest(sent: Sequence[Mapping[str, int]]) -> dict[str, int]:
    """Combine all tasks' `sent_watermarks` into the `edges` that `advance` takes."""
    return {
        edge: (max if edge.startswith((HORIZON, LATEST_OF)) else min)(
            each.get(edge, START) for each in sent
        )
        for edge in sent[0]
    }


def _follows_state(node: Node) -> bool:
    """Whether its rows have passed an operator that emits by the watermark."""
    return node.needs != "any" or any(map(_follows_state, node.inputs))
