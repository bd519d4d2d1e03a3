"""The command that runs a query."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import streamjoin as sj
from streamjoin.cli import options, reading
from streamjoin.cli.execute import execute
from streamjoin.connectors.locations import job_name
from streamjoin.connectors.urls import plain_name
from streamjoin.errors import JobError


def _text(given: str) -> str:
    if not re.fullmatch(r"[^\n']*\.sql", given) or re.match(r"(?i)\s*(select|with)\s", given):
        return given
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise JobError(
            f"cannot read {given}: {getattr(error, 'strerror', 'it is not UTF-8')}"
        ) from None


def _places(given: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Values that are `NAME=OUT`, or for a single output just `OUT`."""
    if len(given) == len(names) == 1 and given[0].partition("=")[0] not in names:
        return {names[0]: given[0]}
    return options.pairs("--output", given, f"NAME=OUT for each of {', '.join(names)}")


def _without_lateness(made: dict[str, "sj.Stream"], names: set[str]) -> dict[str, "sj.Stream"]:
    """Drop these inputs' WATERMARK delays, so that --lateness holds. The name "" means all."""
    from streamjoin.plan.nodes import Node, Scan
    from streamjoin.plan.optimiser import rebuilt

    def changed(_: Node, node: Node) -> Node:
        is_named = node.source and not names.isdisjoint(["", node.source.name])
        return Scan((), replace(node.source, lateness=None)) if node.source and is_named else node

    ends = rebuilt(sj.Job("job", made).plan, changed).outputs
    return {name: replace(each, node=ends[name]) for name, each in made.items()}


@click.command(cls=options.ListsValues)
@click.argument("query", metavar="QUERY|FILE.sql")
@click.option(
    "--input", "inputs", metavar="NAME=IN", multiple=True, help="Where the table NAME is read from."
)
@click.option(
    "--time",
    metavar="[NAME=]COLS",
    multiple=True,
    help="Event time, for tables that declare no WATERMARK.",
)
@click.option(
    "-o",
    "--output",
    "outputs",
    metavar="[NAME=]OUT",
    multiple=True,
    help="Where results go. Default: standard output.",
)
@click.option(
    "--brokers",
    metavar="HOST:PORT,...",
    help="The Kafka whose topics are the tables without an --input.",
)
@reading.forms
@options.running
def sql(
    query: str,
    inputs: Sequence[str],
    time: Sequence[str],
    outputs: Sequence[str],
    brokers: str | None,
    **settings: Any,
) -> None:
    """Run a query, or a script, in Flink's dialect of SQL.

    \b
    Examples:
      streamjoin sql "SELECT room, MAX(value) AS high FROM t GROUP BY room" --input t=t.jsonl
      streamjoin sql hourly.sql --input readings=readings.csv --time ts -o hourly.parquet
      streamjoin sql hourly.sql --input readings=kafka://localhost:9092/readings --time ts \\
          -o kafka://localhost:9092/hourly
    """
    from streamjoin.query.dialect import located
    from streamjoin.query.script import table_names

    text, places = _text(query), dict(reading.named_inputs(inputs))
    names = dict.fromkeys([*places, *(table_names(text) if brokers else ())])
    times, types = reading.by_input("--time", time, names), settings["columns"]
    streams = {
        name: sj.source(name, time=times[name], columns=types.get("", {}) | types.get(name, {}))
        for name in names
    }
    made = sj.sql_outputs(text, functions={}, **streams)
    written = _places(outputs, list(made))
    if overridden := {each.rpartition("=")[0] for each in settings["lateness"]}:
        made = _without_lateness(made, overridden)
    job = sj.Job(job_name(written.values()) if written else plain_name(next(iter(made))), made)
    read = {node.source.name for node in job.plan.names if node.source}
    with located(text):
        own = {name: place for name, place in places.items() if name in read}
        execute(job, settings, brokers=brokers, inputs=own, outputs=written)
