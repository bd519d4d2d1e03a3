"""Which task a row belongs to, and what a task sends to the others."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from streamjoin.data.batch import Batch
from streamjoin.data.keys import murmur2
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.corrections.rows import only
from streamjoin.windows.durations import END

KEY_GROUPS = 128


def owners(keys: pl.Series, tasks: int) -> Ints:
    return murmur2(keys) % KEY_GROUPS % tasks


@dataclass(frozen=True)
class Sent:
    """Rows for the tasks that own their keys, or for the first task."""

    edge: str
    batch: Batch
    by_key: bool
    # Whether its columns or its form of time are new, which even a task with no rows must learn.
    news: bool
    # Makes fewer rows that mean the same to the step. Safe on any thread.
    fold: Callable[[Batch], Sequence[Batch]] | None = None

    def split(self, tasks: int) -> Iterator[tuple[int, Batch]]:
        whole = replace(self.batch, raw=None)
        for batch in self.fold(whole) if self.fold else [whole]:
            owner = _owners(batch, tasks, by_key=self.by_key)
            for task in range(tasks) if self.news else np.flatnonzero(np.bincount(owner)).tolist():
                yield task, batch.take(np.flatnonzero(owner == task))


def _owners(batch: Batch, tasks: int, *, by_key: bool) -> Ints:
    return owners(batch.key_texts(), tasks) if by_key else np.zeros(len(batch), np.int64)


class Router:
    """Of one task."""

    def __init__(self, index: int, tasks: int) -> None:
        self._index, self._tasks = index, tasks
        self._told: set[tuple[str, str | None, str | None]] = set()
        # In the steps that format 1 stored, a task's own rows went through the exchange too.
        self.keeps_own_rows = True
        # The highest watermark that the other tasks may have, going by this one's sources.
        self.promised = END

    def route(self, edge: str, batch: Batch, *, by_key: bool) -> tuple[Batch | None, Sent | None]:
        """The task's own rows, and the others'."""
        shape = {(edge, batch.form, name) for name in (None, *batch.rows.columns)}
        news = not shape <= self._told
        self._told |= shape
        is_own = _owners(batch, self._tasks, by_key=by_key) == self._index
        is_own &= self.keeps_own_rows
        sent = Sent(edge, only(batch, ~is_own), by_key, news) if news or not is_own.all() else None
        return only(batch, is_own) if is_own.any() else None, sent
