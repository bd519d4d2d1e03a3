"""CAST. A value that cannot be converted rejects its row, or under TRY_CAST is null."""

import polars as pl
from sqlglot import exp

from streamjoin.plan.overloads import Site, overload
from streamjoin.query import literals
from streamjoin.query.dialect import Tree, refuse, spelt
from streamjoin.query.functions import times
from streamjoin.query.values import Type, Value, declared_type

_TRUTHS = {
    **dict.fromkeys(["true", "t", "yes", "y"], "1"),
    **dict.fromkeys(["false", "f", "no", "n"], "0"),
}
_TIMESTAMP = "%Y-%m-%d %H:%M:%S%.3f"
_FROM = {
    **dict.fromkeys(Type.NUMBER | Type.BOOLEAN, Type.NUMBER | Type.BOOLEAN | Type.STRING),
    **dict.fromkeys(Type.TIME, Type.TIME | Type.STRING),
    Type.STRING: Type.ANY,
}


@overload
def _text(site: Site) -> pl.Expr:
    given, dtype = site.operands[0]
    if dtype == pl.Boolean:
        return site.whole.expression.str.to_uppercase()
    if isinstance(dtype, pl.Datetime):
        local = given.dt.convert_time_zone(site.timezone) if dtype.time_zone else given
        return local.dt.to_string(_TIMESTAMP)
    return site.whole.expression


def text_of(value: Value) -> pl.Expr:
    if value.type == Type.STRING:
        return value.expression
    if value.type in (Type.TIMESTAMP, Type.EVENT_TIME):
        return times.time_of(value).dt.to_string(_TIMESTAMP)
    return _text(value.expression.cast(pl.String))


@overload
def _boolean(site: Site) -> pl.Expr:
    given, dtype = site.operands[0]
    if dtype and (dtype == pl.Boolean or dtype.is_numeric()):
        return given.cast(pl.Boolean)
    digit = given.cast(pl.String).str.strip_chars().str.to_lowercase().replace(_TRUTHS)
    return digit.cast(pl.Int64, strict=bool(site.option)) != 0


@overload
def _integer(site: Site) -> pl.Expr:
    """Cast to an integer. As in Flink, the text 21.5 becomes 21."""
    given, dtype = site.operands[0]
    if dtype == pl.String:
        given = given.str.strip_chars().str.replace(r"(\d)\.\d*$", "$1")
    elif isinstance(dtype, pl.Decimal):
        given = given.abs().floor() * given.sign()
    return given.cast(pl.Int64, strict=bool(site.option))


def _decimal(value: Value, to: exp.DataType, *, strict: bool) -> pl.Expr:
    """Cast to a decimal through text, so that a half rounds up whatever the nearest float is."""
    given = [literals.whole(each.this) for each in to.expressions]
    digits, places = [*given, *(10, 0)[len(given) :]][:2]
    if not 0 <= places <= digits <= 38 or not digits:
        refuse(to, "a DECIMAL has up to 38 digits, and no more than that after its point")
    wide = pl.Decimal(38, max(places, min(18, 38 - digits + places)))
    exact = value.expression.cast(pl.String).cast(wide, strict=strict)
    rounded = exact.round(places, mode="half_away_from_zero")
    return rounded.cast(pl.Decimal(digits, places), strict=strict)


def cast(value: Value, to: exp.DataType, tree: Tree, *, strict: bool = True) -> Value:
    wanted, given = declared_type(to), value.expression
    if not value.type & _FROM.get(wanted, wanted):
        remedy = ""
        if wanted.is_time or value.type.is_time:
            remedy = ": use TO_TIMESTAMP_LTZ(number, 3), or EXTRACT(EPOCH FROM time)"
        refuse(
            tree, f"{spelt(value.tree)} is {value.type}, which cannot be cast to {wanted}{remedy}"
        )
    if wanted in Type.TIME and value.tree.unnest().is_string:
        moment = literals.moment(value.tree)
        made = pl.lit(moment.date() if wanted == Type.DATE else moment)
    elif wanted in Type.TIME:
        is_text = value.type == Type.STRING
        made = times.parsed(given, strict=strict) if is_text else times.time_of(value)
        made = made.dt.date() if wanted == Type.DATE else made
    elif wanted == Type.STRING:
        made = text_of(value)
    elif wanted == Type.BOOLEAN:
        made = _boolean(given.cast(pl.String), int(strict))
    elif wanted == Type.INTEGER:
        made = _integer(given.cast(pl.Int64, strict=strict), int(strict))
    elif wanted == Type.DOUBLE:
        given = given.str.strip_chars() if value.type == Type.STRING else given
        made = given.cast(pl.Float64, strict=strict)
    elif wanted == Type.DECIMAL:
        made = _decimal(value, to, strict=strict)
    else:
        return Value(given, wanted, tree, to)
    return Value(made, wanted, tree)


def as_declared(value: Value, declared: exp.DataType) -> Value:
    """A field or a member, which the source has left as it came."""
    if (wanted := declared_type(declared)) == Type.TIMESTAMP:
        return Value(value.expression, wanted, value.tree)
    return cast(value, declared, value.tree)
