"""The agent that takes an output's rows from its outbox to its destination.

- A destination with transactions commits the outbox's position with the rows, and is asked for it
  whenever it is opened. For any other, the position is noted in the store after each batch.
- The outbox is deleted only up to a position that has been noted.
- Rejects are written before the commit that passes over them, so a crash may repeat but not lose
  them.
- While the destination is down, or far behind, the job waits.
"""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from math import inf
from typing import TypeVar

import polars as pl

from streamjoin.connectors.base import NO_STOP, InterruptionError, LostInputError, messages_of
from streamjoin.connectors.outage import RefusedError, UnavailableError
from streamjoin.data import columns
from streamjoin.data.batch import Rejects
from streamjoin.errors import JobError, RunError
from streamjoin.runtime.delivery_status import DeliveryStatus
from streamjoin.runtime.outbox import NOTES, ROWS, Entry, Note, Outbox, read_note, write_note
from streamjoin.runtime.parts import JoiningReader
from streamjoin.runtime.stats import log

_Result = TypeVar("_Result")
_MOST_BYTES_AHEAD = 32 << 20
_ROWS_AT_ONCE = 65_536
# A backlog is committed in transactions of about this length.
_TRANSACTION_SECONDS = 1.0
_SECONDS_BETWEEN_TRIMS = 1.0
# A call that takes this long counts as an outage.
_SLOW_SECONDS = 30
# How long a run that is meant to end waits for a destination that is down.
PATIENCE_SECONDS = 30


class Delivery:
    def __init__(
        self,
        outbox: Outbox,
        reject: Callable[[Rejects], Awaitable[None]],
        *,
        whole: bool,
        endless: bool,
    ) -> None:
        """With `whole`, it commits once, at the end.

        Only if `endless` does it wait out any outage.
        """
        self._outbox, self._destination, self._reject = outbox, outbox.destination, reject
        self._topic, self._whole, self._endless = outbox.log.name, whole, endless
        self.status = DeliveryStatus(str(outbox))
        # What has been read ahead, and what has been written but not committed.
        self._ahead: deque[Entry] = deque()
        self._taken: list[Entry] = []
        self._ahead_bytes = self._cursor = self._position = 0
        self._changed = asyncio.Event()
        # The offset up to which `finish` waits; and up to which rejects have been written.
        self._goal: int | None = None
        self._told = 0
        self._committed_at = self._trimmed_at = -inf
        self._trimmed_to = self._note_offset = 0
        self._has_opened = self._is_open = False
        self._reading: asyncio.Task[None] | None = None
        # Whether the job is stopping, and so must not be held.
        self.releases = False

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def room(self) -> None:
        while self._reading and not self.releases and (self.status.trouble or self._is_full):
            await self._change(0.1)

    @property
    def _is_full(self) -> bool:
        return self._ahead_bytes > _MOST_BYTES_AHEAD

    async def _change(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    async def finish(self) -> None:
        """Wait until all that is in the outbox has been delivered. It must be running."""
        self._goal = goal = (await self._outbox.cluster.extents(self._topic))[ROWS].end
        self._wake()
        while not (self._is_open and self._has_reached(goal) and self._is_noted):
            await self._change(1)
        if not self._outbox.is_kept:
            with suppress(UnavailableError):
                await self._destination.forget()

    @property
    def _is_noted(self) -> bool:
        return not self._taken and self._note.position == self._position

    def _has_reached(self, goal: int) -> bool:
        return self._cursor >= goal and not (self._ahead and self._ahead[0].offset < goal)

    async def run(self) -> None:
        """Until it is cancelled."""
        try:
            while True:
                # Another worker may have delivered and deleted what this one was about to read.
                with suppress(InterruptionError, LostInputError):
                    await self._attend()
                await self.status.pause()
        finally:
            self.status.trouble = None

    async def _attend(self) -> None:
        cluster = self._outbox.cluster
        async with AsyncExitStack() as stack:
            self._writer = await cluster.writer(None)
            stack.push_async_callback(self._writer.close)
            stack.push_async_callback(self._stop_reading)
            note = await read_note(cluster, self._topic)
            self._note = note or Note(f"{self._topic}.{secrets.token_hex(8)}")
            first = (await cluster.extents(self._topic))[ROWS].first
            self._position, self._rejected = max(self._note.position, first), self._note.rejected
            await self._keep_note()
            await self._read_from(self._position)
            while True:
                try:
                    await self._open()
                    await self._deliver()
                except UnavailableError as error:
                    await self._bear(error)
                finally:
                    self._is_open = False
                    await self._destination.close()
                await self.status.pause()

    async def _open(self) -> None:
        destination = self._destination
        stored = await self._watched(destination.open(self._outbox.layout, self._note.log))
        self._has_opened = True
        if stored and stored > (await self._outbox.cluster.extents(self._topic))[ROWS].end:
            raise RunError(
                f"{self.status.place} has later results than the job's store, as when that is an "
                "old copy, so rows would be lost or repeated: put the latest store back, or start "
                "over with `streamjoin reset`"
            )
        if stored is not None and stored < self._position and not destination.final_only:
            log.warning(
                "%s lacks rows that it had taken, as after a restored backup, and the job no "
                "longer has them",
                self.status.place,
            )
        self._position = max(self._position, stored or 0)
        if self._taken or stored:
            await self._read_from(self._position)
        self._is_open = True

    async def _bear(self, error: UnavailableError) -> None:
        status = self.status
        if isinstance(error, RefusedError) and not self._has_opened:
            raise JobError(f"cannot write {status.place}: {error}") from None
        status.begin(str(error))
        await self._keep_note()
        if not self._endless and status.trouble_seconds > PATIENCE_SECONDS:
            raise RunError(
                f"cannot write {status.place}, after trying for {PATIENCE_SECONDS} s: "
                f"{status.trouble}"
            ) from error.__cause__

    async def _deliver(self) -> None:
        destination, began = self._destination, 0.0
        while True:
            assert self._reading
            if self._reading.done():
                self._reading.result()
            if self._ahead:
                began = began if self._taken else time.monotonic()
                await self._write()
            elif not self._taken and self._cursor >= self._end and self.status.trouble:
                self.status.end()
                await self._keep_note()
            now = time.monotonic()
            due = inf if self._whole else self._committed_at + destination.commit_seconds
            if self._ahead:
                due = max(due, began + _TRANSACTION_SECONDS)
            is_last = self._goal is not None and self._has_reached(self._goal)
            if self._taken and (now >= due or is_last or not destination.transactional):
                await self._commit()
            elif not self._ahead:
                await (self._keep_note() if is_last else self._trim())
                self._wake()
                await self._change(min(due - now, 1) if self._taken else 1)

    async def _write(self) -> None:
        retracts, entries = self._ahead[0].retracts, [self._ahead.popleft()]
        count = entries[0].rows
        while self._ahead and self._ahead[0].retracts == retracts and count < _ROWS_AT_ONCE:
            entries.append(self._ahead.popleft())
            count += entries[-1].rows
        self._taken += [entry._replace(content=b"") for entry in entries]
        self._ahead_bytes -= sum(len(entry.content) for entry in entries)
        self._wake()
        for last, rows in await asyncio.to_thread(_frames, entries, self._told):
            rejects = await self._watched(self._destination.write(rows, retracts=retracts))
            # Rows that were taken at one attempt may yet be refused at the next.
            if last >= self._told and rejects and not retracts:
                for each in rejects:
                    await self._reject(each)
                    self._rejected += len(each)
                self._told = last + 1
        if self._whole and self._goal is None and not self._ahead:
            # Its one commit waits for the rest of the rows, so the job must go on.
            self.status.end()

    async def _commit(self) -> None:
        position = self._taken[-1].offset + 1
        await self._watched(self._destination.commit(position))
        self._position, self._committed_at = position, time.monotonic()
        was_down = bool(self.status.trouble)
        self.status.end()
        if was_down or self._goal is not None or not self._destination.transactional:
            await self._keep_note()
        await self._trim()
        count = sum(entry.rows for entry in self._taken)
        self.status.rows += count
        self.status.waiting -= count
        self._taken, self.status.oldest = [], self._ahead[0].at if self._ahead else None
        self._wake()

    async def _keep_note(self) -> None:
        status = self.status
        note = Note(self._note.log, self._position, self._rejected, status.place, status.trouble)
        if note != self._note:
            self._note_offset, self._note = await write_note(self._writer, self._topic, note), note

    async def _trim(self) -> None:
        now, cluster = time.monotonic(), self._outbox.cluster
        if self._position > self._trimmed_to and now - self._trimmed_at > _SECONDS_BETWEEN_TRIMS:
            await self._keep_note()
            await cluster.delete_before(self._topic, ROWS, self._position)
            await cluster.delete_before(self._topic, NOTES, self._note_offset)
            self._trimmed_at, self._trimmed_to = now, self._position

    async def _watched(self, call: Awaitable[_Result]) -> _Result:
        """Await a call to the destination, and report an outage if it hangs."""
        cause = f"it has taken over {_SLOW_SECONDS} s to answer"
        alarm = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self.status.begin, cause)
        try:
            return await call
        finally:
            alarm.cancel()

    async def _read_from(self, position: int) -> None:
        await self._stop_reading()
        self._cursor, self._end = position, NO_STOP
        self._reading = asyncio.create_task(self._read())

    async def _stop_reading(self) -> None:
        if reading := self._reading:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)
        self._ahead.clear()
        self._reading, self._taken, self._ahead_bytes = None, [], 0
        self.status.waiting, self.status.oldest = 0, None

    async def _read(self) -> None:
        """Read ahead in the outbox, even while the destination is down, to know what waits."""
        reader = JoiningReader(await self._outbox.cluster.reader(self._topic, keys=True))
        try:
            while True:
                while self._is_full:
                    await self._change(1)
                fetch = await reader.fetch({ROWS: (self._cursor, NO_STOP)}, 0.5)
                for entry in map(Entry.of, messages_of(fetch)):
                    self._ahead.append(entry)
                    self._ahead_bytes += len(entry.content)
                    self.status.waiting += entry.rows
                    self.status.oldest = self.status.oldest or entry.at
                if mark := fetch.marks.get(ROWS):
                    self._cursor, self._end = mark.next, mark.end
                self._wake()
        finally:
            await reader.close()


def _frames(entries: list[Entry], cut: int) -> list[tuple[int, pl.DataFrame]]:
    """Runs of entries with equal columns, on one side of the `cut`; each with its last offset."""
    runs: list[tuple[int, list[pl.DataFrame]]] = []
    for entry in entries:
        rows, run = pl.read_ipc(entry.content), []
        if runs and runs[-1][1][0].schema == rows.schema and not runs[-1][0] < cut <= entry.offset:
            run = runs.pop()[1]
        run.append(rows)
        runs.append((entry.offset, run))
    return [(last, columns.rechunked(columns.concat(run))) for last, run in runs]
