"""Declaring streams in SQL."""

import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from streamjoin.api import signals
from streamjoin.api.sources import Table
from streamjoin.api.stream import Stream
from streamjoin.errors import JobError
from streamjoin.plan.signals import as_aggregates
from streamjoin.windows import aggregates
from streamjoin.windows.aggregates import Aggregate
from streamjoin.windows.statistics import categories, inference, regression

Functions = Mapping[str, Callable[..., Any]]
_NOT_IN_SQL = ("aggregate", "distinct", "gains", "several")


def sql(query: str, /, *, functions: Functions = {}, **streams: Stream | Table) -> Stream:
    """The result of a query in Flink's dialect, on streams that it knows by these names.

    Each of `functions` is given a Series for each argument, and returns one.
    """
    outputs = sql_outputs(query, functions=functions, **streams)
    if len(outputs) > 1:
        raise JobError(f"the script has the outputs {', '.join(outputs)}: use sj.sql_outputs")
    return outputs.popitem()[1]


def sql_outputs(
    script: str, /, *, functions: Functions = {}, **streams: Stream | Table
) -> dict[str, Stream]:
    """As `sql`, for a `Job`: what the script inserts into each table, by the table's name."""
    # sqlglot takes a while to import, and most jobs have no need of it.
    from streamjoin.query.expressions import Library
    from streamjoin.query.script import outputs_of
    from streamjoin.query.tables import Input

    if not isinstance(script, str):
        raise JobError(f"a query is text, not {script!r}")
    for name, each in streams.items():
        if not isinstance(each, Stream | Table):
            raise JobError(
                f'{name} must be a stream, as in sj.sql(query, {name}=sj.source("{name}"))'
            )
    if not (isinstance(functions, Mapping) and all(map(callable, functions.values()))):
        raise JobError('functions are given by name, as in functions={"dew_point": dew_point}')
    library = Library(
        _returning(Aggregate, aggregates, categories, inference, regression) | {"INCREASE": _gains},
        _returning(object, signals),
        {name.upper(): each for name, each in functions.items()},
    )
    inputs = {
        name: Input(each.node, each.time if isinstance(each, Stream) else None)
        for name, each in streams.items()
    }
    made = outputs_of(script, inputs, library)
    return {name: Stream(node, name, time) for name, (node, time) in made.items()}


def _gains(column: str, rollover: float | None = None) -> Any:
    return as_aggregates({"": signals.increase(column, rollover)})[""]


def _returning(kind: type, *modules: ModuleType) -> dict[str, Callable[..., Any]]:
    """The modules' public functions whose return type is `kind`, by their names in SQL."""
    return {
        name.upper(): each
        for module in modules
        for name, each in inspect.getmembers(module, inspect.isfunction)
        if each.__module__ == module.__name__ and not name.startswith("_")
        if name not in _NOT_IN_SQL and kind in (object, each.__annotations__.get("return"))
    }
