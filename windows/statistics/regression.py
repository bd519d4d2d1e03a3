"""How columns vary together. All of these finish the same mergeable means and co-moments."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from streamjoin.errors import JobError
from streamjoin.kernels.arrays import Floats
from streamjoin.windows.aggregates import Aggregate, Column, Moments, Part, several
from streamjoin.windows.statistics import distributions
from streamjoin.windows.statistics.distributions import Alternative

MOST_PREDICTORS = 15
# Below this, an eigenvalue of the predictors' correlations may be nothing but rounding.
_COLLINEAR = 1e-12


def _of_two(name: str, x: Column, y: Column, finish: Callable[[Moments], Floats]) -> Aggregate:
    return Aggregate(name, (Part("moments", (x, y)),), finish)


def _correlation(moments: Moments) -> Floats:
    products = moments.products
    spread = np.sqrt(products[:, 0, 0] * products[:, 1, 1])
    # Taking the roots first cannot overflow, but rounds a perfect correlation.
    apart = np.sqrt(products[:, 0, 0]) * np.sqrt(products[:, 1, 1])
    spread = np.where(np.isinf(spread), apart, spread)
    return np.where(spread > 0, np.clip(products[:, 0, 1] / spread, -1, 1), np.nan)


def cov(x: Column, y: Column) -> Aggregate:
    """The sample covariance."""
    return _of_two(
        "cov", x, y, lambda m: np.where(m.count > 1, m.products[:, 0, 1] / (m.count - 1), np.nan)
    )


def corr(x: Column, y: Column) -> Aggregate:
    """Pearson's correlation."""
    return _of_two("corr", x, y, _correlation)


def corr_test(x: Column, y: Column, *, alternative: Alternative = "two-sided") -> Aggregate:
    """Pearson's correlation with its t-test: `_r`, `_t`, `_df` and `_p`."""
    distributions.check_alternative(alternative)

    def finish(moments: Moments) -> list[Floats]:
        r = _correlation(moments)
        df = np.where((moments.count > 2) & ~np.isnan(r), moments.count - 2, np.nan)
        t = r * np.sqrt(df / ((1 - r) * (1 + r)))
        return [r, np.where(np.isinf(t), np.nan, t), df, distributions.p_value(t, df, alternative)]

    parts = [Part("moments", (x, y))]
    return several("corr_test", parts, ["r", "t", "df", "p"], finish, needs_scipy=True)


class _Fit:
    """Least squares of the last column on the others, for each window."""

    def __init__(self, moments: Moments) -> None:
        self._count, self._centre = moments.count, moments.means[:, :-1]
        predictors = self._centre.shape[1]
        among, towards = moments.products[:, :-1, :-1], moments.products[:, :-1, -1]
        # Solving in correlations lets each predictor have any unit.
        spread = np.sqrt(np.diagonal(among, axis1=1, axis2=2))
        scale = spread[:, :, None] * spread[:, None, :]
        usable = ((scale > 0) & np.isfinite(scale)).all(axis=(1, 2)) & (self._count > predictors)
        sizes, axes = np.linalg.eigh(np.where(usable[:, None, None], among / scale, 0))
        sizes[sizes[:, 0] < _COLLINEAR] = np.nan
        self._inverse = np.einsum("wik,wk,wjk->wij", axes, 1 / sizes, axes) / scale
        self.slopes: Floats = np.einsum("wij,wj->wi", self._inverse, towards)
        self.intercept: Floats = moments.means[:, -1] - (self.slopes * self._centre).sum(axis=1)
        total = moments.products[:, -1, -1]
        explained = np.clip((self.slopes * towards).sum(axis=1), 0, total)
        self.r2: Floats = explained / total
        self.df = np.where(self._count > predictors + 1, self._count - predictors - 1, np.nan)
        self.residual_std = np.sqrt((total - explained) / self.df)

    def errors(self) -> Floats:
        """The standard errors of the intercept, then of each slope, a row for each."""
        offset = np.einsum("wi,wij,wj->w", self._centre, self._inverse, self._centre)
        factors = np.vstack([1 / self._count + offset, np.diagonal(self._inverse, 0, 1, 2).T])
        errors: Floats = self.residual_std * np.sqrt(factors)
        return errors


def slope(x: Column, y: Column) -> Aggregate:
    """The slope of the least-squares line of `y` on `x`."""
    return _of_two("slope", x, y, lambda moments: _Fit(moments).slopes[:, 0])


def intercept(x: Column, y: Column) -> Aggregate:
    """The intercept of the least-squares line of `y` on `x`."""
    return _of_two("intercept", x, y, lambda moments: _Fit(moments).intercept)


def r2(x: Column, y: Column) -> Aggregate:
    """The share of the variance of `y` that its least-squares line on `x` explains."""
    return _of_two("r2", x, y, lambda moments: _Fit(moments).r2)


def regression(
    x: Column | Sequence[str] | Mapping[str, Column], y: Column, *, p_values: bool = False
) -> Aggregate:
    """Least squares of `y` on one column, on a list of columns, or on expressions by name.

    Gives `_intercept` and `_slope` (of several, `_slope_<x>`), each with its `_stderr` and, if
    asked, its `_p`; then `_r2` and `_residual_std`.
    """
    if isinstance(x, str) or not isinstance(x, Sequence | Mapping):
        predictors: dict[str, Column] = {"slope": x}
    else:
        named = x if isinstance(x, Mapping) else {_name(each): each for each in x}
        predictors = {f"slope_{name}": column for name, column in named.items()}
        if not 1 <= len(x) == len(named) <= MOST_PREDICTORS:
            raise JobError(f"regression takes from 1 to {MOST_PREDICTORS} different predictors")
    suffixes = ["", "_stderr", *["_p"] * bool(p_values)]
    fields = [term + suffix for term in ("intercept", *predictors) for suffix in suffixes]

    def finish(moments: Moments) -> list[Floats]:
        fit, results = _Fit(moments), []
        for value, error in zip([fit.intercept, *fit.slopes.T], fit.errors(), strict=True):
            results += [value, error]
            if p_values:
                t = np.where(np.isnan(fit.r2), np.nan, value / error)
                results.append(distributions.p_value(t, fit.df))
        return [*results, fit.r2, fit.residual_std]

    parts = [Part("moments", (*predictors.values(), y))]
    fields += ["r2", "residual_std"]
    return several("regression", parts, fields, finish, needs_scipy=p_values)


def _name(predictor: object) -> str:
    if not isinstance(predictor, str):
        raise JobError('name predictors that are expressions, as in {"square": pl.col("x") ** 2}')
    return predictor
