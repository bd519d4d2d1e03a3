"""A batch's columns and expressions, read as numbers or as text for aggregates."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Flags, Floats, Ints
from streamjoin.operators.expressions import Expression
from streamjoin.windows.aggregates import Column
from streamjoin.windows.layout import identity
from streamjoin.windows.spans import canonical


class BatchValues:
    """Each is worked out once. `faults` gathers the rows that must be rejected, by the reason."""

    def __init__(
        self, rows: pl.DataFrame, expressions: Mapping[str | int, Expression] = {}
    ) -> None:
        self._rows, self._expressions = rows, expressions
        self._columns: dict[str | int, pl.Series] = {}
        self._numbers: dict[str | int, Floats] = {}
        self.faults: dict[str, Flags] = {}

    def _column(self, column: Column) -> pl.Series:
        if identity(column) not in self._columns:
            if isinstance(column, str):
                found = json_rows.column(self._rows, column)
            else:
                result, faults = self._expressions[identity(column)].evaluate(self._rows)
                found = result.to_series()
                self.faults |= faults
            self._columns[identity(column)] = found
        return self._columns[identity(column)]

    def numbers(self, column: Column) -> Floats:
        if identity(column) not in self._numbers:
            values, bad = columns.numbers(self._column(column))
            if bad.any():
                self.faults[f"not a number: {column}"] = bad
            self._numbers[identity(column)] = values
        return self._numbers[identity(column)]

    def present(self, column: Column) -> Flags:
        if identity(column) in self._numbers:
            return ~np.isnan(self._numbers[identity(column)])
        return ~columns.is_missing(self._column(column))

    def texts(self, column: Column) -> pl.Series:
        texts = canonical(columns.text(self._column(column)))
        return texts.set(pl.Series(~self.present(column)), None)

    def codes(self, column: Column, categories: tuple[str, ...]) -> Ints:
        """Each value's place among the categories; -1 where it is missing, or none of them."""
        texts, places = self.texts(column), np.arange(len(categories))
        codes = texts.replace_strict(categories, places, default=-1, return_dtype=pl.Int64)
        if (unknown := (codes < 0) & texts.is_not_null()).any():
            reason = f"unknown category: {column} is none of {', '.join(categories)}"
            self.faults[reason] = unknown.to_numpy()
        return codes.to_numpy()
