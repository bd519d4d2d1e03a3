"""Lengths of time, and of tuple windows. Every time is in nanoseconds since the epoch."""

import re
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

SECOND = 10**9
DAY = 86_400 * SECOND
UNITS = {
    "ns": 1,
    "us": 10**3,
    "ms": 10**6,
    "s": SECOND,
    "m": 60 * SECOND,
    "min": 60 * SECOND,
    "h": 3_600 * SECOND,
    "d": DAY,
    "w": 7 * DAY,
}

# Times lie in the years 1740 to 2200 and no duration passes LONGEST, so sums fit in 64 bits.
EARLIEST, LATEST = -84_006 * DAY, 84_371 * DAY
LONGEST = 20_000 * DAY
# The watermark before any row, and after the last.
START, END = -(2**63) + 1, 2**63 - 1

Duration = str | timedelta

_TERM = r"(\d+(?:\.\d+)?)\s*(ns|us|ms|min|s|m|h|d|w)"


def nanoseconds(duration: Duration, name: str, *, signed: bool = False) -> int:
    """The length of a duration such as `1h30m`. `name` is the option's, for the message."""
    if isinstance(duration, timedelta):
        length = duration // timedelta(microseconds=1) * 1_000
    elif isinstance(duration, str) and re.fullmatch(rf"-?({_TERM}\s*)+|0", duration):
        length = sum(int(Decimal(n) * UNITS[unit]) for n, unit in re.findall(_TERM, duration))
        length = -length if duration.startswith("-") else length
    else:
        raise ValueError(
            f"{name}: {duration!r} is not a duration; write a number and one of the units "
            "ms, s, m, h, d or w, as in 500ms or 1h30m"
        )
    if length < 0 and not signed:
        raise ValueError(f"{name} cannot be negative, and is {duration}")
    if abs(length) > LONGEST:
        raise ValueError(f"{name} cannot be longer than {spell(LONGEST)}, and is {duration}")
    return length


def positive(duration: Duration, name: str) -> int:
    if length := nanoseconds(duration, name):
        return length
    raise ValueError(f"{name} must be longer than zero")


def spell(length: int) -> str:
    """The shortest exact way to write a length, which `nanoseconds` reads back."""
    unit = next(unit for unit in ("d", "h", "m", "s", "ms", "us", "ns") if not length % UNITS[unit])
    return f"{length // UNITS[unit]}{unit}" if length else "0s"


def zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(
            f"timezone: {name!r} is not a known zone; use a name such as Europe/Berlin or UTC"
        ) from None


@dataclass(frozen=True)
class Extent:
    """The size or slide of a window: a count of `ns`, of `rows`, or of calendar `d`, `w`, `mo`."""

    count: int
    unit: str

    @staticmethod
    def parse(extent: Duration, name: str) -> "Extent":
        whole = re.fullmatch(r"(\d+)\s*(rows?|mo|w|d)", str(extent))
        if not whole:
            return Extent(positive(extent, name), "ns")
        parsed = Extent(int(whole[1]), "rows" if whole[2] == "row" else whole[2])
        if not 0 < parsed.length <= LONGEST:
            raise ValueError(f"{name} must be above zero and within {spell(LONGEST)}, not {extent}")
        return parsed

    @property
    def length(self) -> int:
        """Rows, or nanoseconds where a day has 24 hours and a month 31 days."""
        return self.count * {**UNITS, "rows": 1, "mo": 31 * DAY}[self.unit]

    def __str__(self) -> str:
        if self.unit == "ns":
            return spell(self.count) if self.count % DAY else f"{self.count // UNITS['h']}h"
        return "1row" if (self.count, self.unit) == (1, "rows") else f"{self.count}{self.unit}"
