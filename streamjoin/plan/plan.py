"""A whole job as the runtime reads it."""

from collections.abc import Mapping
from dataclasses import dataclass

from streamjoin.plan.nodes import Node
from streamjoin.windows.durations import Duration


@dataclass(frozen=True)
class Plan:
    name: str
    outputs: Mapping[str, Node]
    # Every node after its inputs, with the name that its state is stored under.
    names: dict[Node, str]
    keys: Mapping[Node, tuple[str, ...]]
    lateness: Duration
    idle: Duration
    max_ahead: Duration
    timezone: str
