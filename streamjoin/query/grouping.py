"""GROUP BY and DISTINCT: by window where the keys have a window's bounds, or else for ever."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import polars as pl
from sqlglot import exp

from streamjoin.plan.keyed import Reduce
from streamjoin.plan.reshaping import GroupBy, ShiftTime
from streamjoin.plan.updating import Totals, check_total, reduction
from streamjoin.query import literals, names, windows
from streamjoin.query.aggregates import Aggregates, is_aggregate
from streamjoin.query.dialect import Tree, bare, blaming, call_name, only, refuse, spelt
from streamjoin.query.expressions import Binder, Library
from streamjoin.query.relations import AT_END, MILLISECOND, Bounds, Clock, Pending, Relation
from streamjoin.query.values import Type, Value
from streamjoin.windows import aggregates
from streamjoin.windows.aggregates import Aggregate
from streamjoin.windows.kinds import Window

_START, _END = "window_start", "window_end"
_SETS = "write a GROUP BY for each set of columns, and combine them with UNION ALL"
_BOUND_OF = {"START": 0, "END": 1, "ROWTIME": 2}


def _parts(tree: Tree) -> Iterator[Tree]:
    """The parts of a tree that are evaluated on a group, less the function before an OVER."""
    for each in tree.iter_expressions():
        if not (isinstance(tree, exp.Window) and each is tree.this):
            yield each
            continue
        while isinstance(each, exp.Filter | exp.IgnoreNulls | exp.RespectNulls):
            yield from [each.expression] if isinstance(each, exp.Filter) else []
            each = each.this
        yield from each.iter_expressions()


def has_aggregate(tree: Tree, library: Library) -> bool:
    if isinstance(tree, exp.Query):
        return False
    return is_aggregate(tree, library) or any(has_aggregate(p, library) for p in _parts(tree))


def selected(select: exp.Select, relation: Relation, tree: Tree) -> Tree:
    """What a name stands for if only SELECT gives it, or else the tree itself."""
    if not isinstance(tree, exp.Column) or tree.table or relation.candidates(None, tree.name)[0]:
        return tree
    # What SELECT itself reads is a column of the input, declared or not.
    read = (each for item in select.expressions for each in item.find_all(exp.Column))
    if _is_unit(tree) or tree.name in (each.name for each in read if not _is_unit(each)):
        return tree
    named = (item for item in select.expressions if isinstance(item, exp.Alias))
    return next((item.this for item in named if item.alias == tree.name), tree)


def grouped(binder: Binder, select: exp.Select, users: Sequence[Tree]) -> None:
    """Makes the binder's rows groups, and tells it what the parts of `users` are in those."""
    group, before = select.args.get("group") or exp.Group(), binder.relation
    only(group, "expressions", advice=dict.fromkeys(["rollup", "cube", "grouping_sets"], _SETS))
    trees = [_key(select, before, each) for each in group.expressions]
    calls = [each for each in trees if call_name(each) in windows.KINDS]
    trees = [each for each in trees if call_name(each) not in windows.KINDS]
    if calls[1:]:
        refuse(calls[1], "a GROUP BY has one window: aggregate the first's results again")
    values = {names.spelling(before, each): binder.lazy(each) for each in trees}
    held = {text: binder.hold(value) for text, value in values.items()}
    keys, bounds = list(held.values()), None
    if calls:
        time, *intervals = calls[0].expressions or [calls[0]]
        bounds = windows.windowed(binder, calls[0], time, intervals, trees).columns
        keys += bounds[:2]
    results, uses = Aggregates(binder), list[tuple[Tree, str, Value]]()

    def visit(tree: Tree) -> None:
        name = call_name(tree) or ""
        kind, _, bound = name.partition("_")
        if isinstance(tree, exp.Query) or id(tree) in binder.made:
            return
        if is_aggregate(tree, binder.library):
            results.add(tree, tree)
        elif kind in windows.KINDS and bound in _BOUND_OF:
            same = calls and call_name(calls[0]) == kind
            given = [[names.spelling(before, a) for a in c.expressions] for c in (tree, *calls)]
            if not (bounds and same and given[0] == given[1]):
                refuse(tree, f"{name} needs a GROUP BY {kind}(…) with the same arguments")
            keys.append(column := bounds[_BOUND_OF[bound]])
            uses.append((tree, column, Value(pl.col(column), Type.TIMESTAMP, tree)))
        elif isinstance(tree, exp.Ordered):
            # It is spelt just as what it orders by.
            visit(tree.this)
        elif (text := names.spelling(before, tree)) in held:
            uses.append((tree, held[text], values[text]))
        elif isinstance(tree, exp.Star) and isinstance(tree.parent, exp.Anonymous):
            return
        elif isinstance(tree, exp.Column | exp.Star):
            if tree.is_star or not isinstance(tree, exp.Column):
                refuse(tree, "with GROUP BY or an aggregate, name each column in place of *")
            if _is_unit(tree):
                return
            names.resolve(before, tree)
            refuse(tree, f"{spelt(tree)} must be in GROUP BY, or inside an aggregate such as MAX")
        else:
            for part in _parts(tree):
                visit(part)

    for user in users:
        visit(user)
    binder.relation, renamed = aggregated(binder.relation, keys, results.by_name, results.trees)
    for tree, column, value in uses:
        binder.made[id(tree)] = replace(value, expression=pl.col(renamed[column]))


def _is_unit(tree: Tree) -> bool:
    is_first = tree.arg_key == "expressions" and tree.index == 0
    return is_first and call_name(tree.parent) in ("TIMESTAMPADD", "TIMESTAMPDIFF")


def _key(select: exp.Select, relation: Relation, tree: Tree) -> Tree:
    if isinstance(tree, exp.Rollup | exp.Cube | exp.GroupingSets | exp.Tuple):
        refuse(tree, _SETS)
    if not tree.is_int:
        return bare(selected(select, relation, tree))
    if not 1 <= (place := literals.whole(tree)) <= len(select.expressions):
        refuse(tree, f"SELECT has no column {place}")
    return bare(select.expressions[place - 1].unalias())


def aggregated(
    relation: Relation,
    keys: Sequence[str],
    results: Mapping[str, Aggregate],
    trees: Mapping[str, Tree] = {},
) -> tuple[Relation, dict[str, str]]:
    """The groups, which have no names for their columns yet, and what each key is called there."""
    pending = relation.pending
    if not (pending and {pending.start, pending.end} <= {*keys}):
        pending, relation = None, relation.assigned()
    renamed = {name: name for name in keys if not (pending and name in pending.columns)}
    for name in sorted({_START, _END} & {*renamed}):
        relation, renamed[name] = relation.adding(pl.col(name), name)
    node = GroupBy((relation.node,), tuple(renamed.values()))
    bounds = [each for each in relation.bounds if {each.start, each.end} <= {*keys}]
    if not (pending or bounds):
        for name, each in results.items():
            with blaming(trees[name]):
                check_total(each)
        return Relation(Totals((node,), results), ()), renamed
    window = pending.window if pending else _instants(bounds[0].window)
    counted = {relation.spare_name("rows"): aggregates.count()}
    spec = reduction(node, window, results or counted)
    spec.check()
    made = Relation(Reduce((node,), spec), ())
    if pending:
        if not window.on_grid and {*pending.key} != {*renamed}:
            refuse(pending.tree, "GROUP BY just this SESSION's PARTITION BY columns and its bounds")
        made, own = _with_bounds(made, pending, with_last=pending.last in keys)
        return made, renamed | own
    clocks = {renamed[n]: c for n, c in relation.clocks.items() if n in keys and c.low == c.high}
    kept = tuple(Bounds(renamed[each.start], renamed[each.end], each.window) for each in bounds)
    return replace(made, clocks=clocks, bounds=kept), renamed


def _instants(window: Window) -> Window:
    """Rows of one window have one event time, its last instant. This has just that for its own."""
    is_fine = any(each.length % MILLISECOND for each in window.extents())
    return Window.of("1us" if is_fine else "1ms", origin="epoch")


def _with_bounds(
    made: Relation, pending: Pending, *, with_last: bool
) -> tuple[Relation, dict[str, str]]:
    window, end, clock = pending.window, _END, AT_END
    if window.on_grid:
        made = replace(made, bounds=(Bounds(_START, _END, window),))
    else:
        # Our sessions end at their last row, and Flink's a gap later.
        end, clock = made.spare_name(_END), Clock(window.silence, window.silence)
        made = made.then(ShiftTime((made.node,), end, _END, window.silence))
    names, clocks = {pending.start: _START, pending.end: end}, {end: clock}
    if with_last:
        last = names[pending.last] = made.spare_name("window_time")
        clocks = {last: Clock(clock.low - MILLISECOND, clock.high - MILLISECOND), **clocks}
        made = made.then(ShiftTime((made.node,), last, end, -MILLISECOND))
    return replace(made, clocks=clocks), names
