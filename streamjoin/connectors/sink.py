"""Where results go.

`encode` may run on any thread, several at once, and `write` runs in order. Each of a task's
commits has two phases: every sink is told to `prepare`, then the checkpoint is committed, and then
every sink is told to `commit`. A sink that is closed before that shows as little as it can.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from contextlib import AsyncExitStack
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from streamjoin.connectors.base import Writer
from streamjoin.connectors.locations import Topic
from streamjoin.connectors.retractions import marked
from streamjoin.data.batch import Rejects
from streamjoin.kernels.arrays import Ints


@dataclass(frozen=True)
class Encoded:
    content: Any
    # Rows that the sink cannot take. Writing may add to them.
    rejects: list[Rejects] = field(default_factory=list)


class Sink(ABC):
    # Whether its rows stay invisible until the input has ended, so that it can `discard` them all;
    # and whether it needs the input to end within this run, as a Parquet file does.
    discardable = False
    needs_end = False
    # Whether it writes times as text, which needs their offsets.
    as_text = False
    on_terminal = False
    # Whether it can take no retractions even from a live job, so that rows must wait until final.
    final_only = False
    # Its topic, if it has one. What it writes is then part of the task's transaction.
    topic: Topic | None = None
    partitions = 1
    # Whether another topic takes retractions of its messages.
    retracts = False

    def identity(self) -> Hashable:
        """As in `Source.identities`. None if it can clash with nothing."""
        return None

    def rejects_place(self) -> object:
        """Where rejects go by default, if there is a place beside this one."""
        return None

    async def open(self, stack: AsyncExitStack, partitions: int | None) -> None:  # noqa: B027
        """Fail if it cannot be written. A place that has to be made gets so many partitions."""

    def within(self, transaction: Writer | None) -> "Sink":
        """The sink for one task, whose messages go in that task's `transaction`."""
        return self

    def among(self, partitions: int | None) -> "Sink":
        """A copy that uses only the first so many partitions, as when the topic had no more."""
        if partitions is None or partitions >= self.partitions:
            return self
        own = copy(self)
        own.partitions = partitions
        return own

    @abstractmethod
    def encode(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded: ...

    def encode_placed(self, rows: pl.DataFrame, keys: pl.Series | None, places: Ints) -> Encoded:
        """As `encode`, with each row's partition given rather than chosen by its key."""
        return self.encode(rows, keys)

    def encode_retractions(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded:
        """Encode rows with `_retracted`.

        A topic's retractions need no mark: they have their own topic.
        """
        return self.encode(rows if self.topic else marked(rows), keys)

    @abstractmethod
    async def write(self, content: Any) -> None: ...

    async def prepare(self, *, ended: bool) -> None:  # noqa: B027
        """Do all that can fail. If the input has `ended`, nothing more will be written."""

    async def commit(self) -> None:  # noqa: B027
        """Show what was prepared."""

    def discard(self) -> None:  # noqa: B027
        """If it is `discardable`: forget all that was written."""


class NullSink(Sink):
    """For an output that only listeners read."""

    def encode(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded:
        return Encoded(None)

    async def write(self, content: Any) -> None:
        pass
