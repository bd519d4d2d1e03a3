"""A bound expression, and as much of its type as is known before there are rows."""

from dataclasses import dataclass
from enum import Flag, auto

import polars as pl
from sqlglot import exp

from streamjoin.plan.schema import Field
from streamjoin.query.dialect import Tree, refuse, spelt


class Type(Flag):
    """A value that may be of several types has the flag of each."""

    INTEGER = auto()
    DOUBLE = auto()
    DECIMAL = auto()
    STRING = auto()
    BOOLEAN = auto()
    TIMESTAMP = auto()
    DATE = auto()
    INTERVAL = auto()
    ARRAY = auto()
    ROW = auto()
    NUMBER = INTEGER | DOUBLE | DECIMAL
    TIME = TIMESTAMP | DATE
    # An event time that is not declared also works as a number, if it is an epoch.
    EVENT_TIME = TIMESTAMP | NUMBER
    ANY = NUMBER | STRING | BOOLEAN | TIME | INTERVAL | ARRAY | ROW

    def __str__(self) -> str:
        words = {Type.NUMBER: "a number", Type.TIME: "a time", Type.EVENT_TIME: "a time"}
        return words.get(self) or " or ".join(str(each.name) for each in self)

    @property
    def is_time(self) -> bool:
        return self is Type.EVENT_TIME or self in Type.TIME

    def meets(self, other: "Type") -> "Type":
        """The type that values of both types can share. It is empty if there is none."""
        if self.is_time and other.is_time:
            return self if self == other else Type.TIMESTAMP
        if self in Type.NUMBER and other in Type.NUMBER:
            both = self | other
            exact = Type.DECIMAL if both == Type.INTEGER | Type.DECIMAL else both
            return Type.DOUBLE if Type.DOUBLE in (self, other) else exact
        common = self & other
        # Beside an undeclared value, a whole number may meet a fraction.
        return Type.NUMBER if common and common in Type.NUMBER else common


_DType = exp.DataType.Type
_DECLARED = {
    **dict.fromkeys([_DType.TINYINT, _DType.SMALLINT, _DType.INT, _DType.BIGINT], Type.INTEGER),
    **dict.fromkeys([_DType.FLOAT, _DType.DOUBLE], Type.DOUBLE),
    **dict.fromkeys([_DType.CHAR, _DType.VARCHAR, _DType.TEXT], Type.STRING),
    **dict.fromkeys(
        [_DType.TIMESTAMP, _DType.TIMESTAMPLTZ, _DType.TIMESTAMPNTZ, _DType.TIMESTAMPTZ],
        Type.TIMESTAMP,
    ),
    **dict.fromkeys([_DType.STRUCT, _DType.MAP], Type.ROW),
    _DType.DECIMAL: Type.DECIMAL,
    _DType.BOOLEAN: Type.BOOLEAN,
    _DType.DATE: Type.DATE,
    _DType.ARRAY: Type.ARRAY,
}


def declared_type(declared: exp.DataType) -> Type:
    if declared.this not in _DECLARED:
        refuse(
            declared,
            f"the type {spelt(declared)} is not supported: write BIGINT, DOUBLE, DECIMAL, STRING, "
            "BOOLEAN, TIMESTAMP, DATE, ARRAY, MAP or ROW",
        )
    return _DECLARED[declared.this]


def field_type(field: Field) -> Type:
    dtype = field.dtype
    if field.time:
        return Type.EVENT_TIME
    if dtype is None:
        return Type.ANY
    known = [
        (dtype.is_integer(), Type.INTEGER),
        (dtype.is_float(), Type.DOUBLE),
        (dtype == pl.String, Type.STRING),
        (dtype == pl.Boolean, Type.BOOLEAN),
        (dtype == pl.Datetime, Type.TIMESTAMP),
        (dtype == pl.Date, Type.DATE),
    ]
    return next((each for fits, each in known if fits), Type.ANY)


@dataclass(frozen=True, eq=False)
class Value:
    expression: pl.Expr
    type: Type
    # Where it stands in the query.
    tree: Tree
    # Of an ARRAY, a MAP or a ROW: the declaration, which has its members' types.
    declared: exp.DataType | None = None

    @property
    def column(self) -> str | None:
        """Its name in the rows, if it is just a column."""
        meta = self.expression.meta
        return meta.output_name() if meta.is_column() else None

    @property
    def is_null(self) -> bool:
        return isinstance(self.tree.unnest(), exp.Null)

    @property
    def widened(self) -> pl.Expr:
        """The expression for a column. Polars would give a whole constant only 32 bits there."""
        is_whole = self.type == Type.INTEGER and not self.expression.meta.root_names()
        return self.expression.cast(pl.Int64) if is_whole else self.expression

    def needs(self, wanted: Type, user: str) -> "Value":
        if not self.type & wanted:
            example = next(iter(wanted & ~Type.INTEGER or wanted)).name
            cast = f"CAST({spelt(self.tree)} AS {example})"
            remedy = "" if wanted in Type.INTERVAL | Type.ARRAY | Type.ROW else f": write {cast}"
            refuse(
                self.tree, f"{user} needs {wanted}, and {spelt(self.tree)} is {self.type}{remedy}"
            )
        return self
