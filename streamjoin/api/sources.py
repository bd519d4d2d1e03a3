"""Declaring a job's inputs."""

from dataclasses import dataclass, field, replace

from streamjoin.api.arguments import checked
from streamjoin.api.stream import Names, Stream, names
from streamjoin.errors import JobError, checking
from streamjoin.formats import declared, times
from streamjoin.formats.source import Decode, Format, Source
from streamjoin.plan.nodes import Node, Scan
from streamjoin.windows.durations import Duration, nanoseconds


@dataclass(frozen=True)
class Table:
    """What is known of each key, for `join`."""

    node: Node = field(repr=False)
    name: str

    @property
    def key(self) -> tuple[str, ...]:
        return self.node.key


@checked
def source(
    name: str,
    *,
    key: Names = None,
    time: Names = None,
    time_unit: times.Unit | None = None,
    time_format: str | None = None,
    columns: declared.Schema = {},
    readings: str | None = None,
    format: Format | None = None,
    decode: Decode | None = None,
    lateness: Duration | None = None,
) -> Stream:
    """An input: the topic of this name, unless the run binds the name to a file or a DataFrame.

    A `time` that is spread over several columns is called `time` in results. `columns` declares
    types, as a dict, a dataclass or a `faust.Record`. `readings` names a field whose array holds
    a message's rows. `format` says how messages are read, or `decode` makes a message's rows.
    `lateness` stands in for the job's, and each step then waits only for the inputs it depends on.
    """
    times.check(time_unit, time_format)
    types = declared.types_of(columns)
    made = Source(
        name, names(key), names(time), time_unit, time_format, types, readings, format, decode
    )
    if lateness is not None:
        with checking():
            made = replace(made, lateness=nanoseconds(lateness, "lateness"))
    return Stream(Scan((), made), name, made.time_name)


@checked
def table(
    name: str,
    *,
    key: Names,
    columns: declared.Schema = {},
    time: Names = None,
    latest: bool | None = None,
    format: Format | None = None,
    decode: Decode | None = None,
) -> Table:
    """An input that is held whole: a file, or a compacted topic whose updates are followed.

    A row meets the version that was in force at its event time. A version dates from its column
    `time`, or else from its Kafka timestamp. With `latest`, a row meets the last that was read.
    """
    if latest and time:
        raise JobError(f"the table {name} follows its time, or is the latest: give one")
    if not names(key):
        raise JobError(f"the table {name} needs a key")
    types = declared.types_of(columns)
    made = Source(name, names(key), names(time), columns=types, is_table=True, latest=latest)
    return Table(Scan((), replace(made, format=format, decode=decode)), name)
