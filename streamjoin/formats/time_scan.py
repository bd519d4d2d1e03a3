"""A kernel that reads each time on its own, as an epoch number or as ISO 8601 text."""

import numpy as np
import polars as pl

from streamjoin.data.json_text import MISSING_WORDS
from streamjoin.data.layout import Layout
from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Ints
from streamjoin.kernels.bytewise import byte_at
from streamjoin.kernels.compiling import inlined, kernel
from streamjoin.kernels.instructions import memory
from streamjoin.windows.durations import DAY, EARLIEST, LATEST, SECOND

# The first four are also the power of a thousand that the unit has to the second.
SECONDS, MILLISECONDS, MICROSECONDS, NANOSECONDS, ZONED, LOCAL = range(6)
UNREADABLE, NO_UNIT, OUT_OF_RANGE, MISSING = -1, -2, -3, -4
BY_SIZE = -1

_1980 = 3_652 * DAY
_ZERO, _NINE, _MINUS, _PLUS, _DOT, _COMMA, _COLON, _QUOTE, _SPACE = b'09-+.,:" '
_E, _T, _Z, _SLASH = b"etz/"
_UTC = tuple(b"UTC")
_DAYS_IN_MONTH = (31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_POWERS = np.array([10**i for i in range(19)])


def read(texts: pl.Series, unit: int, times: Ints, forms: Ints) -> None:
    """A LOCAL time is written as if its zone were UTC."""
    given = Layout(texts)
    _scan(given.table, unit, times, forms)


@kernel
def _scan(layout: Ints, unit: int, times: Ints, forms: Ints) -> None:
    # The last date met, which the next row nearly always shares.
    known, midnight, fault = (np.uint64(0), np.uint64(0)), 0, 0
    for row in range(len(times)):
        address, room, end = bytewise.located(layout, 0, row)
        data, at = memory(address, room), 0
        while at < end and byte_at(data, at) in (_QUOTE, _SPACE):
            at += 1
        while at < end and byte_at(data, end - 1) in (_QUOTE, _SPACE):
            end -= 1
        mark = byte_at(data, at + 4) if end - at >= 10 else 0
        if end < 0 or (end - at < 4 and _word(data, at, end) in MISSING_WORDS):
            time, form = 0, MISSING
        elif mark in (_MINUS, _SLASH) and byte_at(data, at + 7) == mark:
            # With the year first, 2026/03/04 is no less clear than 2026-03-04.
            date = bytewise.word(data, at, 8), bytewise.word(data, at + 8, 2)
            if date != known:
                known, (midnight, fault) = date, _date(data, at, end)
            time, form = (0, fault) if fault else _clock(data, at + 10, end, midnight)
        else:
            time, form = _epoch(data, at, end, unit)
        times[row] = time
        forms[row] = form if form < 0 or EARLIEST <= time < LATEST else OUT_OF_RANGE


@inlined
def _word(data: Bytes, at: int, end: int) -> int:
    word = 0
    for i in range(end - at):
        word |= byte_at(data, at + i) << 8 * i
    return word


@inlined
def _epoch(data: Bytes, at: int, end: int, unit: int) -> tuple[int, int]:
    """The number is read exactly, as `digits` times ten to the `power`."""
    negative = at < end and byte_at(data, at) == _MINUS
    at += negative
    start, power, point = at, 0, False
    digits, at = bytewise.more_digits(data, at, min(end, at + 17), 0)
    while at < end and (
        _ZERO <= byte_at(data, at) <= _NINE or (byte_at(data, at) == _DOT and not point)
    ):
        if byte_at(data, at) == _DOT:
            point = True
        elif digits < 9 * 10**17:
            digits, power = digits * 10 + (byte_at(data, at) - _ZERO), power - point
        else:
            power += not point
        at += 1
    if at - start == point:
        return 0, UNREADABLE
    if at < end:
        signed = at + 1 < end and byte_at(data, at + 1) in (_PLUS, _MINUS)
        exponent = _number(data, at + 1 + signed, end - at - 1 - signed, end)
        if byte_at(data, at) | 0x20 != _E or not 0 <= exponent < 1000:
            return 0, UNREADABLE
        power += -exponent if byte_at(data, at + 1) == _MINUS else exponent
    size = digits * 10.0**power if power else float(digits)
    if unit == BY_SIZE:
        unit = 0 if size < 1e11 else 1 if size < 1e14 else 2 if size < 1e17 else 3
        if negative or not _1980 <= size * _POWERS[np.uint64(9 - 3 * unit)] < LATEST:
            return 0, NO_UNIT
    if size * _POWERS[np.uint64(9 - 3 * unit)] > LATEST:
        return 0, OUT_OF_RANGE
    power += 9 - 3 * unit
    if power >= 0:
        time = digits * _POWERS[np.uint64(min(power, 18))]
    else:
        time = digits // _POWERS[-power] if power >= -18 else 0
    return -time if negative else time, unit


@inlined
def _number(data: Bytes, at: int, length: int, end: int) -> int:
    """The number in so many digits, or -1."""
    if not 0 < length <= min(end - at, 4):
        return -1
    value = 0
    for i in range(at, at + length):
        if not _ZERO <= byte_at(data, i) <= _NINE:
            return -1
        value = value * 10 + (byte_at(data, i) - _ZERO)
    return value


@inlined
def _date(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Its midnight, and a fault or 0."""
    year, month = _number(data, at, 4, end), _number(data, at + 5, 2, end)
    day = _number(data, at + 8, 2, end)
    leap = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    if year < 0 or not 1 <= month <= 12:
        return 0, UNREADABLE
    if not 1 <= day <= _DAYS_IN_MONTH[month - 1] + (leap and month == 2):
        return 0, UNREADABLE
    if not 1700 < year < 2250:
        return 0, OUT_OF_RANGE
    # Years that start in March put the leap day last.
    year, month = year - (month < 3), (month + 9) % 12
    days = year * 365 + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day
    return (days - 719_469) * DAY, 0


@inlined
def _clock(data: Bytes, at: int, end: int, time: int) -> tuple[int, int]:
    """What follows a date, whose midnight is `time`."""
    if at == end:
        return time, LOCAL
    if byte_at(data, at) != _SPACE and byte_at(data, at) | 0x20 != _T:
        return 0, UNREADABLE
    # Spreadsheets write 8:05.
    colon = at + 2 if at + 2 < end and byte_at(data, at + 2) == _COLON else at + 3
    hour, minute = _number(data, at + 1, colon - at - 1, end), _number(data, colon + 1, 2, end)
    if minute < 0 or byte_at(data, colon) != _COLON:
        return 0, UNREADABLE
    second, at = 0, colon + 3
    if at < end and byte_at(data, at) == _COLON:
        second, at = _number(data, at + 1, 2, end), at + 3
        if at < end and byte_at(data, at) in (_DOT, _COMMA) and _number(data, at + 1, 1, end) >= 0:
            fraction, after = bytewise.more_digits(data, at + 1, min(end, at + 10), 0)
            time += fraction * _POWERS[np.uint64(at + 10 - after)]
            at = bytewise.digits_end(data, after, end) if after == at + 10 else after
    seconds = hour * 3_600 + minute * 60 + second
    if hour < 0 or minute > 59 or not 0 <= second <= 60 or seconds > 86_400:
        return 0, UNREADABLE
    time += seconds * SECOND
    if at == end:
        return time, LOCAL
    at += byte_at(data, at) == _SPACE
    if at + 1 == end and byte_at(data, at) | 0x20 == _Z:
        return time, ZONED
    if at + 3 == end and (byte_at(data, at), byte_at(data, at + 1), byte_at(data, at + 2)) == _UTC:
        return time, ZONED
    hours = _number(data, at + 1, 2, end)
    minutes_at = at + 3 + (at + 6 == end and byte_at(data, at + 3) == _COLON)
    minutes = 0 if at + 3 == end else _number(data, minutes_at, 2, end)
    whole = end in (at + 3, minutes_at + 2)
    if not (
        whole and 0 <= hours < 24 and 0 <= minutes < 60 and byte_at(data, at) in (_PLUS, _MINUS)
    ):
        return 0, UNREADABLE
    offset = (hours * 60 + minutes) * 60 * SECOND
    return time - offset if byte_at(data, at) == _PLUS else time + offset, ZONED
