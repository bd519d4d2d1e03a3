"""The time from a join's last row to its committed result, with input arriving at a set rate."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from confluent_kafka import Consumer, Producer

from benchmarks import topics
from benchmarks.checking import Case
from benchmarks.cluster import Cluster, new_broker, with_backlog
from benchmarks.engines import ENGINES, TOPICS, Engine, Task
from benchmarks.inputs import INPUTS, ROWS_PER_SECOND, START_MS
from benchmarks.timing import Processes, RunError
from benchmarks.traffic import TIDY
from benchmarks.workloads import WORKLOADS

JOIN = WORKLOADS["join"]
# The rows of the first event-second are sent at once. A result shows that the engine is up.
OPENING_ROWS = len(JOIN.inputs) * ROWS_PER_SECOND
# The share of the run that is left out, for the JIT.
WARM_UP = 0.5


@dataclass(frozen=True)
class Latency:
    p50_ms: float
    p99_ms: float
    # How far behind its schedule the benchmark's own producer was. It is part of the latency.
    sending_p99_ms: float


def half_of_slower_jvm_peer(rows: int) -> float:
    """Measures the steady rates of Flink and Kafka Streams on a backlog."""
    rates = []
    for engine in (ENGINES["flink"], ENGINES["kafka-streams"]):
        with with_backlog(TIDY, JOIN.inputs, rows, engine.shares_partitions) as cluster:
            rates.append(topics.run(cluster, engine, JOIN, rows).steady_rate)
    if np.isnan(rates).any():
        raise RunError("too few rows for a steady rate: give more --rows, or a --rate")
    return min(rates) / 2


def run(engine: Engine, rate: float, seconds: float) -> Latency:
    """Plays the two-way join's input at `rate` rows a second, both inputs together."""
    rows = ROWS_PER_SECOND + round(rate * seconds / len(JOIN.inputs))
    schedule = (
        pl.concat(
            TIDY.messages(rows, INPUTS.index(name)).with_columns(topic=pl.lit(name))
            for name in JOIN.inputs
        )
        .sort("ts", maintain_order=True)
        .with_columns(due=_due(rate))
    )
    case = Case(JOIN, TIDY, rows)
    wanted = case.expected().rows
    with new_broker(engine.shares_partitions) as broker:
        cluster = Cluster(broker.address)
        for name in JOIN.inputs:
            cluster.create(name)
        output = cluster.new_output()
        task = Task(JOIN, TOPICS, cluster.address, output, live=True)
        with topics.started(engine, task) as processes, cluster.consumer(output) as consumer:
            producer = cluster.producer(linger_ms=5)
            _send(producer, schedule.head(OPENING_ROWS))
            while not cluster.committed(output):
                processes.running()
            received, delays = _play(schedule[OPENING_ROWS:], producer, consumer, processes, wanted)
    with tempfile.TemporaryDirectory(prefix="streamjoin-benchmark-") as scratch:
        path = Path(scratch, "out.jsonl")
        path.write_bytes(b"".join(value + b"\n" for _, values in received for value in values))
        case.check(path)
        due = pl.read_ndjson(path).select(_due(rate)).to_series().to_numpy()
    arrived = np.repeat([at for at, _ in received], [len(values) for _, values in received])
    p50, p99 = np.percentile((arrived - due)[due >= WARM_UP * seconds] * 1000, [50, 99])
    return Latency(p50, p99, np.percentile(delays[int(WARM_UP * len(delays)) :], 99) * 1000)


def _due(rate: float) -> pl.Expr:
    """When a row is to be sent, in seconds. A result has the time of its last row.

    Latency counts from here, not from the actual send, so that a stall cannot hide itself.
    """
    rows_before = (pl.col("ts") - START_MS) / 1000 * len(JOIN.inputs) * ROWS_PER_SECOND
    return (rows_before - OPENING_ROWS) / rate


def _send(producer: Producer, rows: pl.DataFrame) -> None:
    for key, event_time, line, topic, _ in rows.iter_rows():
        producer.produce(topic, line, key, timestamp=event_time)
    producer.poll(0)


def _play(
    schedule: pl.DataFrame, producer: Producer, consumer: Consumer, engine: Processes, wanted: int
) -> tuple[list[tuple[float, list[bytes]]], list[float]]:
    """The results in batches, each with the time it was read; and the delay of each send."""
    due = schedule["due"].to_numpy()
    received, delays, sent, checked = [], [], 0, 0.0
    start = time.perf_counter()
    while wanted > 0:
        now = time.perf_counter() - start
        if (ready := int(np.searchsorted(due, now))) > sent:
            _send(producer, schedule[sent:ready])
            delays.append(now - due[sent])
            sent = ready
        if batch := consumer.consume(10_000, 0.005):
            received.append((time.perf_counter() - start, [message.value() for message in batch]))
            wanted -= len(batch)
        if now > checked + 1:
            engine.running(wait=0)
            checked = now
        if now > due[-1] + topics.STALLED_SECONDS:
            raise engine.failure(f"{wanted:,} results never came")
    return received, delays
