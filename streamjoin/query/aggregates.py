"""Calls of aggregate functions, as the plan's aggregates and an expression of their results."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import polars as pl
from sqlglot import exp

from streamjoin.query import literals
from streamjoin.query.dialect import Tree, bare, blaming, call_name, nearest, refuse
from streamjoin.query.expressions import Binder, Library
from streamjoin.query.functions import numbers, times
from streamjoin.query.values import Type, Value
from streamjoin.windows import aggregates
from streamjoin.windows.aggregates import Aggregate
from streamjoin.windows.statistics import regression

_CARRYING: Mapping[str, Callable[[str], Aggregate]] = {
    "MIN": aggregates.min,
    "MAX": aggregates.max,
    "FIRST_VALUE": aggregates.first,
    "LAST_VALUE": aggregates.last,
}
_SPREADS = ("VARIANCE", "VAR_SAMP", "VAR_POP", "STDDEV", "STDDEV_SAMP", "STDDEV_POP")
# How many arguments each takes.
_OWN = dict.fromkeys(["COUNT", "SUM", "AVG", *_CARRYING, *_SPREADS], 1)
_OWN |= dict.fromkeys(["MAX_BY", "MIN_BY", "PERCENTILE", "COVAR_SAMP"], 2)


def is_aggregate(tree: Tree, library: Library) -> bool:
    name = call_name(tree.this if isinstance(tree, exp.Filter) else tree)
    return name not in library.functions and (name in _OWN or name in library.aggregates)


def arguments(
    call: Tree, function: Callable[..., Any], column: Callable[[Tree], str]
) -> inspect.BoundArguments:
    """A call's arguments for the Python API: constants as they are, and the rest as columns."""

    def given(tree: Tree) -> Any:
        tree = bare(tree)
        if isinstance(tree, exp.Array):
            return [given(each) for each in tree.expressions]
        if literals.is_interval(tree):
            return str(literals.interval(tree))
        if isinstance(tree, exp.Boolean):
            return tree.this
        if tree.is_number:
            return literals.number(tree)
        return tree.name if tree.is_string else column(tree)

    named = [each for each in call.expressions if isinstance(each, exp.Kwarg)]
    plain = [given(each) for each in call.expressions if not isinstance(each, exp.Kwarg)]
    signature = inspect.signature(function)
    try:
        return signature.bind(
            *plain, **{each.name.lower(): given(each.expression) for each in named}
        )
    except TypeError:
        parameters = (
            f"{name} => …" if each.kind == each.KEYWORD_ONLY else name
            for name, each in signature.parameters.items()
        )
        name = str(call_name(call))
        other = f", or {name[4:]}_BY(of, column)" if name in ("ARG_MAX", "ARG_MIN") else ""
        refuse(call, f"write {name}({', '.join(parameters)}){other}")


class Aggregates:
    """The aggregates of one step. It tells the binder which column each call becomes."""

    def __init__(self, binder: Binder) -> None:
        self._binder = binder
        self.by_name: dict[str, Aggregate] = {}
        self._names: dict[str, str] = {}
        self.trees: dict[str, Tree] = {}

    def add(self, tree: Tree, whole: Tree) -> None:
        """`whole` is the call with its OVER, if it has one."""
        call, condition = tree, None
        if isinstance(tree, exp.Filter):
            given = self._binder.value(tree.expression.this).needs(Type.BOOLEAN, "FILTER")
            call, condition = tree.this, given.expression
        self._tree, self._condition, name = whole, condition, str(call_name(call))
        with blaming(call):
            if name in _OWN:
                self._binder.made[id(whole)] = Value(*self._own(name, call), whole)
            else:
                self._by_its_name(self._binder.library.aggregates[name], call, whole)

    def _column(self, value: Value) -> str:
        if value.type.is_time and value.type != Type.DATE:
            as_it_came = self._condition is None and value.column is not None
            if not (as_it_came and self._binder.relation.node.schema[str(value.column)].time):
                value = replace(value, expression=times.time_of(value))
        if self._condition is not None:
            value = replace(value, expression=pl.when(self._condition).then(value.expression))
        return self._binder.hold(value)

    def _result(self, aggregate: Aggregate) -> pl.Expr:
        if (text := str(aggregate)) not in self._names:
            name = self._binder.relation.spare_name(text)
            while name in self.by_name:
                name += "'"
            aggregates.check({name: aggregate})
            self._names[text], self.by_name[name], self.trees[name] = name, aggregate, self._tree
        return pl.col(self._names[text])

    def _own(self, name: str, call: Tree) -> tuple[pl.Expr, Type]:
        given, result = call.expressions, self._result
        if name == "COUNT" and (not given or (len(given) == 1 and given[0].is_star)):
            rows = Value(pl.lit(True), Type.BOOLEAN, call)
            counted = None if self._condition is None else self._column(rows)
            return result(aggregates.count(counted)), Type.INTEGER
        is_distinct = bool(given) and isinstance(given[0], exp.Distinct)
        given = given[0].expressions if is_distinct else given
        if len(given) != _OWN[name]:
            refuse(
                call,
                f"{name} takes {_OWN[name]} argument{'s' * (_OWN[name] > 1)}, not {len(given)}",
            )
        if is_distinct and name not in ("COUNT", "MIN", "MAX"):
            refuse(call, f"{name} cannot take DISTINCT: read from a SELECT DISTINCT")
        value = self._binder.value(given[0])
        if name not in ("COUNT", "MAX_BY", "MIN_BY", *_CARRYING):
            value = replace(value, type=value.needs(Type.NUMBER, name).type & Type.NUMBER)
        if name == "COUNT" and is_distinct and value.type in (Type.TIMESTAMP, Type.EVENT_TIME):
            value = Value(times.instant_of(value).dt.epoch("ns"), Type.INTEGER, call)
        column = self._column(value)
        if name == "COUNT" and is_distinct:
            return result(aggregates.distinct(column)).fill_null(0), Type.INTEGER
        if name == "COUNT":
            return result(aggregates.count(column)), Type.INTEGER
        if name in _CARRYING:
            return result(_CARRYING[name](column)), value.type
        if name == "SUM":
            return result(aggregates.sum(column)), value.type
        if name == "AVG":
            total = replace(value, expression=result(aggregates.sum(column)))
            count = Value(result(aggregates.count(column)), Type.INTEGER, call)
            kind = Type.DOUBLE if value.type == Type.DECIMAL else value.type
            return numbers.quotient(total, count), kind
        if name in _SPREADS:
            made = result(aggregates.var(column))
            if name.endswith("POP"):
                rows_in = result(aggregates.count(column))
                made = pl.when(rows_in == 1).then(0.0).otherwise(made * (rows_in - 1) / rows_in)
            return made.sqrt() if name.startswith("STDDEV") else made, Type.DOUBLE
        if name == "PERCENTILE":
            if not 0 <= (share := literals.number(given[1])) <= 1:
                refuse(given[1], "PERCENTILE takes a share from 0 to 1, such as 0.95")
            return result(aggregates.percentile(column, round(share * 100, 12))), Type.DOUBLE
        other = self._column(self._binder.value(given[1]))
        if name == "COVAR_SAMP":
            return result(regression.cov(column, other)), Type.DOUBLE
        extreme = aggregates.arg_max if name == "MAX_BY" else aggregates.arg_min
        return result(extreme(other, of=column)), value.type

    def _by_its_name(self, function: Callable[..., Aggregate], call: Tree, whole: Tree) -> None:
        given = arguments(call, function, lambda tree: self._column(self._binder.value(tree)))
        aggregate = function(*given.args, **given.kwargs)
        name, kind = self._result(aggregate).meta.output_name(), Type.ANY
        if not aggregate.fields:
            self._binder.made[id(whole)] = Value(pl.col(name), kind, whole)
            return
        columns = zip(aggregate.fields, aggregate.columns(name), strict=True)
        fields = {field: Value(pl.col(column), kind, whole) for field, column in columns}
        outer = whole.parent
        while isinstance(outer, exp.Paren):
            outer = outer.parent
        if isinstance(outer, exp.Dot):
            if (field := outer.expression.name) not in fields:
                refuse(outer.expression, f"{call.name} has no {field}{nearest(field, fields)}")
            self._binder.made[id(outer)] = fields[field]
        elif isinstance(outer.parent if isinstance(outer, exp.Alias) else outer, exp.Select):
            self._binder.several[id(whole)] = fields
        else:
            refuse(
                call, f"{call.name} has several results: write {call.name}(…).{aggregate.fields[0]}"
            )
