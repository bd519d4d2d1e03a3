"""Tuple windows, sessions, and a window for each row: rows wait, and are then taken in order."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, Batch, Rejects
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.base import Setup, State
from streamjoin.operators.waiting import Waiting
from streamjoin.operators.window.base import Engine, Spec, WindowFunction, WindowOperator
from streamjoin.windows.durations import END, START
from streamjoin.windows.engines import RESULTS_AT_ONCE, Closed, CountedWindows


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
        batch, _, states, kept = yield from self._read(batch, batch.time)
        self.labels.number(batch)
        lifted = self.accumulators.to_columns(states, self.accumulators.parts)
        self._waiting.add(replace(batch, rows=columns.frame([*lifted, *kept], len(batch))))
        return batch

    def _close(self, watermark: int) -> Iterator[Closed]:
        accumulators, released = self.accumulators, self._waiting.release(watermark)
        for at in range(0, len(released or ()), RESULTS_AT_ONCE):
            assert released
            batch = released.slice(at, at + RESULTS_AT_ONCE)
            keys = self.labels.keys.number(batch.key_texts())
            states, kept = accumulators.from_columns(batch.rows, accumulators.parts)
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
        keys = self.labels.numbered(waiting.select(KEY))
        return super()._save_rows(waiting=keys) | {"waiting": waiting}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._waiting = Waiting.restored(state["waiting"])
