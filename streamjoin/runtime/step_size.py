"""How much a step may take on, so that a slow one still ends within seconds.

A commit falls only between steps. So a step's results wait in memory, outside any transaction,
until it ends; and where steps are slow, fewer messages are fetched for each.
"""

from collections import defaultdict
from dataclasses import dataclass

from streamjoin.connectors.base import NO_STOP, InterruptionError

_STEP_SECONDS = 5.0
_CAUTIOUS_MESSAGES = 1_000
_GROWTH = 16
_HELD_BYTES = 64 << 20


class LongStepError(InterruptionError):
    """A step's results were too many to hold, and came too slowly for one transaction."""


@dataclass
class _Pace:
    limit: int
    target: float
    # Of the last step.
    messages: int = 0
    seconds: float = 0.0


class StepSize:
    """One task's limits on a step, which outlast its recoveries."""

    def __init__(self, *, cautious: bool) -> None:
        """If `cautious`, the first steps are small, since nothing says how slow they are."""
        self.held_bytes = _HELD_BYTES
        self._begin_with(_CAUTIOUS_MESSAGES if cautious else NO_STOP)

    def _begin_with(self, messages: int) -> None:
        self._feeds: dict[str, _Pace] = defaultdict(lambda: _Pace(messages, _STEP_SECONDS))

    def limited(self, feed: str, wanted: dict[int, tuple[int, int]]) -> dict[int, tuple[int, int]]:
        share = max(self._feeds[feed].limit // max(len(wanted), 1), 1)
        return {n: (start, min(stop, start + share)) for n, (start, stop) in wanted.items()}

    def took(self, feed: str, messages: int, seconds: float) -> None:
        pace = self._feeds[feed]
        if not messages:
            return
        if seconds > pace.target and pace.messages >= 2 * messages and pace.seconds < 1.3 * seconds:
            # Half as many took as long: the time goes on each call, so small steps only cost more.
            pace.target = 2 * seconds
        fitting = max(int(messages * pace.target / max(seconds, 1e-6)), 1)
        if seconds > pace.target:
            pace.limit = fitting
        else:
            pace.limit = max(pace.limit, min(fitting, _GROWTH * messages))
        pace.messages, pace.seconds = messages, seconds

    def overran(self) -> None:
        """After a LongStepError. If one message was too much, only holding more can help."""
        self.held_bytes *= 4
        self._begin_with(1)
