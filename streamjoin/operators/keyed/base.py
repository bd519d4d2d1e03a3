"""The ordered, keyed operator: rows wait for the watermark, and then meet their keys' state.

Keys are numbered, and their state is in arrays. It is saved and evicted as one row for each key,
which comes back with the key's next row.
"""

from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data.batch import KEY, TIME, Batch, Rejects
from streamjoin.kernels.arrays import Ints, grown
from streamjoin.operators.base import Output, Setup, State
from streamjoin.operators.waiting import InOrder
from streamjoin.operators.window.labels import Labels
from streamjoin.state.table import Lookup
from streamjoin.windows.durations import START

ROWS_AT_ONCE = 1 << 16


class KeyedOperator(InOrder):
    TABLES: tuple[str, ...] = ("keys",)

    def __init__(self, setup: Setup, labelled: Sequence[str] = ()) -> None:
        """It remembers the `labelled` columns of each key."""
        super().__init__(setup)
        self._setup, self.labels = setup, Labels(labelled)
        self._cold = {name: setup.state.table(name) for name in self.TABLES}
        # No rows, so that even an output without results gets its columns.
        self._header: Batch | None = None
        self._clear()

    def _clear(self) -> None:
        """Forget the keys that are hot."""
        self.labels = self.labels.emptied()
        # The time of each key's last row.
        self._last: Ints = np.empty(0, np.int64)
        self._reserved = 0

    def _reserve(self, count: int) -> None:
        """Make room for so many keys."""
        self._last, self._reserved = self._grown(self._last, count, START), count

    def _grown(self, times: Ints, count: int, fill: int) -> Ints:
        """Spare room is left unwritten, and so takes no memory."""
        times = grown(times, count)
        times[self._reserved : count] = fill
        return times

    @abstractmethod
    def _read(self, batch: Batch) -> Generator[Rejects, None, Batch]:
        """Reject faulty rows, and cut the others down to what must wait for the watermark."""

    @abstractmethod
    def _columns(self, keys: Ints) -> list[pl.Series]:
        """These keys' state."""

    @abstractmethod
    def _load_columns(self, keys: Ints, table: pl.DataFrame) -> None:
        """The reverse of `_columns`. After an edit the table may lack columns, or have others."""

    def process(self, port: int, batch: Batch) -> Output:
        batch = yield from self._read(batch)
        self._header = replace(batch.slice(0, 0), raw=None, origin=None)
        self._waiting.add(batch)

    def _released(self, watermark: int) -> Iterator[tuple[Batch, Ints]]:
        """The rows before the watermark in order, and the numbers of their keys."""
        begun = False
        for released in self._release(watermark):
            for at in range(0, len(released), ROWS_AT_ONCE):
                if begun:
                    self._setup.state.fit(self)
                batch, begun = released.slice(at, at + ROWS_AT_ONCE), True
                keys = self._numbered(batch)
                np.maximum.at(self._last, keys, batch.time)
                yield batch, keys

    def _numbered(self, batch: Batch) -> Ints:
        if any(self._cold.values()):
            lookup = Lookup(batch.key_texts())
            for table in self._cold.values():
                self._load(table.of_keys(lookup).take())
        keys = self.labels.number(batch)
        self._reserve(self.labels.keys.count)
        return keys

    def _load(self, table: pl.DataFrame | None) -> None:
        if table is not None and len(table):
            keys = self.labels.numbers_of(table)
            self._reserve(self.labels.keys.count)
            self._load_columns(keys, table)

    def _table(self, keys: Ints, time: Ints) -> pl.DataFrame:
        return self.labels.spelt(pl.DataFrame({KEY: keys, TIME: time}).hstack(self._columns(keys)))

    def _tables(self) -> State:
        keys = np.arange(self.labels.keys.count)
        return {"keys": self._table(keys, self._last[keys])}

    def size(self) -> int:
        return super().size() + self.labels.size() + 8 * self.labels.keys.count

    def evict(self) -> None:
        super().evict()
        tables = self._tables()
        self._clear()
        for name, table in tables.items():
            self._cold[name].append(table)

    def save(self) -> State:
        return super().save() | self._tables()

    def restore(self, state: State) -> None:
        super().restore(state)
        self._clear()
        for name in self.TABLES:
            self._load(state[name])
