"""The window store that every algorithm shares: each input's rows, numbered as they came."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, Batch, no_order
from streamjoin.data.keys import Keys, murmur2
from streamjoin.kernels.arrays import Flags, Floats, Ints, Ints2D, grown
from streamjoin.kernels.compiling import kernel
from streamjoin.operators.base import State
from streamjoin.plan.joins import JoinWindow
from streamjoin.state.row_buffer import RowBuffer
from streamjoin.windows.durations import END, START

RESULTS_AT_ONCE = 65_536
MATCHED, RANK = OURS + "matched", OURS + "rank"


class Side:
    """One input's rows. The arrays have room beyond `count`."""

    def __init__(self, order_width: int, bands: int, unused: Collection[str]) -> None:
        """No result has the `unused` columns."""
        self.count, self._unused = 0, unused
        self.rows = RowBuffer()
        self.time, self.key, self.rank = np.zeros((3, 0), np.int64)
        self.order = np.zeros((0, order_width), np.int64)
        self.bands = np.zeros((0, bands))
        self.matched = np.zeros(0, np.bool_)
        # Rows not yet seen to expire, in groups by their earliest time. Only of an outer input.
        self.unexpired: list[tuple[int, int, Ints]] = []

    def _used(self, rows: pl.DataFrame) -> pl.DataFrame:
        if not self._unused:
            return rows
        return columns.frame((each for each in rows if each.name not in self._unused), len(rows))

    def learn(self, rows: pl.DataFrame) -> None:
        """Take note of their columns, which outer rows have as nulls."""
        if not set(rows.columns) <= {*self.rows.header.columns, *self._unused}:
            self.rows.add(self._used(rows.clear()))

    def add(self, batch: Batch, keys: Ints, ranks: Ints | None, bands: Floats) -> None:
        start, self.count = self.count, self.count + len(batch)
        self.rows.add(self._used(batch.rows))
        fields = {"time": batch.time, "key": keys, "bands": bands, "matched": False}
        fields |= {"order": batch.order} if self.order.shape[1] else {}
        fields |= {} if ranks is None else {"rank": ranks}
        for name, values in fields.items():
            array = grown(getattr(self, name), self.count)
            array[start : self.count] = values
            setattr(self, name, array)

    def keep(self, rows: Ints) -> None:
        """Drop all other rows, and number these anew."""
        kept = columns.detached(self.rows.take(rows))
        self.count, self.rows, self.unexpired = len(rows), RowBuffer(), []
        self.rows.add(kept)
        for name in ("time", "key", "rank", "order", "bands", "matched"):
            if len(array := getattr(self, name)):
                setattr(self, name, array.take(rows, 0))

    def clear(self) -> None:
        """Drop its rows, and keep their columns."""
        header, self.count, self.rows, self.unexpired = self.rows.header, 0, RowBuffer(), []
        self.rows.header = header

    def watch(self, start: int) -> None:
        """The rows from `start` on are to be reported when they expire."""
        if start < self.count:
            earliest = int(self.time[start : self.count].min())
            heapq.heappush(self.unexpired, (earliest, start, np.arange(start, self.count)))

    def size(self) -> int:
        return self.rows.size() + 8 * self.count * (7 + self.order.shape[1] + self.bands.shape[1])


@dataclass(frozen=True)
class Probe:
    """An input's newest rows, from `start` on, which look for matches."""

    port: int
    start: int
    # In a tuple window, the rank that each input had reached when each of these rows came.
    limits: Ints


class Store:
    def __init__(self, window: JoinWindow, sides: Sequence[Side], outer: Sequence[int]) -> None:
        """The rows of `outer` inputs stay until `expire` has reported them."""
        self.window, self.sides, self._outer = window, sides, outer
        self.keys = Keys()
        # Of the first so many keys.
        self._hashes, self._hashed = np.zeros(0, np.int64), 0
        # A row's rank counts its input's earlier rows: those with its key, or all of them.
        self.reached = np.zeros((0, len(self.sides)), np.int64)
        self.seen = np.zeros(0, np.int64)
        # The inputs whose rows no row to come can meet, and which so need no index.
        self.passing: set[int] = set()

    def add(self, port: int, batch: Batch, keys: Ints, ranks: Ints | None, bands: Floats) -> int:
        side = self.sides[port]
        start = side.count
        side.add(batch, keys, ranks, bands)
        if port in self._outer:
            side.watch(start)
        return start

    @property
    def rows(self) -> int:
        return sum(side.count for side in self.sides)

    def hashes(self, keys: Ints) -> Ints:
        """The hashes by which state tables know these keys."""
        if self._hashed < self.keys.count:
            new = np.arange(self._hashed, self.keys.count)
            self._hashes, self._hashed = grown(self._hashes, self.keys.count), self.keys.count
            self._hashes[new] = murmur2(self.keys.texts(new))
        return self._hashes.take(keys)

    def held_by_all(self) -> int:
        """How many rows have a key that every input holds."""
        counts = [np.bincount(s.key[: s.count], minlength=self.keys.count) for s in self.sides]
        return int(np.sum(counts, 0)[np.all(counts, 0)].sum())

    def _reserve_ranks(self) -> None:
        self.reached = grown(self.reached, self.keys.count)
        self.seen = grown(self.seen, self.keys.count)

    def count(self, ports: Ints, keys: Ints, times: Ints) -> Ints:
        """Rank rows of all inputs, given in order. Returns each row's `Probe.limits`."""
        self._reserve_ranks()
        limits = np.empty((len(keys), len(self.sides)), np.int64)
        window = self.window
        counters = keys if window.per_key else np.zeros_like(keys)
        _count(ports, counters, times, self.reached, self.seen, window.last, window.forget, limits)
        return limits

    def deadlines(self, port: int, times: Ints) -> Ints:
        """The latest time of a row that could match these."""
        step = self.window.step
        return (times if step == 1 else times // step * step) + self.window.reach(port)[1]

    def expired(self, port: int, rows: Ints | slice, watermark: int) -> Flags:
        """Which of these rows no row to come can match."""
        window, side = self.window, self.sides[port]
        times = side.time[rows]
        never_met = window.kind == "lookup" or (window.kind == "asof" and port == 0)
        gone = np.full(len(times), never_met or watermark == END)
        if window.timed:
            gone |= self.deadlines(port, times) < watermark
        if window.last and len(times) and watermark < END:
            counters = side.key[rows] if window.per_key else 0
            gone |= side.rank[rows] < self.reached[counters, port] - window.last
            gone |= self.seen[counters] < max(watermark - window.forget, START)
        return gone

    def live(self, port: int, watermark: int) -> Ints:
        """The rows that may yet be matched, or be emitted alone."""
        gone = self.expired(port, slice(self.sides[port].count), watermark)
        if port in self._outer:
            gone[self._unmatched(port)] = False
        return np.flatnonzero(~gone)

    def expire(self, port: int, watermark: int) -> Ints:
        """The rows of an outer input that have expired since it was last asked."""
        heap, groups = self.sides[port].unexpired, []
        by_time = self.window.kind == "time" and watermark < END
        if self.window.kind == "bounded" and watermark < END:
            return np.empty(0, np.int64)
        while heap and not (by_time and self.deadlines(port, np.array(heap[0][0])) >= watermark):
            groups.append(heapq.heappop(heap)[2])
        rows: Ints = np.concatenate(groups) if groups else np.empty(0, np.int64)
        gone = self.expired(port, rows, watermark)
        if len(rest := rows[~gone]):
            heapq.heappush(heap, (int(self.sides[port].time[rest].min()), int(rest[0]), rest))
        return rows.compress(gone)

    def _unmatched(self, port: int) -> Ints:
        side = self.sides[port]
        rows = np.concatenate([np.empty(0, np.int64), *(group[2] for group in side.unexpired)])
        return rows.compress(~side.matched[rows])

    def unmatched_times(self, port: int) -> Ints:
        return self.sides[port].time.take(self._unmatched(port))

    def earliest_unexpired(self, port: int) -> int:
        heap = self.sides[port].unexpired
        return heap[0][0] if heap else END

    def key_texts(self, port: int, rows: Ints) -> pl.Series:
        keys = self.sides[port].key.take(rows)
        if len(keys) < 2 * self.keys.count:
            return self.keys.texts(keys)
        # Picking a text is several times faster than spelling it.
        return self.keys.texts(np.arange(self.keys.count))[columns.index(keys)]

    def size(self) -> int:
        # With each key's place in the index.
        keys = self.keys.size() + self.reached.nbytes + 32 * len(self.sides) * self.keys.count
        return keys + sum(side.size() for side in self.sides)

    def table(self, port: int, rows: Ints) -> pl.DataFrame:
        """These rows as they are stored."""
        side = self.sides[port]
        order = side.order.take(rows, 0) if side.order.shape[1] else no_order(len(rows))
        batch = Batch(side.rows.take(rows), side.time.take(rows), order, self.key_texts(port, rows))
        extra = [pl.Series(MATCHED, side.matched.take(rows))]
        extra += [pl.Series(RANK, side.rank.take(rows))] if self.window.last else []
        return batch.to_table().hstack(extra)

    def _keys_of(self, live: Sequence[Ints]) -> Ints:
        used = np.zeros(self.keys.count, np.bool_)
        for side, rows in zip(self.sides, live, strict=True):
            used[side.key.take(rows)] = True
        return np.flatnonzero(used)

    def ranks(self, live: Sequence[Ints]) -> pl.DataFrame:
        """In a tuple or as-of window: those of the keys of these rows of each input."""
        keys = self._keys_of(live)
        counters = keys if self.window.per_key else np.zeros_like(keys)
        ranks = {KEY: self.keys.texts(keys), "seen": self.seen[counters]}
        counts = {f"reached {p}": self.reached[counters, p] for p in range(len(self.sides))}
        return pl.DataFrame(ranks | counts)

    def save(self, watermark: int) -> State:
        """The rows that have not expired, and the ranks of their keys."""
        live = [self.live(port, watermark) for port in range(len(self.sides))]
        state = {f"rows {port}": self.table(port, rows) for port, rows in enumerate(live)}
        return state | ({"ranks": self.ranks(live)} if self.window.last else {})

    def compact(self, watermark: int) -> None:
        """Drop the rows that have expired, which numbers the others anew."""
        live = [self.live(port, watermark) for port in range(len(self.sides))]
        keys = self._keys_of(live)
        for port, side in enumerate(self.sides):
            side.keep(live[port])
            if port in self._outer:
                side.watch(0)
        # Numbering keys is slow, so unused ones stay while they are few.
        if 3 * len(keys) < self.keys.count:
            self._keep_keys(keys)

    def _keep_keys(self, keys: Ints) -> None:
        numbers, texts = np.empty(self.keys.count, np.int64), self.keys.texts(keys)
        self.keys, self._hashes, self._hashed = Keys(), np.zeros(0, np.int64), 0
        numbers[keys] = self.keys.number(texts)
        for side in self.sides:
            side.key = numbers.take(side.key)
        if self.window.last and self.window.per_key:
            self.reached, self.seen = self.reached[keys], self.seen[keys]

    def restore_ranks(self, ranks: pl.DataFrame) -> None:
        keys = self.keys.number(ranks[KEY])
        self._reserve_ranks()
        counters = keys if self.window.per_key else np.zeros_like(keys)
        for port in range(len(self.sides)):
            self.reached[counters, port] = ranks[f"reached {port}"].to_numpy()
        self.seen[counters] = ranks["seen"].to_numpy()


@kernel
def _count(
    ports: Ints,
    counters: Ints,
    times: Ints,
    reached: Ints2D,
    seen: Ints,
    last: int,
    forget: int,
    limits: Ints2D,
) -> None:
    for row in range(len(ports)):
        counter = counters[row]
        # Skipping a window's worth of ranks puts every earlier row out of reach.
        skip = last if times[row] - seen[counter] > forget else 0
        seen[counter] = times[row]
        for port in range(reached.shape[1]):
            reached[counter, port] += skip
            limits[row, port] = reached[counter, port]
        reached[counter, ports[row]] += 1


class Algorithm(ABC):
    """Finds the rows that meet by key and window. It may also find some that a band rules out."""

    def __init__(self, store: Store) -> None:
        self.store = store

    @abstractmethod
    def insert(self, port: int, start: int) -> None:
        """Take note of an input's rows from `start` on."""

    @abstractmethod
    def probe(self, probes: Sequence[Probe]) -> Iterator[Ints]:
        """Bounded arrays of (input, result): the number of each result's row in each input."""
