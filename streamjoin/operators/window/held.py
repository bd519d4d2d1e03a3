"""Time windows with results for the empty ones between a key's rows in which a value is in force.

The state of the window that ends a gap knows the row before it, so the gap's states follow from it.
"""

from collections.abc import Iterator

import numpy as np

from streamjoin.operators.base import State
from streamjoin.operators.window.accumulators import set_empty
from streamjoin.operators.window.filling import FilledWindows, with_gaps
from streamjoin.operators.window.grid import Rollup
from streamjoin.windows import holding
from streamjoin.windows.engines import Closed, at_once


class HeldWindows(FilledWindows):
    @property
    def _held_slots(self) -> list[slice]:
        return [self.layout.slots(part) for part in self.layout.merged if part.kind == "held"]

    def _close(self, watermark: int) -> Iterator[Closed]:
        for closed in super()._close(watermark):
            yield from [closed] if self.repeats_format_1 else self._with_empty(closed)

    def _with_empty(self, closed: Closed) -> Iterator[Closed]:
        grid, counts, last = self._grid, np.zeros_like(closed.number), closed.number - 1
        for slots in self._held_slots:
            time, before, until = holding.lead_up(closed.states[:, slots])
            rows = np.flatnonzero((before < until) & (before < closed.start))
            # Of overlapped windows, only the first that has a row follows the gap before it.
            rows = rows[grid.windows_of(time[rows])[0] == closed.number[rows]]
            reach = np.minimum(grid.windows_of(until[rows] - 1)[1], closed.number[rows] - 1)
            own = reach - grid.windows_of(before[rows])[1]
            more = own > counts[rows]
            counts[rows[more]], last[rows[more]] = own[more], reach[more]
        if not counts.any():
            yield closed
            return
        for row, short in with_gaps(counts, at_once(self.layout.width)):
            number = np.where(short > 0, last[row] + 1 - short, closed.number[row])
            (start, end), states = grid.bounds(number), closed.states[row]
            empty = states[short > 0]
            for part in self.accumulators.parts:
                own_slots = empty[:, self.layout.slots(part)]
                if part.kind == "held":
                    holding.keep_lead_up(own_slots)
                else:
                    set_empty(part, own_slots, np.ones(len(empty), np.bool_))
            states[short > 0] = empty
            windows = Closed(closed.key[row], number, start, end, start, end, states)
            # An hour or a day that a clock change skipped is no window.
            yield windows.take(np.flatnonzero(start < end))

    def _for_rollup(self, closed: Closed) -> State | None:
        """The states for a rollup, without the empty windows: it finds those itself."""
        if not self.setup.rolled_up:
            return None
        empty = np.any([holding.is_lead_up(closed.states[:, s]) for s in self._held_slots], axis=0)
        return None if empty.all() else super()._for_rollup(closed.take(np.flatnonzero(~empty)))


class HeldRollup(Rollup, HeldWindows):
    pass
