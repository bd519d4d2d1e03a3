"""What the window operators share. An operator cuts the windows; its function makes the results.

State is saved and evicted as the same tables. Each row has its KEY, the key's columns, and a TIME
before which it does not expire, so any rows may be loaded beside those that are hot.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from streamjoin.data.batch import FORM, KEY, TIME, Batch, Rejects
from streamjoin.formats import times
from streamjoin.kernels.arrays import Flags, Floats, Ints
from streamjoin.operators.base import Output, Setup, State, Stateful
from streamjoin.operators.window import saved
from streamjoin.operators.window.accumulators import Accumulators, States
from streamjoin.operators.window.kept import POSITION, ROW_TIME, KeptRows, order_of
from streamjoin.operators.window.labels import Labels
from streamjoin.plan.reductions import Application, Reduction
from streamjoin.state.table import Lookup, Selection
from streamjoin.windows.durations import END, START
from streamjoin.windows.engines import Closed, CountedWindows, GridWindows, array_of

Spec = Reduction | Application
Engine = GridWindows | CountedWindows


@dataclass(frozen=True)
class Results:
    """Result rows: the window that each is of, its order, and its own columns."""

    windows: Closed
    order: Ints
    values: list[pl.Series]
    # The rows that must be rejected, by the reason.
    faults: Mapping[str, Flags] = field(default_factory=dict)


class WindowFunction(ABC):
    # Whether it needs a window's rows; and if so, whether in order, and whether with repeats.
    keeps_rows = needs_order = needs_repeats = True
    # The table of what it remembers of each key, and for how long after the key's last row.
    tables: tuple[str, ...] = ()
    memory = END

    @abstractmethod
    def read(
        self, operator: "WindowOperator", batch: Batch
    ) -> tuple[States, list[pl.Series], dict[str, Flags]]:
        """Each row's state, the columns to keep, and the rows to reject."""

    @abstractmethod
    def kept_in(self, operator: "WindowOperator", table: pl.DataFrame) -> list[pl.Series]:
        """The columns to keep, from a saved table."""

    @abstractmethod
    def results(self, operator: "WindowOperator", closed: Closed) -> Iterator[Results]: ...

    def header(self) -> list[pl.Series] | None:
        """Its columns with no rows, if it knows them."""
        return None

    def expect(self, header: list[pl.Series]) -> None:  # noqa: B027
        """Its columns will be these."""

    def trust(self) -> None:  # noqa: B027
        """Rows that it fails on are no sign of a mistake in the job."""

    def size(self) -> int:
        return 0

    def save(self, operator: "WindowOperator", held: pl.Series) -> State:
        """`held` has the keys that have rows in the operator."""
        return {}

    def load(self, table: pl.DataFrame) -> None:  # noqa: B027
        pass

    def clear(self) -> None:  # noqa: B027
        pass


class WindowOperator(Stateful):
    # Tables of which a key's rows may be partly hot and partly cold.
    SCATTERED: tuple[str, ...] = ()
    # Tables whose rows leave and come back with all of their key's.
    WHOLE: tuple[str, ...] = ()
    # While steps that format 1 took are repeated, it takes and emits the rows that it did then.
    repeats_format_1 = False

    def __init__(self, spec: Spec, setup: Setup, function: WindowFunction) -> None:
        self.spec, self.setup, self.function = spec, setup, function
        self.layout = spec.layout(setup.order_widths[0], setup.ranked)
        self.order_width = spec.order_width(setup.order_widths[0], setup.ranked)
        self.form: str | None = None
        self._whole = (*self.WHOLE, *function.tables)
        self._cold = {
            name: setup.state.table(name, by_key=name != "waiting")
            for name in (*self.SCATTERED, *self._whole)
        }
        self._passed = START
        # The watermark up to which every key's windows have closed.
        self._reached = START
        self.labels, self.accumulators = Labels(spec.key), Accumulators(self.layout)
        self._clear()

    def _clear(self) -> None:
        """Empty the hot part."""
        self.labels, self.accumulators = self.labels.emptied(), self.accumulators.emptied()
        self.function.clear()
        self._clear_rows()

    def _clear_rows(self) -> None:
        on_grid, function = self.spec.window.on_grid, self.function
        self.kept = KeptRows(
            self.layout.order_width if on_grid and function.needs_order else 0,
            function.kept_in(self, pl.DataFrame()),
            in_order=not on_grid,
            by_pane=on_grid and not function.needs_repeats,
        )

    @abstractmethod
    def _engines(self) -> Sequence[Engine]: ...

    @abstractmethod
    def accept(self, batch: Batch) -> Generator[Rejects, None, Batch]:
        """Take rows in, and return those that count."""

    @abstractmethod
    def _close(self, watermark: int) -> Iterator[Closed]: ...

    @abstractmethod
    def _release_rows(self) -> None:
        """Drop the kept rows that no later window covers."""

    @abstractmethod
    def _time_of(self, end: Ints) -> Ints:
        """The event time of a window's result."""

    @abstractmethod
    def _numbered_tables(self) -> State:
        """The hot part, with keys as numbers and states as the engines have them."""

    @abstractmethod
    def _load(self, name: str, table: pl.DataFrame) -> None:
        """Add a saved table's rows to the hot part."""

    def earliest_row_to_come(self) -> int:
        """The earliest time of a row in the next window of a key that has no rows here."""
        return self._reached

    def _earliest_result_to_come(self) -> int:
        return END

    def _after_closing(self) -> Output:
        yield from ()

    def process(self, port: int, batch: Batch) -> Output:
        yield from self.accept(batch)

    def _read(
        self, batch: Batch, late: Flags, late_by: int
    ) -> Generator[Rejects, None, tuple[Batch, Ints | slice, States, list[pl.Series]]]:
        """The rows that count, which those are, their states, and the columns to keep."""
        self.form = self.form or batch.form
        states, kept, faults = self.function.read(self, batch)
        faults["late"] = late
        good = yield from batch.without(faults, late_by)
        if len(good) == len(batch):
            return good, slice(None), states, kept
        rows = np.flatnonzero(~np.any(list(faults.values()), axis=0))
        return good, rows, states.take(rows), [column[rows] for column in kept]

    def advance(self, watermark: int) -> Output:
        ending, self.watermark = watermark == END > self.watermark, watermark
        any_closed = False
        for closed in self._close(watermark):
            if len(closed.key):
                any_closed = True
                self.accumulators.make_unknown(closed.states, self.is_incomplete(closed.start))
                for results in self.function.results(self, closed):
                    yield from self._emit(results, self._for_rollup(closed))
        self._reached = watermark
        yield from self._after_closing()
        self._expire()
        if any_closed:
            self._release_rows()
        self.accumulators.compact([each for engine in self._engines() for each in engine.arrays()])
        if ending and (header := self.function.header()) is not None:
            # No rows, so that even an output without results has its columns.
            none = np.empty(0, np.int64)
            windows = Closed(none, none, none, none, none, none, np.empty((0, 0)))
            yield self.batch_of(Results(windows, none.reshape(0, self.order_width), header))
        watched = self.setup.watched and watermark < END
        earliest = self._earliest_result_to_come() if watched else END
        self._passed = max(self._passed, min(watermark, earliest))

    def is_incomplete(self, start: Ints) -> Flags:
        """Which windows may have had rows before this step was added to its job."""
        window, since = self.spec.window, self.setup.since
        if since == START or window.kind == "tuple" or window.size == "all":
            return np.zeros(len(start), np.bool_)
        return start <= since + (window.silence if window.kind == "session" else 0)

    def _expire(self) -> None:
        """Drop the cold rows that are of no more use."""
        for name in self.function.tables if self.function.memory < END else ():
            self._cold[name].expire(max(self.earliest_row_to_come() - self.function.memory, START))
        for table in self._cold.values() if self._reached == END else ():
            table.clear()

    def _emit(self, results: Results, states: State | None) -> Output:
        yield (yield from replace(self.batch_of(results), states=states).without(results.faults))

    def batch_of(self, results: Results) -> Batch:
        windows = results.windows
        bounds = [
            times.write(name, bound, self.form, self.setup.timezone)
            for name, bound in (("window_start", windows.start), ("window_end", windows.end))
        ]
        rows = pl.DataFrame([*self.labels.of(windows.key), *bounds, *results.values])
        key = self.labels.keys.texts(windows.key) if self.spec.key else None
        return Batch(rows, self._time_of(windows.end), results.order, key, self.form)

    def _for_rollup(self, closed: Closed) -> State | None:
        if not self.setup.rolled_up:
            return None
        windows = pl.DataFrame({KEY: closed.key, "start": closed.start, "end": closed.end})
        tables = {"windows": windows.hstack(self._by_part(closed.states))}
        if self.function.keeps_rows:
            tables["kept"] = self.kept.within(closed)
        return {name: self.labels.spelt(each) for name, each in tables.items()} | self._types()

    def _by_part(self, slots: Floats) -> list[pl.Series]:
        return saved.to_columns(self.layout, self.accumulators.fetch(slots), self.layout.merged)

    def _states_in(self, table: pl.DataFrame, *, of_rows: bool = False) -> States:
        parts = self.accumulators.parts if of_rows else self.layout.merged
        ever = self.spec.window.size == "all"
        return saved.from_columns(self.layout, table, parts, ever=ever, of_rows=of_rows)

    def _load_engine(self, engine: Engine, name: str, table: pl.DataFrame) -> None:
        slots = self.accumulators.store(self._states_in(table))
        engine.load(name, table, self.labels.numbers_of(table), slots)

    def _load_kept(self, table: pl.DataFrame, panes: Ints | None = None) -> None:
        if self.function.keeps_rows:
            positions, time = table[POSITION].to_numpy(), table[ROW_TIME].to_numpy()
            order = order_of(table, self.layout.order_width)
            values = self.function.kept_in(self, table)
            self.kept.add(self.labels.numbers_of(table), positions, time, order, values, panes)

    def load(self, tables: Mapping[str, pl.DataFrame | None]) -> None:
        for name, table in tables.items():
            if table is None or name not in self._cold or not len(table):
                continue
            if name in self.function.tables:
                self.function.load(table)
            else:
                self._load(name, table)

    def _find(self, keys: pl.Series) -> tuple[Lookup, dict[str, Selection]]:
        """The cold rows that must come back before these keys' state is used."""
        lookup = Lookup(keys)
        return lookup, {name: self._cold[name].of_keys(lookup) for name in self._whole}

    def _any_key_is_cold(self) -> bool:
        return any(self._cold[name] for name in self._whole)

    def _recall(self, found: Mapping[str, Selection]) -> None:
        self.load({name: selection.take() for name, selection in found.items()})

    def cold_state_of(self, keys: pl.Series) -> State:
        """A copy of these keys' cold state."""
        lookup, wanted = Lookup(keys), keys.implode()
        found = {
            name: (table.between() if name == "waiting" else table.of_keys(lookup)).read()
            for name, table in self._cold.items()
        }
        return {
            n: rows.filter(rows[KEY].is_in(wanted)) for n, rows in found.items() if rows is not None
        }

    def _types(self) -> State:
        return {"types": self.accumulators.saved_types()}

    def _learn_types(self, state: Mapping[str, pl.DataFrame]) -> None:
        self.accumulators.types = {}
        self.accumulators.learn_saved(state["types"])

    def may_emit_from(self, time: int) -> None:
        self._passed = min(self._passed, time)

    def passed(self) -> int:
        return self._passed

    def is_divisible(self) -> bool:
        spec = self.spec
        if not isinstance(spec, Reduction) or spec.rollup or self.setup.rolled_up:
            return False
        # A user's function may not be safe on several threads.
        if any(each.inputs for each in spec.aggregates.values()):
            return False
        return not self.setup.watched or (spec.window.kind == "time" and not spec.fills_gaps)

    def held(self) -> int:
        return self.labels.keys.count

    def needed(self) -> int:
        return max(engine.live_keys() for engine in self._engines())

    def size(self) -> int:
        parts = (self.labels, self.accumulators, self.kept, self.function, *self._engines())
        return sum(part.size() for part in parts)

    def _engine_tables(self, engine: Engine) -> State:
        return {
            name: table.drop("state")
            .rename({"key": KEY})
            .hstack(self._by_part(array_of(table["state"])))
            for name, table in engine.save().items()
        }

    def _tables(self, *, clear: bool) -> Iterator[tuple[str, pl.DataFrame]]:
        """Each in turn. If the hot part is cleared, that is before its keys take more memory."""
        self._release_rows()
        labels, tables = self.labels, self._numbered_tables()
        own = self.function.save(self, labels.keys.texts(tables["kept"][KEY].to_numpy()))
        if clear:
            self._clear()
        yield from ((name, labels.spelt(tables.pop(name))) for name in list(tables))
        yield from own.items()

    def evict(self) -> None:
        for name, table in self._tables(clear=True):
            self._cold[name].append(table)

    def save(self) -> State:
        meta = pl.DataFrame(
            {FORM: [self.form], "passed": [self._passed]}, {FORM: pl.String, "passed": pl.Int64}
        )
        return dict(self._tables(clear=False)) | {"meta": meta} | self._types()

    def restore(self, state: State) -> None:
        self._reached = self.watermark
        self._clear()
        self.form = next(iter(state["meta"][FORM].drop_nulls()), None)
        self._passed = min(state["meta"]["passed"])
        self._learn_types(state)
        self.load(state)


def timed(table: pl.DataFrame, time: Ints) -> pl.DataFrame:
    return table.hstack([pl.Series(TIME, time, pl.Int64)])
