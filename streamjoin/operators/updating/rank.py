"""Each key's first rows in an order, among all that it has had.

Where no row is ever retracted, one that has dropped out cannot return, and is not kept. Otherwise
such rows are kept apart, and read only when a key has too few ahead of them.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, Batch
from streamjoin.data.keys import Keys
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Ints, argsort
from streamjoin.operators.base import Output, Setup
from streamjoin.operators.multiset import Multiset, identities
from streamjoin.operators.ranking import ranked
from streamjoin.operators.updating.base import (
    Rows,
    UpdatingOperator,
    own_columns,
    pieces,
    stacked,
    stored_identities,
)
from streamjoin.plan import updating

_PLACE = OURS + "place"
_ROWS_A_PIECE = 1 << 15


class Rank(UpdatingOperator):
    def __init__(self, node: updating.Rank, setup: Setup) -> None:
        super().__init__(node, setup)
        self._node = node
        self._best, self._rest = (Rows(setup.state.table(name)) for name in ("best", "rest"))
        # Since the last `commit`: rows and retractions.
        self._added: list[pl.DataFrame] = []
        self._retracted: list[pl.DataFrame] = []
        self._header = pl.DataFrame()
        self._bytes = 0

    def take(self, port: int, batch: Batch) -> Output:
        self._header = batch.rows.clear()
        if not self.retractable and self._node.limit is not None and len(batch):
            batch = replace(batch, raw=None).take(self._ranked(batch)[0])
        # Or the rows that it keeps would hold on to the text of those that it does not.
        rows = columns.detached(Rows.of(batch, retractable=self.retractable))
        (self._retracted if batch.retracts else self._added).append(rows)
        self._bytes += int(rows.estimated_size()) + 8 * rows.width * len(rows)
        yield from ()

    def _ranked(self, batch: Batch) -> tuple[Ints, Ints]:
        return ranked(self._node, self.setup, batch, Keys().number(batch.key_texts()))

    def commit(self) -> Output:
        before, best = self._merged()
        after = stacked(list(best))
        self._best.add(after)
        if self.holds:
            return
        if before is not None and after is not None:
            new = Multiset(_shown(after))
            before = before.filter(~new.match(_shown(before)))
            after = after.filter(new.unmatched())
        yield from self._emit(before, retracts=True)
        yield from self._emit(after, retracts=False)

    def _merged(self) -> tuple[pl.DataFrame | None, Iterator[pl.DataFrame]]:
        """The best rows of the keys that have changed, before and after. They leave the table."""
        added, retracted = stacked(self._added), stacked(self._retracted)
        self._added, self._retracted, self._bytes = [], [], 0
        keys = [rows[KEY] for rows in (added, retracted) if rows is not None]
        before = self._best.take(pl.concat(keys).unique()) if keys and self._best.table else None
        # Segments give their keys in an order of their own.
        before = None if before is None else before.sort(KEY, _PLACE, maintain_order=True)
        pool = stacked([None if before is None else before.drop(_PLACE), added])
        if pool is not None and retracted is not None:
            wanted = Multiset(stored_identities(retracted))
            pool = pool.filter(~wanted.match(stored_identities(pool)))
            self._rest.withdraw(retracted.filter(wanted.unmatched()))
            if before is not None and self._rest.table:
                pool = stacked([pool, self._rest.take(self._short_of_rows(pool, before))])
        if pool is None or not len(pool):
            return before, iter(())
        return before, (self._placed(*piece) for piece in _whole_keys(pool))

    def _placed(self, pool: pl.DataFrame, members: Ints, groups: Ints) -> pl.DataFrame:
        """The best of these rows, with their places."""
        by = json_rows.roots(pool.columns, [each.column for each in self._node.by])
        compared = pool[[name for name in pool.columns if name in by or name.startswith(OURS)]]
        batch = Rows.batch(columns.take(compared, columns.index(members)))
        rows, places = ranked(self._node, self.setup, batch, groups)
        if self.retractable and len(rest := np.delete(members, rows)):
            self._rest.add(columns.take(pool, columns.index(rest)))
        return columns.take(pool, columns.index(members[rows])).hstack([pl.Series(_PLACE, places)])

    def _short_of_rows(self, pool: pl.DataFrame, before: pl.DataFrame) -> pl.Series:
        """The keys for which one more row like their last would still be within the limit."""
        last = before.drop(_PLACE).filter(before[KEY].is_last_distinct())
        # It must come after its equals.
        both = columns.concat([last, pool] if self._node.latest_first else [pool, last])
        rows = self._ranked(Rows.batch(both))[0] - (0 if self._node.latest_first else len(pool))
        return last[KEY][rows[(rows >= 0) & (rows < len(last))]]

    def finish(self) -> Output:
        none = self._header.with_columns(pl.Series(self._node.name, np.empty(0, np.int64)))
        keys = pl.Series(dtype=pl.String) if self._node.key else None
        yield from self.results(none, keys, retracts=False)
        for table in self._merged()[1]:
            yield from self._emit(table, retracts=False)
        for table in pieces(self._best.table):
            yield from self._emit(table.sort(KEY, _PLACE, maintain_order=True), retracts=False)

    def _emit(self, table: pl.DataFrame | None, *, retracts: bool) -> Output:
        if table is not None and len(table):
            rows = own_columns(table).with_columns(table[_PLACE].alias(self._node.name))
            yield from self.results(rows, table[KEY] if self._node.key else None, retracts=retracts)

    def size(self) -> int:
        return self._bytes


def _whole_keys(pool: pl.DataFrame) -> Iterator[tuple[pl.DataFrame, Ints, Ints]]:
    """Some keys at a time, so that rows are never all held twice: a stretch of the pool, the keys'
    rows in it, and the key of each, numbered from 0."""
    known = Keys()
    keys = np.concatenate([known.number(each) for each in pool[KEY].get_chunks()])
    ends, rows = np.cumsum(np.bincount(keys)), argsort(keys)
    cuts = ends[:-1][np.diff(ends // _ROWS_A_PIECE) > 0]
    parts = [(each, each.min(), each.max() + 1) for each in np.split(rows, cuts)]
    # Rows are picked from one chunk. A key's often came together, and then a piece spans few.
    if sum(high - low for _, low, high in parts) > 3 * len(pool):
        pool = columns.rechunked(pool)
    for own, low, high in parts:
        yield columns.rechunked(pool[low:high]), own - low, keys[own] - keys[own[0]]


def _shown(table: pl.DataFrame) -> pl.Series:
    return table[_PLACE].cast(pl.String) + identities(own_columns(table).hstack([table[KEY]]))
