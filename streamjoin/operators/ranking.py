"""Numbering each group's rows in an order, and keeping the first of them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data import columns, numbers
from streamjoin.data.batch import Batch
from streamjoin.data.keys import Keys
from streamjoin.formats import times
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.base import Output, Setup
from streamjoin.operators.waiting import InOrder
from streamjoin.plan.schema import Field
from streamjoin.plan.updating import Ranking
from streamjoin.windows.durations import END


def _sortable(column: pl.Series, about: Field, timezone: str) -> Iterator[pl.Series]:
    """Columns to sort by. Of undeclared values, numbers come before text."""
    if about.time and column.dtype in (columns.JSON, pl.String):
        instants = times.read(column, timezone, about.time.unit, about.time.layout).values
        yield columns.without(pl.Series(instants), instants == END)
    elif not columns.is_untyped(column):
        yield column
    else:
        exact, is_text = columns.exact(column)
        if is_text.any():
            yield columns.without(pl.Series(is_text), columns.is_missing(column))
            yield columns.without(columns.text(column), ~is_text)
        yield (floats := numbers.floats(exact))
        if (floats.abs() >= numbers.EXACT_FLOATS).any():
            yield numbers.wholes(exact)


def ranked(node: Ranking, setup: Setup, batch: Batch, groups: Ints) -> tuple[Ints, Ints]:
    """The rows within the limit, by group and in order; and the number of each.

    Equal rows follow their time and order, and failing that their place in the batch.
    """
    keys, descending, nulls_last = [pl.Series(groups)], [False], [False]
    for each in node.by:
        column = json_rows.column(batch.rows, each.column)
        own = list(_sortable(column, setup.inputs[0][each.column], setup.timezone))
        keys += own
        descending += [each.descending] * len(own)
        nulls_last += [not each.nulls_first] * len(own)
    ties = [batch.time, *batch.order.T, np.arange(len(batch))]
    frame = pl.DataFrame({str(i): each for i, each in enumerate([*keys, *map(np.array, ties)])})
    descending += [node.latest_first] * len(ties)
    nulls_last += [False] * len(ties)
    sorter = pl.arg_sort_by(frame.columns, descending=descending, nulls_last=nulls_last)
    order = frame.select(sorter).to_series().to_numpy().astype(np.int64)

    places = np.arange(len(order))
    first = np.maximum.accumulate(np.where(np.diff(groups[order], prepend=-1) != 0, places, 0))
    if node.numbering != "row_number":
        differs = places == 0
        for key in (each[order] for each in keys):
            differs[1:] |= key[1:].ne_missing(key[:-1]).to_numpy()
        is_dense = node.numbering == "dense_rank"
        places = np.cumsum(differs) if is_dense else np.maximum.accumulate(places * differs)
    counted = places - places[first] + 1
    within = slice(None) if node.limit is None else counted <= node.limit
    return order[within], counted[within]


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
            rows, places = ranked(self._node, self._setup, batch, instants * known.count + keys)
            best = batch.take(rows)
            numbered = best.rows.with_columns(pl.Series(self._node.name, places))
            yield replace(best, rows=numbered, origin=None)
