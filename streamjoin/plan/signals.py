"""Signals: columns that depend on the earlier rows of their key, such as `lag` and `ewma`.

A user's expression holds a signal as a marked term. `lowered` puts a `Signals` node before the
step, and makes the expression read that node's column instead.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import polars as pl

from streamjoin.data.numbers import NUMBER
from streamjoin.errors import JobError
from streamjoin.plan import terms, uses
from streamjoin.plan.keyed import Keyed
from streamjoin.plan.nodes import Node, Reads
from streamjoin.plan.reductions import result_type, spelt
from streamjoin.plan.schema import Demand, Field, Schema, Use
from streamjoin.plan.terms import SIGNAL_MARK, Term
from streamjoin.windows.aggregates import Column, Part, gains, plain_name
from streamjoin.windows.durations import spell

# `previous` is SQL's LAG: as `lag`, but a missing value counts as a row.
Kind = Literal["lag", "previous", "held", "diff", "rate", "ewma", "increase"]
CARRYING = ("lag", "previous", "held")
# The name of a signal's column begins so.
PREFIX = "signal "


@dataclass(frozen=True, eq=False)
class Signal:
    kind: Kind
    column: Column
    # The rows of a lag, the nanoseconds of `per` or a half-life, or a rollover. 0 if it has none.
    amount: float = 0

    def __str__(self) -> str:
        timed = self.kind in ("rate", "ewma")
        amount = f", {spell(int(self.amount)) if timed else self.amount}" if self.amount else ""
        return f"{self.kind}({spelt(self.column).removeprefix('=')}{amount})"

    def expression(self) -> pl.Expr:
        """The marked expression for this signal, named as its column.

        Polars alone cannot evaluate it.
        """
        given = pl.col(self.column) if isinstance(self.column, str) else self.column
        return pl.coalesce(given, pl.col(SIGNAL_MARK + json.dumps([self.kind, self.amount])))

    @property
    def use(self) -> Use:
        if self.kind in CARRYING:
            return "carried"
        return "float" if self.kind == "ewma" else "number"

    def result_type(self, dtype: pl.DataType | None) -> pl.DataType:
        """The result type of a signal that does arithmetic, given its column's."""
        if self.kind in ("rate", "ewma"):
            return pl.Float64()
        if self.kind == "diff" and dtype in (pl.Datetime, pl.Date):
            return pl.Duration(getattr(dtype, "time_unit", "us"))
        if self.kind == "diff" and dtype == pl.UInt64:
            return NUMBER
        return result_type(Part("sum"), dtype)


@dataclass(frozen=True, eq=False)
class Signals(Keyed):
    """Rows in order, each with a column more for each signal."""

    signals: Mapping[str, Signal]
    kind = "signals"
    holds_rows = uses_order = True

    @property
    def settings(self) -> str:
        return ", ".join(map(str, self.signals.values()))

    @property
    def form(self) -> str:
        return f"by {self.key}"

    @property
    def parts(self) -> Sequence[str]:
        return sorted(name.removeprefix(PREFIX) for name in self.signals)

    @cached_property
    def terms(self) -> Sequence[Term]:
        given = (each.column for each in self.signals.values())
        return [terms.parse(each) for each in given if not isinstance(each, str)]

    @cached_property
    def schema(self) -> Schema:
        before, made = self.inputs[0].schema, {}
        for name, signal in self.signals.items():
            column = signal.column
            read = terms.parse(pl.col(column) if isinstance(column, str) else column)
            field = replace(uses.field_of(read, before), is_key=False)
            if signal.kind not in CARRYING:
                follows = field.dtype is None and signal.kind in ("diff", "increase")
                field = Field(None if follows else signal.result_type(field.dtype))
            made[name] = field
        return replace(before, fields={**before.fields, **made})

    def reads(self, port: int) -> Reads:
        yield from ((s.column, s.use) for s in self.signals.values() if isinstance(s.column, str))
        for each in self.terms:
            yield from uses.reads(each, self.inputs[0].schema)

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        return [] if column in self.signals else [(0, column)]


@dataclass(frozen=True, eq=False)
class DropSignals(Node):
    """Drops the columns of signals, once the step that used them is done."""

    kind = "drop_signals"

    @cached_property
    def schema(self) -> Schema:
        before = self.inputs[0].schema
        kept = {name: each for name, each in before.fields.items() if not name.startswith(PREFIX)}
        return replace(before, fields=kept)

    def demand(self, port: int, wanted: Demand) -> Demand:
        return wanted


def lowered(node: Node, expressions: Sequence[object]) -> tuple[Node, list[pl.Expr]]:
    """The node with the signals that the expressions hold, and the expressions on its rows."""
    current = list(expressions)
    # A signal of a signal takes a second round.
    while found := [t for each in current if isinstance(each, pl.Expr) for t in _innermost(each)]:
        signals: dict[str, Signal] = {}
        names = {}
        for term in found:
            signal = _signal(term)
            name = PREFIX + str(signal)
            # An expression's text leaves some of its options out.
            while name in signals and not _same(signals[name].column, signal.column):
                name += "'"
            signals[name], names[term] = signal, name
        node = Signals((node,), signals)
        current = [_reading(each, names) if isinstance(each, pl.Expr) else each for each in current]
    return node, [terms.check(each) for each in current]


def _signal(term: Term) -> Signal:
    given, mark = term.arguments
    if uses.selects(given):
        raise JobError(f"a signal is of one column, and {given} may be several")
    kind, amount = json.loads(mark.detail.removeprefix(SIGNAL_MARK))
    return Signal(kind, plain_name(given.expression) or terms.check(given.expression), amount)


def as_aggregates(given: Mapping[str, Any]) -> dict[str, Any]:
    """`increase` is a signal, and in a window the total of that. All else stays as it is."""
    made = dict(given)
    for name, each in given.items():
        term = terms.parse(each) if isinstance(each, pl.Expr) else None
        if term and _is_signal(term) and (signal := _signal(term)).kind == "increase":
            made[name] = gains(signal.column, signal.amount)
    return made


def _same(one: Column, other: Column) -> bool:
    return isinstance(one, str) or isinstance(other, str) or one.meta.eq(other)


def _is_signal(term: Term) -> bool:
    last = term.arguments[-1].detail if term.operation == "Coalesce" else None
    return isinstance(last, str) and last.startswith(SIGNAL_MARK)


def _innermost(expression: pl.Expr) -> list[Term]:
    if not terms.has_signal(expression):
        return []
    marked = filter(_is_signal, terms.parse(expression).walk())
    return [each for each in marked if not terms.has_signal(each.arguments[0].expression)]


def _reading(expression: pl.Expr, names: Mapping[Term, str]) -> pl.Expr:
    """With each of these signals replaced by its column."""
    if not terms.has_signal(expression):
        return expression

    def column_of(term: Term) -> pl.Expr | None:
        alike = (n for each, n in names.items() if each.expression.meta.eq(term.expression))
        name = next(alike, None) if _is_signal(term) else None
        return None if name is None else pl.col(name)

    def replaced(term: Term, serialised: Any) -> Any:
        return serialised if (column := column_of(term)) is None else terms.filled(column)

    term = inner = terms.parse(expression)
    while inner.operation == "Alias":
        inner = inner.arguments[0]
    if (made := column_of(inner)) is None and (made := terms.rewritten(term, replaced)) is None:
        raise JobError(
            f"{term.name} has both a signal and a Python function: compute the signal in a "
            "with_columns of its own, and use its column"
        )
    return made if term.name in (None, terms.parse(made).name) else made.alias(str(term.name))
