"""Rows that are written all the time and seldom read: by key and time, until they expire.

Adding only keeps a reference. The rows are compressed a chunk at a time, on another thread, and
leave memory at once. A chunk is sorted when it is first read or the job has time to spare, or at
once while reads are frequent. It is not merged again, so each row is stored once and a chunk
expires whole.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, TIME
from streamjoin.data.keys import Keys
from streamjoin.kernels.arrays import Flags, Floats, Ints
from streamjoin.state.lazy import LazySegment
from streamjoin.state.segment import Segment
from streamjoin.state.store import StateStore
from streamjoin.state.table import Lookup, Selection, StateTable, time_stops
from streamjoin.windows.durations import END, START

CHUNK_BYTES = 8 << 20
# Less than this is not worth a file, and does not count in the budget for memory.
_FEW_BYTES = 64 << 10
_MOST_FRAMES = 64
# After a read, so many chunks are expected to be read too.
_CHUNKS_SORTED_AT_ONCE = 16
_PACKERS = ThreadPoolExecutor(os.cpu_count(), "streamjoin-history")


class Ranges:
    """Keys, no two alike, each with the times [low, high)."""

    def __init__(self, keys: pl.Series, low: Ints | int = START, high: Ints | int = END) -> None:
        self.keys = keys
        self.low, self.high = (np.zeros(len(keys), np.int64) + each for each in (low, high))

    @staticmethod
    def around(keys: pl.Series, low: Ints, high: Ints) -> "Ranges":
        """Each key once, with the least range that covers all that are given for it."""
        known = Keys()
        numbers = known.number(keys)
        ranges = Ranges(known.texts(np.arange(known.count)), END, START)
        np.minimum.at(ranges.low, numbers, low)
        np.maximum.at(ranges.high, numbers, high)
        return ranges

    @staticmethod
    def of(rows: pl.DataFrame) -> "Ranges":
        times = rows[TIME].to_numpy()
        return Ranges.around(rows[KEY], times, times + 1)

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, which: Ints) -> "Ranges":
        return Ranges(self.keys[which], self.low[which], self.high[which])

    @cached_property
    def lookup(self) -> Lookup:
        return Lookup(self.keys, self.low, self.high)

    @cached_property
    def _numbers(self) -> Keys:
        known = Keys()
        known.number(self.keys)
        return known

    def hold(self, keys: pl.Series, times: Ints) -> Flags:
        """Which rows lie in their key's range."""
        inside: Flags = (times >= self.low.min(initial=END)) & (
            times < self.high.max(initial=START)
        )
        if len(near := np.flatnonzero(inside)):
            numbers = self._numbers.number(keys if len(near) == len(keys) else keys[near])
            own, times = np.minimum(numbers, len(self) - 1), times[near]
            inside[near] = (numbers == own) & (self.low[own] <= times) & (times < self.high[own])
        return inside


class _Sealing(NamedTuple):
    """A chunk on its way from the hot part to the table."""

    rows: pl.DataFrame
    latest: int
    nbytes: int
    run: Future[list[Segment]]


class History:
    def __init__(
        self, store: StateStore, name: str, chunk_bytes: int = CHUNK_BYTES, *, merged: bool = False
    ) -> None:
        """`name` is that of its table, and of its hot part in its operator's saved state.

        Rows that do not expire in the order in which they came are better `merged`.
        """
        self.name, self._chunk_bytes = name, chunk_bytes
        self._cold, self._merged = store.table(name), merged
        self._cold.resting = START if merged else END
        self._chunks_to_sort = 0
        self._hot: list[pl.DataFrame] = []
        self._bytes, self._earliest, self._latest = 0, END, START
        self._sealing: _Sealing | None = None

    def __bool__(self) -> bool:
        return bool(self._hot or self._sealing or self._cold)

    @property
    def cold(self) -> StateTable:
        """All rows but the hot ones."""
        self._await_sealing()
        return self._cold

    def _await_sealing(self) -> None:
        if sealing := self._sealing:
            self._cold.runs.append([self._cold.admit(each) for each in sealing.run.result()])
            self._sealing = None
            self._cold.prune()

    def add(self, rows: pl.DataFrame) -> None:
        self._hold(rows)
        if self._bytes > self._chunk_bytes:
            self._seal()
        elif len(self._hot) > _MOST_FRAMES:
            self._hot = [columns.detached(columns.rechunked(columns.concat(self._hot)))]

    def _hold(self, rows: pl.DataFrame) -> None:
        if len(rows):
            times = rows[TIME].to_numpy()
            self._hot.append(rows)
            self._earliest = min(self._earliest, int(times.min()))
            self._latest = max(self._latest, int(times.max()))
            self._bytes += int(rows.estimated_size()) + 8 * rows.width * len(rows)

    def _hot_rows(self) -> pl.DataFrame:
        if len(self._hot) > 1:
            self._hot = [columns.concat(self._hot)]
        return self._hot[0] if self._hot else pl.DataFrame(schema={KEY: pl.String, TIME: pl.Int64})

    def _inside(self, ranges: Ranges, rows: pl.DataFrame) -> Flags:
        times = rows[TIME].to_numpy()
        return ranges.hold(rows[KEY], times) & (times >= self._cold.horizon)

    def _is_near(self, ranges: Ranges) -> bool:
        return bool(((ranges.low <= self._latest) & (ranges.high > self._earliest)).any())

    def _cold_rows(self, ranges: Ranges) -> Selection:
        if (found := self.cold.of_keys(ranges.lookup)).parts:
            self._chunks_to_sort = _CHUNKS_SORTED_AT_ONCE
            # Late rows tend to move on in time, and so will not read these again.
            for segment in self._cold.segments():
                if segment.latest < ranges.lookup.low:
                    segment.release_pages()
        return found

    def read(self, ranges: Ranges) -> pl.DataFrame | None:
        """Rows of one key and time come as they were added."""
        found = [self._cold_rows(ranges).read()] if self.cold else []
        found += [self._hot_rows()] if self._is_near(ranges) else []
        return _joined([_only(f, self._inside(ranges, f)) for f in found if f is not None])

    def take(
        self, ranges: Ranges, where: Callable[[pl.DataFrame], Flags] | None = None
    ) -> pl.DataFrame | None:
        """Move out the rows in these ranges, or those of them that are flagged."""

        def chosen(rows: pl.DataFrame) -> Flags:
            flags = self._inside(ranges, rows)
            if where and flags.any():
                flags[flags] = where(_only(rows, flags))
            return flags

        found = [self._cold_rows(ranges).take(chosen)] if self.cold else []
        if self._is_near(ranges) and (flags := chosen(hot := self._hot_rows())).any():
            found.append(_only(hot, flags))
            self._replace_hot(_only(hot, ~flags))
        return _joined(found)

    def before(self, time: int) -> pl.DataFrame | None:
        found = [self.cold.between(high=time).read()]
        if self._earliest < time:
            hot = self._unexpired()
            found.append(_only(hot, hot[TIME].to_numpy() < time))
        return _joined(found)

    def release(self, before: int) -> Iterator[pl.DataFrame]:
        """Move out the rows before a time, the earliest piece first."""
        for stop in time_stops([self.cold], before):
            found = [self.cold.between(high=stop).take()]
            if self._earliest < stop:
                hot = self._hot_rows()
                flags = hot[TIME].to_numpy() < stop
                found.append(_only(hot, flags))
                self._replace_hot(_only(hot, ~flags))
            if (rows := _joined(found)) is not None:
                yield rows

    def weigh(self, ranges: Ranges) -> Floats:
        """About the bytes of each range's cold rows."""
        by_query, weights = np.zeros((2, len(ranges)))
        self.cold.of_keys(ranges.lookup).weigh(by_query)
        weights[ranges.lookup.order] = by_query
        return weights

    def latest(self) -> int:
        """An upper bound on its rows' times."""
        return max(latest for latest, _ in self.chunks())

    def chunks(self) -> list[tuple[int, float]]:
        """The latest time and the bytes of each part that expires whole."""
        cold = [(each.latest, float(each.nbytes)) for each in self._cold.segments()]
        cold += [(self._sealing.latest, self._sealing.nbytes)] if self._sealing else []
        return [*cold, (self._latest, self._bytes)]

    def expire(self, before: int) -> None:
        self._cold.expire(before)
        if self._latest < before:
            self._replace_hot(None)

    def delete_before(self, time: int) -> None:
        """As `expire`, for a time that differs between tasks, and so cannot be dealt out anew."""
        for segment, rows in self.cold.between(high=time).parts:
            segment.delete(rows[0])
        self.cold.prune()
        if self._earliest < time:
            hot = self._hot_rows()
            self._replace_hot(_only(hot, hot[TIME].to_numpy() >= time))

    def clear(self) -> None:
        self.cold.clear()
        self.cold.horizon = START
        self._replace_hot(None)

    def size(self) -> int:
        held = self._bytes + (self._sealing.nbytes if self._sealing else 0)
        return held if held > _FEW_BYTES else 0

    def evict(self) -> None:
        if self.size():
            self._seal()
            self._await_sealing()

    def _seal(self) -> None:
        self._await_sealing()
        if len(rows := self._unexpired()):
            self._chunks_to_sort -= 1
            is_read = self._chunks_to_sort >= 0
            run = _PACKERS.submit(self._run, rows.clone(), self._bytes, is_read=is_read)
            self._sealing = _Sealing(rows, self._latest, self._bytes, run)
        self._replace_hot(None)

    def _run(self, rows: pl.DataFrame, nbytes: int, *, is_read: bool) -> list[Segment]:
        folder = self._cold.budget.folder
        if not (self._merged or is_read):
            return [LazySegment.packed(rows, nbytes, folder)]
        run = list(self._cold.sorted(rows))
        for segment in () if self._merged else run:
            segment.leave_memory(folder)
        return run

    def _unexpired(self) -> pl.DataFrame:
        rows, horizon = self._hot_rows(), self._cold.horizon
        return rows if self._earliest >= horizon else _only(rows, rows[TIME].to_numpy() >= horizon)

    def save(self) -> pl.DataFrame:
        """The rows that its table does not list."""
        rows = _joined([self._sealing.rows, self._unexpired()]) if self._sealing else None
        return self._unexpired() if rows is None else rows

    def restore(self, rows: pl.DataFrame) -> None:
        # What `save` gave includes a chunk that is still being packed.
        self._sealing = None
        self._replace_hot(rows)

    def _replace_hot(self, rows: pl.DataFrame | None) -> None:
        self._hot, self._bytes, self._earliest, self._latest = [], 0, END, START
        if rows is not None:
            self._hold(rows)


def _only(rows: pl.DataFrame, flags: Flags) -> pl.DataFrame:
    return rows if flags.all() else columns.take(rows, columns.index(np.flatnonzero(flags)))


def _joined(frames: list[pl.DataFrame | None]) -> pl.DataFrame | None:
    found = [rows for rows in frames if rows is not None and len(rows)]
    return columns.concat(found) if found else None
