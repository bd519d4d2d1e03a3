"""The commit loop: results, rejects, rows for other tasks and the checkpoint, in one transaction.

Batches are encoded on threads as they come and written in their order. A commit falls only
between two steps, and no sooner than `commit_seconds` after the last, so a quiet topic is
answered at once and a busy one in few transactions.

A transaction must not stay open for as long as a step may take, so a step's batches are held back
until it ends. If they are too many to hold, a job that stores no checkpoint commits them as they
are. Any other writes on, and gives the step up before its transaction would time out.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from streamjoin.connectors.base import Membership, Writer
from streamjoin.plan.corrections import advice
from streamjoin.runtime import exchange, retractions
from streamjoin.runtime.checkpointer import Checkpointer
from streamjoin.runtime.graph import Emitted, Rejected, Result
from streamjoin.runtime.journal import Json
from streamjoin.runtime.parts import Envelope
from streamjoin.runtime.progress import Summary
from streamjoin.runtime.snapshots import Stored
from streamjoin.runtime.stats import Counts
from streamjoin.runtime.step_size import LongStepError
from streamjoin.runtime.task import Step, Task

# The operators wait once this many rows are queued. Even the smallest item counts for a share.
_ROWS_IN_HAND, _LEAST_ROWS = 150_000, 5_000
_SECONDS_BETWEEN_REPORTS = 1.0
# In a backlog results are late anyway, so commits are at least this far apart.
_BACKLOG_SECONDS = 0.3
# How much of a transaction's time a step may use up, so that a snapshot still fits in the rest.
_SHARE_OF_TIMEOUT = 0.5


@dataclass(frozen=True)
class Boundary:
    """The end of a step, and where the task then stood."""

    step: Step
    counts: Counts
    checkpoint: Json
    summary: Summary
    # Whether there is anything to commit.
    moved: bool
    # Whether the task stops here, and whether that is because its input has ended.
    last: bool = False
    ended: bool = False
    # Whether the step has left its corrections to a later one, and so must commit with that.
    postponed: bool = False
    # Whether the task is working through a backlog.
    is_behind: bool = False
    snapshot: asyncio.Task[Stored] | None = None


class _Pending(NamedTuple):
    write: Callable[[], Awaitable[None]]
    size: int


@dataclass
class _Open:
    """What has happened since the last commit."""

    steps: list[Step] = field(default_factory=list)
    counts: Counts = field(default_factory=Counts)
    results: list[Result] = field(default_factory=list)
    boundary: Boundary | None = None
    dirty: bool = False


class Committer:
    def __init__(
        self,
        task: Task,
        writer: Writer | None,
        checkpointer: Checkpointer | None = None,
        member: Membership | None = None,
        held_bytes: int = 0,
    ) -> None:
        self._task, self._writer, self._member = task, writer, member
        self.checkpointer = checkpointer
        self._context = task.context
        binding = task.context.binding
        self._sinks = {name: sink.within(writer) for name, sink in binding.outputs.items()}
        self._retractions = retractions.sinks(task.context, writer)
        self._rejects = binding.rejects.within(writer)
        self._queue: asyncio.Queue[tuple[Boundary | _Pending, int]] = asyncio.Queue()
        self._rows_queued, self._taken = 0, asyncio.Event()
        self._held: list[_Pending] = []
        # Steps whose corrections were postponed. They commit together with the step that makes
        # those.
        self._postponed: list[Boundary] = []
        self._holds = bool(writer) and task.context.options.exactly_once
        self._most_held, self._held_bytes = held_bytes, 0
        self._open = _Open()
        self._told: Summary | None = None
        self._why: Json = {}
        self._commit_due = self._report_due = 0.0
        # Once a commit is due: how many items that were then queued are still to go into it. They
        # would otherwise wait for the whole of another.
        self._overdue = -1
        self._reported: Mapping[tuple[str, int], int] = {}
        # The last boundary that has nothing uncommitted before it.
        self.settled: Boundary | None = None

    async def put(self, item: Emitted | Boundary) -> None:
        while self._rows_queued >= _ROWS_IN_HAND:
            self._taken.clear()
            await self._taken.wait()
        if isinstance(item, Boundary):
            self._enqueue(item, 0)
        else:
            rows = item.rejects.raw if isinstance(item, Rejected) else item.batch.rows
            size = int(rows.estimated_size()) if self._holds else 0
            self._enqueue(_Pending(self.prepare(item), size), len(rows))

    def _enqueue(self, item: Boundary | _Pending, rows: int) -> None:
        self._rows_queued += max(rows, _LEAST_ROWS)
        self._queue.put_nowait((item, max(rows, _LEAST_ROWS)))

    async def _next(self) -> Boundary | _Pending:
        item, rows = await self._queue.get()
        self._rows_queued -= rows
        self._overdue -= self._overdue > 0
        self._taken.set()
        return item

    def prepare(self, item: Emitted) -> Callable[[], Awaitable[None]]:
        """Start encoding a batch on a thread. Returns the function that writes the result."""
        encode: Callable[[], Any]
        if isinstance(item, Rejected) and item.rejects.retracts:
            return partial(retractions.withdraw_rejects, self._context, self._writer, item)
        if isinstance(item, Rejected):
            return self._prepare_rejects(item)
        if isinstance(item, Result) and item.batch.retracts:
            return self._prepare_retractions(item)
        if isinstance(item, Result):
            sink = self._sinks[item.output].among(item.partitions)
            encode = partial(sink.encode, item.batch.rows, item.batch.key)
        else:
            encode = partial(exchange.pack_rows, item, self._task.count)
        encoding: Awaitable[Any] = asyncio.get_running_loop().run_in_executor(None, encode)

        async def write() -> None:
            encoded = await encoding
            if not isinstance(item, Result):
                await self._exchange(encoded)
                return
            await sink.write(encoded.content)
            self._open.counts.rows_out[item.output] += len(item.batch) - sum(
                map(len, encoded.rejects)
            )
            if self._context.stats.listeners:
                self._open.results.append(item)
            for rejects in encoded.rejects:
                await self._prepare_rejects(Rejected(item.output, rejects))()

        return write

    def _prepare_retractions(self, item: Result) -> Callable[[], Awaitable[None]]:
        output, batch = item.output, item.batch
        sink = (self._retractions.get(output) or self._sinks[output]).among(item.partitions)
        encode = partial(sink.encode_retractions, batch.rows, batch.key)
        encoding = asyncio.get_running_loop().run_in_executor(None, encode)

        async def write() -> None:
            encoded = await encoding
            await sink.write(encoded.content)
            # A row that the sink cannot take was never written.
            self._open.counts.retracted[output] += len(batch) - sum(map(len, encoded.rejects))
            self._context.stats.corrected(output, lambda: advice(self._task.plan, output))
            if self._context.stats.listeners:
                self._open.results.append(item)

        return write

    def _prepare_rejects(self, rejected: Rejected) -> Callable[[], Awaitable[None]]:
        sink, rejects = self._rejects, rejected.rejects
        encoding = asyncio.get_running_loop().run_in_executor(
            None, lambda: (rows := rejects.rows(rejected.operator), sink.encode(rows, None))
        )

        async def write() -> None:
            rows, encoded = await encoding
            self._context.stats.rejected(rejects, rows)
            await sink.write(encoded.content)
            self._open.counts.rejects[rejects.reason] += len(rejects)

        return write

    async def _exchange(self, envelopes: list[Envelope]) -> None:
        assert self._task.store and self._writer
        await self._task.store.send(self._writer, envelopes)

    async def run(self) -> None:
        """Until the last boundary is committed."""
        while True:
            boundary, item = self._open.boundary, None
            if boundary:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._commit_due - time.monotonic()):
                        item = await self._next()
            else:
                item = await self._next()
            if isinstance(item, _Pending):
                item = await self._take(item)
                if item is None:
                    continue
            if item and item.postponed:
                self._postponed.append(item)
                continue
            if item:
                await self._release()
                for each in [*self._postponed, item]:
                    boundary = self._reach(each)
                self._postponed = []
            assert boundary
            urgent = boundary.last or boundary.snapshot or not (self._open.dirty and self._writer)
            if self._overdue < 0 and time.monotonic() >= self._commit_due:
                self._overdue = self._queue.qsize()
            if urgent or item is None or not self._overdue:
                self._overdue = -1
                await self._commit(boundary)
                if boundary.last:
                    return

    async def _take(self, pending: _Pending) -> Boundary | None:
        """Hold a batch back.

        If too many are held, write the step to its end and return that end.
        """
        self._held.append(pending)
        self._held_bytes += pending.size
        if not (self._holds and self._writer):
            await self._release()
            return None
        if self._held_bytes <= self._most_held:
            return None
        if self._open.boundary:
            await self._commit(self._open.boundary)
        deadline = time.monotonic() + self._writer.transaction_seconds * _SHARE_OF_TIMEOUT
        await self._release()
        if not self.checkpointer:
            await self._writer.commit()
            return None
        with suppress(TimeoutError):
            while time.monotonic() < deadline:
                async with asyncio.timeout(deadline - time.monotonic()):
                    item = await self._next()
                if isinstance(item, _Pending):
                    await item.write()
                elif item.postponed:
                    self._postponed.append(item)
                else:
                    return item
        raise LongStepError("a step made results for longer than a transaction may last")

    async def _release(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        for pending in held:
            self._open.boundary, self._open.dirty = None, True
            await pending.write()

    def _reach(self, boundary: Boundary) -> Boundary:
        self._open.boundary = boundary
        self._open.counts.add(boundary.counts)
        untold = self._task.count > 1 and boundary.summary != self._told
        self._open.dirty |= boundary.moved or untold or bool(boundary.snapshot)
        self._open.dirty |= bool(self.checkpointer and self.checkpointer.has_news)
        # `streamjoin status` must learn why there is no output, even if no more rows come.
        why, self._why = self._why, boundary.checkpoint["status"]["why"]
        self._open.dirty |= why != self._why
        if boundary.moved and self.checkpointer:
            self._open.steps.append(boundary.step)
        return boundary

    async def _commit(self, boundary: Boundary) -> None:
        began, task, writer = time.monotonic(), self._task, self._writer
        task.totals.add(self._open.counts)
        offsets, sinks = self._unreported(boundary), [*self._sinks.values(), self._rejects]
        for sink in sinks:
            await sink.prepare(ended=boundary.ended)
        if writer and (self._open.dirty or offsets):
            least = _BACKLOG_SECONDS if boundary.is_behind else 0
            self._commit_due = began + max(self._context.options.commit_seconds, least)
            if task.count > 1 and boundary.summary != self._told:
                await self._exchange(
                    exchange.pack_summary(boundary.summary, task.index, task.count)
                )
                self._told = boundary.summary
            if not self._context.options.exactly_once:
                # With no transaction, the checkpoint must not get there before the results.
                await writer.flush()
            await self._record(writer, boundary)
            await writer.commit(self._context.job.name, offsets)
            if offsets and self._member and not self._context.options.exactly_once:
                await self._member.report(offsets)
            self._context.stats.committed(time.monotonic() - began)
            if any(step.ranges for step in self._open.steps):
                self._context.stats.setbacks.pop(task.index, None)
        for sink in sinks:
            await sink.commit()
        self._context.stats.counts.add(self._open.counts)
        self._context.stats.tasks[task.index] = boundary.checkpoint["status"]
        for result in self._open.results:
            for listener in self._context.stats.listeners:
                await listener(result.output, result.batch)
        self._open, self.settled = _Open(), boundary
        if self.checkpointer:
            await self.checkpointer.committed()
        elif boundary.moved:
            await task.release(boundary.checkpoint)

    async def _record(self, writer: Writer, boundary: Boundary) -> None:
        checkpoint = boundary.checkpoint | {"totals": vars(self._task.totals)}
        if self.checkpointer and self._open.dirty:
            await self.checkpointer.record(writer, checkpoint, self._open.steps, boundary.snapshot)

    def _unreported(self, boundary: Boundary) -> Mapping[tuple[str, int], int]:
        """Offsets for the consumer group. Only lag tools read them, so once a second will do."""
        if not self.checkpointer or (time.monotonic() < self._report_due and not boundary.last):
            return {}
        stored = boundary.checkpoint["partitions"]
        offsets = {
            partition: stored[feed.name][str(number)][0]
            for feed in self._task.inputs
            if (topic := feed.source.topic) and topic.brokers == self._context.binding.home
            for number, partition in feed.source.partitions_of(map(int, stored[feed.name])).items()
        }
        if offsets == self._reported:
            return {}
        self._reported, self._report_due = offsets, time.monotonic() + _SECONDS_BETWEEN_REPORTS
        return offsets
