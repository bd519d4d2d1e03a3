"""What every compiled kernel needs: its decorator, its array types, and arrays that grow."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numba.core.caching
import numba.core.event
import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Bytes = NDArray[np.uint8]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Array = TypeVar("_Array", bound=NDArray[Any])


class _Announcer(numba.core.event.Listener):  # type: ignore[misc]
    _told = False

    def on_start(self, event: Any) -> None:
        if not self._told and event.data["dispatcher"].__module__.startswith("streamjoin"):
            self._told = True
            logging.getLogger("streamjoin").info("Compiling kernels, which happens only once…")

    def on_end(self, event: Any) -> None:
        pass


numba.core.event.register("numba:compile", _Announcer())


class _Cache(numba.core.caching.FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba would first import its whole compiler, a third of our start-up, to load a file."""
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


# glibc maps each large array anew, and the kernel zeroes it page by page, until one that large has
# been freed. Freeing this one makes it reuse the memory of all up to its size instead.
np.empty(31 << 20, np.uint8)


# Without Numba's runtime, passing an array costs no reference counting.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: _Function) -> _Function:
    """Compile a function that allocates nothing: its caller hands it every array."""
    compiled = numba.njit(forceinline=True, **_OPTIONS)(function)
    compiled._cache = _Cache(function)
    return cast(_Function, compiled)


def inlined(function: _Function) -> _Function:
    """A part of kernels, which Python must not call.

    Keep it in their file, or in `streamjoin.bytewise`: their cache notices no edit to another.
    """
    return cast(
        _Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
    )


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


def ranges(starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """Every member of the ranges [start, start + length), and which range each is from."""
    owner = np.repeat(np.arange(len(starts)), lengths)
    return np.arange(len(owner)) + (starts - (np.cumsum(lengths) - lengths))[owner], owner
