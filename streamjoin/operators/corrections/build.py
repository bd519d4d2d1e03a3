"""The operators of a plan whose results are corrected."""

from collections.abc import Mapping
from dataclasses import replace

from streamjoin.operators.base import Operator, Setup, Stateful
from streamjoin.operators.build import build as build_plain
from streamjoin.operators.corrections.additive import AdditiveJoin
from streamjoin.operators.corrections.base import Keeping
from streamjoin.operators.corrections.ledger import FinalRows, Ledger
from streamjoin.operators.corrections.operator import Corrected
from streamjoin.operators.corrections.reach import reach_of
from streamjoin.operators.join.operator import Join
from streamjoin.plan import corrections
from streamjoin.plan.keyed import Windowed
from streamjoin.plan.nodes import Node
from streamjoin.plan.plan import Plan
from streamjoin.state.history import CHUNK_BYTES
from streamjoin.state.store import StateStore

# History goes a chunk at a time, so the budget should hold many.
_LEAST_CHUNKS, _LEAST_CHUNK_BYTES = 32, 4 << 10


def build(
    node: Node, setup: Setup, plan: Plan, budget: float, earlier: Mapping[Node, Operator]
) -> Operator:
    """`budget` is this task's for history, and `earlier` has the operators before this one."""
    if not (node in plan.corrected or isinstance(node, corrections.Ledger)):
        return build_plain(node, setup)
    keeping = Keeping(
        int(min(max(budget / _LEAST_CHUNKS, _LEAST_CHUNK_BYTES), CHUNK_BYTES)),
        [each in plan.retracting for each in node.inputs],
    )
    if isinstance(node, corrections.Ledger):
        return (FinalRows if node.holds else Ledger)(setup, keeping)
    if isinstance(node, Windowed):
        # Unless it is watched, a session's result may take any time at which it is not late.
        setup = replace(setup, watched=setup.watched or not node.spec.window.on_grid)
    else:
        # A join must not put rows off to sort them, since replicas would not.
        setup = replace(setup, bounded=False)
    inner = build_plain(node, setup)
    assert isinstance(inner, Stateful)

    if corrections.only_adds(node, plan) and (reach := reach_of(node, setup.timezone)):
        assert isinstance(inner, Join)
        return AdditiveJoin(inner, reach, setup.state, keeping)

    def replica(store: StateStore, rolled_up: bool) -> Stateful:
        own = replace(setup, state=store, watched=True, rolled_up=rolled_up, ticks=False)
        made = build_plain(node, replace(own, late_gaps=False, trials=None))
        if isinstance(made, Join) and isinstance(inner, Join):
            made.borrow_tables(inner)
        assert isinstance(made, Stateful)
        return made

    finer = earlier[node.inputs[0]] if node.kind == "rollup" else None
    assert finer is None or isinstance(finer, Corrected)
    return Corrected(node, inner, replica, setup, keeping, finer)
