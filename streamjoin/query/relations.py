"""A table in a query: the node that makes its rows, and what SQL calls their columns.

A subquery only changes names, and a computed value is one more hidden column. So rows are reshaped
only at an output or a union, and the plan prunes through any depth of nesting.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeGuard

import polars as pl
from sqlglot import exp

from streamjoin.plan import terms
from streamjoin.plan.nodes import Node, digest
from streamjoin.plan.reshaping import HIDDEN, AssignWindows, Others, Project, Renamed, Retime
from streamjoin.plan.rowwise import WithColumns
from streamjoin.query.dialect import Tree, refuse, spelt
from streamjoin.query.values import Type, Value, field_type
from streamjoin.windows.durations import UNITS
from streamjoin.windows.kinds import Window

MILLISECOND = UNITS["ms"]
_LONGEST_NAME = 40


@dataclass(frozen=True)
class Column:
    name: str
    # What it is called in the rows.
    held_as: str
    type: Type
    table: str | None = None
    declared: exp.DataType | None = None
    # Whether `*` and a bare name find it. If not, it needs its table, as each side of a USING does.
    starred: bool = True


@dataclass(frozen=True)
class Rest:
    """The columns of an input that does not declare them: whichever its rows turn out to have."""

    table: str | None = None
    prefix: str = ""
    but: frozenset[str] = frozenset()


class Clock(NamedTuple):
    """A column is from `low` to `high` after its row's event time."""

    low: int
    high: int


class Bounds(NamedTuple):
    """The columns of a row's time window. Its event time is that window's last instant."""

    start: str
    end: str
    window: Window


class Pending(NamedTuple):
    """Windows to which rows are not assigned yet, since a GROUP BY has no need of that."""

    start: str
    end: str
    last: str
    window: Window
    # Of sessions: the columns of PARTITION BY.
    key: tuple[str, ...]
    tree: Tree

    @property
    def columns(self) -> tuple[str, str, str]:
        return self.start, self.end, self.last


@dataclass(frozen=True)
class Relation:
    node: Node
    columns: tuple[Column | Rest, ...]
    # By their names in the rows: Flink's time attributes.
    clocks: Mapping[str, Clock] = field(default_factory=dict)
    bounds: tuple[Bounds, ...] = ()
    pending: Pending | None = None
    # For a column that a key was copied from, that key's.
    keyed_as: Mapping[str, str] = field(default_factory=dict)
    # If it has the latest row of each key of another relation: that one.
    versions: "Relation | None" = None
    # The columns of that key, or of a PRIMARY KEY: a later row replaces one that has the same.
    primary_key: tuple[str, ...] = ()

    @staticmethod
    def of(node: Node, clocks: Mapping[str, Clock]) -> "Relation":
        fields = node.schema.fields.items()
        named = tuple(Column(name, name, field_type(each)) for name, each in fields)
        return Relation(node, (Rest(),) if node.schema.rest else named, clocks)

    @property
    def is_open(self) -> bool:
        return any(isinstance(each, Rest) for each in self.columns)

    @property
    def tables(self) -> list[str]:
        return list(dict.fromkeys(each.table for each in self.columns if each.table))

    def called(self, table: str | None) -> "Relation":
        return replace(self, columns=tuple(replace(each, table=table) for each in self.columns))

    def then(self, node: Node) -> "Relation":
        return replace(self, node=node)

    def column(self, rest: Rest, name: str) -> Column:
        held_as = rest.prefix + name
        return Column(name, held_as, field_type(self.node.schema[held_as]), rest.table)

    def candidates(self, table: str | None, name: str) -> tuple[list[Column], list[Column]]:
        """The columns that are known to have this name, and those that may exist and have it."""
        known, possible = [], []
        for each in (each for each in self.columns if table in (None, each.table)):
            if isinstance(each, Column):
                known += [each] * (each.name == name and (each.starred or bool(table)))
            elif table or name not in each.but:
                possible.append(self.column(each, name))
        fields = self.node.schema.fields
        return known or [each for each in possible if each.held_as in fields], possible

    def known(self) -> Iterator[Column]:
        for each in self.columns:
            if isinstance(each, Column):
                yield each
            else:
                names = map(Others(each.prefix, each.but).name_of, self.node.schema.fields)
                yield from (self.column(each, name) for name in names if name)

    def spare_name(self, wish: str) -> str:
        """A free name for a hidden column. It is stored, so it depends only on what that is."""
        name = HIDDEN + re.sub(r"[.\s]+", " ", wish.replace(HIDDEN, ""))
        name = name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}…{digest(wish)[:4]}"
        taken = {*self.node.schema.fields, *(self.pending.columns if self.pending else ())}
        while name in taken:
            name += "'"
        return name

    def holding(self, value: Value) -> tuple["Relation", str]:
        """With the value as a column, and that column's name."""
        if value.column is not None:
            return self, value.column
        return self.adding(value.widened, str(terms.parse(value.expression)))

    def adding(self, expression: pl.Expr, wish: str) -> tuple["Relation", str]:
        node, name = self.node, self.spare_name(wish)
        earlier = node
        while _is_ours(earlier):
            for made, term in earlier.made.items():
                alike = made.rstrip("'") == name.rstrip("'")
                if alike and term.arguments[0].expression.meta.eq(expression):
                    return self, made
            earlier = earlier.inputs[0]
        if _is_ours(node) and node.made.keys().isdisjoint(expression.meta.root_names()):
            more = (*node.expressions, expression.alias(name))
            return self.then(replace(node, expressions=more)), name
        return self.then(WithColumns((node,), (expression.alias(name),))), name

    def assigned(self) -> "Relation":
        """With a row for each of its windows, if it has any that are pending."""
        if not (pending := self.pending):
            return self
        if not pending.window.on_grid:
            refuse(
                pending.tree,
                "a session's bounds are known only to its aggregates: GROUP BY its PARTITION BY "
                "columns, window_start and window_end",
            )
        node = AssignWindows((self.node,), pending.window, *pending.columns)
        clocks = {pending.end: AT_END, pending.last: AT_LAST}
        bounds = (Bounds(pending.start, pending.end, pending.window),)
        return replace(self, node=node, clocks=clocks, bounds=bounds, pending=None)

    def clock(self, value: Value, user: str) -> str:
        """The name of a column that must be a time attribute."""
        if value.column in self.clocks:
            return str(value.column)
        named = dict.fromkeys(each.name for each in self.known() if each.held_as in self.clocks)
        remedy = (
            f"here that is {' or '.join(named)}"
            if named
            else "give the input one with --time or WATERMARK FOR, and select it as it is. The "
            "results of a GROUP BY, a rank or a join that is not bounded in time have none"
        )
        refuse(value.tree, f"{user} needs event time, and {spelt(value.tree)} is not: {remedy}")

    def timed_by(self, column: str, *, slack: int = MILLISECOND) -> "Relation":
        """With this time attribute as its rows' event time, or within `slack` of that."""
        low, high = self.clocks[column]
        if low == high and abs(low) <= slack:
            return self
        clocks = {name: Clock(c.low - high, c.high - low) for name, c in self.clocks.items()}
        node = Retime((self.node,), column, max(-low, 0))
        return replace(self, node=node, clocks=clocks | {column: EXACT}, bounds=())

    def projected(self, names: Sequence[str] = ()) -> Project:
        """Its rows with just its columns, under their own names or these."""
        given = iter(names)
        parts = [
            Others(each.prefix, each.but)
            if isinstance(each, Rest)
            else Renamed(next(given, each.name), self.keyed_as.get(each.held_as, each.held_as))
            for each in self.columns
        ]
        return Project((self.node,), tuple(parts))


def _is_ours(node: Node) -> TypeGuard[WithColumns]:
    return type(node) is WithColumns and not node.selects and all(HIDDEN in n for n in node.made)


EXACT = Clock(0, 0)
# Of `window_end`, and of `window_time`, which is a millisecond before it.
AT_END, AT_LAST = Clock(1, 1), Clock(1 - MILLISECOND, 1 - MILLISECOND)
