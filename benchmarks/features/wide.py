"""Every feature, on inputs of many shapes, as a share of the headline join's rate.

Rates count rows in and out, from JSON Lines to JSON Lines unless said, through the Python API in a
process that has started. The command line is the same plus its start-up. A run must account for
every row and reject none; the tests check the values.
"""

import asyncio
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import streamjoin as sj
from benchmarks.features import Rows
from benchmarks.inputs import START_MS, readings
from benchmarks.timing import RunError
from streamjoin.cli.feeding import open_sink
from streamjoin.connectors.locations import Topic
from tools.broker import Broker

A, B, C = (sj.source(name, key="sensor", time="ts") for name in "abc")
V = pl.col("value")
USUAL = {"n": sj.count(), "mean": sj.mean("value"), "min": sj.min("value"), "max": sj.max("value")}
JOIN, WINDOW = sj.join(A, B, within="500ms"), A.reduce("60s", slide="10s", **USUAL)
ARRAYS = A.key_by(array=pl.col("sensor").str.slice(0, 4))
FUSE = partial(sj.fuse, ARRAYS, sensor="sensor", value="value", window="10s")

Shape = Callable[[int, int], pl.DataFrame]


def _jittered(rows: int, seed: int, by: int) -> pl.DataFrame:
    return readings(rows, seed)[
        np.argsort(np.arange(rows) + np.random.default_rng(seed).integers(by, size=rows))
    ]


SHAPES: dict[str, Shape] = {
    "": readings,
    "10 keys": partial(readings, keys=10, rows_per_second=10),
    "5 million keys": partial(readings, keys=5_000_000),
    "one hot key": lambda rows, seed: readings(rows, seed, rows_per_second=2).with_columns(
        sensor=pl.when(V > 15).then(pl.lit("hot")).otherwise("sensor")
    ),
    "80-byte keys": lambda rows, seed: readings(rows, seed).with_columns(
        pl.col("sensor").str.pad_start(80, "k")
    ),
    "50 columns": lambda rows, seed: readings(rows // 5, seed).with_columns(
        **{f"c{n}": V for n in range(47)}
    ),
    "a minute's disorder": partial(_jittered, by=600_000),
    "shuffled": partial(_jittered, by=10**9),
}

FEATURES = {
    "left join": sj.join(A, B, within="500ms", how="left"),
    "full three-way join": sj.join(A, B, C, within="500ms", how="full"),
    "join in steps": sj.join(A, B, within="1s", slide="500ms"),
    "join, composite key": sj.join(
        *(each.key_by("sensor", "value") for each in (A, B)), within="10s"
    ),
    "join of an hour, with a band": sj.join(A, B, within="1h", band={"value": 0.1}),
    "join with where": sj.join(A, B, within="500ms", where=pl.col("a_value") > pl.col("b_value")),
    "band join without a key": sj.join(
        A.key_by(), B.key_by(), within="100ms", band={"value": 0.01}
    ),
    "tuple join": sj.join(A, B, last=2),
    "left as-of join": sj.join(A, B, asof=True, how="left"),
    "bounded join": sj.join(*(each.key_by("sensor", "ts") for each in (A, B))),
    "table": sj.join(A.key_by("sensor", "ts"), sj.table("b", key=["sensor", "ts"]), how="left"),
    "join feeding a window": JOIN.reduce("60s", slide="10s", mean=sj.mean("a_value")),
    "windows of an hour": A.reduce("1h", **USUAL),
    "calendar days": A.reduce("1d", **USUAL),
    "rollup": A.reduce("10s", **USUAL).rollup("1m"),
    "filled windows": A.reduce("1s", fill="linear", **USUAL),
    "a result for each row": A.reduce("1m", slide="1row", **USUAL),
    "tuple windows": A.reduce("100rows", slide="10rows", **USUAL),
    "sessions": A.reduce(gap="2s", **USUAL),
    "running aggregates": A.reduce("all", slide="10s", **USUAL),
    "first, last and std": A.reduce(
        "10s", a=sj.first("value"), b=sj.last("value"), c=sj.std("value")
    ),
    "overlapped medians": A.reduce("60s", slide="10s", median=sj.median("value")),
    "a median for each row": A.reduce("20rows", slide="1row", median=sj.median("value")),
    "distinct": A.reduce("1m", n=sj.distinct("value")),
    "time-weighted mean": A.reduce("1m", mean=sj.time_weighted_mean("value")),
    "correlation": A.reduce("1m", r=sj.corr("ts", "value")),
    "drop_duplicates": A.drop_duplicates(),
    "reduce-merge": FUSE(order="reduce-merge"),
    "merge-reduce, aligned": FUSE(order="merge-reduce", align="1s", merge="median"),
    "filter": A.filter(V > 20),
    "with_columns": A.with_columns(kelvin=V + 273.15, name=pl.col("sensor").str.to_uppercase()),
    "map_batches": A.map_batches(lambda rows: rows.with_columns(twice=V * 2)),
    "map_rows (Python for each row)": A.map_rows(lambda row: row),
}


def _timed(stream: sj.Stream, inputs: dict, output: object, **options: object) -> tuple[float, int]:
    """Seconds, and rows in and out."""
    job = sj.Job(f"wide-{time.time_ns()}", {"out": stream})
    used = {name: place for name, place in inputs.items() if f": {name}, key" in sj.explain(job)}
    began = time.perf_counter()
    counts = job.run(inputs=used, outputs={"out": output}, **options)
    if counts.rejects.total() or not counts.rows_out.total():
        raise RunError(f"{counts}")
    return time.perf_counter() - began, counts.rows_in.total() + counts.rows_out.total()


def _files(folder: Path, shape: Shape, rows: int) -> dict[str, Path]:
    paths = {name: folder / f"{name}-{rows}.jsonl" for name in "abc"}
    for seed, path in enumerate(paths.values()):
        shape(rows, seed).write_ndjson(path)
    return paths


def _on_files(folder: Path, rows: int) -> Iterator[tuple[str, float, float | None]]:
    """Each case's rate, and how many times as long ten times the input takes."""
    out = folder / "out.jsonl"
    for name, shape in SHAPES.items():
        small, large = _files(folder, shape, rows // 10), _files(folder, shape, rows)
        cases = (
            {f"join, {name}": JOIN, f"window, {name}": WINDOW}
            if name
            else {"join": JOIN, "window": WINDOW} | FEATURES
        )
        for case, stream in cases.items():
            short, few = min(_timed(stream, small, out) for _ in range(2))
            seconds, count = _timed(stream, large, out)
            yield case, count / seconds, 10 * (seconds / count) / (short / few)
    frames = {name: readings(rows, seed) for seed, name in enumerate("ab")}
    for case, stream in {"join": JOIN, "window": WINDOW}.items():
        used = frames if case == "join" else {"a": frames["a"]}
        began = time.perf_counter()
        results = sj.Job("frames", {"out": stream}).collect(**used)["out"]
        yield (
            f"{case}, DataFrames",
            (rows * len(used) + len(results)) / (time.perf_counter() - began),
            None,
        )


def _on_kafka(rows: int) -> Iterator[tuple[str, float, None]]:
    async def load(topic: Topic, partitions: int, frame: pl.DataFrame) -> None:
        async with open_sink(topic, partitions) as sink:
            for some in frame.iter_slices(50_000):
                await sink.write(sink.encode(some, some["sensor"]).content)

    with Broker() as broker:
        for partitions in (2, 200):
            topics = {name: Topic(broker.address, f"{name}{partitions}") for name in "ab"}
            for seed, topic in enumerate(topics.values()):
                asyncio.run(load(topic, partitions, readings(2 * rows, seed)))
            for case, stream in {"join": JOIN, "window": WINDOW}.items():
                out = Topic(broker.address, f"{case}{partitions}")
                seconds, count = min(_timed(stream, topics, out, until_end=True) for _ in range(2))
                yield f"{case}, Kafka, {partitions} partitions", count / seconds, None


async def _in_memory(size: int, sends: int) -> float:
    """The median seconds from sending a batch until its joined rows are committed."""
    took = []
    async with sj.in_memory(sj.Job("small", {"out": JOIN})) as topics:
        for turn in range(sends):
            rows = pl.select(sensor=pl.int_range(size), ts=START_MS + turn * 1_000, value=1.5)
            await topics.send("a", rows)
            began = time.perf_counter()
            await topics.send("b", rows)
            took.append(time.perf_counter() - began)
        if topics.worker.context.stats.counts.rows_out.total() != size * sends:
            raise RunError("wrong output in memory")
    return statistics.median(took)


def run(scale: float = 1.0) -> Rows:
    rows = int(1_000_000 * scale)
    with tempfile.TemporaryDirectory() as folder:
        measured = [*_on_files(Path(folder), rows), *_on_kafka(rows)]
    measured.append(("join, in-memory topics", 200_000 / asyncio.run(_in_memory(100_000, 9)), None))
    headline, found = measured[0][1], []
    for case, rate, growth in sorted(measured, key=lambda each: -each[1]):
        scaling = f"; ten times the rows take {growth:.1f}×" if growth else ""
        found.append((case, f"{rate / 1e6:.2f} M rows/s, {rate / headline:.0%}{scaling}"))
    for size in (1, 100):
        found.append(
            (
                f"a batch of {size} through a join, in memory",
                f"{asyncio.run(_in_memory(size, 200)) * 1e3:.1f} ms",
            )
        )
    return found
