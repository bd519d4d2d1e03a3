"""The benchmark's command line."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks import files, heap, latency, report
from benchmarks.chart import chart
from benchmarks.engines import ENGINES, FILES, TOPICS, Engine
from benchmarks.results import Result, medians
from benchmarks.throughput import Series
from benchmarks.timing import RunError
from benchmarks.traffic import FIELD, TIDY
from benchmarks.workloads import WORKLOADS, Workload
from tools.broker import CACHE
from tools.processes import UnavailableError

PARTS = ("prepare", "throughput", "startup", "memory", "latency")
TRAFFIC = {each.name: each for each in (FIELD, TIDY)}
# Of each input, in the parts where all engines get the same.
ROWS = 3_000_000


@click.command(context_settings={"show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("-w", "--workload", type=click.Choice(list(WORKLOADS)), multiple=True)
@click.option("-e", "--engine", type=click.Choice(list(ENGINES)), multiple=True)
@click.option("-m", "--medium", type=click.Choice([FILES, TOPICS]), multiple=True)
@click.option("-t", "--traffic", type=click.Choice(list(TRAFFIC)), multiple=True)
@click.option(
    "--commit-seconds",
    type=click.FloatRange(0.01, 60),
    multiple=True,
    default=(0.1, 1, 10),
    help="For throughput, peers run at each, and the best is shown.",
)
@click.option("--rows", type=click.IntRange(10_000), help="Of each input. [default: by engine]")
@click.option("--repeats", type=click.IntRange(1), default=3, help="Runs for each median.")
@click.option("--rate", default=50_000.0, help="For latency, input rows a second.")
@click.option("--seconds", default=60, help="The length of a latency run.")
@click.option("--out", type=click.Path(path_type=Path), default=CACHE / "results")
def main(
    parts: Sequence[str],
    workload: Sequence[str],
    engine: Sequence[str],
    medium: Sequence[str],
    traffic: Sequence[str],
    commit_seconds: Sequence[float],
    rows: int | None,
    repeats: int,
    rate: float,
    seconds: int,
    out: Path,
) -> None:
    """Measure streamjoin and its peers, and check every run's output against DuckDB.

    `prepare` installs peers, makes inputs and DuckDB's answers, and compiles streamjoin's kernels.
    Each other part writes OUT/<part>.md. Parts, workloads, engines, media and traffic may be
    repeated, and default to all. Field traffic is for throughput on topics. Latency uses the
    two-way join; start-up and memory, the first workload.

    \b
    python -m benchmarks prepare throughput -t field -w join -e streamjoin -e flink
    """
    # So that engines and brokers are stopped however the benchmark ends.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    workloads = [WORKLOADS[name] for name in workload or WORKLOADS]
    engines = [ENGINES[name] for name in engine or ENGINES]
    series = [
        Series(each, place, TRAFFIC[name], workloads, rows)
        for place in medium or (TOPICS, FILES)
        for name in traffic or TRAFFIC
        for each in engines
    ]
    out.mkdir(parents=True, exist_ok=True)
    failures = 0
    for part in parts or PARTS:
        try:
            if part == "prepare":
                for each in series:
                    each.prepare()
                continue
            if part == "throughput":
                results = _throughput(series, repeats, commit_seconds, out)
                failures += sum(result.figures is None for result in results)
                text = report.throughput(results)
            elif part == "startup":
                text = _startup(engines, workloads[0], repeats)
            elif part == "memory":
                text = _memory(engines, workloads[0], rows or ROWS, repeats)
            else:
                text = _latency(engines, rate, seconds, repeats)
        except (RunError, UnavailableError) as error:
            print(f"{part} failed: {error}", file=sys.stderr)
            failures += 1
            continue
        print(_save(out, part, repeats, text))
    sys.exit(1 if failures else 0)


def _save(out: Path, part: str, repeats: int, text: str) -> str:
    page = f"# {part.title()}\n\n{report.machine()} Runs for each median: {repeats}.\n\n{text}"
    (out / f"{part}.md").write_text(page)
    return page


def _throughput(
    series: list[Series], repeats: int, commit_seconds: Sequence[float], out: Path
) -> list[Result]:
    results: list[Result] = []
    for each in series:
        for result in each.results(repeats, commit_seconds):
            results.append(result)
            # Saved as it grows, since the whole takes hours.
            _save(out, "throughput", repeats, report.throughput(results))
            (out / "throughput.svg").write_text(chart(results))
    return results


def _startup(engines: list[Engine], workload: Workload, repeats: int) -> str:
    usages = {
        engine.title: files.startup(engine, workload, repeats)
        for engine in engines
        if FILES in engine.media
    }
    return report.costs(workload, files.STARTUP_ROWS, usages)


def _memory(engines: list[Engine], workload: Workload, rows: int, repeats: int) -> str:
    usages = {}
    if (ours := ENGINES["streamjoin"]) in engines:
        files.warm_up(ours, workload)
        usages[ours.title] = files.median_run(ours, workload, rows, repeats)
    if (flink := ENGINES["flink"]) in engines:
        for size, usage in heap.heaps_that_keep_speed(workload, rows, repeats):
            usages[f"{flink.title}, {size} MiB heap"] = usage
    note = f"Flink's heap shrinks until it fails or takes {heap.TOLERANCE:g} times as long.\n\n"
    return note + report.costs(workload, rows, usages)


def _latency(engines: list[Engine], rate: float, seconds: int, repeats: int) -> str:
    latencies = {}
    for engine in latency.contenders(engines):
        measured = medians([latency.run(engine, rate, seconds) for _ in range(repeats)])
        print(f"Latency, {engine.title}: p99 {measured.p99_ms:,.0f} ms", file=sys.stderr)
        latencies[engine.title] = measured
    return report.latencies(rate, seconds, latencies)


if __name__ == "__main__":
    main()
