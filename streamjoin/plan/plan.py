"""A whole job as the runtime reads it, and what follows from how its nodes are connected."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from streamjoin.data.keys import KeyText, key_text
from streamjoin.errors import JobError, checking
from streamjoin.plan.joins import Join
from streamjoin.plan.keyed import Reduce
from streamjoin.plan.nodes import Node, Scan, in_order
from streamjoin.plan.schema import Demand
from streamjoin.plan.union import Union
from streamjoin.windows.durations import Duration, nanoseconds, positive, zone

# A node, and which of its inputs.
Port = tuple[Node, int]


class _Untold(str):
    """A default value that can be told from the same value given explicitly."""


CORRECT_FOR: Duration = _Untold("7d")


@dataclass(frozen=True, eq=False)
class Plan:
    name: str
    outputs: Mapping[str, Node]
    # Every node after its inputs, with the name that its state is stored under.
    names: dict[Node, str]
    lateness: Duration = "1m"
    idle: Duration = "1m"
    max_ahead: Duration = "1h"
    timezone: str = "UTC"
    correct_for: Duration = CORRECT_FOR
    key_text: KeyText = key_text
    # The outputs as they were written, once the optimiser has rewritten them.
    declared: Mapping[str, Node] = field(default_factory=dict)
    # `corrections.live` sets these: the horizon's length in this run, the steps that correct their
    # results, and the nodes whose rows may be retracted.
    horizon: int = 0
    corrected: frozenset[Node] = frozenset()
    retracting: frozenset[Node] = frozenset()
    # The steps that pass the watermark on at once, so that the results of a gap come behind it.
    late_gaps: frozenset[Node] = frozenset()
    # And where each output goes.
    places: Mapping[str, str] = field(default_factory=dict)
    # Of a stored job, by output: from which event time on its topic had how many partitions.
    partitions: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)
    # Of a stored job, by a node's name: each source's turn in being dealt to tasks, and for a
    # step that an edit added, the latest event time that had been read by then.
    turns: Mapping[str, int] = field(default_factory=dict)
    added: Mapping[str, int] = field(default_factory=dict)
    # The same for each of the `parts` that were added to a step.
    added_parts: Mapping[str, Mapping[str, int]] = field(default_factory=dict)

    @staticmethod
    def of(name: str, outputs: Mapping[str, Node], **timing: Any) -> "Plan":
        plan = Plan(name, outputs, in_order(outputs.values()), **timing)
        with checking():
            nanoseconds(plan.lateness, "lateness")
            nanoseconds(plan.max_ahead, "max_ahead")
            nanoseconds(plan.correct_for, "correct_for")
            positive(plan.idle, "idle")
            zone(plan.timezone)
        ids = [node.id for node in plan.names if node.id is not None]
        if twice := [each for each in ids if ids.count(each) > 1]:
            raise JobError(f"two steps have the id {twice[0]!r}")
        for node in plan.names:
            if isinstance(node, Reduce):
                node.check_nesting(plan.timezone)
        return plan

    @cached_property
    def consumers(self) -> Mapping[Node, list[Port]]:
        consumers: dict[Node, list[Port]] = {node: [] for node in self.names}
        for node in self.names:
            for port, each in enumerate(node.inputs):
                consumers[each].append((node, port))
        return consumers

    def lateness_of(self, source: Node) -> int:
        own = source.source.lateness if source.source else None
        return nanoseconds(self.lateness, "lateness") if own is None else own

    @cached_property
    def own_watermarks(self) -> list[Node]:
        """If any source has a lateness of its own, every stream has its own watermark."""
        streams = [node for node in self.names if node.source and not is_table(node)]
        told = any(node.source and node.source.lateness is not None for node in streams)
        return streams if told else []

    def upstream_of(self, matters: Callable[[Node], bool]) -> set[Node]:
        found: set[Node] = set()
        for node in reversed(self.names):
            if matters(node) or node in found:
                found.update(node.inputs)
        return found

    @cached_property
    def ranked(self) -> set[Node]:
        """The nodes whose rows' order at equal times a later step depends on."""
        return self.upstream_of(lambda node: node.uses_order)

    @cached_property
    def held_whole(self) -> set[Node]:
        """The nodes whose rows go to a join without a window, with no state on the way."""
        found: set[Node] = set()
        for node in reversed(self.names):
            if _is_windowless_join(node) or (node in found and not node.stateful):
                found.update(node.inputs)
        return found

    @cached_property
    def order_widths(self) -> Mapping[Node, int]:
        widths: dict[Node, int] = {}
        for node in self.names:
            widths[node] = node.order_width([widths[i] for i in node.inputs], node in self.ranked)
        return widths

    @cached_property
    def demands(self) -> Mapping[Node, Demand]:
        """What later steps and the outputs want of each node's rows. The rest is never made."""
        demands = {node: Demand(rest=node in self.outputs.values()) for node in self.names}
        for node in reversed(self.names):
            for port, each in enumerate(node.inputs):
                demands[each] |= node.demand(port, demands[node])
        return demands

    @cached_property
    def required(self) -> Mapping[Node, list[str]]:
        """The columns that the job reads, each at the node where it must first appear.

        Later would not do, since a join's rows may lack an input. A union's inputs may lack any.
        """
        required: dict[Node, dict[str, None]] = {}
        for node in self.names:
            for port, maker in enumerate(node.inputs):
                for column, _ in node.reads(port):
                    at = maker
                    while type(at) not in (Scan, Union) and (origins := at.origins(column)):
                        at, column = at.inputs[origins[0][0]], origins[0][1]
                    is_optional = at.source and column.partition(".")[0] in at.source.nested
                    if not (is_optional or type(at) is Union):
                        required.setdefault(at, {})[column] = None
        return {node: list(columns) for node, columns in required.items()}

    @cached_property
    def edges(self) -> Mapping[str, Port]:
        """The streams into steps with state, by names that outlast changes to the other steps."""
        return {
            f"{name}/{port}": (node, port)
            for node, name in self.names.items()
            for port, each in enumerate(node.inputs)
            if node.stateful and not is_table(each)
        }

    @cached_property
    def exchanged(self) -> Mapping[Port, str]:
        """The edges whose rows go through the exchange, when the job has several tasks."""
        return {
            (node, port): edge
            for edge, (node, port) in self.edges.items()
            if node.needs not in ("any", node.inputs[port].placement)
        }


def _is_windowless_join(node: Node) -> bool:
    return type(node) is Join and node.plan.window.kind == "bounded"


def is_table(node: Node) -> bool:
    return node.source is not None and node.source.is_table
