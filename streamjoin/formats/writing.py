"""Writing CSV and Parquet, whose first bytes depend on the columns and types of the last row."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

import polars as pl

from streamjoin.data import columns
from streamjoin.data.numbers import NUMBER


class Spool:
    """Frames put aside on disk until their columns and types are all known."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._sizes: list[int] = []
        self._types: dict[str, set[pl.DataType]] = {}

    @staticmethod
    def pack(rows: pl.DataFrame, *, typed: bool) -> tuple[pl.Schema, bytes]:
        schema = pl.Schema({c.name: _type_of(c) if typed else c.dtype for c in rows})
        return schema, columns.detached(rows).write_ipc(None).getvalue()

    def add(self, schema: pl.Schema, packed: bytes) -> None:
        for name, dtype in schema.items():
            self._types.setdefault(name, set()).update({dtype} - {pl.Null()})
        self._sizes.append(self._scratch.write(packed))

    def _frames(self) -> Iterator[Iterable[pl.Series]]:
        self._scratch.seek(0)
        for size in self._sizes:
            rows = pl.read_ipc(io.BytesIO(self._scratch.read(size)))
            absent = columns.repeated(None, len(rows))
            yield (rows.get_column(name, default=absent.alias(name)) for name in self._types)

    def write_csv(self, out: IO[bytes], separator: str) -> None:
        names = _as_cells(pl.Series(list(self._types), dtype=pl.String))
        header = [names[i : i + 1].alias(str(i)) for i in range(len(names))]
        for cells in chain([header], (list(map(_as_cells, frame)) for frame in self._frames())):
            text = io.BytesIO()
            pl.DataFrame(cells).write_csv(text, include_header=False, separator=separator)
            out.write(text.getbuffer())

    def write_parquet(self, out: IO[bytes]) -> None:
        import pyarrow.parquet

        schema = {name: _common(dtypes) for name, dtypes in self._types.items()}
        # Numbers that were of several types must be checked together, as if in one frame.
        mixed = [
            name for name in schema if schema[name] == pl.Float64 and len(self._types[name]) > 1
        ]
        for frame in self._frames() if mixed else ():
            schema |= {c.name: pl.String() for c in frame if c.name in mixed and _would_round(c)}
        empty = pl.DataFrame(schema=schema).to_arrow()
        with pyarrow.parquet.ParquetWriter(out, empty.schema, compression="zstd") as writer:
            for frame in self._frames():
                rows = pl.DataFrame([_as_type(column, schema[column.name]) for column in frame])
                if len(rows):
                    writer.write_table(rows.to_arrow())


def _type_of(column: pl.Series) -> pl.DataType:
    """NUMBER for a column of numbers that has none, and so does not tell whether they are whole."""
    typed = columns.typed(column)
    return NUMBER if column.dtype == NUMBER and typed.null_count() == len(typed) else typed.dtype


def _common(dtypes: set[pl.DataType]) -> pl.DataType:
    if NUMBER in dtypes:
        dtypes = dtypes - {NUMBER} or {pl.Float64()}
    if len(dtypes) <= 1 and dtypes != {columns.JSON()}:
        return next(iter(dtypes), pl.Null())
    return pl.Float64() if all(dtype.is_numeric() for dtype in dtypes) else pl.String()


def _would_round(column: pl.Series) -> bool:
    return not column.dtype.is_float() and columns.has_no_float(columns.to_json(column))


def _as_type(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    return columns.text(column) if dtype == pl.String else columns.typed(column).cast(dtype)


def _as_cells(column: pl.Series) -> pl.Series:
    """A spreadsheet would run text that starts as a formula does, so it gets a leading quote."""
    if column.dtype.is_numeric():
        return column.fill_nan(None) if column.dtype.is_float() else column
    cells = columns.text(columns.to_json(column) if column.dtype.is_temporal() else column)
    number = cells.cast(pl.Float64, strict=False).is_finite().fill_null(False)
    risky = cells.str.contains(r"^([\t\r]|\s*[=+\-@])") & ~number
    return ("'" + cells).zip_with(risky.fill_null(False), cells).alias(column.name)
