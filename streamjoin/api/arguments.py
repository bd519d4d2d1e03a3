"""Checking a call against its annotations, so that a wrong word or type is a `JobError`."""

import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from difflib import get_close_matches
from functools import wraps
from types import NoneType, UnionType
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

from streamjoin.errors import JobError
from streamjoin.windows.aggregates import Aggregate

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_First = TypeVar("_First")
_Made = TypeVar("_Made")
_WIDER: Mapping[Any, type] = {int: numbers.Integral, float: numbers.Real}
_CALLED: Mapping[Any, str] = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    Mapping: "a dict",
    Callable: "a function",
}


def checked(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    @wraps(function)
    def call(*arguments: _Parameters.args, **named: _Parameters.kwargs) -> _Result:
        check(function, *arguments, **named)
        return function(*arguments, **named)

    return call


def checked_fields(kind: type[_Made]) -> type[_Made]:
    setattr(kind, "__init__", checked(kind.__init__))  # noqa: B010
    return kind


def taking(
    kind: Callable[_Parameters, _Made],
) -> Callable[
    [Callable[[_First, _Made], _Result]], Callable[Concatenate[_First, _Parameters], _Result]
]:
    """Let a method that takes a dataclass be called with that class's fields as keywords."""

    def decorate(
        method: Callable[[_First, _Made], _Result],
    ) -> Callable[Concatenate[_First, _Parameters], _Result]:
        @wraps(method)
        def call(
            first: _First, /, *arguments: _Parameters.args, **named: _Parameters.kwargs
        ) -> _Result:
            _check_value(parameters[0].name, first, parameters[0].annotation)
            check(kind, *arguments, **named)
            return method(first, kind(*arguments, **named))

        own = inspect.signature(method)
        parameters = [
            next(iter(own.parameters.values())),
            *inspect.signature(kind).parameters.values(),
        ]
        vars(call)["__signature__"] = own.replace(parameters=parameters)
        return call

    return decorate


def check(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> None:
    signature = inspect.signature(function)
    try:
        given = signature.bind(*arguments, **named).arguments
    except TypeError as error:
        for unknown in (name for name in named if name not in signature.parameters):
            if unknown in str(error):
                near = get_close_matches(unknown, signature.parameters, 1)
                hint = (
                    f"did you mean {near[0]}?"
                    if near
                    else f"there are {', '.join(n for n in signature.parameters if n != 'self')}"
                )
                raise JobError(f"there is no option {unknown}: {hint}") from None
        raise JobError(f"{function.__qualname__.removesuffix('.__init__')}: {error}") from None
    for name, value in given.items():
        parameter = signature.parameters[name]
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            _check_value(name, value, parameter.annotation)


def _check_value(name: str, value: object, annotation: Any) -> None:
    kinds = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    if any(_fits(value, kind) for kind in kinds):
        return
    if isinstance(value, Aggregate):
        raise JobError(f"an aggregate cannot be named {name}, which is an option: name it anew")
    # Durations are checked when they are parsed, which gives a better message.
    if timedelta not in kinds:
        wanted = " or ".join(dict.fromkeys(_called(kind) for kind in kinds if kind is not NoneType))
        # The message quotes only a number or a single word, since other text may hold a password.
        plain = isinstance(value, int | float | None) or (
            isinstance(value, str) and value.isidentifier()
        )
        verb = "must be" if name in wanted else "is"
        raise JobError(
            f"{name} {verb} {wanted}, not {repr(value) if plain else type(value).__name__}"
        )


def _fits(value: object, annotation: Any) -> bool:
    kind = get_origin(annotation) or annotation
    if kind is Literal:
        return isinstance(value, str) and value in get_args(annotation)
    if kind in (Any, inspect.Parameter.empty) or not isinstance(kind, type):
        return True
    if _is_list(kind):
        return isinstance(value, Iterable) and not isinstance(value, str)
    return isinstance(value, _WIDER.get(kind, kind)) and not (
        kind in _WIDER and isinstance(value, bool)
    )


def _is_list(kind: type) -> bool:
    return kind.__name__ in ("Sequence", "Collection")


def _called(annotation: Any) -> str:
    kind = get_origin(annotation) or annotation
    if kind is Literal:
        return f"one of {', '.join(get_args(annotation))}"
    return "a list" if _is_list(kind) else _CALLED.get(kind, f"a {kind.__name__}")
