"""The rows that medians, distinct counts and `apply` need, until their windows close."""

from collections.abc import Callable

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, ORDER, OURS, TIME, Batch
from streamjoin.kernels.arrays import Flags, Ints
from streamjoin.kernels.compiling import kernel
from streamjoin.windows.engines import Closed
from streamjoin.windows.spans import Spans

# What windows are cut by: a row's time on a grid, and otherwise its place among its key's rows.
POSITION = OURS + "position"
PANE = OURS + "pane"


def order_columns(width: int) -> list[str]:
    return [f"{ORDER}{i}" for i in range(width)]


class KeptRows:
    def __init__(self, order_width: int, *, in_order: bool, by_pane: bool) -> None:
        """Each key's rows may come `in_order`. If `by_pane`, a value is kept once for each pane."""
        self._in_order, self._by_pane = in_order, by_pane
        self.order = order_columns(order_width)
        self._frames: list[pl.DataFrame] = []

    def table(
        self, keys: Ints, positions: Ints, batch: Batch, values: list[pl.Series]
    ) -> pl.DataFrame:
        order = {name: np.array(batch.order[:, i]) for i, name in enumerate(self.order)}
        ours = {KEY: keys, POSITION: positions, TIME: batch.time} | order
        return pl.DataFrame(ours).hstack(values)

    def add(self, rows: pl.DataFrame, panes: Ints | None = None) -> None:
        if rows.is_empty():
            return
        if self._by_pane and panes is not None:
            rows = rows.with_columns(pl.Series(PANE, panes))
        self._frames.append(self._once(rows))
        # Merging frames of like size keeps them few, at a logarithmic cost for each row.
        while len(self._frames) > 1 and len(self._frames[-2]) <= 2 * len(self._frames[-1]):
            self._frames[-2:] = [self._once(columns.concat(self._frames[-2:]).rechunk())]

    def _once(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.unique(rows.drop(POSITION, TIME).columns) if self._by_pane else rows

    def rows(self) -> pl.DataFrame:
        return columns.concat(self._frames or [pl.DataFrame(schema={KEY: pl.Int64})])

    def size(self) -> int:
        return int(sum(frame.estimated_size() for frame in self._frames))

    def retain(self, needed: Callable[[Ints, Ints], Flags]) -> None:
        """Keep the rows for whose key and position `needed` is true."""
        if self._frames:
            rows = self.rows()
            self._frames = [rows.filter(needed(rows[KEY].to_numpy(), rows[POSITION].to_numpy()))]

    def within(self, closed: Closed) -> pl.DataFrame:
        """The rows of these windows, which for each key come in order."""
        rows = self.rows()
        keys, positions = rows[KEY].to_numpy(), rows[POSITION].to_numpy()
        low = np.full(max(keys.max(), closed.key.max()) + 1, positions.max() + 1)
        high = low.copy()
        low[closed.key[::-1]], high[closed.key] = closed.low[::-1], closed.high
        return rows.filter((positions >= low[keys]) & (positions < high[keys]))

    def of(self, closed: Closed) -> Spans:
        """The rows of these windows, which come key by key."""
        if self._in_order:
            # NumPy's stable sort merges runs, so rows that were sorted last time cost one pass.
            rows = self.rows()
            self._frames = [rows[np.argsort(rows[KEY].to_numpy(), kind="stable")]]
        rows = self.within(closed)
        rows = rows if self._in_order else rows.sort(KEY, POSITION, *self.order)
        keys, positions, time = (np.array(rows[name]) for name in (KEY, POSITION, TIME))
        low, high = np.empty((2, len(closed.key)), np.int64)
        _locate(keys, positions, closed.key, closed.low, low)
        _locate(keys, positions, closed.key, closed.high, high)
        values = rows.drop(KEY, POSITION, TIME, *self.order, *[PANE] * self._by_pane)
        return Spans(values, time, low, high, closed.end)


def by_key(closed: Closed) -> tuple[Closed, Ints]:
    """The windows key by key, as `KeptRows.of` takes them, and where each of them now is."""
    order = np.argsort(closed.key, kind="stable")
    return closed.take(order), np.argsort(order)


@kernel
def _locate(keys: Ints, positions: Ints, wanted_keys: Ints, wanted: Ints, found: Ints) -> None:
    """For ascending (key, position) pairs, the first row that is not before each."""
    row = 0
    for i in range(len(wanted)):
        while row < len(keys) and (keys[row], positions[row]) < (wanted_keys[i], wanted[i]):
            row += 1
        found[i] = row
