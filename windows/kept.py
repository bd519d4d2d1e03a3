"""The rows that exact medians, percentiles and distinct counts need, until their windows close."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from streamjoin.kernels.arrays import Flags, Ints
from streamjoin.kernels.compiling import kernel
from streamjoin.windows.engines import Closed
from streamjoin.windows.spans import Spans


class KeptRows:
    """Columns: `key`, `position` (what windows are cut by), `time`, `order N`, then the values.

    Where repeats do not matter, rows also have a `pane`, and each value is kept once for each.
    """

    def __init__(
        self, concat: Callable[[Sequence[pl.DataFrame]], pl.DataFrame], *, in_order: bool
    ) -> None:
        """`concat` joins frames whose columns may differ. Each key's rows may come `in_order`."""
        self._concat, self._in_order = concat, in_order
        self._frames: list[pl.DataFrame] = []

    def add(self, rows: pl.DataFrame) -> None:
        self._frames.append(_once(rows.select("key", pl.exclude("key"))))
        # Merging frames of like size keeps them few, at a logarithmic cost for each row.
        while len(self._frames) > 1 and len(self._frames[-2]) <= 2 * len(self._frames[-1]):
            self._frames[-2:] = [_once(self._concat(self._frames[-2:]).rechunk())]

    def rows(self) -> pl.DataFrame:
        return self._concat(self._frames) if self._frames else pl.DataFrame()

    def size(self) -> int:
        return int(sum(frame.estimated_size() for frame in self._frames))

    def retain(self, needed: Callable[[Ints, Ints], Flags]) -> None:
        """Keep the rows for whose key and position `needed` is true."""
        if self._frames:
            rows = self.rows()
            self._frames = [
                rows.filter(needed(rows["key"].to_numpy(), rows["position"].to_numpy()))
            ]

    def of(self, closed: Closed) -> tuple[pl.DataFrame, Callable[[list[str]], Spans]]:
        """The rows of these windows, which come key by key, and a reader of their columns."""
        rows = self.rows()
        if self._in_order:
            # NumPy's stable sort merges runs, so rows that were sorted last time cost one pass.
            rows = rows[np.argsort(rows["key"].to_numpy(), kind="stable")]
            self._frames = [rows]
        keys, positions = rows["key"].to_numpy(), rows["position"].to_numpy()
        reach = np.zeros(max(keys.max(), closed.key.max()) + 1, np.int64) + positions.min()
        reach[closed.key] = closed.high
        rows = rows.filter((positions < reach[keys]) & (positions >= closed.low.min()))
        if not self._in_order:
            order = [f"order {i}" for i in range(rows.width) if f"order {i}" in rows]
            rows = rows.sort("key", "position", *order)
        keys, positions, time = (np.array(rows[name]) for name in ("key", "position", "time"))
        low, high = np.empty((2, len(closed.key)), np.int64)
        _locate(keys, positions, closed.key, closed.low, low)
        _locate(keys, positions, closed.key, closed.high, high)
        return rows, lambda names: Spans(rows.select(names), time, low, high, closed.end)


def by_key(closed: Closed) -> tuple[Closed, Ints]:
    """The windows key by key, as `KeptRows.of` takes them, and where each of them now is."""
    order = np.argsort(closed.key, kind="stable")
    return Closed(*(field[order] for field in vars(closed).values())), np.argsort(order)


def _once(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.unique(rows.drop("position", "time").columns) if "pane" in rows else rows


@kernel
def _locate(keys: Ints, positions: Ints, wanted_keys: Ints, wanted: Ints, found: Ints) -> None:
    """For ascending (key, position) pairs, the first row that is not before each."""
    row = 0
    for i in range(len(wanted)):
        while row < len(keys) and (keys[row], positions[row]) < (wanted_keys[i], wanted[i]):
            row += 1
        found[i] = row
