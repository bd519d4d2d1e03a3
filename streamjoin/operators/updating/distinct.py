"""Counting each key's different values, as rows come and go."""

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, TIME
from streamjoin.data.keys import Keys, murmur2
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.updating.base import append, taken
from streamjoin.state.table import StateTable


class DistinctValues:
    """Its table has each key's values and how many rows have each. TIME is the value's hash."""

    def __init__(self, table: StateTable) -> None:
        self._table = table
        # Since the last `commit`: a key's number, a value, and the change in its rows.
        self._changes: list[pl.DataFrame] = []
        self._rows = self._rows_when_merged = 0

    def add(self, keys: Ints, values: pl.Series, sign: int) -> None:
        """`values` are texts, or whole numbers that stand for theirs."""
        change = columns.repeated(sign, len(keys), pl.Int64)
        rows = pl.DataFrame({"key": keys, "value": values, "rows": change}).drop_nulls("value")
        self._changes.append(rows)
        self._rows += len(rows)
        if self._rows > 3 * self._rows_when_merged + 500_000:
            self._changes = [self._merged()]
            self._rows = self._rows_when_merged = len(self._changes[0])

    def _merged(self) -> pl.DataFrame:
        changes = self._changes
        if len({each.schema["value"] for each in changes}) > 1:
            changes = [each.cast({"value": pl.String}) for each in changes]
        return pl.concat(changes).group_by("key", "value").sum()

    def size(self) -> int:
        return 32 * self._rows

    def commit(self, keys: Keys, *, last: bool) -> Ints:
        """By how many each key's values have grown. Nothing is stored if this is the `last`."""
        if not self._changes:
            return np.zeros(keys.count, np.int64)
        rows = self._merged().with_columns(before=pl.lit(0, pl.Int64))
        self._changes, self._rows, self._rows_when_merged = [], 0, 0
        if self._table or not last:
            rows = rows.cast({"value": pl.String})
        if self._table:
            texts = keys.texts(rows["key"].to_numpy())
            if (stored := taken(self._table, texts, murmur2(rows["value"]))) is not None:
                numbers = pl.Series("key", keys.number(stored[KEY]))
                stored = stored.select(numbers, "value", "rows", before="rows")
                rows = pl.concat([rows, stored]).group_by("key", "value").sum()
        stands, numbers_of = (rows["rows"] > 0).to_numpy(), rows["key"].to_numpy()
        if not last:
            kept = rows["value", "rows"].filter(stands)
            ours = [
                keys.texts(numbers_of[stands]).alias(KEY),
                pl.Series(TIME, murmur2(kept["value"])),
            ]
            append(self._table, kept.hstack(ours))
        gained = stands.astype(np.int64) - (rows["before"] > 0).to_numpy()
        return np.bincount(numbers_of, gained, keys.count).astype(np.int64)
