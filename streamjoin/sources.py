"""Declaring a job's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from streamjoin.errors import JobError
from streamjoin.formats.source import Source
from streamjoin.formats.times import EPOCH_UNITS
from streamjoin.plan import Node
from streamjoin.stream import Names, Stream, names


@dataclass(frozen=True)
class Table:
    """What is known of each key, for `join`."""

    node: Node = field(repr=False)
    name: str
    key: tuple[str, ...]


def _source_node(source: Source) -> Node:
    if source.time_unit not in (None, *EPOCH_UNITS):
        raise JobError(f"time_unit is one of {', '.join(EPOCH_UNITS)}, not {source.time_unit!r}")
    for column, kind in source.columns.items():
        if kind not in (float, int, str, bool):
            raise JobError(
                f"a column is declared float, int, str or bool, and {column} is {kind!r}"
            )
    key = f"key {', '.join(source.key)}" if source.key else ""
    text = ", ".join(filter(None, [source.name, key, source.time and f"time {source.time}"]))
    return Node("table" if source.is_table else "source", text, source=source, key=source.key)


def source(
    name: str,
    *,
    key: Names = None,
    time: str | None = None,
    time_unit: str | None = None,
    columns: Mapping[str, type] = {},
) -> Stream:
    """An input: the topic of this name, unless the run binds the name to a file or a DataFrame."""
    return Stream(
        _source_node(Source(name, names(key), time, time_unit, columns)), name, names(key), time
    )


def table(name: str, *, key: Names, columns: Mapping[str, type] = {}) -> Table:
    """An input that is held whole: a file, or a compacted topic whose updates are followed."""
    if not names(key):
        raise JobError(f"the table {name} needs a key")
    return Table(
        _source_node(Source(name, names(key), None, None, columns, True)), name, names(key)
    )
