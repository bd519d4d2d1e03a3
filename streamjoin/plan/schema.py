"""What the plan knows of a stream's columns, and what later steps want of them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import polars as pl

# How a step reads a column that has no type of its own. A typed column is read as it is.
Use = Literal[
    # Not converted at all; only whether it is missing; by its text, as keys compare.
    "carried",
    "presence",
    "key",
    # In its own JSON kind, but that quoted numbers are: text; numbers, other than codes such as
    # 007; numbers; and numbers while other text is read as a time.
    "any",
    "choice",
    "numeric",
    "difference",
    # An exact integer or a float; the same where 21.0 does for 21; the nearest float.
    "number",
    "real",
    "float",
    "str",
    "bool",
    "time",
]
NUMBERS: frozenset[Use] = frozenset({"number", "real", "float"})


@dataclass(frozen=True)
class TimeSpelling:
    """With neither, a time is ISO 8601, or an epoch number whose size tells its unit."""

    unit: str | None = None
    layout: str | None = None


@dataclass(frozen=True)
class Field:
    # None where the input decides: the column is typed in a DataFrame, and undeclared in JSON.
    dtype: pl.DataType | None = None
    # Set if it holds event time or a window's bound, in whatever form.
    time: TimeSpelling | None = None
    # In a key, NA is text.
    is_key: bool = False


@dataclass(frozen=True)
class Schema:
    fields: Mapping[str, Field] = field(default_factory=dict)
    # Whether rows may have other columns too, which are carried as they come.
    rest: bool = True
    # Of the epoch times that steps write, where the source names it.
    epoch_unit: str | None = None

    def __getitem__(self, name: str) -> Field:
        return self.fields.get(
            name, Field(time=TimeSpelling("ms") if name == "_timestamp" else None)
        )

    def keyed(self, key: Collection[str]) -> "Schema":
        fields = {name: replace(self[name], is_key=name in key) for name in (*self.fields, *key)}
        return replace(self, fields=fields)


@dataclass(frozen=True)
class Demand:
    """The columns, or paths such as `device.id`, that later steps read of a stream, and how."""

    uses: frozenset[tuple[str, Use]] = frozenset()
    # Whether they also want every other column, as an output does.
    rest: bool = False

    @staticmethod
    def of(uses: Iterable[tuple[str, Use]], *, rest: bool = False) -> "Demand":
        return Demand(frozenset(uses), rest)

    def __or__(self, other: "Demand") -> "Demand":
        return Demand(self.uses | other.uses, self.rest or other.rest)

    @property
    def names(self) -> list[str]:
        return sorted({name for name, _ in self.uses})

    def types(self) -> dict[str, Use]:
        """For each column, the one type that serves all its uses, or else `carried`."""
        types: dict[str, Use] = {}
        for name in self.names:
            uses = {use for each, use in self.uses if each == name}
            uses = uses - {"presence"} or uses
            if uses <= NUMBERS and uses != {"float"}:
                uses = {"number"}
            types[name] = uses.pop() if len(uses) == 1 else "carried"
        return types
