"""JSON messages to rows, and the fields within a column of objects."""

import json
import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from streamjoin.data import columns, layout, slices
from streamjoin.errors import RunError
from streamjoin.formats.decoded import Decoded
from streamjoin.formats.json import json_grammar, json_scan
from streamjoin.kernels.arrays import Bytes, Ints, grown, padded

Cells = NDArray[np.int32]
# Faust adds this field, which names a Python class, to every record that it writes.
_FAUST = "__faust"
_NESTED_FAUST = r',"__faust":\{"ns":"[^"\\]*"\}'


def decode(offsets: Ints, data: Bytes, only: Collection[str] | None = None) -> Decoded:
    """Message i is data[offsets[i]:offsets[i + 1]]. Blank ones hold no rows, and are no fault.

    With `only`, other fields are checked and named, but their values are not kept.
    """
    data, faults = padded(data, offsets[-1]), np.zeros(len(offsets) - 1, np.int64)
    spelt, message, cells = _scan(data, offsets, only, faults)
    rows, count = len(message), len(cells)

    def cells_of(start: int, stop: int) -> Cells:
        row_of = cells[:, json_scan.CELL_ROW]
        return cells[bisect_left(row_of, start) : bisect_left(row_of, stop)]

    def names_in(start: int, stop: int) -> list[str]:
        found = np.unique(cells_of(start, stop)[:, json_scan.CELL_COLUMN]).tolist()
        return [name for name in dict.fromkeys(spelt[i] for i in found) if name != _FAUST]

    def stretches() -> Iterator[tuple[list[str], int, int]]:
        row, number = cells[:, json_scan.CELL_ROW], cells[:, json_scan.CELL_COLUMN]
        widths = np.bincount(row, minlength=rows)
        differs = np.diff(widths, prepend=-1) != 0
        differs[row[number != number[np.arange(count) - widths[row]]]] = True
        for start, stop in pairwise([*np.flatnonzero(differs).tolist(), rows]):
            own = (spelt[i] for i in cells_of(start, start + 1)[:, json_scan.CELL_COLUMN])
            yield [name for name in dict.fromkeys(own) if name != _FAUST], start, stop

    def make(names: Sequence[str], start: int, stop: int) -> list[pl.Series]:
        slots, length = {name: i for i, name in enumerate(names)}, stop - start
        slot_of = np.array([slots[n] * length if n in slots else -1 for n in spelt], np.int64)
        some = cells_of(start, stop)
        # Whole words add up faster, and the starts in their lower halves add next to nothing.
        size = int(_words(some)[1::2].sum()) >> 32
        place = partial(json_scan.place, data, _words(some), slot_of, start)
        values = layout.placed(len(names) * length, size * 4 // 3 + 1, place)
        made = [values.slice(slot * length, length).alias(name) for name, slot in slots.items()]
        return [_without_faust(column) for column in made] if _FAUST in spelt else made

    return Decoded(
        [name for name in dict.fromkeys(spelt) if name != _FAUST],
        message,
        make,
        {
            json_scan.REASONS[fault]: np.flatnonzero(faults == fault)
            for fault in np.unique(faults[faults < 0]).tolist()
        },
        np.flatnonzero(faults == json_scan.BLANK),
        names_in,
        stretches=stretches,
    )


def _tokens(paths: Collection[str] | None) -> Bytes:
    """The fields that the paths may be in, each in quotes. Empty stands for all."""
    text = "".join(f'"{each}"' for each in _prefixes(paths or ()))
    # With a backslash, `_name` may have respelt it.
    return np.frombuffer(bytearray(b"" if "\\" in text else text.encode()), np.uint8)


def _scan(
    data: Bytes, offsets: Ints, only: Collection[str] | None, faults: Ints
) -> tuple[list[str], Ints, Cells]:
    """Returns the name of each column number, each row's message, and the cells.

    The kernel starts afresh when it lacks room, or when its names are full, since the limit on
    columns is each message's own.
    """
    if offsets[-1] >= 1 << 31:
        raise RunError("a batch of messages is over 2 GiB")
    wanted, size = _tokens(only), int(offsets[-1] - offsets[0])
    spare = 2 * size // max(len(faults), 1) + 64
    likely = min(size // 6, len(faults) * _width(data, offsets, only))
    cells = np.empty((likely + spare, len(json_scan.CELL_FIELDS)), np.int32)
    message = np.empty(len(faults) + spare, np.int64)
    hints = np.zeros(json_grammar.HINTS, np.int64)
    text = data.data
    spelt: list[str] = []
    first = rows = count = 0
    while first < len(faults):
        longest = int(offsets[first + 1] - offsets[first])
        cells = grown(cells, count + longest // json_scan.SHORTEST_FIELD + 1)
        message = grown(message, rows + longest // json_scan.SHORTEST_ROW + 1)
        spans = np.zeros((json_scan.MOST_COLUMNS + 1, json_scan.ENTRY), np.int64)
        room = spans.reshape(-1), hints, _words(cells[count:]), message[rows:], faults[first:]
        read, new_rows, named, new_cells = json_scan.scan(data, offsets[first:], wanted, *room)
        if first:
            message[rows : rows + new_rows] += first
            cells[count : count + new_cells, json_scan.CELL_ROW] += rows
            cells[count : count + new_cells, json_scan.CELL_COLUMN] += len(spelt)
        spelt += [_name(text[at : at + n].tobytes()) for at, n in spans[:named, :2].tolist()]
        first, rows, count = first + read, rows + new_rows, count + new_cells
    return spelt, message[:rows], cells[:count]


def _width(data: Bytes, offsets: Ints, only: Collection[str] | None) -> int:
    """About how many cells a message has."""
    if only:
        return len(only)
    return int(np.count_nonzero(data[offsets[0] : offsets[:2][-1]] == ord(":")))


def _words(cells: Cells) -> Ints:
    return cells.reshape(-1).view(np.int64)


def _without_faust(column: pl.Series) -> pl.Series:
    return column.cast(pl.String).str.replace_all(_NESTED_FAUST, "").cast(columns.JSON)


def _name(token: bytes) -> str:
    name: str = json.loads(token) if b"\\" in token else token[1:-1].decode()
    # Half a surrogate pair, or a NUL, is valid JSON but cannot name an Arrow column, and Polars
    # takes a name like ^this$ for a pattern.
    name = f"\\{name}" if name == "*" or name[:1] + name[-1:] == "^$" else name
    return name.encode(errors="backslashreplace").decode().replace("\0", "\\0")


def spread(outer: Decoded, field: str) -> Decoded:
    """A row for each object in the array `field`, with the other fields of its message."""
    arrays = columns.to_json(column(outer.take(roots(outer.names, [field]), 0, len(outer)), field))
    # A message without the array is a row as it is.
    inner = decode(*columns.buffers(arrays.fill_null(b"{}")))
    unreadable = dict(outer.unreadable)
    if inner.unreadable:
        faulty = np.concatenate(list(inner.unreadable.values()))
        unreadable[f"not an array of objects: {field}"] = outer.message[np.sort(faulty)]

    def owners(start: int, stop: int) -> tuple[int, int]:
        return (
            (int(inner.message[start]), int(inner.message[stop - 1]) + 1)
            if start < stop
            else (0, 0)
        )

    def merged(shared: Sequence[str], own: Sequence[str]) -> list[str]:
        return list(dict.fromkeys([*(name for name in shared if name != field), *own]))

    def names_in(start: int, stop: int) -> list[str]:
        return merged(outer.names_of(*owners(start, stop)), inner.names_of(start, stop))

    def make(names: Sequence[str], start: int, stop: int) -> list[pl.Series]:
        owner, (first, last) = inner.message[start:stop], owners(start, stop)
        shared, own = outer.take(names, first, last), inner.take(names, start, stop)
        return [either(own[name], shared[name].gather(owner - first)) for name in names]

    names, message = merged(outer.names, inner.names), outer.message[inner.message]
    return replace(
        outer, names=names, message=message, columns=make, unreadable=unreadable, names_in=names_in
    )


def roots(names: Iterable[str], paths: Collection[str]) -> list[str]:
    """Those of the names that these columns, or paths such as `device.id`, may be in."""
    outer = _prefixes(paths)
    return [name for name in names if name in outer]


def _prefixes(paths: Collection[str]) -> set[str]:
    """Each path, and each part of it that ends before a dot."""
    found = set(paths)
    for path in paths:
        while "." in path:
            found.add(path := path.rpartition(".")[0])
    return found


def either(first: pl.Series, second: pl.Series) -> pl.Series:
    if first.dtype == pl.Null or second.dtype == pl.Null:
        return second if first.dtype == pl.Null else first
    return columns.to_json(first).fill_null(columns.to_json(second))


def column(rows: pl.DataFrame, name: str) -> pl.Series:
    """The column of that name, which may be a path such as `meters.0.id`. Null where absent."""
    found = find(rows, name)
    return columns.repeated(None, len(rows)).alias(name) if found is None else found


def find(rows: pl.DataFrame, name: str) -> pl.Series | None:
    found: pl.Series | None = rows.get_column(name, default=None)
    for dot in (i for i, letter in enumerate(name) if letter == "."):
        parent, path = rows.get_column(name[:dot], default=None), name[dot + 1 :]
        for inside in () if parent is None else (_fields(parent, path), _element(parent, path)):
            if (inner := find(inside, path)) is not None:
                found = (inner if found is None else either(found, inner)).alias(name)
    return found


def _element(parent: pl.Series, path: str) -> pl.DataFrame:
    """The element of a column of arrays that a path such as `0.power` leads through."""
    index = path.partition(".")[0]
    if not re.fullmatch(r"[0-9]{1,9}", index):
        return pl.DataFrame()
    if isinstance(parent.dtype, pl.List | pl.Array):
        lists = parent.arr.to_list() if parent.dtype == pl.Array else parent
        return lists.list.get(int(index), null_on_oob=True).to_frame(index)
    if parent.dtype != columns.JSON:
        return pl.DataFrame()
    offsets, data = _starting_with(parent, b"[]")
    starts, lengths = np.empty((2, len(parent)), np.int64)
    hints = np.zeros(json_grammar.HINTS, np.int64)
    if not json_scan.elements(data, offsets, int(index), hints, starts, lengths):
        return pl.DataFrame()
    return pl.Series(slices.gathered(data, starts, lengths)).to_frame(index)


def _starting_with(values: pl.Series, empty: bytes) -> tuple[Ints, Bytes]:
    """`empty` takes the place of each other value, and of each null."""
    fits = columns.initials(values) == empty[0]
    alike = values if fits.all() else values.zip_with(pl.Series(fits), pl.Series([empty]))
    return columns.buffers(alike)


def _fields(parent: pl.Series, path: str) -> pl.DataFrame:
    """The fields of a column of objects that the path may lead through."""
    if isinstance(parent.dtype, pl.Struct):
        return parent.struct.unnest()
    if parent.dtype != columns.JSON:
        return pl.DataFrame()
    decoded = decode(*_starting_with(parent, b"{}"), [path])
    fields = decoded.take(roots(decoded.names, [path]), 0, len(decoded))
    if len(decoded) == len(parent) or not fields.width:
        return fields
    row_of = pl.Series(dtype=pl.Int64).clear(len(parent))
    return columns.take(fields, row_of.scatter(decoded.message, np.arange(len(decoded))))
