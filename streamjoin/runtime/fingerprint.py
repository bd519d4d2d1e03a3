"""The fingerprint by which format 1 identified a whole job.

It is migrated only if that is unchanged.
"""

import re
from collections.abc import Callable
from difflib import ndiff

from streamjoin.errors import JobError
from streamjoin.plan import origins
from streamjoin.plan.nodes import Node
from streamjoin.plan.plan import Plan
from streamjoin.runtime.journal import Json


def check_unchanged(plan: Plan, place_of: Callable[[Node], str], record: Json) -> None:
    def behind(node: Node) -> list[str]:
        if node.stateful or node.source:
            return [plan.names[node]]
        return [name for each in node.inputs for name in behind(each)]

    now = [f"timezone {plan.timezone}"]
    for node, name in plan.names.items():
        if node.source:
            now.append(f"{name} from {place_of(node)}: {node.text}")
        elif node.stateful:
            inputs = ", ".join(name for each in node.inputs for name in behind(each))
            moved = origins.said(node, plan.timezone, "epoch")
            now.append(f"{name} of {inputs}: {node.text}{moved} [order {plan.order_widths[node]}]")
    # The width of a window's state is the migration's concern.
    stored = [re.sub(r", state \d+\]$", "]", line) for line in record["fingerprint"]]
    if changes := [line for line in ndiff(stored, now) if line[0] in "+-"]:
        told = "; ".join(("was " if c[0] == "-" else "is now ") + repr(c[2:]) for c in changes)
        raise JobError(
            f"{plan.name} is stored in format 1, and has changed: {told}. Run it once "
            "as it was, and edit it then; or use another --name, or `streamjoin reset`"
        )
