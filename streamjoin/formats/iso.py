"""A kernel that writes times as ISO 8601. Polars' is ten times slower, and fails on far years."""

from functools import partial

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.kernels.arrays import Bytes, Flags, Ints
from streamjoin.kernels.compiling import called, inlined, kernel
from streamjoin.kernels.instructions import load, out_of_line, store

# A fraction has 6 or 9 digits, or with MILLISECONDS also 3. With QUOTES the result is JSON.
DATE, CLOCK, OFFSET, MILLISECONDS, QUOTES = 1, 2, 4, 8, 16
_LONGEST = 56
_QUOTE, _MINUS, _PLUS, _COLON, _DOT, _T, _ZERO = b'"-+:.T0'
# The three digits of each number, the first lowest.
_DIGITS = np.array([int.from_bytes(b"%03d" % n, "little") for n in range(1_000)], np.int32)


def texts(seconds: Ints, nanoseconds: Ints, parts: int, zones: Ints | None = None) -> pl.Series:
    """`parts` has the bits of what to write, and `zones` the minutes ahead of UTC."""
    zones = np.zeros(len(seconds), np.int64) if zones is None else zones
    fill = partial(_write, seconds, nanoseconds, zones, parts)
    return columns.filled(len(seconds), _LONGEST * len(seconds), fill, as_text=not parts & QUOTES)


@inlined
def _three(number: int) -> int:
    return int(np.int64(_DIGITS[np.uint64(number)]))


@inlined
def _marked(mark: int, number: int) -> int:
    """A mark and two digits."""
    return _three(number) & ~0xFF | mark


@inlined
def _put(letters: int, length: int, out: Bytes, n: int) -> int:
    store(np.uint64(letters), out, n)
    return n + length


@called
def _date(days: int, out: Bytes, n: int) -> int:
    out_of_line()
    # In eras of 400 years that start in March, which puts the leap day last.
    era, day = divmod(days + 719_468, 146_097)
    year = (day - day // 1_460 + day // 36_524 - day // 146_096) // 365
    day -= 365 * year + year // 4 - year // 100
    month = (5 * day + 2) // 153
    year, scale = year + 400 * era + (month >= 10), 1_000
    if not 0 <= year <= 9_999:
        year, n = abs(year), _put(_PLUS if year > 0 else _MINUS, 1, out, n)
    while year // 10 >= scale:
        scale *= 10
    while scale:
        scale, n = scale // 10, _put(_ZERO + year // scale % 10, 1, out, n)
    n = _put(_marked(_MINUS, (month + 2) % 12 + 1), 3, out, n)
    return _put(_marked(_MINUS, day - (153 * month + 2) // 5 + 1), 3, out, n)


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
    # The last date written, which the next row nearly always shares: where it is, and how long.
    known = start = length = 0
    quotes = int(parts & QUOTES > 0)
    for row in range(len(seconds)):
        days, second = divmod(seconds[row] + 60 * zones[row], 86_400)
        n = _put(_QUOTE, quotes, out, n)
        if parts & DATE and days == known and length == 10:
            store(load(out, start), out, n)
            n = _put(int(np.int64(load(out, start + 8))), 2, out, n + 8)
        elif parts & DATE:
            known, start, n = days, n, _date(days, out, n)
            length = n - start
        if parts & CLOCK:
            n = _put(_T, parts & DATE, out, n)
            n = _put(_three(second // 3_600) >> 8, 2, out, n)
            n = _put(_marked(_COLON, second // 60 % 60), 3, out, n)
            n = _put(_marked(_COLON, second % 60), 3, out, n)
            milli, rest = divmod(nanoseconds[row], 1_000_000)
            if milli or rest:
                n = _put(_DOT | _three(milli) << 8, 4, out, n)
            if rest or (milli and not parts & MILLISECONDS):
                micro, nano = divmod(rest, 1_000)
                n = _put(_three(micro) | _three(nano) << 24, 6 if nano else 3, out, n)
        if parts & OFFSET:
            hours, minutes = divmod(abs(zones[row]), 60)
            sign = _MINUS if zones[row] < 0 else _PLUS
            n = _put(_marked(sign, hours % 100) | _marked(_COLON, minutes) << 24, 6, out, n)
        n = offsets[row + 1] = _put(_QUOTE, quotes, out, n)
        valid[row] = True
