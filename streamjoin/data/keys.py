"""Keys: their text, and a dictionary from that text to small whole numbers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data import columns, layout
from streamjoin.data.json_writer import put_digits
from streamjoin.data.layout import Layout
from streamjoin.data.numbers import NUMBER
from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Flags, Ints, grown
from streamjoin.kernels.compiling import inlined, kernel
from streamjoin.kernels.instructions import BLOCK, marker, memory, move_block, prefetch
from streamjoin.windows.durations import UNITS

_SEPARATOR, _BACKSLASH, _MINUS = b"\x1f\\-"
_needs_escape = marker(b"\x1f", b"\\")
# The most that a whole number takes, with its sign and a separator.
_DIGITS = 21
_NULL = "\0"
_LOW, _CACHED_SLOTS = 0xFFFFFFFF, 1 << 15
# Replaced by "$1", it leaves a decimal's text the same whatever its scale.
SPARE_ZEROS = r"(\.\d*[1-9])0+$|\.0+$"


KeyText = Callable[[Sequence[pl.Series]], pl.Series]


def key_text(parts: Sequence[pl.Series]) -> pl.Series:
    """One text for each row's key columns. Null where any of them is absent or empty."""
    return _joined([_whole_if_it_can_be(part, _text(part)) for part in parts])


def key_text_of_format_1(parts: Sequence[pl.Series]) -> pl.Series:
    """`key_text` as in format 1, where 7.0 was not 7.

    State stored under such keys is found only so.
    """
    return _joined([_text(part) for part in parts])


def group_text(parts: Sequence[pl.Series]) -> pl.Series:
    """As `key_text`, but null and the empty text are values too, and a time is its instant."""
    return _joined([_marked(part) for part in parts])


def _marked(part: pl.Series) -> pl.Series:
    if part.dtype == pl.Int64 and not part.has_nulls():
        return part
    if isinstance(part.dtype, pl.Datetime):
        part = part.to_physical() * pl.Series([UNITS[part.dtype.time_unit]], dtype=pl.Int128)
    text = columns.text(part.fill_nan(None) if part.dtype.is_float() else part)
    text = _whole_if_it_can_be(part, text)
    if not part.dtype.is_numeric() and (odd := text < "\x01").any():
        text = (_NULL + _NULL + text).zip_with(odd, text)
    return text.fill_null(_NULL) if text.has_nulls() else text


def _text(part: pl.Series) -> pl.Series:
    if part.dtype == pl.Int64:
        return part
    text = columns.text(part.fill_nan(None) if part.dtype.is_float() else part)
    empty = text == ""
    return text.set(empty.fill_null(False), None) if empty.any() else text


def _whole_if_it_can_be(part: pl.Series, text: pl.Series) -> pl.Series:
    """The number 7.0 as 7. The text "7.0" stays."""
    if part.dtype == columns.JSON:
        if (quoted := columns.initials(part) == ord('"')).sum() + part.null_count() == len(part):
            return text
    elif not (part.dtype.is_float() or part.dtype in (NUMBER, pl.Decimal)):
        return text
    if text.cast(pl.Int64, strict=False).null_count() == text.null_count():
        return text
    # A float may have lost digits that the text still has, so it serves only for such as 1e+20.
    floats = text.cast(pl.Float64, strict=False)
    exponent = text.str.contains("[eE]") & (floats == floats.floor())
    whole = (
        floats.set(~exponent.fill_null(False), None).cast(pl.Int128, strict=False).cast(pl.String)
    )
    whole = whole.fill_null(text.str.replace(r"^(-?\d+)\.0+$", "$1")).replace("-0", "0")
    return text.zip_with(pl.Series(quoted), whole) if part.dtype == columns.JSON else whole


def _joined(parts: Sequence[pl.Series]) -> pl.Series:
    """Each is text, or whole numbers."""
    if len(parts) == 1 and parts[0].dtype == pl.String:
        return parts[0]
    layouts, length = list(map(layout.Layout, parts)), len(parts[0])
    is_text = np.array([part.dtype == pl.String for part in parts])
    bases = np.cumsum([0, *(len(each.table) for each in layouts)])
    sizes = zip(layouts, is_text, strict=True)
    room = sum(2 * own.text_size() + length if text else _DIGITS * length for own, text in sizes)
    tables = np.concatenate([each.table for each in layouts])
    made = layout.placed(length, room, partial(_join, tables, bases, is_text), as_text=True)
    return made.alias(parts[0].name)


@kernel
def _join(layouts: Ints, bases: Ints, is_text: Flags, views: Ints, valid: Flags, out: Bytes) -> int:
    start = 0
    for row in range(len(valid)):
        at, complete = start, True
        for part in range(len(is_text)):
            if is_text[part]:
                address, room, length = bytewise.located(layouts, bases[part], row)
                at, present = _escaped(memory(address, room), length, out, at), length >= 0
            else:
                value, present = bytewise.fixed(layouts, bases[part], row)
                out[np.uint64(at)] = _MINUS
                at = put_digits(np.uint64(abs(value)), out, at + (value < 0))
            out[np.uint64(at)] = _SEPARATOR
            at, complete = at + 1, complete and present
        if complete:
            length = at - 1 - start
            views[2 * row], views[2 * row + 1] = bytewise.viewed(out, start, length, start)
            valid[row] = True
            # A short text lies in its view.
            start += length if length > bytewise.SHORT else 0
    return start


@inlined
def _escaped(data: Bytes, length: int, out: Bytes, at: int) -> int:
    """So that different columns never join into the same text."""
    done = 0
    while done < length:
        run = min(bytewise.run_before(_needs_escape(data, done)), length - done)
        move_block(data, done, out, at)
        done, at = done + run, at + run
        if done < length and run < BLOCK:
            out[at], out[at + 1] = _BACKSLASH, data[done]
            done, at = done + 1, at + 2
    return at


class Keys:
    """Numbers keys from 0 in the order in which they first appear."""

    def __init__(self) -> None:
        self.count = 0
        self._table = np.zeros(64, np.int64)
        self._ends = np.zeros(1, np.int64)
        self._bytes = np.zeros(0, np.uint8)

    def number(self, texts: pl.Series) -> Ints:
        given = Layout(texts)
        most = self.count + len(texts)
        self._ends = grown(self._ends, most + 1)
        self._bytes = grown(self._bytes, int(self._ends[self.count]) + given.text_size())
        numbers, done = np.empty(len(texts), np.int64), 0
        while True:
            done, self.count = _number(
                self._table, self._ends, self._bytes, self.count, given.table, done, numbers
            )
            if done == len(texts):
                return numbers
            growth = 4 if len(self._table) < 1 << 20 else 2
            smaller, self._table = self._table, np.zeros(len(self._table) * growth, np.int64)
            _rehash(smaller, self._table)

    def texts(self, numbers: Ints) -> pl.Series:
        room = int((self._ends[numbers + 1] - self._ends[numbers]).sum())
        fill = partial(_spell, self._ends, self._bytes, np.array(numbers))
        return columns.filled(len(numbers), room, fill, as_text=True)

    def buffers(self) -> tuple[Ints, Bytes]:
        """The keys' offsets and bytes, for kernels, until another key is numbered."""
        return self._ends, self._bytes

    def size(self) -> int:
        return self._table.nbytes + 8 * self.count + int(self._ends[self.count])


@kernel
def _number(
    table: Ints,
    ends: Ints,
    known: Bytes,
    count: int,
    layout: Ints,
    start: int,
    numbers: Ints,
) -> tuple[int, int]:
    """Number rows from `start` until the table is half full. A slot is hash << 32 | number + 1.

    Until then `numbers` has a row's hash, by which its slot and key are fetched ahead of time.
    """
    mask, last = len(table) - 1, len(numbers) - 1
    for row in range(0 if start else len(numbers)):
        address, room, length = bytewise.located(layout, 0, row)
        numbers[row] = bytewise.digest(memory(address, room), 0, max(length, 0))
    for row in range(start, len(numbers)):
        if mask > _CACHED_SLOTS and row + 24 <= last:
            prefetch(table, _at(numbers, row + 24) & mask)
            prefetch(ends, _at(table, _at(numbers, row + 16) & mask) & _LOW)
            prefetch(known, _at(ends, _at(table, _at(numbers, row + 8) & mask) & _LOW) - 1)
        address, room, length = bytewise.located(layout, 0, row)
        data, length, mixed = memory(address, room), max(length, 0), _at(numbers, row)
        slot = mixed & mask
        while _at(table, slot):
            number = (_at(table, slot) & _LOW) - 1
            if _at(table, slot) >> 32 == mixed:
                at = _at(ends, number)
                alike = _at(ends, number + 1) - at == length
                if alike and bytewise.same(known, at, data, 0, length):
                    break
            slot = (slot + 1) & mask
        else:
            if count * 2 > mask:
                return row, count
            number = count
            ends[count + 1] = bytewise.copy(data, 0, length, known, ends[count])
            count += 1
            table[slot] = mixed << 32 | count
        numbers[np.uint64(row)] = number
    return len(numbers), count


@inlined
def _at(array: Ints, place: int) -> int:
    return int(array[np.uint64(place)])


@kernel
def _spell(
    ends: Ints, known: Bytes, numbers: Ints, out: Bytes, offsets: Ints, valid: Flags
) -> None:
    at = offsets[0] = 0
    for row, number in enumerate(numbers):
        at = bytewise.copy(known, ends[number], ends[number + 1] - ends[number], out, at)
        offsets[row + 1], valid[row] = at, True


@kernel
def _rehash(smaller: Ints, table: Ints) -> None:
    mask = len(table) - 1
    for entry in smaller:
        if entry:
            slot = entry >> 32 & mask
            while table[slot]:
                slot = (slot + 1) & mask
            table[slot] = entry


def murmur2(texts: Any) -> Ints:
    """The hash by which Kafka's Java client places a key. Unlike Polars', it never changes."""
    offsets, data = columns.buffers(texts)
    hashes = np.empty(len(texts), np.int64)
    _murmur2(offsets, data, hashes)
    return hashes


@kernel
def _murmur2(offsets: Ints, data: Bytes, hashes: Ints) -> None:
    factor, low = 0x5BD1E995, 0xFFFFFFFF
    for row in range(len(hashes)):
        at, end = offsets[row], offsets[row + 1]
        mixed = 0x9747B28C ^ (end - at)
        while at < end:
            word = 0
            for i in range(min(4, end - at)):
                word |= int(data[np.uint64(at + i)]) << 8 * i
            if end - at >= 4:
                word = word * factor & low
                mixed = (mixed * factor ^ (word ^ word >> 24) * factor) & low
            else:
                mixed = (mixed ^ word) * factor & low
            at += 4
        mixed = (mixed ^ mixed >> 13) * factor & low
        hashes[row] = (mixed ^ mixed >> 15) & 0x7FFFFFFF
