"""Placing a job's tasks on its workers, through its consumer group.

The workers subscribe to the job's state topic and never read it: partition i + 1 stands for task i.
The group decides only who should run a task. What keeps two workers from both doing so is that
each task has one transactional id.
"""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.coordinator.assignors.abstract import AbstractPartitionAssignor
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment as Assignment
from aiokafka.coordinator.protocol import ConsumerProtocolMemberMetadata as Metadata
from aiokafka.errors import KafkaError
from aiokafka.util import commit_structure_validate

from streamjoin.connectors.kafka.client import Connection

SESSION_SECONDS = 8


def place(workers: Mapping[str, tuple[int, list[int]]]) -> dict[str, list[int]]:
    """Spread tasks evenly, moving few. Each worker gives its parallelism and its present tasks.

    Workers of another parallelism than those at work get nothing until those have gone.
    """
    by_load = sorted(workers, key=lambda worker: (-len(workers[worker][1]), worker))
    count = workers[by_load[0]][0]
    able = [worker for worker in by_load if workers[worker][0] == count]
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
        self, connection: Connection, settings: Mapping[str, Any], topic: str, parallelism: int
    ) -> None:
        self._connection, self._settings = connection, settings
        self._topic, self._parallelism = topic, parallelism
        self.tasks: set[int] = set()
        self.changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        member, topic = self, self._topic

        class Assignor(AbstractPartitionAssignor):  # type: ignore[misc]
            name = "streamjoin"

            @classmethod
            def metadata(cls, topics: Any) -> Any:
                mine = json.dumps([member._parallelism, sorted(member.tasks)])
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
            )
            self._consumer.subscribe([topic], listener=Listener())
            try:
                await self._consumer.start()
            except BaseException:
                await self.__aexit__()
                raise

        await self._connection.patiently(join)
        return self

    async def __aexit__(self, *_: object) -> None:
        leaving = asyncio.create_task(self._consumer.stop())
        await asyncio.wait([leaving], timeout=2)
        leaving.cancel()

    async def failure(self) -> None:
        # Only a consumer that polls is told.
        while True:
            try:
                await self._consumer.getmany(timeout_ms=60_000)
            except KafkaError as error:
                await self._connection.failed(error)

    def resign(self, task: int) -> None:
        self.tasks = self.tasks - {task}
        self._consumer._coordinator.request_rejoin()

    async def report(self, offsets: Mapping[tuple[str, int], int]) -> None:
        places = {TopicPartition(*place): offset for place, offset in offsets.items()}
        assignment = self._consumer._subscription.subscription.assignment
        committing = self._consumer._coordinator.commit_offsets(
            assignment, commit_structure_validate(places)
        )
        # They are only for show, and the next report will do.
        with suppress(KafkaError, TimeoutError):
            await asyncio.wait_for(committing, 1)
