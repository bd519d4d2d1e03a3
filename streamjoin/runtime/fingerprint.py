"""What a stored job is, so that another is not resumed from its state."""

import re
from difflib import ndiff

from streamjoin.errors import JobError
from streamjoin.plan.keyed import Windowed
from streamjoin.plan.nodes import Node
from streamjoin.runtime.context import Context
from streamjoin.runtime.journal import Json

_COMPUTING = " computing "


def fingerprint(context: Context) -> list[str]:
    """All that gives a job's stored state its meaning. Steps without state may change."""
    plan = context.job
    lines = [f"timezone {plan.timezone}"]

    def behind(node: Node) -> list[str]:
        if node.stateful or node.source:
            return [plan.names[node]]
        return [name for each in node.inputs for name in behind(each)]

    for node, name in plan.names.items():
        if node.source:
            lines.append(
                f"{name} from {context.binding.inputs[name].source.describe()}: {node.text}"
            )
        elif node.stateful:
            inputs = ", ".join(name for each in node.inputs for name in behind(each))
            # How the state is laid out also depends on whether a later step needs its order.
            line = f"{name} of {inputs}: {node.text} [order {plan.order_widths[node]}]"
            computed = ", ".join(map(str, node.terms)) if isinstance(node, Windowed) else ""
            lines.append(line + _COMPUTING * bool(computed) + computed)
    return lines


def check_unchanged(context: Context, record: Json | None) -> None:
    if not record:
        return
    stored, now = record["fingerprint"], fingerprint(context)
    if record["format"] == 1:
        # It gave the width of a window's state, and not its expressions.
        stored = [re.sub(r", state \d+\]$", "]", line) for line in stored]
        now = [re.sub(rf"(\[order \d+\]){_COMPUTING}.*", r"\1", line, flags=re.S) for line in now]
    if stored != now:
        changes = [line for line in ndiff(stored, now) if line[0] in "+-"]
        told = "; ".join(
            ("was " if line[0] == "-" else "is now ") + repr(line[2:]) for line in changes
        )
        raise JobError(
            f"{context.job.name} has stored state, and has changed: {told}. Put it back, run it "
            "under another --name, or forget the old one with `streamjoin reset`"
        )
