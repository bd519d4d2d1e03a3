"""Standard input as a live stream, for `--follow`: a line is a message, and counts as it comes."""

import asyncio
import codecs
import csv
import os
import select
import sys
from dataclasses import replace

import polars as pl

from streamjoin.connectors.base import Fetch
from streamjoin.connectors.inbox import POLL_SECONDS, InboxSource
from streamjoin.connectors.source import Request
from streamjoin.connectors.topics import Clusters
from streamjoin.data import columns, json_objects
from streamjoin.formats.chunks import LONGEST_MESSAGE, Chunk

_BYTES_AT_ONCE = 1 << 20
# How far reading may get ahead of the job before the pipe is left to fill.
_MOST_UNREAD = 200_000
_JSON_NUMBER = r"^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$"


class StdinSource(InboxSource):
    needs_store = False

    def __init__(self, request: Request, clusters: Clusters) -> None:
        is_csv = request.reading.format == "csv"
        if is_csv:
            # Its inbox has JSON.
            request = replace(request, reading=replace(request.reading, format=None))
        super().__init__("standard input", request, clusters)
        encoding = request.reading.encoding
        self._decoder = encoding and codecs.getincrementaldecoder(encoding)("replace")
        self._rest, self._unread = b"", 0
        # Known from the first line: the separator and the header of CSV, or nothing for JSON.
        self._csv: tuple[str, list[str]] | tuple[()] | None = None
        if not is_csv and (request.reading.format or request.reading.decode):
            self._csv = ()

    async def connect(self) -> None:
        pass

    async def disconnect(self) -> None:
        pass

    def chunk(self, fetch: Fetch) -> Chunk | None:
        self._unread = sum(mark.end - mark.next for mark in fetch.marks.values())
        return super().chunk(fetch)

    async def receive(self) -> int:
        if self._unread > _MOST_UNREAD:
            await asyncio.sleep(POLL_SECONDS / 10)
            return 0
        lines, ended = await asyncio.to_thread(self._read)
        if len(lines):
            await self.store(None, lines)
            self._unread += len(lines)
        if ended:
            self.end = (await self.extents())[0].end
        return len(lines)

    def _read(self) -> tuple[pl.Series, bool]:
        descriptor, wait, ended = sys.stdin.fileno(), POLL_SECONDS, False
        text, most = bytearray(self._rest), len(self._rest) + _BYTES_AT_ONCE
        while not ended and len(text) < most and select.select([descriptor], [], [], wait)[0]:
            read, wait = os.read(descriptor, _BYTES_AT_ONCE), 0
            text += self._decoder.decode(read).encode() if self._decoder else read
            ended = not read
        whole = len(text) if ended or len(text) > LONGEST_MESSAGE else text.rfind(b"\n") + 1
        self._rest = bytes(text[whole:])
        lines = list(filter(bytes.strip, bytes(text[:whole]).splitlines()))
        if lines and self._csv is None:
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
            self._csv = self._header(lines[0])
            lines = lines[bool(self._csv) :]
        if self._csv and lines:
            return _as_json(lines, *self._csv), ended
        return pl.Series(lines, dtype=pl.Binary), ended

    def _header(self, line: bytes) -> tuple[str, list[str]] | tuple[()]:
        """The CSV header, if the first line names the key and the time."""
        text = line.decode(errors="replace")
        separator = max(",;\t", key=text.count)
        names = [name.strip() for name in _cells(text, separator)]
        is_json = text.lstrip().startswith(("{", "[")) or text.rstrip().endswith("}")
        is_header = {*self._request.needed} <= {*names} and len({*names}) == len(names)
        return (separator, names) if is_header and not is_json else ()


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator))
    except csv.Error:
        return []


def _as_json(lines: list[bytes], separator: str, names: list[str]) -> pl.Series:
    """A line that does not fit the header stays as it is, and so is rejected."""
    raw = pl.Series(lines, dtype=pl.Binary)
    texts = pl.Series(b"\n".join(lines).decode(errors="replace").split("\n"))
    cells = texts.str.split(separator)
    if len(quoted := texts.str.contains('"', literal=True).arg_true()):
        apart = pl.Series([_cells(line, separator) for line in texts[quoted]], dtype=cells.dtype)
        places = pl.int_range(len(cells), eager=True)
        cells = pl.concat([cells, apart])[places.scatter(quoted, places[: len(apart)] + len(cells))]

    def value(at: int, name: str) -> pl.Series:
        text = cells.list.get(at, null_on_oob=True).str.strip_chars().replace("", None)
        is_number = text.str.contains(_JSON_NUMBER).fill_null(False)
        return text.cast(pl.Binary).zip_with(is_number, columns.to_json(text)).alias(name)

    rows = columns.frame((value(*each) for each in enumerate(names)), len(lines))
    return json_objects.encode(rows).cast(pl.Binary).zip_with(cells.list.len() == len(names), raw)
