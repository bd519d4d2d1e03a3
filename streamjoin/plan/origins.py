"""A job's `origin`, which places the windows of all its steps that have none of their own."""

from dataclasses import replace

from streamjoin.plan.keyed import Windowed
from streamjoin.plan.nodes import Node
from streamjoin.plan.reshaping import AssignWindows
from streamjoin.plan.top import Top
from streamjoin.windows.kinds import Window


def window_of(node: Node) -> Window | None:
    if isinstance(node, Windowed):
        return node.spec.window
    return node.window if isinstance(node, Top | AssignWindows) else None


def anchored(node: Node, origin: str) -> Node:
    if not (window := window_of(node)) or (moved := window.anchored(origin)) == window:
        return node
    if isinstance(node, Windowed):
        return replace(node, spec=replace(node.spec, window=moved))
    assert isinstance(node, Top | AssignWindows)
    return replace(node, window=moved)


def said(node: Node, timezone: str, usual: str | None = None) -> str:
    """Such as ` from 06:00`, if that moves the step's windows from where they would be."""
    window = window_of(node)
    return f" from {window.origin}" if window and window.is_moved(timezone, usual) else ""
