"""Any stateful operator, made to take late rows and retractions.

- The operator itself sees only rows that are on time. All rows, and all results, go in histories.
- A late row or a retraction changes the history and marks its key. Before the watermark next
  moves, a replica works the marked keys out again. Stored results that it does not make are
  retracted, and those that it makes anew are emitted. Its state becomes the operator's.
- A replica starts empty, as far back as the step's reach. Where there is no such bound it
  starts at a point of `restarts.py`, or else from the base: another replica, which takes each row
  as the horizon passes it.
- No result before `settled` ever changes, and later steps keep their history back to there. So a
  correction is never taken in part. A silent key may keep `settled` back for ever, so there
  `runtime/horizon.py` sets a limit.
- After an edit, an earlier step may correct further back than this one, for another output. Here
  the rows before `complete_from` then stay as they were.
"""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, TIME, Batch, Rejects
from streamjoin.kernels.arrays import Flags
from streamjoin.operators.base import Output, Setup, State, Stateful
from streamjoin.operators.corrections.base import PREFIX, Correcting, Keeping
from streamjoin.operators.corrections.reach import lateness_grid, reach_of
from streamjoin.operators.corrections.replay import Replay
from streamjoin.operators.corrections.replicas import Factory, Instance, Replica, Section, replica
from streamjoin.operators.corrections.restarts import restart_rule
from streamjoin.operators.corrections.rows import StreamHistory, only
from streamjoin.operators.join.operator import Join
from streamjoin.plan import joins
from streamjoin.plan.keyed import Reduce
from streamjoin.plan.nodes import Node
from streamjoin.state.history import History, Ranges
from streamjoin.windows.durations import END, START

_BASE, _MARKED = f"{PREFIX} base ", f"{PREFIX} marked"


class Corrected(Correcting):
    def __init__(
        self,
        node: Node,
        inner: Stateful,
        factory: Factory,
        setup: Setup,
        keeping: Keeping,
        finer: "Corrected | None" = None,
    ) -> None:
        """A rollup is worked out again from the rows of the `finer` step that it follows."""
        streams = node.plan.streams if isinstance(node, joins.Join) else 1
        super().__init__(keeping, streams)
        self.inner, self._finer = inner, finer
        self.order_width, self.lag, self.broadcast = inner.order_width, inner.lag, inner.broadcast
        self._grid = lateness_grid(node, setup.timezone)
        self._is_lookup = isinstance(node, joins.Join) and node.plan.window.kind == "lookup"
        self._follows_time = isinstance(node, joins.Join) and any(node.follows_time)
        self._rollups: list[Corrected] = []
        self._marks: list[Ranges] = []
        if isinstance(inner, Join):
            inner.keep_versions(START)

        store, reach, by_key = setup.state, reach_of(node, setup.timezone), node.needs != "first"
        self.spread = -reach.at(0)[0] if reach else inner.lag
        live = [Instance(inner, dict(store.tables))]
        self._factories: list[Factory] = [factory]
        self._ordered: bool = (
            node.uses_order or setup.ranked or not isinstance(node, Reduce | joins.Join)
        )
        self._widths: Sequence[int] = setup.order_widths[:streams]
        if finer:
            finer._rollups.append(self)
            live = [*finer._replay.live.chain, *live]
            self._factories = [*finer._factories, factory]
            self._ordered, self._widths = finer._ordered, finer._widths

        def stream(name: str, width: int, *, ordered: bool = True) -> StreamHistory:
            size = keeping.chunk_bytes
            return StreamHistory(
                store, f"{PREFIX} {name}", size, width, ordered=ordered, by_key=by_key
            )

        sections = (Section(store, f"{_BASE}{place} ") for place in range(len(live)))
        self._replay: Replay = Replay(
            node,
            reach,
            self._factories,
            Replica(live),
            None if reach and not reach.is_long else replica(self._factories, list(sections)),
            [stream(f"in {p}", w, ordered=self._ordered) for p, w in enumerate(self._widths)],
            stream("out", inner.order_width),
            stream("final", inner.order_width),
            History(store, f"{PREFIX} rejects", keeping.chunk_bytes),
            None if reach else restart_rule(node, setup),
        )
        self._inputs, self._base = self._replay.inputs, self._replay.base

    @property
    def has_corrections(self) -> bool:
        return bool(self._marks)

    def histories(self) -> Sequence[History]:
        replay = self._replay
        return [*replay.inputs, replay.results, replay.final, replay.rejects]

    def process(self, port: int, batch: Batch) -> Output:
        if port >= len(self._inputs):
            self._update_table(port, batch)
        elif self._finer:
            # It works the finer step's corrections out for itself.
            if batch.states is not None or not len(batch):
                yield from self._noting(self.inner.process(port, batch))
        elif batch.retracts:
            yield from self._withdraw(self._inputs[port], batch, self.floor(port))
        else:
            yield from self._take(port, batch)

    def _update_table(self, port: int, batch: Batch) -> None:
        assert isinstance(self.inner, Join)
        changed = self.inner.update_table(port, batch)
        if changed and self.floor(0) < END:
            latest = max(history.latest() for history in self._inputs)
            low = np.maximum(changed.low, max(self.horizon, self.complete_from))
            near = np.flatnonzero((low <= latest) & (low < changed.high))
            keys = changed.keys if self._replay.by_key else columns.repeated("", len(low))
            self._marks += [Ranges(keys, low, changed.high).take(near)] if len(near) else []

    def _take(self, port: int, batch: Batch) -> Output:
        corrects = batch.corrects
        if corrects:
            frozen = {"late": batch.time < self.complete_from}
            batch = replace((yield from batch.without(frozen)), corrects=False)
        if int(batch.time.min(initial=END)) < self.watermark:
            late, floor = self._late(batch), self.floor(port)
            # Of a row that may be retracted, both must count or neither.
            strict = self._keeping.retracting[port] or self._follows_time
            strict &= floor < END and (self._follows_time or not self._is_lookup)
            beyond = (batch.time < floor) & (late | (strict & (batch.time < self.watermark)))
            behind = self.watermark - int(batch.time.min())
            batch = yield from batch.without({"late": beyond}, behind)
            if (late := late[~beyond]).any():
                yield from self._take_late(port, only(batch, late))
                batch = only(batch, ~late)
        yield from self._record(port, replace(batch, corrects=True) if corrects else batch)
        yield from self._noting(self.inner.process(port, batch))

    def _late(self, batch: Batch) -> Flags:
        """The rows that the operator itself would reject."""
        if self._grid:
            return self._grid.windows_of(batch.time)[0] < self._grid.first_open(self.watermark)
        return batch.time < (START if self._is_lookup else self.watermark)

    def _take_late(self, port: int, batch: Batch) -> Output:
        self.late_rows += len(batch)
        for rejects in self._replay.faults(port, batch):
            self.late_rows -= len(rejects)
            yield rejects
        yield from self._record(port, batch, late=True)

    def _record(self, port: int, batch: Batch, *, late: bool = False) -> Output:
        for rollup in self._rollups:
            own = batch
            if late or batch.corrects:
                own = yield from batch.without({"late": batch.time < rollup.complete_from})
            yield from rollup._record(port, own, late=late)
        history = self._inputs[port]
        if self._base and (old := batch.time < self.horizon).any():
            # A long window is still open, so the base can take its rows at any time.
            deque(self._base.process(port, only(batch, old)), 0)
            batch = only(batch, ~old)
        history.add(table := history.table(batch))
        if late and len(table):
            self._marks.append(Ranges.of(table))

    def _withdraw(
        self, history: StreamHistory, batch: Batch, floor: int
    ) -> Generator[Rejects, None, pl.DataFrame | None]:
        found = yield from super()._withdraw(history, batch, floor)
        if found is not None:
            self._marks.append(Ranges.of(found))
            for rollup in self._rollups:
                deque(
                    rollup._withdraw(rollup._inputs[0], batch, max(floor, rollup.complete_from)), 0
                )
        return found

    def _noting(self, output: Output) -> Output:
        for each in output:
            self._replay.note(each)
            yield each

    def advance(self, watermark: int) -> Output:
        if self._marks and self.watermark < self.complete_from <= min(watermark, END - 1):
            yield from self._advance(self.complete_from)
        # Until then its state holds rows that its history lacks, so no replica could make it.
        if self._marks and self.complete_from <= self.watermark:
            marked, self._marks = self._marked(), []
            for each in self._replay.correct(marked):
                yield replace(each, corrects=True) if isinstance(each, Batch) else each
            self.inner.refresh(marked.keys)
        yield from self._advance(watermark)

    def _advance(self, watermark: int) -> Output:
        self.watermark = watermark
        if watermark == END:
            for history in self.histories():
                history.clear()
            # A tuple window that the end cuts short can then have its own time.
            self.inner.may_emit_from(self.settled)
            yield from self.inner.advance(watermark)
        else:
            yield from self._noting(self.inner.advance(watermark))

    def _marked(self) -> Ranges:
        marks = self._marks or [Ranges(pl.Series(dtype=pl.String))]
        low, high = (np.concatenate([getattr(m, end) for m in marks]) for end in ("low", "high"))
        return Ranges.around(pl.concat([each.keys for each in marks]), low, high)

    def _settle(self, horizon: int) -> Output:
        self.settled = max(self.settled, self._replay.settle(horizon))
        if isinstance(self.inner, Join):
            reach = self._replay.reach
            self.inner.keep_versions(reach.at(horizon)[1] if reach else horizon)
        yield from ()

    def renew(self) -> None:
        latest = max(history.latest() for history in self._inputs)
        super().renew()
        self._marks = []
        if self.watermark in (START, END):
            return
        if self._base:
            self._base.start_from(self._replay.live, None)
            self.horizon = self.complete_from = self._replay.live.chain[0].operator.watermark
            if any(self._keeping.retracting):
                # The base has the rows that still wait, too, and cannot give them back.
                self.complete_from = max(self.complete_from, latest + 1)
        elif self._replay.reach and not self._is_lookup:
            latest = max(each.latest() for each in self._replay.live.chain)
            self.complete_from = self._replay.reach.at(latest)[2]

    def stale_tables(self) -> Sequence[int]:
        return self.inner.stale_tables()

    def tick(self, now: int) -> Output:
        return self.inner.tick(now)

    def forget(self, port: int) -> None:
        self.inner.forget(port)

    def passed(self) -> int:
        return self.inner.passed()

    def pending(self) -> int:
        return self.inner.pending()

    def _operators(self) -> Iterator[Stateful]:
        yield self.inner
        yield from (each.operator for each in self._base.chain) if self._base else ()

    def size(self) -> int:
        return super().size() + sum(each.size() for each in self._operators())

    def evict(self) -> None:
        super().evict()
        for each in self._operators():
            each.evict()

    def tidy(self, *, now: bool = False) -> None:
        for each in self._operators():
            each.tidy(now=now)

    def save(self) -> State:
        if not (own := super().save()):
            return self.inner.save()
        marked = self._marked()
        own[_MARKED] = pl.DataFrame({KEY: marked.keys, TIME: marked.low, "high": marked.high})
        return self.inner.save() | own | (self._base.save(_BASE) if self._base else {})

    def restore(self, state: State) -> None:
        self.inner.watermark = self.watermark
        self.inner.restore({n: rows for n, rows in state.items() if not n.startswith(PREFIX)})
        super().restore(state)
        if self._base and not any(name.startswith(_BASE) for name in state):
            self.is_stale, self.complete_from = True, END
        if self.complete_from == END:
            return
        if len(marked := state[_MARKED]):
            self._marks = [Ranges(marked[KEY], marked[TIME].to_numpy(), marked["high"].to_numpy())]
        if self._base:
            self._base.restore(_BASE, state, self.horizon)
