"""Selectors, such as `pl.all()`, on messages that differ in their fields.

A batch has a column for each field that any of its messages has. So a row may meet a null where,
with other neighbours, it would meet no column, and its result must be the same in both cases.
"""

import re
from collections.abc import Mapping

import polars as pl

from streamjoin.data.batch import OURS
from streamjoin.data.columns import JSON
from streamjoin.data.numbers import NUMBER
from streamjoin.errors import JobError
from streamjoin.plan import terms
from streamjoin.plan.terms import Term

# What stands in for the columns of a selector that picks none.
ABSENT = f"{OURS}absent"
# Operations that make a value of a null, or to which one more null matters.
_SEES_NULLS = re.compile(r"Null|Validity|Ternary|A(ll|ny)Horizontal|Concat|AsStruct|Replace|Hash")
_SKIPS_NULLS = re.compile(r"(Sum|Mean|Min|Max)Horizontal|Coalesce")


def named(selector: Term) -> list[str]:
    """The columns of one such as `pl.col("a", "b")`, which are null where a row lacks them."""
    listed = selector.detail.get("ByName") if isinstance(selector.detail, dict) else None
    return list(listed["names"]) if listed and listed["strict"] else []


def picked(selector: Term, types: Mapping[str, pl.DataType]) -> list[str]:
    picks = set()
    for stand_in in (JSON(), pl.Float64(), pl.Int64(), pl.String()):
        schema = {name: stand_in if t in (JSON, NUMBER) else t for name, t in types.items()}
        try:
            picks.add(
                tuple(pl.LazyFrame(schema=schema).select(selector.expression).collect_schema())
            )
        except pl.exceptions.PolarsError:
            return []
    if len(picks) > 1:
        raise JobError(f"{selector} picks columns by type, which varies: name them")
    return list(picks.pop())


def with_stand_ins(term: Term, types: Mapping[str, pl.DataType]) -> Term:
    """Give a selector that picks no column one null column, for such as `sum_horizontal`."""
    found = (each for each in term.walk() if each.operation == "Selector")
    empty = [each for each in found if not picked(each, types)]
    if not empty or _spreads(term):
        return term
    absent = terms.filled(pl.col(ABSENT))
    made = terms.rewritten(term, lambda each, own: absent if each in empty else own)
    return term if made is None else terms.parse(made)


def _spreads(term: Term) -> bool:
    """Whether it has a value for each of some columns that only the rows tell."""
    if term.operation == "Selector":
        return not named(term)
    return not _SKIPS_NULLS.fullmatch(term.operation) and any(map(_spreads, term.arguments))


def check(term: Term) -> None:
    """Refuse an expression whose result for a message would depend on the rest of its batch."""
    if any(_SEES_NULLS.search(each.operation) and _spreads(each) for each in term.walk()):
        raise JobError(
            f"{term} would treat a field that a message lacks as null, or leave it out, "
            'by what other messages have: name the columns, as in pl.col("a", "b")'
        )
