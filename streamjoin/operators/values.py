"""A batch's columns and expressions, read as numbers or as text for aggregates."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from streamjoin import columns
from streamjoin.formats import json_rows
from streamjoin.operators.expressions import Expression
from streamjoin.windows.aggregates import Column
from streamjoin.windows.arrays import Flags, Floats
from streamjoin.windows.layout import identity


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
        """21, 21.0 and "21" are one value, but "007" is not 7."""
        found = self._column(column)
        texts = columns.text(found)
        number = texts.cast(pl.Float64, strict=False) + 0.0
        fractional = texts.str.contains("[.eE]") & number.is_finite()
        shortest = number.cast(pl.String).str.strip_suffix(".0")
        texts = shortest.zip_with(fractional.fill_null(False), texts)
        return texts.set(pl.Series(~self.present(column)), None)
