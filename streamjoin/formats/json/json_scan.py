"""Kernels that check JSON messages and find where each field's value lies. They convert nothing.

A whole-batch JSON reader fails every row for one bad one, drops fields that it was not told of,
and makes a value's type depend on its neighbours. Finding the fields first has none of these
faults, and only the columns that a job uses are converted afterwards.

Every helper takes a position and returns the one after what it read, or a negative fault. The
kernels' `data` must be `padded`, since they look at whole blocks of it.
"""

import numpy as np

from streamjoin.formats.json.json_grammar import (
    DEEPEST,
    NOT_JSON,
    NOT_UTF8,
    TOO_DEEP,
    colon_end,
    copy_nested,
    is_missing,
    name_end,
    nested_end,
    number_end,
    repeats,
    scalar_end,
    string_end,
)
from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Flags, Ints
from streamjoin.kernels.bytewise import byte_at, space_end
from streamjoin.kernels.compiling import called, inlined, kernel
from streamjoin.kernels.instructions import prefetch, seldom, unchecked

MOST_COLUMNS = 2_000

NOT_OBJECT, TOO_WIDE, FRAMED = -2, -5, -6
REASONS = {
    NOT_JSON: "not JSON",
    NOT_OBJECT: "not a JSON object",
    NOT_UTF8: "not UTF-8: for a file, give --encoding",
    TOO_DEEP: f"nested deeper than {DEEPEST}",
    TOO_WIDE: f"more than {MOST_COLUMNS} columns",
    FRAMED: "not JSON: for Avro or Protobuf, give --schema-registry",
}
BLANK = 1
_LOW = 0xFFFFFFFF

_QUOTE, _COMMA, _OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY, _SPACE = b'",{}[] '

# `names` has an entry for each field name met, and after them one that stands before a row's first.
# Each says which entry last followed it, and the lead: the text from its value to that one's.
NAME_START, NAME_LENGTH, FOLLOWER, LEAD_START, LEAD_LENGTH, WANTED = range(6)
ENTRY = 8
_FIRST = MOST_COLUMNS * ENTRY
# A cell is four numbers of 32 bits, which the kernels take as two words.
CELL_ROW, CELL_COLUMN, CELL_START, CELL_LENGTH = CELL_FIELDS = range(4)
# No row, as `{},`, and no field, as `"":1,`, takes fewer bytes.
SHORTEST_ROW, SHORTEST_FIELD = 3, 5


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
    after, column = name_end(data, at, end), 0
    start = colon_end(data, after, end)
    if start < 0:
        return start, named
    while column < named:
        entry = column * ENTRY
        if repeats(data, at, after, names[entry + NAME_START], names[entry + NAME_LENGTH]):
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
    hints: Ints,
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
            not repeats(data, at, end - 1, _get(names, entry + LEAD_START), length)
            or byte_at(data, start) <= _SPACE
        ):
            close = space_end(data, at, end)
            if close < end and byte_at(data, close) == _CLOSE_OBJECT:
                return close + 1, named, count
            start, named = _learn(data, at, end, wanted, names, named, entry)
            if not 0 <= start < end:
                return min(start, NOT_JSON), named, count
        if byte_at(data, start) == _QUOTE:
            at = string_end(data, start + 1, end)
        elif byte_at(data, start) | 0x20 == _OPEN_OBJECT:
            at = nested_end(data, start, end, hints, 2 * entry)
        else:
            at = number_end(data, start, end)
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
    hints: Ints,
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
                at = NOT_OBJECT if many or scalar_end(data, at, end) > 0 else NOT_JSON
                break
            message_of[np.uint64(rows)] = message
            at, named, count = _object(
                data, at, end, rows, wanted, names, named, hints, cells, count
            )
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
        present = not is_missing(data, start)
        if not present:
            head = tail = 0
        elif byte_at(data, start) | 0x20 == _OPEN_OBJECT:
            before, n = n, copy_nested(data, start, start + length, out, n)
            head, tail = bytewise.viewed(out, before, n - before, before)
        elif length > bytewise.SHORT:
            n = bytewise.append(data, start, length, out, n)
        views[np.uint64(2 * at)], views[np.uint64(2 * at + 1)] = head, tail
        valid[np.uint64(at)] = present
    return n


@kernel
def elements(
    data: Bytes, offsets: Ints, index: int, hints: Ints, starts: Ints, lengths: Ints
) -> int:
    """Locate that element of each value that is an array. Returns how many have one."""
    count = 0
    for row in range(len(starts)):
        at, end, starts[row], lengths[row] = offsets[row], offsets[row + 1], 0, -1
        for place in range(index + 1 if at < end and byte_at(data, at) == _OPEN_ARRAY else 0):
            start = space_end(data, at + 1, end)
            nested = start < end and byte_at(data, start) | 0x20 == _OPEN_OBJECT
            stop = (
                nested_end(data, start, end, hints, 0) if nested else scalar_end(data, start, end)
            )
            if stop >= 0 and place == index:
                starts[row], count = start, count + 1
                lengths[row] = -1 if is_missing(data, start) else stop - start
            at = space_end(data, stop, end) if stop >= 0 else end
            if at == end or byte_at(data, at) != _COMMA:
                break
    return count
