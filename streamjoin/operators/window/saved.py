"""States as the columns of a saved table, in which each part is found by its name.

So a table outlives an edit of its job. A part that it lacks is unknown in those states and in all
that they merge into, and a row's order is padded or cut to the width that it now has.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.operators.window.accumulators import States, set_empty, set_unknown
from streamjoin.windows.aggregates import Part
from streamjoin.windows.engines import array_column, array_of
from streamjoin.windows.layout import LATEST_ROW, Layout
from streamjoin.windows.merging import TEXT


def _pieces(layout: Layout, part: Part, states: States) -> Iterator[tuple[str, slice]]:
    """The part itself, and each number of its row's order apart. A pointer is not saved."""
    slots, name = layout.slots(part), layout.name(part)
    stop = slots.stop - layout.carries(part)
    order = stop - 2 * layout.order_width * part.picks_row
    yield name, slice(slots.start, order)
    for i, at in enumerate(range(order, stop, 2)):
        yield f"{name} order {i}", slice(at, at + 2)
    if part.is_sketch and states.slots.shape[1] == layout.width:
        yield f"{name} body", layout.body(part)


def to_columns(layout: Layout, states: States, parts: Sequence[Part]) -> list[pl.Series]:
    pieces = (piece for part in parts for piece in _pieces(layout, part, states))
    made = [array_column(name, states.slots[:, slots].copy()) for name, slots in pieces]
    return made + [column.alias(name) for name, column in states.values.items()]


def from_columns(
    layout: Layout, table: pl.DataFrame, parts: Sequence[Part], *, ever: bool, of_rows: bool = False
) -> States:
    """In a window that goes on for `ever`, a part that is lacking starts empty instead."""
    states = States(np.zeros((len(table), layout.row_width if of_rows else layout.width)), {})
    nulls = columns.repeated(None, len(table))
    for part in parts:
        for name, slots in _pieces(layout, part, states):
            column = table.get_column(name, default=nulls)
            if column.null_count() < len(column):
                rows = column.is_not_null().to_numpy() if column.has_nulls() else slice(None)
                states.slots[rows, slots] = array_of(column.drop_nulls())
        own = states.slots[:, layout.slots(part)]
        if part.typed and part.kind != "sum":
            # Only the text itself can say where it is to point.
            own[own[:, 0] == TEXT, 1] = 0
        lacking = table.get_column(layout.name(part), default=nulls).is_null()
        if lacking.any() and part is not LATEST_ROW:
            (set_empty if ever else set_unknown)(part, own, lacking.to_numpy())
        if layout.carries(part):
            name = layout.value_name(part)
            states.values[name] = table.get_column(name, default=nulls)
        if layout.text_name(part) in table:
            states.values[layout.text_name(part)] = table[layout.text_name(part)]
    return states
