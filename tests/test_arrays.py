import json
import random

import duckdb
import polars as pl
import pytest

import streamjoin as sj
from tests.driver import assert_same, drive, readings
from tests.support import T, public_data

SOURCE = sj.source("in", key="k", time="ts")
SCALES = {"s0": (2, 6), "s1": sj.Bands([2, 5], [1, 5, 3]), "s2": sj.ZScore(4, 2)}
SCALED = """case s when 's0' then (v - 2) / 4 when 's2' then (v - 4) / 2
    else case when v < 2 then 1 when v < 5 then 5 when v >= 5 then 3 end end"""
WEIGHTS = {"s0": 1, "s1": 2, "s2": 0.5}
WEIGHT = "case when v is null then null when s = 's0' then 1 when s = 's1' then 2 else 0.5 end"
MERGES = {"mean": "avg(v)", "median": "median(v)", "min": "min(v)", "max": "max(v)"}
MERGES["weighted"] = f"sum(v * {WEIGHT}) / sum({WEIGHT})"


def oracle(rows, order, merge, tick):
    scaled = SCALED if "normalize" in order else "v"
    windowed = """select *, (ts // 10000 - back) * 10000 as w from t, (values (0), (1)) b(back)"""
    if order.startswith("reduce"):
        query = f"""
            with reduced as (select k, s, w, avg(v) as v from ({windowed}) group by all)
            select k, w, {MERGES[merge]} as value, count(v) as sensors
            from (select k, s, w, {scaled} as v from reduced) group by all"""
    else:
        query = f"""
            with ticks as (
                select k, s, w, ts // {tick} as tick, avg({scaled}) as v
                from ({windowed}) group by all),
            merged as (select k, w, tick, {MERGES[merge]} as v from ticks group by all)
            select k, w, avg(v) as value,
                (select count(distinct s) from ticks
                 where (k, w) = (m.k, m.w) and v is not null) as sensors
            from merged m group by k, w"""
    table = pl.DataFrame(rows, schema_overrides={"v": pl.Float64}).to_arrow()
    query = f"""select k, w as window_start, w + 20000 as window_end,
        value::double as value, sensors from ({query})"""
    return duckdb.from_arrow(table).query("t", query).pl().to_dicts()


@pytest.mark.parametrize("merge", MERGES)
@pytest.mark.parametrize("align", [None, "5s"])
@pytest.mark.parametrize(
    "order", ["reduce-merge", "merge-reduce", "reduce-normalize-merge", "normalize-merge-reduce"]
)
def test_each_order_is_computed_as_named(order, align, merge):
    rng = random.Random(f"{order} {align} {merge}")
    # Eighths add up exactly, so no mean falls on the wrong side of a band's edge.
    rows = [
        row | {"s": f"s{rng.randrange(3)}", "v": row["v"] and round(row["v"] * 8) / 8}
        for row in readings(rng, 70, keys=2, span=35)
    ]
    fused = sj.fuse(
        SOURCE,
        sensor="s",
        value="v",
        window="20s",
        slide="10s",
        order=order,
        align=align,
        merge=merge,
        weights=WEIGHTS if merge == "weighted" else None,
        normalize=SCALES if "normalize" in order else {},
    )
    actual = drive(sj.Job("j", {"out": fused}), {"in": rows}, rng.random())["out"]
    assert_same(actual, oracle(rows, order, merge, 5_000 if align else 1))
    assert list(actual[0]) == ["k", "window_start", "window_end", "value", "sensors"]


def fused(inputs, order="merge-reduce", **options):
    sources = [sj.source(name, time="ts") for name in inputs]
    stream = sj.fuse(*sources, window="1m", order=order, **options)
    return sj.Job("j", {"out": stream}).collect(
        **{name: pl.DataFrame(rows) for name, rows in inputs.items()}
    )


def test_an_array_may_come_as_one_input_one_for_each_sensor_or_wide_rows():
    long = {"in": {"ts": T, "s": ["a", "b"], "v": [10, 20]}}
    results = [
        fused(long, sensor="s", value="v"),
        fused({"a": {"ts": [T], "v": 10}, "b": {"ts": [T], "v": 20}}, value="v"),
        fused({"in": {"ts": [T], "a": 10, "b": 20}}, value=["a", "b"]),
    ]
    assert [each["out"].rows() for each in results] == [[(T, T + 60_000, 15.0, 2)]] * 3


@pytest.mark.parametrize("order", ["reduce-merge", "merge-reduce"])
def test_a_sensor_that_disagrees_is_left_out_by_name(order):
    rows = {"ts": T, "s": list("abcd"), "v": [20.0, 20.4, 19.9, 85.0]}
    results = fused({"in": rows}, order, sensor="s", value="v", outliers=3.5)
    assert results["out"].select("value", "sensors").row(0) == (pytest.approx(20.1), 3)
    assert results.rejects["reason"].to_list() == ["outlier: d"]
    assert json.loads(results.rejects["raw"][0])["value"] == 85.0


def test_two_sensors_or_a_difference_within_the_tolerance_make_no_outlier():
    for values, tolerance in ([20.0, 85.0], 0), ([20.0, 20.0, 20.1], 0.5):
        rows = {"ts": T, "s": list("abc")[: len(values)], "v": values}
        assert fused(
            {"in": rows}, sensor="s", value="v", outliers=3, tolerance=tolerance
        ).rejects.is_empty()


def test_a_sensor_without_a_rule_is_rejected_by_name_and_never_merged_raw():
    rows = {"ts": T, "s": ["a", "a", "co2"], "v": [5, 5, 900]}
    results = fused(
        {"in": rows}, "reduce-normalize-merge", sensor="s", value="v", normalize={"a": (0, 10)}
    )
    assert results["out"].select("value", "sensors").rows() == [(0.5, 1)]
    assert results.rejects.select("reason", "position").rows() == [
        ("no normalization rule: co2", 3)
    ]
    assert json.loads(results.rejects["raw"][0]) == {"ts": T, "s": "co2", "v": 900}


def test_resent_readings_are_dropped_for_each_sensor():
    rows = {"ts": [T, T, T + 1, T], "s": list("aaab"), "v": [10, 10, 40, 5]}
    results = fused({"in": rows}, "reduce-merge", sensor="s", value="v", drop_duplicates=True)
    assert results["out"]["value"].to_list() == [15.0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": "merge"}, "order is one of"),
        ({"order": "reduce-normalize-merge"}, "needs normalization"),
        ({"normalize": {"a": (0, 1)}}, "takes no normalization"),
        ({"order": "reduce-normalize-merge", "normalize": {"a": (1, 1)}}, "two different numbers"),
        ({"merge": "weighted"}, "needs weights"),
        ({"align": "7s"}, "must divide"),
        ({"window": "10rows"}, "needs time windows"),
    ],
)
def test_what_makes_no_sense_is_refused(options, message):
    with pytest.raises(sj.JobError, match=message):
        sj.fuse(
            SOURCE,
            **{"sensor": "s", "value": "v", "window": "1m", "order": "merge-reduce"} | options,
        )


def test_the_orders_differ_on_the_beijing_stations():
    stations = pl.concat(
        pl.read_csv(
            public_data(f"PRSA_Data_{name}_20130301-20170228.csv"),
            null_values="NA",
            infer_schema_length=None,
        ).select(
            "station",
            pl.col("PM2.5").cast(pl.Float64),
            ts=pl.datetime("year", "month", "day", "hour"),
        )
        for name in ("Changping", "Dongsi", "Huairou")
    )
    source = sj.source("air", time="ts")
    orders = {
        o: sj.fuse(source, sensor="station", value="PM2.5", window="1d", order=o)
        for o in ("reduce-merge", "merge-reduce")
    }
    first, second = (
        each.sort("window_start") for each in sj.Job("j", orders).collect(air=stations).values()
    )
    assert len(first) == len(second) == 1_461
    assert ((first["value"] - second["value"]).abs() > 1e-9).sum() == 438
    day = pl.col("window_start") == pl.datetime(2014, 7, 8)
    assert [round(each.filter(day)["value"][0], 3) for each in (first, second)] == [116.949, 89.146]
