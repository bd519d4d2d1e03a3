"""Rows that wait for the watermark, so that they can be taken in order."""

import heapq
from dataclasses import replace
from itertools import count

import numpy as np
import polars as pl

from streamjoin.data.batch import KEY, TIME, Batch, sorting
from streamjoin.operators.base import Output, Setup, State, Stateful
from streamjoin.windows.durations import START


class Waiting:
    def __init__(self) -> None:
        # Each batch is in time order, so a release only cuts the front off some of them.
        self._heap: list[tuple[int, int, Batch]] = []
        self._arrivals = count()
        self._row_size = 0.0
        self.rows = 0
        self.latest = START

    def add(self, batch: Batch) -> None:
        if not len(batch):
            return
        batch = replace(batch, raw=None)
        if (batch.time[1:] < batch.time[:-1]).any():
            batch = batch.take(np.argsort(batch.time, kind="stable"))
        self.rows += len(batch)
        self.latest = max(self.latest, int(batch.time[-1]))
        self._row_size = batch.rows.estimated_size() / len(batch) + 16 * batch.rows.width + 48
        heapq.heappush(self._heap, (int(batch.time[0]), next(self._arrivals), batch))

    def release(self, watermark: int) -> Batch | None:
        """The rows before the watermark, in order."""
        pieces = []
        while self._heap and self._heap[0][0] < watermark:
            _, arrival, batch = heapq.heappop(self._heap)
            cut = int(np.searchsorted(batch.time, watermark))
            pieces.append(batch if cut == len(batch) else batch.slice(0, cut))
            if cut < len(batch):
                rest = batch.slice(cut, len(batch))
                heapq.heappush(self._heap, (int(rest.time[0]), arrival, rest))
        if not pieces:
            return None
        released = Batch.concat(pieces)
        self.rows -= len(released)
        order = sorting(released.time, released.order)
        return released if order is None else released.take(order)

    def pending(self) -> int:
        return self.latest + 1 if self.rows else START

    def size(self) -> int:
        return int(self.rows * self._row_size)

    def save(self) -> pl.DataFrame:
        if not self._heap:
            return pl.DataFrame(schema={KEY: pl.String})
        return Batch.concat([batch for _, _, batch in self._heap]).to_table()

    @staticmethod
    def restored(table: pl.DataFrame) -> "Waiting":
        waiting = Waiting()
        if len(table):
            waiting.add(Batch.from_table(table))
        return waiting


class InOrder(Stateful):
    """An operator whose only state is the rows that wait."""

    def __init__(self, setup: Setup) -> None:
        self.order_width = setup.order_widths[0]
        self._waiting = Waiting()

    def process(self, port: int, batch: Batch) -> Output:
        self._waiting.add((yield from batch.on_time(batch.time, self.watermark)))

    def pending(self) -> int:
        return self._waiting.pending()

    def size(self) -> int:
        return self._waiting.size()

    def save(self) -> State:
        return {"waiting": self._waiting.save()}

    def restore(self, state: State) -> None:
        self._waiting = Waiting.restored(state["waiting"])


class DropDuplicates(InOrder):
    """Of the rows with one key and time, keeps the first."""

    def origin_of(self, column: str) -> tuple[int, str] | None:
        return 0, column

    def advance(self, watermark: int) -> Output:
        self.watermark = watermark
        if batch := self._waiting.release(watermark):
            rows = pl.DataFrame({KEY: batch.key_texts(), TIME: batch.time})
            first = rows.select(pl.struct(pl.all()).is_first_distinct().arg_true()).to_series()
            yield replace(batch.take(first.to_numpy()), origin=None)
