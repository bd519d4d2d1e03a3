"""Where compiled kernels are kept: those that came with the package, and those compiled since.

A file's name is a digest of all that its machine code depends on, so a kernel that was edited, or
compiled for another processor, Python or Numba, is not found and is compiled again. No path, time,
comment or line number is part of the digest, so it survives an installation.
"""

import copy
import hashlib
import logging
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize
from numba.misc.appdirs import AppDirs

from streamjoin.kernels import signatures

INSTALLED = Path(__file__).parent / "compiled"
WRITABLE = Path(numba.config.CACHE_DIR or AppDirs("numba", False).user_cache_dir, "streamjoin")


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """Takes the place of Numba's cache, which notices no edit outside a kernel's own file."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher
        self._loaded: dict[str, Any] = {}

    def file_name(self, arguments: tuple[Any, ...]) -> str:
        facts = (
            (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__),
            (numba.config.BOUNDSCHECK, int(numba.config.OPT)),
            self._dispatcher.targetctx.codegen().magic_tuple(),
            [signatures.describe(argument) for argument in arguments],
            list(_definition(self._dispatcher, (), set())),
        )
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
        return f"{self._dispatcher.__name__}-{digest}.nbc"

    def load_overload(self, arguments: tuple[Any, ...], context: Any) -> Any:
        name = self.file_name(arguments)
        for folder in (INSTALLED, WRITABLE):
            if name not in self._loaded:
                with suppress(OSError, EOFError, pickle.UnpicklingError):
                    stored = pickle.loads((folder / name).read_bytes())
                    self._loaded[name] = compiler.CompileResult._rebuild(context, *stored)
        if (result := self._loaded.get(name)) is None:
            return None
        # The same machine code serves read-only and writable arrays, which Numba tells apart.
        description = copy.copy(result.fndesc)
        description.argtypes = arguments
        return result._replace(
            signature=result.signature.replace(args=arguments), fndesc=description
        )

    def save_overload(self, arguments: tuple[Any, ...], result: Any) -> None:
        if result.library.has_dynamic_globals:
            return  # It holds an address, which is valid in this process only.
        partial = WRITABLE / f"{uuid.uuid4().hex}.partial"
        try:
            WRITABLE.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(serialize.dumps(result._reduce()))
            partial.replace(WRITABLE / self.file_name(arguments))
        except OSError:
            with suppress(OSError):
                partial.unlink()
            _report_unwritable()


@cache
def _report_unwritable() -> None:
    logging.getLogger("streamjoin").info(
        "Compiled kernels cannot be kept in %s: set NUMBA_CACHE_DIR to a writable folder", WRITABLE
    )


def _definition(value: Any, names: tuple[str, ...], seen: set[Callable[..., Any]]) -> Iterator[Any]:
    """A function's bytecode, and that of each function and constant of ours that it refers to.

    `names` are those that the referring code uses, such as `word` in `bytewise.word`.
    """
    if isinstance(value, numba.core.dispatcher.Dispatcher):
        yield sorted(value.targetoptions.items())
        value = value.py_func
    elif isinstance(value, numba.core.extending._Intrinsic):
        value = value._defn
    if isinstance(value, FunctionType):
        yield value.__module__, value.__qualname__
        if value not in seen:
            seen.add(value)
            codes = list(_nested(value.__code__))
            names = tuple(name for code in codes for name in code.co_names)
            used = [value.__globals__[name] for name in names if name in value.__globals__]
            used += [cell.cell_contents for cell in value.__closure__ or ()]
            used.append(value.__defaults__)
            for code in codes:
                yield code.co_code, code.co_names, code.co_argcount
                used += [each for each in code.co_consts if not isinstance(each, CodeType)]
            for each in used:
                if each is None or each is not value.__doc__:
                    yield from _definition(each, names, seen)
    elif isinstance(value, ModuleType):
        yield value.__name__
        if value.__name__.startswith("streamjoin."):
            for name in filter(vars(value).__contains__, names):
                yield from _definition(vars(value)[name], names, seen)
    elif isinstance(value, np.ndarray):
        yield value.dtype.str, value.shape, value.tobytes()
    elif isinstance(value, tuple):
        yield [list(_definition(each, names, seen)) for each in value]
    else:
        yield repr(value), getattr(value, "_fields", None)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
