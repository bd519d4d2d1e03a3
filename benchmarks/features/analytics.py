"""What a correlation costs beside a mean, and what scoring in a stream adds to scikit-learn."""

import runpy
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal

import streamjoin as sj
from benchmarks.features import Rows
from benchmarks.inputs import readings
from benchmarks.timing import RunError

REPEATS = 3
SOURCE = sj.source("readings", key="sensor", time="ts")


def run(scale: float = 1.0) -> Rows:
    with tempfile.TemporaryDirectory(prefix="streamjoin-benchmark-") as scratch:
        return [
            *_correlation(Path(scratch), int(4_000_000 * scale)),
            *_scoring(Path(scratch), int(500_000 * scale)),
            *_apply(Path(scratch), int(500_000 * scale)),
        ]


def _seconds(work: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Median CPU times, taken in turns after a round that warms up.

    All run in this process, since starting one would bring every ratio closer to 1.
    """
    taken: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(1 + REPEATS):
        for name, each in work.items():
            started = time.process_time()
            each()
            taken[name].append(time.process_time() - started)
    return {name: statistics.median(times[1:]) for name, times in taken.items()}


def _on_files(job: sj.Job, given: Path, written: Path) -> Callable[[], object]:
    outputs = dict.fromkeys(job.outputs, written)
    return partial(job.run, inputs={"readings": given}, outputs=outputs)


def _check(path: Path, rows: pl.DataFrame, result: pl.Expr) -> None:
    """Against Polars' own grouping into minutes."""
    place = ["sensor", "window_start"]
    minutes = rows.group_by("sensor", window_start=pl.col("ts") // 60_000 * 60_000)
    expected = minutes.agg(result=result.fill_nan(None)).sort(place)
    actual = pl.read_ndjson(path, schema=expected.schema).sort(place)
    assert_frame_equal(actual, expected, rel_tol=1e-9, abs_tol=1e-9)


def _correlation(folder: Path, count: int) -> Rows:
    rows = readings(count, 0)
    rows = rows.with_columns(other=(pl.col("value") + readings(count, 1)["value"]).round(2))
    rows.write_ndjson(given := folder / "pairs.jsonl")
    aggregates = {"mean": sj.mean("value"), "corr": sj.corr("value", "other")}
    jobs = {n: sj.Job(n, {n: SOURCE.reduce("1m", result=each)}) for n, each in aggregates.items()}
    seconds = _seconds({n: _on_files(job, given, folder / f"{n}.jsonl") for n, job in jobs.items()})
    _check(folder / "mean.jsonl", rows, pl.col("value").mean())
    _check(folder / "corr.jsonl", rows, pl.corr("value", "other"))
    share = seconds["mean"] / seconds["corr"]
    return [
        ("1-minute correlation, JSON Lines", f"{count / seconds['corr']:,.0f} rows a CPU-second"),
        ("that rate against a mean's, on the same file", f"{share:.0%}"),
    ]


def _rooms(features: list[str], count: int, seed: int) -> pl.DataFrame:
    """Readings in the ranges of the occupancy data, with a little noise in their label.

    The noise sets the size of the trees, which should be that of those fitted to the real data.
    """
    random = np.random.default_rng(seed)
    occupied = random.random(count) < 0.35
    usual, rise = np.array([[20.8, 24, 20, 550, 0.0037], [1.6, 3, 470, 460, 0.0009]])
    values = usual + rise * (occupied[:, None] + random.normal(0, 0.3, (count, len(features))))
    label = (occupied ^ (random.random(count) < 0.004)).astype(np.int64)
    return pl.DataFrame(values.round(4), features).with_columns(Occupancy=label)


def _scoring(folder: Path, count: int) -> Rows:
    recipe = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "scoring.py"))
    model = recipe["fit"](_rooms(recipe["FEATURES"], 2_665, 0))
    rows = _rooms(recipe["FEATURES"], count, 1).drop("Occupancy")
    rows.write_ndjson(given := folder / "rooms.jsonl")
    matrix, written = rows.to_numpy(), folder / "scored.jsonl"
    job = recipe["make_job"](model)

    def script() -> None:
        read = pl.read_ndjson(given)
        read.with_columns(occupied=model.predict(read.to_numpy())).write_ndjson(folder / "whole")

    seconds = _seconds(
        {
            "files": _on_files(job, given, written),
            "frames": lambda: job.collect(readings=rows),
            "predict": lambda: model.predict(matrix),
            "script": script,
        }
    )
    predicted = model.predict(matrix)
    for scored in (pl.read_ndjson(written), job.collect(readings=rows)["scored"]):
        if not np.array_equal(scored["occupied"], predicted):
            raise RunError("the scoring recipe does not predict what its model does")

    def ratio(ours: str, theirs: str) -> str:
        return f"{seconds[ours] / seconds[theirs]:.2f}×"

    return [
        ("random-forest scoring, JSON Lines", f"{count / seconds['files']:,.0f} rows a CPU-second"),
        ("that time against one `predict` on an array", ratio("files", "predict")),
        ("the same, from and to a DataFrame", ratio("frames", "predict")),
        ("JSON Lines, against Polars with one `predict`", ratio("files", "script")),
    ]


def _apply(folder: Path, count: int) -> Rows:
    rows = readings(count, 0)
    rows.write_ndjson(given := folder / "readings.jsonl")
    highest = SOURCE.apply(lambda window: {"result": window["value"].max()}, "1m")
    written = folder / "highest.jsonl"
    seconds = _seconds({"apply": _on_files(sj.Job("apply", {"out": highest}), given, written)})
    _check(written, rows, pl.col("value").max())
    windows = len(pl.read_ndjson(written))
    return [
        (
            "apply, with a one-line function",
            f"{windows / seconds['apply']:,.0f} windows a CPU-second",
        )
    ]
