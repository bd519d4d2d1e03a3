"""A Kafka cluster: its topics, their offsets, and readers and writers for them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Self, TypeVar

from aiokafka import TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment
from aiokafka.protocol.admin import CreateTopicsRequest, DeleteGroupsRequest
from aiokafka.protocol.offset import OffsetRequest

from streamjoin.connectors.base import Extent
from streamjoin.connectors.kafka import client_logs
from streamjoin.connectors.kafka.client import READ_COMMITTED, Connection, raise_for
from streamjoin.connectors.kafka.group import GroupMember
from streamjoin.connectors.kafka.reader import KafkaReader
from streamjoin.connectors.kafka.security import client_settings
from streamjoin.connectors.kafka.writer import KafkaWriter
from streamjoin.errors import RunError

log = logging.getLogger("streamjoin")
client_logs.install()

_EARLIEST, _LATEST = -2, -1
_DEFAULT_BATCH_LIMIT = 1 << 20
_Result = TypeVar("_Result")


class KafkaCluster:
    def __init__(self, brokers: str, client_config: Any = None) -> None:
        self.brokers = brokers
        # What every client of this cluster is made with.
        self.settings: dict[str, Any] = {"bootstrap_servers": brokers, "client_id": "streamjoin"}
        self.settings |= client_settings(client_config)

    async def __aenter__(self) -> Self:
        """Fails at once if no broker answers. From then on, an outage is waited out."""
        self._connection = await Connection.open(self.settings)
        self._admin: Any = None
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._connection.close()
        if self._admin:
            await self._admin.close()

    def now(self) -> int:
        return time.time_ns()

    @property
    def outage_seconds(self) -> float:
        return self._connection.outage_seconds()

    async def admin(self, request: Callable[[Any], Awaitable[_Result]]) -> _Result:
        async def attempt() -> _Result:
            if not self._admin:
                admin = AIOKafkaAdminClient(**self.settings)
                await admin.start()
                self._admin = admin
            return await request(self._admin)

        return await self._connection.patiently(attempt)

    async def _offsets(self, topic: str, stamp: int, isolation: int) -> dict[int, int]:
        async def attempt() -> dict[int, int]:
            leaders, found = await self._connection.leaders(topic), {}
            for node in set(leaders.values()):
                asked = [(partition, stamp) for partition in leaders if leaders[partition] == node]
                response = await self._connection.send(
                    node, OffsetRequest(-1, isolation, [(topic, asked)])
                )
                for partition, error, _, offset, *_ in response.topics[0][1]:
                    raise_for(error, topic)
                    found[partition] = offset
            return found

        return await self._connection.patiently(attempt)

    async def extents(self, topic: str) -> dict[int, Extent]:
        first = await self._offsets(topic, _EARLIEST, 0)
        stable = await self._offsets(topic, _LATEST, READ_COMMITTED)
        end = await self._offsets(topic, _LATEST, 0)
        return {
            p: Extent(first[p], stable[p], end[p])
            for p in sorted(first)
            if p in stable and p in end
        }

    async def offsets_at(self, topic: str, time: int) -> dict[int, int]:
        ends = await self._offsets(topic, _LATEST, READ_COMMITTED)
        found = await self._offsets(topic, max(time // 1_000_000, 0), READ_COMMITTED)
        return {
            partition: found[partition] if found[partition] >= 0 else ends[partition]
            for partition in ends
        }

    async def _partitions(self, topic: str, at_least: int = 0) -> int:
        while (
            len(
                leaders := await self._connection.patiently(lambda: self._connection.leaders(topic))
            )
            < at_least
        ):
            await asyncio.sleep(0.02)
        return len(leaders)

    async def create(
        self, topic: str, partitions: int | None = None, config: Mapping[str, str] = {}
    ) -> int:
        if found := await self._partitions(topic):
            return found

        async def attempt() -> None:
            # -1 asks for the cluster's own number of partitions, or of replicas.
            wanted: Any = (topic, partitions or -1, -1, [], list(config.items()))
            response = await self._connection.send(
                None, CreateTopicsRequest([wanted], 30_000, False)
            )
            with suppress(errors.TopicAlreadyExistsError):
                raise_for(response.topic_errors[0][1], f"{topic}: {response.topic_errors[0][2]}")

        await self._connection.patiently(attempt)
        count = await self._partitions(topic, 1)
        await self.extents(topic)  # Returns once every partition has a leader that serves it.
        return count

    async def grow(self, topic: str, partitions: int) -> None:
        async def attempt(admin: Any) -> None:
            # Another worker may have been quicker.
            with suppress(errors.InvalidPartitionsError):
                await admin.create_partitions({topic: NewPartitions(partitions)})

        if await self._partitions(topic) < partitions:
            await self.admin(attempt)
            await self._partitions(topic, partitions)

    async def batch_limit(self, topic: str) -> int:
        resource = ConfigResource(ConfigResourceType.TOPIC, topic, {"max.message.bytes": None})
        responses = await self.admin(lambda admin: admin.describe_configs([resource]))
        # A client that may not describe configurations gets no entries.
        entries = responses[0].resources[0][4]
        return int(entries[0][1]) if entries else _DEFAULT_BATCH_LIMIT

    async def delete_before(self, topic: str, partition: int, offset: int) -> None:
        wanted = {TopicPartition(topic, partition): RecordsToDelete(offset)}
        try:
            await self.admin(lambda admin: admin.delete_records(wanted))
        except RunError as error:
            log.warning("Old records of %s could not be deleted: %s", topic, error)

    async def delete(self, topic: str) -> None:
        if await self._partitions(topic):
            response = await self.admin(lambda admin: admin.delete_topics([topic]))
            if error := response.topic_error_codes[0][1]:
                raise RunError(f"{topic} could not be deleted: {errors.for_code(error).__name__}")
            while await self._partitions(topic):
                await asyncio.sleep(0.02)

    async def task_owners(self, group: str) -> dict[int, str]:
        """The worker that the group has given each task to."""
        described = await self.admin(lambda admin: admin.describe_consumer_groups([group]))
        return {
            partition - 1: worker
            for _, worker, _, _, assignment in described[0].groups[0][5]
            if assignment
            for _, partitions in ConsumerProtocolMemberAssignment.decode(assignment).assignment
            for partition in partitions
        }

    async def delete_group(self, group: str) -> None:
        node = await self.admin(lambda admin: admin.find_coordinator(group))
        await self._connection.patiently(
            lambda: self._connection.send(node, DeleteGroupsRequest([group]))
        )

    def membership(self, group: str, topic: str, parallelism: int, worker: str) -> GroupMember:
        settings = self.settings | {"client_id": worker, "group_id": group}
        return GroupMember(self._connection, settings, topic, parallelism)

    async def reader(self, topic: str, *, keys: bool = False) -> KafkaReader:
        # A fetch that waits blocks its connection, so each reader has its own.
        return KafkaReader(await self._connection.another(), topic, keys=keys)

    async def writer(self, name: str | None) -> KafkaWriter:
        return await self._connection.patiently(lambda: KafkaWriter.open(self.settings, name))
