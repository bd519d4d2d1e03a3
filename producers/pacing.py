"""Letting rows go when they are due."""

import asyncio
import math
import time
from collections.abc import AsyncIterator

import numpy as np
from numpy.typing import NDArray

_SHORTEST_PAUSE = 0.005


class Pacer:
    """Maps event times, or row numbers, to the clock times at which their rows are due."""

    def __init__(self, speed: float) -> None:
        if not speed > 0:
            raise ValueError(f"a speed or rate must be above zero, not {speed:g}")
        self._speed = speed
        self._origin: tuple[float, float] | None = None

    def due(self, measures: NDArray[np.float64]) -> NDArray[np.float64]:
        """When each is due, in epoch seconds. The first that it ever sees is due now."""
        if self._speed == math.inf or not len(measures):
            return np.zeros(len(measures))
        self._origin = self._origin or (time.time(), float(measures[0]))
        return self._origin[0] + (measures - self._origin[1]) / self._speed


async def when_due(due: NDArray[np.float64]) -> AsyncIterator[slice]:
    """The rows, in stretches, as their times come."""
    start = 0
    while start < len(due):
        end = int(np.searchsorted(due, time.time(), "right"))
        if end > start:
            yield slice(start, end)
            start = end
        if start < len(due):
            await asyncio.sleep(max(due[start] - time.time(), _SHORTEST_PAUSE))
