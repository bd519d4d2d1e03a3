"""Sinks for files, standard streams and DataFrames."""

import asyncio
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import polars as pl
import pyarrow as pa

from streamjoin.connectors.files import opening
from streamjoin.connectors.files.blocking import abandonable, unbuffered
from streamjoin.connectors.sink import Encoded, Sink
from streamjoin.data import columns, json_objects
from streamjoin.errors import JobError, RunError
from streamjoin.formats.suffixes import file_format, is_compressed, suffix
from streamjoin.formats.writing import Spool


class StreamSink(Sink):
    """JSON Lines to standard output, standard error or a pipe, as they come."""

    as_text = True

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream, self._name, self.on_terminal = stream, name, stream.isatty()

    def __str__(self) -> str:
        return self._name

    def encode(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded:
        return Encoded(json_objects.encode_lines(rows))

    async def write(self, content: Any) -> None:
        await abandonable(self._write, content)

    def _write(self, content: Any) -> None:
        with _explained(self._name):
            self._stream.flush()
            while len(content):
                content = content[unbuffered(self._stream).write(content) or 0 :]
            self._stream.flush()


class AppendingSink(StreamSink):
    """The same, to the end of a file or to a device."""

    def __init__(self, path: Path) -> None:
        if file_format(path) != "json" or is_compressed(path):
            raise JobError(f"{path} is written as rows come, so it must be plain JSON Lines")
        self._path, self._name = path, str(path)

    def identity(self) -> Hashable:
        return opening.identity(self._path)

    async def open(self, stack: AsyncExitStack, partitions: int | None) -> None:
        try:
            self._stream = stack.enter_context(await abandonable(self._path.open, "ab", 0))
        except OSError as error:
            raise JobError(f"cannot write {self}: {error.strerror}") from None


@contextmanager
def _explained(name: object) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(f"cannot write {name}: {error.strerror or error}") from None


class FileSink(Sink):
    """Writes beside the file, and takes its name only when all is written."""

    discardable = needs_end = True

    def __init__(self, path: Path, *, optional: bool = False) -> None:
        """An `optional` file is there only if it has rows."""
        self.path, self._format, self._optional = path, file_format(path), optional
        self._separator = "\t" if suffix(path) == ".tsv" else ","
        self.as_text = self._format != "parquet"
        self._cleanup, self._lock = ExitStack(), threading.Lock()

    def __str__(self) -> str:
        return str(self.path)

    def identity(self) -> Hashable:
        return opening.identity(self.path)

    def rejects_place(self) -> Path:
        return self.path.with_name(f"{self.path.name}.rejects.jsonl")

    async def open(self, stack: AsyncExitStack, partitions: int | None) -> None:
        stack.enter_context(self._cleanup)
        self.discard()

    def discard(self) -> None:
        path, cleanup = self.path, self._cleanup
        cleanup.close()
        self._path, self._rows, self._whole = path.resolve(), 0, False
        self._partial = self._path.with_name(f".{self._path.name}.{secrets.token_hex(4)}.partial")
        if self._path.is_dir():
            raise JobError(f"cannot write {path}: it is a folder")
        try:
            self._partial.touch(exist_ok=False)
        except OSError as error:
            raise JobError(f"cannot write {path}: {error.strerror}") from None
        cleanup.callback(self._partial.unlink, missing_ok=True)
        # Appending, since closing a file that was truncated makes ext4 write it out at once.
        file = pa.OSFile(str(self._partial), "ab")
        self._out = pa.output_stream(file, "gzip" if is_compressed(path) else None)
        cleanup.callback(self._abandon, self._out)
        self._spool = None
        if self._format != "json":
            scratch = tempfile.TemporaryFile(dir=self._path.parent)  # noqa: SIM115
            cleanup.callback(self._abandon, scratch)
            self._spool = Spool(scratch)

    def encode(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded:
        self._rows += len(rows)
        if self._spool:
            return Encoded(Spool.pack(rows, typed=self._format == "parquet"))
        return Encoded(json_objects.encode_lines(rows))

    async def write(self, content: Any) -> None:
        with _explained(self._path):
            if self._spool:
                await asyncio.to_thread(self._locked, self._spool.add, *content)
            else:
                await asyncio.to_thread(self._locked, self._out.write, content)

    def _locked(self, action: Callable[..., object], *arguments: Any) -> None:
        """A cancelled write goes on in its thread, and must not find another file's descriptor."""
        with self._lock:
            action(*arguments)

    def _abandon(self, file: IO[bytes]) -> None:
        # Closing flushes, which fails again on a full disk.
        with suppress(OSError):
            self._locked(file.close)

    async def prepare(self, *, ended: bool) -> None:
        if not ended:
            return
        with _explained(self._path):
            if self._spool and self._format == "csv":
                await asyncio.to_thread(self._spool.write_csv, self._out, self._separator)
            elif self._spool and (self._rows or not self._optional):
                await asyncio.to_thread(self._spool.write_parquet, self._out)
            self._out.close()
            if self._path.exists():
                shutil.copymode(self._path, self._partial)
        self._whole = True

    async def commit(self) -> None:
        with _explained(self._path):
            if self._whole and self._optional and not self._rows:
                # What an earlier run rejected would be taken for this run's.
                self._path.unlink(missing_ok=True)
            elif self._whole:
                self._partial.replace(self._path)


class FrameSink(Sink):
    discardable = True

    def __init__(self, empty: pl.DataFrame | None = None) -> None:
        """`empty` is its frame if it gets no rows."""
        self._frames: list[pl.DataFrame] = []
        self._whole = self._committed = False
        self._empty = pl.DataFrame() if empty is None else empty

    def __str__(self) -> str:
        return "the result's .rejects"

    def encode(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded:
        return Encoded(rows)

    async def write(self, content: Any) -> None:
        self._frames.append(content)

    async def prepare(self, *, ended: bool) -> None:
        self._whole = ended

    async def commit(self) -> None:
        self._committed = self._whole

    def discard(self) -> None:
        self._frames.clear()

    def frame(self) -> pl.DataFrame:
        if not (self._committed and self._frames):
            return self._empty
        return columns.plain(columns.concat(self._frames))
