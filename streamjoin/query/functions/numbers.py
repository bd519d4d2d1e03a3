"""Arithmetic, and functions of numbers."""

import math
from collections.abc import Callable
from dataclasses import replace

import polars as pl

from streamjoin.plan.overloads import Operand, Site, overload
from streamjoin.query import literals
from streamjoin.query.dialect import Tree
from streamjoin.query.functions.base import Function
from streamjoin.query.values import Type, Value

_NUMBER, _DOUBLE = Type.NUMBER, Type.DOUBLE


def is_positive(number: pl.Expr) -> bool:
    """Whether it is a constant above 0."""
    return number.meta.is_literal() and (pl.select(number).item() or 0) > 0


def _at_most_zero(number: pl.Expr) -> pl.Expr:
    """Its magnitude, negated, since that of the least integer would overflow."""
    return pl.lit(-pl.select(number).item()) if is_positive(number) else -number.abs()


def whole_quotient(left: pl.Expr, right: pl.Expr) -> pl.Expr:
    """Integer division that rounds towards zero, as SQL's does. Polars rounds down."""
    made = _at_most_zero(left) // _at_most_zero(right) * left.sign()
    return made if is_positive(right) else made * right.sign()


def remainder(left: Value, right: Value) -> pl.Expr:
    """The remainder, with the dividend's sign as in SQL. Polars gives it the divisor's."""
    if left.type == right.type == Type.INTEGER:
        a, b = _pinned(left), _pinned(right)
        return _at_most_zero(a) % _at_most_zero(b) * -a.sign()
    a, b = left.expression, right.expression
    return a.abs() % (b if is_positive(b) else b.abs()) * a.sign()


def nan_as_null(value: Value) -> Value:
    """NaN is a missing value, which Polars would take for the greatest."""
    if not value.type & _DOUBLE or not value.expression.meta.root_names():
        return value
    return replace(value, expression=_nan_as_null(value.expression, None))


@overload
def _nan_as_null(site: Site) -> pl.Expr:
    number, dtype = site.whole
    return number.fill_nan(None) if dtype and dtype.is_float() else number


@overload
def _divide(site: Site) -> pl.Expr:
    left, right = site.operands
    if all(each.dtype and each.dtype.is_integer() for each in site.operands):
        return whole_quotient(*(_signed(each) for each in site.operands))
    return _floated(left.expression, left.dtype) / _floated(right.expression, right.dtype)


@overload
def _multiply(site: Site) -> pl.Expr:
    """A product. One of decimals keeps all its places, which Polars would round off."""
    left, right = site.operands
    if not all(isinstance(each.dtype, pl.Decimal) for each in site.operands):
        return site.whole.expression
    return left.expression.cast(pl.Float64) * right.expression.cast(pl.Float64)


def _signed(whole: Operand) -> pl.Expr:
    is_signed = whole.dtype and whole.dtype.is_signed_integer()
    return whole.expression if is_signed else whole.expression.cast(pl.Int64)


def _floated(number: pl.Expr, dtype: pl.DataType | None) -> pl.Expr:
    return number.cast(pl.Float64) if isinstance(dtype, pl.Decimal) else number


def quotient(left: Value, right: Value) -> pl.Expr:
    """Whole if both are of an integer type. An undeclared number is not, whatever it holds."""
    a, b = (_pinned(each) for each in (left, right))
    if left.type == right.type == Type.INTEGER:
        return whole_quotient(a, b)
    return a / b if _DOUBLE in (left.type, right.type) else _divide(a / b)


def product(left: Value, right: Value) -> pl.Expr:
    made = left.expression * right.expression
    return _multiply(made) if left.type & right.type & Type.DECIMAL else made


def _pinned(value: Value) -> pl.Expr:
    """An integer that was computed beside undeclared values is held as they are."""
    plain = value.type != Type.INTEGER or value.expression.meta.is_literal()
    return value.expression if plain else value.expression.cast(pl.Int64)


def _to_places(number: pl.Expr, places: int, whole: Callable[[pl.Expr], pl.Expr]) -> pl.Expr:
    """Flink goes by a double's decimal digits, so 2.675 rounds up, though it is a little less."""
    scale = 10.0 ** abs(places)
    scaled = number * scale if places >= 0 else number / scale
    made = whole(pl.when(scaled.abs() < 1e14).then(scaled.round_sig_figs(15)).otherwise(scaled))
    return made / scale if places >= 0 else made * scale


def _half_up(number: pl.Expr, places: int = 0) -> pl.Expr:
    return number.round(places, mode="half_away_from_zero")


def _towards_zero(number: pl.Expr) -> pl.Expr:
    return number.abs().floor() * number.sign()


def _rounded(site: Site, *, up: bool) -> pl.Expr:
    (number, dtype), places = site.operands[0], site.option
    if dtype and dtype.is_integer():
        step: int = 10 ** max(-places, 0)
        return (number.abs() + step // 2 * up) // step * step * number.sign()
    if isinstance(dtype, pl.Decimal) and up and places >= 0:
        return _half_up(number, places)
    whole = _half_up if up else _towards_zero
    return _to_places(_floated(number, dtype), places, whole) if places else whole(number)


@overload
def _round(site: Site) -> pl.Expr:
    return _rounded(site, up=True)


@overload
def _truncate(site: Site) -> pl.Expr:
    return _rounded(site, up=False)


def _places(tree: Tree) -> int:
    return max(min(literals.whole(tree), 18), -18)


def _of_double(lower: Callable[..., pl.Expr], count: int = 1, optional: int = 0) -> Function:
    def on_doubles(*given: pl.Expr) -> pl.Expr:
        return lower(*(each.cast(pl.Float64) for each in given))

    return Function([_NUMBER] * count, _DOUBLE, on_doubles, optional)


FUNCTIONS = {
    "ABS": Function([_NUMBER], None, pl.Expr.abs),
    "SIGN": Function([_NUMBER], None, pl.Expr.sign),
    "FLOOR": Function([_NUMBER], None, pl.Expr.floor),
    "CEIL": Function([_NUMBER], None, pl.Expr.ceil),
    "ROUND": Function([_NUMBER, _places], None, lambda x, n=0: _round(x.round(max(n, 0)), n), 1),
    "TRUNCATE": Function([_NUMBER, _places], None, lambda x, n=0: _truncate(x.floor(), n), 1),
    "POWER": _of_double(pl.Expr.pow, 2),
    "SQRT": _of_double(pl.Expr.sqrt),
    "EXP": _of_double(pl.Expr.exp),
    "LN": _of_double(pl.Expr.log),
    "LOG": _of_double(lambda a, x=None: a.log() if x is None else x.log() / a.log(), 2, 1),
    "LOG2": _of_double(lambda x: x.log(2)),
    "LOG10": _of_double(pl.Expr.log10),
    "ATAN2": _of_double(pl.arctan2, 2),
    "PI": Function([], _DOUBLE, lambda: pl.lit(math.pi)),
    "E": Function([], _DOUBLE, lambda: pl.lit(math.e)),
    **{
        name.replace("arc", "a").upper(): _of_double(getattr(pl.Expr, name))
        for name in "sin cos tan cot arcsin arccos arctan sinh cosh tanh degrees radians".split()  # noqa: SIM905
    },
}
