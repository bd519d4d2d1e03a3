"""Rows as JSON objects: how results are written, and how a rejected row is shown."""

import json
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from streamjoin.data import columns, json_writer, layout
from streamjoin.kernels.arrays import Bytes

_quoted = json.JSONEncoder(ensure_ascii=False).encode


def encode(rows: pl.DataFrame) -> pl.Series:
    """Each row as a JSON object."""
    return layout.series(objects(rows))


def encode_lines(rows: pl.DataFrame) -> Bytes:
    return np.frombuffer(objects(rows, "\n").buffers()[2], np.uint8)


def objects(rows: pl.DataFrame, ending: str = "") -> Any:
    """An Arrow array of text."""
    labels = [f"{',' if i else '{'}{_quoted(name)}:" for i, name in enumerate(rows.columns)]
    labels.append(("}" if labels else "{}") + ending)
    values = list(map(columns.writable, rows))
    _, ends, content = json_writer.written(values, [each.encode() for each in labels], len(rows))
    return pa.Array.from_buffers(pa.large_string(), len(rows), [None, ends, content])
