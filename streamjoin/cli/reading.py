"""The options that say where inputs are and how to read them."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import click

import streamjoin as sj
from streamjoin.cli.options import together
from streamjoin.errors import JobError
from streamjoin.locations import Topic, default_name, locate

columns = together(
    click.option("--key", metavar="[NAME=]COLS", multiple=True, help="The key's columns."),
    click.option("--time", metavar="[NAME=]COL", multiple=True, help="The column of event time."),
)

# Each becomes the run option of its name.
forms = together(
    click.option(
        "--time-unit",
        type=click.Choice(["s", "ms", "us", "ns"]),
        help="Of epoch times. Default: by their size.",
    )
)


def named_inputs(given: Iterable[str]) -> list[tuple[str, Path | Topic]]:
    """Each `IN` or `NAME=IN`, with its name."""
    inputs = []
    for text in given:
        named = re.fullmatch(r"([\w.-]+)=(.+)", text)
        if named and not Path(text).exists():
            inputs.append((named[1], locate(named[2])))
        else:
            inputs.append((default_name(locate(text)), locate(text)))
    names = [name for name, _ in inputs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise JobError(f"two inputs are named {twice[0]}: give one another name, as NAME=IN")
    return inputs


def by_input(option: str, values: Sequence[str], names: Collection[str]) -> dict[str, list[str]]:
    """For each input, its columns, from values that are `COLS` or `NAME=COLS`."""
    columns: dict[str | None, list[str]] = {}
    for value in values:
        name, named, rest = value.partition("=")
        if named and name not in names:
            raise JobError(f"{option} {value}: no input is named {name}, only {', '.join(names)}")
        columns.setdefault(name if named else None, []).extend(
            (rest if named else value).split(",")
        )
    return {name: [c.strip() for c in columns.get(name, columns.get(None, []))] for name in names}


def declare(
    inputs: Sequence[str], settings: dict[str, Any], tables: Sequence[str] = ()
) -> tuple[list[Any], dict[str, Path | Topic]]:
    """The streams and tables, and where each is."""
    places = dict(named_inputs([*inputs, *tables]))
    keys = by_input("--key", settings.pop("key"), places)
    times = by_input("--time", settings.pop("time"), places)
    declared = [
        sj.source(name, key=keys[name], time=",".join(times[name]) or None)
        if index < len(inputs)
        else sj.table(name, key=keys[name])
        for index, name in enumerate(places)
    ]
    return declared, places
