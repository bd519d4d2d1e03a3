"""The decorators that make a function a compiled kernel."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numba.core.caching
import numba.core.event

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Announcer(numba.core.event.Listener):  # type: ignore[misc]
    _told = False
    # How many compilations are under way, one within another, and when the last ended.
    depth, ended = 0, -inf

    def on_start(self, event: Any) -> None:
        self.depth += 1
        dispatcher = event.data["dispatcher"]
        if not self._told and dispatcher.__module__.startswith("streamjoin"):
            self._told = True
            logging.getLogger("streamjoin").info(
                "Compiling kernels, which happens only once…"
                if getattr(dispatcher._cache, "is_writable", True)
                else "Compiling kernels. To keep them, set NUMBA_CACHE_DIR to a writable folder"
            )

    def on_end(self, event: Any) -> None:
        self.depth, self.ended = self.depth - 1, time.monotonic()


_announcer = _Announcer()
numba.core.event.register("numba:compile", _announcer)


def is_compiling() -> bool:
    """Also for a second afterwards, since one kernel follows another."""
    return _announcer.depth > 0 or time.monotonic() - _announcer.ended < 1


class _ReadOnlyLocator(numba.core.caching.InTreeCacheLocator):  # type: ignore[misc]
    """The last resort, as in a read-only container: the kernels that its image was built with."""

    @classmethod
    def from_function(cls, function: Any, file: str) -> Any:
        locator = cls(function, file)
        if folder := numba.config.CACHE_DIR:
            locator._cache_path = str(Path(folder, cls.get_suitable_cache_subpath(file)))
        return locator


class _Locating(numba.core.caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (*numba.core.caching.CacheImpl._locator_classes, _ReadOnlyLocator)


class _Cache(numba.core.caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _Locating

    @property
    def is_writable(self) -> bool:
        return not isinstance(self._impl.locator, _ReadOnlyLocator)

    def _guard_against_spurious_io_errors(self) -> Any:
        """A folder that is read-only or full costs a compilation, and no more."""
        return suppress(OSError)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba would first import its whole compiler, a third of our start-up, to load a file."""
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


# Without Numba's runtime, passing an array costs no reference counting.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: _Function) -> _Function:
    """Compile a function that allocates nothing: its caller hands it every array."""
    compiled = numba.njit(forceinline=True, **_OPTIONS)(function)
    compiled._cache = _Cache(function)
    return cast(_Function, compiled)


def inlined(function: _Function) -> _Function:
    """A part of kernels, which Python must not call.

    Keep it in their file, or in `bytewise`: their cache notices no edit to another.
    """
    return cast(
        _Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
    )


def called(function: _Function) -> _Function:
    """The same, for a part that is too large to copy into each place that uses it."""
    return cast(_Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))
