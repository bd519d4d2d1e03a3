"""A bounded input is read a chunk at a time, as often as the runtime needs, in the same chunks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from streamjoin import columns
from streamjoin.batch import Rejects
from streamjoin.windows.arrays import Ints

CHUNK_BYTES = 3 << 20
CHUNK_ROWS = 65_536
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


@dataclass(frozen=True)
class Chunk:
    # JSON messages as an Arrow array of bytes, or rows.
    content: Any
    # The line, or the row, of each, from 1.
    lines: Ints
    rejects: Sequence[Rejects] = ()


def json_lines(path: Path) -> Iterator[Chunk]:
    with pa.input_stream(path) as stream:
        rest, line = stream.read(len(_BYTE_ORDER_MARK)).removeprefix(_BYTE_ORDER_MARK), 1
        while True:
            # Room that doubles keeps the cost of a very long line in proportion to it.
            buffer, data = columns.allocate(max(CHUNK_BYTES, 2 * len(rest)), np.uint8)
            data[: len(rest)] = np.frombuffer(rest, np.uint8)
            read = stream.readinto(data[len(rest) :])
            size = len(rest) + read
            ends = np.flatnonzero(data[:size] == ord("\n")) + 1
            ends = ends if read else np.append(ends, size)
            starts, offsets = columns.allocate(len(ends) + 1, np.int64)
            offsets[0], offsets[1:] = 0, ends
            rest = data[offsets[-1] : size].tobytes()
            lines = pa.Array.from_buffers(pa.large_binary(), len(ends), [None, starts, buffer])
            yield Chunk(lines, np.arange(line, line + len(ends)))
            line += len(ends)
            if not read:
                return


def frame_rows(frame: pl.DataFrame, first: int = 1) -> Iterator[Chunk]:
    for start in range(0, max(len(frame), 1), CHUNK_ROWS):
        rows = columns.foreign(frame.slice(start, CHUNK_ROWS))
        yield Chunk(rows, np.arange(len(rows)) + first + start)


def parquet_rows(path: Path) -> Iterator[Chunk]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        yield from frame_rows(pl.DataFrame(file.schema_arrow.empty_table()))
        first = 1
        for batch in file.iter_batches(CHUNK_ROWS):
            yield from frame_rows(pl.DataFrame(batch), first)
            first += len(batch)
