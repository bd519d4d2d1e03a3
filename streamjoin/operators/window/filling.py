"""Time windows with results for the empty ones between two of a key's that have rows."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS
from streamjoin.data.numbers import NUMBER
from streamjoin.kernels.arrays import Floats, Ints, grown
from streamjoin.operators.base import Output, Setup, State
from streamjoin.operators.window.base import Results, WindowFunction
from streamjoin.operators.window.grid import TimeWindows
from streamjoin.plan.reductions import Reduction
from streamjoin.windows.durations import END, START
from streamjoin.windows.engines import RESULTS_AT_ONCE, Closed

WINDOW = OURS + "window"


class FilledWindows(TimeWindows):
    """Remembers each key's latest result: its KEY, its WINDOW's number, and its columns."""

    _known: pl.DataFrame
    # For each key, its row in `_known`, or -1.
    _latest: Ints

    def __init__(self, spec: Reduction, setup: Setup, function: WindowFunction) -> None:
        super().__init__(spec, setup, function)
        self._method, self._longest = spec.fill, min(spec.max_gap, spec.window.silence)
        self._counts = [name for name, each in spec.aggregates.items() if each.counts]
        self.lag = self._longest if self._longest < END else 0
        self._start_from(pl.DataFrame(schema={KEY: pl.Int64, WINDOW: pl.Int64}))

    def _emit(self, results: Results, states: State | None) -> Output:
        for filled in self._fill(results):
            yield from super()._emit(filled, states)
            states = None
        if (
            len(self._known) > 2 * len(self._latest) + RESULTS_AT_ONCE
            or self._known.n_chunks() > 32
        ):
            self._start_from(self._followable(START))

    def _fill(self, results: Results) -> Iterator[Results]:
        """The results, each after the empty windows that lead up to it."""
        keys, after, grid = results.windows.key, results.windows.number, self._grid
        before = self._remember(pl.DataFrame({KEY: keys, WINDOW: after}).hstack(results.values))
        known, numbers = self._known.drop(KEY, WINDOW), self._known[WINDOW].to_numpy()
        missing = np.where(before >= 0, after - numbers[before] - 1, 0)
        gaps = np.flatnonzero(missing)
        silence = grid.bounds(after[gaps])[0] - grid.bounds(numbers[before[gaps]])[1]
        missing[gaps[silence > self._longest]] = 0
        ends = np.cumsum(missing + 1)
        for at in range(0, int(ends[-1]), RESULTS_AT_ONCE):
            places = np.arange(at, min(at + RESULTS_AT_ONCE, int(ends[-1])))
            row = np.searchsorted(ends, places, "right")
            # How many windows each is short of the result that ends its gap.
            short = ends[row] - 1 - places
            start, end = grid.bounds(after[row] - short)
            # An hour or a day that a clock change skipped is no window.
            row, short, start, end = (each[start < end] for each in (row, short, start, end))
            own = len(known) - len(keys) + row
            earlier, later = np.where(short > 0, before[row], own), own
            share = short / (missing[row] + 1)
            values = [
                self._between(known[each.name], earlier, later, share) for each in results.values
            ]
            windows = Closed(
                keys[row], after[row] - short, start, end, start, end, np.empty((0, 0))
            )
            faults = {reason: each[row] & (short == 0) for reason, each in results.faults.items()}
            yield Results(windows, results.order[row], values, faults)

    def _between(self, column: pl.Series, earlier: Ints, later: Ints, share: Floats) -> pl.Series:
        """Values that lie `share` of the way back from the `later` rows to the `earlier`."""
        is_real = pl.Series(share == 0)
        if column.name in self._counts:
            return column[later] * is_real.cast(pl.Int64)
        if self._method == "previous":
            return column[earlier]
        dtype = column.dtype
        numeric = dtype.is_float() or dtype.is_decimal() or dtype in (NUMBER, columns.JSON)
        if self._method == "null" or not numeric:
            return column.gather(pl.Series(later).set(~is_real, None))
        real, back = column[later], columns.numbers(column[earlier])[0]
        front = columns.numbers(real)[0]
        with np.errstate(all="ignore"):
            # In halves, since the whole distance between two floats may overflow.
            line = pl.Series((front / 2 + (back / 2 - front / 2) * share) * 2, nan_to_null=True)
        if dtype == columns.JSON:
            return real.zip_with(is_real, columns.to_json(line))
        return real.zip_with(
            is_real, columns.exact(line)[0] if dtype == NUMBER else line.cast(dtype)
        )

    def _remember(self, results: pl.DataFrame) -> Ints:
        """Add results, and return the row of the one before each, or -1."""
        keys = results[KEY].to_numpy()
        rows = len(self._known) + np.arange(len(keys))
        self._known = columns.concat([self._known, results]) if len(self._known) else results
        self._latest = grown(self._latest, int(keys.max(initial=-1)) + 1, -1)
        before: Ints = self._latest[keys]
        by_key = np.argsort(keys, kind="stable")
        repeats = np.flatnonzero(np.diff(keys[by_key]) == 0)
        before[by_key[repeats + 1]] = rows[by_key[repeats]]
        np.maximum.at(self._latest, keys, rows)
        return before

    def _start_from(self, results: pl.DataFrame) -> None:
        self._known, self._latest = pl.DataFrame(), np.empty(0, np.int64)
        self._remember(results.rechunk())

    def _followable(self, watermark: int) -> pl.DataFrame:
        """The results that a gap may still follow."""
        latest = self._known[self._latest[self._latest >= 0]]
        next_start = self._grid.bounds(np.array([self._grid.first_open(watermark)]))[0]
        horizon = max(int(next_start[0]) - self._longest, START)
        return latest.filter(self._grid.bounds(latest[WINDOW].to_numpy())[1] >= horizon)

    def _earliest_result_to_come(self) -> int:
        numbers = self._followable(self.watermark)[WINDOW].to_numpy()
        return self._grid.end(int(numbers.min()) + 1) - 1 if len(numbers) else END

    def size(self) -> int:
        return super().size() + int(self._known.estimated_size())

    def _save_rows(self, **more: pl.DataFrame) -> State:
        return super()._save_rows(filled=self._followable(self.watermark))

    def restore(self, state: State) -> None:
        super().restore(state)
        self._start_from(self.labels.numbered(state["filled"]))
