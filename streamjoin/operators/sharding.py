"""One step on several threads: copies of its operator, each with a share of the keys.

Together they save what the one operator would have. So a stored job knows nothing of shards, and
resumes with any number of them.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, Batch, Rejects
from streamjoin.data.keys import murmur2
from streamjoin.kernels.arrays import Ints, argsort
from streamjoin.operators.base import Output, State, Stateful
from streamjoin.operators.corrections.base import Correcting, Floor, Remembering
from streamjoin.state.history import History
from streamjoin.state.segment import Segment
from streamjoin.state.store import HotPart, StateStore
from streamjoin.state.table import StateTable
from streamjoin.windows.durations import END

_Made = TypeVar("_Made")
_THREADS = ThreadPoolExecutor(os.cpu_count(), "streamjoin-shard")
_ROWS_AT_ONCE = 1 << 16


def _together(calls: Iterable[Callable[[], _Made]]) -> list[_Made]:
    first, *rest = calls
    others = [_THREADS.submit(each) for each in rest]
    try:
        own = first()
    finally:
        wait(others)
    return [own, *(each.result() for each in others)]


def _shares(keys: pl.Series, count: int) -> list[Ints]:
    """By other bits of the hash than place a key on its task."""
    owners = (murmur2(keys) >> 8) % count
    return [np.flatnonzero(owners == shard) for shard in range(count)]


class Sharded(Stateful):
    def __init__(self, whole: Stateful, shards: Sequence[Stateful]) -> None:
        """The shards, which are new, take over the hot part of the `whole`."""
        self.shards, self.watermark = shards, whole.watermark
        self.order_width, self.lag = whole.order_width, whole.lag
        self._met: set[tuple[int, str | None, str, pl.DataType]] = set()
        # Only one shard's batches without rows are passed on: one that knows its results' types.
        self._spokesman = 0
        self.restore(whole.save())

    def process(self, port: int, batch: Batch) -> Output:
        # Every shard must learn of new columns, or its results would lack them.
        met = {(port, batch.form, *each) for each in batch.rows.schema.items()}
        is_news = not met <= self._met or not len(batch)
        self._met |= met

        def own(shard: Stateful, rows: Ints) -> Output:
            if len(rows) or is_news:
                yield from shard.process(port, batch.take(rows))

        shares = _shares(batch.key_texts(), len(self.shards))
        yield from self._gathered(map(own, self.shards, shares), in_order=False)

    def advance(self, watermark: int) -> Output:
        self.watermark = watermark
        return self._gathered((each.advance(watermark) for each in self.shards), in_order=True)

    def _gathered(self, outputs: Iterable[Output], *, in_order: bool) -> Output:
        """Run all to their end. Results that each makes in order of time may stay `in_order`."""
        running = dict(enumerate(outputs))
        held: dict[int, list[Batch]] = {shard: [] for shard in running}
        while running:
            due = [shard for shard in running if not held[shard]]
            pulled = _together(partial(_pull, running[shard]) for shard in due)
            for shard, (made, ended) in zip(due, pulled, strict=True):
                yield from self._hold(shard, made, held[shard])
                if ended:
                    del running[shard]
            # None of those that still run will make a result before the last that it has made.
            lasts = [max(int(b.time.max()) for b in held[s]) for s in running if held[s]]
            if not in_order or len(lasts) == len(running):
                until = min(lasts, default=END) if in_order else END
                ready = [batch for own in held.values() for batch in _take(own, until)]
                yield from _joined(ready, in_order=in_order)

    def _hold(self, shard: int, made: Sequence[Batch | Rejects], held: list[Batch]) -> Output:
        """Keep plain results back, to be joined with the other shards'. Pass the rest on."""
        for each in made:
            if isinstance(each, Rejects):
                yield each
            elif not len(each):
                yield from [each] if shard == self._spokesman else []
            elif each.retracts or each.corrects:
                yield from _take(held, END)
                yield each
            else:
                self._spokesman = shard
                held.append(each)

    def input_ended(self, port: int) -> None:
        for each in self.shards:
            each.input_ended(port)

    def passed(self) -> int:
        return min(each.passed() for each in self.shards)

    def pending(self) -> int:
        return max(each.pending() for each in self.shards)

    def size(self) -> int:
        return sum(each.size() for each in self.shards)

    def is_divisible(self) -> bool:
        return False

    def tidy(self, *, now: bool = False) -> None:
        _together(partial(each.tidy, now=now) for each in self.shards)

    def save(self) -> State:
        states = _together(each.save for each in self.shards)
        return {name: joined_tables([each[name] for each in states]) for name in states[0]}

    def restore(self, state: State) -> None:
        states = [dict(state) for _ in self.shards]
        for name, rows in ((n, rows) for n, rows in state.items() if KEY in rows and len(rows)):
            for own, share in zip(states, _shares(rows[KEY], len(states)), strict=True):
                own[name] = columns.take(rows, columns.index(share))
        for shard, own in zip(self.shards, states, strict=True):
            shard.watermark = self.watermark
            shard.restore(own)


def joined_tables(tables: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """One part of a saved state, from all who have a share of its keys."""
    return columns.concat([table for table in tables if len(table)] or tables[:1])


def _pull(output: Output) -> tuple[list[Batch | Rejects], bool]:
    """Also returns whether it has ended."""
    made, rows = [], 0
    for each in output:
        made.append(each)
        if (rows := rows + len(each)) >= _ROWS_AT_ONCE:
            return made, False
    return made, True


def _take(held: list[Batch], until: int) -> list[Batch]:
    """Move out the rows up to this time."""
    taken, batches, held[:] = [], held[:], []
    for batch in batches:
        if (later := batch.time > until).any():
            held.append(batch.take(np.flatnonzero(later)))
            batch = batch.take(np.flatnonzero(~later))
        taken += [batch] if len(batch) else []
    return taken


def _joined(batches: Sequence[Batch], *, in_order: bool) -> Iterator[Batch]:
    """As one batch, so that the next step's shards all have work. No row gains a column."""
    if len(batches) < 2 or any(each.rows.schema != batches[0].rows.schema for each in batches):
        yield from batches
        return
    batch = Batch.concat(batches)
    if in_order and (np.diff(batch.time) < 0).any():
        batch = replace(batch, rows=columns.rechunked(batch.rows))
        batch = batch.take(argsort(batch.time))
    yield batch


class ShardedCorrecting(Sharded, Correcting):
    """Of a step that keeps history."""

    shards: Sequence[Remembering]

    def __init__(self, whole: Remembering, shards: Sequence[Remembering]) -> None:
        super().__init__(whole, shards)
        self.horizon, self.settled = whole.horizon, whole.settled
        self.complete_from, self.late_rows = whole.complete_from, whole.late_rows

    def process(self, port: int, batch: Batch) -> Output:
        yield from super().process(port, batch)
        for each in self.shards:
            self.late_rows, each.late_rows = self.late_rows + each.late_rows, 0

    @property
    def has_corrections(self) -> bool:
        return any(each.has_corrections for each in self.shards)

    def histories(self) -> Sequence[History]:
        return [history for each in self.shards for history in each.histories()]

    def chunks(self) -> list[tuple[int, float]]:
        return [chunk for each in self.shards for chunk in each.chunks()]

    def settle(self, floors: Sequence[Floor]) -> Output:
        yield from self._gathered((each.settle(floors) for each in self.shards), in_order=False)
        yield from self._settle(self.shards[0].horizon)

    def _settle(self, horizon: int) -> Output:
        self.horizon, self.settled = horizon, min(each.settled for each in self.shards)
        yield from ()


class ShardedStore(StateStore):
    """The shards' stores as one. Each keeps its own shard to the budget."""

    def __init__(
        self, whole: StateStore, stores: Sequence[StateStore], shards: Sequence[HotPart]
    ) -> None:
        """The stores, which are empty, take over the segments of the `whole`."""
        super().__init__(whole.budget)
        self._shards = list(zip(stores, shards, strict=True))
        whole.usage.hot = whole.usage.segments = 0
        for each in stores:
            each.most_hot_bytes //= len(stores)
        for name, table in whole.tables.items():
            _deal(table, [each.table(name, by_key=table.by_key) for each in stores])

    def named_tables(self) -> Iterator[tuple[str, StateTable]]:
        return (each for store, _ in self._shards for each in store.named_tables())

    def hot_bytes(self) -> int:
        return sum(store.hot_bytes() for store, _ in self._shards)

    def fit(self, hot: HotPart) -> None:
        _together(partial(store.fit, shard) for store, shard in self._shards)

    def prepare_checkpoint(self, hot: HotPart) -> None:
        _together(partial(store.prepare_checkpoint, shard) for store, shard in self._shards)

    def evict(self, hot: HotPart) -> None:
        _together(partial(store.evict, shard) for store, shard in self._shards)


def _deal(table: StateTable, tables: Sequence[StateTable]) -> None:
    """A segment that has only one shard's keys, as after a restart, need not be stored again."""
    for each in tables:
        each.horizon, each.resting = table.horizon, table.resting
    while table.runs:
        runs: list[list[Segment]] = [[] for _ in tables]
        for segment in table.runs.pop(0):
            live = segment.scan(segment.start, len(segment.times))
            shares = _shares(segment.rows[KEY][live], len(tables))
            for own, run, share in zip(tables, runs, shares, strict=True):
                if len(share):
                    is_all = len(share) == len(live)
                    part = segment if is_all else Segment.of(segment.rows, live[share])
                    if segment.is_spilled and not is_all:
                        part.leave_memory(table.budget.folder)
                    run.append(own.admit(part))
        for own, run in zip(tables, runs, strict=True):
            own.runs += [run] if run else []
