"""Kernels that check JSON messages and find where each field's value lies. They convert nothing.

A whole-batch JSON reader fails every row for one bad one, drops fields that it was not told of,
and makes a value's type depend on its neighbours. Finding the fields first has none of these
faults, and leaves converting to Polars, for only the columns that a job uses.

Every helper takes a position and returns the one after what it read, or a negative fault.
"""

import numpy as np

from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Flags, Ints, Ints2D
from streamjoin.kernels.bytewise import byte_at, space_end
from streamjoin.kernels.compiling import inlined, kernel

DEEPEST = 62
MOST_COLUMNS = 2_000

NOT_JSON, NOT_OBJECT, NOT_UTF8, TOO_DEEP, TOO_WIDE, FRAMED = range(-1, -7, -1)
REASONS = {
    NOT_JSON: "not JSON",
    NOT_OBJECT: "not a JSON object",
    NOT_UTF8: "not UTF-8: for a file, give --encoding",
    TOO_DEEP: f"nested deeper than {DEEPEST}",
    TOO_WIDE: f"more than {MOST_COLUMNS} columns",
    FRAMED: "not JSON: for Avro or Protobuf, give --schema-registry",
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
def _string(data: Bytes, at: int, end: int) -> int:
    """`at` is just after the opening quote."""
    while at < end:
        at = bytewise.plain_end(data, at, end)
        if at == end:
            break
        if byte_at(data, at) == _QUOTE:
            return at + 1
        at = _special(data, at + 1, end, byte_at(data, at))
        if at < 0:
            return at
    return NOT_JSON


@inlined
def _special(data: Bytes, at: int, end: int, byte: int) -> int:
    if byte == _BACKSLASH and at < end:
        if byte_at(data, at) in _ESCAPES:
            return at + 1
        if byte_at(data, at) != _U or at + 5 > end:
            return NOT_JSON
        for i in range(at + 1, at + 5):
            if not (_ZERO <= byte_at(data, i) <= _NINE or _A <= byte_at(data, i) | 0x20 <= _F):
                return NOT_JSON
        return at + 5
    if byte <= 0x7F:
        return NOT_JSON
    after = bytewise.character_end(data, at - 1, end)
    return after if after >= 0 else NOT_UTF8


@inlined
def _digits(data: Bytes, at: int, end: int) -> int:
    after = bytewise.digits_end(data, at, end)
    return after if after > at else NOT_JSON


@inlined
def _scalar(data: Bytes, at: int, end: int) -> int:
    if at < end and byte_at(data, at) == _QUOTE:
        return _string(data, at + 1, end)
    negative = at < end and byte_at(data, at) == _MINUS
    at += negative
    if at < end and byte_at(data, at) > _NINE:
        word, start = 0, at
        while at < min(end, start + 8) and _A <= byte_at(data, at) | 0x20 <= _A + 25:
            word |= int(byte_at(data, at)) << 8 * (at - start)
            at += 1
        known = word == _INFINITY or (not negative and word in (_TRUE, _FALSE, _NULL, _NAN))
        return at if known else NOT_JSON
    at = at + 1 if at < end and byte_at(data, at) == _ZERO else _digits(data, at, end)
    if 0 <= at < end and byte_at(data, at) == _DOT:
        at = _digits(data, at + 1, end)
    if 0 <= at < end and byte_at(data, at) | 0x20 == _E:
        at += 1 + (at + 1 < end and byte_at(data, at + 1) in (_PLUS, _MINUS))
        at = _digits(data, at, end)
    return at


@inlined
def _name(data: Bytes, at: int, end: int) -> int:
    return _string(data, at + 1, end) if at < end and byte_at(data, at) == _QUOTE else NOT_JSON


@inlined
def _colon(data: Bytes, at: int, end: int) -> int:
    if at < 0:
        return at
    at = space_end(data, at, end)
    return space_end(data, at + 1, end) if at < end and byte_at(data, at) == _COLON else NOT_JSON


@inlined
def _nested(data: Bytes, at: int, end: int) -> int:
    """An object or array. Bit i of `objects` says which the container i levels up is."""
    objects = depth = 0
    while True:
        if at < end and byte_at(data, at) | 0x20 == _OPEN_OBJECT:
            if depth == DEEPEST:
                return TOO_DEEP
            objects, depth = objects << 1 | (byte_at(data, at) == _OPEN_OBJECT), depth + 1
            at = space_end(data, at + 1, end)
            more = not (at < end and byte_at(data, at) | 0x20 == _CLOSE_OBJECT)
        else:
            at, more = _scalar(data, at, end), False
        while at >= 0 and not more:
            at = space_end(data, at, end)
            if at < end and byte_at(data, at) == _COMMA:
                at, more = space_end(data, at + 1, end), True
            elif at < end and byte_at(data, at) == (_CLOSE_OBJECT if objects & 1 else _CLOSE_ARRAY):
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
# Each says which field last followed it, and the lead: the text from its value to that one's.
NAME_START, NAME_LENGTH, FOLLOWER, LEAD_START, LEAD_LENGTH, WANTED = NAME_FIELDS = range(6)
CELL_ROW, CELL_COLUMN, CELL_START, CELL_END = CELL_FIELDS = range(4)


@inlined
def _repeats(data: Bytes, at: int, end: int, start: int, length: int) -> bool:
    return 0 < length <= end - at and bytewise.same(data, at, data, start, length)


@inlined
def _is_wanted(data: Bytes, at: int, end: int, wanted: Bytes) -> bool:
    """Whether a name in quotes is among those. One with an escape may be any."""
    for start in range(len(wanted) - (end - at) + 1):
        if bytewise.same(data, at, wanted, start, end - at):
            return True
    return not len(wanted) or bytewise.plain_end(data, at + 1, end) < end - 1


@inlined
def _learn(
    data: Bytes, lead: int, end: int, wanted: Bytes, names: Ints, named: int, previous: int
) -> tuple[int, int]:
    """Read a lead, and note it. Returns the position, and the new number of names."""
    at = space_end(data, lead, end)
    if previous != MOST_COLUMNS:
        if at == end or byte_at(data, at) != _COMMA:
            return NOT_JSON, named
        at = space_end(data, at + 1, end)
    after, column = _name(data, at, end), 0
    start = _colon(data, after, end)
    if start < 0:
        return start, named
    while column < named and not _repeats(
        data, at, after, names[column, NAME_START], names[column, NAME_LENGTH]
    ):
        column += 1
    if column == MOST_COLUMNS:
        return TOO_WIDE, named
    if column == named:
        names[column, NAME_START], names[column, NAME_LENGTH] = at, after - at
        names[column, WANTED] = _is_wanted(data, at, after, wanted)
    names[previous, FOLLOWER] = column
    names[previous, LEAD_START], names[previous, LEAD_LENGTH] = lead, start - lead
    return start, max(named, column + 1)


@inlined
def _object(
    data: Bytes,
    at: int,
    end: int,
    row: int,
    wanted: Bytes,
    names: Ints,
    named: int,
    cells: Ints,
    count: int,
) -> tuple[int, int, int]:
    """One row. Returns the position, and the new numbers of names and of cells."""
    at, column = at + 1, MOST_COLUMNS
    while True:
        # Rows nearly always spell their fields alike and in the same order, so try that first.
        known = np.uint64(column)
        if _repeats(data, at, end, names[known, LEAD_START], names[known, LEAD_LENGTH]):
            start = space_end(data, at + names[known, LEAD_LENGTH], end)
        else:
            close = space_end(data, at, end)
            if close < end and byte_at(data, close) == _CLOSE_OBJECT:
                return close + 1, named, count
            start, named = _learn(data, at, end, wanted, names, named, column)
        if not 0 <= start < end:
            return min(start, NOT_JSON), named, count
        nested = byte_at(data, start) | 0x20 == _OPEN_OBJECT
        at = _nested(data, start, end) if nested else _scalar(data, start, end)
        if at < 0:
            return at, named, count
        column, cell = names[known, FOLLOWER], np.uint64(count)
        cells[cell, CELL_ROW], cells[cell, CELL_COLUMN] = row, column
        cells[cell, CELL_START], cells[cell, CELL_END] = start, at
        count += names[np.uint64(column), WANTED]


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
    data: Bytes,
    offsets: Ints,
    wanted: Bytes,
    names: Ints2D,
    cells: Ints2D,
    message_of: Ints,
    faults: Ints,
) -> tuple[int, int, int, int]:
    """Each message is an object, or an array of them.

    It stops before a message that has no room in `names` because of those before it. Returns how
    many messages, rows, names and cells it got through.
    """
    rows = named = count = 0
    for message in range(len(offsets) - 1):
        end = offsets[message + 1]
        at = space_end(data, offsets[message], end)
        if at == end:
            faults[message] = BLANK
            continue
        before = rows, named, count
        many = byte_at(data, at) == _OPEN_ARRAY
        at = space_end(data, at + many, end)
        more = not (many and at < end and byte_at(data, at) == _CLOSE_ARRAY)
        while more:
            if at == end or byte_at(data, at) != _OPEN_OBJECT:
                at = NOT_OBJECT if many or _scalar(data, at, end) > 0 else NOT_JSON
                break
            message_of[rows] = message
            at, named, count = _object(data, at, end, rows, wanted, names, named, cells, count)
            rows += 1
            at = space_end(data, at, end) if at >= 0 else at
            more = many and 0 <= at < end and byte_at(data, at) == _COMMA
            at = space_end(data, at + 1, end) if more else at
        if many and at >= 0:
            at = (
                space_end(data, at + 1, end)
                if at < end and byte_at(data, at) == _CLOSE_ARRAY
                else NOT_JSON
            )
        if at == TOO_WIDE and before[1]:
            return message, before[0], before[1], before[2]
        if at != end:
            start = offsets[message]
            framed = end - start > 5 and not byte_at(data, start) | byte_at(data, start + 1)
            faults[message] = FRAMED if framed else at if at < 0 else NOT_JSON
            # The names that only this message had are forgotten, and so are the leads to them.
            for column in range(named if named > before[1] else 0):
                names[column, LEAD_LENGTH] = names[MOST_COLUMNS, LEAD_LENGTH] = 0
            rows, named, count = before
    return len(offsets) - 1, rows, named, count


@kernel
def place(
    data: Bytes, cells: Ints2D, slot_of: Ints, first: int, views: Ints2D, valid: Flags, out: Bytes
) -> int:
    """Lay the values of the wanted columns out column by column. Of a repeated name, the last.

    Long ones go in `out`, on one line. It needs a third more room than `data`. Returns its length.
    """
    n = 0
    for cell in range(len(cells)):
        slot = slot_of[np.uint64(cells[cell, CELL_COLUMN])]
        if slot < 0:
            continue
        at = np.uint64(slot + cells[cell, CELL_ROW] - first)
        start, end = cells[cell, CELL_START], cells[cell, CELL_END]
        valid[at] = not _is_missing(data, start)
        if not valid[at]:
            views[at, 0] = views[at, 1] = 0
        elif byte_at(data, start) | 0x20 == _OPEN_OBJECT:
            before, n = n, _copy_nested(data, start, end, out, n)
            views[at, 0], views[at, 1] = bytewise.viewed(out, before, n - before, before)
        else:
            views[at, 0], views[at, 1] = bytewise.viewed(data, start, end - start, n)
            if end - start > bytewise.SHORT:
                n = bytewise.copy(data, start, end - start, out, n)
    return n


@kernel
def elements(data: Bytes, offsets: Ints, index: int, starts: Ints, lengths: Ints) -> int:
    """Locate that element of each value that is an array. Returns how many have one."""
    count = 0
    for row in range(len(starts)):
        at, end, starts[row], lengths[row] = offsets[row], offsets[row + 1], 0, -1
        for place in range(index + 1 if at < end and byte_at(data, at) == _OPEN_ARRAY else 0):
            start = space_end(data, at + 1, end)
            nested = start < end and byte_at(data, start) | 0x20 == _OPEN_OBJECT
            stop = _nested(data, start, end) if nested else _scalar(data, start, end)
            if stop >= 0 and place == index:
                starts[row], count = start, count + 1
                lengths[row] = -1 if _is_missing(data, start) else stop - start
            at = space_end(data, stop, end) if stop >= 0 else end
            if at == end or byte_at(data, at) != _COMMA:
                break
    return count


@inlined
def _is_missing(data: Bytes, at: int) -> bool:
    return byte_at(data, at + (byte_at(data, at) == _MINUS)) | 0x20 in (
        _NULL & 0xFF,
        _INFINITY & 0xFF | 0x20,
    )


@inlined
def _copy_nested(data: Bytes, at: int, end: int, out: Bytes, n: int) -> int:
    while at < end:
        token = byte_at(data, at) | 0x20 not in (_OPEN_OBJECT, _CLOSE_OBJECT)
        token = token and byte_at(data, at) not in (_COMMA, _COLON)
        after = _scalar(data, at, end) if token else at + 1
        missing = token and _is_missing(data, at)
        for i in range(4 if missing else after - at):
            out[n] = _NULL >> 8 * i & 0xFF if missing else byte_at(data, at + i)
            n += 1
        at = space_end(data, after, end)
    return n
