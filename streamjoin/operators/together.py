"""Evaluating several expressions of a step as one, which costs a batch little more than one does.

They become the fields of a struct, so Polars also works out only once what they share. That gives
the same values wherever no column's reading depends on its use.
"""

from collections.abc import Mapping, Sequence

import polars as pl

from streamjoin.data import columns
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.base import Setup
from streamjoin.operators.expressions import Expression
from streamjoin.plan import uses
from streamjoin.plan.terms import Term

_Group = tuple[Sequence[Expression], Expression | None]


class Together:
    def __init__(self, expressions: Sequence[Expression], setup: Setup) -> None:
        self._schema, self._timezone = setup.inputs[0], setup.timezone
        # For each that may join the others: the columns that must have a final type for that.
        self._needs = {e: self._read_by_use(e.term) for e in expressions if _may_join(e.term)}
        self._groups: dict[frozenset[str], _Group] = {}

    def _read_by_use(self, term: Term) -> set[str]:
        read = uses.reads(term, self._schema)
        return {name for name, use in read if not (use == "time" and self._schema[name].time)}

    def _group(self, typed: frozenset[str]) -> _Group:
        typed = frozenset(name for name in typed if not self._schema[name].time)
        members = [each for each, needs in self._needs.items() if needs <= typed]
        if len({each.term.name for each in members}) < max(len(members), 2):
            return members, None
        fields = pl.struct(each.term.expression for each in members).alias("fields")
        return members, Expression(fields, self._schema, self._timezone)

    def evaluate(
        self, rows: pl.DataFrame, times: Mapping[str, Ints]
    ) -> dict[Expression, pl.Series]:
        """The results of as many as it can. None if a row fails: each must then say why."""
        if len(self._needs) < 2 or not len(rows):
            return {}
        typed = frozenset(each.name for each in rows if not columns.is_untyped(each))
        if typed not in self._groups:
            self._groups[typed] = self._group(typed)
        members, whole = self._groups[typed]
        if whole is None:
            return {}
        result, faults = whole.single(rows, times)
        if faults or not isinstance(result.dtype, pl.Struct):
            return {}
        for each in members:
            each.trusted()
        return dict(zip(members, result.struct.unnest(), strict=True))


def _may_join(term: Term) -> bool:
    """Not a copy or a constant, which cost nothing; nor a function of the user's, run only once."""
    is_plain = all(each.serialised is not None for each in term.walk()) and not uses.selects(term)
    return is_plain and uses.copied(term) is None and bool(term.expression.meta.root_names())
