"""Aggregates over windows of every kind."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import FORM, KEY, Batch
from streamjoin.errors import RunError
from streamjoin.formats import times
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.base import Output, Setup, State, Stateful
from streamjoin.operators.expressions import Expression
from streamjoin.operators.values import BatchValues
from streamjoin.operators.waiting import Waiting
from streamjoin.operators.window.labels import Labels
from streamjoin.plan.reductions import Reduction
from streamjoin.windows.durations import END, START
from streamjoin.windows.engines import (
    RESULTS_AT_ONCE,
    Closed,
    CountedWindows,
    GridWindows,
    state_column,
    states_of,
)
from streamjoin.windows.filling import Filler
from streamjoin.windows.kept import KeptRows, by_key
from streamjoin.windows.layout import Layout, identity


class Reduce(Stateful):
    """Lifts rows into states, lets the engines of `windows` merge them, and writes the results."""

    def __init__(self, reduction: Reduction, setup: Setup) -> None:
        self._spec, self._setup = reduction, setup
        self.layout = setup.layout or Layout(
            reduction.aggregates, setup.order_widths[0], ranked=setup.ranked
        )
        self.order_width = self.layout.order(np.empty((0, self.layout.width))).shape[1]
        window = reduction.window
        self._grid = window.grid(setup.timezone) if window.on_grid else None
        self._names = [column for column in reduction.used if isinstance(column, str)]
        self._expressions = {
            identity(each): Expression(each, reduction.key)
            for each in reduction.used
            if not isinstance(each, str)
        }
        self._longest_fill = min(reduction.max_gap, window.silence)
        bound = self._longest_fill if reduction.fill else window.silence
        self.lag = (
            bound if bound < END and (reduction.fill or window.kind in ("session", "tuple")) else 0
        )
        self._columns = reduction.columns
        self._form: str | None = None
        self._passed = START
        self._changed: list[pl.Series] = []
        self._next_early = START
        self._clear()

    def _clear(self) -> None:
        spec, grid = self._spec, self._grid
        self._labels = Labels(spec.key)
        self._panes = grid and GridWindows(grid, self.layout, self.watermark)
        self._counted = (
            None if spec.window.kind == "time" else CountedWindows(spec.window, self.layout)
        )
        self._filler = Filler(grid, spec.fill, self._longest_fill) if grid and spec.fill else None
        self._waiting, self._kept = Waiting(), KeptRows(columns.concat, in_order=grid is None)

    def needs(self, port: int) -> Sequence[str]:
        inner = [name for each in self._expressions.values() for name in each.needs]
        return [] if self._spec.rollup else self._names + inner

    def process(self, port: int, batch: Batch) -> Output:
        self._form = self._form or batch.form
        if not len(batch):
            return
        if self._spec.rollup:
            self._merge(batch.states)
            return
        deadlines = batch.time
        if self._grid:
            first, last = self._grid.windows_of(batch.time)
            deadlines = self._grid.bounds(first)[1] - 1
        values = BatchValues(batch.rows, self._expressions)
        states = self.layout.lift(values, batch.time, batch.order)
        kept = self._to_keep(batch, values)
        faults = values.faults | {"late": deadlines < self.watermark}
        late_by = self.watermark - int(deadlines.min())
        good = yield from batch.without(faults, late_by)
        if len(good) < len(batch):
            rows = np.flatnonzero(~np.any(list(faults.values()), axis=0))
            states, kept = states.take(rows, 0), [column[rows] for column in kept]
            first, last = (first[rows], last[rows]) if self._grid else (rows, rows)
        if self._spec.early:
            self._changed.append(good.key_texts().unique())
        if self._panes:
            keys = self._labels.number(good)
            self._panes.add(keys, first, last, states)
            self._keep(keys, good.time, good, kept, first + last)
        else:
            labels = [
                json_rows.column(good.rows, name).alias(f"key {name}") for name in self._spec.key
            ]
            self._waiting.add(
                replace(good, rows=pl.DataFrame([*labels, state_column(states), *kept]))
            )

    def _to_keep(self, batch: Batch, values: BatchValues) -> list[pl.Series]:
        return self.layout.keep(values)

    def _keep(
        self, keys: Ints, positions: Ints, batch: Batch, kept: list[pl.Series], panes: Ints | None
    ) -> None:
        if not self.layout.kept or not len(keys):
            return
        fields = {"key": keys, "position": positions, "time": batch.time}
        if panes is not None and all(part.kind == "texts" for part in self.layout.kept):
            fields["pane"] = panes
        elif panes is not None:
            fields |= {f"order {i}": np.array(rank) for i, rank in enumerate(batch.order.T)}
        self._kept.add(pl.DataFrame(fields).hstack(kept))

    def _merge(self, states: Mapping[str, pl.DataFrame] | None) -> None:
        if states is None:
            return
        assert self._grid and self._panes
        tables = self._labels.learn(dict(states))
        keys, starts, ends = (
            tables["windows"][n].to_numpy(writable=True) for n in ("key", "start", "end")
        )
        first, last = self._grid.windows_of(ends - 1)
        if not np.array_equal(self._grid.windows_of(starts), (first, last)):
            raise RunError(f"the windows being rolled up do not always nest in {self._spec.window}")
        self._panes.add(keys, first, last, states_of(tables["windows"]))
        if self.layout.kept:
            rows = tables["kept"]
            panes = pl.Series("pane", np.add(*self._grid.windows_of(rows["time"].to_numpy())))
            self._kept.add(rows.with_columns(panes) if "pane" in rows else rows)

    def advance(self, watermark: int) -> Output:
        ending, self.watermark = watermark == END > self.watermark, watermark
        any_closed = False
        for closed in self._close(watermark):
            if len(closed.key):
                any_closed = True
                yield from self._results(closed)
        if any_closed and self.layout.kept:
            self._release_rows()
        if ending:
            yield from self._header()
        self._passed = max(self._passed, min(watermark, self._earliest_to_come()))

    def _close(self, watermark: int) -> Iterator[Closed]:
        grid, counted = self._grid, self._counted
        if self._panes and grid:
            for closed in self._panes.advance(watermark):
                if counted:
                    # A running window counts each slide's pane as one row, at its last instant.
                    closed = counted.add(closed.key, closed.end - 1, closed.states)[1]
                    start = grid.bounds(grid.windows_of(closed.start)[0])[0]
                    closed = replace(closed, start=start, end=closed.end + 1)
                yield closed
        elif counted and (released := self._waiting.release(watermark)):
            names = {f"key {name}": name for name in self._spec.key}
            for at in range(0, len(released), RESULTS_AT_ONCE):
                batch = released.slice(at, at + RESULTS_AT_ONCE)
                keys = self._labels.number(
                    replace(batch, rows=batch.rows[list(names)].rename(names))
                )
                positions, closed = counted.add(keys, batch.time, states_of(batch.rows))
                self._keep(
                    keys, positions, batch, batch.rows.drop("state", *names).get_columns(), None
                )
                yield closed
        if counted:
            yield from counted.advance(watermark)

    def _release_rows(self) -> None:
        if counted := self._counted:
            self._kept.retain(lambda keys, positions: positions >= counted.first_needed(keys))
        elif self._grid and self._panes:
            start = self._grid.bounds(np.array([self._panes.first_open]))[0]
            self._kept.retain(lambda _, positions: positions >= start)

    def _results(self, closed: Closed) -> Output:
        kept, finished = self._finish(closed)
        self._columns = [column.name for column in finished]
        order = self.layout.order(closed.states)
        batch = self._batch(closed.key, closed.start, closed.end, finished, order)
        if self._setup.rolled_up:
            windows = pl.DataFrame({"key": closed.key, "start": closed.start, "end": closed.end})
            tables = {"windows": windows.hstack([state_column(closed.states)]), "kept": kept}
            batch = replace(batch, states=self._labels.spell(tables))
        if not (self._filler and self._grid):
            yield batch
            return
        ranks = {f"order {i}": np.array(rank) for i, rank in enumerate(order.T)}
        values = {f"value {column.name}": column for column in finished}
        counted = [name for name, each in self._spec.aggregates.items() if each.counts]
        results = pl.DataFrame({"key": closed.key, "number": closed.number} | values | ranks)
        states = batch.states
        for rows in self._filler.fill(results, [f"value {name}" for name in counted]):
            # An hour or a day that a clock change skipped is no window.
            rows = rows.filter(np.less(*self._grid.bounds(rows["number"].to_numpy())))
            start, end = self._grid.bounds(rows["number"].to_numpy())
            filled = [rows[name].alias(column.name) for name, column in values.items()]
            order = (
                rows.select(list(ranks)).to_numpy() if ranks else np.empty((len(rows), 0), np.int64)
            )
            yield replace(
                self._batch(rows["key"].to_numpy(), start, end, filled, order), states=states
            )
            states = None

    def _finish(self, closed: Closed) -> tuple[pl.DataFrame, list[pl.Series]]:
        if not self.layout.kept:
            return pl.DataFrame(), self.layout.finish(closed.states, None)
        grouped, back = by_key(closed)
        kept, spans = self._kept.of(grouped)
        finished = self.layout.finish(grouped.states, spans)
        return kept, [column[back] for column in finished]

    def _batch(
        self, keys: Ints, start: Ints, end: Ints, values: list[pl.Series], order: Ints
    ) -> Batch:
        bounds = [
            times.write(name, bound, self._form, self._setup.timezone)
            for name, bound in (("window_start", start), ("window_end", end))
        ]
        final = [columns.repeated(True, len(keys)).alias("final")] if self._spec.early else []
        rows = pl.DataFrame([*self._labels.of(keys), *bounds, *values, *final])
        # A tuple window that the end of a resumed job cuts short may be older than we have passed.
        time = end - 1 if self._grid else np.maximum(end, self._passed)
        key = self._labels.keys.texts(keys) if self._spec.key else None
        return Batch(rows, time, order, key, self._form)

    def _header(self) -> Output:
        """No rows, so that even an output without results has its columns."""
        none = np.empty(0, np.int64)
        values = [pl.Series(name, dtype=pl.Null) for name in self._columns]
        yield self._batch(none, none, none, values, np.empty((0, self.order_width), np.int64))

    def _earliest_to_come(self) -> int:
        if not self._setup.watched or self.watermark == END:
            return END
        if self._filler:
            return self._filler.earliest(self.watermark)
        if self._counted and (self._setup.bounded or self._spec.window.silence < END):
            return int(self._counted.unfinished().min(initial=END))
        return END

    def tick(self, now: int) -> Output:
        if not (self._spec.early and self._changed and now >= self._next_early):
            return
        changed, self._changed = pl.concat(self._changed).implode(), []
        self._next_early = now + self._spec.early
        # What a copy of the changed keys would emit if the input ended here.
        setup = replace(self._setup, rolled_up=False, watched=False, layout=self.layout)
        copy = type(self)(replace(self._spec, fill=None), setup)
        copy.watermark = self.watermark
        copy.restore(
            {
                name: table.filter(pl.col(KEY).is_in(changed)) if KEY in table else table
                for name, table in self.save().items()
            }
        )
        for batch in copy.advance(END):
            if isinstance(batch, Batch) and len(batch):
                yield replace(batch, rows=batch.rows.with_columns(final=False), early=True)

    def passed(self) -> int:
        return self._passed

    def pending(self) -> int:
        if self._panes:
            return self._panes.pending()
        assert self._counted
        silence = self._counted.rule.silence
        if silence == END or self._counted.rule.slide == 1:
            return self._waiting.pending()
        latest = int(self._counted.unfinished().max(initial=self._waiting.pending() - 1))
        return latest + silence + 1 if latest > START else START

    def held(self) -> int:
        return self._labels.keys.count

    def needed(self) -> int:
        return max(engine.live_keys() for engine in (self._panes, self._counted) if engine)

    def size(self) -> int:
        parts = (self._labels, self._panes, self._counted, self._filler, self._waiting, self._kept)
        return sum(part.size() for part in parts if part)

    def save(self) -> State:
        if self.layout.kept:
            self._release_rows()
        tables = {"kept": self._kept.rows()}
        for engine in (self._panes, self._counted):
            tables |= engine.save() if engine else {}
        if self._filler:
            tables["filled"] = self._filler.save(self.watermark)
        meta = pl.DataFrame(
            {FORM: [self._form], "passed": [self._passed]}, {FORM: pl.String, "passed": pl.Int64}
        )
        return self._labels.spell(tables) | {"waiting": self._waiting.save(), "meta": meta}

    def restore(self, state: State) -> None:
        self._clear()
        self._form = next(iter(state["meta"][FORM].drop_nulls()), None)
        self._passed = min(state["meta"]["passed"])
        self._waiting = Waiting.restored(state["waiting"])
        tables = self._labels.learn(
            {n: t for n, t in state.items() if n not in ("meta", "waiting")}
        )
        for engine in (self._panes, self._counted):
            if engine:
                engine.restore(tables)
        if "position" in tables["kept"]:
            self._kept.add(tables["kept"])
        if self._filler:
            self._filler.restore(tables["filled"])
