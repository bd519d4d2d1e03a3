"""Expressions that depend on their operands' types, or on the job's time zone.

The types of Parquet and DataFrames are known only when rows come. Until then such an expression
stands in the plan as what it means for undeclared columns, under an alias that names its rule.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from streamjoin.errors import JobError
from streamjoin.plan import terms
from streamjoin.plan.schema import Schema
from streamjoin.plan.terms import RULE, Term
from streamjoin.plan.uses import Typing


class Operand(NamedTuple):
    expression: pl.Expr
    # None where its values decide.
    dtype: pl.DataType | None


class Site(NamedTuple):
    """The expression as it stands, and the operands of its outermost operation."""

    whole: Operand
    operands: Sequence[Operand]
    timezone: str
    # A constant that the rule was given.
    option: Any


Rule = Callable[[Site], pl.Expr]
_RULES: dict[str, Rule] = {}


def overload(rule: Rule) -> Callable[..., pl.Expr]:
    """Gives the function that marks an expression for the rule. Its name is part of the plan."""
    name = rule.__name__.lstrip("_")
    _RULES[name] = rule
    return lambda expression, option=0: expression.alias(f"{RULE}{name} {json.dumps(option)}")


def resolved(term: Term, schema: Schema, timezone: str) -> Term:
    """The expression with each overload's rule applied, for a batch of these types."""
    if not any(each.is_overload for each in term.walk()):
        return term
    made = terms.rewritten(term, partial(_applied, Typing(schema), timezone))
    if made is None:
        raise JobError(f"{term} cannot be fitted to the types of its columns")
    return terms.parse(made)


def _applied(typing: Typing, timezone: str, term: Term, serialised: Any) -> Any:
    def operand(each: Term) -> Operand:
        return Operand(each.expression, None if typing.varies(each) else typing.dtype(each))

    if not term.is_overload:
        return serialised
    name, option = term.detail.removeprefix(RULE).split(" ", 1)
    whole = terms.parse(terms.deserialised(serialised)).arguments[0]
    site = Site(operand(whole), [*map(operand, whole.arguments)], timezone, json.loads(option))
    return terms.filled(_RULES[name](site))
