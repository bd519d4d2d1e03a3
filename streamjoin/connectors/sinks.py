"""Where results go. `encode` may run on any thread, several at once; `write` runs in order."""

import asyncio
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
import polars as pl
import pyarrow as pa

from streamjoin.connectors.base import Writer
from streamjoin.connectors.locations import file_format, is_compressed, suffix
from streamjoin.data import columns
from streamjoin.data.batch import Rejects
from streamjoin.data.keys import murmur2
from streamjoin.errors import JobError, RunError
from streamjoin.formats.json import json_rows
from streamjoin.formats.writing import Spool
from streamjoin.kernels.arrays import Ints

_FRAMING = 128


@dataclass(frozen=True)
class Encoded:
    content: Any
    # Rows that the sink cannot take. Writing may add to them.
    rejects: list[Rejects] = field(default_factory=list)


class Sink(Protocol):
    def encode(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded: ...

    async def write(self, content: Any) -> None: ...

    async def finish(self) -> None:
        """The run has succeeded."""


class StreamSink:
    """JSON Lines to standard output, standard error or a pipe, as they come."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream, self._name = stream, name

    def __str__(self) -> str:
        return self._name

    def encode(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded:
        return Encoded(json_rows.encode_lines(rows))

    async def write(self, content: Any) -> None:
        await asyncio.to_thread(self._write, content)

    def _write(self, content: Any) -> None:
        with _explained(self._name):
            # With PYTHONUNBUFFERED, standard output may take only a part.
            while len(content):
                content = content[self._stream.write(content) or 0 :]
            self._stream.flush()

    async def finish(self) -> None:
        pass


@contextmanager
def _explained(name: object) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(f"cannot write {name}: {error.strerror or error}") from None


class FileSink:
    """Writes beside the file, and takes its name only when all is written."""

    def __init__(self, path: Path, cleanup: ExitStack, *, only_if_needed: bool = False) -> None:
        self._path, self._format = path.resolve(), file_format(path)
        self._separator = "\t" if suffix(path) == ".tsv" else ","
        self._only_if_needed, self._rows = only_if_needed, 0
        self._partial = self._path.with_name(f".{self._path.name}.{secrets.token_hex(4)}.partial")
        if self._path.is_dir():
            raise JobError(f"cannot write {path}: it is a folder")
        try:
            self._partial.touch(exist_ok=False)
        except OSError as error:
            raise JobError(f"cannot write {path}: {error.strerror}") from None
        cleanup.callback(self._partial.unlink, missing_ok=True)
        self._lock = threading.Lock()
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
        return Encoded(json_rows.encode_lines(rows))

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

    async def finish(self) -> None:
        with _explained(self._path):
            if self._only_if_needed and not self._rows:
                # What an earlier run rejected would be taken for this run's.
                self._path.unlink(missing_ok=True)
                return
            if self._spool and self._format == "csv":
                await asyncio.to_thread(self._spool.write_csv, self._out, self._separator)
            elif self._spool:
                await asyncio.to_thread(self._spool.write_parquet, self._out)
            self._out.close()
            if self._path.exists():
                shutil.copymode(self._path, self._partial)
            self._partial.replace(self._path)


class FrameSink:
    def __init__(self) -> None:
        self._frames: list[pl.DataFrame] = []

    def __str__(self) -> str:
        return "the result's .rejects"

    def encode(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded:
        return Encoded(rows)

    async def write(self, content: Any) -> None:
        self._frames.append(content)

    async def finish(self) -> None:
        pass

    def clear(self) -> None:
        self._frames.clear()

    def frame(self) -> pl.DataFrame:
        return columns.plain(columns.concat(self._frames)) if self._frames else pl.DataFrame()


class TopicSink:
    """A message for each row, keyed by the key's text and placed as Kafka's Java client would."""

    def __init__(self, writer: Writer, topic: str, partitions: int, limit: int) -> None:
        self._writer, self.name, self.partitions, self._limit = writer, topic, partitions, limit

    def encode(
        self, rows: pl.DataFrame, keys: pl.Series | None, places: Ints | None = None
    ) -> Encoded:
        return self.pack(rows, keys, json_rows.objects(rows), places)

    def pack(
        self,
        rows: pl.DataFrame,
        keys: pl.Series | None,
        values: Any,
        places: Ints | None = None,
    ) -> Encoded:
        """`values` is a Polars or Arrow column of each row's message."""
        texts, values = columns.arrow(keys), columns.arrow(values)
        if places is None:
            # Without a key, one partition keeps the results in order.
            places = (
                np.zeros(len(rows), np.int64) if keys is None else murmur2(texts) % self.partitions
            )
        sizes = sum(np.diff(columns.buffers(c)[0]) for c in (texts, values) if c is not None)
        fits, rejects = np.asarray(sizes <= self._limit - _FRAMING), []
        if not fits.all():
            reason = f"too large: {self.name} takes {self._limit:,} bytes"
            rejects = [Rejects(reason, None, None, json_rows.encode(rows.filter(~fits)))]
            values, places = pl.Series(values).filter(fits), places[fits]
            texts = None if keys is None else keys.filter(fits)
        return Encoded(self._writer.pack(places, texts, values, min(self._limit, 1 << 20)), rejects)

    async def write(self, content: Any) -> None:
        await self._writer.send(self.name, content)

    async def finish(self) -> None:
        await self._writer.flush()


class RejectsTopicSink(TopicSink):
    def encode(
        self, rows: pl.DataFrame, keys: pl.Series | None, places: Ints | None = None
    ) -> Encoded:
        """A row too long for the topic is cut short. Its position still finds all of it."""
        raw, room = pl.col("raw"), self._limit - 4_096
        fits = columns.to_json(rows["raw"]).bin.size() < room
        # JSON may spend six bytes on a character.
        short = pl.when(fits).then(raw).otherwise(raw.str.head(room // 6) + "…")
        return super().encode(rows.with_columns(short, pl.col("reason").str.head(500)), keys)
