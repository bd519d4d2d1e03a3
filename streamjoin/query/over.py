"""OVER: aggregates of earlier rows, LAG and signals, and numbering rows to keep the first."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl
from sqlglot import exp

from streamjoin.plan import signals
from streamjoin.plan.nodes import Node
from streamjoin.plan.over import Over, WindowRank
from streamjoin.plan.reshaping import GroupBy
from streamjoin.plan.rowwise import Filter, WithColumns
from streamjoin.plan.updating import Numbering, Rank, Ranking, SortKey
from streamjoin.query import literals, names
from streamjoin.query.aggregates import Aggregates, arguments, is_aggregate
from streamjoin.query.dialect import Tree, blaming, call_name, nearest, only, refuse
from streamjoin.query.expressions import Binder
from streamjoin.query.functions import operators
from streamjoin.query.relations import Relation
from streamjoin.query.values import Type, Value
from streamjoin.windows import aggregates
from streamjoin.windows.durations import spell
from streamjoin.windows.kinds import Window

_NUMBERINGS: dict[str | None, Numbering] = {
    "ROW_NUMBER": "row_number",
    "RANK": "rank",
    "DENSE_RANK": "dense_rank",
}
_EVER = Window.of("all", "1row")
_FRAMES = (
    "a frame ends at the CURRENT ROW, and begins there, at n PRECEDING or at UNBOUNDED PRECEDING"
)


def calls_in(trees: Sequence[Tree]) -> Iterator[exp.Window]:
    for tree in trees:
        parts = tree.walk(prune=lambda each: isinstance(each, exp.Window | exp.Query))
        yield from (each for each in parts if isinstance(each, exp.Window))


def spell_out(select: exp.Select, users: Sequence[Tree]) -> None:
    """Put what a WINDOW clause has named into each OVER that uses it."""
    named = {each.name: each for each in select.args.get("windows") or ()}
    for over in calls_in(users):
        if name := over.alias:
            if name not in named:
                refuse(over, f"there is no window {name}{nearest(name, named)}")
            own = named[name].copy()
            for part in ("partition_by", "order", "spec"):
                over.set(part, over.args.get(part) or own.args.get(part))
            over.set("alias", None)


def lower(binder: Binder, users: Sequence[Tree], named: Relation) -> None:
    """Add each OVER's result to the binder's rows. Ranks come last, since they have no time.

    Their names are those of `named`, the rows before any GROUP BY.
    """
    alike: dict[str, list[exp.Window]] = {}
    for over in sorted(calls_in(users), key=lambda each: call_name(each.this) in _NUMBERINGS):
        only(over, "this", "partition_by", "order", "spec", "over")
        parts = [
            *(over.args.get("partition_by") or ()),
            over.args.get("order"),
            over.args.get("spec"),
        ]
        text = repr([names.spelling(named, each) for each in parts if each])
        own = "" if _is_aggregate(binder, over) else names.spelling(named, over.this)
        alike.setdefault(text + own, []).append(over)
    for calls in alike.values():
        binder.relation = binder.relation.assigned()
        if not calls[0].args.get("order"):
            refuse(calls[0], "OVER needs an ORDER BY. For totals of whole groups, join a GROUP BY")
        with blaming(calls[0]):
            if call_name(calls[0].this) in _NUMBERINGS:
                _numbered(binder, calls[0])
            elif _is_aggregate(binder, calls[0]):
                _aggregated(binder, calls)
            else:
                _signal(binder, calls[0])
        for each in () if _is_aggregate(binder, calls[0]) else calls[1:]:
            binder.made[id(each)] = binder.made[id(calls[0])]


def _is_aggregate(binder: Binder, over: exp.Window) -> bool:
    """Whether a call is an aggregate. INCREASE is one in a GROUP BY, but with OVER a signal."""
    is_signal = call_name(over.this) in binder.library.signals
    return is_aggregate(over.this, binder.library) and not is_signal


def _partition(binder: Binder, over: exp.Window) -> tuple[str, ...]:
    trees = over.args.get("partition_by") or ()
    return tuple(dict.fromkeys(binder.hold(binder.value(each)) for each in trees))


def _in_time(binder: Binder, over: exp.Window) -> Node:
    """The rows by their partition, in the order of their time."""
    key, (first, *more) = _partition(binder, over), over.args["order"].expressions
    column = binder.relation.clock(binder.value(first.this), "ORDER BY in OVER")
    if more or first.args.get("desc"):
        refuse(more[0] if more else first, "order by event time alone, and ascending")
    binder.relation = binder.relation.timed_by(column)
    return GroupBy((binder.relation.node,), key)


def _frame(over: exp.Window) -> tuple[Window, bool]:
    """An OVER's window, and whether it includes later rows of a row's own time."""
    if not (spec := over.args.get("spec")):
        return _EVER, True
    only(spec, "kind", "start", "start_side", "end", advice={"end_side": _FRAMES})
    start, kind = spec.args["start"], spec.text("kind").upper()
    is_here = str(start).upper() == "CURRENT ROW"
    if not (is_here or spec.text("start_side").upper() == "PRECEDING") or kind == "GROUPS":
        refuse(spec, _FRAMES)
    if str(start).upper() == "UNBOUNDED":
        return _EVER, kind == "RANGE"
    if kind == "ROWS":
        return Window.of(f"{1 if is_here else literals.whole(start) + 1}rows", "1row"), False
    # Our windows leave out the instant at which they begin, and SQL's do not.
    return Window.of(spell(1 if is_here else literals.length(start) + 1), "1row"), True


def _aggregated(binder: Binder, calls: Sequence[exp.Window]) -> None:
    results = Aggregates(binder)
    for each in calls:
        results.add(each.this, each)
    window, peers = _frame(calls[0])
    node = Over((_in_time(binder, calls[0]),), window, results.by_name, peers)
    node.as_reduce.spec.check()
    binder.relation = binder.relation.then(node)


def _signal(binder: Binder, over: exp.Window) -> None:
    skips = isinstance(over.this, exp.IgnoreNulls)
    call = over.this.this if skips or isinstance(over.this, exp.RespectNulls) else over.this
    name, known = call_name(call) or call.key.upper(), binder.library.signals
    if name == "LEAD":
        refuse(
            call, "LEAD is not supported, since it would wait for ever: use LAG from the later row"
        )
    if name not in known:
        refuse(
            call, f"{name} cannot go before OVER{nearest(name, [*known, *map(str, _NUMBERINGS)])}"
        )
    if over.args.get("spec"):
        refuse(over.args["spec"], f"{name} takes no frame")
    if name == "LAG":
        made, kind = _lag(binder, call, skips=skips)
    else:
        given = arguments(call, known[name], lambda tree: binder.hold(binder.value(tree)))
        made, kind = known[name](*given.args, **given.kwargs), Type.ANY
    node, (read,) = signals.lowered(_in_time(binder, over), [made])
    relation, held = binder.relation.then(node).adding(read, f"{name.lower()} {_of(read)}")
    binder.relation = relation.then(signals.DropSignals((relation.node,)))
    binder.made[id(over)] = Value(pl.col(held), kind, over)


def _of(expression: pl.Expr) -> str:
    return ", ".join(expression.meta.root_names()).replace(signals.PREFIX, "")


def _lag(binder: Binder, call: Tree, *, skips: bool) -> tuple[pl.Expr, Type]:
    if not 1 <= len(call.expressions) <= 3:
        refuse(call, "write LAG(value), LAG(value, rows) or LAG(value, rows, default)")
    value, *more = call.expressions
    given, rows = binder.value(value), literals.whole(more[0]) if more else 1
    if not rows:
        return given.expression, given.type
    # It says what is wrong with the number of rows.
    binder.library.signals["LAG"]("", rows)

    def earlier(of: Value) -> pl.Expr:
        return signals.Signal("lag" if skips else "previous", binder.hold(of), rows).expression()

    lagged = replace(given, expression=earlier(given))
    if not more[1:]:
        return lagged.expression, given.type
    exists = lagged.expression if skips else earlier(Value(pl.lit(True), Type.BOOLEAN, call))
    return operators.chosen([exists.is_not_null()], [lagged, binder.value(more[1])])


def _numbered(binder: Binder, over: exp.Window) -> None:
    if over.args.get("spec") or over.this.expressions:
        refuse(over, f"write {call_name(over.this)}() OVER (PARTITION BY key ORDER BY value)")
    numbering, key = _NUMBERINGS[call_name(over.this)], _partition(binder, over)
    by = tuple(
        SortKey(binder.hold(binder.value(o.this)), bool(o.args.get("desc")), o.args["nulls_first"])
        for o in over.args["order"].expressions
    )
    relation = binder.relation
    name = relation.spare_name(numbering)
    binder.made[id(over)] = Value(pl.col(name), Type.INTEGER, over)
    by_time = len(by) == 1 and by[0].column in relation.clocks and numbering == "row_number"
    latest_first = by_time and by[0].descending
    bounds = next((b for b in relation.bounds if {b.start, b.end} <= {*key}), None)
    if bounds:
        rows = GroupBy(
            (relation.node,), tuple(k for k in key if k not in (bounds.start, bounds.end))
        )
        latest_first = by[-1].descending and relation.node.schema[by[-1].column].time is not None
        binder.relation = relation.then(
            WindowRank((rows,), by, name, None, numbering, latest_first)
        )
    elif by_time and not latest_first:
        counted = Over((_in_time(binder, over),), _EVER, {name: aggregates.count()})
        binder.relation = binder.relation.then(counted)
    else:
        node = Rank((GroupBy((relation.node,), key),), by, name, None, numbering, latest_first)
        versions = replace(relation, primary_key=key) if latest_first else None
        binder.relation = Relation(node, relation.columns, versions=versions)


def limited(node: Node, column: str, limit: int) -> Node | None:
    """With only so many rows kept by the step that numbers them, if that is the last with state."""
    if isinstance(node, Ranking) and node.name == column:
        return replace(node, limit=min(limit, node.limit or limit))
    if type(node) in (WithColumns, Filter) and (made := limited(node.inputs[0], column, limit)):
        return replace(node, inputs=(made,))
    return None
