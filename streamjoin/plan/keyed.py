"""The nodes that keep state for each key of one stream: windows, and rows that wait their turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from streamjoin.errors import JobError
from streamjoin.plan import terms, uses
from streamjoin.plan.nodes import Node, Reads
from streamjoin.plan.reductions import Application, Reduction
from streamjoin.plan.schema import Demand, Field, Schema, TimeSpelling
from streamjoin.plan.terms import Term
from streamjoin.windows.aggregates import Aggregate, Column


class Keyed(Node):
    stateful = True

    @property
    def text(self) -> str:
        by = f"by {', '.join(self.key)}" if self.key else ""
        return ", ".join(filter(None, [by, self.settings]))

    @property
    def settings(self) -> str:
        return ""


class DropDuplicates(Keyed):
    kind = "drop_duplicates"
    holds_rows = uses_order = True


@dataclass(frozen=True, eq=False)
class Sort(Keyed):
    """Rows in order, with their event time in nanoseconds as one more column."""

    time_as: str
    kind = "sort"
    holds_rows = uses_order = True


@dataclass(frozen=True, eq=False)
class Windowed(Keyed):
    spec: Reduction | Application

    @property
    def settings(self) -> str:
        return str(self.spec)

    @property
    def uses_order(self) -> bool:
        return self.spec.uses_order

    def order_width(self, inputs: Sequence[int], ranked: bool) -> int:
        return self.spec.order_width(inputs[0], ranked)

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        return []

    def _schema(self, results: dict[str, Field], *, rest: bool) -> Schema:
        before = self.inputs[0].schema
        bounds = dict.fromkeys(
            ["window_start", "window_end"], Field(time=TimeSpelling(before.epoch_unit))
        )
        final = {"final": Field(pl.Boolean())} if self.spec.early else {}
        key = {name: before[name] for name in self.key}
        return Schema(key | bounds | results | final, rest, before.epoch_unit)


def part_of(aggregate: Aggregate) -> str:
    """An aggregate's identity in a stored job: what it computes, whatever its name."""
    used = (column for part in aggregate.parts for column in part.columns)
    texts = dict.fromkeys(c if isinstance(c, str) else str(terms.parse(c)) for c in used)
    return f"{aggregate.name}({', '.join(texts)})"


@dataclass(frozen=True, eq=False)
class Reduce(Windowed):
    spec: Reduction

    @property
    def kind(self) -> str:
        return "rollup" if self.spec.rollup else "reduce"

    @property
    def form(self) -> str:
        finer = f" of {self.inputs[0].form}" if self.spec.rollup else ""
        return f"by {self.key}, {replace(self.spec, aggregates={})}{finer}"

    @property
    def parts(self) -> Sequence[str]:
        return sorted(set(map(part_of, self.spec.aggregates.values())))

    @cached_property
    def terms(self) -> Sequence[Term]:
        read = {id(column): column for column, _ in self.spec.reads}.values()
        return [terms.parse(column) for column in read if not isinstance(column, str)]

    @property
    def rows(self) -> Schema:
        """The rows that it reduces; of a rollup, those that were first reduced."""
        finer = self.inputs[0]
        return finer.rows if self.spec.rollup and isinstance(finer, Reduce) else finer.schema

    @cached_property
    def schema(self) -> Schema:
        def type_of(column: Column) -> pl.DataType | None:
            if isinstance(column, str):
                return self.rows[column].dtype
            return uses.field_of(terms.parse(column), self.rows).dtype

        times, types = self.spec.result_times, self.spec.types(type_of)
        results = {name: Field(dtype, times.get(name)) for name, dtype in types.items()}
        return self._schema(results, rest=self.spec.open)

    def reads(self, port: int) -> Reads:
        yield from ((column, use) for column, use in self.spec.reads if isinstance(column, str))
        for each in self.terms:
            yield from uses.reads(each, self.rows)

    def wants_all(self, wanted: Demand) -> bool:
        return any(map(uses.selects, self.terms))

    def check_nesting(self, timezone: str) -> None:
        if self.spec.rollup and isinstance(finer := self.inputs[0], Reduce):
            inner, outer = finer.spec.window, self.spec.window
            if not inner.grid(timezone).nests_in(outer.grid(timezone)):
                raise JobError(
                    f"{inner} does not nest in {outer} in {timezone}, "
                    "so it cannot be rolled up: reduce the rows themselves"
                )


@dataclass(frozen=True, eq=False)
class Apply(Windowed):
    spec: Application
    kind = "apply"

    @cached_property
    def schema(self) -> Schema:
        return self._schema({}, rest=True)

    def wants_all(self, wanted: Demand) -> bool:
        return True
