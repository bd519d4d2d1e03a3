"""Rows that wait for the watermark as states, and then meet their keys' windows in order."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, TIME, Batch
from streamjoin.kernels.arrays import Flags, Floats, Ints
from streamjoin.operators.base import State
from streamjoin.operators.waiting import Waiting
from streamjoin.operators.window import saved
from streamjoin.operators.window.accumulators import States
from streamjoin.operators.window.base import WindowOperator
from streamjoin.operators.window.kept import order_columns, order_of
from streamjoin.operators.window.readings import LastReadings
from streamjoin.plan.reductions import Reduction
from streamjoin.state.table import time_stops
from streamjoin.windows.durations import END, START
from streamjoin.windows.engines import array_column, array_of, at_once

_KEY_NUMBER, _STATE = OURS + "key_number", OURS + "state"


class OrderingWindows(WindowOperator):
    """Its tables are `waiting`, and `readings` of whole keys."""

    def _clear(self) -> None:
        super()._clear()
        self._readings, self._waiting = self.no_readings(), Waiting()

    def no_readings(self) -> LastReadings:
        window = self.spec.window
        longest = self.spec.max_gap if isinstance(self.spec, Reduction) else END
        # What a counter gained between two sessions counts in the second.
        forget = END if window.kind == "session" else window.silence
        return LastReadings(self.layout, longest, forget)

    def _wait(self, batch: Batch, states: States, kept: list[pl.Series]) -> None:
        rows = _rows(self.labels.number(batch), states, kept)
        self._waiting.add(Batch(rows, batch.time, batch.order))

    def _in_order(self, watermark: int) -> Iterator[tuple[Batch, Ints, Floats]]:
        """The rows before the watermark, their keys, which are hot, and their states."""
        waiting, step = self._cold["waiting"], at_once(self.layout.width)
        for stop in time_stops([waiting], watermark):
            self.load({"waiting": waiting.between(high=stop).take()})
            released = self._waiting.release(stop)
            for piece in self._with_their_keys(released) if released else ():
                for at in range(0, len(piece), step):
                    batch = piece.slice(at, at + step)
                    keys = batch.rows[_KEY_NUMBER].to_numpy(writable=True)
                    states = self._states(batch)
                    self._readings.follow(keys, batch.time, states.slots)
                    self.accumulators.rank(states.slots, batch.time, batch.order)
                    yield batch, keys, self.accumulators.store(states)
            if stop < watermark:
                self.setup.state.fit(self)

    def _states(self, batch: Batch) -> States:
        values = {name: batch.rows[name] for name in self.layout.value_names if name in batch.rows}
        return States(np.array(array_of(batch.rows[_STATE]), order="C"), values)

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

    def _expire(self) -> None:
        super()._expire()
        self._cold["readings"].expire(self._readings.horizon(self._reached))

    def pending(self) -> int:
        cold = self._cold["waiting"]
        return max(self._waiting.pending(), cold.latest() + 1 if cold else START)

    def needed(self) -> int:
        if self.spec.follows_rows and self.spec.endless:
            return self.held()
        return max(super().needed(), min(self._waiting.rows, self.held()))

    def size(self) -> int:
        return super().size() + self._waiting.size() + self._readings.size()

    def _table_of(self, batch: Batch) -> pl.DataFrame:
        """Waiting rows as a saved table."""
        order = zip(order_columns(batch.order.shape[1]), batch.order.T, strict=True)
        ours = {KEY: batch.rows[_KEY_NUMBER], TIME: batch.time} | {n: np.array(o) for n, o in order}
        parts = saved.to_columns(self.layout, self._states(batch), self.accumulators.parts)
        return pl.DataFrame(ours).hstack([*parts, *self.function.kept_in(self, batch.rows)])

    def _batch_of(self, table: pl.DataFrame) -> Batch:
        states, kept = self._states_in(table, of_rows=True), self.function.kept_in(self, table)
        rows = _rows(self.labels.numbers_of(table), states, kept)
        time = table[TIME].to_numpy(writable=True)
        return Batch(rows, time, order_of(table, self.layout.order_width))

    def _numbered_tables(self) -> State:
        waiting = self._waiting.held()
        return {
            "waiting": self._table_of(waiting) if waiting else pl.DataFrame(schema={KEY: pl.Int64}),
            "readings": self._readings.save(self._reached),
        }

    def _load(self, name: str, table: pl.DataFrame) -> None:
        if name == "waiting":
            self._waiting.add(self._batch_of(table))
        else:
            self._readings.load(self.labels.numbers_of(table), table)


def _rows(keys: Ints, states: States, kept: Iterable[pl.Series]) -> pl.DataFrame:
    """Rows wait with their states in one array, which sorts faster than one for each part."""
    ours = [pl.Series(_KEY_NUMBER, keys), array_column(_STATE, states.slots)]
    values = [column.alias(name) for name, column in states.values.items()]
    return columns.frame([*ours, *values, *kept], len(keys))
