"""Numbers of any type as pairs of floats: the nearest float, and the rest.

A pair holds about 104 bits, so whole numbers, decimals and times (in nanoseconds) go into a state
and come back exactly. A decimal that is longer, as 2e12 is with 18 places, does if its last digits
are zeros.
"""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from streamjoin.data import columns, numbers
from streamjoin.data.numbers import EXACT_FLOATS, NUMBER
from streamjoin.kernels.arrays import Flags, Floats
from streamjoin.windows.durations import DAY, UNITS

_MOST = 2.0**100
# The significant digits of a longer decimal. The pair's other bits absorb what a sum rounds.
_DIGITS = 28


class Pairs(NamedTuple):
    # NaN where there is no value.
    high: Floats
    low: Floats
    # Which came as floats: 7.0 is written as it came, and not as 7.
    is_float: Flags


def tick(dtype: pl.DataType) -> int:
    """The nanoseconds in one unit of a type of time; 1 for any other type."""
    return DAY if dtype == pl.Date else UNITS[getattr(dtype, "time_unit", "ns")]


def pair(number: float) -> tuple[float, float]:
    return float(number), float(number - int(float(number))) if isinstance(number, int) else 0.0


def _wide(number: int) -> pl.Series:
    return pl.Series([number], dtype=pl.Int128)


def split(column: pl.Series) -> tuple[Pairs, Flags]:
    """Also returns which values are no numbers, or too long to hold."""
    dtype = column.dtype
    if dtype.is_temporal() or dtype.is_integer() or dtype.is_decimal() or dtype == pl.Enum:
        wholes = column.to_physical()
        wholes = wholes.cast(pl.Int128) * _wide(tick(dtype)) if tick(dtype) > 1 else wholes
        high = wholes.cast(pl.Float64).to_numpy(writable=True)
        low, unfit = _rest(wholes, high), np.abs(high) >= _MOST
        if isinstance(dtype, pl.Decimal):
            if unfit.any():
                unfit = columns.flags(wholes % _steps(high * (1 + 1e-9)) != 0)
            high, low = _divided(high, low, 10**dtype.scale)
        return Pairs(high, low, np.zeros(len(high), np.bool_)), unfit
    number, unfit = (column, False) if dtype == NUMBER else columns.exact(column)
    high, wholes = numbers.floats(number).to_numpy(writable=True), numbers.wholes(number)
    return Pairs(high, _rest(wholes, high), _is_null(wholes)), unfit | np.isinf(high)


def _is_null(column: pl.Series) -> Flags:
    if column.null_count() in (0, len(column)):
        return np.full(len(column), column.has_nulls())
    return column.is_null().to_numpy(writable=True)


def _rest(wholes: pl.Series, high: Floats) -> Floats:
    if wholes.null_count() == len(wholes) or not (np.abs(high) >= EXACT_FLOATS).any():
        return np.zeros(len(high))
    rest = wholes.cast(pl.Int128) - pl.Series(high).cast(pl.Int128, strict=False)
    return rest.cast(pl.Float64).fill_null(0).to_numpy(writable=True)


def join(pairs: Pairs, dtype: pl.DataType) -> tuple[pl.Series, Flags]:
    """The reverse of `split`. Also returns which values the type cannot hold; those are null."""
    high, low, is_float = pairs
    present = ~np.isnan(high)
    if dtype.is_float():
        floats = pl.Series(high, nan_to_null=True).cast(dtype)
        return floats, present & ~np.isfinite(floats.to_numpy())
    if dtype == NUMBER:
        wholes, unfit = pl.Series(dtype=pl.Int64).clear(len(high)), np.isinf(high)
        if (whole := present & ~is_float).any():
            whole &= np.floor(high) == high
            wholes = _wholes(np.where(whole, high, np.nan), low).cast(pl.Int64, strict=False)
            unfit |= whole & _is_null(wholes)
        floats = pl.Series(np.where(unfit, np.nan, high) if unfit.any() else high, nan_to_null=True)
        return numbers.of(floats, wholes), unfit
    if isinstance(dtype, pl.Decimal):
        units = _wholes(*_multiplied(high, low, 10**dtype.scale))
        if (np.abs(size := high * 10.0**dtype.scale) >= _MOST).any():
            units = _shortened(units.cast(pl.Int128), size)
        unit = pl.Series([f"1e-{dtype.scale}"]).cast(pl.Decimal(38, dtype.scale))
        made = (units.cast(pl.Decimal(38, 0)) * unit).cast(dtype, strict=False)
    elif dtype.is_temporal():
        made = (
            (_wholes(high, low).cast(pl.Int128) // _wide(tick(dtype)))
            .cast(pl.Int64, strict=False)
            .cast(dtype)
        )
    elif isinstance(dtype, pl.Enum):
        made = dtype.categories.cast(dtype).gather(_wholes(high, low))
    else:
        made = _wholes(high, low).cast(dtype, strict=False)
    return made, present & made.is_null().to_numpy()


def _steps(units: Floats) -> pl.Series:
    """What the last digit that a pair keeps of each decimal is worth, in units of its scale."""
    size = np.abs(np.nan_to_num(units)).clip(1, 1e38)
    dropped = np.where(size < _MOST, 0, np.floor(np.log10(size)) + 1 - _DIGITS)
    return pl.Series(10 ** dropped.astype(np.int64)).cast(pl.Int128)


def _shortened(units: pl.Series, size: Floats) -> pl.Series:
    """Without the noise in the digits that a pair does not keep. Null if they hold more."""
    steps = _steps(size)
    nearest = (units + steps // 2) // steps * steps
    unfit = ((units - nearest).abs() > steps // 20) | pl.Series(np.abs(size) >= 1e38)
    return nearest.set(unfit.fill_null(True), None)


def _wholes(high: Floats, low: Floats) -> pl.Series:
    nearest = pl.Series(np.rint(high), nan_to_null=True)
    if not (np.abs(high) >= EXACT_FLOATS / 2).any():
        return nearest.cast(pl.Int64)
    rest = pl.Series(np.rint(low)).cast(pl.Int128, strict=False)
    return nearest.cast(pl.Int128, strict=False) + rest


def _product(a: Any, b: Any) -> tuple[Floats, Floats]:
    """Dekker's product: the rounded result and its error, from halves whose products are exact."""
    a_high, b_high = ((each * (2**27 + 1)) - (each * (2**27 + 1) - each) for each in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return a * b, a_high * b_high - a * b + a_high * b_low + a_low * b_high + a_low * b_low


def _multiplied(high: Floats, low: Floats, factor: int) -> tuple[Floats, Floats]:
    product, error = _product(high, float(factor))
    error += low * float(factor) + high * float(factor - int(float(factor)))
    nearest = np.rint(product + error)
    return nearest, product - nearest + error


def _divided(high: Floats, low: Floats, divisor: int) -> tuple[Floats, Floats]:
    quotient = high / float(divisor)
    product, error = _product(quotient, float(divisor))
    error += quotient * float(divisor - int(float(divisor)))
    rest = (high - product - error + low) / float(divisor)
    return quotient + rest, rest - (quotient + rest - quotient)
