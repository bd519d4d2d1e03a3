"""What a stored job is, so that another is not resumed from its state."""

import re
from difflib import ndiff

from streamjoin.errors import JobError
from streamjoin.plan.nodes import Node
from streamjoin.runtime.binding import Until
from streamjoin.runtime.context import Context
from streamjoin.runtime.graph import Graph
from streamjoin.runtime.journal import Json


def fingerprint(context: Context) -> list[str]:
    """All that gives a job's stored state its meaning. Steps without state may change."""
    graph = Graph(context.job, bounded=context.binding.until is Until.END)
    lines = [f"timezone {context.job.timezone}"]

    def behind(node: Node) -> list[str]:
        kept = node.stateful or node.source
        return (
            [graph.names[node]] if kept else [name for each in node.inputs for name in behind(each)]
        )

    for node, name in graph.names.items():
        if node.source:
            where = context.binding.inputs[name].source.describe()
            lines.append(f"{name} from {where}: {node.text}")
        elif node.stateful:
            inputs = ", ".join(name for each in node.inputs for name in behind(each))
            # How the state is laid out also depends on whether a later step needs its order.
            width = graph.stateful[name].order_width
            lines.append(f"{name} of {inputs}: {node.text} [order {width}]")
    return lines


def check_unchanged(context: Context, record: Json | None) -> None:
    if not record:
        return
    # Format 1 also gave the width of a window's state.
    stored = [re.sub(r", state \d+]$", "]", line) for line in record["fingerprint"]]
    if stored != (now := fingerprint(context)):
        changes = [line for line in ndiff(stored, now) if line[0] in "+-"]
        told = "; ".join(
            ("was " if line[0] == "-" else "is now ") + repr(line[2:]) for line in changes
        )
        raise JobError(
            f"{context.job.name} has stored state, and has changed: {told}. Put it back, run it "
            "under another --name, or forget the old one with `streamjoin reset`"
        )
