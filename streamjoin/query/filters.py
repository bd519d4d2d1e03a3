"""WHERE and its like. One that keeps the first rows of a numbering is that step's limit."""

import math
from collections.abc import Sequence
from dataclasses import replace

from sqlglot import exp

from streamjoin.plan.rowwise import Filter
from streamjoin.query import literals, over
from streamjoin.query.dialect import Tree, bare
from streamjoin.query.expressions import Binder, Library
from streamjoin.query.functions import operators
from streamjoin.query.relations import Relation

_MIRRORED: dict[type, type] = {exp.GT: exp.LT, exp.GTE: exp.LTE, exp.EQ: exp.EQ}


def filtered(relation: Relation, conditions: Sequence[Tree], library: Library) -> Relation:
    binder = Binder(relation, library)
    keep(binder, conditions)
    return binder.relation


def keep(binder: Binder, conditions: Sequence[Tree]) -> None:
    """Only the rows that meet all the conditions."""
    left = [each for each in conditions if not _is_limit(binder, each)]
    if made := [binder.condition(each, "a condition") for each in left]:
        node = Filter((binder.relation.node,), operators.balanced(lambda a, b: a & b, made))
        binder.relation = replace(binder.relation, node=node, versions=None)


def _is_limit(binder: Binder, tree: Tree) -> bool:
    """Tell the step that numbers rows of a limit. Returns whether that is all that it says."""
    kind, number, most = type(tree), tree.this, tree.args.get("high") or tree.expression
    if kind in _MIRRORED and bare(number).is_number:
        kind, number, most = _MIRRORED[kind], most, number
    if kind not in (exp.LT, exp.LTE, exp.EQ, exp.Between) or tree.args.get("symmetric"):
        return False
    if not (bare(most).is_number and isinstance(bare(number), exp.Column | exp.Window)):
        return False
    bound, column = literals.number(most), binder.lazy(number).column
    limit = math.ceil(bound) - 1 if kind is exp.LT else math.floor(bound)
    node = over.limited(binder.relation.node, column, limit) if column and limit > 0 else None
    if node:
        versions = binder.relation.versions if limit == 1 else None
        binder.relation = replace(binder.relation, node=node, versions=versions)
    return bool(node) and (kind in (exp.LT, exp.LTE) or (kind is exp.EQ and bound == 1))
