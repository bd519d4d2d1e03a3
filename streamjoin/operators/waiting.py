"""Rows that wait for the watermark, so that they can be taken in order."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np
import polars as pl

from streamjoin.data.batch import FORM, KEY, TIME, Batch, Origin, sorting
from streamjoin.kernels.arrays import stable_order
from streamjoin.operators.base import Output, Setup, State, Stateful
from streamjoin.state.table import StateTable, time_stops
from streamjoin.windows.durations import START


class Waiting:
    def __init__(self, cold: StateTable | None = None, order_width: int | None = None) -> None:
        """Without a table to evict to, which should be sorted by time, its rows stay in memory.

        Stored rows are given the `order_width` of new ones.
        """
        self.cold, self._order_width = cold, order_width
        self._origin: Origin | None = None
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
        if (order := stable_order(batch.time)) is not None:
            batch = batch.take(order)
        self.rows += len(batch)
        self._origin = batch.origin
        self.latest = max(self.latest, int(batch.time[-1]))
        self._row_size = batch.rows.estimated_size() / len(batch) + 16 * batch.rows.width + 48
        heapq.heappush(self._heap, (int(batch.time[0]), next(self._arrivals), batch))

    def release(self, watermark: int) -> Batch | None:
        """The rows before the watermark, in order."""
        pieces = []
        if self.cold and (rows := self.cold.between(high=watermark).take()) is not None:
            pieces.append(replace(self._stored(rows), origin=self._origin))
        while self._heap and self._heap[0][0] < watermark:
            _, arrival, batch = heapq.heappop(self._heap)
            cut = int(np.searchsorted(batch.time, watermark))
            pieces.append(batch if cut == len(batch) else batch.slice(0, cut))
            self.rows -= cut
            if cut < len(batch):
                rest = batch.slice(cut, len(batch))
                heapq.heappush(self._heap, (int(rest.time[0]), arrival, rest))
        if not pieces:
            return None
        released = Batch.concat(pieces)
        order = sorting(released.time, released.order)
        return released if order is None else released.take(order)

    def pending(self) -> int:
        latest = self.latest if self.rows else START
        latest = max(latest, self.cold.latest()) if self.cold else latest
        return latest + 1 if self.rows or self.cold else START

    def size(self) -> int:
        return int(self.rows * self._row_size)

    def evict(self) -> None:
        if self.cold is not None and self.rows:
            rows = self.save()
            # The same in every row, and a quarter of the size like this.
            self.cold.append(rows.with_columns(rows[FORM].cast(pl.Categorical)))
            self._heap, self.rows = [], 0

    def held(self) -> Batch | None:
        """The rows that are in memory."""
        as_they_came = sorted(self._heap, key=lambda entry: entry[1])
        return Batch.concat([batch for _, _, batch in as_they_came]) if self._heap else None

    def save(self) -> pl.DataFrame:
        held = self.held()
        return held.to_table() if held else pl.DataFrame(schema={KEY: pl.String})

    def restore(self, table: pl.DataFrame) -> None:
        self._heap, self.rows, self.latest = [], 0, START
        if len(table):
            self.add(self._stored(table))

    def _stored(self, table: pl.DataFrame) -> Batch:
        batch = Batch.from_table(table)
        return batch if self._order_width is None else batch.with_order_width(self._order_width)


def stops(waiting: Sequence[Waiting], watermark: int) -> list[int]:
    """Watermarks up to this one, so close together that each releases what fits in memory."""
    return time_stops([each.cold for each in waiting if each.cold], watermark)


class InOrder(Stateful):
    """An operator whose only state is the rows that wait."""

    def __init__(self, setup: Setup) -> None:
        self.order_width = setup.order_widths[0]
        self._waiting = Waiting(setup.state.table("waiting", by_key=False), self.order_width)

    def process(self, port: int, batch: Batch) -> Output:
        self._waiting.add((yield from batch.on_time(batch.time, self.watermark)))

    def _release(self, watermark: int) -> Iterator[Batch]:
        """The rows before the watermark, in order. Those of one time are in one batch."""
        return filter(None, map(self._waiting.release, stops([self._waiting], watermark)))

    def evict(self) -> None:
        self._waiting.evict()

    def pending(self) -> int:
        return self._waiting.pending()

    def size(self) -> int:
        return self._waiting.size()

    def save(self) -> State:
        return {"waiting": self._waiting.save()}

    def restore(self, state: State) -> None:
        self._waiting.restore(state["waiting"])


class DropDuplicates(InOrder):
    """Of the rows with one key and time, keeps the first."""

    def advance(self, watermark: int) -> Output:
        self.watermark = watermark
        for batch in self._release(watermark):
            rows = pl.DataFrame({KEY: batch.key_texts(), TIME: batch.time})
            first = rows.select(pl.struct(pl.all()).is_first_distinct().arg_true()).to_series()
            yield replace(batch.take(first.to_numpy()), origin=None)


class Sort(InOrder):
    def __init__(self, time_as: str, setup: Setup) -> None:
        super().__init__(setup)
        self._time_as = time_as

    def advance(self, watermark: int) -> Output:
        self.watermark = watermark
        for batch in self._release(watermark):
            for at in range(0, len(batch), 1 << 16):
                some = batch.slice(at, at + (1 << 16))
                yield replace(
                    some, rows=some.rows.with_columns(pl.Series(self._time_as, some.time))
                )
