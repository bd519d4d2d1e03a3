"""Cumulating windows: each grows by a step from one start, until it has its full size."""

from dataclasses import dataclass

from streamjoin.kernels.arrays import Ints
from streamjoin.windows.durations import Duration
from streamjoin.windows.grids import Grid
from streamjoin.windows.kinds import Window


class _Growing(Grid):
    """A window has the number of the step that it ends with."""

    def __init__(self, whole: Grid, steps: Grid) -> None:
        self._whole, self._steps = whole, steps

    def windows_of(self, times: Ints) -> tuple[Ints, Ints]:
        end = self._whole.bounds(self._whole.windows_of(times)[0])[1]
        return self._steps.windows_of(times)[0], self._steps.windows_of(end - 1)[0]

    def bounds(self, windows: Ints) -> tuple[Ints, Ints]:
        last_step, end = self._steps.bounds(windows)
        return self._whole.bounds(self._whole.windows_of(last_step)[0])[0], end


@dataclass(frozen=True)
class Cumulating(Window):
    @staticmethod
    def by(step: Duration, size: Duration) -> "Cumulating":
        window = Window.of(size, step)
        whole, each = window.extents()
        if window.kind != "time" or (whole.unit != "mo" and whole.length % each.length):
            raise ValueError(f"a window of {whole} does not grow by steps of {each}")
        return Cumulating(window.kind, window.size, window.slide)

    def grid(self, timezone: str) -> Grid:
        windows = (Window.of(each, origin=self.origin) for each in (self.size, self.slide))
        return _Growing(*(each.grid(timezone) for each in windows))

    def __str__(self) -> str:
        return f"window {self.size}, cumulating by {self.slide}"
