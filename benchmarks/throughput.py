"""Each engine in turn on each workload. A failure is recorded, and the rest still run."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from benchmarks import files, topics
from benchmarks.cluster import Cluster, cluster_for
from benchmarks.engines import FILES, TOPICS, Engine
from benchmarks.results import Figures, Result, medians
from benchmarks.timing import RunError
from benchmarks.workloads import Workload


def results(
    medium: str, engine: Engine, workloads: Sequence[Workload], rows: int, repeats: int
) -> Iterator[Result]:
    workloads = [workload for workload in workloads if workload.name in engine.workloads]
    if medium not in engine.media or not workloads:
        return
    # The slow engines would take most of the time, for ratios that no noise could change.
    rows, repeats = min(rows, engine.max_rows), repeats if rows <= engine.max_rows else 1
    if medium == FILES:
        for workload in workloads:
            measuring = partial(files.throughput, engine, workload, rows, repeats)
            yield _attempt(FILES, workload, engine, rows, measuring)
        return
    with cluster_for(engine) as cluster:
        for name in sorted({name for workload in workloads for name in workload.inputs}):
            cluster.load(name, rows)
        for workload in workloads:
            measuring = partial(_on_topics, cluster, engine, workload, rows, repeats)
            yield _attempt(TOPICS, workload, engine, rows, measuring)


def _on_topics(
    cluster: Cluster, engine: Engine, workload: Workload, rows: int, repeats: int
) -> Figures:
    if engine.name == "streamjoin":
        files.warm_up(engine, workload)
    return medians([topics.run(cluster, engine, workload, rows) for _ in range(repeats)])


def _attempt(
    medium: str, workload: Workload, engine: Engine, rows: int, measuring: Callable[[], Figures]
) -> Result:
    print(f"{workload.title} on {medium}, {engine.title}: ", end="", file=sys.stderr, flush=True)
    try:
        figures = measuring()
    except RunError as error:
        print(f"FAILED, {error}", file=sys.stderr)
        return Result(medium, workload, engine, rows, None, str(error).splitlines()[0])
    print(f"{figures.wall_seconds:.1f} s, {figures.rate:,.0f} rows/s", file=sys.stderr)
    return Result(medium, workload, engine, rows, figures)
