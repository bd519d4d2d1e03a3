"""A table or a view as an input: read once, or again and again for its changes."""

import asyncio
import tempfile
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import chain
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from psycopg import sql

from streamjoin.connectors.files.source import FileSource
from streamjoin.connectors.inbox import POLL_SECONDS, InboxSource
from streamjoin.connectors.outage import RefusedError, UnavailableError
from streamjoin.connectors.postgres.connection import Server
from streamjoin.connectors.source import Request, Source
from streamjoin.connectors.topics import Clusters
from streamjoin.connectors.urls import Url
from streamjoin.data import columns, json_objects
from streamjoin.errors import JobError, RunError, checking
from streamjoin.formats import chunks
from streamjoin.formats.json import json_rows
from streamjoin.windows.durations import SECOND, positive

_DUMP = r"SELECT translate(row_to_json(t.*)::text, E'\n\r', '  ') || E'\n' FROM {} t"
_MESSAGES_AT_ONCE = 50_000


def source(url: Url, request: Request, clusters: Clusters) -> Source:
    server = Server(url, ["table", "refresh"])
    # The server gives JSON, whatever the job's other inputs are.
    plain = replace(request.reading, format=None, decode=None, encoding=None, registry=None)
    request = replace(request, reading=plain, declared=replace(request.declared, readings=None))
    if "refresh" not in url.options:
        return TableDump(url, server, request)
    if not request.declared.is_table:
        raise JobError(f"refresh= is for a table to look keys up in, and {url} is a stream")
    with checking():
        seconds = positive(url.options["refresh"], "refresh") / SECOND
    return RefreshedTable(url, server, seconds, request, clusters)


async def _dump(server: Server, write: Callable[[bytes], object]) -> None:
    """Read the whole table, as JSON Lines."""
    connection = await server.connect()
    try:
        with server.explained("read"):
            # Two reads must give equal text, in the same order.
            await connection.execute("SET TimeZone = UTC; SET synchronize_seqscans = off")
            async with connection.cursor("rows") as cursor:
                await cursor.execute(sql.SQL(_DUMP).format(server.table))
                while lines := await cursor.fetchmany(_MESSAGES_AT_ONCE):
                    write("".join(chain.from_iterable(lines)).encode())
    finally:
        await connection.close()


class TableDump(FileSource):
    """A bounded input is read more than once, so it is copied to a file."""

    def __init__(self, url: Url, server: Server, request: Request) -> None:
        super().__init__([], request)
        self._url, self._server = url, server

    def identities(self) -> Collection[Hashable]:
        return [str(self._url)]

    def describe(self) -> str:
        return "a file" if self._request.declared.is_table else f"table {self._url.name}"

    def address(self) -> None:
        return None

    async def open(self, stack: AsyncExitStack) -> None:
        self._paths = [Path(stack.enter_context(tempfile.TemporaryDirectory()), "rows.jsonl")]
        try:
            with self._paths[0].open("wb") as out:
                await _dump(self._server, out.write)
        except UnavailableError as error:
            kind = JobError if isinstance(error, RefusedError) else RunError
            raise kind(f"cannot read {self._url}: {error}") from None
        await super().open(stack)


class RefreshedTable(InboxSource):
    """A table that is read again and again.

    Its inbox gets the changes, as a compacted topic would.
    """

    needs_store = False

    def __init__(
        self, url: Url, server: Server, seconds: float, request: Request, clusters: Clusters
    ) -> None:
        super().__init__(str(url), request, clusters)
        self._server, self._seconds, self._read_at = server, seconds, -inf
        # What the inbox says up to `_cursor`.
        self._known, self._cursor = pl.DataFrame(schema={"key": pl.Binary, "row": pl.Binary}), 0

    async def connect(self) -> None:
        """It connects for each read."""
        self._read_at = -inf
        await self.receive()

    async def disconnect(self) -> None:
        pass

    async def receive(self) -> int:
        if (early := self._read_at + self._seconds - time.monotonic()) > 0:
            await asyncio.sleep(min(early, POLL_SECONDS))
            return 0
        text = bytearray()
        await _dump(self._server, text.extend)
        await self._catch_up()
        for some in (await asyncio.to_thread(self._changes, text)).iter_slices(_MESSAGES_AT_ONCE):
            await self.store(some["key"], some["row"])
        self._read_at = time.monotonic()
        # It has read all that there is.
        return 0

    async def _catch_up(self) -> None:
        reader, end = await self._cluster.reader(self.topic.name, keys=True), await self.extents()
        try:
            while self._cursor < end[0].end:
                fetch = await reader.fetch({0: (self._cursor, end[0].end)}, 0.05)
                later = pl.DataFrame(
                    {"key": pl.Series(fetch.keys), "row": pl.Series(fetch.content)}
                )
                self._known = self._in_force(pl.concat([self._known, later]))
                self._cursor = fetch.marks[0].next if fetch.marks else self._cursor
        finally:
            await reader.close()

    def _in_force(self, messages: pl.DataFrame) -> pl.DataFrame:
        """A table with a time keeps each version of a key, back to its last tombstone."""
        if not self._request.declared.time:
            return messages.unique("key", keep="last").drop_nulls("row")
        deletions_after = pl.col("row").is_null().cum_sum(reverse=True).over("key")
        return self._latest_versions(messages.filter(deletions_after == 0))

    def _latest_versions(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Of a key's rows with one time, only the last counts."""
        if rows.is_empty():
            return rows
        timed = rows.with_columns(time=_values(rows["row"], self._request.declared.time))
        return timed.unique(["key", "time"], keep="last", maintain_order=True).drop("time")

    def _changes(self, text: bytearray) -> pl.DataFrame:
        declared = self._request.declared
        ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")) + 1
        buffer, content = columns.allocate(len(text), np.uint8)
        content[:] = np.frombuffer(text, np.uint8)
        lines = chunks.messages(buffer, np.concatenate([[0], ends]))
        now = pl.DataFrame({"key": _values(lines, declared.key), "row": pl.Series(lines)})
        if not declared.time:
            # All of a key's rows count, so each has a message key of its own.
            nth = pl.int_range(pl.len()).over("key").cast(pl.String)
            now = now.sort("row").with_columns(pl.col("key") + nth)
        now = now.cast(pl.Binary)
        now = self._latest_versions(now) if declared.time else now
        gone = self._known.join(now, "key", "anti").unique("key")
        new = now.join(self._known, ["key", "row"], "anti", maintain_order="left")
        return pl.concat([new, gone.with_columns(row=pl.lit(None, pl.Binary))])


def _values(lines: Any, names: Sequence[str]) -> pl.Series:
    """Of each line of JSON: these columns, as one text."""
    decoded = json_rows.decode(*columns.buffers(lines), None)
    parts = (json_rows.column(decoded.rows, name).alias(name) for name in names)
    texts = json_objects.encode(columns.frame(parts, len(decoded)))
    return columns.repeated("", len(lines)).scatter(decoded.message, texts)
