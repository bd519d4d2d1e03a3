"""Whether the producers of some inputs have stopped, judged by the pace that they had.

They have after three times their longest recent pause: no sooner than `_SHORTEST`, and no later
than `idle`, which also holds until a pause has been seen. A pause beyond `idle` was an outage.
"""

from streamjoin.windows.durations import END, SECOND, START

_SHORTEST = 10 * SECOND
_PAUSES = 3


class Silence:
    def __init__(self, idle: int, began: int) -> None:
        self._idle, self.began = idle, began
        # The clock at the latest message since `began`.
        self.heard = START
        self._pause, self._pause_ended = END, START

    def hear(self, at: int) -> None:
        if at <= self.heard or at + SECOND <= self.began:
            return
        pause, forgotten = at - self.heard, at - self._pause_ended > self._idle
        if self.heard > START and pause <= self._idle and (forgotten or pause >= self._pause):
            self._pause, self._pause_ended = pause, at
        self.heard = at

    def is_unusual(self, now: int) -> bool:
        patience = max(min(_PAUSES * self._pause, self._idle), _SHORTEST)
        return now - max(self.heard, self.began) > patience
