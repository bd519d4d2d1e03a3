"""One step's state tables, and when its operator must move its hot part into them.

When that happens depends on the other steps of the process, and differs when a step is repeated.
So nothing that an operator emits or passes on may depend on it.
"""

from typing import Protocol

from streamjoin.state.budget import Budget
from streamjoin.state.table import RUNS_BEHIND, StateTable

# A live job's output waits while a hot part is evicted, and this much takes a moment.
_MOST_HOT_BYTES = 96 << 20
# A hot part of up to this size is stored whole by every snapshot.
_SMALL_HOT_BYTES = 16 << 20
# How much more room rows take in arrays, with their indexes, than in a segment.
_EXPANSION = 3


class HotPart(Protocol):
    def size(self) -> int: ...

    def evict(self) -> None: ...


class StateStore:
    def __init__(self, budget: Budget | None = None) -> None:
        self.budget = budget or Budget()
        self.usage = self.budget.add()
        self.tables: dict[str, StateTable] = {}
        # The size of the hot part after the last eviction.
        self._left = 0

    def table(self, name: str, *, by_key: bool = True) -> StateTable:
        """The name is part of the stored format."""
        if name not in self.tables:
            self.tables[name] = StateTable(self.budget, self.usage, by_key=by_key)
        return self.tables[name]

    def nbytes(self) -> int:
        """What its segments hold, in memory or not."""
        return sum(table.nbytes() for table in self.tables.values())

    def fit(self, hot: HotPart) -> None:
        """Keep to the budget, and do a little merging."""
        self.usage.hot = hot.size()
        self._left = min(self._left, self.usage.hot)
        # What was taken back is in use, and would only be taken again.
        working = _EXPANSION * sum(table.taken for table in self.tables.values())
        too_large = self.budget.checkpointed and self.usage.hot > _MOST_HOT_BYTES + working
        if self.usage.hot > self._left and (too_large or self.budget.is_crowded(self.usage)):
            self.evict(hot)
        elif self.usage.segments or any(self.tables.values()):
            self._maintain()

    def prepare_checkpoint(self, hot: HotPart) -> None:
        if hot.size() > _SMALL_HOT_BYTES:
            self.evict(hot)

    def evict(self, hot: HotPart) -> None:
        hot.evict()
        self.usage.hot = self._left = hot.size()
        for table in self.tables.values():
            table.taken = 0
        # An eviction is pause enough, so merging waits for the next call unless it falls behind.
        self._maintain(least_runs=RUNS_BEHIND)

    def _maintain(self, least_runs: int = 1) -> None:
        for table in self.tables.values():
            if len(table.runs) >= least_runs:
                table.compact()
        segments = [each for table in self.tables.values() for each in table.segments()]
        self.usage.segments = sum(each.memory() for each in segments)
        resident = (each for each in segments if not each.is_spilled)
        for segment in sorted(resident, key=lambda each: each.latest):
            if not self.budget.is_passed():
                break
            segment.spill(self.budget.folder)
            self.usage.segments -= segment.nbytes
