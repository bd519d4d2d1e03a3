"""Rows as Python dicts, each value in its own type."""

import base64
import json
from collections.abc import Mapping, Sequence
from datetime import date, time
from itertools import repeat
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.numbers import NUMBER


def to_dicts(rows: pl.DataFrame) -> list[dict[str, Any]]:
    values = [_values(each) for each in rows]
    return list(map(dict, map(zip, repeat(rows.columns), zip(*values, strict=True))))


def _values(series: pl.Series) -> list[Any]:
    series = columns.to_json(series) if series.dtype == NUMBER else series
    if series.dtype != columns.JSON:
        return series.to_list()
    array = series.cast(pl.String).fill_null("null").str.join(",").item()
    values: list[Any] = json.loads(f"[{array}]")
    return values


def from_dicts(rows: Sequence[Mapping[str, Any]]) -> pl.DataFrame:
    names = {name: None for row in rows for name in row}
    made = [column(str(name), [row.get(name) for row in rows]) for name in names]
    return pl.DataFrame(made or None, height=len(rows))


def column(name: str, values: list[Any]) -> pl.Series:
    types = set(map(type, values)) - {type(None)}
    if len(types) == 1 and issubclass(types.pop(), int | float | str | date | time):
        typed = pl.Series(name, values, strict=False)
        # A value that its type cannot hold, such as a whole number of 40 digits, became null.
        if typed.null_count() == values.count(None):
            return typed
    # NaN has no JSON, so it takes the way that bare NaN takes in a message.
    texts = [json.loads(dumps(value), parse_constant=lambda _: None) for value in values]
    return pl.Series(name, [None if t is None else dumps(t).encode() for t in texts], columns.JSON)


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)


dumps = json.JSONEncoder(separators=(",", ":"), default=_plain).encode
