"""The array types that kernels take, and arrays that grow."""

from typing import Annotated, Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Bytes = NDArray[np.uint8]
# A kernel's parameters give their number of dimensions, since it is compiled from them.
Ints2D = Annotated[Ints, 2]
Ints3D = Annotated[Ints, 3]
Floats2D = Annotated[Floats, 2]
Flags2D = Annotated[Flags, 2]

# How far past the end of their bytes kernels may read or write, where they do not check.
PADDING = 256

_Array = TypeVar("_Array", bound=NDArray[Any])


# glibc maps each large array anew, and the kernel zeroes it page by page, until one that large has
# been freed. Freeing this one makes it reuse the memory of all up to its size instead.
np.empty(31 << 20, np.uint8)


def grown(array: _Array, length: int, fill: int = 0) -> _Array:
    """`array` with room for at least `length` rows, new ones set to `fill`."""
    if length <= len(array):
        return array
    # Zeroed pages cost no memory until they are written.
    larger = np.zeros((max(length, len(array) * 2), *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    if fill:
        larger[len(array) :] = fill
    return cast(_Array, larger)


def stable_order(values: Ints) -> Ints | None:
    """The permutation that sorts them, or None if they are sorted."""
    if not (values[1:] < values[:-1]).any():
        return None
    bits, low = len(values).bit_length(), int(values.min())
    if (int(values.max()) - low) >> 63 - bits:
        return np.argsort(values, kind="stable")
    # Sorting values is several times faster than sorting their places.
    packed = values - low
    packed <<= bits
    packed |= np.arange(len(values))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def padded(data: Bytes, end: int) -> Bytes:
    """With PADDING after `end`, so that a kernel may read past it. A copy only if it lacks that."""
    if len(data) >= end + PADDING:
        return data
    return np.concatenate([data[:end], np.zeros(PADDING, np.uint8)])


def argsort(values: Ints) -> Ints:
    """As NumPy's stable one, but faster."""
    return np.arange(len(values)) if (order := stable_order(values)) is None else order


def ranges(starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """Every member of the ranges [start, start + length), and which range each is from."""
    owner = np.repeat(np.arange(len(starts)), lengths)
    return np.arange(len(owner)) + (starts - (np.cumsum(lengths) - lengths))[owner], owner
