"""Whether the producers of some inputs have stopped, judged by the pace that they had.

They have after three times their longest recent pause: no sooner than `_SHORTEST`, and no later
than `idle`, which also holds until a pause has been seen. A pause beyond `idle` was an outage.
The time in which the inputs could not be read counts neither as silence nor as a pause.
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
        self._in_touch_since = START

    def hear(self, at: int, in_touch_since: int) -> None:
        self._in_touch_since = in_touch_since
        if at <= self.heard or at + SECOND <= self.began:
            return
        pause, forgotten = at - self.heard, at - self._pause_ended > self._idle
        is_usual = self.heard > max(in_touch_since - SECOND, START) and pause <= self._idle
        if is_usual and (forgotten or pause >= self._pause):
            self._pause, self._pause_ended = pause, at
        self.heard = at

    def is_unusual(self, now: int) -> bool:
        patience = max(min(_PAUSES * self._pause, self._idle), _SHORTEST)
        return now - max(self.heard, self.began, self._in_touch_since) > patience
