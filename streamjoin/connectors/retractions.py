"""Retractions on topics: each is the message that it retracts, in the partition of that number.

A header gives that partition and an offset beyond the earlier message's, such as `3:1042`.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import polars as pl

from streamjoin.connectors.base import NO_STOP, Cluster, Fetch, Mark, Reader, Writer
from streamjoin.connectors.locations import Topic
from streamjoin.data import columns
from streamjoin.data.batch import OFFSET_BITS
from streamjoin.kernels.arrays import Ints

SUFFIX, HEADER, MARK = ".retractions", "streamjoin.row", "_retracted"
_COPIED_SETTINGS = ("retention.ms", "max.message.bytes")
_WAIT_SECONDS = 0.01


def topic_of(output: Topic) -> Topic:
    return Topic(output.brokers, output.name + SUFFIX)


def marked(rows: pl.DataFrame) -> pl.DataFrame:
    """The rows with `"_retracted": true`, for outputs where retractions travel among results."""
    return rows.with_columns(columns.repeated(True, len(rows)).alias(MARK))


async def create(cluster: Cluster, output: Topic, topic: Topic, partitions: int) -> None:
    settings = await cluster.config(output.name)
    copied = {name: settings[name] for name in _COPIED_SETTINGS if name in settings}
    await cluster.create(topic.name, partitions, copied)
    await cluster.grow(topic.name, partitions)


class RetractionWriter:
    """Redirects a sink's messages to the retractions `topic`, in the same transaction."""

    def __init__(self, writer: Writer, cluster: Cluster, topic: Topic) -> None:
        self._writer, self._cluster, self._topic = writer, cluster, topic

    def pack(self, partitions: Ints, keys: Any, values: Any, limit: int) -> list[Any]:
        """Packing is put off until `send`, which knows the offsets that go in the headers."""
        return [(partitions, keys, values, limit)] if len(partitions) else []

    async def send(self, topic: str, packed: list[Any]) -> None:
        for partitions, keys, values, limit in packed:
            await self._writer.flush()
            extents = await self._cluster.extents(topic)
            headers = {n: (HEADER, b"%d:%d" % (n, each.end)) for n, each in extents.items()}
            batches = await asyncio.to_thread(
                self._writer.pack, partitions, keys, values, limit, headers
            )
            place = topic + SUFFIX if self._topic.is_pattern else self._topic.name
            await self._writer.send(place, batches)


class Rows(Protocol):
    """How far the rows that are being retracted have been read."""

    def reached(self) -> tuple[int, Mapping[int, int]]:
        """The job's watermark, and the position in each partition that has more to come."""

    def cleared(self, partition: int, position: int, watermark: int) -> None:
        """Note that every retraction of the rows before `watermark` lies before this position."""


class RetractionReader:
    """Gives a retraction only after its row has been read."""

    def __init__(self, reader: Reader, rows: Rows) -> None:
        self._reader, self._rows = reader, rows

    async def fetch(self, wanted: Mapping[int, tuple[int, int]], wait: float) -> Fetch:
        watermark, positions = self._rows.reached()
        fetch = await self._reader.fetch(wanted, wait)
        marks, due = dict(fetch.marks), np.ones(len(fetch.positions), np.bool_)
        bounds, partitions = _bounds(fetch.headers, len(due)), fetch.positions >> OFFSET_BITS
        for number, mark in fetch.marks.items():
            early = (partitions == number) & (bounds > positions.get(number, NO_STOP))
            if early.any():
                stop = int(fetch.positions[early][0]) % NO_STOP
                due &= (partitions != number) | (fetch.positions % NO_STOP < stop)
                marks[number] = Mark(mark.start, stop, stop)
            if marks[number].next >= marks[number].end:
                self._rows.cleared(number, marks[number].next, watermark)
        if due.all():
            return fetch
        if not due.any():
            await asyncio.sleep(_WAIT_SECONDS)
        return replace(fetch.only(due), marks=marks, epochs={})

    async def close(self) -> None:
        await self._reader.close()


def _bounds(headers: Any, count: int) -> Ints:
    """The OFFSET in each retraction's header `PARTITION:OFFSET`, or 0 if it has none."""
    bounds, start = np.zeros(count, np.int64), 0
    for length, raw in pl.Series(headers).rle().struct.unnest().iter_rows() if count else ():
        bound = (raw or b"").partition(HEADER.encode())[2][1:].partition(b":")[2]
        bounds[start : start + length] = int(bound) if bound.isdigit() and len(bound) < 19 else 0
        start += length
    return bounds
