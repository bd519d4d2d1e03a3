"""Nodes without state that change a row's key, time or shape: what relational queries need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import polars as pl

from streamjoin.plan.nodes import Node, Reads
from streamjoin.plan.rowwise import KeyBy, Map
from streamjoin.plan.schema import Demand, Field, Schema, TimeSpelling
from streamjoin.plan.union import Union
from streamjoin.windows.durations import spell
from streamjoin.windows.kinds import Window

# In the name of a column that only one step makes for a later one. `Others` never picks it.
HIDDEN = "§"


class GroupBy(KeyBy):
    """As `KeyBy`, but null and the empty text are keys like any other."""

    kind = "group_by"

    def filtered_through(self, port: int) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class JoinKey(GroupBy):
    """Only the rows whose key has no null; or if `nulls` only the others, which match nothing."""

    nulls: bool = False
    kind = "join_key"

    @property
    def text(self) -> str:
        return super().text + ", where it is null" * self.nulls


class Adding(Node):
    """Keeps its input's columns, and adds some."""

    @property
    def added(self) -> dict[str, Field]:
        raise NotImplementedError

    @cached_property
    def schema(self) -> Schema:
        before = self.inputs[0].schema
        return replace(before, fields={**before.fields, **self.added})

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        made = any(f"{column}.".startswith(f"{name}.") for name in self.added)
        return [] if made else [(0, column)]


@dataclass(frozen=True, eq=False)
class Either(Adding):
    """Copies to `name` whichever of these columns the rows have, which the plan cannot know."""

    name: str
    candidates: tuple[str, ...]
    kind = "either"

    @property
    def text(self) -> str:
        return f"{self.name}={' or '.join(self.candidates)}"

    @property
    def added(self) -> dict[str, Field]:
        return {self.name: Field()}

    def demand(self, port: int, wanted: Demand) -> Demand:
        return super().demand(port, wanted) | Demand.of((c, "carried") for c in self.candidates)


@dataclass(frozen=True, eq=False)
class AssignWindows(Adding):
    """A row for each window that holds it, whose event time is that window's last instant."""

    window: Window
    # The names of its bounds, and of the millisecond before its end.
    start: str
    end: str
    last: str
    kind = "assign_windows"

    @property
    def text(self) -> str:
        return f"{self.window}, as {self.start} and {self.end}"

    @property
    def added(self) -> dict[str, Field]:
        time = Field(time=TimeSpelling(self.inputs[0].schema.epoch_unit))
        return dict.fromkeys([self.start, self.end, self.last], time)


@dataclass(frozen=True, eq=False)
class ShiftTime(Adding):
    """A window's bound, moved by `offset` and written in the stream's form of time."""

    name: str
    column: str
    offset: int
    kind = "shift_time"

    @property
    def text(self) -> str:
        return f"{self.name}={self.column} {'-+'[self.offset > 0]} {spell(abs(self.offset))}"

    @property
    def added(self) -> dict[str, Field]:
        return {self.name: Field(time=self.inputs[0].schema[self.column].time)}

    def reads(self, port: int) -> Reads:
        yield self.column, "carried"


@dataclass(frozen=True, eq=False)
class Retime(Node):
    """Takes event time from a column, plus `offset`. That is at most `lag` before the old one."""

    column: str
    lag: int
    offset: int = 0
    kind = "retime"

    @property
    def text(self) -> str:
        shift = f" + {spell(self.offset)}" if self.offset else ""
        return f"{self.column}{shift}, at most {spell(self.lag)} earlier"

    def reads(self, port: int) -> Reads:
        yield self.column, "carried"


@dataclass(frozen=True, eq=False)
class Unnest(Adding):
    """A row for each member of an array. If `outer`, a row without any stays, with a null."""

    column: str
    name: str
    # The name of the member's place, from 1.
    place: str | None = None
    outer: bool = False
    kind = "unnest"

    @property
    def text(self) -> str:
        return f"{self.column} as {self.name}{', or null' * self.outer}"

    @property
    def added(self) -> dict[str, Field]:
        return {self.name: Field()} | ({self.place: Field(pl.Int64())} if self.place else {})

    def order_width(self, inputs: Sequence[int], ranked: bool) -> int:
        return inputs[0] + 1

    def reads(self, port: int) -> Reads:
        yield self.column, "carried"


@dataclass(frozen=True, eq=False)
class Call(Adding, Map):
    """One more column, from a function of the user's that takes a Series for each argument."""

    function: Callable[..., object]
    arguments: tuple[str, ...]
    name: str
    kind = "call"
    changes_key = False

    @property
    def text(self) -> str:
        return f"{self.name}={super().text}({', '.join(self.arguments)})"

    @property
    def added(self) -> dict[str, Field]:
        return {self.name: Field()}

    def reads(self, port: int) -> Reads:
        return ((name, "carried") for name in self.arguments)

    def wants_all(self, wanted: Demand) -> bool:
        return wanted.rest


@dataclass(frozen=True, eq=False)
class Bypass(Node):
    """Rows of one input of a join, with their columns named as that join's results have them."""

    name: str
    keyed_as: tuple[str, ...]
    kind = "bypass"

    @cached_property
    def key(self) -> tuple[str, ...]:
        return self.keyed_as

    @cached_property
    def schema(self) -> Schema:
        return Schema().keyed(self.key)

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        own = column.removeprefix(f"{self.name}_")
        return [(0, own)] if own != column else []


class WithBypassed(Union):
    """An outer join's results, and the rows that went past it since their key was null."""

    @cached_property
    def schema(self) -> Schema:
        return self.inputs[0].schema


class Renamed(NamedTuple):
    name: str
    column: str


class Others(NamedTuple):
    """The columns whose names begin with `prefix`, without that, less those in `but`."""

    prefix: str = ""
    but: frozenset[str] = frozenset()

    def name_of(self, column: str) -> str | None:
        name = column.removeprefix(self.prefix)
        picked = column.startswith(self.prefix) and name not in self.but
        return name if picked and HIDDEN not in name else None


def numbered_names(names: Sequence[str]) -> list[str]:
    """A name that is repeated gets a number, as in `id`, `id0`, `id1`."""
    taken: dict[str, None] = {}
    for name in names:
        candidates = (name, *(f"{name}{number}" for number in range(len(names))))
        taken[next(each for each in candidates if each not in taken)] = None
    return list(taken)


@dataclass(frozen=True, eq=False)
class Project(Node):
    """Only these columns, in this order. It keeps the key if it keeps all of the key's columns."""

    picks: tuple[Renamed | Others, ...]
    kind = "project"

    @property
    def text(self) -> str:
        def each(part: Renamed | Others) -> str:
            if isinstance(part, Others):
                return f"{part.prefix}*"
            return part.name if part.name == part.column else f"{part.name}={part.column}"

        return ", ".join(map(each, self.picks))

    def picked(self, columns: Sequence[str]) -> dict[str, str]:
        """By its name here, each of its input's columns that it passes on."""
        pairs: list[tuple[str, str]] = []
        for part in self.picks:
            if isinstance(part, Renamed):
                pairs.append(part)
            else:
                pairs += [(name, own) for own in columns if (name := part.name_of(own))]
        names = numbered_names([name for name, _ in pairs])
        return {name: own for name, (_, own) in zip(names, pairs, strict=True)}

    @cached_property
    def _known(self) -> dict[str, str]:
        """Of a repeated name, only the rows tell which column keeps it and which get numbers."""
        return self.picked(list(self.inputs[0].schema.fields))

    @property
    def is_open(self) -> bool:
        return any(isinstance(part, Others) for part in self.picks)

    @cached_property
    def names(self) -> dict[str, str]:
        """What it calls each of its input's known columns."""
        return {own: name for name, own in reversed(self._known.items())}

    @cached_property
    def key(self) -> tuple[str, ...]:
        names, before = self.names, self.inputs[0].key
        return tuple(names[each] for each in before) if names.keys() >= set(before) else ()

    @property
    def changes_key(self) -> bool:
        return len(self.key) != len(self.inputs[0].key)

    @cached_property
    def schema(self) -> Schema:
        before = self.inputs[0].schema
        fields = {name: before[own] for name, own in self._known.items()}
        return Schema(fields, self.is_open, before.epoch_unit).keyed(self.key)

    def reads(self, port: int) -> Reads:
        return ((part.column, "presence") for part in self.picks if isinstance(part, Renamed))

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        return [(0, self._known[column])] if column in self._known else []

    def wants_all(self, wanted: Demand) -> bool:
        return self.is_open

    def demand(self, port: int, wanted: Demand) -> Demand:
        whole = {name for name in self._known if wanted.rest}
        whole |= {name.partition(".")[0] for name in wanted.names if name not in self._known}
        carried = Demand.of((self._known[name], "carried") for name in whole & self._known.keys())
        return super().demand(port, wanted) | carried
