"""A place outside the job's store that results are delivered to, once the store has them.

One agent calls `open`, then `write` and `commit` by turns, then `close`. Any of them may raise
UnavailableError: the agent then closes it, and opens it again.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import polars as pl

from streamjoin.data import json_objects
from streamjoin.data.batch import Rejects
from streamjoin.kernels.arrays import Flags
from streamjoin.plan.schema import TimeSpelling


@dataclass(frozen=True)
class Layout:
    """What the plan knows of an output's rows."""

    key: tuple[str, ...] = ()
    times: Mapping[str, TimeSpelling] = field(default_factory=dict)
    timezone: str = "UTC"

    @property
    def time(self) -> str | None:
        """The column that dates a row."""
        return "window_start" if "window_start" in self.times else next(iter(self.times), None)


class Destination(ABC):
    # Whether its rows become visible only at `commit`, together with the position. If not, the
    # position is kept in the job's store, and a crash may repeat a batch.
    transactional = True
    # The least time between two commits of a job that goes on.
    commit_seconds = 0.0
    # Whether it can take no retractions, so that rows must wait until they are final.
    final_only = False
    # As in `Sink`.
    as_text = False

    @abstractmethod
    def __str__(self) -> str:
        """Its address for logs and errors, without any password."""

    def describe(self) -> str:
        """Its name in the job's record. That leaves out the server, whose address may change."""
        return str(self)

    def identity(self) -> Hashable:
        """As in `Source.identities`."""
        return None

    @abstractmethod
    async def open(self, layout: Layout, log: str) -> int | None:
        """Returns the position that was last committed from the log of this name, if any."""

    @abstractmethod
    async def write(self, rows: pl.DataFrame, *, retracts: bool) -> list[Rejects]:
        """Returns the rows that it cannot take. A retraction that meets no row is passed over."""

    async def commit(self, position: int) -> None:  # noqa: B027
        """Must fail if the position is no longer the one that `open` or the last commit left."""

    async def forget(self) -> None:  # noqa: B027
        """Delete the stored position of a temporary outbox, once all its rows are delivered."""

    async def close(self) -> None:  # noqa: B027
        """Give up what is not committed. Never fails."""


def rejected(rows: pl.DataFrame, faults: Mapping[str, Flags]) -> tuple[list[Rejects], pl.Series]:
    """The flagged rows, each for its first reason; and which rows are left."""
    left, made = pl.Series([True]).new_from_index(0, len(rows)), []
    for reason, flagged in faults.items():
        if (own := left & pl.Series(flagged)).any():
            made.append(Rejects(reason, None, None, json_objects.encode(rows.filter(own))))
            left = left & ~own
    return made, left
