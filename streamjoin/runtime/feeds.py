"""What a task reads: its share of each input, and the rows that other tasks send it."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from streamjoin.connectors.base import NO_STOP, Extent, Fetch, Reader
from streamjoin.connectors.locations import TEMPORARY
from streamjoin.data.batch import OFFSET_BITS
from streamjoin.kernels.arrays import Flags, Ints
from streamjoin.plan.nodes import Node
from streamjoin.plan.plan import Plan
from streamjoin.runtime import exchange
from streamjoin.runtime.binding import Input, Until
from streamjoin.runtime.decoder import Arrival, Decoder
from streamjoin.runtime.exchange import Received
from streamjoin.runtime.graph import Emitted, Graph, Rejected
from streamjoin.runtime.journal import Json
from streamjoin.runtime.progress import Handover, Partition, Partitions
from streamjoin.runtime.store import Store
from streamjoin.windows.durations import END, START, nanoseconds

_Decoded = TypeVar("_Decoded", Arrival, Received)


class Feed(Partitions, Generic[_Decoded]):
    # What its positions and steps are stored under.
    name: str
    unbounded = True
    # Whether partitions may be added to it while the task runs.
    grows = False

    @abstractmethod
    def owns(self, number: int) -> bool: ...

    def stop_of(self, number: int) -> int:
        return NO_STOP

    def place(self, number: int, partition: Partition) -> None:
        """Read the partition from there, if it is this task's."""
        if self.owns(number):
            partition.stop = self.stop_of(number)
            self.partitions[number] = partition

    def checkpoint(self) -> Json:
        return {str(number): each.stored() for number, each in self.partitions.items()}

    def resume(self, checkpoint: Json) -> None:
        for number, stored in checkpoint.items():
            self.place(int(number), Partition.of(stored))

    @abstractmethod
    async def extents(self) -> Mapping[int, Extent]: ...

    @abstractmethod
    async def reader(self) -> Reader: ...

    @abstractmethod
    def decode(self, fetch: Fetch) -> _Decoded:
        """Turn a fetch into rows. Safe on any thread."""

    @abstractmethod
    def admit(self, arrival: _Decoded, watermark: int) -> None:
        """Move the partitions on, when the job is at that watermark."""

    @abstractmethod
    def deliver(self, arrival: _Decoded, graph: Graph) -> Iterator[Emitted]: ...


AnyFeed = Feed[Any]


class InputFeed(Feed[Arrival]):
    def __init__(
        self,
        name: str,
        node: Node,
        bound: Input,
        decoder: Decoder,
        plan: Plan,
        until: Until,
        share: range,
        *,
        reports: bool,
    ) -> None:
        """It reads the partitions in `share`. Only one task `reports` the rows of a table."""
        source = bound.source
        timed = bool(bound.request.declared.time) and not bound.is_table
        lateness = plan.lateness_of(node) if source.unbounded else 0
        super().__init__(lateness if timed else None)
        self._idle = nanoseconds(plan.idle, "idle")
        self.name, self.node, self.input, self.source = name, node, bound, source
        self.decoder, self.share, self.reports = decoder, share, reports
        self.unbounded, self.grows = source.unbounded, source.unbounded and until is Until.STOPPED
        # The clock when it last had messages, whatever became of them.
        self.heard_at = START
        # Since when it has been read without a break, such as an outage.
        self.in_touch_since = START

    def owns(self, number: int) -> bool:
        return number in self.share

    def stop_of(self, number: int) -> int:
        splits = self.source.splits
        return NO_STOP if self.grows else splits[number].stable_end if number in splits else 0

    def place(self, number: int, partition: Partition) -> None:
        super().place(number, partition)
        if not self.unbounded and partition.finished:
            partition.time = END

    def resume(self, checkpoint: Json) -> None:
        for number, extent in self.source.splits.items():
            self.place(number, Partition(extent.first))
        super().resume(checkpoint)
        for partition in self.partitions.values():
            if partition.spoke_at is None:
                partition.spoke_at = self.source.discovered_at

    @property
    def loading(self) -> bool:
        """Whether it is a table that has not yet reached where it ended when the run began."""
        return self.input.is_table and any(
            self.partitions[number].position < extent.stable_end
            for number, extent in self.source.splits.items()
        )

    @property
    def is_closed(self) -> bool:
        """Whether its live source has ended, and ends its rows. A stored job's may go on later."""
        topic = self.source.topic
        return self.source.end is not None and bool(topic and topic.brokers == TEMPORARY)

    @property
    def reloaded(self) -> bool:
        """Whether it is a table that is read again at each start.

        A file may change, so it cannot be replayed.
        """
        return self.input.is_table and not self.unbounded

    async def extents(self) -> Mapping[int, Extent]:
        return await self.source.extents()

    async def reader(self) -> Reader:
        return await self.source.reader()

    def decode(self, fetch: Fetch) -> Arrival:
        arrival = self.decoder.decode(fetch)
        overlapping = {
            number: handover
            for number, mark in fetch.marks.items()
            if (handover := self.partitions[number].handover) and mark.start < handover.end
        }
        return _without_overlap(arrival, overlapping) if overlapping and self.unbounded else arrival

    def admit(self, arrival: Arrival, watermark: int) -> None:
        fetch = arrival.fetch
        if self.unbounded:
            self.heard_at = fetch.at if len(fetch.positions) else self.heard_at
            self.in_touch_since = fetch.in_touch_since
            self.update(fetch, self.follow(fetch, arrival.sightings, self._idle, watermark))
            if self.is_closed and self.partitions[0].position == self.source.end:
                self.partitions[0].stop = self.partitions[0].position
        else:
            watermark = watermark if self.lateness is not None else START
            floor = self.source.floor(fetch, arrival.columns, arrival.sightings.times, watermark)
            self.update(fetch, fetch.marks)
            for number, mark in fetch.marks.items():
                self.reach(self.partitions[number], floor, arrival.rows)
                if mark.next >= mark.end:
                    self.partitions[number].stop = mark.next
        self._grow(fetch)

    def _grow(self, fetch: Fetch) -> None:
        for number in range(fetch.partitions) if self.grows else ():
            if number not in self.partitions:
                self.place(number, Partition(0))

    def deliver(self, arrival: Arrival, graph: Graph) -> Iterator[Emitted]:
        for rejects in arrival.rejects if self.reports else ():
            yield Rejected(graph.names[self.node], rejects)
        if (check := graph.column_checks.get(self.node)) and check.missing:
            # Its batches have only the columns that are used, and a mistake is told with all.
            check.see([*self.source.columns, *arrival.columns], (), 0)
        for batch in arrival.batches:
            yield from graph.push(self.node, batch)


def _without_overlap(arrival: Arrival, handovers: Mapping[int, Handover]) -> Arrival:
    """Skip the rows that a backfill's files stand for."""
    ends = np.zeros(max(arrival.fetch.marks) + 1, np.int64)
    ends[list(handovers)] = [each.end for each in handovers.values()]
    last = max(each.time for each in handovers.values())

    def overlap(positions: Ints, times: Ints) -> Flags:
        partitions, offsets = np.divmod(positions, 1 << OFFSET_BITS)
        return (offsets < ends[partitions]) & (times <= last)

    count = int(overlap(arrival.sightings.positions, arrival.sightings.times).sum())
    batches = (b.take(np.flatnonzero(~overlap(b.order[:, 0], b.time))) for b in arrival.batches)
    return replace(arrival, batches=batches, rows=arrival.rows - count, overlap=count)


class ExchangeFeed(Feed[Received]):
    name = "exchange"

    def __init__(self, store: Store, task: int) -> None:
        super().__init__(None)
        self._store, self._task = store, task

    def owns(self, number: int) -> bool:
        return number == self._task

    async def extents(self) -> Mapping[int, Extent]:
        return await self._store.exchange_extents()

    async def reader(self) -> Reader:
        return await self._store.exchange_reader()

    def decode(self, fetch: Fetch) -> Received:
        return exchange.unpack(fetch)

    def admit(self, arrival: Received, watermark: int) -> None:
        self.update(arrival.fetch)

    def deliver(self, arrival: Received, graph: Graph) -> Iterator[Emitted]:
        for edge, batch in arrival.batches:
            yield from graph.receive(edge, batch)
