"""Functions of times. Their fields, such as the hour, are those of the job's time zone."""

import re
from collections.abc import Callable

import polars as pl

from streamjoin.plan.overloads import Site, overload
from streamjoin.query import literals
from streamjoin.query.dialect import Tree, nearest, refuse
from streamjoin.query.functions.base import Function
from streamjoin.query.functions.numbers import whole_quotient
from streamjoin.query.literals import MONTHS, Interval
from streamjoin.query.values import Type, Value
from streamjoin.windows.durations import UNITS

_TIME, _INTEGER, _STRING = Type.TIME, Type.INTEGER, Type.STRING
_PLAIN = "%Y-%m-%d %H:%M:%S"
# The letters of Java's patterns.
_LETTERS = {
    "yyyy": "%Y",
    "uuuu": "%Y",
    "yy": "%y",
    "MMMM": "%B",
    "MMM": "%b",
    "MM": "%m",
    "M": "%-m",
    "dd": "%d",
    "d": "%-d",
    "DDD": "%j",
    "EEEE": "%A",
    "EEE": "%a",
    "E": "%a",
    "a": "%p",
    "HH": "%H",
    "H": "%-H",
    "hh": "%I",
    "h": "%-I",
    "mm": "%M",
    "m": "%-M",
    "ss": "%S",
    "s": "%-S",
    "SSS": "%3f",
    "SSSSSS": "%6f",
    "SSSSSSSSS": "%9f",
}


def parsed(text: pl.Expr, *, strict: bool = True) -> pl.Expr:
    whole = text.str.strip_chars().str.replace("T", " ", literal=True)
    whole = whole.str.replace(r"^([-\d]+)$", "$1 00:00").str.replace(r"( \d+:\d+)$", "$1:00")
    return whole.str.to_datetime(f"{_PLAIN}%.f", time_unit="us", strict=strict)


def _as_datetime(site: Site) -> tuple[pl.Expr, bool]:
    """The value as a Datetime, and whether it has a zone, which is then the job's."""
    given, dtype = site.operands[0]
    if isinstance(dtype, pl.Datetime):
        zoned = dtype.time_zone is not None
        return given.dt.convert_time_zone(site.timezone) if zoned else given, zoned
    if dtype == pl.Date:
        return given.cast(pl.Datetime("us")), False
    return (parsed(given), False) if dtype == pl.String else (site.whole.expression, True)


@overload
def _time(site: Site) -> pl.Expr:
    return _as_datetime(site)[0]


@overload
def _instant(site: Site) -> pl.Expr:
    made, zoned = _as_datetime(site)
    if zoned:
        return made
    return made.dt.replace_time_zone(site.timezone, ambiguous="earliest", non_existent="null")


def _read(value: Value) -> pl.Expr:
    """What makes the plan read an undeclared column as times, and otherwise changes nothing."""
    is_constant = value.type == _STRING and value.tree.unnest().is_string
    given = pl.lit(literals.moment(value.tree)) if is_constant else value.expression
    return given.dt.cast_time_unit("ns")


def time_of(value: Value) -> pl.Expr:
    """As a Datetime, in whatever form it came."""
    return _time(_read(value))


def instant_of(value: Value) -> pl.Expr:
    """The same with the job's zone, so that it compares with any other."""
    return _instant(_read(value))


def _exact(length: pl.Expr | int, unit: int = 1) -> pl.Expr:
    if isinstance(length, int):
        return pl.duration(microseconds=length * unit // 1_000)
    return pl.duration(microseconds=length * (unit // 1_000))


def shifted(time: pl.Expr, by: Interval, sign: int) -> pl.Expr:
    if by.months:
        return time.dt.offset_by(f"{sign * by.months}mo")
    return time + _exact(sign * by.nanoseconds)


def _add(unit: str, count: pl.Expr, time: pl.Expr) -> pl.Expr:
    if unit in MONTHS:
        return time.dt.offset_by((count * MONTHS[unit]).cast(pl.String) + "mo")
    return time + _exact(count, UNITS[unit])


def _difference(unit: str, first: Value, second: Value) -> pl.Expr:
    start, end = (
        instant_of(each.needs(_TIME | _STRING, "TIMESTAMPDIFF")) for each in (first, second)
    )
    if unit not in MONTHS:
        return whole_quotient((end - start).dt.total_microseconds(), pl.lit(UNITS[unit] // 1_000))
    months = (end.dt.year() - start.dt.year()) * 12 + end.dt.month() - start.dt.month().cast(int)
    early, late = pl.min_horizontal(start, end), pl.max_horizontal(start, end)
    short = early.dt.offset_by(months.abs().cast(pl.String) + "mo") > late
    return (months.abs() - short.cast(int)) // MONTHS[unit] * months.sign()


def floor(time: pl.Expr, unit: str) -> pl.Expr:
    if unit == "w":
        # Flink's weeks begin on Sunday here.
        return time.dt.offset_by("1d").dt.truncate("1w").dt.offset_by("-1d")
    return time.dt.truncate(f"1{unit}")


def ceiling(time: pl.Expr, unit: str) -> pl.Expr:
    below = floor(time, unit)
    return pl.when(below == time).then(time).otherwise(below.dt.offset_by(f"1{unit}"))


def pattern(tree: Tree) -> str:
    """A Java date pattern, as `strftime` codes."""

    def translated(found: re.Match[str]) -> str:
        if not found[1]:
            return found[0].strip("'").replace("%", "%%") or "'"
        if found[0] not in _LETTERS:
            refuse(tree, f"a time's pattern has no {found[0]}{nearest(found[0], _LETTERS)}")
        return _LETTERS[found[0]]

    return re.sub(r"([A-Za-z])\1*|'[^']*'|%", translated, literals.text(tree))


def formatted(time: pl.Expr, layout: str) -> pl.Expr:
    return _date_format(time.dt.to_string(layout), layout)


@overload
def _date_format(site: Site) -> pl.Expr:
    """Formatting is slow, so each different time is done once."""
    time, layout = site.operands[0].expression, site.option
    finest = ("f", "us"), ("S", "s"), ("M", "m"), ("[HIp]", "h"), (".", "d")
    unit = next((unit for letter, unit in finest if re.search(rf"%[-\d]?{letter}", layout)), "d")
    if unit == "us":
        return site.whole.expression
    coarse = time.dt.replace_time_zone(None).dt.truncate(f"1{unit}")
    known = coarse.unique(maintain_order=True)
    # Of no rows, Polars would keep their type.
    return coarse.replace_strict(known, known.dt.to_string(layout)).cast(pl.String, strict=False)


def _to_timestamp(text: pl.Expr, layout: str | None = None) -> pl.Expr:
    if layout is None:
        return parsed(text, strict=False)
    return text.str.to_datetime(re.sub(r"\.%\df", "%.f", layout), time_unit="us", strict=False)


def from_epoch(number: pl.Expr, digits: int = 3) -> pl.Expr:
    microseconds: pl.Expr = (number * 10 ** (6 - digits)).cast(pl.Int64)
    return microseconds.cast(pl.Datetime("us", "UTC"))


def precision(tree: Tree) -> int:
    if (digits := literals.whole(tree)) not in (0, 3, 6):
        refuse(tree, "the precision is 0 for seconds, 3 for milliseconds or 6 for microseconds")
    return digits


def _unix(text: pl.Expr, layout: str | None = None) -> pl.Expr:
    return _instant(_to_timestamp(text, layout).dt.cast_time_unit("ns")).dt.epoch("s")


FIELDS: dict[str, Callable[[pl.Expr], pl.Expr]] = {
    "YEAR": lambda t: t.dt.year(),
    "ISOYEAR": lambda t: t.dt.iso_year(),
    "QUARTER": lambda t: t.dt.quarter(),
    "MONTH": lambda t: t.dt.month(),
    "WEEK": lambda t: t.dt.week(),
    **dict.fromkeys(["DAY", "DAYOFMONTH"], lambda t: t.dt.day()),
    **dict.fromkeys(["DOY", "DAYOFYEAR"], lambda t: t.dt.ordinal_day()),
    **dict.fromkeys(["DOW", "DAYOFWEEK"], lambda t: t.dt.weekday() % 7 + 1),
    "ISODOW": lambda t: t.dt.weekday(),
    "HOUR": lambda t: t.dt.hour(),
    "MINUTE": lambda t: t.dt.minute(),
    "SECOND": lambda t: t.dt.second(),
    "MILLISECOND": lambda t: t.dt.millisecond(),
    "MICROSECOND": lambda t: t.dt.microsecond(),
    "EPOCH": lambda t: _instant(t.dt.cast_time_unit("ns")).dt.epoch("s"),
}


def field(name: str) -> Function:
    return Function([_TIME], _INTEGER, lambda time: FIELDS[name](time).cast(pl.Int64))


FUNCTIONS = {
    **{name: field(name) for name in FIELDS if name not in ("EPOCH", "DOW", "DOY")},
    "DATE_FORMAT": Function([_TIME, pattern], _STRING, formatted),
    "TIMESTAMPADD": Function([literals.unit, _INTEGER, _TIME], Type.TIMESTAMP, _add),
    "TIMESTAMPDIFF": Function([literals.unit, Type.ANY, Type.ANY], _INTEGER, _difference),
    "TO_TIMESTAMP": Function([_STRING, pattern], Type.TIMESTAMP, _to_timestamp, 1),
    "TO_DATE": Function([_STRING, pattern], Type.DATE, lambda *a: _to_timestamp(*a).dt.date(), 1),
    "TO_TIMESTAMP_LTZ": Function([Type.NUMBER, precision], Type.TIMESTAMP, from_epoch, 1),
    "UNIX_TIMESTAMP": Function([_STRING, pattern], _INTEGER, _unix, 1),
    "FROM_UNIXTIME": Function(
        [Type.NUMBER, pattern],
        _STRING,
        lambda n, layout=_PLAIN: formatted(_time(from_epoch(n, 0).dt.cast_time_unit("ns")), layout),
        1,
    ),
}
