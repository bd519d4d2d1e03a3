"""The memory that all of a process's state shares.

Arrays take up to twice what they hold, since they grow by doubling and are copied to be evicted.
So hot parts may have a third of the budget, and segments stay in memory while the rest holds them.
"""

import threading
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakSet

_UNLIMITED = 1 << 62


@dataclass(eq=False)
class Usage:
    """The bytes of one step's state."""

    hot: int = 0
    segments: int = 0


class Budget:
    def __init__(
        self, limit: int = _UNLIMITED, folder: Path | None = None, *, checkpointed: bool = False
    ) -> None:
        """Segments spill to `folder`. In a job that is `checkpointed`, steps may be repeated."""
        self.limit, self.folder, self.checkpointed = limit, folder, checkpointed
        # The most that a segment holds, and that an operator should take out of segments at once.
        self.segment_bytes = min(max(limit // 8, 1 << 20), 32 << 20)
        self.piece_bytes = self.segment_bytes // 4
        self._steps: WeakSet[Usage] = WeakSet()
        self._lock = threading.Lock()
        self._passed = False

    def add(self) -> Usage:
        """Count a step's usage in the budget, for as long as that step lives."""
        usage = Usage()
        with self._lock:
            self._steps.add(usage)
        return usage

    def _all(self) -> list[Usage]:
        with self._lock:
            return list(self._steps)

    def hot(self) -> int:
        return sum(each.hot for each in self._all())

    def is_crowded(self, usage: Usage) -> bool:
        """Whether this step should evict. A small one would gain nothing by it."""
        steps = self._all()
        total = sum(each.hot for each in steps)
        return total > self.limit // 3 and usage.hot * 2 * len(steps) > total

    def is_passed(self) -> bool:
        """Whether segments must leave memory. Once some must, all do: merging needs the room."""
        hot = max(self.hot(), self.limit // 3)
        self._passed |= 2 * hot + sum(each.segments for each in self._all()) > self.limit
        return self._passed
