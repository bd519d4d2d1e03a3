"""The members of JSON arrays, each as the text that it came in."""

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Flags, Ints, Ints2D
from streamjoin.kernels.compiling import kernel

_QUOTE, _BACKSLASH, _COMMA, _SPACE, _NULL = b'"\\, n'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b"{}[]"


def members(column: pl.Series) -> tuple[pl.Series, Ints, Flags]:
    """The members of all arrays, how many each has, and which values are no array or null."""
    starts, data, present = columns.parts(column)
    is_array = columns.flags(column.bin.starts_with(b"["))
    counts, room = np.zeros(len(column), np.int64), int(starts[-1] - starts[0])
    found = np.empty((room // 2 + 1, 2), np.int64)
    found = found[: _find(starts, data, np.array(is_array), counts, found)]
    made = columns.filled(len(found), room, lambda *out: _copy(data, found, *out))
    return made, counts, present & ~is_array


@kernel
def _find(starts: Ints, data: Bytes, is_array: Flags, counts: Ints, found: Ints2D) -> int:
    """The values are valid JSON. `found` gets each member's start and end, without spaces."""
    count = 0
    for row in range(len(counts)):
        if not is_array[row]:
            continue
        at, depth, quoted, start, end = starts[row] + 1, 0, False, -1, -1
        while at < starts[row + 1]:
            byte = data[at]
            if quoted:
                quoted, end = byte != _QUOTE, at + 1
                at += byte == _BACKSLASH
            elif depth == 0 and byte in (_COMMA, _CLOSE_ARRAY):
                if start >= 0:
                    found[count, 0], found[count, 1] = start, end
                    count, start = count + 1, -1
                    counts[row] += 1
            elif byte > _SPACE:
                start, end, quoted = at if start < 0 else start, at + 1, byte == _QUOTE
                depth += byte in (_OPEN_OBJECT, _OPEN_ARRAY)
                depth -= byte in (_CLOSE_OBJECT, _CLOSE_ARRAY)
            at += 1
    return count


@kernel
def _copy(data: Bytes, found: Ints2D, out: Bytes, offsets: Ints, valid: Flags) -> None:
    at = offsets[0] = 0
    for row in range(len(found)):
        valid[row] = data[found[row, 0]] != _NULL
        at = bytewise.copy(data, found[row, 0], found[row, 1] - found[row, 0], out, at)
        offsets[row + 1] = at
