"""A job as it is declared: nodes that say how to make operators, and nothing that runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from streamjoin.formats.source import Source
from streamjoin.operators.base import Operator, Setup

# Which task has a row when a job has several: the one of its key, the first, or any.
Placement = Literal["key", "first", "any"]


@dataclass(frozen=True, eq=False)
class Node:
    kind: str
    # What it does, in words. For a node with state, a job may resume only while this is the same.
    text: str
    inputs: tuple["Node", ...] = ()
    make: Callable[[Setup], Operator] | None = None
    source: Source | None = None
    stateful: bool = False
    # Whether its results depend on the order of rows of equal time, and whether it merges states.
    uses_order: bool = False
    rollup: bool = False
    # Where it needs its input rows to be, and where its own are.
    needs: Placement = "any"
    placement: Placement = "any"
    # The columns that it takes as keys, and more for `explain` to say.
    key: tuple[str, ...] = ()
    plan: object = None


def in_order(ends: Iterable[Node]) -> dict[Node, str]:
    """Every node after its inputs, with a name that stays when steps without state change."""
    named: dict[Node, str] = {}

    def visit(node: Node) -> None:
        if node not in named:
            for each in node.inputs:
                visit(each)
            earlier = sum(other.kind == node.kind for other in named)
            named[node] = f"{node.kind}-{earlier + 1}" if earlier else node.kind

    for end in ends:
        visit(end)
    return named
