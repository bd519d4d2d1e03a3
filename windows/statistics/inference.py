"""Confidence intervals, and z and t tests: each is an estimate and its standard error."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from streamjoin.errors import JobError, is_number
from streamjoin.kernels.arrays import Floats
from streamjoin.windows.aggregates import Aggregate, Column, Moments, Part, several
from streamjoin.windows.statistics import distributions
from streamjoin.windows.statistics.distributions import Alternative

_TRUE, _FALSE = ("true", "True", "TRUE", "1"), ("false", "False", "FALSE", "0")
_ROUNDING = 2 * np.finfo(np.float64).eps


class _Estimate(NamedTuple):
    value: Floats
    # Both NaN where the rows are too few, or do not vary.
    error: Floats
    df: Floats


def _squares(sample: Moments) -> Floats:
    """The sum of squared deviations of a sample, or of the differences of pairs."""
    squares = sample.products[:, 0, 0]
    if sample.means.shape[1] == 1:
        return squares
    # 21.3 - 20.3 and 33.3 - 32.3 differ as floats, but that is no variance.
    magnitude = sample.products[:, 1, 1] + sample.count * (sample.means**2).sum(axis=1)
    return np.where(squares > _ROUNDING**2 * magnitude, squares, 0)


def _estimate(samples: Sequence[Moments], pooled: bool, sigmas: Sequence[float]) -> _Estimate:
    """The mean of one sample, or the first of two means minus the second."""
    counts = np.array([np.where(each.count > 0, each.count, np.nan) for each in samples])
    value = samples[0].means[:, 0] - sum(each.means[:, 0] for each in samples[1:])
    squares, df = np.array([_squares(each) for each in samples]), (counts - 1).sum(axis=0)
    if sigmas:
        shares = np.square(sigmas)[:, None] / counts
    elif pooled or len(samples) == 1:
        shares = squares.sum(axis=0) / df / counts
    else:
        shares = squares / (counts - 1) / counts
        df = shares.sum(axis=0) ** 2 / (shares**2 / (counts - 1)).sum(axis=0)  # Welch's
    variance = shares.sum(axis=0)
    return _Estimate(
        np.where(np.isnan(counts).any(axis=0), np.nan, value),
        np.where(variance > 0, np.sqrt(variance), np.nan),
        np.where(variance > 0, df, np.nan),
    )


def _of_samples(
    name: str,
    x: Column,
    y: Column | None,
    fields: Sequence[str],
    finish: Callable[[_Estimate], list[Floats]],
    *,
    paired: bool = False,
    equal_var: bool = False,
    sigmas: Sequence[float] = (),
) -> Aggregate:
    if y is None and (paired or equal_var):
        raise JobError(f"{name}: paired and equal_var compare two columns, and it has one")
    if paired and equal_var:
        raise JobError(f"{name}: pairs have one variance, so equal_var does not go with paired")
    columns = (x,) if y is None else (x, y)
    parts = [Part("pairs", columns)] if paired else [Part("moments", (c,)) for c in columns]
    if len(sigmas) > len(parts):
        raise JobError(f"{name}: sigma is one number, or one for each of two unpaired columns")
    return several(
        f"{name}[paired]" if paired else name,
        parts,
        ["mean" if y is None else "difference", *fields],
        lambda *samples: finish(_estimate(samples, equal_var, sigmas)),
        needs_scipy=True,
    )


def _check_level(level: float) -> None:
    if not (is_number(level) and 0 < level < 1):
        raise JobError(f"a confidence level lies between 0 and 1, as 0.95 does, not {level!r}")


def _interval(level: float) -> Callable[[_Estimate], list[Floats]]:
    _check_level(level)

    def finish(estimate: _Estimate) -> list[Floats]:
        reach = distributions.critical(level, estimate.df) * estimate.error
        return [estimate.value, estimate.value - reach, estimate.value + reach]

    return finish


def mean_interval(column: Column, *, level: float = 0.95) -> Aggregate:
    """Student's confidence interval for the mean: `_mean`, `_low` and `_high`."""
    return _of_samples("mean_interval", column, None, ["low", "high"], _interval(level))


def difference_interval(
    x: Column, y: Column, *, level: float = 0.95, paired: bool = False, equal_var: bool = False
) -> Aggregate:
    """The interval for the mean of `x` minus that of `y`: `_difference`, `_low` and `_high`."""
    name, finish = "difference_interval", _interval(level)
    return _of_samples(name, x, y, ["low", "high"], finish, paired=paired, equal_var=equal_var)


def proportion_interval(condition: Column, *, level: float = 0.95) -> Aggregate:
    """Wilson's interval for the share of true (or 1): `_proportion`, `_low` and `_high`."""
    _check_level(level)

    def finish(counts: Floats) -> list[Floats]:
        z = distributions.critical(level, None)
        hits, n = counts[:, : len(_TRUE)].sum(axis=1), counts.sum(axis=1)
        centre, reach = hits + z**2 / 2, z * np.sqrt(hits * (n - hits) / n + z**2 / 4)
        return [hits / n, *np.clip(np.array([centre - reach, centre + reach]) / (n + z**2), 0, 1)]

    parts = [Part("tally", (condition,), categories=(_TRUE + _FALSE,))]
    fields = ["proportion", "low", "high"]
    return several("proportion_interval", parts, fields, finish, needs_scipy=True)


def t_test(
    x: Column,
    y: Column | None = None,
    *,
    mean: float = 0.0,
    paired: bool = False,
    equal_var: bool = False,
    alternative: Alternative = "two-sided",
) -> Aggregate:
    """Whether `x`, or `x` minus `y`, has this `mean`. Two samples are Welch's unless `equal_var`.

    Gives `_mean` (of two columns, `_difference`), `_t`, `_df` and `_p`.
    """
    _check_hypothesis(mean, alternative)

    def finish(estimate: _Estimate) -> list[Floats]:
        t = (estimate.value - mean) / estimate.error
        return [estimate.value, t, estimate.df, distributions.p_value(t, estimate.df, alternative)]

    return _of_samples("t_test", x, y, ["t", "df", "p"], finish, paired=paired, equal_var=equal_var)


def z_test(
    x: Column,
    y: Column | None = None,
    *,
    mean: float = 0.0,
    sigma: float | Sequence[float] | None = None,
    paired: bool = False,
    alternative: Alternative = "two-sided",
) -> Aggregate:
    """As `t_test`, with a known standard deviation `sigma`, or else the sample's own.

    Gives `_mean` (of two columns, `_difference`), `_z` and `_p`.
    """
    _check_hypothesis(mean, alternative)
    sigmas = () if sigma is None else tuple(sigma) if isinstance(sigma, Sequence) else (sigma,)
    if not all(is_number(each) and 0 < each < math.inf for each in sigmas):
        raise JobError(f"sigma is a standard deviation above zero, not {sigma!r}")

    def finish(estimate: _Estimate) -> list[Floats]:
        z = (estimate.value - mean) / estimate.error
        return [estimate.value, z, distributions.p_value(z, None, alternative)]

    return _of_samples("z_test", x, y, ["z", "p"], finish, paired=paired, sigmas=sigmas)


def _check_hypothesis(mean: float, alternative: str) -> None:
    distributions.check_alternative(alternative)
    if not (is_number(mean) and math.isfinite(mean)):
        raise JobError(f"the mean to test for must be a finite number, not {mean!r}")
