"""The type `number`: each value is an exact 64-bit integer or a float, whatever its neighbours are.

It is what an undeclared column becomes where a job needs a number of it, and what is computed from
one. Every value has its nearest float, and a whole one has its integer too.
"""

import polars as pl

_FLOAT, _WHOLE = "streamjoin.float", "streamjoin.whole"
NUMBER = pl.Struct({_FLOAT: pl.Float64, _WHOLE: pl.Int64})
# A float holds every whole number below this.
EXACT_FLOATS = 2**53


def of(floats: pl.Series, wholes: pl.Series) -> pl.Series:
    """A `number` column from its floats and integers. It has the name and the nulls of `floats`."""
    made = floats.to_frame(_FLOAT).hstack([wholes.alias(_WHOLE)]).to_struct(floats.name)
    return made.zip_with(floats.is_not_null(), made.clear(1)) if floats.has_nulls() else made


def from_typed(column: pl.Series) -> pl.Series:
    """From floats, or from Booleans or integers that fit in 64 bits."""
    if column.dtype.is_integer() or column.dtype == pl.Boolean:
        return of(column.cast(pl.Float64), column.cast(pl.Int64, strict=False))
    return of(column.cast(pl.Float64), pl.Series(dtype=pl.Int64).clear(len(column)))


def floats(column: pl.Series) -> pl.Series:
    return column.struct.unnest()[_FLOAT].alias(column.name)


def wholes(column: pl.Series) -> pl.Series:
    """Null where a value is not a whole number."""
    return column.struct.unnest()[_WHOLE].alias(column.name)


def narrowed(column: pl.Series) -> pl.Series:
    """As Int64 or Float64 if all its values are of that kind, and otherwise as it is."""
    whole = wholes(column)
    if whole.null_count() == len(column):
        return floats(column)
    return whole if whole.null_count() == column.null_count() else column


def texts(column: pl.Series) -> pl.Series:
    """Each value as JSON spells it."""
    whole, fraction = wholes(column), floats(column)
    if whole.null_count() == column.null_count():
        return whole.cast(pl.String)
    if not (finite := fraction.is_finite()).all():
        fraction = fraction.set(~finite.fill_null(True), None)
    spelt = fraction.cast(pl.String)
    return spelt if whole.null_count() == len(whole) else whole.cast(pl.String).fill_null(spelt)
