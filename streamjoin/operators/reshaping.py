"""Operators without state that change a row's key, time or shape."""

from dataclasses import replace
from functools import reduce

import numpy as np
import polars as pl

from streamjoin.data import columns, keys
from streamjoin.data.batch import Batch
from streamjoin.errors import JobError, RunError
from streamjoin.formats import times
from streamjoin.formats.json import json_arrays, json_rows
from streamjoin.kernels.arrays import Flags, Ints
from streamjoin.operators import kinds
from streamjoin.operators.base import Operator, Output, Setup
from streamjoin.plan import reshaping
from streamjoin.plan.schema import TimeSpelling
from streamjoin.windows.durations import END, START, UNITS

_ROWS_AT_ONCE, _MS = 1 << 18, UNITS["ms"]


class GroupBy(Operator):
    def __init__(self, node: reshaping.GroupBy, setup: Setup) -> None:
        self._key, self._setup = node.key, setup

    def process(self, port: int, batch: Batch) -> Output:
        parts = [self._part(batch, name) for name in self._key]
        yield replace(batch, key=keys.group_text(parts) if parts else None)

    def _part(self, batch: Batch, name: str) -> pl.Series:
        """Equal times and decimals are one group, however their inputs spell them."""
        column = json_rows.column(batch.rows, name)
        if isinstance(column.dtype, pl.Decimal):
            return column.cast(pl.String).str.replace(keys.SPARE_ZEROS, "$1")
        if not self._setup.inputs[0][name].time or column.dtype == pl.Date:
            return column
        instants = _instants(batch, name, self._setup).values
        made, unread = pl.Series(instants), instants == END
        if unread.any():
            return columns.text(column).zip_with(pl.Series(unread), columns.text(made))
        return made


class JoinKey(GroupBy):
    def __init__(self, node: reshaping.JoinKey, setup: Setup) -> None:
        super().__init__(node, setup)
        self._nulls = node.nulls

    def _part(self, batch: Batch, name: str) -> pl.Series:
        """A key column, unchanged, since that is how a table's keys compare."""
        return json_rows.column(batch.rows, name)

    def process(self, port: int, batch: Batch) -> Output:
        null = np.zeros(len(batch), np.bool_)
        for part in (json_rows.column(batch.rows, name) for name in self._key):
            if part.has_nulls() or part.dtype.is_float():
                null |= (
                    (part.fill_nan(None) if part.dtype.is_float() else part).is_null().to_numpy()
                )
        kept = null == self._nulls
        return super().process(port, batch if kept.all() else batch.take(np.flatnonzero(kept)))


class Either(Operator):
    def __init__(self, node: reshaping.Either) -> None:
        self._node = node

    def process(self, port: int, batch: Batch) -> Output:
        name, candidates = self._node.name, self._node.candidates
        found = [c for own in candidates if (c := json_rows.find(batch.rows, own)) is not None]
        if not found:
            yield batch
            return
        values = np.sum([each.is_not_null().to_numpy() for each in found], axis=0)
        rows = batch.rows.with_columns(reduce(json_rows.either, found).alias(name))
        reason = f"ambiguous: several tables have {name.strip(reshaping.HIDDEN)}; name its table"
        yield (yield from replace(batch, rows=rows, states=None).without({reason: values > 1}))


class Bypass(Operator):
    def __init__(self, node: reshaping.Bypass) -> None:
        self._names = dict(zip(node.inputs[0].key, node.key, strict=True))
        self._prefix = f"{node.name}_"

    def process(self, port: int, batch: Batch) -> Output:
        if len(batch):
            made = (c.alias(self._names.get(c.name, self._prefix + c.name)) for c in batch.rows)
            yield replace(batch, rows=columns.frame(made, len(batch)), states=None)


class Project(Operator):
    def __init__(self, node: reshaping.Project) -> None:
        self._node = node

    def process(self, port: int, batch: Batch) -> Output:
        picked = self._node.picked(batch.rows.columns).items()
        made = (json_rows.column(batch.rows, own).alias(name) for name, own in picked)
        key = batch.key if self._node.key else None
        yield replace(batch, rows=columns.frame(made, len(batch)), key=key, states=None)


def _places(counts: Ints) -> tuple[Ints, Ints]:
    """Each row as many times as its count, and the number of each copy from 0."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]


class AssignWindows(Operator):
    def __init__(self, node: reshaping.AssignWindows, setup: Setup) -> None:
        self._node, self._timezone = node, setup.timezone
        self._grid = node.window.grid(setup.timezone)

    def process(self, port: int, batch: Batch) -> Output:
        first, last = self._grid.windows_of(batch.time)
        step = max(_ROWS_AT_ONCE // int((last - first).max(initial=0) + 1), 1)
        for at in range(0, max(len(batch), 1), step):
            some = slice(at, at + step)
            rows, places = _places(last[some] - first[some] + 1)
            windows, which = np.unique(first[some][rows] + places, return_inverse=True)
            node, (start, end) = self._node, self._grid.bounds(windows)
            made = batch.take(at + rows) if places.any() else batch.slice(at, at + step)
            bounds = (
                times.write(name, bound, batch.form, self._timezone)[which]
                for name, bound in {node.start: start, node.end: end, node.last: end - _MS}.items()
            )
            added = made.rows.with_columns(bounds)
            yield replace(made, rows=added, time=end[which] - 1, states=None)


def _instants(batch: Batch, name: str, setup: Setup) -> times.Times:
    spelling = setup.inputs[0][name].time or TimeSpelling()
    column = json_rows.column(batch.rows, name)
    return times.read(column, setup.timezone, spelling.unit, spelling.layout)


class ShiftTime(Operator):
    def __init__(self, node: reshaping.ShiftTime, setup: Setup) -> None:
        self._node, self._setup = node, setup

    def process(self, port: int, batch: Batch) -> Output:
        column, zone = json_rows.column(batch.rows, self._node.column), self._setup.timezone
        read = times.read(column, zone, batch.form if batch.form in UNITS else None)
        instants = np.where(read.values == END, 0, read.values) + self._node.offset
        made = batch.rows.with_columns(times.write(self._node.name, instants, batch.form, zone))
        yield (yield from replace(batch, rows=made, states=None).without(read.faults))


class Retime(Operator):
    def __init__(self, node: reshaping.Retime, setup: Setup) -> None:
        self._node, self._setup, self.lag = node, setup, node.lag

    def process(self, port: int, batch: Batch) -> Output:
        read = _instants(batch, self._node.column, self._setup)
        time = np.where(read.values == END, 0, read.values) + self._node.offset
        yield (yield from replace(batch, time=time).without(read.faults))

    def passed(self) -> int:
        return END if self.watermark == END else max(self.watermark - self.lag, START)


class Unnest(Operator):
    def __init__(self, node: reshaping.Unnest) -> None:
        self._node = node

    def process(self, port: int, batch: Batch) -> Output:
        node = self._node
        members, counts, unfit = _members(json_rows.column(batch.rows, node.column))
        yield from batch.rejected({f"not an array: {node.column}": unfit})
        rows, places = _places(np.maximum(counts, node.outer & ~unfit))
        is_member = counts[rows] > 0
        numbers = pl.Series(node.place or "", places + 1)
        if not is_member.all():
            members = members.gather(
                columns.without(pl.Series(np.cumsum(is_member) - 1), ~is_member)
            )
            numbers = columns.without(numbers, ~is_member)
        made = batch.take(rows)
        added = made.rows.with_columns(members.alias(node.name), *[numbers] * bool(node.place))
        yield replace(made, rows=added, order=np.column_stack([made.order, places]), states=None)


def _members(column: pl.Series) -> tuple[pl.Series, Ints, Flags]:
    """The members of all arrays, how many each has, and which values are no arrays."""
    if not isinstance(column.dtype, pl.List | pl.Array):
        return json_arrays.members(columns.to_json(column))
    lists = column.cast(pl.List(column.dtype.inner))
    counts = lists.list.len().fill_null(0).to_numpy().astype(np.int64)
    filled = lists.filter(counts > 0)
    members = filled.explode() if len(filled) else pl.Series(dtype=column.dtype.inner)
    return members, counts, np.zeros(len(column), np.bool_)


class Call(Operator):
    def __init__(self, node: reshaping.Call, setup: Setup) -> None:
        self._node, self._schema = node, setup.inputs[0]

    def process(self, port: int, batch: Batch) -> Output:
        if not len(batch):
            return
        given = (json_rows.column(batch.rows, name) for name in self._node.arguments)
        groups = list(kinds.frames(columns.frame(given, len(batch)), self._schema))
        made = columns.concat([self._called(rows) for _, rows in groups]).to_series()
        if len(groups) > 1:
            made = made[np.argsort(np.concatenate([members for members, _ in groups]))]
        yield replace(batch, rows=batch.rows.with_columns(made), states=None)

    def _called(self, rows: pl.DataFrame) -> pl.DataFrame:
        node = self._node
        name = getattr(node.function, "__name__", "your function")
        try:
            result = node.function(*(rows[each] for each in node.arguments))
        except Exception as error:
            raise RunError(f"{name} raised {error!r}") from error
        if not isinstance(result, pl.Series | np.ndarray | list) or len(result) != len(rows):
            raise JobError(f"{name} must return a Series, an array or a list with a value a row")
        return columns.foreign(pl.Series(node.name, result, nan_to_null=True).to_frame())
