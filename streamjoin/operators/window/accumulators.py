"""Rows into the states that `windows.layout` describes, and states back into values.

A value that floats cannot hold lies beside the states, which point to it. Pointers count from 1
and rise as rows come, so they also settle what order leaves tied.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import OURS
from streamjoin.data.keys import Keys
from streamjoin.data.numbers import NUMBER
from streamjoin.kernels.arrays import Flags, Floats, Floats2D, Ints
from streamjoin.kernels.compiling import kernel
from streamjoin.operators import exact
from streamjoin.operators.exact import Pairs
from streamjoin.operators.values import BatchValues
from streamjoin.plan.reductions import is_text, result_type
from streamjoin.state.row_buffer import RowBuffer
from streamjoin.windows import holding, sketches
from streamjoin.windows.aggregates import Moments, Part
from streamjoin.windows.layout import LATEST_ROW, Layout, write_ranks
from streamjoin.windows.merging import TEXT, Rules
from streamjoin.windows.spans import canonical

# The rest of an extreme that came as a float. No whole number or decimal has so small a one.
FLOAT_MARK = 1e-300
_LEAST_WORTH_COMPACTING = 200_000
_OF_TYPE = f" {OURS}as "


class States(NamedTuple):
    """States that stand alone: they have their values with them, in place of pointers."""

    slots: Floats
    values: dict[str, pl.Series]

    def take(self, rows: Ints) -> "States":
        return States(self.slots.take(rows, 0), {n: each[rows] for n, each in self.values.items()})


def sign_of(part: Part) -> int:
    return -1 if part.kind in ("max", "last", "top", "arg_max") else 1


def _seeks_least(part: Part) -> bool:
    return part.typed and part.kind != "sum"


def _count_slot(part: Part) -> int:
    return 2 if part.kind in ("sum", "mean") else 0


def set_empty(part: Part, slots: Floats, rows: Flags) -> None:
    slots[rows] = np.inf if _seeks_least(part) else 0


def set_unknown(part: Part, slots: Floats, rows: Flags) -> None:
    set_empty(part, slots, rows)
    if _seeks_least(part):
        slots[rows, :2] = TEXT, 0
        slots[rows, -1] = np.inf if part.size > 1 else 0
    else:
        slots[rows, _count_slot(part)] = np.nan


class Accumulators:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.width = layout, layout.width
        # The parts that come from a row's values.
        self.parts = [part for part in layout.merged if part is not LATEST_ROW]
        # By a part's name, the type of what it has compared or added.
        self.types: dict[str, pl.DataType] = {}
        self._carried = {part: RowBuffer() for part in self.parts if layout.carries(part)}
        self._counts = dict.fromkeys(self._carried, 0)
        self._texts = Keys()
        self._held_when_compacted = 0

    def rules(self) -> Rules:
        return Rules(self.layout.ops, *self._texts.buffers())

    def emptied(self) -> "Accumulators":
        """A copy with the same column types and no values."""
        made = Accumulators(self.layout)
        made.types = self.types
        return made

    def lift(self, values: BatchValues, time: Ints, order: Ints) -> States:
        """The state of each row on its own."""
        states = States(np.zeros((len(time), self.layout.row_width)), {})
        # Typed parts first: what has been read exactly need not be read again as floats.
        for part in sorted(self.parts, key=lambda part: not part.typed):
            slots = states.slots[:, self.layout.slots(part)]
            if part.keeps_rows:
                continue
            if part.kind == "count":
                slots[:, 0] = values.present(part.columns[0]) if part.columns else 1
            elif part.kind == "held":
                holding.lift(_held(part, values), slots)
            elif part.is_sketch:
                _lift_sketched(part, values, slots)
            elif part.kind == "tally":
                _lift_categories(part, values, slots)
            elif (
                part.kind == "mean"
                and (dtype := values.column(part.columns[0]).dtype) == pl.Duration
            ):
                self.types[self.layout.name(part)] = dtype
                high, low, _ = values.pairs(part.columns[0], dtype)
                rows = ~np.isnan(high)
                slots[rows, 0], slots[rows, 1], slots[rows, 2] = high[rows], low[rows], 1
            elif not part.typed:
                _lift_floats(part, values, slots)
            elif part.kind == "sum":
                _write_sums(states.slots, self.layout.slots(part).start, *self._pairs(part, values))
            else:
                self._lift_least(part, values, time, order, states)
        return states

    def _lift_least(
        self, part: Part, values: BatchValues, time: Ints, order: Ints, states: States
    ) -> None:
        slots, sign = states.slots[:, self.layout.slots(part)], sign_of(part)
        if part.kind in ("first", "last"):
            write_ranks(slots, time, order, sign)
            missing = np.zeros(len(time), np.bool_)
        else:
            pairs, at = self._pairs(part, values), self.layout.slots(part).start
            missing = np.isnan(pairs.high)
            # Where a row is picked, 7 and 7.0 are equal, and the earlier wins.
            mark = 0.0 if self.layout.carries(part) else FLOAT_MARK
            _write_extremes(states.slots, at, sign, mark, *pairs)
            if self._compares_text(part):
                states.values[self.layout.text_name(part)] = columns.text(
                    values.column(part.columns[0])
                )
                slots[:, 0] = TEXT
            if part.picks_row:
                write_ranks(slots[:, 2:], time, order, 1)
            elif part.size > 1:
                slots[:, 2:] = np.inf
        if part in self._carried:
            missing |= ~values.present(part.columns[-1])
            states.values[self.layout.value_name(part)] = values.column(part.columns[-1])
        slots[np.flatnonzero(missing)] = np.inf

    def _compares_text(self, part: Part) -> bool:
        return is_text(self.types.get(self.layout.name(part)))

    def _pairs(self, part: Part, values: BatchValues) -> Pairs:
        """What a part compares or adds. For text, only whether there is any."""
        column, name = part.columns[0], self.layout.name(part)
        if self.layout.is_time(column) and part.kind not in ("sum", "top", "bottom"):
            dtype = values.column(column).dtype
            if dtype in (columns.JSON, pl.String):
                return values.instants(column)
        dtype, known = result_type(part, values.column(column).dtype), self.types.get(name)
        is_new = dtype != known and (dtype != NUMBER or values.present(column).any())
        if is_new and not self.learn(name, dtype):
            reason = f"cannot compare: {column} was {known}, and is {dtype}"
            values.faults[reason] = values.present(column)
        if is_text(dtype):
            present = values.present(column)
            return Pairs(np.where(present, 0.0, np.nan), np.zeros(len(present)), ~present)
        return values.pairs(column, dtype)

    def learn(self, part: str, dtype: pl.DataType) -> bool:
        """Returns whether values of this type can be compared with the part's earlier ones."""
        if common := _common(self.types.get(part) or dtype, dtype):
            self.types[part] = common
        return common is not None

    def saved_types(self, rows: int = 1) -> pl.DataFrame:
        """Nulls of each part's type. A rescale would drop a table without rows.

        The names tell the types too, so that tasks' tables are joined with no type lost.
        """
        named = {f"{part}{_OF_TYPE}{dtype}": dtype for part, dtype in self.types.items()}
        return pl.DataFrame(schema=named).clear(rows)

    def learn_saved(self, types: Iterable[pl.Series]) -> list[str]:
        """Returns a fault for each type that cannot be compared with its part's earlier ones."""
        own, faults = set(map(self.layout.name, self.layout.merged)), []
        for each in types:
            part = each.name.partition(_OF_TYPE)[0]
            if part in own and not self.learn(part, each.dtype):
                faults.append(f"cannot compare: {part} is now {each.dtype}")
        return faults

    def rank(self, slots: Floats, time: Ints, order: Ints) -> None:
        if self.layout.ranked:
            write_ranks(slots[:, self.layout.slots(LATEST_ROW)], time, order, -1)

    def store(self, states: States) -> Floats:
        """Put the values aside, and point to them."""
        for part in self.parts if states.values else ():
            slots = states.slots[:, self.layout.slots(part)]
            if (texts := states.values.get(self.layout.text_name(part))) is not None:
                rows = np.flatnonzero((slots[:, 0] == TEXT) & texts.is_not_null().to_numpy())
                slots[rows, 1] = sign_of(part) * (1 + self._texts.number(texts[rows].cast(str)))
            if part in self._carried:
                self._carried[part].add(
                    states.values[self.layout.value_name(part)].to_frame("value")
                )
                pointers = self._counts[part] + 1.0 + np.arange(len(slots))
                self._counts[part] += len(slots)
                slots[:, -1] = -pointers if part.kind == "last" else pointers
                slots[slots[:, 0] == np.inf, -1] = np.inf
        return states.slots

    def fetch(self, slots: Floats) -> States:
        """The reverse of `store`."""
        values = {}
        for part in self.parts:
            own = slots[:, self.layout.slots(part)]
            if self._compares_text(part):
                rows = (own[:, 0] == TEXT) & (own[:, 1] != 0)
                texts = self._texts.texts(_places(own[rows, 1]))
                values[self.layout.text_name(part)] = _spread(texts, rows)
            if part in self._carried:
                rows = (own[:, 0] != np.inf) & (own[:, -1] != 0)
                found = self._carried[part].take(_places(own[rows, -1]))
                carried = found.get_column("value", default=pl.Series(dtype=pl.Null))
                values[self.layout.value_name(part)] = _spread(carried, rows)
        return States(slots, values)

    def compact(self, arrays: Sequence[Floats]) -> None:
        """Free the values that no state in `arrays` points to, whenever that may be half of all."""
        if self._held() < 2 * self._held_when_compacted + _LEAST_WORTH_COMPACTING:
            return
        for part, buffer in self._carried.items():
            last = self.layout.slots(part).stop - 1
            used = _renumber([(each[:, last], each[:, last] != np.inf) for each in arrays])
            self._carried[part], self._counts[part] = RowBuffer(), len(used)
            self._carried[part].add(columns.detached(buffer.take(used)))
        firsts = [self.layout.slots(part).start for part in self.parts if _seeks_least(part)]
        used = _renumber([(a[:, at + 1], a[:, at] == TEXT) for a in arrays for at in firsts])
        texts, self._texts = self._texts.texts(used), Keys()
        self._texts.number(texts)
        self._held_when_compacted = self._held()

    def _held(self) -> int:
        return self._texts.count + sum(self._counts.values())

    def size(self) -> int:
        return self._texts.size() + sum(buffer.size() for buffer in self._carried.values())

    def make_unknown(self, slots: Floats, rows: Flags) -> None:
        for part in self.parts if rows.any() else ():
            set_unknown(part, slots[:, self.layout.slots(part)], rows)

    def is_unknown(self, part: Part, slots: Floats) -> Flags:
        own = slots[:, self.layout.slots(part)]
        if not _seeks_least(part):
            return np.isnan(own[:, _count_slot(part)])
        is_text: Flags = own[:, 0] == TEXT
        return is_text & (own[:, 1] == 0) if self._compares_text(part) else is_text

    def read(self, part: Part, states: States) -> tuple[Any, Flags]:
        """A part as `Aggregate.finish` gets it, and in which states it has overflowed.

        What is held needs its window's bounds, and is left as slots.
        """
        slots, fine = states.slots[:, self.layout.slots(part)], np.zeros(len(states.slots), bool)
        if (unknown := self.is_unknown(part, states.slots)).any():
            slots = slots.copy()
            set_empty(part, slots, unknown)
        if self.layout.carries(part):
            return states.values[self.layout.value_name(part)], fine
        if part.kind in ("count", "tally"):
            return slots[:, 0] if part.kind == "count" else slots, fine
        if part.kind == "held":
            return slots, fine
        if part.is_sketch:
            bodies = states.slots[:, self.layout.body(part)]
            return sketches.Sketches(slots[:, 0], slots[:, 1], bodies), fine
        if part.kind == "mean":
            mean = slots[:, 0] / slots[:, 2]
            if duration := self.types.get(self.layout.name(part)):
                ticks = pl.Series(mean / exact.tick(duration), nan_to_null=True)
                return ticks.cast(pl.Int64).cast(duration), fine
            return mean, ~np.isfinite(slots[:, 0])
        if not part.typed:
            n = len(part.columns)
            moments = Moments(slots[:, 0], slots[:, 1 : 1 + n], slots[:, 1 + n :].reshape(-1, n, n))
            return moments, np.asarray(~np.isfinite(slots).all(axis=1))
        dtype = self.types.get(self.layout.name(part), NUMBER)
        if part.kind == "sum":
            high = np.where(np.isfinite(slots[:, 0]) & (slots[:, 2] > 0), slots[:, 0], np.nan)
            total, unfit = exact.join(Pairs(high, slots[:, 1], slots[:, 3] > 0), dtype)
            return total, unfit | ~np.isfinite(slots[:, 0])
        if is_text(dtype):
            # A job stored in format 1 read its text as numbers.
            earlier = columns.text(_extreme(slots, sign_of(part), NUMBER))
            return states.values[self.layout.text_name(part)].fill_null(earlier).cast(dtype), fine
        ranked = [_extreme(slots[:, 2 * i :], sign_of(part), dtype) for i in range(part.size)]
        return ranked if part.kind in ("top", "bottom") else ranked[0], fine


def _extreme(slots: Floats, sign: int, dtype: pl.DataType) -> pl.Series:
    high = np.where(np.isinf(slots[:, 0]), np.nan, sign * slots[:, 0])
    return exact.join(Pairs(high, sign * slots[:, 1], slots[:, 1] == FLOAT_MARK), dtype)[0]


def _common(known: pl.DataType, new: pl.DataType) -> pl.DataType | None:
    """The type that holds the values of both, if they can be compared."""
    if known == new:
        return new
    if is_text(known) or is_text(new):
        # Otherwise the column has been declared anew, and what was compared as text is unknown.
        return pl.String() if is_text(known) and is_text(new) else new
    if pl.Enum in (known, new):
        return None
    if known.is_temporal() or new.is_temporal():
        return min(known, new, key=exact.tick) if type(known) is type(new) else None
    if isinstance(known, pl.Decimal) and isinstance(new, pl.Decimal):
        return pl.Decimal(38, max(known.scale, new.scale))
    return NUMBER


def _places(pointers: Floats) -> Ints:
    return np.abs(pointers).astype(np.int64) - 1


def _spread(values: pl.Series, rows: Flags) -> pl.Series:
    """The values in the flagged rows, and null in the others."""
    if len(values) == len(rows):
        return values
    return values.gather(pl.Series(np.cumsum(rows) - 1).set(pl.Series(~rows), None))


def _renumber(slots: Sequence[tuple[Floats, Flags]]) -> Ints:
    """Close up the pointers in the flagged rows, in place. Returns where they used to point."""
    flagged = [(each, rows & (each != 0)) for each, rows in slots]
    places = [_places(each[rows]) for each, rows in flagged]
    is_used = np.bincount(np.concatenate([np.empty(0, np.int64), *places])) > 0
    new = np.cumsum(is_used)
    for (each, rows), old in zip(flagged, places, strict=True):
        each[rows] = np.copysign(new[old], each[rows])
    return np.flatnonzero(is_used)


@kernel
def _write_sums(slots: Floats2D, at: int, high: Floats, low: Floats, is_float: Flags) -> None:
    for row in range(len(high)):
        if not np.isnan(high[row]):
            slots[row, at], slots[row, at + 1] = high[row], low[row]
            slots[row, at + 2], slots[row, at + 3] = 1, is_float[row]


@kernel
def _write_extremes(
    slots: Floats2D, at: int, sign: int, mark: float, high: Floats, low: Floats, is_float: Flags
) -> None:
    for row in range(len(high)):
        slots[row, at] = sign * high[row]
        slots[row, at + 1] = mark if is_float[row] else sign * low[row]


def _lift_categories(part: Part, values: BatchValues, slots: Floats) -> None:
    codes = np.array(list(map(values.codes, part.columns, part.categories)))
    rows = np.flatnonzero((codes >= 0).all(axis=0))
    slots[rows, np.ravel_multi_index(tuple(codes[:, rows]), tuple(map(len, part.categories)))] = 1


def _held(part: Part, values: BatchValues) -> Floats:
    if not part.categories:
        return values.numbers(part.columns[0])
    texts = values.texts(part.columns[0])
    # A column of states has few different texts, and spelling one canonically is slow.
    different = texts.unique().drop_nulls()
    alike = different.filter(canonical(different) == canonical(pl.Series(part.categories[0])))
    return texts.is_in(alike.implode()).cast(pl.Float64).to_numpy()


def _lift_sketched(part: Part, values: BatchValues, slots: Floats) -> None:
    if part.kind == "hashes":
        texts = values.texts(part.columns[0])
        present, given = texts.is_not_null().to_numpy(), sketches.hashes(*columns.buffers(texts))
    else:
        given = values.numbers(part.columns[0])
        present = np.isfinite(given)
    slots[:, 0], slots[:, 1] = present, np.where(present, given, 0)


def _lift_floats(part: Part, values: BatchValues, slots: Floats) -> None:
    given = [values.numbers(column) for column in part.columns]
    if part.kind == "mean":
        slots[:, 0], slots[:, 2] = given[0], 1
    else:
        means = [given[0] - given[1], given[0]] if part.kind == "pairs" else given
        slots[:, 0] = 1
        for slot, column in enumerate(means, 1):
            slots[:, slot] = column
    for column in given:
        slots[np.flatnonzero(np.isnan(column))] = 0
