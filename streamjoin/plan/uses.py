"""The type that an expression needs of each undeclared column, from what stands around it.

`v * 2` needs a number, `v == "on"` text, and `v.dt.hour()` a time. In `when(c).then(v)` nothing
decides, so `v` is carried. No value is looked at.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import polars as pl

from streamjoin.data.columns import MISSING
from streamjoin.data.numbers import NUMBER
from streamjoin.plan.schema import NUMBERS, Field, Schema, Use
from streamjoin.plan.selectors import named
from streamjoin.plan.terms import Term, dtype_name

_NAMING = {"Alias", "KeepName", "RenameAlias"}
_EQUALITIES = {"Eq", "NotEq", "EqValidity", "NotEqValidity", "Boolean.IsIn"}
_ORDERINGS = {"Lt", "LtEq", "Gt", "GtEq", "Boolean.IsBetween"}
_LOGIC = {"And", "Or", "Xor", "Boolean.Not", "Boolean.AllHorizontal", "Boolean.AnyHorizontal"}
# These give one of their arguments as it is.
_CHOICES = {"Ternary", "FillNull", "Coalesce", "MinHorizontal", "MaxHorizontal", "Clip", "Replace"}
# These may pass the limit of 64 bits, where Polars wraps around.
_GROWING = {"Plus", "Minus", "Multiply", "Pow.Generic", "SumHorizontal", "Abs", "Negate"}
WRAPPING = {*_GROWING, "ListExpr.Sum"}
_ARITHMETIC = {
    *_GROWING,
    *("FloorDivide", "Modulus", "Sign", "Round", "RoundSF", "Floor", "Ceil"),
    *("Boolean.IsNan", "Boolean.IsNotNan", "Boolean.IsFinite", "Boolean.IsInfinite"),
    *("TemporalExpr.Duration", "TemporalExpr.DatetimeFunction"),
}
_FRACTIONAL = {"TrueDivide", "Pow.Sqrt", "Pow.Cbrt", "Log", "Log1p", "Exp", "MeanHorizontal"}
_STRUCTURAL = {"Function", "ListExpr", "StructExpr", "StructEval", "AsStruct", "Hash", "RepeatBy"}
_CAST_FROM: Mapping[str | None, Use] = {
    **dict.fromkeys(["String", "Categorical", "Enum", "Binary"], "str"),
    **dict.fromkeys(["Datetime", "Date"], "difference"),
}
_STANDS_FOR: Mapping[Use, pl.DataType] = {
    "number": pl.Int64(),
    "real": pl.Float64(),
    "float": pl.Float64(),
    "str": pl.String(),
    "bool": pl.Boolean(),
    "time": pl.Datetime("ns", "UTC"),
}


class Need(NamedTuple):
    use: Use
    # For a time that meets another, that one's type, whose zone it takes.
    like: pl.DataType | None = None


class Typing:
    """`schema` gives the types that are final. A selector stands for its columns in `selected`."""

    def __init__(self, schema: Schema, selected: Mapping[Term, Sequence[str]] = {}) -> None:
        self._schema, self._selected = schema, selected
        self.dtype = cache(self._dtype)

    def names(self, leaf: Term) -> Sequence[str]:
        return [leaf.detail] if leaf.operation == "Column" else self._selected.get(leaf, ())

    def final(self, name: str) -> pl.DataType | None:
        """A time that is text or a number is still read as a time where its use needs one."""
        field = self._schema[name]
        if field.dtype in (None, pl.Binary, NUMBER, pl.Null):
            return None
        return (
            None if field.time and not (field.dtype and field.dtype.is_temporal()) else field.dtype
        )

    def leaves(self, term: Term, need: Need) -> Iterator[tuple[Term, Need]]:
        """Each column or selector in it, and how it is read, if the whole is needed so."""
        if term.operation in ("Column", "Selector"):
            # So that times which subtract do so in any form.
            timed = need.use == "number" and self._is_time(term)
            yield term, Need("difference") if timed else need
        for argument, own in zip(term.arguments, self._needs(term, need), strict=False):
            yield from self.leaves(argument, own)

    def _probe(self, term: Term, number: pl.DataType, undecided: pl.DataType) -> pl.DataType | None:
        """Its type where undeclared columns hold values of these types. None if Polars refuses."""
        types: dict[str, pl.DataType] = {}
        for leaf, (use, _) in self.leaves(term, Need("any")):
            stand_in = number if use == "number" else _STANDS_FOR.get(use, undecided)
            for name in self.names(leaf):
                if name not in types or use in _STANDS_FOR:
                    types[name] = self.final(name) or stand_in
        try:
            found = pl.LazyFrame(schema=types).select(term.expression).collect_schema().dtypes()
        except pl.exceptions.PolarsError:
            return None
        return next(iter(found), None)

    def _dtype(self, term: Term) -> pl.DataType | None:
        """Its type where numbers are whole. None where the values decide."""
        found = self._probe(term, pl.Int64(), pl.Null())
        return None if found == pl.Null else found

    def varies(self, term: Term) -> bool:
        """Whether the type of its result may depend on the kinds of a row's undeclared values."""
        whole, fraction = pl.Int64(), pl.Float64()
        kinds = (whole, whole), (fraction, fraction), (whole, pl.String())
        return len({self._probe(term, *each) for each in kinds} - {None}) != 1

    def _is_time(self, term: Term) -> bool:
        return term.operation == "Column" and self._schema[term.detail].time is not None

    def _needs(self, term: Term, need: Need) -> list[Need]:
        operation, count = term.operation, len(term.arguments)
        family = operation.partition(".")[0]
        if operation in _NAMING:
            return [need]
        if operation in ("Boolean.IsNull", "Boolean.IsNotNull"):
            return [Need("presence" if term.arguments[0].operation == "Column" else "any")]
        if operation in _FRACTIONAL or family == "Trigonometry":
            return [Need("real")] * count
        if operation in _EQUALITIES | _ORDERINGS | _LOGIC | _CHOICES | _ARITHMETIC:
            each = [self._among(term, need)] * len(_operands(term))
            return [*each, Need("bool")] if operation == "Ternary" else each
        if family in ("StringExpr", "TemporalExpr"):
            first = Need("str" if family == "StringExpr" else "time")
            all_text = operation.endswith(("ConcatHorizontal", "Format"))
            return [first, *[first if all_text else Need("any")] * (count - 1)]
        if operation == "Cast":
            return [Need(_CAST_FROM.get(dtype_name(term.detail), "numeric"))]
        if operation == "ReplaceStrict":
            return [_meeting(self._known(term.arguments[1:2]), "any"), *[Need("any")] * count]
        if operation == "Eval":
            return [Need("any")]
        return [Need("any" if family in _STRUCTURAL else "choice")] * count

    def _known(self, terms: Sequence[Term]) -> list[pl.DataType]:
        found = filter(None, map(self.dtype, terms))
        return [each.inner if isinstance(each, pl.List) else each for each in found]  # type: ignore[misc]

    def _among(self, term: Term, need: Need) -> Need:
        """What arguments that must agree with each other are read as."""
        operation, among = term.operation, _operands(term)
        known = self._known(among)
        fractional = any(each.is_float() for each in known)
        if operation in _LOGIC:
            if any(each.is_integer() for each in known):
                return Need("number")
            return Need("bool" if known or need.use == "bool" else "any")
        if operation in _EQUALITIES | _ORDERINGS:
            timed = any(map(self._is_time, among))
            undecided: Use = "numeric" if operation in _ORDERINGS else "any"
            if pl.Duration in known:
                return Need("time")
            if operation == "Boolean.IsIn" and any(each.is_integer() for each in known):
                return Need("number")
            return _meeting(known, "difference" if timed else undecided)
        if operation in _CHOICES:
            # For whole numbers, Polars would round the bounds of clip(0.5, 1.5).
            if operation == "Clip" and all(each.is_numeric() for each in known):
                return Need("float" if fractional or len(known) < len(among) - 1 else "number")
            if operation == "Replace" and any(each.is_numeric() for each in known):
                return Need("float" if fractional else "choice")
            compares = operation.endswith("Horizontal") and all(each.is_numeric() for each in known)
            # That its result is wanted as text does not make 9 more than 10.
            if need.use in _STANDS_FOR and not (compares and need.use == "str"):
                return need
            if compares:
                return Need("numeric")
            if known and all(each.is_numeric() for each in known):
                return Need("choice")
            return _meeting(known, need.use if operation == "Ternary" else "any")
        if operation in ("Plus", "Minus"):
            if any(each.is_temporal() for each in known) or need.use == "time":
                return Need("time", next((each for each in known if each == pl.Datetime), None))
            if operation == "Plus" and pl.String in known:
                return Need("str")
            if not known and (operation == "Minus" or need.use not in NUMBERS):
                return Need("difference" if operation == "Minus" else "numeric")
        inverts = operation == "Pow.Generic" and str(among[1]).startswith("-")
        return Need("real" if inverts or (fractional and operation in _GROWING) else "number")


def _operands(term: Term) -> Sequence[Term]:
    return term.arguments[:2] if term.operation == "Ternary" else term.arguments


def chosen(term: Term) -> Iterator[Term]:
    """The terms whose value may be the result, as it is."""
    if term.operation in _NAMING | _CHOICES:
        for each in _operands(term):
            yield from chosen(each)
    else:
        yield term


def _meeting(known: Sequence[pl.DataType], otherwise: Use) -> Need:
    for dtype in known:
        if dtype.is_numeric():
            return Need("real")
        if dtype in (pl.String, pl.Categorical, pl.Enum, pl.Boolean):
            return Need("bool" if dtype == pl.Boolean else "str")
        if dtype in (pl.Datetime, pl.Date):
            return Need("time", dtype)
    return Need("any" if known else otherwise)


def reads(term: Term, schema: Schema, use: Use = "carried") -> Iterator[tuple[str, Use]]:
    """The columns that it names, each with a use. Its selectors may pick any column."""
    # It must see the column before digits are given up, or a word that it names is made null.
    earlier: dict[Use, Use] = {"float": "number", "str": "any" if words(term) else "str"}
    for leaf, need in Typing(schema).leaves(term, Need(use)):
        if leaf.operation == "Column":
            yield leaf.detail, earlier.get(need.use, need.use)
        else:
            yield from ((name, "carried") for name in named(leaf))


def words(term: Term) -> set[str]:
    """The words for a missing value that it takes as text, as in `country == "NA"`."""
    compared = (
        each for each in term.walk() if each.operation in {*_EQUALITIES, "Replace", "ReplaceStrict"}
    )
    values = (a.detail for each in compared for a in each.arguments[:2] if a.operation == "Literal")
    listed = [each if isinstance(each, list) else [each] for each in values]
    return {word for word in MISSING if any(word in each for each in listed)}


def copied(term: Term) -> str | None:
    """The column that it is, perhaps under another name."""
    if term.operation == "Alias":
        return copied(term.arguments[0])
    return term.detail if term.operation == "Column" else None


def field_of(term: Term, schema: Schema) -> Field:
    if name := copied(term):
        return schema[name]
    typing = Typing(schema)
    is_open = selects(term) or any(each.shown.is_overload for each in term.walk())
    return Field(None if is_open or typing.varies(term) else typing.dtype(term))


def selects(term: Term) -> bool:
    """Whether only the rows tell which columns it reads or makes."""
    return term.name is None or any(each.operation == "Selector" for each in term.walk())
