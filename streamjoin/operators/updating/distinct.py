"""Counting each key's different values, as rows come and go."""

import numpy as np
import polars as pl

from streamjoin.data.batch import KEY, TIME
from streamjoin.data.keys import Keys, murmur2
from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Ints, Ints2D
from streamjoin.kernels.compiling import inlined, kernel
from streamjoin.operators.updating.base import append, taken
from streamjoin.state.table import StateTable

# A slot of the hash table. Its owner is 0 if it is free. Otherwise it is 2 * (its key's number
# + 1), and 1 more if its value is the number of a text.
_OWNER, _VALUE, _ROWS = _FIELDS = range(3)
_AHEAD = 12


class DistinctValues:
    """Its table has each key's values and how many rows have each. TIME is the value's hash."""

    def __init__(self, table: StateTable) -> None:
        self._table = table
        self._clear()

    def _clear(self) -> None:
        # The change in each key's rows of each value since the last `commit`.
        self._slots, self._used = np.zeros((256, len(_FIELDS)), np.int64), 0
        self._texts = Keys()

    def add(self, keys: Ints, values: pl.Series, sign: int) -> None:
        """`values` are texts, or whole numbers that stand for theirs."""
        if values.has_nulls():
            present = values.is_not_null()
            keys, values = keys.compress(present.to_numpy()), values.filter(present)
        is_text = values.dtype == pl.String
        given = np.empty((len(keys), len(_FIELDS)), np.int64)
        given[:, _OWNER], given[:, _ROWS] = 2 * keys + (2 + is_text), sign
        given[:, _VALUE] = self._texts.number(values) if is_text else values.to_numpy()
        while len(given):
            done, self._used = _count(self._slots, self._used, given)
            if len(given := given[done:]):
                growth = 4 if len(self._slots) < 1 << 20 else 2
                larger = np.zeros((len(self._slots) * growth, len(_FIELDS)), np.int64)
                _count(larger, 0, self._slots)
                self._slots = larger

    def size(self) -> int:
        return self._slots.nbytes + self._texts.size() if self._used else 0

    def _changes(self) -> pl.DataFrame:
        """A row for each key and value."""
        fields = np.empty((len(_FIELDS), self._used + 1), np.int64)
        _list(self._slots, fields)
        owners, values, counts = fields[:, :-1]
        rows = pl.DataFrame({"key": (owners >> 1) - 1, "value": values, "rows": counts})
        if not self._texts.count:
            return rows
        is_text = (owners & 1).astype(np.bool_)
        texts = rows.filter(is_text).with_columns(value=self._texts.texts(values[is_text]))
        if is_text.all():
            return texts
        both = pl.concat([texts, rows.filter(~is_text).cast({"value": pl.String})])
        return both.group_by("key", "value").sum()

    def commit(self, keys: Keys, *, last: bool) -> Ints:
        """By how many each key's values have grown. Nothing is stored if this is the `last`."""
        if not self._used:
            return np.zeros(keys.count, np.int64)
        rows = self._changes()
        self._clear()
        if self._table or not last:
            rows = rows.cast({"value": pl.String})
        gained = np.zeros(keys.count, np.int64)
        if self._table:
            texts = keys.texts(rows["key"].to_numpy())
            if (stored := taken(self._table, texts, murmur2(rows["value"]))) is not None:
                numbers = keys.number(stored[KEY])
                gained -= np.bincount(numbers, minlength=keys.count)
                stored = stored.select(pl.Series("key", numbers), "value", "rows")
                rows = pl.concat([rows, stored]).group_by("key", "value").sum()
        stands, numbers_of = rows["rows"].to_numpy() > 0, rows["key"].to_numpy()
        if not last:
            kept = rows["value", "rows"].filter(stands)
            ours = [
                keys.texts(numbers_of[stands]).alias(KEY),
                pl.Series(TIME, murmur2(kept["value"])),
            ]
            append(self._table, kept.hstack(ours))
        return gained + np.bincount(numbers_of.compress(stands), minlength=keys.count)


@inlined
def _home(given: Ints2D, row: int, size: int) -> int:
    """By the hash's upper bits, so that a table is moved to a larger one from end to end."""
    mixed = np.uint64(given[row, _OWNER]) * np.uint64(0xD6E8FEB86659FD93)
    mixed = (mixed ^ np.uint64(given[row, _VALUE])) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0x2545F4914F6CDD1D)
    return int(np.int64((mixed >> np.uint64(32)) * np.uint64(size) >> np.uint64(32)))


@kernel
def _count(slots: Ints2D, used: int, given: Ints2D) -> tuple[int, int]:
    """Add the `given` slots until the table is too full. Returns how many, and how many it has."""
    size = len(slots)
    for row in range(len(given)):
        bytewise.prefetch(slots, 3 * _home(given, min(row + _AHEAD, len(given) - 1), size))
        owner, value, at = given[row, _OWNER], given[row, _VALUE], _home(given, row, size)
        if not owner:
            continue
        while slots[at, _OWNER] and (slots[at, _OWNER] != owner or slots[at, _VALUE] != value):
            at = at + 1 & size - 1
        if not slots[at, _OWNER]:
            if 3 * used > 2 * size:
                return row, used
            slots[at, _OWNER], slots[at, _VALUE], used = owner, value, used + 1
        slots[at, _ROWS] += given[row, _ROWS]
    return len(given), used


@kernel
def _list(slots: Ints2D, out: Ints2D) -> None:
    """The slots in use, by (field, slot). `out` has room for one more."""
    n = 0
    for at in range(len(slots)):
        for field in range(3):
            out[field, n] = slots[at, field]
        n += slots[at, _OWNER] != 0
