"""Whole values that keys keep from one row to a later one."""

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.kernels.arrays import Ints, grown
from streamjoin.state.row_buffer import RowBuffer

_LEAST_WORTH_COMPACTING = 100_000


class Carried:
    """Rows are numbered from 1 as they are added. `kept` has some for each key, or 0 for none."""

    def __init__(self, places: int = 1) -> None:
        self.kept: Ints = np.zeros((0, places), np.int64)
        self._rows = RowBuffer()
        self._count = 0
        self._count_when_compacted = self._keys = 0

    def reserve(self, keys: int) -> None:
        self.kept, self._keys = grown(self.kept, keys), keys

    def add(self, rows: pl.DataFrame) -> int:
        """Returns the number of the first. Rows that no key keeps may be dropped."""
        if self._count > 2 * self._count_when_compacted + self._keys // 4 + _LEAST_WORTH_COMPACTING:
            kept = self.kept[: self._keys]
            used = kept > 0
            live = columns.detached(self._rows.take(kept[used] - 1))
            kept[used] = np.arange(len(live)) + 1
            self._rows, self._count, self._count_when_compacted = RowBuffer(), len(live), len(live)
            self._rows.add(live)
        self._rows.add(rows)
        first: int = self._count + 1
        self._count += len(rows)
        return first

    def take(self, numbers: Ints) -> pl.DataFrame:
        """Nulls where the number is 0."""
        if (none := numbers == 0).all():
            return self._rows.header.clear(len(numbers))
        rows = self._rows.take(np.where(none, numbers.max(), numbers) - 1)
        return columns.frame((columns.without(each, none) for each in rows), len(numbers))

    def size(self) -> int:
        return self._rows.size() + self.kept[: self._keys].nbytes
