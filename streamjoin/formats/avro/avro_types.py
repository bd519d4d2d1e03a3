"""The types of Avro's fields are final, though their values reach the decoder as JSON."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from streamjoin.data import columns
from streamjoin.formats.decoded import Decoded

# Each field's type. One that is nested, a time, a decimal or a union of several stays JSON.
Types = Mapping[str, Any]
# Stretches of messages that can share a batch: the first of each, and None if they are plain JSON.
Runs = Sequence[tuple[int, Types | None]]

_TYPES = {
    **dict.fromkeys(["string", "enum", "bytes", "fixed", "uuid"], pl.String),
    **dict.fromkeys(["int", "long"], pl.Int64),
    **dict.fromkeys(["float", "double"], pl.Float64),
    "boolean": pl.Boolean,
}


def of(schema: Any) -> Types:
    """Of a parsed schema."""
    if not isinstance(schema, dict):
        return {}
    named = schema.get("__named_schemas", {})

    def type_of(kind: Any) -> Any:
        if isinstance(kind, list):
            found = {type_of(each) for each in kind if each != "null"}
            return found.pop() if len(found) == 1 else columns.JSON
        if isinstance(kind, dict):
            return _TYPES.get(kind.get("logicalType") or kind["type"], columns.JSON)
        return type_of(named[kind]) if kind in named else _TYPES.get(kind, columns.JSON)

    return {field["name"]: type_of(field["type"]) for field in schema.get("fields", ())}


class RunFinder:
    """Schemas that agree on the fields that they share make one run."""

    def __init__(self) -> None:
        self.runs: list[tuple[int, Types | None]] = []
        self._members: set[int] = set()

    def add(self, message: int, types: Types | None) -> None:
        if id(types) in self._members:
            return
        first, known = self.runs[-1] if self.runs else (0, None)
        if known and types and all(known.get(name, kind) == kind for name, kind in types.items()):
            self.runs[-1] = first, {**known, **types}
            self._members.add(id(types))
        else:
            self.runs.append((message if self.runs else 0, types))
            self._members = {id(types)}


def typed(decoded: Decoded, runs: Runs) -> Decoded:
    firsts = [first for first, _ in runs]

    def make(names: Sequence[str], start: int, stop: int) -> list[pl.Series]:
        made = decoded.columns(names, start, stop)
        within = {
            bisect_right(firsts, decoded.message[row]) for row in (start, stop - 1) if start < stop
        }
        types = runs[within.pop() - 1][1] if len(within) == 1 and runs else None
        return [_as(each, types.get(each.name, columns.JSON)) for each in made] if types else made

    return replace(decoded, columns=make, cuts=firsts[1:])


def _as(column: pl.Series, dtype: Any) -> pl.Series:
    if dtype == columns.JSON:
        return column
    if dtype == pl.String:
        return columns.text(column)
    tokens = column.cast(pl.String)
    return tokens == "true" if dtype == pl.Boolean else tokens.cast(dtype)
