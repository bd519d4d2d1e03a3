"""The benchmark's command line."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks import files, heap, latency, report, throughput
from benchmarks.chart import chart
from benchmarks.engines import ENGINES, FILES, TOPICS, Engine
from benchmarks.results import Result, medians
from benchmarks.timing import RunError
from benchmarks.workloads import WORKLOADS, Workload
from tools.broker import CACHE, UnavailableError

PARTS = ("throughput", "startup", "memory", "latency")


@click.command(context_settings={"show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("-w", "--workload", type=click.Choice(list(WORKLOADS)), multiple=True)
@click.option("-e", "--engine", type=click.Choice(list(ENGINES)), multiple=True)
@click.option("-m", "--medium", type=click.Choice([FILES, TOPICS]), multiple=True)
@click.option("--rows", type=click.IntRange(10_000), default=5_000_000, help="Of each input.")
@click.option("--repeats", type=click.IntRange(1), default=3, help="Runs for each median.")
@click.option("--rate", type=float, help="For latency, rows/s. [default: half the slower JVM's]")
@click.option("--seconds", default=60, help="The length of a latency run.")
@click.option("--out", type=click.Path(path_type=Path), default=CACHE / "results")
def main(
    parts: Sequence[str],
    workload: Sequence[str],
    engine: Sequence[str],
    medium: Sequence[str],
    rows: int,
    repeats: int,
    rate: float | None,
    seconds: int,
    out: Path,
) -> None:
    """Measure streamjoin and its peers, and check every run's output against DuckDB.

    Each part writes OUT/<part>.md. Parts, workloads, engines and media may be repeated, and
    default to all. Latency uses the two-way join; start-up and memory, the first workload.

    \b
    python -m benchmarks throughput -m files -w join -e streamjoin -e flink
    """
    # So that engines and brokers are stopped however the benchmark ends.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    workloads = [WORKLOADS[name] for name in workload or WORKLOADS]
    engines = [ENGINES[name] for name in engine or ENGINES]
    out.mkdir(parents=True, exist_ok=True)
    failures = 0
    for part in parts or PARTS:
        try:
            if part == "throughput":
                results = _throughput(medium, engines, workloads, rows, repeats, out)
                failures += sum(result.figures is None for result in results)
                text = report.throughput(results)
            elif part == "startup":
                text = _startup(engines, workloads[0], repeats)
            elif part == "memory":
                text = _memory(engines, workloads[0], rows, repeats)
            else:
                text = _latency(engines, rate, rows, seconds, repeats)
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
    media: Sequence[str],
    engines: list[Engine],
    workloads: list[Workload],
    rows: int,
    repeats: int,
    out: Path,
) -> list[Result]:
    results: list[Result] = []
    for medium in media or (FILES, TOPICS):
        for engine in engines:
            for result in throughput.results(medium, engine, workloads, rows, repeats):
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


def _latency(
    engines: list[Engine], rate: float | None, rows: int, seconds: int, repeats: int
) -> str:
    rate = rate or latency.half_of_slower_jvm_peer(rows)
    latencies = {}
    for engine in engines:
        if engine.name in ("streamjoin", "flink", "kafka-streams"):
            measured = medians([latency.run(engine, rate, seconds) for _ in range(repeats)])
            print(f"Latency, {engine.title}: p99 {measured.p99_ms:,.0f} ms", file=sys.stderr)
            latencies[engine.title] = measured
    return report.latencies(rate, seconds, latencies)


if __name__ == "__main__":
    main()
