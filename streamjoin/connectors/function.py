"""A function of the user's as a destination."""

import inspect
from collections.abc import Callable

import polars as pl

from streamjoin.connectors.destination import Destination, Layout
from streamjoin.connectors.files.blocking import abandonable
from streamjoin.connectors.outage import UnavailableError
from streamjoin.connectors.retractions import marked
from streamjoin.data import columns
from streamjoin.data.batch import Rejects


class FunctionDestination(Destination):
    transactional = False

    def __init__(self, function: Callable[[pl.DataFrame], object]) -> None:
        self._function = function

    def __str__(self) -> str:
        return f"the function {getattr(self._function, '__name__', type(self._function).__name__)}"

    def describe(self) -> str:
        return "a function"

    async def open(self, layout: Layout, log: str) -> None:
        return None

    async def write(self, rows: pl.DataFrame, *, retracts: bool) -> list[Rejects]:
        def call() -> object:
            frame = columns.plain(marked(rows) if retracts else rows)
            try:
                return self._function(frame)
            except StopIteration as error:
                # asyncio cannot pass a StopIteration through a future, and would hang.
                raise RuntimeError("StopIteration") from error

        try:
            if len(rows) and inspect.isawaitable(result := await abandonable(call)):
                await result
        except Exception as error:
            raise UnavailableError(f"it raised {type(error).__name__}: {error}") from error
        return []
