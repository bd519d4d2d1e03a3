"""A table held whole, whose rows are looked up by key."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import OURS, Batch
from streamjoin.data.keys import Keys
from streamjoin.kernels.arrays import Ints, grown
from streamjoin.operators.join import hash_index
from streamjoin.operators.join.store import RESULTS_AT_ONCE
from streamjoin.state.row_buffer import RowBuffer

# On rows from a topic: the message's key. A row replaces the last with that key, and a tombstone,
# which has no join key, deletes it. Rows from a file have none, and all count.
MESSAGE_KEY = OURS + "message key"
_JOIN_KEY = OURS + "join key"


class Table:
    def __init__(self) -> None:
        self.count = 0
        self._rows = RowBuffer()
        self._keys, self._message_keys = Keys(), Keys()
        self._index = hash_index.HashIndex(1, ranked=False)
        self._current = np.zeros(0, np.int64)
        self._alive = np.zeros(0, np.bool_)

    def update(self, batch: Batch) -> None:
        self.restore(batch.rows.with_columns(batch.key_texts().alias(_JOIN_KEY)))

    def restore(self, rows: pl.DataFrame) -> None:
        start, self.count = self.count, self.count + len(rows)
        self._rows.add(rows)
        self._alive = grown(self._alive, self.count)
        self._alive[start : self.count] = rows[_JOIN_KEY].is_not_null().to_numpy()
        keys = self._keys.number(rows[_JOIN_KEY].fill_null(""))
        self._index.reserve(self._keys.count)
        self._index.insert(0, start, keys, np.zeros_like(keys), keys)
        if MESSAGE_KEY in rows:
            owners, numbers = (
                self._message_keys.number(rows[MESSAGE_KEY]),
                np.arange(start, self.count),
            )
            self._current = grown(self._current, self._message_keys.count, -1)
            replaced = self._current[owners]
            np.maximum.at(self._current, owners, numbers)
            self._alive[replaced[replaced >= 0]] = False
            self._alive[numbers[self._current[owners] != numbers]] = False

    def look_up(self, keys: pl.Series) -> Iterator[tuple[Ints, Ints]]:
        """Bounded arrays of which key, and which of our rows it meets."""
        numbers = self._keys.number(keys)
        self._index.reserve(self._keys.count)
        starts, lengths = self._index.heads[numbers, 0, : hash_index.LENGTH + 1].T
        ends = np.cumsum(lengths)
        for at in range(0, int(lengths.sum()), RESULTS_AT_ONCE):
            places = np.arange(at, min(at + RESULTS_AT_ONCE, int(ends[-1])))
            which = np.searchsorted(ends, places, "right")
            rows = self._index.arena[(starts + lengths - ends)[which] + places, hash_index.ROW]
            yield which[self._alive[rows]], rows[self._alive[rows]]

    def take(self, rows: Ints) -> pl.DataFrame:
        return self._rows.take(rows).drop(_JOIN_KEY, MESSAGE_KEY, strict=False)

    def save(self) -> pl.DataFrame:
        if not self._rows.header.width:
            return pl.DataFrame(schema={_JOIN_KEY: pl.String})
        return columns.detached(self._rows.take(np.flatnonzero(self._alive[: self.count])))

    def alive(self) -> int:
        """Its rows that count, and as many keys."""
        return 2 * int(np.count_nonzero(self._alive))

    def held(self) -> int:
        return self.count + self._keys.count

    def size(self) -> int:
        return self._rows.size() + self._keys.size() + self._message_keys.size() + 64 * self.count
