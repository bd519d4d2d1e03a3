"""Sorting bounded input that a join could otherwise only hold whole.

Files far out of order are sorted by time, and those of a join without a window by key: in runs,
which are merged as they are released. This puts results off by as much as the budget happens to
need, so a job whose steps may be repeated never does it.
"""

import heapq
from collections.abc import Iterator, Sequence

from streamjoin.data.batch import Batch
from streamjoin.operators.base import Setup
from streamjoin.operators.join.cold import Batches
from streamjoin.operators.waiting import Waiting, stops
from streamjoin.plan.joins import JoinWindow
from streamjoin.state.table import key_spans
from streamjoin.windows.durations import START

# With more than this in the store, sorting is faster than missing the processor's caches.
_MOST_ROWS_AHEAD = 300_000


class Sorter:
    def __init__(self, window: JoinWindow, order_widths: Sequence[int], setup: Setup) -> None:
        self._widths, inputs = order_widths, len(order_widths)
        self._budget = setup.state.budget
        self.by_key = window.kind == "bounded"
        self._may_sort = setup.bounded and not self._budget.checkpointed and window.kind != "lookup"
        self._tables = [setup.state.table(f"sorted {p}", by_key=self.by_key) for p in range(inputs)]
        self._waiting = [Waiting(table) for table in self._tables]
        # (latest time, rows) of the batches out of order that the watermark has not passed.
        self._ahead: list[tuple[int, int]] = []
        self._latest = [START] * inputs
        self.is_on = False

    def wants(self, port: int, batch: Batch, watermark: int, has_evicted: bool) -> bool:
        """Whether this batch, and all after it, should be sorted before they are joined."""
        if self._may_sort and not self.is_on:
            self.is_on = has_evicted if self.by_key else self._is_disordered(port, batch, watermark)
        return self.is_on

    def _is_disordered(self, port: int, batch: Batch, watermark: int) -> bool:
        while self._ahead and self._ahead[0][0] < watermark:
            heapq.heappop(self._ahead)
        ahead = sum(rows for _, rows in self._ahead)
        before, latest = self._latest[port], int(batch.time.max(initial=START))
        if batch.time.min(initial=before) < before:
            heapq.heappush(self._ahead, (latest, len(batch)))
        self._latest[port] = max(before, latest)
        # A row takes some hundred bytes in the store.
        return ahead > min(_MOST_ROWS_AHEAD, self._budget.limit // 1_000)

    def add(self, port: int, batch: Batch) -> None:
        self._waiting[port].add(batch.with_order_width(self._widths[port]))
        if self._waiting[port].size() > self._budget.segment_bytes:
            self._waiting[port].evict()

    def release(self, watermark: int) -> Iterator[tuple[int, Sequence[Batches]]]:
        """Watermarks up to this one, each with every input's rows before it."""
        if self.by_key or not self.is_on:
            yield watermark, []
            return
        for stop in stops(self._waiting, watermark):
            released = enumerate(waiting.release(stop) for waiting in self._waiting)
            yield stop, [{port: batch} for port, batch in released if batch]

    def release_keys(self) -> Iterator[Sequence[Batches]]:
        """Every input's rows, which have been evicted, for some keys at a time."""
        for span in key_spans(self._tables):
            taken = enumerate(table.between(keys=span).take() for table in self._tables)
            yield [{port: Batch.from_table(rows)} for port, rows in taken if rows is not None]

    def evict(self) -> None:
        for waiting in self._waiting:
            waiting.evict()

    def size(self) -> int:
        return sum(waiting.size() for waiting in self._waiting)
