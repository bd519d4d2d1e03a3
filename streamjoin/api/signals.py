"""Signals: expressions of a row and the earlier rows of its key. Missing values are passed over."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import polars as pl

from streamjoin.api.arguments import checked
from streamjoin.errors import JobError, checking
from streamjoin.plan.signals import Signal, as_aggregates
from streamjoin.windows import aggregates
from streamjoin.windows.aggregates import Aggregate, Column
from streamjoin.windows.durations import Duration, positive

MOST_LAG = 1_000


@checked
def lag(column: Column, n: int = 1) -> pl.Expr:
    """The value `n` values earlier, as it came."""
    if not 1 <= n <= MOST_LAG:
        raise JobError(f"n is a number of rows from 1 to {MOST_LAG:,}, not {n}")
    return Signal("lag", column, int(n)).expression()


@checked
def held(column: Column) -> pl.Expr:
    """The latest value that was not missing, this row's included."""
    return Signal("held", column).expression()


@checked
def diff(column: Column) -> pl.Expr:
    """The change since the last value."""
    return Signal("diff", column).expression()


@checked
def rate(column: Column, per: Duration = "1s") -> pl.Expr:
    """The change since the last value, for each `per` of the time between them."""
    with checking():
        return Signal("rate", column, positive(per, "per")).expression()


@checked
def ewma(column: Column, half_life: Duration) -> pl.Expr:
    """The exponentially weighted mean: in each `half_life`, it moves halfway to the new value."""
    with checking():
        return Signal("ewma", column, positive(half_life, "half_life")).expression()


@checked
def increase(column: Column, rollover: float | None = None) -> pl.Expr:
    """What a counter gained since its last reading; in `reduce`, the total of that.

    After a drop it is the new value, or with a `rollover` R, R - old + new.
    """
    if rollover is not None and not 0 < rollover < math.inf:
        raise JobError(f"rollover is the number above zero at which it wraps, not {rollover}")
    limit = int(rollover or 0) if rollover is None or rollover % 1 == 0 else float(rollover)
    return Signal("increase", column, limit).expression()


@wraps(aggregates.aggregate)
def aggregate(finish: Callable[..., Any], **inputs: Aggregate | pl.Expr) -> Aggregate:
    return aggregates.aggregate(finish, **as_aggregates(inputs))
