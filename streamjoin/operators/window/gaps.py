"""What fills a column where it has no value: in an empty window, or in one with rows."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.numbers import NUMBER
from streamjoin.kernels.arrays import Flags, Ints
from streamjoin.operators import exact
from streamjoin.plan.reductions import Fill
from streamjoin.windows.aggregates import Aggregate
from streamjoin.windows.durations import END
from streamjoin.windows.grids import Grid


class Timeline:
    """The windows of some results, key by key and in order. Row -1 is none."""

    def __init__(self, keys: Ints, numbers: Ints, grid: Grid) -> None:
        self.keys, self.numbers, self.grid = keys, numbers, grid
        self.start, self.end = grid.bounds(numbers)
        self.rows = np.arange(len(keys))

    def _own(self, found: Ints) -> Ints:
        return np.where(self.keys[found] == self.keys, found, -1)

    def latest(self, flags: Flags) -> Ints:
        """For each row, its key's last flagged one up to itself."""
        return self._own(np.maximum.accumulate(np.where(flags, self.rows, -1)))

    def next(self, flags: Flags) -> Ints:
        found = np.minimum.accumulate(np.where(flags, self.rows, END)[::-1])[::-1]
        return self._own(np.where(found < END, found, -1))

    def missing(self, rows: Ints, longest: int) -> Ints:
        """How many empty windows are filled before each of these."""
        follows = (rows > 0) & (self.keys[rows - 1] == self.keys[rows])
        follows &= self.start[rows] - self.end[rows - 1] <= longest
        return np.where(follows, self.numbers[rows] - self.numbers[rows - 1] - 1, 0)

    def plan(self, fillers: Iterable["Filler"], horizon: int) -> tuple[Flags, Flags, Ints]:
        """Which rows to remember, which of those must wait, and the time of each row's key."""
        fillers = list(fillers)
        since = np.minimum.reduce([each.waits_since(horizon) for each in fillers])
        held_back = self.latest(since < END) >= 0
        opens = np.diff(self.keys, prepend=-1) != 0
        last_ready = ~held_back & np.append(opens[1:] | held_back[1:], True)
        needed = held_back | last_ready
        for each in fillers:
            sources = each.sources(np.flatnonzero(last_ready))
            needed[sources[sources >= 0]] = True
        starts = np.flatnonzero(opens)
        times = np.minimum.reduceat(since, starts)
        times = np.where(times < END, times, self.end[last_ready] - 1)
        return needed, held_back, times[np.cumsum(opens) - 1]


class Filler:
    """Leaves the column as it is, and null in empty windows."""

    def __init__(self, column: pl.Series, timeline: Timeline, longest: int) -> None:
        self._column, self._timeline, self._longest = column, timeline, longest

    def at(self, row: Ints, short: Ints) -> pl.Series:
        """Of the windows that are `short` before these rows' own."""
        return columns.without(self._column[row], short > 0)

    def sources(self, rows: Ints) -> Ints:
        """The rows whose values may fill what follows these."""
        return rows

    def waits_since(self, horizon: int) -> Ints:
        """For a row that must wait, the time of the column's last value; else END."""
        return np.full(len(self._column), END)


class _Zero(Filler):
    def at(self, row: Ints, short: Ints) -> pl.Series:
        return zeroed(self._column[row], short > 0)


class _Previous(Filler):
    def __init__(self, column: pl.Series, timeline: Timeline, longest: int) -> None:
        super().__init__(column, timeline, longest)
        self._present = column.is_not_null().to_numpy()
        self._before = timeline.latest(self._present)

    def sources(self, rows: Ints) -> Ints:
        return self._before[rows]

    def at(self, row: Ints, short: Ints) -> pl.Series:
        timeline, before = self._timeline, self._before[row - (short > 0)]
        until = timeline.grid.bounds(timeline.numbers[row] - short + 1)[0]
        stale = (before < 0) | (until - timeline.end[before] > self._longest)
        return columns.without(self._column[np.maximum(before, 0)], stale)


class _Linear(_Previous):
    def __init__(self, column: pl.Series, timeline: Timeline, longest: int) -> None:
        super().__init__(column, timeline, longest)
        self._after, dtype = timeline.next(self._present), column.dtype
        self._numeric = dtype.is_float() or dtype.is_decimal() or dtype in (NUMBER, columns.JSON)
        numbers = columns.numbers(column)[0] if self._numeric else np.full(len(column), np.nan)
        self._numbers = np.append(numbers, np.nan)

    def waits_since(self, horizon: int) -> Ints:
        since = self._timeline.end[self._before] - 1
        waits = (self._after < 0) & ~np.isnan(self._numbers[self._before]) & (since >= horizon)
        return np.where(waits, since, END)

    def at(self, row: Ints, short: Ints) -> pl.Series:
        real, timeline = Filler.at(self, row, short), self._timeline
        if not self._numeric:
            return real
        before, after = self._before[row - (short > 0)], self._after[row]
        back, front, numbers = self._numbers[before], self._numbers[after], timeline.numbers
        with np.errstate(all="ignore"):
            share = (numbers[after] - numbers[row] + short) / (numbers[after] - numbers[before])
            # In halves, since the whole distance between two floats may overflow.
            between = (front / 2 + (back / 2 - front / 2) * share) * 2
        between[timeline.start[after] - timeline.end[before] > self._longest] = np.nan
        line, dtype = pl.Series(between, nan_to_null=True), real.dtype
        if dtype == columns.JSON:
            line = columns.to_json(line)
        else:
            line = columns.exact(line)[0] if dtype == NUMBER else line.cast(dtype)
        return real.zip_with(real.is_not_null(), line)


def filler(method: Fill | None, aggregate: Aggregate) -> type[Filler]:
    if aggregate.counts or (aggregate.is_amount and method in ("previous", "linear")):
        return _Zero
    if any(part.kind == "held" for part in aggregate.parts):
        return Filler
    return {"previous": _Previous, "linear": _Linear}.get(method or "", Filler)


def zeroed(column: pl.Series, rows: Flags) -> pl.Series:
    if not rows.any():
        return column
    is_json = column.dtype == columns.JSON
    dtype = NUMBER if is_json or column.dtype == pl.Null else column.dtype
    zero = exact.join(exact.Pairs(np.zeros(1), np.zeros(1), np.zeros(1, np.bool_)), dtype)[0]
    both = columns.concat([column.to_frame(), zero.to_frame(column.name)]).to_series()
    return both[np.where(rows, len(column), np.arange(len(column)))]
