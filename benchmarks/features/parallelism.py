"""What several tasks cost for a row, and what a second core and shards give one task."""

import tempfile
from dataclasses import replace
from functools import partial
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

ROWS, REPEATS = 5_000_000, 3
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


def _compared(broker: Broker, workload: str, rows: int) -> Rows:
    aligned, unaligned = (partial(_run, broker, t, workload, rows) for t in (ALIGNED, UNALIGNED))
    runs = {
        "start-up": partial(aligned, "--from", "latest"),
        "one task": aligned,
        ALIGNED.title: partial(aligned, "--parallelism", "4"),
        UNALIGNED.title: partial(unaligned, "--parallelism", "4"),
        "one core": partial(aligned, cores="0"),
        "shards": partial(aligned, "--shards", "2"),
    }
    # In turns, so that a slow spell of the machine falls on all alike.
    turns = [{name: each() for name, each in runs.items()} for _ in range(REPEATS)]
    cpu = {name: min(turn[name].cpu_seconds for turn in turns) for name in runs}
    wall = {name: min(turn[name].wall_seconds for turn in turns) for name in runs}
    times = (wall[name] - wall["start-up"] for name in ("one task", "one core", "shards"))
    return [
        *(
            (
                f"{workload}: CPU at parallelism 4 against 1, on {title}",
                f"{(cpu[title] - cpu['start-up']) / (cpu['one task'] - cpu['start-up']):.2f}×",
            )
            for title in (ALIGNED.title, UNALIGNED.title)
        ),
        (
            f"{workload}: seconds on 2 cores; on 1; on 2 with --shards 2",
            "; ".join(f"{each:.1f}" for each in times),
        ),
    ]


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
            made += _compared(broker, workload, rows)
    return made
