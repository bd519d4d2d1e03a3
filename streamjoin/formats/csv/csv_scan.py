"""Kernels that find a CSV file's cells, and copy them out as text or as JSON numbers.

A whole-file reader lets one quote that is never closed swallow the rows after it, and knows neither
the line nor the text of a row that is rejected later. Here a damaged row ends with its line.
"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from streamjoin.data.json_text import MISSING_WORDS
from streamjoin.kernels.arrays import Bytes, Flags, Ints, Ints2D
from streamjoin.kernels.bytewise import byte_at, digits_end, word
from streamjoin.kernels.compiling import inlined, kernel

# For each row and column, where the cell starts and ends. Narrow, since every pass reads them all.
Spans = Annotated[NDArray[np.int32], 3]

BLANK, RAGGED, UNCLOSED = 1, -1, -2
_CUT_SHORT = -3

# Bits for the decimal marks that a number may have, and for whether the other groups thousands.
# Where the job NEEDS_NUMBER, 1 023 and 1,234,567 are numbers too, which elsewhere may be codes.
POINT, COMMA, GROUPING, NEEDS_NUMBER = 1, 2, 4, 8
# What a cell is. A GROUPED one, such as 1.234, is a number that could be read in two ways. Where
# either mark may be decimal, a WHOLE one is counted apart, since it does not tell which is.
MISSING, TEXT, NUMBER, COMMA_NUMBER, GROUPED, WHOLE = KINDS = range(6)
# How a column is copied: as it is; with missing values null; with its numbers respelt too.
AS_KEY, AS_TEXT, AS_NUMBERS = range(3)

_QUOTE, _SPACE, _NEWLINE, _RETURN, _MINUS, _PLUS, _DOT, _COMMA, _ZERO, _NINE = b'" \n\r-+.,09'
_E, _TAB, _APOSTROPHE, _HASH = b"e\t'#"
# The spaces that do not break a line, in UTF-8, which French and other locales group digits with.
_NO_BREAK, _NARROW = (int.from_bytes(each.encode(), "little") for each in "\u00a0\u202f")
# The minus sign of Swedish, Finnish and other locales.
_LONG_MINUS = int.from_bytes("\u2212".encode(), "little")
# Among text, other spellings are more likely names, such as Na and Nan.
_MISSING_TEXTS = tuple(int.from_bytes(each, "little") for each in (b"NA", b"NaN", b"nan"))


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
    data: Bytes, last: bool, separator: int, spans: Spans, offsets: Ints, lines: Ints, faults: Ints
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


@kernel
def delimit(data: Bytes) -> None:
    """Of each run of spaces and tabs between two cells, the last becomes a tab, and no other."""
    quoted = in_line = False
    before = _NEWLINE
    for at in range(len(data)):
        byte = byte_at(data, at)
        if byte in (_NEWLINE, _RETURN):
            quoted = in_line = False
        elif quoted:
            quoted = byte != _QUOTE
        elif byte in (_SPACE, _TAB):
            data[at] = byte = _SPACE
        else:
            if before == _SPACE and in_line:
                data[at - 1] = _TAB
            quoted = byte == _QUOTE and before in (_SPACE, _NEWLINE, _RETURN, _QUOTE)
            in_line = True
        before = byte


@kernel
def suspects(
    data: Bytes, offsets: Ints, faults: Ints, spans: Spans, anchor: int, found: Flags
) -> None:
    """Records that may be no rows: they are damaged, begin with #, or have a word as `anchor`."""
    row = 0
    for record in range(len(found)):
        found[record] = faults[record] < 0
        if not faults[record]:
            start, end = _inside(data, spans[row, max(anchor, 0), 0], spans[row, max(anchor, 0), 1])
            is_word = anchor < 0 or start == end or not _MINUS <= byte_at(data, start) <= _NINE
            found[record], row = is_word or byte_at(data, offsets[record]) == _HASH, row + 1


@inlined
def _is_decimal_mark(byte: int, marks: int) -> bool:
    return bool(marks & (POINT if byte == _DOT else COMMA if byte == _COMMA else 0))


@inlined
def _groups_end(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """The end of groups of three digits, each after the same mark; and how many there are."""
    byte = byte_at(data, at)
    size = 1 if byte < 0x80 else 2 if byte < 0xE0 else 3
    mark, count = word(data, at, size), 0
    if np.int64(mark) in (_DOT, _COMMA, _SPACE, _APOSTROPHE, _NO_BREAK, _NARROW):
        while (
            at + size < end
            and word(data, at, size) == mark
            and digits_end(data, at + size, end) == at + size + 3
        ):
            at, count = at + size + 3, count + 1
    return at, count


@inlined
def _grouped(data: Bytes, at: int, end: int, marks: int) -> tuple[int, int, int]:
    """After a number's first digits: the end of its whole part, its decimal marks, and its kind.

    Unless the user has named the marks, 1,023 and 1.023 alone are never taken to be grouped.
    """
    stop, count = _groups_end(data, at, end)
    mark, following = byte_at(data, at), byte_at(data, stop) if stop < end else 0
    has_decimals = following in (_DOT, _COMMA) and following != mark
    if not count or (marks & GROUPING and _is_decimal_mark(mark, marks)):
        return at, marks, NUMBER
    if marks & GROUPING:
        return stop, marks, NUMBER
    if not (has_decimals or (marks & NEEDS_NUMBER and (count > 1 or mark not in (_DOT, _COMMA)))):
        return at, marks, NUMBER
    if mark == _DOT or following == _COMMA:
        return stop, COMMA, COMMA_NUMBER
    # Where commas may be decimal, this one makes those doubtful.
    return stop, POINT, GROUPED if mark == _COMMA and marks & COMMA else NUMBER


@inlined
def _kind(data: Bytes, at: int, end: int, marks: int) -> tuple[int, int]:
    """And where a number's whole part ends.

    Leading zeros and plus signs make text, since a number would not give them back.
    """
    if at == end:
        return MISSING, at
    start = at + (byte_at(data, at) == _MINUS)
    if byte_at(data, at) > _NINE:
        if end - at < 4:
            return MISSING if np.int64(word(data, at, end - at)) in MISSING_WORDS else TEXT, at
        if np.int64(word(data, at, 3)) != _LONG_MINUS:
            return TEXT, at
        start = at + 3
    at, kind = digits_end(data, start, end), NUMBER
    whole, zero = at - start, at > start and byte_at(data, start) == _ZERO
    may_group = 0 < whole <= 3 and not zero
    if may_group and at + 4 <= end:
        at, marks, kind = _grouped(data, at, end, marks)
    point, places = at, 0
    if at < end and _is_decimal_mark(byte_at(data, at), marks):
        places = digits_end(data, at + 1, end) - at - 1
        if byte_at(data, at) == _COMMA:
            kind = COMMA_NUMBER
        elif may_group and places == 3 and start + whole + 4 == end:
            kind = GROUPED
        at += 1 + places
    elif kind == NUMBER and marks & POINT and marks & COMMA:
        kind = WHOLE
    if at < end and byte_at(data, at) | 0x20 == _E:
        start = at + 1 + (at + 1 < end and byte_at(data, at + 1) in (_PLUS, _MINUS))
        at = digits_end(data, start, end) if digits_end(data, start, end) > start else at
    return kind if at == end and whole + places and not (zero and whole > 1) else TEXT, point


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
def tally(data: Bytes, spans: Spans, marks: Ints, counts: Ints2D, examples: Ints2D) -> None:
    """For each column and kind: how many cells there are, and the row of the last."""
    for row in range(len(spans)):
        for column in range(spans.shape[1]):
            start, end = _inside(data, spans[row, column, 0], spans[row, column, 1])
            kind = _kind(data, start, end, marks[column])[0]
            counts[column, kind] += 1
            examples[column, kind] = row


@inlined
def _copy_number(data: Bytes, start: int, point: int, end: int, out: Bytes, n: int) -> int:
    """As JSON spells it: a point, with a digit on each side, and no grouping."""
    out[np.uint64(n)] = _MINUS
    first = n = n + (byte_at(data, start) == _MINUS or byte_at(data, start) > _NINE)
    for at in range(start, point):
        byte = byte_at(data, at)
        out[np.uint64(n)] = byte
        n += _ZERO <= byte <= _NINE
    if n == first:
        out[n] = _ZERO
        n += 1
    if point < end and byte_at(data, point) in (_DOT, _COMMA):
        point += 1
        out[np.uint64(n)] = _DOT
        n += point < end and _ZERO <= byte_at(data, point) <= _NINE
    for at in range(point, end):
        out[np.uint64(n)] = byte_at(data, at)
        n += 1
    return n


@kernel
def room(spans: Spans, column: int) -> int:
    """What `copy` needs: a byte more than each cell takes."""
    total = len(spans)
    for row in range(len(spans)):
        total += abs(spans[row, column, 1]) - spans[row, column, 0]
    return total


@kernel
def copy(
    data: Bytes,
    spans: Spans,
    column: int,
    mode: int,
    marks: int,
    out: Bytes,
    offsets: Ints,
    valid: Flags,
) -> None:
    n = offsets[0] = 0
    for row in range(len(spans)):
        start, end = _inside(data, spans[row, column, 0], spans[row, column, 1])
        kind, point = _kind(data, start, end, marks) if mode == AS_NUMBERS else (TEXT, start)
        if mode == AS_TEXT and end - start < 4:
            is_missing = start == end or np.int64(word(data, start, end - start)) in _MISSING_TEXTS
            kind = MISSING if is_missing else TEXT
        if kind >= NUMBER:
            n = _copy_number(data, start, point, end, out, n)
        elif kind != MISSING:
            quoted = spans[row, column, 1] < 0
            at, end = spans[row, column, 0] + quoted, abs(spans[row, column, 1])
            while at < end:
                out[np.uint64(n)] = byte_at(data, at)
                at, n = at + 1 + (quoted and byte_at(data, at) == _QUOTE), n + 1
        valid[row] = n > offsets[row]
        offsets[row + 1] = n
