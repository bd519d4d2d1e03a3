"""How to read an input."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# What a time is called when it is spread over several columns.
SPREAD_TIME = "time"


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
    is_table: bool = False
    # Of a table: whether a row meets its latest version, whatever the row's time. None if unsaid.
    latest: bool | None = None

    @property
    def time_name(self) -> str | None:
        return SPREAD_TIME if len(self.time) > 1 else next(iter(self.time), None)


@dataclass(frozen=True)
class Reading:
    """What a job asks of a file."""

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
