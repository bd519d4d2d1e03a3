"""The cases of `wide`: a job, the query that must give the same rows, and its input's shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

import streamjoin as sj
from benchmarks.features import answers
from benchmarks.features.answers import as_of, by_row, filled, holding, joined, near, windows
from benchmarks.inputs import readings

# Given a number of rows and a seed.
Shape = Callable[[int, int], pl.DataFrame]
V = pl.col("value")
# Even the smaller input must be several times as long as the window, or it would hold less.
MINUTES = partial(readings, keys=200, rows_per_second=200)
HOURS = partial(readings, keys=1_000, rows_per_second=5)
MANY_KEYS = partial(readings, keys=5_000_000)


def _mixed(rows: int, seed: int) -> pl.DataFrame:
    """With a text, and a whole number that a float would round."""
    state = pl.when(V > 25).then(pl.lit("overheating")).when(V > 15).then(pl.lit("running"))
    whole = (V * 100).cast(pl.Int64) + 2**53
    return MINUTES(rows, seed).with_columns(state=state.otherwise(pl.lit("off")), whole=whole)


def _jittered(shape: Shape, by: int, rows: int, seed: int) -> pl.DataFrame:
    arrival = np.arange(rows) + np.random.default_rng(seed).integers(by, size=rows)
    return shape(rows, seed)[np.argsort(arrival)]


def _late(rows: int, seed: int) -> pl.DataFrame:
    """One device in a hundred is ten minutes behind."""
    frame = readings(rows, seed, keys=1_000, rows_per_second=100)
    arrival = pl.col("ts") + 600_000 * pl.col("sensor").str.ends_with("00")
    return frame.sort(arrival, maintain_order=True)


def _smoothed(rows: int, seed: int) -> pl.DataFrame:
    """DuckDB has no such mean, so Polars' goes with the rows."""
    smooth = V.ewm_mean_by("ts", half_life="60000i").over("sensor")
    return readings(rows, seed).with_columns(smooth=smooth)


SHAPES: dict[str, Shape] = {
    "10 keys": partial(readings, keys=10, rows_per_second=10),
    "5 million keys": MANY_KEYS,
    "one hot key": lambda rows, seed: readings(rows, seed, rows_per_second=2).with_columns(
        sensor=pl.when(V > 15).then(pl.lit("hot")).otherwise("sensor")
    ),
    "80-byte keys": lambda rows, seed: readings(rows, seed).with_columns(
        pl.col("sensor").str.pad_start(80, "k")
    ),
    "50 columns": lambda rows, seed: readings(rows // 5, seed).with_columns(
        **{f"c{n}": V for n in range(47)}
    ),
    "a minute's disorder": partial(_jittered, MINUTES, 60 * 200),
    "shuffled": partial(_jittered, readings, 10**9),
}


class Case(NamedTuple):
    # A stream, or the arguments of a command in which {a} and {b} are the inputs.
    job: sj.Stream | Sequence[str]
    query: str
    shape: Shape = readings
    # From files to a file, unless it says otherwise.
    way: Literal["", "DataFrames", "spilled", "Kafka", "Kafka, 200 partitions"] = ""


@dataclass
class Peaks:
    count: int = 0


def _peaks(rows: sj.Rows, state: Peaks) -> None:
    for row in rows:
        if row["value"] > 30:
            state.count += 1
            rows.emit(x=state.count)


def _sql(query: str, *names: str) -> sj.Stream:
    return sj.sql(query, **{name: sj.source(name, time="ts") for name in names or "a"})


A, B, C = (sj.source(name, key="sensor", time="ts") for name in "abc")
USUAL = {"count": sj.count()} | {
    f"value_{f.__name__}": f("value") for f in (sj.mean, sj.min, sj.max)
}
JOIN = Case(sj.join(A, B, within="500ms"), joined(near(ts=500)))
WINDOW = Case(A.reduce("60s", slide="10s", **USUAL), windows(60, slide=10))
LEFT_JOIN = Case(sj.join(A, B, within="500ms", how="left"), joined(near(ts=500), "LEFT"))
DAY_JOIN = Case(sj.join(A, B, within="1d"), joined(near()), MANY_KEYS)
DIFF = Case(A.select("ts", x=sj.diff("value")), by_row("value - lag(value) OVER w"))
VERSIONED = sj.join(A, sj.table("b", key="sensor", time="ts"))
VERSIONS = joined(answers.VERSIONS, columns="a.sensor, a.ts, a.value a_value, b.value b_value")
SAME_TIME = near("a.sensor = b.sensor AND a.ts = b.ts")
BY_TIME = "a.sensor, a.ts, a.value a_value, b.value b_value"

JOINS = {
    "left join": LEFT_JOIN,
    "full three-way join": Case(
        sj.join(A, B, C, within="500ms", how="full"), answers.THREE_WAY_FULL
    ),
    "join in steps": Case(
        sj.join(A, B, within="1s", slide="500ms"),
        joined(near("a.sensor = b.sensor AND abs(a.ts // 500 - b.ts // 500) < 2", ts=1_000)),
    ),
    "join, composite key": Case(
        sj.join(*(each.key_by("sensor", "value") for each in (A, B)), within="10s"),
        joined(
            near("a.sensor = b.sensor AND a.value = b.value", ts=10_000),
            columns="a.sensor, a.value, a.ts a_ts, b.ts b_ts",
        ),
        MINUTES,
    ),
    "join of an hour, with a band": Case(
        sj.join(A, B, within="1h", band={"value": 0.1}),
        joined(near("a.sensor = b.sensor AND abs(a.ts - b.ts) <= 3600000", value=0.1)),
        HOURS,
    ),
    "join with where": Case(
        sj.join(A, B, within="500ms", where=pl.col("a_value") > pl.col("b_value")),
        joined(near("a.sensor = b.sensor AND a.value > b.value", ts=500)),
    ),
    "band join without a key": Case(
        sj.join(A.key_by(), B.key_by(), within="100ms", band={"value": 0.01}),
        joined(near("true", ts=100, value=0.01), columns=answers.PAIR),
    ),
    "tuple join": Case(sj.join(A, B, last=2), joined(answers.LAST_TWO), MINUTES),
    "left as-of join": Case(sj.join(A, B, asof=True, how="left"), joined(as_of(), "LEFT")),
    "forward as-of join": Case(sj.join(A, B, asof="forward"), joined(as_of(forward=True))),
    "nearest as-of join": Case(sj.join(A, B, asof="nearest", within="2s"), joined(answers.NEAREST)),
    "bounded join": Case(
        sj.join(*(each.key_by("sensor", "ts") for each in (A, B))),
        joined(SAME_TIME, columns=BY_TIME),
    ),
    "table": Case(
        sj.join(A.key_by("sensor", "ts"), sj.table("b", key=["sensor", "ts"]), how="left"),
        joined(SAME_TIME, "LEFT", BY_TIME),
    ),
    "table that follows time": Case(VERSIONED, VERSIONS),
    "join feeding a window": Case(
        JOIN.job.reduce("60s", slide="10s", x=sj.mean("a_value")),
        windows(60, "avg(a_value) x", slide=10, rows=f"({JOIN.query})"),
    ),
}

SITES = A.key_by(site=pl.col("sensor").str.slice(0, 4))
FUSE = partial(sj.fuse, SITES, sensor="sensor", value="value", window="10s")
MEANS = "(SELECT sensor[:4] site, ts // {0} * {0} ts, avg(value) x FROM a GROUP BY sensor, 2)"
TRAILING = f"(PARTITION BY sensor ORDER BY place RANGE {59_999 * answers.TICK} + i PRECEDING)"
TYPED = sj.source(
    "a", key="sensor", time="ts", columns={"value": float, "state": str, "whole": int}
)
EXACT = {"x": sj.sum("whole"), "y": sj.max("whole")}
WINDOWS = {
    "windows of an hour": Case(A.reduce("1h", **USUAL), windows(3_600), HOURS),
    "calendar days": Case(A.reduce("1d", **USUAL), windows(86_400), HOURS),
    "rollup": Case(A.reduce("10s", **USUAL).rollup("1m"), windows(60), MINUTES),
    "fill with the previous": Case(
        A.reduce("1s", fill="previous", **USUAL), filled("p.value_mean")
    ),
    "linear fill": Case(
        A.reduce("1s", fill="linear", **USUAL),
        filled("p.value_mean + (n.value_mean - p.value_mean) * (g.t - p.t) / (n.t - p.t)"),
    ),
    "a result for each row": Case(
        A.reduce("1m", slide="1row", x=sj.mean("value"), y=sj.max("value")),
        f"SELECT sensor, ts window_end, avg(value) OVER w x, max(value) OVER w y FROM a "
        f"WINDOW w AS {TRAILING}",
        MINUTES,
    ),
    "tuple windows": Case(
        A.reduce("30rows", slide="10rows", **USUAL), answers.TUPLE_WINDOWS, MINUTES
    ),
    "sessions": Case(A.reduce(gap="2s", **USUAL), answers.sessions(2)),
    "running aggregates": Case(
        A.reduce("all", slide="10s", x=sj.sum("value")),
        "SELECT sensor, window_end, sum(x) OVER (PARTITION BY sensor ORDER BY window_end) x "
        f"FROM ({windows(10, 'sum(value) x')})",
    ),
    "first, last and std": Case(
        A.reduce("10s", x=sj.first("value"), y=sj.last("value"), z=sj.std("value")),
        windows(10, "arg_min(value, i) x, arg_max(value, i) y, stddev(value) z"),
    ),
    "overlapped medians": Case(
        A.reduce("60s", slide="10s", x=sj.median("value")),
        windows(60, "median(value) x", slide=10),
        MINUTES,
    ),
    "a median for each row": Case(
        A.reduce("20rows", slide="1row", x=sj.median("value")),
        "SELECT sensor, ts window_end, "
        "median(value) OVER (PARTITION BY sensor ORDER BY i ROWS 19 PRECEDING) x FROM a",
        MINUTES,
    ),
    "distinct": Case(
        A.reduce("1m", x=sj.distinct("value")), windows(60, "count(DISTINCT value) x"), MINUTES
    ),
    "correlation": Case(
        A.reduce("1m", x=sj.corr("value", V * V)),
        windows(60, "corr(value, value * value) x"),
        MINUTES,
    ),
    "exact sums and maxima": Case(
        A.reduce("1m", **EXACT), windows(60, "sum(whole) x, max(whole) y"), _mixed
    ),
    "declared integers and text": Case(
        TYPED.reduce("1m", **EXACT, z=sj.min("state")),
        windows(60, "sum(whole) x, max(whole) y, min(state) z"),
        _mixed,
    ),
    "sums of decimals": Case(
        A.reduce("1m", x=sj.sum("value")),
        windows(60, "sum(value) x"),
        lambda rows, seed: MINUTES(rows, seed).cast({"value": pl.Decimal(9, 2)}),
        "DataFrames",
    ),
    "last, arg_max and distinct of text": Case(
        A.reduce(
            "1m", x=sj.last("state"), y=sj.arg_max("value", of="state"), z=sj.distinct("state")
        ),
        windows(60, "arg_max(state, i) x, arg_max(state, (value, -i)) y, count(DISTINCT state) z"),
        _mixed,
    ),
    "reduce-merge": Case(
        FUSE(order="reduce-merge"),
        windows(10, 'avg(x) "value"', rows=MEANS.format(10_000), key="site"),
    ),
    "merge-reduce, aligned": Case(
        FUSE(order="merge-reduce", align="1s", merge="median"),
        windows(
            10,
            'avg(x) "value"',
            rows=f"(SELECT site, ts, median(x) x FROM {MEANS.format(1_000)} GROUP BY ALL)",
            key="site",
        ),
    ),
}

GAIN = "coalesce(if(value < lag(value) OVER w, value, value - lag(value) OVER w), 0)"
TOP = """SELECT sensor, ts, value, ts // 10000 * 10000 window_start,
    row_number() OVER (PARTITION BY window_start {} ORDER BY value DESC, i) rank
    FROM a QUALIFY rank <= 3"""
SIGNALS = {
    "diff": DIFF,
    "rate": Case(
        A.select("ts", x=sj.rate("value")),
        by_row("(value - lag(value) OVER w) * 1000 / nullif(ts - lag(ts) OVER w, 0)"),
    ),
    "lag of text": Case(
        A.select("ts", x=sj.lag("state", 2)), by_row("lag(state, 2) OVER w"), _mixed
    ),
    "held": Case(
        A.select("ts", x=sj.held(pl.when(V > 20).then(V))),
        by_row("last_value(if(value > 20, value, NULL) IGNORE NULLS) OVER w"),
    ),
    "ewma": Case(A.select("ts", x=sj.ewma("value", half_life="1m")), by_row("smooth"), _smoothed),
    "increase by window": Case(
        A.reduce("1m", x=sj.increase("value")),
        windows(60, "sum(x) x", rows=f"({by_row(GAIN)})"),
        MINUTES,
    ),
    "time-weighted mean": Case(
        A.reduce("1m", x=sj.time_weighted_mean("value")),
        holding("sum(value * held) / sum(held)"),
        MINUTES,
    ),
    "time in a state": Case(
        A.reduce("1m", x=sj.time_in("state", "running")),
        holding("sum(if(state = 'running', held, 0)) / 1000"),
        _mixed,
    ),
    "alert": Case(A.alert(V > 25, hold="2s"), answers.ALERTS),
    "presence": Case(A.presence("3s"), answers.PRESENCE),
    "top of all keys": Case(A.top(3, by="value", window="10s"), TOP.format(""), MINUTES),
    "top of each key": Case(
        A.top(3, by="value", window="10s", per="sensor"), TOP.format(", sensor")
    ),
    "process (Python for each row)": Case(
        A.process(_peaks, state=Peaks),
        f"SELECT sensor, ts, row_number() OVER {answers.IN_ORDER} x FROM a WHERE value > 30",
    ),
}

ROWS = "SELECT sensor, ts, value FROM"
STEPS = {
    "union": Case(sj.union(A, B), f"{ROWS} a UNION ALL {ROWS} b"),
    "drop_duplicates": Case(
        A.drop_duplicates(), "SELECT sensor, ts, arg_min(value, i) AS value FROM a GROUP BY ALL"
    ),
    "filter": Case(A.filter(V > 20), f"{ROWS} a WHERE value > 20"),
    "with_columns": Case(
        A.with_columns(x=V + 273.15, y=pl.col("sensor").str.to_uppercase()),
        "SELECT sensor, ts, value + 273.15 x, upper(sensor) y FROM a",
    ),
    "map_batches": Case(
        A.map_batches(lambda rows: rows.with_columns(x=V * 2)), by_row("value * 2")
    ),
    "map_rows (Python for each row)": Case(A.map_rows(lambda row: row), f"{ROWS} a"),
}

HOP = """SELECT sensor, window_start, AVG(value) AS x
    FROM HOP(TABLE a, DESCRIPTOR(ts), INTERVAL '10' SECOND, INTERVAL '1' MINUTE)
    GROUP BY sensor, window_start, window_end"""
HOPPED = f"SELECT * EXCLUDE window_end FROM ({windows(60, 'avg(value) x', slide=10)})"
SELECTED = "a.sensor, a.ts AS a_ts, b.value AS b_value"
# These read the same in both dialects.
UNWINDOWED = {
    "GROUP BY": "SELECT sensor, COUNT(*) AS n, AVG(value) AS x FROM a GROUP BY sensor",
    "COUNT(DISTINCT)": "SELECT sensor, COUNT(DISTINCT value) AS n FROM a GROUP BY sensor",
    "top three": "SELECT sensor, value FROM a "
    "QUALIFY ROW_NUMBER() OVER (PARTITION BY sensor ORDER BY value DESC) <= 3",
}
SQL = {
    "HOP": Case(_sql(HOP), HOPPED),
    "interval join": Case(
        _sql(
            f"SELECT {SELECTED} FROM a JOIN b ON a.sensor = b.sensor "
            "AND b.ts BETWEEN a.ts - INTERVAL '1' SECOND AND a.ts + INTERVAL '1' SECOND",
            *"ab",
        ),
        joined(near(ts=1_000), columns=SELECTED),
    ),
    "OVER": Case(
        _sql(
            "SELECT sensor, ts, AVG(value) OVER (PARTITION BY sensor ORDER BY ts ROWS 9 PRECEDING) "
            "AS x FROM a"
        ),
        by_row("avg(value) OVER (w ROWS 9 PRECEDING)"),
    ),
    "join without a window": Case(
        _sql(f"SELECT {SELECTED} FROM a JOIN b ON a.sensor = b.sensor AND a.ts = b.ts", *"ab"),
        joined(SAME_TIME, columns=SELECTED),
    ),
} | {name: Case(_sql(query), query, MINUTES) for name, query in UNWINDOWED.items()}

KEYED = ["--key", "sensor", "--time", "ts"]
AGGREGATES = ["--agg", "count,mean:value,min:value,max:value"]
COMMANDS = {
    "join": Case(["join", "a={a}", "b={b}", *KEYED, "--within", "500ms"], JOIN.query),
    "reduce": Case(
        ["reduce", "{a}", *KEYED, "--window", "60s", "--slide", "10s", *AGGREGATES], WINDOW.query
    ),
    "sql": Case(["sql", HOP, "--input", "a={a}", "--time", "ts"], HOPPED),
}
HEADLINE = {"join": JOIN, "window": WINDOW}
SPILLED = {"join of a day": DAY_JOIN, "window of a day": WINDOWS["calendar days"], "diff": DIFF}
CORRECTED = HEADLINE | {
    "left join": LEFT_JOIN,
    "sessions": Case(A.reduce(gap="20s", **USUAL), answers.sessions(20)),
    "diff": DIFF,
}

CASES = (
    HEADLINE
    | JOINS
    | WINDOWS
    | SIGNALS
    | STEPS
    | {f"SQL: {name}": case for name, case in SQL.items()}
    | {f"streamjoin {name}, with start-up": case for name, case in COMMANDS.items()}
    | {f"{n}, {s}": c._replace(shape=SHAPES[s]) for s in SHAPES for n, c in HEADLINE.items()}
    | {f"{n}, spilled": c._replace(shape=MANY_KEYS, way="spilled") for n, c in SPILLED.items()}
    | {
        f"{name}, {way}": case._replace(way=way)
        for way in ("DataFrames", "Kafka", "Kafka, 200 partitions")
        for name, case in HEADLINE.items()
    }
    | {f"{n}, corrected": c._replace(shape=_late, way="Kafka") for n, c in CORRECTED.items()}
    | {"table that follows time, Kafka": Case(VERSIONED, VERSIONS, way="Kafka")}
)
