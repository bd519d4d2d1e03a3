"""Runs an engine from files to files."""

import math
import tempfile
from pathlib import Path

from benchmarks.checking import Case
from benchmarks.engines import FILES, Engine, Task
from benchmarks.inputs import input_folder
from benchmarks.results import Figures, medians
from benchmarks.timing import Usage, measure
from benchmarks.traffic import TIDY
from benchmarks.workloads import Workload

STARTUP_ROWS = 1000


def run(engine: Engine, workload: Workload, rows: int, timeout: float = 3600) -> Usage:
    """One checked run."""
    with tempfile.TemporaryDirectory(prefix="streamjoin-benchmark-") as scratch:
        output = Path(scratch, "output")
        output.mkdir()
        source = input_folder(rows, workload.inputs)
        command = engine.command(Task(workload, FILES, str(source), str(output)))
        usage = measure(command, Path(scratch), engine.env, timeout)
        Case(workload, TIDY, rows).check(output / "*")
    return usage


def median_run(
    engine: Engine, workload: Workload, rows: int, repeats: int, timeout: float = 3600
) -> Usage:
    return medians([run(engine, workload, rows, timeout) for _ in range(repeats)])


def warm_up(engine: Engine, workload: Workload) -> None:
    """Fills the caches of compilers and of the disk, which only a first run would pay for."""
    run(engine, workload, STARTUP_ROWS)


def startup(engine: Engine, workload: Workload, repeats: int) -> Usage:
    """The cost of a job with next to no rows."""
    warm_up(engine, workload)
    return median_run(engine, workload, STARTUP_ROWS, repeats)


def throughput(engine: Engine, workload: Workload, rows: int, repeats: int) -> Figures:
    """An output file may appear only at the end, so the steady rate is that without start-up."""
    fixed = startup(engine, workload, repeats)
    inputs = len(workload.inputs)

    def steady(seconds: float, fixed_seconds: float) -> float:
        # Any closer, and the difference would be mostly noise.
        long_enough = seconds > 1.25 * fixed_seconds
        return (
            inputs * (rows - STARTUP_ROWS) / (seconds - fixed_seconds) if long_enough else math.nan
        )

    def figures(usage: Usage) -> Figures:
        return Figures(
            usage.wall_seconds,
            usage.cpu_seconds,
            usage.peak_bytes,
            rate=inputs * rows / usage.wall_seconds,
            steady_rate=steady(usage.wall_seconds, fixed.wall_seconds),
            steady_rate_per_cpu=steady(usage.cpu_seconds, fixed.cpu_seconds),
        )

    return medians([figures(run(engine, workload, rows)) for _ in range(repeats)])
