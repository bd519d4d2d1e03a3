"""A table whose rows are looked up by key.

Lookups leave evicted rows where they are, so a table that is only read is stored once.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, TIME, Batch
from streamjoin.data.keys import Keys
from streamjoin.kernels.arrays import Flags, Ints, grown
from streamjoin.operators.join import hash_index
from streamjoin.operators.join.store import RESULTS_AT_ONCE
from streamjoin.state.row_buffer import RowBuffer
from streamjoin.state.store import StateStore
from streamjoin.state.table import Lookup, key_spans

# On rows from a topic: the message's key. A row replaces the last with that key, and a tombstone,
# which has no join key, deletes it. Rows from a file have none, and all count.
MESSAGE_KEY = OURS + "message key"
JOIN_KEY = OURS + "join key"


class TableRows:
    """Rows in arrays, numbered as they came."""

    def __init__(self) -> None:
        self.count = 0
        self._rows = RowBuffer()
        self._keys, self._message_keys = Keys(), Keys()
        self._index = hash_index.HashIndex(1)
        self._current = np.zeros(0, np.int64)
        self._alive = np.zeros(0, np.bool_)
        # Each row's key, and whether a key's lane lists rows that have been replaced.
        self._key_of = np.zeros(0, np.int64)
        self._stale = np.zeros(0, np.bool_)

    def add(self, rows: pl.DataFrame) -> None:
        start, self.count = self.count, self.count + len(rows)
        self._rows.add(rows)
        keys = self._keys.number(rows[JOIN_KEY].fill_null(""))
        self._index.reserve(self._keys.count)
        self._stale = grown(self._stale, self._keys.count)
        self._alive, self._key_of = grown(self._alive, self.count), grown(self._key_of, self.count)
        self._alive[start : self.count], self._key_of[start : self.count] = True, keys
        numbers = np.arange(start, self.count)
        self._index.insert(0, keys, np.zeros_like(keys), numbers)
        self._remove(numbers[rows[JOIN_KEY].is_null().to_numpy()])
        if MESSAGE_KEY in rows:
            owners = self._message_keys.number(rows[MESSAGE_KEY])
            self._current = grown(self._current, self._message_keys.count, -1)
            replaced = self._current[owners]
            np.maximum.at(self._current, owners, numbers)
            self._remove(replaced[replaced >= 0])
            self._remove(numbers[self._current[owners] != numbers])

    def _remove(self, rows: Ints) -> None:
        self._alive[rows], self._stale[self._key_of[rows]] = False, True

    def look_up(self, keys: pl.Series) -> Iterator[tuple[Ints, Ints]]:
        """Bounded arrays of which key, and which of our rows it meets."""
        numbers, index = self._keys.number(keys), self._index
        # A key that has only been looked up may have no lane.
        known = np.flatnonzero(numbers < len(self._stale))
        numbers = numbers.take(known)
        hash_index.purge(index.heads, index.arena, numbers, self._stale, self._alive)
        starts, lengths = index.heads[numbers, 0, : hash_index.LENGTH + 1].T
        ends = np.cumsum(lengths)
        for at in range(0, int(lengths.sum()), RESULTS_AT_ONCE):
            places = np.arange(at, min(at + RESULTS_AT_ONCE, int(ends[-1])))
            which = np.searchsorted(ends, places, "right")
            entries = (starts + lengths - ends)[which] + places
            yield known[which], index.arena[entries, hash_index.ROW]

    def take(self, rows: Ints) -> pl.DataFrame:
        return self._rows.take(rows).drop(JOIN_KEY, MESSAGE_KEY, strict=False)

    def live(self, keys: pl.Series | None = None) -> pl.DataFrame:
        """The rows that count, of these keys or of all, with every column that has been met."""
        if not self._rows.header.width:
            return pl.DataFrame(schema={JOIN_KEY: pl.String})
        if keys is None:
            return self._rows.take(np.flatnonzero(self._alive[: self.count]))
        found = [rows for _, rows in self.look_up(keys)] if self.count else []
        return self._rows.take(np.concatenate([np.empty(0, np.int64), *found]))

    def alive(self) -> int:
        """Its rows that count, and as many keys."""
        return 2 * int(np.count_nonzero(self._alive))

    def held(self) -> int:
        return self.count + self._keys.count

    def size(self) -> int:
        keys = self._keys.size() + self._message_keys.size() + 32 * self._keys.count
        return self._rows.size() + keys + 48 * self.count


class Table:
    def __init__(self, state: StateStore, name: str) -> None:
        self.hot = TableRows()
        # By join key. TIME counts the rows, so that a key's keep their order.
        self._cold = state.table(name)
        # By message key: the join key under which its row was evicted.
        self._owners = state.table(f"{name} owners")

    def update(self, batch: Batch) -> None:
        if self._owners and len(batch):
            self._delete_cold(batch.rows[MESSAGE_KEY])
        self.hot.add(batch.rows.with_columns(batch.key_texts().alias(JOIN_KEY)))

    def _delete_cold(self, message_keys: pl.Series) -> None:
        def among(column: pl.Series) -> Flags:
            return columns.flags(column.is_in(message_keys.implode()))

        owners = self._owners.of_keys(Lookup(message_keys)).take(lambda rows: among(rows[KEY]))
        if owners is not None:
            self._cold.of_keys(Lookup(owners[JOIN_KEY])).take(lambda r: among(r[MESSAGE_KEY]))

    def holding(self, keys: pl.Series) -> TableRows:
        """All rows of these keys, and perhaps others."""
        if not self._cold or (cold := self._cold.of_keys(Lookup(keys)).read()) is None:
            return self.hot
        cold = cold.sort(TIME).drop(TIME).rename({KEY: JOIN_KEY})
        hot = self.hot.live(keys.unique() if self.hot.count else keys.clear())
        gathered = TableRows()
        gathered.add(columns.concat([hot.clear(), cold, hot]).drop(MESSAGE_KEY, strict=False))
        return gathered

    def pieces(self) -> Iterator[pl.DataFrame]:
        """All its rows, with their JOIN_KEY."""
        for span in key_spans([self._cold]):
            if (rows := self._cold.between(keys=span).read()) is not None:
                yield rows.sort(TIME).drop(TIME).rename({KEY: JOIN_KEY})
        yield from self.hot.live().iter_slices(RESULTS_AT_ONCE)

    def size(self) -> int:
        return self.hot.size()

    def evict(self) -> None:
        rows = self.hot.live()
        first = self._cold.latest() + 1 if self._cold else 0
        numbers = pl.Series(TIME, np.arange(first, first + len(rows)))
        self._cold.append(rows.rename({JOIN_KEY: KEY}).hstack([numbers]))
        if MESSAGE_KEY in rows:
            owners = rows[[MESSAGE_KEY, JOIN_KEY]].rename({MESSAGE_KEY: KEY})
            self._owners.append(owners.hstack([numbers]))
        self.restore(rows.clear())

    def clear(self) -> None:
        self.hot = TableRows()
        self._cold.clear()
        self._owners.clear()

    def save(self) -> pl.DataFrame:
        return columns.detached(self.hot.live())

    def restore(self, rows: pl.DataFrame) -> None:
        self.hot = TableRows()
        self.hot.add(rows)
