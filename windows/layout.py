"""The state of a set of aggregates: lifting rows into it, and finishing it into results."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import polars as pl

from streamjoin.kernels.arrays import Flags, Floats, Ints
from streamjoin.windows.aggregates import Aggregate, Column, Moments, Part
from streamjoin.windows.kernels import ADD, LEAST, LOWEST, MOMENTS
from streamjoin.windows.spans import Spans


class Values(Protocol):
    """A batch's columns, read as each part needs them."""

    def numbers(self, column: Column) -> Floats: ...
    def present(self, column: Column) -> Flags: ...
    def texts(self, column: Column) -> pl.Series: ...
    def codes(self, column: Column, categories: tuple[str, ...]) -> Ints: ...


def identity(column: Column) -> str | int:
    """Expressions have no equality, so only the same object is the same expression."""
    return column if isinstance(column, str) else id(column)


def _identity(part: Part) -> tuple[object, ...]:
    return part.kind, part.size, part.categories, *map(identity, part.columns)


# The latest row of a window, whose order the window's result takes.
_LATEST_ROW = Part("last")


class Layout:
    def __init__(
        self, aggregates: Mapping[str, Aggregate], order_width: int, *, ranked: bool = False
    ) -> None:
        """Rows are ordered by time, then by `order_width` numbers. If `ranked`, so are results."""
        self.aggregates = aggregates
        parts = [part for aggregate in aggregates.values() for part in aggregate.parts]
        unique = {_identity(part): part for part in parts + [_LATEST_ROW] * ranked}
        self.kept = [part for part in unique.values() if part.keeps_rows]
        self._merged = [part for part in unique.values() if not part.keeps_rows]
        self._slots: dict[tuple[object, ...], slice] = {}
        ops: list[tuple[int, int, int]] = []
        self.width = 0
        for part in self._merged:
            op, width = _operation(part, order_width)
            if op == ADD:
                ops += [(op, self.width + slot, 1) for slot in range(width)]
            else:
                ops.append((op, self.width, width))
            slots = 1 + width + width * width if op == MOMENTS else width
            self._slots[_identity(part)] = slice(self.width, self.width + slots)
            self.width += slots
        self.width = max(self.width, 1)
        self.ops = np.array(ops, np.int64).reshape(-1, 3)

    def lift(self, values: Values, time: Ints, order: Ints) -> Floats:
        """The state of each row on its own."""
        states = np.zeros((len(time), self.width))
        for part in self._merged:
            slots = states[:, self._slots[_identity(part)]]
            if part.kind == "count":
                slots[:, 0] = values.present(part.columns[0]) if part.columns else 1
            elif part.kind == "tally":
                _lift_categories(part, values, slots)
            else:
                _lift_numbers(part, values, [time, *order.T], slots)
        return states

    def keep(self, values: Values) -> list[pl.Series]:
        """The columns that aggregates of whole rows need."""
        return [
            (
                values.texts(column)
                if part.kind != "numbers"
                else pl.Series(values.numbers(column), nan_to_null=True)
            ).alias(name)
            for part in self.kept
            for name, column in zip(self._names(part), part.columns, strict=True)
        ]

    def _names(self, part: Part) -> list[str]:
        number = [_identity(each) for each in self.kept].index(_identity(part))
        return [f"kept {number}.{i}" for i in range(len(part.columns))]

    def finish(self, states: Floats, spans: Callable[[list[str]], Spans] | None) -> list[pl.Series]:
        """The aggregates' columns, with a row for each state."""
        results = []
        for name, aggregate in self.aggregates.items():
            parts = [
                spans(self._names(part)) if spans and part.keeps_rows else self._read(part, states)
                for part in aggregate.parts
            ]
            with np.errstate(all="ignore"):
                result = aggregate.finish(*parts)
            fields = result if isinstance(result, dict) else {"": result}
            results += [
                pl.Series(f"{name}_{field}" if field else name, column, nan_to_null=True)
                for field, column in fields.items()
            ]
        return results

    def order(self, states: Floats) -> Ints:
        """The time and order of each state's latest row. Has no columns unless `ranked`."""
        halves = -states[:, self._slots.get(_identity(_LATEST_ROW), slice(0))].astype(np.int64)
        return halves[:, ::2] << 32 | halves[:, 1::2]

    def _read(self, part: Part, states: Floats) -> Any:
        slots = states[:, self._slots[_identity(part)]]
        if part.kind in ("moments", "pairs"):
            n = len(part.columns)
            return Moments(slots[:, 0], slots[:, 1 : 1 + n], slots[:, 1 + n :].reshape(-1, n, n))
        if part.kind in ("count", "sum"):
            return slots[:, 0]
        if part.kind == "tally":
            return slots
        if part.kind in ("top", "bottom"):
            return np.where(slots == np.inf, np.nan, -slots if part.kind == "top" else slots)
        value = -slots[:, 0] if part.kind == "max" else slots[:, -1]
        return np.where(slots[:, 0] == np.inf, np.nan, value)


def _operation(part: Part, order_width: int) -> tuple[int, int]:
    """How a part merges, and the width that `kernels.merge` knows it by."""
    if part.kind in ("moments", "pairs"):
        return MOMENTS, len(part.columns)
    if part.kind in ("first", "last"):
        return LEAST, 2 * (1 + order_width) + len(part.columns)
    if part.kind in ("top", "bottom"):
        return LOWEST, part.size
    if part.kind in ("min", "max"):
        return LEAST, 1
    return ADD, math.prod(map(len, part.categories))


def _lift_categories(part: Part, values: Values, slots: Floats) -> None:
    codes = np.array(list(map(values.codes, part.columns, part.categories)))
    rows = np.flatnonzero((codes >= 0).all(axis=0))
    slots[rows, np.ravel_multi_index(tuple(codes[:, rows]), tuple(map(len, part.categories)))] = 1


def _lift_numbers(part: Part, values: Values, ranks: list[Ints], slots: Floats) -> None:
    columns: list[Any] = [values.numbers(column) for column in part.columns]
    sign = -1 if part.kind in ("max", "last", "top") else 1
    if part.kind == "moments":
        columns = [1, *columns]
    elif part.kind == "pairs":
        columns = [1, columns[0] - columns[1], columns[0]]
    elif part.kind in ("first", "last"):
        # A float holds only half of a 64-bit number exactly.
        halves = [half for rank in ranks for half in (rank >> 32, rank & 0xFFFFFFFF)]
        columns = [*(sign * half.astype(np.float64) for half in halves), *columns]
    elif sign < 0:
        columns = [-columns[0]]
    for slot, column in enumerate(columns):
        slots[:, slot] = column
    if part.size > 1:
        slots[:, 1:] = np.inf
    nothing = 0 if part.kind in ("sum", "moments", "pairs") else np.inf
    for name in part.columns:
        slots[np.isnan(values.numbers(name))] = nothing
