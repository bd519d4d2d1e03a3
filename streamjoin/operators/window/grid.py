"""Windows that close on a grid of times. Rows merge into panes as they come, in any order.

Rows wait their turn only for the aggregates that follow from one row to the next. Otherwise a
row never looks at cold state. When a window closes, its cold panes come back if they fit in
memory. If not, they are copied a span of keys at a time, and stay where they are until they expire.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import FORM, Batch, Rejects
from streamjoin.errors import RunError
from streamjoin.kernels.arrays import Floats, Ints
from streamjoin.operators.base import Setup, State
from streamjoin.operators.window.accumulators import set_unknown
from streamjoin.operators.window.base import Engine, Spec, WindowFunction, timed
from streamjoin.operators.window.kept import ROW_TIME
from streamjoin.operators.window.ordered import OrderingWindows
from streamjoin.plan.reductions import Reduction
from streamjoin.state.table import key_spans
from streamjoin.windows.durations import END, LATEST, START
from streamjoin.windows.engines import Closed, CountedWindows, GridWindows

# Marks a row that stands for a pane (see `folding.py`), and begins the names of its state's
# columns. Those that begin with the second are null, and have the type of a part's values.
FOLDED, TYPE_OF = "§pane ", "§type "
_OF_PANES = ("queues", "panes", "kept")


class TimeWindows(OrderingWindows):
    SCATTERED = (*_OF_PANES, "waiting")
    WHOLE: tuple[str, ...] = ("readings",)

    def __init__(self, spec: Spec, setup: Setup, function: WindowFunction) -> None:
        self._grid = spec.window.grid(setup.timezone)
        super().__init__(spec, setup, function)

    def _clear_rows(self) -> None:
        super()._clear_rows()
        self._panes = GridWindows(self._grid, self.accumulators, self._reached)

    def _engines(self) -> Sequence[Engine]:
        return [self._panes]

    def accept(self, batch: Batch) -> Generator[Rejects, None, Batch]:
        if FOLDED not in batch.rows:
            return (yield from self._accept_rows(batch))
        is_pane = columns.flags(batch.rows[FOLDED])
        # Read as rows, no panes would teach it the types of columns that are absent.
        if len(batch) and not is_pane.any():
            return (yield from self._accept_rows(batch))
        accepted = [(yield from self._accept_panes(batch.take(np.flatnonzero(is_pane))))]
        if not is_pane.all():
            accepted.append((yield from self._accept_rows(batch.take(np.flatnonzero(~is_pane)))))
        return Batch.concat(accepted)

    def _accept_panes(self, batch: Batch) -> Generator[Rejects, None, Batch]:
        self.form = self.form or batch.form
        # Its sender folds the good rows, so the function may see none but bad ones.
        self.function.trust()
        first = self._grid.windows_of(batch.time)[0]
        faults = {"late": first < self._grid.first_open(self.watermark)}
        types = (c.alias(c.name[len(TYPE_OF) :]) for c in batch.rows if c.name.startswith(TYPE_OF))
        faults |= dict.fromkeys(self.accumulators.learn_saved(types), np.ones(len(batch), np.bool_))
        # Its sender folds no row that may be late. A reject, as for its type, shows only the key.
        keys = columns.frame((batch.rows[name] for name in self.spec.key), len(batch))
        if (dropped := (yield from replace(batch, rows=keys).rejected(faults))).any():
            batch = batch.take(np.flatnonzero(~dropped))
        own = (c.alias(c.name[len(FOLDED) :]) for c in batch.rows if c.name.startswith(FOLDED))
        table = columns.frame(own, len(batch))
        states = self.accumulators.store(self._states_in(table))
        kept, windows = self.function.kept_in(self, table), self._grid.windows_of(batch.time)
        self._fold(batch, self.labels.number(batch), windows, states, kept)
        return batch

    def _accept_rows(self, batch: Batch) -> Generator[Rejects, None, Batch]:
        if not self.spec.follows_rows:
            return (yield from self._accept_at_once(batch))
        late = batch.time < self.watermark
        if self.repeats_format_1 and late.any():
            yield from self._accept_at_once(batch.take(np.flatnonzero(late)))
            batch, late = batch.take(np.flatnonzero(~late)), late[~late]
        late_by = self.watermark - int(batch.time.min(initial=self.watermark))
        batch, _, states, kept = yield from self._read(batch, late, late_by)
        self._wait(batch, states, kept)
        return batch

    def _accept_at_once(self, batch: Batch) -> Generator[Rejects, None, Batch]:
        """What depends on the row before is then unknown."""
        first, last = self._grid.windows_of(batch.time)
        late = first < self._grid.first_open(self.watermark)
        late_by = self.watermark - self._grid.end(int(first.min())) + 1 if late.any() else 0
        batch, rows, states, kept = yield from self._read(batch, late, late_by)
        keys, first, last = self.labels.number(batch), first[rows], last[rows]
        for part in (part for part in self.layout.merged if part.follows_rows):
            set_unknown(part, states.slots[:, self.layout.slots(part)], np.ones(len(keys), bool))
        self.accumulators.rank(states.slots, batch.time, batch.order)
        self._fold(batch, keys, (first, last), self.accumulators.store(states), kept)
        return batch

    def _fold(
        self,
        batch: Batch,
        keys: Ints,
        windows: tuple[Ints, Ints],
        states: Floats,
        kept: list[pl.Series],
    ) -> None:
        self._panes.add(keys, *windows, states)
        if self.function.keeps_rows:
            self.kept.add(keys, batch.time, batch.time, batch.order, kept, np.add(*windows))

    def swap(self, keys: pl.Series, state: State) -> bool:
        spec = self.spec
        has_only_panes = isinstance(spec, Reduction) and spec.folds and not spec.fills_gaps
        if not (has_only_panes and spec.window.kind == "time") or super().pending() > START:
            return False
        self._panes.drop(self.labels.known(keys))
        self.accumulators.learn_saved(state["types"])
        self.form = self.form or state["meta"][FORM][0]
        self.load(state)
        return True

    def _close(self, watermark: int) -> Iterator[Closed]:
        for batch, keys, states in self._in_order(watermark):
            kept = self.function.kept_in(self, batch.rows)
            self._fold(batch, keys, self._grid.windows_of(batch.time), states, kept)
        tables = {name: self._cold[name] for name in _OF_PANES}
        if any(tables.values()) and (high := self._reach(watermark)) > START:
            budget, spans = self.setup.state.budget, key_spans([*tables.values()], high=high)
            if len(spans) > 1 and len(spans) * budget.piece_bytes + self.size() > budget.limit // 6:
                yield from self._close_cold(watermark, high)
                return
            self.load({name: table.between(high=high).take() for name, table in tables.items()})
        yield from self._slide(watermark)

    def _reach(self, watermark: int) -> int:
        """The panes of the windows that close have their TIME before this."""
        until = self._grid.first_open(watermark)
        if until <= self._grid.first_open(self._reached):
            return START
        if watermark > LATEST:
            return END
        return self._grid.end(
            int(self._grid.windows_of(np.array([self._grid.end(until - 1) - 1]))[1][0])
        )

    def _close_cold(self, watermark: int, high: int) -> Iterator[Closed]:
        self.evict()
        tables = {name: self._cold[name] for name in _OF_PANES}
        for span in key_spans([*tables.values()], high=high):
            for name, table in tables.items():
                self.load({name: table.between(high=high, keys=span).read()})
            yield from self._slide(watermark)
            self._clear_rows()
            self.evict()
        self._reached = watermark
        self._clear_rows()

    def _slide(self, watermark: int) -> Iterator[Closed]:
        for closed in self._panes.advance(watermark):
            if self._any_key_is_cold():
                self._recall(self._find(self.labels.keys.texts(closed.key))[1])
            yield closed

    def _expire(self) -> None:
        super()._expire()
        self._cold["panes"].expire(self._reached)
        self._cold["queues"].expire(self._reached)
        if self._cold["kept"]:
            self._cold["kept"].expire(self.earliest_row_to_come())

    def earliest_row_to_come(self) -> int:
        return int(self._grid.bounds(np.array([self._grid.first_open(self._reached)]))[0][0])

    def _release_rows(self) -> None:
        self.kept.retain(lambda _, positions: positions >= self.earliest_row_to_come())

    def _time_of(self, end: Ints) -> Ints:
        return end - 1

    def pending(self) -> int:
        cold = [each.latest() + 1 for name in ("panes", "queues") if (each := self._cold[name])]
        if (waiting := super().pending()) > START:
            cold.append(self._grid.end(int(self._grid.windows_of(np.array([waiting - 1]))[1][0])))
        return max([self._panes.pending(), *cold])

    def _numbered_tables(self) -> State:
        tables, kept = self._engine_tables(self._panes), self.kept.rows()
        return (
            super()._numbered_tables()
            | {
                name: timed(tables[name], self._grid.bounds(tables[name][last].to_numpy())[1] - 1)
                for name, last in (("queues", "stamp"), ("panes", "last"))
            }
            | {"kept": timed(kept, kept[ROW_TIME].to_numpy())}
        )

    def _load(self, name: str, table: pl.DataFrame) -> None:
        if name in ("waiting", "readings"):
            super()._load(name, table)
        elif name == "kept":
            self._load_kept(table, np.add(*self._grid.windows_of(table[ROW_TIME].to_numpy())))
        else:
            self._load_engine(self._panes, name, table)


class RunningWindows(TimeWindows):
    """Totals since each key's start. A slide's pane counts as one row, at its last instant."""

    WHOLE = (*TimeWindows.WHOLE, "counted")

    def _clear(self) -> None:
        super()._clear()
        self._totals = CountedWindows(self.spec.window, self.accumulators)

    def _engines(self) -> Sequence[Engine]:
        return [self._panes, self._totals]

    def _close(self, watermark: int) -> Iterator[Closed]:
        for panes in super()._close(watermark):
            closed = self._totals.add(panes.key, panes.end - 1, panes.states)[1]
            start = self._grid.bounds(self._grid.windows_of(closed.start)[0])[0]
            yield replace(closed, start=start, end=closed.end + 1)
        yield from self._totals.advance(watermark)

    def _expire(self) -> None:
        super()._expire()
        self._cold["counted"].expire(self._totals.horizon(self._reached))

    def _numbered_tables(self) -> State:
        totals = self._engine_tables(self._totals)["counted"]
        return super()._numbered_tables() | {"counted": timed(totals, totals["seen"].to_numpy())}

    def _load(self, name: str, table: pl.DataFrame) -> None:
        if name == "counted":
            self._load_engine(self._totals, name, table)
        else:
            super()._load(name, table)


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
        self._learn_types(batch.states)
        windows = batch.states["windows"]
        first, last = self._grid.windows_of(windows["end"].to_numpy() - 1)
        if not np.array_equal(self._grid.windows_of(windows["start"].to_numpy()), (first, last)):
            raise RunError(f"the windows being rolled up do not always nest in {self.spec.window}")
        panes = windows.hstack([pl.Series("first", first), pl.Series("last", last)])
        self.load({"panes": panes, "kept": batch.states.get("kept")})
        return batch
