"""Rows that are added a frame at a time, and picked out by number."""

from bisect import bisect_right

import polars as pl

from streamjoin.data import columns
from streamjoin.kernels.arrays import Ints

_FEW_FRAMES = 6


class RowBuffer:
    def __init__(self) -> None:
        self._frames: list[pl.DataFrame] = []
        self._starts = [0]
        # No rows, and every column that has been met.
        self.header = pl.DataFrame()
        self._size = 0

    def add(self, rows: pl.DataFrame) -> None:
        if rows.schema != self.header.schema:
            self.header = columns.concat([self.header, rows.clear()])
        frames, starts = self._frames, self._starts
        frames.append(rows)
        starts.append(starts[-1] + len(rows))
        self._size += int(rows.estimated_size()) + 16 * rows.width * len(rows)
        # Merging frames of like size keeps them few, at a logarithmic cost for each row.
        while len(frames) > _FEW_FRAMES and len(frames[-2]) <= 2 * len(frames[-1]):
            frames[-2:] = [columns.rechunked(columns.concat(frames[-2:]))]
            del starts[-2]

    def take(self, numbers: Ints) -> pl.DataFrame:
        if not len(numbers):
            return self.header
        low, high = int(numbers.min()), int(numbers.max()) + 1
        touched = range(bisect_right(self._starts, low) - 1, bisect_right(self._starts, high - 1))
        starts = self._starts
        parts = [self._frames[i][max(low - starts[i], 0) : high - starts[i]] for i in touched]
        if any(part.schema != self.header.schema for part in parts):
            parts.insert(0, self.header)
        rows = parts[0] if len(parts) == 1 else columns.concat(parts)
        # Picking from one chunk is several times faster, and worth a copy if many rows are wanted.
        rows = columns.rechunked(rows) if len(rows) < 8 * len(numbers) else rows
        return columns.take(rows, columns.index(numbers - low))

    def size(self) -> int:
        return self._size
