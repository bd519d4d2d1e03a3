"""A kernel that writes times as ISO 8601. Polars' is ten times slower, and fails on far years."""

from functools import partial

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.kernels.arrays import Bytes, Flags, Ints
from streamjoin.kernels.compiling import inlined, kernel

# A fraction has 6 or 9 digits, or with MILLISECONDS also 3.
DATE, CLOCK, OFFSET, MILLISECONDS = 1, 2, 4, 8
_LONGEST = 56
_QUOTE, _MINUS, _PLUS, _COLON, _DOT, _T, _ZERO = b'"-+:.T0'


def texts(seconds: Ints, nanoseconds: Ints, parts: int, zones: Ints | None = None) -> pl.Series:
    """As JSON. `parts` has the bits of what to write, and `zones` the minutes ahead of UTC."""
    zones = np.zeros(len(seconds), np.int64) if zones is None else zones
    fill = partial(_write, seconds, nanoseconds, zones, parts)
    return columns.filled(len(seconds), _LONGEST * len(seconds), fill)


@inlined
def _put(mark: int, number: int, width: int, out: Bytes, n: int) -> int:
    out[np.uint64(n)] = mark
    rest = np.uint64(number)
    for at in range(n + width, n, -1):
        out[np.uint64(at)] = np.uint64(_ZERO) + rest % np.uint64(10)
        rest //= np.uint64(10)
    return n + width + 1


@inlined
def _date(days: int, out: Bytes, n: int) -> int:
    # In eras of 400 years that start in March, which puts the leap day last.
    era, day = divmod(days + 719_468, 146_097)
    year = (day - day // 1_460 + day // 36_524 - day // 146_096) // 365
    day -= 365 * year + year // 4 - year // 100
    month = (5 * day + 2) // 153
    year, width = year + 400 * era + (month >= 10), 4
    if 0 <= year <= 9_999:
        n = _put(_QUOTE, year, width, out, n)
    else:
        while width < 18 and abs(year) >= 10**width:
            width += 1
        out[n] = _QUOTE
        n = _put(_PLUS if year > 0 else _MINUS, abs(year), width, out, n + 1)
    n = _put(_MINUS, (month + 2) % 12 + 1, 2, out, n)
    return _put(_MINUS, day - (153 * month + 2) // 5 + 1, 2, out, n)


@kernel
def _write(
    seconds: Ints,
    nanoseconds: Ints,
    zones: Ints,
    parts: int,
    out: Bytes,
    offsets: Ints,
    valid: Flags,
) -> None:
    n = offsets[0] = 0
    for row in range(len(seconds)):
        days, second = divmod(seconds[row] + 60 * zones[row], 86_400)
        if parts & DATE:
            n = _date(days, out, n)
        if parts & CLOCK:
            n = _put(_T if parts & DATE else _QUOTE, second // 3_600, 2, out, n)
            n = _put(_COLON, second % 60, 2, out, _put(_COLON, second // 60 % 60, 2, out, n))
            if nanoseconds[row] % 1_000:
                n = _put(_DOT, nanoseconds[row], 9, out, n)
            elif nanoseconds[row] % 1_000_000 or (nanoseconds[row] and not parts & MILLISECONDS):
                n = _put(_DOT, nanoseconds[row] // 1_000, 6, out, n)
            elif nanoseconds[row]:
                n = _put(_DOT, nanoseconds[row] // 1_000_000, 3, out, n)
        if parts & OFFSET:
            n = _put(_MINUS if zones[row] < 0 else _PLUS, abs(zones[row]) // 60, 2, out, n)
            n = _put(_COLON, abs(zones[row]) % 60, 2, out, n)
        out[n] = _QUOTE
        n += 1
        offsets[row + 1], valid[row] = n, True
