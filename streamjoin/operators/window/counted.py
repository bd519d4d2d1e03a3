"""Tuple windows, sessions, and a window for each row: rows wait, and are then taken in order."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, Batch, Rejects
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.base import Setup, State
from streamjoin.operators.waiting import Waiting
from streamjoin.operators.window.accumulators import States
from streamjoin.operators.window.base import Engine, Spec, WindowFunction, WindowOperator
from streamjoin.windows.durations import END, START
from streamjoin.windows.engines import (
    RESULTS_AT_ONCE,
    Closed,
    CountedWindows,
    array_column,
    states_of,
)

_KEY_NUMBER = OURS + "key_number"


class RowWindows(WindowOperator):
    def __init__(self, spec: Spec, setup: Setup, function: WindowFunction) -> None:
        super().__init__(spec, setup, function)
        if spec.window.kind in ("session", "tuple") and spec.window.silence < END:
            self.lag = spec.window.silence

    def _start_engines(self) -> Sequence[Engine]:
        self._counted = CountedWindows(self.spec.window, self.accumulators)
        self._waiting = Waiting()
        return [self._counted]

    def accept(self, batch: Batch) -> Generator[Rejects, None, Batch]:
        late_by = self.watermark - int(batch.time.min(initial=self.watermark))
        batch, _, states, kept = yield from self._read(batch, batch.time < self.watermark, late_by)
        self._wait(batch, self.labels.number(batch), states, kept)
        return batch

    def _wait(self, batch: Batch, keys: Ints, states: States, kept: Iterable[pl.Series]) -> None:
        """Rows wait with their states in one array, which sorts faster than one for each part."""
        lifted = [array_column("state", states.slots)] if self.accumulators.parts else []
        values = [column.alias(name) for name, column in states.values.items()]
        rows = columns.frame([pl.Series(_KEY_NUMBER, keys), *lifted, *values, *kept], len(keys))
        self._waiting.add(replace(batch, rows=rows, key=None))

    def _states(self, rows: pl.DataFrame) -> tuple[States, pl.DataFrame]:
        """The states of rows that have waited, and their other columns."""
        states, rest = self.accumulators.from_columns(rows.drop(_KEY_NUMBER), [])
        if not self.accumulators.parts:
            return states, rest
        return states._replace(slots=states_of(rest)), rest.drop("state")

    def _close(self, watermark: int) -> Iterator[Closed]:
        accumulators, released = self.accumulators, self._waiting.release(watermark)
        for at in range(0, len(released or ()), RESULTS_AT_ONCE):
            assert released
            batch = released.slice(at, at + RESULTS_AT_ONCE)
            keys = batch.rows[_KEY_NUMBER].to_numpy(writable=True)
            states, kept = self._states(batch.rows)
            accumulators.rank(states.slots, batch.time, batch.order)
            positions, closed = self._counted.add(keys, batch.time, accumulators.store(states))
            if self.function.keeps_rows:
                self.kept.add(self.kept.table(keys, positions, batch, kept.get_columns()))
            yield closed
        yield from self._counted.advance(watermark)

    def _release_rows(self) -> None:
        self.kept.retain(lambda keys, positions: positions >= self._counted.first_needed(keys))

    def _time_of(self, end: Ints) -> Ints:
        # A tuple window that the end of a resumed job cuts short may be older than we have passed.
        return np.maximum(end, self._passed)

    def _earliest_result_to_come(self) -> int:
        if self.setup.bounded or self.spec.window.silence < END:
            return int(self._counted.unfinished().min(initial=END))
        return END

    def pending(self) -> int:
        silence = self._counted.rule.silence
        if silence == END or self._counted.rule.slide == 1:
            return self._waiting.pending()
        latest = int(self._counted.unfinished().max(initial=self._waiting.pending() - 1))
        return latest + silence + 1 if latest > START else START

    def needed(self) -> int:
        return max(super().needed(), min(self._waiting.rows, self.held()))

    def size(self) -> int:
        return super().size() + self._waiting.size()

    def _save_rows(self, **more: pl.DataFrame) -> State:
        waiting = self._waiting.save()
        if not len(waiting):
            return super()._save_rows(waiting=pl.DataFrame(schema={KEY: pl.Int64}))
        states, rest = self._states(waiting.with_columns(waiting[_KEY_NUMBER].alias(KEY)))
        parts = self.accumulators.to_columns(states, self.accumulators.parts)
        return super()._save_rows(waiting=rest.hstack(parts))

    def restore(self, state: State) -> None:
        super().restore(state)
        if len(state["waiting"]):
            batch = Batch.from_table(state["waiting"])
            states, kept = self.accumulators.from_columns(batch.rows, self.accumulators.parts)
            self._wait(batch, self.labels.keys.number(batch.key_texts()), states, kept)
