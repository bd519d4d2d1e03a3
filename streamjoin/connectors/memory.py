"""Topics in memory, with transactions and a clock that only its owner moves."""

import asyncio
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
import polars as pl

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
from streamjoin.data import columns
from streamjoin.data.batch import OFFSET_BITS
from streamjoin.kernels.arrays import Ints
from streamjoin.windows.durations import START

_MESSAGES_AT_ONCE = 20_000


@dataclass
class _Written:
    """Messages written together, from offset `first`."""

    first: int
    keys: pl.Series
    values: pl.Series
    timestamp: int
    # None while its transaction is open.
    committed: bool | None
    headers: bytes = header_bytes(None)
    serial: int = field(default_factory=count().__next__)

    @property
    def end(self) -> int:
        return self.first + len(self.values)


class _Partition:
    def __init__(self) -> None:
        self.log: list[_Written] = []
        self.open: list[_Written] = []
        self.first = self.end = 0

    def extent(self) -> Extent:
        self.open = [written for written in self.open if written.committed is None]
        return Extent(self.first, self.open[0].first if self.open else self.end, self.end)

    def between(self, start: int, stop: int) -> list[_Written]:
        found = []
        for written in reversed(self.log):
            if written.end <= start:
                break
            if written.first < stop and written.committed:
                skip, length = max(start - written.first, 0), stop - max(start, written.first)
                keys, values = written.keys.slice(skip, length), written.values.slice(skip, length)
                found.append(replace(written, first=written.first + skip, keys=keys, values=values))
        return found[::-1]


class OneWorkerCluster:
    """Without Kafka there is no rebalancing: one worker has every task."""

    def membership(
        self, group: str, topic: str, parallelism: int, worker: str, version: str
    ) -> "nullcontext[OnlyWorker]":
        return nullcontext(OnlyWorker(parallelism))


class MemoryCluster(OneWorkerCluster):
    def __init__(self, clock: int) -> None:
        self._clock = clock
        self.topics: dict[str, list[_Partition]] = {}
        self.writers: dict[str, MemoryWriter] = {}
        self.changed = asyncio.Event()

    def now(self) -> int:
        return self._clock

    def outage(self) -> None:
        return None

    def advance(self, elapsed: int) -> None:
        self._clock += elapsed
        self.wake()

    def wake(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def append(
        self,
        topic: str,
        number: int,
        keys: pl.Series,
        values: pl.Series,
        timestamp: int | None = None,
    ) -> _Written:
        """Write messages, which stay hidden until their `committed` is set."""
        partition = self.topics[topic][number]
        stamp = self._clock // 1_000_000 if timestamp is None else timestamp
        written = _Written(partition.end, keys.cast(pl.Binary), values.cast(pl.Binary), stamp, None)
        partition.log.append(written)
        partition.open.append(written)
        partition.end = written.end
        return written

    async def extents(self, topic: str) -> dict[int, Extent]:
        return {number: each.extent() for number, each in enumerate(self.topics.get(topic, []))}

    async def partition_counts(self) -> dict[str, int]:
        return {name: len(partitions) for name, partitions in self.topics.items()}

    async def offsets_at(self, topic: str, time: int) -> dict[int, int]:
        return {
            number: next(
                (max(w.first, each.first) for w in each.log if w.timestamp * 1_000_000 >= time),
                each.extent().stable_end,
            )
            for number, each in enumerate(self.topics[topic])
        }

    async def create(
        self, topic: str, partitions: int | None = None, config: Mapping[str, str] = {}
    ) -> int:
        if topic not in self.topics:
            self.topics[topic] = []
            await self.grow(topic, partitions or 1)
        return len(self.topics[topic])

    async def grow(self, topic: str, partitions: int) -> None:
        self.topics[topic] += [_Partition() for _ in range(partitions - len(self.topics[topic]))]

    async def topic_id(self, topic: str) -> str:
        return ""

    async def confirm(self, topic: str, bookmarks: Mapping[int, Bookmark]) -> None:
        pass

    async def config(self, topic: str) -> dict[str, str]:
        """Messages stay until they are deleted, so there is nothing to set."""
        return {"retention.ms": "-1"}

    async def configure(self, topic: str, config: Mapping[str, str]) -> None:
        pass

    async def group(self, name: str) -> Group:
        return Group()

    async def batch_limit(self, topic: str) -> int:
        return 1 << 20

    async def delete_before(self, topic: str, partition: int, offset: int) -> None:
        held = self.topics[topic][partition]
        held.first = max(held.first, offset)
        held.log = [written for written in held.log if written.end > offset]

    async def reader(
        self, topic: str, *, keys: bool = False, headers: bool = False
    ) -> "MemoryReader":
        return MemoryReader(self, topic, headers=headers)

    async def writer(self, name: str | None, seconds: int | None = None) -> "MemoryWriter":
        writer = MemoryWriter(self, name)
        if name:
            if name in self.writers:
                await self.writers[name].close()
            self.writers[name] = writer
        return writer


class OnlyWorker:
    def __init__(self, parallelism: int) -> None:
        self.tasks, self.changed = set(range(parallelism)), asyncio.Event()
        self.changed.set()

    def resign(self, task: int) -> None:
        self.changed.set()

    async def failure(self) -> None:
        await asyncio.Future()

    async def report(self, offsets: Mapping[tuple[str, int], int]) -> None:
        pass


class MemoryReader:
    def __init__(self, cluster: MemoryCluster, topic: str, *, headers: bool = False) -> None:
        self._cluster, self._topic, self._headers = cluster, topic, headers
        self._last_fetch = START

    async def fetch(self, wanted: Mapping[int, tuple[int, int]], wait: float) -> Fetch:
        cluster, partitions = self._cluster, self._cluster.topics[self._topic]
        waiting = any(start < partitions[p].extent().stable_end for p, (start, _) in wanted.items())
        if not waiting and self._last_fetch == cluster.now():
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await cluster.changed.wait()
        self._last_fetch = cluster.now()
        marks, found = {}, []
        for number, (start, stop) in wanted.items():
            extent = partitions[number].extent()
            if not extent.first <= start <= extent.end:
                raise LostInputError(self._topic, number, start)
            stop = max(start, min(stop, extent.stable_end, start + _MESSAGES_AT_ONCE))
            marks[number] = Mark(start, stop, extent.end)
            found += [(number, written) for written in partitions[number].between(start, stop)]

        def joined(parts: list[pl.Series]) -> Any:
            return pl.concat([pl.Series(dtype=pl.Binary), *parts]).to_arrow()

        positions = [np.arange(w.first, w.end) | number << OFFSET_BITS for number, w in found]
        return Fetch(
            marks,
            joined([written.values for _, written in found]),
            np.concatenate([np.empty(0, np.int64), *positions]),
            np.repeat([w.timestamp for _, w in found], [len(w.values) for _, w in found]).astype(
                int
            ),
            joined([written.keys for _, written in found]),
            at=cluster.now(),
            in_touch_since=START,
            partitions=len(partitions),
            headers=joined([columns.repeated(w.headers, len(w.values)) for _, w in found])
            if self._headers
            else None,
        )

    async def close(self) -> None:
        pass


class MemoryWriter:
    transaction_seconds = 60

    def __init__(self, cluster: MemoryCluster, name: str | None) -> None:
        self._cluster, self._name = cluster, name
        self._open: list[_Written] = []
        self._first_offsets: dict[tuple[str, int], int] = {}

    def pack(
        self, partitions: Ints, keys: Any, values: Any, limit: int, headers: Headers = {}
    ) -> list[Any]:
        values = pl.Series(values)
        keys = values.clear(len(values)) if keys is None else pl.Series(keys)
        return [
            (
                number,
                keys.filter(partitions == number),
                values.filter(partitions == number),
                header_bytes(headers.get(number)),
            )
            for number in np.unique(partitions).tolist()
        ]

    async def send(self, topic: str, packed: list[Any]) -> None:
        self._check()
        for number, keys, values, headers in packed:
            self._open.append(self._cluster.append(topic, number, keys, values))
            self._open[-1].headers = headers
            self._first_offsets.setdefault((topic, number), self._open[-1].first)
        if not self._name:
            self._end(committed=True)

    async def flush(self) -> dict[tuple[str, int], int]:
        first, self._first_offsets = self._first_offsets, {}
        return first

    async def commit(self, group: str = "", offsets: Mapping[tuple[str, int], int] = {}) -> None:
        self._check()
        await self.flush()
        self._end(committed=True)

    async def close(self) -> None:
        self._end(committed=False)

    def _check(self) -> None:
        if self._name and self._cluster.writers[self._name] is not self:
            raise FencedError(self._name)

    def _end(self, *, committed: bool) -> None:
        for written in self._open:
            written.committed = committed
        if self._open:
            self._cluster.wake()
        self._open = []
