"""The options that say where inputs are and how to read them."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import click

import streamjoin as sj
from streamjoin.cli.options import together
from streamjoin.connectors.locations import default_name
from streamjoin.errors import JobError
from streamjoin.formats.names import listed, split, unquoted

columns = together(
    click.option("--key", metavar="[NAME=]COLS", multiple=True, help="The key's columns."),
    click.option(
        "--time", metavar="[NAME=]COLS", multiple=True, help="Event time, in one column or several."
    ),
)


def _by_name(_: click.Context, __: click.Parameter, given: Sequence[str]) -> Any:
    """Values that are `VALUE` or `NAME=VALUE`, as the run options take them."""
    named = (re.fullmatch(r"(?:([\w.-]+)=)?(.*)", text, re.DOTALL) for text in given)
    return {each[1] or "": each[2] for each in named if each} or None


def _joined_by_name(context: click.Context, option: click.Parameter, given: Sequence[str]) -> Any:
    """The same for lists, which add up if the option is repeated."""
    lists: dict[str, list[str]] = {}
    for name, text in (
        pair for each in given for pair in _by_name(context, option, [each]).items()
    ):
        lists.setdefault(name, []).extend(listed(text))
    return lists or None


def _per_input(name: str, metavar: str, text: str, read: Any = _by_name) -> Callable[[Any], Any]:
    return click.option(name, metavar=f"[NAME=]{metavar}", multiple=True, callback=read, help=text)


def _types(_: click.Context, __: click.Parameter, given: Sequence[str]) -> Any:
    """By an input's name, or "" for all, the types in values that are `[NAME=]COL:TYPE,...`."""
    kinds = {kind.__name__: kind for kind in (float, int, str, bool)}
    types: dict[str, dict[str, type]] = {}
    for text in given:
        ((name, declared),) = _by_name(_, __, [text]).items()
        for column, _colon, kind in (each.strip().rpartition(":") for each in split(declared, ",")):
            if not column or kind not in kinds:
                raise JobError(
                    f"--columns takes NAME:TYPE,... with {', '.join(kinds)}, not {text!r}"
                )
            types.setdefault(name, {})[unquoted(column)] = kinds[kind]
    return types


# Each becomes the run option of its name.
file_forms = together(
    click.option(
        "--time-unit",
        type=click.Choice(["s", "ms", "us", "ns"]),
        help="The unit of epoch times. Default: by their size.",
    ),
    _per_input("--time-format", "FORMAT", "Such as '%d/%m/%Y %H:%M'. Default: ISO 8601 or epoch."),
    _per_input(
        "--format",
        "FORMAT",
        "json, csv, avro, protobuf, connect, debezium, senml or influx-line. Default: by a file's "
        "name; for messages JSON, or their schema's.",
    ),
    _per_input("--readings", "FIELD", "The JSON field whose array holds a message's rows."),
    click.option(
        "--columns",
        metavar="[NAME=]COL:TYPE,...",
        multiple=True,
        callback=_types,
        help="Declare columns float, int, str or bool. Default: by their use.",
    ),
    _per_input(
        "--encoding", "CODEC", "The encoding of text files, such as cp1252. Default: UTF-8."
    ),
    _per_input("--header", "COLS", "The columns of CSV that has no header.", _joined_by_name),
    _per_input(
        "--missing",
        "WORDS",
        "Further words for no value, as in --missing=-7999,n/a.",
        _joined_by_name,
    ),
    _per_input("--decimal", "MARK", "The decimal mark in CSV: point, comma or either."),
)
input_forms = together(
    file_forms,
    click.option(
        "--schema-registry",
        metavar="URL",
        help="For Avro and Protobuf. Default: $STREAMJOIN_SCHEMA_REGISTRY.",
    ),
    _per_input("--avro-schema", "FILE", "The schema of Avro messages, without a registry."),
    _per_input("--proto-descriptor", "FILE", "Protobuf descriptors, as `protoc -o` writes them."),
    _per_input("--proto-message", "TYPE", "The message type, if the descriptors have several."),
)
forms = together(
    input_forms,
    click.option(
        "--output-format",
        type=click.Choice(["json", "avro"]),
        help="The format of results on topics. Default: json.",
    ),
    click.option("--output-schema", metavar="FILE", help="Write Avro of this schema."),
)


def _named(text: str) -> tuple[str | None, str]:
    named = re.fullmatch(r"([\w.-]+)=(.+)", text)
    return (named[1], named[2]) if named and not Path(text).exists() else (None, text)


def named_inputs(given: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Each `IN` or `NAME=IN`, with its name. Files that are given one NAME are one input."""
    inputs: dict[str, list[str]] = {}
    unnamed = set()
    for name, text in map(_named, given):
        called = name or default_name(text)
        if called in unnamed or (called in inputs and not name):
            raise JobError(f"two inputs are named {called}: give one another name, as NAME=IN")
        unnamed |= set() if name else {called}
        inputs.setdefault(called, []).append(text)
    return list(inputs.items())


def as_one(given: Sequence[str]) -> list[str]:
    """For a command of one input: its files, which a shell may have listed, under one name."""
    if len(given) == 1:
        return list(given)
    name = _named(given[0])[0] or "input"
    return [f"{name}={_named(text)[1]}" for text in given]


def by_input(option: str, values: Sequence[str], names: Collection[str]) -> dict[str, list[str]]:
    """For each input, its columns, from values that are `COLS` or `NAME=COLS`."""
    columns: dict[str | None, list[str]] = {}
    for value in values:
        name, *named = split(value, "=", 1)
        if named and name not in names:
            raise JobError(f"{option} {value}: no input is named {name}, only {', '.join(names)}")
        columns.setdefault(name if named else None, []).extend(listed(named[0] if named else value))
    return {name: columns.get(name, columns.get(None, [])) for name in names}


def declare(
    inputs: Sequence[str], settings: dict[str, Any], tables: Sequence[str] = ()
) -> tuple[list[Any], dict[str, list[str]]]:
    """The streams and tables that the arguments declare, and the places of each."""
    streams, looked_up = dict(named_inputs(inputs)), dict(named_inputs(tables))
    if twice := streams.keys() & looked_up.keys():
        raise JobError(f"two inputs are named {twice.pop()}: give one another name, as NAME=IN")
    places = streams | looked_up
    keys = by_input("--key", settings.pop("key"), places)
    given, latest = settings.pop("time"), settings.pop("table_latest", None)
    times = by_input("--time", given, places)
    # A table gets a time column only from `--time NAME=COL`, not from a plain `--time COL`.
    dated = {each.partition("=")[0] for each in given if "=" in each}
    declared = [
        sj.source(name, key=keys[name], time=times[name])
        if name in streams
        else sj.table(
            name, key=keys[name], time=times[name] if name in dated else None, latest=latest
        )
        for name in places
    ]
    return declared, places
