"""The text of `streamjoin peek`: rows, each column's type, and a guess at the key and the time."""

import json
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.formats import times
from streamjoin.formats.json import json_rows
from streamjoin.runtime.options import Options, for_input, listed_for
from streamjoin.runtime.sampling import Sample
from streamjoin.runtime.stats import printable

_WIDEST_CELL, _MOST_COLUMNS, _DEEPEST = 32, 100, 3
_METADATA = re.compile(r"_timestamp|_topic|_key(\..+)?|_headers\..+")
_KEY_WORDS = re.compile(r"(?i)(^|[\W_])(id|key|name)$|device|sensor|station|room|site|host|meter")
_TIME_WORDS = re.compile(r"(?i)time|date|stamp|(^|[\W_])(t|ts|at)$")
_LAYOUTS = [
    f"{date}{clock}"
    for date in ("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d/%m/%y", "%m/%d/%y", "%d-%b-%Y")
    for clock in (" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", "")
]
_KINDS = {
    **dict.fromkeys([columns.WHOLE, columns.FRACTION, columns.QUOTED_NUMBER], "number"),
    columns.TEXT: "text",
    columns.BOOLEAN: "bool",
    columns.OBJECT: "object",
    columns.ARRAY: "array",
}
# How line protocol begins; and the columns by which a format shows when it is read as plain JSON.
_POINT = rb"[^\s{]+ [^\s=]+=\S"
_SIGNS = {"debezium": {"op", "after"}, "connect": {"schema", "payload"}, "senml": {"bn"}}


class _Column(NamedTuple):
    values: pl.Series
    type: str

    @property
    def name(self) -> str:
        return self.values.name


def report(found: Sample, count: int, name: str, places: Sequence[str], options: Options) -> str:
    lines = [f"{n:,} could not be read: {printable(why)}" for why, n in found.unreadable.items()]
    if found.example:
        lines.append(
            f"  such as {printable(found.example[:200].decode(errors='backslashreplace'))}"
        )
    if not len(found.rows):
        if re.match(_POINT, found.example):
            lines.append("This looks like influx-line: add --format influx-line")
        return "\n".join(lines or [f"{name} has no rows"])
    listed = [each for column in found.rows for each in _described(column)][:_MOST_COLUMNS]
    shown = [_cells(column.tail(count)) for column in found.rows[:, :_MOST_COLUMNS]]
    kinds = [
        ["column", *(_short(each.name, 60) for each in listed)],
        ["type", *(each.type for each in listed)],
        ["missing", *(f"{columns.is_missing(c.values).mean():.0%}" for c in listed)],
        ["latest", *(_cells(c.values.drop_nulls().tail(1))[-1] if c.type else "" for c in listed)],
    ]
    parts = [lines, _table(shown), [f"In the last {len(found.rows):,} rows:", *_table(kinds)]]
    parts.append(_start(listed, name, places, options))
    return "\n\n".join("\n".join(part) for part in parts if part)


def _short(text: str, most: int = _WIDEST_CELL) -> str:
    text = printable(text[: 2 * most])
    return text if len(text) <= most else text[: most - 1] + "…"


def _cells(column: pl.Series) -> list[str]:
    return [_short(text or "") for text in (column.name, *columns.text(column))]


def _table(cells: Sequence[Sequence[str]]) -> list[str]:
    """Of columns of text. Those that the terminal has no room for are left out."""
    room, padded = shutil.get_terminal_size((10_000, 0)).columns - 2, list[list[str]]()
    for column in cells:
        width = max(map(len, column))
        if (room := room - width - 2) < 0 and padded:
            padded.append(["…"] * len(column))
            break
        padded.append([cell.ljust(width) for cell in column])
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _described(column: pl.Series, depth: int = 0) -> Iterator[_Column]:
    """The column, and the paths into it."""
    tokens = columns.to_json(column)
    found = np.bincount(columns.kinds(tokens, columns.MISSING), minlength=len(columns.KINDS))
    kinds = dict.fromkeys(_KINDS[kind] for kind in np.argsort(-found) if kind and found[kind])
    is_final = not (columns.is_untyped(column) or column.dtype.is_nested())
    own = "text" if column.dtype == pl.String else str(column.dtype).partition("(")[0]
    if _is_time(column) and ("number" not in kinds or _TIME_WORDS.search(column.name)):
        yield _Column(column, "time")
    else:
        yield _Column(column, own if is_final else " or ".join(kinds))
    paths = ["0"] * ("array" in kinds)
    if "object" in kinds or (
        column.name == "_key" and columns.text(column).str.starts_with("{").any()
    ):
        column = columns.text(column).cast(columns.JSON) if column.dtype == pl.String else column
        objects = columns.text(column).filter(columns.text(column).str.starts_with("{"))
        paths += json_rows.decode(*columns.buffers(objects)).names
    for path in paths if depth < _DEEPEST else ():
        yield from _described(
            json_rows.column(column.to_frame(), f"{column.name}.{path}"), depth + 1
        )


def _is_time(column: pl.Series, layout: str | None = None) -> bool:
    present = column.filter(~columns.is_missing(column))
    faults = times.read(present, "UTC", None, layout).faults.values()
    return sum(int(each.sum()) for each in faults) < len(present) / 10


def _time(listed: Sequence[_Column], layout: str | None) -> tuple[list[str], list[str]]:
    """The columns of the time, and the formats that fit them if they need one."""
    by_name = {each.name.lower(): each.values for each in listed}
    own = sorted(listed, key=lambda each: not _TIME_WORDS.search(each.name))
    spread = [["year", "month", "day", "hour", "minute"][:n] for n in (5, 4, 3)] + [
        ["date", "time"]
    ]
    candidates = [[by_name[n] for n in names] for names in spread if by_name.keys() >= {*names}]
    clocks = [c.values for c in own if columns.text(c.values).str.contains(r"^\d\d?:\d\d").any()]
    days = [c.values for c in own if c.type in ("text", "time")]
    candidates += [[day, clock] for clock in clocks[:1] for day in days]
    candidates += [[c.values] for c in own if c.type == "time" and not _METADATA.fullmatch(c.name)]
    candidates += [[c.values] for c in own if c.type == "text"]
    candidates += [[c.values] for c in own if c.type == "time"]
    for parts in candidates:
        names = [each.name for each in parts]
        if _is_time(times.joined(parts, layout), layout):
            return names, []
        whole = times.joined(parts, "%F")
        if columns.text(whole).str.contains(r"^\d\d?[-./]\w+[-./]\d").any() and (
            fitting := [each for each in _LAYOUTS if _is_time(whole, each)]
        ):
            return names, fitting
    return [], []


def _start(
    listed: Sequence[_Column], name: str, places: Sequence[str], options: Options
) -> list[str]:
    given = _given(options, name)
    names = {each.name.removeprefix("payload.") for each in listed} | {c.name for c in listed}
    if "format" not in given and (seems := [f for f, signs in _SIGNS.items() if signs <= names]):
        return [f"This looks like {seems[0]}: add --format {seems[0]}"]
    time, layouts = _time(listed, given.get("time_format"))
    texts = [c for c in listed if c.name not in time and c.type in ("text", "number", "Int64")]
    texts = [c for c in texts if c.name != "_topic" or c.values.n_unique() > 1]
    keys = [c.name for c in texts if _KEY_WORDS.search(c.name) and not _METADATA.fullmatch(c.name)]
    keys = ["n"] if given.get("format") == "senml" else keys
    keys += [c.name for c in texts if c.name.startswith("_key.")]
    keys += [c.name for c in texts if c.type == "text" and c.values.n_unique() <= len(c.values) / 2]
    amounts = [c for c in listed if re.match("number|Float|U?Int|Decimal", c.type)]
    amounts = [c for c in amounts if c.name not in (*keys[:1], *time)]
    amounts = [c for c in amounts if not _METADATA.fullmatch(c.name)]
    # A column that counts up by one numbers the rows, so other columns are suggested first.
    amounts.sort(key=lambda c: bool((np.diff(columns.numbers(c.values)[0]) == 1).all()))
    amounts.sort(key=lambda c: "value" not in c.name.lower())
    given |= {"time_format": layouts[0]} if layouts else {}
    source = {"key": keys[0] if keys else None, "time": time[0] if len(time) == 1 else time}
    source |= {each: given.get(each) for each in ("time_format", "readings", "format")}
    arguments = "".join(
        f", {n}={json.dumps(v, ensure_ascii=False)}" for n, v in source.items() if v
    )
    command = ["streamjoin", "reduce", *map(_without_password, places)]
    for option, value in {"key": _listed(keys[:1]), "time": _listed(time), **given}.items():
        flag = f"--{option.replace('_', '-')}"
        command += [f"{flag}={value}"] if value[:1] == "-" else [flag, value] if value else []
    aggregates = ",".join(["count", *(f"mean:{_listed([c.name])}" for c in amounts[:1])])
    command += ["--window", "1h" if time else "100rows", "--agg", aggregates]
    lines = [
        "Start from:",
        f"  sj.source({json.dumps(name)}{arguments})",
        f"  {shlex.join(command)}",
    ]
    lines += [f"The time also fits {each}: check which is meant" for each in layouts[1:]]
    arrays = (c.name[:-2] for c in listed if c.name.endswith(".0") and c.type == "object")
    lines += [f"For a row for each object in {each}, add --readings {each}" for each in arrays]
    return list(map(printable, lines))


def _given(options: Options, name: str) -> dict[str, str]:
    """The options that the input was read with. A registry's URL may hold a password."""
    plain = ("format", "time_format", "readings", "encoding", "decimal", "avro_schema")
    found: Mapping[str, Any] = {
        **{
            o: for_input(getattr(options, o), name)
            for o in (*plain, "proto_descriptor", "proto_message")
        },
        **{o: _listed(listed_for(getattr(options, o), name)) for o in ("header", "missing")},
        "schema_registry": options.schema_registry and _without_password(options.schema_registry),
    }
    return {option: value for option, value in found.items() if value}


def _without_password(place: str) -> str:
    place = re.sub(r"(://[^:/@]*):.*@", r"\1:PASSWORD@", place)
    return re.sub(r"(?i)([?&][\w.]*(password|secret|token)\w*=)[^&]*", r"\1PASSWORD", place)


def _listed(names: Sequence[str]) -> str:
    return ",".join(
        '"{}"'.format(n.replace('"', '""')) if re.search('[,:="]', n) else n for n in names
    )
