"""One task's segments, in its partition of the job's segment topic.

- They are written outside any transaction, once each, and count only when a committed snapshot
  lists them. So a write that is cut short, or is a fenced worker's, is only garbage.
- Garbage goes in two ways. What a committed snapshot no longer lists gets tombstones, and the log
  is deleted up to the first segment that it does list. A segment that keeps much garbage from
  being deleted is written anew.
"""

import asyncio
import secrets
import threading
from collections.abc import Collection, Iterable
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from streamjoin.connectors.base import Cluster, LostInputError, Reader, Writer, read_range
from streamjoin.runtime import parts
from streamjoin.runtime.claim import settle_config
from streamjoin.runtime.journal import STATE_TOPIC_CONFIG, segment_topic
from streamjoin.state.lazy import LazySegment, Outline
from streamjoin.state.segment import Segment
from streamjoin.state.store import StateStore

# In messages: how much garbage is not worth writing a segment anew.
_SLACK = 64


class Location(NamedTuple):
    key: str
    offset: int
    messages: int

    @property
    def end(self) -> int:
        return self.offset + self.messages


class SegmentLog:
    def __init__(self, cluster: Cluster, job: str, task: int, tasks: int) -> None:
        self._tasks = tasks
        self._cluster, self._topic, self._partition = cluster, segment_topic(job), task
        self._locations: WeakKeyDictionary[Segment, Location] = WeakKeyDictionary()
        # All that it has read or written, and not yet released.
        self.known: set[Location] = set()
        # Most jobs never need the topic, so it is made with the first write.
        self._writer: Writer | None = None
        self._reader: Reader | None = None
        self._writing = asyncio.Lock()

    async def _opened(self) -> Writer:
        if not self._writer:
            await self._cluster.create(self._topic, self._tasks, STATE_TOPIC_CONFIG)
            await settle_config(self._cluster, self._topic, STATE_TOPIC_CONFIG)
            await self._cluster.grow(self._topic, self._tasks)
            self._writer = await self._cluster.writer(None)
        return self._writer

    async def write(self, content: bytes) -> Location:
        key = secrets.token_hex(8)
        async with self._writing:
            writer, message = await self._opened(), (self._partition, key, content)
            count = await parts.send(self._cluster, writer, self._topic, [message])
            location = Location(key, (await writer.flush())[self._topic, self._partition], count)
        self.known.add(location)
        return location

    async def read(self, location: Location) -> bytes:
        self._reader = self._reader or await self._cluster.reader(self._topic, keys=True)
        extent = (await self._cluster.extents(self._topic)).get(self._partition)
        messages, start = [], location.offset
        # Another writer's messages may lie among its own.
        while extent and start < extent.end:
            stop = min(start + location.messages, extent.end)
            messages += await read_range(self._reader, self._partition, start, stop)
            for _, key, value in parts.Joiner(messages).messages():
                if key == location.key.encode() and value is not None:
                    self.known.add(location)
                    return value
            start = stop
        raise LostInputError(self._topic, self._partition, location.offset)

    def __contains__(self, segment: Segment) -> bool:
        return segment in self._locations

    def remember(self, segment: Segment, location: Location) -> None:
        self._locations[segment] = location

    async def store(self, segments: Collection[Segment]) -> list[Location]:
        """Write those of the segments that are new, and return the locations of all."""
        stored = [(self._locations[each], each) for each in segments if each in self._locations]
        end = max((each.end for each in self.known), default=0)
        live = sum(location.messages for location, _ in stored)
        oldest = end - 3 * live - _SLACK
        for location, segment in stored:
            if location.offset < oldest:
                del self._locations[segment]
        for segment in segments:
            if segment not in self._locations:
                content = await asyncio.to_thread(segment.encoded)
                self._locations[segment] = await self.write(content)
                segment.release_pages()
        return [self._locations[segment] for segment in segments]

    async def unload(self, stores: Collection[StateStore]) -> None:
        """Free the disk of what has spilled. A thread that reads it again waits for the log."""
        loop, segments = asyncio.get_running_loop(), [s for own in stores for s in own.segments()]
        if any(each.is_spilled and each not in self for each in segments):
            await self.store(segments)

        own_thread = threading.get_ident()

        def read(location: Location) -> bytes:
            assert threading.get_ident() != own_thread, "the event loop would wait for itself"
            return asyncio.run_coroutine_threadsafe(self.read(location), loop).result()

        for table in (each for own in stores for each in own.tables.values()):
            for run in table.runs:
                for at, held in enumerate(run):
                    if held.is_spilled:
                        location, folder = self._locations[held], table.budget.folder
                        reading = partial(read, location)
                        run[at] = LazySegment(reading, Outline.of(held), folder, held.deletions())
                        self.remember(run[at], location)

    async def release(self, obsolete: Collection[Location], kept: Iterable[Location]) -> None:
        """Delete `obsolete` segments, once a snapshot that lists just the `kept` is committed."""
        if not obsolete:
            return
        async with self._writing:
            writer, sent = await self._opened(), {each.key: each.messages for each in obsolete}
            await parts.delete(writer, self._topic, self._partition, sent)
            await writer.flush()
        first = min((each.offset for each in kept), default=max(each.end for each in obsolete))
        await self._cluster.delete_before(self._topic, self._partition, first)
        self.known -= set(obsolete)

    async def close(self) -> None:
        for opened in (self._writer, self._reader):
            if opened:
                await opened.close()
