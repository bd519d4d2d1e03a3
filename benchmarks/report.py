"""Results as Markdown."""

import math
import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from itertools import starmap
from pathlib import Path

from benchmarks.latency import Latency
from benchmarks.results import Figures, Result, best
from benchmarks.timing import Usage
from benchmarks.workloads import Workload

SHORTEST_SECONDS = 20
_COLUMNS = ["Engine", "Rows an input", "Commits, s", "Wall s", "CPU s", "Peak MB"]
_COLUMNS += ["Whole process, rows/s", "Steady, rows/s", "Steady, rows/CPU-s"]


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(columns) - 1)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (columns, rule, *rows))


def short(number: float) -> str:
    """Three significant digits, as in 227k or 2.93M."""
    if math.isnan(number):
        return "–"
    number = float(f"{number:.3g}")
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if number >= size:
            return f"{number / size:g}{suffix}"
    return f"{number:g}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f}"


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {next(models, platform.machine())}, "
        f"{memory:.0f} GiB, Python {platform.python_version()}."
    )


def by_workload(results: Iterable[Result]) -> dict[str, list[Result]]:
    """Each engine's best result, under the title of its workload, traffic and medium."""
    groups: dict[str, dict[str, list[Result]]] = {}
    for result in results:
        groups.setdefault(result.title, {}).setdefault(result.engine.name, []).append(result)
    return {title: list(map(best, engines.values())) for title, engines in groups.items()}


def throughput(results: Iterable[Result]) -> str:
    sections = [
        "Rates count the rows of all inputs. A peer is shown at its best commit interval.\n"
        f"A run under {SHORTEST_SECONDS} s is starred, and needs more --rows.\n"
        "In brackets: streamjoin's rate as a multiple of that one.\n"
    ]
    for title, group in by_workload(results).items():
        ours = next((each.figures for each in group if each.engine.is_ours), None)
        sections.append(f"## {title}\n\n{table(_COLUMNS, (_row(each, ours) for each in group))}")
    return "\n".join(sections)


def _row(result: Result, ours: Figures | None) -> list[str]:
    commits = short(result.commit_seconds) if result.commit_seconds else ""
    start, figures = [result.engine.title, short(result.rows), commits], result.figures
    if figures is None:
        return [*start, "", "", "", f"failed: {result.failure}", "", ""]

    def rate(name: str) -> str:
        theirs = getattr(figures, name)
        ratio = getattr(ours, name) / theirs if ours and ours is not figures else math.nan
        return short(theirs) if math.isnan(ratio) else f"{short(theirs)} ({short(ratio)}×)"

    return [
        *start,
        f"{figures.wall_seconds:.1f}{'*' * (figures.wall_seconds < SHORTEST_SECONDS)}",
        f"{figures.cpu_seconds:.1f}",
        megabytes(figures.peak_bytes),
        *map(rate, ("rate", "steady_rate", "steady_rate_per_cpu")),
    ]


def costs(workload: Workload, rows: int, usages: Mapping[str, Usage]) -> str:
    ours = usages.get("streamjoin")

    def row(engine: str, usage: Usage) -> list[str]:
        wall, peak = f"{usage.wall_seconds:.2f}", megabytes(usage.peak_bytes)
        if ours and ours is not usage:
            wall += f" ({short(usage.wall_seconds / ours.wall_seconds)}×)"
            peak += f" ({short(usage.peak_bytes / ours.peak_bytes)}×)"
        return [engine, wall, f"{usage.cpu_seconds:.1f}", peak]

    return (
        f"{workload.title}, on files of {rows:,} rows. "
        "In brackets: as a multiple of streamjoin's.\n\n"
    ) + table(["Engine", "Wall s", "CPU s", "Peak MB"], starmap(row, usages.items()))


def latencies(rate: float, seconds: int, measured: Mapping[str, Latency]) -> str:
    rows = (
        [engine, *(f"{milliseconds:,.0f}" for milliseconds in astuple(latency))]
        for engine, latency in measured.items()
    )
    return (
        f"From a join's last row to its committed result, at {short(rate)} input rows a second "
        f"for {seconds} s.\n\n"
    ) + table(["Engine", "p50 ms", "p99 ms", "Producer's own delay, p99 ms"], rows)
