"""What several tasks cost for a row, and what a second core and shards give one task."""

import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import backlog, topics
from benchmarks.checking import Case
from benchmarks.cluster import SETTINGS, Cluster
from benchmarks.features import Rows
from benchmarks.features.corrections import WINDOW
from benchmarks.features.state import COLUMNS, STREAMJOIN
from benchmarks.timing import Usage, measure
from benchmarks.traffic import TIDY, Traffic
from benchmarks.workloads import WORKLOADS
from tools.broker import Broker

ROWS = 5_000_000
# Among four tasks, five partitions leave a quarter of the rows with the task that owns their key.
ALIGNED = replace(TIDY, name="four", title="4 partitions", partitions=4)
UNALIGNED = replace(TIDY, name="five", title="5 partitions", partitions=5)
COMMANDS = {"join": ["join", "--within", "500ms"], "window": ["reduce", *WINDOW]}


def _run(
    broker: Broker, traffic: Traffic, workload: str, rows: int, *options: str, cores: str = ""
) -> Usage:
    """A run `--from latest` is start-up alone, and has no results to check."""
    cluster = Cluster(broker.address, traffic)
    inputs = [f"{traffic.name}-{name}" for name in WORKLOADS[workload].inputs]
    output = cluster.new_output()
    *sources, sink = (f"kafka://{broker.address}/{name}" for name in (*inputs, output))
    named = map("{}={}".format, WORKLOADS[workload].inputs, sources)
    command = [*STREAMJOIN, *COMMANDS[workload], *named, *COLUMNS, "--until-end", "-o", sink]
    with tempfile.TemporaryDirectory() as folder:
        pinned = ["taskset", "-c", cores] if cores else []
        usage = measure([*pinned, *command, *options], Path(folder))
    if "latest" not in options:
        topics.check(cluster, output, Case(WORKLOADS[workload], TIDY, rows))
    return usage


def run(scale: float = 1.0) -> Rows:
    rows, made = int(ROWS * scale), []
    with Broker(settings=SETTINGS) as broker:
        backlog.load(
            broker,
            {
                f"{traffic.name}-{name}": (traffic, rows, seed)
                for traffic in (ALIGNED, UNALIGNED)
                for seed, name in enumerate("ab")
            },
        )
        for workload in COMMANDS:
            start = _run(broker, ALIGNED, workload, rows, "--from", "latest")
            one = _run(broker, ALIGNED, workload, rows)
            cpu, wall = one.cpu_seconds - start.cpu_seconds, one.wall_seconds - start.wall_seconds
            for traffic in (ALIGNED, UNALIGNED):
                four = _run(broker, traffic, workload, rows, "--parallelism", "4")
                what = f"{workload}: CPU at parallelism 4 against 1, on {traffic.title}"
                made.append((what, f"{(four.cpu_seconds - start.cpu_seconds) / cpu:.2f}×"))
            alone = _run(broker, ALIGNED, workload, rows, cores="0")
            sharded = _run(broker, ALIGNED, workload, rows, "--shards", "2")
            times = (each.wall_seconds - start.wall_seconds for each in (alone, sharded))
            what = f"{workload}: seconds on 2 cores; on 1; on 2 with --shards 2"
            made.append((what, "; ".join(f"{each:.1f}" for each in (wall, *times))))
    return made
