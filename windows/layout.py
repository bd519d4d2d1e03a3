"""Where each part of a set of aggregates lies in a state, and the name under which it is saved.

A state is a row of floats. An exact number is a pair of them: its nearest float and the rest.

    count, tally     a counter, or one for each combination of categories
    mean             the total as a pair, and how many values it is of
    sum              the same, and how many of those were floats
    min, max         a pair; top and bottom have `size` of them
    first, last      the row's rank, and a pointer to its value
    arg_min, arg_max a pair, a rank and a pointer; min and max of a time column have no rank
    moments, pairs   a count, the means and the co-moments
    held             as `holding` has it
    hashes, buckets  a count and one value; their bodies lie after all parts, and a row has none
    kept rows        a zero, so that these too can be unknown

A rank is the row's time and order, in halves of 32 bits. The least tuple wins a merge, so what
seeks the greatest is negated, and infinity stands for no value. A part that is unknown, because
rows came before it was added to the job, has NaN for its count or else wins every merge.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import cached_property

import numpy as np

from streamjoin.kernels.arrays import Floats, Ints
from streamjoin.windows.aggregates import Column, Part, label, plain_name
from streamjoin.windows.merging import (
    ADD,
    BODY_SLOTS,
    DISTINCT,
    HELD_SLOTS,
    HOLD,
    LEAST,
    LOWEST,
    MOMENTS,
    QUANTILES,
    SUM,
)

# The latest row of a window, whose order the window's result takes.
LATEST_ROW = Part("last")


def identity(column: Column) -> str | int:
    """A hashable identity.

    Expressions cannot be compared, so they count as equal only if identical.
    """
    return column if isinstance(column, str) else id(column)


def _identity(part: Part) -> tuple[object, ...]:
    return part.kind, part.size, part.categories, part.rollover, *map(identity, part.columns)


class Layout:
    def __init__(
        self,
        parts: Iterable[Part],
        order_width: int,
        *,
        ranked: bool,
        times: Collection[str] = (),
        spell: Callable[[Column], str] = label,
    ) -> None:
        """Rows are ordered by time, then by `order_width` numbers. If `ranked`, so are results."""
        unique = {_identity(part): part for part in [*parts, *[LATEST_ROW] * ranked]}
        self.order_width, self.ranked, self._times = order_width, ranked, times
        self.kept = [part for part in unique.values() if part.keeps_rows]
        self.merged, self._spell = list(unique.values()), spell
        self._slots: dict[tuple[object, ...], slice] = {}
        ops, at = [], 0
        for part in self.merged:
            op, width = self._operation(part)
            ops.append((op, at, width))
            slots = 1 + width + width * width if op == MOMENTS else width
            self._slots[_identity(part)] = slice(at, at + slots)
            at += slots
        self.width = self.row_width = max(at, 1)
        self.ops = np.array(ops, np.int64).reshape(-1, 3)
        self._bodies: dict[tuple[object, ...], slice] = {}
        for part, op_row in zip(self.merged, self.ops, strict=True):
            if body := BODY_SLOTS.get(op_row[0]):
                self._bodies[_identity(part)] = slice(self.width, self.width + body)
                op_row[2], self.width = self.width, self.width + body

    def _operation(self, part: Part) -> tuple[int, int]:
        """How a part merges, and the width that `merging.merge` knows it by."""
        if part.kind in ("moments", "pairs"):
            return MOMENTS, len(part.columns)
        if part.kind == "held":
            return HOLD, HELD_SLOTS
        if part.is_sketch:
            return DISTINCT if part.kind == "hashes" else QUANTILES, 2
        if part.kind in ("mean", "sum"):
            return SUM, 3 if part.kind == "mean" else 4
        if part.kind in ("top", "bottom"):
            return LOWEST, 2 * part.size
        if part.typed:
            pair = 0 if part.kind in ("first", "last") else 2
            return LEAST, pair + 2 * (1 + self.order_width) * part.picks_row + self.carries(part)
        return ADD, math.prod(map(len, part.categories))

    def is_time(self, column: Column) -> bool:
        return plain_name(column) in self._times

    def carries(self, part: Part) -> bool:
        """Whether its last slot points to a value of its last column, which is kept as it came."""
        if part.kind in ("min", "max"):
            return self.is_time(part.columns[0])
        return part.picks_row and part is not LATEST_ROW

    @cached_property
    def _names(self) -> dict[tuple[object, ...], str]:
        """Such as `top[3](value)`. Parts that are spelt alike are numbered."""
        names, seen = {}, Counter[str]()
        for part in self.merged:
            details = [str(part.size)] * (part.size > 1) + [", ".join(c) for c in part.categories]
            details += ["time"] * (self.carries(part) and not part.picks_row)
            details += [f"gains, rollover {part.rollover}"] * (part.rollover is not None)
            name = part.kind + "".join(f"[{each}]" for each in details)
            name += f"({', '.join(map(self._spell, part.columns))})"
            seen[name] += 1
            names[_identity(part)] = name if seen[name] == 1 else f"{name} {seen[name]}"
        return names

    def value_name(self, part: Part) -> str:
        """The name of the saved column that holds the values that a part carries."""
        return f"{self.name(part)} value"

    def text_name(self, part: Part) -> str:
        """The name of the saved column that holds the texts that a part compares."""
        return f"{self.name(part)} text"

    @cached_property
    def value_names(self) -> list[str]:
        return [name(part) for part in self.merged for name in (self.value_name, self.text_name)]

    def name(self, part: Part) -> str:
        return self._names[_identity(part)]

    def slots(self, part: Part) -> slice:
        return self._slots[_identity(part)]

    def body(self, part: Part) -> slice:
        return self._bodies[_identity(part)]

    def kept_names(self, part: Part) -> list[str]:
        return [f"{self.name(part)}[{i}]" for i in range(len(part.columns))]

    def order(self, states: Floats) -> Ints:
        """The time and order of each state's latest row. Has no columns unless `ranked`."""
        halves = -states[:, self.slots(LATEST_ROW) if self.ranked else slice(0)].astype(np.int64)
        return halves[:, ::2] << 32 | halves[:, 1::2]


def write_ranks(slots: Floats, time: Ints, order: Ints, sign: int) -> None:
    for i, rank in enumerate([time, *order.T]):
        slots[:, 2 * i], slots[:, 2 * i + 1] = sign * (rank >> 32), sign * (rank & 0xFFFFFFFF)
