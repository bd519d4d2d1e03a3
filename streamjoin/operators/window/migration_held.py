"""The states of time-weighted means, from the rows that format 1 kept for them.

It kept only the rows of open windows. Where none is before a window, the mean starts at its first.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, TIME
from streamjoin.data.keys import Keys
from streamjoin.kernels.arrays import Floats, Ints
from streamjoin.operators.base import State
from streamjoin.operators.window import saved
from streamjoin.operators.window.accumulators import States, set_empty
from streamjoin.operators.window.kept import POSITION, ROW_TIME, order_columns
from streamjoin.operators.window.ordered import OrderingWindows
from streamjoin.windows import holding
from streamjoin.windows.aggregates import Part
from streamjoin.windows.durations import START
from streamjoin.windows.layout import Layout
from streamjoin.windows.merging import AREA, HELD_FOR, HELD_VALUE, LATEST_AT, SPAN, TAKEN

_ITEM, _ROW, _LAST = (OURS + name for name in ("item", "row", "last"))


def held_parts(layout: Layout) -> list[Part]:
    return [part for part in layout.merged if part.kind == "held"]


def lifted(layout: Layout, rows: pl.DataFrame) -> States:
    """The states of rows that have their part in no other aggregate."""
    slots = np.zeros((len(rows), layout.row_width))
    for part in layout.merged:
        own = slots[:, layout.slots(part)]
        set_empty(part, own, np.ones(len(rows), np.bool_))
        if part.kind == "held":
            holding.lift(rows[layout.kept_names(part)[0]].to_numpy(), own)
    return States(slots, {})


def from_rows(
    operator: OrderingWindows,
    watermark: int,
    tables: State,
    rows: pl.DataFrame,
    earlier: Sequence[pl.DataFrame],
) -> State:
    """The tables that change. `rows` are those of the items and panes in `tables`."""
    layout, window, made = operator.layout, operator.spec.window, {}
    if window.on_grid and len(rows):
        grid = window.grid(operator.setup.timezone)
        first, last = grid.windows_of(rows[ROW_TIME].to_numpy())
        # Rows may still come between those of a pane that is not sealed, so these take their turn.
        waits = first >= grid.first_open(watermark)
        waiting = rows.filter(waits).rename({ROW_TIME: TIME})
        states = saved.to_columns(layout, lifted(layout, waiting), operator.accumulators.parts)
        made["waiting"] = waiting.select(pl.col("^" + OURS + ".*$")).hstack(states)
        rows = rows.hstack([pl.Series(_LAST, last)]).filter(~waits)
    if not (some := [each for each in (*earlier, rows) if len(each)]):
        return made
    order = [name for name in order_columns(layout.order_width) if name in some[0]]
    taken = columns.concat(some).sort(KEY, POSITION, *order, maintain_order=True)
    keys, readings, slots = Keys(), operator.no_readings(), lifted(layout, taken).slots
    readings.follow(keys.number(taken[KEY]), taken[ROW_TIME].to_numpy(), slots)
    last_readings = readings.save(START)
    made["readings"] = last_readings.with_columns(
        keys.texts(last_readings[KEY].to_numpy()).alias(KEY)
    )
    if len(rows):
        name = "queues" if window.on_grid else "counted"
        made[name] = _with_held(layout, tables[name], taken, slots, on_grid=window.on_grid)
    return made


def _with_held(
    layout: Layout, items: pl.DataFrame, rows: pl.DataFrame, slots: Floats, *, on_grid: bool
) -> pl.DataFrame:
    """An item of a queue has its own rows, and in the front also those of the rest of the front."""
    numbered, (ours, theirs) = items.with_row_index(_ITEM), (POSITION, "position")
    if on_grid:
        ours, theirs = _LAST, "stamp"
    found = (
        rows.select(KEY, ours)
        .with_row_index(_ROW)
        .drop_nulls()
        .sort(ours)
        .join_asof(
            numbered[KEY, theirs, _ITEM].unique([KEY, theirs], keep="first").sort(theirs),
            left_on=ours,
            right_on=theirs,
            by=KEY,
            check_sortedness=False,
        )
    )
    found = found.drop_nulls(_ITEM).sort(_ITEM, _ROW)
    last = pl.when("front").then(pl.col(_ITEM).max().over(KEY, "front")).otherwise(_ITEM)
    low = np.searchsorted(found[_ITEM], numbered[_ITEM])
    high = np.searchsorted(found[_ITEM], numbered.select(last).to_series(), "right")
    states, in_order = np.zeros((len(items), layout.width)), slots[found[_ROW].to_numpy()]
    some = np.flatnonzero(low < high)
    for part in held_parts(layout):
        own = layout.slots(part)
        states[some, own] = _merged(in_order[:, own], found[KEY], low[some], high[some] - 1)
    return items.with_columns(saved.to_columns(layout, States(states, {}), held_parts(layout)))


def _merged(rows: Floats, keys: pl.Series, first: Ints, last: Ints) -> Floats:
    """The state of each run of one key's rows."""
    states = rows[first]
    states[:, LATEST_AT:], states[:, TAKEN] = rows[last, LATEST_AT:], last - first + 1
    for slot, values in (SPAN, 1), (AREA, rows[:, HELD_VALUE]):
        each = pl.DataFrame({KEY: keys, "own": rows[:, HELD_FOR] * values})
        totals = each.select(pl.col("own").cum_sum().over(KEY)).to_series().to_numpy()
        states[:, slot] = totals[last] - totals[first]
    return states
