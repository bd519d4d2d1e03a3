"""Cutting a JSON file into messages: lines, objects spread over lines, or the members of an array.

Nothing is checked here but where brackets balance. What does not balance ends with its line, so a
damaged message never takes its neighbours with it.
"""

import numpy as np

from streamjoin.kernels.arrays import Bytes, Ints, Ints2D, grown
from streamjoin.kernels.bytewise import byte_at, space_end
from streamjoin.kernels.compiling import called, inlined, kernel
from streamjoin.kernels.instructions import BLOCK, marker, out_of_line, prefetch, trailing_zeros

_QUOTE, _BACKSLASH, _COLON, _COMMA, _SPACE, _NEWLINE = b'"\\:, \n'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b"{}[]"
_BROKEN, _CUT_SHORT = -1, -2
# Deeper than any message may be. It bounds how far a run of broken lines is followed.
_DEEPEST_SPREAD = 100
_is_newline = marker(b"\n")


def line_ends(data: Bytes) -> Ints:
    """The place of each line feed, and then the end."""
    for room in (len(data) // 32, len(data)):
        ends = np.empty(room + 2 * BLOCK + 1, np.int64)
        if (count := _line_ends(data, ends)) >= 0:
            break
    ends[count] = len(data)
    return ends[: count + 1]


@kernel
def _line_ends(data: Bytes, ends: Ints) -> int:
    """Returns how many there are, or -1 if `ends` is too short."""
    count = 0
    for at in range(0, len(data), 2 * BLOCK):
        if count + 2 * BLOCK >= len(ends):
            return -1
        prefetch(data, at + 2_048)
        marks = _is_newline(data, at) | _is_newline(data, at + BLOCK) << np.uint64(BLOCK)
        while True:
            # Two are written whether or not they are there, which beats guessing wrong.
            for _ in range(2):
                ends[np.uint64(count)] = at + trailing_zeros(marks)
                count, marks = count + (marks != 0), marks & marks - np.uint64(1)
            if not marks:
                break
    return count


def split(data: Bytes, last: bool, *, whole_arrays: bool = False) -> tuple[Ints, Ints]:
    """The offsets of the whole messages, and the line at each, from 0.

    Unless it keeps `whole_arrays`, the commas and brackets between members become spaces.
    """
    ends = line_ends(data)
    found, count, at, line = np.empty((len(ends) + 2, 2), np.int64), 0, 0, 0
    while True:
        count, at, line = _split(data, ends, last, whole_arrays, found, count, at, line)
        if count < len(found):
            return found[: count + 1, 0], found[: count + 1, 1]
        found = grown(found, 2 * count)


@kernel
def _split(
    data: Bytes,
    ends: Ints,
    last: bool,
    whole_arrays: bool,
    found: Ints2D,
    count: int,
    at: int,
    line: int,
) -> tuple[int, int, int]:
    """Goes on from this message, place and line while `found` has room, and returns the next."""
    end = ends[line]
    while count < len(found):
        prefetch(data, ends[np.uint64(min(line + 16, len(ends) - 1))])
        found[np.uint64(count), 0], found[np.uint64(count), 1] = min(at, len(data)), line
        if at >= len(data):
            break
        first = space_end(data, at, end)
        closer = end - 1 - (first < end and byte_at(data, end - 1) <= _SPACE)
        opens = first < end and byte_at(data, first) == _OPEN_OBJECT
        if (opens or first == end) and end == len(data) and not last:
            break
        regular = first == end or (opens and byte_at(data, closer) == _CLOSE_OBJECT)
        if not regular:
            stop = _irregular(data, first, end, last, whole_arrays)
        elif first == end or (end + 1 < len(data) and byte_at(data, end + 1) == _OPEN_OBJECT):
            stop = end
        else:
            stop = _braced(data, first, end, last, whole_arrays)
        if stop < 0:
            break
        at, count = stop + (stop < len(data) and byte_at(data, stop) == _NEWLINE), count + 1
        while end < min(at, len(data)):
            end, line = ends[np.uint64(line + 1)], line + 1
    return count, at, line


@called
def _braced(data: Bytes, first: int, end: int, last: bool, whole_arrays: bool) -> int:
    """A line in braces is one message, unless the next goes on with its array or object."""
    out_of_line()
    following = space_end(data, end, len(data))
    if following == len(data):
        return end if last or _value_end(data, first, end, last) == end else _CUT_SHORT
    goes_on = data[following] == _COMMA or data[following] | 0x20 == _CLOSE_OBJECT
    return _irregular(data, first, end, last, whole_arrays) if goes_on else end


@called
def _irregular(data: Bytes, first: int, end: int, last: bool, whole_arrays: bool) -> int:
    """Where the message at `first` stops. `end` is that of its line."""
    out_of_line()
    size, byte = len(data), data[first]
    start, following = space_end(data, first + 1, end), space_end(data, first + 1, size)
    if following == size and not last:
        return _CUT_SHORT
    before_object = following < size and data[following] == _OPEN_OBJECT
    separates = not whole_arrays and (
        byte == _COMMA
        or (byte == _OPEN_ARRAY and before_object)
        or (byte == _CLOSE_ARRAY and start == end)
    )
    if separates and start == end:
        stop = end
    elif separates or byte | 0x20 == _OPEN_OBJECT:
        stop = _value_end(data, start if separates else first, end, last)
    else:
        stop = _BROKEN
    if not separates and 0 <= stop < end and data[stop] == _COMMA:
        # Words after an object and a comma are damage to its line, not an array's next member.
        after = space_end(data, stop + 1, end)
        stop = stop if after == end or data[after] == _OPEN_OBJECT else _BROKEN
    if stop == _CUT_SHORT and not last:
        return stop
    if stop < 0:
        return end if last or end < size else _CUT_SHORT
    if separates:
        data[first] = _SPACE
    return stop


@inlined
def _value_end(data: Bytes, at: int, end: int, last: bool) -> int:
    """The comma, bracket or line end after a value."""
    depth, before, quoted = 0, _COMMA, False
    while at < len(data):
        byte = data[at]
        if quoted:
            if byte == _NEWLINE:
                return _BROKEN
            quoted = byte != _QUOTE
            at += byte == _BACKSLASH and at + 1 < len(data) and data[at + 1] != _NEWLINE
        elif not depth and byte in (_COMMA, _CLOSE_ARRAY, _NEWLINE):
            return at
        elif byte | 0x20 == _OPEN_OBJECT:
            if not depth and before | 0x20 == _CLOSE_OBJECT:
                return at
            if before not in (_COMMA, _COLON, _OPEN_ARRAY):
                return _BROKEN
            if at > end and depth > _DEEPEST_SPREAD:
                return _BROKEN
            depth += 1
        elif byte | 0x20 == _CLOSE_OBJECT:
            if not depth:
                return _BROKEN
            depth -= 1
        else:
            quoted = byte == _QUOTE
        before = int(byte) if byte > _SPACE else before
        at += 1
    return at if last and not (depth or quoted) else _CUT_SHORT
