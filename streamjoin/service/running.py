"""A job that runs beside the rest of an asyncio application, and its results as they commit."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import polars as pl

from streamjoin.connectors.retractions import marked
from streamjoin.connectors.sink import NullSink
from streamjoin.data import columns, json_objects
from streamjoin.data.batch import Batch
from streamjoin.errors import JobError
from streamjoin.plan.plan import Plan
from streamjoin.runtime.context import Context
from streamjoin.runtime.options import Options
from streamjoin.runtime.stats import Counts
from streamjoin.service.worker import ServiceWorker

if TYPE_CHECKING:
    from streamjoin.service.metrics import Metrics

log = logging.getLogger("streamjoin")

_BATCHES_IN_HAND = 16
# Making dicts holds the event loop, which heartbeats need too.
_ROWS_AT_ONCE = 2_000


class Running:
    """What `Job.start` returns. Leaving its `async with` stops the job cleanly."""

    def __init__(self, plan: Plan, options: Options) -> None:
        names = plan.outputs
        unplaced = set() if options.brokers else names.keys() - options.outputs.keys()
        outputs = {**options.outputs, **{name: NullSink() for name in unplaced}}
        self.worker = ServiceWorker(Context.of(plan, replace(options, outputs=outputs)))
        self.worker.context.stats.listeners.append(self._deliver)
        self._readers: dict[str, list[list[pl.DataFrame]]] = {name: [] for name in names}
        self._changed = asyncio.Event()
        # Results wait until `async with` is entered, and those without a place for their first
        # reader.
        self._awaits_reader = bool(unplaced)
        self._entered = self._leaving = False

    async def __aenter__(self) -> Self:
        """Returns once the inputs are open, so that a wrong call or password raises here."""
        self._task = asyncio.create_task(self.worker.run())
        self._task.add_done_callback(self._ended)
        try:
            while self.worker.health.role() == "starting" and not self._task.done():
                await asyncio.wait([self._task], timeout=0.02)
        except asyncio.CancelledError:
            await self._stop()
            raise
        if self._task.done():
            self._task.result()
        self._entered = True
        self._wake()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Leaving the block before a file's end is no error, unlike stopping `Job.run`.
        matters = self._task.done() or self.worker.context.binding.resumable
        await self._stop()
        if matters and kind is None:
            self._task.result()

    async def _stop(self) -> None:
        self._leaving = True
        self._wake()
        self.worker.stop()
        await asyncio.wait([self._task])

    def _ended(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if error and self._entered and not self._leaving:
            log.error("%s has stopped: %s", self.worker.context.job.name, error)
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _deliver(self, output: str, batch: Batch) -> None:
        readers = self._readers[output]
        while not self._leaving and (
            not self._entered
            or self._awaits_reader
            or any(len(unread) >= _BATCHES_IN_HAND for unread in readers)
        ):
            await self._changed.wait()
        for unread in readers if len(batch) else ():
            unread.append(marked(batch.rows) if batch.retracts else batch.rows)
        self._wake()

    async def _read(self, output: str | None) -> AsyncGenerator[pl.DataFrame]:
        if output is None and len(self._readers) == 1:
            (output,) = self._readers
        if output not in self._readers:
            raise JobError(f"name one of the job's outputs: {', '.join(self._readers)}")
        readers, unread = self._readers[output], list[pl.DataFrame]()
        readers.append(unread)
        self._awaits_reader = False
        self._wake()
        try:
            while unread or not self._task.done():
                if unread:
                    self._wake()
                    yield unread.pop(0)
                else:
                    await self._changed.wait()
            if not self._leaving:
                self._task.result()
        finally:
            readers[:] = [each for each in readers if each is not unread]
            self._wake()

    async def frames(self, output: str | None = None) -> AsyncGenerator[pl.DataFrame]:
        """The results that this worker commits from now on. The job waits for a slow reader.

        Retractions come in frames of their own, which have the column `_retracted`.
        """
        async with aclosing(self._read(output)) as batches:
            async for rows in batches:
                yield columns.plain(rows)

    async def rows(self, output: str | None = None) -> AsyncGenerator[dict[str, Any]]:
        """The same as dicts, just as a consumer of the topic would decode them."""
        async with aclosing(self._read(output)) as batches:
            async for rows in batches:
                for some in rows.iter_slices(_ROWS_AT_ONCE):
                    for text in json_objects.encode(some):
                        yield json.loads(text)
                    await asyncio.sleep(0)

    async def wait(self) -> Counts:
        """Until the input ends, or the job fails."""
        self._awaits_reader = False
        self._wake()
        await asyncio.shield(self._task)
        return self.counts

    @property
    def counts(self) -> Counts:
        return self.worker.context.stats.counts

    @property
    def problem(self) -> str | None:
        """For the application's own health check: why the job has failed or is stuck."""
        if self._task.done() and not self._task.cancelled() and self._task.exception():
            return str(self._task.exception())
        return self.worker.health.problem()

    def collector(self) -> "Metrics":
        """The job's metrics, to register with the application's own Prometheus registry."""
        from streamjoin.service.metrics import Metrics

        return Metrics(self.worker.health)
