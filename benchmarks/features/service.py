"""What it costs to host a job in Faust, to watch it, and to leave it idle."""

import json
import statistics
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from urllib.parse import urlencode

from benchmarks import topics
from benchmarks.cluster import Cluster, with_backlog
from benchmarks.engines import TOPICS, Engine, Task
from benchmarks.environments import JOBS
from benchmarks.features import Rows
from benchmarks.timing import Command, RunError
from benchmarks.traffic import TIDY
from benchmarks.workloads import WORKLOADS
from tools.broker import CACHE
from tools.processes import free_port

JOB, JOIN = JOBS / "hosted_job.py", WORKLOADS["join"]
ROWS, REPEATS, IDLE_SECONDS, POLLS = 2_000_000, 3, 10, 200


def _alone(task: Task) -> Command:
    places = ["--brokers", task.source, "--output", f"out=kafka://{task.source}/{task.output}"]
    return [sys.executable, "-m", "streamjoin", "run", JOB, "--name", task.output, *places]


def _engine(name: str, command) -> Engine:
    return Engine(
        name, name, (TOPICS,), command, env={"PYTHONPATH": str(CACHE.parent)}, is_ours=True
    )


def _poll(port: int, after: dict, keys: set[str]) -> dict:
    """What an open page and Prometheus ask. A browser's own work is on the viewer's machine."""

    def get(path: str, **query: object) -> bytes:
        url = f"http://127.0.0.1:{port}/{path}?{urlencode(query, True)}"
        with urllib.request.urlopen(url, timeout=10) as answer:
            return answer.read()

    get("metrics")
    get("overview")
    first = [each["key"] for each in json.loads(get("keys", output="out"))["keys"][:8]]
    results = json.loads(get("results", output="out", after=json.dumps(after), key=first))
    keys |= {row["key"] for row in results["rows"]}
    return results["after"]


@contextmanager
def _watching(port: int) -> Iterator[None]:
    done, keys = threading.Event(), set[str]()

    def watch() -> None:
        after = {}
        while not done.wait(1):
            with suppress(OSError):
                after = _poll(port, after, keys)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    if not keys:
        raise RunError("the page was sent no results")


def _at_rest(cluster: Cluster, engine: Engine, port: int) -> tuple[float, float]:
    """The share of a core that a job takes once it has read its input, and a poll's CPU seconds.

    Each poll asks for all the results that the worker holds, as under the heaviest load.
    """
    output = cluster.new_output()
    with topics.started(engine, Task(JOIN, TOPICS, cluster.address, output)) as processes:
        committed, changed = 0, time.monotonic()
        while not committed or time.monotonic() - changed < 3:
            processes.running()
            if (now := cluster.committed(output)) != committed:
                committed, changed = now, time.monotonic()
        before = processes.usage()
        processes.running(IDLE_SECONDS)
        idle, keys = processes.usage(), set[str]()
        for _ in range(POLLS):
            _poll(port, {}, keys)
        processes.running()
        polled = processes.usage()
    share = (idle.cpu_seconds - before.cpu_seconds) / (idle.wall_seconds - before.wall_seconds)
    return share, (polled.cpu_seconds - idle.cpu_seconds) / POLLS


def run(scale: float = 1.0) -> Rows:
    rows, port = int(ROWS * scale), free_port()
    alone = _engine("alone", _alone)
    hosted = _engine("hosted", lambda task: [sys.executable, JOB, task.source, task.output])
    watched = _engine("watched", lambda task: [*_alone(task), "--http", str(port)])
    runs: dict[str, list] = {"alone": [], "hosted": [], "watched": []}
    with with_backlog(TIDY, JOIN.inputs, rows) as cluster:
        idle, poll_seconds = _at_rest(cluster, watched, port)
        engines = [alone, hosted, watched]
        for turn in range(max(round(REPEATS * min(scale, 1)), 1)):
            # Each takes each place in the order once.
            for engine in engines[turn:] + engines[:turn]:
                with _watching(port) if engine is watched else nullcontext():
                    runs[engine.name].append(topics.run(cluster, engine, JOIN, rows))

    def median(name: str) -> float:
        return statistics.median(each.steady_rate_per_cpu for each in runs[name])

    def share(name: str) -> float:
        return median(name) / median("alone")

    spread = [each.steady_rate_per_cpu for each in runs["alone"]]
    return [
        (
            "Two-way join on topics, stand-alone",
            f"{median('alone'):,.0f} rows a CPU-second ({min(spread):,.0f} to {max(spread):,.0f})",
        ),
        ("Hosted in Faust, of that rate", f"{share('hosted'):.0%}"),
        ("With metrics and an open page, of that rate", f"{share('watched'):.0%}"),
        ("Answering both once a second", f"{poll_seconds:.1%} of a core"),
        ("An idle job that serves HTTP", f"{idle:.1%} of a core"),
    ]
