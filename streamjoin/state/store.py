"""One step's state tables, and when its operator must move its hot part into them.

When that happens depends on the other steps of the process, and differs when a step is repeated.
So nothing that an operator emits or passes on may depend on it.
"""

from collections.abc import Iterable, Iterator
from typing import Protocol

from streamjoin.state.budget import Budget
from streamjoin.state.lazy import LazySegment
from streamjoin.state.segment import Segment
from streamjoin.state.table import StateTable

# A live job's output waits while a hot part is evicted, and this much takes a moment.
_MOST_HOT_BYTES = 48 << 20
# A hot part of up to this size is stored whole by every snapshot.
_SMALL_HOT_BYTES = 16 << 20
# How much more room rows take in arrays, with their indexes, than in a segment.
_EXPANSION = 3
# What stays hot for each row of a batch: enough for about ten batches.
_HOT_BYTES_A_ROW, _LEAST_HOT_SHARE = 1_500, 0.25


class HotPart(Protocol):
    def size(self) -> int: ...

    def evict(self) -> None: ...


class StateStore:
    def __init__(self, budget: Budget | None = None) -> None:
        self.budget = budget or Budget()
        self.usage = self.budget.add()
        self.tables: dict[str, StateTable] = {}
        self.most_hot_bytes = _MOST_HOT_BYTES if self.budget.checkpointed else self.budget.limit
        # A hot part of up to this size would only come back if it were evicted.
        self._floor = 0
        self._taken = 0
        self._hot_share = 1.0
        # Whether the last call of `fit` took a while, so that the next should not.
        self._worked = False

    def table(self, name: str, *, by_key: bool = True) -> StateTable:
        """The state table of this name. Names are part of the stored format."""
        if name not in self.tables:
            self.tables[name] = StateTable(self.budget, self.usage, by_key=by_key)
        return self.tables[name]

    def named_tables(self) -> Iterator[tuple[str, StateTable]]:
        """A step that is spread over threads has several tables of each name."""
        return iter(self.tables.items())

    def hot_bytes(self) -> int:
        """As of the last `fit`."""
        return self.usage.hot

    def nbytes(self) -> int:
        """What its segments hold, in memory or not."""
        return sum(table.nbytes() for _, table in self.named_tables())

    def spilled(self) -> int:
        """The bytes of its segments that are on disk."""
        return sum(each.nbytes for each in self.segments() if each.is_spilled)

    def fit(self, hot: HotPart) -> None:
        """Keep to the budget, and do a little merging."""
        size = self.usage.hot = hot.size()
        before, self._taken = self._taken, sum(table.taken for table in self.tables.values())
        if 2 * _EXPANSION * (self._taken - before) > size:
            # One batch needed most of it, as in a join without a key, and so will the next.
            self._floor = size * 5 // 4
        # What was taken back is in use.
        too_large = size > self.most_hot_bytes * self._hot_share + _EXPANSION * self._taken
        if size > self._floor and (too_large or self.budget.is_crowded(self.usage)):
            self.evict(hot)
        elif self.usage.segments or any(self.tables.values()):
            self._worked = not self._worked and any(t.compact() for t in self.tables.values())
            self._spill()

    def expect(self, rows: int) -> None:
        """Small batches mean a live job, whose results should not wait for a large eviction.

        Only for a step that seldom takes rows back.
        """
        needed = _HOT_BYTES_A_ROW * rows / self.most_hot_bytes
        self._hot_share = min(max(needed, self._hot_share * 0.95, _LEAST_HOT_SHARE), 1)

    def segments(self) -> Iterator[Segment]:
        return (each for _, table in self.named_tables() for each in table.segments())

    def rest(self, before: int) -> None:
        """Only a late row will read the rows before this time, so they leave memory."""
        for table in self.tables.values():
            table.resting = before
        self.spill_before(before)

    def spill_before(self, time: int) -> None:
        old = [segment for segment in self.segments() if segment.latest < time]
        resident = [segment for segment in old if not segment.is_spilled]
        for segment in resident:
            segment.leave_memory(self.budget.folder)
            self.usage.segments -= segment.nbytes * segment.is_spilled
        # What a checkpoint or a late row has once read would else stay in the process.
        for segment in old if resident else ():
            segment.release_pages()

    def prepare_checkpoint(self, hot: HotPart) -> None:
        if hot.size() > _SMALL_HOT_BYTES:
            self.evict(hot)

    def evict(self, hot: HotPart) -> None:
        hot.evict()
        self.usage.hot = self._floor = hot.size()
        self._taken, self._worked = 0, True
        for table in self.tables.values():
            table.taken = 0
            table.catch_up()
        self._spill()

    def _spill(self) -> None:
        segments = list(self.segments())
        self.usage.segments = sum(each.memory() for each in segments)
        resident = (each for each in segments if not each.is_spilled)
        for segment in sorted(resident, key=lambda each: each.latest):
            if not self.budget.is_passed():
                break
            segment.spill(self.budget.folder)
            self.usage.segments -= segment.nbytes


def unloaded_segment(stores: Iterable[StateStore]) -> LazySegment | None:
    """The latest segment that is not loaded yet, which is the likeliest to be read."""
    lazy = (s for store in stores for s in store.segments() if isinstance(s, LazySegment))
    return max((s for s in lazy if not s.is_loaded), key=lambda s: s.latest, default=None)
