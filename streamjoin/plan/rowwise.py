"""The nodes that work on each row on its own, and keep nothing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import polars as pl

from streamjoin.plan import terms, uses
from streamjoin.plan.nodes import Node, Reads
from streamjoin.plan.schema import Demand, Field, Schema
from streamjoin.plan.terms import Term


@dataclass(frozen=True, eq=False)
class Filter(Node):
    condition: pl.Expr
    kind = "filter"

    @property
    def text(self) -> str:
        return str(self.terms[0])

    @cached_property
    def terms(self) -> Sequence[Term]:
        return [terms.parse(self.condition)]

    def reads(self, port: int) -> Reads:
        return uses.reads(self.terms[0], self.inputs[0].schema, "bool")

    def wants_all(self, wanted: Demand) -> bool:
        return wanted.rest or uses.selects(self.terms[0])

    def filtered_through(self, port: int) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Prefilter(Node):
    """Drops, before a join, the rows that a filter after it would drop every result of.

    It rejects nothing: a row on which the condition fails is left for that filter to judge.
    """

    condition: pl.Expr
    # For each column that the condition names, its name here.
    columns: Mapping[str, str]
    kind = "prefilter"

    @property
    def text(self) -> str:
        return str(terms.parse(self.condition))

    @cached_property
    def renamed(self) -> Schema:
        """The input's columns as the condition names them."""
        return Schema({name: self.schema[own] for name, own in self.columns.items()})

    def reads(self, port: int) -> Reads:
        for name, use in uses.reads(terms.parse(self.condition), self.renamed, "bool"):
            yield self.columns[name], use

    def filtered_through(self, port: int) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class KeyBy(Node):
    columns: tuple[str, ...]
    kind = "key_by"
    changes_key = True

    @property
    def text(self) -> str:
        return ", ".join(self.columns)

    @cached_property
    def key(self) -> tuple[str, ...]:
        return self.columns

    @cached_property
    def schema(self) -> Schema:
        return self.inputs[0].schema.keyed(self.columns)

    def reads(self, port: int) -> Reads:
        for name in self.columns:
            yield name, "key"


@dataclass(frozen=True, eq=False)
class WithColumns(Node):
    expressions: tuple[pl.Expr, ...]
    kind = "with_columns"

    @property
    def text(self) -> str:
        return ", ".join(map(str, self.terms))

    @cached_property
    def terms(self) -> Sequence[Term]:
        return [terms.parse(each) for each in self.expressions]

    @cached_property
    def made(self) -> Mapping[str, Term]:
        """The columns that it makes, but for those of selectors, which only the rows tell."""
        return {each.name: each for each in self.terms if each.name and not uses.selects(each)}

    @property
    def selects(self) -> bool:
        return any(map(uses.selects, self.terms))

    @property
    def changes_key(self) -> bool:
        remade = (name for name, term in self.made.items() if term.operation != "Column")
        roots = {*self.key, *(name.partition(".")[0] for name in self.key)}
        return self.selects or bool(roots.intersection(remade))

    @cached_property
    def schema(self) -> Schema:
        before = self.inputs[0].schema
        # A selector may replace any column, with one of any type.
        kept = {n: Field(time=f.time) if self.selects else f for n, f in self._kept().items()}
        made = {name: uses.field_of(term, before) for name, term in self.made.items()}
        return Schema(kept | made, self._keeps_rest(), before.epoch_unit).keyed(self.key)

    def _kept(self) -> Mapping[str, Field]:
        return self.inputs[0].schema.fields

    def _keeps_rest(self) -> bool:
        return self.inputs[0].schema.rest or self.selects

    def reads(self, port: int) -> Reads:
        for each in self.terms:
            yield from uses.reads(each, self.inputs[0].schema)

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        remade = self.selects or any(f"{column}.".startswith(f"{name}.") for name in self.made)
        return [] if remade else [(0, column)]

    def wants_all(self, wanted: Demand) -> bool:
        return wanted.rest or self.selects

    def demand(self, port: int, wanted: Demand) -> Demand:
        copies = {name: column for name, term in self.made.items() if (column := uses.copied(term))}
        computed = (term for name, term in self.made.items() if name not in copies)
        read = [each for term in computed for each in uses.reads(term, self.inputs[0].schema)]
        read += [(name, "key") for name in self.key]
        # A column that is only copied is needed as its copy is.
        read += [(name, "presence") for name in copies.values()]
        read += [(copies[name], use) for name, use in wanted.uses if name in copies]
        read += [(name, use) for name, use in wanted.uses if self.origins(name)]
        for name in self.made:
            inside = any(each.startswith(f"{name}.") for each in wanted.names)
            if inside or (wanted.rest and name in copies):
                read.append((copies.get(name, name), "carried"))
            # Or a path into the column that this replaces would be taken out, and outlive it.
            read += [(name, "carried")] * inside
        return Demand.of(read, rest=self.wants_all(wanted))

    def filtered_through(self, port: int) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Select(WithColumns):
    """Only its own columns, and the key."""

    kind = "select"

    def _kept(self) -> Mapping[str, Field]:
        before = self.inputs[0].schema
        return before.fields if self.selects else {name: before[name] for name in self.key}

    def _keeps_rest(self) -> bool:
        return self.selects

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        kept = column in self.made and self.made[column].operation == "Column"
        return [(0, column)] if kept else []

    def wants_all(self, wanted: Demand) -> bool:
        return self.selects


@dataclass(frozen=True, eq=False)
class Map(Node):
    """A function of the user's, which may read any column and return any."""

    function: Callable[..., Any]
    changes_key = True

    @property
    def text(self) -> str:
        return getattr(self.function, "__name__", "a function")

    @cached_property
    def schema(self) -> Schema:
        before = self.inputs[0].schema
        times = {
            name: Field(time=field.time) for name, field in before.fields.items() if field.time
        }
        return replace(before, fields=times, rest=True).keyed(self.key)

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        return []

    def wants_all(self, wanted: Demand) -> bool:
        return True


class MapRows(Map):
    kind = "map_rows"


class MapBatches(Map):
    kind = "map_batches"


def event_time_column(node: Node) -> str | None:
    """The column that its rows' event time was read from, if they still have both unchanged."""
    if source := node.source:
        return source.time[0] if len(source.time) == 1 and not source.is_table else None
    if not isinstance(node, Filter | Prefilter | KeyBy | WithColumns):
        return None
    name = event_time_column(node.inputs[0])
    return name if name and list(node.origins(name)) == [(0, name)] else None
