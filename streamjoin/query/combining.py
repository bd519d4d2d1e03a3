"""The nodes of one join, and what SQL then calls its columns.

A null key matches nothing. So its row never reaches the join: it is dropped, or if it must stand
alone it goes past, on whichever task it is.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from streamjoin.plan.joins import How, Join, JoinPlan, JoinWindow
from streamjoin.plan.nodes import Node
from streamjoin.plan.plan import is_table
from streamjoin.plan.reshaping import HIDDEN, Bypass, JoinKey, WithBypassed
from streamjoin.plan.updating import RegularJoin
from streamjoin.query.dialect import Tree, refuse
from streamjoin.query.expressions import Binder, Library
from streamjoin.query.filters import filtered
from streamjoin.query.functions import operators
from streamjoin.query.relations import AT_END, Bounds, Clock, Column, Relation, Rest


@dataclass(frozen=True)
class Side:
    relation: Relation
    key: Sequence[Tree] = ()
    # The time attribute that the join's window goes by.
    time: str | None = None


def combined(
    sides: Sequence[Side],
    window: JoinWindow,
    how: How,
    library: Library,
    conditions: Sequence[Tree] = (),
    *,
    flipped: bool = False,
) -> Relation:
    """If `flipped`, it is the last side that is the join's first input."""
    order = slice(None, None, -1 if flipped else 1)
    relations, keys, copied = _keyed(sides[order], library)
    names = _names(relations)
    inputs = tuple(
        each.node if is_table(each.node) else JoinKey((each.node,), key)
        for each, key in zip(relations, keys, strict=True)
    )
    streams = sum(not is_table(each) for each in inputs)
    plan = JoinPlan(names, keys, streams, None, window, how)
    join = (RegularJoin if window.kind == "bounded" else Join)(inputs, plan)
    prefixed = [_prefixed(each, f"{name}_") for each, name in zip(relations, names, strict=True)]
    made = Relation(join, tuple(column for each in prefixed[order] for column in each.columns))
    made = _with_times(made, prefixed, window, how)
    if how != "full":
        made = replace(made, keyed_as={f"{names[0]}_{own}": key for own, key in copied.items()})
    if how == "inner":
        return filtered(made, conditions, library)
    if conditions:
        binder = Binder(made, library)
        where = operators.balanced(
            lambda a, b: a & b, [binder.condition(c, "ON") for c in conditions]
        )
        if binder.relation.node is not join:
            refuse(
                conditions[0],
                "in the ON of an outer join, name each column's table, and call your own "
                "functions in a subquery",
            )
        join = replace(join, plan=replace(plan, where=where))
    alone = [
        Bypass((JoinKey((each.node,), key, nulls=True),), name, keys[0])
        for each, key, name in list(zip(relations, keys, names, strict=True))[: 1 + (how == "full")]
        if key
    ]
    node: Node = WithBypassed((join, *alone)) if alone else join
    return made.then(node)


def _keyed(
    sides: Sequence[Side], library: Library
) -> tuple[list[Relation], tuple[tuple[str, ...], ...], dict[str, str]]:
    """Each side with its key in columns of their own, since a join keeps only the first side's.

    Also their names, and the columns of the first side that they are copies of.
    """
    binders = [Binder(each.relation, library) for each in sides if not is_table(each.relation.node)]
    keys: list[list[str]] = [[] for _ in binders]
    copied = {}
    for place, trees in enumerate(zip(*(each.key for each in sides[: len(binders)]), strict=True)):
        values = [binder.value(tree) for binder, tree in zip(binders, trees, strict=True)]
        given = operators.as_keys(values) if values[1:] else [values[0].expression]
        for binder, key, expression in zip(binders, keys, given, strict=True):
            binder.relation, name = binder.relation.adding(expression, f"key{place}")
            key.append(name)
        if given[0] is values[0].expression and values[0].column is not None:
            copied[values[0].column] = keys[0][-1]
    tables = [each.relation for each in sides[len(binders) :]]
    # A table has no such columns, and so keeps all its own.
    keys += [[f"{HIDDEN}key{place}" for place in range(len(keys[0]))] for _ in tables]
    return [*(each.relation for each in binders), *tables], tuple(map(tuple, keys)), copied


def _names(relations: Sequence[Relation]) -> tuple[str, ...]:
    """What the join puts in front of columns. No one of them can be taken for another's."""
    names: list[str] = []
    for each in relations:
        name = re.sub(r"[\W_]+", "-", "-".join(each.tables)).strip("-") or "rows"
        while name in names:
            name += "'"
        names.append(name)
    return tuple(names)


def _prefixed(relation: Relation, prefix: str) -> Relation:
    def moved(each: Column | Rest) -> Column | Rest:
        if isinstance(each, Rest):
            return replace(each, prefix=prefix + each.prefix)
        return replace(each, held_as=prefix + each.held_as)

    return replace(
        relation,
        columns=tuple(map(moved, relation.columns)),
        clocks={prefix + name: clock for name, clock in relation.clocks.items()},
        bounds=tuple(Bounds(prefix + b.start, prefix + b.end, b.window) for b in relation.bounds),
    )


def _with_times(
    made: Relation, inputs: Sequence[Relation], window: JoinWindow, how: How
) -> Relation:
    """A result has the latest of its rows' times. An input that may be absent has none to give."""
    if window.kind == "bounded" or how == "full" or window.direction != "backward":
        return made
    clocks: dict[str, Clock] = {}
    kept = inputs if how == "inner" and window.kind == "time" else inputs[:1]
    for port, each in enumerate(kept):
        later = max(window.reach(min(port, 1))[1], 0) if window.kind == "time" else 0
        clocks |= {name: Clock(low - later, high) for name, (low, high) in each.clocks.items()}
    bounds = tuple(b for each in kept for b in each.bounds if clocks[b.end] == AT_END)
    return replace(made, clocks=clocks, bounds=bounds)
