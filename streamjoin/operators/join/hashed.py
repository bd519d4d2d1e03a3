"""M-join, which for two inputs is the symmetric hash join, and AM-join."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Ints, Ints2D, grown
from streamjoin.kernels.compiling import kernel
from streamjoin.operators.join import hash_index
from streamjoin.operators.join.store import RESULTS_AT_ONCE, Algorithm, Probe, Store
from streamjoin.plan.joins import MOST_INPUTS

_BITS = (1 << MOST_INPUTS) - 1
_PORT_SHIFT = 48
_AHEAD = 16


class MJoin(Algorithm):
    """A row probes every other input, the one that most often has nothing first."""

    def __init__(self, store: Store, bands: Sequence[float]) -> None:
        super().__init__(store)
        inputs, self._bands = len(store.sides), bands
        self._index = hash_index.HashIndex(inputs, 2 + bool(store.window.last) + bool(bands))
        # For each input and each other: how often that was probed, and how often it had nothing.
        self._tallies = np.zeros((inputs, inputs, 2), np.int64)

    def _indexed(self, port: int, start: int) -> tuple[Ints, Ints]:
        """Those of an input's rows from `start` on that have a lane, and their lanes' numbers."""
        side = self.store.sides[port]
        return np.arange(start, side.count), side.key[start : side.count]

    def _times_and_values(self, port: int, rows: Ints) -> tuple[Ints, Ints]:
        """The values are the first band's, as bits."""
        side = self.store.sides[port]
        times = side.time.take(rows) if self.store.window.timed else np.zeros_like(rows)
        return times, side.bands[rows, 0].view(np.int64) if self._bands else rows[:0]

    def _add(self, port: int, rows: Ints, lanes: Ints) -> None:
        if port in self.store.passing or len(self.store.sides) == 1:
            return
        times, values = self._times_and_values(port, rows)
        fields = [self.store.sides[port].rank.take(rows)] if self.store.window.last else []
        fields += [values] if self._bands else []
        self._index.insert(port, lanes, times, rows, *fields)

    def insert(self, port: int, start: int) -> None:
        self._index.reserve(self.store.keys.count)
        self._add(port, *self._indexed(port, start))

    def order(self, port: int) -> Ints:
        """The other inputs, as `port` will next probe them."""
        probed, missed = self._tallies[port].T
        by_misses = np.argsort(-(missed + 1) / (probed + 1), kind="stable")
        return np.extract(by_misses != port, by_misses)

    def probe(self, probes: Sequence[Probe]) -> Iterator[Ints]:
        for search in map(self._search, probes):
            which, arena = self._meeting_all(search), self._index.arena
            room = min(3 * len(which) + 64, RESULTS_AT_ONCE)
            while len(which) and search.levels[-1, 0] < len(which):
                out = np.empty((len(self.store.sides), room), np.int64)
                if found := hash_index.combine(arena, arena.view(np.float64), search, which, out):
                    yield out[:, :found]
                room = RESULTS_AT_ONCE

    def _search(self, probe: Probe) -> hash_index.Search:
        window, others = self.store.window, self.order(probe.port)
        rows, lanes = self._indexed(probe.port, probe.start)
        times, values = self._times_and_values(probe.port, rows)
        limits = probe.limits.take(rows - probe.start, 0) if window.last else probe.limits
        back, ahead = window.reach(probe.port) if window.timed else (0, 0)
        return hash_index.Search(
            *(probe.port, rows, lanes, times, limits),
            *(values.view(np.float64), float(self._bands[0] if self._bands else 0), others),
            *(window.step if window.timed else 0, back, ahead, window.last),
            spans=np.empty((len(others), len(rows), 2), np.int64),
            levels=np.full((len(others) + 1, len(hash_index.LEVEL_FIELDS)), -1),
        )

    def _meeting_all(self, search: hash_index.Search) -> Ints:
        """Which of its rows have candidates in every other input. A row stops at its first miss."""
        index, tally = self._index, self._tallies[search.port]
        # Halving lets the order follow the streams as they change.
        tally >>= int(tally.max() > 1_000)
        which = np.arange(len(search.rows))
        for depth, other in enumerate(search.others):
            if len(which):
                kept = hash_index.narrow(index.heads, index.arena, search, depth, which)
                tally[other] += len(which), len(which) - kept
                which = which[:kept]
        return which


class AMJoin(MJoin):
    """A table of bit vectors says which inputs hold each key.

    Until all do, the key has no lanes: its rows probe nothing, and only wait in a linked list.
    """

    def __init__(self, store: Store, bands: Sequence[float]) -> None:
        super().__init__(store, bands)
        self._everyone = (1 << len(store.sides)) - 1
        # For each key its bits. Above them its last link, or once all are set, its lanes' number.
        self._holders = np.zeros(0, np.int64)
        # A link is (input << _PORT_SHIFT | row, the link before). Link 0 ends a list.
        self._links = np.zeros((0, 2), np.int64)
        # How many links and lanes are in use.
        self._used = np.array([1, 0])

    def _indexed(self, port: int, start: int) -> tuple[Ints, Ints]:
        side = self.store.sides[port]
        rows, lanes = np.empty((2, side.count - start), np.int64)
        keys = side.key[start : side.count]
        count = _held_by_all(self._holders, self._everyone, keys, start, rows, lanes)
        return rows[:count], lanes[:count]

    def insert(self, port: int, start: int) -> None:
        sides = self.store.sides
        keys = sides[port].key[start : sides[port].count]
        self._holders = grown(self._holders, self.store.keys.count)
        self._links = grown(self._links, int(self._used[0]) + len(keys))
        freed = np.empty(self._used[0], np.int64)
        count = _hold(
            self._holders, self._links, self._used, self._everyone, port, start, keys, freed
        )
        self._index.reserve(int(self._used[1]))
        freed = np.sort(freed[:count])
        cuts = freed.searchsorted(np.arange(len(sides) + 1) << _PORT_SHIFT)
        for other, (low, high) in enumerate(pairwise(cuts)):
            if low < high:
                rows = freed[low:high] - (other << _PORT_SHIFT)
                self._add(other, rows, self._holders[sides[other].key[rows]] >> MOST_INPUTS)
        rows, lanes = self._indexed(port, start)
        if len(rows):
            self._add(port, rows, lanes)


@kernel
def _hold(
    holders: Ints,
    links: Ints2D,
    used: Ints,
    everyone: int,
    port: int,
    first_row: int,
    keys: Ints,
    freed: Ints,
) -> int:
    """Set an input's bit for these rows' keys. Lists the rows that need wait no longer."""
    count, link = 0, used[0]
    for row in range(len(keys)):
        bytewise.prefetch(holders, keys[min(row + _AHEAD, len(keys) - 1)])
        key = np.uint64(keys[row])
        bits, last = holders[key] & _BITS, holders[key] >> MOST_INPUTS
        if bits | 1 << port != everyone:
            links[link, 0], links[link, 1] = port << _PORT_SHIFT | first_row + row, last
            holders[key] = link << MOST_INPUTS | bits | 1 << port
            link += 1
        elif bits != everyone:
            while last:
                freed[count], last = links[last, 0], links[last, 1]
                count += 1
            holders[key] = used[1] << MOST_INPUTS | everyone
            used[1] += 1
    used[0] = link
    return count


@kernel
def _held_by_all(
    holders: Ints, everyone: int, keys: Ints, first_row: int, rows: Ints, lanes: Ints
) -> int:
    count = 0
    for row in range(len(keys)):
        held = holders[np.uint64(keys[row])]
        rows[np.uint64(count)], lanes[np.uint64(count)] = first_row + row, held >> MOST_INPUTS
        count += held & _BITS == everyone
    return count
