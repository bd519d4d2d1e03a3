"""Topics as sources and sinks, on Kafka or in memory."""

from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from copy import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from streamjoin.connectors import retractions
from streamjoin.connectors.base import Cluster, Extent, Fetch, Reader, Writer
from streamjoin.connectors.locations import LOCAL, TEMPORARY, Topic
from streamjoin.connectors.messages import MessageSource
from streamjoin.connectors.retractions import Rows
from streamjoin.connectors.sink import Encoded, Sink
from streamjoin.connectors.source import Request
from streamjoin.data import columns, json_objects
from streamjoin.data.batch import Origin, Rejects
from streamjoin.data.keys import murmur2
from streamjoin.errors import JobError
from streamjoin.kernels.arrays import Ints

# Given the brokers and the client's properties.
Connect = Callable[[str, Any], AbstractAsyncContextManager[Cluster]]
_FRAMING = 128


class Clusters(dict[str, Cluster]):
    """The clusters that a run has connected to, by their brokers."""

    def __init__(
        self, connect: Connect, client_config: Any = None, folder: Path | None = None, job: str = ""
    ) -> None:
        """The LOCAL cluster is that job's, in that folder."""
        self._connect, self._config, self._folder, self._job = connect, client_config, folder, job

    def _connected(self, brokers: str) -> AbstractAsyncContextManager[Cluster]:
        if brokers not in (LOCAL, TEMPORARY):
            return self._connect(brokers, self._config)
        from streamjoin.connectors.local.cluster import LocalCluster

        return LocalCluster(self._folder, self._job) if brokers == LOCAL else LocalCluster(None)

    async def open(self, brokers: str, stack: AsyncExitStack) -> Cluster:
        if brokers not in self:
            self[brokers] = await stack.enter_async_context(self._connected(brokers))
        return self[brokers]

    def now(self) -> int:
        """The clock, in nanoseconds. Zero without a cluster: bounded input needs no clock."""
        return next((cluster.now() for cluster in self.values()), 0)


class TopicSource(MessageSource):
    """Its splits are the partitions, and its positions their offsets."""

    unbounded = True
    _retracted: Rows | None = None
    topic: Topic

    def __init__(self, topic: Topic, request: Request, clusters: Clusters) -> None:
        super().__init__(request)
        self.topic, self._clusters = topic, clusters
        self.origin = Origin(request.declared.name, True, time=",".join(request.declared.time))

    def identities(self) -> Collection[Hashable]:
        return [self.topic]

    def describe(self) -> str:
        return f"topic {self.topic.name}"

    async def open(self, stack: AsyncExitStack) -> None:
        self._cluster = await self._clusters.open(self.topic.brokers, stack)

    async def discover(self, *, may_restart: bool) -> None:
        self.discovered_at, self.splits = self._cluster.now(), await self.extents()
        if not self.splits:
            raise JobError(f"there is no topic {self.topic.name} at {self.topic.brokers}")

    async def extents(self) -> Mapping[int, Extent]:
        return await self._cluster.extents(self.topic.name)

    async def positions_at(self, time: int) -> dict[int, int]:
        return await self._cluster.offsets_at(self.topic.name, time)

    async def reader(self) -> Reader:
        keys = self.uses_keys or self._request.devices_by_message_key
        reader = await self._reader(keys=keys, headers=self.uses_headers or bool(self._retracted))
        if self._retracted:
            reader = retractions.RetractionReader(reader, self._retracted)
        return self.resolving(reader)

    async def _reader(self, **parts: bool) -> Reader:
        return await self._cluster.reader(self.topic.name, **parts)

    async def retractions(self) -> Self | None:
        other = copy(self)
        other.topic = retractions.topic_of(self.topic)
        other.splits = await other.extents()
        return other if other.splits else None

    async def retraction_reader(self, rows: Rows) -> Reader:
        own = copy(self)
        own._retracted = rows
        return await own.reader()

    def topics(self, fetch: Fetch) -> pl.Series:
        return columns.repeated(self.topic.name, len(fetch.positions))

    def subjects(self, fetch: Fetch) -> Mapping[str, Ints]:
        name = self.topic.name.removesuffix(retractions.SUFFIX)
        return {name: np.arange(len(fetch.positions))}


class TopicSink(Sink):
    """A message for each row, keyed by the key's text and placed as Kafka's Java client would.

    Its messages appear when the transaction that it writes `within` commits.
    """

    as_text = True
    topic: Topic
    _writer: Writer

    def __init__(self, topic: Topic, clusters: Clusters) -> None:
        if topic.is_pattern:
            raise JobError(f"{topic} is a pattern, which only an input can be")
        self.topic, self._clusters = topic, clusters

    def __str__(self) -> str:
        return str(self.topic)

    def identity(self) -> Hashable:
        return self.topic

    def rejects_place(self) -> Topic:
        return Topic(self.topic.brokers, f"{self.topic.name}.rejects")

    async def open(self, stack: AsyncExitStack, partitions: int | None) -> None:
        cluster = await self._clusters.open(self.topic.brokers, stack)
        self.partitions = await cluster.create(self.topic.name, partitions)
        self._limit = await cluster.batch_limit(self.topic.name)

    def within(self, transaction: Writer | None) -> Self:
        assert transaction
        own = copy(self)
        own._writer = transaction
        return own

    def encode(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded:
        return self.pack(rows, keys, json_objects.objects(rows))

    def encode_placed(self, rows: pl.DataFrame, keys: pl.Series | None, places: Ints) -> Encoded:
        return self.pack(rows, keys, json_objects.objects(rows), places)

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
            reason = f"too large: {self.topic.name} takes {self._limit:,} bytes"
            rejects = [Rejects(reason, None, None, json_objects.encode(rows.filter(~fits)))]
            values, places = pl.Series(values).filter(fits), places[fits]
            texts = None if keys is None else keys.filter(fits)
        return Encoded(self._writer.pack(places, texts, values, min(self._limit, 1 << 20)), rejects)

    async def write(self, content: Any) -> None:
        await self._writer.send(self.topic.name, content)


class RejectsTopicSink(TopicSink):
    def encode(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded:
        """A row too long for the topic is cut short. Its position still finds all of it."""
        raw, room = pl.col("raw"), self._limit - 4_096
        fits = columns.to_json(rows["raw"]).bin.size() < room
        # JSON may spend six bytes on a character.
        short = pl.when(fits).then(raw).otherwise(raw.str.head(room // 6) + "…")
        return super().encode(rows.with_columns(short, pl.col("reason").str.head(500)), keys)
