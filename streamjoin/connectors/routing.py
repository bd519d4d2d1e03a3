"""An output whose topic each row chooses, as in `kafka://HOST:PORT/alerts.{site}`."""

import asyncio
import re
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack
from typing import Any, Self

import polars as pl

from streamjoin.connectors import retractions
from streamjoin.connectors.base import Writer
from streamjoin.connectors.locations import PLACEHOLDER, TOPIC_NAME, Topic
from streamjoin.connectors.sink import Encoded
from streamjoin.connectors.topics import Clusters, TopicSink
from streamjoin.data import columns, json_objects
from streamjoin.data.batch import Rejects
from streamjoin.errors import JobError
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Ints


class RoutingSink(TopicSink):
    """A topic is made when its first row comes, and written by a sink of its own."""

    # The topics that the job uses otherwise.
    forbidden: Collection[str] = ()

    def __init__(self, template: Topic, clusters: Clusters, make: Callable[[Topic], TopicSink]):
        self.topic, self._clusters, self._make = template, clusters, make
        self._pieces = re.split(PLACEHOLDER, template.name)
        self._sinks: dict[str, TopicSink] = {}
        if not re.fullmatch(TOPIC_NAME, "x".join(self._pieces[::2])):
            raise JobError(
                f"{template} is no topic, nor one that a column chooses, as alerts.{{site}} is"
            )

    def rejects_place(self) -> Topic:
        return Topic(self.topic.brokers, f"{self.topic.plain_name}.rejects")

    async def open(self, stack: AsyncExitStack, partitions: int | None) -> None:
        self._cluster = await self._clusters.open(self.topic.brokers, stack)
        self._stack, self._partitions = stack, partitions

    def within(self, transaction: Writer | None) -> Self:
        own = super().within(transaction)
        own._sinks = {}
        return own

    def encode(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded:
        """The bytes depend on the topic, so `write` makes them, and adds to the rejects."""
        names = columns.repeated(self._pieces[0], len(rows))
        for column, text in zip(self._pieces[1::2], self._pieces[2::2], strict=True):
            names = names + columns.text(json_rows.column(rows, column)).replace("", None) + text
        valid = names.str.contains(f"^{TOPIC_NAME}$") & ~names.is_in([*self.forbidden, ".", ".."])
        valid &= ~names.str.contains(r"^__|\.(rejects|retractions)$")
        rejects = []
        if not (valid := valid.fill_null(False)).all():
            reason = f"no topic: {self.topic.name} gives no name, or one that may not be written"
            rejects.append(Rejects(reason, None, None, json_objects.encode(rows.filter(~valid))))
        chosen = names.to_frame("name").with_row_index().filter(valid)
        parts = [
            (name, columns.take(rows, own["index"]), None if keys is None else keys[own["index"]])
            for (name,), own in chosen.group_by("name", maintain_order=True)
        ]
        return Encoded((parts, rejects), rejects)

    def encode_placed(self, rows: pl.DataFrame, keys: pl.Series | None, places: Ints) -> Encoded:
        return self.encode(rows, keys)

    async def write(self, content: Any) -> None:
        parts, rejects = content
        for name, rows, keys in parts:
            sink = self._sinks.get(name) or await self._opened(name)
            encoded = await asyncio.to_thread(sink.encode, rows, keys)
            await sink.write(encoded.content)
            rejects += encoded.rejects

    async def _opened(self, name: str) -> TopicSink:
        sink = self._make(topic := Topic(self.topic.brokers, name))
        await sink.open(self._stack, self._partitions)
        sink.retracts = self.retracts
        if self.retracts:
            await retractions.create(
                self._cluster, topic, retractions.topic_of(topic), sink.partitions
            )
        self._sinks[name] = sink.within(self._writer)
        return self._sinks[name]
