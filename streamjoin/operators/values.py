"""A batch's columns and expressions, read as numbers or as text for aggregates."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.formats import times
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Flags, Floats, Ints
from streamjoin.operators import exact
from streamjoin.operators.exact import Pairs
from streamjoin.operators.expressions import Expression
from streamjoin.plan.schema import TimeSpelling
from streamjoin.windows.aggregates import Column, plain_name
from streamjoin.windows.durations import END, UNITS
from streamjoin.windows.layout import identity
from streamjoin.windows.spans import canonical


class BatchValues:
    """Reads each column or expression once. `faults` gathers the rows to reject, by the reason."""

    def __init__(
        self,
        rows: pl.DataFrame,
        expressions: Mapping[str | int, Expression] = {},
        form: str | None = None,
        timezone: str = "UTC",
        spellings: Mapping[str, TimeSpelling] = {},
    ) -> None:
        self._rows, self._expressions = rows, expressions
        self._form, self._timezone, self._spellings = form, timezone, spellings
        self._pairs: dict[str | int, Pairs] = {}
        self._columns: dict[str | int, pl.Series] = {}
        self._numbers: dict[str | int, Floats] = {}
        self._present: dict[str | int, Flags] = {}
        self.faults: dict[str, Flags] = {}

    def column(self, column: Column) -> pl.Series:
        if identity(column) not in self._columns:
            if isinstance(column, str):
                found = json_rows.column(self._rows, column)
            else:
                found, faults = self._expressions[identity(column)].single(self._rows)
                self.faults |= faults
            self._columns[identity(column)] = found
        return self._columns[identity(column)]

    def numbers(self, column: Column) -> Floats:
        if identity(column) not in self._numbers:
            values, bad = columns.numbers(self.column(column))
            if bad.any():
                self.faults[f"not a number: {column}"] = bad
            self._numbers[identity(column)] = values
        return self._numbers[identity(column)]

    def pairs(self, column: Column, dtype: pl.DataType) -> Pairs:
        """Exact numbers, for a result of this type. Only such a result takes a time or an Enum."""
        given = self.column(column)
        if dtype.is_temporal() or dtype == pl.Enum:
            return exact.split(given)[0]
        if given.dtype.is_temporal() or given.dtype == pl.Enum:
            given = columns.text(given)
        if identity(column) not in self._pairs:
            self._pairs[identity(column)], unfit = exact.split(given)
            if unfit.any():
                bad = unfit & columns.numbers(given)[1]
                self.faults[f"not a number: {column}"] = bad
                self.faults[f"too many digits: {column}; declare it a float"] = unfit & ~bad
            else:
                self._numbers[identity(column)] = self._pairs[identity(column)].high
        return self._pairs[identity(column)]

    def instants(self, column: Column) -> Pairs:
        """Times of any spelling, in the stream's epoch unit or else in nanoseconds."""
        given, unit = self.column(column), UNITS.get(self._form or "")
        pairs, unfit = exact.split(given)
        if unit and not unfit.any():
            return pairs
        spelling = self._spellings[plain_name(column) or ""]
        instants = times.read(given, self._timezone, spelling.unit, spelling.layout).values
        is_time = (instants != END) & (unfit | (not unit))
        high, low, _ = exact.split(pl.Series(instants // (unit or 1)))[0]
        self.faults[f"not a time: {column}"] = unfit & ~is_time
        return Pairs(
            np.where(is_time, high, pairs.high), np.where(is_time, low, pairs.low), unfit & ~is_time
        )

    def present(self, column: Column) -> Flags:
        if identity(column) not in self._present:
            self._present[identity(column)] = self._find_present(column)
        return self._present[identity(column)]

    def _find_present(self, column: Column) -> Flags:
        given = self.column(column)
        if given.dtype == pl.String:
            return given.is_not_null().to_numpy()
        if given.dtype == columns.JSON and identity(column) in self._numbers:
            return ~np.isnan(self._numbers[identity(column)])
        return ~columns.is_missing(given)

    def texts(self, column: Column) -> pl.Series:
        """What values are told apart by. Declared text is as it is."""
        given = self.column(column)
        if given.dtype == pl.String:
            return given
        return canonical(columns.text(given)).set(pl.Series(~self.present(column)), None)

    def codes(self, column: Column, categories: tuple[str, ...]) -> Ints:
        """Each value's place among the categories; -1 where it is missing, or none of them."""
        texts, places = canonical(self.texts(column)), np.arange(len(categories))
        codes = texts.replace_strict(categories, places, default=-1, return_dtype=pl.Int64)
        if (unknown := (codes < 0) & texts.is_not_null()).any():
            reason = f"unknown category: {column} is none of {', '.join(categories)}"
            self.faults[reason] = unknown.to_numpy()
        return codes.to_numpy()
