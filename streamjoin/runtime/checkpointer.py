"""Storing one task: a checkpoint with every commit, and snapshots in the background.

A snapshot is taken at a checkpoint, its base, and joins whichever commit comes after its segments
are written. Until then the last snapshot stands, with all the steps since.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import NamedTuple

from streamjoin.connectors.base import Writer
from streamjoin.runtime import snapshots, updates
from streamjoin.runtime.journal import Base, Json
from streamjoin.runtime.snapshots import Stored
from streamjoin.runtime.store import Store
from streamjoin.runtime.task import Step, Task

# A clean stop must upload all new segments, so they must not pile up. A snapshot begins at this
# many new bytes, and each further multiple of it delays every step by this long.
_MUCH_BYTES, _WAIT_SECONDS = 96 << 20, 0.05


class _Begun(NamedTuple):
    storing: asyncio.Task[Stored]
    base: Base
    checkpoint: Json


class Checkpointer:
    def __init__(self, task: Task, store: Store) -> None:
        self._task, self._store = task, store
        self.journal = store.journal(task.index)
        self.segments = store.segment_log(task.index, task.count)
        # How long the operators stood still for the last snapshot.
        self.snapshot_seconds = 0.0
        self._storing: asyncio.Task[Stored] | None = None
        # A snapshot whose base is written, and one that is itself written, but not committed.
        self._begun: _Begun | None = None
        self._written: _Begun | None = None

    @property
    def is_busy(self) -> bool:
        return self._storing is not None and not self._storing.done()

    @property
    def has_news(self) -> bool:
        """Whether a snapshot waits for a commit."""
        return self._begun is not None and self._begun.storing.done()

    @property
    def has_much_to_store(self) -> bool:
        return self._unstored_bytes() > _MUCH_BYTES

    def _unstored_bytes(self) -> int:
        held = (each for store in self._task.graph.stores.values() for each in store.segments())
        return sum(each.stored_bytes() for each in held if each not in self.segments)

    async def keep_pace(self) -> None:
        """Between two steps: slow the task down to the rate at which its state can be stored."""
        if self._storing and self.is_busy and (excess := self._unstored_bytes() / _MUCH_BYTES) > 2:
            await asyncio.wait([self._storing], timeout=(excess - 2) * _WAIT_SECONDS)

    async def take_snapshot(self, *, wait: bool) -> asyncio.Task[Stored]:
        """Between two steps. If we `wait`, it commits together with its base."""
        if self._storing:
            await self._storing
        began, task = time.monotonic(), self._task
        taken = await asyncio.to_thread(snapshots.take, task.graph)
        self.snapshot_seconds = time.monotonic() - began
        self._storing = asyncio.create_task(snapshots.store(taken, task.count, self.segments))
        if wait:
            await self._storing
        return self._storing

    async def record(
        self,
        writer: Writer,
        checkpoint: Json,
        steps: Sequence[Step],
        snapshot: asyncio.Task[Stored] | None,
    ) -> None:
        """Write a checkpoint, which is the base of `snapshot` if there is one."""
        await self._write_snapshot(writer)
        entry = checkpoint | {"steps": [step.stored() for step in steps]}
        fetches = [step.updates for step in steps if step.updates]
        attached = await asyncio.to_thread(updates.pack, fetches) if fetches else b""
        if not snapshot:
            await self.journal.write_checkpoint(writer, entry, attached)
            return
        base = await self.journal.write_base(writer, entry, attached)
        self._begun = _Begun(snapshot, base, checkpoint)
        await self._write_snapshot(writer)

    async def _write_snapshot(self, writer: Writer) -> None:
        if (begun := self._begun) and self.has_news:
            await self.journal.write_snapshot(writer, begun.storing.result().content, begun.base)
            self._begun, self._written = None, begun

    async def committed(self) -> None:
        """Clear away what a snapshot in the commit has replaced."""
        written, self._written, task = self._written, None, self._task
        if not written:
            return
        await self.journal.trim(written.base)
        await self.segments.release(
            written.storing.result().obsolete, written.storing.result().kept
        )
        await task.release(written.checkpoint)
        if task.exchange:
            position, *_ = written.checkpoint["partitions"][task.exchange.name][str(task.index)]
            await self._store.trim_exchange(task.index, position)

    async def close(self) -> None:
        if self._storing:
            self._storing.cancel()
            await asyncio.gather(self._storing, return_exceptions=True)
        await self.segments.close()
