"""What it costs to host a job in Faust, to watch it, and to leave it idle."""

import json
import statistics
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlencode

from benchmarks import topics
from benchmarks.cluster import Cluster, cluster_for
from benchmarks.engines import TOPICS, Engine, Task
from benchmarks.environments import JOBS
from benchmarks.timing import Command, RunError
from benchmarks.workloads import WORKLOADS
from tools.broker import CACHE, free_port

JOB, JOIN = JOBS / "hosted_job.py", WORKLOADS["join"]
ROWS, REPEATS, IDLE_SECONDS = 2_000_000, 3, 10


def _alone(task: Task) -> Command:
    places = ["--brokers", task.source, "--output", f"out=kafka://{task.source}/{task.output}"]
    return [sys.executable, "-m", "streamjoin", "run", JOB, "--name", task.output, *places]


def _engine(name: str, command) -> Engine:
    return Engine(name, name, (TOPICS,), command, env={"PYTHONPATH": str(CACHE.parent)})


@contextmanager
def _watching(port: int) -> Iterator[list[int]]:
    """Asks what an open page and Prometheus ask, once a second. Gives the points it was sent.

    A browser's own work is left out, since it is done on the viewer's machine.
    """
    done, points = threading.Event(), []

    def ask(path: str) -> bytes:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}", timeout=10) as answer:
            return answer.read()

    def watch() -> None:
        serial, keys = 0, set()
        while not done.wait(1):
            with suppress(OSError):
                ask("metrics"), ask("overview")
                query = urlencode({"output": "out", "after": serial, "key": sorted(keys)}, True)
                results = json.loads(ask(f"results?{query}"))
                serial, keys = results["serial"], keys | {key for key, *_ in results["points"]}
                points.append(len(results["points"]))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield points
    finally:
        done.set()
        thread.join()


def _idle_share(cluster: Cluster, engine: Engine, seconds: float) -> float:
    """Of a core, once the job has worked through its input and holds its last minute as state."""
    output = cluster.new_output()
    with topics.started(engine, Task(JOIN, TOPICS, cluster.address, output)) as processes:
        committed, changed = 0, time.monotonic()
        while not committed or time.monotonic() - changed < 3:
            processes.running()
            if (now := cluster.committed(output)) != committed:
                committed, changed = now, time.monotonic()
        before = processes.usage()
        processes.running(seconds)
        after = processes.usage()
    return (after.cpu_seconds - before.cpu_seconds) / (after.wall_seconds - before.wall_seconds)


def run(scale: float = 1.0) -> list[tuple[str, str, str]]:
    rows, port = int(ROWS * scale), free_port()
    alone = _engine("alone", _alone)
    hosted = _engine("hosted", lambda task: [sys.executable, JOB, task.source, task.output])
    watched = _engine("watched", lambda task: [*_alone(task), "--http", str(port)])
    runs: dict[str, list] = {"alone": [], "hosted": [], "watched": []}
    with cluster_for(alone) as cluster:
        for name in JOIN.inputs:
            cluster.load(name, rows)
        idle = _idle_share(cluster, watched, IDLE_SECONDS)
        for _ in range(max(round(REPEATS * min(scale, 1)), 1)):
            for engine in (alone, hosted):
                runs[engine.name].append(topics.run(cluster, engine, JOIN, rows))
            with _watching(port) as points:
                runs["watched"].append(topics.run(cluster, watched, JOIN, rows))
            if not sum(points):
                raise RunError("the page was sent no results")

    def median(name: str, figure: str = "steady_rate") -> float:
        return statistics.median(getattr(each, figure) for each in runs[name])

    def share(name: str, figure: str = "steady_rate") -> float:
        return median(name, figure) / median("alone", figure)

    spread = [each.steady_rate for each in runs["alone"]]
    return [
        (
            "Two-way join on topics, stand-alone",
            f"{median('alone'):,.0f} rows/s (runs from {min(spread):,.0f} to {max(spread):,.0f})",
            "",
        ),
        ("Hosted in Faust, of that rate", f"{share('hosted'):.0%}", "at least 90%"),
        ("Rate lost to metrics and an open page", f"{1 - share('watched'):.1%}", "under 3%"),
        ("The same, per CPU second", f"{1 - share('watched', 'steady_rate_per_cpu'):.1%}", ""),
        ("An idle job that serves HTTP", f"{idle:.1%} of a core", "under 2%"),
    ]
