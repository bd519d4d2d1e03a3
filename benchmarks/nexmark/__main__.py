"""`python -m benchmarks.nexmark [--events N] [QUERY...]` prints a table of steady rates."""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import click
import psutil

from benchmarks.environments import JOBS, python_of
from benchmarks.nexmark.events import folder_of
from benchmarks.nexmark.queries import DECLARATIONS, QUERIES, UPDATING, check
from benchmarks.timing import RunError

ENGINES = ("streamjoin", "flink")
WARM_UP_EVENTS, STARTUP_EVENTS = 100_000, 1_000


class Seconds(NamedTuple):
    wall: float
    cpu: float


class Engine:
    """One process for all queries, so that it starts and warms up once."""

    def __init__(self, name: str, process: subprocess.Popen, scratch: Path) -> None:
        self._name, self._process, self._scratch = name, process, scratch

    def _now(self) -> Seconds:
        leader = psutil.Process(self._process.pid)
        used = (each.cpu_times() for each in (leader, *leader.children(recursive=True)))
        return Seconds(time.perf_counter(), sum(each.user + each.system for each in used))

    def _load(self, inputs: Path) -> None:
        """Each engine has files of its own, which the other's run may have pushed out of memory."""
        pattern, buffer = "*.parts/*" if self._name == "flink" else "*.jsonl", bytearray(1 << 20)
        for path in inputs.glob(pattern):
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    def run(self, query: str, events: int, *, timed: bool) -> Seconds:
        """Flink writes an updating query's changes only when it is not timed."""
        inputs, changes = folder_of(events), self._name == "flink" and query in UPDATING
        form = ("" if timed else "debezium-json") if changes else "json"
        with tempfile.TemporaryDirectory(dir=self._scratch) as output:
            request = {"declarations": DECLARATIONS, "query": QUERIES[query], "inputs": str(inputs)}
            request |= {"output": output, "form": form, "updates": query in UPDATING}
            self._load(inputs)
            start = self._now()
            print(json.dumps(request), file=self._process.stdin, flush=True)
            if "done\n" not in iter(self._process.stdout.readline, ""):
                log = (self._scratch / "log").read_text(errors="replace")
                raise RunError(f"{self._name} failed on {query}\n{log[-6000:]}")
            end = self._now()
            if form and events > STARTUP_EVENTS:
                check(query, inputs, Path(output), changes=changes)
        return Seconds(end.wall - start.wall, end.cpu - start.cpu)

    def rates(self, query: str, events: int) -> Seconds:
        """Events a second and a CPU-second, without the time that a job of next to none takes."""
        self.run(query, min(WARM_UP_EVENTS, events), timed=False)
        fixed, whole = (self.run(query, each, timed=True) for each in (STARTUP_EVENTS, events))
        spent = (long - short for long, short in zip(whole, fixed, strict=True))
        # Any less would be noise.
        return Seconds(*((events - STARTUP_EVENTS) / s if s > 0.05 else math.nan for s in spent))


@contextmanager
def started(name: str) -> Iterator[Engine]:
    command = [python_of(name) if name == "flink" else sys.executable, JOBS / f"nexmark_{name}.py"]
    # Our default is half the free memory, which would depend on how much the idle JVM holds.
    half = str(psutil.virtual_memory().total // 2 >> 20)
    memory = {"FLINK_HEAP_MB": half, "MAX_STATE_MB": half}
    with (
        tempfile.TemporaryDirectory(prefix="streamjoin-nexmark-") as scratch,
        Path(scratch, "log").open("w") as log,
    ):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(
            command, cwd=scratch, env=memory | os.environ, text=True, process_group=0, **pipes
        ) as process:
            try:
                yield Engine(name, process, Path(scratch))
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _line(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


@click.command()
@click.argument("queries", nargs=-1, type=click.Choice(list(QUERIES)), metavar="[QUERY...]")
@click.option("--events", type=click.IntRange(10_000), default=10_000_000, show_default=True)
@click.option("--engine", "engines", type=click.Choice(ENGINES), multiple=True, default=ENGINES)
def main(queries: tuple[str, ...], events: int, engines: tuple[str, ...]) -> None:
    """Nexmark from JSON files to JSON files, in thousands of events a second and a CPU-second."""
    titles = [f"{name}{unit}" for unit in (", a second", ", a CPU-second") for name in engines]
    titles += ["ratio", "ratio by CPU"] * (len(engines) == 2)
    _line("query", *titles)
    _line("---", *["--:"] * len(titles))
    table: list[list[float]] = []
    running: dict[str, Engine] = {}
    failed: list[str] = []

    def cells(row: list[float]) -> list[str]:
        rates, ratios = row[: 2 * len(engines)], row[2 * len(engines) :]
        return [*(f"{each / 1e3:,.0f}" for each in rates), *(f"{each:.1f}×" for each in ratios)]

    def rates(name: str, query: str) -> Seconds:
        """An engine that fails is started anew, so that the other queries still count."""
        if name not in running:
            running[name] = stacks[name].enter_context(started(name))
        try:
            return running[name].rates(query, events)
        except RunError as error:
            print(error, file=sys.stderr, flush=True)
            failed.append(f"{name} on {query}")
            del running[name]
            stacks[name].close()
            return Seconds(math.nan, math.nan)

    with ExitStack() as stack:
        stacks = {name: stack.enter_context(ExitStack()) for name in engines}
        for query in queries or QUERIES:
            walls, cpus = zip(*(rates(name, query) for name in engines), strict=True)
            ratios = [each[0] / each[1] for each in (walls, cpus) if len(each) == 2]
            table.append([*walls, *cpus, *ratios])
            _line(query, *cells(table[-1]))
    table = [row for row in table if not any(map(math.isnan, row))] or table
    _line("geometric mean", *cells([geometric_mean(each) for each in zip(*table, strict=True)]))
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
