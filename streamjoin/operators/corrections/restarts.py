"""Where a replica may start empty, in a step whose rows have no bound on their reach.

A session owes nothing to the rows before a gap, a tuple window or an as-of join to those before its
last few, and a fill or a `lag` to those before its last values. Each rule looks for such a point
among a key's rows before a correction, further and further back. A key without one is worked out
from the base.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, TIME, Batch, Origin, Rejects
from streamjoin.data.keys import Keys
from streamjoin.operators.base import Operator, Setup
from streamjoin.operators.build import build
from streamjoin.operators.corrections.reach import reach_of
from streamjoin.operators.corrections.rows import StreamHistory
from streamjoin.plan.joins import Join
from streamjoin.plan.keyed import Reduce, Windowed
from streamjoin.plan.nodes import Node
from streamjoin.plan.reductions import Reduction
from streamjoin.plan.signals import Signals
from streamjoin.state.history import Ranges
from streamjoin.state.store import StateStore
from streamjoin.windows import aggregates
from streamjoin.windows.durations import END, SECOND, START

_LOOK_BACK = [60 * SECOND * 16**power for power in range(4)]
_ROWS_FROM, _RESULTS_FROM = "rows from", "results from"
# Given the keys and times that were read, their rows in order of time, and the step's results:
# for any number of points, the KEY, the time of the first row to take, and of the first result
# that is then right.
Rule = Callable[[Ranges, Batch, StreamHistory], pl.DataFrame]


def restart_rule(node: Node, setup: Setup) -> Rule | None:
    if isinstance(node, Signals):
        forgets = all(each.kind != "ewma" for each in node.signals.values())
        return partial(_last_readings, node, setup) if forgets else None
    if isinstance(node, Join):
        return _join_rule(node)
    if not isinstance(node, Windowed):
        return None
    spec, window = node.spec, node.spec.window
    if isinstance(node, Reduce) and node.spec.follows_rows:
        is_plain = window.kind == "time" and not (window.overlapped or node.spec.fill)
        return partial(_last_followed, node, setup) if is_plain and not node.spec.rollup else None
    if isinstance(node, Reduce) and node.spec.fill:
        plain = replace(node, spec=replace(node.spec, fill=None))
        is_bounded = reach_of(plain, setup.timezone) and not node.spec.rollup
        return partial(_last_values, plain, setup) if is_bounded else None
    if not isinstance(spec, Reduction) and spec.previous:
        return None
    if window.kind == "tuple":
        return partial(_last_rows, node, setup)
    return partial(_last_gap, window.silence) if window.kind == "session" else None


def _join_rule(node: Join) -> Rule | None:
    """A join's rule.

    It has none if a row may wait to be emitted alone, or may have been rejected.
    """
    plan, window = node.plan, node.plan.window
    at_once = plan.how == "inner" or (plan.how, window.kind) == ("left", "asof")
    plain = window.last and window.per_key and window.forget == END and not plan.bands
    plain = plain and window.direction == "backward"
    return partial(_last_partners, window.last) if at_once and plain else None


def restarts(
    node: Node,
    rule: Rule,
    marked: Ranges,
    inputs: Sequence[StreamHistory],
    results: StreamHistory,
    whole_from: int,
) -> tuple[Ranges, Ranges]:
    """The results that may change, and the rows that decide them."""
    # The first input of an as-of join leaves nothing behind for later rows.
    is_asof = isinstance(node, Join) and node.plan.window.kind == "asof"
    found = [_restarts(rule, marked, rows, results, whole_from) for rows in inputs[is_asof:]]
    needed = np.min([each.low for _, each in found], axis=0)
    changed = np.where(needed > START, np.max([each.low for each, _ in found], axis=0), START)
    return Ranges(marked.keys, changed), Ranges(marked.keys, needed)


def _restarts(
    rule: Rule, marked: Ranges, rows: StreamHistory, results: StreamHistory, whole_from: int
) -> tuple[Ranges, Ranges]:
    changed, needed = Ranges(marked.keys), Ranges(marked.keys)
    numbers, left = Keys(), np.flatnonzero(marked.low > whole_from)
    numbers.number(marked.keys)
    for length in _LOOK_BACK:
        high = marked.low[left]
        read = Ranges(marked.keys[left], np.maximum(high - length, whole_from), high)
        if len(left) and (table := rows.read(read)) is not None:
            points = rule(read, rows.batch(table.sort(TIME, maintain_order=True)), results)
            last = points.sort(_ROWS_FROM).unique(KEY, keep="last")
            found = numbers.number(last[KEY])
            needed.low[found], changed.low[found] = last[_ROWS_FROM], last[_RESULTS_FROM]
        left = left[(needed.low[left] == START) & (read.low > whole_from)]
    return changed, needed


def _times(batch: Batch) -> pl.DataFrame:
    return pl.DataFrame({KEY: batch.key_texts(), TIME: batch.time})


def _probe(node: Node, setup: Setup) -> Operator:
    own = replace(setup, state=StateStore(), rolled_up=False, ticks=False, trials=None)
    return build(node, own)


def _last_gap(gap: int, read: Ranges, rows: Batch, results: StreamHistory) -> pl.DataFrame:
    opening = _times(rows).filter(pl.col(TIME).diff().over(KEY) > gap)
    return opening.select(KEY, pl.col(TIME).alias(_ROWS_FROM), pl.col(TIME).alias(_RESULTS_FROM))


def _last_partners(count: int, read: Ranges, rows: Batch, results: StreamHistory) -> pl.DataFrame:
    first = pl.col(TIME).shift(count - 1).over(KEY).alias(_ROWS_FROM)
    return _times(rows).select(KEY, first, (pl.col(TIME) + 1).alias(_RESULTS_FROM)).drop_nulls()


def _last_readings(
    node: Signals, setup: Setup, read: Ranges, rows: Batch, results: StreamHistory
) -> pl.DataFrame:
    """Once a signal has had a value, it has all the earlier readings that it keeps."""
    made = [
        _times(each).hstack([each.rows[name].is_not_null() for name in node.signals])
        for each in _probed(node, setup, rows)
    ]
    none = _times(rows).clear().with_columns(pl.lit(False).alias(name) for name in node.signals)
    valued = pl.concat([none, *made]).group_by(KEY)
    firsts = valued.agg(pl.col(TIME).filter(pl.col(n)).min().alias(n) for n in node.signals)
    right = (pl.max_horizontal(pl.exclude(KEY)) + 1).alias(_RESULTS_FROM)
    starts = pl.DataFrame({KEY: read.keys, _ROWS_FROM: read.low})
    return firsts.drop_nulls().select(KEY, right).join(starts, on=KEY)


def _probed(node: Node, setup: Setup, rows: Batch) -> list[Batch]:
    probe = _probe(node, setup)
    made = (each for output in (probe.process(0, rows), probe.advance(END)) for each in output)
    return [each for each in made if isinstance(each, Batch) and len(each)]


def _last_rows(
    node: Windowed, setup: Setup, read: Ranges, rows: Batch, results: StreamHistory
) -> pl.DataFrame:
    """A whole number of slides before a stored result, so that later windows end where they did."""
    size, slide = (extent.length for extent in node.spec.window.extents())
    back, time = -(-size // slide) * slide - 1, pl.col(TIME)
    first = time.shift(back).over(KEY)
    # Only a row that follows it shows that its window was not cut short by a silence.
    fits = time < time.max().over(KEY)
    if slide > 1:
        # Rows are found by their time, so no other may have that of the first or the last.
        stored = results.read(read)
        ends = _times(rows).clear() if stored is None else stored[KEY, TIME]
        fits &= pl.struct(KEY, TIME).is_in(ends.to_struct().implode())
        fits &= pl.struct(KEY, TIME).is_unique() & (time.shift(back + 1).over(KEY) < first)
    points = _times(rows).filter(_usable(_probe(node, setup), rows))
    points = points.with_columns(first.alias(_ROWS_FROM), (time + 1).alias(_RESULTS_FROM))
    return points.filter(fits).drop_nulls()


def _usable(probe: Operator, rows: Batch) -> pl.Series:
    """Which rows the step accepts. Its history also has those that it rejected."""
    usable = np.ones(len(rows), np.bool_)
    # A reject's position is the first number of its row's order.
    order = np.column_stack([np.arange(len(rows)), rows.order[:, 1:]])
    untold = columns.repeated(None, len(rows), pl.String)
    for each in probe.process(0, replace(rows, order=order, origin=Origin("", False), raw=untold)):
        if isinstance(each, Rejects):
            usable[each.positions] = False
    return pl.Series(usable)


def _last_followed(
    node: Reduce, setup: Setup, read: Ranges, rows: Batch, results: StreamHistory
) -> pl.DataFrame:
    """A window with a reading of every column that is followed from row to row."""
    followed = (part.columns[0] for part in node.spec.parts if part.follows_rows)
    readings = {f"reading {i}": aggregates.first(column) for i, column in enumerate(followed)}
    plain = replace(node, spec=replace(node.spec, aggregates=readings))
    usable = np.flatnonzero(_usable(_probe(node, setup), rows))
    return _last_values(plain, setup, read, rows.take(usable), results)


def _last_values(
    plain: Reduce, setup: Setup, read: Ranges, rows: Batch, results: StreamHistory
) -> pl.DataFrame:
    """A window, with all its rows, that has a value in every column without any filling."""
    grid = plain.spec.window.grid(setup.timezone)
    full = [
        _times(each).filter(each.rows.select(pl.all_horizontal(pl.all().is_not_null())).to_series())
        for each in _probed(plain, setup, rows)
    ]
    windows = pl.concat([_times(rows).clear(), *full])
    last = windows[TIME].to_numpy()
    start = grid.bounds(grid.windows_of(last)[0])[0]
    whole = read.hold(windows[KEY], start) & read.hold(windows[KEY], last)
    points = pl.DataFrame({KEY: windows[KEY], _ROWS_FROM: start, _RESULTS_FROM: last + 1})
    return points.filter(whole)
