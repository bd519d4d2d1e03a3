"""An inner join in a time window, to whose results a late row can only add.

So it needs no replica, and no history but the join's own rows: the join is given the horizon for
its watermark, and takes a late row as it would any other.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamjoin.data.batch import Batch
from streamjoin.operators.base import Output, State
from streamjoin.operators.corrections.base import PREFIX, Correcting, Keeping
from streamjoin.operators.corrections.reach import Reach
from streamjoin.operators.corrections.replicas import Instance
from streamjoin.operators.join.operator import Join
from streamjoin.state.history import History
from streamjoin.state.store import StateStore
from streamjoin.windows.durations import END, START

# Only what is evicted counts in the budget for history, so the hot part is at most so many chunks.
_CHUNKS_HOT = 6


class AdditiveJoin(Correcting):
    inner: Join

    def __init__(self, inner: Join, reach: Reach, store: StateStore, keeping: Keeping) -> None:
        super().__init__(keeping, len(keeping.retracting))
        self.inner, self._reach, self._store = inner, reach, store
        self.order_width, self.spread = inner.order_width, -reach.at(0)[0]
        # How long a row can be met.
        self._life = -reach.at(0)[1]
        # The latest time in the last batch. Only rows out of order read far behind it.
        self._front = START
        store.most_hot_bytes = min(store.most_hot_bytes, _CHUNKS_HOT * keeping.chunk_bytes)

    def process(self, port: int, batch: Batch) -> Output:
        if batch.retracts:
            # It was on its way from another task when an edit made this input one that only adds.
            yield from batch.rejected({"late: a retraction": np.ones(len(batch), np.bool_)})
            return
        frozen = self.complete_from if batch.corrects else START
        batch, earliest = replace(batch, corrects=False), int(batch.time.min(initial=END))
        if earliest < max(self.watermark, frozen):
            beyond = batch.time < max(min(self.floor(port), self.watermark), frozen)
            batch = yield from batch.without({"late": beyond}, max(self.watermark - earliest, 0))
            self.late_rows += int(np.count_nonzero(batch.time < self.watermark))
        self._front = int(batch.time.max()) if len(batch) else self._front
        self._store.expect(len(batch))
        yield from self.inner.process(port, batch)

    def advance(self, watermark: int) -> Output:
        self.watermark = watermark
        if watermark == END:
            yield from self.inner.advance(END)
        else:
            self._store.rest(max(watermark - self._life, START))
            self._store.spill_before(max(self._front - self._life, START))

    def _settle(self, horizon: int) -> Output:
        self.settled = max(self.settled, self._reach.at(horizon)[0])
        yield from self.inner.advance(horizon)

    def histories(self) -> Sequence[History]:
        return ()

    def chunks(self) -> list[tuple[int, float]]:
        ends = ((each.latest + self._life, each) for each in self._store.segments())
        return [(end, each.live * each.row_bytes) for end, each in ends if end < self.watermark]

    def latest(self) -> int:
        # No segment is read for this, since in a rescale it would first have to be fetched.
        cold = (each.latest for each in self._store.segments())
        return max([Instance(self.inner, {}).latest(), *cold])

    def renew(self) -> None:
        super().renew()
        # Before an edit, its inputs may have had retractions, and it a history for them.
        for name, table in self._store.tables.items():
            if name.startswith(PREFIX):
                table.clear()
        if self.watermark not in (START, END):
            self.complete_from = self._reach.at(max(self.watermark, self.latest()))[2]

    def size(self) -> int:
        return self.inner.size()

    def evict(self) -> None:
        self.inner.evict()

    def save(self) -> State:
        return self.inner.save() | super().save()

    def restore(self, state: State) -> None:
        super().restore(state)
        self.inner.watermark = END if self.watermark == END else self.horizon
        self.inner.restore({n: rows for n, rows in state.items() if not n.startswith(PREFIX)})
