"""Placing a job's tasks on its workers, through its consumer group.

The workers subscribe to the job's state topic and never read it: partition i + 1 stands for task i.
The group decides only who should run a task. What keeps two workers from both doing so is that
each task has one transactional id.
"""

import asyncio
import json
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition, errors
from aiokafka.coordinator.assignors.abstract import AbstractPartitionAssignor
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment as Assignment
from aiokafka.coordinator.protocol import ConsumerProtocolMemberMetadata as Metadata
from aiokafka.protocol.admin import DeleteGroupsRequest, DescribeGroupsRequest
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.structs import OffsetAndMetadata

from streamjoin.connectors.base import ForeignGroupError, Group
from streamjoin.connectors.kafka.client import (
    REQUEST_SECONDS,
    RETRY_SECONDS,
    Connection,
    cause_if_passing,
)
from streamjoin.connectors.kafka.contact import Client
from streamjoin.connectors.kafka.protocol import DescribeConsumerGroup, raise_for

SESSION_SECONDS = 8
# The name of our assignor, and the metadata of each offset that we commit.
_SIGNATURE = "streamjoin"
_NO_SUCH_GROUP = errors.GroupIdNotFound.errno


def signed(offsets: Mapping[tuple[str, int], int]) -> dict[Any, Any]:
    return {
        TopicPartition(*place): OffsetAndMetadata(offset, _SIGNATURE)
        for place, offset in offsets.items()
    }


async def _coordinator(connection: Connection, group: str) -> int:
    response = await connection.send(None, FindCoordinatorRequest(group, 0))
    raise_for(response.error_code, f"the group {group}")
    return int(response.coordinator_id)


async def describe_group(connection: Connection, group: str) -> Group:
    node, subject = await _coordinator(connection, group), f"the group {group}"
    response = await connection.send(node, DescribeGroupsRequest([group]))
    error, _, state, _, assignor, members = response.groups[0][:6]
    raise_for(error, subject)
    # A group has no assignor while it rebalances.
    strangers = bool(members) and assignor not in ("", _SIGNATURE)
    if state == "Dead":
        with suppress(errors.IncompatibleBrokerVersion):
            response = await connection.send(node, DescribeConsumerGroup(group))
            strangers = not response.error_code and response.state != "Empty"
    response = await connection.send(node, OffsetFetchRequest(group, None))
    raise_for(response.error_code, subject)
    marks = [(topic, p[2]) for topic, some in response.topics for p in some if p[1] >= 0]
    return Group(
        owners={
            partition - 1: worker
            for _, worker, _, _, assignment in members
            if assignment and not strangers
            for _, partitions in Assignment.decode(assignment).assignment
            for partition in partitions
        },
        has_strangers=strangers,
        signed=frozenset(topic for topic, mark in marks if mark == _SIGNATURE),
        unsigned=frozenset(topic for topic, mark in marks if mark != _SIGNATURE),
    )


async def delete_group(connection: Connection, group: str) -> None:
    node = await _coordinator(connection, group)
    error = (await connection.send(node, DeleteGroupsRequest([group]))).results[0][1]
    raise_for(0 if error == _NO_SUCH_GROUP else error, f"the group {group}")


def place(workers: Mapping[str, tuple[int, list[int], str]]) -> dict[str, list[int]]:
    """Spread tasks evenly, moving few. Each worker gives its parallelism, tasks and version.

    Workers of another parallelism or version than those at work get nothing until those have gone.
    """
    by_load = sorted(workers, key=lambda worker: (-len(workers[worker][1]), worker))
    count, _, *version = workers[by_load[0]]
    able = [w for w in by_load if (workers[w][0], *workers[w][2:]) == (count, *version)]
    shares = {w: count // len(able) + (i < count % len(able)) for i, w in enumerate(able)}
    placed: dict[str, list[int]] = {worker: [] for worker in workers}
    free = set(range(count))
    for preferring in (True, False):
        for worker, share in shares.items():
            candidates = free & set(workers[worker][1]) if preferring else free
            placed[worker] += sorted(candidates)[: share - len(placed[worker])]
            free -= set(placed[worker])
    return placed


class GroupMember:
    """A worker's place in the group, as a context manager."""

    def __init__(
        self,
        connection: Connection,
        settings: Mapping[str, Any],
        topic: str,
        parallelism: int,
        version: str,
    ) -> None:
        self._connection, self._settings = connection, settings
        self._topic, self._parallelism, self._version = topic, parallelism, version
        self.tasks: set[int] = set()
        self.changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        member, topic = self, self._topic

        class Assignor(AbstractPartitionAssignor):  # type: ignore[misc]
            name = _SIGNATURE

            @classmethod
            def metadata(cls, topics: Any) -> Any:
                mine = json.dumps([member._parallelism, sorted(member.tasks), member._version])
                return Metadata(0, list(topics), mine.encode())

            @classmethod
            def assign(cls, cluster: Any, members: Mapping[str, Any]) -> dict[str, Any]:
                placed = place({name: json.loads(each.user_data) for name, each in members.items()})
                return {
                    name: Assignment(0, [(topic, [task + 1 for task in tasks])], b"")
                    for name, tasks in placed.items()
                }

            @classmethod
            def on_assignment(cls, assignment: Any) -> None:
                pass

        class Listener(ConsumerRebalanceListener):  # type: ignore[misc]
            def on_partitions_revoked(self, revoked: Any) -> None:
                """Tasks run on through a rebalance, which mostly leaves them where they are."""

            def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
                member._consumer.pause(*assigned)
                for partition in assigned:
                    member._consumer.seek(partition, 0)
                member.tasks = {partition.partition - 1 for partition in assigned}
                member.changed.set()

        async def join() -> None:
            self._consumer = AIOKafkaConsumer(
                **self._settings,
                enable_auto_commit=False,
                partition_assignment_strategy=[Assignor],
                session_timeout_ms=SESSION_SECONDS * 1000,
                heartbeat_interval_ms=500,
                max_poll_interval_ms=2**31 - 1,
                request_timeout_ms=REQUEST_SECONDS * 1000,
            )
            settings = {n: v for n, v in self._settings.items() if n != "group_id"}
            Client.replacing(self._consumer._client, settings)
            self._consumer.subscribe([topic], listener=Listener())
            try:
                await self._consumer.start()
            except BaseException as error:
                await self.__aexit__()
                self._check_group(error)
                raise

        # A rebalance waits for a dead member's session to end, which is no fault of Kafka's.
        await self._connection.patiently(join, usual_seconds=SESSION_SECONDS)
        return self

    async def __aexit__(self, *_: object) -> None:
        leaving = asyncio.create_task(self._consumer.stop())
        await asyncio.wait([leaving], timeout=2)
        if leaving.cancel():
            # Its heartbeats would go on, and keep its tasks from every other worker.
            if coordinator := self._consumer._coordinator:
                for task in filter(
                    None, (coordinator._coordination_task, coordinator._heartbeat_task)
                ):
                    task.cancel()
            await self._consumer._client.close()

    async def failure(self) -> None:
        alone_since = None
        while True:
            self._connection.check()
            try:
                # Only a consumer that polls is told.
                await self._consumer.getmany(timeout_ms=500)
            except errors.KafkaError as error:
                self._check_group(error)
                cause_if_passing(error)
                await asyncio.sleep(RETRY_SECONDS)
            found = self._consumer._coordinator.coordinator_id is not None
            alone_since = None if found else alone_since or time.monotonic()
            self._connection.outage.note(self, alone_since, "the job's group has no coordinator")

    def _check_group(self, error: BaseException) -> None:
        if isinstance(error, errors.InconsistentGroupProtocolError):
            raise ForeignGroupError(self._settings["group_id"]) from None

    def resign(self, task: int) -> None:
        self.tasks = self.tasks - {task}
        self._consumer._coordinator.request_rejoin()

    async def report(self, offsets: Mapping[tuple[str, int], int]) -> None:
        assignment = self._consumer._subscription.subscription.assignment
        committing = self._consumer._coordinator.commit_offsets(assignment, signed(offsets))
        # They are only for show, and the next report will do.
        with suppress(errors.KafkaError, TimeoutError):
            await asyncio.wait_for(committing, 1)
