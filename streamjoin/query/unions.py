"""UNION ALL: columns meet by their place, or by name where an input does not declare them."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from streamjoin.plan.nodes import Node
from streamjoin.plan.reshaping import GroupBy
from streamjoin.plan.union import Union
from streamjoin.query.dialect import Tree, refuse
from streamjoin.query.relations import Clock, Column, Relation, Rest
from streamjoin.query.values import Type


def united(relations: Sequence[Relation], tree: Tree) -> Relation:
    relations = [each.assigned() for each in relations]
    named = [[c for c in each.columns if isinstance(c, Column)] for each in relations]
    is_open = any(each.is_open for each in relations)
    if is_open and len({tuple(c.name for c in own) for own in named}) > 1:
        refuse(tree.expression, "beside an undeclared *, columns meet by name: name them alike")
    if len(named[0]) != len(named[1]):
        refuse(
            tree.expression,
            f"this has {len(named[1])} columns, and the query before it {len(named[0])}",
        )
    columns = []
    for place, (first, second) in enumerate(zip(*named, strict=True)):
        if not (common := first.type.meets(second.type)):
            refuse(
                tree.expression,
                f"{second.name} is {second.type} here and {first.type} before: CAST one",
            )
        columns.append(replace(first, held_as=first.name, type=common, table=None))
        for port, own in enumerate((first, second)):
            if common == Type.DOUBLE != own.type:
                widened = pl.col(own.held_as).cast(pl.Float64)
                made, name = relations[port].adding(widened, f"{own.held_as} as double")
                kept = (
                    replace(c, held_as=name) if c is named[port][place] else c for c in made.columns
                )
                relations[port] = replace(made, columns=tuple(kept))
    inputs: list[Node] = []
    clocks: list[dict[str, Clock]] = []
    for each in relations:
        keyless = replace(each, node=GroupBy((each.node,), ()), keyed_as={})
        inputs.append(project := keyless.projected([column.name for column in columns]))
        clocks.append({project.names[n]: c for n, c in each.clocks.items() if n in project.names})
    shared = {
        name: Clock(min(own.low, other.low), max(own.high, other.high))
        for name, own in clocks[0].items()
        if (other := clocks[1].get(name))
    }
    if is_open:
        return Relation(Union(tuple(inputs)), (Rest(),), shared)
    return Relation(Union(tuple(inputs)), tuple(columns), shared)
