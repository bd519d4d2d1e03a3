"""Every kind of window with every aggregate: brute force cuts the windows, DuckDB aggregates."""

import itertools
import random
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import duckdb
import polars as pl
import pytest

import streamjoin as sj
from tests.driver import assert_same, drive, readings
from tests.support import T

MERGEABLE = {
    "n": (sj.count(), "count(*)"),
    "valued": (sj.count("v"), "count(v)"),
    "total": (sj.sum("v"), "sum(v)"),
    "mean": (sj.mean("v"), "avg(v)"),
    "low": (sj.min("v"), "min(v)"),
    "high": (sj.max("v"), "max(v)"),
    "first": (sj.first("v"), "first(v order by ts, n) filter (v is not null)"),
    "last": (sj.last("v"), "last(v order by ts, n) filter (v is not null)"),
    "var": (sj.var("v"), "var_samp(v)"),
    "std": (sj.std("v"), "stddev_samp(v)"),
    "rms": (
        sj.aggregate(lambda square: square**0.5, square=sj.mean(pl.col("v") ** 2)),
        "sqrt(avg(v * v))",
    ),
}
EVERY = MERGEABLE | {
    "median": (sj.median("v"), "median(v)"),
    "p90": (sj.percentile("v", 90), "quantile_cont(v, 0.9)"),
    "different": (sj.distinct("v"), "nullif(count(distinct v), 0)"),
}


def ours(aggregates):
    return {name: each for name, (each, _) in aggregates.items()}


def oracle(rows, cut, aggregates):
    """`cut` takes a key's rows in order, and gives each window's start, end and rows."""
    members = []
    ordered = sorted(rows, key=lambda row: (row["k"], row["ts"], row["n"]))
    for _, own in itertools.groupby(ordered, lambda row: row["k"]):
        for number, (start, end, inside) in enumerate(cut(list(own))):
            members += [
                row | {"w": number, "window_start": start, "window_end": end} for row in inside
            ]
    table = pl.DataFrame(members, schema_overrides={"v": pl.Float64}, infer_schema_length=None)
    selected = ", ".join(f'{sql} as "{name}"' for name, (_, sql) in aggregates.items())
    query = f"select k, window_start, window_end, {selected} from t group by w, 1, 2, 3"
    return duckdb.from_arrow(table.to_arrow()).query("t", query).pl().to_dicts()


def between(bounds):
    return lambda rows: [(a, b, [row for row in rows if a <= row["ts"] < b]) for a, b in bounds]


def timed(size, slide):
    first = (T - size * 1_000) // (slide * 1_000)
    return between(
        [(n * slide * 1_000, (n * slide + size) * 1_000) for n in range(first, first + 200)]
    )


def trailing(span):
    def cut(rows):
        for i, row in enumerate(rows):
            start = row["ts"] - span * 1_000 if span else rows[0]["ts"]
            yield start, row["ts"], [r for r in rows[: i + 1] if not span or r["ts"] > start]

    return cut


def tuples(size, slide):
    def cut(rows):
        for end in range(slide, len(rows) + slide, slide):
            inside = rows[max(end - size, 0) : end]
            yield inside[0]["ts"], inside[-1]["ts"], inside

    return cut


def running(slide):
    def cut(rows):
        for start in sorted({row["ts"] // slide * slide for row in rows}):
            yield (
                rows[0]["ts"] // slide * slide,
                start + slide,
                [r for r in rows if r["ts"] < start + slide],
            )

    return cut


def apart(gap, cut):
    """The same windows, begun anew after each silence longer than the gap."""

    def split(rows):
        breaks = [i for i in range(1, len(rows)) if rows[i]["ts"] - rows[i - 1]["ts"] > gap * 1_000]
        for a, b in itertools.pairwise([0, *breaks, len(rows)]):
            yield from cut(rows[a:b])

    return split


WINDOWS = {
    "non-overlapped": ({"window": "10s"}, timed(10, 10)),
    "overlapped": ({"window": "20s", "slide": "5s"}, timed(20, 5)),
    "slide does not divide": ({"window": "17s", "slide": "7s"}, timed(17, 7)),
    "long overlap": ({"window": "40s", "slide": "1s"}, timed(40, 1)),
    "each row": ({"window": "9s", "slide": "1row"}, trailing(9)),
    "tuples": ({"window": "4rows"}, tuples(4, 4)),
    "tuples overlapped": ({"window": "6rows", "slide": "4rows"}, tuples(6, 4)),
    "tuples each row": ({"window": "5rows", "slide": "1row"}, tuples(5, 1)),
    "tuples forgotten": (
        {"window": "5rows", "slide": "2rows", "forget": "4s"},
        apart(4, tuples(5, 2)),
    ),
    "sessions": ({"gap": "3s"}, apart(3, lambda rows: [(rows[0]["ts"], rows[-1]["ts"], rows)])),
    "running": ({"window": "all", "slide": "5s"}, running(5_000)),
    "running each row": ({"window": "all", "slide": "1row"}, trailing(None)),
    "running forgotten": (
        {"window": "all", "slide": "1row", "forget": "4s"},
        apart(4, trailing(None)),
    ),
}
SOURCE = sj.source("in", key="k", time="ts")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", WINDOWS)
def test_every_window_and_aggregate(kind, seed):
    options, cut = WINDOWS[kind]
    aggregates = MERGEABLE if options.get("window") == "all" else EVERY
    rows = readings(random.Random(seed), 12 + 15 * seed)
    job = sj.Job("j", {"out": SOURCE.reduce(**options, **ours(aggregates))})
    assert_same(drive(job, {"in": rows}, f"{kind} {seed}")["out"], oracle(rows, cut, aggregates))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", WINDOWS)
def test_a_result_feeds_another_window_and_is_never_late(kind, seed):
    options, cut = WINDOWS[kind]
    rows = readings(random.Random(seed), 40)
    inner = SOURCE.reduce(**options, n=sj.count())
    job = sj.Job("j", {"out": inner.key_by().reduce("15s", most=sj.max("n"), windows=sj.count())})
    groups = {}
    on_grid = options.get("slide", options.get("window", "rows"))[-4:].strip("0123456789") == "s"
    for row in oracle(rows, cut, {"n": MERGEABLE["n"]}):
        groups.setdefault((row["window_end"] - on_grid) // 15_000 * 15_000, []).append(row["n"])
    expected = [
        {"window_start": at, "window_end": at + 15_000, "most": max(ns), "windows": len(ns)}
        for at, ns in groups.items()
    ]
    assert_same(drive(job, {"in": rows}, f"{kind} {seed}")["out"], expected)


@pytest.mark.parametrize(
    "aggregates", [EVERY, {"different": EVERY["different"]}], ids=["every", "distinct"]
)
@pytest.mark.parametrize("seed", range(4))
def test_rollups_equal_reducing_the_rows(aggregates, seed):
    rows = readings(random.Random(seed), 70)
    fine = SOURCE.reduce("5s", **ours(aggregates))
    middle = fine.rollup("15s")
    actual = drive(
        sj.Job("j", {"5": fine, "15": middle, "30": middle.rollup("30s")}), {"in": rows}, seed
    )
    for level, results in actual.items():
        assert_same(results, oracle(rows, timed(int(level), int(level)), aggregates))


def _local(zone, days, hours=(0,)):
    moments = [
        datetime(2025, 11, 3) + timedelta(days=day, hours=hour) for day in days for hour in hours
    ]
    return [round(moment.replace(tzinfo=ZoneInfo(zone)).timestamp() * 1_000) for moment in moments]


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Santiago", "Australia/Lord_Howe"])
@pytest.mark.parametrize("window", ["1d", "1w", "1mo", "3d every 1d", "schedule"])
def test_calendar_windows(window, zone):
    options, days, reach = {"window": window}, range(500), 1
    if window == "1w":
        days = range(0, 500, 7)
    elif window == "1mo":
        days = [day for day in days if (datetime(2025, 11, 3) + timedelta(days=day)).day == 1]
    elif window == "3d every 1d":
        options, reach = {"window": "3d", "slide": "1d"}, 3
    edges = _local(zone, days)
    if window == "schedule":
        options = {"window": {"06:00": "6h", "18:00": "4h"}}
        edges = _local(zone, days, (2, 6, 12, 18, 22))
    rng = random.Random(window + zone)
    # Around the clock changes of March, April, September and October.
    rows = [
        row
        | {
            "ts": T
            + rng.choice([86, 92, 246, 275, 296]) * 86_400_000
            + rng.randrange(144) * 1_800_000
        }
        for row in readings(rng, 150, keys=1)
    ]
    job = sj.Job("j", {"out": SOURCE.reduce(**options, **ours(MERGEABLE))}, timezone=zone)
    expected = oracle(rows, between(list(zip(edges, edges[reach:], strict=False))), MERGEABLE)
    assert_same(drive(job, {"in": rows}, 7, restores=0.05)["out"], expected)


@pytest.mark.parametrize("seed", range(5))
def test_the_first_of_duplicates_is_kept(seed):
    rows = readings(random.Random(seed), 60, span=15)
    first = {(row["k"], row["ts"]): row for row in reversed(rows)}
    job = sj.Job("j", {"out": SOURCE.drop_duplicates()})
    assert_same(drive(job, {"in": rows}, seed)["out"], first.values())
