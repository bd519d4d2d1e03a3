"""The checkpoint store: a job's record, its tasks' state and exchange, and who runs them.

It is a role apart from sources and sinks. All that it needs is a `Cluster` of logs with
transactions; the runtime reaches that cluster through nothing else.
"""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from streamjoin.connectors.base import Cluster, Extent, Membership, Reader, Writer
from streamjoin.runtime import exchange, journal, parts
from streamjoin.runtime.claim import settle_config
from streamjoin.runtime.journal import Journal, Json
from streamjoin.runtime.segment_log import SegmentLog


async def open_transaction(
    cluster: Cluster, job: str, owner: int | str, *, atomic: bool, seconds: int | None = None
) -> Writer:
    """If `atomic`, this fences the owner's last writer."""
    return await cluster.writer(f"{job}.{owner}" if atomic else None, seconds)


@dataclass(frozen=True)
class Store:
    cluster: Cluster
    job: str
    # Whether it has transactions.
    atomic: bool

    async def create(self, tasks: int) -> None:
        topics = [(journal.state_topic(self.job), tasks + 1, journal.STATE_TOPIC_CONFIG)]
        if tasks > 1:
            topics.append((self._exchange, tasks, exchange.EXCHANGE_TOPIC_CONFIG))
        for topic, partitions, config in topics:
            await self.cluster.create(topic, partitions, config)
            await settle_config(self.cluster, topic, config)
            await self.cluster.grow(topic, partitions)

    def membership(
        self, tasks: int, worker: str, version: str
    ) -> AbstractAsyncContextManager[Membership]:
        return self.cluster.membership(
            self.job, journal.state_topic(self.job), tasks, worker, version
        )

    async def transaction(self, task: int, seconds: int | None = None) -> Writer:
        return await open_transaction(
            self.cluster, self.job, task, atomic=self.atomic, seconds=seconds
        )

    async def record(self, *, wait: bool = False) -> Json | None:
        return await journal.read_record(self.cluster, self.job, wait=wait)

    async def write_record(self, writer: Writer, record: Json | None) -> None:
        await journal.write_record(self.cluster, writer, self.job, record)

    def journal(self, task: int) -> Journal:
        return Journal(self.cluster, self.job, task)

    def segment_log(self, task: int, tasks: int) -> SegmentLog:
        return SegmentLog(self.cluster, self.job, task, tasks)

    @property
    def _exchange(self) -> str:
        return exchange.exchange_topic(self.job)

    async def exchange_reader(self) -> Reader:
        return parts.JoiningReader(await self.cluster.reader(self._exchange, keys=True))

    async def exchange_extents(self) -> Mapping[int, Extent]:
        return await self.cluster.extents(self._exchange)

    async def send(self, writer: Writer, envelopes: list[parts.Envelope]) -> None:
        if envelopes:
            await parts.send(self.cluster, writer, self._exchange, envelopes)

    async def trim_exchange(self, task: int, position: int) -> None:
        await self.cluster.delete_before(self._exchange, task, position)
