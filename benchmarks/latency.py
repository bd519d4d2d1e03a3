"""The time from a join's last row to its committed result, with input arriving at a set rate."""

import asyncio
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from aiokafka import AIOKafkaProducer

from benchmarks import topics
from benchmarks.checking import Case
from benchmarks.cluster import PARTITIONS, Cluster, new_broker
from benchmarks.engines import TOPICS, Engine, Task
from benchmarks.inputs import INPUTS, ROWS_PER_SECOND, START_MS
from benchmarks.timing import Processes
from benchmarks.traffic import TIDY
from benchmarks.workloads import WORKLOADS
from streamjoin.data.keys import murmur2

JOIN = WORKLOADS["join"]
# The rows of the first event-second are sent at once. A result shows that the engine is up.
OPENING_ROWS = len(JOIN.inputs) * ROWS_PER_SECOND
# The share of the run that is left out, for the JIT.
WARM_UP = 0.5
# A batch holds the rows of this long, as with `linger.ms`; and commits are looked for as often.
TICK_SECONDS = 0.01


@dataclass(frozen=True)
class Latency:
    p50_ms: float
    p99_ms: float
    # How far behind its schedule the benchmark's own producer was. It is part of the latency.
    sending_p99_ms: float


class _Send(NamedTuple):
    due: float
    topic: str
    partition: int
    batch: Any


def contenders(engines: Iterable[Engine]) -> Iterator[Engine]:
    """Flink runs in four ways, since its checkpoints may cost it more than waiting for them.

    A checkpoint copies all heap state, but only RocksDB's new files.
    """
    for engine in engines:
        if engine.name in ("streamjoin", "kafka-streams"):
            yield engine
        elif engine.name == "flink":
            for backend, seconds in product(("heap", "RocksDB"), (0.1, 1)):
                yield _flink_with(engine, backend, seconds)


def _flink_with(flink: Engine, backend: str, seconds: float) -> Engine:
    options = ["--rocksdb"] if backend == "RocksDB" else []
    return replace(
        flink,
        title=f"{flink.title}, {backend}, {seconds} s",
        command=lambda task: [*flink.command(replace(task, commit_seconds=seconds)), *options],
    )


def run(engine: Engine, rate: float, seconds: float) -> Latency:
    """Plays the two-way join's input at `rate` rows a second, both inputs together.

    Batches are built beforehand and results read afterwards, so that the engine has the cores.
    """
    rows = ROWS_PER_SECOND + round(rate * seconds / len(JOIN.inputs))
    case = Case(JOIN, TIDY, rows)
    wanted = case.expected().rows
    with new_broker(engine.shares_partitions) as broker:
        cluster = Cluster(broker.address)
        for name in JOIN.inputs:
            cluster.create(name)
        output = cluster.new_output()
        task = Task(JOIN, TOPICS, cluster.address, output, live=True)
        with topics.started(engine, task) as processes:
            seen, delays = asyncio.run(_play(cluster, output, processes, rows, rate, wanted))
        results = [(m.partition(), m.offset(), m.value()) for m in cluster.messages(output)]
    partitions, offsets, values = zip(*results, strict=True)
    with tempfile.TemporaryDirectory(prefix="streamjoin-benchmark-") as scratch:
        path = Path(scratch, "out.jsonl")
        path.write_bytes(b"\n".join(values))
        case.check(path)
        due = pl.read_ndjson(path).select(_due(rate)).to_series().to_numpy()
    looks = [np.searchsorted(seen[:, 1 + each], offsets, "right") for each in range(PARTITIONS)]
    committed = seen[np.choose(partitions, looks), 0]
    p50, p99 = np.percentile((committed - due)[due >= WARM_UP * seconds] * 1000, [50, 99])
    return Latency(p50, p99, np.percentile(delays[int(WARM_UP * len(delays)) :], 99) * 1000)


def _due(rate: float) -> pl.Expr:
    """When a row is to be sent, in seconds. A result has the time of its last row.

    Latency counts from here, not from the actual send, so that a stall cannot hide itself.
    """
    rows_before = (pl.col("ts") - START_MS) / 1000 * len(JOIN.inputs) * ROWS_PER_SECOND
    return (rows_before - OPENING_ROWS) / rate


def _schedule(producer: AIOKafkaProducer, rows: int, rate: float) -> list[_Send]:
    sends = []
    for topic in JOIN.inputs:
        messages = TIDY.messages(rows, INPUTS.index(topic)).with_columns(
            pl.col("sensor", "line").cast(pl.Binary),
            due=(_due(rate).clip(0) / TICK_SECONDS).ceil() * TICK_SECONDS,
        )
        messages = messages.with_columns(place=murmur2(messages["sensor"]) % PARTITIONS)
        for (due, partition), own in messages.group_by("due", "place"):
            batch = producer.create_batch()
            for key, event_time, line in own["sensor", "ts", "line"].iter_rows():
                batch.append(key=key, value=line, timestamp=event_time)
            sends.append(_Send(due, topic, partition, batch))
    return sorted(sends, key=lambda each: each.due)


async def _play(
    cluster: Cluster, output: str, engine: Processes, rows: int, rate: float, wanted: int
) -> tuple[np.ndarray, list[float]]:
    """Rows of a time and each partition's committed offset then; and the delay of each send."""
    async with AIOKafkaProducer(
        bootstrap_servers=cluster.address, max_batch_size=1 << 20
    ) as producer:
        sends, delays = _schedule(producer, rows, rate), []
        for each in (each for each in sends if not each.due):
            await (await producer.send_batch(each.batch, each.topic, partition=each.partition))
        while not cluster.committed(output):
            engine.running()
        start = time.perf_counter()
        watching = asyncio.to_thread(_watch, cluster, output, engine, start, sends[-1].due, wanted)
        seen = asyncio.create_task(watching)
        for each in (each for each in sends if each.due):
            if (early := start + each.due - time.perf_counter()) > 0:
                await asyncio.sleep(early)
            await producer.send_batch(each.batch, each.topic, partition=each.partition)
            delays.append(time.perf_counter() - start - each.due)
        return await seen, delays


def _watch(
    cluster: Cluster, output: str, engine: Processes, start: float, last: float, wanted: int
) -> np.ndarray:
    seen, changed = [(0.0, *[0] * PARTITIONS)], 0.0
    while True:
        offsets, now = cluster.committed_offsets(output), time.perf_counter() - start
        changed = now if sum(offsets) > sum(seen[-1][1:]) else changed
        seen.append((now, *offsets))
        quiet = now - max(changed, last)
        if sum(offsets) >= wanted and quiet > topics.QUIET_SECONDS:
            return np.array(seen)
        if quiet > topics.STALLED_SECONDS:
            raise engine.failure("some results never came")
        time.sleep(TICK_SECONDS)
