"""Results for the empty windows between two of a key's windows that have rows."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import polars as pl

from streamjoin.kernels.arrays import Ints, grown
from streamjoin.windows.durations import END, START
from streamjoin.windows.engines import RESULTS_AT_ONCE
from streamjoin.windows.grids import Grid

Fill = Literal["null", "previous", "linear"]


class Filler:
    """Remembers each key's latest result: `key`, its window's `number`, and its columns."""

    def __init__(self, grid: Grid, method: Fill, longest: int) -> None:
        self._grid, self._method, self._longest = grid, method, longest
        self._results = pl.DataFrame()
        self._latest = np.empty(0, np.int64)

    def fill(self, results: pl.DataFrame, counts: list[str]) -> Iterator[pl.DataFrame]:
        """`results`, in window order, each after the empty windows that lead up to it."""
        before = self._remember(results)
        known = self._results
        numbers, mine = known["number"].to_numpy(), len(known) - len(results)
        after = numbers[mine:]
        missing = np.where(before >= 0, after - numbers[before] - 1, 0)
        gaps = np.flatnonzero(missing)
        silence = self._grid.bounds(after[gaps])[0] - self._grid.bounds(numbers[before[gaps]])[1]
        missing[gaps[silence > self._longest]] = 0
        ends = np.cumsum(missing + 1)
        for at in range(0, int(ends[-1]), RESULTS_AT_ONCE):
            places = np.arange(at, min(at + RESULTS_AT_ONCE, int(ends[-1])))
            row = np.searchsorted(ends, places, "right")
            short = ends[row] - 1 - places
            earlier = known[np.where(short > 0, before[row], mine + row)]
            yield self._between(earlier, results[row], short, missing[row] + 1, counts)
        if len(known) > 2 * len(self._latest) + RESULTS_AT_ONCE or known.n_chunks() > 32:
            self.restore(self.save(START))

    def _between(
        self,
        earlier: pl.DataFrame,
        later: pl.DataFrame,
        short: Ints,
        steps: Ints,
        counts: list[str],
    ) -> pl.DataFrame:
        """Rows that lie `short` windows before `later`, which is `steps` after `earlier`."""
        columns = [pl.col("number") - pl.Series(short)]
        for name in later.drop("key", "number", pl.selectors.starts_with("order ")).columns:
            filled: pl.Series | int | None = None
            if name in counts:
                filled = 0
            elif self._method == "linear" and later[name].dtype.is_float():
                filled = later[name] + (earlier[name] - later[name]) * (short / steps)
            elif self._method == "previous":
                filled = earlier[name]
            columns.append(pl.when(pl.Series(short == 0)).then(name).otherwise(filled).alias(name))
        return later.with_columns(columns)

    def _remember(self, results: pl.DataFrame) -> Ints:
        """Add results, and return the row of the one before each, or -1."""
        keys = results["key"].to_numpy()
        known = self._results
        rows = len(known) + np.arange(len(keys))
        self._results = results
        if len(known):
            self._results = pl.concat([known, results], how="diagonal_relaxed")
        self._latest = grown(self._latest, int(keys.max(initial=-1)) + 1, -1)
        before: Ints = self._latest[keys]
        by_key = np.argsort(keys, kind="stable")
        repeats = np.flatnonzero(np.diff(keys[by_key]) == 0)
        before[by_key[repeats + 1]] = rows[by_key[repeats]]
        np.maximum.at(self._latest, keys, rows)
        return before

    def save(self, watermark: int) -> pl.DataFrame:
        """The results that a gap may still follow."""
        if self._results.is_empty():
            return pl.DataFrame(schema={"key": pl.Int64, "number": pl.Int64})
        latest = self._results[self._latest[self._latest >= 0]]
        next_start = self._grid.bounds(np.array([self._grid.first_open(watermark)]))[0]
        horizon = max(int(next_start[0]) - self._longest, START)
        return latest.filter(self._grid.bounds(latest["number"].to_numpy())[1] >= horizon)

    def restore(self, saved: pl.DataFrame) -> None:
        self._results, self._latest = pl.DataFrame(), np.empty(0, np.int64)
        self._remember(saved.rechunk())

    def earliest(self, watermark: int) -> int:
        """The earliest time that a filled window may still have."""
        numbers = self.save(watermark)["number"].to_numpy()
        return self._grid.end(int(numbers.min()) + 1) - 1 if len(numbers) else END

    def size(self) -> int:
        return int(self._results.estimated_size())
