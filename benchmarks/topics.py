"""Runs an engine from topics to a topic, through a backlog that is loaded beforehand."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import linear_regression

from benchmarks.checking import Case
from benchmarks.cluster import Cluster
from benchmarks.engines import TOPICS, Engine, Task
from benchmarks.inputs import INPUTS, ROWS_PER_SECOND
from benchmarks.results import Figures
from benchmarks.timing import Processes, Usage
from benchmarks.workloads import LATENESS_SECONDS, Workload

QUIET_SECONDS = 5
STARTING_SECONDS, STALLED_SECONDS = 600, 90
# The part of the input that the steady rate covers: after the JIT, before a partition runs out.
STEADY_SHARES = (0.3, 0.9)


@dataclass(frozen=True)
class Progress:
    # The output's offsets, committed or not: commits may be too far apart to show a rate.
    written: int
    usage: Usage


@contextmanager
def started(engine: Engine, task: Task) -> Iterator[Processes]:
    commands = [engine.command(task)] * engine.processes
    with (
        tempfile.TemporaryDirectory(prefix="streamjoin-benchmark-") as scratch,
        Processes(commands, Path(scratch), engine.env) as processes,
    ):
        yield processes


def run(
    cluster: Cluster, engine: Engine, workload: Workload, rows: int, commit_seconds: float = 0.1
) -> Figures:
    """One checked run."""
    case = Case(workload, cluster.traffic, rows, with_late=engine.is_ours)
    results, output = case.expected().rows, cluster.new_output()
    task = Task(workload, TOPICS, cluster.address, output, cluster.traffic, commit_seconds)
    try:
        with started(engine, task) as processes:
            history = _watch(cluster, output, processes, results)
        check(cluster, output, case)
    finally:
        cluster.delete_all_but(INPUTS)
    # Our run lasts to its last commit. A peer is spared the wait for its own, of up to ten seconds.
    end = history[-1].written * (1 if engine.is_ours else 0.999)
    whole = next(step.usage for step in history if step.written >= end)
    return Figures(
        whole.wall_seconds,
        whole.cpu_seconds,
        whole.peak_bytes,
        rows * len(workload.inputs) / whole.wall_seconds,
        *steady_rates(history, workload, rows),
    )


def _watch(cluster: Cluster, output: str, processes: Processes, results: int) -> list[Progress]:
    """Follows the output's offsets; reading the results now would take CPU from the engine."""
    history, changed = [Progress(0, processes.usage())], 0.0
    while True:
        is_running = processes.running()
        now = Progress(cluster.written(output), processes.usage())
        if now.written > history[-1].written:
            changed = now.usage.wall_seconds
        history.append(now)
        quiet = now.usage.wall_seconds - changed
        # Some engines never exit.
        may_be_done = not is_running or (now.written >= results and quiet > QUIET_SECONDS)
        if may_be_done and cluster.committed(output) == now.written:
            return history
        if quiet > (STALLED_SECONDS if now.written else STARTING_SECONDS):
            raise processes.failure(f"stopped at {now.written:,} of {results:,} results")


def steady_rates(history: list[Progress], workload: Workload, rows: int) -> tuple[float, float]:
    """Input rows a second and a CPU-second: the slope of the output, which may come in bursts."""
    # In event time: the input; all results; and those that are written before the input ends.
    span = rows / ROWS_PER_SECOND
    covered = span + workload.open_seconds
    flowing = span - LATENESS_SECONDS if workload.open_seconds else span
    results_a_second = history[-1].written / covered
    low, high = (share * flowing * results_a_second for share in STEADY_SHARES)
    steady = [step for step in history if low <= step.written <= high]
    # A short input has too few windows to show its progress.
    if flowing < 2 * workload.open_seconds or len({step.written for step in steady}) < 4:
        return math.nan, math.nan
    rows_a_result = ROWS_PER_SECOND * len(workload.inputs) / results_a_second
    read = [step.written * rows_a_result for step in steady]
    return (
        linear_regression([step.usage.wall_seconds for step in steady], read).slope,
        linear_regression([step.usage.cpu_seconds for step in steady], read).slope,
    )


def check(cluster: Cluster, output: str, case: Case) -> None:
    """Of what is committed, less any retractions."""
    with tempfile.TemporaryDirectory(prefix="streamjoin-benchmark-") as scratch:
        paths = [Path(scratch, t) for t in (output, f"{output}.retractions") if cluster.has(t)]
        for path in paths:
            with path.open("wb") as file:
                file.writelines(value + b"\n" for value in cluster.values(path.name))
        case.check(*paths)
