"""Kernels that check JSON messages and find where each field's value lies. They convert nothing.

A whole-batch JSON reader fails every row for one bad one, drops fields that it was not told of,
and makes a value's type depend on its neighbours. Finding the fields first has none of these
faults, and leaves converting to Polars, for only the columns that a job uses.

Every helper takes a position and returns the one after what it read, or a negative fault.
"""

import numpy as np

from streamjoin import bytewise
from streamjoin.windows.arrays import Bytes, Flags, Ints, inlined, kernel

DEEPEST = 62
MOST_COLUMNS = 2_000

NOT_JSON, NOT_OBJECT, NOT_UTF8, TOO_DEEP, TOO_WIDE, FRAMED = range(-1, -7, -1)
REASONS = {
    NOT_JSON: "not JSON",
    NOT_OBJECT: "not a JSON object",
    NOT_UTF8: "not UTF-8: for a file, give --encoding",
    TOO_DEEP: f"nested deeper than {DEEPEST}",
    TOO_WIDE: f"more than {MOST_COLUMNS} columns",
    FRAMED: "not JSON: for Avro, give --schema-registry",
}
BLANK = 1

_QUOTE, _BACKSLASH, _COLON, _COMMA, _MINUS, _PLUS, _DOT, _ZERO, _NINE = b'"\\:,-+.09'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY, _SPACE = b"{}[] "
_ESCAPES = tuple(b'"\\/bfnrt')
_A, _E, _F, _U = b"aefu"
# Python writes NaN and Infinity, which JSON lacks. They are read as missing, like null.
_TRUE, _FALSE, _NULL, _NAN, _INFINITY = (
    int.from_bytes(word, "little") for word in (b"true", b"false", b"null", b"NaN", b"Infinity")
)


@inlined
def _byte(data: Bytes, at: int) -> int:
    """An unsigned index spares the check for a negative one, which would halve the speed."""
    return int(data[np.uint64(at)])


@inlined
def _skip(data: Bytes, at: int, end: int) -> int:
    while at < end and _byte(data, at) <= _SPACE and _byte(data, at) in (_SPACE, 9, 10, 13):
        at += 1
    return at


@inlined
def _string(data: Bytes, at: int, end: int) -> int:
    """`at` is just after the opening quote."""
    while at < end:
        byte = _byte(data, at)
        at += 1
        if byte == _QUOTE:
            return at
        if byte == _BACKSLASH or byte < _SPACE or byte > 0x7F:
            at = _special(data, at, end, byte)
            if at < 0:
                return at
    return NOT_JSON


@inlined
def _special(data: Bytes, at: int, end: int, byte: int) -> int:
    if byte == _BACKSLASH and at < end:
        if _byte(data, at) in _ESCAPES:
            return at + 1
        if _byte(data, at) != _U or at + 5 > end:
            return NOT_JSON
        for i in range(at + 1, at + 5):
            if not (_ZERO <= _byte(data, i) <= _NINE or _A <= _byte(data, i) | 0x20 <= _F):
                return NOT_JSON
        return at + 5
    if byte <= 0x7F:
        return NOT_JSON
    more = 1 if byte < 0xE0 else 2 if byte < 0xF0 else 3
    if not 0xC2 <= byte <= 0xF4 or at + more > end:
        return NOT_UTF8
    low = 0xA0 if byte == 0xE0 else 0x90 if byte == 0xF0 else 0x80
    high = 0x9F if byte == 0xED else 0x8F if byte == 0xF4 else 0xBF
    for i in range(at, at + more):
        if not low <= _byte(data, i) <= high:
            return NOT_UTF8
        low, high = 0x80, 0xBF
    return at + more


@inlined
def _digits(data: Bytes, at: int, end: int) -> int:
    start = at
    while at < end and _ZERO <= _byte(data, at) <= _NINE:
        at += 1
    return at if at > start else NOT_JSON


@inlined
def _scalar(data: Bytes, at: int, end: int) -> int:
    if at < end and _byte(data, at) == _QUOTE:
        return _string(data, at + 1, end)
    negative = at < end and _byte(data, at) == _MINUS
    at += negative
    if at < end and _byte(data, at) > _NINE:
        word, start = 0, at
        while at < min(end, start + 8) and _A <= _byte(data, at) | 0x20 <= _A + 25:
            word |= int(_byte(data, at)) << 8 * (at - start)
            at += 1
        known = word == _INFINITY or (not negative and word in (_TRUE, _FALSE, _NULL, _NAN))
        return at if known else NOT_JSON
    at = at + 1 if at < end and _byte(data, at) == _ZERO else _digits(data, at, end)
    if 0 <= at < end and _byte(data, at) == _DOT:
        at = _digits(data, at + 1, end)
    if 0 <= at < end and _byte(data, at) | 0x20 == _E:
        at += 1 + (at + 1 < end and _byte(data, at + 1) in (_PLUS, _MINUS))
        at = _digits(data, at, end)
    return at


@inlined
def _name(data: Bytes, at: int, end: int) -> int:
    return _string(data, at + 1, end) if at < end and _byte(data, at) == _QUOTE else NOT_JSON


@inlined
def _colon(data: Bytes, at: int, end: int) -> int:
    if at < 0:
        return at
    at = _skip(data, at, end)
    return _skip(data, at + 1, end) if at < end and _byte(data, at) == _COLON else NOT_JSON


@inlined
def _nested(data: Bytes, at: int, end: int) -> int:
    """An object or array. Bit i of `objects` says which the container i levels up is."""
    objects = depth = 0
    while True:
        if at < end and _byte(data, at) | 0x20 == _OPEN_OBJECT:
            if depth == DEEPEST:
                return TOO_DEEP
            objects, depth = objects << 1 | (_byte(data, at) == _OPEN_OBJECT), depth + 1
            at = _skip(data, at + 1, end)
            more = not (at < end and _byte(data, at) | 0x20 == _CLOSE_OBJECT)
        else:
            at, more = _scalar(data, at, end), False
        while at >= 0 and not more:
            at = _skip(data, at, end)
            if at < end and _byte(data, at) == _COMMA:
                at, more = _skip(data, at + 1, end), True
            elif at < end and _byte(data, at) == (_CLOSE_OBJECT if objects & 1 else _CLOSE_ARRAY):
                at, objects, depth = at + 1, objects >> 1, depth - 1
                if not depth:
                    return at
            else:
                return NOT_JSON
        if at >= 0 and objects & 1:
            at = _colon(data, _name(data, at, end), end)
        if at < 0:
            return at


# `names` has a row for each field name met, and after them one that stands before a row's first.
NAME_START, NAME_END, FOLLOWER = NAME_FIELDS = range(3)
CELL_ROW, CELL_COLUMN, CELL_START, CELL_END = CELL_FIELDS = range(4)


@inlined
def _is_named(data: Bytes, at: int, end: int, names: Ints, column: int) -> bool:
    start = names[column, NAME_START]
    length = names[column, NAME_END] - start
    return at + length <= end and bytewise.same(data, at, data, start, length)


@inlined
def _object(
    data: Bytes, at: int, end: int, row: int, names: Ints, named: int, cells: Ints, count: int
) -> tuple[int, int, int]:
    """One row. Returns the position, and the new numbers of names and of cells."""
    at = _skip(data, at + 1, end)
    if at < end and _byte(data, at) == _CLOSE_OBJECT:
        return at + 1, named, count
    previous = MOST_COLUMNS
    while True:
        # Rows nearly always list their fields in the same order, so try that first.
        column = names[previous, FOLLOWER]
        if column >= named or not _is_named(data, at, end, names, column):
            after, column = _name(data, at, end), 0
            while column < named and not _is_named(data, at, end, names, column):
                column += 1
            if after < 0 or column == MOST_COLUMNS:
                return after if after < 0 else TOO_WIDE, named, count
            if column == named:
                names[column, NAME_START], names[column, NAME_END] = at, after
                named += 1
            names[previous, FOLLOWER] = column
        start = _colon(data, at + names[column, NAME_END] - names[column, NAME_START], end)
        if not 0 <= start < end:
            return NOT_JSON, named, count
        nested = _byte(data, start) | 0x20 == _OPEN_OBJECT
        at = _nested(data, start, end) if nested else _scalar(data, start, end)
        if at < 0:
            return at, named, count
        cells[count, CELL_ROW], cells[count, CELL_COLUMN] = row, column
        cells[count, CELL_START], cells[count, CELL_END] = start, at
        count, previous, at = count + 1, column, _skip(data, at, end)
        if at < end and _byte(data, at) == _CLOSE_OBJECT:
            return at + 1, named, count
        if at == end or _byte(data, at) != _COMMA:
            return NOT_JSON, named, count
        at = _skip(data, at + 1, end)


@kernel
def occurrences(data: Bytes, offsets: Ints, byte: int) -> int:
    """No messages have more fields than colons, or more rows than braces."""
    total = 0
    for start in range(offsets[0], offsets[-1], 1 << 7):
        # A sum that fits in a byte takes a whole vector of them at a time.
        found = np.uint8(0)
        for letter in data[start : min(start + (1 << 7), offsets[-1])]:
            found = np.uint8(found + (letter == np.uint8(byte)))
        total += int(found)
    return total


@kernel
def scan(
    data: Bytes, offsets: Ints, names: Ints, cells: Ints, message_of: Ints, faults: Ints
) -> tuple[int, int, int]:
    """Each message is an object, or an array of them. Returns how many rows, names and cells."""
    rows = named = count = 0
    for message in range(len(offsets) - 1):
        end = offsets[message + 1]
        at = _skip(data, offsets[message], end)
        if at == end:
            faults[message] = BLANK
            continue
        before = rows, named, count
        many = _byte(data, at) == _OPEN_ARRAY
        at = _skip(data, at + many, end)
        more = not (many and at < end and _byte(data, at) == _CLOSE_ARRAY)
        while more:
            if at == end or _byte(data, at) != _OPEN_OBJECT:
                at = NOT_OBJECT if many or _scalar(data, at, end) > 0 else NOT_JSON
                break
            message_of[rows] = message
            at, named, count = _object(data, at, end, rows, names, named, cells, count)
            rows += 1
            at = _skip(data, at, end) if at >= 0 else at
            more = many and 0 <= at < end and _byte(data, at) == _COMMA
            at = _skip(data, at + 1, end) if more else at
        if many and at >= 0:
            at = (
                _skip(data, at + 1, end)
                if at < end and _byte(data, at) == _CLOSE_ARRAY
                else NOT_JSON
            )
        if at != end:
            start = offsets[message]
            framed = end - start > 5 and not _byte(data, start) | _byte(data, start + 1)
            faults[message] = FRAMED if framed else at if at < 0 else NOT_JSON
            rows, named, count = before
    return rows, named, count


@kernel
def place(cells: Ints, slot_of: Ints, first: int, rows: int, cell_of: Ints) -> None:
    """Lay the cells of the wanted columns out column by column. Of a repeated name, the last."""
    for cell in range(len(cells)):
        slot = slot_of[cells[cell, CELL_COLUMN]]
        if slot >= 0:
            cell_of[slot * rows + cells[cell, CELL_ROW] - first] = cell + 1


@kernel
def copy(data: Bytes, cells: Ints, cell_of: Ints, out: Bytes, offsets: Ints, valid: Flags) -> None:
    """Copy each value's text, on one line. `out` needs a third more room than `data`."""
    n = offsets[0] = 0
    for slot in range(len(cell_of)):
        if cell_of[slot]:
            start, end = cells[cell_of[slot] - 1, CELL_START], cells[cell_of[slot] - 1, CELL_END]
            if _byte(data, start) | 0x20 == _OPEN_OBJECT:
                n = _copy_nested(data, start, end, out, n)
            elif not _is_missing(data, start):
                n = bytewise.copy(data, start, end - start, out, n)
        valid[slot] = n > offsets[slot]
        offsets[slot + 1] = n


@inlined
def _is_missing(data: Bytes, at: int) -> bool:
    return _byte(data, at + (_byte(data, at) == _MINUS)) | 0x20 in (
        _NULL & 0xFF,
        _INFINITY & 0xFF | 0x20,
    )


@inlined
def _copy_nested(data: Bytes, at: int, end: int, out: Bytes, n: int) -> int:
    while at < end:
        token = _byte(data, at) | 0x20 not in (_OPEN_OBJECT, _CLOSE_OBJECT)
        token = token and _byte(data, at) not in (_COMMA, _COLON)
        after = _scalar(data, at, end) if token else at + 1
        missing = token and _is_missing(data, at)
        for i in range(4 if missing else after - at):
            out[n] = _NULL >> 8 * i & 0xFF if missing else _byte(data, at + i)
            n += 1
        at = _skip(data, after, end)
    return n
