"""Files, standard input and DataFrames, as topics of one partition whose offsets are chunks."""

import asyncio
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow as pa

from streamjoin.batch import Origin
from streamjoin.errors import JobError, RunError
from streamjoin.formats import chunks
from streamjoin.formats.chunks import Chunk
from streamjoin.locations import STANDARD, file_format
from streamjoin.topics.base import Fetch, Mark


class FileReader:
    def __init__(self, label: str, read: Callable[[], Iterator[Chunk]]) -> None:
        self._label, self._read = label, read
        self._chunks: Iterator[Chunk] = iter(())
        self._next = -1

    def again(self) -> "FileReader":
        """Another reader of the same chunks."""
        return FileReader(self._label, self._read)

    async def fetch(self, wanted: Mapping[int, tuple[int, int]], wait: float) -> Fetch:
        """One chunk. Its mark ends where it starts if there are no more."""
        position = wanted[0][0]
        chunk = await asyncio.to_thread(self._chunk, position)
        if chunk is None:
            return Fetch({0: Mark(position, position, position)})
        mark = Mark(position, position + 1, position + 2)
        return Fetch({0: mark}, chunk.content, chunk.lines, rejects=chunk.rejects)

    def _chunk(self, position: int) -> Chunk | None:
        try:
            if position != self._next:
                self._chunks = self._read()
                for _ in range(position):
                    next(self._chunks, None)
            self._next = position + 1
            return next(self._chunks, None)
        except (OSError, pa.ArrowException) as error:
            cause = str(error).partition("\n")[0]
            raise RunError(f"cannot read {self._label}: {cause}") from None

    async def close(self) -> None:
        self._chunks = iter(())


def open_file(
    source: Path | pl.DataFrame, origin: Origin, keys: Collection[str], cleanup: ExitStack
) -> FileReader:
    if isinstance(source, pl.DataFrame):
        return FileReader(origin.source, partial(chunks.frame_rows, source))
    label, kind = str(source), file_format(source)
    if source != STANDARD and (source.is_dir() or not source.exists()):
        raise JobError(f"there is no file {source}")
    if source == STANDARD or not source.is_file():
        # A file is read twice, and a pipe can be read only once.
        copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), source.name)
        with (
            copy.open("wb") as out,
            sys.stdin.buffer if source == STANDARD else source.open("rb") as pipe,
        ):
            shutil.copyfileobj(pipe, out, 1 << 20)
        source = copy
    if kind == "csv":
        from streamjoin.formats.csv_rows import CsvFile

        return FileReader(label, CsvFile(source, origin, keys).chunks)
    return FileReader(
        label, partial(chunks.parquet_rows if kind == "parquet" else chunks.json_lines, source)
    )
