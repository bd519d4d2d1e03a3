"""What corrections cost, how soon they come, and whether their history levels off."""

import asyncio
import json
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.cluster import PARTITIONS, Cluster
from benchmarks.features import Rows
from benchmarks.features.state import AGGREGATES, COLUMNS, STREAMJOIN, bytes_since
from benchmarks.inputs import START_MS, readings
from benchmarks.timing import RunError, Usage, anonymous_bytes, measure
from streamjoin.connectors.kafka.cluster import KafkaCluster
from streamjoin.data.keys import murmur2
from tools.broker import Broker

ROWS, BUFFER_ROWS, BUDGET = 8_000_000, 10_000, 50_000_000
HOUR_MS = 3_600_000
WINDOW = ["--window", "60s", "--slide", "10s", *AGGREGATES]


def _send(cluster: Cluster, topic: str, rows: pl.DataFrame) -> None:
    async def send() -> None:
        async with KafkaCluster(cluster.address) as kafka:
            await kafka.create(topic, PARTITIONS)
            writer = await kafka.writer(None)
            for some in rows.iter_slices(100_000):
                texts, keys = some.to_struct().struct.json_encode(), some["sensor"]
                await writer.send(
                    topic, writer.pack(murmur2(keys) % PARTITIONS, keys, texts, 900_000)
                )
            await writer.commit()
            await writer.close()

    asyncio.run(send())


def _command(cluster: Cluster, verb: str, inputs: Sequence[str], *options: str) -> list[str]:
    *topics, output = (f"kafka://{cluster.address}/{t}" for t in (*inputs, cluster.new_output()))
    return [*STREAMJOIN, verb, *topics, *COLUMNS, *options, "-o", output]


def _backlog(cluster: Cluster, verb: str, inputs: Sequence[str], *options: str) -> Usage:
    with tempfile.TemporaryDirectory() as folder:
        return measure(_command(cluster, verb, inputs, *options, "--catch-up"), Path(folder))


def _share(what: str, plain: Usage, corrected: Usage) -> tuple[str, str]:
    wall, cpu = (getattr(plain, n) / getattr(corrected, n) for n in ("wall_seconds", "cpu_seconds"))
    return what, f"{wall:.0%} (by CPU time, {cpu:.0%})"


def rates(cluster: Cluster, scale: float) -> Rows:
    rows, found = int(ROWS * scale), []
    for seed, name in enumerate("ab"):
        _send(cluster, name, readings(rows, seed))
    is_behind = pl.col("sensor").hash() % 100 == 0
    _send(cluster, "behind", readings(rows, 0).with_columns(pl.col("ts") - is_behind * HOUR_MS))
    for what, verb, inputs, options in (
        ("60 s windows every 10 s", "reduce", "a", WINDOW),
        ("the two-way join", "join", "ab", ["--within", "500ms"]),
    ):
        plain = _backlog(cluster, verb, inputs, *options, "--correct-for", "0")
        corrected = _backlog(cluster, verb, inputs, *options)
        found.append(_share(f"{what}, against --correct-for 0", plain, corrected))
        if verb == "reduce":
            behind = _backlog(cluster, verb, ["behind"], *options)
            found.append(_share("the same, 1% of devices an hour behind", plain, behind))
    return found


@contextmanager
def _running(command: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGTERM)


def _status(command: Sequence[str], rows: int, process: subprocess.Popen[bytes]) -> dict:
    """Once the job has read so many rows."""
    while process.poll() is None:
        asked = subprocess.run([*STREAMJOIN, "status", command[-1], "--json"], capture_output=True)
        if not asked.returncode:
            status = json.loads(asked.stdout)
            if sum(status["totals"].get("rows_in", {}).values()) >= rows:
                return status
    raise RunError(f"{command} ended")


def delay(cluster: Cluster, scale: float) -> Rows:
    """Devices that have sent a few rows each upload one a second for the same hours."""
    rows = readings(int(1_000_000 * scale), 0)
    rows = rows.with_columns(ts=START_MS + pl.int_range(len(rows)) * 4 * HOUR_MS // len(rows))
    _send(cluster, "meters", rows)
    command, delays = _command(cluster, "reduce", ["meters"], *WINDOW), []
    retractions = command[-1].rpartition("/")[2] + ".retractions"
    with _running(command) as process:
        _status(command, len(rows), process)
        for sensor in rows["sensor"].unique().sort().head(5):
            buffer = readings(BUFFER_ROWS, 1).with_columns(
                sensor=pl.lit(sensor), ts=START_MS + pl.int_range(BUFFER_ROWS) * 1_000
            )
            before = cluster.committed(retractions)
            _send(cluster, "meters", buffer)
            sent = time.perf_counter()
            while cluster.committed(retractions) == before:
                time.sleep(0.005)
            delays.append(time.perf_counter() - sent)
            time.sleep(1)
    what = f"from a buffer of {BUFFER_ROWS:,} rows to its committed correction"
    return [(what, f"{np.median(delays):.2f} s (at most {max(delays):.2f} s)")]


def levelling(cluster: Cluster, scale: float) -> Rows:
    budget, memory, stored = int(BUDGET * scale), [], []
    # With its result, a row takes over 150 bytes of history.
    count = budget // 150
    cluster.create("new")
    options = "--window", "10s", *AGGREGATES, "--correct-budget", f"{budget}B"
    command = _command(cluster, "reduce", ["new"], *options)
    for turn in range(10):
        numbers = pl.int_range(turn * count, (turn + 1) * count)
        rows = readings(count, turn).with_columns(
            sensor="s" + numbers.cast(pl.String), ts=START_MS + numbers * HOUR_MS // count
        )
        _send(cluster, "new", rows)
        if not turn:
            process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        _status(command, (turn + 1) * count, process)
        memory.append(anonymous_bytes(process.pid))
        if turn in (4, 9):
            # Stopping stores a snapshot, and clears what that does not need.
            process.terminate()
            process.wait()
            name = command[-1].rpartition("/")[2]
            topics = dict.fromkeys([(f"{name}.state", 1), (f"{name}.segments", 0)], 0)
            stored.append(bytes_since(cluster.address, topics))
            if turn < 9:
                process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    what = f"keys that never repeat, after 5 and 10 budgets of {budget / 1e6:,.0f} MB"
    return [
        (f"{what}: {name}", f"{half / 1e6:,.0f} and {whole / 1e6:,.0f} MB")
        for name, (half, whole) in (("memory", memory[4::5]), ("stored on the broker", stored))
    ]


def run(scale: float = 1.0) -> Rows:
    with Broker(settings={"log.retention.ms": -1}) as broker:
        cluster = Cluster(broker.address)
        return [row for part in (rates, delay, levelling) for row in part(cluster, scale)]
