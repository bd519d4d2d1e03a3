"""Which earlier aggregates a column's values are computed from, whatever those are named.

With this, an edit tells a column that was only renamed from one that now means something else.
"""

from collections.abc import Sequence

from streamjoin.plan import terms, uses
from streamjoin.plan.keyed import Reduce, part_of
from streamjoin.plan.nodes import Node
from streamjoin.plan.rowwise import WithColumns
from streamjoin.plan.signals import Signals
from streamjoin.plan.user_code import spelled
from streamjoin.windows.aggregates import Aggregate, Column


def aggregates_behind(node: Node, column: str) -> set[str]:
    if isinstance(node, Signals) and column in node.signals:
        return _read(node.inputs[0], [node.signals[column].column])
    if isinstance(node, Reduce):
        return {
            each
            for name, aggregate in node.spec.aggregates.items()
            if column in aggregate.columns(name)
            for each in (
                f"{part_of(aggregate)}{column.removeprefix(name)} {node.form}",
                *aggregates_read(node, aggregate),
                *_finishes(aggregate),
            )
        }
    return {each for origin in _made_of(node, column) for each in aggregates_behind(*origin)}


def aggregates_read(node: Reduce, aggregate: Aggregate) -> set[str]:
    rows = node.inputs[0]
    if node.spec.rollup and isinstance(rows, Reduce):
        return aggregates_read(rows, aggregate)
    return _read(rows, _columns(aggregate))


def _read(rows: Node, used: Sequence[Column]) -> set[str]:
    """With the expressions in full, since the text that a part is known by leaves options out."""
    names = (n for c in used for n in ([c] if isinstance(c, str) else c.meta.root_names()))
    return {each for name in names for each in aggregates_behind(rows, name)} | set(_exact(used))


def expressions_of(aggregate: Aggregate) -> list[str]:
    return _exact(_columns(aggregate)) + _finishes(aggregate)


def _finishes(aggregate: Aggregate) -> list[str]:
    """The code of a user's own. It decides the results, but not the state that they are made of."""
    inputs = aggregate.inputs.items()
    named = [f"{name}={part_of(each)} {_finishes(each)}" for name, each in inputs]
    return [f"{spelled(aggregate.finish)} {sorted(named)}"] if inputs else []


def _columns(aggregate: Aggregate) -> list[Column]:
    return [column for part in aggregate.parts for column in part.columns]


def _exact(used: Sequence[Column]) -> list[str]:
    return [terms.exact(terms.parse(each)) for each in used if not isinstance(each, str)]


def is_carried(node: Node, column: str) -> bool:
    """Whether it has an aggregate's own values, and not some that were computed from those."""
    if isinstance(node, Reduce):
        return True
    if isinstance(node, Signals) and column in node.signals:
        return False
    if isinstance(node, WithColumns) and column in node.made and not uses.copied(node.made[column]):
        return False
    return any(is_carried(*origin) for origin in _made_of(node, column))


def _made_of(node: Node, column: str) -> list[tuple[Node, str]]:
    if isinstance(node, WithColumns) and column in node.made:
        return [(node.inputs[0], name) for name in node.made[column].expression.meta.root_names()]
    if len(node.inputs) == 1:
        # A function is taken to pass a column on under its name.
        return [(node.inputs[0], column)]
    return [(node.inputs[port], own) for port, own in node.origins(column)[:1] if node.inputs]
