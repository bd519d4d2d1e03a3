"""How to read an input."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# What a time is called when it is spread over several columns.
SPREAD_TIME = "time"
Format = Literal["json", "csv", "avro", "protobuf", "connect", "debezium", "senml", "influx-line"]
# From a message to a row as a dict, to several, or to None.
Decode = Callable[[bytes], Any]


@dataclass(frozen=True)
class Source:
    name: str
    key: tuple[str, ...] = ()
    # The column that holds the time, or those that it is spread over.
    time: tuple[str, ...] = ()
    time_unit: str | None = None
    time_format: str | None = None
    columns: Mapping[str, type] = field(default_factory=dict)
    # A JSON field whose array holds the rows.
    readings: str | None = None
    # How its messages are read, if not as JSON: by the name of a format, or by a function.
    format: str | None = field(default=None, repr=False)
    decode: Decode | None = field(default=None, repr=False)
    # How far behind its partition a row may be, in nanoseconds, if not as in the rest of the job.
    lateness: int | None = field(default=None, repr=False, kw_only=True)
    is_table: bool = False
    # Of a table: whether a row meets its latest version, whatever the row's time. None if unsaid.
    latest: bool | None = None
    # What SQL declares: the other columns that hold times; and those that hold objects or arrays,
    # within which anything may be absent.
    other_times: tuple[str, ...] = field(default=(), repr=False)
    nested: tuple[str, ...] = field(default=(), repr=False)

    @property
    def time_name(self) -> str | None:
        return SPREAD_TIME if len(self.time) > 1 else next(iter(self.time), None)


@dataclass(frozen=True)
class Reading:
    """What a job asks of an input's reader."""

    # The columns that it must have, and all that the job names, of this input or another.
    needed: tuple[str, ...] = ()
    named: frozenset[str] = frozenset()
    # The columns that are text whatever they hold.
    texts: frozenset[str] = frozenset()
    # Those whose text, where the format has no types, is an undeclared value.
    undeclared: frozenset[str] = frozenset()
    # If it uses no others: the columns, and paths into them, that it does.
    only: frozenset[str] | None = None
    encoding: str | None = None
    decimal: str | None = None
    format: str | None = None
    decode: Decode | None = None
    # Paths of schemas, which message of a descriptor, and a URL that may hold a password.
    avro_schema: str | None = None
    proto_descriptor: str | None = None
    proto_message: str | None = None
    registry: str | None = field(default=None, repr=False)
    # The columns of the time, and those that are used only as numbers.
    time: tuple[str, ...] = ()
    numbers: frozenset[str] = frozenset()
    # The columns of CSV that has no header, and more words that stand for no value.
    header: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
