"""What the shape of a topic's traffic costs the headline window."""

import tempfile
from pathlib import Path

from benchmarks import backlog, topics
from benchmarks.checking import Case
from benchmarks.cluster import SETTINGS, Cluster
from benchmarks.features import Rows
from benchmarks.features.corrections import WINDOW
from benchmarks.features.state import COLUMNS, STREAMJOIN
from benchmarks.files import STARTUP_ROWS
from benchmarks.timing import measure
from benchmarks.traffic import TIDY, VARIANTS, Traffic
from benchmarks.workloads import WORKLOADS
from tools.broker import Broker

ROWS, REPEATS = 3_000_000, 3


def _cpu_seconds(cluster: Cluster, topic: str, traffic: Traffic, rows: int) -> float:
    output = cluster.new_output()
    source, sink = (f"kafka://{cluster.address}/{name}" for name in (topic, output))
    with tempfile.TemporaryDirectory() as folder:
        command = [*STREAMJOIN, "reduce", source, *COLUMNS, *WINDOW, "--until-end", "-o", sink]
        usage = measure(command, Path(folder))
    topics.check(cluster, output, Case(WORKLOADS["window"], traffic, rows))
    return usage.cpu_seconds


def run(scale: float = 1.0) -> Rows:
    rows = int(ROWS * scale)
    backlogs = {each.name: (each, rows, 0) for each in (TIDY, *VARIANTS)}
    backlogs["start-up"] = (TIDY, STARTUP_ROWS, 0)
    with Broker(settings=SETTINGS) as broker:
        backlog.load(broker, backlogs)
        cluster = Cluster(broker.address)
        # In turns, so that a slow spell of the machine falls on all alike.
        turns = [
            {name: _cpu_seconds(cluster, name, *wanted[:2]) for name, wanted in backlogs.items()}
            for _ in range(REPEATS)
        ]
    best = {name: min(turn[name] for turn in turns) for name in backlogs}
    costs = {name: (best[name] - best["start-up"]) / rows * 1e9 for name in backlogs}
    tidy = costs[TIDY.name]
    return [(f"CPU for a row of {TIDY.title}, less start-up", f"{tidy:,.0f} ns")] + [
        (f"with {each.title}", f"{costs[each.name] / tidy:.2f}× ({costs[each.name]:,.0f} ns)")
        for each in VARIANTS
    ]
