"""The operators that find which of a table's rows met nothing: see `plan.unmatched`."""

from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, TIME, Batch
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Flags
from streamjoin.operators.base import Operator, Output, Setup
from streamjoin.operators.join.operator import Join
from streamjoin.operators.join.tables import JOIN_KEY
from streamjoin.operators.multiset import identities
from streamjoin.plan import unmatched
from streamjoin.plan.unmatched import MATCHED_ID
from streamjoin.state.table import Lookup
from streamjoin.windows.durations import END, START


def _ids(keys: pl.Series, own: list[pl.Series], *, by_content: bool) -> pl.Series:
    """`own` has the table's columns, as a result names them."""
    ids = keys + identities(columns.frame(own, len(keys))) if by_content and len(keys) else keys
    return ids.alias(MATCHED_ID)


class MatchedRows(Operator):
    def __init__(self, node: unmatched.MatchedRows) -> None:
        self._node = node

    def process(self, port: int, batch: Batch) -> Output:
        node = self._node
        owners = ((each, node.plan.origins(each.name)) for each in batch.rows)
        own = [each for each, origins in owners if origins and origins[0][0] == node.port]
        ids = _ids(batch.key_texts(), own, by_content=node.by_content)
        first = ids.arg_unique().to_numpy().astype(np.int64)
        nulls = columns.repeated(None, len(first))
        rows = pl.DataFrame([*(nulls.alias(name) for name in batch.rows.columns), ids[first]])
        yield replace(batch.take(first), rows=rows)


class Unmatched(Join):
    def __init__(self, node: unmatched.Unmatched, setup: Setup) -> None:
        super().__init__(node, setup)
        self._by_content, self._matched = node.by_content, setup.state.table("matched")
        self._input_end = START

    def process(self, port: int, batch: Batch) -> Output:
        if port:
            yield from super().process(port, batch)
            return
        # The store keeps the names of the results' columns.
        self._store.sides[0].rows.add(batch.rows.clear().drop(MATCHED_ID))
        new = batch.rows[MATCHED_ID].filter(~self._known(batch.rows[MATCHED_ID]))
        self._matched.append(pl.DataFrame({KEY: new, TIME: np.zeros(len(new), np.int64)}))

    def _known(self, ids: pl.Series) -> Flags:
        found = self._matched.of_keys(Lookup(ids)).read() if len(ids) else None
        if found is None:
            return np.zeros(len(ids), np.bool_)
        return columns.flags(ids.is_in(found[KEY].implode()))

    def input_reached(self, time: int) -> None:
        self._input_end = time

    def advance(self, watermark: int) -> Output:
        ending, self.watermark = watermark == END > self.watermark, watermark
        for rows in self._tables.latest[0].pieces() if ending and self._setup.is_first else ():
            yield self._rest(rows)

    def _rest(self, rows: pl.DataFrame) -> Batch:
        """Unmatched rows as results. Their time column is null, but their event time is not.

        Later steps see them at the input's last time.
        """
        name, (key, own_key) = self._plan.names[1], self._plan.keys
        front = [json_rows.column(rows, a).alias(b) for a, b in zip(own_key, key, strict=True)]
        kept = (
            each for each in rows if each.name not in own_key and not each.name.startswith(OURS)
        )
        own = [each.alias(f"{name}_{each.name}") for each in kept]
        header = self._store.sides[0].rows.header.clear(len(rows))
        batch = Batch(
            columns.frame([*header, *front, *own], len(rows)),
            np.full(len(rows), self._input_end if self._input_end > START else 0),
            np.zeros((len(rows), self.order_width), np.int64),
            rows[JOIN_KEY],
        )
        ids = _ids(rows[JOIN_KEY], own, by_content=self._by_content)
        return batch.take(np.flatnonzero(~self._known(ids)))

    def passed(self) -> int:
        return self.watermark
