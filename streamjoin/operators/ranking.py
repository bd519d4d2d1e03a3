"""Numbering each group's rows in an order, and keeping the first of them.

Values become whole numbers that sort alike. Each group is then made a heap, from which rows are
taken until the limit is passed: so the rest of a group is never sorted.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from streamjoin.data import columns, numbers
from streamjoin.data.batch import Batch
from streamjoin.data.keys import Keys
from streamjoin.formats import times
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Ints, Ints2D
from streamjoin.kernels.compiling import inlined, kernel
from streamjoin.operators.base import Output, Setup
from streamjoin.operators.waiting import InOrder
from streamjoin.plan.updating import Ranking, SortKey
from streamjoin.windows.durations import END

_TOO_WIDE = (pl.UInt64, pl.Int128, pl.UInt128)


def _sortable(batch: Batch, name: str, setup: Setup) -> Iterator[pl.Series]:
    """Columns to sort by. Of undeclared values, numbers come before text."""
    column, spelling = json_rows.column(batch.rows, name), setup.inputs[0][name].time
    if name == setup.time_column:
        yield pl.Series(batch.time)
    elif spelling and column.dtype in (columns.JSON, pl.String):
        instants = times.read(column, setup.timezone, spelling.unit, spelling.layout).values
        yield columns.without(pl.Series(instants), instants == END)
    elif not columns.is_untyped(column):
        yield column.fill_nan(None) if column.dtype.is_float() else column
    else:
        exact, is_text = columns.exact(column)
        if is_text.any():
            yield columns.without(pl.Series(is_text), columns.is_missing(column))
            yield columns.without(columns.text(column), ~is_text)
        yield (floats := numbers.floats(exact))
        if (floats.abs() >= numbers.EXACT_FLOATS).any():
            yield numbers.wholes(exact)


def _ordinals(column: pl.Series, how: SortKey) -> Iterator[Ints]:
    """Whole numbers that are lower for the values that come first."""
    dtype = column.dtype
    if column.has_nulls():
        yield column.is_null().to_numpy() * (-1 if how.nulls_first else 1)
    if dtype.is_float():
        bits = (column.cast(pl.Float64).fill_null(0).to_numpy() + 0.0).view(np.int64)
        values = bits ^ (bits >> 63 & np.iinfo(np.int64).max)
    else:
        is_whole = dtype.is_temporal() or (dtype.is_integer() and dtype not in _TOO_WIDE)
        wholes = (column.to_physical() if is_whole else column.rank("dense")).cast(pl.Int64)
        values = (wholes.fill_null(0) if wholes.has_nulls() else wholes).to_numpy()
    yield ~values if how.descending else values


class _Order(NamedTuple):
    # By (column, row). Rows that are equal in the first `deciding` columns tie.
    keys: Ints2D
    deciding: int
    # Whether the other columns, and last the rows' own numbers, count from the highest.
    latest_first: bool
    ties_share: bool
    is_dense: bool
    limit: int


def ranked(node: Ranking, setup: Setup, batch: Batch, groups: Ints) -> tuple[Ints, Ints]:
    """The rows within the limit, by group and in order; and the number of each.

    `groups` are numbered from 0 without many gaps. Equal rows follow their time and order, and
    failing that their place in the batch.
    """
    keys = [
        ordinals
        for each in node.by
        for column in _sortable(batch, each.column, setup)
        for ordinals in _ordinals(column, each)
    ]
    order = _Order(
        np.stack([*keys, batch.time, *batch.order.T]),
        len(keys),
        node.latest_first,
        ties_share=node.numbering != "row_number",
        is_dense=node.numbering == "dense_rank",
        limit=min(node.limit or END, len(batch)),
    )
    heaps, rows, places = (np.empty(len(batch), np.int64) for _ in range(3))
    ends = np.cumsum(np.bincount(groups))
    count = _rank(order, np.require(groups, requirements="W"), ends, heaps, rows, places)
    return rows[:count], places[:count]


@inlined
def _precedes(order: _Order, row: int, other: int) -> bool:
    for column in range(len(order.keys)):
        a, b = order.keys[column, np.uint64(row)], order.keys[column, np.uint64(other)]
        if a != b:
            return bool(a < b) != (column >= order.deciding and order.latest_first)
    return (row < other) != order.latest_first


@inlined
def _ties(order: _Order, row: int, other: int) -> bool:
    column = 0
    while column < order.deciding and order.keys[column, row] == order.keys[column, other]:
        column += 1
    return column == order.deciding


@inlined
def _sift(order: _Order, heaps: Ints, start: int, size: int, at: int) -> None:
    """Move a row down the heap that lies from `start` on, to where it belongs."""
    row = heaps[start + at]
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size:
            child += _precedes(order, heaps[start + child + 1], heaps[start + child])
        if not _precedes(order, heaps[start + child], row):
            break
        heaps[start + at], at = heaps[start + child], child
    heaps[start + at] = row


@kernel
def _rank(order: _Order, groups: Ints, ends: Ints, heaps: Ints, rows: Ints, places: Ints) -> int:
    """`ends` has where each group ends when rows are sorted by group, and is used up."""
    for row in range(len(groups) - 1, -1, -1):
        ends[groups[row]] -= 1
        heaps[ends[groups[row]]] = row
    n = 0
    for group, start in enumerate(ends):
        size = (ends[group + 1] if group + 1 < len(ends) else len(heaps)) - start
        for at in range(size // 2 - 1, -1, -1):
            _sift(order, heaps, start, size, at)
        place = 0
        for taken in range(size):
            if not (taken and order.ties_share and _ties(order, heaps[start], rows[n - 1])):
                place = place + 1 if order.is_dense else taken + 1
            if place > order.limit:
                break
            rows[n], places[n], n = heaps[start], place, n + 1
            heaps[start] = heaps[start + size - taken - 1]
            _sift(order, heaps, start, size - taken - 1, 0)
    return n


class WindowRank(InOrder):
    def __init__(self, node: Ranking, setup: Setup) -> None:
        super().__init__(setup)
        self._node, self._setup = node, setup

    def advance(self, watermark: int) -> Output:
        self.watermark = watermark
        for batch in self._release(watermark):
            known = Keys()
            keys = known.number(batch.key_texts())
            instants = np.cumsum(np.diff(batch.time, prepend=batch.time[:1]) != 0)
            groups = np.unique(instants * known.count + keys, return_inverse=True)[1]
            rows, places = ranked(self._node, self._setup, batch, groups)
            best = batch.take(rows)
            numbered = best.rows.with_columns(pl.Series(self._node.name, places))
            yield replace(best, rows=numbered, origin=None)
