"""Time windows with results for the empty ones between two of a key's, and with nulls filled.

Each column is filled from its own nearest values. Under `linear`, a result with a null waits for
that column's next value, and its key's later results wait behind it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, TIME
from streamjoin.kernels.arrays import Ints, grown, ranges
from streamjoin.operators.base import Output, Setup, State
from streamjoin.operators.window import gaps
from streamjoin.operators.window.base import Results, WindowFunction, timed
from streamjoin.operators.window.grid import TimeWindows
from streamjoin.operators.window.kept import order_columns, order_of
from streamjoin.plan.reductions import Reduction
from streamjoin.state.table import key_spans, next_stop
from streamjoin.windows.aggregates import Aggregate
from streamjoin.windows.durations import END, START
from streamjoin.windows.engines import RESULTS_AT_ONCE, Closed

WINDOW, _WAITS, _REJECTED = (OURS + name for name in ("window", "waits", "rejected"))


class FilledWindows(TimeWindows):
    """Remembers the results that a key's next may need: its latest, those with a column's latest
    value, and those that wait. They share a TIME: the latest's, or if any waits, that of the
    earliest value that one waits to go on from. A key whose results wait is `unfilled`."""

    WHOLE = (*TimeWindows.WHOLE, "filled", "unfilled")
    _known: pl.DataFrame
    # For each key: its first row in `_known`, and how many it has.
    _places: Ints
    # No hot key whose results wait has an earlier TIME.
    _due: int

    def __init__(self, spec: Reduction, setup: Setup, function: WindowFunction) -> None:
        super().__init__(spec, setup, function)
        self._method, self._longest = spec.fill, min(spec.max_gap, spec.forget)
        # A value is in force at the start of a gap, however long that is.
        self._memory = spec.forget if spec.holds else self._longest
        self.lag = self._memory if self._memory < END else 0
        self._aggregates = spec.aggregates

    def _clear(self) -> None:
        super()._clear()
        self._start_from(pl.DataFrame(schema=dict.fromkeys([KEY, WINDOW, TIME], pl.Int64)))

    def _owner(self, column: str) -> Aggregate:
        owners = (name for name in self._aggregates if f"{column}_".startswith(f"{name}_"))
        return self._aggregates[max(owners, key=len)]

    def _computes(self, each: Aggregate) -> str:
        return f"{each.name} of {', '.join(map(self.layout.name, each.parts))}"

    def saved_name(self, column: str) -> str:
        """A result's column is found by what it computes, so that an edit never mixes two."""
        each = self._owner(column)
        # The parts do not tell all the options of these.
        return f"{column}: " * bool(each.fields or each.inputs) + self._computes(each)

    def _names(self) -> Iterator[str]:
        """The results' columns. Of a user's aggregate, only its results tell them."""
        for name, each in self._aggregates.items():
            end = f": {self._computes(each)}"
            own = [c for c in self._known.columns if c.startswith(name) and c.endswith(end)]
            found = [column.removesuffix(end) for column in own] if each.inputs else []
            yield from found or each.columns(name)

    def _emit(self, results: Results, states: State | None) -> Output:
        if not self._method:
            self._note(results.windows)
            yield from super()._emit(results, states)
            return
        windows, rejected = results.windows, np.zeros(len(results.windows.key), np.bool_)
        if any(flags.any() for flags in results.faults.values()):
            rejected = yield from self.batch_of(results).rejected(results.faults)
        ours = {KEY: windows.key, WINDOW: windows.number, _REJECTED: rejected}
        ours[_WAITS] = np.ones_like(rejected)
        ours |= zip(order_columns(self.order_width), np.array(results.order.T), strict=True)
        values = {self.saved_name(each.name): each for each in results.values}
        names = [each.name for each in results.values]
        for filled in self._fill(windows.key, pl.DataFrame(ours | values), names):
            yield from super()._emit(filled, states)
            states = None
        if states is not None:
            none = np.empty(0, np.int64)
            header = [column.clear() for column in results.values]
            nothing = Results(windows.take(none), results.order[none], header)
            yield replace(self.batch_of(nothing), states=states)

    def _note(self, windows: Closed) -> None:
        """Remember each key's latest result.

        With no column to fill, only where a gap may begin matters.
        """
        latest = pl.DataFrame({KEY: windows.key, WINDOW: windows.number, TIME: windows.end - 1})
        self._remember(_with_flags(latest.filter(latest[KEY].is_last_distinct())))

    def _after_closing(self) -> Output:
        """Emit the results that have waited longer than `max_gap` for a column's next value."""
        cold = self._cold["unfilled"]
        if not cold and self._due == END:
            return
        horizon = self._horizon(self._reached, self._longest)
        while True:
            if self._due < horizon:
                waiting = self._live().filter(_WAITS)
                keys, times = waiting[KEY].to_numpy(), waiting[TIME].to_numpy()
                self._due = int(times[times >= horizon].min(initial=END))
                if len(due := keys[times < horizon]):
                    for filled in self._fill(due, None, [*self._names()]):
                        yield from super()._emit(filled, None)
            if not (cold and cold.earliest() < horizon):
                return
            self.setup.state.fit(self)
            self.load({"unfilled": cold.between(high=next_stop([cold])).take()})

    def _fill(self, keys: Ints, new: pl.DataFrame | None, names: list[str]) -> Iterator[Results]:
        """These keys' results that are ready, each after the empty windows that lead up to it."""
        self._places = grown(self._places, int(keys.max()) + 1)
        first, count = self._places[np.unique(keys)].T
        frames = [self._known[ranges(first, count)[0]].drop(TIME), new]
        rows = columns.concat([each for each in frames if each is not None and len(each)])
        by_key = np.argsort(rows[KEY].to_numpy(), kind="stable")
        rows, nulls = rows[by_key], columns.repeated(None, len(rows))
        timeline = gaps.Timeline(rows[KEY].to_numpy(), rows[WINDOW].to_numpy(), self._grid)
        fillers = {
            name: gaps.filler(self._method, self._owner(name))(
                rows.get_column(self.saved_name(name), default=nulls).alias(name),
                timeline,
                self._longest,
            )
            for name in names
        }
        horizon = END if self.repeats_format_1 else self._horizon(self._reached, self._longest)
        needed, held_back, time = timeline.plan(fillers.values(), horizon)
        ready = np.flatnonzero(columns.flags(rows[_WAITS]) & ~held_back)
        used = [*order_columns(self.order_width), *map(self.saved_name, names)]
        kept = [KEY, WINDOW, _REJECTED, *(name for name in dict.fromkeys(used) if name in rows)]
        marked = timed(rows[kept], time).hstack([pl.Series(_WAITS, held_back)])
        self._remember(marked.filter(needed))
        yield from self._results(rows, ready[np.argsort(by_key[ready])], timeline, fillers)

    def _results(
        self,
        rows: pl.DataFrame,
        ready: Ints,
        timeline: gaps.Timeline,
        fillers: Mapping[str, gaps.Filler],
    ) -> Iterator[Results]:
        order, rejected = order_of(rows, self.order_width), columns.flags(rows[_REJECTED])
        missing = timeline.missing(ready, self._longest)
        for place, short in with_gaps(missing, RESULTS_AT_ONCE):
            row = ready[place]
            start, end = self._grid.bounds(timeline.numbers[row] - short)
            # An hour or a day that a clock change skipped is no window.
            real = (start < end) & ~(rejected[row] & (short == 0))
            row, short, start, end = (each[real] for each in (row, short, start, end))
            incomplete, number = self.is_incomplete(start), timeline.numbers[row] - short
            values = [columns.without(each.at(row, short), incomplete) for each in fillers.values()]
            windows = Closed(timeline.keys[row], number, start, end, start, end, np.empty((0, 0)))
            yield Results(windows, order[row], values)

    def _remember(self, results: pl.DataFrame) -> None:
        """Replace what is remembered of these results' keys. The results come key by key."""
        keys = results[KEY].to_numpy()
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        self._places = grown(self._places, int(keys.max(initial=-1)) + 1)
        self._places[keys[starts], 0] = len(self._known) + starts
        self._places[keys[starts], 1] = np.diff(starts, append=len(keys))
        self._known = columns.concat([self._known, results]) if len(self._known) else results
        times = results[TIME].to_numpy()[columns.flags(results[_WAITS])]
        self._due = int(times.min(initial=self._due))
        if len(self._known) > 2 * self._compacted + RESULTS_AT_ONCE or self._known.n_chunks() > 32:
            self._start_from(self._live())

    def _start_from(self, results: pl.DataFrame) -> None:
        self._known, self._places = pl.DataFrame(), np.zeros((0, 2), np.int64)
        self._due, self._compacted = END, len(results)
        self._remember(_with_flags(results).rechunk())

    def _live(self) -> pl.DataFrame:
        return self._known[ranges(*self._places.T)[0]]

    def _horizon(self, watermark: int, longest: int) -> int:
        """A result whose time is before this is more than `longest` from any to come."""
        if watermark == END:
            return END
        next_start = self._grid.bounds(np.array([self._grid.first_open(watermark)]))[0]
        return max(int(next_start[0]) - longest - 1, START)

    def _expire(self) -> None:
        super()._expire()
        table = self._cold["filled"]
        # Taken rather than left to expire, so that its earliest time stays exact.
        if table and table.earliest() < (horizon := self._horizon(self._reached, self._memory)):
            for span in key_spans([table], high=horizon):
                table.between(high=horizon, keys=span).take()

    def _times(self) -> Ints:
        """The TIME of each hot key's remembered results."""
        times: Ints = self._known[TIME].to_numpy()[self._places[self._places[:, 1] > 0, 0]]
        return times

    def _earliest_result_to_come(self) -> int:
        if not self._method if self.repeats_format_1 else self.setup.late_gaps:
            return END
        times = self._times()
        cold = min(self._cold[name].earliest() for name in ("filled", "unfilled"))
        followable = times >= self._horizon(self._reached, self._memory)
        earliest = int(times.min(initial=cold, where=followable))
        return END if earliest == END else self._grid.end(self._grid.first_open(earliest) + 1) - 1

    def pending(self) -> int:
        pending, cold = super().pending(), self._cold["unfilled"]
        if self._longest == END or not (cold or self._due < END):
            return pending
        latest = int(self._live().filter(_WAITS)[TIME].to_numpy().max(initial=cold.latest()))
        if latest == START:
            return pending
        last = self._grid.windows_of(np.array([latest + 1 + self._longest]))[1]
        return max(pending, self._grid.end(int(last[0])))

    def size(self) -> int:
        return super().size() + int(self._known.estimated_size())

    def _numbered_tables(self) -> State:
        live = self._live()
        waits = live.select(pl.col(_WAITS).any().over(KEY)).to_series()
        followable = live[TIME] >= self._horizon(self._reached, self._memory)
        own = {"filled": live.filter(~waits & followable), "unfilled": live.filter(waits)}
        return super()._numbered_tables() | own

    def _load(self, name: str, table: pl.DataFrame) -> None:
        if name not in ("filled", "unfilled"):
            super()._load(name, table)
            return
        if TIME not in table:
            table = timed(table, self._grid.bounds(table[WINDOW].to_numpy())[1] - 1)
        keys = pl.Series(KEY, self.labels.numbers_of(table))
        results = table.drop(KEY, *self.labels.saved_as).hstack([keys])
        self._remember(_with_flags(results).sort(KEY, WINDOW))


def _with_flags(results: pl.DataFrame) -> pl.DataFrame:
    lacking = (name for name in (_WAITS, _REJECTED) if name not in results)
    return results.hstack([columns.repeated(False, len(results)).alias(n) for n in lacking])


def with_gaps(missing: Ints, step: int) -> Iterator[tuple[Ints, Ints]]:
    """Each row after so many empty windows: the row, and how many places each is short of it."""
    ends = np.cumsum(missing + 1)
    for at in range(0, int(ends[-1]) if len(ends) else 0, step):
        places = np.arange(at, min(at + step, int(ends[-1])))
        row = np.searchsorted(ends, places, "right")
        yield row, ends[row] - 1 - places
