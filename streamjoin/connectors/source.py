"""Where rows come from.

A source is a set of numbered splits, each read in order by position: a topic's partitions by
offset, or an input's files by chunk. The runtime stores positions and hands them back, and the
same positions always give the same rows.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import datetime

import polars as pl

from streamjoin.connectors.base import Cluster, Extent, Fetch, Reader
from streamjoin.connectors.locations import Topic
from streamjoin.connectors.retractions import Rows
from streamjoin.data.batch import Origin
from streamjoin.data.keys import KeyText
from streamjoin.formats import missing, times
from streamjoin.formats.chunks import Chunk
from streamjoin.formats.decoded import Decoded
from streamjoin.formats.json import json_rows
from streamjoin.formats.source import Reading
from streamjoin.formats.source import Source as Declaration
from streamjoin.kernels.arrays import Ints
from streamjoin.plan.bounds import Bound
from streamjoin.plan.schema import Demand
from streamjoin.windows.durations import START


@dataclass(frozen=True)
class Request:
    """What a job asks of one input."""

    declared: Declaration
    reading: Reading
    demand: Demand
    timezone: str
    key_text: KeyText
    # For a source that can leave rows unread: `--from`, if it is a time, and the job's filters.
    start: str | datetime | None = None
    bounds: Sequence[Bound] = ()

    @property
    def needed(self) -> list[str]:
        """The columns without which a row is rejected."""
        return [*self.declared.key, *self.declared.time]

    @property
    def devices_by_message_key(self) -> bool:
        """A stream's devices are told apart by its key, or without one by their messages' keys."""
        return bool(self.declared.time) and not self.declared.key

    def decoded(self, chunk: Chunk) -> Decoded:
        readings, words = self.declared.readings, self.reading.missing
        decoded = chunk.decode(None if readings else self.reading.only)
        decoded = json_rows.spread(decoded, readings) if readings else decoded
        return missing.nulled(decoded, words, self.reading.texts) if words else decoded

    def times(self, rows: pl.DataFrame) -> times.Times:
        declared = self.declared
        parts = [json_rows.column(rows, name) for name in declared.time]
        column = times.joined(parts, declared.time_format)
        return times.read(column, self.timezone, declared.time_unit, declared.time_format)


class Source(ABC):
    origin: Origin
    # Whether rows may still be added. If so its splits are logs, whose later rows update a table.
    unbounded: bool
    # Its topic, if it has one, for lag tools and `streamjoin status`.
    topic: Topic | None = None
    # The columns that the job names of what a message has besides its value, such as `_key`.
    metadata: Collection[str] = ()
    # Each split's positions when the run began.
    splits: Mapping[int, Extent] = {}
    # The clock at that moment, if it is unbounded.
    discovered_at = 0
    # Its columns, if it knows them before its rows; and the key and time columns found.
    columns: Sequence[str] = ()
    found: Collection[str] = ()
    # Of a bounded source that did not guess: the time of its latest row.
    latest = START
    # Whether it may still raise RestartError.
    provisional = False
    # Of an unbounded source that has been closed, as a pipe can be: where its one split ends.
    end: int | None = None

    @abstractmethod
    def identities(self) -> Collection[Hashable]:
        """Identities of the files or topics that it reads, which the run must not write to."""

    @abstractmethod
    def describe(self) -> str:
        """The input's name in the job's record, such as `topic readings`.

        Positions are valid only there.
        """

    def address(self) -> str | None:
        """An identity of bounded input that is the same when the same files are run again."""
        return None

    def belongs_to(self, job: str, home: Cluster | None, written: Sequence[Topic]) -> None:  # noqa: B027
        """Before `discover`, tell it its job's name, store (if any) and output topics."""

    @abstractmethod
    async def open(self, stack: AsyncExitStack) -> None:
        """Fail if it cannot be read. What it holds open goes on the stack."""

    @abstractmethod
    async def discover(self, *, may_restart: bool) -> None:
        """Find `splits`. If the run `may_restart`, it may guess, and is asked again if wrong."""

    async def extents(self) -> Mapping[int, Extent]:
        """Each split's positions now."""
        return self.splits

    async def positions_at(self, time: int) -> dict[int, int]:
        """Where a new job starts if it wants only what was written from that time on."""
        return {number: extent.first for number, extent in self.splits.items()}

    def length(self) -> int:
        """About how many positions there are to read."""
        return sum(extent.stable_end for extent in self.splits.values())

    def size(self) -> float:
        """About how many bytes a bounded source has, or infinity if it cannot tell."""
        return math.inf

    @abstractmethod
    async def reader(self) -> Reader: ...

    async def release(self, positions: Mapping[int, int]) -> None:  # noqa: B027
        """The job will never again read what is before these."""

    async def retractions(self) -> "Source | None":
        """After `discover`: the discovered source of its retractions topic, if there is one."""
        return None

    async def retraction_reader(self, rows: Rows) -> Reader:
        """The reader of a source that `retractions` returned."""
        raise NotImplementedError

    @abstractmethod
    def chunk(self, fetch: Fetch) -> Chunk | None:
        """The messages that one of its readers fetched, if there are any. Safe on any thread."""

    async def resolve(self, fetch: Fetch) -> None:  # noqa: B027
        """Look up the schemas of messages that come from a checkpoint rather than from a reader."""

    def keys(self, fetch: Fetch) -> pl.Series:
        """The key of each of a table's messages.

        A message replaces the earlier one with its key.
        """
        return pl.Series(fetch.keys)

    def extras(self, fetch: Fetch) -> list[pl.Series]:
        """Its `metadata` columns, with a value for each message."""
        return []

    def partitions_of(self, splits: Iterable[int]) -> Mapping[int, tuple[str, int]]:
        """The topic and partition of each of these splits that has one."""
        return {number: (self.topic.name, number) for number in splits} if self.topic else {}

    def floor(self, fetch: Fetch, columns: Collection[str], times: Ints, watermark: int) -> int:
        """A watermark for bounded input: no row after this fetch is earlier.

        `columns` and `times` are the fetch's, and `watermark` is the job's.
        """
        return START
