"""Choosing the operator for a window."""

from dataclasses import replace

from streamjoin.operators.base import Setup, Stateful
from streamjoin.operators.window.aggregating import Aggregating
from streamjoin.operators.window.apply import Applying
from streamjoin.operators.window.base import Spec, WindowOperator
from streamjoin.operators.window.counted import RowWindows
from streamjoin.operators.window.early import EarlyResults
from streamjoin.operators.window.filling import FilledWindows
from streamjoin.operators.window.grid import Rollup, RunningWindows, TimeWindows
from streamjoin.operators.window.held import HeldRollup, HeldWindows
from streamjoin.plan.reductions import Application
from streamjoin.state.store import StateStore

_BY_KIND: dict[str, type[WindowOperator]] = {"time": TimeWindows, "running": RunningWindows}


def build(spec: Spec, setup: Setup) -> Stateful:
    operator = _operator(spec, setup, fills=True)
    if not spec.early:
        return operator
    alone = replace(setup, rolled_up=False, watched=False, state=StateStore())
    return EarlyResults(operator, lambda: _operator(spec, alone, fills=False), spec.early)


def _operator(spec: Spec, setup: Setup, *, fills: bool) -> WindowOperator:
    kind = _BY_KIND.get(spec.window.kind, RowWindows)
    if isinstance(spec, Application):
        return kind(spec, setup, Applying(spec))
    if spec.holds and fills and spec.window.kind == "time":
        return (HeldRollup if spec.rollup else HeldWindows)(spec, setup, Aggregating(spec, setup))
    if spec.fill and fills:
        return FilledWindows(spec, setup, Aggregating(spec, setup))
    return (Rollup if spec.rollup else kind)(spec, setup, Aggregating(spec, setup))
