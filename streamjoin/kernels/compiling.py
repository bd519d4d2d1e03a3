"""The decorators that make a function a compiled kernel."""

import logging
import time
from collections.abc import Callable
from math import inf
from typing import Any, TypeVar, cast

import numba
import numba.core.event

from streamjoin.kernels.cache import KernelCache

_Function = TypeVar("_Function", bound=Callable[..., Any])
# The kernels of the modules that have been imported.
KERNELS: list[Any] = []


class _Announcer(numba.core.event.Listener):  # type: ignore[misc]
    _told = False
    # How many compilations are under way, one within another, and when the last ended.
    depth, ended = 0, -inf

    def on_start(self, event: Any) -> None:
        self.depth += 1
        dispatcher = event.data["dispatcher"]
        if not self._told and dispatcher.__module__.startswith("streamjoin"):
            self._told = True
            logging.getLogger("streamjoin").info("Compiling kernels, which happens only once…")

    def on_end(self, event: Any) -> None:
        self.depth, self.ended = self.depth - 1, time.monotonic()


_announcer = _Announcer()
numba.core.event.register("numba:compile", _announcer)


def is_compiling() -> bool:
    """Also for a second afterwards, since one kernel follows another."""
    return _announcer.depth > 0 or time.monotonic() - _announcer.ended < 1


# Without Numba's runtime, passing an array costs no reference counting.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: _Function) -> _Function:
    """Compile a function that allocates nothing: its caller hands it every array.

    A wheel holds it compiled for the types of its annotations, so these must be exact: `Ints` is
    a contiguous array of one dimension, and `Ints2D` one of two. The tests check that they are.
    """
    compiled = numba.njit(forceinline=True, **_OPTIONS)(function)
    compiled._cache = KernelCache(compiled)
    KERNELS.append(compiled)
    return cast(_Function, compiled)


def inlined(function: _Function) -> _Function:
    """A part of kernels, which Python must not call."""
    return cast(
        _Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
    )


def called(function: _Function) -> _Function:
    """The same, for a part that is too large to copy into each place that uses it."""
    return cast(
        _Function, numba.njit(forceinline=False, no_cpython_wrapper=True, **_OPTIONS)(function)
    )
