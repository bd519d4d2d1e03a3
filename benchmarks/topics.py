"""Runs an engine from topics to a topic, through a backlog that is loaded beforehand."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from confluent_kafka import KafkaError, KafkaException

from benchmarks.checking import check, expected
from benchmarks.cluster import PARTITIONS, Cluster
from benchmarks.engines import TOPICS, Engine, Task
from benchmarks.inputs import INPUTS, ROWS_PER_SECOND
from benchmarks.results import Figures
from benchmarks.timing import Processes, Usage
from benchmarks.workloads import Workload

QUIET_SECONDS = 5
STALLED_SECONDS = 90
# The part of the input that the steady rate covers: after the JIT, before a partition runs out.
STEADY_SHARES = (0.2, 0.9)


@dataclass(frozen=True)
class Progress:
    committed: int
    usage: Usage


@contextmanager
def started(engine: Engine, task: Task) -> Iterator[Processes]:
    commands = [engine.command(task)] * engine.processes
    with (
        tempfile.TemporaryDirectory(prefix="streamjoin-benchmark-") as scratch,
        Processes(commands, Path(scratch), engine.env) as processes,
    ):
        yield processes


def run(cluster: Cluster, engine: Engine, workload: Workload, rows: int) -> Figures:
    """One checked run. It ends at its last commit, since most engines never exit."""
    results = expected(workload.name, rows).rows
    output = cluster.new_output()
    try:
        with started(engine, Task(workload, TOPICS, cluster.address, output)) as processes:
            history = _watch(cluster, output, processes, results)
        _check_topic(cluster, output, workload, rows)
    finally:
        cluster.delete_all_but(INPUTS)
    return _figures(history, results, workload, rows)


def _watch(cluster: Cluster, output: str, processes: Processes, results: int) -> list[Progress]:
    """Follows the output's offsets; reading the results now would take CPU from the engine."""
    history = [Progress(0, processes.usage())]
    while True:
        processes.running()
        now = Progress(cluster.committed(output), processes.usage())
        if now.committed > history[-1].committed:
            history.append(now)
        quiet = now.usage.wall_seconds - history[-1].usage.wall_seconds
        if now.committed >= results and quiet > QUIET_SECONDS:
            return history
        if quiet > STALLED_SECONDS:
            raise processes.failure(f"stopped at {now.committed:,} of {results:,} results")


def _figures(history: list[Progress], results: int, workload: Workload, rows: int) -> Figures:
    """The steady rate is that between two commits, whose offsets tell how much input was read."""
    input_rows, span = rows * len(workload.inputs), rows / ROWS_PER_SECOND
    results_before_end = results * span / (span + workload.open_seconds)
    warm, end = (
        next(step for step in history if step.committed >= share * results_before_end)
        for share in STEADY_SHARES
    )
    last = history[-1]
    steady_rows = input_rows * (end.committed - warm.committed) / results_before_end

    def steady(seconds: float) -> float:
        # A short input has too few windows to show its progress.
        measurable = seconds > 0 and span >= 2 * workload.open_seconds
        return steady_rows / seconds if measurable else math.nan

    return Figures(
        last.usage.wall_seconds,
        last.usage.cpu_seconds,
        last.usage.peak_bytes,
        rate=input_rows / last.usage.wall_seconds,
        steady_rate=steady(end.usage.wall_seconds - warm.usage.wall_seconds),
        steady_rate_per_cpu=steady(end.usage.cpu_seconds - warm.usage.cpu_seconds),
    )


def _check_topic(cluster: Cluster, topic: str, workload: Workload, rows: int) -> None:
    with tempfile.TemporaryDirectory(prefix="streamjoin-benchmark-") as scratch:
        with Path(scratch, "out.jsonl").open("wb") as file:
            file.writelines(value + b"\n" for value in _values(cluster, topic))
        check(workload, rows, Path(scratch))


def _values(cluster: Cluster, topic: str) -> Iterator[bytes]:
    unfinished = set(range(PARTITIONS))
    with cluster.consumer(topic, report_end=True) as consumer:
        while unfinished:
            for message in consumer.consume(10_000, 0.2):
                if not message.error():
                    yield message.value()
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    unfinished.discard(message.partition())
                else:
                    raise KafkaException(message.error())
