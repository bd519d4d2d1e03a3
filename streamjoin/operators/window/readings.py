"""Each key's last reading, for the aggregates that relate a row to the one before it."""

import numpy as np
import polars as pl

from streamjoin.data.batch import KEY, TIME
from streamjoin.kernels.arrays import Floats, Ints, grown
from streamjoin.operators import exact
from streamjoin.sensors import signals
from streamjoin.windows import holding
from streamjoin.windows.durations import END, START
from streamjoin.windows.layout import Layout


class LastReadings:
    def __init__(self, layout: Layout, longest: int, forget: int) -> None:
        """A value holds for `longest` at most, and a silence beyond `forget` starts a key anew."""
        self._layout, self._forget = layout, forget
        self._longest = float(min(longest, forget)) if min(longest, forget) < END else np.inf
        self._parts = [part for part in layout.merged if part.follows_rows]
        self._last = [np.zeros((0, len(holding.MEMORY_FIELDS))) for _ in self._parts]
        self._times = [np.zeros(0, np.int64) for _ in self._parts]
        self._count = 0

    def _reserve(self, keys: Ints) -> None:
        self._count = max(self._count, int(keys.max(initial=-1)) + 1)
        self._last = [grown(each, self._count) for each in self._last]
        self._times = [grown(each, self._count, START) for each in self._times]

    def follow(self, keys: Ints, time: Ints, slots: Floats) -> None:
        """Complete the states of rows that come in order."""
        if not self._parts:
            return
        self._reserve(keys)
        time = np.array(time)
        for part, last, times in zip(self._parts, self._last, self._times, strict=True):
            at = self._layout.slots(part).start
            if part.kind == "held":
                holding.follow(self._longest, self._forget, keys, time, slots, at, last, times)
                continue
            high = np.where(slots[:, at + 2] == 1, slots[:, at], np.nan)
            pairs = exact.Pairs(high, slots[:, at + 1].copy(), slots[:, at + 3] > 0)
            rule = signals.INCREASE, exact.pair(part.rollover or 0), self._forget
            signals.changes(*rule, keys, time, *pairs, last, times)
            slots[:, at] = np.where(np.isnan(high), 0, high)
            slots[:, at + 1], slots[:, at + 3] = pairs.low, pairs.is_float & ~np.isnan(high)

    def horizon(self, watermark: int) -> int:
        """A reading before this is forgotten."""
        return START if self._forget == END else max(watermark - self._forget, START)

    def size(self) -> int:
        return 8 * self._count * len(self._parts) * (1 + len(holding.MEMORY_FIELDS))

    def _arrays(self) -> dict[str, Floats | Ints]:
        return {
            f"{self._layout.name(part)} last {i}": array
            for part, last, times in zip(self._parts, self._last, self._times, strict=True)
            for i, array in enumerate([times, *last.T])
        }

    def save(self, watermark: int) -> pl.DataFrame:
        times = [np.full(self._count, START), *(each[: self._count] for each in self._times)]
        latest = np.maximum.reduce(times)
        keys = np.flatnonzero(latest >= max(self.horizon(watermark), START + 1))
        own = {name: array[keys] for name, array in self._arrays().items()}
        return pl.DataFrame({KEY: keys, TIME: latest[keys]} | own)

    def load(self, keys: Ints, table: pl.DataFrame) -> None:
        self._reserve(keys)
        for name, array in self._arrays().items():
            if name in table:
                array[keys] = table[name].fill_null(0).to_numpy()
