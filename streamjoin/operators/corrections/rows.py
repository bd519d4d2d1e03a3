"""Batches kept in a history."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, ORDER, OURS, TIME, Batch
from streamjoin.kernels.arrays import Flags
from streamjoin.operators.base import State
from streamjoin.operators.multiset import Multiset, identities
from streamjoin.state.history import History, Ranges
from streamjoin.state.store import StateStore

# Which of its history's lists of columns a row had, and its key if it is not kept under that.
_SHAPE, _OWN_KEY = OURS + "shape", OURS + "own key"


def only(batch: Batch, flags: Flags) -> Batch:
    return batch if flags.all() else batch.take(np.flatnonzero(flags))


class StreamHistory(History):
    """The rows of one stream, which come back as the batches that they were."""

    def __init__(
        self,
        store: StateStore,
        name: str,
        chunk_bytes: int,
        order_width: int,
        *,
        ordered: bool = True,
        by_key: bool = True,
    ) -> None:
        """Unless `ordered` it keeps no order, and unless `by_key` all rows under the empty key."""
        super().__init__(store, name, chunk_bytes)
        self._width, self._ordered, self._by_key = order_width, ordered, by_key
        self._shapes: dict[int, list[str]] = {}
        # No rows, and every column that has been met.
        self._header: pl.DataFrame | None = None
        self._form: str | None = None

    def keys(self, batch: Batch) -> pl.Series:
        return batch.key_texts() if self._by_key else columns.repeated("", len(batch))

    def table(self, batch: Batch) -> pl.DataFrame:
        """The batch as it would be kept."""
        names = batch.rows.columns
        shape = zlib.crc32(json.dumps(names).encode())
        while self._shapes.get(shape, names) != names:
            shape = (shape + 1) % (1 << 32)
        if shape not in self._shapes:
            self._shapes[shape] = names
            known = [] if self._header is None else [self._header]
            self._header = columns.concat([*known, batch.rows.clear()])
        self._form = self._form or batch.form
        ours = [self.keys(batch).alias(KEY), pl.Series(TIME, batch.time)]
        ours.append(columns.repeated(shape, len(batch), pl.UInt32).alias(_SHAPE))
        ours += [] if self._by_key else [batch.key_texts().alias(_OWN_KEY)]
        for i, column in enumerate(batch.order.T if self._ordered else ()):
            ours.append(pl.Series(f"{ORDER}{i}", np.ascontiguousarray(column)))
        return batch.rows.hstack(ours)

    def batch(self, table: pl.DataFrame) -> Batch:
        """With the columns of all of them."""
        batch = Batch(
            columns.frame((c for c in table if not c.name.startswith(OURS)), len(table)),
            table[TIME].to_numpy(writable=True),
            np.zeros((len(table), self._width), np.int64),
            form=self._form,
        )
        for i in range(self._width * self._ordered):
            if (order := table.get_column(f"{ORDER}{i}", default=None)) is not None:
                batch.order[:, i] = order.fill_null(0).to_numpy()
        key = table[KEY if self._by_key else _OWN_KEY]
        return batch if key.first() == "" else replace(batch, key=key)

    def batches(self, table: pl.DataFrame) -> Iterator[Batch]:
        """In their order, each row with just the columns that it had."""
        whole, shapes = self.batch(table), table[_SHAPE].to_numpy()
        cuts = np.flatnonzero(shapes[1:] != shapes[:-1]) + 1
        for start, end in pairwise([0, *cuts.tolist(), len(table)]):
            batch, names = whole.slice(start, end), self._shapes[int(shapes[start])]
            yield replace(batch, rows=columns.frame((batch.rows[n] for n in names), len(batch)))

    def retractions(self, table: pl.DataFrame | None) -> Iterator[Batch]:
        if table is not None:
            for batch in self.batches(table.sort(_SHAPE, TIME, maintain_order=True)):
                yield replace(batch, retracts=True)

    def header(self) -> Batch | None:
        """No rows, to tell an operator of the stream's columns and form of time."""
        if self._header is None:
            return None
        none = np.empty((0, self._width), np.int64)
        return Batch(self._header, np.empty(0, np.int64), none, form=self._form)

    def withdraw(self, retracted: Batch) -> tuple[pl.DataFrame | None, Flags]:
        """Move out a row for each retraction. Also returns which of those found none."""
        # A retraction from a topic has its own offset, and not its row's.
        ordered, table = retracted.origin is None, self.table(retracted)
        wanted = Multiset(identities(table, ordered=ordered))
        found = self.take(
            Ranges.of(table), lambda rows: wanted.match(identities(rows, ordered=ordered))
        )
        unknown = wanted.unmatched()
        # An edit may have changed which columns a step keeps, or whether it keeps their order.
        for shape in self._shapes if ordered else ():
            if unknown.any():
                more, unknown[unknown] = self._withdraw_alike(table.filter(unknown), shape)
                some = [rows for rows in (found, more) if rows is not None]
                found = columns.concat(some) if some else None
        return found, unknown

    def _withdraw_alike(self, table: pl.DataFrame, shape: int) -> tuple[pl.DataFrame | None, Flags]:
        """Rows of one shape, by the columns that their retractions also have."""
        common = [KEY, TIME, *(name for name in self._shapes[shape] if name in table)]
        wanted = Multiset(identities(table[common]))

        def chosen(rows: pl.DataFrame) -> Flags:
            flags: Flags = rows[_SHAPE].to_numpy() == shape
            if flags.any():
                flags[flags] = wanted.match(identities(rows.filter(flags)[common]))
            return flags

        return self.take(Ranges.of(table), chosen), wanted.unmatched()

    def parts(self) -> State:
        shapes = pl.DataFrame(
            [(shape, json.dumps(names), self._form) for shape, names in self._shapes.items()],
            {"shape": pl.UInt32, "columns": pl.String, "form": pl.String},
            orient="row",
        )
        # A change of parallelism drops a table without rows.
        header = pl.DataFrame() if self._header is None else self._header.clear(1)
        return {self.name: self.save(), f"{self.name} shapes": shapes, f"{self.name} types": header}

    def restore_parts(self, state: State) -> None:
        self.restore(state[self.name])
        shapes = state[f"{self.name} shapes"]
        self._shapes = {shape: json.loads(names) for shape, names, _ in shapes.iter_rows()}
        self._form = next(iter(shapes["form"].drop_nulls()), None)
        self._header = state[f"{self.name} types"].clear() if self._shapes else None
