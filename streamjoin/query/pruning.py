"""Leaving out the columns that a script declares or computes, and never uses."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from streamjoin.plan.nodes import Node, Scan, in_order
from streamjoin.plan.optimiser import rebuilt
from streamjoin.plan.plan import Plan
from streamjoin.plan.reshaping import HIDDEN
from streamjoin.plan.rowwise import WithColumns


def pruned(outputs: Mapping[str, Node], given: set[Node]) -> Mapping[str, Node]:
    """The plan without unused columns. The `given` nodes are the user's, and stay as they are."""
    plan = Plan("", outputs, in_order(outputs.values()))
    while (smaller := rebuilt(plan, partial(_pruned, plan, given))).outputs != plan.outputs:
        plan = smaller
    return plan.outputs


def _pruned(plan: Plan, given: set[Node], old: Node, node: Node) -> Node:
    demand = plan.demands[old]
    wanted = {part for name in demand.names for part in (name, name.partition(".")[0])}
    if old in given:
        return node
    if (source := node.source) and not demand.rest and not wanted >= source.columns.keys():
        used = {name: kind for name, kind in source.columns.items() if name in wanted}
        return Scan((), replace(source, columns=used))
    if type(node) is WithColumns:
        kept = [
            t.expression for name, t in node.made.items() if name in wanted or HIDDEN not in name
        ]
        if len(kept) < len(node.expressions):
            return replace(node, expressions=tuple(kept)) if kept else node.inputs[0]
    return node
