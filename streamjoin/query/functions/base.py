"""How a function says what it takes and gives."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import polars as pl

from streamjoin.query.dialect import Tree
from streamjoin.query.values import Type

# A type, for an expression of it; or what reads a constant. `Type.ANY` gets the whole `Value`.
Parameter = Type | Callable[[Tree], Any]


class Function(NamedTuple):
    parameters: Sequence[Parameter]
    # None if it is that of the first argument.
    result: Type | None
    lower: Callable[..., pl.Expr]
    # How many of the last parameters may be left out, and whether the last may be repeated.
    optional: int = 0
    repeats: bool = False


def if_all(given: Sequence[pl.Expr], result: pl.Expr) -> pl.Expr:
    """Null where any of the given is, which Polars would pass over."""
    return pl.when(pl.all_horizontal(each.is_not_null() for each in given)).then(result)
