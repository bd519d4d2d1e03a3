"""Kernels that check JSON messages and find where each field's value lies. They convert nothing.

A whole-batch JSON reader fails every row for one bad one, drops fields that it was not told of,
and makes a value's type depend on its neighbours. Finding the fields first has none of these
faults, and only the columns that a job uses are converted afterwards.

Every helper takes a position and returns the one after what it read, or a negative fault. The
kernels' `data` must be `padded`, since they look at whole blocks of it.
"""

from typing import Any

import numpy as np

from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Flags, Ints
from streamjoin.kernels.bytewise import byte_at, space_end
from streamjoin.kernels.compiling import called, inlined, kernel
from streamjoin.kernels.instructions import (
    marker,
    out_of_line,
    prefetch,
    seldom,
    store,
    trailing_zeros,
    unchecked,
)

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


_no_digit, _no_letter = marker(b":/"), marker(b"{@", b"[`")
# Outside a string, each is a space or starts NaN or Infinity.
_next_untidy, _next_quote = bytewise.searcher(b"\x00 ", b"N", b"I"), bytewise.searcher(b'"')


@inlined
def _string(data: Bytes, at: int, end: int) -> int:
    """`at` is just after the opening quote."""
    while True:
        at = bytewise.plain_end(data, at, end)
        if at == end:
            return NOT_JSON
        if byte_at(data, at) == _QUOTE:
            return at + 1
        at = _specials(data, at, end)
        if at < 0:
            return at


@called
def _specials(data: Bytes, at: int, end: int) -> int:
    """An escape, or a run of characters that are not ASCII."""
    seldom()
    at = _special(data, at + 1, end, byte_at(data, at))
    while 0 <= at < end and byte_at(data, at) > 0x7F:
        at = _special(data, at + 1, end, byte_at(data, at))
    return at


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
def _digits(data: Bytes, base: int, marks: Any, start: int, end: int) -> int:
    """`marks` has a bit for each byte from `start` on that is no digit, in the block at `base`."""
    if marks:
        return min(base + trailing_zeros(marks), end)
    return _long_digits(data, start, end)


@called
def _long_digits(data: Bytes, at: int, end: int) -> int:
    seldom()
    return bytewise.digits_end(data, at, end)


@inlined
def _number(data: Bytes, base: int, end: int) -> int:
    """Its parts all come from one look at the block, since each look must wait for the last."""
    negative = byte_at(data, base) == _MINUS
    start, marks = base + negative, _no_digit(data, base) ^ np.uint64(negative)
    at = _digits(data, base, marks, start, end)
    if at == start:
        return _word(data, at, end, negative)
    if (byte_at(data, start) == _ZERO) & (at > start + 1):
        return start + 1
    if byte_at(data, at) == _DOT and at < end:
        start = at + 1
        at = _digits(data, base, marks & marks - np.uint64(1), start, end)
        if at == start:
            return NOT_JSON
    return _exponent(data, at + 1, end) if byte_at(data, at) | 0x20 == _E and at < end else at


@called
def _exponent(data: Bytes, at: int, end: int) -> int:
    seldom()
    start = at + (at < end and byte_at(data, at) in (_PLUS, _MINUS))
    at = bytewise.digits_end(data, start, end)
    return at if at > start else NOT_JSON


@inlined
def _word(data: Bytes, at: int, end: int, negative: bool) -> int:
    length = min(trailing_zeros(_no_letter(data, at)), end - at, 8)
    word = np.int64(bytewise.word(data, at, length))
    known = (word == _TRUE) | (word == _FALSE) | (word == _NULL) | (word == _NAN)
    return at + length if (word == _INFINITY) | known & (not negative) else NOT_JSON


@inlined
def _scalar(data: Bytes, at: int, end: int) -> int:
    if at >= end:
        return NOT_JSON
    return _string(data, at + 1, end) if byte_at(data, at) == _QUOTE else _number(data, at, end)


@inlined
def _name(data: Bytes, at: int, end: int) -> int:
    return _string(data, at + 1, end) if at < end and byte_at(data, at) == _QUOTE else NOT_JSON


@inlined
def _colon(data: Bytes, at: int, end: int) -> int:
    if at < 0:
        return at
    at = space_end(data, at, end)
    return space_end(data, at + 1, end) if at < end and byte_at(data, at) == _COLON else NOT_JSON


@called
def _nested(padded: Bytes, at: int, end: int) -> int:
    """An object or array. Bit i of `objects` says which the container i levels up is."""
    out_of_line()
    data = unchecked(padded)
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


# `names` has an entry for each field name met, and after them one that stands before a row's first.
# Each says which entry last followed it, and the lead: the text from its value to that one's.
NAME_START, NAME_LENGTH, FOLLOWER, LEAD_START, LEAD_LENGTH, WANTED = range(6)
ENTRY = 8
_FIRST = MOST_COLUMNS * ENTRY
# A cell is four numbers of 32 bits, which the kernels take as two words.
CELL_ROW, CELL_COLUMN, CELL_START, CELL_LENGTH = CELL_FIELDS = range(4)
_LOW = 0xFFFFFFFF
# No row, as `{},`, and no field, as `"":1,`, takes fewer bytes.
SHORTEST_ROW, SHORTEST_FIELD = 3, 5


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


@called
def _learn(
    data: Bytes, lead: int, end: int, wanted: Bytes, names: Ints, named: int, previous: int
) -> tuple[int, int]:
    """Read a lead, and note it. Returns the position, and the new number of names."""
    seldom()
    at = space_end(data, lead, end)
    if previous != _FIRST:
        if at == end or byte_at(data, at) != _COMMA:
            return NOT_JSON, named
        at = space_end(data, at + 1, end)
    after, column = _name(data, at, end), 0
    start = _colon(data, after, end)
    if start < 0:
        return start, named
    while column < named:
        entry = column * ENTRY
        if _repeats(data, at, after, names[entry + NAME_START], names[entry + NAME_LENGTH]):
            break
        column += 1
    if column == MOST_COLUMNS:
        return TOO_WIDE, named
    entry = column * ENTRY
    if column == named:
        names[entry + NAME_START], names[entry + NAME_LENGTH] = at, after - at
        names[entry + WANTED] = _is_wanted(data, at, after, wanted)
    names[previous + FOLLOWER] = entry
    names[previous + LEAD_START], names[previous + LEAD_LENGTH] = lead, start - lead
    return start, max(named, column + 1)


@inlined
def _get(array: Ints, at: int) -> int:
    return int(array[np.uint64(at)])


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
    at, entry = at + 1, _FIRST
    while True:
        prefetch(data, at + 2_048)
        # Rows nearly always spell their fields alike and in the same order, so try that first.
        length = _get(names, entry + LEAD_LENGTH)
        start = at + length
        if (
            not _repeats(data, at, end - 1, _get(names, entry + LEAD_START), length)
            or byte_at(data, start) <= _SPACE
        ):
            close = space_end(data, at, end)
            if close < end and byte_at(data, close) == _CLOSE_OBJECT:
                return close + 1, named, count
            start, named = _learn(data, at, end, wanted, names, named, entry)
            if not 0 <= start < end:
                return min(start, NOT_JSON), named, count
        if byte_at(data, start) == _QUOTE:
            at = _string(data, start + 1, end)
        elif byte_at(data, start) | 0x20 == _OPEN_OBJECT:
            at = _nested(data, start, end)
        else:
            at = _number(data, start, end)
        if at < 0:
            return at, named, count
        entry = _get(names, entry + FOLLOWER)
        if _get(names, entry + WANTED):
            cells[np.uint64(2 * count)] = row | entry * (2**32 // ENTRY)
            cells[np.uint64(2 * count + 1)] = start | at - start << 32
            count += 1


@kernel
def scan(
    padded: Bytes,
    offsets: Ints,
    wanted: Bytes,
    names: Ints,
    cells: Ints,
    message_of: Ints,
    faults: Ints,
) -> tuple[int, int, int, int]:
    """Each message is an object, or an array of them.

    It stops before a message that may have no room in `cells` or `message_of`, or that has none in
    `names` because of those before it. Returns how many messages, rows, names and cells it got
    through.
    """
    data = unchecked(padded)
    rows = named = count = 0
    for message in range(len(offsets) - 1):
        end = _get(offsets, message + 1)
        at = space_end(data, offsets[message], end)
        if at == end:
            faults[message] = BLANK
            continue
        room = SHORTEST_ROW * (len(message_of) - rows), SHORTEST_FIELD * (len(cells) // 2 - count)
        if end - at >= min(room):
            return message, rows, named, count
        before = rows, named, count
        many = byte_at(data, at) == _OPEN_ARRAY
        at = space_end(data, at + many, end)
        more = not (many and at < end and byte_at(data, at) == _CLOSE_ARRAY)
        while more:
            if at == end or byte_at(data, at) != _OPEN_OBJECT:
                at = NOT_OBJECT if many or _scalar(data, at, end) > 0 else NOT_JSON
                break
            message_of[np.uint64(rows)] = message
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
                names[column * ENTRY + LEAD_LENGTH] = names[_FIRST + LEAD_LENGTH] = 0
            rows, named, count = before
    return len(offsets) - 1, rows, named, count


@kernel
def place(
    padded: Bytes, cells: Ints, slot_of: Ints, first: int, views: Ints, valid: Flags, room: Bytes
) -> int:
    """Lay the values of the wanted columns out column by column. Of a repeated name, the last.

    Long ones go in `room`, on one line, and may grow by a third. Returns how much of it is used.
    """
    data, out, n = unchecked(padded), unchecked(room), 0
    for cell in range(0, len(cells), 2):
        prefetch(data, _get(cells, min(cell + 65, len(cells) - 1)) & _LOW)
        slot = _get(slot_of, _get(cells, cell) >> 32)
        if slot < 0:
            continue
        at = slot + (_get(cells, cell) & _LOW) - first
        start, length = _get(cells, cell + 1) & _LOW, _get(cells, cell + 1) >> 32
        head, tail = bytewise.viewed(data, start, length, n)
        present = not _is_missing(data, start)
        if not present:
            head = tail = 0
        elif byte_at(data, start) | 0x20 == _OPEN_OBJECT:
            before, n = n, _copy_nested(data, start, start + length, out, n)
            head, tail = bytewise.viewed(out, before, n - before, before)
        elif length > bytewise.SHORT:
            n = bytewise.append(data, start, length, out, n)
        views[np.uint64(2 * at)], views[np.uint64(2 * at + 1)] = head, tail
        valid[np.uint64(at)] = present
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


@called
def _copy_nested(padded: Bytes, at: int, end: int, room: Bytes, n: int) -> int:
    """Without spaces, and with null for NaN and Infinity."""
    out_of_line()
    data, out = unchecked(padded), unchecked(room)
    # Up to `parsed`, no string is open.
    parsed, search = at, _next_untidy(data, at, end)
    while search < end:
        while parsed < search:
            parsed = _next_quote(data, parsed, search)
            if parsed < search:
                parsed = _string(data, parsed + 1, end)
        if parsed == search:
            is_space = byte_at(data, search) <= _SPACE
            kept = search - at - (not is_space and byte_at(data, search - 1) == _MINUS)
            n = bytewise.append(data, at, kept, out, n)
            if is_space:
                at = parsed = space_end(data, search, end)
            else:
                store(np.uint64(_NULL), out, n)
                at = parsed = search + (3 if byte_at(data, search) == _NAN & 0xFF else 8)
                n += 4
        search = _next_untidy(data, parsed, end)
    return bytewise.append(data, at, end - at, out, n)
