"""Final rows as a series of files, named as in `archive/*.parquet`.

A file appears whole, and its name ends in the log's name and position. So the folder itself says
what has been delivered, and the store remembers that for files that are taken away.
"""

import asyncio
import fcntl
import glob
import os
import secrets
from collections.abc import Hashable, Iterator
from contextlib import AsyncExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from streamjoin.connectors.destination import Destination, Layout
from streamjoin.connectors.files.sinks import FileSink
from streamjoin.connectors.outage import UnavailableError
from streamjoin.data.batch import Rejects
from streamjoin.errors import JobError, RunError
from streamjoin.formats.suffixes import file_format

_DIGITS = 12


class FolderDestination(Destination):
    final_only = True

    def __init__(self, pattern: Path, commit_seconds: float) -> None:
        if str(pattern).count("*") != 1 or "*" not in pattern.name:
            raise JobError(f"{pattern} needs one * in its file name, as in 'archive/*.parquet'")
        self._pattern, self.commit_seconds = pattern, commit_seconds
        self.as_text = file_format(pattern) != "parquet"
        self._before, _, self._after = pattern.name.partition("*")
        self._cleanup = AsyncExitStack()
        self._file: FileSink | None = None

    def __str__(self) -> str:
        return str(self._pattern)

    def identity(self) -> Hashable:
        return self._pattern.resolve()

    async def open(self, layout: Layout, log: str) -> int | None:
        self._log, folder = log[-8:], self._pattern.parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise JobError(f"cannot write {self}: {error.strerror}") from None
        for unfinished in folder.glob(f".*{self._log}.open*"):
            unfinished.unlink(missing_ok=True)
        self._position = self._last_position()
        return self._position or None

    def _last_position(self) -> int:
        names = f"{glob.escape(self._before)}*-{self._log}-*{glob.escape(self._after)}"
        found = self._pattern.parent.glob(names)
        ends = (path.name.removesuffix(self._after)[-_DIGITS:] for path in found)
        return max((int(end) for end in ends if end.isdigit()), default=0)

    async def write(self, rows: pl.DataFrame, *, retracts: bool) -> list[Rejects]:
        try:
            if not self._file:
                name = f".{self._log}.open-{secrets.token_hex(4)}{self._after}"
                self._file = FileSink(self._pattern.with_name(name))
                await self._file.open(self._cleanup, None)
            await self._file.write(self._file.encode(rows, None).content)
        except (JobError, RunError) as error:
            raise UnavailableError(str(error)) from None
        return []

    async def commit(self, position: int) -> None:
        assert self._file
        try:
            await self._file.prepare(ended=True)
            await self._file.commit()
            await asyncio.to_thread(self._publish, self._file.path, position)
        except (OSError, RunError) as error:
            raise UnavailableError(str(error)) from None
        await self.close()

    def _publish(self, written: Path, position: int) -> None:
        stamp = datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")
        name = f"{self._before}{stamp}-{self._log}-{position:0{_DIGITS}}{self._after}"
        sync(written)
        with _opened(written.parent) as folder:
            fcntl.flock(folder, fcntl.LOCK_EX)
            if self._last_position() > self._position:
                raise UnavailableError("another worker has delivered these rows")
            written.rename(written.with_name(name))
            os.fsync(folder)
        self._position = position

    async def close(self) -> None:
        self._file = None
        await self._cleanup.aclose()


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    """A descriptor for `fsync`. Unlike `open`, this also works on a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync(path: Path) -> None:
    """Flush to the disk, since the job's store deletes its copy of the rows next."""
    with _opened(path) as descriptor:
        os.fsync(descriptor)
