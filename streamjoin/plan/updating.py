"""Nodes without a window, whose results update for as long as their input goes on.

- They take rows of any age, and retractions, without a history. So their state has no bound.
- Their results have no event time, and only steps without state, or more of these, may follow.
- In a run that ends, each `holds` its results until then, and retracts none.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import polars as pl

from streamjoin.errors import JobError
from streamjoin.plan.joins import Join, JoinPlan
from streamjoin.plan.keyed import Keyed, Reduce
from streamjoin.plan.nodes import Node, Reads
from streamjoin.plan.reductions import Reduction
from streamjoin.plan.reshaping import Adding
from streamjoin.plan.schema import Demand, Field, Schema
from streamjoin.plan.terms import Term
from streamjoin.windows.aggregates import Aggregate
from streamjoin.windows.kinds import Window

_MERGING = {"count", "sum", "mean", "min", "max", "top", "bottom", "moments", "pairs", "tally"}
_MERGING |= {"first", "last", "arg_min", "arg_max"}

Numbering = Literal["row_number", "rank", "dense_rank"]


@dataclass(frozen=True, eq=False)
class Updating(Node):
    # `corrections.live` sets these: whether the run ends, and whether any input may retract.
    holds: bool = field(default=False, kw_only=True)
    takes_retractions: bool = field(default=False, kw_only=True)
    # And whether a retraction may be of a row that it never had, as another job's may.
    checks_retractions: bool = field(default=False, kw_only=True)
    stateful = holds_rows = True

    @property
    def retracts(self) -> bool:
        """Whether it may retract results even if its inputs only gain rows."""
        return True

    @property
    def keeps(self) -> str:
        """What makes its state grow, in words."""
        raise NotImplementedError

    def order_width(self, inputs: Sequence[int], ranked: bool) -> int:
        return 0


def updates(node: Node) -> bool:
    """Whether a node is downstream of an updating one, so that its rows have no event time."""
    return isinstance(node, Updating) or any(map(updates, node.inputs))


def reduction(rows: Node, window: Window, aggregates: Mapping[str, Aggregate]) -> Reduction:
    times = {name: each.time for name, each in rows.schema.fields.items() if each.time}
    return Reduction(rows.key, window, aggregates, times=times)


def check_total(aggregate: Aggregate) -> None:
    mergeable = all(part.kind in _MERGING for part in aggregate.parts) and not aggregate.inputs
    if not (mergeable or aggregate.name == "distinct"):
        raise JobError(f"{aggregate.name} needs a window")


@dataclass(frozen=True, eq=False)
class Totals(Updating, Keyed):
    """Aggregates of all that each key's rows are. Without any, a row for each key."""

    aggregates: Mapping[str, Aggregate]
    kind = "totals"
    keeps = "a row for each key, and each distinct value that it counts"

    @cached_property
    def as_reduce(self) -> Reduce:
        """The step that reads and computes the same."""
        ever = Window.of("all", "1row")
        return Reduce(self.inputs, reduction(self.inputs[0], ever, self.aggregates))

    @property
    def settings(self) -> str:
        return ", ".join(f"{name}={each}" for name, each in self.aggregates.items())

    @property
    def form(self) -> str:
        return f"by {self.key}, {self.as_reduce.parts}"

    @property
    def retracts(self) -> bool:
        return bool(self.aggregates)

    @property
    def terms(self) -> Sequence[Term]:
        return self.as_reduce.terms

    @property
    def uses_order(self) -> bool:
        return any(part.picks_row for part in self.as_reduce.spec.parts)

    @cached_property
    def schema(self) -> Schema:
        whole = self.as_reduce.schema
        names = (*self.key, *self.as_reduce.spec.columns)
        return Schema({name: whole[name] for name in names}, False, whole.epoch_unit)

    def reads(self, port: int) -> Reads:
        return self.as_reduce.reads(port)

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        return []

    def wants_all(self, wanted: Demand) -> bool:
        return False


class SortKey(NamedTuple):
    column: str
    descending: bool = False
    nulls_first: bool = True

    def __str__(self) -> str:
        nulls = " nulls first" if self.nulls_first else " nulls last"
        return self.column + " descending" * self.descending + nulls


@dataclass(frozen=True, eq=False)
class Ranking(Adding, Keyed):
    """The rows whose place in an order is at most `limit`, with that place as the column `name`."""

    by: tuple[SortKey, ...]
    name: str
    limit: int | None = None
    numbering: Numbering = "row_number"
    # Whether the later of two equal rows comes first.
    latest_first: bool = False
    holds_rows = uses_order = True

    @property
    def settings(self) -> str:
        most = "" if self.limit is None else f" up to {self.limit}"
        return f"{self.numbering}{most} in the order of {', '.join(map(str, self.by))}"

    @property
    def added(self) -> dict[str, Field]:
        return {self.name: Field(pl.Int64())}

    def reads(self, port: int) -> Reads:
        return ((each.column, "carried") for each in self.by)


@dataclass(frozen=True, eq=False)
class Rank(Updating, Ranking):
    """Among all of a key's rows."""

    kind = "rank"

    @property
    def keeps(self) -> str:
        return "each key's first rows, or all of them if they may be retracted"


@dataclass(frozen=True, eq=False)
class RegularJoin(Updating, Join):
    """A join without a bound in time. A row that met nothing is retracted when its match comes."""

    kind = "regular_join"
    keeps = "every row of every input"

    @property
    def retracts(self) -> bool:
        return self.plan.how != "inner"


def regular_join(inputs: tuple[Node, ...], plan: JoinPlan, id: str | None) -> RegularJoin:
    if plan.window.kind != "bounded" or plan.bands or plan.streams < len(inputs):
        raise JobError("an updating join is of streams, and has no window and no band")
    if plan.how != "inner" and len(inputs) > 2:
        raise JobError("an updating outer join has two inputs: chain several")
    return RegularJoin(inputs, replace(plan, time=None), id=id)


@dataclass(frozen=True, eq=False)
class Remember(Updating, Keyed):
    """Keeps the rows that it passes on, so that a retraction has just the columns of its row."""

    # Columns that no two of its rows share. By those it finds a row even after an edit of the job.
    by: tuple[str, ...] = ()
    # Where its rows go. One that went elsewhere is not retracted here.
    place: str = ""
    kind = "remember"
    keeps = "every row that stands"
