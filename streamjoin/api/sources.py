"""Declaring a job's inputs."""

from dataclasses import dataclass, field

from streamjoin.api.stream import Names, Stream, names
from streamjoin.errors import JobError
from streamjoin.formats import declared, times
from streamjoin.formats.source import Source
from streamjoin.plan.nodes import Node


@dataclass(frozen=True)
class Table:
    """What is known of each key, for `join`."""

    node: Node = field(repr=False)
    name: str
    key: tuple[str, ...]


def _source_node(source: Source) -> Node:
    times.check(source.time_unit, source.time_format)
    key = f"key {', '.join(source.key)}" if source.key else ""
    time = f"time {', '.join(source.time)}" if source.time else ""
    text = ", ".join(filter(None, [source.name, key, time]))
    return Node("table" if source.is_table else "source", text, source=source, key=source.key)


def source(
    name: str,
    *,
    key: Names = None,
    time: Names = None,
    time_unit: str | None = None,
    time_format: str | None = None,
    columns: declared.Schema = {},
    readings: str | None = None,
) -> Stream:
    """An input: the topic of this name, unless the run binds the name to a file or a DataFrame.

    A `time` that is spread over several columns is called `time` in results. `columns` declares
    types, as a dict, a dataclass or a `faust.Record`. `readings` names a field whose array holds
    a message's rows.
    """
    types = declared.types_of(columns)
    made = Source(name, names(key), names(time), time_unit, time_format, types, readings)
    return Stream(_source_node(made), name, made.key, made.time_name)


def table(name: str, *, key: Names, columns: declared.Schema = {}) -> Table:
    """An input that is held whole: a file, or a compacted topic whose updates are followed."""
    if not names(key):
        raise JobError(f"the table {name} needs a key")
    made = Source(name, names(key), columns=declared.types_of(columns), is_table=True)
    return Table(_source_node(made), name, made.key)
