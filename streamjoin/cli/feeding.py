"""Feeding topics and files: simulated sensors, and recordings played back."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import numpy as np
import polars as pl

from streamjoin.api.job import Job
from streamjoin.api.stream import Stream
from streamjoin.connectors.base import InterruptionError
from streamjoin.connectors.destination import Destination, Layout
from streamjoin.connectors.outage import UnavailableError
from streamjoin.connectors.places import Connectors, connect_kafka, destination
from streamjoin.connectors.sink import Encoded, Sink
from streamjoin.connectors.topics import Clusters
from streamjoin.errors import RunError
from streamjoin.plan.keyed import Sort
from streamjoin.producers.pacing import Pacer, when_due
from streamjoin.producers.placement import place
from streamjoin.producers.simulation import Sensors
from streamjoin.windows.durations import SECOND

_DUE = "(event time)"


class _Publishing(Sink):
    """A sink that publishes straight to an MQTT broker, as a device would."""

    as_text = True

    def __init__(self, broker: Destination) -> None:
        self._broker, self._turn = broker, asyncio.Lock()

    async def open(self, stack: AsyncExitStack, partitions: int | None) -> None:
        stack.push_async_callback(self._broker.close)
        await self._explained(self._broker.open(Layout(), ""))

    def encode(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded:
        return Encoded(rows)

    async def write(self, content: Any) -> None:
        async with self._turn:
            if rejects := await self._explained(self._broker.write(content, retracts=False)):
                raise RunError(f"cannot publish a row: {rejects[0].reason}")

    async def _explained(self, call: Awaitable[Any]) -> Any:
        try:
            return await call
        except UnavailableError as error:
            raise RunError(f"cannot write {self._broker}: {error}") from None


def sink_at(place: object) -> tuple[Sink, Clusters]:
    connectors = Connectors(Clusters(connect_kafka))
    if str(place).startswith(("mqtt://", "mqtts://")) and (broker := destination(place)):
        return _Publishing(broker), connectors.clusters
    return connectors.sink(place), connectors.clusters


@asynccontextmanager
async def open_sink(place: object, partitions: int | None) -> AsyncIterator[Sink]:
    """A topic is made with so many partitions if it is missing."""
    (sink, clusters), writer = sink_at(place), None
    async with AsyncExitStack() as stack:
        await sink.open(stack, partitions)
        if sink.topic:
            writer = await clusters[sink.topic.brokers].writer(None)
            stack.push_async_callback(writer.close)
        sink = sink.within(writer)
        try:
            yield sink
            await sink.prepare(ended=True)
            if writer:
                await writer.commit()
            await sink.commit()
        except InterruptionError as error:
            raise RunError(f"Kafka did not take the rows: {error}") from None


async def simulate(
    outputs: Sequence[tuple[Sensors, Sink]],
    sent: Counter[str],
    *,
    rows: int | None = None,
    rate: float = np.inf,
    placement: str = "hash",
) -> None:
    """Send `rows` of each kind of sensor at `rate` a second, and none before its time has come."""

    async def feed(sensors: Sensors, sink: Sink) -> None:
        pacer, blocks = Pacer(rate), sensors.blocks(rows)
        while (block := await asyncio.to_thread(next, blocks, None)) is not None:
            numbers = sent[sensors.quantity] + np.arange(len(block), dtype=np.float64)
            due = np.maximum(pacer.due(numbers), block["arrival"].to_numpy() / 1_000)
            async for stretch in when_due(due):
                some = block[stretch]
                readings, keys = some.drop("arrival", "room number"), some["room"]
                if placement != "hash":
                    rooms, before = some["room number"].to_numpy(), sent[sensors.quantity]
                    places = place(placement, rooms, sensors.rooms, sink.partitions, before)
                    await sink.write(sink.encode_placed(readings, keys, places).content)
                else:
                    await sink.write(sink.encode(readings, keys).content)
                sent[sensors.quantity] += len(some)

    await asyncio.gather(*(feed(sensors, sink) for sensors, sink in outputs))


class Paced(Sink):
    """Passes each row on to `sink` at its time, at so many event seconds a second."""

    sink: Sink

    def __init__(self, speed: float) -> None:
        self._pacer = Pacer(speed)

    def encode(self, rows: pl.DataFrame, keys: pl.Series | None) -> Encoded:
        return Encoded((rows, keys))

    async def write(self, content: Any) -> None:
        rows, keys = content
        async for stretch in when_due(self._pacer.due(rows[_DUE].to_numpy() / SECOND)):
            some = rows[stretch].drop(_DUE), None if keys is None else keys[stretch]
            encoded = await asyncio.to_thread(self.sink.encode, *some)
            if encoded.rejects:
                raise RunError(f"a row is {encoded.rejects[0].reason}")
            await self.sink.write(encoded.content)


def in_time_order(recording: Stream, timezone: str) -> Job:
    """The job that `replay` runs: it sorts a recording by time, for a `Paced` sink."""
    ordered = recording.then(Sort((recording.node,), _DUE))
    return Job("replay", {"replay": ordered}, timezone=timezone)
