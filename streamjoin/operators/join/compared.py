"""Nested-loop and sort-merge joins, and what they share with the handshake join."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from streamjoin.data.batch import sorting
from streamjoin.kernels.arrays import Ints, grown
from streamjoin.operators.join import boxes
from streamjoin.operators.join.store import RESULTS_AT_ONCE, Algorithm, Probe, Store


@dataclass(frozen=True)
class Boxes:
    port: int
    rows: Ints
    low: Ints
    high: Ints

    def results(self, pairs: Ints, stored: Ints | None = None) -> Ints:
        """(box, point) pairs as row numbers of the two inputs."""
        rows = [self.rows[pairs[0]], pairs[1] if stored is None else stored[pairs[1]]]
        return np.array(rows[::-1] if self.port else rows)


class Compared(Algorithm):
    """Two inputs. The most selective coordinates come first: the key, the bands, the window."""

    def __init__(self, store: Store, bands: Sequence[float], *, keyed: bool) -> None:
        super().__init__(store)
        self._bands, self._keyed = bands, keyed

    def _coordinates(self, key: Ints, bands: list[Ints], window: list[Ints]) -> Ints:
        axes = [key] * self._keyed + bands + window
        return np.array(axes + [key] * (2 - len(axes)), np.int64)

    def points(self, port: int, start: int) -> Ints:
        side, window = self.store.sides[port], self.store.window
        rows = slice(start, side.count)
        bands = [boxes.ordered(values) for values in side.bands[rows].T]
        limits = [side.rank[rows]] * bool(window.last) + [side.time[rows]] * window.timed
        return self._coordinates(side.key[rows], bands, limits)

    def boxes(self, probe: Probe) -> Boxes:
        side, window = self.store.sides[probe.port], self.store.window
        rows = slice(probe.start, side.count)
        corners = []
        for sign in (-1, 1):
            # A little too wide, for rounding: the join checks the bands itself.
            bands = [
                boxes.ordered(values + sign * (width + (np.abs(values) + width) * 1e-12 + 1e-300))
                for values, width in zip(side.bands[rows].T, self._bands, strict=True)
            ]
            limits = []
            if window.last:
                limits.append(probe.limits[:, 1 - probe.port] - (1 if sign > 0 else window.last))
            if window.timed:
                back, ahead = window.reach(probe.port)
                step_start = side.time[rows] // window.step * window.step
                limits.append(step_start + (ahead if sign > 0 else window.step - 1 - back))
            corners.append(self._coordinates(side.key[rows], bands, limits))
        return Boxes(probe.port, np.arange(probe.start, side.count), *corners)


# Some boxes against some of the other input's rows.
Comparison = tuple[Boxes, range, range]


class NestedLoop(Compared):
    def __init__(self, store: Store, bands: Sequence[float], *, keyed: bool) -> None:
        super().__init__(store, bands, keyed=keyed)
        self._points = [self.points(port, store.sides[port].count) for port in (0, 1)]

    def insert(self, port: int, start: int) -> None:
        end, points = self.store.sides[port].count, self._points[port]
        if end > points.shape[1]:
            points = self._points[port] = np.array([grown(axis, end) for axis in points])
        points[:, start:end] = self.points(port, start)

    def probe(self, probes: Sequence[Probe]) -> Iterator[Ints]:
        for each in map(self.boxes, probes):
            stored = self.store.sides[1 - each.port].count
            yield from self.compare([(each, range(len(each.rows)), range(stored))])

    def compare(self, comparisons: Iterable[Comparison]) -> Iterator[Ints]:
        out, found = np.empty((2, RESULTS_AT_ONCE // 2), np.int64), []
        for each, probing, stored in comparisons:
            task = np.array([stored.start, stored.stop, probing.start, probing.start, probing.stop])
            while task[0] < task[1] and probing:
                n = boxes.compare(self._points[1 - each.port], each.low, each.high, task, out)
                found += [each.results(out[:, :n])] if n else []
                if task[0] < task[1] or sum(part.shape[1] for part in found) >= out.shape[1]:
                    yield np.hstack(found)
                    found = []
        if found:
            yield np.hstack(found)


class SortMerge(Compared):
    """Each window is a few sorted runs, and runs of like size merge."""

    def __init__(self, store: Store, bands: Sequence[float], *, keyed: bool) -> None:
        super().__init__(store, bands, keyed=keyed)
        self._runs: list[list[tuple[Ints, Ints]]] = [[], []]

    def insert(self, port: int, start: int) -> None:
        runs = self._runs[port]
        points, rows = self.points(port, start), np.arange(start, self.store.sides[port].count)
        while runs and len(runs[-1][1]) <= 2 * len(rows):
            earlier, earlier_rows = runs.pop()
            points, rows = np.hstack([earlier, points]), np.concatenate([earlier_rows, rows])
        order = _sorted(points)
        runs.append((points.take(order, 1), rows[order]))

    def probe(self, probes: Sequence[Probe]) -> Iterator[Ints]:
        out = np.empty((2, RESULTS_AT_ONCE), np.int64)
        for each in map(self.boxes, probes):
            order = _sorted(each.low)
            each = Boxes(
                each.port, each.rows[order], each.low.take(order, 1), each.high.take(order, 1)
            )
            for points, rows in self._runs[1 - each.port]:
                cursor = np.zeros(3, np.int64)
                while cursor[0] < len(order):
                    if n := boxes.merge(points, each.low, each.high, cursor, out):
                        yield each.results(out[:, :n], rows)


def _sorted(points: Ints) -> Ints:
    order = sorting(points[0], points[1:2].T)
    return np.arange(points.shape[1]) if order is None else order
