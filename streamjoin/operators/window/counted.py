"""Tuple windows, sessions, and a window for each row: rows wait, and are then taken in order.

A key's windows are wholly hot or wholly cold. They come back with its next row, or when its
silence ends one that is `unfinished`.
"""

from collections.abc import Generator, Iterator, Sequence

import numpy as np
import polars as pl

from streamjoin.data.batch import KEY, Batch, Rejects
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.base import Setup, State
from streamjoin.operators.window.base import Engine, Spec, WindowFunction, timed
from streamjoin.operators.window.ordered import OrderingWindows
from streamjoin.state.table import next_stop
from streamjoin.windows.durations import END, START
from streamjoin.windows.engines import Closed, CountedWindows


class RowWindows(OrderingWindows):
    SCATTERED = ("waiting",)
    WHOLE = ("counted", "unfinished", "kept", "readings")

    def __init__(self, spec: Spec, setup: Setup, function: WindowFunction) -> None:
        super().__init__(spec, setup, function)
        if spec.window.kind in ("session", "tuple") and spec.window.silence < END:
            self.lag = spec.window.silence

    def _clear_rows(self) -> None:
        super()._clear_rows()
        self._counted = CountedWindows(self.spec.window, self.accumulators)

    def _engines(self) -> Sequence[Engine]:
        return [self._counted]

    def accept(self, batch: Batch) -> Generator[Rejects, None, Batch]:
        late_by = self.watermark - int(batch.time.min(initial=self.watermark))
        batch, _, states, kept = yield from self._read(batch, batch.time < self.watermark, late_by)
        self._wait(batch, states, kept)
        return batch

    def _close(self, watermark: int) -> Iterator[Closed]:
        unfinished = self._cold["unfinished"]
        for batch, keys, states in self._in_order(watermark):
            positions, closed = self._counted.add(keys, batch.time, states)
            if self.function.keeps_rows:
                kept = self.function.kept_in(self, batch.rows)
                self.kept.add(keys, positions, batch.time, batch.order, kept)
            yield closed
        yield from self._counted.advance(watermark)
        while unfinished and unfinished.earliest() < self._counted.horizon(watermark):
            self.setup.state.fit(self)
            # Finding rows by time is a scan, so those that are soon due come too.
            soon = unfinished.between(high=next_stop([unfinished])).read()
            assert soon is not None
            for _ in self._recalled(soon[KEY]):
                yield from self._counted.advance(watermark)

    def _expire(self) -> None:
        super()._expire()
        for name in "counted", "kept":
            self._cold[name].expire(self._counted.horizon(self._reached))

    def _release_rows(self) -> None:
        self.kept.retain(lambda keys, positions: positions >= self._counted.first_needed(keys))

    def _time_of(self, end: Ints) -> Ints:
        # A tuple window that the end of a resumed job cuts short may be older than we have passed.
        return np.maximum(end, self._passed)

    def _earliest_result_to_come(self) -> int:
        if self.setup.bounded or self.spec.window.silence < END:
            return int(self._counted.unfinished().min(initial=self._cold["unfinished"].earliest()))
        return END

    def pending(self) -> int:
        waiting, silence = super().pending(), self._counted.rule.silence
        if silence == END or self._counted.rule.slide == 1:
            return waiting
        latest = max(waiting - 1, self._cold["unfinished"].latest())
        latest = int(self._counted.unfinished().max(initial=latest))
        return latest + silence + 1 if latest > START else START

    def _numbered_tables(self) -> State:
        items, kept = self._engine_tables(self._counted)["counted"], self.kept.rows()
        items = timed(items, items["seen"].to_numpy())
        is_unfinished = self._counted.is_unfinished(items["rows"].to_numpy())
        return super()._numbered_tables() | {
            "counted": items.filter(~is_unfinished),
            "unfinished": items.filter(is_unfinished),
            "kept": timed(kept, self._counted.last_seen(kept[KEY].to_numpy())),
        }

    def _load(self, name: str, table: pl.DataFrame) -> None:
        if name in ("waiting", "readings"):
            super()._load(name, table)
        elif name == "kept":
            self._load_kept(table)
        else:
            self._load_engine(self._counted, name, table)
