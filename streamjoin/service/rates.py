"""A counter's rate, measured from one of its changes to another.

Rows come in bursts, so a count over a fixed stretch of time takes in one burst more or one fewer,
and swings. Between two changes there is a whole number of them.
"""

from collections import deque
from itertools import pairwise
from math import inf

_WINDOW_SECONDS = 15
# Changes this close together are one burst.
_BURST_SECONDS = 0.3
# A flow has stopped after so many of its longest pauses, and no sooner than the second figure.
_PAUSES, _SHORTEST_STOP_SECONDS = 2, 3


class Rate:
    def __init__(self, count: int) -> None:
        self._count, self._burst_began = count, -inf
        # (time, count) at the end of each burst.
        self._bursts: deque[tuple[float, int]] = deque()

    def see(self, now: float, count: int) -> None:
        if count == self._count:
            return
        bursts, self._count = self._bursts, count
        if now - self._burst_began < _BURST_SECONDS:
            bursts.pop()
        else:
            self._burst_began = now
        bursts.append((now, count))
        while len(bursts) > 2 and now - bursts[0][0] > _WINDOW_SECONDS:
            bursts.popleft()

    def per_second(self, now: float) -> float:
        if len(self._bursts) < 2:
            return 0.0
        (began, first), (ended, last) = self._bursts[0], self._bursts[-1]
        pause = max(later - earlier for (earlier, _), (later, _) in pairwise(self._bursts))
        if now - ended > max(_PAUSES * pause, _SHORTEST_STOP_SECONDS):
            return 0.0
        return (last - first) / max(ended - began, _BURST_SECONDS)
