"""What the window operators share. An operator cuts the windows; its function makes the results."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import FORM, KEY, Batch, Rejects
from streamjoin.formats import times
from streamjoin.kernels.arrays import Flags, Floats, Ints
from streamjoin.operators.base import Output, Setup, State, Stateful
from streamjoin.operators.window.accumulators import Accumulators, States
from streamjoin.operators.window.kept import KeptRows
from streamjoin.operators.window.labels import Labels
from streamjoin.plan.reductions import Application, Reduction
from streamjoin.windows.durations import END, START
from streamjoin.windows.engines import Closed, CountedWindows, GridWindows, array_column, array_of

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

    @abstractmethod
    def read(
        self, operator: "WindowOperator", batch: Batch
    ) -> tuple[States, list[pl.Series], dict[str, Flags]]:
        """Each row's state, the columns to keep, and the rows to reject."""

    @abstractmethod
    def results(self, operator: "WindowOperator", closed: Closed) -> Iterator[Results]: ...

    def header(self) -> list[pl.Series] | None:
        """Its columns with no rows, if it knows them."""
        return None

    def expect(self, header: list[pl.Series]) -> None:  # noqa: B027
        """Its columns will be these."""

    def size(self) -> int:
        return 0

    def save(self, operator: "WindowOperator", held: pl.Series) -> State:
        """`held` has the keys that have rows in the operator."""
        return {}

    def restore(self, state: State) -> None:  # noqa: B027
        pass


class WindowOperator(Stateful):
    def __init__(self, spec: Spec, setup: Setup, function: WindowFunction) -> None:
        self.spec, self.setup, self.function = spec, setup, function
        self.layout = spec.layout(setup.order_widths[0], setup.ranked)
        self.order_width = spec.order_width(setup.order_widths[0], setup.ranked)
        self.form: str | None = None
        self._passed = START
        self._clear()

    def _clear(self) -> None:
        self.labels, self.accumulators = Labels(self.spec.key), Accumulators(self.layout)
        on_grid, function = self.spec.window.on_grid, self.function
        self.kept = KeptRows(
            self.layout.order_width if on_grid and function.needs_order else 0,
            in_order=not on_grid,
            by_pane=on_grid and not function.needs_repeats,
        )
        self._engines = self._start_engines()

    @abstractmethod
    def _start_engines(self) -> Sequence[Engine]: ...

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

    def earliest_row_to_come(self) -> int:
        """Of the next window of a key that has no rows here."""
        return self.watermark

    def _earliest_result_to_come(self) -> int:
        return END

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
                for results in self.function.results(self, closed):
                    yield from self._emit(results, self._for_rollup(closed))
        if any_closed:
            self._release_rows()
        self.accumulators.compact([each for engine in self._engines for each in engine.arrays()])
        if ending and (header := self.function.header()) is not None:
            # No rows, so that even an output without results has its columns.
            none = np.empty(0, np.int64)
            windows = Closed(none, none, none, none, none, none, np.empty((0, 0)))
            yield self.batch_of(Results(windows, none.reshape(0, self.order_width), header))
        watched = self.setup.watched and watermark < END
        earliest = self._earliest_result_to_come() if watched else END
        self._passed = max(self._passed, min(watermark, earliest))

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
        return self.labels.spell(tables) | {"types": self._types()}

    def _by_part(self, slots: Floats) -> list[pl.Series]:
        return self.accumulators.to_columns(self.accumulators.fetch(slots), self.layout.merged)

    def _from_parts(self, table: pl.DataFrame) -> tuple[Floats, pl.DataFrame]:
        states, rest = self.accumulators.from_columns(table, self.layout.merged)
        return self.accumulators.store(states), rest

    def _types(self) -> pl.DataFrame:
        """One row of nulls, since a change of parallelism drops a table without rows."""
        return pl.DataFrame(schema=self.accumulators.types).clear(1)

    def passed(self) -> int:
        return self._passed

    def held(self) -> int:
        return self.labels.keys.count

    def needed(self) -> int:
        return max(engine.live_keys() for engine in self._engines)

    def size(self) -> int:
        parts = (self.labels, self.accumulators, self.kept, self.function, *self._engines)
        return sum(part.size() for part in parts)

    def save(self) -> State:
        state = self._save_rows()
        held = pl.concat([state[name][KEY] for name in ("kept", "waiting") if name in state])
        meta = pl.DataFrame(
            {FORM: [self.form], "passed": [self._passed]}, {FORM: pl.String, "passed": pl.Int64}
        )
        return state | {"meta": meta, "types": self._types()} | self.function.save(self, held)

    def _save_rows(self, **more: pl.DataFrame) -> State:
        """The tables whose rows belong to keys."""
        self._release_rows()
        tables = {"kept": self.kept.rows(), **more}
        for engine in self._engines:
            for name, table in engine.save().items():
                parts = self._by_part(array_of(table["state"]))
                tables[name] = table.drop("state").rename({"key": KEY}).hstack(parts)
        return self.labels.spell(tables)

    def restore(self, state: State) -> None:
        self._clear()
        self.form = next(iter(state["meta"][FORM].drop_nulls()), None)
        self._passed = min(state["meta"]["passed"])
        self._learn(state)
        for engine in self._engines:
            tables = {}
            for name in engine.TABLES:
                slots, rest = self._from_parts(self.labels.numbered(state[name]))
                tables[name] = rest.rename({KEY: "key"}).hstack([array_column("state", slots)])
            engine.restore(tables)
        self.kept.add(self.labels.numbered(state["kept"]))
        self.function.restore(state)

    def _learn(self, state: Mapping[str, pl.DataFrame]) -> None:
        self.labels.learn(state["labels"])
        # Tasks that met different types leave JSON, and only numbers can be of different types.
        known = state["types"].schema.items()
        self.accumulators.types = {name: dtype for name, dtype in known if dtype != columns.JSON}
