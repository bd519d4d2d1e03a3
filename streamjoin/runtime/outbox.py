"""The topic of the job's store in which an output's rows wait for their destination.

Partition 0 has the rows, as Arrow files, in the order in which all tasks committed them; a
message's key says what it holds. Partition 1 has the delivery's latest note.
"""

import json
import time
from collections.abc import Hashable
from contextlib import AsyncExitStack
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import polars as pl

from streamjoin.connectors.base import Cluster, LostInputError, Message, Writer, send_each
from streamjoin.connectors.destination import Destination, Layout
from streamjoin.connectors.inbox import LOG_CONFIG
from streamjoin.connectors.locations import LOCAL, TEMPORARY, Topic
from streamjoin.connectors.sink import Encoded, Sink
from streamjoin.connectors.topics import Clusters
from streamjoin.data import columns
from streamjoin.runtime import journal, parts

ROWS, NOTES = 0, 1
_ROWS_A_MESSAGE, _LONGEST_PART = 65_536, 8 << 20


class Entry(NamedTuple):
    offset: int
    retracts: bool
    rows: int
    # When it was written, in epoch seconds.
    at: float
    content: bytes

    @staticmethod
    def of(message: Message) -> "Entry":
        assert message.key and message.value
        kind, rows, at = message.key.split()
        return Entry(message.offset, kind != b"rows", int(rows), int(at) / 1_000, message.value)


@dataclass(frozen=True)
class Note:
    # Tells this outbox from an earlier one of its name, whose positions a destination may have.
    log: str
    # All before it has been delivered.
    position: int = 0
    rejected: int = 0
    # For `streamjoin status`.
    place: str = ""
    trouble: str | None = None


async def read_note(cluster: Cluster, topic: str) -> Note | None:
    messages = await journal.read(cluster, topic, NOTES, wait=False)
    return Note(**json.loads(messages[-1].value or "")) if messages else None


async def write_note(writer: Writer, topic: str, note: Note) -> int:
    """Returns its offset."""
    await writer.flush()
    await send_each(writer, topic, [(NOTES, "note", json.dumps(vars(note)).encode())])
    return (await writer.flush())[topic, NOTES]


async def backlog(cluster: Cluster, topic: str) -> dict[str, Any] | None:
    """How far the destination is behind, as last noted. None if there is no such outbox."""
    if not (note := await read_note(cluster, topic)):
        return None
    try:
        messages = await journal.read(cluster, topic, ROWS, wait=False)
    except LostInputError:
        # They have just been delivered.
        messages = []
    waiting = [Entry.of(each) for each in messages if each.offset >= note.position]
    return {
        "place": note.place,
        "waiting": sum(entry.rows for entry in waiting),
        "lag_seconds": max(time.time() - waiting[0].at, 0) if waiting else 0,
        "rejected": note.rejected,
        "trouble": note.trouble,
    }


async def discard(cluster: Cluster, topic: str) -> None:
    await cluster.delete_before(topic, ROWS, (await cluster.extents(topic))[ROWS].stable_end)


class Courier(Protocol):
    async def room(self) -> None: ...

    async def finish(self) -> None: ...


class Outbox(Sink):
    # Set by the binding, which knows where the job's store is.
    log: Topic
    # Set once the run is open.
    courier: Courier
    _writer: Writer

    def __init__(self, destination: Destination, layout: Layout, clusters: Clusters) -> None:
        self.destination, self.layout, self._clusters = destination, layout, clusters
        self.as_text, self.final_only = destination.as_text, destination.final_only
        self._columns: set[str] = set()

    def __str__(self) -> str:
        return str(self.destination)

    def identity(self) -> Hashable:
        return self.destination.identity()

    @property
    def is_kept(self) -> bool:
        return self.log.brokers != TEMPORARY

    async def open(self, stack: AsyncExitStack, partitions: int | None) -> None:
        self.cluster = await self._clusters.open(self.log.brokers, stack)
        await self.cluster.create(self.log.name, 2, LOG_CONFIG)
        if not self.is_kept:
            self._writer = await self.cluster.writer(None)

    def within(self, transaction: Writer | None) -> Self:
        if not self.is_kept:
            return self
        assert transaction
        own = copy(self)
        own._writer = transaction
        return own

    def encode(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded:
        # No rows still tell the columns of a table that is to be made.
        if not len(rows) and (self.is_kept or {*rows.columns} <= self._columns):
            return Encoded([])
        self._columns.update(() if len(rows) else rows.columns)
        return self._encoded("rows", rows)

    def encode_retractions(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded:
        return self._encoded("retractions", rows) if len(rows) else Encoded([])

    def _encoded(self, kind: str, rows: pl.DataFrame) -> Encoded:
        is_near, messages = self.log.brokers in (LOCAL, TEMPORARY), []
        for some in rows.iter_slices(_ROWS_A_MESSAGE) if len(rows) else [rows]:
            packed = columns.detached(some).write_ipc(
                None, compression="uncompressed" if is_near else "lz4"
            )
            key = f"{kind} {len(some)} {time.time_ns() // 1_000_000}"
            messages.append((ROWS, key, packed.getvalue()))
        return Encoded(messages)

    async def write(self, content: Any) -> None:
        if content:
            await parts.send(self.cluster, self._writer, self.log.name, content, _LONGEST_PART)

    async def prepare(self, *, ended: bool) -> None:
        if ended and not self.is_kept:
            # Now, while the rows that it rejects still have a place to go.
            await self.courier.finish()

    async def commit(self) -> None:
        """The job waits here, where it has no transaction open."""
        await self.courier.room()
