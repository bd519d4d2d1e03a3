"""Working out only once a function of text that several expressions of a step have in common.

Each expression is evaluated on its own, so Polars cannot see what they share. Only what is slow and
cannot fail is moved, and only of columns that are declared: any other's reading depends on its use.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from streamjoin.plan import terms
from streamjoin.plan.nodes import Node, digest
from streamjoin.plan.reshaping import HIDDEN
from streamjoin.plan.rowwise import Filter, WithColumns
from streamjoin.plan.schema import Schema
from streamjoin.plan.terms import Term

_SLOW = ("Split", "Extract", "Contains", "Replace", "Lowercase", "Uppercase", "JsonPathMatch")


def with_common_terms(node: WithColumns, *, with_filter: bool) -> tuple[Node, Node | None]:
    """The step after one that makes hidden columns; and if `with_filter`, the filter between."""
    before = node.inputs[0]
    steps = [before, node] if with_filter else [node]
    rows, each_term = steps[0].inputs[0], [term for step in steps for term in step.terms]
    found = [{terms.exact(t): t for t in _slow(term, rows.schema)} for term in each_term]
    counts = Counter(text for each in found for text in each)
    # What the filter has no use for is better worked out after it.
    common = {t: term for each in found for t, term in each.items() if counts[t] > 1}
    early = {t: term for t, term in common.items() if with_filter and t in found[0]}
    late = {t: term for t, term in common.items() if t not in early}
    made = [_using(term, common) for term in each_term]
    if not common or any(each is None for each in made):
        return node, None
    expressions = [each for each in made if each is not None]
    if early:
        assert isinstance(before, Filter)
        before = replace(before, inputs=(_making(rows, early),), condition=expressions[0])
    own = (
        e.alias(str(t.name)) if t.operation != "Alias" else e
        for t, e in zip(node.terms, expressions[with_filter:], strict=True)
    )
    changed = replace(node, inputs=(_making(before, late),), expressions=tuple(own))
    return changed, before if early else None


def _slow(term: Term, schema: Schema) -> Iterator[Term]:
    if term.operation.removeprefix("StringExpr.") in _SLOW and term.arguments:
        text, *rest = term.arguments
        is_declared = text.operation == "Column" and schema[text.detail].dtype == pl.String
        if is_declared and all(each.operation == "Literal" for each in rest) and _works(term):
            yield term
            return
    for each in term.arguments[:1] if term.operation == "Eval" else term.arguments:
        yield from _slow(each, schema)


def _works(term: Term) -> bool:
    """A wrong pattern is left to be told of where it was written."""
    try:
        pl.DataFrame({term.arguments[0].detail: ["{}"]}).select(term.expression)
    except pl.exceptions.PolarsError:
        return False
    return True


def _name(text: str, term: Term) -> str:
    return f"{HIDDEN}{term.operation.removeprefix('StringExpr.').lower()} {digest(text)[:8]}"


def _making(rows: Node, common: Mapping[str, Term]) -> Node:
    made = tuple(term.expression.alias(_name(text, term)) for text, term in common.items())
    return WithColumns((rows,), made) if made else rows


def _using(whole: Term, common: Mapping[str, Term]) -> pl.Expr | None:
    def change(term: Term, serialised: Any) -> Any:
        if term.operation.startswith("StringExpr.") and (text := terms.exact(term)) in common:
            return terms.filled(pl.col(_name(text, term)))
        return serialised

    return terms.rewritten(whole, change) if common else None
