"""Rows as JSON objects: how results are written, and how a rejected row is shown."""

import json
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from streamjoin.data import columns, json_text
from streamjoin.kernels.arrays import Bytes


def encode(rows: pl.DataFrame) -> pl.Series:
    """Each row as a JSON object."""
    return pl.Series(objects(rows))


def encode_lines(rows: pl.DataFrame) -> Bytes:
    offsets, data = columns.buffers(objects(rows, "\n"))
    return data[: offsets[-1]]


def objects(rows: pl.DataFrame, ending: str = "") -> Any:
    """An Arrow array of text. Rows are measured first, then filled a column at a time."""
    names = (json.dumps(name, ensure_ascii=False) for name in rows.columns)
    labels = [_bytes(f"{',' if i else '{'}{name}:") for i, name in enumerate(names)]
    close = _bytes(("}" if labels else "{}") + ending)
    values = [columns.parts(columns.json_texts(each)) for each in rows]
    sizes = np.full(len(rows), sum(map(len, [*labels, close])))
    for starts, _, present in values:
        json_text.measure(starts, present, sizes)
    ends, offsets = columns.allocate(len(rows) + 1, np.int64)
    offsets[0], offsets[1:] = 0, np.cumsum(sizes)
    content, out = columns.allocate(int(offsets[-1]), np.uint8)
    cursors = offsets[:-1].copy()
    for label, value in zip(labels, values, strict=True):
        json_text.append_field(label, *value, out, cursors)
    json_text.append_text(close, out, cursors)
    return pa.Array.from_buffers(pa.large_string(), len(rows), [None, ends, content])


def _bytes(text: str) -> Bytes:
    return np.frombuffer(text.encode(), np.uint8)
