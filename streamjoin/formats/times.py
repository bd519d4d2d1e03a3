"""Reading a column of times, and writing times in the form in which they were read.

A form is an epoch unit (`s`, `ms`, `us`, `ns`), `iso`, or `datetime UNIT ZONE` for typed columns.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from string import digits
from typing import Any, Literal, get_args

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.errors import JobError
from streamjoin.formats import iso, time_scan
from streamjoin.kernels.arrays import Flags, Ints
from streamjoin.windows.durations import EARLIEST, END, LATEST, SECOND, UNITS

Unit = Literal["s", "ms", "us", "ns"]
EPOCH_UNITS: tuple[str, ...] = get_args(Unit)

_SAMPLE = pl.Series([datetime(2026, 11, 23, 15, 45, tzinfo=UTC)])
# Numbers with nothing between them; and the codes that pad with zeros, for those that do not.
_RUN, _PADDED = "(?:%[-_0]?[YymdejHkIlMS]){2,}", str.maketrans("ekl", "dHI")
_CLOCK_CHANGE, _UNFIT = -5, -6
_REASONS = {
    time_scan.UNREADABLE: "bad time: {name} is not ISO 8601 or an epoch; give --time-format",
    _UNFIT: "bad time: {name} does not fit the format {layout}",
    time_scan.NO_UNIT: "bad time: {name} is no epoch time from 1980 to 2200; give --time-unit",
    time_scan.OUT_OF_RANGE: "bad time: {name} is outside the years 1740 to 2200",
    time_scan.MISSING: "no time: {name}",
    _CLOCK_CHANGE: "bad time: a clock change in {zone} skips or repeats {name}; add its offset",
}


@dataclass(frozen=True)
class Times:
    # END where there is none.
    values: Ints
    # The form of the first readable one.
    form: str | None
    # The rows without a readable time, by the reason.
    faults: dict[str, Flags]


def read(
    column: pl.Series, timezone: str, unit: str | None = None, layout: str | None = None
) -> Times:
    """`layout` is a format as for `strptime`. A column of a time type needs none."""
    given = column
    if layout and not column.dtype.is_temporal():
        column = _parsed(columns.text(column), layout)
    dtype = pl.Datetime("us") if column.dtype == pl.Date else column.dtype
    if isinstance(dtype, pl.Datetime):
        ticks, tick = (
            column.cast(dtype).to_physical().fill_null(0).to_numpy(),
            UNITS[dtype.time_unit],
        )
        values = ticks * tick
        forms = np.full(len(column), time_scan.ZONED if dtype.time_zone else time_scan.LOCAL)
        forms[(ticks < EARLIEST // tick) | (ticks >= LATEST // tick)] = time_scan.OUT_OF_RANGE
        if len(odd := np.flatnonzero(column.is_null().to_numpy())):
            forms[odd] = np.where(columns.is_missing(given[odd]), time_scan.MISSING, _UNFIT)
    else:
        tokens = column if dtype == columns.JSON else columns.text(column)
        values, forms = np.empty((2, len(column)), np.int64)
        code = EPOCH_UNITS.index(unit) if unit else time_scan.BY_SIZE
        time_scan.read(tokens, code, values, forms)
        if len(odd := np.flatnonzero(forms == time_scan.UNREADABLE)):
            again = np.empty((2, len(odd)), np.int64)
            time_scan.read(_extended(columns.text(tokens[odd])), code, *again)
            values[odd], forms[odd] = again
    if timezone != "UTC" and len(local := np.flatnonzero(forms == time_scan.LOCAL)):
        clock = pl.Series(values[local]).cast(pl.Datetime("ns"))
        zoned = clock.dt.replace_time_zone(timezone, ambiguous="null", non_existent="null")
        values[local] = zoned.to_physical().fill_null(0).to_numpy()
        forms[local[zoned.is_null().to_numpy()]] = _CLOCK_CHANGE
    good = forms >= 0
    values[unread := np.flatnonzero(~good)] = END
    faults = {
        _REASONS[fault].format(name=column.name, zone=timezone, layout=layout): forms == fault
        for fault in sorted(set(forms[unread].tolist()))
    }
    if not good.any():
        return Times(values, None, faults)
    if isinstance(dtype, pl.Datetime) and column is given:
        return Times(values, f"datetime {dtype.time_unit} {dtype.time_zone or ''}", faults)
    return Times(values, (*EPOCH_UNITS, "iso", "iso")[forms[good.argmax()]], faults)


def _extended(texts: pl.Series) -> pl.Series:
    """ISO 8601's short spellings, 20260304T080500Z and 2026-03-04T08Z, written out."""
    texts = texts.str.replace(r"^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)", "$1-$2-${3}T$4:$5:$6")
    return texts.str.replace(r"^([-\d]{10}T\d\d)($|[Z+-])", "$1:00$2")


def _parsed(texts: pl.Series, layout: str) -> pl.Series:
    # Polars reads Python's `.%f` as a count of nanoseconds, and refuses hours without minutes.
    texts, layout = texts.str.strip_chars(), layout.replace(".%f", "%.f")
    layout = re.sub(_RUN, lambda run: re.sub("[-_0]", "", run[0]).translate(_PADDED), layout)
    for run in re.finditer(_RUN, layout):
        texts = _at_full_width(texts, layout[: run.start()], run[0])
    if re.search(r"%[-_0]?[YymdejHkIlMF]\s+%[-_0]?[YymdejHkIlMSRT]", layout):
        texts = _kept_apart(texts, layout)
    if re.search("%-?[HIkl]", layout) and not re.search("%-?M", layout):
        texts, layout = texts + " 00", layout + " %M"
    parsed = texts.str.to_datetime(layout, time_unit="us", strict=False, cache=False)
    if parsed.null_count() > texts.null_count() and (hour := re.search("%-?[HkTR]", layout)):
        odd = (parsed.is_null() & texts.is_not_null()).arg_true()
        early = _hour_24_as_0(texts[odd], layout[: hour.start()])
        day_before = early.str.to_datetime(layout, time_unit="us", strict=False, cache=False)
        parsed.scatter(odd, day_before.dt.offset_by("1d"))
    return parsed


def _hour_24_as_0(texts: pl.Series, before: str) -> pl.Series:
    """24:00 is the next day's 00:00. Null for any other text."""
    lead = _SAMPLE.dt.to_string(before).item() if before else ""
    # The numbers before the hour may be shorter than the sample's, but for one that runs into it.
    apart, joined = len(re.findall(r"\d+(?=\D)", lead)), len(lead) - len(lead.rstrip(digits))
    rest = r"\D?00(?:\D?00(?:[.,]0+)?)?(?:$|[^\d:.,].*)"
    parts = texts.str.extract_groups(rf"^((?:\D*\d+\D){{{apart}}}\D*\d{{{joined}}})24({rest})$")
    return parts.struct[0] + "00" + parts.struct[1]


def _at_full_width(texts: pl.Series, before: str, run: str) -> pl.Series:
    """Fields with nothing between them are told apart only by their widths.

    A clock that was kept as a number has lost its leading zeros: as `%H%M`, 105 is 01:05. A date
    that is too short may have lost any, and becomes null.
    """
    earlier = len(re.findall(r"\d+", _SAMPLE.dt.to_string(before).item())) if before else 0
    width = len(_SAMPLE.dt.to_string(run).item())
    parts = texts.str.extract_groups(rf"^((?:\D*\d+\D){{{earlier}}}\D*)(\d+)(.*)$").struct.unnest()
    head, own, tail = parts.get_columns()
    if run.startswith(("%H", "%I")):
        # One that still has a leading zero was no number, and 0105 is not 00:01:05.
        is_text = own.str.contains(r"^0\d") & (own.str.len_bytes() < width - 1)
        own = own.zip_with(is_text.fill_null(False), own.str.zfill(width))
    short = (own.str.len_bytes() < width).fill_null(False)
    return (head + own.set(short, None) + tail).alias(texts.name)


def _kept_apart(texts: pl.Series, layout: str) -> pl.Series:
    """Null for a text with too few numbers: to the parser, `%H %M` also fits 105, as 10:05."""
    always = re.sub(r"%[.\d]*f|%[:#]*z", "", layout)
    count = len(re.findall(r"\d+", _SAMPLE.dt.to_string(always).item()))
    enough = texts.str.contains(rf"^(?:[^0-9]*[0-9]+[^0-9]){{{count - 1}}}[^0-9]*[0-9]")
    return texts if enough.all() else texts.set(~enough.fill_null(True), None)


def check(unit: str | None, layout: str | None) -> None:
    if unit not in (None, *EPOCH_UNITS):
        raise JobError(f"time_unit is one of {', '.join(EPOCH_UNITS)}, not {unit!r}")
    if layout is None:
        return
    if "%Z" in layout:
        raise JobError("a zone's name (%Z) is ambiguous: spell it out, and give --timezone")
    try:
        back = _parsed(_SAMPLE.dt.to_string(layout.replace(".%f", "%.f")), layout).item()
    except pl.exceptions.PolarsError:
        back = None
    if back is None or back.date() != _SAMPLE.item().date():
        raise JobError(f"{layout!r} is no time format with a whole date, as '%d/%m/%Y %H:%M' is")


def joined(parts: Sequence[pl.Series], layout: str | None) -> pl.Series:
    """One column for a time that may be spread over several.

    For a `layout` they are joined by spaces. Otherwise they are a date, or its year, month and
    day; and then a time of day, or its hour, minute and second.
    """
    if len(parts) == 1:
        return parts[0]
    texts = pl.DataFrame({str(i): _part(part) for i, part in enumerate(parts)})
    each = [pl.col(name) for name in texts.columns]
    if layout:
        whole = pl.concat_str(each, separator=" ")
    else:
        padded = [part.str.zfill(2) for part in each]
        date = pl.concat_str(each[0], *[*padded[1:], pl.lit("01")][:2], separator="-")
        whole = (
            pl.when(each[0].str.len_bytes() <= 4)
            .then(date + _time_of_day(padded[3:]))
            .otherwise(each[0] + _time_of_day(padded[1:]))
        )
    return texts.select(whole.alias(",".join(part.name for part in parts))).to_series()


def _part(column: pl.Series) -> pl.Series:
    # pandas keeps a date as its midnight, and whole numbers among missing ones as floats.
    column = column.dt.date() if isinstance(column.dtype, pl.Datetime) else column
    texts = columns.text(column).str.strip_chars().str.strip_suffix(".0")
    return texts.set(pl.Series(columns.is_missing(texts)), None)


def _time_of_day(parts: Sequence[pl.Expr]) -> pl.Expr:
    if not parts:
        return pl.lit("")
    # Seconds with a fraction may still lack their leading zero.
    clock = pl.concat_str(parts, separator=":").str.replace(r":(\d\.)", ":0$1")
    return " " + pl.when(clock.str.contains(":", literal=True)).then(clock).otherwise(clock + ":00")


def instant(option: str, text: str | datetime, timezone: str) -> int:
    """One time that an option gives."""
    given = read(pl.Series(option, [text]), timezone)
    if given.faults:
        raise JobError(f"{option} needs a time such as 2026-01-01T08:00, not {text!r}")
    return int(given.values[0])


def write(name: str, times: Ints, form: str | None, timezone: str) -> pl.Series:
    if form in EPOCH_UNITS:
        return _epoch(times, UNITS[form]).alias(name)
    instants = pl.Series(name, times).cast(pl.Datetime("ns", "UTC"))
    if form and form.startswith("datetime"):
        unit: Any
        _, unit, zone = form.split(" ")
        local = instants.dt.convert_time_zone(zone or timezone).dt.cast_time_unit(unit)
        return local if zone else local.dt.replace_time_zone(None)
    zones, seconds = None, times // SECOND
    if timezone != "UTC":
        walls = instants.dt.convert_time_zone(timezone).dt.replace_time_zone(None).to_physical()
        zones = (walls.to_numpy() - times) // (60 * SECOND)
    parts = iso.DATE | iso.CLOCK | iso.OFFSET | iso.MILLISECONDS
    return iso.texts(seconds, times - seconds * SECOND, parts, zones).alias(name)


def _epoch(times: Ints, unit: int) -> pl.Series:
    whole = times // unit
    if np.array_equal(whole * unit, times):
        return pl.Series(whole)
    digits = len(str(unit)) - 1
    exact = pl.Series(times).cast(pl.Decimal(38, digits)) / unit
    return exact.cast(pl.String).str.strip_chars_end("0").str.strip_suffix(".").cast(columns.JSON)
