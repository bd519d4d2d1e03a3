"""How far a row's effect reaches in time, for each kind of step.

A step that carries something from row to row without a bound, as a session or a running total
does, has no reach: it is worked out again from a state.
"""

from abc import ABC, abstractmethod

import numpy as np

from streamjoin.kernels.arrays import Ints
from streamjoin.plan.arrays import Merge
from streamjoin.plan.joins import Join
from streamjoin.plan.keyed import DropDuplicates, Sort, Windowed
from streamjoin.plan.nodes import Node
from streamjoin.plan.over import Over, WindowRank
from streamjoin.plan.reductions import Reduction
from streamjoin.plan.signals import Signals
from streamjoin.plan.top import Top
from streamjoin.windows.durations import EARLIEST, END, LATEST, SECOND
from streamjoin.windows.grids import Fixed, Grid

Bounds = tuple[Ints, Ints]
# The rows of a longer window would outweigh the budget, so those behind the horizon are folded.
_LONGEST_KEPT_AS_ROWS = 900 * SECOND


class Reach(ABC):
    is_long = False

    def of(self, low: Ints, high: Ints) -> tuple[Bounds, Bounds]:
        """For rows in [low, high): where results may change, and the rows that decide those."""
        first, last = (np.clip(each, EARLIEST, LATEST) for each in (low, high - 1))
        changed, needed = self._of(first, last)
        ends = (np.where(high == END, END, each) for each in (changed[1], needed[1]))
        return (changed[0], next(ends)), (needed[0], next(ends))

    def at(self, time: int) -> tuple[int, int, int]:
        """For one row: the earliest result that may change, and the bounds of the rows needed."""
        changed, needed = self.of(np.array([time]), np.array([time + 1]))
        return int(changed[0][0]), int(needed[0][0]), int(needed[1][0])

    @abstractmethod
    def _of(self, first: Ints, last: Ints) -> tuple[Bounds, Bounds]: ...


class _Windows(Reach):
    def __init__(self, grid: Grid, *, at_start: bool = False) -> None:
        """A result has the time of its window's last instant, or if `at_start` of its first."""
        self._grid, self._at_start = grid, at_start
        short = isinstance(grid, Fixed) and grid.size <= _LONGEST_KEPT_AS_ROWS
        self.is_long = not (short or at_start)

    def _of(self, first: Ints, last: Ints) -> tuple[Bounds, Bounds]:
        grid = self._grid
        start = grid.bounds(grid.windows_of(first)[0])[0]
        end = grid.bounds(grid.windows_of(last)[1])[1]
        return (start if self._at_start else first, end), (start, end)


class _Near(Reach):
    def __init__(self, distance: int, *, both_ways: bool = False) -> None:
        """A result depends on rows up to `distance` before it, and if `both_ways` after it."""
        self._distance, self._ahead = distance, distance * both_ways

    def _of(self, first: Ints, last: Ints) -> tuple[Bounds, Bounds]:
        low, high = first - self._ahead, last + self._distance + 1
        return (low, high), (low - self._distance, high + self._ahead)


def reach_of(node: Node, timezone: str) -> Reach | None:
    if isinstance(node, DropDuplicates | Sort | WindowRank):
        return _Near(0)
    if isinstance(node, Over):
        return reach_of(node.as_reduce, timezone)
    if isinstance(node, Signals):
        return None
    if isinstance(node, Top):
        return _Windows(node.window.grid(timezone))
    if isinstance(node, Merge):
        return _Windows(Fixed(node.tick, node.tick), at_start=True)
    if isinstance(node, Join):
        window = node.plan.window
        if window.kind == "lookup":
            return _Near(0)
        if not window.timed:
            return None
        distance = max(map(abs, window.reach(0))) + window.step - 1
        if window.direction != "backward":
            # A result has its later row's time, and that row may have had a rival further off.
            return _near(2 * distance, both_ways=True)
        return _near(distance, both_ways=node.plan.how != "inner")
    assert isinstance(node, Windowed)
    spec = node.spec
    if (spec.fill or spec.follows_rows) if isinstance(spec, Reduction) else spec.previous:
        return None
    if spec.window.kind == "time":
        return _Windows(spec.window.grid(timezone))
    if spec.window.kind == "trailing" and spec.window.size != "all":
        return _near(spec.window.extents()[0].length)
    return None


def _near(distance: int, *, both_ways: bool = False) -> Reach | None:
    # Beyond this, adding it to a time could overflow.
    return _Near(distance, both_ways=both_ways) if distance < 1 << 58 else None


def lateness_grid(node: Node, timezone: str) -> Grid | None:
    """If the step has one, a row is late once its first window there has closed."""
    if isinstance(node, Merge):
        return Fixed(node.tick, node.tick)
    if isinstance(node, Top):
        return node.window.grid(timezone)
    if isinstance(node, Windowed) and node.spec.window.on_grid and not node.spec.follows_rows:
        return node.spec.window.grid(timezone)
    return None
