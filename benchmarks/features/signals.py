"""Signals against the plain window, the memory of timers, and `process` against Quix Streams."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np
import polars as pl

import streamjoin as sj
from benchmarks.cluster import Cluster, new_broker
from benchmarks.environments import JOBS, python_of
from benchmarks.features import Rows
from benchmarks.features.operators import MS
from benchmarks.inputs import readings
from benchmarks.timing import RunError, anonymous_bytes
from streamjoin.data.batch import Batch
from streamjoin.runtime.graph import Graph

SOURCE = sj.source("a", key="sensor", time="ts")
VALUE = pl.col("value")
PLAIN = SOURCE.reduce(
    "1m", n=sj.count(), mean=sj.mean("value"), min=sj.min("value"), max=sj.max("value")
)
SIGNALS = {
    "lag": SOURCE.select(x=sj.lag("value")),
    "held": SOURCE.select(x=sj.held("value")),
    "diff": SOURCE.select(x=sj.diff("value")),
    "rate": SOURCE.select(x=sj.rate("value")),
    "ewma": SOURCE.select(x=sj.ewma("value", half_life="1m")),
    "increase, by row": SOURCE.select(x=sj.increase("value")),
    "alert": SOURCE.alert(VALUE > 32, hold="1s"),
    "presence": SOURCE.presence("5m"),
    "increase, by window": SOURCE.reduce("1m", x=sj.increase("value")),
    "time_weighted_mean": SOURCE.reduce("1m", x=sj.time_weighted_mean("value")),
    "time_in": SOURCE.reduce("1m", x=sj.time_in(VALUE > 20, True)),
}


def _cpu_seconds(stream: sj.Stream, path: Path) -> float:
    began = time.process_time()
    counts = sj.Job("j", {"out": stream}).run(inputs={"a": path}, outputs={"out": "/dev/null"})
    if counts.rejects.total():
        raise RunError(f"rows were rejected: {counts.rejects}")
    return time.process_time() - began


def against_the_plain_window(rows: int, keys: int) -> dict[str, float]:
    """From JSON Lines to JSON Lines, less start-up. Returns rows a CPU-second."""
    with tempfile.TemporaryDirectory() as folder:
        whole, few = Path(folder, "a.jsonl"), Path(folder, "few.jsonl")
        frame = readings(rows, 0, keys)
        frame.write_ndjson(whole)
        frame[:2_000].write_ndjson(few)
        rates = {}
        for name, stream in ({"plain": PLAIN} | SIGNALS).items():
            _cpu_seconds(stream, few)
            rates[name] = rows / _cpu_seconds(stream, whole)
        # The first run also pays for the memory that the others reuse.
        rates["plain"] = max(rates["plain"], rows / _cpu_seconds(PLAIN, whole))
    return rates


def timer_megabytes(count: int) -> tuple[float, float]:
    """The state of `presence` with a timer for each key, and the growth of the process."""
    graph = Graph(sj.Job("j", {"out": SOURCE.presence("1h")}).plan)
    source, step = next(iter(graph.names)), 20_000
    # The first batch loads the kernels, and is not counted.
    for number in range(count // step + 1):
        if number == 1:
            before = anonymous_bytes(os.getpid())
        rows = pl.select(sensor=pl.format("sensor-{}", pl.int_range(step) + number * step))
        times, order = np.full(step, number * MS), np.zeros((step, 2), np.int64)
        deque(graph.push(source, Batch(rows, times, order, rows["sensor"], "ms")), 0)
        deque(graph.advance((number + 1) * MS), 0)
    return graph.stateful["presence"].size() / 1e6, (anonymous_bytes(os.getpid()) - before) / 1e6


def against_quix(rows: int) -> dict[str, float]:
    """Topic to topic, exactly once: rows a CPU-second of each, less start-up."""
    commands = {
        "streamjoin": [sys.executable, JOBS / "streamjoin_process.py"],
        "Quix Streams": [python_of("quix"), JOBS / "quix_process.py"],
    }
    frame = readings(rows, 0)
    state = pl.when(VALUE > 28).then(True).when(VALUE < 12).then(False).forward_fill()
    wanted = frame.select((state.fill_null(False).cast(int).diff() < 0).over("sensor").sum()).item()
    rates = {}
    with new_broker(shares_partitions=False) as broker, tempfile.TemporaryDirectory() as cwd:
        cluster = Cluster(broker.address)
        cluster.create("a")
        producer = cluster.producer(linger_ms=100)
        for key, line in zip(frame["sensor"], frame.write_ndjson().splitlines(), strict=True):
            producer.produce("a", line, key)
        producer.flush()
        # Our first run may compile kernels, and the second takes its place.
        for name in ["streamjoin", *commands]:
            call = [*commands[name], broker.address, output := cluster.new_output()]
            done = subprocess.run(call, cwd=cwd, capture_output=True, text=True, check=False)
            if done.returncode:
                raise RunError(f"{name} failed\n{done.stderr[-2000:]}")
            if (events := sum(1 for _ in cluster.values(output))) != wanted:
                raise RunError(f"{name} wrote {events:,} events, not {wanted:,}")
            rates[name] = rows / json.loads(done.stdout.splitlines()[-1])
    return rates


def run(scale: float = 1.0) -> Rows:
    timers = "{:.0f} MB; {:.0f} MB".format(*timer_megabytes(1_000_000))
    few, many = (against_the_plain_window(int(2_000_000 * scale), keys) for keys in (10, 1_000_000))
    plain = f"{few['plain'] / 1e6:.1f}M; {many['plain'] / 1e6:.1f}M"
    found = [("the plain window, rows a CPU-second at 10 keys; at a million", plain)]
    for name in SIGNALS:
        shares = "; ".join(f"{each[name] / each['plain']:.0%}" for each in (few, many))
        found.append((name, shares))
    found.append(("a million timers: their state; the growth of the process", timers))
    ours, theirs = against_quix(int(500_000 * scale)).values()
    measured = f"{ours / 1e3:,.0f}k and {theirs / 1e3:,.0f}k: {ours / theirs:.1f}×"
    return [*found, ("`process` and Quix Streams, rows a CPU-second", measured)]
