"""Aggregates. Each names the mergeable parts that it needs, and how to finish them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, Literal, NoReturn, get_args

import numpy as np
import polars as pl

from streamjoin.errors import JobError, checking, is_number
from streamjoin.kernels.arrays import Floats
from streamjoin.windows import sketches, spans
from streamjoin.windows.durations import SECOND, Duration, positive, spell
from streamjoin.windows.holding import Held

Column = str | pl.Expr

# Every row is lifted to a whole state, so one part may not be too wide.
MOST_SLOTS = 256

_Kept = Literal["numbers", "labels", "texts"]
_Ordered = Literal["first", "last", "arg_min", "arg_max"]
_Typed = Literal["sum", "min", "max", "top", "bottom", _Ordered]
Kind = Literal[
    "count", "mean", "moments", "pairs", "tally", "held", "hashes", "buckets", _Typed, _Kept
]


@dataclass(frozen=True, eq=False)
class Part:
    """One piece of state. `finish` gets, with a row for each window:

    count    the rows in which the column has a value of any type; with no column, all rows
    mean     that float, or NaN where there is none
    sum, min, max, first, last    a Series of that value, in a type that follows the column's
    arg_min, arg_max    the same, of the second column in the row where the first is extreme
    top, bottom    such a Series for each of the `size` highest or lowest values
    moments  a `Moments` of the rows in which every column has a value
    pairs    the same, of the first column minus the second, and of the first
    tally    how many rows have each combination of the columns' `categories`
    held     a `Held` of the column; with a category, of 1 where it has that and else 0
    hashes, buckets    `Sketches` of the column's different values, or of its numbers
    numbers, labels, texts    a `Spans` of the rows themselves, which only finite windows can keep;
             as numbers, as text, or as text of which repeats may be left out
    """

    kind: Kind
    columns: tuple[Column, ...] = ()
    size: int = 1
    categories: tuple[tuple[str, ...], ...] = ()
    # Makes a sum one of a counter's gains. It is 0 for a counter that restarts instead.
    rollover: float | None = None

    def __post_init__(self) -> None:
        for column in self.columns:
            if not isinstance(column, str | pl.Expr):
                raise JobError(f"a column is a name or a Polars expression, not {column!r}")

    @property
    def keeps_rows(self) -> bool:
        return self.kind in get_args(_Kept)

    @property
    def typed(self) -> bool:
        return self.kind in get_args(_Typed)

    @property
    def follows_rows(self) -> bool:
        """Whether a row's state depends on its key's row before."""
        return self.kind == "held" or self.rollover is not None

    @property
    def is_sketch(self) -> bool:
        return self.kind in ("hashes", "buckets")

    @property
    def picks_row(self) -> bool:
        """Whether it is the value in one row, which the rows' order helps to choose."""
        return self.kind in get_args(_Ordered)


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
    # The type of each column, unless they are all floats or follow a typed part.
    dtypes: tuple[pl.DataType, ...] = ()
    # Of a user's own: the aggregates whose results `finish` gets, in place of its parts.
    inputs: Mapping[str, "Aggregate"] = field(default_factory=dict)

    def _refuse(self, *_: object) -> NoReturn:
        raise JobError(
            f"{self} is not an expression: combine aggregates with sj.aggregate, as in "
            'sj.aggregate(lambda high, low: high - low, high=sj.max("v"), low=sj.min("v"))'
        )

    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse
    __neg__ = __abs__ = __round__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    @property
    def typed(self) -> bool:
        """Whether its results' type follows its column's."""
        return not self.inputs and self.parts[0].typed

    @property
    def is_amount(self) -> bool:
        return self.typed and self.parts[0].kind == "sum"

    def columns(self, name: str) -> list[str]:
        """The result's columns, when the aggregate is given this name."""
        return [f"{name}_{field}" for field in self.fields] or [name]

    def __str__(self) -> str:
        used = (label(column) for part in self.parts for column in part.columns)
        return f"{self.name}({', '.join(dict.fromkeys(used))})"


def label(column: Column) -> str:
    """A column or an expression as text.

    Stored state is found by it, so it cannot use Polars' own.
    """
    return column if isinstance(column, str) else f"f({', '.join(column.meta.root_names())})"


def plain_name(column: Column) -> str | None:
    """The column's name, if it is given as a name or as `pl.col(name)`."""
    if isinstance(column, str):
        return column
    return column.meta.output_name() if column.meta.is_column() else None


def _of(name: str, column: Column, finish: Callable[..., Any], kind: Kind) -> Aggregate:
    return Aggregate(name, (Part(kind, (column,)),), finish)


def _plain(kind: Kind, *columns: Column) -> Aggregate:
    return Aggregate(kind, (Part(kind, columns),), lambda value: value)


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
    if not (type(k) is int and 1 <= k <= MOST_SLOTS):
        raise JobError(f"k is a whole number from 1 to {MOST_SLOTS}, not {k!r}")
    return [str(rank + 1) for rank in range(k)]


def count(column: Column | None = None) -> Aggregate:
    """The number of rows; given a column, of the rows in which it has a value."""
    part = Part("count", () if column is None else (column,))
    return Aggregate(
        "count", (part,), lambda n: n.astype(np.int64), counts=True, dtypes=(pl.Int64(),)
    )


def sum(column: Column) -> Aggregate:
    """The total: exact of whole numbers, and compensated of floats."""
    return _plain("sum", column)


def mean(column: Column) -> Aggregate:
    """The arithmetic mean."""
    return _plain("mean", column)


def min(column: Column) -> Aggregate:
    """The lowest number, time or declared text."""
    return _plain("min", column)


def max(column: Column) -> Aggregate:
    """The highest number, time or declared text."""
    return _plain("max", column)


def first(column: Column) -> Aggregate:
    """The earliest value, as it came; at equal times, the one that comes first in its input."""
    return _plain("first", column)


def last(column: Column) -> Aggregate:
    """The latest value, as it came; at equal times, the one that comes last in its input."""
    return _plain("last", column)


def arg_min(column: Column, *, of: Column) -> Aggregate:
    """The value of `of` in the row where `column` is lowest; the earliest of equals."""
    return _plain("arg_min", column, of)


def arg_max(column: Column, *, of: Column) -> Aggregate:
    """The value of `of` in the row where `column` is highest; the earliest of equals."""
    return _plain("arg_max", column, of)


def top(column: Column, k: int) -> Aggregate:
    """The `k` highest values, as the columns `_1` (the highest) to `_k`."""
    return several(f"top[{k}]", [Part("top", (column,), k)], ranks(k), list)


def bottom(column: Column, k: int) -> Aggregate:
    """The `k` lowest values, as the columns `_1` (the lowest) to `_k`."""
    return several(f"bottom[{k}]", [Part("bottom", (column,), k)], ranks(k), list)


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
    share = _share(percent)
    return _of(f"p{percent:g}", column, lambda rows: spans.quantile(rows, share), "numbers")


def approx_percentile(column: Column, percent: float) -> Aggregate:
    """A percentile from a sketch of 8 kB: within 1% of each value, if the largest is under 25,000
    times the smallest."""
    share = _share(percent)
    return _of(f"approx_p{percent:g}", column, lambda s: sketches.quantile(s, share), "buckets")


def _share(percent: float) -> float:
    if not (is_number(percent) and 0 <= percent <= 100):
        raise JobError(f"a percentile lies between 0 and 100, and {percent!r} does not")
    return percent / 100


def median(column: Column) -> Aggregate:
    """The exact median."""
    return _of("median", column, percentile(column, 50).finish, "numbers")


def distinct(column: Column) -> Aggregate:
    """The exact number of different values, which may be text."""

    def finish(rows: spans.Spans) -> pl.Series:
        return pl.Series(spans.distinct(rows)).replace(0, None)

    return Aggregate("distinct", (Part("texts", (column,)),), finish, dtypes=(pl.Int64(),))


def approx_distinct(column: Column) -> Aggregate:
    """The number of different values from a sketch of 4 kB, with a standard error of 1.6%."""

    def finish(found: sketches.Sketches) -> pl.Series:
        return pl.Series(sketches.distinct(found).astype(np.int64)).replace(0, None)

    return Aggregate("approx_distinct", (Part("hashes", (column,)),), finish, dtypes=(pl.Int64(),))


def time_weighted_mean(column: Column) -> Aggregate:
    """The mean with each value held until the next, from the one in force when the window opens."""

    def finish(held: Held) -> Floats:
        return np.where(held.span > 0, held.area / held.span, held.last)

    return _of("twmean", column, finish, "held")


def integral(column: Column, per: Duration = "1h") -> Aggregate:
    """The sum of each value times how long it held, in units of `per`: of watts, watt-hours."""
    with checking():
        unit = positive(per, "per")
    return _of(f"integral[{spell(unit)}]", column, lambda held: _area(held) / unit, "held")


def time_in(column: Column, value: str | float | bool) -> Aggregate:
    """The seconds for which the column had this value, each holding until the next."""
    if not isinstance(value, str | bool) and not is_number(value):
        raise JobError(f"time_in takes a column and a text, number or Boolean, not {value!r}")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    part = Part("held", (column,), categories=((text,),))
    return Aggregate(f"time_in[{text}]", (part,), lambda held: _area(held) / SECOND)


def _area(held: Held) -> Floats:
    return np.where((held.span > 0) | ~np.isnan(held.last), held.area, np.nan)


def gains(column: Column, rollover: float) -> Aggregate:
    """What `sj.increase` is in a window."""
    name = f"increase[{rollover}]" if rollover else "increase"
    return Aggregate(name, (Part("sum", (column,), rollover=rollover),), lambda total: total)


def aggregate(finish: Callable[..., Any], **inputs: Aggregate) -> Aggregate:
    """Your own aggregate: `finish` gets the results of others, by name, as NumPy arrays.

        spread = sj.aggregate(lambda high, low: high - low, high=sj.max("v"), low=sj.min("v"))

    It merges as its inputs do, so it works overlapped, running and rolled up.
    """
    if not callable(finish):
        raise JobError(f"aggregate takes a function and then its inputs by name, not {finish!r}")
    _check_types(inputs)
    name = f"aggregate[{', '.join(each.name for each in inputs.values())}]"
    parts = tuple(part for each in inputs.values() for part in each.parts)
    needs_scipy = any(each.needs_scipy for each in inputs.values())
    return Aggregate(name, parts, finish, needs_scipy=needs_scipy, inputs=inputs)


def check(aggregates: Mapping[str, Aggregate]) -> None:
    _check_types(aggregates)
    for each in aggregates.values():
        if each.needs_scipy and not find_spec("scipy"):
            raise JobError(
                f'{each} needs SciPy: run pip install ".[analytics]" in a clone of streamjoin, '
                "or pip install scipy"
            )


def _check_types(aggregates: Mapping[str, object]) -> None:
    if not aggregates:
        raise JobError('name at least one aggregate, as in warmth=sj.mean("value")')
    for name, each in aggregates.items():
        if not isinstance(each, Aggregate):
            raise JobError(f'{name}={each!r} is not an aggregate such as sj.mean("value")')
