"""InfluxDB's line protocol, which a kernel respells as JSON for the JSON reader.

A point is `measurement,tag=text field=1.5,other=2i 1767225600000000000`. Its row has the columns
`measurement`, its tags, its fields and `time`.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streamjoin.data import columns
from streamjoin.formats.decoded import Decoded
from streamjoin.formats.json import json_grammar, json_rows, json_scan
from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Flags, Ints
from streamjoin.kernels.bytewise import byte_at, digits_end
from streamjoin.kernels.compiling import inlined, kernel

_QUOTE, _BACKSLASH, _COMMA, _EQUALS, _SPACE, _NEWLINE, _RETURN, _HASH, _COLON = b'"\\,= \n\r#:'
_MINUS, _PLUS, _DOT, _ZERO, _E, _I, _U = b"-+.0eiu"
_OPEN_ARRAY, _CLOSE_ARRAY, _CLOSE_OBJECT = b"[]}"
_OPENING, _TIME, _TRUE, _FALSE, _CONTROL, _HEX = (
    np.frombuffer(text, np.uint8)
    for text in (b'{"measurement":', b',"time":', b"true", b"false", b"\\u00", b"0123456789abcdef")
)
_TRUTHS, _LIES = (
    tuple(int.from_bytes(word, "little") for word in words.split())
    for words in (b"t T true True TRUE", b"f F false False FALSE")
)
_MEASUREMENT, _NAME, _STRING = range(3)
# The most that a byte grows by, as in `a b=t`, which also gets its measurement's name and a time.
_GROWTH = 12


def decode(messages: Any, stamps: Ints | None, only: Collection[str] | None) -> Decoded:
    """A point without a time gets its message's, which `stamps` has in milliseconds."""
    offsets, data = columns.buffers(messages)
    stamps = np.full(len(messages), -1) if stamps is None else np.require(stamps, None, ["C", "W"])
    room = _GROWTH * int(offsets[-1] - offsets[0]) + 64 * len(messages)
    texts = columns.filled_array(len(messages), room, partial(_respell, offsets, data, stamps))
    decoded = json_rows.decode(*columns.buffers(texts), only)
    renamed = {json_scan.REASONS[json_grammar.NOT_JSON]: "not line protocol"}
    unreadable = {renamed.get(why, why): which for why, which in decoded.unreadable.items()}
    return replace(decoded, unreadable=unreadable)


# Each helper returns the position after what it read, or -1, and where it has written up to.


@inlined
def _put(text: Bytes, out: Bytes, n: int) -> int:
    for i in range(len(text)):
        out[np.uint64(n + i)] = text[i]
    return n + len(text)


@inlined
def _text(data: Bytes, at: int, end: int, kind: int, out: Bytes, n: int) -> tuple[int, int]:
    """A name or a tag's value, up to its delimiter; or a string, up to its closing quote."""
    start, out[n], n = at, _QUOTE, n + 1
    while 0 <= at < end:
        byte, following = byte_at(data, at), byte_at(data, at + 1) if at + 1 < end else 0
        if kind == _STRING:
            ends, escaped = byte == _QUOTE, following in (_QUOTE, _BACKSLASH)
        else:
            ends = byte in (_COMMA, _SPACE, _NEWLINE) or (byte == _EQUALS and kind == _NAME)
            escaped = following in (_COMMA, _SPACE) or (following == _EQUALS and kind == _NAME)
        if ends:
            break
        if byte == _BACKSLASH and escaped:
            at, byte = at + 1, following
        if byte < _SPACE:
            n = _put(_CONTROL, out, n)
            out[n], byte, n = _HEX[byte >> 4], int(_HEX[byte & 15]), n + 1
        elif byte in (_QUOTE, _BACKSLASH):
            out[n], n = _BACKSLASH, n + 1
        out[np.uint64(n)], at, n = byte, at + 1, n + 1
    out[n] = _QUOTE
    return at if at < end and (at > start or kind == _STRING) else -1, n + 1


@inlined
def _whole(data: Bytes, at: int, end: int, out: Bytes, n: int) -> tuple[int, int]:
    """A sign and any digits, without leading zeros."""
    if at < end and byte_at(data, at) in (_MINUS, _PLUS):
        out[n], n, at = _MINUS, n + (byte_at(data, at) == _MINUS), at + 1
    stop = digits_end(data, at, end)
    while at < stop and byte_at(data, at) == _ZERO:
        at += 1
    out[n] = _ZERO
    return stop, max(bytewise.copy(data, at, stop - at, out, n), n + 1)


@inlined
def _is_digit(data: Bytes, at: int, end: int) -> bool:
    return at < end and _ZERO <= byte_at(data, at) <= _ZERO + 9


@inlined
def _value(data: Bytes, at: int, end: int, out: Bytes, n: int) -> tuple[int, int]:
    if at == end:
        return -1, n
    if byte_at(data, at) == _QUOTE:
        at, n = _text(data, at + 1, end, _STRING, out, n)
        return at + (at >= 0), n
    stop = at
    while stop < end and byte_at(data, stop) > _SPACE and byte_at(data, stop) != _COMMA:
        stop += 1
    word = int(np.int64(bytewise.word(data, at, stop - at))) if 0 < stop - at < 6 else 0
    if word in _TRUTHS or word in _LIES:
        return stop, _put(_TRUE, out, n) if word in _TRUTHS else _put(_FALSE, out, n)
    first = at + (byte_at(data, at) in (_MINUS, _PLUS))
    if not _is_digit(data, first + (first < stop and byte_at(data, first) == _DOT), stop):
        return -1, n
    at, n = _whole(data, at, stop, out, n)
    if at + 1 == stop and byte_at(data, at) in (_I, _U):
        return stop, n
    if at < stop and byte_at(data, at) == _DOT:
        after = digits_end(data, at + 1, stop)
        at, n = after, bytewise.copy(data, at, after - at, out, n) if after > at + 1 else n
    if at + 1 < stop and byte_at(data, at) | 0x20 == _E:
        after = digits_end(data, at + 1 + (byte_at(data, at + 1) in (_MINUS, _PLUS)), stop)
        at, n = after, bytewise.copy(data, at, after - at, out, n)
    return at if at == stop else -1, n


@inlined
def _blanks_end(data: Bytes, at: int, end: int) -> int:
    while 0 <= at < end and byte_at(data, at) in (_SPACE, _RETURN):
        at += 1
    return at


@inlined
def _point(data: Bytes, at: int, end: int, stamp: int, out: Bytes, n: int) -> tuple[int, int]:
    at, n = _text(data, at, end, _MEASUREMENT, out, _put(_OPENING, out, n))
    in_fields = False
    while 0 <= at < end and (byte_at(data, at) == _COMMA or not in_fields):
        if byte_at(data, at) not in (_COMMA, _SPACE):
            return -1, n
        in_fields |= byte_at(data, at) == _SPACE
        out[n] = _COMMA
        at, n = _text(data, _blanks_end(data, at + 1, end), end, _NAME, out, n + 1)
        if at < 0 or byte_at(data, at) != _EQUALS:
            return -1, n
        out[n] = _COLON
        if in_fields:
            at, n = _value(data, at + 1, end, out, n + 1)
        else:
            at, n = _text(data, at + 1, end, _NAME, out, n + 1)
    start = _blanks_end(data, at, end)
    if start > at and _is_digit(
        data, start + (start < end and byte_at(data, start) == _MINUS), end
    ):
        at, n = _whole(data, start, end, out, _put(_TIME, out, n))
    elif 0 < stamp < 9 * 10**12:
        n, place = _put(_TIME, out, n), 10**18
        while place:
            out[n] = _ZERO + stamp * 10**6 // place % 10
            n, place = n + (stamp * 10**6 >= place), place // 10
    at, out[n] = _blanks_end(data, at, end), _CLOSE_OBJECT
    return at if at in (-1, end) or byte_at(data, at) == _NEWLINE else -1, n + 1


@kernel
def _respell(
    offsets: Ints, data: Bytes, stamps: Ints, out: Bytes, ends: Ints, valid: Flags
) -> None:
    """Each message as an array. One with a bad line becomes what is not JSON."""
    n = ends[0] = 0
    for message in range(len(valid)):
        end, start = offsets[message + 1], n
        at = bytewise.space_end(data, offsets[message], end)
        is_blank = at == end
        while 0 <= at < end:
            if byte_at(data, at) == _HASH:
                while at < end and byte_at(data, at) != _NEWLINE:
                    at += 1
            else:
                out[n] = _COMMA
                at, n = _point(data, at, end, stamps[message], out, n + 1)
            at = bytewise.space_end(data, at, end) if at >= 0 else at
        if at < 0:
            out[start], n = _HASH, start + 1
        elif not is_blank:
            n = max(n, start + 1) + 1
            out[start], out[n - 1] = _OPEN_ARRAY, _CLOSE_ARRAY
        ends[message + 1], valid[message] = n, True
