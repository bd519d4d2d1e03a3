"""The nodes that emit events: `alert`, `presence` and `process`.

They never withdraw an event, and a key's event times never go backwards. So they are not corrected.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from streamjoin.plan import terms, uses
from streamjoin.plan.keyed import Keyed
from streamjoin.plan.nodes import Reads
from streamjoin.plan.schema import Demand, Field, Schema, TimeSpelling
from streamjoin.plan.terms import Term
from streamjoin.windows.durations import spell

STATE = "state"


@dataclass(frozen=True, eq=False)
class Events(Keyed):
    # The name of the column of an event's time.
    time: str
    holds_rows = uses_order = True

    @property
    def form(self) -> str:
        """The rule is left out: after an edit of it, each key keeps its state and timers."""
        return f"by {self.key}"

    def order_width(self, inputs: Sequence[int], ranked: bool) -> int:
        """Events of one time are ordered by their keys' hashes, and then as they were made."""
        return 2 * ranked

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        return []

    def _schema(self, own: dict[str, Field], *, rest: bool) -> Schema:
        before = self.inputs[0].schema
        front = {name: before[name] for name in self.key}
        front[self.time] = Field(time=TimeSpelling(before.epoch_unit))
        return Schema(front | own | front, rest, before.epoch_unit)


@dataclass(frozen=True, eq=False)
class Alert(Events):
    condition: pl.Expr
    clear: pl.Expr | None
    hold: int
    # What a row's own column `state` is called in an event.
    own_state: str
    kind = "alert"

    @cached_property
    def terms(self) -> Sequence[Term]:
        return [terms.parse(each) for each in (self.condition, self.clear) if each is not None]

    @property
    def settings(self) -> str:
        hold = f" for {spell(self.hold)}" if self.hold else ""
        return f"when {self.terms[0]}{hold}" + "".join(f", until {t}" for t in self.terms[1:])

    @cached_property
    def schema(self) -> Schema:
        before = self.inputs[0].schema
        own = {self.own_state if n == STATE else n: each for n, each in before.fields.items()}
        return self._schema({STATE: Field(pl.String())} | own, rest=before.rest)

    def reads(self, port: int) -> Reads:
        for each in self.terms:
            yield from uses.reads(each, self.inputs[0].schema, "bool")

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        if column in (self.time, STATE):
            return []
        return [(0, column), (0, STATE)][:: -1 if column == self.own_state else 2]

    def wants_all(self, wanted: Demand) -> bool:
        return wanted.rest or any(map(uses.selects, self.terms))


@dataclass(frozen=True, eq=False)
class Presence(Events):
    timeout: int
    kind = "presence"

    @property
    def settings(self) -> str:
        return f"timeout {spell(self.timeout)}"

    @cached_property
    def schema(self) -> Schema:
        return self._schema({STATE: Field(pl.String())}, rest=False)

    def wants_all(self, wanted: Demand) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class Process(Events):
    function: Callable[..., Any]
    # A dataclass, whose fields are stored by name.
    state: type
    kind = "process"

    @cached_property
    def schema(self) -> Schema:
        return self._schema({}, rest=True)

    def wants_all(self, wanted: Demand) -> bool:
        return True
