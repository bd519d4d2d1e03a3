"""One step's state tables, and when its operator must move its hot part into them.

When that happens depends on the other steps of the process, and differs when a step is repeated.
So nothing that an operator emits or passes on may depend on it.
"""

from typing import Protocol

from streamjoin.state.budget import Budget
from streamjoin.state.table import RUNS_BEHIND, StateTable


class HotPart(Protocol):
    def size(self) -> int: ...

    def evict(self) -> None: ...


class StateStore:
    def __init__(self, budget: Budget | None = None) -> None:
        self.budget = budget or Budget()
        self.usage = self.budget.add()
        self.tables: dict[str, StateTable] = {}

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
        if self.budget.is_crowded(self.usage):
            self.evict(hot)
        elif self.usage.segments or any(self.tables.values()):
            self._maintain()

    def evict(self, hot: HotPart) -> None:
        hot.evict()
        self.usage.hot = hot.size()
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
