"""JSON messages to rows, and rows to JSON messages."""

import json
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from streamjoin import columns
from streamjoin.formats import json_scan
from streamjoin.windows.arrays import Bytes, Ints


@dataclass(frozen=True)
class Decoded:
    rows: pl.DataFrame
    # Which message each row came from. A message may hold no row, or several.
    message: Ints
    # Every column met, wanted or not.
    names: list[str]
    # The messages that could not be read, by the reason.
    unreadable: dict[str, Ints]
    blank: Ints


def decode(offsets: Ints, data: Bytes, wanted: Collection[str] | None = None) -> Decoded:
    """Message i is data[offsets[i]:offsets[i + 1]]. Blank ones hold no rows, and are no fault."""
    # The shortest row is `{},` and the shortest field `"":0,`. Untouched pages cost nothing.
    size = int(offsets[-1] - offsets[0])
    cells = columns.allocate((size // 5 + 1) * 4, np.int64)[1].reshape(-1, 4)
    message = columns.allocate(size // 2 + len(offsets), np.int64)[1]
    spans = np.zeros((json_scan.MOST_COLUMNS + 1, len(json_scan.NAME_FIELDS)), np.int64)
    faults = np.zeros(len(offsets) - 1, np.int64)
    rows, named, count = json_scan.scan(data, offsets, spans, cells, message, faults)

    spelt = [_name(data[start:end].tobytes()) for start, end, _ in spans[:named].tolist()]
    names = list(dict.fromkeys(spelt))
    slots = {name: i for i, name in enumerate(n for n in names if wanted is None or n in wanted)}
    cell_of = np.zeros(len(slots) * rows, np.int64)
    slot_of = np.array([slots.get(name, -1) for name in spelt], np.int64)
    json_scan.place(cells[:count], slot_of, rows, cell_of)
    values = _values(data, size, cells, cell_of)
    frame = pl.DataFrame(
        [values.slice(slot * rows, rows).alias(name) for name, slot in slots.items()], height=rows
    )
    unreadable = {
        json_scan.REASONS[fault]: np.flatnonzero(faults == fault)
        for fault in np.unique(faults[faults < 0]).tolist()
    }
    return Decoded(
        frame, message[:rows].copy(), names, unreadable, np.flatnonzero(faults == json_scan.BLANK)
    )


def _name(token: bytes) -> str:
    name: str = json.loads(token)
    # Half a surrogate pair, or a NUL, is valid JSON but cannot name an Arrow column.
    return name.encode(errors="backslashreplace").decode().replace("\0", "\\0")


def _values(data: Bytes, size: int, cells: Ints, cell_of: Ints) -> pl.Series:
    content, out = columns.allocate(size * 4 // 3 + 1, np.uint8)
    starts, offsets = columns.allocate(len(cell_of) + 1, np.int64)
    valid = np.empty(len(cell_of), np.bool_)
    json_scan.copy(data, cells, cell_of, out, offsets, valid)
    validity = None if valid.all() else pa.array(valid).buffers()[1]
    parts = [validity, starts, content.slice(0, int(offsets[-1]))]
    return pl.Series(pa.Array.from_buffers(pa.large_binary(), len(cell_of), parts))


def encode(rows: pl.DataFrame, ending: str = "") -> pl.Series:
    """Each row as a JSON object."""
    if not rows.width:
        return pl.repeat("{}" + ending, len(rows), eager=True)
    pieces = []
    for i, (name, dtype) in enumerate(rows.schema.items()):
        label = ("," if i else "{") + json.dumps(name, ensure_ascii=False) + ":"
        pieces += [pl.lit(label), columns.json_text(name, dtype).fill_null("null")]
    return rows.select(pl.concat_str(*pieces, pl.lit("}" + ending))).to_series()


def column(rows: pl.DataFrame, name: str) -> pl.Series:
    """The column of that name, which may be a path such as `device.id`. Null where absent."""
    found = find(rows, name)
    return pl.Series(name, dtype=pl.Null).clear(len(rows)) if found is None else found


def find(rows: pl.DataFrame, name: str) -> pl.Series | None:
    found: pl.Series | None = rows.get_column(name, default=None)
    for dot in (i for i, letter in enumerate(name) if letter == "."):
        parent = rows.get_column(name[:dot], default=None)
        inner = None if parent is None else find(_fields(parent), name[dot + 1 :])
        if inner is not None and found is not None:
            inner = columns.to_json(found).fill_null(columns.to_json(inner))
        found = found if inner is None else inner.alias(name)
    return found


def _fields(parent: pl.Series) -> pl.DataFrame:
    if isinstance(parent.dtype, pl.Struct):
        return parent.struct.unnest()
    if parent.dtype != columns.JSON:
        return pl.DataFrame()
    empty = pl.Series([b"{}"])
    objects = parent.zip_with(parent.bin.starts_with(b"{").fill_null(False), empty)
    decoded = decode(*columns.buffers(objects))
    if len(decoded.rows) == len(parent):
        return decoded.rows
    row_of = pl.Series(dtype=pl.Int64).clear(len(parent))
    return decoded.rows[row_of.scatter(decoded.message, np.arange(len(decoded.rows)))]
