"""A segment that is sorted only when it is first read.

Until then it is its rows as they came, compressed, which is also what a checkpoint stores. The
sort is stable, so deletions mean the same rows whenever it is done again.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, TIME
from streamjoin.data.keys import murmur2
from streamjoin.errors import RunError
from streamjoin.state import ipc, spill
from streamjoin.state.segment import HASH, Deletions, Segment, hashed

_NO_DELETIONS = Deletions(0, np.zeros(0, np.uint8))
# What a segment has only once it is sorted.
_SORTED = ("rows", "keys", "hashes", "times", "_directory", "_shift", "_extremes")


class Outline(NamedTuple):
    """What a table asks of a segment without reading it."""

    live: int
    earliest: int
    latest: int
    nbytes: int


class Chunk(Segment):
    def __init__(
        self,
        content: Any,
        outline: Outline,
        folder: Path | None,
        deletions: Deletions = _NO_DELETIONS,
    ) -> None:
        self.live, self.earliest, self.latest, self.nbytes = outline
        self.row_bytes = self.nbytes / self.live
        self.start, self._deleted = deletions
        self._content, self._folder, self.is_spilled = content, folder, False
        self._leave_memory()

    @staticmethod
    def packed(rows: pl.DataFrame, nbytes: int, folder: Path | None) -> "Chunk":
        times = rows[TIME].to_numpy()
        outline = Outline(len(rows), int(times.min()), int(times.max()), nbytes)
        return Chunk(ipc.encode(rows, compact=True), outline, folder)

    @property
    def is_sorted(self) -> bool:
        return self._content is None

    def __getattr__(self, name: str) -> Any:
        if name in _SORTED:
            self.sort()
        return object.__getattribute__(self, name)

    def sort(self) -> None:
        rows = ipc.decode(self._content)
        if HASH not in rows:
            rows, order = hashed(rows, murmur2(rows[KEY]))
            rows = columns.take(rows, columns.index(order))
        super().__init__(rows, self.deletions())
        self._content = None
        self._leave_memory()

    def _leave_memory(self) -> None:
        """With nowhere to write, it may stay in memory for as long as that has room."""
        with suppress(RunError):
            self.spill(self._folder)

    def spill(self, folder: Path | None) -> None:
        if self.is_sorted:
            super().spill(folder)
        else:
            self._content = spill.mapped(lambda file: file.write(self._content), folder)
            self.is_spilled = True

    def encoded(self) -> Any:
        content = self._content
        return super().encoded() if content is None else content

    def stored_bytes(self) -> int:
        return self.nbytes if self.is_sorted else len(self._content)
