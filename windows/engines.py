"""The two ways to close windows: on a grid of times, or by counting rows taken in order.

Keys are small whole numbers. Saved state is tables whose `key` column holds those numbers. Loading
adds to what is held: any panes, and the queues of keys that have none.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import polars as pl

from streamjoin.kernels.arrays import Flags, Floats, Ints, argsort, grown
from streamjoin.windows import kernels as k
from streamjoin.windows.durations import END, START
from streamjoin.windows.grids import Grid
from streamjoin.windows.kinds import Window
from streamjoin.windows.merging import Rules

RESULTS_AT_ONCE = 65_536
_NOTHING = np.empty(0, np.int64)


def at_once(width: int) -> int:
    """How many states of so many slots to work on at a time."""
    return min(RESULTS_AT_ONCE, (1 << 22) // width)


class Merging(Protocol):
    """How wide a state is, and how two merge."""

    width: int

    def rules(self) -> Rules: ...


@dataclass(frozen=True)
class Closed:
    """Finished windows. Each covers its key's rows whose position is in [low, high)."""

    key: Ints
    # On a grid, the window's number. Otherwise the row that completed it, or -1 if silence did.
    number: Ints
    start: Ints
    end: Ints
    low: Ints
    high: Ints
    states: Floats

    def take(self, rows: Ints) -> "Closed":
        return Closed(*(field.take(rows, 0) for field in vars(self).values()))


def _ints(table: pl.DataFrame, *columns: str) -> Ints:
    return np.array([table[column].to_numpy() for column in columns], np.int64)


def array_of(column: pl.Series) -> Floats:
    """A saved table's column as an array, which may be read-only."""
    return column.to_numpy()


def array_column(name: str, slots: Floats) -> pl.Series:
    return pl.Series(name, slots.reshape(-1)).reshape((len(slots), slots.shape[1]))


class _Queued:
    """The arrays behind `kernels.Queues`."""

    def __init__(self, merging: Merging, item_fields: int) -> None:
        self.width, self._merging = merging.width, merging
        self.key_count = 0
        self.queues = k.Queues(
            merging.rules(),
            np.zeros((0, len(k.KEY_FIELDS)), np.int64),
            np.zeros((0, merging.width)),
            np.zeros((1, item_fields), np.int64),
            np.zeros((1, merging.width)),
            np.zeros(len(k.POOL_FIELDS), np.int64),
        )

    def reserve(self, keys: Ints) -> None:
        """Make room to push an item for each of `keys`."""
        self.key_count = max(self.key_count, int(keys.max(initial=-1)) + 1)
        room = int(self.queues.pool[k.HELD]) + len(keys) + 1
        queues, wanted = self.queues, (self.key_count, self.key_count, room, room)
        for array, length in zip(
            (queues.keys, queues.back, queues.items, queues.states), wanted, strict=True
        ):
            if length > len(array):
                # In place, so that a large array is never held twice. No view of these is kept.
                array.resize((length + len(array) // 8, array.shape[1]), refcheck=False)

    def current(self) -> k.Queues:
        """For kernels that merge: the texts that states point to may have moved."""
        return self.queues._replace(rules=self._merging.rules())

    def arrays(self) -> list[Floats]:
        return [self.queues.back, self.queues.states]

    def buffers(self, rows: int) -> tuple[Ints, Floats]:
        return np.empty((len(k.OUT_FIELDS), rows), np.int64), np.empty((rows, self.width))

    def size(self) -> int:
        return 8 * (5 + self.width) * (self.key_count + int(self.queues.pool[k.HELD]))

    def save(self) -> pl.DataFrame:
        listed = np.empty((3, self.queues.pool[k.HELD]), np.int64)
        k.list_items(self.queues, self.key_count, listed)
        key, item, front = listed
        items, keys = self.queues.items, self.queues.keys
        fields = {"stamp": k.STAMP, "time": k.TIME, "position": k.POSITION}
        return pl.DataFrame(
            {"key": key, "front": front.astype(bool)}
            | {
                name: items[item, at] if at < items.shape[1] else 0 * item
                for name, at in fields.items()
            }
            | {"rows": keys[key, k.ROWS], "seen": keys[key, k.SEEN]}
        ).with_columns(array_column("state", self.queues.states[item]))

    def load(self, saved: pl.DataFrame, keys: Ints, states: Floats) -> None:
        self.reserve(keys)
        fields = np.vstack([keys, _ints(saved, "front", "stamp", "time", "position")])
        k.load_items(self.current(), fields, states)
        self.queues.keys[keys, k.ROWS] = saved["rows"].to_numpy()
        self.queues.keys[keys, k.SEEN] = saved["seen"].to_numpy()


class GridWindows:
    """Rows merge into panes as they come, in any order. A pane is sealed when its first window
    closes, and then waits in its key's queue until its last one has."""

    def __init__(self, grid: Grid, merging: Merging, watermark: int) -> None:
        self.grid = grid
        self.first_open = grid.first_open(watermark)
        self._merging = merging
        self._queued = _Queued(merging, k.TIME)
        self._live = _NOTHING
        self._latest = START
        self._earliest = END
        self._count = 0
        self._table = np.zeros(64, np.int64)
        self._panes = np.zeros((0, 3), np.int64)
        self._states = np.zeros((0, merging.width))

    def add(self, keys: Ints, first: Ints, last: Ints, states: Floats) -> Flags:
        """Returns which rows began a pane."""
        if not len(keys):
            return np.empty(0, np.bool_)
        self._latest = max(self._latest, int(last.max()))
        self._earliest = min(self._earliest, int(first.min()))
        needed = self._count + len(keys)
        if needed * 4 > len(self._table) * 3:
            self._keep(np.arange(self._count), needed)
        self._panes, self._states = grown(self._panes, needed), grown(self._states, needed)
        held = self._table, self._panes, self._states, self._count
        found = np.empty(len(keys), np.int64)
        self._count = k.fold(self._merging.rules(), *held, keys, first, last, states, found)
        return found < 0

    def _keep(self, panes: Ints, room: int) -> None:
        """Hold just these panes, with a table that has room for so many."""
        self._table = np.zeros(1 << (room * 3 // 2 + 1).bit_length(), np.int64)
        k.keep_panes(panes, self._panes, self._states, self._table)
        self._count = len(panes)

    def drop(self, keys: Ints) -> None:
        """Forget all of these keys' panes."""
        dropped = np.isin(self._panes[: self._count, k.KEY], keys)
        self._keep(np.flatnonzero(~dropped), self._count)
        k.empty_queues(self._queued.current(), keys[keys < self._queued.key_count])
        self._live = self._live[self._queued.queues.keys[self._live, k.HEAD] > 0]

    def _seal(self, until: int) -> tuple[Ints, Floats]:
        panes, states = self._panes[: self._count], self._states[: self._count]
        if self._earliest >= until:
            return panes[:0], states[:0]
        is_sealed = panes[:, k.FIRST] < until
        sealed, rest = np.flatnonzero(is_sealed), np.flatnonzero(~is_sealed)
        sealed = sealed[argsort(panes[sealed, k.FIRST] + panes[sealed, k.LAST])]
        taken = panes.take(sealed, 0), states.take(sealed, 0)
        self._earliest = int(panes[:, k.FIRST].min(initial=END, where=~is_sealed))
        self._keep(rest, len(panes))
        return taken

    def advance(self, watermark: int) -> Iterator[Closed]:
        until = self.grid.first_open(watermark) if watermark < END else self._latest + 1
        if until <= self.first_open:
            return
        panes, states = self._seal(until)
        self._queued.reserve(panes[:, k.KEY])
        live = np.concatenate([self._live, np.empty(len(panes), np.int64)])
        cursor = np.array([self.first_open, 0, len(self._live), 0, 0])
        room = min(len(live) * (until - self.first_open) + 1, at_once(self._queued.width))
        while cursor[k.WINDOW] < until:
            out, totals = self._queued.buffers(room)
            if n := k.slide_grid(
                self._queued.current(), live, panes, states, until, cursor, out, totals
            ):
                number = out[k.OUT_WINDOW, :n]
                start, end = self.grid.bounds(number)
                yield Closed(out[k.OUT_KEY, :n], number, start, end, start, end, totals[:n])
        self.first_open, self._live = until, live[: cursor[k.LIVES]]

    def live_keys(self) -> int:
        with_panes = np.bincount(self._panes[: self._count, k.KEY])
        return max(len(self._live), int(np.count_nonzero(with_panes)))

    def arrays(self) -> list[Floats]:
        """Every state that it holds, in place."""
        return [self._states[: self._count], *self._queued.arrays()]

    def pending(self) -> int:
        return self.grid.end(self._latest) if self._latest >= self.first_open else START

    def size(self) -> int:
        return self._queued.size() + self._count * 8 * (5 + self._queued.width)

    def save(self) -> dict[str, pl.DataFrame]:
        """The panes' states are not copied, and so are good only until it next changes."""
        panes = pl.DataFrame(
            self._panes[: self._count].copy(), ["key", "first", "last"], orient="row"
        )
        panes = panes.with_columns(array_column("state", self._states[: self._count]))
        return {"panes": panes, "queues": self._queued.save()}

    def load(self, name: str, saved: pl.DataFrame, keys: Ints, states: Floats) -> None:
        if name == "panes":
            first, last = _ints(saved, "first", "last")
            self.add(keys, first, last, states)
            return
        self._queued.load(saved, keys, states)
        self._live = np.flatnonzero(np.bincount(np.concatenate([self._live, keys])))
        self._latest = int(saved["stamp"].to_numpy().max(initial=self._latest))


class CountedWindows:
    """Tuple windows, sessions, a window for each row, and totals since the start."""

    def __init__(self, window: Window, merging: Merging) -> None:
        self._queued = _Queued(merging, len(k.ITEM_FIELDS))
        span = size = slide = 0
        if window.kind == "tuple":
            size, slide = (extent.length for extent in window.extents())
        elif window.kind != "session":
            span, slide = 0 if window.size == "all" else window.extents()[0].length, 1
        self.rule = k.Counting(span, size, slide, math.gcd(size, slide) or 1, window.silence)
        if span:
            self.rule = self.rule._replace(silence=min(span, window.silence))
        self._oldest = END

    def add(self, keys: Ints, times: Ints, states: Floats) -> tuple[Ints, Closed]:
        """Take rows in order. Returns the position of each among its key's, and what closed."""
        self._queued.reserve(keys)
        self._oldest = int(times.min(initial=self._oldest))
        return self._slide(keys, times, states, _NOTHING)

    def advance(self, watermark: int) -> Iterator[Closed]:
        """Close the keys that have been silent for too long; at the end of input, all."""
        horizon = self.horizon(watermark)
        if self._oldest >= horizon:
            return
        held, seen = self._held()
        self._oldest = int(seen[seen >= horizon].min(initial=END))
        closing = held[seen < horizon]
        closing = closing[np.argsort(seen[seen < horizon], kind="stable")]
        step = at_once(self._queued.width)
        for at in range(0, len(closing), step):
            some = closing[at : at + step]
            yield self._slide(_NOTHING, _NOTHING, np.empty((0, self._queued.width)), some)[1]

    def horizon(self, watermark: int) -> int:
        """A key whose last row is before this has been silent for too long."""
        if watermark == END or self.rule.silence == END:
            return END if watermark == END else START
        return max(watermark - self.rule.silence, START)

    def _slide(self, keys: Ints, times: Ints, states: Floats, closing: Ints) -> tuple[Ints, Closed]:
        positions = np.empty(len(keys), np.int64)
        out, totals = self._queued.buffers(len(keys) + len(closing))
        n = k.slide_rows(
            self._queued.current(), self.rule, keys, times, states, closing, positions, out, totals
        )
        key, number, start, end, low, high = out[:, :n]
        start = end - self.rule.span if self.rule.span else start
        return positions, Closed(key, number, start, end, low, high, totals[:n])

    def _held(self) -> tuple[Ints, Ints]:
        keys = self._queued.queues.keys[: self._queued.key_count]
        held = np.flatnonzero(keys[:, k.HEAD])
        return held, keys[held, k.SEEN]

    def live_keys(self) -> int:
        return len(self._held()[0])

    def arrays(self) -> list[Floats]:
        return self._queued.arrays()

    def unfinished(self) -> Ints:
        """The time of the last row of each key that has rows in no result yet."""
        if self.rule.slide == 1:
            return _NOTHING
        held, seen = self._held()
        return seen[self.is_unfinished(self._queued.queues.keys[held, k.ROWS])]

    def is_unfinished(self, rows: Ints) -> Flags:
        """For keys that have had so many rows: whether some of those are in no result yet."""
        return rows % self.rule.slide > 0 if self.rule.slide else np.ones(len(rows), np.bool_)

    def last_seen(self, keys: Ints) -> Ints:
        return np.asarray(self._queued.queues.keys[keys, k.SEEN])

    def first_needed(self, keys: Ints) -> Ints:
        """For each key, the position of the earliest row that a later window may cover."""
        head = self._queued.queues.keys[keys, k.HEAD]
        return np.where(head > 0, self._queued.queues.items[head, k.POSITION], END)

    def size(self) -> int:
        return self._queued.size()

    def save(self) -> dict[str, pl.DataFrame]:
        return {"counted": self._queued.save()}

    def load(self, name: str, saved: pl.DataFrame, keys: Ints, states: Floats) -> None:
        self._queued.load(saved, keys, states)
        self._oldest = int(saved["seen"].to_numpy().min(initial=self._oldest))
