"""How far the other tasks' watermarks may be, so that a task folds no row that they would reject.

They do not pass a task's own watermark, except while it is idle. So after that, and after a
restart, it knows nothing until each has heard that it is back, and has said how far it had got.
"""

from collections.abc import Sequence
from dataclasses import replace

from streamjoin.runtime.progress import Summary
from streamjoin.windows.durations import END, START


class Promise:
    def __init__(self, index: int) -> None:
        self._index, self._highest = index, START
        self.was_away = False
        self._woke, self._reached = 0, START
        self._woken: list[int] = []

    def renew(self, own: Summary, peers: Sequence[Summary], now: int) -> int:
        """The highest watermark that any task may have when it gets this one's next rows."""
        low = max(each.low for each in (own, *own.sources.values()))
        if low == END:
            self.was_away = True
            return END
        if self.was_away:
            self.was_away, self._woke = False, max(now, self._woke + 1)
        self._highest = max(self._highest, low)
        if not self._woke:
            return self._highest
        if any(not peer.woken or peer.woken[self._index] != self._woke for peer in peers):
            return END
        return max(self._highest, *(peer.reached for peer in peers))

    def told(self, own: Summary, peers: Sequence[Summary], watermark: int) -> Summary:
        """This task's summary, with its answer to those that are back."""
        if (woken := [peer.woke for peer in peers]) != self._woken:
            self._woken, self._reached = woken, watermark
        return replace(own, woke=self._woke, woken=self._woken, reached=self._reached)
