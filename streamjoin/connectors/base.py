"""The one interface through which the runtime reads and writes.

A reader keeps no position: every fetch says which offsets it wants. So making an input wait is
leaving it out, and repeating a step after a crash is asking for the same offsets again.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import polars as pl
import pyarrow as pa

from streamjoin.data.batch import OFFSET_BITS, Rejects
from streamjoin.errors import JobError, RunError
from streamjoin.kernels.arrays import Flags, Ints

NO_STOP = 1 << OFFSET_BITS
# By partition: the name and the value of a header that all its messages get.
Headers = Mapping[int, tuple[str, bytes]]


class InterruptionError(Exception):
    """The cluster did not take a write. The work since the last commit must be done again."""


class FencedError(InterruptionError):
    """Another writer has taken this one's name."""


class TransactionTimeoutError(FencedError):
    """The cluster aborted a transaction that took too long, and fenced its writer."""


class LostInputError(RunError):
    def __init__(self, topic: str, partition: int, offset: int) -> None:
        super().__init__(
            f"{topic} no longer has offset {offset} of partition {partition}, which the job needs: "
            "retention removed it, or the topic was made anew. "
            "`streamjoin reset` starts the job over"
        )


class TruncatedInputError(RunError):
    def __init__(self, topic: str, partition: int, cut: int, offset: int) -> None:
        super().__init__(
            f"partition {partition} of {topic} was cut back to offset {cut} after the job had read "
            f"up to {offset}, as by an unclean leader election or a restored backup, so its "
            "offsets now mean other messages. `streamjoin reset` starts the job over"
        )


class ForeignGroupError(JobError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"another application uses the consumer group {name}, and the job would overwrite "
            "its offsets: give the job another --name"
        )


class Group(NamedTuple):
    """The consumer group of a job's name."""

    # The worker that each task is given to.
    owners: Mapping[int, str] = {}
    # Whether its members are another application's.
    has_strangers: bool = False
    # The topics whose committed offsets have the metadata `streamjoin`, and those whose do not.
    signed: frozenset[str] = frozenset()
    unsigned: frozenset[str] = frozenset()


class Bookmark(NamedTuple):
    """An offset to go on from, and the leader epoch of the message before it."""

    offset: int
    epoch: int


class Extent(NamedTuple):
    first: int
    # Offsets from here on belong to open transactions, or come after them.
    stable_end: int
    end: int


class Mark(NamedTuple):
    """A fetch covered a partition from `start` up to `next`, when the partition ended at `end`."""

    start: int
    next: int
    end: int


@dataclass(frozen=True)
class Fetch:
    marks: Mapping[int, Mark]
    # Messages (an Arrow array of bytes, null for a tombstone), or rows from a file of columns.
    content: Any = field(default_factory=lambda: pa.nulls(0, pa.large_binary()))
    # For each of them: partition << OFFSET_BITS | offset or line. A partition's are together.
    positions: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    # Of messages on topics: their times in milliseconds (negative if none), and their keys.
    timestamps: Ints | None = None
    keys: Any = None
    # The clock, and since when the reader has been in touch with the partitions without a break.
    at: int = 0
    in_touch_since: int = 0
    # How many partitions the topic has now.
    partitions: int = 1
    # Parts of a file that are no rows.
    rejects: Sequence[Rejects] = ()
    # For each partition that moved on: the leader epoch of its last message.
    epochs: Mapping[int, int] = field(default_factory=dict)
    # If they were asked for: each message's headers, as `header_bytes` writes them.
    headers: Any = None
    # Whether its messages are JSON whatever the input's format, as format 1 stored a table's.
    is_json: bool = False

    def only(self, flags: Flags) -> Self:
        """With just these of its messages. Its marks stay, so the others count as read."""
        return replace(
            self,
            content=self.content.filter(flags),
            positions=self.positions[flags],
            timestamps=None if self.timestamps is None else self.timestamps[flags],
            keys=None if self.keys is None else self.keys.filter(flags),
            headers=None if self.headers is None else self.headers.filter(flags),
        )


class Reader(Protocol):
    async def fetch(self, wanted: Mapping[int, tuple[int, int]], wait: float) -> Fetch:
        """Committed messages from the start of each partition's (start, stop).

        Waits up to `wait` seconds for there to be any. A partition may be left out.
        """

    async def close(self) -> None: ...


class Writer(Protocol):
    """Its messages appear at `commit`, all or none. One made without a name has no transactions."""

    # How long after its first message a transaction is given up.
    transaction_seconds: int

    def pack(
        self, partitions: Ints, keys: Any, values: Any, limit: int, headers: Headers = {}
    ) -> list[Any]:
        """Messages as batches of at most `limit` bytes, for `send`. Safe on any thread.

        `values`, and `keys` if there are any, are Polars or Arrow columns of text or bytes.
        """

    async def send(self, topic: str, packed: list[Any]) -> None: ...

    async def flush(self) -> dict[tuple[str, int], int]:
        """Wait for what was sent. Returns the first offset that it took in each partition."""

    async def commit(
        self, group: str = "", offsets: Mapping[tuple[str, int], int] = {}
    ) -> None: ...

    async def close(self) -> None:
        """Give up what is not committed."""


class Membership(Protocol):
    """A worker's place among those of its job."""

    # The tasks that it should run. `changed` is set whenever they are assigned.
    tasks: set[int]
    changed: asyncio.Event

    def resign(self, task: int) -> None:
        """Give up a task that another worker seems to have, and ask who should."""

    async def failure(self) -> None:
        """Never returns. Raises when the membership is lost for good."""

    async def report(self, offsets: Mapping[tuple[str, int], int]) -> None:
        """Commit offsets for lag tools, where there is no transaction to carry them."""


class Cluster(Protocol):
    def now(self) -> int: ...

    def outage(self) -> tuple[float, str] | None:
        """For how many seconds we have been waiting for the cluster, and why."""

    async def extents(self, topic: str) -> dict[int, Extent]:
        """Each partition's offsets; nothing if there is no such topic."""

    async def partition_counts(self) -> dict[str, int]:
        """Of every topic that we may see."""

    async def offsets_at(self, topic: str, time: int) -> dict[int, int]:
        """Each partition's first offset whose message is stamped at or after the time."""

    async def create(
        self, topic: str, partitions: int | None = None, config: Mapping[str, str] = {}
    ) -> int:
        """Make the topic if it is missing. Returns its number of partitions."""

    async def grow(self, topic: str, partitions: int) -> None: ...

    async def topic_id(self, topic: str) -> str:
        """The id that changes when a topic is deleted and made again.

        Empty if the cluster has none.
        """

    async def confirm(self, topic: str, bookmarks: Mapping[int, Bookmark]) -> None:
        """Raise if a log was cut back behind its bookmark. Readers made later check the same."""

    async def config(self, topic: str) -> dict[str, str]:
        """The topic's settings; empty if we may not read them."""

    async def configure(self, topic: str, config: Mapping[str, str]) -> None: ...

    async def group(self, name: str) -> Group: ...

    async def batch_limit(self, topic: str) -> int:
        """The most bytes that the topic takes in one batch."""

    async def delete_before(self, topic: str, partition: int, offset: int) -> None: ...

    async def reader(self, topic: str, *, keys: bool = False, headers: bool = False) -> Reader: ...

    async def writer(self, name: str | None, seconds: int | None = None) -> Writer:
        """A writer. With a name (a transactional id), it fences the last one and aborts its
        transaction.

        `seconds` is how long its own transactions may take, if longer than usual.
        """

    def membership(
        self, group: str, topic: str, parallelism: int, worker: str, version: str
    ) -> AbstractAsyncContextManager[Membership]: ...


class Message(NamedTuple):
    offset: int
    key: bytes | None
    value: bytes | None


def messages_of(fetch: Fetch) -> list[Message]:
    offsets, values = (fetch.positions % NO_STOP).tolist(), fetch.content.to_pylist()
    keys = [None] * len(values) if fetch.keys is None else fetch.keys.to_pylist()
    return list(map(Message, offsets, keys, values))


async def read_range(reader: Reader, partition: int, start: int, stop: int) -> list[Message]:
    messages: list[Message] = []
    while start < stop:
        fetch = await reader.fetch({partition: (start, stop)}, 0.05)
        start = fetch.marks[partition].next if partition in fetch.marks else start
        messages += messages_of(fetch)
    return messages


async def send_each(
    writer: Writer, topic: str, messages: Sequence[tuple[int, str, bytes]], limit: int = 1 << 19
) -> None:
    """Send a few (partition, key, value) messages."""
    partitions, keys, values = zip(*messages, strict=True)
    contents = pa.array(values, pa.large_binary())
    packed = writer.pack(np.array(partitions), pl.Series(keys), contents, limit)
    await writer.send(topic, packed)
