"""TUMBLE, HOP, CUMULATE and SESSION: as table functions, and in a GROUP BY."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from sqlglot import exp

from streamjoin.query import literals
from streamjoin.query.dialect import Tree, blaming, call_name, refuse
from streamjoin.query.expressions import Binder, Library
from streamjoin.query.relations import MILLISECOND, Column, Pending, Relation, Rest
from streamjoin.query.values import Type
from streamjoin.windows.cumulating import Cumulating
from streamjoin.windows.durations import DAY
from streamjoin.windows.kinds import Window

# The intervals that each takes after its time, by the names that Flink gives them.
KINDS = {
    "TUMBLE": ["SIZE"],
    "HOP": ["SLIDE", "SIZE"],
    "CUMULATE": ["STEP", "SIZE"],
    "SESSION": ["GAP"],
}
_COLUMNS = ("window_start", "window_end", "window_time")


def _window(call: Tree, given: Sequence[Tree]) -> Window:
    kind = str(call_name(call))
    count = len(KINDS[kind])
    if not count <= len(given) <= count + (kind != "SESSION"):
        refuse(call, f"after its time, {kind} takes the intervals {' and '.join(KINDS[kind])}")
    first, *rest = (str(literals.interval(each)) for each in given[:count])
    with blaming(call):
        if kind == "SESSION":
            return Window.of(None, gap=first)
        if kind == "CUMULATE":
            window: Window = Cumulating.by(first, rest[0])
        else:
            window = Window.of(rest[0], first) if rest else Window.of(first)
    if not given[count:]:
        return window
    offset = literals.length(given[count]) % window.extents()[kind != "CUMULATE"].length
    if offset >= DAY or offset % MILLISECOND:
        refuse(given[count], "an offset is in whole milliseconds, and moves windows by under a day")
    return window.anchored(
        (datetime.min + timedelta(microseconds=offset // 1_000)).time().isoformat()
    )


def windowed(
    binder: Binder, call: Tree, time: Tree, intervals: Sequence[Tree], key: Sequence[Tree]
) -> Pending:
    """Gives the binder's rows pending windows."""
    binder.relation = binder.relation.assigned()
    column = binder.relation.clock(binder.value(time), str(call_name(call)))
    held = tuple(binder.hold(binder.value(each)) for each in key)
    window = _window(call, intervals)
    # A session's bounds are its rows' own times.
    relation = binder.relation.timed_by(column, slack=MILLISECOND * window.on_grid)
    start, end, last = map(relation.spare_name, _COLUMNS)
    pending = Pending(start, end, last, window, held, call)
    binder.relation = replace(relation, pending=pending, clocks={}, bounds=())
    return pending


def table_function(
    call: Tree, relation_of: Callable[[Tree], Relation], library: Library
) -> Relation:
    kind = str(call_name(call))
    names = ["DATA", "TIMECOL", *KINDS[kind], "OFFSET"]
    given = {
        each.name if isinstance(each, exp.Kwarg) else name: (
            each.expression if isinstance(each, exp.Kwarg) else each
        )
        for name, each in zip(names, call.expressions, strict=False)
    }
    data, time = given.get("DATA"), given.get("TIMECOL")
    is_table = call_name(data) == "TABLE" or isinstance(data, exp.Subquery)
    known = len(given) == len(call.expressions) and given.keys() <= {*names}
    if not (known and data and is_table and time and call_name(time) == "DESCRIPTOR"):
        intervals = ", ".join(name.lower() for name in KINDS[kind])
        refuse(call, f"write {kind}(TABLE t, DESCRIPTOR(time), {intervals})")
    if len(time.expressions) != 1:
        refuse(time, "DESCRIPTOR takes one column, the event time")
    table, *key = data.expressions if call_name(data) else [data]
    if key and kind != "SESSION":
        refuse(key[0], f"{kind} has no PARTITION BY: put these columns in GROUP BY")
    binder = Binder(relation_of(table), library)
    intervals_given = [given[name] for name in names[2:] if name in given]
    pending = windowed(binder, call, time.expressions[0], intervals_given, key)
    # The bounds of an earlier window give way to these.
    own = [
        replace(each, but=each.but | {*_COLUMNS}) if isinstance(each, Rest) else each
        for each in binder.relation.columns
        if isinstance(each, Rest) or each.name not in _COLUMNS
    ]
    types = [Type.TIMESTAMP] * len(_COLUMNS)
    bounds = map(Column, _COLUMNS, pending.columns, types)
    return replace(binder.relation, columns=(*own, *bounds)).called(None)
