"""Running a job on topics in memory, with a clock that the test moves."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Self

import polars as pl

from streamjoin.api.arguments import check, checked, taking
from streamjoin.api.job import Job
from streamjoin.connectors.headers import header_bytes
from streamjoin.connectors.memory import MemoryCluster
from streamjoin.data import columns, json_objects
from streamjoin.errors import JobError, checking
from streamjoin.formats import python_rows
from streamjoin.runtime.context import Context
from streamjoin.runtime.options import Options
from streamjoin.runtime.worker import Worker
from streamjoin.windows.durations import Duration, nanoseconds

Message = Mapping[str, Any] | str | bytes | None


@dataclass(frozen=True, kw_only=True)
class MemoryOptions(Options):
    brokers: str | None = "memory"
    commit_seconds: float = 0
    # Of every input, or of each by its name. A pattern's topics are those named here.
    partitions: int | Mapping[str, int] = 1
    # Where the clock starts. The default is the present.
    now: datetime | None = None


class MemoryTopics:
    """What `in_memory` returns. Each call returns when the job has done all that it can."""

    def __init__(self, job: Job, options: MemoryOptions) -> None:
        self._job, self._options, now = job, options, options.now
        self.cluster = MemoryCluster(
            time.time_ns() if now is None else round(now.timestamp() * 1e6) * 1_000
        )

    async def __aenter__(self) -> Self:
        await self._start()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        tasks = [agents.task for agents in self.worker.working.values()]
        self.worker.stop()
        await asyncio.gather(
            self._running, return_exceptions=kind is not None or self._running.done()
        )
        if kind is None and not self._running.exception():
            for task in tasks:
                task.conclude()
                for trial in task.graph.column_checks.values():
                    trial.conclude()

    async def _start(self) -> None:
        context = Context.of(self._job.plan, self._options, lambda *_: nullcontext(self.cluster))
        for source in (each.source for each in context.binding.inputs.values()):
            count, name = self._options.partitions, source.origin.source
            if (place := source.topic) and place.is_pattern:
                for topic, own in count.items() if isinstance(count, Mapping) else ():
                    if place.matches(topic):
                        await self.cluster.create(topic, own)
            elif place:
                await self.cluster.create(
                    place.name, count if isinstance(count, int) else count.get(name, 1)
                )
        self.worker = Worker(context)
        self._running = asyncio.create_task(self.worker.run())
        await self.settle()

    @checked
    async def send(
        self,
        topic: str,
        rows: Iterable[Message] | pl.DataFrame,
        *,
        partition: int = 0,
        key: Message = None,
        headers: Mapping[str, Message] | Sequence[tuple[str, Message]] = (),
        timestamp: int | None = None,
    ) -> None:
        """Dicts go as JSON, text and bytes as they are, and None as a tombstone.

        So do the `key` and the values of the `headers`, which all these messages get.
        `timestamp` is the messages' own, in epoch milliseconds; by default, the clock's.
        """
        if not 0 <= partition < len(self._log(topic)):
            raise JobError(f"{topic} has no partition {partition}: pass partitions= to in_memory")
        if isinstance(rows, pl.DataFrame):
            values = json_objects.encode(columns.foreign(rows))
        else:
            values = pl.Series(
                [_bytes(row) for row in ([rows] if isinstance(rows, Mapping) else rows)],
                dtype=pl.Binary,
            )
        keys = columns.repeated(_bytes(key), len(values), pl.Binary)
        pairs = headers.items() if isinstance(headers, Mapping) else headers
        written = self.cluster.append(topic, partition, keys, values, timestamp)
        written.headers = header_bytes(*((name, _bytes(value)) for name, value in pairs))
        written.committed = True
        self.cluster.wake()
        await self.settle()

    async def advance(self, duration: Duration) -> None:
        """Move the clock on, as a silence of that length would."""
        with checking():
            self.cluster.advance(nanoseconds(duration, "duration"))
        await self.settle()

    @checked
    async def restart(self, job: Job | None = None, *, crash: bool = False, **options: Any) -> None:
        """Stop the job and resume it, perhaps changed. A crash leaves no final snapshot."""
        check(MemoryOptions, **options)
        self._running.cancel() if crash else self.worker.stop()
        await asyncio.wait([self._running])
        self._job, self._options = job or self._job, replace(self._options, **options)
        await self._start()

    async def finished(self) -> None:
        """Wait for a job that runs with `until_end` or `catch_up` to end."""
        await self._running

    def rows(self, topic: str) -> list[dict[str, Any]]:
        """All that is committed to a topic, in the order in which it was written."""
        return [json.loads(value) for value in self._values(topic)]

    def latest(self, topic: str) -> list[dict[str, Any]]:
        """The same, less the rows that have been retracted."""
        place = self.worker.context.binding.retractions_of(topic)
        retracted = Counter(self._values(place) if place in self.cluster.topics else ())
        standing = []
        for value in self._values(topic):
            retracted[value] -= 1
            standing += [json.loads(value)] if retracted[value] < 0 else []
        return standing

    def _values(self, topic: str) -> list[bytes]:
        written = sorted(
            (w for each in self._log(topic) for w in each.log if w.committed),
            key=lambda w: w.serial,
        )
        return [value for each in written for value in each.values]

    def rejects(self) -> list[dict[str, Any]]:
        sink = self.worker.context.binding.rejects
        return self.latest(sink.topic.name if sink.topic else str(sink))

    def _log(self, topic: str) -> list[Any]:
        if topic not in self.cluster.topics:
            raise JobError(f"there is no topic {topic!r}, only {', '.join(self.cluster.topics)}")
        return self.cluster.topics[topic]

    async def settle(self) -> None:
        pause = 0.0005
        while not (self._running.done() or await self._settled()):
            await asyncio.wait([self._running], timeout=pause)
            # Looking often would take the GIL from a job that has much to do.
            pause = min(pause * 1.15, 0.02)
        if self._running.done():
            self._running.result()

    async def _settled(self) -> bool:
        """Whether every task has read and committed all that its partitions now hold."""
        context, working = self.worker.context, self.worker.working
        if len(working) < context.options.parallelism:
            return False
        for agents in working.values():
            task = agents.task
            if (
                agents.stepping
                or agents.latest is None
                or agents.committer.settled is not agents.latest
            ):
                return False
            for feed in task.feeds.values():
                extents = await feed.extents()
                if any(feed.owns(number) and number not in feed.partitions for number in extents):
                    return False
                wanted = task.wanted(feed)
                for number, partition in feed.partitions.items():
                    if partition.position < partition.cursor or (
                        number in wanted and not feed.unbounded
                    ):
                        return False
                    if number in wanted:
                        extent = extents[number]
                        unseen = (
                            extent.stable_end == extent.end
                            and partition.seen_at != self.cluster.now()
                        )
                        if unseen or partition.position < extent.stable_end:
                            return False
        return True


def _bytes(message: Message) -> bytes | None:
    if message is None or isinstance(message, bytes):
        return message
    return (message if isinstance(message, str) else python_rows.dumps(message)).encode()


@taking(MemoryOptions)
def in_memory(job: Job, options: MemoryOptions) -> MemoryTopics:
    """The job, running on in-memory topics, for `async with`."""
    return MemoryTopics(job, options)
