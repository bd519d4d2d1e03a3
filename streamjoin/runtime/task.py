"""One task of a job: its operators, its feeds, and the steps that move both on.

A step is one fetch and the watermarks that followed it. Given the same steps, a task reaches the
same state and makes the same rows, which is all that recovery needs.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from streamjoin.connectors.base import Fetch
from streamjoin.errors import JobError, RunError
from streamjoin.operators.base import TRIAL_ROWS
from streamjoin.plan.plan import Plan
from streamjoin.runtime.backfill import history_feed
from streamjoin.runtime.binding import Until
from streamjoin.runtime.column_check import DeclaredCheck
from streamjoin.runtime.context import Context
from streamjoin.runtime.coordination import Coordinator
from streamjoin.runtime.decoder import Arrival, Decoder
from streamjoin.runtime.exchange import Received
from streamjoin.runtime.feeds import AnyFeed, ExchangeFeed, InputFeed
from streamjoin.runtime.graph import Emitted, Graph, Rejected, Result, Watermarks
from streamjoin.runtime.journal import Json
from streamjoin.runtime.progress import Summary
from streamjoin.runtime.requests import requests
from streamjoin.runtime.retractions import RetractionFeed
from streamjoin.runtime.sharding import Sharding, default_shards
from streamjoin.runtime.stats import Counts
from streamjoin.runtime.store import Store
from streamjoin.runtime.updates import Updates
from streamjoin.windows.durations import END, START, nanoseconds

# About what an operator takes when it holds nothing.
_EMPTY_BYTES = 20_000


@dataclass
class Step:
    # None if it only moves the watermarks.
    feed: str | None = None
    # For each partition, the positions [start, next).
    ranges: dict[int, tuple[int, int]] = field(default_factory=dict)
    at: int = 0
    watermarks: list[Watermarks] = field(default_factory=list)
    # The rows that came in, that went into state, and that left: as results, for other tasks,
    # or as rejects.
    rows: Counter[str] = field(default_factory=Counter)
    # Of a table's topic: the messages themselves, which the journal keeps beside the step.
    updates: Fetch | None = None

    def stored(self) -> Json:
        watermarks = [each.stored() for each in self.watermarks]
        updates = self.updates and len(self.updates.positions)
        return vars(self) | {"feed": self.feed or "", "watermarks": watermarks, "updates": updates}

    @staticmethod
    def of(stored: Json, kept: Updates) -> "Step":
        ranges = {int(number): (start, end) for number, (start, end) in stored["ranges"].items()}
        watermarks = list(map(Watermarks.of, stored["watermarks"]))
        rows = Counter[str](stored["rows"])
        count = stored.get("updates")
        updates = None if count is None else kept.take(count, ranges, stored["at"])
        return Step(stored["feed"] or None, ranges, stored["at"], watermarks, rows, updates)


class Task:
    def __init__(
        self,
        context: Context,
        plan: Plan,
        index: int = 0,
        count: int = 1,
        store: Store | None = None,
    ) -> None:
        self.context, self.plan, self.store = context, plan, store
        self.index, self.count = index, count
        until = context.binding.until
        self.graph = Graph(
            plan,
            context.budget,
            index=index,
            tasks=count,
            bounded=until is Until.END,
            history_bytes=context.options.correct_budget / count,
        )
        self.sharding = Sharding(self.graph, context.options.shards or default_shards(count))
        self.inputs = list(self._input_feeds())
        self._retractions = list(self._retraction_feeds())
        self.inputs += self._retractions
        self.streams = [feed for feed in self.inputs if not feed.input.is_table]
        # All but the largest input of joins without a window are read first: it is then not held.
        self.in_turn: list[InputFeed] = []
        if until is Until.END and count == 1 and not context.budget.checkpointed:
            whole = (f for f in self.streams if f.node in plan.held_whole and not f.unbounded)
            once = (f for f in whole if sum(each.node is f.node for each in self.streams) == 1)
            self.in_turn += sorted(once, key=lambda feed: feed.source.size())[:-1]
        self.exchange = ExchangeFeed(store, index) if store and count > 1 else None
        self.feeds: dict[str, AnyFeed] = {feed.name: feed for feed in self.inputs}
        if self.exchange:
            self.feeds[self.exchange.name] = self.exchange
        idle = nanoseconds(plan.idle, "idle")
        self.coordinator = Coordinator(self.streams, self.graph, index, count, idle, until)
        self.totals = Counts()
        # Until it has committed a row, a column that does not come is a mistake in the job.
        self.is_new = True
        given = context.options.columns.items()
        self._declared = DeclaredCheck({n: own for n, own in given if isinstance(own, Mapping)})
        # About how many bytes each operator holds.
        self.sizes: dict[str, int] = {}

    def _input_feeds(self) -> Iterator[InputFeed]:
        binding, plan, until = self.context.binding, self.plan, self.context.binding.until
        ahead = nanoseconds(plan.max_ahead, "max_ahead")
        as_text = any(sink.as_text for sink in binding.outputs.values())
        for turn, (name, request) in enumerate(requests(plan, self.context.options).items()):
            bound = binding.inputs[name]
            node = next(node for node, named in plan.names.items() if named == name)
            # No ledger can hold rows without a time, so each must come out as its retraction will.
            alike = node in plan.retracting and not request.declared.time
            decoder = Decoder(
                bound.source, request, bound.check, ahead, as_text=as_text, alike=alike
            )
            # Every task reads all of a table. Streams take turns, in case each has one partition.
            first, stride = (
                (0, 1) if bound.is_table else (self.index - plan.turns.get(name, turn), self.count)
            )
            share = range(first % stride, END, stride)
            reports = not (bound.is_table and self.index)
            yield InputFeed(name, node, bound, decoder, plan, until, share, reports=reports)
            if (past := bound.history) and not self.index:
                decoder = Decoder(past.source, request, past.check, ahead, as_text=as_text)
                name = history_feed(name)
                yield InputFeed(name, node, past, decoder, plan, until, range(1), reports=True)

    def _retraction_feeds(self) -> Iterator[RetractionFeed]:
        binding, feeds = self.context.binding, {feed.name: feed for feed in self.inputs}
        for name, bound in binding.inputs.items():
            if bound.retracts:
                yield RetractionFeed(name, bound, feeds[bound.retracts], self.graph, binding.until)

    def wanted(self, feed: AnyFeed) -> dict[int, tuple[int, int]]:
        sharing = sum(len(each.partitions) for each in self.streams) or 1
        return feed.wanted(END if feed in self.in_turn else self.coordinator.pace(feed), sharing)

    def admit(self, feed: AnyFeed, arrival: Arrival | Received) -> Step:
        """Move the partitions on. This is the only part of a step that runs on the event loop."""
        graph = self.graph
        watermark = (
            graph.watermark_of(feed.node) if isinstance(feed, InputFeed) else graph.watermark
        )
        feed.admit(arrival, watermark)
        self.graph.horizon.read = min((f.read_until() for f in self._retractions), default=END)
        if isinstance(arrival, Received):
            self.coordinator.hear(arrival.summaries)
        marks = arrival.fetch.marks
        ranges = {number: (m.start, m.next) for number, m in marks.items() if m.next > m.start}
        is_update = isinstance(feed, InputFeed) and feed.input.is_table and feed.unbounded
        return Step(
            feed.name, ranges, arrival.fetch.at, updates=arrival.fetch if is_update else None
        )

    def take(self, step: Step, feed: AnyFeed, arrival: Arrival | Received) -> Iterator[Emitted]:
        step.rows["in"] += arrival.rows
        if isinstance(feed, InputFeed) and isinstance(arrival, Arrival) and self.is_new:
            check = feed.input.check
            if check.missing:
                check.see(arrival.columns, arrival.found, arrival.rows)
            self._check_declared(feed, arrival)
        yield from feed.deliver(arrival, self.graph)
        if isinstance(feed, InputFeed) and feed in self.in_turn and feed.finished:
            self.graph.end(feed.node)

    def advance(self, step: Step, own: Summary, now: int) -> Iterator[Emitted]:
        """Move the watermark as far as it may go, given what our partitions now are."""
        if any(feed.loading for feed in self.inputs):
            return
        if own.ended:
            self.conclude()
        self.sharding.split_busy_steps()
        while step.watermarks[-1:] != [reached := self.coordinator.agree(own, now)]:
            step.watermarks.append(reached)
            yield from self.graph.advance(*reached)
        if START < reached.job < END:
            horizon = self.graph.horizon
            held = horizon.length(reached.job)
            self.context.stats.holds(self.plan.horizon, held, by_budget=horizon.is_over_budget)
        if now and reached.job < END:
            yield from self.graph.tick(now)
        if self.coordinator.caught_up and not self.context.binding.resumable:
            yield from self.graph.release()
        self._check_size()

    def counting(self, step: Step, emitted: Iterator[Emitted]) -> Iterator[Emitted]:
        before = self.graph.rows_kept
        for each in emitted:
            if isinstance(each, Rejected):
                step.rows["rejected"] += len(each.rejects)
                if not each.rejects.retracts:
                    self.graph.traffic.rejects(each.operator, each.rejects)
            elif not each.batch.early:
                step.rows["out" if isinstance(each, Result) else "sent"] += len(each.batch)
            yield each
        step.rows["kept"] += self.graph.rows_kept - before

    @property
    def done(self) -> bool:
        return self.graph.ended or self.coordinator.caught_up

    def conclude(self) -> None:
        """Raise if a column that the job needs never came."""
        for feed in self.inputs if self.is_new else ():
            feed.input.check.conclude()
        if self.is_new and self.count == 1 and (doubt := self._declared.doubt()):
            raise JobError(doubt)

    def _check_declared(self, feed: InputFeed, arrival: Arrival) -> None:
        """On a topic the column may yet come, so the job goes on."""
        source, check = feed.source, self._declared
        check.see(source.origin.source, [*source.columns, *arrival.columns], arrival.rows)
        if feed.unbounded and check.rows >= TRIAL_ROWS and (doubt := check.doubt()):
            self.context.stats.warn("--columns", doubt, every=3_600)

    def _check_size(self) -> None:
        """Stop if the state that cannot be evicted has passed the budget."""
        stateful, stores = self.graph.stateful, self.graph.stores
        sizes = {name: store.hot_bytes() for name, store in stores.items()}
        self.sizes = {name: size + stores[name].nbytes() for name, size in sizes.items()}
        limit = self.context.budget.limit
        most = max(limit, _EMPTY_BYTES * len(sizes))
        if sum(sizes.values()) <= most:
            return
        for name, operator in stateful.items():
            stores[name].evict(operator)
            operator.tidy(now=True)
            sizes[name] = operator.size()
        if sum(sizes.values()) > most:
            name = max(sizes, key=sizes.__getitem__)
            text = next(node.text for node, named in self.graph.names.items() if named == name)
            raise RunError(
                f"the state of {name} ({text}) has grown to {sizes[name] / 1e6:,.1f} MB that "
                f"cannot spill, and --max-state is {limit / 1e6:,.1f} MB: allow more"
            )

    def checkpoint(self) -> Json:
        """Where the task stands, but for its operators' state."""
        peers = self.coordinator.peers
        return {
            "partitions": {name: feed.checkpoint() for name, feed in self.feeds.items()},
            "peers": {str(task): summary.stored() for task, summary in peers.items()},
            "ended": self.coordinator.summary.ended,
            "lineage": sorted(self.graph.renewal.repeatable.values()),
            "new": self.is_new,
            "trials": self.graph.trials.stored(),
        }

    async def release(self, checkpoint: Json) -> None:
        """Let the sources drop what came before a checkpoint that no recovery will go behind."""
        for feed in self.inputs:
            stored = checkpoint["partitions"][feed.name]
            await feed.source.release({int(number): at for number, (at, *_) in stored.items()})

    def resume(self, checkpoint: Json) -> None:
        self.coordinator.summary = Summary(ended=checkpoint["ended"])
        self.coordinator.peers = {int(n): Summary.of(s) for n, s in checkpoint["peers"].items()}
        self.coordinator.promise.was_away = bool(self.coordinator.peers)
        self.totals = Counts.of(checkpoint.get("totals", {}))
        for name, feed in self.feeds.items():
            feed.resume(checkpoint["partitions"].get(name, {}))
        for stream in self.streams if checkpoint["ended"] else ():
            for partition in stream.partitions.values():
                partition.stop = partition.position
        self.is_new = checkpoint.get("new", True) and not self.totals.rows_in.total()
        self.graph.trials.earlier = checkpoint.get("trials", () if self.is_new else None)
        if not self.is_new:
            self.graph.column_checks.clear()
