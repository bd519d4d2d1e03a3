"""What overlap, window length, keys and the length of the input cost a `reduce`."""

import polars as pl

import streamjoin as sj
from benchmarks.features import Rows
from benchmarks.features.operators import peak_megabytes, seconds_and_results
from benchmarks.inputs import START_MS, readings
from benchmarks.timing import RunError

SOURCE = sj.source("a", key="sensor", time="ts")
AGGREGATES = {
    "n": sj.count(),
    "mean": sj.mean("value"),
    "min": sj.min("value"),
    "max": sj.max("value"),
}
AGG = ["--agg", "count,mean:value,min:value,max:value"]


def _grid(keys: int, seconds: int, each_second: int) -> pl.DataFrame:
    """Every key has the same number of rows in every second."""
    row = pl.int_range(keys * seconds * each_second)
    return pl.select(
        sensor=pl.format("s{}", row % keys),
        ts=START_MS + row * 1_000 // (keys * each_second),
        value=row.hash() % 1_000 / 10,
    )


def _by_overlap(keys: int, seconds: int, each_second: int) -> list[tuple[float, int, int]]:
    frame, runs = _grid(keys, seconds, each_second), []
    for overlap in (1, 10, 100, 1_000):
        stream = SOURCE.reduce(f"{overlap}s", slide="1s", **AGGREGATES)
        took, results = seconds_and_results(
            stream, {"a": frame}, 50_000_000 // (keys * each_second)
        )
        if results != keys * (seconds + overlap - 1):
            raise RunError(f"{results:,} results at an overlap of {overlap}")
        runs.append((took * 1e9, len(frame), results))
    return runs


def _spread(costs: list[float]) -> str:
    return f"{', '.join(f'{each:.0f}' for each in costs)} ns: {max(costs) / costs[0]:.2f}×"


def run(scale: float = 1.0) -> Rows:
    seconds = int(10_000 * scale)
    per_row = [took / rows for took, rows, _ in _by_overlap(10, seconds, 50)]
    per_result = [took / results for took, _, results in _by_overlap(300, seconds, 1)]
    frame, trailing = readings(int(3_000_000 * scale), 0, keys=4), []
    for window in ("10rows", "100000rows"):
        took, results = seconds_and_results(
            SOURCE.reduce(window, slide="1row", **AGGREGATES), {"a": frame}, 5_000
        )
        trailing.append(took * 1e9 / results)

    keys = int(1_000_000 * scale)
    live = {"a": _grid(keys, 6, 1).with_columns(ts=START_MS + (pl.col("ts") - START_MS) * 10)}
    peak = peak_megabytes(live, "reduce", "--window", "60s", "--slide", "10s", *AGG)
    found = [
        ("cost of a row at overlaps of 1, 10, 100 and 1,000 (50 rows a result)", _spread(per_row)),
        ("cost of a result at those overlaps (a row for each)", _spread(per_result)),
        ("a result for each row, over 10 and 100,000 rows, with min and max", _spread(trailing)),
        (f"peak memory for {keys:,} live keys, 60 s every 10 s", f"{peak:.0f} MB"),
    ]
    for kind, window in {
        "time windows": ["--window", "60s", "--slide", "10s"],
        "sessions": ["--gap", "2s"],
    }.items():
        peaks = [
            peak_megabytes({"a": readings(int(rows * scale), 0)}, "reduce", *window, *AGG)
            for rows in (1_500_000, 15_000_000)
        ]
        found.append(
            (
                f"peak memory of {kind}, at ten times the rows",
                f"{peaks[0]:.0f} MB, then {peaks[1]:.0f} MB",
            )
        )
    return found
