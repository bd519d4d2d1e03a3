"""Binding the expressions of one clause to the rows that they read."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import polars as pl
from sqlglot import exp

from streamjoin.plan.reshaping import Call, Either
from streamjoin.query import literals, names
from streamjoin.query.dialect import Tree, bare, call_name, only, refuse, spelt
from streamjoin.query.functions import calls, casts, numbers, operators, texts, times
from streamjoin.query.relations import Column, Relation
from streamjoin.query.values import Type, Value
from streamjoin.windows.aggregates import Aggregate

_COMPARISONS: dict[type, Callable[[pl.Expr, pl.Expr], pl.Expr]] = {
    exp.EQ: operator.eq,
    exp.NEQ: operator.ne,
    exp.LT: operator.lt,
    exp.LTE: operator.le,
    exp.GT: operator.gt,
    exp.GTE: operator.ge,
    exp.NullSafeEQ: pl.Expr.eq_missing,
    exp.NullSafeNEQ: pl.Expr.ne_missing,
}
_SUBQUERY = "a subquery goes only in FROM or WITH: join it, with DISTINCT for IN or EXISTS"


@dataclass(frozen=True)
class Library:
    """What a query may call beside SQL's own functions, by names in capitals."""

    aggregates: Mapping[str, Callable[..., Aggregate]]
    signals: Mapping[str, Callable[..., pl.Expr]]
    # The user's functions, which take and return Series.
    functions: Mapping[str, Callable[..., object]]


@dataclass
class Binder:
    """Turns SQL expressions into Polars', and adds to `relation` the steps that some need."""

    relation: Relation
    library: Library
    # By the id of a part of the query: what an earlier step has made of it.
    made: dict[int, Value] = field(default_factory=dict)
    # The same for an aggregate that has several results, each by its name.
    several: dict[int, Mapping[str, Value]] = field(default_factory=dict)

    def hold(self, value: Value) -> str:
        self.relation, name = self.relation.holding(value)
        return name

    def of_column(self, column: Column, tree: Tree) -> Value:
        return Value(pl.col(column.held_as), column.type, tree, column.declared)

    def condition(self, tree: Tree, user: str) -> pl.Expr:
        return self.value(tree).needs(Type.BOOLEAN, user).expression

    def value(self, tree: Tree) -> Value:
        found = self.lazy(tree)
        if (pending := self.relation.pending) and found.column in pending.columns:
            self.relation = self.relation.assigned()
        return found

    def lazy(self, tree: Tree) -> Value:
        """The same, but a bound of a pending window may not be among the rows' columns yet."""
        if id(tree) in self.made:
            return replace(self.made[id(tree)], tree=tree)
        if isinstance(tree, exp.Paren | exp.Alias):
            return self.lazy(tree.this)
        if isinstance(tree, exp.Column) and not tree.is_star:
            return self._column(tree)
        if isinstance(tree, exp.Dot) and isinstance(tree.expression, exp.Identifier):
            return self._inside(self.value(tree.this), tree.expression.name, tree)
        if isinstance(tree, exp.Bracket) and len(tree.expressions) == 1:
            index = bare(tree.expressions[0])
            key = index.name if index.is_string else literals.whole(index)
            return self._inside(self.value(tree.this), key, tree)
        if isinstance(tree, exp.Cast):
            only(tree, "this", "to", "safe", "requires_string")
            return casts.cast(self.value(tree.this), tree.to, tree, strict=type(tree) is exp.Cast)
        if (name := call_name(tree)) in self.library.functions:
            return self._call(str(name), tree)
        made = self._constant(tree) or self._predicate(tree) or self._computed(tree)
        return Value(*made, tree)

    def _column(self, tree: exp.Column) -> Value:
        columns, path = names.resolve(self.relation, tree)
        value = self.of_column(columns[0], tree)
        if len(columns) > 1:
            name = self.relation.spare_name(columns[0].name)
            node = Either((self.relation.node,), name, tuple(each.held_as for each in columns))
            self.relation, value = self.relation.then(node), Value(pl.col(name), Type.ANY, tree)
        return reduce(lambda outer, key: self._inside(outer, key, tree), path, value)

    def _inside(self, outer: Value, key: str | int, tree: Tree) -> Value:
        """A field of a row or a map, or an array's member, counted from 1."""
        is_index = isinstance(key, int)
        if not outer.type & (Type.ARRAY if is_index else Type.ROW):
            refuse(tree, f"{spelt(tree)} looks inside a value that is {outer.type}")
        if isinstance(key, int) and key < 1:
            refuse(tree, "an array's members are counted from 1")
        if outer.column is None and isinstance(key, int):
            return Value(outer.expression.list.get(key - 1, null_on_oob=True), Type.ANY, tree)
        path = f"{self.hold(outer)}.{key - 1 if isinstance(key, int) else key}"
        inner = Value(pl.col(path), Type.ANY, tree)
        declared = outer.declared and operators.member_type(outer.declared, key, tree)
        return casts.as_declared(inner, declared) if declared else inner

    def _call(self, name: str, tree: Tree) -> Value:
        given = [self.value(each) for each in tree.expressions]
        read = (replace(v, expression=times.time_of(v)) if v.type.is_time else v for v in given)
        arguments = tuple(self.hold(each) for each in read)
        if not arguments:
            refuse(tree, f"{tree.name} needs an argument, whose length tells it how many rows")
        made = self.relation.spare_name(f"{tree.name}({', '.join(arguments)})")
        node = Call((self.relation.node,), self.library.functions[name], arguments, made)
        self.relation = self.relation.then(node)
        return Value(pl.col(made), Type.ANY, tree)

    def _constant(self, tree: Tree) -> tuple[pl.Expr, Type] | None:
        if isinstance(tree, exp.Null):
            return pl.lit(None), Type.ANY
        if isinstance(tree, exp.Boolean):
            return pl.lit(tree.this), Type.BOOLEAN
        if tree.is_string:
            return pl.lit(tree.name), Type.STRING
        if tree.is_number:
            number = literals.number(tree)
            return pl.lit(number), Type.INTEGER if isinstance(number, int) else Type.DOUBLE
        if literals.is_interval(tree):
            return pl.duration(microseconds=literals.length(tree) // 1_000), Type.INTERVAL
        return None

    def _predicate(self, tree: Tree) -> tuple[pl.Expr, Type] | None:
        compared = self._compared
        if type(tree) in _COMPARISONS:
            made = _COMPARISONS[type(tree)](*compared(tree.this, tree.expression))
        elif isinstance(tree, exp.And | exp.Or):
            parts = [self.condition(each, tree.key.upper()) for each in tree.flatten()]
            made = operators.balanced(
                operator.and_ if isinstance(tree, exp.And) else operator.or_, parts
            )
        elif isinstance(tree, exp.Not):
            made = ~self.condition(tree.this, "NOT")
        elif isinstance(tree, exp.Is) and isinstance(tree.expression, exp.Null):
            made = numbers.nan_as_null(self.value(tree.this)).expression.is_null()
        elif isinstance(tree, exp.Is) and isinstance(tree.expression, exp.Boolean):
            made = self.condition(tree.this, "IS").eq_missing(tree.expression.this)
        elif isinstance(tree, exp.Between):
            value, low, high = compared(tree.this, tree.args["low"], tree.args["high"])
            made = (value >= low) & (value <= high)
            made = made | ((value >= high) & (value <= low)) if tree.args.get("symmetric") else made
        elif isinstance(tree, exp.In):
            only(tree, "this", "expressions", advice={"query": _SUBQUERY})
            made = operators.among(self.value(tree.this), [*map(self.value, tree.expressions)])
        elif isinstance(tree, exp.Like | exp.Escape):
            made = self._like(tree)
        else:
            return None
        return ~made if tree.args.get("negate") else made, Type.BOOLEAN

    def _compared(self, *trees: Tree) -> list[pl.Expr]:
        return operators.compared([self.value(each) for each in trees])

    def _like(self, tree: Tree) -> pl.Expr:
        escape = literals.text(tree.expression) if isinstance(tree, exp.Escape) else None
        like = tree if escape is None else tree.this
        if not isinstance(like, exp.Like) or len("-" if escape is None else escape) != 1:
            refuse(tree, "ESCAPE takes one character, after LIKE")
        text = self.value(like.this).needs(Type.STRING, "LIKE").expression
        made = texts.like(text, literals.text(like.expression), escape)
        return ~made if like is not tree and like.args.get("negate") else made

    def _computed(self, tree: Tree) -> tuple[pl.Expr, Type]:
        if isinstance(tree, exp.Add | exp.Sub):
            sides, sign = [tree.this, tree.expression], 1 if isinstance(tree, exp.Add) else -1
            sides = sides[::-1] if sign > 0 and literals.is_interval(tree.this) else sides
            if literals.is_interval(sides[1]) and not literals.is_interval(sides[0]):
                return operators.moved(self.value(sides[0]), literals.interval(sides[1]), sign)
        if isinstance(tree, exp.Add | exp.Sub | exp.Mul | exp.Div | exp.Mod):
            return operators.arithmetic(tree, self.value(tree.this), self.value(tree.expression))
        if isinstance(tree, exp.Neg):
            value = self.value(tree.this).needs(Type.NUMBER, "-")
            return -value.expression, value.type & Type.NUMBER
        if isinstance(tree, exp.Case):
            return self._case(tree)
        if isinstance(tree, exp.Array) and tree.expressions:
            members = operators.alike([self.value(each) for each in tree.expressions])[0]
            return pl.concat_list(members), Type.ARRAY
        if isinstance(tree, exp.Subquery | exp.Select | exp.Exists | exp.Any | exp.All):
            refuse(tree, _SUBQUERY)
        return calls.lowered(tree, self.value, self._names())

    def _names(self) -> Sequence[str]:
        return [*self.library.functions, *self.library.aggregates, *self.library.signals]

    def _case(self, tree: exp.Case) -> tuple[pl.Expr, Type]:
        branches, default = tree.args["ifs"], tree.args.get("default") or exp.Null()
        conditions = [
            operator.eq(*self._compared(tree.this, each.this))
            if tree.this
            else self.condition(each.this, "WHEN")
            for each in branches
        ]
        results = [*(each.args["true"] for each in branches), default]
        return operators.chosen(conditions, [self.value(each) for each in results])
