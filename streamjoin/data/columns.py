"""Columns whose use decides their type.

A value read from JSON stays JSON text, in a column of type `JSON`, until something uses it as a
number, a key or a time. So what is only carried comes out exactly as it went in, and no result
depends on which values share a batch. `JSON` is also the type that any two others meet in.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from streamjoin.data import json_text, json_writer, layout, number_scan
from streamjoin.data import numbers as number
from streamjoin.data.numbers import NUMBER
from streamjoin.kernels.arrays import PADDING, Bytes, Flags, Floats, Ints

JSON = pl.Binary
allocate = layout.allocate
MISSING = json_text.MISSING
# A kernel that writes the bytes of values, their offsets, and which are not null.
Fill = Callable[[Bytes, Ints, Flags], None]


def arrow(column: Any) -> Any:
    """A Polars or Arrow column as an Arrow array. Converting text copies it, so do it once."""
    if not isinstance(column, pl.Series):
        return column
    if type(column.dtype) not in (JSON, pl.String):
        return column.to_arrow()
    # Polars' own copy is slower, is not padded, and may keep bytes under a null.
    given = layout.Layout(column)
    as_text = column.dtype == pl.String
    return filled_array(len(column), given.text_size(), given.copy, as_text=as_text)


def buffers(column: Any) -> tuple[Ints, Bytes]:
    """The offsets and bytes of a Polars or Arrow column of text, for kernels. Read-only."""
    array = arrow(column)
    _, offsets, data = array.buffers()
    offsets = offsets if len(array) else bytes(8 * (array.offset + 1))
    starts = np.frombuffer(offsets, np.int64, len(array) + 1, array.offset * 8)
    content = np.frombuffer(data or b"", np.uint8)
    starts.flags.writeable = content.flags.writeable = False
    return starts, content


def parts(column: Any) -> tuple[Ints, Bytes, Flags]:
    """As `buffers`, and which values are not null."""
    array = arrow(column)
    if not array.null_count:
        return *buffers(array), np.ones(len(array), np.bool_)
    bits = np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little")
    return *buffers(array), bits[array.offset : array.offset + len(array)].view(np.bool_)


def filled(length: int, room: int, fill: Fill, *, as_text: bool = False) -> pl.Series:
    """A column of bytes, or of what is known to be UTF-8, that a kernel writes."""
    return layout.series(filled_array(length, room, fill, as_text=as_text))


def filled_array(length: int, room: int, fill: Fill, *, as_text: bool = False) -> Any:
    """The same in Arrow's layout, and padded, so that kernels read it with no conversion."""
    content, out = allocate(room + PADDING, np.uint8)
    starts, offsets = allocate(length + 1, np.int64)
    valid = np.empty(length, np.bool_)
    fill(out, offsets, valid)
    kind = pa.large_string() if as_text else pa.large_binary()
    end = int(offsets[-1])
    out[end : end + PADDING] = 0
    return layout.array_of(kind, valid, starts, content[: end + PADDING])


def repeated(value: object, length: int, dtype: Any = None) -> pl.Series:
    """As `pl.repeat`, which like many of Polars' calls on whole frames wakes its thread pool.

    That costs a batch more than the work does, so what every batch meets goes column by column.
    """
    return pl.Series("", [value], dtype).new_from_index(0, length)


def frame(made: Iterable[pl.Series], height: int) -> pl.DataFrame:
    """Polars' constructor takes ten times as long, and renames a column whose name is empty."""
    named = list({column.name: column for column in made}.values())
    if not named:
        return pl.DataFrame(height=height)
    return named[0].to_frame().hstack(named[1:], in_place=True)


def index(numbers: Ints) -> pl.Series:
    return pl.Series(numbers.astype(np.uint32))


def take(rows: pl.DataFrame, which: pl.Series) -> pl.DataFrame:
    return frame((column[which] for column in rows), len(which))


def without(column: pl.Series, rows: Flags) -> pl.Series:
    """Null in the flagged rows, whatever its type."""
    if not rows.any():
        return column
    return column.gather(pl.Series(np.arange(len(rows))).set(pl.Series(rows), None))


def rechunked(rows: pl.DataFrame) -> pl.DataFrame:
    return frame((column.rechunk() for column in rows), len(rows))


def flags(column: pl.Series) -> Flags:
    """A Boolean column as an array, null as false."""
    whole = column.dtype == pl.Boolean and not column.null_count()
    return (column if whole else column.fill_null(False)).to_numpy()


def text(column: pl.Series) -> pl.Series:
    """Each value as text, without JSON's quotes and escapes: what keys compare by."""
    if column.dtype == NUMBER:
        return number.texts(column)
    if column.dtype == pl.Time:
        # A cast would drop the fraction of a second.
        return column.dt.to_string("%H:%M:%S%.f")
    if column.dtype != JSON:
        spelt = column.dtype.is_nested() or column.dtype == pl.Duration
        return text(to_json(column)) if spelt else column.cast(pl.String)
    given = layout.Layout(column)
    place = partial(json_text.unquote, given.table)
    made = layout.placed(len(column), given.text_size(), place, as_text=True, others=given.buffers)
    return made.alias(column.name)


def initials(column: pl.Series) -> Bytes:
    """The first byte of each text or JSON value, or 0. Polars takes ten times as long to tell."""
    found = layout.Layout(column).initials()
    return found * column.is_not_null().to_numpy() if column.has_nulls() else found


def uuids(column: pl.Series) -> pl.Series:
    """Values of 16 bytes in their usual text, so that they meet the same keys from JSON."""
    return column.bin.encode("hex").str.replace("(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-")


def is_untyped(column: pl.Series) -> bool:
    """Whether its values each have a kind of their own. Any other column's type is final."""
    return column.dtype in (JSON, NUMBER, pl.Null)


def is_missing(column: pl.Series) -> Flags:
    """Null, NaN, and among text the words that stand for no value, such as NA."""
    column = number.floats(column) if column.dtype == NUMBER else column
    if column.dtype.is_float():
        return flags(column.fill_nan(None).is_null())
    if column.dtype in (JSON, pl.String):
        found = np.empty(len(column), np.bool_)
        json_text.missing(*parts(text(column)), found)
        return found
    return column.is_null().to_numpy()


def numbers(column: pl.Series) -> tuple[Floats, Flags]:
    """Each value as a float, NaN where it is missing; and which values are no numbers."""
    column = number.floats(column) if column.dtype == NUMBER else column
    if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
        values = column.cast(pl.Float64).to_numpy()
        return values, np.isinf(values)
    return _parse(column)[::2]


def exact(column: pl.Series) -> tuple[pl.Series, Flags]:
    """Each value as a NUMBER; and which are none, or are whole but need more than 64 bits."""
    if column.dtype == NUMBER:
        return column, numbers(column)[1]
    if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
        made = number.from_typed(column.fill_nan(None) if column.dtype.is_float() else column)
        if column.dtype.is_integer():
            return made, (number.wholes(made).is_null() & column.is_not_null()).to_numpy()
        return made, numbers(column)[1]
    values, wholes, bad = _parse(column)
    if len(huge := np.flatnonzero(np.abs(values) >= 2.0**63)):
        digits = text(column[huge]).str.contains(r"^\s*[-+]?\d+\s*$")
        bad[huge] |= (digits & wholes[huge].is_null()).to_numpy()
    values[bad] = np.nan
    return number.of(pl.Series(column.name, values, nan_to_null=True), wholes), bad


def scanned(tokens: pl.Series, floats: Floats) -> tuple[pl.Series, int]:
    """The whole numbers of text or JSON, and how many values `number_scan` has left unread."""
    given, is_whole = layout.Layout(tokens), np.empty(len(tokens), np.bool_)
    content, wholes = allocate(len(tokens), np.int64)
    left = number_scan.scan(given.table, floats, wholes, is_whole)
    return layout.series(layout.array_of(pa.int64(), is_whole, content), tokens.name), left


def _parse(column: pl.Series) -> tuple[Floats, pl.Series, Flags]:
    """Text or JSON as floats and as integers, and which values are neither."""
    values, bad = np.empty(len(column)), np.zeros(len(column), np.bool_)
    wholes, left = scanned(column if column.dtype == JSON else text(column), values)
    if left:
        odd = np.flatnonzero(np.isnan(values))
        texts = text(column[odd]).str.strip_chars().replace({"true": "1", "false": "0"})
        values[odd] = texts.cast(pl.Float64, strict=False).to_numpy()
        bad[odd] = ~np.isfinite(values[odd]) & ~is_missing(texts)
        wholes = wholes.scatter(odd, texts.cast(pl.Int64, strict=False))
    return values, wholes, bad


def to_json(column: pl.Series) -> pl.Series:
    """Each value as JSON text. Null stays null."""
    if (values := writable(column)).dtype == JSON:
        return values
    made = json_writer.written([values], [b"", b""], len(column))
    return layout.series(layout.array_of(pa.large_binary(), *made), column.name)


def writable(column: pl.Series) -> pl.Series:
    """In a type that `json_writer` takes: JSON, String, Int64 or Float64."""
    dtype = column.dtype
    if type(dtype) in (JSON, pl.String, pl.Int64, pl.Float64):
        return column
    if dtype == NUMBER:
        narrow = number.narrowed(column)
        return number.texts(column).cast(JSON) if narrow.dtype == NUMBER else narrow
    if dtype in (pl.Int32, pl.UInt32):
        return column.cast(pl.Int64)
    if dtype.is_float() and not (finite := column.is_finite()).all():
        column = column.set(~finite.fill_null(True), None)
    if dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
        return column.cast(pl.String).cast(JSON)
    if dtype.is_nested():
        # Polars writes JSON only of a struct.
        wrapped = column.to_frame("v").to_struct(column.name).struct.json_encode()
        inner = wrapped.str.strip_prefix('{"v":').str.strip_suffix("}")
        return inner.set(column.is_null(), None).cast(JSON)
    return column.dt.to_string("iso:strict") if dtype.is_temporal() else column.cast(pl.String)


def concat(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Rows of frames whose columns may come and go, or change type. No value changes."""
    if all(rows.schema == frames[0].schema for rows in frames[1:]):
        if not frames[0].width:
            return pl.DataFrame(height=sum(map(len, frames)))
        stacked = frames[0].clone()
        for rows in frames[1:]:
            stacked.vstack(rows, in_place=True)
        return stacked
    types: dict[str, set[pl.DataType]] = {}
    for rows in frames:
        for name, dtype in rows.schema.items():
            types.setdefault(name, set()).update({dtype} - {pl.Null()})
    mixed = {name for name, dtypes in types.items() if len(dtypes) > 1}
    alike = [
        rows.with_columns(to_json(column) for column in rows if column.name in mixed)
        for rows in frames
    ]
    return pl.concat(alike, how="diagonal_relaxed")


# What a JSON value is. Text that reads as a number is a kind of its own.
NULL, WHOLE, FRACTION, TEXT, QUOTED_NUMBER, BOOLEAN, OBJECT, ARRAY = KINDS = range(8)
_KIND_OF_BYTE = np.full(256, FRACTION)
_KIND_OF_BYTE[[0, *b'"tf{[']] = NULL, TEXT, BOOLEAN, BOOLEAN, OBJECT, ARRAY


def kinds(column: pl.Series, missing: Sequence[str] = ()) -> Ints:
    """The kind of each value of a JSON or String column. Texts in `missing` count as null."""
    found: Ints = _KIND_OF_BYTE[initials(to_json(column))]
    if (found == FRACTION).any():
        found[column.cast(pl.String).cast(pl.Int64, strict=False).is_not_null().to_numpy()] = WHOLE
    if (quoted := found == TEXT).any():
        texts = text(column)
        found[quoted & flags(texts.cast(pl.Float64, strict=False).is_finite())] = QUOTED_NUMBER
        found[flags(texts.is_in(missing))] = NULL
    return found


def has_no_float(column: pl.Series) -> bool:
    """Whether a float would change a value of a JSON column: round a long id, or drop 007's 0s."""
    return bool(column.cast(pl.String).str.contains(r'^"?-?(9\d{15}|\d{17,}|0\d+)"?$').any())


def typed(column: pl.Series) -> pl.Series:
    """A JSON column in the one type that holds all its values, or unchanged if there is none."""
    if column.dtype == NUMBER and (column := number.narrowed(column)).dtype == NUMBER:
        rounds = (
            number.floats(column).cast(pl.Int128, strict=False) != number.wholes(column)
        ).any()
        return to_json(column) if rounds else number.floats(column)
    if column.dtype != JSON:
        return column
    kind_of = kinds(column)
    found = set(np.flatnonzero(np.bincount(kind_of)).tolist()) - {NULL}
    tokens = column.cast(pl.String)
    if not found:
        return tokens.clear(len(tokens)).cast(pl.Null)
    if found == {WHOLE}:
        return tokens.cast(pl.Int64)
    if found <= {TEXT, QUOTED_NUMBER}:
        return text(column)
    if found <= {WHOLE, FRACTION, QUOTED_NUMBER}:
        return column if has_no_float(column) else text(column).cast(pl.Float64)
    if TEXT in found and not (kinds(column, MISSING) == TEXT).any():
        numeric = typed(column.set(pl.Series(kind_of == TEXT), None))
        return numeric if numeric.dtype.is_numeric() else column
    if found == {BOOLEAN}:
        return tokens == "true"
    if found in ({OBJECT}, {ARRAY}):
        try:
            return tokens.str.json_decode(infer_schema_length=None)
        except pl.exceptions.PolarsError:
            pass
    return column


def plain(rows: pl.DataFrame) -> pl.DataFrame:
    """The frame as users get it: in ordinary types, and as text where values are of many."""
    settled = (typed(column) for column in rows if is_untyped(column))
    if rows.is_empty():
        settled = (each.cast(pl.String) if each.dtype == pl.Null else each for each in settled)
    return rows.with_columns(text(each) if each.dtype == JSON else each for each in settled)


def untyped(rows: pl.DataFrame) -> pl.DataFrame:
    """Rows whose types were only those of their batch, as undeclared columns. Times stay times."""

    def loosened(column: pl.Series) -> pl.Series:
        if column.dtype.is_float() or column.dtype in (pl.Int64, pl.Int32, pl.UInt32):
            return exact(column)[0]
        return column if column.dtype.is_temporal() or is_untyped(column) else to_json(column)

    return frame(map(loosened, rows), len(rows))


def foreign(rows: pl.DataFrame) -> pl.DataFrame:
    """A frame made elsewhere. Its bytes become Base64 text, since Binary means JSON here."""
    return frame(map(_foreign, rows), len(rows))


def _foreign(column: pl.Series) -> pl.Series:
    own = column.ext.storage() if isinstance(column.dtype, pl.BaseExtension) else column
    if _holds_bytes(own.dtype):
        own = own.to_frame("v").select(_as_base64(pl.col("v"), own.dtype)).to_series()
    return own.alias(column.name)


def _holds_bytes(dtype: Any) -> bool:
    if isinstance(dtype, pl.Struct):
        return any(_holds_bytes(field.dtype) for field in dtype.fields)
    return _holds_bytes(dtype.inner) if isinstance(dtype, pl.List | pl.Array) else dtype == JSON


def _as_base64(values: pl.Expr, dtype: Any) -> pl.Expr:
    if isinstance(dtype, pl.Struct):
        fields = (each for each in dtype.fields if _holds_bytes(each.dtype))
        return values.struct.with_fields(_as_base64(pl.field(f.name), f.dtype) for f in fields)
    if isinstance(dtype, pl.List | pl.Array):
        return values.cast(pl.List(dtype.inner)).list.eval(_as_base64(pl.element(), dtype.inner))
    return values.bin.encode("base64")


def detached(rows: pl.DataFrame) -> pl.DataFrame:
    """The frame in memory of its own, so that the batches that its text came in can be freed."""
    own = (layout.series(arrow(c), c.name) if c.dtype in (pl.String, JSON) else c for c in rows)
    return frame(own, len(rows))
