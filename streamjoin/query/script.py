"""A script: its tables and views, and the outputs that its queries make."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from sqlglot import exp

from streamjoin.plan.nodes import in_order
from streamjoin.query import dialect
from streamjoin.query.dialect import SqlError, Tree, blaming, only, refuse, spelt
from streamjoin.query.expressions import Binder, Library
from streamjoin.query.functions import casts
from streamjoin.query.pruning import pruned
from streamjoin.query.relations import Column, Relation
from streamjoin.query.selects import Queries, renamed
from streamjoin.query.tables import Declaration, Input, undeclared
from streamjoin.query.unions import united
from streamjoin.query.values import Type, declared_type

# The name of the output of a SELECT.
RESULT = "result"
_STATEMENTS = "a script has CREATE TABLE, CREATE VIEW, and then a SELECT or INSERT INTO"


def outputs_of(text: str, inputs: Mapping[str, Input], library: Library) -> dict[str, Input]:
    """A script's outputs by name: each a node, and the column with its event time if any."""
    with dialect.located(text):
        script = _Script(inputs, library)
        for statement in dialect.parse(text):
            with blaming(statement):
                script.run(statement)
        results = script.inserted or script.selected
        if not results:
            raise SqlError(f"there is no query: {_STATEMENTS}", len(text.rstrip()))
        made = {name: _output(each) for name, each in results.items()}
        given = set(in_order(each.node for each in inputs.values()))
        nodes = pruned({name: each.node for name, each in made.items()}, given)
    return {name: each._replace(node=nodes[name]) for name, each in made.items()}


def table_names(text: str) -> list[str]:
    """The tables that a script reads, other than those that it makes of others."""
    with dialect.located(text):
        statements = dialect.parse(text)
    views = (each for each in statements if isinstance(each, exp.Create) and each.kind == "VIEW")
    made = {name.name for each in views for name in each.this.find_all(exp.Table)}
    queries = (query for each in statements for query in each.find_all(exp.Select))
    tables = (table for query in queries for table in query.find_all(exp.Table))
    names = (each.name for each in tables if isinstance(each.this, exp.Identifier))
    return [name for name in dict.fromkeys(names) if name not in made]


def _output(relation: Relation) -> Input:
    relation = relation.assigned()
    names = relation.projected().names
    time = next((each for each in names if each in relation.clocks), None)
    timed = relation if time is None else relation.timed_by(time)
    return Input(timed.projected(), None if time is None else names[time])


class _Script:
    def __init__(self, inputs: Mapping[str, Input], library: Library) -> None:
        self._inputs, self._library = inputs, library
        self._declared: dict[str, Declaration] = {}
        self._relations: dict[str, Relation] = {}
        self.selected: dict[str, Relation] = {}
        self.inserted: dict[str, Relation] = {}

    def __iter__(self) -> Iterator[str]:
        return iter({**self._inputs, **self._declared, **self._relations})

    def __getitem__(self, name: str) -> Relation:
        if name not in self._relations:
            given, declared = self._inputs.get(name), self._declared.get(name)
            made = declared.relation(given, self._library) if declared else None
            self._relations[name] = made or undeclared(self._inputs[name])
        return self._relations[name]

    def run(self, statement: Tree) -> None:
        if isinstance(statement, exp.Create) and statement.kind in ("TABLE", "VIEW"):
            self._create(statement)
        elif isinstance(statement, exp.Insert) and statement.expression:
            only(statement, "this", "expression", "with_")
            self._insert(statement)
        elif isinstance(statement, exp.Query):
            self.selected = {RESULT: self._query(statement)}
        elif isinstance(statement, exp.Set):
            refuse(statement, "SET is not supported: a job has options, such as --timezone")
        else:
            refuse(statement, f"{spelt(statement)} is not supported: {_STATEMENTS}")
        if self.selected and self.inserted:
            refuse(statement, "a script's outputs are its last SELECT or its INSERTs, and not both")

    def _query(self, tree: Tree) -> Relation:
        return Queries(self, self._library, {}).relation(tree)

    def _create(self, create: exp.Create) -> None:
        only(create, "this", "kind", "expression", "exists", "properties", "replace")
        target, schema = create.this, create.this if isinstance(create.this, exp.Schema) else None
        name = (target.this if schema else target).name
        is_taken = name in self._declared or name in self._relations
        if is_taken or (create.kind == "VIEW" and name in self._inputs):
            refuse(target, f"there is a table or a view {name} already: give this another name")
        if create.kind == "VIEW" and create.expression:
            listed = schema.expressions if schema else []
            self._relations[name] = renamed(self._query(create.expression), listed, target)
        elif create.expression or not schema or create.find(exp.LikeProperty):
            refuse(
                create, "write CREATE TABLE with its columns, or CREATE VIEW … AS, or INSERT INTO"
            )
        else:
            self._declared[name] = Declaration(schema)

    def _insert(self, insert: exp.Insert) -> None:
        query, target = insert.expression, insert.this
        if clause := insert.args.get("with_"):
            query.set("with_", clause)
        listed = target.expressions if isinstance(target, exp.Schema) else []
        name = (target.this if listed else target).name
        declared = self._declared[name].columns if name in self._declared else {}
        types = {own: each for own, each in declared.items() if isinstance(each, exp.DataType)}
        for each in listed if types else ():
            if each.name not in types:
                refuse(each, f"{name} has no column {each.name}{dialect.nearest(each.name, types)}")
        named = listed or [exp.to_identifier(each) for each in types]
        binder = Binder(renamed(self._query(query), named, insert).assigned(), self._library)
        if types:
            columns = [_stored(binder, c, types[c.name], insert) for c in binder.relation.known()]
            binder.relation = replace(binder.relation, columns=tuple(columns))
        if earlier := self.inserted.get(name):
            binder.relation = united([earlier, binder.relation], insert)
        self.inserted[name] = binder.relation


def _stored(binder: Binder, column: Column, declared: exp.DataType, tree: Tree) -> Column:
    """A result's column in the type that its table declares. A time stays in its form."""
    wanted = declared_type(declared)
    if not wanted.meets(column.type):
        refuse(
            tree, f"{column.name} is declared {wanted}, and the query gives {column.type}: CAST it"
        )
    if wanted.is_time or wanted == column.type != Type.DECIMAL:
        return column
    value = casts.cast(binder.of_column(column, tree), declared, tree)
    return replace(column, held_as=binder.hold(value), type=wanted)
