"""A segment: rows sorted by their key's hash and then by time, which never change.

Rows can only be deleted, and that is noted beside them. So a segment is stored once, and reads
the same from memory as from a file. The hash is the one that places keys: its low bits are the
key group.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import OURS, TIME
from streamjoin.errors import RunError
from streamjoin.kernels.arrays import Bytes, Ints, stable_order
from streamjoin.state import ipc, kernels, spill
from streamjoin.windows.durations import END, START

HASH = OURS + "hash"
# A range of hashes, [low, high), and so some whole keys.
KeySpan = tuple[int, int]
ALL_KEYS = (0, 1 << 31)
_ROWS_AN_ENTRY = 4


def ordering(hashes: Ints, times: Ints) -> Ints:
    """The stable order by hash and then by time."""
    by_time = stable_order(times)
    by_hash = stable_order(hashes if by_time is None else hashes.take(by_time))
    if by_time is None:
        return np.arange(len(times)) if by_hash is None else by_hash
    return by_time if by_hash is None else by_time.take(by_hash)


def hashed(rows: pl.DataFrame, hashes: Ints) -> tuple[pl.DataFrame, Ints]:
    """The rows with HASH, and the order that a segment has them in."""
    rows = columns.rechunked(rows.hstack([pl.Series(HASH, hashes.astype(np.uint32))]))
    return rows, ordering(hashes, rows[TIME].to_numpy())


class Deletions(NamedTuple):
    """The rows before `start`, and those whose bit is set."""

    start: int
    bits: Bytes


class Segment:
    is_loaded = True
    _mapped: Any = None

    def __init__(self, rows: pl.DataFrame, deletions: Deletions | None = None) -> None:
        """`rows` are sorted and not empty. They have HASH and TIME."""
        rows = columns.rechunked(rows)
        hashes = rows[HASH].to_numpy()
        self.keys: KeySpan = int(hashes[0]), int(hashes[-1]) + 1
        width = self.keys[1] - self.keys[0] - 1
        self._shift = (width * _ROWS_AN_ENTRY // len(rows)).bit_length()
        directory = np.zeros((width >> self._shift) + 2, np.int64)
        kernels.fill_directory(hashes, self._shift, directory)
        directory.flags.writeable = False
        self._hold(rows, directory)
        self.nbytes: int = ipc.to_arrow(rows).get_total_buffer_size() + directory.nbytes
        self.row_bytes = self.nbytes / len(rows)
        self.is_spilled = False
        self.start = deletions.start if deletions else 0
        self._deleted = deletions.bits.copy() if deletions else np.zeros(0, np.uint8)
        bits = np.unpackbits(self._deleted, bitorder="little")[self.start :]
        self.live = len(rows) - self.start - int(np.count_nonzero(bits))
        self._extremes = kernels.extremes(self._index())
        # No live row's time is outside these, and `tighten` makes them exact.
        self.earliest, self.latest = (int(self.times[row]) for row in self._extremes)

    @staticmethod
    def of(rows: pl.DataFrame, which: Ints | None = None) -> "Segment":
        """Of these rows, or of all, in memory of its own."""
        rows = rows if which is None else columns.take(rows, columns.index(which))
        if loose := [column for column in rows if _shares_text(column)]:
            shared = columns.frame(loose, len(rows))
            own = ipc.from_arrow(ipc.to_arrow(shared, compact=True), shared.schema)
            rows = columns.frame((own.get_column(c.name, default=c) for c in rows), len(rows))
        return Segment(rows)

    def _hold(self, rows: pl.DataFrame, directory: Ints) -> None:
        self.rows, self._directory = rows, directory
        self.hashes, self.times = rows[HASH].to_numpy(), rows[TIME].to_numpy()

    def _index(self) -> kernels.Index:
        return kernels.Index(
            self.hashes, self.times, self._directory, self._shift, self.start, self._deleted
        )

    def spill(self, folder: Path | None) -> None:
        rows, directory, self._mapped = spill.mapped_rows(self.rows, self._directory, folder)
        self._hold(rows, directory)
        self.is_spilled = True

    def release_pages(self) -> None:
        if self._mapped is not None:
            spill.release(self._mapped)

    def leave_memory(self, folder: Path | None) -> None:
        """Spill if it can. With nowhere to write, it may stay for as long as memory has room."""
        with suppress(RunError):
            self.spill(folder)

    def encoded(self) -> Any:
        """The segment's bytes for a checkpoint. Safe on any thread."""
        return ipc.encode(self.rows)

    def stored_bytes(self) -> int:
        """How much there is to compress or send, to store it."""
        return self.nbytes

    def memory(self) -> int:
        return self._deleted.nbytes + (0 if self.is_spilled else self.nbytes)

    def find(self, queries: Ints, horizon: int) -> Ints:
        """(row, query) for each row that the sorted queries cover."""
        start, stop = queries[0].searchsorted(self.keys).tolist()
        index, which = self._index(), np.empty(stop - start, np.int64)
        times = self.earliest, self.latest
        which = which[: kernels.candidates(index, queries, start, stop, *times, which)]
        room = 2 * len(which)
        while True:
            out = np.empty((2, room), np.int64)
            room = kernels.find(index, queries, which, horizon, out)
            if room <= out.shape[1]:
                return out[:, :room]

    def place(self, hashed: int, time: int = START) -> int:
        """The first row that is not before this hash and time, nor before `start`."""
        low, high = self.hashes.searchsorted(np.array([hashed, hashed + 1], np.uint32))
        return max(self.start, int(low + self.times[low:high].searchsorted(time)))

    def between(self, low: int, high: int, keys: KeySpan = ALL_KEYS, step: int = 1) -> Ints:
        """The live rows of these keys and times, or a sample of one in `step`."""
        if high <= self.earliest or low > self.latest:
            return np.empty(0, np.int64)
        first, last = max(keys[0], self.keys[0]), min(keys[1], self.keys[1]) - 1
        if first > last:
            return np.empty(0, np.int64)
        return self.scan(
            self.place(first, low) + step // 2, self.place(last, high), low, high, step
        )

    def scan(self, start: int, stop: int, low: int = START, high: int = END, step: int = 1) -> Ints:
        out = np.empty(len(range(start, stop, step)), np.int64)
        return out[: kernels.scan(self._index(), start, stop, step, low, high, out)]

    def read(self, rows: Ints) -> pl.DataFrame:
        """`rows` are in order."""
        if rows[-1] - rows[0] + 1 == len(rows):
            return self.rows[int(rows[0]) : int(rows[-1]) + 1]
        return columns.take(self.rows, columns.index(rows))

    def delete(self, rows: Ints) -> None:
        """`rows` are live and in order."""
        self.live -= len(rows)
        if len(rows) and rows[-1] == self.start + len(rows) - 1:
            self.start += len(rows)
        elif len(rows):
            if not len(self._deleted):
                self._deleted = np.zeros((len(self.times) + 7) // 8, np.uint8)
            kernels.delete(self._deleted, np.ascontiguousarray(rows))

    def delete_before(self, stop: int) -> None:
        self.live -= len(self.scan(self.start, stop))
        self.start = stop

    def tighten(self) -> None:
        if self.keys[0] + 1 == self.keys[1] and not len(self._deleted):
            self._extremes = self.start, len(self.times) - 1
        elif any(row < self.start or not len(self.scan(row, row + 1)) for row in self._extremes):
            self._extremes = kernels.extremes(self._index())
        self.earliest, self.latest = (int(self.times[row]) for row in self._extremes)

    def deletions(self) -> Deletions:
        return Deletions(self.start, self._deleted)


def _shares_text(column: pl.Series) -> bool:
    """Whether any text is beyond the 12 bytes of a view, and so keeps a shared buffer alive."""
    if column.dtype not in (pl.String, pl.Binary):
        return column.dtype.is_nested()
    array = column.to_arrow(compat_level=pl.CompatLevel.newest())
    held = sum(buffer.size for buffer in array.buffers()[2:])
    return bool(held and held > 1.1 * column.estimated_size())
