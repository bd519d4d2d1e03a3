"""Rows as Python dicts, each value in its own type."""

import json
from collections.abc import Mapping, Sequence
from datetime import date, time
from typing import Any

import numpy as np
import polars as pl

from streamjoin import columns


def to_dicts(rows: pl.DataFrame) -> list[dict[str, Any]]:
    values = [_values(column) for column in rows]
    names = rows.columns
    return [dict(zip(names, row, strict=False)) for row in zip(*values, strict=True)]


def _values(column: pl.Series) -> list[Any]:
    if column.dtype != columns.JSON:
        return column.to_list()
    array = column.cast(pl.String).fill_null("null").str.join(",").item()
    values: list[Any] = json.loads(f"[{array}]")
    return values


def from_dicts(rows: Sequence[Mapping[str, Any]]) -> pl.DataFrame:
    names = {name: None for row in rows for name in row}
    made = [_column(str(name), [row.get(name) for row in rows]) for name in names]
    return pl.DataFrame(made, height=len(rows))


def _column(name: str, values: list[Any]) -> pl.Series:
    types = set(map(type, values)) - {type(None)}
    if len(types) == 1 and issubclass(types.pop(), int | float | str | date | time):
        return pl.Series(name, values, strict=False)
    # NaN has no JSON, so it takes the way that bare NaN takes in a message.
    texts = [json.loads(dumps(value), parse_constant=lambda _: None) for value in values]
    return pl.Series(name, [None if t is None else dumps(t).encode() for t in texts], columns.JSON)


def dumps(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=_plain)


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return value.isoformat() if isinstance(value, date | time) else str(value)
