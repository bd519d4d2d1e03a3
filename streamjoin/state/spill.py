"""Moving a segment from memory to a memory-mapped file.

The file never has a name, so it is gone with its last reader, however the process ends.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from streamjoin.errors import RunError
from streamjoin.kernels.arrays import Ints


def to_arrow(rows: pl.DataFrame, *, compact: bool = False) -> Any:
    """Without a copy, unless `compact`: then its text no longer shares memory with other rows."""
    plain = {str(at): column.cast(_plain(column.dtype)) for at, column in enumerate(rows)}
    level = pl.CompatLevel.oldest() if compact else pl.CompatLevel.newest()
    return pl.DataFrame(plain).to_arrow(compat_level=level)


def from_arrow(table: Any, schema: pl.Schema) -> pl.DataFrame:
    typed = zip(pl.DataFrame(table), schema.items(), strict=True)
    return pl.DataFrame({name: column.cast(dtype) for column, (name, dtype) in typed})


def _plain(dtype: Any) -> Any:
    """Arrow has no integers of 128 bits."""
    if isinstance(dtype, pl.Struct):
        return pl.Struct({field.name: _plain(field.dtype) for field in dtype.fields})
    if isinstance(dtype, pl.List):
        return pl.List(_plain(dtype.inner))
    if isinstance(dtype, pl.Array):
        return pl.Array(_plain(dtype.inner), dtype.size)
    return pl.String if dtype in (pl.Int128, pl.UInt128) else dtype


def mapped(rows: pl.DataFrame, directory: Ints, folder: Path | None) -> tuple[pl.DataFrame, Ints]:
    """The same, read from a file in `folder` as they are needed."""
    table = to_arrow(rows)
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(directory.data)
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
            file.flush()
            # Python's own mmap would keep a descriptor open for every segment.
            with pa.memory_map(f"/dev/fd/{file.fileno()}") as source:
                content = source.read_buffer()
    except OSError as error:
        raise RunError(
            f"state has passed --max-state and cannot spill to {folder or 'a temporary folder'}: "
            f"{error.strerror or error}. Make room there, or give another --spill-dir"
        ) from None
    table = pa.ipc.open_stream(content[directory.nbytes :]).read_all()
    return from_arrow(table, rows.schema), np.frombuffer(content, np.int64, len(directory))
