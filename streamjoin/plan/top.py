"""The best few whole rows of each key in each time window."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from streamjoin.plan import terms, uses
from streamjoin.plan.keyed import Keyed
from streamjoin.plan.nodes import Reads
from streamjoin.plan.reductions import spelt
from streamjoin.plan.schema import Demand, Field, Schema, TimeSpelling
from streamjoin.plan.terms import Term
from streamjoin.windows.aggregates import Column
from streamjoin.windows.kinds import Window

OWN_COLUMNS = ("window_start", "window_end", "rank")


@dataclass(frozen=True, eq=False)
class Top(Keyed):
    """The highest by each of `by` in turn, and the earliest of equals. A row needs all of them."""

    n: int
    by: tuple[Column, ...]
    # Its windows do not overlap.
    window: Window
    # What a row's columns are called whose names are among `OWN_COLUMNS`. The others are dropped.
    renamed: Mapping[str, str]
    # The places in `by` at which the lowest is best.
    lowest: tuple[int, ...] = ()
    kind = "top"
    holds_rows = uses_order = True

    @property
    def settings(self) -> str:
        by = (spelt(c).lstrip("=") + " lowest" * (i in self.lowest) for i, c in enumerate(self.by))
        return f"{self.n} by {', '.join(by)}, {self.window}"

    @cached_property
    def terms(self) -> Sequence[Term]:
        return [terms.parse(each) for each in self.by if not isinstance(each, str)]

    @cached_property
    def schema(self) -> Schema:
        before = self.inputs[0].schema
        bound = Field(time=TimeSpelling(before.epoch_unit))
        own = dict(zip(OWN_COLUMNS, [bound, bound, Field(pl.Int64())], strict=True))
        rows = {self.renamed.get(name, name): each for name, each in before.fields.items()}
        return Schema(own | rows | own, before.rest, before.epoch_unit)

    def order_width(self, inputs: Sequence[int], ranked: bool) -> int:
        """The rank, and then the row's own time and order."""
        return (2 + inputs[0]) * ranked

    def reads(self, port: int) -> Reads:
        schema = self.inputs[0].schema
        for name in (each for each in self.by if isinstance(each, str)):
            yield name, "carried" if schema[name].time else "number"
        for each in self.terms:
            yield from uses.reads(each, schema)

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        if column in OWN_COLUMNS:
            return []
        return [*((0, old) for old, new in self.renamed.items() if new == column), (0, column)]

    def wants_all(self, wanted: Demand) -> bool:
        return wanted.rest or any(map(uses.selects, self.terms))
