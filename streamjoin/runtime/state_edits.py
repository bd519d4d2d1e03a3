"""What an edit does to a task's state, beside keeping or dropping steps."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import pairwise

import polars as pl

from streamjoin.operators.base import State
from streamjoin.operators.corrections.base import PREFIX
from streamjoin.plan import signals
from streamjoin.plan.keyed import Reduce, part_of
from streamjoin.plan.nodes import Node
from streamjoin.runtime.edits import Edit
from streamjoin.runtime.graph import Graph
from streamjoin.state.store import StateStore
from streamjoin.state.table import key_spans, time_stops
from streamjoin.windows.durations import END, START

# Given a table's name and one of its columns: what that is now called, or None if it is dropped.
Renaming = Callable[[str, str], str | None]
# The tables in which a step holds the rows of an input, and that input's number.
_INPUT_ROWS = re.compile(r"(?:rows|unmatched|sorted|waiting)(?: (\d+))?$")


def renamings(graph: Graph, edit: Edit) -> dict[str, Renaming]:
    """The stored columns to rename or drop, so that no name now means something else."""
    steps = {name: node for node, name in graph.names.items()}
    found: dict[str, Renaming] = {}
    for node, name in edit.kept.items():
        if any(moves := edit.moved_columns(node)):
            found[name] = partial(_moved, moves)
        own, added = steps[name], edit.added_parts(node)
        # Any other window has nulls for as long as it holds a row from before the edit.
        if added and isinstance(own, Reduce) and own.spec.window.size == "all":
            found[name] = _without_parts(graph, own, added)
        elif added and isinstance(own, signals.Signals):
            found[name] = partial(_without_signals, added, moves)
    return found


def _moved(moves: Sequence[Mapping[str, str | None]], table: str, column: str) -> str | None:
    found = _INPUT_ROWS.search(table)
    return moves[int(found[1] or 0)].get(column, column) if found else column


def _without_parts(graph: Graph, node: Reduce, added: Collection[str]) -> Renaming:
    """Drop stored columns of added aggregates: one that is added again starts from nothing."""
    layout = node.spec.layout(graph.plan.order_widths[node.inputs[0]], node in graph.plan.ranked)
    names: dict[bool, set[str]] = {True: set(), False: set()}
    for each in node.spec.aggregates.values():
        names[part_of(each) in added].update(f"{layout.name(part)} " for part in each.parts)
    dropped = tuple(names[True] - names[False])
    return lambda _, column: None if f"{column} ".startswith(dropped) else column


def _without_signals(
    added: Collection[str], moves: Sequence[Mapping[str, str | None]], table: str, column: str
) -> str | None:
    """Drop the stored columns of added signals, so that they find no earlier value."""
    dropped = tuple(f"{signals.PREFIX}{part} " for part in added)
    if f"{column} ".startswith(dropped) and not table.startswith(PREFIX):
        return None
    return _moved(moves, table, column)


def _changed(renamed: Renaming, table: str, rows: pl.DataFrame) -> pl.DataFrame:
    names = {column: renamed(table, column) for column in rows.columns}
    # One that is renamed takes the place of any that has its new name.
    taken = {new for old, new in names.items() if new != old}
    kept = {
        new: rows[old] for old, new in names.items() if new and (new != old or new not in taken)
    }
    return pl.DataFrame(kept) if taken else rows


def rename_hot(state: State, renamed: Renaming) -> State:
    return {table: _changed(renamed, table, rows) for table, rows in state.items()}


def rename_cold(store: StateStore, renamed: Renaming) -> None:
    for name, table in store.tables.items():
        if all(renamed(name, c) == c for each in table.segments() for c in each.rows.columns):
            continue
        # A piece at a time, each of which goes back where no later piece finds it.
        pieces = (
            (table.between(keys=span) for span in key_spans([table]))
            if table.by_key
            else (table.between(*span) for span in pairwise([START, *time_stops([table], END)]))
        )
        for piece in pieces:
            if (rows := piece.take()) is not None:
                table.append(_changed(renamed, name, rows))


def rewind(graph: Graph, fresh: Graph, steps: Collection[Node]) -> None:
    """Let new steps begin with the first rows of a new input. Only a snapshot may follow this.

    The job's watermark goes back to follow that input. The other steps' stand until it is theirs.
    """
    graph.watermark = graph.horizon.time = START
    graph.of_sources = {}
    for name in (graph.names[node] for node in steps):
        graph.stateful[name], graph.stores[name] = fresh.stateful[name], fresh.stores[name]
