"""Messages that have been checked, and whose values become columns only when they are asked for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.kernels.arrays import Ints


@dataclass(frozen=True)
class Decoded:
    names: list[str]
    # Which message each row came from. A message may hold no row, or several.
    message: Ints
    # Makes these columns, which are among `names`, for the rows from a start to a stop.
    columns: Callable[[Sequence[str], int, int], list[pl.Series]]
    # The messages that could not be read, by the reason; and those that hold nothing.
    unreadable: Mapping[str, Ints] = field(default_factory=dict)
    blank: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    # Where rows differ in their columns: those that the rows from a start to a stop have.
    names_in: Callable[[int, int], list[str]] | None = None
    # The messages whose columns have other types than those before, and so begin a batch.
    cuts: Sequence[int] = ()

    @staticmethod
    def of(rows: pl.DataFrame) -> "Decoded":
        return Decoded(
            rows.columns,
            np.arange(len(rows)),
            lambda names, start, stop: [rows[name][start:stop] for name in names],
        )

    def __len__(self) -> int:
        return len(self.message)

    def names_of(self, start: int, stop: int) -> list[str]:
        return self.names_in(start, stop) if self.names_in else self.names

    def take(self, names: Sequence[str], start: int, stop: int) -> pl.DataFrame:
        """Columns that it lacks are null."""
        known = set(self.names)
        found = {c.name: c for c in self.columns([n for n in names if n in known], start, stop)}
        absent = columns.repeated(None, stop - start)
        made = {name: found.get(name, absent) for name in names}
        return pl.DataFrame(made or None, height=stop - start)

    @property
    def rows(self) -> pl.DataFrame:
        return self.take(self.names, 0, len(self))
