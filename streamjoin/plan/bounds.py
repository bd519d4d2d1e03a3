"""What the filters just after a source say of its rows, so that it may leave files unread."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from streamjoin.plan.nodes import Node
from streamjoin.plan.plan import Plan
from streamjoin.plan.rowwise import Filter
from streamjoin.plan.terms import Term

_COMPARISONS = {"Eq": "==", "Boolean.IsIn": "==", "Lt": "<", "LtEq": "<=", "Gt": ">", "GtEq": ">="}
_MOST_VALUES = 200


class Bound(NamedTuple):
    """A row counts only if its column compares so with one of the values."""

    column: str
    comparison: str
    values: list[Any]


def bounds(plan: Plan, node: Node) -> list[Bound]:
    found: list[Bound] = []
    while len(consumers := plan.consumers[node]) == 1 and node not in plan.outputs.values():
        node = consumers[0][0]
        if not isinstance(node, Filter):
            break
        found += _of(node.terms[0])
    return found


def _of(term: Term) -> Iterator[Bound]:
    if term.operation == "And":
        for each in term.arguments:
            yield from _of(each)
    elif term.operation in _COMPARISONS and len(term.arguments) == 2:
        column, literal = term.arguments
        if (column.operation, literal.operation) == ("Column", "Literal"):
            values = literal.detail if isinstance(literal.detail, list) else [literal.detail]
            if 0 < len(values) <= _MOST_VALUES:
                yield Bound(column.detail, _COMPARISONS[term.operation], values)
