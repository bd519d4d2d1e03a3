"""A Kafka cluster: its topics, their offsets, and readers and writers for them."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from aiokafka import errors
from aiokafka.protocol import admin
from aiokafka.protocol.offset import OffsetRequest

from streamjoin.connectors.base import Bookmark, Extent, Group, LostInputError
from streamjoin.connectors.kafka import client_logs, protocol
from streamjoin.connectors.kafka.client import Connection
from streamjoin.connectors.kafka.group import GroupMember, delete_group, describe_group
from streamjoin.connectors.kafka.protocol import READ_COMMITTED, Layout, PassingError, raise_for
from streamjoin.connectors.kafka.reader import KafkaReader
from streamjoin.connectors.kafka.security import client_settings
from streamjoin.connectors.kafka.writer import KafkaWriter

log = logging.getLogger("streamjoin")
client_logs.install()

_EARLIEST, _LATEST = -2, -1
_DEFAULT_BATCH_LIMIT = 1_000_000
_ADMIN_TIMEOUT_MS = 10_000


class KafkaCluster:
    def __init__(self, brokers: str, client_config: Any = None) -> None:
        self.brokers = brokers
        # What every client of this cluster is made with.
        self.settings: dict[str, Any] = {"bootstrap_servers": brokers, "client_id": "streamjoin"}
        self.settings |= client_settings(client_config)
        self._may_trim = True
        self._batch_limits: dict[str, int] = {}
        self._bookmarks: dict[str, dict[int, Bookmark]] = {}

    async def __aenter__(self) -> Self:
        """Fails at once if no broker answers. From then on, an outage is waited out."""
        self._connection = await Connection.open(self.settings)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._connection.close()

    def now(self) -> int:
        return time.time_ns()

    def outage(self) -> tuple[float, str] | None:
        return self._connection.outage.longest()

    async def _layout(self, topic: str) -> Layout | None:
        return await self._connection.patiently(lambda: self._connection.layout(topic))

    async def _leaders(self, topic: str) -> dict[int, int]:
        layout = await self._connection.layout(topic)
        leaders = layout.leaders if layout else {}
        if leaderless := [partition for partition, node in leaders.items() if node < 0]:
            raise PassingError(f"partition {leaderless[0]} of {topic} has no leader")
        return leaders

    async def topic_id(self, topic: str) -> str:
        layout = await self._layout(topic)
        return layout.id if layout else ""

    async def _offsets(self, topic: str, *asked: tuple[int, int]) -> dict[int, list[int]]:
        """For each partition, the offset of each (timestamp, isolation level)."""

        async def attempt() -> dict[int, list[int]]:
            leaders = await self._leaders(topic)
            found: dict[int, list[int]] = {partition: [] for partition in sorted(leaders)}
            for stamp, isolation in asked:
                for node in set(leaders.values()):
                    own = [
                        (partition, stamp) for partition in leaders if leaders[partition] == node
                    ]
                    response = await self._connection.send(
                        node, OffsetRequest(-1, isolation, [(topic, own)])
                    )
                    for partition, error, _, offset, *_ in response.topics[0][1]:
                        raise_for(error, topic, reading=True)
                        found[partition].append(offset)
            return found

        return await self._connection.patiently(attempt)

    async def extents(self, topic: str) -> dict[int, Extent]:
        found = await self._offsets(topic, (_EARLIEST, 0), (_LATEST, READ_COMMITTED), (_LATEST, 0))
        return {partition: Extent(*offsets) for partition, offsets in found.items()}

    async def partition_counts(self) -> dict[str, int]:
        request = protocol.Metadata(None)
        response = await self._connection.patiently(lambda: self._connection.send(None, request))
        found = protocol.layouts(response)
        return {name: len(layout.leaders) for name, error, layout in found if not error}

    async def offsets_at(self, topic: str, time: int) -> dict[int, int]:
        stamp = max(time // 1_000_000, 0)
        found = await self._offsets(topic, (_LATEST, READ_COMMITTED), (stamp, READ_COMMITTED))
        return {partition: end if at < 0 else at for partition, (end, at) in found.items()}

    async def _partitions(self, topic: str, at_least: int = 0) -> int:
        with self._connection.outage.waiting(f"{topic} is not there yet"):
            while True:
                layout = await self._layout(topic)
                if (count := len(layout.leaders) if layout else 0) >= at_least:
                    return count
                await asyncio.sleep(0.02)

    async def _change(self, topic: str, request: Any, done_already: type[Exception]) -> None:
        """Send a request that changes a topic.

        It is no error if another worker has made the change first.
        """

        async def attempt() -> None:
            _, error, message = (await self._connection.send(None, request)).topic_errors[0]
            with suppress(done_already):
                raise_for(error, f"{topic}: {message}")

        await self._connection.patiently(attempt)

    async def create(
        self, topic: str, partitions: int | None = None, config: Mapping[str, str] = {}
    ) -> int:
        if found := await self._partitions(topic):
            return found
        # -1 asks for the cluster's own number of partitions, or of replicas.
        wanted: Any = (topic, partitions or -1, -1, [], list(config.items()))
        request = admin.CreateTopicsRequest([wanted], _ADMIN_TIMEOUT_MS, False)
        await self._change(topic, request, errors.TopicAlreadyExistsError)
        count = await self._partitions(topic, 1)
        await self.extents(topic)  # Returns once every partition has a leader that serves it.
        return count

    async def grow(self, topic: str, partitions: int) -> None:
        if await self._partitions(topic) < partitions:
            wanted: Any = (topic, (partitions, None))
            request = admin.CreatePartitionsRequest([wanted], _ADMIN_TIMEOUT_MS, False)
            await self._change(topic, request, errors.InvalidPartitionsError)
            await self._partitions(topic, partitions)

    async def config(self, topic: str) -> dict[str, str]:
        async def attempt() -> dict[str, str]:
            request = admin.DescribeConfigsRequest([(protocol.TOPIC_RESOURCE, topic, None)])
            error, *_, entries = (await self._connection.send(None, request)).resources[0]
            if error != errors.TopicAuthorizationFailedError.errno:
                raise_for(error, topic)
            return {name: value for name, value, *_ in entries}

        return await self._connection.patiently(attempt)

    async def configure(self, topic: str, config: Mapping[str, str]) -> None:
        async def attempt() -> None:
            response = await self._connection.send(None, protocol.SetConfigs(topic, config))
            error, message, *_ = response.resources[0]
            raise_for(error, f"{topic}: {message}")

        await self._connection.patiently(attempt)

    async def batch_limit(self, topic: str) -> int:
        if topic not in self._batch_limits:
            limit = (await self.config(topic)).get("max.message.bytes", _DEFAULT_BATCH_LIMIT)
            self._batch_limits[topic] = int(limit)
        return self._batch_limits[topic]

    async def delete_before(self, topic: str, partition: int, offset: int) -> None:
        """Delete a partition's records before an offset.

        It tries once: the next snapshot tries again.
        """
        request = admin.DeleteRecordsRequest([(topic, [(partition, offset)])], 1_000)
        try:
            layout = await self._connection.layout(topic, fresh=False)
            response = await self._connection.send(layout and layout.leaders[partition], request)
            raise_for(response.topics[0][1][0][2], topic)
        except (OSError, errors.KafkaError) as error:
            lasting = isinstance(error, errors.BrokerResponseError) and not error.retriable
            if lasting and self._may_trim:
                self._may_trim = False
                log.warning("Old records of %s could not be deleted: %s", topic, error)

    async def delete(self, topic: str) -> None:
        async def attempt() -> None:
            request = admin.DeleteTopicsRequest([topic], _ADMIN_TIMEOUT_MS)
            error = (await self._connection.send(None, request)).topic_error_codes[0][1]
            with suppress(errors.UnknownTopicOrPartitionError):
                raise_for(error, f"{topic} could not be deleted")

        self._connection.forget(topic)
        while await self._partitions(topic):
            self._connection.forget(topic)
            await self._connection.patiently(attempt)
            await asyncio.sleep(0.05)

    async def group(self, name: str) -> Group:
        return await self._connection.patiently(lambda: describe_group(self._connection, name))

    async def delete_group(self, name: str) -> None:
        await self._connection.patiently(lambda: delete_group(self._connection, name))

    def membership(
        self, group: str, topic: str, parallelism: int, worker: str, version: str
    ) -> GroupMember:
        settings = self.settings | {"client_id": worker, "group_id": group}
        return GroupMember(self._connection, settings, topic, parallelism, version)

    async def confirm(self, topic: str, bookmarks: Mapping[int, Bookmark]) -> None:
        self._bookmarks.setdefault(topic, {}).update(bookmarks)
        unconfirmed = {partition: (at, at) for partition, (at, _) in bookmarks.items()}
        if missing := unconfirmed.keys() - range(await self._partitions(topic)):
            raise LostInputError(topic, min(missing), bookmarks[min(missing)].offset)
        reader = await self.reader(topic)
        try:
            while unconfirmed:
                for partition in (await reader.fetch(unconfirmed, 0)).marks:
                    del unconfirmed[partition]
        finally:
            await reader.close()

    async def reader(self, topic: str, *, keys: bool = False, headers: bool = False) -> KafkaReader:
        return KafkaReader(
            self._connection,
            topic,
            keys=keys,
            headers=headers,
            after=self._bookmarks.get(topic, {}),
        )

    async def writer(self, name: str | None, seconds: int | None = None) -> KafkaWriter:
        return await self._connection.patiently(
            lambda: KafkaWriter.open(self._connection, name, seconds)
        )
