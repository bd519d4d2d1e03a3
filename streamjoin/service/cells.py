"""Rows as the page takes them, with each column's kind from the plan.

A value travels as its JSON text, since JavaScript's numbers would round a long one.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import OURS, Batch
from streamjoin.data.numbers import NUMBER
from streamjoin.formats import times
from streamjoin.plan.schema import Field, Schema, TimeSpelling
from streamjoin.windows.durations import END

# In a column of the last kind, each value keeps its own.
Kind = Literal["key", "time", "number", "text", "any"]
_MILLISECOND = 1_000_000
_MOST_COLUMNS, _LONGEST_VALUE = 100, 300


def milliseconds(instants: Any) -> Any:
    """Rounded up, since a window's time is its last instant and people think of its end."""
    return -(-instants // _MILLISECOND)


def _kind(field: Field, dtype: pl.DataType) -> Kind:
    if field.is_key:
        return "key"
    if field.time or dtype == pl.Datetime:
        return "time"
    if dtype == NUMBER or dtype.is_numeric():
        return "number"
    return "any" if dtype in (columns.JSON, pl.Null) and field.dtype != pl.String else "text"


def _cells(column: pl.Series, kind: Kind, field: Field, timezone: str) -> list[Any]:
    """JSON texts; but a time that can be read is its epoch milliseconds."""
    cells: list[Any] = [
        None if text is None else text.decode(errors="replace")[:_LONGEST_VALUE]
        for text in columns.to_json(column)
    ]
    if kind == "time":
        spelling = field.time or TimeSpelling()
        # A function of the user's may have put anything under a time's name.
        with suppress(pl.exceptions.PolarsError):
            read = times.read(column, timezone, spelling.unit, spelling.layout).values
            for row in np.flatnonzero(read != END).tolist():
                cells[row] = int(read[row]) // _MILLISECOND
    return cells


def table(batches: Sequence[Batch], schema: Schema, timezone: str) -> dict[str, Any]:
    """Rows keep their order, which matters where one retracts another."""
    kinds: dict[str, Kind] = {}
    rows = []
    for batch in batches:
        cells = {}
        for column in [c for c in batch.rows if not c.name.startswith(OURS)][:_MOST_COLUMNS]:
            field = schema[column.name]
            kind = _kind(field, column.dtype)
            kinds[column.name] = kind if kinds.get(column.name, kind) == kind else "any"
            cells[column.name] = _cells(column, kind, field, timezone)
        found = zip(batch.key_texts(), milliseconds(batch.time).tolist(), strict=True)
        rows += [
            {
                "key": key or "",
                "time": time,
                "retracts": batch.retracts,
                "cells": {name: each[row] for name, each in cells.items() if each[row] is not None},
            }
            for row, (key, time) in enumerate(found)
        ]
    return {"columns": list(kinds.items()), "rows": rows}
