"""Moving a segment from memory to a memory-mapped file.

The file never has a name, so it is gone with its last reader, however the process ends.
"""

import ctypes
import mmap
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import polars as pl
import pyarrow as pa

from streamjoin.errors import RunError
from streamjoin.kernels.arrays import Ints
from streamjoin.state import ipc

_LIBC = ctypes.CDLL(None)


def mapped(write: Callable[[IO[bytes]], object], folder: Path | None) -> Any:
    """A buffer of what `write` writes, which is read from a file in `folder` as it is needed."""
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            write(file)
            file.flush()
            # Python's own mmap would keep a descriptor open for every segment.
            with pa.memory_map(f"/dev/fd/{file.fileno()}") as source:
                return source.read_buffer()
    except OSError as error:
        raise RunError(
            f"state has passed --max-state and cannot spill to {folder or 'a temporary folder'}: "
            f"{error.strerror or error}. Make room there, or give another --spill-dir"
        ) from None


def release(content: Any) -> None:
    """Unmap the pages that have been read. They are read from the file again if need be."""
    _LIBC.madvise(
        ctypes.c_void_p(content.address), ctypes.c_size_t(content.size), mmap.MADV_DONTNEED
    )


def mapped_rows(
    rows: pl.DataFrame, directory: Ints, folder: Path | None
) -> tuple[pl.DataFrame, Ints, Any]:
    """With the buffer in which both lie."""

    def write(file: IO[bytes]) -> None:
        table = ipc.to_arrow(rows)
        file.write(directory.data)
        with pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)

    content = mapped(write, folder)
    table = pa.ipc.open_stream(content[directory.nbytes :]).read_all()
    directory = np.frombuffer(content, np.int64, len(directory))
    return ipc.from_arrow(table, rows.schema), directory, content
