"""A function of each window's rows. `Reduce` cuts the windows and keeps the rows."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, Batch
from streamjoin.errors import JobError, RunError
from streamjoin.formats import python_rows
from streamjoin.kernels.arrays import Ints, ranges
from streamjoin.operators.base import Output, Setup, State
from streamjoin.operators.values import BatchValues
from streamjoin.operators.window.reduce import Reduce
from streamjoin.plan.reductions import Reduction
from streamjoin.windows.aggregates import Aggregate, Part
from streamjoin.windows.durations import END, START
from streamjoin.windows.engines import RESULTS_AT_ONCE, Closed
from streamjoin.windows.kept import by_key

WHOLE_ROWS = {"(rows)": Aggregate("rows", (Part("rows"),), np.asarray)}
# In front of the input's columns, while they are kept beside ours.
_THEIRS = "row "


@dataclass(frozen=True, kw_only=True)
class Application(Reduction):
    function: Callable[..., Any]
    previous: bool
    # The silence after which a key has no previous result.
    forget: int

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "your function")

    def check(self) -> None:
        if not callable(self.function):
            raise JobError(f"apply takes a function and then its window, not {self.function!r}")
        if self.window.size == "all":
            raise JobError(
                "apply keeps a window's rows, so on window all it would grow without end: "
                "use a finite window, and previous=True to carry a result forward"
            )
        super().check()
        arguments = ["rows", *["previous"] * self.previous]
        try:
            # Some compiled functions have no signature to check.
            with suppress(ValueError):
                inspect.signature(self.function).bind(*arguments)
        except TypeError:
            raise JobError(
                f"with previous={self.previous}, apply calls {self.name}({', '.join(arguments)}), "
                "which does not fit its parameters"
            ) from None


class _Previous(NamedTuple):
    # The time of the last row that the function was given.
    time: int
    # In Arrow's format, since each key's may have other columns and types, and must come back so.
    result: bytes


class Apply(Reduce):
    def __init__(self, application: Reduction, setup: Setup) -> None:
        assert isinstance(application, Application)
        super().__init__(application, setup)
        self._application = application
        self._previous: dict[str, _Previous] = {}
        self._previous_size = 0
        # A window's result rows are in the order in which the function gave them.
        self.order_width += setup.ranked

    def _header(self) -> Output:
        """None: only its results tell its columns, and later steps must not find them missing."""
        yield from ()

    def _to_keep(self, batch: Batch, values: BatchValues) -> list[pl.Series]:
        return [column.alias(_THEIRS + column.name) for column in batch.rows]

    def _results(self, closed: Closed) -> Output:
        grouped, back = by_key(closed)
        kept, read = self._kept.of(grouped)
        spans = read([name for name in kept.columns if name.startswith(_THEIRS)])
        low, high = spans.low[back], spans.high[back]
        frames = _frames(spans.values.rename(lambda name: name.removeprefix(_THEIRS)), low, high)
        keys = self._labels.keys.texts(closed.key)
        results: dict[int, pl.DataFrame] = {}
        waiting = 0
        for i, (key, rows) in enumerate(zip(keys, frames, strict=True)):
            arguments = [rows]
            if self._application.previous:
                first, last = int(spans.time[low[i]]), int(spans.time[high[i] - 1])
                arguments.append(self._recall(key, first, last))
            try:
                result = _as_frame(self._application.function(*arguments))
            except Exception as error:
                raise self._failure(error, closed, i) from error
            if result.is_empty():
                continue
            if self._application.previous:
                self._remember(key, last, result)
            results[i], waiting = result, waiting + len(result)
            if waiting >= RESULTS_AT_ONCE:
                yield self._assemble(closed, results)
                results, waiting = {}, 0
        if results:
            yield self._assemble(closed, results)

    def _recall(self, key: str, first: int, last: int) -> Any:
        known = self._previous.pop(key, None)
        if known is None or first - known.time > self._application.forget:
            return None
        self._previous[key] = known._replace(time=last)
        return columns.plain(pl.read_ipc_stream(known.result))

    def _remember(self, key: str, time: int, result: pl.DataFrame) -> None:
        packed = columns.detached(result).write_ipc_stream(None).getvalue()
        self._previous[key], self._previous_size = _Previous(time, packed), len(packed)

    def _assemble(self, closed: Closed, results: Mapping[int, pl.DataFrame]) -> Batch:
        rows = columns.concat(list(results.values())).drop(self._spec.key, strict=False)
        ours = {"window_start", "window_end", *["final"] * bool(self._spec.early)}
        if clash := ours & set(rows.columns):
            raise JobError(
                f"{self._application.name} returned a column {min(clash)!r}, "
                "which the result already has: rename or drop it"
            )
        lengths = np.array([len(each) for each in results.values()])
        rank, owner = ranges(np.zeros_like(lengths), lengths)
        window = np.array(list(results))[owner]
        order = self.layout.order(closed.states[window])
        order = np.column_stack([order, rank]) if self._setup.ranked else order
        bounds = closed.start[window], closed.end[window]
        return self._batch(closed.key[window], *bounds, rows.get_columns(), order)

    def _failure(self, error: Exception, closed: Closed, i: int) -> RunError:
        one = slice(i, i + 1)
        bounds = closed.start[one], closed.end[one]
        (row,) = python_rows.to_dicts(self._batch(closed.key[one], *bounds, [], closed.key).rows)
        key = "".join(f", {name} {row[name]!r}" for name in self._spec.key)
        return RunError(
            f"{self._application.name} raised {error!r} "
            f"on the window from {row['window_start']} to {row['window_end']}{key}"
        )

    def size(self) -> int:
        return super().size() + len(self._previous) * self._previous_size

    def save(self) -> State:
        state = super().save()
        previous = pl.DataFrame(
            [(key, *known) for key, known in self._previous.items()],
            {KEY: pl.String, "time": pl.Int64, "result": pl.Binary},
            orient="row",
        )
        if self._application.forget < END:
            # A key without rows here can only have a next window whose rows are still to come.
            coming = self.watermark
            if self._grid and self._panes:
                coming = int(self._grid.bounds(np.array([self._panes.first_open]))[0][0])
            held = pl.concat([state["kept"][KEY], state["waiting"][KEY]]).implode()
            recent = pl.col("time") >= max(coming - self._application.forget, START)
            previous = previous.filter(recent | pl.col(KEY).is_in(held))
        return state | {"previous": previous}

    def restore(self, state: State) -> None:
        super().restore({name: table for name, table in state.items() if name != "previous"})
        saved = state["previous"].select(KEY, "time", "result")
        self._previous = {key: _Previous(time, result) for key, time, result in saved.iter_rows()}
        self._previous_size = int(saved.estimated_size()) // max(len(saved), 1)


def _as_frame(result: object) -> pl.DataFrame:
    if isinstance(result, pl.DataFrame):
        if pl.Object in result.dtypes:
            raise TypeError("apply cannot store or write a column of Python objects")
        return columns.foreign(result) if columns.JSON in result.dtypes else result
    rows = [] if result is None else [result] if isinstance(result, Mapping) else result
    if not isinstance(rows, list) or not all(isinstance(row, Mapping) for row in rows):
        raise TypeError(
            "apply needs a Polars DataFrame, a dict, a list of dicts or None, "
            f"and got {type(result).__module__}.{type(result).__name__}"
        )
    return python_rows.from_dicts(rows)


def _frames(rows: pl.DataFrame, low: Ints, high: Ints) -> Iterator[pl.DataFrame]:
    """Each window's rows, in types that depend on its own values alone.

    A column is typed once for all the windows that have every kind of value in it.
    """
    whole = rows.with_columns(columns.typed(column) for column in rows)
    unlike: list[list[str]] = [[] for _ in low]
    for column in (column for column in rows if column.dtype == columns.JSON):
        kinds, dtype = columns.kinds(column), whole.schema[column.name]
        alike = np.full(len(low), dtype != columns.JSON and not dtype.is_nested())
        for kind in set(np.flatnonzero(np.bincount(kinds)).tolist()) - {columns.NULL}:
            before = np.concatenate([[0], np.cumsum(kinds == kind)])
            alike &= before[high] > before[low]
        for window in np.flatnonzero(~alike).tolist():
            unlike[window].append(column.name)
    for start, length, names in zip(low.tolist(), (high - low).tolist(), unlike, strict=True):
        frame = whole.slice(start, length)
        yield (
            frame.with_columns(columns.plain(rows.slice(start, length)[names])) if names else frame
        )
