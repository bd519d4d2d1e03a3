"""Columns whose types a job declares: in a mapping, a dataclass or a `faust.Record`."""

import dataclasses
import types
import typing
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data import columns, numbers
from streamjoin.errors import JobError
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Flags

Schema = Mapping[str, type] | type
_TYPES = (float, int, str, bool)
DTYPES = {float: pl.Float64(), int: pl.Int64(), str: pl.String(), bool: pl.Boolean()}
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def types_of(schema: Schema) -> dict[str, type]:
    """The declared types. A class's lists, times and other such fields stay undeclared."""
    if isinstance(schema, Mapping):
        for column, kind in schema.items():
            if _required(kind) not in _TYPES:
                raise JobError(
                    f"a column is declared float, int, str or bool, and {column} is {kind!r}"
                )
    fields = schema if isinstance(schema, Mapping) else _fields(schema)
    return {name: _required(kind) for name, kind in fields.items() if _required(kind) in _TYPES}


def _fields(schema: Any) -> dict[str, Any]:
    # Faust is known by the shape of its records, so that it need not be imported.
    descriptors = getattr(getattr(schema, "_options", None), "descriptors", None)
    if isinstance(descriptors, Mapping):
        names = {name: each.input_name for name, each in descriptors.items()}
        hints = {name: each.type for name, each in descriptors.items()}
    elif dataclasses.is_dataclass(schema):
        names = {each.name: each.name for each in dataclasses.fields(schema)}
        hints = {each.name: each.type for each in dataclasses.fields(schema)}
    else:
        raise JobError(
            f"columns are a dict of types, a dataclass or a faust.Record, not {schema!r}"
        )
    holder = type("Fields", (), {"__annotations__": hints, "__module__": schema.__module__})
    try:
        return {names[name]: kind for name, kind in typing.get_type_hints(holder).items()}
    except NameError as error:
        raise JobError(f"cannot read the types of {schema.__name__}: {error}") from None


def _required(kind: Any) -> Any:
    """`float | None` is `float`, since any value may be missing."""
    if typing.get_origin(kind) not in (typing.Union, types.UnionType):
        return kind
    others = [each for each in typing.get_args(kind) if each is not types.NoneType]
    return others[0] if len(others) == 1 else kind


def apply(
    rows: pl.DataFrame, kinds: Mapping[str, type], times: Collection[str] = ()
) -> tuple[pl.DataFrame, dict[str, Flags]]:
    """The rows in those types, and the ones with a value that is not of its type.

    Columns of `times` may lose digits, since event time is read before.
    """
    faults, made = {}, rows.to_dict()
    for name, kind in kinds.items():
        column = json_rows.column(rows, name)
        typed, unfit = converted(column, kind)
        if unfit.any():
            faults[f"not {kind.__name__}: {name}"] = unfit
        if kind is float and name not in times and (rounded := _rounded(column, typed)).any():
            faults[f"not float: {name} has more digits than a float holds; declare it int"] = (
                rounded
            )
        made[name] = typed
    return columns.frame(made.values(), len(rows)) if kinds else rows, faults


def converted(column: pl.Series, kind: type) -> tuple[pl.Series, Flags]:
    """The column in that type, and which values do not fit it and are now null."""
    typed = _as(column, kind).alias(column.name)
    if typed.null_count() == column.null_count():
        return typed, np.zeros(len(column), np.bool_)
    return typed, typed.is_null().to_numpy() & ~columns.is_missing(column)


def _rounded(column: pl.Series, floats: pl.Series) -> Flags:
    rounded = columns.flags(floats.abs() >= numbers.EXACT_FLOATS)
    if not rounded.any():
        return rounded
    wholes = numbers.wholes(columns.exact(column)[0])
    return columns.flags(wholes != floats.cast(pl.Int128, strict=False))


def _as(column: pl.Series, kind: type) -> pl.Series:
    if kind is str:
        return columns.text(column)
    if kind is bool:
        words = columns.text(column).str.to_lowercase()
        return words.replace_strict(_BOOLEANS, default=None, return_dtype=pl.Boolean)
    if kind is float:
        values, bad = columns.numbers(column)
        return pl.Series(np.where(bad, np.nan, values), nan_to_null=True)
    if column.dtype == columns.JSON or column.dtype.is_integer():
        is_json = column.dtype == columns.JSON
        plain = (
            columns.scanned(column, np.empty(0))[0] if is_json else column.cast(int, strict=False)
        )
        if plain.null_count() == column.null_count():
            return plain
    exact = columns.exact(column)[0]
    # 21.0 is whole too, where a float holds it exactly.
    values = numbers.floats(exact).to_numpy()
    fits = (values == np.floor(values)) & (np.abs(values) < numbers.EXACT_FLOATS)
    whole = pl.Series(np.where(fits, values, np.nan), nan_to_null=True).cast(pl.Int64)
    return numbers.wholes(exact).fill_null(whole)
