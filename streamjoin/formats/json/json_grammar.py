"""Parts of kernels that check one JSON value, a block of bytes at a time.

Each takes a position and returns the one after what it read, or a negative fault. They may read
up to PADDING bytes past `end`, and what they find there changes nothing.
"""

from typing import Any

import numpy as np

from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Ints
from streamjoin.kernels.bytewise import byte_at, space_end
from streamjoin.kernels.compiling import called, inlined
from streamjoin.kernels.instructions import (
    BLOCK,
    marker,
    out_of_line,
    seldom,
    store,
    trailing_zeros,
    unchecked,
)

DEEPEST = 62
NOT_JSON, NOT_UTF8, TOO_DEEP = -1, -3, -4
# How many names within nested values are remembered.
HINTS = 1_024
_LOW = 0xFFFFFFFF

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
def string_end(data: Bytes, at: int, end: int) -> int:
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
    run = trailing_zeros(marks)
    return base + run if run < min(end - base, BLOCK) else _long_digits(data, start, end)


@called
def _long_digits(data: Bytes, at: int, end: int) -> int:
    seldom()
    return bytewise.digits_end(data, at, end)


@inlined
def number_end(data: Bytes, base: int, end: int) -> int:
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
def scalar_end(data: Bytes, at: int, end: int) -> int:
    if at >= end:
        return NOT_JSON
    return (
        string_end(data, at + 1, end) if byte_at(data, at) == _QUOTE else number_end(data, at, end)
    )


@inlined
def name_end(data: Bytes, at: int, end: int) -> int:
    return string_end(data, at + 1, end) if at < end and byte_at(data, at) == _QUOTE else NOT_JSON


@inlined
def colon_end(data: Bytes, at: int, end: int) -> int:
    if at < 0:
        return at
    at = space_end(data, at, end)
    return space_end(data, at + 1, end) if at < end and byte_at(data, at) == _COLON else NOT_JSON


@inlined
def repeats(data: Bytes, at: int, end: int, start: int, length: int) -> bool:
    return 0 < length <= end - at and bytewise.same(data, at, data, start, length)


@inlined
def _inner_name(data: Bytes, at: int, end: int, hints: Ints, turn: int) -> int:
    """A name and its colon. A hint says where an earlier one lies that is likely the same."""
    slot = np.uint64(turn & HINTS - 1)
    length = hints[slot] >> 32
    if repeats(data, at, end, hints[slot] & _LOW, length):
        return space_end(data, at + length, end)
    after = _name_and_colon(data, at, end)
    hints[slot] = at | max(after - at, 0) << 32
    return after


@called
def _name_and_colon(data: Bytes, at: int, end: int) -> int:
    seldom()
    return colon_end(data, name_end(data, at, end), end)


@inlined
def nested_end(data: Bytes, at: int, end: int, hints: Ints, turn: int) -> int:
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
            at, more = scalar_end(data, at, end), False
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
            at, turn = _inner_name(data, at, end, hints, turn), turn + 1
        if at < 0:
            return at


@inlined
def is_missing(data: Bytes, at: int) -> bool:
    return byte_at(data, at + (byte_at(data, at) == _MINUS)) | 0x20 in (
        _NULL & 0xFF,
        _INFINITY & 0xFF | 0x20,
    )


@called
def copy_nested(padded: Bytes, at: int, end: int, room: Bytes, n: int) -> int:
    """Without spaces, and with null for NaN and Infinity."""
    out_of_line()
    data, out = unchecked(padded), unchecked(room)
    # Up to `parsed`, no string is open.
    parsed, search = at, _next_untidy(data, at, end)
    while search < end:
        while parsed < search:
            parsed = _next_quote(data, parsed, search)
            if parsed < search:
                parsed = string_end(data, parsed + 1, end)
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
