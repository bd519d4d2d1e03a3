"""A Delta table as a destination."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import polars as pl

from streamjoin.connectors.delta.table import Location, explained
from streamjoin.connectors.delta.writer import Writer
from streamjoin.connectors.destination import Destination, Layout
from streamjoin.connectors.files.blocking import abandonable
from streamjoin.connectors.urls import Url
from streamjoin.data.batch import Rejects

_Result = TypeVar("_Result")


class DeltaDestination(Destination):
    def __init__(self, url: Url, commit_seconds: float) -> None:
        url.check_options(["commit_every"])
        self._url, self._location, self.commit_seconds = url, Location(url), commit_seconds

    def __str__(self) -> str:
        return str(self._url)

    def identity(self) -> Hashable:
        return self._location.identity()

    async def open(self, layout: Layout, log: str) -> int | None:
        # A call that was given up may still be at work on the last writer.
        self._writer = await _called(lambda: Writer(self._location, layout, log))
        return self._writer.position

    async def write(self, rows: pl.DataFrame, *, retracts: bool) -> list[Rejects]:
        writer = self._writer
        return await _called(lambda: writer.write(rows, retracts=retracts))

    async def commit(self, position: int) -> None:
        writer = self._writer
        await _called(lambda: writer.commit(position))


async def _called(work: Callable[[], _Result]) -> _Result:
    with explained():
        return await abandonable(work)
