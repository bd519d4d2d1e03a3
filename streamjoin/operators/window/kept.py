"""The rows that medians, distinct counts and `apply` need, until their windows close."""

from collections.abc import Callable

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, ORDER, OURS
from streamjoin.kernels.arrays import Flags, Ints
from streamjoin.kernels.compiling import kernel
from streamjoin.windows.durations import END
from streamjoin.windows.engines import Closed
from streamjoin.windows.spans import Spans

# What windows are cut by: a row's time on a grid, and otherwise its place among its key's rows.
POSITION = OURS + "position"
ROW_TIME, _PANE = OURS + "row_time", OURS + "pane"


def order_columns(width: int) -> list[str]:
    return [f"{ORDER}{i}" for i in range(width)]


def order_of(table: pl.DataFrame, width: int) -> Ints:
    """The rows' order, padded or cut to this width, which an edit of the job may have changed."""
    order = np.zeros((len(table), width), np.int64)
    for i, name in enumerate(order_columns(width)):
        if name in table:
            order[:, i] = table[name].fill_null(0).to_numpy()
    return order


class KeptRows:
    def __init__(
        self, order_width: int, header: list[pl.Series], *, in_order: bool, by_pane: bool
    ) -> None:
        """Each key's rows may come `in_order`. If `by_pane`, a value is kept once for each pane."""
        self._in_order, self._by_pane = in_order, by_pane
        self.order = order_columns(order_width)
        self._ours = [KEY, POSITION, ROW_TIME, *self.order, *[_PANE] * by_pane]
        self._none = pl.DataFrame(schema=dict.fromkeys(self._ours, pl.Int64)).hstack(header)
        self._frames: list[pl.DataFrame] = []

    def add(
        self,
        keys: Ints,
        positions: Ints,
        time: Ints,
        order: Ints,
        values: list[pl.Series],
        panes: Ints | None = None,
    ) -> None:
        if not len(keys):
            return
        ours = [keys, positions, time, *np.array(order.T[: len(self.order)], order="C"), panes]
        rows = pl.DataFrame(dict(zip(self._ours, ours, strict=False))).hstack(values)
        self._frames.append(self._once(rows))
        # Merging frames of like size keeps them few, at a logarithmic cost for each row.
        while len(self._frames) > 1 and len(self._frames[-2]) <= 2 * len(self._frames[-1]):
            self._frames[-2:] = [self._once(columns.concat(self._frames[-2:]).rechunk())]

    def _once(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.unique(rows.drop(POSITION, ROW_TIME).columns) if self._by_pane else rows

    def rows(self) -> pl.DataFrame:
        return columns.concat(self._frames or [self._none])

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
        low = np.full(keys.max(initial=closed.key.max()) + 1, END)
        high = low.copy()
        low[closed.key[::-1]], high[closed.key] = closed.low[::-1], closed.high
        return rows.filter((positions >= low[keys]) & (positions < high[keys]))

    def of(self, closed: Closed) -> Spans:
        """The rows of these windows, which come key by key."""
        if self._in_order and self._frames:
            # NumPy's stable sort merges runs, so rows that were sorted last time cost one pass.
            rows = self.rows()
            self._frames = [rows[np.argsort(rows[KEY].to_numpy(), kind="stable")]]
        rows = self.within(closed)
        rows = rows if self._in_order else rows.sort(KEY, POSITION, *self.order)
        keys, positions, time = (np.array(rows[name]) for name in (KEY, POSITION, ROW_TIME))
        low, high = np.empty((2, len(closed.key)), np.int64)
        _locate(keys, positions, closed.key, closed.low, low)
        _locate(keys, positions, closed.key, closed.high, high)
        return Spans(rows.drop(self._ours), time, low, high, closed.end)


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
