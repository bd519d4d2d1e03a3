"""State beyond the budget: its memory and its rate on files, and what it costs a live job."""

import asyncio
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
from confluent_kafka import Consumer, TopicPartition

from benchmarks.cluster import PARTITIONS, Cluster
from benchmarks.environments import JOBS, python_of
from benchmarks.features import Rows
from benchmarks.inputs import START_MS, readings
from benchmarks.timing import RunError, Usage, anonymous_bytes, measure
from benchmarks.workloads import read_json
from streamjoin.connectors.kafka.cluster import KafkaCluster
from tools.broker import Broker

STREAMJOIN = [sys.executable, "-m", "streamjoin"]
COLUMNS = ["--key", "sensor", "--time", "ts"]
AGGREGATES = ["--agg", "count,mean:value,min:value,max:value"]
BUDGET = 500_000_000
# As many as take ten budgets in memory.
JOIN_ROWS, WINDOW_KEYS = 12_500_000, 30_000_000
# With their notes, as many as take 2 GB even in segments.
LIVE_ROWS = 5_600_000
FLINK_ROWS = 1_000_000


def orders(rows: int) -> dict[str, pl.DataFrame]:
    """Most of a day. Every key of `a` is new, and each row of `b` meets one earlier row of it."""
    numbers, chance = np.arange(rows), np.random.default_rng(0)
    keys = {"a": numbers, "b": (numbers * chance.random(rows) ** 0.5).astype(np.int64)}
    times = pl.Series("ts", START_MS + numbers * 80_000_000 // rows)
    return {
        name: readings(rows, seed).with_columns(times, sensor="s" + pl.Series(own).cast(pl.String))
        for seed, (name, own) in enumerate(keys.items())
    }


def _run(folder: Path, call: Sequence[str], budget: int, checksum: str, expected: str) -> Usage:
    """Right only if `checksum` of its results equals that of DuckDB's."""
    options = [*COLUMNS, "--max-state", f"{budget}B", "--spill-dir", "spill", "-o", "out.parquet"]
    usage = measure([*STREAMJOIN, *call, *options], folder)
    found, wanted = (
        duckdb.sql(f"SELECT count(*), {checksum} FROM {results}").fetchall()
        for results in (f"'{folder / 'out.parquet'}'", f"({expected})")
    )
    if found != wanted:
        raise RunError(f"{call} gave {found}, and DuckDB {wanted}")
    return usage


def _against_memory(what: str, rows: int, budget: int, ample: Usage, tight: Usage) -> Rows:
    return [
        (
            f"{what} with --max-state {budget / 1e6:,.0f}MB: peak memory less file pages",
            f"{tight.peak_anonymous_bytes / 1e6:,.0f} MB "
            f"(all in memory, {ample.peak_anonymous_bytes / 1e6:,.0f} MB)",
        ),
        (
            "its rate, against the same in memory",
            f"{ample.wall_seconds / tight.wall_seconds:.0%} "
            f"({rows / tight.wall_seconds / 1e6:.2f} M rows/s; "
            f"by CPU time, {ample.cpu_seconds / tight.cpu_seconds:.0%})",
        ),
    ]


def join(folder: Path, scale: float) -> Rows:
    rows, budget = int(JOIN_ROWS * scale), int(BUDGET * scale)
    for name, frame in orders(rows).items():
        frame.write_ndjson(folder / f"{name}.jsonl")
    a, b = (read_json(folder / f"{name}.jsonl") for name in "ab")
    expected = f"SELECT sensor, a.ts a_ts, b.ts b_ts FROM ({a}) a JOIN ({b}) b USING (sensor)"
    call, checksum = (
        ["join", "a.jsonl", "b.jsonl", "--within", "1d"],
        "sum(hash(sensor, a_ts, b_ts))",
    )
    runs = (_run(folder, call, limit, checksum, expected) for limit in (1 << 40, budget))
    return _against_memory(f"a one-day join of {2 * rows:,} rows", 2 * rows, budget, *runs)


def window(folder: Path, scale: float) -> Rows:
    keys, budget = int(WINDOW_KEYS * scale), int(BUDGET * scale)
    frames = orders(keys)
    pl.concat([frames["a"], frames["b"].gather_every(4)]).sort("ts").write_ndjson(
        folder / "a.jsonl"
    )
    rows = read_json(folder / "a.jsonl")
    expected = f"SELECT sensor, count(*) count, max(value) value_max FROM ({rows}) GROUP BY sensor"
    call = ["reduce", "a.jsonl", "--window", "1d", *AGGREGATES]
    checksum = "sum(hash(sensor, count::BIGINT, value_max::DOUBLE))"
    runs = (_run(folder, call, limit, checksum, expected) for limit in (1 << 40, budget))
    return _against_memory(f"a one-day window of {keys:,} keys", keys * 5 // 4, budget, *runs)


def live_keys(folder: Path, scale: float) -> Rows:
    keys = int(1_000_000 * scale)
    readings(9 * keys, 0, keys, keys // 10).write_ndjson(folder / "a.jsonl")
    call = ["reduce", "a.jsonl", "--window", "60s", "--slide", "10s", *AGGREGATES, *COLUMNS]
    peak = measure([*STREAMJOIN, *call, "-o", "/dev/null"], folder).peak_anonymous_bytes
    return [(f"{keys:,} live keys, 60 s every 10 s", f"{peak / 1e6:,.0f} MB")]


def flink(folder: Path, scale: float) -> Rows:
    """At a size that Flink finishes soon, with the budget cut in proportion. Less start-up."""
    rows = int(FLINK_ROWS * scale)
    ours = [*STREAMJOIN, "join", "a.jsonl", "b.jsonl", *COLUMNS, "--within", "1d"]
    ours += ["--max-state", f"{BUDGET * rows // JOIN_ROWS}B", "-o", "out.jsonl"]
    runs = []
    for count in (10, rows):
        for name, frame in orders(count).items():
            frame.write_ndjson(folder / f"{name}.jsonl")
        results = folder / f"flink-{count}"
        theirs = [python_of("flink"), JOBS / "flink_job.py", "day-join", folder, results]
        runs.append([measure(command, folder) for command in (ours, [*theirs, "--rocksdb"])])
        written = pl.scan_ndjson(list(results.glob("part-*"))).select(pl.len()).collect().item()
        if written != count:
            raise RunError(f"Flink gave {written} results of {count}")
    (own_start, their_start), (own, their) = runs
    wall, cpu = (
        (getattr(their, n) - getattr(their_start, n)) / (getattr(own, n) - getattr(own_start, n))
        for n in ("wall_seconds", "cpu_seconds")
    )
    what = f"that join of {2 * rows:,} rows, against Flink with RocksDB and incremental checkpoints"
    return [(what, f"{wall:.1f}× (by CPU time, {cpu:.1f}×)")]


async def _send(address: str, topic: str, rows: pl.DataFrame) -> None:
    note = pl.concat_str(pl.col("sensor").hash(seed).cast(pl.String) for seed in range(5))
    async with KafkaCluster(address) as cluster:
        writer = await cluster.writer(None)
        for some in rows.iter_slices(100_000):
            texts = some.with_columns(note=note).to_struct().struct.json_encode()
            places = np.arange(len(some)) % PARTITIONS
            await writer.send(topic, writer.pack(places, some["sensor"], texts, 900_000))
        await writer.commit()
        await writer.close()


class _Worker:
    """The one-day join on topics, watched from outside."""

    def __init__(self, cluster: Cluster, output: str, budget: int) -> None:
        self._cluster, self._output, self.peak_bytes = cluster, output, 0
        a, b, out = (f"kafka://{cluster.address}/{name}" for name in ("a", "b", output))
        call = ["join", a, b, *COLUMNS, "--within", "1d", "--max-state", f"{budget}B", "-o", out]
        self.process = subprocess.Popen([*STREAMJOIN, *call], stderr=subprocess.PIPE, text=True)
        next(line for line in self.process.stderr if "running tasks" in line)
        self.assigned_at = time.perf_counter()

    def commits(self, until: int) -> list[float]:
        """When the output grew, until it has so many offsets."""
        moments, reached = [], self._cluster.committed(self._output)
        while reached < until:
            if self.process.poll() is not None:
                raise RunError(self.process.stderr.read())
            if time.perf_counter() - (moments or [self.assigned_at])[-1] > 90:
                raise RunError(f"the output stopped at {reached:,} of {until:,}")
            time.sleep(0.01)
            self.peak_bytes = max(self.peak_bytes, anonymous_bytes(self.process.pid))
            if (now := self._cluster.committed(self._output)) > reached:
                moments.append(time.perf_counter())
                reached = now
        return moments

    def stop(self) -> float:
        began = time.perf_counter()
        self.process.send_signal(signal.SIGTERM)
        self.process.communicate()
        return time.perf_counter() - began


def bytes_since(address: str, starts: dict[tuple[str, int], int]) -> int:
    """Of the messages from these offsets to the end, which are moved there."""
    settings = {"bootstrap.servers": address, "group.id": "benchmark", "enable.auto.commit": False}
    consumer, total = Consumer(settings | {"enable.partition.eof": True}), 0
    for (topic, number), start in starts.items():
        first, end = consumer.get_watermark_offsets(TopicPartition(topic, number))
        consumer.assign([TopicPartition(topic, number, min(max(start, first), end))])
        while not (message := consumer.poll()).error():
            total += len(message)
        starts[topic, number] = end
    consumer.close()
    return total


def live(_: Path, scale: float) -> Rows:
    rows, budget, more = int(LIVE_ROWS * scale), int(BUDGET * scale), 10_000
    frames, workers = orders(rows), []
    with Broker(settings={"log.retention.ms": -1}) as broker:
        cluster = Cluster(broker.address)
        for name, frame in frames.items():
            cluster.create(name)
            asyncio.run(_send(broker.address, name, frame))
        output = cluster.new_output()
        stored = dict.fromkeys([(f"{output}.state", 1), (f"{output}.segments", 0)], 1 << 62)
        try:
            workers.append(_Worker(cluster, output, budget))
            pauses = np.diff(workers[0].commits(until=rows))
            stopping = workers[0].stop()
            latest = frames["b"].tail(more).with_columns(pl.col("ts").max())
            asyncio.run(_send(broker.address, "b", latest))
            bytes_since(broker.address, stored)
            before = cluster.committed(output)
            workers.append(_Worker(cluster, output, budget))
            recovery = workers[1].commits(until=before + more)[0] - workers[1].assigned_at
            workers[1].stop()
        finally:
            for worker in workers:
                worker.process.kill()
        written = bytes_since(broker.address, stored)
        status = [*STREAMJOIN, "status", f"kafka://{broker.address}/{output}", "--json"]
        told = json.loads(subprocess.check_output(status))
        state = sum(told["state"].values()) - told["history"]
    return [
        (
            f"the join on topics, up to {state / 1e9:.1f} GB of state: the longest pause in output",
            f"{pauses.max():.2f} s (99th percentile {np.quantile(pauses, 0.99):.2f} s)",
        ),
        (
            "its peak memory less file pages; and in recovery",
            "; ".join(f"{worker.peak_bytes / 1e6:,.0f} MB" for worker in workers),
        ),
        (f"bytes that its checkpoints write after {more:,} more rows", f"{written / 1e6:.1f} MB"),
        ("SIGTERM, at the end of a backlog", f"{stopping:.1f} s"),
        ("from assignment to the first result", f"{recovery:.1f} s"),
    ]


def run(scale: float = 1.0) -> Rows:
    found: Rows = []
    for part in (join, window, flink, live_keys, live):
        with tempfile.TemporaryDirectory() as folder:
            found += part(Path(folder), scale)
    return found
