"""Arrow's memory: where a Polars column's values lie, and new arrays over what a kernel wrote."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from streamjoin.errors import RunError
from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import PADDING, Bytes, Flags, Ints
from streamjoin.kernels.compiling import kernel
from streamjoin.kernels.instructions import memory, unchecked

# The allocator that NumPy uses, so that each can have what the other has freed.
_POOL = pa.system_memory_pool()
_AS_IT_IS = pl.CompatLevel.newest()


class Layout:
    """A column of text, bytes or 64-bit numbers, for a kernel to read in place.

    `table` is what `bytewise.located` takes. Its addresses hold for as long as this object lives.
    """

    def __init__(self, column: pl.Series) -> None:
        self._array = array = column.to_arrow(compat_level=_AS_IT_IS)
        validity, self._values, *self.buffers = array.buffers()
        table = [validity.address if validity and array.null_count else 0, array.offset]
        for each in (self._values, *self.buffers):
            table += (each.address, each.size) if each else (0, 0)
        self.table = np.array(table, np.int64)

    def _views(self) -> Ints:
        count, first = len(self._array), self._array.offset
        return np.frombuffer(
            self._values if count else b"", np.int64, 2 * count, 16 * first * bool(count)
        )

    def text_size(self) -> int:
        """The bytes that a column of text holds."""
        return _text_size(self._views())

    def initials(self) -> Bytes:
        """The first byte of each text. It is 0 for an empty one, and may be any for null."""
        return self._views().view(np.uint8)[4::16]

    def copy(self, out: Bytes, offsets: Ints, valid: Flags) -> None:
        """Its texts end to end. `out` has PADDING after them."""
        _copy(self.table, out, offsets, valid)


@kernel
def _copy(layout: Ints, padded: Bytes, offsets: Ints, valid: Flags) -> None:
    out = unchecked(padded)
    n = offsets[0] = 0
    for row in range(len(valid)):
        address, room, length = bytewise.located(layout, 0, row)
        if length > 0:
            n = bytewise.append(memory(address, room), 0, length, out, n)
        offsets[np.uint64(row + 1)], valid[row] = n, length >= 0


@kernel
def _text_size(views: Ints) -> int:
    size = 0
    for at in range(len(views)):
        # Reading only every other word would make LLVM gather them, which is slower.
        size += views[np.uint64(at)] & 0xFFFFFFFF & (at & 1) - 1
    return size


class _Exported:
    def __init__(self, array: Any) -> None:
        self.__arrow_c_array__ = array.__arrow_c_array__


def series(array: Any, name: str = "") -> pl.Series:
    """Given the Arrow array itself, Polars would import `pyarrow.compute`, which is slow."""
    return pl.Series(_Exported(array)).alias(name)


def allocate(length: int, dtype: type[np.generic]) -> tuple[Any, Any]:
    """An Arrow buffer and an array over it. Polars can free it without taking the GIL."""
    buffer = pa.allocate_buffer(length * np.dtype(dtype).itemsize, _POOL)
    return buffer, np.frombuffer(buffer, dtype)


def array_of(kind: Any, valid: Flags, *buffers: Any) -> Any:
    """pa.array would make the bitmap of nulls too, but imports pandas."""
    validity = None
    if not valid.all():
        validity, bits = allocate((len(valid) + 7) // 8, np.uint8)
        bits[:] = np.packbits(valid, bitorder="little")
    return pa.Array.from_buffers(kind, len(valid), [validity, *buffers])


def placed(
    length: int,
    room: int,
    place: Callable[[Ints, Flags, Bytes], int],
    *,
    as_text: bool = False,
    others: Sequence[Any] = (),
) -> pl.Series:
    """A column from a kernel that writes views in any order, and returns how much room it used.

    A view is two words, and the room has PADDING after it. Views may point into `others` too.
    """
    if room >= 1 << 31:
        raise RunError("a batch of messages is over 1.5 GiB")
    words, views = allocate(2 * length, np.int64)
    views[:], valid = 0, np.zeros(length, np.bool_)
    content, out = allocate(room + PADDING, np.uint8)
    used = place(views, valid, out)
    if used < room * 7 // 8:
        # The column may be kept for long.
        content, smaller = allocate(used, np.uint8)
        smaller[:] = out[:used]
    if any(others) and views.view(np.int32)[::4].max(initial=0) <= bytewise.SHORT:
        # Short values, as most keys are, must not keep other columns' text alive.
        others = ()
    kind = pa.string_view() if as_text else pa.binary_view()
    return series(array_of(kind, valid, words, content[:used], *others))
