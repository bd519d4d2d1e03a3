"""Avro on topics: a source that hands on JSON with its types, and a sink."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from streamjoin.connectors.base import Fetch, Reader
from streamjoin.connectors.kafka.registry import RefusedSchemaError, Registered, Registry
from streamjoin.connectors.locations import Topic
from streamjoin.connectors.sink import Encoded
from streamjoin.connectors.source import Request
from streamjoin.connectors.topics import Clusters, TopicSink, TopicSource
from streamjoin.data import json_objects
from streamjoin.data.batch import Origin, Rejects
from streamjoin.errors import RunError
from streamjoin.formats.avro import avro_rows, avro_types
from streamjoin.formats.avro.avro_rows import FRAME_BYTES, MAGIC, Fields
from streamjoin.formats.chunks import Chunk

# By the bytes that frame a message. None for a schema that the registry does not have.
_Schemas = Mapping[bytes, Registered | None]


class Avro:
    """A run's registry, and the schemas that it was given in files."""

    def __init__(
        self, url: str | None, inputs: Mapping[str, str | None], output: str | Path | None
    ) -> None:
        self._inputs = {name: avro_rows.load(path) for name, path in inputs.items() if path}
        self._output = output and avro_rows.load(output)
        self._registry = Registry(url) if url else None

    def source(self, topic: Topic, request: Request, clusters: Clusters) -> TopicSource:
        source = AvroSource(topic, request, clusters)
        source.registry, source.schema = self._registry, self._inputs.get(request.declared.name)
        return source

    def sink(self, topic: Topic, clusters: Clusters, timezone: str) -> "AvroSink":
        return AvroSink(topic, clusters, self._registry, self._output, timezone)

    async def close(self) -> None:
        if self._registry:
            await self._registry.close()


@dataclass(frozen=True)
class _TypedFetch(Fetch):
    runs: avro_types.Runs = ()


class AvroSource(TopicSource):
    registry: Registry | None = None
    schema: Any = None

    async def reader(self) -> Reader:
        return AvroReader(await super().reader(), self.origin, self.registry, self.schema)

    def chunk(self, fetch: Fetch) -> Chunk | None:
        chunk = super().chunk(fetch)
        if not (chunk and isinstance(fetch, _TypedFetch)):
            return chunk
        return replace(chunk, decode=lambda _: avro_types.typed(chunk.decode(None), fetch.runs))


class AvroReader:
    """With a `schema`, every message is of it. Otherwise those that are not framed are JSON."""

    def __init__(
        self, reader: Reader, origin: Origin, registry: Registry | None, schema: Any = None
    ) -> None:
        self._reader, self._origin, self._registry = reader, origin, registry
        self._bare = schema and Registered("AVRO", avro_rows.parse(schema))

    async def fetch(self, wanted: Mapping[int, tuple[int, int]], wait: float) -> Fetch:
        fetch = await self._reader.fetch(wanted, wait)
        if not len(fetch.positions):
            return fetch
        schemas = {b"": self._bare} if self._bare else await self._schemas(fetch.content)
        if fetch.keys is not None and (of_keys := await self._schemas(fetch.keys)):
            fetch = replace(fetch, keys=await asyncio.to_thread(_plain_keys, fetch.keys, of_keys))
        return await asyncio.to_thread(self._as_json, fetch, schemas) if schemas else fetch

    async def _schemas(self, messages: Any) -> _Schemas:
        if not self._registry:
            return {}
        heads = pl.Series(messages).bin.head(FRAME_BYTES)
        frames = heads.filter(heads.bin.starts_with(MAGIC) & (heads.bin.size() == FRAME_BYTES))
        return {each: await self._registry.by_id(int.from_bytes(each)) for each in frames.unique()}

    def _as_json(self, fetch: Fetch, schemas: _Schemas) -> Fetch:
        values, faults = fetch.content.to_pylist(), defaultdict(list)
        framing = 0 if self._bare else FRAME_BYTES
        types = {
            frame: avro_types.of(each.schema)
            for frame, each in schemas.items()
            if each and each.kind == "AVRO"
        }
        runs, count = avro_types.RunFinder(), 0
        for i, value in enumerate(values):
            if value is not None and value[:framing] in schemas:
                read = _read(value[framing:], schemas[value[:framing]])
                if isinstance(read, str):
                    faults[read].append(i)
                    continue
                values[i] = read
            if value is not None:
                runs.add(count, types.get(value[:framing]))
            count += 1
        fetch = replace(fetch, content=pa.array(values, pa.large_binary()))
        fetch = _TypedFetch(**vars(fetch), runs=runs.runs)
        if not faults:
            return fetch
        raw, kept = pl.Series(fetch.content), np.ones(len(values), np.bool_)
        kept[np.concatenate(list(faults.values()))] = False
        return replace(
            fetch.only(kept),
            rejects=[
                Rejects(reason, self._origin, fetch.positions[which], raw[which])
                for reason, which in faults.items()
            ],
        )

    async def close(self) -> None:
        await self._reader.close()


def _read(payload: bytes, registered: Registered | None) -> bytes | str:
    """The value as JSON, or why it cannot be read."""
    if registered is None:
        return "unknown schema: the registry does not have its id"
    if registered.kind == "JSON":
        return payload
    if registered.kind != "AVRO":
        return f"unknown schema: {registered.kind} is not read"
    return avro_rows.to_json(payload, registered.schema) or "not Avro: it does not fit its schema"


def _plain_keys(keys: Any, schemas: _Schemas) -> Any:
    """A key that is framed becomes its text. A number's bytes may only look as if they were."""
    plain = {}
    for key in pl.Series(keys).drop_nulls().unique():
        read = _read(key[FRAME_BYTES:], schemas.get(key[:FRAME_BYTES]))
        if isinstance(read, bytes):
            with suppress(ValueError):
                text = json.loads(read)
                plain[key] = text.encode() if isinstance(text, str) else read
    return pa.array([plain.get(key, key) for key in keys.to_pylist()], pa.large_binary())


class AvroSink(TopicSink):
    """Without a `schema`, it derives one from the results, and widens it when they need that."""

    def __init__(
        self,
        topic: Topic,
        clusters: Clusters,
        registry: Registry | None,
        schema: Any,
        timezone: str,
    ) -> None:
        super().__init__(topic, clusters)
        self._registry, self._timezone = registry, timezone
        self._given, self._subject = schema, f"{topic.name}-value"
        self._fields: Fields = {}
        self._schema, self._frame = schema and avro_rows.parse(schema), b""

    def encode(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded:
        """The bytes depend on the registry, so `write` makes them, and adds to the rejects."""
        named = avro_rows.named_for_avro(rows)
        rejects: list[Rejects] = []
        if not self._given:
            fields, records = avro_rows.derived(named, self._timezone)
            return Encoded((rows, keys, fields, records, rejects), rejects)
        records = avro_rows.fitted(named, self._given, self._timezone)
        unfit = pl.Series(avro_rows.misfits(records, self._schema), dtype=pl.Boolean)
        if unfit.any():
            raw = json_objects.encode(rows.filter(unfit))
            rejects.append(Rejects("does not fit the output schema", None, None, raw))
            rows, keys = rows.filter(~unfit), None if keys is None else keys.filter(~unfit)
            records = list(compress(records, ~unfit))
        return Encoded((rows, keys, {}, records, rejects), rejects)

    async def write(self, content: Any) -> None:
        rows, keys, fields, records, rejects = content
        if not records:
            return
        if self._registry and self._given and not self._frame:
            self._frame = avro_rows.frame(await self._registry.register(self._subject, self._given))
        elif self._registry and avro_rows.widened(self._fields, fields) != self._fields:
            await self._widen(self._registry, fields)
        values = await asyncio.to_thread(avro_rows.encode, records, self._schema, self._frame)
        packed = await asyncio.to_thread(self.pack, rows, keys, values)
        rejects += packed.rejects
        await super().write(packed.content)

    async def _widen(self, registry: Registry, needed: Fields) -> None:
        """From the subject's newest schema, which another run or worker may have made."""
        latest = await registry.latest(self._subject)
        while True:
            fields = avro_rows.widened(avro_rows.fields_of(latest or {}), self._fields)
            fields = avro_rows.widened(fields, needed)
            schema = (latest or {}) | avro_rows.schema_of(
                fields, latest["name"] if latest else "Row"
            )
            try:
                self._schema = avro_rows.parse(schema)
                self._frame = avro_rows.frame(await registry.register(self._subject, schema))
            except ValueError as error:
                raise RunError(
                    f"cannot widen {self._subject}; give --output-schema: {error}"
                ) from None
            except RefusedSchemaError:
                before, latest = latest, await registry.latest(self._subject)
                if latest == before:
                    raise
            else:
                self._fields = fields
                return
