"""Kernels between text and JSON text: quoting, unquoting, and putting objects together.

A column comes as its offsets, its bytes, and which of its values are present.
"""

from itertools import product

from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Flags, Ints
from streamjoin.kernels.compiling import inlined, kernel

_QUOTE, _BACKSLASH, _SPACE, _U, _NINE, _DELETE = b'"\\ u9\x7f'
_LETTERS, _CONTROLS = tuple(b"bfnrt"), tuple(b"\b\f\n\r\t")
_HEX, _NULL = tuple(b"0123456789abcdef"), tuple(b"null")

# In any letter case.
MISSING = [
    "".join(letters)
    for word in ("", "na", "nan")
    for letters in product(*zip(word.upper(), word, strict=True))
]
# Each as a number, its first letter lowest. None is longer than three.
MISSING_WORDS = tuple(int.from_bytes(text.encode(), "little") for text in MISSING)


@inlined
def _copy(data: Bytes, start: int, end: int, out: Bytes, n: int) -> int:
    return bytewise.copy(data, start, end - start, out, n)


@kernel
def quote(starts: Ints, data: Bytes, present: Flags, out: Bytes, ends: Ints, valid: Flags) -> None:
    """`out` needs six bytes for each of `data`, and two for each value."""
    n = ends[0] = 0
    for row in range(len(valid)):
        if present[row]:
            out[n] = _QUOTE
            n += 1
            at, end = starts[row], starts[row + 1]
            while at < end:
                plain = bytewise.plain_end(data, at, end)
                at, n = plain + 1, _copy(data, at, plain, out, n)
                if plain < end and data[plain] > _DELETE:
                    out[n], n = data[plain], n + 1
                elif plain < end:
                    n = _escape(data[plain], out, n)
            out[n] = _QUOTE
            n += 1
        valid[row], ends[row + 1] = present[row], n


@inlined
def _escape(byte: int, out: Bytes, n: int) -> int:
    out[n], out[n + 1] = _BACKSLASH, byte
    for i in range(len(_CONTROLS)):
        if byte == _CONTROLS[i]:
            out[n + 1] = _LETTERS[i]
    if out[n + 1] >= _SPACE:
        return n + 2
    out[n + 1], out[n + 2], out[n + 3] = _U, _HEX[0], _HEX[0]
    out[n + 4], out[n + 5] = _HEX[byte >> 4], _HEX[byte & 15]
    return n + 6


@kernel
def unquote(
    starts: Ints, data: Bytes, present: Flags, out: Bytes, ends: Ints, valid: Flags
) -> None:
    """Strings lose their quotes and escapes, and other values stay. None grows."""
    n = ends[0] = 0
    for row in range(len(valid)):
        at, end = starts[row], starts[row + 1]
        if present[row] and end - at >= 2 and data[at] == _QUOTE:
            at, end = at + 1, end - 1
            while at < end:
                plain = bytewise.plain_end(data, at, end)
                at, n = plain, _copy(data, at, plain, out, n)
                if at + 1 < end and data[at] == _BACKSLASH:
                    at, n = _unescape(data, at, end, out, n)
                elif at < end:
                    out[n] = data[at]
                    at, n = at + 1, n + 1
        elif present[row]:
            n = _copy(data, at, end, out, n)
        valid[row], ends[row + 1] = present[row], n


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
            return after, _copy(data, at, after, out, n)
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


@kernel
def measure(starts: Ints, present: Flags, sizes: Ints) -> None:
    """Add each value's length to its row's."""
    for row in range(len(sizes)):
        sizes[row] += starts[row + 1] - starts[row] if present[row] else len(_NULL)


@kernel
def append_text(text: Bytes, out: Bytes, cursors: Ints) -> None:
    """Write the same text at each row's cursor, and move that on."""
    for row in range(len(cursors)):
        cursors[row] = _copy(text, 0, len(text), out, cursors[row])


@kernel
def append_field(
    label: Bytes, starts: Ints, data: Bytes, present: Flags, out: Bytes, cursors: Ints
) -> None:
    for row in range(len(cursors)):
        n = _copy(label, 0, len(label), out, cursors[row])
        if present[row]:
            cursors[row] = _copy(data, starts[row], starts[row + 1], out, n)
        else:
            for i in range(len(_NULL)):
                out[n + i] = _NULL[i]
            cursors[row] = n + len(_NULL)
