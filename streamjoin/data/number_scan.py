"""A kernel that reads decimal numbers, each as the nearest float and if it is whole as an integer.

It leaves to Polars what is rare: over 19 digits, a far exponent, quotes, spaces and plus signs.
"""

from typing import Any

import numpy as np

from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Flags, Floats, Ints
from streamjoin.kernels.bytewise import byte_at
from streamjoin.kernels.compiling import inlined, kernel
from streamjoin.kernels.instructions import high_product, leading_zeros, memory

_MINUS, _PLUS, _DOT, _ZERO, _E = b"-+.0e"
_MOST_DIGITS, _UNREAD = 19, 1_000
_EXACT_TENS = np.array([float(10**i) for i in range(23)])
_ONE = np.uint64(1)


def _leading_bits(power: int) -> tuple[int, int]:
    above, below = int(10 ** max(power, 0)), int(10 ** max(-power, 0))
    shift = 127 - (power * 217_706 >> 16)
    return divmod(-(-(above << max(shift, 0)) // (below << max(-shift, 0))), 1 << 64)


# The first 128 bits of each power of ten from the least on, rounded up, as two words.
LEAST_POWER = -292
POWERS = np.array([_leading_bits(power) for power in range(LEAST_POWER, 325)], np.uint64)


@kernel
def scan(layout: Ints, floats: Floats, wholes: Ints, is_whole: Flags) -> int:
    """Returns how many values it has left. Those and nulls are NaN. `floats` may be empty."""
    left = 0
    for row in range(len(wholes)):
        address, room, end = bytewise.located(layout, 0, row)
        size, whole, plain, negative = np.nan, 0, False, False
        left += end == 0
        if end > 0:
            data = memory(address, room)
            negative = byte_at(data, 0) == _MINUS
            whole, power, plain = _decimal(data, int(negative), end)
            if power == _UNREAD:
                left += 1
            elif len(floats):
                size = _nearest(np.uint64(whole), power)
        wholes[row], is_whole[row] = -whole if negative else whole, plain
        if len(floats):
            floats[row] = -size if negative else size
    return left


@inlined
def _decimal(data: Bytes, start: int, end: int) -> tuple[int, int, bool]:
    """Its digits without a sign, their power of ten or _UNREAD, and whether it is an integer."""
    digits, point = bytewise.more_digits(data, start, end, 0)
    if point == start:
        return 0, _UNREAD, False
    if point == end:
        fits = point - start <= _MOST_DIGITS and digits >= 0
        return digits, 0 if fits else _UNREAD, fits
    at, power = point, 0
    if byte_at(data, at) == _DOT:
        digits, at = bytewise.more_digits(data, point + 1, end, digits)
        power = point + 1 - at
    count = point - start - power
    while count > _MOST_DIGITS and byte_at(data, start) in (_ZERO, _DOT):
        count, start = count - (byte_at(data, start) == _ZERO), start + 1
    if at + 1 < end and byte_at(data, at) | 0x20 == _E:
        sign = byte_at(data, at + 1)
        first = at + 1 + (sign in (_MINUS, _PLUS))
        exponent, after = bytewise.more_digits(data, first, min(end, first + 3), 0)
        power += -exponent if sign == _MINUS else exponent
        at = after if after > first else at
    # Within these powers, `_nearest` is proven for POWERS as they are rounded.
    readable = at == end and count <= _MOST_DIGITS and -27 <= power <= 55
    return digits, power if readable else _UNREAD, False


@inlined
def _nearest(digits: Any, power: int) -> float:
    """By one division if both its sides are exact, and otherwise as Eisel and Lemire do it."""
    if digits < np.uint64(1 << 53) and -len(_EXACT_TENS) < power <= 0:
        return float(np.int64(digits) / _EXACT_TENS[np.uint64(-power)])
    if not digits:
        return 0.0
    zeros, row = leading_zeros(digits), np.uint64(power - LEAST_POWER)
    digits <<= np.uint64(zeros)
    high, low = high_product(digits, POWERS[row, 0]), digits * POWERS[row, 0]
    if high & np.uint64(0x1FF) == np.uint64(0x1FF):
        more = high_product(digits, POWERS[row, 1])
        low += more
        high += np.uint64(low < more)
    spare = (high >> np.uint64(63)) + np.uint64(9)
    mantissa = high >> spare
    if low <= _ONE and -4 <= power <= 23 and mantissa << spare == high:
        # Exactly between two floats, the even one is taken.
        mantissa -= np.uint64(mantissa & np.uint64(3) == _ONE)
    exponent = (power * 217_706 >> 16) + int(np.int64(spare)) - zeros + 1_076
    bits = np.uint64(exponent << 52) + (mantissa + (mantissa & _ONE) >> _ONE)
    return float(np.uint64(bits).view(np.float64))
