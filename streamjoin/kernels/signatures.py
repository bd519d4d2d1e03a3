"""The Numba types that a kernel's annotations stand for, so that it compiles before any call."""

from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import numba
import numpy as np
from numba import types

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}


def declared(function: Callable[..., Any]) -> tuple[Any, ...]:
    """The types of a function's parameters, or of a named tuple's fields."""
    hints = get_type_hints(function, include_extras=True)
    return tuple(_type(hint) for name, hint in hints.items() if name != "return")


def _type(hint: Any) -> Any:
    if hint in _SCALARS:
        return _SCALARS[hint]
    if hasattr(hint, "_fields"):
        return types.BaseTuple.from_types(declared(hint), hint)
    if get_origin(hint) is tuple:
        return types.BaseTuple.from_types([_type(each) for each in get_args(hint)])
    array, dimensions = get_args(hint) if get_origin(hint) is Annotated else (hint, 1)
    if not get_args(array):
        return numba.from_dtype(np.dtype(hint))
    # NDArray[np.int64] ends in np.dtype[np.int64], or in np.int64 itself in some NumPy versions.
    element = get_args(array)[-1]
    (element,) = get_args(element) or (element,)
    return types.Array(numba.from_dtype(np.dtype(element)), dimensions, "C")


def describe(kind: Any) -> str:
    """What the machine code depends on, which is not whether an array may be written."""
    if isinstance(kind, types.Array):
        return str(kind.copy(readonly=False))
    if isinstance(kind, types.BaseTuple):
        names = getattr(kind, "fields", range(len(kind)))
        fields = (f"{name}: {describe(each)}" for name, each in zip(names, kind, strict=True))
        return f"({', '.join(fields)})"
    return str(kind)


def mismatches(kernel: Any) -> list[str]:
    """Arguments that a kernel was called with, and that its annotations do not declare."""
    function = kernel.py_func
    return [
        f"{function.__module__}.{function.__name__}: {name} is declared as {describe(wanted)}, "
        f"but was {describe(given)}"
        for signature in kernel.signatures
        for name, wanted, given in zip(
            function.__code__.co_varnames, declared(function), signature, strict=False
        )
        if describe(wanted) != describe(given)
    ]
