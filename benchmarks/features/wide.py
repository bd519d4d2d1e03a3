"""Every feature, on inputs of many shapes and two sizes, as a share of the headline join's rate.

Rates count rows in and out for each CPU-second, from JSON Lines to JSON Lines through the Python
API in a process that has started, unless a case says otherwise. DuckDB checks every run's values.
"""

import asyncio
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

import streamjoin as sj
from benchmarks.cluster import Cluster, new_broker
from benchmarks.features import Rows, answers
from benchmarks.features.cases import CASES, Case, Shape
from benchmarks.timing import RunError, measure
from streamjoin.cli.feeding import open_sink
from streamjoin.connectors.locations import Topic

ROWS = 1_000_000
# Of a case that spills: under a fifth of what its rows take in memory.
BUDGET_BYTES_A_ROW = 20


class Run(NamedTuple):
    cpu_seconds: float
    # In and out.
    rows: int


class Runner:
    """Makes each input once, and starts a broker if a case needs one."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._frames: dict[tuple[Shape, int, str], pl.DataFrame] = {}
        self._places: dict[tuple[int, int], Path | Topic] = {}

    @cached_property
    def _cluster(self) -> Cluster:
        return Cluster(self._stack.enter_context(new_broker(shares_partitions=False)).address)

    def _frame(self, shape: Shape, rows: int, name: str) -> pl.DataFrame:
        if (shape, rows, name) not in self._frames:
            self._frames[shape, rows, name] = shape(rows, "abc".index(name))
        return self._frames[shape, rows, name]

    def _place(self, rows: pl.DataFrame, way: str) -> pl.DataFrame | Path | Topic:
        if way == "DataFrames":
            return rows
        partitions = {"Kafka": 2, "Kafka, 200 partitions": 200}.get(way, 0)
        if (known := (id(rows), partitions)) not in self._places:
            name = f"in-{len(self._places)}"
            if partitions:
                self._places[known] = topic = Topic(self._cluster.address, name)
                asyncio.run(_load(topic, partitions, rows))
            else:
                self._places[known] = path = self._folder / f"{name}.jsonl"
                rows.write_ndjson(path)
        return self._places[known]

    def run(self, case: Case, rows: int, *, checked: bool = True) -> Run:
        frames = {name: self._frame(case.shape, rows, name) for name in _inputs(case)}
        inputs = {name: self._place(frame, case.way) for name, frame in frames.items()}
        outputs = [self._folder / "out.jsonl"]
        if not isinstance(case.job, sj.Stream):
            arguments = [each.format(**inputs) for each in case.job]
            usage = measure([sys.executable, "-m", "streamjoin", *arguments, "-o", *outputs])
            count = sum(map(len, frames.values())) + outputs[0].read_bytes().count(b"\n")
            run = Run(usage.cpu_seconds, count)
        elif case.way.startswith("Kafka"):
            topic = Topic(self._cluster.address, self._cluster.new_output())
            run = _timed(case.job, inputs, topic, until_end=True)
            outputs = list(self._saved(topic.name)) if checked else []
        else:
            budget = rows * BUDGET_BYTES_A_ROW if case.way == "spilled" else None
            run = _timed(case.job, inputs, outputs[0], max_state=budget)
        if checked:
            answers.check(frames, case.query, outputs)
        return run

    def _saved(self, topic: str) -> Iterator[Path]:
        for name in filter(self._cluster.has, (topic, f"{topic}.retractions")):
            path = self._folder / f"out{Path(name).suffix}.jsonl"
            path.write_bytes(b"\n".join(self._cluster.values(name)))
            yield path


@contextmanager
def runner() -> Iterator[Runner]:
    with ExitStack() as stack:
        yield Runner(stack)


def _inputs(case: Case) -> list[str]:
    if isinstance(case.job, sj.Stream):
        nodes = sj.Job("inputs", {"out": case.job}).plan.names
        return sorted({node.source.name for node in nodes if node.source})
    return [name for name in "ab" if any(f"{{{name}}}" in each for each in case.job)]


async def _load(topic: Topic, partitions: int, rows: pl.DataFrame) -> None:
    async with open_sink(topic, partitions) as sink:
        for some in rows.iter_slices(50_000):
            await sink.write(sink.encode(some, some["sensor"]).content)


def _timed(stream: sj.Stream, inputs: Mapping[str, Any], output: object, **options: Any) -> Run:
    job = sj.Job(f"wide-{time.time_ns()}", {"out": stream})
    began = time.process_time()
    counts = job.run(inputs=inputs, outputs={"out": output}, **options)
    seconds = time.process_time() - began
    if counts.rejects.total():
        raise RunError(f"rows were rejected: {counts.rejects}")
    return Run(seconds, counts.rows_in.total() + counts.rows_out.total())


def measured(runs: Runner, case: Case, rows: int) -> tuple[float, str]:
    """Its rate, and how many times as long it takes as on a tenth of the rows."""
    on_topics = case.way.startswith("Kafka")
    rows //= 2 if on_topics else 1
    # This run also loads the kernels.
    small, large = runs.run(case, rows // 10), runs.run(case, rows)
    rate = large.rows / large.cpu_seconds
    if on_topics:
        # The smaller input is one fetch, in which no row is late, and mostly the job's start.
        return rate, ""
    small = min(small, runs.run(case, rows // 10, checked=False))
    return rate, f"; ten times the rows take {large.cpu_seconds / small.cpu_seconds:.1f}×"


def run(scale: float = 1.0) -> Rows:
    rows, found = int(ROWS * scale), {}
    with runner() as runs:
        # Unlike any other, the first run would pay for the memory that the others reuse.
        runs.run(CASES["join"], rows, checked=False)
        for name, case in CASES.items():
            try:
                found[name] = measured(runs, case, rows)
            except RunError as error:
                raise RunError(f"{name}: {error}") from None
    return [
        (name, f"{rate / 1e6:.2f} M rows a CPU-second, {rate / found['join'][0]:.0%}{growth}")
        for name, (rate, growth) in sorted(found.items(), key=lambda each: -each[1][0])
    ]
