"""Kernels that search a segment, whose rows are sorted by their key's hash and then by time.

The directory has an entry for every few rows: where its stretch of hashes starts, in the upper
half, and a Bloom filter of them in the lower. So a key that is absent costs one read.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Ints, Ints2D
from streamjoin.kernels.compiling import inlined, kernel

Hashes = NDArray[np.uint32]
_AHEAD = 16


class Index(NamedTuple):
    hashes: Hashes
    times: Ints
    directory: Ints
    # A hash's entry is (hash - the first hash) >> shift.
    shift: int
    # The rows before `start` are deleted, and so are those whose bit is set, if there are bits.
    start: int
    deleted: Bytes


@inlined
def _bloom(value: Any) -> int:
    mixed = value * 0x9E3779B1
    return int(1 << (mixed >> 22 & 31) | 1 << (mixed >> 27 & 31))


@inlined
def _is_live(index: Index, row: int) -> bool:
    return not (len(index.deleted) and index.deleted[row >> 3] >> (row & 7) & 1)


@kernel
def fill_directory(hashes: Hashes, shift: int, directory: Ints) -> None:
    """`directory` comes as zeros."""
    first = np.int64(hashes[0])
    for row in range(len(hashes)):
        entry = (np.int64(hashes[row]) - first) >> shift
        directory[entry] |= _bloom(np.int64(hashes[row]))
        directory[entry + 1] += 1 << 32
    for at in range(1, len(directory)):
        directory[at] += directory[at - 1] >> 32 << 32


@kernel
def candidates(
    index: Index, queries: Ints2D, start: int, stop: int, earliest: int, latest: int, out: Ints
) -> int:
    """Which of the queries from `start` to `stop` overlap these times and pass the Bloom filter."""
    first, n, wanted = np.int64(index.hashes[0]), 0, queries[0]
    for at in range(start, stop):
        if queries[1, at] <= latest and queries[2, at] > earliest:
            ahead = wanted[min(at + _AHEAD, stop - 1)]
            bytewise.prefetch(index.directory, (ahead - first) >> index.shift)
            bits = _bloom(wanted[at])
            out[n] = at
            n += index.directory[(wanted[at] - first) >> index.shift] & bits == bits
    return n


@kernel
def find(index: Index, queries: Ints2D, which: Ints, horizon: int, out: Ints2D) -> int:
    """Write (row, query) once for each live row that any of these queries covers.

    `queries` is (hash, low, high) by query, sorted. Returns how many there are, even if `out`
    has no room for them all.
    """
    hashes, times, first = index.hashes, index.times, np.int64(index.hashes[0])
    n, done = 0, index.start
    for at in range(len(which)):
        ahead = queries[0, which[min(at + _AHEAD // 2, len(which) - 1)]]
        coming = index.directory[(ahead - first) >> index.shift] >> 32
        bytewise.prefetch(hashes, coming)
        bytewise.prefetch(times, coming)
        query = which[at]
        value, low, high = queries[0, query], max(queries[1, query], horizon), queries[2, query]
        entry = (value - first) >> index.shift
        row, end = max(index.directory[entry] >> 32, done), index.directory[entry + 1] >> 32
        top = end
        while row < top:
            middle = (row + top) >> 1
            if hashes[middle] < value or (hashes[middle] == value and times[middle] < low):
                row = middle + 1
            else:
                top = middle
        while row < end and hashes[row] == value and times[row] < high:
            if _is_live(index, row):
                if n < out.shape[1]:
                    out[0, n], out[1, n] = row, query
                n += 1
            row += 1
        done = row
    return n


@kernel
def scan(index: Index, start: int, stop: int, step: int, low: int, high: int, out: Ints) -> int:
    """Write the live rows of a range whose times are in [low, high)."""
    n = 0
    for row in range(start, stop, step):
        if low <= index.times[row] < high and _is_live(index, row):
            out[n] = row
            n += 1
    return n


@kernel
def extremes(index: Index) -> tuple[int, int]:
    """The live rows with the earliest time and the latest."""
    earliest = latest = -1
    for row in range(index.start, len(index.times)):
        if _is_live(index, row):
            if earliest < 0 or index.times[row] < index.times[earliest]:
                earliest = row
            if latest < 0 or index.times[row] > index.times[latest]:
                latest = row
    return earliest, latest


@kernel
def delete(deleted: Bytes, rows: Ints) -> None:
    for row in rows:
        deleted[row >> 3] |= 1 << (row & 7)
