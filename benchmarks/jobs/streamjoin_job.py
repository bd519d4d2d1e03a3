"""streamjoin: `streamjoin run streamjoin_job.py:WORKLOAD`, with TRAFFIC=field for that input."""

import os

import polars as pl

import streamjoin as sj


def read(name: str) -> sj.Stream:
    rows = sj.source(name, key="sensor", time="ts")
    if os.environ.get("TRAFFIC") == "field":
        return rows.select("sensor", "ts", value=pl.col("reading.value"))
    return rows


def windows(rows: sj.Stream, value: str) -> sj.Stream:
    return rows.reduce(
        window="60s",
        slide="10s",
        count=sj.count(),
        value_mean=sj.mean(value),
        value_min=sj.min(value),
        value_max=sj.max(value),
    )


a, b, c = map(read, "abc")
join = sj.Job("join", {"out": sj.join(a, b, within="500ms")})
join3 = sj.Job("join3", {"out": sj.join(a, b, c, within="500ms")})
window = sj.Job("window", {"out": windows(a, "value")})
join_window = sj.Job("join-window", {"out": windows(sj.join(a, b, within="500ms"), "a_value")})
