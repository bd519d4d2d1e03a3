"""A worker's agents between the job's store and the outside: receivers in, and deliveries out.

They run on the worker that has the first task, and go on while that task recovers.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from streamjoin.connectors.inbox import InboxSource
from streamjoin.connectors.stdin import StdinSource
from streamjoin.data.batch import Rejects
from streamjoin.plan.corrections import Ledger
from streamjoin.runtime.agents import Agents
from streamjoin.runtime.binding import Until
from streamjoin.runtime.context import Context
from streamjoin.runtime.delivery import Delivery
from streamjoin.runtime.journal import Json
from streamjoin.runtime.outbox import Outbox, read_note
from streamjoin.runtime.stats import log
from streamjoin.windows.durations import spell

# How long a run that is stopped goes on delivering.
_SECONDS_TO_STOP = 4
# How long a worker that has finished leaves its last rows to the worker that delivers.
_SECONDS_TO_TAKE_OVER = 3


class Bridges:
    def __init__(self, context: Context, record: Json | None, stack: AsyncExitStack) -> None:
        self._context, binding, stats = context, context.binding, context.stats
        sources = (each.source for each in binding.inputs.values())
        self._inboxes = [source for source in sources if isinstance(source, InboxSource)]
        stats.receivers = {each.origin.source: each.outage for each in self._inboxes}
        self._outboxes = {
            n: each for n, each in binding.outputs.items() if isinstance(each, Outbox)
        }
        self._deliveries: dict[str, Delivery] = {}
        for name, outbox in self._outboxes.items():
            outbox.courier = self._deliveries[name] = Delivery(
                outbox,
                partial(self._reject, name),
                whole=binding.until is Until.END and not outbox.is_kept,
                endless=binding.until is Until.STOPPED,
            )
        self._running: list[asyncio.Task[None]] = []
        self._rejecting = asyncio.Lock()
        # Gets the error that ends a delivery.
        self.failure: asyncio.Future[None] = asyncio.Future()
        stack.push_async_callback(self._stop_delivering)
        self._tell_of_held_rows(record)

    def _tell_of_held_rows(self, record: Json | None) -> None:
        for name, outbox in self._outboxes.items():
            if outbox.final_only and self._context.binding.until is not Until.END:
                plan = self._context.plan_for(record)
                if isinstance(plan.outputs[name], Ledger):
                    log.warning(
                        "%s takes only final rows, so each waits for the %s of --correct-for: "
                        "shorten that, or write to delta:PATH, which takes corrections",
                        outbox,
                        spell(plan.horizon),
                    )

    async def lead(self, leading: bool) -> None:
        if not leading:
            await asyncio.gather(self._stop_delivering(), *(each.stop() for each in self._inboxes))
            return
        for inbox in self._inboxes:
            inbox.start()
        self._start_delivering()

    def _start_delivering(self) -> None:
        if not self._running:
            self._running = [asyncio.create_task(d.run()) for d in self._deliveries.values()]
            self._context.stats.deliveries = {n: d.status for n, d in self._deliveries.items()}
            for task in self._running:
                task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not (task.cancelled() or self.failure.done()) and (error := task.exception()):
            self.failure.set_exception(error)

    async def _stop_delivering(self) -> None:
        running, self._running = self._running, []
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        if self.failure.done():
            # Retrieve the error, or asyncio logs it when the run has ended for another reason.
            self.failure.exception()

    async def _reject(self, output: str, rejects: Rejects) -> None:
        binding, stats = self._context.binding, self._context.stats
        async with self._rejecting, AsyncExitStack() as stack:
            writer = None
            if topic := binding.rejects.topic:
                writer = await self._context.clusters[topic.brokers].writer(None)
                stack.push_async_callback(writer.close)
            sink, rows = binding.rejects.within(writer), rejects.rows(output)
            stats.rejected(rejects, rows)
            await sink.write(sink.encode(rows, None).content)
            if writer:
                await writer.flush()
        stats.counts.rejects[rejects.reason] += len(rejects)
        stats.undeliverable[rejects.reason] += len(rejects)
        stats.counts.rows_out[output] -= len(rejects)

    async def exhausted(self, working: Mapping[int, Agents], stop: Callable[[], None]) -> None:
        """Stop a stored job once its only live stream is a pipe that has been read to its end."""
        binding = self._context.binding
        streams = [each.source for each in binding.inputs.values() if each.is_endless_stream]
        if not binding.resumable or not all(isinstance(each, StdinSource) for each in streams):
            return
        while not any(
            feed.source is streams[0] and partition.position == feed.source.end
            for agents in working.values()
            for feed in agents.task.streams
            for partition in feed.partitions.values()
        ):
            await asyncio.sleep(0.1)
        stop()

    async def release(self) -> None:
        """The job is stopping: take no more input, and hold its tasks no longer."""
        for delivery in self._deliveries.values():
            delivery.releases = True
        await asyncio.gather(*(inbox.stop() for inbox in self._inboxes))

    async def finish(self, stopped: asyncio.Task[bool]) -> None:
        """Deliver what the tasks have committed. A run that is `stopped` does not wait long."""
        binding = self._context.binding
        if not self._deliveries or not (binding.resumable or binding.until is Until.STOPPED):
            return
        if not self._running:
            if stopped.done():
                return
            await self._await_leader()
            self._start_delivering()
        finishing = asyncio.gather(*(each.finish() for each in self._deliveries.values()))
        ends: list[asyncio.Future[Any]] = [finishing, self.failure]
        await asyncio.wait([*ends, stopped], return_when="FIRST_COMPLETED")
        if not any(each.status.trouble for each in self._deliveries.values()):
            await asyncio.wait(ends, timeout=_SECONDS_TO_STOP, return_when="FIRST_COMPLETED")
        finishing.cancel()
        await asyncio.gather(finishing, return_exceptions=True)
        if self.failure.done():
            self.failure.result()
        for status in (each.status for each in self._deliveries.values() if each.status.waiting):
            fate = "wait in the job's store" if binding.resumable else "are lost"
            log.warning("%s rows for %s %s", f"{status.waiting:,}", status.place, fate)

    async def _await_leader(self) -> None:
        """Wait for the worker that delivers, until it has finished or makes no more progress."""
        notes, since = None, time.monotonic()
        while time.monotonic() - since < _SECONDS_TO_TAKE_OVER:
            await asyncio.sleep(0.5)
            now = [await read_note(o.cluster, o.log.name) for o in self._outboxes.values()]
            notes, since = now, since if now == notes else time.monotonic()
