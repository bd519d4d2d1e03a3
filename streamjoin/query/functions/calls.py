"""Lowering a call of one of SQL's functions, once its arguments are checked."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import polars as pl
from sqlglot import exp

from streamjoin.query import literals, names
from streamjoin.query.dialect import Tree, nearest, refuse, spelt
from streamjoin.query.functions import numbers, operators, texts, times
from streamjoin.query.functions.base import Function, Parameter, if_all
from streamjoin.query.values import Type, Value

Bind = Callable[[Tree], Value]
_FUNCTIONS = numbers.FUNCTIONS | texts.FUNCTIONS | times.FUNCTIONS
_SYNONYMS = {
    "CEILING": "CEIL",
    "POW": "POWER",
    "CHARACTER_LENGTH": "CHAR_LENGTH",
    "LOCATE": "POSITION",
    "SUBSTR": "SUBSTRING",
    "IFNULL": "COALESCE",
}
# These give one of their arguments, of which they take from so many to so many.
_CHOOSING = {"COALESCE": (1, 999), "GREATEST": (1, 999), "LEAST": (1, 999)}
_CHOOSING |= {"NULLIF": (2, 2), "IF": (3, 3), "MOD": (2, 2)}
_OF_TIMES = {"FLOOR": times.floor, "CEIL": times.ceiling}
_NOT_REPEATABLE = "is not supported, since a replay would give other results: put it in the input"
_INSTEAD = {
    **dict.fromkeys(
        ["PROCTIME", "NOW", "CURRENT_ROW_TIMESTAMP", "CURRENT_WATERMARK"], names.NO_CLOCK
    ),
    **{name: f"{name} {_NOT_REPEATABLE}" for name in ("RAND", "RAND_INTEGER", "UUID")},
    "LENGTH": "there is no function LENGTH: write CHAR_LENGTH",
    "DATE_TRUNC": "there is no function DATE_TRUNC: write FLOOR(time TO HOUR)",
    "LISTAGG": "LISTAGG is not supported: use apply in Python, which gets a window's rows",
    "ARRAY_AGG": "ARRAY_AGG is not supported: use apply in Python, which gets a window's rows",
}
_UNSUPPORTED: dict[type, str] = {
    **dict.fromkeys([exp.CurrentTimestamp, exp.CurrentDate, exp.CurrentTime], names.NO_CLOCK),
    exp.SimilarTo: "SIMILAR TO is not supported: write LIKE or REGEXP(text, pattern)",
    exp.ILike: "ILIKE is not supported: write LOWER(text) LIKE pattern",
    exp.Window: "OVER goes in SELECT or QUALIFY: select it in a subquery, and use its column here",
    exp.Filter: "an aggregate goes in SELECT or HAVING, and not inside another",
}


def lowered(tree: Tree, bind: Bind, others: Sequence[str]) -> tuple[pl.Expr, Type]:
    """`others` are the functions that are lowered elsewhere, such as aggregates."""
    if isinstance(tree, exp.Extract):
        if (part := tree.this.name.upper()) not in times.FIELDS:
            refuse(tree, f"a time has no field {part}{nearest(part, times.FIELDS)}")
        return _applied("EXTRACT", times.field(part), [tree.expression], tree, bind)
    name, given = _plain(tree)
    name = _SYNONYMS.get(name, name)
    if name in _CHOOSING:
        _count(name, given, *_CHOOSING[name], tree)
        return _chosen(name, [bind(each) for each in given], tree)
    if name in _OF_TIMES and given[1:]:
        function = Function([Type.TIME, literals.unit], Type.TIMESTAMP, _OF_TIMES[name])
        return _applied(name, function, given, tree, bind)
    if name in _FUNCTIONS:
        return _applied(name, _FUNCTIONS[name], given, tree, bind)
    if name in others:
        refuse(tree, f"{name} goes in SELECT or HAVING and not inside an aggregate, or needs OVER")
    known = [*_FUNCTIONS, *_CHOOSING, *_SYNONYMS, *others]
    remedy = nearest(name, known, listing=False) or ": give sj.sql your own, as functions="
    refuse(tree, _INSTEAD.get(name, f"there is no function {name}{remedy}"))


def _plain(tree: Tree) -> tuple[str, list[Tree]]:
    """The name and the arguments of a call, also of one that has its own syntax."""

    def parts(*keys: str) -> list[Tree]:
        return [tree.args[key] for key in keys if tree.args.get(key)]

    match tree:
        case exp.Anonymous():
            return tree.name.upper(), tree.expressions
        case exp.DPipe():
            return "CONCAT", list(tree.flatten())
        case exp.Trim():
            ends = {"LEADING": "LTRIM", "TRAILING": "RTRIM"}
            return ends.get(str(tree.args.get("position")), "BTRIM"), parts("this", "expression")
        case exp.Substring():
            return "SUBSTRING", parts("this", "start", "length")
        case exp.StrPosition():
            return "POSITION", parts("substr", "this", "position")
        case exp.Overlay():
            return "OVERLAY", parts("this", "expression", "from_", "for_")
    refuse(tree, _UNSUPPORTED.get(type(tree), f"{spelt(tree)} is not supported here"))


def _count(name: str, given: Sequence[Tree], least: int, most: int, tree: Tree) -> None:
    if not least <= len(given) <= most:
        span = f"{least} or more" if most > 99 else f"{least} to {most}" if most > least else least
        refuse(tree, f"{name} takes {span} argument{'s' * (most != 1)}, not {len(given)}")


def _applied(
    name: str, function: Function, given: Sequence[Tree], tree: Tree, bind: Bind
) -> tuple[pl.Expr, Type]:
    parameters = list(function.parameters)
    most = 999 if function.repeats else len(parameters)
    _count(name, given, len(parameters) - function.optional, most, tree)
    parameters += parameters[-1:] * (len(given) - len(parameters))
    types: list[Type] = []

    def argument(parameter: Parameter, each: Tree) -> Any:
        if not isinstance(parameter, Type):
            return parameter(each)
        value = bind(each)
        types.append(value.type & parameter)
        if parameter == Type.ANY:
            return value
        if parameter == Type.TIME:
            return times.time_of(value.needs(Type.TIME | Type.STRING, name))
        value.needs(parameter, name)
        cast = {Type.STRING: pl.String, Type.INTEGER: pl.Int64}.get(parameter)
        return value.expression.cast(cast) if cast and value.type != parameter else value.expression

    made = function.lower(*map(argument, parameters, given))
    return made, function.result or types[0]


def _chosen(name: str, values: Sequence[Value], tree: Tree) -> tuple[pl.Expr, Type]:
    if name == "MOD":
        return operators.arithmetic(tree, *values)
    if name == "IF":
        return operators.chosen([values[0].needs(Type.BOOLEAN, name).expression], values[1:])
    if name == "NULLIF":
        same = operator.eq(*operators.comparable(values))
        return pl.when(same).then(None).otherwise(values[0].expression), values[0].type
    given, common = operators.alike([*map(numbers.nan_as_null, values)])
    if name == "COALESCE":
        return pl.coalesce(given), common
    given = operators.comparable(values) if common.is_time and common != Type.DATE else given
    extreme = pl.max_horizontal if name == "GREATEST" else pl.min_horizontal
    return if_all(given, extreme(given)), common
