"""Tuple windows, sessions, and a window for each row: rows wait, and are then taken in order.

A key's windows are wholly hot or wholly cold. They come back with its next row, or when its
silence ends one that is `unfinished`.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, TIME, Batch, Rejects
from streamjoin.kernels.arrays import Flags, Ints
from streamjoin.operators.base import Setup, State
from streamjoin.operators.waiting import Waiting
from streamjoin.operators.window import saved
from streamjoin.operators.window.accumulators import States
from streamjoin.operators.window.base import Engine, Spec, WindowFunction, WindowOperator, timed
from streamjoin.operators.window.kept import order_columns, order_of
from streamjoin.state.table import next_stop, time_stops
from streamjoin.windows.durations import END, START
from streamjoin.windows.engines import (
    RESULTS_AT_ONCE,
    Closed,
    CountedWindows,
    array_column,
    array_of,
)

_KEY_NUMBER, _STATE = OURS + "key_number", OURS + "state"


class RowWindows(WindowOperator):
    SCATTERED = ("waiting",)
    WHOLE = ("counted", "unfinished", "kept")

    def __init__(self, spec: Spec, setup: Setup, function: WindowFunction) -> None:
        super().__init__(spec, setup, function)
        if spec.window.kind in ("session", "tuple") and spec.window.silence < END:
            self.lag = spec.window.silence

    def _clear_rows(self) -> None:
        super()._clear_rows()
        self._counted = CountedWindows(self.spec.window, self.accumulators)
        self._waiting = Waiting()

    def _engines(self) -> Sequence[Engine]:
        return [self._counted]

    def accept(self, batch: Batch) -> Generator[Rejects, None, Batch]:
        late_by = self.watermark - int(batch.time.min(initial=self.watermark))
        batch, _, states, kept = yield from self._read(batch, batch.time < self.watermark, late_by)
        rows = _rows(self.labels.number(batch), states, kept)
        self._waiting.add(Batch(rows, batch.time, batch.order))
        return batch

    def _states(self, batch: Batch) -> States:
        values = {name: batch.rows[name] for name in self.layout.value_names if name in batch.rows}
        return States(np.array(array_of(batch.rows[_STATE]), order="C"), values)

    def _close(self, watermark: int) -> Iterator[Closed]:
        waiting, unfinished = self._cold["waiting"], self._cold["unfinished"]
        for stop in time_stops([waiting], watermark):
            self.load({"waiting": waiting.between(high=stop).take()})
            if released := self._waiting.release(stop):
                for piece in self._with_their_keys(released):
                    yield from self._slide(piece)
            if stop < watermark:
                self.setup.state.fit(self)
        yield from self._counted.advance(watermark)
        while unfinished and unfinished.earliest() < self._counted.horizon(watermark):
            self.setup.state.fit(self)
            # Finding rows by time is a scan, so those that are soon due come too.
            soon = unfinished.between(high=next_stop([unfinished])).read()
            assert soon is not None
            for _ in self._recalled(soon[KEY]):
                yield from self._counted.advance(watermark)

    def _with_their_keys(self, rows: Batch) -> Iterator[Batch]:
        """The rows in pieces, each when its keys are hot."""
        if not self._any_key_is_cold():
            yield rows
            return
        table = None
        for piece in self._recalled(self.labels.keys.texts(rows.rows[_KEY_NUMBER].to_numpy())):
            if piece.all():
                yield rows
            else:
                # Keys are numbered anew if they are evicted between two pieces.
                table = self.labels.spelt(self._table_of(rows)) if table is None else table
                yield self._batch_of(table.filter(piece))

    def _recalled(self, keys: pl.Series) -> Iterator[Flags]:
        """Bring these keys back, as many at a time as fit in memory, and flag which have come."""
        lookup, found = self._find(keys)
        room = self.setup.state.budget.piece_bytes
        if sum(each.nbytes() for each in found.values()) <= 2 * room:
            self._recall(found)
            yield np.ones(len(keys), np.bool_)
            return
        weights, piece_of = np.zeros(len(keys)), np.empty(len(keys), np.int64)
        for each in found.values():
            each.weigh(weights)
        piece_of[lookup.order] = np.cumsum(weights) // room
        for place, number in enumerate(np.unique(piece_of)):
            if place:
                self.setup.state.fit(self)
            self._recall(self._find(keys.filter(piece_of == number))[1])
            yield piece_of == number

    def _slide(self, rows: Batch) -> Iterator[Closed]:
        for at in range(0, len(rows), RESULTS_AT_ONCE):
            batch = rows.slice(at, at + RESULTS_AT_ONCE)
            keys, states = batch.rows[_KEY_NUMBER].to_numpy(writable=True), self._states(batch)
            self.accumulators.rank(states.slots, batch.time, batch.order)
            positions, closed = self._counted.add(keys, batch.time, self.accumulators.store(states))
            if self.function.keeps_rows:
                kept = self.function.kept_in(self, batch.rows)
                self.kept.add(keys, positions, batch.time, batch.order, kept)
            yield closed

    def _expire(self) -> None:
        super()._expire()
        for name in "counted", "kept":
            self._cold[name].expire(self._counted.horizon(self._reached))

    def _release_rows(self) -> None:
        self.kept.retain(lambda keys, positions: positions >= self._counted.first_needed(keys))

    def _time_of(self, end: Ints) -> Ints:
        # A tuple window that the end of a resumed job cuts short may be older than we have passed.
        return np.maximum(end, self._passed)

    def _earliest_result_to_come(self) -> int:
        if self.setup.bounded or self.spec.window.silence < END:
            return int(self._counted.unfinished().min(initial=self._cold["unfinished"].earliest()))
        return END

    def pending(self) -> int:
        cold, silence = self._cold["waiting"], self._counted.rule.silence
        waiting = max(self._waiting.pending(), cold.latest() + 1 if cold else START)
        if silence == END or self._counted.rule.slide == 1:
            return waiting
        latest = max(waiting - 1, self._cold["unfinished"].latest())
        latest = int(self._counted.unfinished().max(initial=latest))
        return latest + silence + 1 if latest > START else START

    def needed(self) -> int:
        return max(super().needed(), min(self._waiting.rows, self.held()))

    def size(self) -> int:
        return super().size() + self._waiting.size()

    def _table_of(self, batch: Batch) -> pl.DataFrame:
        """Of rows that wait."""
        order = zip(order_columns(batch.order.shape[1]), batch.order.T, strict=True)
        ours = {KEY: batch.rows[_KEY_NUMBER], TIME: batch.time} | {n: np.array(o) for n, o in order}
        parts = saved.to_columns(self.layout, self._states(batch), self.accumulators.parts)
        return pl.DataFrame(ours).hstack([*parts, *self.function.kept_in(self, batch.rows)])

    def _batch_of(self, table: pl.DataFrame) -> Batch:
        states, kept = self._states_in(table, ranked=False), self.function.kept_in(self, table)
        rows = _rows(self.labels.numbers_of(table), states, kept)
        time = table[TIME].to_numpy(writable=True)
        return Batch(rows, time, order_of(table, self.layout.order_width))

    def _numbered_tables(self) -> State:
        items, kept = self._engine_tables(self._counted)["counted"], self.kept.rows()
        items = timed(items, items["seen"].to_numpy())
        is_unfinished = self._counted.is_unfinished(items["rows"].to_numpy())
        waiting = self._waiting.held()
        return {
            "counted": items.filter(~is_unfinished),
            "unfinished": items.filter(is_unfinished),
            "kept": timed(kept, self._counted.last_seen(kept[KEY].to_numpy())),
            "waiting": self._table_of(waiting) if waiting else pl.DataFrame(schema={KEY: pl.Int64}),
        }

    def _load(self, name: str, table: pl.DataFrame) -> None:
        if name == "waiting":
            self._waiting.add(self._batch_of(table))
        elif name == "kept":
            self._load_kept(table)
        else:
            self._load_engine(self._counted, name, table)


def _rows(keys: Ints, states: States, kept: Iterable[pl.Series]) -> pl.DataFrame:
    """Rows wait with their states in one array, which sorts faster than one for each part."""
    ours = [pl.Series(_KEY_NUMBER, keys), array_column(_STATE, states.slots)]
    values = [column.alias(name) for name, column in states.values.items()]
    return columns.frame([*ours, *values, *kept], len(keys))
