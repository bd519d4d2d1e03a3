"""A job's stored tasks in one worker, which finishes what was on its way between them.

They take turns: only one has its spilled segments on the worker's disk, and those of the others
are read from their logs when they are needed again. So an operator must be called on a thread.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence

from streamjoin.runtime.agents import pull
from streamjoin.runtime.committer import Committer
from streamjoin.runtime.feeds import AnyFeed
from streamjoin.runtime.graph import Emitted, Rejected, lowest
from streamjoin.runtime.recovery import arrivals
from streamjoin.runtime.routing import Sent
from streamjoin.runtime.segment_log import SegmentLog
from streamjoin.runtime.task import Step, Task

_MOST_ROWS_HELD = 500_000


class OldTasks:
    def __init__(self, tasks: Sequence[Task], logs: Sequence[SegmentLog]) -> None:
        self.tasks, self._logs = tasks, logs
        self._turn = 0
        self._inboxes: list[deque[Iterator[Emitted]]] = [deque() for _ in tasks]
        # A transaction's time runs from its first write, so results wait until the state is dealt.
        self._writes: list[Callable[[], Awaitable[None]]] = []
        self._rows_held = 0

    async def in_turn(self) -> AsyncIterator[Task]:
        for task in self.tasks:
            await self._turn_to(task)
            yield task

    async def _turn_to(self, task: Task) -> None:
        if task.index != self._turn:
            await self._logs[self._turn].unload(self.tasks[self._turn].graph.stores.values())
            self._turn = task.index

    async def drain(self, committer: Committer) -> None:
        """Empty the exchange, and bring all tasks to one watermark."""
        tasks = self.tasks
        if len(tasks) == 1:
            return
        tables = [each for each in tasks[0].inputs if each.input.is_table and each.unbounded]
        for task in tasks:
            # The first task's tables are kept, so the others must correct what those have changed.
            for first in tables:
                ends = {number: each.position for number, each in first.partitions.items()}
                await self._read(task, task.feeds[first.name], ends, committer)
            assert task.exchange
            ends = {n: each.end for n, each in (await task.exchange.extents()).items()}
            await self._read(task, task.exchange, ends, committer)
        await self._settle(committer)
        watermark = max(task.graph.watermark for task in tasks)
        # Each round moves a watermark, the horizon or a correction one step on.
        edges, moved = None, True
        while moved:
            before = edges, sum(task.graph.rows_kept for task in tasks)
            edges = lowest(
                [await asyncio.to_thread(t.graph.sent_watermarks) async for t in self.in_turn()]
            )
            for task, inbox in zip(tasks, self._inboxes, strict=True):
                inbox.append(task.graph.advance(watermark, edges))
            await self._settle(committer)
            moved = before != (edges, sum(task.graph.rows_kept for task in tasks))

    async def _read(
        self, task: Task, feed: AnyFeed, ends: Mapping[int, int], committer: Committer
    ) -> None:
        unread = {n: (each.position, ends.get(n, 0)) for n, each in feed.partitions.items()}
        reader = await feed.reader()
        try:
            async for arrival in arrivals(feed, reader, unread):
                await self._run(task, task.take(Step(), feed, arrival), committer)
        finally:
            await reader.close()
        # Its retractions wait for that.
        for number, (_, end) in unread.items():
            feed.partitions[number].position = max(feed.partitions[number].position, end)

    async def _settle(self, committer: Committer) -> None:
        while any(self._inboxes):
            for task, inbox in zip(self.tasks, self._inboxes, strict=True):
                while inbox:
                    await self._run(task, inbox.popleft(), committer)

    async def _run(self, task: Task, work: Iterator[Emitted], committer: Committer) -> None:
        await self._turn_to(task)
        ended = False
        while not ended:
            made, ended = await asyncio.to_thread(pull, work)
            for each in made:
                if isinstance(each, Sent):
                    for owner, batch in each.split(len(self.tasks)):
                        self._inboxes[owner].append(
                            self.tasks[owner].graph.receive(each.edge, batch)
                        )
                else:
                    self._writes.append(committer.prepare(each))
                    self._rows_held += len(
                        each.rejects if isinstance(each, Rejected) else each.batch
                    )
            if self._rows_held > _MOST_ROWS_HELD:
                await self.write_results()

    async def write_results(self) -> None:
        writes, self._writes, self._rows_held = self._writes, [], 0
        for write in writes:
            await write()
