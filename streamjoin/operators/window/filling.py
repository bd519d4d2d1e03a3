"""Time windows with results for the empty ones between two of a key's that have rows."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, TIME
from streamjoin.data.numbers import NUMBER
from streamjoin.kernels.arrays import Floats, Ints, grown
from streamjoin.operators.base import Output, Setup, State
from streamjoin.operators.window.base import Results, WindowFunction, timed
from streamjoin.operators.window.grid import TimeWindows
from streamjoin.plan.reductions import Reduction
from streamjoin.state.table import key_spans
from streamjoin.windows.durations import END, START
from streamjoin.windows.engines import RESULTS_AT_ONCE, Closed

WINDOW = OURS + "window"


class FilledWindows(TimeWindows):
    """Remembers each key's latest result: its KEY, its WINDOW's number, and its columns."""

    WHOLE = ("filled",)
    _known: pl.DataFrame
    # For each key, its row in `_known`, or -1.
    _latest: Ints

    def __init__(self, spec: Reduction, setup: Setup, function: WindowFunction) -> None:
        super().__init__(spec, setup, function)
        self._method, self._longest = spec.fill, min(spec.max_gap, spec.window.silence)
        self._counts = [name for name, each in spec.aggregates.items() if each.counts]
        self.lag = self._longest if self._longest < END else 0
        self._aggregates = spec.aggregates

    def _clear(self) -> None:
        super()._clear()
        self._start_from(pl.DataFrame(schema={KEY: pl.Int64, WINDOW: pl.Int64}))

    def saved_name(self, column: str) -> str:
        """A result's column is found by what it computes, so that an edit never mixes two."""
        owners = (name for name in self._aggregates if f"{column}_".startswith(f"{name}_"))
        name = max(owners, key=len)
        each = self._aggregates[name]
        computes = f"{each.name} of {', '.join(map(self.layout.name, each.parts))}"
        # The parts do not tell all the options of these.
        return f"{column}: {computes}" if each.fields or each.inputs else computes

    def _emit(self, results: Results, states: State | None) -> Output:
        for filled in self._fill(results):
            yield from super()._emit(filled, states)
            states = None
        if (
            len(self._known) > 2 * len(self._latest) + RESULTS_AT_ONCE
            or self._known.n_chunks() > 32
        ):
            self._start_from(self._followable(START).drop(TIME))

    def _fill(self, results: Results) -> Iterator[Results]:
        """The results, each after the empty windows that lead up to it."""
        keys, after, grid = results.windows.key, results.windows.number, self._grid
        own_columns = {self.saved_name(each.name): each for each in results.values}
        before = self._remember(pl.DataFrame({KEY: keys, WINDOW: after} | own_columns))
        self._known = known = self._known[[KEY, WINDOW, *own_columns]]
        numbers = known[WINDOW].to_numpy()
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
            incomplete = self.is_incomplete(start)
            values = [
                self._between(
                    known[self.saved_name(each.name)].alias(each.name), earlier, later, share
                )
                for each in results.values
            ]
            values = [columns.without(each, incomplete) for each in values]
            windows = Closed(
                keys[row], after[row] - short, start, end, start, end, np.empty((0, 0))
            )
            faults = {reason: each[row] & (short == 0) for reason, each in results.faults.items()}
            yield Results(windows, results.order[row], values, faults)

    def _between(self, column: pl.Series, earlier: Ints, later: Ints, share: Floats) -> pl.Series:
        """Values that lie `share` of the way back from the `later` rows to the `earlier`."""
        is_real = pl.Series(share == 0)
        if column.name in self._counts:
            return column[later].zip_with(is_real, pl.Series([0]))
        if self._method == "previous":
            return column[earlier]
        dtype = column.dtype
        numeric = dtype.is_float() or dtype.is_decimal() or dtype in (NUMBER, columns.JSON)
        if self._method == "null" or not numeric:
            return columns.without(column[later], share > 0)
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

    def _horizon(self, watermark: int) -> int:
        """No gap is filled after a result whose time is before this."""
        next_start = self._grid.bounds(np.array([self._grid.first_open(watermark)]))[0]
        return max(int(next_start[0]) - self._longest - 1, START)

    def _followable(self, watermark: int) -> pl.DataFrame:
        """The results that a gap may still follow, with their TIME."""
        latest = self._known[self._latest[self._latest >= 0]]
        time = self._grid.bounds(latest[WINDOW].to_numpy())[1] - 1
        return timed(latest, time).filter(time >= self._horizon(watermark))

    def _expire(self) -> None:
        super()._expire()
        table = self._cold["filled"]
        # Taken rather than left to expire, so that its earliest time stays exact.
        if table and table.earliest() < (horizon := self._horizon(self._reached)):
            for span in key_spans([table], high=horizon):
                table.between(high=horizon, keys=span).take()

    def _earliest_result_to_come(self) -> int:
        times = self._followable(self._reached)[TIME].to_numpy()
        earliest = int(times.min(initial=self._cold["filled"].earliest()))
        return END if earliest == END else self._grid.end(self._grid.first_open(earliest) + 1) - 1

    def size(self) -> int:
        return super().size() + int(self._known.estimated_size())

    def _numbered_tables(self) -> State:
        return super()._numbered_tables() | {"filled": self._followable(self._reached)}

    def _load(self, name: str, table: pl.DataFrame) -> None:
        if name != "filled":
            super()._load(name, table)
            return
        values = table.drop(KEY, TIME, *self.labels.saved_as, strict=False)
        self._remember(values.hstack([pl.Series(KEY, self.labels.numbers_of(table))]))
