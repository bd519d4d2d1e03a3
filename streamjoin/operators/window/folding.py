"""The first phase of a two-phase aggregation: rows into panes, before they go to another task.

A pane travels as one row, which `TimeWindows` takes in place of those that it stands for. A row
that its window might reject stays as it is, so that the reject can name it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from streamjoin.data import columns
from streamjoin.data.batch import Batch
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.base import Setup
from streamjoin.operators.window.aggregating import Aggregating
from streamjoin.operators.window.grid import FOLDED, TYPE_OF, TimeWindows
from streamjoin.plan.keyed import Reduce
from streamjoin.plan.nodes import Node
from streamjoin.state.store import StateStore
from streamjoin.windows.durations import END

# Given rows and a watermark that their window has not passed: the rows that stay, and any panes.
Folding = Callable[[Batch, int], Sequence[Batch]]

_FEWEST_ROWS = 256
# What a row takes beside its columns: its key, time and order.
_ROW_BYTES = 48


def folding(node: Node, setup: Setup) -> Folding | None:
    """None if the step needs the rows themselves."""
    if not (isinstance(node, Reduce) and node.spec.folds):
        return None

    def fold(batch: Batch, watermark: int) -> Sequence[Batch]:
        if len(batch) < _FEWEST_ROWS or watermark == END:
            return [batch]
        own = replace(setup, state=StateStore(), trials=None)
        return _Folder(node.spec, own, Aggregating(node.spec, own)).fold(batch, watermark)

    return fold


class _Folder(TimeWindows):
    """For one batch, so that several can be folded at once."""

    def fold(self, batch: Batch, watermark: int) -> Sequence[Batch]:
        first, last = self._grid.windows_of(batch.time)
        keys = self.labels.keys.number(batch.key_texts())
        if not self._halves(batch, (first + last) * self.labels.keys.count + keys):
            return [batch]
        self.form = batch.form
        states, _, faults = self.function.read(self, batch)
        stays = np.any([first < self._grid.first_open(watermark), *faults.values()], axis=0)
        if stays.all():
            return [batch]
        rest = batch.take(np.flatnonzero(stays))
        if len(rest):
            rows = np.flatnonzero(~stays)
            batch, states = batch.take(rows), states.take(rows)
            keys, first, last = keys[rows], first[rows], last[rows]
        self.accumulators.rank(states.slots, batch.time, batch.order)
        begins = self._panes.add(keys, first, last, self.accumulators.store(states))
        return [rest, self._as_rows(batch.take(np.flatnonzero(begins)))]

    def _halves(self, batch: Batch, panes: Ints) -> bool:
        """Whether the panes would take at most half the bytes of their rows."""
        count = 1 + int(np.count_nonzero(np.diff(np.sort(panes))))
        as_rows = batch.rows.estimated_size() + _ROW_BYTES * len(batch)
        return 2 * count * (8 * self.layout.width + _ROW_BYTES) <= as_rows

    def _as_rows(self, firsts: Batch) -> Batch:
        """Each pane has the key, time and order of its first row."""
        made = [json_rows.column(firsts.rows, name) for name in self.spec.key]
        made.append(columns.repeated(True, len(firsts)).alias(FOLDED))
        made += (each.alias(FOLDED + each.name) for each in self._by_part(self._panes.arrays()[0]))
        made += (c.alias(TYPE_OF + c.name) for c in self.accumulators.saved_types(len(firsts)))
        return replace(firsts, rows=columns.frame(made, len(firsts)), raw=None)
