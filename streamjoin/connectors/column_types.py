"""The types of a table's columns, for results whose undeclared values each have their own.

A column is made in the narrowest type that is natural for its first values, and widened when later
ones need that. A value that its column cannot hold unchanged costs its row.
"""

import numpy as np
import polars as pl

from streamjoin.connectors.destination import Layout
from streamjoin.data import columns, numbers
from streamjoin.formats import declared, times
from streamjoin.kernels.arrays import Flags

# For fractions among whole numbers that no float holds.
EXACT = pl.Decimal(38, 38)
INSTANT = pl.Datetime("us", "UTC")
_KINDS: dict[object, type] = {pl.Int64: int, pl.Float64: float, pl.Boolean: bool, pl.String: str}


def natural(column: pl.Series, layout: Layout) -> pl.DataType:
    """The type for a new column, from its values; `pl.Null` if it has none yet.

    `columns.JSON` stands for objects and arrays.
    """
    if column.name in layout.times:
        return INSTANT
    if column.dtype == numbers.NUMBER:
        is_whole = numbers.wholes(column).null_count() == column.null_count() < len(column)
        if _outgrows_floats(column):
            return pl.Int64() if is_whole else EXACT
        return pl.Int64() if is_whole and column.name in layout.key else pl.Float64()
    if column.dtype != columns.JSON:
        return column.dtype
    missing = () if column.name in layout.key else columns.MISSING
    found = set(np.flatnonzero(np.bincount(columns.kinds(column, missing))).tolist())
    found -= {columns.NULL}
    if found & {columns.OBJECT, columns.ARRAY}:
        return columns.JSON()
    if not found:
        return pl.Null() if column.null_count() == len(column) else pl.String()
    if found <= {columns.WHOLE, columns.FRACTION}:
        if found == {columns.WHOLE}:
            return pl.Int64()
        return EXACT if _outgrows_floats(column) else pl.Float64()
    return pl.Boolean() if found == {columns.BOOLEAN} else pl.String()


def _outgrows_floats(column: pl.Series) -> bool:
    """Whether it has a whole number that a float would round."""
    values = columns.numbers(column)[0]
    large = column.filter(np.abs(values) >= numbers.EXACT_FLOATS)
    if not len(large):
        return False
    exact, too_long = columns.exact(large)
    rounded = numbers.floats(exact).cast(pl.Int128, strict=False) != numbers.wholes(exact)
    return bool(too_long.any() or rounded.any())


def widened(dtype: pl.DataType, column: pl.Series, layout: Layout) -> pl.DataType:
    """What a column of `dtype` should become, given values of which some do not fit it.

    One stray word must not turn a column of readings into text, but a key may be any text.
    """
    misfits = column.filter(fitted(column, dtype, layout)[1])
    unreadable = np.isnan(columns.numbers(misfits)[0])
    if column.name in layout.key and dtype != INSTANT and unreadable.any():
        return pl.String()
    if dtype not in (pl.Int64, pl.Float64) or unreadable.all():
        return dtype
    return EXACT if dtype == pl.Float64 or _outgrows_floats(column) else pl.Float64()


def fitted(column: pl.Series, dtype: pl.DataType, layout: Layout) -> tuple[pl.Series, Flags]:
    """The column in that type, and which of its values do not fit. EXACT numbers come as text."""
    name, none = column.name, np.zeros(len(column), np.bool_)
    if column.null_count() == len(column):
        return columns.repeated(None, len(column), pl.String if dtype == EXACT else dtype).alias(
            name
        ), none
    if dtype == INSTANT and getattr(column.dtype, "time_zone", None):
        return column.dt.cast_time_unit("us").dt.convert_time_zone("UTC"), none
    if dtype == INSTANT and (spelling := layout.times.get(name)):
        read = times.read(column, layout.timezone, spelling.unit, spelling.layout)
        unread = np.logical_or.reduce([none, *read.faults.values()])
        instants = pl.Series(name, np.where(unread, 0, read.values) // 1_000).cast(INSTANT)
        return columns.without(instants, unread), unread & ~columns.is_missing(column)
    if column.dtype == dtype:
        return column.fill_nan(None) if dtype.is_float() else column, none
    if dtype == columns.JSON:
        return columns.to_json(column), none
    if dtype == EXACT:
        unread = np.isnan(columns.numbers(column)[0])
        return columns.without(columns.text(column), unread), unread & ~columns.is_missing(column)
    if dtype.is_integer() and dtype != pl.Int64:
        wide, unfit = fitted(column, pl.Int64(), layout)
        narrow = wide.cast(dtype, strict=False)
        return narrow, unfit | columns.flags(narrow.is_null() & wide.is_not_null())
    if kind := _KINDS.get(pl.Float64 if dtype.is_float() else dtype.base_type()):
        typed, faults = declared.apply(column.to_frame("value"), {"value": kind})
        unfit = np.logical_or.reduce([none, *faults.values()])
        if kind is float and column.dtype == columns.JSON:
            unfit |= _too_long(column, typed["value"])
        return typed["value"].cast(dtype).alias(name), unfit
    given = columns.text(column) if columns.is_untyped(column) else column
    try:
        cast = given.cast(dtype, strict=False)
    except pl.exceptions.PolarsError:
        cast = columns.repeated(None, len(column), dtype).alias(name)
    unfit = columns.flags(cast.is_null() & column.is_not_null())
    if dtype.is_nested() and given.dtype.is_nested() and not unfit.all():
        # A cast drops fields, and cuts fractions off, without a word.
        try:
            unfit = unfit | columns.flags(cast.cast(given.dtype, strict=False).ne_missing(given))
        except pl.exceptions.PolarsError:
            unfit = columns.flags(column.is_not_null())
    return cast, unfit


def _too_long(column: pl.Series, floats: pl.Series) -> Flags:
    """Whole numbers beyond 64 bits."""
    huge = columns.flags(floats.abs() >= 2.0**63)
    return huge & columns.exact(column)[1] if huge.any() else huge
