"""An expression made ready for columns of certain types: what to read, and what to check."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import polars as pl

from streamjoin.data.columns import JSON
from streamjoin.data.numbers import NUMBER
from streamjoin.plan import terms, uses
from streamjoin.plan.schema import Schema, Use
from streamjoin.plan.selectors import picked
from streamjoin.plan.terms import Term
from streamjoin.plan.uses import Need, Typing

_X = pl.col("x")
_WIDENS = (pl.Boolean, pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32)


@dataclass(frozen=True, eq=False)
class Program:
    expression: pl.Expr
    outputs: Sequence[str]
    # By its name in the expression: the column, and how it is read. One may be read in two ways.
    inputs: Mapping[str, tuple[str, Need]]
    # Those of them whose type is not final.
    loose: Sequence[str]
    # The undeclared columns that may be its result; whether they pass as JSON text; and whether
    # the result's type depends on their kinds.
    chosen: Sequence[str]
    carries: bool
    varies: bool
    words: frozenset[str]
    guards: "Guards"

    @staticmethod
    def of(term: Term, schema: Schema, use: Use) -> "Program":
        """`schema` has the type of each column that it may read."""
        types = {name: field.dtype or pl.Null() for name, field in schema.fields.items()}
        untyped = {name for name, dtype in types.items() if dtype in (JSON, NUMBER, pl.Null)}
        selectors = [each for each in term.walk() if each.operation == "Selector"]
        typing = Typing(schema, {each: picked(each, types) for each in selectors})
        needs = dict(typing.leaves(term, Need(use)))
        chosen = [name for each in uses.chosen(term) for name in typing.names(each)]
        carries = any(need.use == "carried" for need in needs.values())
        outputs = [term.name] if term.name and not selectors else []
        renames = bool(outputs) and terms.rewritten(term, lambda _, same: same) is not None
        if carries and not (renames and untyped.issuperset(chosen) and _only_columns(term)):
            needs, carries = dict(typing.leaves(term, Need("any"))), False
        inputs, aliases = _inputs(typing, needs, renames=renames)
        rewriter = _Rewriter(typing, aliases, needs)
        return Program(
            rewriter.rewritten(term).alias(outputs[0]) if renames else term.expression,
            outputs,
            inputs,
            [alias for alias, (name, _) in inputs.items() if typing.final(name) is None],
            [name for name in chosen if name in untyped],
            carries,
            any(name in untyped for name, _ in inputs.values())
            and use == "carried"
            and typing.varies(term),
            frozenset(uses.words(term)),
            rewriter.guards(term, untyped) if renames else Guards({}, [], {}),
        )


class Overflow(NamedTuple):
    """Arithmetic that wraps around if its values are whole: as it is, and done in floats."""

    term: Term
    result: pl.Expr
    in_floats: pl.Expr
    reached: pl.Expr


class Guards(NamedTuple):
    # True for a row that fails, by the reason.
    conversions: dict[str, pl.Expr]
    overflows: list[Overflow]
    # By input: true for a row whose result depends on it.
    reached: dict[str, pl.Expr]

    def of(self, inputs: pl.DataFrame) -> dict[str, pl.Expr]:
        """The guards that apply to inputs of these types."""
        found = dict(self.conversions)
        for term, result, in_floats, reached in self.overflows:
            dtype = inputs.clear().select(result).dtypes[0]
            if dtype.is_integer():
                bits = int(str(dtype).lstrip("UInt"))
                why = f"{term} is a whole number of over {bits} bits: multiply by 1.0 first"
                wrapped = (in_floats - result.cast(pl.Float64)).abs() >= 2.0 ** (bits - 1)
                found[why] = found.get(why, False) | (reached & wrapped)
        return found


class _Rewriter:
    """Polars fails a whole batch for one bad value, or wraps it around. Guards find those rows."""

    def __init__(
        self, typing: Typing, aliases: Mapping[Term, str], needs: Mapping[Term, Need]
    ) -> None:
        self._typing, self._aliases, self._needs = typing, aliases, needs

    def rewritten(self, term: Term, floats: Sequence[Term] = ()) -> pl.Expr:
        wide = pl.List(pl.Float64) if term.operation.startswith("ListExpr") else pl.Float64

        def change(each: Term, serialised: Any) -> Any:
            made = self._changed(each, serialised)
            return terms.filled(_X.cast(wide, strict=False), x=made) if each in floats else made

        made = terms.rewritten(term, change)
        assert made is not None
        return made

    def _changed(self, term: Term, serialised: Any) -> Any:
        if term in self._aliases:
            return terms.filled(pl.col(self._aliases[term]))
        if term.operation != "Boolean.IsIn" or not self._typing.varies(term.arguments[0]):
            return terms.lenient(term, serialised)
        # Polars looks for no float among integers, and for no integer among floats.
        listed, (value, members) = (
            self._typing.dtype(term.arguments[1]),
            terms.arguments(serialised),
        )
        inner = listed.inner if isinstance(listed, pl.List) else listed or pl.Null()
        if not inner.is_numeric():
            return serialised
        wide = pl.Float64 if inner.is_float() else pl.Int128
        among = pl.col("y").cast(pl.List(wide) if listed == pl.List else wide)
        found = _X.cast(wide, strict=False).is_in(among, **term.detail)
        found = found if inner.is_float() else found & _X.floor().eq_missing(_X)
        return terms.filled(found, x=value, y=members)

    def guards(self, whole: Term, untyped: Collection[str]) -> Guards:
        guards = Guards({}, [], {})

        def add(guard: dict[str, pl.Expr], name: str, condition: pl.Expr) -> None:
            guard[name] = guard[name] | condition if name in guard else condition

        for term, reached in self._reached(whole, pl.lit(True)):
            roots = term.expression.meta.root_names()
            if term.operation == "Column":
                add(guards.reached, self._aliases.get(term, term.detail), reached)
            elif terms.is_strict(term) and roots and not self._always_converts(term):
                lost = (
                    self.rewritten(term.arguments[0]).is_not_null() & self.rewritten(term).is_null()
                )
                add(guards.conversions, f"a value cannot be converted by {term}", reached & lost)
            elif term.operation in uses.WRAPPING and any(name in untyped for name in roots):
                in_floats = self.rewritten(term, floats=term.arguments)
                guards.overflows.append(Overflow(term, self.rewritten(term), in_floats, reached))
        return guards

    def _always_converts(self, term: Term) -> bool:
        """A guard costs as much as its expression, and many casts have no need of one."""
        if term.operation != "Cast" or self._typing.varies(term.arguments[0]):
            return False
        given, wanted = self._typing.dtype(term.arguments[0]), self._typing.dtype(term)
        widens = given in _WIDENS and wanted in (pl.Int64, pl.Float64)
        return widens or given == wanted == pl.String

    def _is_condition(self, term: Term) -> bool:
        """The same whether or not the source has already converted its columns."""
        read_as = {self._needs[each].use for each in term.walk() if each in self._needs}
        dtype = self._typing.dtype(term)
        return dtype == pl.Boolean if dtype else read_as == {"bool"}

    def _reached(self, term: Term, reached: pl.Expr) -> Iterator[tuple[Term, pl.Expr]]:
        """Each term, and the rows for which it counts: a branch only for those that take it."""
        yield term, reached
        conditions = [reached] * (1 if term.operation == "Eval" else len(term.arguments))
        if term.operation == "Ternary":
            taken = self.rewritten(term.arguments[2]).fill_null(False)
            conditions[:2] = reached & taken, reached & ~taken
        elif term.operation in ("And", "Or") and self._is_condition(term.arguments[0]):
            conditions[1] &= self.rewritten(term.arguments[0]).ne_missing(term.operation == "Or")
        for argument, condition in zip(term.arguments, conditions, strict=False):
            yield from self._reached(argument, condition)


def _only_columns(term: Term) -> bool:
    """Whether its result is a column's value or null."""
    return all(each.operation == "Column" or str(each) == "None" for each in uses.chosen(term))


def _inputs(
    typing: Typing, needs: Mapping[Term, Need], *, renames: bool
) -> tuple[dict[str, tuple[str, Need]], dict[Term, str]]:
    """Each way in which a column is read, by an alias; and the alias that each leaf takes."""
    inputs: dict[str, tuple[str, Need]] = {}
    aliases = {}
    # Where a column cannot be read in two ways, the most particular use counts.
    for leaf, need in sorted(needs.items(), key=lambda each: -get_args(Use).index(each[1].use)):
        for name in typing.names(leaf):
            alias = name
            if (
                renames
                and typing.final(name) is None
                and inputs.get(name, (name, need)) != (name, need)
            ):
                alias = aliases[leaf] = f"{name} as {need.use} {need.like or ''}"
            inputs.setdefault(alias, (name, need))
    return inputs, aliases
