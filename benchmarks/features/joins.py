"""Which join algorithm wins where. The operator alone; every algorithm must find as many rows."""

import time
from functools import partial

import numpy as np
import polars as pl

import streamjoin as sj
from benchmarks.features import Rows
from benchmarks.features.operators import peak_megabytes, seconds_and_results
from benchmarks.inputs import START_MS, readings
from benchmarks.timing import RunError

HASHED = ["mjoin", "amjoin"]
TWO_WAY = ["symmetric-hash", "amjoin", "sort-merge", "nested-loop", "handshake"]


def _race(
    inputs: dict[str, pl.DataFrame], contenders: dict[str, dict], step: int, since: int = 0, **join
) -> dict[str, float]:
    """Input rows a CPU-second, for each contender."""
    key = "sensor" if "sensor" in inputs["a"] else None
    sources = [sj.source(name, key=key, time="ts") for name in inputs]
    rows = sum((frame["ts"] >= since).sum() for frame in inputs.values())
    runs = {
        name: seconds_and_results(sj.join(*sources, **join, **options), inputs, step, since)
        for name, options in contenders.items()
    }
    if len({results for _, results in runs.values()}) > 1:
        raise RunError(f"the algorithms disagree: {runs}")
    return {name: rows / seconds for name, (seconds, _) in runs.items()}


def _named(*algorithms: str) -> dict[str, dict]:
    return {name: {"algorithm": name} for name in ("auto", *algorithms)}


def _row(what: str, rates: dict[str, float]) -> tuple[str, str]:
    ranked = sorted((name for name in rates if name != "auto"), key=lambda name: -rates[name])
    told = ", ".join(f"{name} {rates[name] / 1e6:.3g}" for name in ranked)
    share = rates["auto"] / rates[ranked[0]]
    return what, f"{told} M rows a CPU-second; auto {share:.0%} of the best"


def _sparse(inputs: int, rows: int) -> dict[str, pl.DataFrame]:
    """Nine keys in ten are missing from one input, each from another."""
    frames = {}
    for number, name in enumerate("abcdefgh"[:inputs]):
        frame = readings(rows, number, keys=200_000, rows_per_second=20_000)
        sensor = pl.col("sensor").str.slice(1).cast(pl.Int64)
        frames[name] = frame.filter((sensor % 10 == 0) | (sensor // 10 % inputs != number))
    return frames


def _points(seed: int, seconds: int) -> pl.DataFrame:
    random, rows = np.random.default_rng(seed), 500 * seconds
    x, y = random.integers(1, 10_001, (2, rows))
    return pl.DataFrame({"ts": START_MS + np.arange(rows) * 2, "x": x, "y": y})


def run(scale: float = 1.0) -> Rows:
    def keyed(count: int, rows: int, **shape: int) -> dict[str, pl.DataFrame]:
        return {n: readings(int(rows * scale), i, **shape) for i, n in enumerate("abc"[:count])}

    found = [
        _row(
            "2 inputs, 10,000 keys, within 500 ms",
            _race(keyed(2, 300_000), _named(*TWO_WAY), 2_000, within="500ms"),
        ),
        _row(
            "2 inputs, 10 keys, within 2 ms",
            _race(keyed(2, 200_000, keys=10), _named(*TWO_WAY), 2_000, within="2ms"),
        ),
        _row("2 inputs, last 2", _race(keyed(2, 200_000), _named(*TWO_WAY), 2_000, last=2)),
        _row(
            "3 inputs, 10,000 keys, within 500 ms",
            _race(keyed(3, 1_000_000), _named(*HASHED), 2_000, within="500ms"),
        ),
    ]
    for count in (5, 8):
        rates = _race(_sparse(count, int(800_000 * scale)), _named(*HASHED), 1_000, within="10s")
        found.append(_row(f"{count} inputs, 90% of keys missing from one", rates))
        found.append(
            (f"AM-join against M-join, {count} inputs", f"{rates['amjoin'] / rates['mjoin']:.2f}×")
        )

    points = {name: _points(seed, 900 + max(int(20 * scale), 10)) for seed, name in enumerate("ab")}
    bands = {"within": "15m", "band": {"x": 10, "y": 10}}
    full = partial(seconds_and_results, inputs=points, step=10_000, timed_from=START_MS + 900_000)
    rates = _race(points, _named(*TWO_WAY[2:]), 10_000, START_MS + 900_000, **bands)
    a, b = (sj.source(name, time="ts") for name in points)
    one, two = (
        full(sj.join(a, b, **bands, algorithm="handshake", threads=n), clock=time.perf_counter)[0]
        for n in (1, 2)
    )
    found += [
        _row("bands ±10 on x and y, full 15-minute windows of 450,000 rows", rates),
        ("handshake on two threads against one, by wall time", f"{one / two:.2f}×"),
    ]

    peaks = []
    for rows in (int(1_000_000 * scale), int(10_000_000 * scale)):
        unique = readings(rows, 0).with_columns(sensor=pl.int_range(rows))
        peaks.append(peak_megabytes({"a": unique, "b": unique}, "join", "--within", "500ms"))
    told = f"{peaks[0]:.0f} MB, then {peaks[1]:.0f} MB"
    return [
        *found,
        ("peak memory with keys that never repeat, at ten times the rows", told),
    ]
