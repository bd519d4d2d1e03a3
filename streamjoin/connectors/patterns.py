"""All topics that match a pattern, as one source.

Its splits are their partitions, numbered in the order in which they were found. A job stores its
positions by those numbers, so its workers keep the list in a topic: each adds what it finds, and
the first mention of a partition gives it its number. A topic that is made anew is another topic.
"""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import polars as pl
import pyarrow as pa

from streamjoin.connectors import retractions
from streamjoin.connectors.base import (
    NO_STOP,
    Cluster,
    Extent,
    Fetch,
    Mark,
    Reader,
    read_range,
    send_each,
)
from streamjoin.connectors.locations import Topic
from streamjoin.connectors.source import Request
from streamjoin.connectors.topics import Clusters, TopicSource
from streamjoin.data.batch import OFFSET_BITS
from streamjoin.errors import JobError, RunError
from streamjoin.kernels.arrays import Ints

_MOST_SPLITS = 1 << 63 - OFFSET_BITS
_SECONDS_BETWEEN_SEARCHES = 2.0
_TOPICS_AT_ONCE, _BYTES_AT_ONCE = 8, 4 << 20
_Value = TypeVar("_Value")


def splits_topic(job: str) -> str:
    return f"{job}.splits"


def is_internal(name: str, topics: Collection[str]) -> bool:
    """Whether it is Kafka's own, or one that a job keeps beside its outputs.

    A user's topic may well be called `pump.state`. A job's has `pump.segments` or `pump.exchange`
    beside it.
    """
    job, _, kind = name.rpartition(".")
    if kind in ("state", "segments", "exchange", "splits", "live-page"):
        others = {"state", "segments", "exchange", "splits"} - {kind}
        return any(f"{job}.{other}" in topics for other in others)
    return name.startswith("__") or name == "_schemas" or kind in ("rejects", "retractions")


class Split(NamedTuple):
    topic: str
    partition: int
    topic_id: str


class _Splits:
    """The numbered list of a pattern's partitions, shared with the source of its retractions."""

    def __init__(self, pattern: Topic) -> None:
        self.pattern = pattern
        self.listed: list[Split] = []
        # The same for rejects to show; and the ids of the topics that are there now.
        self.shown: list[tuple[str, int]] = []
        self.present: dict[str, str] = {}
        self.counts: Mapping[str, int] = {}
        self.written: Sequence[Topic] = ()
        self.log: tuple[Cluster, str] | None = None
        self.only_looks = False
        self._read, self._due, self._lock = 0, 0.0, asyncio.Lock()

    async def search(self, cluster: Cluster, *, now: bool = False) -> None:
        async with self._lock:
            if not now and time.monotonic() < self._due:
                return
            self.counts = await cluster.partition_counts()
            counts = {name: n for name, n in self.counts.items() if self._matches(name)}
            known = self.present
            self.present = {
                n: known[n] if n in known else await cluster.topic_id(n) for n in counts
            }
            found = [Split(t, p, id) for t, id in self.present.items() for p in range(counts[t])]
            await self._catch_up()
            if (new := sorted(set(found) - set(self.listed))) and not self.only_looks:
                await self._announce(new)
            self._due = time.monotonic() + _SECONDS_BETWEEN_SEARCHES

    def located(self, splits: Iterable[int], suffix: str) -> dict[int, tuple[str, int]]:
        """The topic and partition of each split that still exists.

        `suffix` is added to topics' names.
        """
        listed = ((number, self.listed[number]) for number in splits if number < len(self.listed))
        return {
            number: (each.topic + suffix, each.partition)
            for number, each in listed
            if self.present.get(each.topic) == each.topic_id
            and each.partition < self.counts.get(each.topic + suffix, 0)
        }

    async def of_each(
        self, ask: Callable[[str], Awaitable[Mapping[int, _Value]]], suffix: str
    ) -> dict[int, _Value]:
        """Call `ask` for each topic, and give its answers by split rather than by partition."""
        partitions = self.located(range(len(self.listed)), suffix)
        found = {name: await ask(name) for name in dict(partitions.values())}
        return {n: found[name][p] for n, (name, p) in partitions.items() if p in found[name]}

    def _matches(self, name: str) -> bool:
        if not self.pattern.matches(name) or any(each.stands_for(name) for each in self.written):
            return False
        return not is_internal(name, self.counts)

    def _add(self, splits: Sequence[Split]) -> None:
        known = set(self.listed)
        self.listed += (each for each in splits if each not in known)
        self.shown += (each[:2] for each in self.listed[len(self.shown) :])
        if len(self.listed) > _MOST_SPLITS:
            raise RunError(f"{self.pattern} matches more than {_MOST_SPLITS:,} partitions")

    async def _announce(self, new: Sequence[Split]) -> None:
        if not self.log:
            return self._add(new)
        cluster, topic = self.log
        await cluster.create(topic, 1, {"retention.ms": "-1", "cleanup.policy": "delete"})
        writer = await cluster.writer(None)
        try:
            messages = [(0, self.pattern.name, json.dumps(each).encode()) for each in new]
            await send_each(writer, topic, messages)
            await writer.commit()
        finally:
            await writer.close()
        return await self._catch_up()

    async def _catch_up(self) -> None:
        if not self.log:
            return
        cluster, topic = self.log
        if (extent := (await cluster.extents(topic)).get(0)) and extent.end > self._read:
            reader = await cluster.reader(topic, keys=True)
            try:
                messages = await read_range(reader, 0, self._read, extent.end)
            finally:
                await reader.close()
            own = {m.value: None for m in messages if m.key == self.pattern.name.encode()}
            self._add([Split(*json.loads(value)) for value in own if value])
            self._read = extent.end


async def stored_extents(
    cluster: Cluster, pattern: Topic, home: Cluster, job: str, suffix: str
) -> dict[int, Extent]:
    """The extents of a stored job's splits, for `streamjoin status`."""
    splits = _Splits(pattern)
    splits.log, splits.only_looks = (home, splits_topic(job)), True
    await splits.search(cluster)
    return await splits.of_each(cluster.extents, suffix)


class PatternSource(TopicSource):
    def __init__(self, pattern: Topic, request: Request, clusters: Clusters) -> None:
        super().__init__(pattern, request, clusters)
        self._splits, self._suffix = _Splits(pattern), ""
        self.origin = replace(self.origin, partitions=self._splits.shown)

    def identities(self) -> Collection[Hashable]:
        return ()

    def describe(self) -> str:
        return f"topics {self.topic.name}"

    def belongs_to(self, job: str, home: Cluster | None, written: Sequence[Topic]) -> None:
        self._splits.log = (home, splits_topic(job)) if home else None
        self._splits.written = [each for each in written if each.brokers == self.topic.brokers]

    async def discover(self, *, may_restart: bool) -> None:
        self.discovered_at, self.splits = self._cluster.now(), await self.extents()
        if not self._splits.listed:
            raise JobError(f"no topic at {self.topic.brokers} matches {self.topic.name}")

    def partitions_of(self, splits: Iterable[int]) -> Mapping[int, tuple[str, int]]:
        return self._splits.located(splits, self._suffix)

    async def extents(self) -> Mapping[int, Extent]:
        await self._splits.search(self._cluster, now=True)
        return await self._splits.of_each(self._cluster.extents, self._suffix)

    async def positions_at(self, time: int) -> dict[int, int]:
        ask = partial(self._cluster.offsets_at, time=time)
        return await self._splits.of_each(ask, self._suffix)

    async def retractions(self) -> Self | None:
        other = copy(self)
        other._suffix = retractions.SUFFIX
        other.splits = await other.extents()
        return other if other.splits else None

    async def _reader(self, **parts: bool) -> Reader:
        return _PatternReader(self, self._cluster, self._splits, parts)

    def topics(self, fetch: Fetch) -> pl.Series:
        names = pl.Series([name for name, _ in self._splits.shown], dtype=pl.String)
        return names.gather(fetch.positions >> OFFSET_BITS)

    def subjects(self, fetch: Fetch) -> Mapping[str, Ints]:
        rows = self.topics(fetch).to_frame("topic").with_row_index()
        return {
            topic: own["index"].to_numpy().astype(np.int64)
            for (topic,), own in rows.group_by("topic")
        }


class _PatternReader:
    """It asks the topics in turn, a few at a time, so that none waits for a quiet one."""

    def __init__(
        self, source: PatternSource, cluster: Cluster, splits: _Splits, parts: Mapping[str, bool]
    ) -> None:
        self._source, self._cluster, self._splits, self._parts = source, cluster, splits, parts
        # Those that were asked longest ago come first.
        self._readers: dict[str, Reader] = {}

    async def fetch(self, wanted: Mapping[int, tuple[int, int]], wait: float) -> Fetch:
        await self._splits.search(self._cluster)
        partitions, now = self._source.partitions_of(wanted), self._cluster.now()
        numbers: dict[str, dict[int, int]] = defaultdict(dict)
        for number in wanted.keys() & partitions:
            numbers[partitions[number][0]][partitions[number][1]] = number
        for topic in sorted(numbers.keys() - self._readers.keys()):
            self._readers[topic] = await self._cluster.reader(topic, **self._parts)

        async def ask(topic: str) -> Fetch:
            own = numbers[topic]
            self._readers[topic] = reader = self._readers.pop(topic)
            return _renumbered(await reader.fetch({p: wanted[n] for p, n in own.items()}, 0), own)

        topics, fetches = [topic for topic in self._readers if topic in numbers], list[Fetch]()
        while topics and sum(each.content.nbytes for each in fetches) < _BYTES_AT_ONCE:
            fetches += await asyncio.gather(*map(ask, topics[:_TOPICS_AT_ONCE]))
            topics = topics[_TOPICS_AT_ONCE:]
        marks = {number: mark for each in fetches for number, mark in each.marks.items()}
        if all(mark.next == mark.start for mark in marks.values()):
            await asyncio.sleep(min(wait, 0.02 + 0.005 * len(fetches)))
        # A topic that is gone has nothing more.
        marks |= {n: Mark(at, at, at) for n, (at, _) in wanted.items() if n not in partitions}
        return replace(
            _joined([each for each in fetches if len(each.positions)]),
            marks=marks,
            at=min((each.at for each in fetches), default=now),
            in_touch_since=max((each.in_touch_since for each in fetches), default=0),
            partitions=len(self._splits.listed),
            epochs={number: epoch for each in fetches for number, epoch in each.epochs.items()},
        )

    async def close(self) -> None:
        for reader in self._readers.values():
            await reader.close()


def _renumbered(fetch: Fetch, numbers: Mapping[int, int]) -> Fetch:
    table = np.zeros(max(numbers) + 1, np.int64)
    table[list(numbers)] = list(numbers.values())
    return replace(
        fetch,
        marks={numbers[partition]: mark for partition, mark in fetch.marks.items()},
        positions=table[fetch.positions >> OFFSET_BITS] << OFFSET_BITS | fetch.positions % NO_STOP,
        epochs={numbers[partition]: epoch for partition, epoch in fetch.epochs.items()},
    )


def _joined(fetches: Sequence[Fetch]) -> Fetch:
    if len(fetches) < 2:
        return fetches[0] if fetches else Fetch({})

    def all_of(part: str, join: Any) -> Any:
        parts = [getattr(each, part) for each in fetches]
        return None if parts[0] is None else join(parts)

    arrays = {part: all_of(part, pa.concat_arrays) for part in ("content", "keys", "headers")}
    numbers = {part: all_of(part, np.concatenate) for part in ("positions", "timestamps")}
    return Fetch({}, **arrays, **numbers)
