"""What exactly-once and a takeover cost, on a real broker."""

import json
import statistics
import subprocess
import sys
import time

import polars as pl

from benchmarks.cluster import Cluster, with_backlog
from benchmarks.features import Rows
from benchmarks.inputs import START_MS
from benchmarks.timing import RunError, measure
from benchmarks.traffic import TIDY

STREAMJOIN = [sys.executable, "-m", "streamjoin"]
COLUMNS = ["--key", "sensor", "--time", "ts"]


def _join(cluster: Cluster, *options: str) -> tuple[float, float, int]:
    """Seconds and CPU seconds of a whole run, and its results."""
    inputs = [f"kafka://{cluster.address}/{name}" for name in "ab"]
    output = f"kafka://{cluster.address}/{cluster.new_output()}"
    usage = measure(
        [
            *STREAMJOIN,
            "join",
            *inputs,
            *COLUMNS,
            "--within",
            "500ms",
            "--until-end",
            "-o",
            output,
            *options,
        ]
    )
    tasks = subprocess.check_output([*STREAMJOIN, "status", output, "--json"]).splitlines()
    cluster.delete_all_but("ab")
    return (
        usage.wall_seconds,
        usage.cpu_seconds,
        sum(sum(json.loads(t)["totals"]["rows_out"].values()) for t in tasks),
    )


def _costs(cluster: Cluster, rows: int) -> Rows:
    start_up = _join(cluster, "--from", "latest")
    start_up = min(start_up, _join(cluster, "--from", "latest"))
    settings = {"1": [], "at-least-once": ["--guarantee", "at-least-once"]}
    runs = {name: [] for name in settings}
    for _ in range(3):
        for name, options in settings.items():
            runs[name].append(_join(cluster, *options))
    if len({run[2] for each in runs.values() for run in each}) > 1:
        raise RunError(f"the runs disagree: {runs}")
    wall = {n: statistics.median(r[0] for r in each) - start_up[0] for n, each in runs.items()}
    rates = " against ".join(f"{2 * rows / wall[name] / 1e6:.2f}" for name in settings)
    return [
        (
            "throughput that exactly-once costs",
            f"{1 - wall['at-least-once'] / wall['1']:.0%} ({rates} M rows/s)",
        ),
    ]


def _takeover(cluster: Cluster, keys: int) -> Rows:
    """A running total for each of many keys. A new row's result shows a worker at work."""
    cluster.create("totals")
    output, producer = cluster.new_output(), cluster.producer(linger_ms=20)

    def send(sensors: pl.Series, seconds: int) -> None:
        for sensor in sensors:
            row = {"sensor": sensor, "ts": START_MS + seconds * 1_000, "value": 1}
            producer.produce("totals", json.dumps(row), sensor)
        producer.flush()

    def await_result(sensor: str, count: int) -> None:
        while True:
            for message in results.consume(10_000, 0.02):
                if (
                    message.key() == sensor.encode()
                    and json.loads(message.value())["count"] == count
                ):
                    return

    def start() -> subprocess.Popen[str]:
        command = [
            *STREAMJOIN,
            "reduce",
            f"kafka://{cluster.address}/totals",
            *COLUMNS,
            "--lateness",
            "0s",
        ]
        command += ["--window", "all", "--slide", "1row", "--agg", "count,mean:value"]
        workers.append(
            subprocess.Popen(
                [*command, "-o", f"kafka://{cluster.address}/{output}"],
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        return workers[-1]

    def logged(worker: subprocess.Popen[str], words: str) -> float:
        next(line for line in worker.stderr if words in line)
        return time.perf_counter()

    sensors = pl.select(pl.format("s{}", pl.int_range(keys))).to_series()
    workers: list[subprocess.Popen[str]] = []
    with cluster.consumer(output) as results:
        try:
            send(sensors, 0)
            send(sensors[:50], 1)
            first = start()
            await_result(sensors[-1], 1)
            logged(standby := start(), "standing by")
            first.kill()
            killed = time.perf_counter()
            send(sensors[:50], 2)
            assigned = logged(standby, "running tasks")
            await_result(sensors[0], 2)
            back = time.perf_counter()
        finally:
            for worker in workers:
                worker.kill()
                worker.communicate()
    return [
        (
            f"from assignment to the first result, with {keys:,} keys of state",
            f"{back - assigned:.1f} s",
        ),
        ("from a kill to the standby's first result", f"{back - killed:.1f} s"),
    ]


def run(scale: float = 1.0) -> Rows:
    rows = int(5_000_000 * scale)
    with with_backlog(TIDY, "ab", rows) as cluster:
        return _costs(cluster, rows) + _takeover(cluster, int(1_000_000 * scale))
