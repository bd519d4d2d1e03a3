"""Each engine in turn on each workload. A failure is recorded, and the rest still run."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from benchmarks import backlog, files, topics
from benchmarks.checking import Case
from benchmarks.cluster import Cluster, with_backlog
from benchmarks.engines import FILES, TOPICS, Engine, Task
from benchmarks.inputs import INPUTS, input_folder
from benchmarks.results import Figures, Result, medians
from benchmarks.timing import RunError
from benchmarks.traffic import TIDY, Traffic
from benchmarks.workloads import Workload

# Enough for windows to close and late rows to correct them, so that all kernels are compiled.
WARM_UP_ROWS = 2_000_000


@dataclass(frozen=True)
class Series:
    """One engine's runs on one medium and traffic."""

    engine: Engine
    medium: str
    traffic: Traffic
    workloads: Sequence[Workload]
    # Of each input, in place of the engine's own number.
    rows: int | None

    def prepare(self) -> None:
        """Does beforehand all that is cached: installing, inputs, answers and our kernels."""
        for rows, workloads in self._by_rows().items():
            for workload in workloads:
                self.engine.command(Task(workload, self.medium, "", ""))
                if self.medium == FILES:
                    input_folder(rows, workload.inputs)
                else:
                    for name in workload.inputs:
                        backlog.logs(self.traffic, rows, INPUTS.index(name))
                Case(workload, self.traffic, rows, self.engine.is_ours).expected()
        if self.engine.is_ours and self.medium == TOPICS:
            list(replace(self, rows=min(self.rows or WARM_UP_ROWS, WARM_UP_ROWS)).results(1, ()))

    def results(self, repeats: int, commit_seconds: Sequence[float]) -> Iterator[Result]:
        """One for each workload and commit interval."""
        for rows, workloads in self._by_rows().items():
            planned = [
                Result(self.medium, self.traffic, each, self.engine, rows) for each in workloads
            ]
            if self.medium == FILES:
                for run in planned:
                    measuring = partial(files.throughput, self.engine, run.workload, rows, repeats)
                    yield _attempt(run, measuring)
                continue
            inputs = {name for workload in workloads for name in workload.inputs}
            with with_backlog(self.traffic, inputs, rows, self.engine.shares_partitions) as cluster:
                for run in planned:
                    for seconds in commit_seconds if self.engine.has_commit_interval else [None]:
                        timed = replace(run, commit_seconds=seconds)
                        yield _attempt(timed, partial(_on_topics, cluster, timed, repeats))

    def _by_rows(self) -> dict[int, list[Workload]]:
        groups: dict[int, list[Workload]] = {}
        if self.medium in self.engine.media and (self.medium == TOPICS or self.traffic is TIDY):
            for workload in self.workloads:
                if workload.name in self.engine.workloads:
                    rows = self.rows or self.engine.rows_for(workload, self.traffic)
                    groups.setdefault(rows, []).append(workload)
        return groups


def _on_topics(cluster: Cluster, run: Result, repeats: int) -> Figures:
    seconds = run.commit_seconds or Task.commit_seconds
    return medians(
        [topics.run(cluster, run.engine, run.workload, run.rows, seconds) for _ in range(repeats)]
    )


def _attempt(run: Result, measuring: Callable[[], Figures]) -> Result:
    commits = f", commits every {run.commit_seconds:g} s" if run.commit_seconds else ""
    print(f"{run.title}, {run.engine.title}{commits}: ", end="", file=sys.stderr, flush=True)
    try:
        figures = measuring()
    except RunError as error:
        print(f"FAILED, {error}", file=sys.stderr)
        return replace(run, failure=str(error).splitlines()[0])
    rates = f"{figures.rate:,.0f} rows/s, steady {figures.steady_rate:,.0f}"
    print(f"{figures.wall_seconds:.1f} s, {rates}", file=sys.stderr)
    return replace(run, figures=figures)
