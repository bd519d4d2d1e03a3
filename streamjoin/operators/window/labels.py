"""An operator's keys: their numbers, and their columns as the input first had them."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, Batch
from streamjoin.data.keys import Keys
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Ints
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
            labels = pl.DataFrame([json_rows.column(rows, at).alias(name) for at, name in pairs])
            self._header = labels.clear().get_columns()
            # Numbers are given in turn, so a new key's first row is where the highest so far rises.
            highest = np.maximum.accumulate(np.maximum(numbers, known - 1))
            if len(first := np.flatnonzero(np.diff(highest, prepend=known - 1))):
                self._rows.add(columns.detached(columns.take(labels, columns.index(first))))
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
