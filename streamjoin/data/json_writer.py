"""A kernel that writes columns as JSON, a row at a time, straight from Polars' memory."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data.layout import Layout, allocate
from streamjoin.data.number_scan import LEAST_POWER, POWERS
from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import PADDING, Bytes, Flags, Ints
from streamjoin.kernels.bytewise import append, byte_at
from streamjoin.kernels.compiling import called, inlined, kernel
from streamjoin.kernels.instructions import (
    high_product,
    memory,
    move_block,
    out_of_line,
    prefetch,
    seldom,
    store,
    trailing_zeros,
    unchecked,
)

_JSON, _TEXT, _WHOLE, _FLOAT = range(4)
_KINDS = {pl.Binary: _JSON, pl.String: _TEXT, pl.Int64: _WHOLE, pl.Float64: _FLOAT}
_QUOTE, _BACKSLASH, _SPACE, _MINUS, _PLUS, _DOT, _E, _U = b'"\\ -+.eu'
_LETTERS, _CONTROLS, _HEX = tuple(b"bfnrt"), tuple(b"\b\f\n\r\t"), tuple(b"0123456789abcdef")
_NULL, _ZEROS, _NO_FRACTION, _NO_WHOLE = (
    np.uint64(int.from_bytes(text, "little")) for text in (b"null", b"0" * 8, b".0", b"0.000000")
)
_ONE, _TWO, _TEN, _EIGHT_DIGITS = np.uint64(1), np.uint64(2), np.uint64(10), np.uint64(10**8)
_next_escape = bytewise.searcher(b"\x00\x1f", b'"', b"\\")


def written(
    values: Sequence[pl.Series], labels: Sequence[bytes], length: int
) -> tuple[Flags, Any, Any]:
    """For each row, a label, a value, and so on, and a last label. Bytes are JSON already.

    Returns which rows have no null, and Arrow buffers of their offsets and their text.
    """
    layouts, kinds = list(map(Layout, values)), [_KINDS[type(each.dtype)] for each in values]
    tables = np.concatenate([np.empty(0, np.int64), *(each.table for each in layouts)])
    bases = [*accumulate((len(each.table) for each in layouts), initial=0)]
    sizes = list(map(len, labels))
    plan = np.array(
        [*zip([*kinds, 0], bases, accumulate([0, *sizes]), sizes, strict=False)], np.int64
    ).ravel()
    text = np.frombuffer(bytearray(b"".join(labels) + bytes(PADDING)), np.uint8)
    # A guess that is seldom too small: most numbers are short, and most text has no escapes.
    room = length * sum(sizes) + PADDING
    for layout, kind in zip(layouts, kinds, strict=True):
        room += layout.text_size() + 4 * length if kind <= _TEXT else 20 * length
    ends, offsets = allocate(length + 1, np.int64)
    content, out = allocate(room, np.uint8)
    offsets[0], done, complete = 0, 0, np.ones(length, np.bool_)
    while (done := _write(plan, tables, text, done, out, offsets, complete)) < length:
        content, larger = allocate(2 * len(out), np.uint8)
        larger[: offsets[done]], out = out[: offsets[done]], larger
    return complete, ends, content[: int(offsets[-1])]


@kernel
def _write(
    plan: Ints, layouts: Ints, text: Bytes, first: int, room: Bytes, offsets: Ints, complete: Flags
) -> int:
    """From the `first` row on. Returns the one that there is no room for.

    `plan` has a column's kind, its place in `layouts`, and its label's start and length in `text`.
    """
    labels, out, limit = unchecked(text), unchecked(room), len(room) - PADDING
    n, last = offsets[first], np.uint64(len(plan) - 4)
    for row in range(first, len(complete)):
        at = np.uint64(0)
        while True:
            size = plan[at + np.uint64(3)]
            if n + size > limit:
                return row
            prefetch(out, n + 1_024)
            n = append(labels, plan[at + _TWO], size, out, n)
            if at == last:
                break
            kind, base, at = plan[at], plan[at + _ONE], at + np.uint64(4)
            if kind <= _TEXT:
                address, readable, end = bytewise.located(layouts, base, row)
                data, present = memory(address, readable), end >= 0
                if n + end > limit:
                    return row
                if present and kind == _JSON:
                    n = append(data, 0, end, out, n)
                elif present:
                    n = _quoted(data, end, out, n, limit)
            else:
                bits, present = bytewise.fixed(layouts, base, row)
                present = present and (kind == _WHOLE or bits >> 52 & 0x7FF != 0x7FF)
                if present:
                    out[np.uint64(n)] = _MINUS
                    n += bits < 0
                    whole = kind == _WHOLE
                    n = put_digits(np.uint64(abs(bits)), out, n) if whole else _float(bits, out, n)
            if not present:
                store(_NULL, out, n)
                n, complete[row] = n + 4, False
        offsets[np.uint64(row + 1)] = n
    return len(complete)


@inlined
def _quoted(data: Bytes, end: int, out: Bytes, n: int, limit: int) -> int:
    """If its escapes would take it past the limit, it stops, and returns a place beyond that."""
    out[np.uint64(n)] = _QUOTE
    at, n = 0, n + 1
    while True:
        plain = _next_escape(data, at, end)
        n = append(data, at, plain - at, out, n)
        if plain == end:
            out[np.uint64(n)] = _QUOTE
            return n + 1
        at, n = plain + 1, _escape(int(np.int64(byte_at(data, plain))), out, n)
        if n + end - at > limit:
            return limit + 1


@called
def _escape(byte: int, out: Bytes, n: int) -> int:
    seldom()
    letter = byte
    for i in range(len(_CONTROLS)):
        letter = _LETTERS[i] if byte == _CONTROLS[i] else letter
    if letter >= _SPACE:
        store(np.uint64(_BACKSLASH | letter << 8), out, n)
        return n + 2
    code = 0x3030 | _HEX[byte >> 4] << 16 | _HEX[byte & 15] << 24
    store(np.uint64(_BACKSLASH | _U << 8 | code << 16), out, n)
    return n + 6


@inlined
def _eight(value: Any) -> Any:
    """Eight digits, a byte each: halves, then pairs, then single ones, all in one word."""
    high = value // np.uint64(10_000)
    lanes = high | value - high * np.uint64(10_000) << np.uint64(32)
    high = lanes * np.uint64(10_486) >> np.uint64(20) & np.uint64(0x7F0000007F)
    lanes = high | lanes - high * np.uint64(100) << np.uint64(16)
    high = lanes * np.uint64(103) >> np.uint64(10) & np.uint64(0x000F000F000F000F)
    return high | lanes - high * _TEN << np.uint64(8)


@inlined
def put_digits(value: Any, out: Bytes, n: int) -> int:
    head, middle, tail, groups = value, value, value, 0
    while head >= _EIGHT_DIGITS:
        head, middle, tail = head // _EIGHT_DIGITS, head % _EIGHT_DIGITS, middle
        groups += 1
    lanes = _eight(head)
    skipped = trailing_zeros(lanes | _ONE << np.uint64(56)) & 56
    store((lanes | _ZEROS) >> np.uint64(skipped), out, n)
    n += 8 - (skipped >> 3)
    for _ in range(groups):
        store(_eight(middle) | _ZEROS, out, n)
        middle, n = tail, n + 8
    return n


@called
def _float(bits: int, room: Bytes, n: int) -> int:
    """A finite float without its sign, as Polars spells it: 21.0, 0.00001, 1e-6 or 1.5e+16."""
    out_of_line()
    out = unchecked(room)
    digits, power = _shortest(bits >> 52 & 0x7FF, bits & (1 << 52) - 1)
    end = put_digits(digits, out, n)
    point = end - n + power
    while end > n + 1 and byte_at(out, end - 1) == _HEX[0]:
        end -= 1
    if end - n <= point <= 16:
        store(_ZEROS, out, end)
        store(_ZEROS, out, end + 8)
        store(_NO_FRACTION, out, n + point)
        return n + point + 2
    if -5 < point <= 0:
        # What the digits leave behind as they move is overwritten, and they are not.
        move_block(out, n, out, n + 2 - point)
        for i in range(2 - point):
            out[np.uint64(n + i)] = _NO_WHOLE >> np.uint64(8 * i) & np.uint64(0xFF)
        return end + 2 - point
    dot = n + (point if 0 < point <= 16 else 1)
    if dot < end:
        move_block(out, dot, out, dot + 1)
        out[np.uint64(dot)], end = _DOT, end + 1
    if 0 < point <= 16:
        return end
    store(np.uint64(_E | (_PLUS if point > 0 else _MINUS) << 8), out, end)
    return put_digits(np.uint64(abs(point - 1)), out, end + 2)


@inlined
def _scaled(row: Any, value: Any) -> Any:
    """Times a power of ten, and odd if that was inexact."""
    low = high_product(POWERS[row, 1], value)
    middle = POWERS[row, 0] * value + low
    return high_product(POWERS[row, 0], value) + np.uint64(middle < low) | np.uint64(middle > _ONE)


@inlined
def _shortest(exponent: int, fraction: int) -> tuple[Any, int]:
    """The fewest digits that read back as this float, and their power: Giulietti's Schubfach."""
    if not exponent | fraction:
        return np.uint64(0), 0
    mantissa = np.uint64(fraction | (exponent > 0) << 52)
    twos, uneven = max(exponent, 1) - 1_075, not fraction and exponent > 1
    power = twos * 1_262_611 - uneven * 524_031 >> 22
    row, shift = np.uint64(-power - LEAST_POWER), np.uint64(twos + (-power * 217_706 >> 16) + 1)
    # In quarters of the last digit: the float, and how far its neighbours leave it room.
    quarters, odd = mantissa << _TWO, mantissa & _ONE
    value = _scaled(row, quarters << shift)
    lower = _scaled(row, quarters - _TWO + np.uint64(uneven) << shift) + odd
    upper = _scaled(row, quarters + _TWO << shift) - odd
    digits = value >> _TWO
    fewer = digits // _TEN
    down, up = lower <= fewer * _TEN << _TWO, (fewer + _ONE) * _TEN << _TWO <= upper
    if digits >= _TEN and down != up:
        return _stripped(fewer + np.uint64(up), power + 1)
    down, up = lower <= digits << _TWO, digits + _ONE << _TWO <= upper
    nearer_up = (value & np.uint64(3)) + (digits & _ONE) > _TWO
    return digits + np.uint64(up if down != up else nearer_up), power


@inlined
def _stripped(digits: Any, power: int) -> tuple[Any, int]:
    """Without most zeros at the end, of which a reading such as 21.5 has many."""
    if not digits % _EIGHT_DIGITS:
        digits, power = digits // _EIGHT_DIGITS, power + 8
    if not digits % np.uint64(10_000):
        digits, power = digits // np.uint64(10_000), power + 4
    return digits, power
