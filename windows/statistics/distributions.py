"""Tail probabilities and critical values. SciPy loads when the first is needed."""

from typing import Any, Literal, get_args

import numpy as np

from streamjoin.errors import JobError
from streamjoin.kernels.arrays import Floats

Alternative = Literal["two-sided", "less", "greater"]


def _special() -> Any:
    import scipy.special

    return scipy.special


def check_alternative(alternative: str) -> None:
    if alternative not in get_args(Alternative):
        choices = ", ".join(get_args(Alternative))
        raise JobError(f"alternative is one of {choices}, not {alternative!r}")


def p_value(statistic: Floats, df: Floats | None, alternative: Alternative = "two-sided") -> Floats:
    """Under Student's t; with no degrees of freedom, under the standard normal."""
    at = {"less": statistic, "greater": -statistic, "two-sided": -np.abs(statistic)}[alternative]
    tail: Floats = _special().ndtr(at) if df is None else _special().stdtr(df, at)
    return 2 * tail if alternative == "two-sided" else tail


def critical(level: float, df: Floats | None) -> Any:
    """How many standard errors an interval reaches either way."""
    if df is None:
        return _special().ndtri((1 + level) / 2)
    # Each quantile takes a numerical search, and many windows have the same degrees of freedom.
    different, which = np.unique(df, return_inverse=True)
    return _special().stdtrit(different, (1 + level) / 2)[which]


def chi2_p_value(statistic: Floats, df: Floats) -> Floats:
    tail: Floats = _special().chdtrc(df, statistic)
    return tail
