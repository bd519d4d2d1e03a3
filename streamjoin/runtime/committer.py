"""The commit loop: results, rejects, rows for other tasks and the checkpoint, in one transaction.

Batches are encoded on threads as they come and written in their order. A commit falls only
between two steps, and no sooner than `commit_seconds` after the last, so a quiet topic is
answered at once and a busy one in few transactions.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from streamjoin.connectors.base import Membership, Writer
from streamjoin.runtime import exchange
from streamjoin.runtime.graph import Emitted, Rejected, Result
from streamjoin.runtime.journal import Journal, Json
from streamjoin.runtime.parts import Envelope
from streamjoin.runtime.progress import Summary
from streamjoin.runtime.stats import Counts
from streamjoin.runtime.task import Step, Task

_BATCHES_IN_HAND = 6
_SECONDS_BETWEEN_REPORTS = 1.0
_LARGE_SNAPSHOT_BYTES = 16 << 20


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
    snapshot: Awaitable[bytes] | None = None


@dataclass
class _Open:
    """What has happened since the last commit."""

    steps: list[Json] = field(default_factory=list)
    counts: Counts = field(default_factory=Counts)
    results: list[Result] = field(default_factory=list)
    boundary: Boundary | None = None
    dirty: bool = False


async def _goes_apart(boundary: Boundary) -> bool:
    """A large snapshot follows its step's commit in transactions of its own, lest that time out."""
    rows = boundary.step.rows
    # The results of a step that is not recorded can only commit with the snapshot.
    if not boundary.snapshot or (not boundary.moved and (rows["out"] or rows["sent"])):
        return False
    packed, _ = await asyncio.wait([asyncio.ensure_future(boundary.snapshot)], timeout=1)
    return not packed or len(packed.pop().result()) > _LARGE_SNAPSHOT_BYTES


class Committer:
    def __init__(
        self, task: Task, writer: Writer | None, log: Journal | None, member: Membership | None
    ) -> None:
        self._task, self._writer, self._journal, self._member = task, writer, log, member
        self._context = task.context
        binding = task.context.binding
        self._sinks = {name: sink.within(writer) for name, sink in binding.outputs.items()}
        self._rejects = binding.rejects.within(writer)
        self._queue: asyncio.Queue[Boundary | Callable[[], Awaitable[None]]] = asyncio.Queue(
            _BATCHES_IN_HAND
        )
        self._open = _Open()
        self._told: Summary | None = None
        self._why: Json = {}
        self._commit_due = self._report_due = 0.0
        self._reported: Mapping[tuple[str, int], int] = {}
        # The last boundary that has nothing uncommitted before it.
        self.settled: Boundary | None = None

    async def put(self, item: Emitted | Boundary) -> None:
        await self._queue.put(item if isinstance(item, Boundary) else self.prepare(item))

    def prepare(self, item: Emitted) -> Callable[[], Awaitable[None]]:
        """Begin to encode it. Returns what writes it."""
        encode: Callable[[], Any]
        if isinstance(item, Rejected):
            return self._prepare_rejects(item)
        if isinstance(item, Result):
            encode = partial(self._sinks[item.output].encode, item.batch.rows, item.batch.key)
        else:
            encode = partial(exchange.pack_rows, item, self._task.count)
        encoding: Awaitable[Any] = asyncio.get_running_loop().run_in_executor(None, encode)

        async def write() -> None:
            encoded = await encoding
            if not isinstance(item, Result):
                await self._exchange(encoded)
                return
            await self._sinks[item.output].write(encoded.content)
            self._open.counts.rows_out[item.output] += len(item.batch) - sum(
                map(len, encoded.rejects)
            )
            if self._context.stats.listeners:
                self._open.results.append(item)
            for rejects in encoded.rejects:
                await self._prepare_rejects(Rejected(item.output, rejects))()

        return write

    def _prepare_rejects(self, rejected: Rejected) -> Callable[[], Awaitable[None]]:
        sink, rejects = self._rejects, rejected.rejects
        encoding = asyncio.get_running_loop().run_in_executor(
            None, lambda: (rows := rejects.rows(rejected.operator), sink.encode(rows, None))
        )

        async def write() -> None:
            rows, encoded = await encoding
            self._context.stats.rejected(rows, rejects.late_by)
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
                        item = await self._queue.get()
            else:
                item = await self._queue.get()
            if isinstance(item, Boundary):
                boundary = self._reach(item)
            elif item:
                self._open.boundary, self._open.dirty = None, True
                await item()
                continue
            assert boundary
            urgent = boundary.last or boundary.snapshot or not (self._open.dirty and self._writer)
            if urgent or item is None or time.monotonic() >= self._commit_due:
                await self._commit(boundary)
                if boundary.last:
                    return

    def _reach(self, boundary: Boundary) -> Boundary:
        self._open.boundary = boundary
        self._open.counts.add(boundary.counts)
        untold = self._task.count > 1 and boundary.summary != self._told
        self._open.dirty |= boundary.moved or untold or bool(boundary.snapshot)
        # `streamjoin status` must learn why there is no output, even if no more rows come.
        why, self._why = self._why, boundary.checkpoint["status"]["why"]
        self._open.dirty |= why != self._why
        if boundary.moved and self._journal:
            self._open.steps.append(boundary.step.stored())
        return boundary

    async def _commit(self, boundary: Boundary) -> None:
        began, task, writer = time.monotonic(), self._task, self._writer
        task.totals.add(self._open.counts)
        offsets, sinks = self._unreported(boundary), [*self._sinks.values(), self._rejects]
        for sink in sinks:
            await sink.prepare(ended=boundary.ended)
        if writer and (self._open.dirty or offsets):
            self._commit_due = began + self._context.options.commit_seconds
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
            if any(step["ranges"] for step in self._open.steps):
                self._context.stats.setbacks.pop(task.index, None)
        for sink in sinks:
            await sink.commit()
        self._context.stats.counts.add(self._open.counts)
        self._context.stats.tasks[task.index] = boundary.checkpoint["status"]
        for result in self._open.results:
            for listener in self._context.stats.listeners:
                await listener(result.output, result.batch)
        self._open, self.settled = _Open(), boundary
        if boundary.snapshot and self._journal:
            await self._journal.trim()
        if boundary.snapshot and task.store and task.exchange:
            position, *_ = boundary.checkpoint["partitions"][task.exchange.name][str(task.index)]
            await task.store.trim_exchange(task.index, position)

    async def _record(self, writer: Writer, boundary: Boundary) -> None:
        checkpoint = boundary.checkpoint | {"totals": vars(self._task.totals)}
        if not (self._journal and self._open.dirty):
            return
        apart = await _goes_apart(boundary)
        if apart or not boundary.snapshot:
            await self._journal.write_checkpoint(writer, checkpoint | {"steps": self._open.steps})
        if apart:
            await writer.commit()
        if boundary.snapshot:
            snapshot = await boundary.snapshot
            await self._journal.write_snapshot(writer, snapshot, checkpoint, apart=apart)

    def _unreported(self, boundary: Boundary) -> Mapping[tuple[str, int], int]:
        """Offsets for the consumer group. Only lag tools read them, so once a second will do."""
        if not self._journal or (time.monotonic() < self._report_due and not boundary.last):
            return {}
        offsets = {
            (topic.name, int(number)): position
            for feed in self._task.inputs
            if (topic := feed.source.topic) and topic.brokers == self._context.binding.home
            for number, (position, *_) in boundary.checkpoint["partitions"][feed.name].items()
        }
        if offsets == self._reported:
            return {}
        self._reported, self._report_due = offsets, time.monotonic() + _SECONDS_BETWEEN_REPORTS
        return offsets
