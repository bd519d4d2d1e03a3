"""Aggregates. Each names the mergeable parts that it needs, and how to finish them."""

import builtins
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import numpy as np
import polars as pl

from streamjoin.windows import spans
from streamjoin.windows.arrays import Floats

Column = str | pl.Expr


@dataclass(frozen=True, eq=False)
class Part:
    """One piece of state. `finish` gets, with a row for each window:

    count    the rows in which the column has a value of any type; with no column, all rows
    sum, min, max, first, last    that number, or NaN (0 for sum) where there is none
    moments  a `Moments` of the rows in which every column has a value
    numbers, texts    a `Spans` of the rows themselves, which only finite windows can keep
    """

    kind: Literal["count", "sum", "min", "max", "first", "last", "moments", "numbers", "texts"]
    columns: tuple[Column, ...] = ()

    @property
    def keeps_rows(self) -> bool:
        return self.kind in ("numbers", "texts")


@dataclass(frozen=True)
class Moments:
    count: Floats
    means: Floats  # (window, column)
    products: Floats  # (window, column, column): sums of products of deviations from the means


@dataclass(frozen=True, eq=False)
class Aggregate:
    """`finish` returns a value for each window (NaN is null), or a dict of such columns."""

    name: str
    parts: tuple[Part, ...]
    finish: Callable[..., Any]
    # A count is 0 in a window without rows, whatever fills the other columns.
    counts: bool = False

    def __str__(self) -> str:
        columns = dict.fromkeys(str(column) for part in self.parts for column in part.columns)
        return f"{self.name}({', '.join(columns)})"


def _of(name: str, column: Column, finish: Callable[..., Any], *kinds: Any) -> Aggregate:
    if not isinstance(column, str | pl.Expr):
        raise TypeError(f"{name} takes a column name or a Polars expression, not {column!r}")
    return Aggregate(name, tuple(Part(kind, (column,)) for kind in kinds), finish)


def count(column: Column | None = None) -> Aggregate:
    """The number of rows; given a column, of the rows in which it has a value."""
    part = Part("count", () if column is None else (column,))
    return Aggregate("count", (part,), lambda n: n.astype(np.int64), counts=True)


def sum(column: Column) -> Aggregate:
    """The total."""
    return _of("sum", column, lambda total, n: np.where(n > 0, total, np.nan), "sum", "count")


def mean(column: Column) -> Aggregate:
    """The arithmetic mean."""
    return _of("mean", column, lambda total, n: total / n, "sum", "count")


def min(column: Column) -> Aggregate:
    """The lowest value."""
    return _of("min", column, np.asarray, "min")


def max(column: Column) -> Aggregate:
    """The highest value."""
    return _of("max", column, np.asarray, "max")


def first(column: Column) -> Aggregate:
    """The earliest value; at equal times, the one that comes first in its input."""
    return _of("first", column, np.asarray, "first")


def last(column: Column) -> Aggregate:
    """The latest value; at equal times, the one that comes last in its input."""
    return _of("last", column, np.asarray, "last")


def _variance(moments: Moments) -> Floats:
    return np.where(moments.count > 1, moments.products[:, 0, 0] / (moments.count - 1), np.nan)


def var(column: Column) -> Aggregate:
    """The sample variance."""
    return _of("var", column, _variance, "moments")


def std(column: Column) -> Aggregate:
    """The sample standard deviation."""
    return _of("std", column, lambda moments: np.sqrt(_variance(moments)), "moments")


def percentile(column: Column, percent: float) -> Aggregate:
    """The exact percentile, from 0 to 100, interpolated linearly."""
    if not 0 <= percent <= 100:
        raise ValueError(f"a percentile lies between 0 and 100, and {percent:g} does not")
    return _of(f"p{percent:g}", column, lambda rows: spans.quantile(rows, percent / 100), "numbers")


def median(column: Column) -> Aggregate:
    """The exact median."""
    return _of("median", column, percentile(column, 50).finish, "numbers")


def distinct(column: Column) -> Aggregate:
    """The exact number of different values, which may be text."""
    return Aggregate("distinct", (Part("texts", (column,)),), spans.distinct, counts=True)


def time_weighted_mean(column: Column) -> Aggregate:
    """The mean with each value held until the next in its window, the last until `window_end`."""
    return _of("twmean", column, spans.time_weighted_mean, "numbers")


def aggregate(finish: Callable[..., Any], **inputs: Aggregate) -> Aggregate:
    """Your own aggregate: `finish` gets the results of others, by name, as NumPy arrays.

        spread = sj.aggregate(lambda high, low: high - low, high=sj.max("v"), low=sj.min("v"))

    It merges as its inputs do, so it works overlapped, running and rolled up.
    """
    check(inputs)

    def combined(*states: Any) -> Any:
        rest = iter(states)
        return finish(**{name: a.finish(*islice(rest, len(a.parts))) for name, a in inputs.items()})

    name = f"aggregate[{', '.join(each.name for each in inputs.values())}]"
    return Aggregate(name, builtins.sum((each.parts for each in inputs.values()), ()), combined)


def check(aggregates: Mapping[str, object]) -> None:
    if not aggregates:
        raise ValueError('name at least one aggregate, as in warmth=sj.mean("value")')
    for name, each in aggregates.items():
        if not isinstance(each, Aggregate):
            raise ValueError(f'{name}={each!r} is not an aggregate such as sj.mean("value")')
