"""A query as a relation: SELECT and its clauses in their order, WITH, and UNION."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import polars as pl
from sqlglot import exp

from streamjoin.plan.reshaping import Unnest, numbered_names
from streamjoin.query import grouping, names, over, unions, windows
from streamjoin.query.aggregates import is_aggregate
from streamjoin.query.combining import Side
from streamjoin.query.dialect import Tree, call_name, conjuncts, nearest, only, refuse, spelt
from streamjoin.query.expressions import Binder, Library
from streamjoin.query.filters import keep
from streamjoin.query.functions import casts
from streamjoin.query.joins import Joining
from streamjoin.query.relations import Column, Relation, Rest
from streamjoin.query.tables import as_stream
from streamjoin.query.values import Type, Value

_TOP = (
    "a stream has no end to sort or cut at. For its first n rows, select ROW_NUMBER() OVER (ORDER "
    "BY …) AS place in a subquery, and keep those WHERE place <= n"
)
_ADVICE = {
    "order": f"ORDER BY is not supported: {_TOP}",
    **dict.fromkeys(["limit", "offset"], f"LIMIT is not supported: {_TOP}"),
    "laterals": "LATERAL is not supported: write CROSS JOIN UNNEST(array) AS t (member)",
}


class Tables(Protocol):
    def __getitem__(self, name: str, /) -> Relation: ...

    def __iter__(self) -> Iterator[str]: ...


@dataclass(frozen=True)
class Queries:
    tables: Tables
    library: Library
    # Those of WITH.
    named: Mapping[str, Relation]

    def relation(self, tree: Tree) -> Relation:
        if clause := tree.args.get("with_"):
            only(clause, "expressions", advice={"recursive": "WITH cannot be RECURSIVE"})
            for each in clause.expressions:
                made = renamed(self.relation(each.this), each.args["alias"].columns, each)
                self = replace(self, named={**self.named, each.alias: made})
        if isinstance(tree, exp.Select):
            return self._select(tree)
        if isinstance(tree, exp.Subquery):
            only(tree, "this", "alias", "with_", "joins", advice=_ADVICE)
            is_joined = isinstance(tree.this, exp.Table) or tree.this.args.get("alias")
            return self._from(tree.this, tree.this, []) if is_joined else self.relation(tree.this)
        if isinstance(tree, exp.Union):
            only(tree, "this", "expression", "distinct", "with_", advice=_ADVICE)
            made = unions.united([self.relation(tree.this), self.relation(tree.expression)], tree)
            return _distinct(made, tree) if tree.args.get("distinct") else made
        if isinstance(tree, exp.SetOperation):
            refuse(
                tree.expression, f"{tree.key.upper()} is not supported: join two SELECT DISTINCT"
            )
        refuse(tree, f"a query begins with SELECT, and reads an input: {spelt(tree)} does not")

    def _table(self, tree: Tree) -> Relation:
        """One part of a FROM, under its name."""
        name = tree.alias or (tree.name if isinstance(tree.this, exp.Identifier) else "")
        if isinstance(tree, exp.Subquery):
            made = self.relation(tree)
        elif isinstance(tree, exp.Table) and call_name(tree.this) in windows.KINDS:
            made = windows.table_function(tree.this, self._table, self.library)
        elif isinstance(tree, exp.Table) and isinstance(tree.this, exp.Identifier):
            only(
                tree,
                "this",
                "alias",
                "version",
                "joins",
                advice={"db": "a table has a single name"},
            )
            if tree.name not in (known := [*self.named, *self.tables]):
                remedy = nearest(tree.name, known) or ": give the query its inputs by name"
                refuse(tree, f"there is no table {tree.name}{remedy}")
            made = self.named.get(tree.name) or self.tables[tree.name]
        else:
            kinds = ", ".join(windows.KINDS)
            refuse(tree, f"FROM takes an input, a subquery or one of {kinds}, not {spelt(tree)}")
        alias = tree.args.get("alias")
        made = renamed(made, alias.columns if alias else [], tree)
        return made.called(name) if name else made

    def _from(self, first: Tree, holder: Tree, where: list[Tree]) -> Relation:
        """Its joins take the parts of `where` that they can use."""
        if first.args.get("version"):
            refuse(first, "FOR SYSTEM_TIME AS OF goes on the right of a JOIN")
        joins = holder.args.get("joins") or []
        joining = Joining([Side(self._table(first))], self.library, where)
        for place, join in enumerate(joins):
            lateral = join.this.this if isinstance(join.this, exp.Lateral) else join.this
            if isinstance(lateral, exp.Unnest):
                joining.restart(self._unnested(as_stream(joining.relation()), join, lateral))
            else:
                later = any(each.side in ("RIGHT", "FULL") for each in joins[place + 1 :])
                joining.add(join, self._table(join.this), sees_where=not later)
        return as_stream(joining.relation())

    def _unnested(self, relation: Relation, join: exp.Join, unnest: exp.Unnest) -> Relation:
        on, alias = join.args.get("on"), unnest.args.get("alias") or join.this.args.get("alias")
        outer = join.side == "LEFT"
        if (
            len(unnest.expressions) != 1
            or (join.side and not outer)
            or (outer and on != exp.true())
        ):
            refuse(join, "write CROSS JOIN UNNEST(array) AS t (member), or LEFT JOIN … ON TRUE")
        binder = Binder(relation, self.library)
        array = binder.value(unnest.expressions[0]).needs(Type.ARRAY, "UNNEST")
        column, table = binder.hold(array), alias.name if alias else ""
        given = [each.name for each in alias.columns] if alias else []
        name, place = binder.relation.spare_name("member"), None
        if offset := unnest.args.get("offset"):
            place = binder.relation.spare_name("ordinality")
        binder.relation = binder.relation.then(
            Unnest((binder.relation.node,), column, name, place, outer)
        )
        members = {table or "member": Value(pl.col(name), Type.ANY, unnest)}
        if declared := next(iter(array.declared.expressions if array.declared else ()), None):
            fields = declared.expressions if declared.is_type(exp.DataType.Type.STRUCT) else []
            members = {
                f.name: casts.as_declared(
                    Value(pl.col(f"{name}.{f.name}"), Type.ANY, unnest), f.kind
                )
                for f in fields
            } or {own: casts.as_declared(each, declared) for own, each in members.items()}
        if given and len(given) != len(members):
            refuse(
                unnest, f"this UNNEST gives {len(members)} columns: reach a field as member.name"
            )
        # A member that has only the table's name is a column, so that t.power is its field.
        owner = table if given or table not in members else None
        columns = [
            Column(own, binder.hold(value), value.type, owner, value.declared)
            for own, value in zip(given or members, members.values(), strict=True)
        ]
        if place:
            called = offset.name if isinstance(offset, exp.Identifier) else "ordinality"
            columns.append(Column(called, place, Type.INTEGER, owner))
        binder.relation = replace(binder.relation, columns=(*relation.columns, *columns))
        keep(binder, [each for each in conjuncts(on) if each != exp.true()])
        return binder.relation

    def _select(self, select: exp.Select) -> Relation:
        clauses = ("from_", "joins", "where", "group", "having", "qualify", "windows", "distinct")
        only(select, "expressions", "with_", "hint", *clauses, advice=_ADVICE)
        if not select.args.get("from_"):
            refuse(select, "a SELECT needs a FROM")
        where = conjuncts(select.args["where"].this) if select.args.get("where") else []
        binder = Binder(self._from(select.args["from_"].this, select, where), self.library)
        keep(binder, where)
        having, qualify = (_conditions(select, binder, c) for c in ("having", "qualify"))
        items = select.expressions
        over.spell_out(select, [*items, *qualify])
        users, ungrouped = [*items, *having, *qualify], binder.relation
        if (
            select.args.get("group")
            or having
            or any(grouping.has_aggregate(u, self.library) for u in users)
        ):
            grouping.grouped(binder, select, users)
        keep(binder, having)
        over.lower(binder, [*items, *qualify], ungrouped)
        keep(binder, qualify)
        columns = [
            each for place, item in enumerate(items) for each in _columns(binder, item, place)
        ]
        own = iter(numbered_names([each.name for each in columns if isinstance(each, Column)]))
        columns = [replace(c, name=next(own)) if isinstance(c, Column) else c for c in columns]
        made = replace(binder.relation, columns=tuple(columns)).called(None)
        if distinct := select.args.get("distinct"):
            only(distinct, advice={"on": "DISTINCT ON is not supported: keep ROW_NUMBER() … = 1"})
        return _distinct(made, select) if distinct else made


def _conditions(select: exp.Select, binder: Binder, clause: str) -> list[Tree]:
    """Of a clause that may use the names that SELECT gives."""
    if not (found := select.args.get(clause)):
        return []
    for column in list(found.find_all(exp.Column)):
        meant = grouping.selected(select, binder.relation, column)
        if meant is not column and _may_stand_at(meant, column, binder.library):
            column.replace(meant.copy())
    return conjuncts(found.this)


def _may_stand_at(meant: Tree, name: Tree, library: Library) -> bool:
    """Neither aggregates nor OVER can be nested, so inside those a name is the input's."""
    if name.find_ancestor(exp.Window) and meant.find(exp.Window):
        return False
    outer = name.parent
    while outer and not isinstance(outer, exp.Having | exp.Qualify):
        whole = outer.parent if outer.parent and isinstance(outer.parent, exp.Filter) else outer
        if is_aggregate(outer, library) and not (
            whole.arg_key == "this" and isinstance(whole.parent, exp.Window)
        ):
            return not (grouping.has_aggregate(meant, library) or meant.find(exp.Window))
        outer = outer.parent
    return True


def _columns(binder: Binder, item: Tree, place: int) -> Iterator[Column | Rest]:
    inner = item.unalias().unnest()
    if isinstance(item, exp.Star) or (isinstance(item, exp.Column) and item.is_star):
        yield from _starred(binder.relation, item)
    elif fields := binder.several.get(id(inner)):
        name = item.alias or inner.name.lower()
        yield from (Column(f"{name}_{f}", binder.hold(v), v.type) for f, v in fields.items())
    else:
        value, is_name = binder.lazy(item), isinstance(inner, exp.Column | exp.Dot)
        name = item.alias or (inner.name if is_name else f"EXPR${place}")
        yield Column(name, binder.hold(value), value.type, None, value.declared)


def _starred(relation: Relation, item: Tree) -> Iterator[Column | Rest]:
    table = (
        ".".join(each.name for each in item.parts[:-1]) if isinstance(item, exp.Column) else None
    )
    star = item.this if table else item
    only(star, "except_")
    if table and table not in relation.tables:
        refuse(item, f"there is no table {table}{nearest(table, relation.tables)}")
    but = {names.find(relation, table, c.name, c)[0].name for c in star.args.get("except_") or ()}
    for each in (each for each in relation.columns if table in (None, each.table)):
        if isinstance(each, Rest):
            yield replace(each, but=each.but | but)
        elif (each.starred or table) and each.name not in but:
            yield replace(each, starred=True)


def renamed(relation: Relation, given: Sequence[Tree], tree: Tree) -> Relation:
    """With the names in a list such as that of `AS t (a, b)`, if there is one."""
    if not given:
        return relation
    if relation.is_open:
        refuse(tree, "the columns of * are not declared, and so cannot be named by their place")
    if len(given) != len(relation.columns):
        refuse(tree, f"it has {len(relation.columns)} columns, and {len(given)} are named")
    columns = (
        replace(column, name=name.name)
        for column, name in zip(relation.known(), given, strict=True)
    )
    return replace(relation, columns=tuple(columns))


def _distinct(relation: Relation, tree: Tree) -> Relation:
    if relation.is_open:
        refuse(tree, "to tell rows apart, their columns must be known: name each in place of *")
    columns = list(relation.known())
    made, names = grouping.aggregated(relation, [each.held_as for each in columns], {})
    return replace(made, columns=tuple(replace(c, held_as=names[c.held_as]) for c in columns))
