"""M-join, which for two inputs is the symmetric hash join, and AM-join."""

from collections.abc import Iterator, Sequence

import numpy as np

from streamjoin.kernels.arrays import Ints, grown
from streamjoin.operators.join import hash_index
from streamjoin.operators.join.store import RESULTS_AT_ONCE, Algorithm, Probe, Store


class MJoin(Algorithm):
    """A row probes every other input, the one that most often has nothing first."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        inputs = len(store.sides)
        self._index = hash_index.HashIndex(inputs, ranked=bool(store.window.last))
        self._holders = np.zeros(0, np.int64)
        self._tallies = np.zeros((inputs, inputs, 2), np.int64)

    def _rows(self, port: int, start: int) -> tuple[Ints, Ints]:
        side = self.store.sides[port]
        keys, times = side.key[start : side.count], side.time[start : side.count]
        return keys, times if self.store.window.timed else np.zeros_like(times)

    def insert(self, port: int, start: int) -> None:
        self._index.reserve(self.store.keys.count)
        self._index.insert(
            port, start, *self._rows(port, start), self.store.sides[port].rank[start:]
        )

    def order(self, port: int) -> Ints:
        """The other inputs, as `port` will next probe them."""
        probed, missed = self._tallies[port].T
        by_misses = np.argsort(-(missed + 1) / (probed + 1), kind="stable")
        return np.extract(by_misses != port, by_misses)

    def probe(self, probes: Sequence[Probe]) -> Iterator[Ints]:
        window, inputs = self.store.window, len(self.store.sides)
        for probe in probes:
            others = self.order(probe.port)
            # Halving lets the order follow the streams as they change.
            self._tallies[probe.port] >>= int(self._tallies[probe.port].max() > 1_000)
            back, ahead = window.reach(probe.port) if window.timed else (0, 0)
            keys, times = self._rows(probe.port, probe.start)
            search = hash_index.Search(
                *(probe.port, probe.start, keys, times, probe.limits, others),
                *(window.step if window.timed else 0, back, ahead, window.last),
                holders=self._holders,
                tally=self._tallies[probe.port],
                levels=np.full((inputs, len(hash_index.LEVEL_FIELDS)), -1),
            )
            room = min(2 * len(keys) + 64, RESULTS_AT_ONCE)
            while search.levels[-1, 0] < len(keys):
                out = np.empty((inputs, room), np.int64)
                if found := hash_index.probe(self._index.heads, self._index.arena, search, out):
                    yield out[:, :found]
                room = RESULTS_AT_ONCE


class AMJoin(MJoin):
    """A row probes only if a table of bit vectors says that every other input holds its key."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._counts = np.zeros((0, len(store.sides)), np.int64)

    def insert(self, port: int, start: int) -> None:
        super().insert(port, start)
        self._holders = grown(self._holders, self.store.keys.count)
        self._counts = grown(self._counts, self.store.keys.count)
        hash_index.hold(self._holders, self._counts, port, self._rows(port, start)[0], 1)

    def remove(self, port: int, rows: Ints) -> None:
        hash_index.hold(self._holders, self._counts, port, self.store.sides[port].key[rows], -1)
