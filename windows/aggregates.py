"""Aggregates. Each names the mergeable parts that it needs, and how to finish them."""

import builtins
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from typing import Any, Literal, get_args

import numpy as np
import polars as pl

from streamjoin.kernels.arrays import Floats
from streamjoin.windows import spans

Column = str | pl.Expr

# Every row is lifted to a whole state, so one part may not be too wide.
MOST_SLOTS = 256

_Kept = Literal["numbers", "labels", "texts", "rows"]
_Single = Literal["count", "sum", "min", "max", "first", "last"]
Kind = Literal[_Single, "top", "bottom", "moments", "pairs", "tally", _Kept]


@dataclass(frozen=True, eq=False)
class Part:
    """One piece of state. `finish` gets, with a row for each window:

    count    the rows in which the column has a value of any type; with no column, all rows
    sum, min, max, first, last    that number, or NaN (0 for sum) where there is none
    top, bottom    the `size` highest or lowest values, the most extreme first, then NaN
    moments  a `Moments` of the rows in which every column has a value
    pairs    the same, of the first column minus the second, and of the first
    tally    how many rows have each combination of the columns' `categories`
    numbers, labels, texts    a `Spans` of the rows themselves, which only finite windows can keep;
             as numbers, as text, or as text of which repeats may be left out
    rows     nothing: the operator keeps whole rows, and reads them itself
    """

    kind: Kind
    columns: tuple[Column, ...] = ()
    size: int = 1
    categories: tuple[tuple[str, ...], ...] = ()

    def __post_init__(self) -> None:
        for column in self.columns:
            if not isinstance(column, str | pl.Expr):
                raise TypeError(f"a column is a name or a Polars expression, not {column!r}")

    @property
    def keeps_rows(self) -> bool:
        return self.kind in get_args(_Kept)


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
    # The keys of the dict that `finish` returns, where they are known beforehand.
    fields: tuple[str, ...] = ()
    needs_scipy: bool = False

    def columns(self, name: str) -> list[str]:
        """The result's columns, when the aggregate is given this name."""
        return [f"{name}_{field}" for field in self.fields] or [name]

    def __str__(self) -> str:
        # Stored jobs are known by this text, and how Polars prints an expression may change.
        used = (column for part in self.parts for column in part.columns)
        columns = dict.fromkeys(
            c if isinstance(c, str) else f"f({', '.join(c.meta.root_names())})" for c in used
        )
        return f"{self.name}({', '.join(columns)})"


def _of(name: str, column: Column, finish: Callable[..., Any], *kinds: Kind) -> Aggregate:
    return Aggregate(name, tuple(Part(kind, (column,)) for kind in kinds), finish)


def several(
    name: str,
    parts: Sequence[Part],
    fields: Sequence[str],
    finish: Callable[..., Any],
    *,
    needs_scipy: bool = False,
) -> Aggregate:
    """An aggregate whose `finish` returns a column for each field, in order."""

    def named(*states: Any) -> dict[str, Any]:
        return dict(zip(fields, finish(*states), strict=True))

    return Aggregate(name, tuple(parts), named, fields=tuple(fields), needs_scipy=needs_scipy)


def ranks(k: int) -> list[str]:
    if not (isinstance(k, int) and 1 <= k <= MOST_SLOTS):
        raise ValueError(f"k is a whole number from 1 to {MOST_SLOTS}, not {k!r}")
    return [str(rank + 1) for rank in range(k)]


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


def top(column: Column, k: int) -> Aggregate:
    """The `k` highest values, as the columns `_1` (the highest) to `_k`."""
    return several(f"top[{k}]", [Part("top", (column,), k)], ranks(k), np.transpose)


def bottom(column: Column, k: int) -> Aggregate:
    """The `k` lowest values, as the columns `_1` (the lowest) to `_k`."""
    return several(f"bottom[{k}]", [Part("bottom", (column,), k)], ranks(k), np.transpose)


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

    def finish(rows: spans.Spans) -> pl.Series:
        return pl.Series(spans.distinct(rows)).replace(0, None)

    return _of("distinct", column, finish, "texts")


def time_weighted_mean(column: Column) -> Aggregate:
    """The mean with each value held until the next in its window, the last until `window_end`."""
    return _of("twmean", column, spans.time_weighted_mean, "numbers")


def aggregate(finish: Callable[..., Any], **inputs: Aggregate) -> Aggregate:
    """Your own aggregate: `finish` gets the results of others, by name, as NumPy arrays.

        spread = sj.aggregate(lambda high, low: high - low, high=sj.max("v"), low=sj.min("v"))

    It merges as its inputs do, so it works overlapped, running and rolled up.
    """
    _check_types(inputs)

    def combined(*states: Any) -> Any:
        rest = iter(states)
        return finish(**{name: a.finish(*islice(rest, len(a.parts))) for name, a in inputs.items()})

    name = f"aggregate[{', '.join(each.name for each in inputs.values())}]"
    parts = builtins.sum((each.parts for each in inputs.values()), ())
    return Aggregate(name, parts, combined, needs_scipy=any(a.needs_scipy for a in inputs.values()))


def check(aggregates: Mapping[str, Aggregate]) -> None:
    _check_types(aggregates)
    for each in aggregates.values():
        if each.needs_scipy and not find_spec("scipy"):
            raise ValueError(
                f'{each} needs SciPy: run pip install ".[analytics]" in a clone of streamjoin, '
                "or pip install scipy"
            )


def _check_types(aggregates: Mapping[str, object]) -> None:
    if not aggregates:
        raise ValueError('name at least one aggregate, as in warmth=sj.mean("value")')
    for name, each in aggregates.items():
        if not isinstance(each, Aggregate):
            raise ValueError(f'{name}={each!r} is not an aggregate such as sj.mean("value")')
