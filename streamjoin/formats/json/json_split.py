"""Cutting a JSON file into messages: lines, objects spread over lines, or the members of an array.

Nothing is checked here but where brackets balance. What does not balance ends with its line, so a
damaged message never takes its neighbours with it.
"""

import numpy as np

from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Ints, Ints2D, grown
from streamjoin.kernels.bytewise import space_end
from streamjoin.kernels.compiling import inlined, kernel

_QUOTE, _BACKSLASH, _COLON, _COMMA, _SPACE, _NEWLINE = b'"\\:, \n'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b"{}[]"
_BROKEN, _CUT_SHORT = -1, -2
# Deeper than any message may be. It bounds how far a run of broken lines is followed.
_DEEPEST_SPREAD = 100


def split(data: Bytes, last: bool, *, whole_arrays: bool = False) -> tuple[Ints, Ints]:
    """The offsets of the whole messages, and the line at each, from 0.

    Unless it keeps `whole_arrays`, the commas and brackets between members become spaces.
    """
    found, count, at, line = np.empty((len(data) // 32 + 2, 2), np.int64), 0, 0, 0
    while True:
        count, at, line = _split(data, last, whole_arrays, found, count, at, line)
        if count < len(found):
            return found[: count + 1, 0], found[: count + 1, 1]
        found = grown(found, 2 * count)


@kernel
def _split(
    data: Bytes, last: bool, whole_arrays: bool, found: Ints2D, count: int, at: int, line: int
) -> tuple[int, int, int]:
    """Goes on from this message, place and line while `found` has room, and returns the next."""
    end = bytewise.find(data, at, _NEWLINE)
    while count < len(found):
        found[count, 0], found[count, 1] = min(at, len(data)), line
        if at >= len(data):
            break
        first = space_end(data, at, end)
        closer = end - 1 - (first < end and data[end - 1] <= _SPACE)
        opens = first < end and data[first] == _OPEN_OBJECT
        if (opens or first == end) and end == len(data) and not last:
            break
        regular = first == end or (opens and data[closer] == _CLOSE_OBJECT)
        stop = end if regular else _irregular(data, first, end, last, whole_arrays)
        if stop < 0:
            break
        at, count = stop + (stop < len(data) and data[stop] == _NEWLINE), count + 1
        while end < min(at, len(data)):
            end, line = bytewise.find(data, end + 1, _NEWLINE), line + 1
    return count, at, line


@inlined
def _irregular(data: Bytes, first: int, end: int, last: bool, whole_arrays: bool) -> int:
    """Where the message at `first` stops. `end` is that of its line."""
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
