"""A state table: the cold part of an operator's state, as rows with a KEY and a TIME.

- Rows come a frame at a time, and may have any other columns. TIME is any whole number below END.
- A row that is to change is taken out, and later appended anew. So there are no versions.
- Keys are found by their hash. A lookup may thus bring other keys too, as if it had asked for them.
- Rows of one key and time keep their order.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, TIME
from streamjoin.data.keys import murmur2
from streamjoin.kernels.arrays import Flags, Floats, Ints
from streamjoin.state import merging
from streamjoin.state.budget import Budget, Usage
from streamjoin.state.merging import Run
from streamjoin.state.segment import ALL_KEYS, HASH, KeySpan, Segment, hashed, ordering
from streamjoin.windows.durations import END, START

_SAMPLES_A_PIECE = 32
_RUNS_BEHIND, _MOST_RESTING_RUNS = 24, 256


class Lookup:
    """Keys, each with the times [low, high) that are wanted of it. It serves many tables."""

    def __init__(
        self, keys: pl.Series | Ints, low: Ints | int = START, high: Ints | int = END
    ) -> None:
        """`keys` are texts, or their hashes."""
        self.queries = np.empty((3, len(keys)), np.int64)
        self.queries[0] = murmur2(keys) if isinstance(keys, pl.Series) else keys
        self.queries[1], self.queries[2] = low, high
        # Which of the keys each query is.
        self.order = ordering(self.queries[0], self.queries[1])
        self.queries = self.queries.take(self.order, 1)
        self.low, self.high = self.queries[1].min(initial=END), self.queries[2].max(initial=START)


@dataclass(frozen=True)
class Selection:
    """Some of a table's rows. It is good until the table next changes."""

    table: "StateTable"
    # For each segment: its rows, and after them, in a lookup, the first query that wants each.
    parts: Sequence[tuple[Segment, Ints]]

    def nbytes(self) -> float:
        return sum(segment.row_bytes * found.shape[1] for segment, found in self.parts)

    def weigh(self, by_query: Floats) -> None:
        """Add each row's bytes to its query's."""
        for segment, found in self.parts:
            np.add.at(by_query, found[1], segment.row_bytes)

    def read(self) -> pl.DataFrame | None:
        frames = [segment.read(found[0]) for segment, found in self.parts]
        if not frames:
            return None
        rows = columns.rechunked(columns.concat(frames))
        rows.drop_in_place(HASH)
        return rows

    def take(self, where: Callable[[pl.DataFrame], Flags] | None = None) -> pl.DataFrame | None:
        """Move the rows out of the table, or those of them that are flagged."""
        if (rows := self.read()) is None:
            return None
        taken = where(rows) if where else np.ones(len(rows), np.bool_)
        ends = np.cumsum([found.shape[1] for _, found in self.parts])
        for (segment, found), own in zip(self.parts, np.split(taken, ends), strict=False):
            segment.delete(found[0][own] if where else found[0])
        self.table.taken += int(self.nbytes() * taken.mean())
        self.table.prune()
        return rows.filter(taken) if where else rows


class StateTable:
    def __init__(self, budget: Budget, usage: Usage, *, by_key: bool) -> None:
        """If not `by_key`, it is sorted by time alone, and cannot look keys up."""
        self.budget, self._usage, self.by_key = budget, usage, by_key
        self.runs: list[Run] = []
        # Rows before this time have expired.
        self.horizon = START
        # Rows before this time are seldom read, and so not worth merging until runs are many.
        self.resting = START
        # The bytes that were taken out since its operator last evicted.
        self.taken = 0
        self._merging: tuple[list[Run], Run] | None = None

    def __bool__(self) -> bool:
        return bool(self.runs)

    def segments(self) -> Iterator[Segment]:
        return (segment for run in self.runs for segment in run)

    def nbytes(self) -> int:
        return int(sum(each.live * each.row_bytes for each in self.segments()))

    def append(self, rows: pl.DataFrame) -> None:
        if len(rows):
            self.runs.append([self.admit(each) for each in self.sorted(rows)])

    def sorted(self, rows: pl.DataFrame) -> Iterator[Segment]:
        """The rows as a run that is not yet the table's. Safe on any thread.

        Rows that have HASH are already in a segment's order, and in memory of their own.
        """
        order = None
        if HASH not in rows:
            hashes = murmur2(rows[KEY]) if self.by_key else np.zeros(len(rows), np.int64)
            rows, order = hashed(rows, hashes)
        size = int(rows.estimated_size()) + 8 * rows.width * len(rows)
        if (count := min(1 + size // self.budget.segment_bytes, len(rows))) == 1:
            yield Segment.of(rows, order)
            return
        for piece in np.array_split(np.arange(len(rows)) if order is None else order, count):
            yield Segment.of(rows, piece)

    def admit(self, segment: Segment) -> Segment:
        """Count a new segment in the budget, or else spill it."""
        if segment.is_spilled:
            return segment
        self._usage.segments += segment.nbytes
        if self.budget.is_passed():
            self._usage.segments -= segment.nbytes
            segment.spill(self.budget.folder)
        return segment

    def of_keys(self, lookup: Lookup) -> Selection:
        near = (s for s in self.segments() if s.earliest < lookup.high and s.latest >= lookup.low)
        parts = ((each, each.find(lookup.queries, self.horizon)) for each in near)
        return Selection(self, [part for part in parts if part[1].size])

    def between(self, low: int = START, high: int = END, keys: KeySpan = ALL_KEYS) -> Selection:
        low = max(low, self.horizon)
        parts = ((each, each.between(low, high, keys)[None]) for each in self.segments())
        return Selection(self, [part for part in parts if part[1].size])

    def earliest(self) -> int:
        """The time of its first row, which is exact unless `expire` has passed that row."""
        found = END
        for segment in sorted(self.segments(), key=lambda each: each.earliest):
            if segment.earliest < found:
                segment.tighten()
                found = min(found, segment.earliest)
        return max(found, self.horizon)

    def latest(self) -> int:
        found = START
        for segment in sorted(self.segments(), key=lambda each: -each.latest):
            if segment.latest > found:
                segment.tighten()
                found = max(found, segment.latest)
        return found

    def expire(self, before: int) -> None:
        """No row before this time is found again. A segment goes when all its rows have."""
        self.horizon = max(self.horizon, before)
        self.prune()

    def clear(self) -> None:
        self.runs, self._merging, self.horizon = [], None, START

    def prune(self) -> None:
        for run in self.runs:
            run[:] = [each for each in run if each.live and each.latest >= self.horizon]
        self.runs = [run for run in self.runs if run]

    def catch_up(self) -> None:
        """Merge now, and the more the further merging has fallen behind the appends."""
        for _ in range((len(self.runs) - self._left_alone() - _RUNS_BEHIND + 1) // 2):
            self.compact()

    def compact(self) -> bool:
        """Do a segment's worth of merging. Returns whether any was due."""
        size = self.budget.segment_bytes
        runs = self.runs[self._left_alone() :]
        if not self._merging and (chosen := merging.choose(runs, size)):
            self._merging = runs[chosen], []
        if not self._merging:
            return self._shrink()
        sources, target = self._merging
        if any(sources) and (merged := merging.merge_front(sources, size, self.horizon)):
            if not target:
                at = next(i for i, run in enumerate(self.runs) if any(run is s for s in sources))
                self.runs.insert(at, target)
            target.append(self.admit(merged))
        self.prune()
        self._merging = self._merging if any(sources) else None
        return True

    def _left_alone(self) -> int:
        """How many of the oldest runs are only resting history, and so are left out of merges."""
        resting = takewhile(lambda run: max(s.latest for s in run) < self.resting, self.runs)
        return count if (count := len(list(resting))) <= _MOST_RESTING_RUNS else 0

    def _shrink(self) -> bool:
        """Rewrite a segment that is mostly holes."""
        for run in self.runs:
            for at, segment in enumerate(run):
                if segment.is_loaded and 4 * segment.live < len(segment.times) - segment.start:
                    live = segment.scan(segment.start, len(segment.times))
                    run[at] = self.admit(Segment.of(segment.rows, live))
                    return True
        return False


def _cuts(tables: Sequence[StateTable], low: int, high: int, column: str) -> list[int]:
    """Values of HASH or TIME between which about a piece's worth of these rows lie."""
    piece = tables[0].budget.piece_bytes
    values, weights = [np.empty(0, np.int64)], [np.empty(0)]
    for table in tables:
        for segment in table.segments():
            step = max(int(piece / _SAMPLES_A_PIECE / segment.row_bytes), 1)
            rows = segment.between(max(low, table.horizon), high, step=step)
            values.append((segment.hashes if column == HASH else segment.times)[rows])
            weights.append(np.full(len(rows), step * segment.row_bytes))
    sample = np.concatenate(values)
    order = np.argsort(sample)
    pieces = np.cumsum(np.concatenate(weights)[order]) // piece
    return [int(cut) + 1 for cut in np.unique(sample[order][np.diff(pieces, prepend=0) > 0])]


def key_spans(tables: Sequence[StateTable], low: int = START, high: int = END) -> list[KeySpan]:
    """All keys, in spans whose rows of these times fit in memory, unless one key's do not."""
    return list(pairwise([ALL_KEYS[0], *_cuts(tables, low, high, HASH), ALL_KEYS[1]]))


def time_stops(tables: Sequence[StateTable], until: int) -> list[int]:
    """Rising times, the last of them `until`, such that the rows between two fit in memory."""
    if not any(tables):
        return [until]
    return [*(stop for stop in _cuts(tables, START, until, TIME) if stop < until), until]


def next_stop(tables: Sequence[StateTable]) -> int:
    """A time that has a piece's worth of the earliest rows before it, and at least one."""
    return time_stops(tables, END)[0]
