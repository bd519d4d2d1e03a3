"""An operator's keys: their numbers, and their columns as the input first had them."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, Batch
from streamjoin.data.keys import Keys
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.base import State
from streamjoin.state.row_buffer import RowBuffer


class Labels:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self.keys = Keys()
        self._rows = RowBuffer()
        # The key's columns with no rows, for as long as there is no key.
        self._header = [pl.Series(name, dtype=pl.Null) for name in names]

    def number(self, batch: Batch) -> Ints:
        return self._number(batch.key_texts(), batch.rows)

    def _number(self, texts: pl.Series, rows: pl.DataFrame) -> Ints:
        known = self.keys.count
        numbers = self.keys.number(texts)
        if (self.keys.count > known or not known) and self._names:
            labels = pl.DataFrame([json_rows.column(rows, name) for name in self._names])
            self._header = labels.clear().get_columns()
            # Numbers are given in turn, so a new key's first row is where the highest so far rises.
            highest = np.maximum.accumulate(np.maximum(numbers, known - 1))
            if len(first := np.flatnonzero(np.diff(highest, prepend=known - 1))):
                self._rows.add(columns.detached(labels[first]))
        return numbers

    def of(self, numbers: Ints) -> list[pl.Series]:
        if not (len(numbers) and self._names):
            return self._header
        return self._rows.take(numbers).get_columns()

    def size(self) -> int:
        return self.keys.size() + self._rows.size()

    def spell(self, tables: State) -> State:
        """The tables with each key's text for its number, and a table of those keys' labels."""
        used = np.zeros(self.keys.count, np.bool_)
        spelt = {}
        for name, table in tables.items():
            numbers = table[KEY].to_numpy()
            used[numbers] = True
            spelt[name] = table.with_columns(self._texts(numbers))
        numbers = np.flatnonzero(used)
        return spelt | {"labels": pl.DataFrame([self._texts(numbers), *self.of(numbers)])}

    def _texts(self, numbers: Ints) -> pl.Series:
        return self.keys.texts(numbers).alias(KEY)

    def learn(self, labels: pl.DataFrame) -> None:
        self._number(labels[KEY], labels)

    def numbered(self, table: pl.DataFrame) -> pl.DataFrame:
        """The reverse of `spell`, for a table whose labels have been learnt."""
        return table.with_columns(pl.Series(KEY, self.keys.number(table[KEY])))
