"""Windows with known answers, and what `reduce` refuses."""

from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

import streamjoin as sj
from tests.driver import drive
from tests.support import T, cli, parse, public_data, write_jsonl

SOURCE = sj.source("in", time="ts")


def reduced(stream, seconds, values=0, **settings):
    rows = pl.DataFrame({"ts": [T + each * 1_000 for each in seconds], "v": values})
    return sj.Job("j", {"out": stream}, **settings).collect(**{"in": rows})["out"]


def test_days_start_at_local_midnight(tmp_path):
    hours = [datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=n) for n in range(24 * 365)]
    path = write_jsonl(tmp_path / "hours.jsonl", [{"ts": hour.isoformat()} for hour in hours])
    days = parse(
        cli(
            "reduce",
            path,
            "--time",
            "ts",
            "--window",
            "1d",
            "--agg",
            "count",
            "--timezone",
            "Europe/Berlin",
        ).stdout
    )
    odd = {day["window_start"]: day["count"] for day in days[1:-1] if day["count"] != 24}
    assert odd == {"2026-03-29T00:00:00+01:00": 23, "2026-10-25T00:00:00+02:00": 25}


def test_a_gap_is_filled_by_a_line():
    found = reduced(
        SOURCE.reduce("1m", fill="linear", mean=sj.mean("v"), n=sj.count()), [0, 180], [10, 40]
    )
    assert found.select("mean", "n").rows() == [(10, 1), (20, 0), (30, 0), (40, 1)]


@pytest.mark.parametrize("slide", ["1m", "1s"])
def test_variance_is_stable_far_from_zero(slide):
    variance = SOURCE.reduce("1m", slide=slide, var=sj.var("v"), n=sj.count())
    assert set(reduced(variance, range(5), 1_781_234_567_890.1)["var"]) - {None} == {0}
    assert set(reduced(variance, range(3), [1e9 + 1, 1e9 + 2, 1e9 + 3]).filter(n=3)["var"]) == {1}


@pytest.mark.parametrize("seed", range(8))
def test_a_row_between_two_sessions_makes_them_one(seed):
    job = sj.Job("j", {"out": SOURCE.reduce(gap="30s", n=sj.count())})
    rows = [{"ts": T + seconds * 1_000} for seconds in (0, 50, 25)]
    assert drive(job, {"in": rows}, seed)["out"] == [
        {"window_start": T, "window_end": T + 50_000, "n": 3}
    ]


def test_a_rollup_is_of_the_rows_and_a_reduce_of_the_results(tmp_path):
    hourly, seconds, values = (
        SOURCE.reduce("1h", mean=sj.mean("v")),
        [0, 3_600, 3_601, 3_602],
        [10, 20, 20, 20],
    )
    assert reduced(hourly.rollup("1d"), seconds, values)["mean"].to_list() == [17.5]
    assert reduced(hourly.reduce("1d", mean=sj.mean("mean")), seconds, values)[
        "mean"
    ].to_list() == [15]

    path = write_jsonl(
        tmp_path / "in.jsonl",
        [{"ts": T + s * 1_000, "v": v} for s, v in zip(seconds, values, strict=True)],
    )
    levels = [
        "--window",
        "1h",
        "-o",
        tmp_path / "hours.csv",
        "--rollup",
        f"1d={tmp_path / 'days.parquet'}",
        "--rollup",
        "1w=-",
    ]
    (week,) = parse(cli("reduce", path, "--time", "ts", "--agg", "mean:v,p50:v", *levels).stdout)
    assert (week["window_start"], week["v_mean"], week["v_p50"]) == (T - 3 * 86_400_000, 17.5, 20)
    assert pl.read_csv(tmp_path / "hours.csv")["v_mean"].to_list() == [10, 20]
    assert pl.read_parquet(tmp_path / "days.parquet")["v_mean"].to_list() == [17.5]


def test_the_occupancy_data_by_the_hour():
    hours = parse(
        cli(
            "reduce",
            public_data("occupancy.csv"),
            "--time",
            "date",
            "--window",
            "1h",
            "--agg",
            "count,mean:Temperature",
        ).stdout
    )
    assert (len(hours), hours[0]["count"], round(hours[0]["Temperature_mean"], 4)) == (
        45,
        41,
        23.6571,
    )


def test_levels_can_differ_by_place():
    rows = pl.DataFrame(
        {"ts": T, "region": list("nnss"), "sensor": [1, 2, 3, 4], "v": [1, 2, 3, 5]}
    )
    mixed = SOURCE.key_by_place("region", "sensor", detailed=["n"]).reduce("1h", mean=sj.mean("v"))
    found = (
        sj.Job("j", {"out": mixed})
        .collect(**{"in": rows})["out"]
        .select("region", "sensor", "mean")
    )
    assert sorted(found.rows()) == [("n", "1", 1), ("n", "2", 2), ("s", "all", 4)]


def test_distinct_counts_text_and_takes_equal_numbers_as_one(tmp_path):
    values = ["a", "b", "a", 21, 21.0, "21", "007", 7, None, "NA", 2**62, 2**62 + 1]
    path = write_jsonl(tmp_path / "in.jsonl", [{"ts": T, "v": each} for each in values])
    job = sj.Job("j", {"out": SOURCE.reduce("1m", different=sj.distinct("v"), n=sj.count("v"))})
    assert job.collect(**{"in": path})["out"].select("different", "n").rows() == [(7, 10)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": "1 fortnight"}, "not a duration"),
        ({"window": "0s"}, "longer than zero"),
        ({"window": "-1h"}, "negative"),
        ({"window": "0rows"}, "above zero"),
        ({"window": "1m", "slide": "2m"}, "outside every window"),
        ({"window": "1m", "slide": "5rows"}, "cannot slide"),
        ({"window": "10rows", "slide": "1m"}, "cannot slide"),
        ({"window": "1mo", "slide": "1h"}, "days, weeks or months"),
        ({"window": "1h", "slide": "1ms"}, "3,600,000 windows"),
        ({"window": "all"}, "needs a slide"),
        ({"window": "all", "slide": "1m", "m": sj.median("v")}, "without end"),
        ({"window": "all", "slide": "1row", "m": sj.distinct("v")}, "without end"),
        ({"window": "1m", "gap": "1s"}, "one kind"),
        ({}, "give a window"),
        ({"gap": "1s", "fill": "null"}, "filled"),
        ({"window": "all", "slide": "1m", "fill": "null"}, "filled"),
        ({"window": "1m", "fill": "zero"}, "null, previous, linear"),
        ({"window": {"06:00": "5h", "18:00": "1h"}}, "divide"),
        ({"window": "1m", "m": "mean"}, "not an aggregate"),
        ({"window": "1m", "window_end": sj.count()}, "already has"),
    ],
)
def test_what_makes_no_sense_is_refused_when_built(options, message):
    with pytest.raises(sj.JobError, match=message):
        SOURCE.reduce(**options, n=sj.count())


@pytest.mark.parametrize(
    ("fine", "coarse", "zone", "message"),
    [
        ("1h", "1d", "Mars/Olympus", "not a known zone"),
        ("5h", "1d", "Asia/Kolkata", "does not nest"),
        ("1w", "1mo", "UTC", "does not nest"),
        ("7m", "1h", "UTC", "does not nest"),
        ("10rows", "1h", "UTC", "time windows"),
    ],
)
def test_a_rollup_that_does_not_nest_is_refused(fine, coarse, zone, message):
    with pytest.raises(sj.JobError, match=message):
        sj.Job("j", {"out": SOURCE.reduce(fine, n=sj.count()).rollup(coarse)}, timezone=zone)
