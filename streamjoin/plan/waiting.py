"""How long a stream's rows wait, on topics, after the event time that decides them."""

from streamjoin.plan.joins import Join
from streamjoin.plan.keyed import Windowed
from streamjoin.plan.nodes import Node, in_order
from streamjoin.plan.plan import Plan, is_table
from streamjoin.plan.reductions import Reduction
from streamjoin.plan.updating import Updating
from streamjoin.windows.durations import END, spell


def told(plan: Plan, end: Node) -> str:
    """Such as `waits 1m, the lateness of doors, and then up to 5s for a partner`."""
    waiting = [node for node in in_order([end]) if _waits(node)]
    sources = [node for node in in_order(waiting) if node.source and not is_table(node)]
    if not sources:
        return "is written at once"
    longest = max(map(plan.lateness_of, sources))
    names = (
        node.source.name for node in sources if node.source and plan.lateness_of(node) == longest
    )
    more = dict.fromkeys(filter(None, (_more(node) for node in waiting)))
    then = f", and then {'; '.join(more)}" if more else ""
    return f"waits {spell(longest)}, the lateness of {' and '.join(dict.fromkeys(names))}{then}"


def _waits(node: Node) -> bool:
    if isinstance(node, Updating):
        return False
    if isinstance(node, Join):
        window = node.plan.window
        return window.kind != "lookup" and not (window.kind == "time" and node.plan.how == "inner")
    return node.stateful


def _more(node: Node) -> str:
    if isinstance(node, Join) and (
        node.plan.how != "inner" or node.plan.window.direction != "backward"
    ):
        window = node.plan.window
        if (window.kind, window.direction, node.plan.how) == ("asof", "backward", "left"):
            return ""
        return _up_to(max(0, *window.reach(0)) if window.timed else window.forget, "a partner")
    if not isinstance(node, Windowed):
        return ""
    spec = node.spec
    if spec.window.kind == "session":
        return f"{spell(spec.window.silence)} for a session to end"
    if isinstance(spec, Reduction) and spec.fills_gaps:
        longest = spec.forget if spec.holds else min(spec.forget, spec.max_gap)
        return _up_to(longest, "the row that ends a gap")
    return ""


def _up_to(longest: int, what: str) -> str:
    return f"up to {spell(longest)} for {what}" if longest < END else f"for {what}, however long"
