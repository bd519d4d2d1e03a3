"""State's rows as Arrow tables, and as the compressed Arrow IPC files that are stored."""

from typing import Any

import polars as pl
import pyarrow as pa

# As fast as LZ4, and half the size.
_WRITING = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", -1), use_threads=False)
_READING = pa.ipc.IpcReadOptions(use_threads=False)
_SCHEMA = b"polars"


def to_arrow(rows: pl.DataFrame, *, compact: bool = False) -> Any:
    """Without a copy, unless `compact`: then its text no longer shares memory with other rows."""
    plain = {str(at): column.cast(_plain(column.dtype)) for at, column in enumerate(rows)}
    level = pl.CompatLevel.oldest() if compact else pl.CompatLevel.newest()
    return pa.table({name: column.to_arrow(compat_level=level) for name, column in plain.items()})


def from_arrow(table: Any, schema: pl.Schema) -> pl.DataFrame:
    typed = zip(pl.DataFrame(table), schema.items(), strict=True)
    return pl.DataFrame({name: column.cast(dtype) for column, (name, dtype) in typed})


def _plain(dtype: Any) -> Any:
    """The type with text in place of 128-bit integers, which Arrow lacks."""
    if isinstance(dtype, pl.Struct):
        return pl.Struct({field.name: _plain(field.dtype) for field in dtype.fields})
    if isinstance(dtype, pl.List):
        return pl.List(_plain(dtype.inner))
    if isinstance(dtype, pl.Array):
        return pl.Array(_plain(dtype.inner), dtype.size)
    return pl.String if dtype in (pl.Int128, pl.UInt128) else dtype


def encode(rows: pl.DataFrame, *, compact: bool = False) -> Any:
    """The rows as a compressed Arrow file.

    Its metadata has their Polars schema, as a file without rows.
    """
    header = pl.DataFrame(schema=rows.schema).write_ipc(None).getvalue()
    table = to_arrow(rows, compact=compact)
    content = pa.BufferOutputStream()
    with pa.ipc.new_file(
        content, table.schema, options=_WRITING, metadata={_SCHEMA: header}
    ) as writer:
        writer.write_table(table)
    return content.getvalue()


def decode(content: Any) -> pl.DataFrame:
    file = pa.ipc.open_file(content, options=_READING)
    return from_arrow(file.read_all(), pl.read_ipc(file.metadata[_SCHEMA]).schema)
