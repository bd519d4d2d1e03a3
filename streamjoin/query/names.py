"""Finding what a name in a query stands for."""

from collections.abc import Sequence

from sqlglot import exp

from streamjoin.query.dialect import Tree, nearest, refuse
from streamjoin.query.relations import Column, Relation

_CLOCK_WORDS = {"LOCALTIME", "LOCALTIMESTAMP", "CURRENT_TIMESTAMP", "CURRENT_DATE", "CURRENT_TIME"}
NO_CLOCK = (
    "processing time is not supported, since a replay would give other results: use event time, "
    "or _timestamp, the time of a Kafka message"
)


def split(tree: exp.Column, tables: Sequence[str]) -> tuple[str | None, str, list[str]]:
    """A table, a column, and the path of a field within that."""
    first, *rest = (each.name for each in tree.parts)
    return (first, rest[0], rest[1:]) if rest and first in tables else (None, first, rest)


def resolve(relation: Relation, tree: exp.Column) -> tuple[list[Column], list[str]]:
    """The column; or several, of which only the rows can tell the one that exists. And a path."""
    table, name, path = split(tree, relation.tables)
    if not (table or path or tree.this.args.get("quoted")) and name.upper() in _CLOCK_WORDS:
        refuse(tree, NO_CLOCK)
    return find(relation, table, name, tree, dotted=bool(path)), path


def find(
    relation: Relation, table: str | None, name: str, tree: Tree, *, dotted: bool = False
) -> list[Column]:
    known, possible = relation.candidates(table, name)
    if len({each.held_as for each in known}) > 1:
        ways = " or ".join(dict.fromkeys(f"{each.table}.{name}" for each in known if each.table))
        refuse(tree, f"{name} is ambiguous: {f'write {ways}' if ways else 'name each anew'}")
    if not (known or possible):
        names = [each.name for each in relation.known() if table in (None, each.table)]
        if dotted and not table:
            refuse(
                tree, f"there is no table or column {name}{nearest(name, relation.tables + names)}"
            )
        refuse(
            tree,
            f"{f'{table} has' if table else 'there is'} no column {name}{nearest(name, names)}",
        )
    return known[:1] or possible


def spelling(relation: Relation, tree: Tree) -> str:
    """The same for expressions that differ only in how they name their columns and functions."""

    def plain(part: Tree) -> Tree:
        if isinstance(part, exp.Column) and not part.is_star:
            table, name, path = split(part, relation.tables)
            known, possible = relation.candidates(table, name)
            return exp.var(
                repr(
                    [
                        *(each.held_as for each in known[:1] or possible),
                        name * (not known and not possible),
                        *path,
                    ]
                )
            )
        return part

    return repr(tree.unnest().transform(plain).sql(normalize_functions="upper", comments=False))
