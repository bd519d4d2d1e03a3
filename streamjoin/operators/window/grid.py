"""Windows that close on a grid of times. Rows merge into panes as they come, in any order."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

import numpy as np

from streamjoin.data.batch import KEY, TIME, Batch, Rejects
from streamjoin.errors import RunError
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.base import Setup
from streamjoin.operators.window.base import Engine, Spec, WindowFunction, WindowOperator
from streamjoin.windows.engines import Closed, CountedWindows, GridWindows


class TimeWindows(WindowOperator):
    def __init__(self, spec: Spec, setup: Setup, function: WindowFunction) -> None:
        self._grid = spec.window.grid(setup.timezone)
        super().__init__(spec, setup, function)

    def _start_engines(self) -> Sequence[Engine]:
        self._panes = GridWindows(self._grid, self.accumulators, self.watermark)
        return [self._panes]

    def accept(self, batch: Batch) -> Generator[Rejects, None, Batch]:
        first, last = self._grid.windows_of(batch.time)
        late = first < self._grid.first_open(self.watermark)
        late_by = self.watermark - self._grid.end(int(first.min())) + 1 if late.any() else 0
        batch, rows, states, kept = yield from self._read(batch, late, late_by)
        keys, first, last = self.labels.number(batch), first[rows], last[rows]
        self.accumulators.rank(states.slots, batch.time, batch.order)
        self._panes.add(keys, first, last, self.accumulators.store(states))
        if self.function.keeps_rows:
            self.kept.add(self.kept.table(keys, batch.time, batch, kept), first + last)
        return batch

    def _close(self, watermark: int) -> Iterator[Closed]:
        return self._panes.advance(watermark)

    def earliest_row_to_come(self) -> int:
        return int(self._grid.bounds(np.array([self._panes.first_open]))[0][0])

    def _release_rows(self) -> None:
        self.kept.retain(lambda _, positions: positions >= self.earliest_row_to_come())

    def _time_of(self, end: Ints) -> Ints:
        return end - 1

    def pending(self) -> int:
        return self._panes.pending()


class RunningWindows(TimeWindows):
    """Totals since each key's start. A slide's pane counts as one row, at its last instant."""

    def _start_engines(self) -> Sequence[Engine]:
        self._totals = CountedWindows(self.spec.window, self.accumulators)
        return [*super()._start_engines(), self._totals]

    def _close(self, watermark: int) -> Iterator[Closed]:
        for panes in self._panes.advance(watermark):
            closed = self._totals.add(panes.key, panes.end - 1, panes.states)[1]
            start = self._grid.bounds(self._grid.windows_of(closed.start)[0])[0]
            yield replace(closed, start=start, end=closed.end + 1)
        yield from self._totals.advance(watermark)


class Rollup(TimeWindows):
    """Merges the states behind a finer window's results."""

    def accept(self, batch: Batch) -> Generator[Rejects, None, Batch]:
        yield from ()
        self.form = self.form or batch.form
        if batch.states is None:
            if not len(batch):
                self.labels.number(batch)
                own = batch.rows.drop(*self.spec.key, "window_start", "window_end")
                self.function.expect(own.drop("final", strict=False).get_columns())
            return batch
        self._learn(batch.states)
        slots, windows = self._from_parts(self.labels.numbered(batch.states["windows"]))
        keys, starts, ends = (windows[n].to_numpy(writable=True) for n in (KEY, "start", "end"))
        first, last = self._grid.windows_of(ends - 1)
        if not np.array_equal(self._grid.windows_of(starts), (first, last)):
            raise RunError(f"the windows being rolled up do not always nest in {self.spec.window}")
        self._panes.add(keys, first, last, slots)
        if self.function.keeps_rows:
            rows = self.labels.numbered(batch.states["kept"])
            self.kept.add(rows, np.add(*self._grid.windows_of(rows[TIME].to_numpy())))
        return batch
