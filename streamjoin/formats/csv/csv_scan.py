"""Kernels that find a CSV file's cells, and copy them out as text or as JSON numbers.

A whole-file reader lets one quote that is never closed swallow the rows after it, and knows neither
the line nor the text of a row that is rejected later. Here a damaged row ends with its line.
"""

import numpy as np

from streamjoin.data.json_text import MISSING_WORDS
from streamjoin.kernels.arrays import Bytes, Flags, Ints
from streamjoin.kernels.bytewise import byte_at, digits_end
from streamjoin.kernels.compiling import inlined, kernel

BLANK, RAGGED, UNCLOSED = 1, -1, -2
_CUT_SHORT = -3

# Bits for the decimal marks that a number may have, and for whether the other groups thousands.
POINT, COMMA, GROUPING = 1, 2, 4
# What a cell is. A GROUPED one, such as 1.234, is a number that could be read in two ways.
MISSING, TEXT, NUMBER, COMMA_NUMBER, GROUPED = KINDS = range(5)
# How a column is copied: as it is; with missing values null; with its numbers respelt too.
AS_KEY, AS_TEXT, AS_NUMBERS = range(3)

_QUOTE, _SPACE, _NEWLINE, _RETURN, _MINUS, _PLUS, _DOT, _COMMA, _ZERO, _NINE = b'" \n\r-+.,09'
_E = ord("e")


@inlined
def _plain_end(data: Bytes, at: int, separator: int) -> int:
    while at < len(data):
        byte = byte_at(data, at)
        if byte == separator or (byte <= _RETURN and byte in (_NEWLINE, _RETURN)):
            break
        at += 1
    return at


@inlined
def _breaks_line(data: Bytes, at: int) -> bool:
    byte = byte_at(data, at)
    return byte == _NEWLINE or (
        byte == _RETURN and (at + 1 == len(data) or byte_at(data, at + 1) != _NEWLINE)
    )


@inlined
def _cell(data: Bytes, at: int, separator: int) -> tuple[int, int, int, int]:
    """Its start and end, where it stops, and the line breaks in it; or a fault for those.

    A quoted cell starts at its opening quote, and its end is minus the place of its closing one.
    """
    while at < len(data) and byte_at(data, at) == _SPACE:
        at += 1
    start, breaks = at, 0
    if at < len(data) and byte_at(data, at) == _QUOTE:
        at += 1
        while at < len(data):
            if byte_at(data, at) == _QUOTE:
                if at + 1 == len(data) or byte_at(data, at + 1) != _QUOTE:
                    break
                at += 1
            breaks += _breaks_line(data, at)
            at += 1
        if at == len(data):
            return start, start, at, _CUT_SHORT
        after = at + 1
        while after < len(data) and byte_at(data, after) == _SPACE:
            after += 1
        if _plain_end(data, after, separator) == after:
            return start, -at, after, breaks
        if breaks:
            return start, start, at, UNCLOSED
    # Text after a closing quote, as in `"big" room`, shows that the quotes are part of it.
    end = stop = _plain_end(data, at, separator)
    while end > start and byte_at(data, end - 1) == _SPACE:
        end -= 1
    return start, end, stop, 0


@kernel
def split(
    data: Bytes, last: bool, separator: int, spans: Ints, offsets: Ints, lines: Ints, faults: Ints
) -> tuple[int, int]:
    """Returns how many records and rows are whole. `spans[row, column]` is a start and an end."""
    at = records = rows = line = 0
    width = spans.shape[1]
    while True:
        offsets[records], lines[records] = at, line
        if at == len(data):
            return records, rows
        stop, cells, filled, breaks, fault = at - 1, 0, 0, 0, 0
        while not fault and (not cells or (stop < len(data) and byte_at(data, stop) == separator)):
            start, end, stop, more = _cell(data, stop + 1, separator)
            if cells < width:
                spans[rows, cells, 0], spans[rows, cells, 1] = start, end
            cells += 1
            filled = cells if abs(end) > start + (end < 0) else filled
            fault, breaks = min(more, 0), breaks + more
        if stop + 1 >= len(data) and not last:
            return records, rows
        if fault:
            fault = UNCLOSED
        elif not filled:
            fault = BLANK
        elif cells < width or filled > width:
            fault = RAGGED
        if fault < 0:
            stop, breaks = _plain_end(data, at, _NEWLINE), 0
        at = min(stop + 1 + (stop < len(data) and not _breaks_line(data, stop)), len(data))
        faults[records] = fault
        records, rows, line = records + 1, rows + (fault == 0), line + breaks + 1


@inlined
def _is_decimal_mark(byte: int, marks: int) -> bool:
    return bool(marks & (POINT if byte == _DOT else COMMA if byte == _COMMA else 0))


@inlined
def _kind(data: Bytes, at: int, end: int, marks: int) -> int:
    """Leading zeros and plus signs make text, since a number would not give them back."""
    if at == end:
        return MISSING
    if byte_at(data, at) > _NINE:
        word = 0
        for i in range(min(end - at, 4)):
            word |= byte_at(data, at + i) << 8 * i
        return MISSING if word in MISSING_WORDS and end - at < 4 else TEXT
    start = at + (byte_at(data, at) == _MINUS)
    at, kind = digits_end(data, start, end), NUMBER
    whole, zero = at - start, at > start and byte_at(data, start) == _ZERO
    may_group = 0 < whole <= 3 and not zero
    if marks & GROUPING and may_group:
        grouping = _DOT if marks & COMMA else _COMMA
        while (
            at < end and byte_at(data, at) == grouping and digits_end(data, at + 1, end) == at + 4
        ):
            at += 4
    places = 0
    if at < end and _is_decimal_mark(byte_at(data, at), marks):
        places = digits_end(data, at + 1, end) - at - 1
        kind = COMMA_NUMBER if byte_at(data, at) == _COMMA else NUMBER
        if kind == NUMBER and may_group and places == 3 and at + 4 == end:
            kind = GROUPED
        at += 1 + places
    if at < end and byte_at(data, at) | 0x20 == _E:
        start = at + 1 + (at + 1 < end and byte_at(data, at + 1) in (_PLUS, _MINUS))
        at = digits_end(data, start, end) if digits_end(data, start, end) > start else at
    return kind if at == end and whole + places and not (zero and whole > 1) else TEXT


@inlined
def _inside(data: Bytes, start: int, end: int) -> tuple[int, int]:
    """A cell without its quotes, or the spaces inside them."""
    if end < 0:
        start, end = start + 1, -end
        while start < end and byte_at(data, start) == _SPACE:
            start += 1
        while start < end and byte_at(data, end - 1) == _SPACE:
            end -= 1
    return start, end


@kernel
def tally(data: Bytes, spans: Ints, marks: int, counts: Ints, examples: Ints) -> None:
    """For each column and kind: how many cells there are, and the row of the last."""
    for row in range(len(spans)):
        for column in range(spans.shape[1]):
            start, end = _inside(data, spans[row, column, 0], spans[row, column, 1])
            kind = _kind(data, start, end, marks)
            counts[column, kind] += 1
            examples[column, kind] = row


@inlined
def _copy_number(data: Bytes, start: int, end: int, marks: int, out: Bytes, n: int) -> int:
    """As JSON spells it: a point, with a digit on each side, and no grouping."""
    first = n + (byte_at(data, start) == _MINUS)
    for at in range(start, end):
        byte = byte_at(data, at)
        if byte in (_DOT, _COMMA):
            if not _is_decimal_mark(byte, marks):
                continue
            if at + 1 == end or not _ZERO <= byte_at(data, at + 1) <= _NINE:
                continue
            if n == first:
                out[n] = _ZERO
                n += 1
            byte = _DOT
        out[np.uint64(n)] = byte
        n += 1
    return n


@kernel
def copy(
    data: Bytes,
    spans: Ints,
    column: int,
    mode: int,
    marks: int,
    out: Bytes,
    offsets: Ints,
    valid: Flags,
) -> None:
    """`out` needs a byte more than each cell takes."""
    n = offsets[0] = 0
    for row in range(len(spans)):
        start, end = _inside(data, spans[row, column, 0], spans[row, column, 1])
        kind = TEXT if mode == AS_KEY else _kind(data, start, end, marks)
        if kind >= NUMBER and mode == AS_NUMBERS:
            n = _copy_number(data, start, end, marks, out, n)
        elif kind != MISSING:
            quoted = spans[row, column, 1] < 0
            at, end = spans[row, column, 0] + quoted, abs(spans[row, column, 1])
            while at < end:
                out[np.uint64(n)] = byte_at(data, at)
                at, n = at + 1 + (quoted and byte_at(data, at) == _QUOTE), n + 1
        valid[row] = n > offsets[row]
        offsets[row + 1] = n
