"""Kernels that read JSON text as text."""

from itertools import product

import numpy as np

from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Flags, Ints
from streamjoin.kernels.compiling import called, inlined, kernel
from streamjoin.kernels.instructions import memory, out_of_line

_QUOTE, _BACKSLASH, _SPACE, _U, _NINE = b'"\\ u9'
_LETTERS, _CONTROLS = tuple(b"bfnrt"), tuple(b"\b\f\n\r\t")
_next_backslash = bytewise.searcher(b"\\")

# In any letter case.
MISSING = [
    "".join(letters)
    for word in ("", "na", "nan")
    for letters in product(*zip(word.upper(), word, strict=True))
]
# Each as a number, its first letter lowest. None is longer than three.
MISSING_WORDS = tuple(int.from_bytes(text.encode(), "little") for text in MISSING)


@kernel
def unquote(layout: Ints, views: Ints, valid: Flags, out: Bytes) -> int:
    """Strings lose their quotes and escapes, and other values stay. None grows.

    Only a string with an escape is copied, to `out`. The column's own buffers count after that.
    """
    used = 0
    for row in range(len(valid)):
        address, room, end = bytewise.located(layout, 0, row)
        if end < 0:
            continue
        data = memory(address, room)
        quoted = int(end >= 2 and bytewise.byte_at(data, 0) == _QUOTE)
        if quoted and _next_backslash(data, 1, end) < end:
            start, used = used, _unescaped(data, end - 1, out, used)
            head, tail = bytewise.viewed(out, start, used - start, start)
        else:
            (offset, buffer), length = bytewise.whereabouts(layout, row), end - 2 * quoted
            head, tail = bytewise.viewed(data, quoted, length, offset + quoted)
            tail |= buffer + 1 if length > bytewise.SHORT else 0
        views[np.uint64(2 * row)], views[np.uint64(2 * row + 1)], valid[row] = head, tail, True
    return used


@called
def _unescaped(data: Bytes, end: int, out: Bytes, n: int) -> int:
    out_of_line()
    at = 1
    while at < end:
        plain = _next_backslash(data, at, end)
        at, n = plain, bytewise.append(data, at, plain - at, out, n)
        if at + 1 < end:
            at, n = _unescape(data, at, end, out, n)
        elif at < end:
            out[n] = _BACKSLASH
            at, n = end, n + 1
    return n


@inlined
def _code(data: Bytes, at: int, end: int) -> int:
    """The number in an escape of four hexadecimal digits, or -1 if none starts here."""
    if at + 6 > end or data[at] != _BACKSLASH or data[at + 1] != _U:
        return -1
    code = 0
    for i in range(at + 2, at + 6):
        code = code << 4 | (int(data[i]) & 15) + 9 * (data[i] > _NINE)
    return code


@inlined
def _unescape(data: Bytes, at: int, end: int, out: Bytes, n: int) -> tuple[int, int]:
    code, after = _code(data, at, end), at + 6
    if code < 0:
        out[n] = data[at + 1]
        for i in range(len(_LETTERS)):
            if data[at + 1] == _LETTERS[i]:
                out[n] = _CONTROLS[i]
        return at + 2, n + 1
    if 0xD800 <= code < 0xE000:
        low = _code(data, after, end)
        if not (code < 0xDC00 <= low < 0xE000):
            # Half a surrogate pair is valid JSON but no text, so it stays as it is written.
            return after, bytewise.copy(data, at, after - at, out, n)
        code, after = 0x10000 + (code - 0xD800 << 10) + low - 0xDC00, after + 6
    more = (code > 0x7F) + (code > 0x7FF) + (code > 0xFFFF)
    out[n] = (0xFF80 >> more & 0xFF if more else 0) | code >> 6 * more
    for i in range(more):
        out[n + 1 + i] = 0x80 | code >> 6 * (more - 1 - i) & 0x3F
    return after, n + 1 + more


@kernel
def missing(starts: Ints, data: Bytes, present: Flags, found: Flags) -> None:
    """Of text, which may have white space around it."""
    for row in range(len(found)):
        at, end = starts[row], starts[row + 1]
        while at < end and data[at] <= _SPACE:
            at += 1
        while at < end and data[end - 1] <= _SPACE:
            end -= 1
        word = 0
        for i in range(min(end - at, 4)):
            word |= int(data[at + i]) << 8 * i
        found[row] = not present[row] or (end - at < 4 and word in MISSING_WORDS)
