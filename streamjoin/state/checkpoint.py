"""A step's state tables as a checkpoint stores them: a list, and each segment's bytes apart."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from streamjoin.state import ipc
from streamjoin.state.lazy import LazySegment, Outline
from streamjoin.state.segment import Deletions, Segment
from streamjoin.state.store import StateStore

# The names of the list's two tables, beside those of the step's hot part.
SEGMENTS, HORIZONS = "(segments)", "(horizons)"
_LISTED: dict[str, Any] = {
    "table": pl.String,
    "begins_run": pl.Boolean,
    "start": pl.Int64,
    "deleted": pl.Binary,
    "outline": pl.List(pl.Int64),
}
_HORIZONS = {"table": pl.String, "horizon": pl.Int64}


class Entry(NamedTuple):
    table: str
    begins_run: bool
    start: int = 0
    deleted: bytes = b""
    # Only of one that is loaded when it is first read.
    outline: Sequence[int] | None = None


def listing(entries: Sequence[Entry], horizons: Mapping[str, int]) -> dict[str, pl.DataFrame]:
    return {
        SEGMENTS: pl.DataFrame(entries, _LISTED, orient="row"),
        HORIZONS: pl.DataFrame(list(horizons.items()), _HORIZONS, orient="row"),
    }


def describe(store: StateStore) -> tuple[dict[str, pl.DataFrame], list[Segment]]:
    """The list as it is now, and the segment of each of its rows. Both may outlive changes."""
    entries, segments, horizons = [], [], dict[str, int]()
    for name, table in store.named_tables():
        horizons[name] = max(table.horizon, horizons.get(name, table.horizon))
        for run in table.runs:
            for segment in run:
                start, deleted = segment.deletions()
                is_lazy = isinstance(segment, LazySegment) or segment.latest < table.resting
                outline = list(Outline.of(segment)) if is_lazy else None
                entries.append(Entry(name, segment is run[0], start, deleted.tobytes(), outline))
                segments.append(segment)
    return listing(entries, horizons), segments


def restore_horizons(store: StateStore, horizons: pl.DataFrame) -> None:
    for name, horizon in horizons.iter_rows():
        store.table(name).horizon = horizon


def restore(store: StateStore, entry: Mapping[str, Any], content: bytes) -> Segment:
    """Put a segment back, within the budget. `entry` is the next row of the list."""
    deletions = Deletions(entry["start"], np.frombuffer(entry["deleted"], np.uint8))
    table = store.table(entry["table"])
    if entry["begins_run"]:
        table.runs.append([])
    if outline := entry["outline"]:
        folder = store.budget.folder
        segment: Segment = LazySegment.holding(content, Outline(*outline), folder, deletions)
    else:
        segment = Segment(ipc.decode(content), deletions)
    table.runs[-1].append(table.admit(segment))
    return segment
