"""What kernels do to bytes, mostly eight at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from streamjoin.kernels.arrays import Bytes
from streamjoin.kernels.compiling import inlined

_WORD, _FLAG, _SMALL, _POINTER = ir.IntType(64), ir.IntType(1), ir.IntType(32), cgutils.voidptr_t
_EACH = np.uint64(0x0101010101010101)
# The longest value that an Arrow view holds itself.
SHORT = 12


def _address(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> Any:
    start = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(start, [at]), _POINTER)


def _call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(returns, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _define_load(_: Any, data: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address = builder.bitcast(_address(context, builder, data, *values), _WORD.as_pointer())
        return builder.load(address, align=1)

    return types.uint64(data, types.int64), emit


def _define_move(_: Any, data: Any, start: Any, length: Any, out: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        source = _address(context, builder, data, *values[:2])
        cgutils.raw_memcpy(
            builder, _address(context, builder, out, *values[3:]), source, values[2], 1
        )

    return types.void(data, types.int64, types.int64, out, types.int64), emit


def _define_zeros(_: Any, bits: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, values: builder.cttz(*values, _FLAG(0))


def _define_prefetch(_: Any, array: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        address = _address(context, builder, array, *values)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _SMALL(0), _SMALL(3), _SMALL(1))

    return types.void(array, types.int64), emit


_load, _move, _trailing_zeros = map(intrinsic, (_define_load, _define_move, _define_zeros))
# Asks the processor for an array's element, counted through all its axes. Any index is safe.
prefetch: Callable[[Any, int], None] = intrinsic(_define_prefetch)


@inlined
def byte_at(data: Bytes, at: int) -> int:
    """An unsigned index spares the check for a negative one, which would halve the speed."""
    return int(data[np.uint64(at)])


@inlined
def space_end(data: Bytes, at: int, end: int) -> int:
    """The end of a run of JSON's white space."""
    while at < end and byte_at(data, at) <= 0x20 and byte_at(data, at) in (0x20, 9, 10, 13):
        at += 1
    return at


@inlined
def word(data: Bytes, at: int, length: int) -> Any:
    """Up to eight bytes as an unsigned number, the first lowest."""
    if at + 8 <= len(data):
        return _load(data, at) & ~np.uint64(0) >> np.uint64(64 - 8 * min(length, 8))
    found = np.uint64(0)
    for i in range(min(length, len(data) - at)):
        found |= np.uint64(data[at + i]) << np.uint64(8 * i)
    return found


@inlined
def copy(data: Bytes, start: int, length: int, out: Bytes, at: int) -> int:
    """Returns where the copy ends. A negative length is none."""
    if length > 0:
        _move(data, start, length, out, at)
    return at + max(length, 0)


@inlined
def viewed(data: Bytes, start: int, length: int, offset: int) -> tuple[int, int]:
    """The two words of an Arrow view. A value that is not SHORT lies at `offset` of buffer 0."""
    head = length | int(np.int64(word(data, start, min(length, 4)) << np.uint64(32)))
    if length > SHORT:
        return head, offset << 32
    return head, int(np.int64(word(data, start + 4, length - 4))) if length > 4 else 0


@inlined
def same(data: Bytes, at: int, other: Bytes, start: int, length: int) -> bool:
    i = 0
    while i < length and word(data, at + i, length - i) == word(other, start + i, length - i):
        i += 8
    return i >= length


@inlined
def _before(marks: Any) -> int:
    """How many bytes come before the first whose top bit is set."""
    return int(_trailing_zeros(marks & _EACH * np.uint64(0x80))) >> 3


@inlined
def _equal(letters: Any, byte: int) -> Any:
    differences = letters ^ _EACH * np.uint64(byte)
    return differences - _EACH & ~differences


@inlined
def find(data: Bytes, at: int, byte: int) -> int:
    """The next place of a byte, or the end."""
    while at < len(data):
        run = _before(_equal(word(data, at, 8), byte))
        if run < 8:
            return at + run
        at += 8
    return len(data)


@inlined
def digits_end(data: Bytes, at: int, end: int) -> int:
    while at < end:
        letters = word(data, at, 8)
        run = _before(
            letters + _EACH * np.uint64(0x46) | letters - _EACH * np.uint64(0x30) | letters
        )
        if run < 8:
            return min(at + run, end)
        at += 8
    return end


@inlined
def plain_end(data: Bytes, at: int, end: int) -> int:
    """The end of a run of printable ASCII that has no quote or backslash."""
    while at < end:
        letters = word(data, at, 8)
        marks = _equal(letters, 0x22) | _equal(letters, 0x5C) | letters - _EACH * np.uint64(0x20)
        run = _before(marks | letters)
        if run < 8:
            return min(at + run, end)
        at += 8
    return end


@inlined
def character_end(data: Bytes, at: int, end: int) -> int:
    """The end of a character of UTF-8 that is not ASCII, or -1 if none starts here."""
    byte = byte_at(data, at)
    more = 1 if byte < 0xE0 else 2 if byte < 0xF0 else 3
    if not 0xC2 <= byte <= 0xF4 or at + more >= end:
        return -1
    low = 0xA0 if byte == 0xE0 else 0x90 if byte == 0xF0 else 0x80
    high = 0x9F if byte == 0xED else 0x8F if byte == 0xF4 else 0xBF
    for i in range(at + 1, at + more + 1):
        if not low <= byte_at(data, i) <= high:
            return -1
        low, high = 0x80, 0xBF
    return at + more + 1


@inlined
def number(data: Bytes, at: int, end: int) -> int:
    """The value of up to 18 digits."""
    value = 0
    while at < end:
        length = (end - at - 1) % 8 + 1
        # Pairs of digits, then fours, then all eight, each in one multiplication.
        digits = word(data, at, length) << np.uint64(64 - 8 * length)
        digits = (digits & _EACH * np.uint64(15)) * np.uint64(10 << 8 | 1) >> np.uint64(8)
        digits = (digits & np.uint64(0x00FF00FF00FF00FF)) * np.uint64(100 << 16 | 1) >> np.uint64(
            16
        )
        digits = (digits & np.uint64(0xFFFF0000FFFF)) * np.uint64(10_000 << 32 | 1) >> np.uint64(32)
        value, at = value * 10**8 + int(np.int64(digits)), at + length
    return value


@inlined
def varint(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """The number, seven bits to a byte, and the position after it, or -1."""
    number = shift = 0
    while 0 <= at < end and shift < 70:
        byte = byte_at(data, at)
        number, shift, at = number | (byte & 0x7F) << shift, shift + 7, at + 1
        if byte < 0x80:
            return number, at
    return 0, -1


@inlined
def zigzag(data: Bytes, at: int, end: int) -> tuple[int, int]:
    number, at = varint(data, at, end)
    return (number >> 1 & 0x7FFFFFFFFFFFFFFF) ^ -(number & 1), at


@inlined
def digest(data: Bytes, at: int, length: int) -> int:
    """A hash of 31 bits, for tables in memory only."""
    mixed = np.uint64(length)
    for i in range(0, length, 8):
        mixed = (mixed ^ word(data, at + i, length - i)) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    return int(np.int64(mixed * np.uint64(0x2545F4914F6CDD1D) >> np.uint64(33)))
