"""Parts of a query that must be constants: texts, numbers, units and intervals."""

import re
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from sqlglot import exp

from streamjoin.query.dialect import Tree, bare, nearest, refuse, spelt
from streamjoin.windows.durations import LONGEST, UNITS, spell

# Each as Polars and our durations spell it.
TIME_UNITS = {
    "YEAR": "y",
    "QUARTER": "q",
    "MONTH": "mo",
    "WEEK": "w",
    "DAY": "d",
    "HOUR": "h",
    "MINUTE": "m",
    "SECOND": "s",
    "MILLISECOND": "ms",
    "MICROSECOND": "us",
}
MONTHS = {"y": 12, "q": 3, "mo": 1}
_CLOCK = ["d", "h", "m", "s"]


def text(tree: Tree) -> str:
    if not bare(tree).is_string:
        refuse(tree, f"{spelt(tree)} must be a constant text here, in single quotes")
    return bare(tree).name


def number(tree: Tree) -> int | float:
    tree = bare(tree)
    if isinstance(tree, exp.Neg):
        return -number(tree.this)
    if not (isinstance(tree, exp.Literal) and tree.is_number):
        refuse(tree, f"{spelt(tree)} must be a constant number here")
    is_whole = tree.name.isdigit()
    if is_whole and int(tree.name) > 2**63:
        refuse(tree, f"{tree.name} has over 64 bits: write {tree.name}.0 for the nearest DOUBLE")
    return int(tree.name) if is_whole else float(tree.name)


def whole(tree: Tree) -> int:
    if not isinstance(found := number(tree), int):
        refuse(tree, f"{spelt(tree)} must be a whole number here")
    return found


def moment(tree: Tree) -> datetime:
    try:
        return datetime.fromisoformat(text(tree).strip())
    except ValueError:
        refuse(tree, f"{spelt(tree)} is no time, as '2026-01-01 08:00:00' is")


def unit(tree: Tree) -> str:
    name = tree.name.upper().removesuffix("S")
    if name not in TIME_UNITS:
        refuse(tree, f"there is no unit of time {tree.name}{nearest(name, TIME_UNITS)}")
    return TIME_UNITS[name]


class Interval(NamedTuple):
    months: int
    nanoseconds: int
    # Whether it was given in days or weeks, which as windows follow the local calendar.
    in_days: bool = False

    def __str__(self) -> str:
        """As a window's size."""
        if self.months:
            return f"{self.months}mo"
        length = spell(self.nanoseconds)
        return length if self.in_days or length[-1] != "d" else f"{int(length[:-1]) * 24}h"


def is_interval(tree: Tree) -> bool:
    tree = bare(tree)
    return is_interval(tree.this) if isinstance(tree, exp.Neg) else isinstance(tree, exp.Interval)


def interval(tree: Tree) -> Interval:
    tree = bare(tree)
    if isinstance(tree, exp.Neg):
        months, length, in_days = interval(tree.this)
        return Interval(-months, -length, in_days)
    if not (isinstance(tree, exp.Interval) and tree.unit and isinstance(tree.this, exp.Literal)):
        refuse(tree, f"{spelt(tree)} must be a constant such as INTERVAL '10' SECOND here")
    units = [unit(tree.unit.this if isinstance(tree.unit, exp.IntervalSpan) else tree.unit)]
    if isinstance(tree.unit, exp.IntervalSpan):
        first, last = units[0], unit(tree.unit.expression)
        spanned = _CLOCK if {first, last} <= {*_CLOCK} else ["y", "mo"]
        units = spanned[spanned.index(first) : spanned.index(last) + 1] if last in spanned else []
    given = tree.this.name.strip()
    parts = re.split(r"[ :-]", given.removeprefix("-").removeprefix("+"))
    pattern = r"\d+" if units and units[0] in MONTHS else r"\d+(\.\d+)?"
    if len(parts) != len(units) or not all(re.fullmatch(pattern, each) for each in parts):
        refuse(tree, f"{spelt(tree)} is no interval, as INTERVAL '10' SECOND is")
    sign, amounts = -1 if given[0] == "-" else 1, list(zip(map(Decimal, parts), units, strict=True))
    months = sign * int(sum(n * MONTHS.get(each, 0) for n, each in amounts))
    length = sign * int(sum(n * UNITS.get(each, 0) for n, each in amounts))
    if abs(length) + abs(months) * 31 * UNITS["d"] > LONGEST:
        refuse(tree, f"an interval cannot be longer than {spell(LONGEST)}")
    return Interval(months, length, units[-1] in ("d", "w"))


def length(tree: Tree) -> int:
    """Of an interval, in nanoseconds."""
    if (found := interval(tree)).months:
        refuse(tree, "months differ in length: give this interval in days or less")
    return found.nanoseconds
