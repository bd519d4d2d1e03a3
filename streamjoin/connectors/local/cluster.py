"""A `Cluster` for one job in one process, which a lock on a file beside the database ensures."""

import asyncio
import fcntl
import os
import socket
import sqlite3
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import polars as pl
import pyarrow as pa

from streamjoin.connectors.base import (
    Bookmark,
    Extent,
    FencedError,
    Fetch,
    Group,
    Headers,
    LostInputError,
    Mark,
)
from streamjoin.connectors.headers import header_bytes
from streamjoin.connectors.local.database import Database, Packed, Stored
from streamjoin.connectors.memory import OneWorkerCluster
from streamjoin.data import columns
from streamjoin.data.batch import OFFSET_BITS
from streamjoin.errors import JobError, RunError
from streamjoin.kernels.arrays import Ints
from streamjoin.windows.durations import START

_Result = TypeVar("_Result")
_MESSAGES_AT_ONCE, _BYTES_AT_ONCE = 20_000, 4 << 20
_SCHEMA = pa.schema({"key": pa.large_binary(), "value": pa.large_binary()})
_SUFFIX = ".sqlite"
# `streamjoin status` holds the lock for a moment, to see whether the job runs.
_LOCK_ATTEMPTS, _SECONDS_BETWEEN_ATTEMPTS = 10, 0.05


def jobs_in(folder: Path) -> list[str]:
    return sorted(path.name.removesuffix(_SUFFIX) for path in folder.glob(f"*{_SUFFIX}"))


class LocalCluster(OneWorkerCluster):
    """For `async with`. Without a folder it is temporary, and not written through to the disk."""

    def __init__(self, folder: Path | None, job: str = "job", *, read_only: bool = False) -> None:
        self._folder, self._job, self._read_only = folder, job, read_only
        self._writers: dict[str, LocalWriter] = {}
        self._numbers = count()
        self.changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        with ExitStack() as cleanup:
            folder = self._folder or Path(
                cleanup.enter_context(tempfile.TemporaryDirectory(prefix="streamjoin-"))
            )
            self._path, self._lock = folder / (self._job + _SUFFIX), folder / f"{self._job}.lock"
            if not self._read_only:
                await self._take_lock(folder, cleanup)
            self._thread = cleanup.enter_context(ThreadPoolExecutor(1))
            self.database = await self.call(
                Database, self._path, durable=bool(self._folder), read_only=self._read_only
            )
            cleanup.callback(self._thread.submit, self.database.close)
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._cleanup.close()

    async def _take_lock(self, folder: Path, cleanup: ExitStack) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)  # noqa: ASYNC240
            lock = cleanup.enter_context(self._lock.open("a+"))
        except OSError as error:
            raise JobError(f"cannot keep state in {folder}: {error.strerror}") from None
        for _ in range(_LOCK_ATTEMPTS):
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                lock.truncate(0)
                print(f"{socket.gethostname()}-{os.getpid()}", file=lock, flush=True)
                return
            await asyncio.sleep(_SECONDS_BETWEEN_ATTEMPTS)
        raise RunError(
            f"{self._job} is running on {self._owner()}, with its state in {folder}: stop it first"
        )

    def _owner(self) -> str | None:
        with suppress(FileNotFoundError), self._lock.open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return lock.read().strip()
        return None

    def erase(self) -> None:
        for ending in ("", "-wal", "-shm"):
            Path(f"{self._path}{ending}").unlink(missing_ok=True)

    async def call(self, work: Callable[..., _Result], *given: Any, **named: Any) -> _Result:
        """Call a function on the database's thread. Calls run in order."""
        try:
            return await asyncio.wrap_future(self._thread.submit(partial(work, *given, **named)))
        except sqlite3.Error as error:
            raise RunError(f"cannot keep state in {self._path}: {error}") from None

    def wake(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def now(self) -> int:
        return time.time_ns()

    def outage(self) -> None:
        return None

    async def partition_counts(self) -> dict[str, int]:
        return await self.call(self.database.partition_counts)

    async def extents(self, topic: str) -> dict[int, Extent]:
        return await self.call(self.database.extents, topic)

    async def offsets_at(self, topic: str, time: int) -> dict[int, int]:
        return await self.call(self.database.offsets_at, topic, -(-time // 1_000_000))

    async def create(
        self, topic: str, partitions: int | None = None, config: Mapping[str, str] = {}
    ) -> int:
        if not await self.extents(topic):
            await self.grow(topic, partitions or 1)
        return len(await self.extents(topic))

    async def grow(self, topic: str, partitions: int) -> None:
        await self.call(self.database.grow, topic, partitions)

    async def topic_id(self, topic: str) -> str:
        return await self.call(self.database.topic_id, topic)

    async def confirm(self, topic: str, bookmarks: Mapping[int, Bookmark]) -> None:
        """Nothing to check: topics and positions are in one file, so they cannot disagree."""

    async def config(self, topic: str) -> dict[str, str]:
        """Messages stay until they are deleted, so there is nothing to set."""
        return {"retention.ms": "-1"}

    async def configure(self, topic: str, config: Mapping[str, str]) -> None:
        pass

    async def group(self, name: str) -> Group:
        owner = self._owner() if self._read_only else None
        state = await self.extents(f"{name}.state") if owner else {}
        return Group({task: owner for task in range(len(state) - 1) if owner})

    async def batch_limit(self, topic: str) -> int:
        # The longest message that MQTT allows.
        return 1 << 28

    async def delete_before(self, topic: str, partition: int, offset: int) -> None:
        await self.call(self.database.delete_before, topic, partition, offset)

    async def reader(
        self, topic: str, *, keys: bool = False, headers: bool = False
    ) -> "LocalReader":
        return LocalReader(self, topic, headers=headers)

    async def writer(self, name: str | None, seconds: int | None = None) -> "LocalWriter":
        writer = LocalWriter(self, name, next(self._numbers) if name else None)
        if name:
            old, self._writers[name] = self._writers.get(name), writer
            if old:
                old.is_fenced = True
                await old.close()
        return writer


class LocalReader:
    def __init__(self, cluster: LocalCluster, topic: str, *, headers: bool) -> None:
        self._cluster, self._topic, self._headers = cluster, topic, headers

    async def fetch(self, wanted: Mapping[int, tuple[int, int]], wait: float) -> Fetch:
        with suppress(TimeoutError):
            deadline = time.monotonic() + wait
            while True:
                changed = self._cluster.changed
                fetch = await self._cluster.call(self._read, wanted)
                if any(mark.next > mark.start for mark in fetch.marks.values()):
                    break
                async with asyncio.timeout(deadline - time.monotonic()):
                    await changed.wait()
        return fetch

    def _read(self, wanted: Mapping[int, tuple[int, int]]) -> Fetch:
        database, marks = self._cluster.database, {}
        extents = database.extents(self._topic)
        found: list[tuple[Stored, Any]] = []
        positions = [np.empty(0, np.int64)]
        for number, (start, stop) in wanted.items():
            extent = extents[number]
            if not extent.first <= start <= extent.end:
                raise LostInputError(self._topic, number, start)
            stop = max(start, min(stop, extent.stable_end))
            batches, stop = database.read(
                self._topic, number, start, stop, _MESSAGES_AT_ONCE, _BYTES_AT_ONCE
            )
            marks[number] = Mark(start, stop, extent.end)
            for batch in batches:
                first, end = max(start, batch.first), min(stop, batch.next)
                messages = pa.ipc.read_record_batch(pa.py_buffer(batch.content), _SCHEMA)
                found.append((batch, messages.slice(first - batch.first, end - first)))
                positions.append(np.arange(first, end) | number << OFFSET_BITS)

        def joined(parts: list[Any]) -> Any:
            return pa.concat_arrays([pa.nulls(0, pa.large_binary()), *parts])

        stamps = np.array([batch.timestamp for batch, _ in found], np.int64)
        headers = (columns.repeated(batch.headers, len(own)).to_arrow() for batch, own in found)
        return Fetch(
            marks,
            joined([own["value"] for _, own in found]),
            np.concatenate(positions),
            stamps.repeat([len(own) for _, own in found]),
            joined([own["key"] for _, own in found]),
            at=self._cluster.now(),
            in_touch_since=START,
            partitions=len(extents),
            headers=joined(list(headers)) if self._headers else None,
        )

    async def close(self) -> None:
        pass


class LocalWriter:
    # Nobody else waits for its transactions.
    transaction_seconds = 86_400

    def __init__(self, cluster: LocalCluster, name: str | None, number: int | None) -> None:
        self._cluster, self._name, self._number = cluster, name, number
        self._first_offsets: dict[tuple[str, int], int] = {}
        self.is_fenced = False

    def pack(
        self, partitions: Ints, keys: Any, values: Any, limit: int, headers: Headers = {}
    ) -> list[Any]:
        keys = pa.nulls(len(values), pa.large_binary()) if keys is None else keys
        arrays = [columns.arrow(each).cast(pa.large_binary()) for each in (keys, values)]
        messages, packed = pa.record_batch(arrays, schema=_SCHEMA), []
        for number in (numbers := np.unique(partitions).tolist()):
            own = messages
            if len(numbers) > 1:
                own = messages.filter(pl.Series(partitions == number).to_arrow())
            content = own.serialize()
            packed.append(Packed(number, len(own), header_bytes(headers.get(number)), content))
        return packed

    async def send(self, topic: str, packed: list[Any]) -> None:
        self._check()
        cluster = self._cluster
        firsts = await cluster.call(
            cluster.database.append, self._number, topic, packed, cluster.now() // 1_000_000
        )
        for number, first in firsts.items():
            self._first_offsets.setdefault((topic, number), first)
        if self._number is None:
            cluster.wake()

    async def flush(self) -> dict[tuple[str, int], int]:
        first, self._first_offsets = self._first_offsets, {}
        return first

    async def commit(self, group: str = "", offsets: Mapping[tuple[str, int], int] = {}) -> None:
        self._check()
        await self.flush()
        await self._end(commit=True)

    async def close(self) -> None:
        await self._end(commit=False)

    def _check(self) -> None:
        if self.is_fenced:
            raise FencedError(self._name)

    async def _end(self, *, commit: bool) -> None:
        if self._number is not None:
            await self._cluster.call(self._cluster.database.end, self._number, commit=commit)
            self._cluster.wake()
