"""An input that cannot be read twice, such as MQTT. A receiver puts its messages in a topic of the
job's store, the inbox, and the job reads that as any topic: so recovery can repeat its steps.
"""

import asyncio
import time
from abc import abstractmethod
from collections.abc import Collection, Hashable, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from streamjoin.connectors.base import Fetch, InterruptionError, Reader
from streamjoin.connectors.locations import INBOX, TEMPORARY, Topic, box_name
from streamjoin.connectors.outage import Outage, RefusedError, UnavailableError
from streamjoin.connectors.source import Request
from streamjoin.connectors.topics import Clusters, TopicSource
from streamjoin.data import columns
from streamjoin.errors import JobError, RunError
from streamjoin.kernels.arrays import Ints

# Messages stay until the job deletes them.
LOG_CONFIG = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
# How long `receive` may wait for a message, and so how long stopping takes.
POLL_SECONDS = 0.2
_SECONDS_TO_STOP = 3
# A run that stops at the end of its input receives until a lull, or for this long.
_LONGEST_CATCH_UP_SECONDS = 10


class InboxSource(TopicSource):
    # Whether rows that it does not keep would be lost for good, so that its job must have a store.
    needs_store = True
    # For `peek` at a server that keeps no messages: how long to listen before reading the inbox.
    listen_seconds = 0.0

    def __init__(self, place: str, request: Request, clusters: Clusters) -> None:
        inbox = Topic(TEMPORARY, box_name("job", request.declared.name, INBOX))
        super().__init__(inbox, request, clusters)
        self.outage = Outage(place)
        self._job, self._live = "", True
        self._receiving: asyncio.Task[None] | None = None
        self._stopping = self._connected = self._has_connected = False

    def keep_in(self, brokers: str, job: str, *, live: bool) -> None:
        """Keep the inbox in the job's store, rather than in a temporary one.

        If the run is not `live`, it receives only the messages that are already waiting.
        """
        self.topic = Topic(brokers, box_name(job, self.origin.source, INBOX))
        self._job, self._live = job, live

    @property
    def is_kept(self) -> bool:
        return self.topic.brokers != TEMPORARY

    def identities(self) -> Collection[Hashable]:
        return ()

    def describe(self) -> str:
        return "an inbox"

    def topics(self, fetch: Fetch) -> pl.Series:
        return columns.repeated(None, len(fetch.positions), pl.String)

    def subjects(self, fetch: Fetch) -> Mapping[str, Ints]:
        return {}

    @abstractmethod
    async def connect(self) -> None: ...

    @abstractmethod
    async def receive(self) -> int:
        """`store` what comes within `POLL_SECONDS`. Returns how many messages that was."""

    @abstractmethod
    async def disconnect(self) -> None: ...

    async def open(self, stack: AsyncExitStack) -> None:
        await super().open(stack)
        cluster = self._cluster
        await cluster.create(self.topic.name, 1, LOG_CONFIG)
        self.limit = await cluster.batch_limit(self.topic.name)
        self._writer = await cluster.writer(None)
        stack.push_async_callback(self._writer.close)
        stack.push_async_callback(self.stop)
        if self.is_kept and (await cluster.group(self._job)).owners and self._live:
            # Another worker may be receiving, and there is room for only one.
            return
        try:
            await self._ensure_connected()
            deadline = time.monotonic() + (self.listen_seconds or _LONGEST_CATCH_UP_SECONDS)
            whole = not self._live or self._request.declared.is_table
            while (
                whole
                and (await self.receive() or self.listen_seconds)
                and time.monotonic() < deadline
            ):
                pass
        except UnavailableError as error:
            if not self._live or self._request.declared.is_table:
                raise RunError(f"cannot read {self.outage.place}: {error}") from None
            await self._drop()
        if self._live:
            self.start()
        else:
            await self._drop()

    async def _ensure_connected(self) -> None:
        try:
            if not self._connected:
                await self.connect()
        except RefusedError as error:
            if not self._has_connected:
                raise JobError(f"cannot read {self.outage.place}: {error}") from None
            raise
        self._connected = self._has_connected = True

    async def _drop(self) -> None:
        if self._connected:
            self._connected = False
            await self.disconnect()

    async def store(self, keys: Any, values: Any) -> None:
        """Append messages to the inbox. Returns once they are committed."""
        places = np.zeros(len(values), np.int64)
        packed = self._writer.pack(places, keys, values, min(self.limit, 1 << 20))
        await self._writer.send(self.topic.name, packed)
        await self._writer.flush()

    def start(self) -> None:
        if self._live and not self._receiving:
            self._stopping, self._receiving = False, asyncio.create_task(self._keep_receiving())

    async def stop(self) -> None:
        """Stop receiving: between batches if possible, so all that is stored is acknowledged."""
        if receiving := self._receiving:
            self._stopping, self._receiving = True, None
            await asyncio.wait([receiving], timeout=0 if self.outage.trouble else _SECONDS_TO_STOP)
            receiving.cancel()
            await asyncio.gather(receiving, return_exceptions=True)
        self.outage.trouble = None
        await self._drop()

    async def _keep_receiving(self) -> None:
        while not self._stopping and self.end is None:
            try:
                await self._ensure_connected()
                await self.receive()
                self.outage.end()
            except (UnavailableError, InterruptionError) as error:
                self.outage.begin(str(error))
                await self._drop()
                await self.outage.pause()
                if isinstance(error, InterruptionError):
                    await self._writer.close()
                    self._writer = await self._cluster.writer(None)

    def check(self) -> None:
        """Raise what has ended the receiver, if anything has."""
        if self._receiving and self._receiving.done():
            self._receiving.result()

    async def reader(self) -> Reader:
        return _InboxReader(await super().reader(), self)

    async def retractions(self) -> None:
        return None

    async def release(self, positions: Mapping[int, int]) -> None:
        # A table is read from its start whenever the job needs it anew.
        if 0 in positions and not self._request.declared.is_table:
            await self._cluster.delete_before(self.topic.name, 0, positions[0])


class _InboxReader:
    def __init__(self, reader: Reader, source: InboxSource) -> None:
        self._reader, self._source = reader, source

    async def fetch(self, wanted: Mapping[int, tuple[int, int]], wait: float) -> Fetch:
        self._source.check()
        fetch = await self._reader.fetch(wanted, wait)
        # While its server is down, an empty inbox does not show that the devices are silent.
        return replace(fetch, in_touch_since=fetch.at) if self._source.outage.trouble else fetch

    async def close(self) -> None:
        await self._reader.close()
