"""SQL's operators on bound values: what may meet what, and in which type."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import polars as pl
from sqlglot import exp

from streamjoin.data.keys import SPARE_ZEROS
from streamjoin.query import literals
from streamjoin.query.dialect import Tree, nearest, refuse, spelt
from streamjoin.query.functions import numbers, times
from streamjoin.query.literals import Interval
from streamjoin.query.values import Type, Value
from streamjoin.windows.durations import DAY

_SYMBOLS: dict[type, str] = {exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/", exp.Mod: "%"}


def balanced(combine: Callable[[pl.Expr, pl.Expr], pl.Expr], parts: Sequence[pl.Expr]) -> pl.Expr:
    """Combine operands as a balanced tree, so that a long chain does not nest deeply."""
    if len(parts) == 1:
        return parts[0]
    half = (len(parts) + 1) // 2
    return combine(balanced(combine, parts[:half]), balanced(combine, parts[half:]))


def common_type(values: Sequence[Value]) -> Type:
    first, *rest = [each for each in values if not each.is_null] or values
    common = first.type
    for each in rest:
        if not (common := common.meets(each.type)):
            refuse(
                each.tree,
                f"{spelt(each.tree)} is {each.type}, and {spelt(first.tree)} is {first.type}: "
                "CAST one to the type of the other",
            )
    return common


def comparable(values: Sequence[Value]) -> list[pl.Expr]:
    """Operands ready to compare. Text that is compared with a time is read as a time."""
    types = [each.type for each in values]
    numeric = any(each in Type.NUMBER for each in types)
    if any(each in Type.TIME or (each.is_time and not numeric) for each in types):
        timed = [each.needs(Type.TIME | Type.STRING, "a comparison of times") for each in values]
        return [each.expression if each.is_null else times.instant_of(each) for each in timed]
    common_type(values)
    return [each.expression for each in values]


def compared(values: Sequence[Value]) -> list[pl.Expr]:
    """The operands of a condition. NaN meets none."""
    is_timed = any(each.type in Type.TIME or each.type == Type.STRING for each in values)
    return comparable(values if is_timed else [*map(numbers.nan_as_null, values)])


def as_keys(values: Sequence[Value]) -> list[pl.Expr]:
    """Keys meet by their text, in which a DECIMAL's 1.50 is not 1.5."""
    given, types = comparable(values), {each.type for each in values}
    if Type.DECIMAL not in types:
        return given
    if types <= {Type.DECIMAL, Type.INTEGER}:
        return [each.cast(pl.String).str.replace(SPARE_ZEROS, "$1") for each in given]
    return [each.cast(pl.Float64) for each in given]


def among(value: Value, members: Sequence[Value]) -> pl.Expr:
    own, *others = comparable([value, *members])
    trees = [each.tree.unnest() for each in members]
    constants: list[Any] = []
    if all(each.is_string for each in trees) and not value.type.is_time:
        constants = [each.name for each in trees]
    elif all(each.is_int for each in trees) and value.type == Type.INTEGER:
        constants = [literals.whole(each) for each in trees]
    if constants:
        return own.is_in(constants)
    return balanced(operator.or_, [own == each for each in others])


def alike(values: Sequence[Value]) -> tuple[list[pl.Expr], Type]:
    """Values of which any may be the result, and its type."""
    common, given = common_type(values), [each for each in values if not each.is_null]
    if common.is_time and common != Type.DATE and not all(each.column for each in given):
        convert = times.time_of if len(given) == 1 else times.instant_of
        return [v.expression if v.is_null else convert(v) for v in values], Type.TIMESTAMP
    if common == Type.DOUBLE:
        made = [v.expression if v.type == common else v.expression.cast(pl.Float64) for v in values]
        return made, common
    return [each.widened for each in values], common


def chosen(conditions: Sequence[pl.Expr], results: Sequence[Value]) -> tuple[pl.Expr, Type]:
    (*branches, made), common = alike(results)
    for condition, branch in reversed(list(zip(conditions, branches, strict=True))):
        made = pl.when(condition).then(branch).otherwise(made)
    return made, common


def moved(time: Value, by: Interval, sign: int) -> tuple[pl.Expr, Type]:
    made = times.shifted(times.time_of(time.needs(Type.TIME, "an INTERVAL")), by, sign)
    if time.type == Type.DATE and not by.nanoseconds % DAY:
        return made.dt.date(), Type.DATE
    return made, Type.TIMESTAMP


def arithmetic(tree: Tree, left: Value, right: Value) -> tuple[pl.Expr, Type]:
    symbol = _SYMBOLS.get(type(tree), "%")
    plain = {"+": operator.add, "-": operator.sub, "*": operator.mul}
    if Type.INTERVAL in (left.type, right.type) and symbol in plain:
        if symbol != "*" and left.type != Type.INTERVAL:
            time = times.time_of(left.needs(Type.TIME, "an INTERVAL"))
            return plain[symbol](time, right.expression), Type.TIMESTAMP
        for each in left, right:
            each.needs(Type.INTERVAL | Type.NUMBER if symbol == "*" else Type.INTERVAL, symbol)
        return plain[symbol](left.expression, right.expression), Type.INTERVAL
    if symbol == "-" and left.type in Type.TIME and right.type.is_time:
        refuse(tree, "times do not subtract: write TIMESTAMPDIFF(SECOND, earlier, later)")
    first, second = (each.needs(Type.NUMBER, symbol).type & Type.NUMBER for each in (left, right))
    common = first.meets(second)
    if symbol == "-" and left.type.is_time and right.type.is_time:
        # Of epochs it is a number, and of other times an interval.
        return left.expression - right.expression, Type.NUMBER | Type.INTERVAL
    if symbol == "/":
        return numbers.quotient(left, right), Type.DOUBLE if common == Type.DECIMAL else common
    if symbol == "*":
        both = first == second == Type.DECIMAL
        return numbers.product(left, right), Type.DOUBLE if both else common
    if symbol == "%":
        return numbers.remainder(left, right), common
    return plain[symbol](left.expression, right.expression), common


def member_type(declared: exp.DataType, key: str | int, tree: Tree) -> exp.DataType | None:
    members: list[Any] = declared.expressions
    if declared.this != exp.DataType.Type.STRUCT:
        return next(reversed(members), None)
    fields: dict[str, exp.DataType] = {each.name: each.kind for each in members}
    if key not in fields:
        refuse(tree, f"there is no field {key}{nearest(str(key), fields)}")
    return fields[str(key)]
