"""A step's state tables as a checkpoint stores them: a list, and each segment's bytes apart."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from streamjoin.state.segment import Deletions, Segment
from streamjoin.state.store import StateStore

# The names of the list's two tables, beside those of the step's hot part.
SEGMENTS, HORIZONS = "(segments)", "(horizons)"
_LISTED = {"table": pl.String, "begins run": pl.Boolean, "start": pl.Int64, "deleted": pl.Binary}


def describe(store: StateStore) -> tuple[dict[str, pl.DataFrame], list[Segment]]:
    """The list as it is now, and the segment of each of its rows. Both may outlive changes."""
    listed, segments = [], []
    for name, table in store.tables.items():
        for run in table.runs:
            for segment in run:
                deletions = segment.deletions()
                listed.append((name, segment is run[0], deletions.start, deletions.bits.tobytes()))
                segments.append(segment)
    horizons = {name: table.horizon for name, table in store.tables.items()}
    described = {
        SEGMENTS: pl.DataFrame(listed, _LISTED, orient="row"),
        HORIZONS: pl.DataFrame(
            list(horizons.items()), {"table": pl.String, "horizon": pl.Int64}, orient="row"
        ),
    }
    return described, segments


def encode(segment: Segment) -> bytes:
    content = io.BytesIO()
    segment.rows.write_ipc(content, compression="lz4")
    return content.getvalue()


def decode(entry: Mapping[str, Any], content: bytes) -> Segment:
    """`entry` is its row of the list."""
    deletions = Deletions(entry["start"], np.frombuffer(entry["deleted"], np.uint8))
    return Segment(pl.read_ipc(content), deletions)


def restore_horizons(store: StateStore, horizons: pl.DataFrame) -> None:
    for name, horizon in horizons.iter_rows():
        store.table(name).horizon = horizon


def restore(store: StateStore, entry: Mapping[str, Any], segment: Segment) -> None:
    """Put a segment back, in the order of the list and within the budget."""
    table = store.table(entry["table"])
    if entry["begins run"]:
        table.runs.append([])
    table.runs[-1].append(table.admit(segment))
