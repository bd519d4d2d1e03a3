"""Cutting rows down to the columns that later steps want, and giving those their types."""

import polars as pl

from streamjoin.data import columns
from streamjoin.formats.json import json_rows
from streamjoin.operators import kinds
from streamjoin.plan.schema import Demand, Field
from streamjoin.plan.uses import Need


class Projection:
    def __init__(self, demand: Demand) -> None:
        self._all, self._types = demand.rest, demand.types()
        keys = [name for name, use in demand.uses if use == "key"]
        # A join leaves a key's column out of its results, so a key stays within its object.
        self._whole = {*demand.names, *(name[:i] for name in keys for i in _dots(name))}
        self._paths = [
            name
            for name in demand.names
            if _dots(name) and self._whole.isdisjoint(name[:i] for i in _dots(name))
        ]

    def pruned(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Of an object that is wanted only for `device.id`, that path becomes a column."""
        if self._all:
            return rows
        kept = {column.name: column for column in rows if column.name in self._whole}
        for path in self._paths:
            if (found := json_rows.find(rows, path)) is not None:
                kept[path] = found
        return columns.frame(kept.values(), len(rows))

    def typed(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Each undeclared column in the type that all its uses need.

        One that is also written out stays as it came. So does one with a value that does not fit,
        since only a step that needs that value may reject its row.
        """
        if self._all:
            return rows
        made = (self._typed(c) if c.dtype == columns.JSON else c for c in self.pruned(rows))
        return columns.frame(made, len(rows))

    def _typed(self, column: pl.Series) -> pl.Series:
        use = self._types.get(column.name)
        if use == "number":
            typed, unfit = columns.exact(column)
        elif use == "float":
            floats, unfit = columns.numbers(column)
            typed = pl.Series(column.name, floats, nan_to_null=True)
        elif use in ("str", "bool"):
            values = kinds.read(column, Need(use), Field(), "UTC", ())
            return (
                column if any(each.any() for each in values.faults.values()) else values.take(None)
            )
        else:
            return column
        return column if unfit.any() else typed


def _dots(name: str) -> list[int]:
    return [i for i, letter in enumerate(name) if letter == "."]
