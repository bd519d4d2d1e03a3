"""A script's inputs: as they are given, or as CREATE TABLE declares them."""

from dataclasses import replace
from typing import NamedTuple

import polars as pl
from sqlglot import exp

from streamjoin.formats.source import Source
from streamjoin.plan.nodes import Node, Scan
from streamjoin.plan.plan import is_table
from streamjoin.query import literals
from streamjoin.query.dialect import Tree, bare, call_name, nearest, refuse, spelt
from streamjoin.query.expressions import Binder, Library
from streamjoin.query.functions import casts, times
from streamjoin.query.relations import AT_END, EXACT, Column, Relation
from streamjoin.query.values import Type, Value, declared_type

_PYTHON_TYPES = {Type.INTEGER: int, Type.DOUBLE: float, Type.STRING: str, Type.BOOLEAN: bool}
_METADATA = {"timestamp": "_timestamp", "topic": "_topic", "key": "_key"}
_UNITS = {0: "s", 3: "ms", 6: "us"}


class Input(NamedTuple):
    node: Node
    # The column that its event time came from.
    time: str | None


def undeclared(given: Input) -> Relation:
    is_end = given.time == "window_end" and not given.node.source
    return Relation.of(given.node, {given.time: AT_END if is_end else EXACT} if given.time else {})


def as_stream(relation: Relation) -> Relation:
    """A table's rows, where it is not looked up."""
    if not (is_table(relation.node) and (source := relation.node.source)):
        return relation
    return relation.then(Scan((), replace(source, key=(), is_table=False, latest=None)))


def _constraints(column: exp.ColumnDef) -> list[Tree]:
    found = (each.args.get("kind", each) for each in column.args.get("constraints") or ())
    harmless = (
        exp.NotNullColumnConstraint | exp.CommentColumnConstraint | exp.PrimaryKeyColumnConstraint
    )
    return [each for each in found if not isinstance(each, harmless)]


class Declaration:
    """The parts of a CREATE TABLE. Its WITH is passed over, since the run says where inputs are."""

    def __init__(self, schema: exp.Schema) -> None:
        self.name, self._watermark = schema.this.name, None
        # By name: each column's type or expression, and what the input calls it.
        self.columns: dict[str, Tree] = {}
        self._held_as: dict[str, str] = {}
        self._key: list[str] = []
        for part in schema.expressions:
            if isinstance(part, exp.ColumnDef):
                self._add(part)
            elif isinstance(part, exp.WatermarkColumnConstraint) and not self._watermark:
                self._watermark = part
            elif key := part.find(exp.PrimaryKey):
                self._key += [each.name for each in key.expressions]
            else:
                refuse(part, "declare a column as `name TYPE`, and one WATERMARK FOR a column AS …")
        for name in set(self._key) - self.columns.keys():
            refuse(schema, f"the key's {name} is no column{nearest(name, self.columns)}")

    def _add(self, column: exp.ColumnDef) -> None:
        name, made = column.name, column.args.get("kind")
        if name in self.columns:
            refuse(column, f"{self.name} has two columns {name}")
        self._held_as[name] = name
        self._key += [name] if column.find(exp.PrimaryKeyColumnConstraint) else []
        for each in _constraints(column):
            if isinstance(each, exp.ComputedColumnConstraint):
                made = each.this
            elif call_name(each) == "METADATA":
                if (key := each.expressions[0].name if each.expressions else name) not in _METADATA:
                    refuse(column, f"a message has no metadata {key}{nearest(key, _METADATA)}")
                self._held_as[name] = _METADATA[key]
            else:
                refuse(column, f"{spelt(each)} is not supported: leave it out")
        if made is None:
            refuse(column, f"{name} needs a type")
        self.columns[name] = made

    def _stored(self) -> dict[str, exp.DataType]:
        found = ((self._held_as[name], each) for name, each in self.columns.items())
        return {name: each for name, each in found if isinstance(each, exp.DataType)}

    def _event_time(self, source: Source) -> tuple[Source, str]:
        """The source with the watermark's time and lateness, and the column that it is for."""
        assert self._watermark
        name, trailing = self._watermark.this.name, bare(self._watermark.expression)
        if name not in self.columns:
            refuse(self._watermark.this, f"there is no column {name}{nearest(name, self.columns)}")
        lateness = None if call_name(trailing) == "SOURCE_WATERMARK" else 0
        if isinstance(trailing, exp.Sub):
            trailing, lateness = trailing.this, literals.length(trailing.expression)
        if lateness is not None and (lateness < 0 or trailing.name != name):
            refuse(self._watermark, f"write WATERMARK FOR {name} AS {name} - INTERVAL '5' SECOND")
        made, source = bare(self.columns[name]), replace(source, lateness=lateness)
        if isinstance(made, exp.DataType):
            if declared_type(made) != Type.TIMESTAMP:
                refuse(
                    self._watermark.this, f"{name} must be a TIMESTAMP, or AS TO_TIMESTAMP_LTZ(…)"
                )
            return replace(source, time=(self._held_as[name],)), name
        call, (made, *more) = call_name(made), made.expressions or [made.this]
        if call == "TO_TIMESTAMP" and call_name(made) == "FROM_UNIXTIME":
            made, source = made.expressions[0], replace(source, time_unit="s")
        elif call == "TO_TIMESTAMP_LTZ":
            source = replace(source, time_unit=_UNITS[times.precision(more[0]) if more else 3])
        elif call == "TO_TIMESTAMP" and more:
            source = replace(source, time_format=times.pattern(more[0]).replace(".%3f", ".%f"))
        elif call != "TO_TIMESTAMP" and not isinstance(self.columns[name], exp.Cast):
            made = self.columns[name]
        if not isinstance(made, exp.Column) or made.parts[0].name not in self._held_as:
            refuse(made, "event time is a column, or TO_TIMESTAMP_LTZ, TO_TIMESTAMP or CAST of one")
        first, *path = (each.name for each in made.parts)
        return replace(source, time=(".".join([self._held_as[first], *path]),)), name

    def relation(self, given: Input | None, library: Library) -> Relation:
        node, time = given or (Scan((), Source(self.name)), None)
        stored, timed = self._stored(), None
        types = {name: declared_type(each) for name, each in stored.items()}
        if source := node.source:
            if any(each.partition(".")[0] not in stored for each in source.time):
                source = replace(source, time=())
            if self._watermark:
                source, timed = self._event_time(source)
            plain = {name: _PYTHON_TYPES[t] for name, t in types.items() if t in _PYTHON_TYPES}
            others = tuple(name for name, each in types.items() if each == Type.TIMESTAMP)
            nested = tuple(name for name, each in types.items() if each in Type.ARRAY | Type.ROW)
            columns = {**source.columns, **plain}
            source = replace(source, columns=columns, other_times=others, nested=nested)
            node, time = Scan((), source), source.time_name
        elif self._watermark and self._watermark.this.name != time:
            refuse(
                self._watermark,
                f"the stream {self.name} has its event time already: leave this out",
            )
        binder = Binder(replace(undeclared(Input(node, time)), columns=()), library)
        found: dict[str, Column] = {}
        for name, each in self.columns.items():
            if isinstance(each, exp.DataType):
                value = Value(pl.col(self._held_as[name]), Type.ANY, each)
                if source and types[self._held_as[name]] in _PYTHON_TYPES:
                    value = replace(value, type=types[self._held_as[name]])
                else:
                    value = casts.as_declared(value, each)
                found[name] = Column(name, binder.hold(value), value.type, None, value.declared)
        binder.relation = replace(binder.relation, columns=tuple(found.values()))
        for name, each in self.columns.items():
            if name == timed and name not in found:
                found[name] = Column(name, str(time), Type.TIMESTAMP)
            elif name not in found:
                value = binder.value(each)
                found[name] = Column(name, binder.hold(value), value.type, None, value.declared)
        key = tuple(found[name].held_as for name in self._key)
        in_order = tuple(found[name] for name in self.columns)
        return replace(binder.relation, columns=in_order, primary_key=key)
