"""The window function of `apply`: a user's function of each window's rows."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, TIME, Batch
from streamjoin.errors import JobError, RunError
from streamjoin.formats import python_rows
from streamjoin.kernels.arrays import Flags, Ints, ranges
from streamjoin.operators.base import State
from streamjoin.operators.window.accumulators import States
from streamjoin.operators.window.base import Results, WindowFunction, WindowOperator
from streamjoin.operators.window.kept import by_key
from streamjoin.plan.reductions import Application, own_columns
from streamjoin.windows.durations import END, START
from streamjoin.windows.engines import RESULTS_AT_ONCE, Closed


class _Previous(NamedTuple):
    # The time of the last row that the function was given.
    time: int
    # In Arrow's format, since each key's may have other columns and types, and must come back so.
    result: bytes


class Applying(WindowFunction):
    """Calls the user's function. It has no `header`, since only its results tell its columns."""

    def __init__(self, application: Application) -> None:
        self._application = application
        self._previous: dict[str, _Previous] = {}
        self._previous_size = 0
        self.tables = ("previous",)
        # A session's first row may be recent enough, however long ago it came.
        gap = application.window.silence if application.window.kind == "session" else 0
        self.memory = max(application.forget, gap)

    def read(
        self, operator: WindowOperator, batch: Batch
    ) -> tuple[States, list[pl.Series], dict[str, Flags]]:
        states = States(np.zeros((len(batch), operator.layout.width)), {})
        return states, batch.rows.get_columns(), {}

    def kept_in(self, operator: WindowOperator, table: pl.DataFrame) -> list[pl.Series]:
        return [column for column in table if not column.name.startswith(OURS)]

    def results(self, operator: WindowOperator, closed: Closed) -> Iterator[Results]:
        closed = closed.take(np.flatnonzero(~operator.is_incomplete(closed.start)))
        if not len(closed.key):
            return
        grouped, back = by_key(closed)
        spans = operator.kept.of(grouped)
        low, high = spans.low[back], spans.high[back]
        keys = operator.labels.keys.texts(closed.key)
        frames = map(typed_frames(spans.values), low.tolist(), high.tolist())
        results: dict[int, pl.DataFrame] = {}
        waiting = 0
        for i, (key, rows) in enumerate(zip(keys, frames, strict=True)):
            arguments = [rows]
            if self._application.previous:
                first, last = int(spans.time[low[i]]), int(spans.time[high[i] - 1])
                arguments.append(self._recall(key, first, last))
            try:
                result = as_frame(self._application.function(*arguments), "apply")
            except Exception as error:
                raise self._failure(error, operator, closed.take(np.array([i]))) from error
            if result.is_empty():
                continue
            if self._application.previous:
                self._remember(key, last, result)
            results[i], waiting = result, waiting + len(result)
            if waiting >= RESULTS_AT_ONCE:
                yield self._assemble(operator, closed, results)
                results, waiting = {}, 0
        if results:
            yield self._assemble(operator, closed, results)

    def _recall(self, key: str, first: int, last: int) -> Any:
        known = self._previous.pop(key, None)
        if known is None or first - known.time > self._application.forget:
            return None
        self._previous[key] = known._replace(time=last)
        return columns.plain(pl.read_ipc_stream(known.result))

    def _remember(self, key: str, time: int, result: pl.DataFrame) -> None:
        packed = columns.detached(result).write_ipc_stream(None).getvalue()
        self._previous[key], self._previous_size = _Previous(time, packed), len(packed)

    def _assemble(
        self, operator: WindowOperator, closed: Closed, results: Mapping[int, pl.DataFrame]
    ) -> Results:
        rows = columns.concat(list(results.values())).drop(self._application.key, strict=False)
        if clash := own_columns(self._application.early) & set(rows.columns):
            raise JobError(
                f"{self._application.name} returned a column {min(clash)!r}, "
                "which the result already has: rename or drop it"
            )
        lengths = np.array([len(each) for each in results.values()])
        rank, owner = ranges(np.zeros_like(lengths), lengths)
        windows = closed.take(np.array(list(results))[owner])
        order = operator.layout.order(windows.states)
        order = np.column_stack([order, rank]) if operator.layout.ranked else order
        return Results(windows, order, rows.get_columns())

    def _failure(self, error: Exception, operator: WindowOperator, window: Closed) -> RunError:
        (row,) = python_rows.to_dicts(operator.batch_of(Results(window, window.key, [])).rows)
        key = "".join(f", {name} {row[name]!r}" for name in self._application.key)
        return RunError(
            f"{self._application.name} raised {error!r} "
            f"on the window from {row['window_start']} to {row['window_end']}{key}"
        )

    def size(self) -> int:
        return len(self._previous) * self._previous_size

    def save(self, operator: WindowOperator, held: pl.Series) -> State:
        previous = pl.DataFrame(
            [(key, *known) for key, known in self._previous.items()],
            {KEY: pl.String, "time": pl.Int64, "result": pl.Binary},
            orient="row",
        )
        if self._application.forget < END:
            # A key without rows here can only have a next window whose rows are still to come.
            horizon = max(operator.earliest_row_to_come() - self._application.forget, START)
            previous = previous.filter(
                (pl.col("time") >= horizon) | pl.col(KEY).is_in(held.implode())
            )
        now = columns.repeated(min(operator.watermark, END - 1), len(previous), pl.Int64)
        return {"previous": previous.hstack([now.alias(TIME)])}

    def load(self, table: pl.DataFrame) -> None:
        saved = table.select(KEY, "time", "result")
        self._previous |= {key: _Previous(time, result) for key, time, result in saved.iter_rows()}
        self._previous_size = int(saved.estimated_size()) // len(saved)

    def clear(self) -> None:
        self._previous = {}


def as_frame(result: object, step: str) -> pl.DataFrame:
    """What the function of a `step` has returned."""
    if isinstance(result, pl.DataFrame):
        if pl.Object in result.dtypes:
            raise TypeError(f"{step} cannot store or write a column of Python objects")
        return columns.foreign(result) if columns.JSON in result.dtypes else result
    rows = [] if result is None else [result] if isinstance(result, Mapping) else result
    if not isinstance(rows, list) or not all(isinstance(row, Mapping) for row in rows):
        raise TypeError(
            f"{step} needs a Polars DataFrame, a dict, a list of dicts or None, "
            f"and got {type(result).__module__}.{type(result).__name__}"
        )
    return python_rows.from_dicts(rows)


def typed_frames(rows: pl.DataFrame) -> Callable[[int, int], pl.DataFrame]:
    """Gives the rows from a start to an end, in types that depend on their own values alone.

    A column is typed once for all the slices that have every kind of value in it.
    """
    whole = rows.with_columns(columns.typed(column) for column in rows)
    # For each undeclared column and each kind of value in it: how many come before each row.
    counts: dict[str, list[Ints]] = {}
    for column in (column for column in rows if column.dtype == columns.JSON):
        kinds, dtype = columns.kinds(column), whole.schema[column.name]
        found = set(np.flatnonzero(np.bincount(kinds)).tolist()) - {columns.NULL}
        masks = [kinds == kind for kind in found]
        masks = [kinds < 0] if dtype == columns.JSON or dtype.is_nested() else masks
        counts[column.name] = [np.concatenate([[0], np.cumsum(each)]) for each in masks]

    def frame_of(start: int, end: int) -> pl.DataFrame:
        frame = whole.slice(start, end - start)
        unlike = [n for n, own in counts.items() if any(c[start] == c[end] for c in own)]
        if unlike and end > start:
            return frame.with_columns(columns.plain(rows.slice(start, end - start)[unlike]))
        return frame

    return frame_of
