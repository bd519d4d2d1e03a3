"""An operator's keys: their numbers, and their columns as the input first had them."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, Batch
from streamjoin.data.keys import Keys
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Ints
from streamjoin.kernels.compiling import kernel
from streamjoin.state.row_buffer import RowBuffer


class Labels:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        # What the key's columns are called in a saved table, where their own names may be taken.
        self.saved_as = [f"{OURS}label{i}" for i in range(len(names))]
        self.keys = Keys()
        self._rows = RowBuffer()
        # The key's columns with no rows, for as long as there is no key.
        self._header = [pl.Series(name, dtype=pl.Null) for name in names]

    def emptied(self) -> "Labels":
        labels = Labels(self._names)
        labels._header = self._header
        return labels

    def number(self, batch: Batch) -> Ints:
        if batch.key is None and not self._names and self.keys.count == 1:
            return np.zeros(len(batch), np.int64)
        return self._number(batch.key_texts(), batch.rows, self._names)

    def _number(self, texts: pl.Series, rows: pl.DataFrame, found_as: Sequence[str]) -> Ints:
        known = self.keys.count
        numbers = self.keys.number(texts)
        if (self.keys.count > known or not known) and self._names:
            pairs = zip(found_as, self._names, strict=True)
            first = np.empty(self.keys.count - known, np.int64)
            _first_rows(numbers, known, first)
            which = columns.index(first)
            own = (json_rows.column(rows, at)[which].alias(name) for at, name in pairs)
            labels = columns.detached(columns.frame(own, len(first)))
            self._header = [each.clear() for each in labels]
            if len(first):
                self._rows.add(labels)
        return numbers

    def known(self, texts: pl.Series) -> Ints:
        """The numbers of those that it has met."""
        own = self.keys.texts(np.arange(self.keys.count))
        return np.flatnonzero(columns.flags(own.is_in(texts.implode())))

    def of(self, numbers: Ints) -> list[pl.Series]:
        if not (len(numbers) and self._names):
            return self._header
        return self._rows.take(numbers).get_columns()

    def size(self) -> int:
        return self.keys.size() + self._rows.size()

    def spelt(self, table: pl.DataFrame) -> pl.DataFrame:
        """The table with each key's text in place of its number, and with its columns."""
        numbers = table[KEY].to_numpy()
        labels = map(pl.Series.alias, self.of(numbers), self.saved_as)
        return table.drop(KEY).hstack([self.keys.texts(numbers).alias(KEY), *labels])

    def numbers_of(self, table: pl.DataFrame) -> Ints:
        """The key numbers of a table that `spelt` made."""
        return self._number(table[KEY], table, self.saved_as)


@kernel
def _first_rows(numbers: Ints, known: int, first: Ints) -> None:
    """The row in which each new key first comes. Numbers are given in turn."""
    found = 0
    for row, number in enumerate(numbers):
        if number == known + found:
            first[found], found = row, found + 1
