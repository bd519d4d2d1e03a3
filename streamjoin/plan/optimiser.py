"""Rewrites that leave a job's results as they are: sharing equal work, and filtering early.

Steps keep the names that they were declared with, since state is stored under those. Columns are
pruned without a rewrite: see `Plan.demands`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from types import FunctionType
from typing import Any

import polars as pl

from streamjoin.plan import uses
from streamjoin.plan.common import with_common_terms
from streamjoin.plan.joins import Join
from streamjoin.plan.nodes import Node, in_order, numbered
from streamjoin.plan.origins import anchored
from streamjoin.plan.plan import Plan
from streamjoin.plan.rowwise import Filter, Prefilter, WithColumns
from streamjoin.plan.terms import Term


def optimise(plan: Plan, *, resumes: bool) -> Plan:
    """A job that `resumes` may be edited. So it shares no source and no state, which an edit may
    part again, and its joins hold the rows that only a looser filter would pass."""
    plan = _shared(replace(plan, declared=plan.outputs), resumes)
    for name in [name for node, name in plan.names.items() if isinstance(node, Filter)]:
        plan = _moved_up(plan, name)
    for name in [name for node, name in plan.names.items() if isinstance(node, WithColumns)]:
        plan = _with_common_terms(plan, name)
    if resumes:
        return plan
    for name in [name for node, name in plan.names.items() if isinstance(node, Filter | Join)]:
        for condition in _conditions(_named(plan, name)):
            plan = _prefiltered(plan, _named(plan, name), condition)
    return plan


def rebuilt(plan: Plan, change: Callable[[Node, Node], Node]) -> Plan:
    """`change` gets each node as it was, and as it is on its new inputs."""
    new: dict[Node, Node] = {}
    names: dict[Node, str] = {}
    for node, name in plan.names.items():
        inputs = tuple(new[each] for each in node.inputs)
        new[node] = change(node, node if inputs == node.inputs else replace(node, inputs=inputs))
        names.setdefault(new[node], name)
    outputs = {name: new[node] for name, node in plan.outputs.items()}
    order = in_order(outputs.values())
    for node in order:
        names.setdefault(node, numbered(node.kind, names))
    return replace(plan, outputs=outputs, names={node: names[node] for node in order})


def with_origin(plan: Plan, origin: str) -> Plan:
    return rebuilt(plan, lambda _, node: anchored(node, origin))


def _named(plan: Plan, name: str) -> Node:
    return next(node for node, each in plan.names.items() if each == name)


def _shared(plan: Plan, resumes: bool) -> Plan:
    known: dict[str, list[Node]] = {}

    def first_alike(_: Node, node: Node) -> Node:
        if resumes and (node.stateful or node.source):
            return node
        candidates = known.setdefault(node.signature, [])
        candidates.append(node)
        return next(each for each in candidates if _alike(each, node))

    return rebuilt(plan, first_alike)


def _alike(a: Any, b: Any) -> bool:
    """Whether two values are really equal.

    Equal signatures are not enough: they omit a function's code.
    """
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, pl.Expr):
        return a.meta.eq(b)
    if isinstance(a, FunctionType):
        # Ours are closures made anew by each call, such as sj.mean("v"). A user's may keep things.
        ours = a.__code__ is b.__code__ and a.__module__.startswith("streamjoin.")
        cells = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (a, b))
        return ours and _alike(*cells)
    if is_dataclass(a):
        if isinstance(a, Node) and a.inputs != b.inputs:
            return False
        return all(_alike(getattr(a, each.name), getattr(b, each.name)) for each in fields(a))
    if isinstance(a, Mapping):
        return _alike(tuple(a.items()), tuple(b.items()))
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(_alike, a, b))
    return isinstance(a, str | int | float) and bool(a == b)


def _private(plan: Plan, node: Node) -> bool:
    """Whether only one step sees its rows."""
    return len(plan.consumers[node]) == 1 and node not in plan.outputs.values()


def _moved_up(plan: Plan, name: str) -> Plan:
    """A filter goes before the steps that compute columns which it does not use."""
    node = _named(plan, name)
    before, columns = node.inputs[0], node.terms[0].expression.meta.root_names()
    passes = not isinstance(before, Filter | Join) and before.filtered_through(0)
    unchanged = all(list(before.origins(each)) == [(0, each)] for each in columns)
    if not (passes and unchanged and _private(plan, before)) or uses.selects(node.terms[0]):
        return plan
    early = replace(node, inputs=before.inputs)
    late = replace(before, inputs=(early,))
    swapped = {before: early, node: late}
    moved = rebuilt(plan, lambda old, new: swapped.get(old, new))
    names = moved.names | {early: name, late: plan.names[before]}
    return _moved_up(replace(moved, names=names), name)


def _with_common_terms(plan: Plan, name: str) -> Plan:
    node = _named(plan, name)
    assert isinstance(node, WithColumns)
    before = node.inputs[0]
    # A hidden column must not be taken for one of the rows' own.
    if node.wants_all(plan.demands[node]):
        return plan
    with_filter = (
        isinstance(before, Filter)
        and _private(plan, before)
        and not plan.demands[before.inputs[0]].rest
    )
    changed, early = with_common_terms(node, with_filter=with_filter)
    if changed is node:
        return plan
    swapped = {node: changed, before: early or before}
    return rebuilt(plan, lambda old, new: swapped.get(old, new))


def _conditions(node: Node) -> Iterator[Term]:
    """The conditions that every result of the step must meet."""
    waiting = [] if isinstance(node, Join) and node.plan.how != "inner" else list(node.terms)
    while waiting:
        term = waiting.pop(0)
        if term.operation == "And":
            waiting += term.arguments
        elif not uses.selects(term) and all(t.serialised is not None for t in term.walk()):
            yield term


def _prefiltered(plan: Plan, start: Node, condition: Term) -> Plan:
    """With the condition also tested as far up as it may be, if that is before a join."""
    columns = {name: name for name in condition.expression.meta.root_names()}
    at = start.inputs[0] if isinstance(start, Filter) else start
    edge: tuple[Node, int, dict[str, str]] | None = None
    while columns and (at is start or _private(plan, at)):
        origins = [at.origins(own) for own in columns.values()]
        if isinstance(at, Join):
            origins = [
                o or [(0, own)] * (own in at.key)
                for o, own in zip(origins, columns.values(), strict=True)
            ]
        ports = {each[0][0] if len(each) == 1 else -1 for each in origins}
        if len(ports) > 1 or (port := ports.pop()) < 0 or not at.filtered_through(port):
            break
        columns = {name: each[0][1] for name, each in zip(columns, origins, strict=True)}
        edge = (at, port, columns) if edge or isinstance(at, Join) else None
        at = at.inputs[port]
    if edge is None:
        return plan
    consumer, port, columns = edge

    def with_prefilter(old: Node, new: Node) -> Node:
        if old is not consumer:
            return new
        early = Prefilter((new.inputs[port],), condition.expression, columns)
        return replace(new, inputs=(*new.inputs[:port], early, *new.inputs[port + 1 :]))

    return rebuilt(plan, with_prefilter)
