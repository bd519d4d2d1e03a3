"""Writing Avro to topics."""

import asyncio
from itertools import compress
from typing import Any

import polars as pl

from streamjoin.connectors.locations import Topic
from streamjoin.connectors.registry import RefusedSchemaError, Registry
from streamjoin.connectors.sink import Encoded
from streamjoin.connectors.topics import Clusters, TopicSink
from streamjoin.data import json_objects
from streamjoin.data.batch import Rejects
from streamjoin.errors import RunError
from streamjoin.formats.avro import avro_rows
from streamjoin.formats.avro.avro_rows import Fields, Version


class AvroSink(TopicSink):
    """Without a `schema`, it derives one from the results, and widens it when they need that.

    A row that may be retracted takes the first version that fits it. So its retraction has the same
    bytes, however wide the schema has become by then.
    """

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
        # Those of the subject's earlier versions that rows may take.
        self._earlier: list[tuple[Fields, Version]] = []

    def encode(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded:
        """The bytes depend on the registry, so `write` makes them, and adds to the rejects."""
        named = avro_rows.named_for_avro(rows)
        rejects: list[Rejects] = []
        if not self._given:
            kinds, records = avro_rows.derived(named, self._timezone)
            return Encoded((rows, keys, kinds, records, rejects), rejects)
        records = avro_rows.fitted(named, self._given, self._timezone)
        unfit = pl.Series(avro_rows.misfits(records, self._schema), dtype=pl.Boolean)
        if unfit.any():
            raw = json_objects.encode(rows.filter(unfit))
            rejects.append(Rejects("does not fit the output schema", None, None, raw))
            rows, keys = rows.filter(~unfit), None if keys is None else keys.filter(~unfit)
            records = list(compress(records, ~unfit))
        return Encoded((rows, keys, {}, records, rejects), rejects)

    async def write(self, content: Any) -> None:
        rows, keys, kinds, records, rejects = content
        if not records:
            return
        fields = avro_rows.needed(kinds)
        if self._registry and self._given and not self._frame:
            self._frame = avro_rows.frame(await self._registry.register(self._subject, self._given))
        elif self._registry and avro_rows.widened(self._fields, fields) != self._fields:
            await self._widen(self._registry, fields)
        known = [*self._earlier, (self._fields, Version(self._schema, self._frame))]
        chosen = avro_rows.first_fits(kinds, len(records), [each for each, _ in known])
        values = await asyncio.to_thread(avro_rows.encode, records, [known[n][1] for n in chosen])
        packed = await asyncio.to_thread(self.pack, rows, keys, values)
        rejects += packed.rejects
        await super().write(packed.content)

    async def _widen(self, registry: Registry, needed: Fields) -> None:
        """Widen the schema, from the subject's newest, which another worker may have made."""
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
                self._earlier = await self._derived_versions(registry) if self.retracts else []
                return

    async def _derived_versions(self, registry: Registry) -> list[tuple[Fields, Version]]:
        """The subject's versions that we derived. Others' may have fields that take no null."""
        found = []
        for number, schema in await registry.versions(self._subject):
            fields = avro_rows.fields_of(schema)
            if schema["fields"] == avro_rows.schema_of(fields, "")["fields"]:
                found.append((fields, Version(avro_rows.parse(schema), avro_rows.frame(number))))
        return found
