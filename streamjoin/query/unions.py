"""UNION ALL: columns meet by their place, or by name where an input does not declare them."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from streamjoin.plan.nodes import Node
from streamjoin.plan.reshaping import GroupBy
from streamjoin.plan.union import Union
from streamjoin.query.dialect import Tree, refuse
from streamjoin.query.functions import times
from streamjoin.query.relations import Clock, Column, Relation, Rest
from streamjoin.query.values import Type, Value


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
    for first, second in zip(*named, strict=True):
        if not (common := first.type.meets(second.type)):
            refuse(
                tree.expression,
                f"{second.name} is {second.type} here and {first.type} before: CAST one",
            )
        columns.append(replace(first, held_as=first.name, type=common, table=None))
        sides = list(zip(relations, (first, second), strict=True))
        spellings = {each.node.schema[own.held_as].time for each, own in sides}
        # Times that are carried alike stay as they came, and so stay time attributes.
        is_timed = all(own.held_as in each.clocks for each, own in sides)
        as_they_came = is_timed or (len(spellings) == 1 and None not in spellings)
        for port, (relation, own) in enumerate(sides):
            column = pl.col(own.held_as)
            if common == Type.DOUBLE != own.type:
                made, name = relation.adding(column.cast(pl.Float64), f"{own.held_as} as double")
            elif common == Type.TIMESTAMP and not as_they_came:
                instant = times.instant_of(Value(column, own.type, tree)).dt.cast_time_unit("us")
                made, name = relation.adding(instant, f"{own.held_as} as time")
            else:
                continue
            kept = (replace(c, held_as=name) if c is own else c for c in made.columns)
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
