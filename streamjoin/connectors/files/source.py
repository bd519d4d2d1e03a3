"""Files, standard input and DataFrames as a source: one split, whose positions are chunks.

Nothing in a file is late, so the source must know how early a later row may be. A survey finds
that out, with a pass over all of it. A run that can start again unseen is spared the pass: the
source guesses that a file which begins in time order goes on so, with the same columns, and
raises RestartError if it does not.
"""

import asyncio
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import polars as pl

from streamjoin.connectors.base import NO_STOP, Extent, Fetch, Mark, Reader
from streamjoin.connectors.files import opening
from streamjoin.connectors.files.blocking import abandonable
from streamjoin.connectors.files.opening import Files, Read
from streamjoin.connectors.files.survey import survey
from streamjoin.connectors.source import Request, Source
from streamjoin.data.batch import Origin
from streamjoin.errors import JobError, RestartError
from streamjoin.formats import chunks
from streamjoin.formats.chunks import Chunk
from streamjoin.formats.suffixes import input_format
from streamjoin.kernels.arrays import Ints
from streamjoin.windows.durations import END, START


class FileReader:
    """A fetch is one chunk. Its mark ends where it starts if there are no more."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._chunks: Iterator[Chunk] = iter(())
        self._next = -1

    async def fetch(self, wanted: Mapping[int, tuple[int, int]], wait: float) -> Fetch:
        position = wanted[0][0]
        chunk = await asyncio.to_thread(self._chunk, position)
        if chunk is None:
            return Fetch({0: Mark(position, position, position)})
        after = position + chunk.span
        return Fetch({0: Mark(position, after, after + 1)}, chunk, chunk.lines)

    def _chunk(self, position: int) -> Chunk | None:
        if position != self._next:
            self._chunks, at = self._read(None), 0
            while at < position and (skipped := next(self._chunks, None)):
                at += skipped.span
        chunk = next(self._chunks, None)
        self._next = position + (chunk.span if chunk else 0)
        return chunk

    async def close(self) -> None:
        self._chunks = iter(())


class ChunkedSource(Source):
    unbounded = False
    _files: Files

    def __init__(self, request: Request, names: Sequence[str] = ()) -> None:
        self._request, self.origin = request, Origin(request.declared.name, False, names)
        self._floors: Sequence[int] = ()

    def identities(self) -> Collection[Hashable]:
        return ()

    def describe(self) -> str:
        return "a file"

    async def discover(self, *, may_restart: bool) -> None:
        if self._floors:
            return
        declared = self._request.declared
        may_guess = may_restart and bool(self._files.text_chunks) and not declared.is_table
        self.columns, self.found, self._floors, self.latest = await survey(
            self._files.read, self._request, may_guess=may_guess
        )
        self.provisional = not self._floors
        end = NO_STOP if self.provisional else len(self._floors) - 1
        self.splits = {0: Extent(0, end, end)}

    def length(self) -> int:
        return self._files.text_chunks or 0 if self.provisional else super().length()

    async def reader(self) -> Reader:
        return FileReader((self.provisional and self._files.read_in_bulk) or self._files.read)

    def chunk(self, fetch: Fetch) -> Chunk | None:
        return fetch.content if fetch.marks[0].next > fetch.marks[0].start else None

    def floor(self, fetch: Fetch, columns: Collection[str], times: Ints, watermark: int) -> int:
        if not self.provisional:
            return self._floors[min(fetch.marks[0].next, len(self._floors) - 1)]
        if times.min(initial=END) < watermark or not {*columns} <= {*self.columns}:
            raise RestartError
        return int(times.max(initial=START))


class FrameSource(ChunkedSource):
    def __init__(self, frame: pl.DataFrame, request: Request) -> None:
        super().__init__(request)
        self._frame = frame

    def size(self) -> float:
        return self._frame.estimated_size()

    async def open(self, stack: AsyncExitStack) -> None:
        self._files = Files(lambda _: chunks.frame_rows(self._frame))


class FileSource(ChunkedSource):
    """Several files are read as if end to end, each with its own header."""

    def __init__(self, paths: Sequence[Path], request: Request) -> None:
        super().__init__(request, tuple(map(str, paths)) if len(paths) > 1 else ())
        self._paths = paths
        formats = (input_format(path, request.reading) for path in paths)
        if request.declared.is_table and "debezium" in formats:
            raise JobError(
                f"all rows of a table's file count, so {request.declared.name} cannot be changes "
                "to rows: read it from their topic"
            )

    def identities(self) -> Collection[Hashable]:
        return {opening.identity(path, reading=True) for path in self._paths} - {None}

    def describe(self) -> str:
        if self._request.declared.is_table:
            return super().describe()
        # A stream is resumed by position, which means nothing once it is edited.
        size = sum(path.stat().st_size for path in self._paths if path.is_file())
        return f"a file of {size:,} bytes"

    def size(self) -> float:
        if not all(path.is_file() for path in self._paths):
            return super().size()
        return sum(path.stat().st_size for path in self._paths)

    def address(self) -> str | None:
        if not all(path.is_file() for path in self._paths):
            return None
        return repr([(str(path.resolve()), path.stat().st_size) for path in self._paths])

    async def open(self, stack: AsyncExitStack) -> None:
        cleanup, reading = stack.enter_context(ExitStack()), self._request.reading
        self._files = await abandonable(opening.open_files, self._paths, reading, cleanup)
