"""What all sources of messages share: their formats, and what a message has besides its value."""

import re
from collections.abc import Mapping
from typing import Any

import polars as pl

from streamjoin.connectors.base import Fetch, Reader
from streamjoin.connectors.headers import header_values
from streamjoin.connectors.source import Request, Source
from streamjoin.data import columns
from streamjoin.errors import JobError
from streamjoin.formats.chunks import Chunk
from streamjoin.formats.decoded import Decoded, merged
from streamjoin.formats.json import json_rows
from streamjoin.formats.messages import MessageFormat, Messages
from streamjoin.kernels.arrays import Ints

_METADATA = re.compile(r"_timestamp|_topic|_key(\..+)?|_headers\..+", re.DOTALL)
_HEADERS = "_headers."
_JSON_STRING = r'^"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"$'


class MessageSource(Source):
    def __init__(self, request: Request) -> None:
        self._request, reading = request, request.reading
        self.metadata = sorted(filter(_METADATA.fullmatch, reading.named))
        self._format = MessageFormat(request.declared.name, reading)
        if reading.format == "csv":
            raise JobError(f"CSV is read from files, and {request.declared.name} is messages")
        self._registry = None
        if reading.registry:
            from streamjoin.connectors.registry import Registry

            self._registry = Registry(reading.registry)

    @property
    def uses_keys(self) -> bool:
        named = any(name.startswith("_key") for name in self.metadata)
        return named or self._request.declared.is_table

    @property
    def uses_headers(self) -> bool:
        return bool(self._registry) or any(name.startswith(_HEADERS) for name in self.metadata)

    def topics(self, fetch: Fetch) -> pl.Series:
        """Each message's `_topic`."""
        return columns.repeated(None, len(fetch.positions), pl.String)

    def subjects(self, fetch: Fetch) -> Mapping[str, Ints]:
        """For each topic, the indexes of its messages.

        A schema registry's subjects are named by topic.
        """
        return {}

    def resolving(self, reader: Reader) -> Reader:
        """Wrap a reader so that it looks up the schemas of what it fetches, which `chunk` needs."""
        return _ResolvingReader(reader, self) if self._registry else reader

    async def resolve(self, fetch: Fetch) -> None:
        if not (self._registry and len(fetch.positions)):
            return
        parts = ["value"] * self._format.may_be_framed + ["key"] * self.uses_keys
        for group in (each for part in parts for each in self._messages(fetch, part).groups()):
            is_new = group.name and group.name not in self._format.known
            if group.name and is_new and (found := await self._registry.find(group.name)):
                self._format.known[group.name] = found

    def _messages(self, fetch: Fetch, part: str) -> Messages:
        content = fetch.keys if part == "key" else fetch.content
        if not self._registry:
            return Messages(content, fetch.timestamps)
        subjects: dict[str | None, Ints]
        subjects = {f"{topic}-{part}": which for topic, which in self.subjects(fetch).items()}
        headers = header_values(fetch.headers, f"__{part}_schema_id")
        return Messages(content, fetch.timestamps, subjects, headers)

    def chunk(self, fetch: Fetch) -> Chunk | None:
        if not len(fetch.positions):
            return None
        if fetch.is_json:
            return Chunk(
                fetch.positions,
                fetch.content,
                lambda only: json_rows.decode(*columns.buffers(fetch.content), only),
            )
        messages = self._messages(fetch, "value")
        return Chunk(
            fetch.positions,
            fetch.content,
            lambda only: _without_blanks(self._format.decode(messages, only), fetch.content),
        )

    def keys(self, fetch: Fetch) -> pl.Series:
        return self._format.keys(self._messages(fetch, "key"))

    def extras(self, fetch: Fetch) -> list[pl.Series]:
        has_keys = any(name.startswith("_key") for name in self.metadata)
        keys = _texts(self.keys(fetch)).alias("_key") if has_keys else pl.Series()

        def column(name: str) -> pl.Series:
            if name == "_key":
                quoted = keys.str.contains(_JSON_STRING).fill_null(False)
                unquoted = columns.text(keys.cast(columns.JSON)) if quoted.any() else keys
                return unquoted.zip_with(quoted, keys)
            if name.startswith("_key"):
                return json_rows.column(keys.cast(columns.JSON).to_frame(), name)
            if name == "_topic":
                return self.topics(fetch)
            if name == "_timestamp":
                return pl.Series(fetch.timestamps)
            values = header_values(fetch.headers, name.removeprefix(_HEADERS))
            if values is None:
                return columns.repeated(None, len(fetch.positions), columns.JSON)
            return columns.to_json(_texts(pl.Series(values)))

        named = (n for n in self.metadata if n != "_timestamp" or fetch.timestamps is not None)
        return [column(name).alias(name) for name in named]


class _ResolvingReader:
    def __init__(self, reader: Reader, source: Source) -> None:
        self._reader, self._source = reader, source

    async def fetch(self, wanted: Mapping[int, tuple[int, int]], wait: float) -> Fetch:
        fetch = await self._reader.fetch(wanted, wait)
        await self._source.resolve(fetch)
        return fetch

    async def close(self) -> None:
        await self._reader.close()


def _without_blanks(decoded: Decoded, messages: Any) -> Decoded:
    """A blank line of a file is nothing, but a blank message is a fault, unless a tombstone."""
    blank = decoded.blank
    blank = blank[columns.parts(messages)[2][blank]] if len(blank) else blank
    return merged([decoded, Decoded.failed({"empty message": blank})]) if len(blank) else decoded


def _texts(values: pl.Series) -> pl.Series:
    """Bytes as text, such that different values stay different.

    A byte that is not UTF-8 is written as a backslash, `x` and two hex digits. Where a value
    already contains such a sequence, its backslash is escaped in the same way.
    """

    def escaped(value: bytes) -> str:
        plain = re.sub(rb"\\(?=x(5c|[89a-f][0-9a-f]))", rb"\\x5c", value)
        return plain.decode(errors="backslashreplace")

    try:
        if not values.bin.contains(b"\\x").any():
            return values.cast(pl.String)
    except pl.exceptions.ComputeError:
        pass
    different = values.drop_nulls().unique()
    hexes = different.bin.encode("hex")
    texts = pl.Series([escaped(each) for each in different], dtype=pl.String)
    return values.bin.encode("hex").replace(hexes, texts)
