"""Calling the function of `sj.aggregate` on other aggregates' results, as NumPy arrays.

Numbers are floats. A window in which that would lose something is given apart from the others, so
that no result depends on which windows close together.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.numbers import EXACT_FLOATS, NUMBER
from streamjoin.formats import python_rows, times
from streamjoin.kernels.arrays import Flags, Ints
from streamjoin.operators import exact
from streamjoin.plan.reductions import Reduction
from streamjoin.plan.schema import TimeSpelling
from streamjoin.windows.aggregates import Aggregate
from streamjoin.windows.durations import END

# How a value is given: as a float, as one wide enough for any 64-bit integer, or as itself.
_FLOAT, _WIDE, _ITSELF = range(3)


def as_columns(name: str, result: Any) -> list[pl.Series]:
    """What an aggregate's `finish` returned: one column, or a dict of them."""
    fields = result if isinstance(result, dict) else {"": result}
    return [_column(each).alias(f"{name}_{key}" if key else name) for key, each in fields.items()]


def _column(values: Any) -> pl.Series:
    dtype = values.dtype if isinstance(values, np.ndarray) else None
    if dtype is not None and dtype.kind == "O":
        return python_rows.column("", values.tolist())
    if dtype is not None and dtype.type is np.longdouble:
        high = values.astype(np.float64)
        rounded = (np.abs(values) >= 2.0**63) | (np.abs(high) < EXACT_FLOATS)
        low = (values - high).astype(np.float64)
        return exact.join(exact.Pairs(high, low, rounded), NUMBER)[0]
    return values if isinstance(values, pl.Series) else pl.Series(values, nan_to_null=True)


def call(
    aggregate: Aggregate, given: Sequence[Any], reduction: Reduction, zone: str
) -> tuple[Any, Flags]:
    """The function's result, and in which windows it overflowed."""
    inputs = dict(zip(aggregate.inputs, given, strict=True))
    typed = {
        name: each
        for name, each in aggregate.inputs.items()
        if each.typed or each.inputs or each.name == "mean"
    }
    ways = [_ways(leaf) for name in typed for leaf in _leaves(inputs[name])]
    count = len(next(_leaves(given[0])))
    way_of = np.max([np.zeros(count, np.int64), *ways], axis=0)

    def run(rows: Ints) -> Any:
        arguments = {name: _map(lambda leaf: leaf[rows], each) for name, each in inputs.items()}
        for name, each in typed.items():
            spelling = reduction.spelling(each.parts[0].columns[-1]) if each.typed else None
            arguments[name] = _map(
                partial(_array, way_of[rows[0]], spelling, zone), arguments[name]
            )
        return aggregate.finish(**arguments)

    groups = [np.flatnonzero(way_of == way) for way in np.unique(way_of)]
    overflows: list[object] = []
    with np.errstate(over="call", call=lambda *told: overflows.append(told)):
        results = [run(rows) for rows in groups]
        result = results[0] if len(groups) == 1 else _together(results, groups)
        overflowed = np.zeros(count, np.bool_)
        # A division by zero is infinite too, so only a window's own run tells which it was.
        for column in as_columns("", result) if overflows else ():
            for row in np.flatnonzero(columns.is_missing(column) | columns.numbers(column)[1]):
                overflows.clear()
                run(np.array([row]))
                overflowed[row] = bool(overflows)
    return result, overflowed


def _together(results: Sequence[Any], groups: Sequence[Ints]) -> Any:
    back = np.argsort(np.concatenate(groups))
    frames = [pl.DataFrame(as_columns("_", result)) for result in results]
    whole = columns.concat(frames)[back]
    if not isinstance(results[0], dict):
        return whole.to_series()
    return dict(zip(results[0], whole.get_columns(), strict=True))


def _leaves(result: Any) -> Iterator[Any]:
    return iter(result.values() if isinstance(result, Mapping) else [result])


def _map(function: Callable[[Any], Any], result: Any) -> Any:
    if isinstance(result, Mapping):
        return {field: function(each) for field, each in result.items()}
    return function(result)


def _is_number(values: Any) -> bool:
    """Whether it is a column of numbers, or one whose values may be."""
    return isinstance(values, pl.Series) and (
        columns.is_untyped(values) or values.dtype.is_numeric() or values.dtype == pl.Boolean
    )


def _ways(values: Any) -> Ints:
    if not _is_number(values):
        return np.zeros(len(values), np.int64)
    (high, _, is_float), unfit = exact.split(values)
    return np.where(unfit, _ITSELF, np.where((np.abs(high) >= EXACT_FLOATS) & ~is_float, _WIDE, 0))


def _array(way: int, spelling: TimeSpelling | None, zone: str, values: Any) -> Any:
    """A `spelling` is given for the values of a time column."""
    if not isinstance(values, pl.Series):
        return values
    as_itself = not _is_number(values) or (way == _ITSELF and values.dtype == columns.JSON)
    if not as_itself or (spelling and not columns.numbers(values)[1].any()):
        high, low, _ = exact.split(values)[0]
        return np.array(high) if way == _FLOAT else high.astype(np.longdouble) + low
    if values.dtype.is_temporal():
        return values.to_numpy(writable=True)
    if spelling:
        instants = times.read(values, zone, spelling.unit, spelling.layout).values
        return np.where(instants == END, np.datetime64("NaT", "ns"), instants.view("M8[ns]"))
    return np.fromiter((row["v"] for row in python_rows.to_dicts(values.to_frame("v"))), object)
