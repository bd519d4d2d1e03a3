"""Which of Delta's types a column gets, and its values in that type."""

from typing import Any

import polars as pl

from streamjoin.connectors import column_types
from streamjoin.connectors.column_types import EXACT, INSTANT
from streamjoin.connectors.destination import Layout
from streamjoin.data import numbers
from streamjoin.kernels.arrays import Flags

_PLAIN = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.Float32, pl.Float64, pl.Boolean, pl.String)


def natural(column: pl.Series, layout: Layout) -> pl.DataType:
    """The Delta type for a new column: text if none fits, and `pl.Null` without values."""
    dtype = column_types.natural(column, layout)
    if dtype == EXACT:
        return pl.Float64()
    if isinstance(dtype, pl.Datetime):
        return INSTANT
    if dtype in (pl.UInt64, pl.Int128, pl.UInt128):
        return pl.Decimal(38, 0)
    if dtype.is_unsigned_integer():
        return pl.Int64()
    return dtype if dtype == pl.Null or _is_plain(dtype) else pl.String()


def _is_plain(dtype: Any) -> bool:
    if isinstance(dtype, pl.Struct):
        return bool(dtype.fields) and all(_is_plain(each.dtype) for each in dtype.fields)
    if isinstance(dtype, pl.List):
        return _is_plain(dtype.inner)
    return dtype in (*_PLAIN, pl.Date) or dtype.is_decimal()


def widened(dtype: pl.DataType, column: pl.Series, layout: Layout) -> pl.DataType:
    """The wider type for a column, if there is one.

    No Delta type holds both fractions and integers beyond 2⁵³, so such rows are rejected.
    """
    wider = column_types.widened(dtype, column, layout)
    return dtype if wider == EXACT else wider


def would_round(wholes: pl.Series) -> bool:
    return bool((wholes.cast(pl.Int128).abs() > numbers.EXACT_FLOATS).any())


def fitted(column: pl.Series, dtype: pl.DataType, layout: Layout) -> tuple[pl.Series, Flags]:
    if isinstance(dtype, pl.Datetime) and not dtype.time_zone and column.name in layout.times:
        instants, unfit = column_types.fitted(column, INSTANT, layout)
        return instants.dt.convert_time_zone(layout.timezone).dt.replace_time_zone(None), unfit
    return column_types.fitted(column, dtype, layout)
