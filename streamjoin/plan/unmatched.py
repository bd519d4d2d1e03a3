"""A full join of a stream with tables: the left join, and each table's rows that met nothing.

Every task holds all of a table but only some of the stream. So each tells the first task the ids
of the rows that it has matched, and when the input ends that one emits the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from streamjoin.plan.joins import Join, JoinPlan
from streamjoin.plan.nodes import Node, Placement, Reads
from streamjoin.plan.schema import Demand, Schema
from streamjoin.plan.union import Union

# The column of the ids.
MATCHED_ID = "matched table row"


@dataclass(frozen=True, eq=False)
class MatchedRows(Node):
    """Of an inner join's results: the key and the id of a table's row. All else is null."""

    plan: JoinPlan
    port: int
    kind = "matched_rows"

    @property
    def text(self) -> str:
        return f"of {self.plan.names[self.port]}"

    @property
    def by_content(self) -> bool:
        """Unless a condition tells them apart, a key's rows all match, and the key is their id."""
        return self.plan.where is not None or bool(self.plan.bands)

    def wants_all(self, wanted: Demand) -> bool:
        return wanted.rest or self.by_content

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        return [] if column == MATCHED_ID else [(0, column)]


@dataclass(frozen=True, eq=False)
class Unmatched(Join):
    """Its inputs are `MatchedRows` and that table."""

    by_content: bool = False
    kind = "unmatched"

    @cached_property
    def schema(self) -> Schema:
        return self.inputs[0].schema

    @property
    def needs(self) -> Placement:
        return "first"

    def reads(self, port: int) -> Reads:
        yield from ()

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        return [*(each for each in self.plan.origins(column) if each[0]), (0, column)]

    def demand(self, port: int, wanted: Demand) -> Demand:
        own = Demand(rest=self.by_content) if port else Demand.of([(MATCHED_ID, "carried")])
        return super().demand(port, wanted) | own


def full_join(inputs: tuple[Node, ...], plan: JoinPlan, id: str | None) -> Node:
    inner = Join(inputs, replace(plan, how="inner"))
    parts = [Join(inputs, replace(plan, how="left"), id=id)]
    for port in range(1, len(inputs)):
        matched = MatchedRows((inner,), plan, port)
        names, keys = (plan.names[0], plan.names[port]), (plan.keys[0], plan.keys[port])
        own = replace(plan, names=names, keys=keys, bands={}, where=None)
        parts.append(Unmatched((matched, inputs[port]), own, by_content=matched.by_content))
    return Union(tuple(parts))
