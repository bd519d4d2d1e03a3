"""What kernels do to bytes, a word or a block at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from streamjoin.kernels import instructions
from streamjoin.kernels.arrays import Bytes, Ints
from streamjoin.kernels.compiling import inlined
from streamjoin.kernels.instructions import BLOCK, load, memory, trailing_zeros

_EACH = np.uint64(0x0101010101010101)
_TENS = 10 ** np.arange(9)
# The longest value that an Arrow view holds itself.
SHORT = 12
prefetch = instructions.prefetch
# Beyond a first block, text goes three at a time: most values then take the same number of turns,
# and the processor foresees where the loop ends.
_STRIDE = 3 * BLOCK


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
    # In two steps, since a shift by all 64 bits is undefined.
    half = np.uint64(4 * min(length, 8))
    return load(data, at) & ~(~np.uint64(0) << half << half)


@inlined
def copy(data: Bytes, start: int, length: int, out: Bytes, at: int) -> int:
    """Returns where the copy ends. A negative length is none."""
    if length > 0:
        instructions.move(data, start, length, out, at)
    return at + max(length, 0)


@inlined
def append(data: Bytes, start: int, length: int, out: Bytes, at: int) -> int:
    """A faster `copy` for what is written in order: it spoils some blocks of `out` after it."""
    instructions.move_block(data, start, out, at)
    done = BLOCK
    while done < length:
        for block in (0, BLOCK, 2 * BLOCK):
            instructions.move_block(data, start + done + block, out, at + done + block)
        done += _STRIDE
    return at + length


@inlined
def viewed(data: Bytes, start: int, length: int, offset: int) -> tuple[int, int]:
    """The two words of an Arrow view. A value that is not SHORT lies at `offset` of buffer 0."""
    head = length | int(np.int64(word(data, start, length) << np.uint64(32)))
    tail = int(np.int64(word(data, start + 4, max(length - 4, 0))))
    return head, offset << 32 if length > SHORT else tail


# A layout (`data/layout.py`) has the address of its bitmap of nulls, if any, and its first row;
# then the address and size of each buffer, its views or its numbers first.
@inlined
def _entry(layouts: Ints, at: int) -> int:
    return int(layouts[np.uint64(at)])


@inlined
def _is_present(layouts: Ints, base: int, place: int) -> bool:
    bitmap = _entry(layouts, base)
    return not bitmap or byte_at(memory(bitmap + (place >> 3), 1), 0) >> (place & 7) & 1 == 1


@inlined
def fixed(layouts: Ints, base: int, row: int) -> tuple[int, bool]:
    """Of the layout at `base`: the bits of a row's number, and whether it has one."""
    place = row + _entry(layouts, base + 1)
    bits = load(memory(_entry(layouts, base + 2) + 8 * place, 8), 0)
    return int(np.int64(bits)), _is_present(layouts, base, place)


@inlined
def located(layouts: Ints, base: int, row: int) -> tuple[int, int, int]:
    """A row's text: its address, how much may be read there, and its length, or -1 for null."""
    place = row + _entry(layouts, base + 1)
    if not _is_present(layouts, base, place):
        return 0, 0, -1
    view = memory(_entry(layouts, base + 2) + 16 * place, 16)
    length, where = int(np.int64(load(view, 0))) & 0xFFFFFFFF, int(np.int64(load(view, 8)))
    # Long and short values often alternate, so this has no branch to mispredict.
    long = SHORT - length >> 63
    buffer = base + 2 + (2 + 2 * (where & 0xFFFFFFFF) & long)
    at = where >> 32 & 0xFFFFFFFF & long | 16 * place + 4 & ~long
    return _entry(layouts, buffer) + at, _entry(layouts, buffer + 1) - at, length


@inlined
def whereabouts(layout: Ints, row: int) -> tuple[int, int]:
    """Of text that is not SHORT: its offset, and the number of its buffer."""
    view = memory(_entry(layout, 2) + 16 * (row + _entry(layout, 1)), 16)
    return int(np.int64(load(view, 8) >> np.uint64(32))), int(np.int64(load(view, 8))) & 0xFFFFFFFF


@inlined
def run_before(marks: Any) -> int:
    """How many bytes of a block come before the first that is marked."""
    return trailing_zeros(marks | np.uint64(1 << BLOCK))


@inlined
def same(data: Bytes, at: int, other: Bytes, start: int, length: int) -> bool:
    run = run_before(instructions.differences(data, at, other, start))
    while run == BLOCK and length > BLOCK:
        at, start, length = at + BLOCK, start + BLOCK, length - BLOCK
        run = run_before(instructions.differences(data, at, other, start))
    return run >= length


def searcher(*ranges: bytes) -> Callable[[Bytes, int, int], int]:
    """Makes a part of kernels that gives the next place of a byte in these ranges, or `end`."""
    marked = instructions.marker(*ranges)

    def search(data: Bytes, at: int, end: int) -> int:
        run = trailing_zeros(marked(data, at))
        if run < min(end - at, BLOCK):
            return at + run
        at += BLOCK
        while at < end:
            marks = marked(data, at) | marked(data, at + BLOCK) << np.uint64(BLOCK)
            later = trailing_zeros(marked(data, at + 2 * BLOCK)) & -int(marks == 0)
            run = trailing_zeros(marks) + later
            if run < min(end - at, _STRIDE):
                return at + run
            at += _STRIDE
        return end

    return inlined(search)


# The end of a run of printable ASCII that has no quote or backslash.
plain_end = searcher(b"\x80\x1f", b'"', b"\\")


@inlined
def _leading_digits(letters: Any) -> int:
    marks = letters + _EACH * np.uint64(0x46) | letters - _EACH * np.uint64(0x30) | letters
    return trailing_zeros(marks & _EACH * np.uint64(0x80)) >> 3


@inlined
def digits_end(data: Bytes, at: int, end: int) -> int:
    while at < end:
        run = _leading_digits(load(data, at))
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
def more_digits(data: Bytes, at: int, end: int, value: int) -> tuple[int, int]:
    """`value` with the digits at `at` after it, modulo 2**64, and where those end."""
    while True:
        letters = load(data, at)
        length = min(_leading_digits(letters), end - at)
        if length <= 0:
            return value, at
        # Pairs of digits, then fours, then all eight, each in one multiplication.
        lanes = letters << np.uint64(64 - 8 * length) & _EACH * np.uint64(15)
        lanes = lanes * np.uint64(10 << 8 | 1) >> np.uint64(8) & np.uint64(0x00FF00FF00FF00FF)
        lanes = lanes * np.uint64(100 << 16 | 1) >> np.uint64(16) & np.uint64(0xFFFF0000FFFF)
        lanes = lanes * np.uint64(10_000 << 32 | 1) >> np.uint64(32)
        value, at = value * _TENS[np.uint64(length)] + int(np.int64(lanes)), at + length
        if length < 8:
            return value, at


@inlined
def number(data: Bytes, at: int, end: int) -> int:
    """The value of up to 18 digits."""
    return more_digits(data, at, end, 0)[0]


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
