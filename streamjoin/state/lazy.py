"""A segment that is loaded only when it is first read.

Until then it is only what a checkpoint stores, which for history is the rows as they came. Loading
sorts those. The sort is stable, so deletions mean the same rows whenever it is done again.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, TIME
from streamjoin.data.keys import murmur2
from streamjoin.state import ipc, spill
from streamjoin.state.segment import HASH, Deletions, Segment, hashed

_NO_DELETIONS = Deletions(0, np.zeros(0, np.uint8))
# What a segment has only once it is loaded.
_LOADED = ("rows", "keys", "hashes", "times", "_directory", "_shift", "_extremes")


class Outline(NamedTuple):
    """What a table asks of a segment without reading it."""

    live: int
    earliest: int
    latest: int
    nbytes: int

    @staticmethod
    def of(segment: Segment) -> "Outline":
        return Outline(segment.live, segment.earliest, segment.latest, segment.nbytes)


class LazySegment(Segment):
    def __init__(
        self, read: Callable[[], Any], outline: Outline, folder: Path | None, deletions: Deletions
    ) -> None:
        """`read` gives the encoded rows."""
        self.live, self.earliest, self.latest, self.nbytes = outline
        self.row_bytes = self.nbytes / self.live
        self.start, self._deleted = deletions
        self._read, self._folder = read, folder
        self.is_spilled, self.is_loaded = True, False

    @staticmethod
    def holding(
        content: Any, outline: Outline, folder: Path | None, deletions: Deletions = _NO_DELETIONS
    ) -> "LazySegment":
        segment = LazySegment(lambda: content, outline, folder, deletions)
        segment.is_spilled = False
        segment.leave_memory(folder)
        return segment

    @staticmethod
    def packed(rows: pl.DataFrame, nbytes: int, folder: Path | None) -> "LazySegment":
        times = rows[TIME].to_numpy()
        outline = Outline(len(rows), int(times.min()), int(times.max()), nbytes)
        return LazySegment.holding(ipc.encode(rows, compact=True), outline, folder)

    def __getattr__(self, name: str) -> Any:
        if name in _LOADED:
            self.load()
        return object.__getattribute__(self, name)

    def load(self) -> None:
        rows = ipc.decode(self._read())
        if HASH not in rows:
            rows, order = hashed(rows, murmur2(rows[KEY]))
            rows = columns.take(rows, columns.index(order))
        super().__init__(rows, self.deletions())
        self._read, self.is_loaded = lambda: None, True
        self.leave_memory(self._folder)

    def spill(self, folder: Path | None) -> None:
        if self.is_loaded:
            super().spill(folder)
        else:
            content = spill.mapped(lambda file: file.write(self._read()), folder)
            self._read, self.is_spilled = lambda: content, True
            self._mapped = content

    def encoded(self) -> Any:
        # Another thread may be loading it.
        content = self._read()
        return super().encoded() if content is None else content

    def stored_bytes(self) -> int:
        content = self._read()
        return self.nbytes if content is None else len(content)
