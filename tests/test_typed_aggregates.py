"""Aggregates keep their values' types, and never round, wrap or lose one."""

import json
import math
import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import groupby

import duckdb
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import streamjoin as sj
from streamjoin.operators.window import accumulators
from tests.driver import drive
from tests.support import T, cli, parse, write_jsonl

SOURCE = sj.source("in", key="k", time="ts")
BIG = 9_007_199_254_740_993


def collect(stream, rows):
    results = sj.Job("typed", {"out": stream}).collect(**{"in": rows})
    return results["out"], results.rejects


def frame(**values):
    rows = pl.DataFrame(values)
    return rows.with_columns(k=pl.lit("k"), ts=T + pl.int_range(len(rows)) * 1_000)


def written(tmp_path, stream, rows):
    """The results and the rejects' reasons, from JSON to JSON."""
    rows = [{"k": "k", "ts": T + n * 1_000} | row for n, row in enumerate(rows)]
    out, rejects = tmp_path / "out.jsonl", tmp_path / "rejects.jsonl"
    inputs = {"in": write_jsonl(tmp_path / "in.jsonl", rows)}
    sj.Job("typed", {"out": stream}).run(inputs=inputs, outputs={"out": out}, rejects=rejects)
    reasons = [each["reason"] for each in parse(rejects.read_text())] if rejects.exists() else []
    results = parse(out.read_text())
    for row in results:
        del row["k"], row["window_start"], row["window_end"]
    return results, reasons


def test_whole_numbers_beyond_a_float_are_exact(tmp_path):
    stream = SOURCE.reduce(
        "1m", first=sj.first("v"), last=sj.last("v"), max=sj.max("v"), sum=sj.sum("v")
    )
    expected = {"first": BIG, "last": BIG + 2, "max": BIG + 2, "sum": 2 * BIG + 2}
    assert written(tmp_path, stream, [{"v": BIG}, {"v": BIG + 2}]) == ([expected], [])
    out, _ = collect(stream, frame(v=[BIG, BIG + 2]))
    assert_frame_equal(out.select(list(expected)), pl.DataFrame([expected]), check_exact=True)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_text_is_carried_as_it_came(tmp_path, suffix):
    rows = frame(v=[1, 99, 1], status=["007", "E12", "E12"])
    path = tmp_path / f"in.{suffix}"
    rows.write_csv(path) if suffix == "csv" else rows.write_ndjson(path)
    asked = "count,max:v,last:status,first:status,arg_min:v:status"
    done = cli("reduce", path, "--key", "k", "--time", "ts", "--window", "1m", "--agg", asked)
    assert done.stdout.endswith(
        '"count":3,"v_max":99,"status_last":"E12","status_first":"007","v_status_arg_min":"007"}\n'
    )


VALUES = [None, "NA", "007", "E12", True, False, BIG, -(2**70), 2.5, 7.0, {"a": [1, "b"]}, [], "é"]
WHOLES = [None, 0, 3, -3, BIG, BIG + 1, -BIG, 2**57 - 1, 2**57 - 2]
FLOATS = [None, 1e16, -1e16, 1.0, 0.1, 3.3e-5, 2.0**-20]


def mixed_rows(rng):
    return [
        {
            "k": f"k{rng.randrange(2)}",
            "ts": T + rng.randrange(60) * 1_000,
            "any": rng.choice(VALUES),
            "whole": rng.choice(WHOLES),
            "float": rng.choice(FLOATS),
            "either": rng.choice([*WHOLES, 0.5, -1e18, 2.0**57]),
            "word": rng.choice([None, "a", "ab", "b", "Z", "é", "ab" * 20, f"w{rng.random()}"]),
        }
        for _ in range(50)
    ]


def typed_aggregates():
    word = pl.col("word").str.replace("w", "x")
    return {
        "first": sj.first("any"),
        "last": sj.last("any"),
        "at_low": sj.arg_min("either", of="any"),
        "at_high": sj.arg_max("whole", of="any"),
        "at_word": sj.arg_max(word, of="whole"),
        "again": sj.last("any"),
        "low": sj.min("either"),
        "high": sj.max("either"),
        "top": sj.top("whole", 2),
        "sum": sj.sum("whole"),
        "fsum": sj.sum("float"),
        "a": sj.min(word),
        "z": sj.max(word),
        "range": sj.aggregate(lambda a, z: z - a, a=sj.min("whole"), z=sj.max("whole")),
    }


def by_brute_force(rows):
    def having(*names):
        return [row for row in rows if all(row[name] not in (None, "NA") for name in names)]

    def values(name):
        return [row[name] for row in having(name)]

    def at(pick, name, of):
        return pick(having(name, of), key=lambda row: row[name], default={of: None})[of]

    wholes, words = values("whole"), [each.replace("w", "x") for each in values("word")]
    return {
        "first": next(iter(values("any")), None),
        "last": next(reversed(values("any")), None),
        "again": next(reversed(values("any")), None),
        "at_low": at(min, "either", "any"),
        "at_high": at(max, "whole", "any"),
        "at_word": at(max, "word", "whole"),
        "low": min(values("either"), default=None),
        "high": max(values("either"), default=None),
        "top_1": max(wholes, default=None),
        "top_2": sorted(wholes)[-2] if len(wholes) > 1 else None,
        "sum": sum(wholes) if wholes else None,
        "fsum": pytest.approx(math.fsum(values("float")), rel=1e-15, abs=1e-13)
        if values("float")
        else None,
        "a": min(words, default=None),
        "z": max(words, default=None),
        "range": float(max(wholes) - min(wholes)) if wholes else None,
    }


def in_time(size, slide):
    def windows(rows):
        cut = (
            [row for row in rows if start <= row["ts"] - T < start + size]
            for start in range(slide - size, 60_000, slide)
        )
        return [each for each in cut if each]

    return windows


def sessions(rows):
    numbers = np.cumsum(np.diff([row["ts"] for row in rows], prepend=0) > 3_000)
    return [[rows[i] for i in np.flatnonzero(numbers == n)] for n in np.unique(numbers)]


WINDOWS = {
    "tumbling": (lambda a: SOURCE.reduce("10s", **a), in_time(10_000, 10_000)),
    "sliding": (lambda a: SOURCE.reduce("20s", slide="5s", **a), in_time(20_000, 5_000)),
    "rollup": (lambda a: SOURCE.reduce("5s", **a).rollup("30s"), in_time(30_000, 30_000)),
    "running": (
        lambda a: SOURCE.reduce("all", slide="10s", **a),
        lambda rows: [rows[: rows.index(each[-1]) + 1] for each in in_time(10_000, 10_000)(rows)],
    ),
    "tuples": (
        lambda a: SOURCE.reduce("4rows", slide="1row", **a),
        lambda rows: [rows[max(end - 4, 0) : end] for end in range(1, len(rows) + 1)],
    ),
    "sessions": (lambda a: SOURCE.reduce(gap="3s", **a), sessions),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", WINDOWS)
def test_every_kind_of_window_agrees_with_python(kind, seed, monkeypatch):
    monkeypatch.setattr(accumulators, "_LEAST_WORTH_COMPACTING", 0)
    make, cut = WINDOWS[kind]
    rows = mixed_rows(random.Random(seed))
    job = sj.Job("typed", {"out": make(typed_aggregates())})
    results = drive(job, {"in": rows}, seed, restores=0.15)["out"]
    in_order = sorted(rows, key=lambda row: (row["k"], row["ts"]))
    for key, own in groupby(in_order, lambda row: row["k"]):
        found = [row for row in results if row["k"] == key]
        for got, window in zip(found, cut(list(own)), strict=True):
            expected = by_brute_force(window)
            got["range"] = got["range"] and float(got["range"])
            assert {name: got[name] for name in expected} == expected
            for name in "first", "last", "at_low", "sum", "top_1":
                assert json.dumps(got[name]) == json.dumps(expected[name])


def test_arg_max_and_sums_agree_with_duckdb():
    rng = np.random.default_rng(1)
    rows = frame(
        v=rng.permutation(600).astype(float), n=rng.integers(-(2**56), 2**56, 600)
    ).with_columns(name=pl.when(pl.col("n") % 5 > 0).then(pl.col("n").cast(pl.String)))
    stream = SOURCE.reduce(
        "1m", a=sj.arg_min("v", of="name"), z=sj.arg_max("n", of="v"), s=sj.sum("n")
    )
    query = """SELECT arg_min(name, v) a, arg_max(v, n) z, sum(n)::BIGINT s
               FROM rows GROUP BY ts // 60000 ORDER BY ts // 60000"""
    expected = duckdb.sql(query).pl()
    assert_frame_equal(collect(stream, rows)[0]["a", "z", "s"], expected, check_exact=True)


MOMENTS = [datetime(2026, 3, 1, 12, 0, 0, 7), None, datetime(1901, 1, 1), datetime(2026, 3, 1, 12)]
TYPED = [
    pl.Series([3, None, -128, 7], dtype=pl.Int8),
    pl.Series([2**63 + 1, None, 1, 2**62], dtype=pl.UInt64),
    pl.Series([1.5, None, -2.25, 8], dtype=pl.Float32),
    pl.Series([True, None, False, True]),
    pl.Series(["NA", None, "10", "9"]),
    pl.Series(["b", None, "a", "c"], dtype=pl.Categorical),
    pl.Series(["mid", None, "low", "high"], dtype=pl.Enum(["low", "mid", "high"])),
    pl.Series(MOMENTS),
    pl.Series(MOMENTS).dt.replace_time_zone("Asia/Tokyo").dt.cast_time_unit("ns"),
    pl.Series([date(2026, 1, 2), None, date(1, 1, 1), date(9999, 12, 31)]),
    pl.Series([time(23, 59, 59, 1), None, time(0), time(8)]),
    pl.Series([timedelta(days=99_999, microseconds=1), None, timedelta(-1), timedelta(0)]),
    pl.Series([Decimal("0.10"), None, Decimal("-0.07"), Decimal("12345678901234567890.21")]),
    pl.Series([Decimal("1.000000000000000001"), None, Decimal("1.000000000000000002"), Decimal(1)]),
    pl.Series(["2000000000000.25", None, "-0.1", "31415926535897932384.626"]).cast(
        pl.Decimal(38, 18)
    ),
]


@pytest.mark.parametrize("values", TYPED, ids=lambda each: str(each.dtype))
def test_a_typed_column_gives_what_polars_gives(values):
    names = ["min", "max", "first", "last", "count"]
    adds = values.dtype.is_numeric() or values.dtype == pl.Duration
    names += ["sum"] * adds + ["mean"] * (values.dtype == pl.Duration)
    rows = frame(v=values)
    fine = SOURCE.reduce("1s", **{name: getattr(sj, name)("v") for name in names})
    expected = rows.select(getattr(pl.col("v"), name)().alias(name) for name in names)
    out, rejects = collect(fine.rollup("1m"), rows)
    assert_frame_equal(out[names], expected.cast({"count": pl.Int64}), check_exact=True)
    assert rejects.is_empty()


def test_the_time_column_and_window_bounds_compare_as_times(tmp_path):
    early, late = "2026-01-01T09:00:00+09:00", "2026-01-01T00:00:30Z"
    span = sj.aggregate(
        lambda a, z: (z - a) / np.timedelta64(1, "s"), a=sj.min("ts"), z=sj.max("ts")
    )
    stream = SOURCE.reduce("1m", a=sj.min("ts"), z=sj.max("ts"), span=span)
    rows = [{"ts": early}, {"ts": late}]
    assert written(tmp_path, stream, rows) == ([{"a": early, "z": late, "span": 30}], [])
    ends = SOURCE.reduce("10s", n=sj.count()).reduce("1m", z=sj.max("window_end"))
    assert written(tmp_path, ends, rows) == ([{"z": "2026-01-01T00:00:40+00:00"}], [])
    epochs = SOURCE.reduce(
        "1m", z=sj.max("ts"), twice=sj.aggregate(lambda z: 2 * z, z=sj.max("ts"))
    )
    assert written(tmp_path, epochs, [{}, {}]) == ([{"z": T + 1_000, "twice": 2 * T + 2_000}], [])


def test_times_in_a_format_compare_as_times_and_stay_times(tmp_path):
    source = sj.source("in", key="k", time="ts", time_format="%d.%m.%Y %H:%M")
    stream = source.reduce("1w", z=sj.max("ts"), a=sj.min(pl.col("ts")), last=sj.last("ts"))
    stream = stream.with_columns(day=pl.col("z").dt.day(), last=pl.col("last").dt.hour())
    rows = [{"ts": "31.12.2025 08:00"}, {"ts": "02.01.2026 09:00"}]
    expected = {"z": rows[1]["ts"], "a": rows[0]["ts"], "last": 9, "day": 2}
    assert written(tmp_path, stream, rows) == ([expected], [])


@pytest.mark.parametrize(
    ("aggregate", "values"),
    [
        (sj.sum("v"), [2**63 - 1, 1]),
        (sj.sum("v"), [-(2**63), -1]),
        (sj.sum("v"), [1e308, 1e308]),
        (sj.mean("v"), [1e308, 1e308]),
        (sj.var("v"), [1e200, -1e200]),
        (sj.aggregate(lambda v: v * v, v=sj.max("v")), [1e200, 1.0]),
    ],
    ids=str,
)
def test_an_overflow_is_rejected_with_its_reason(tmp_path, aggregate, values):
    stream = SOURCE.reduce("2s", result=aggregate)
    values = [*values, *map(type(values[0]), (1, 1))]
    results, (reason,) = written(tmp_path, stream, [{"v": each} for each in values])
    assert len(results) == 1 and results[0]["result"] is not None
    assert reason.startswith("overflow: result=")
    out, rejects = collect(stream, frame(v=values))
    assert (len(out), list(rejects["reason"])) == (1, [reason])


def test_a_sum_may_pass_64_bits_on_its_way(tmp_path):
    stream = SOURCE.reduce("2s", total=sj.sum("v")).rollup("1m")
    values = [2**63 - 1, 2**63 - 1, -(2**63), -5]
    results, reasons = written(tmp_path, stream, [{"v": each} for each in values])
    assert (results, len(reasons)) == ([{"total": sum(values)}], 2)


def test_a_division_by_zero_is_no_overflow(tmp_path):
    stream = SOURCE.reduce("1s", q=sj.aggregate(lambda v: 1e300 / v, v=sj.max("v")))
    results, reasons = written(tmp_path, stream, [{"v": 0}, {"v": 1e-300}, {"v": 1e300}])
    assert (results, len(reasons)) == ([{"q": None}, {"q": 1}], 1)


def test_a_users_function_gets_floats_unless_they_would_lose_something(tmp_path):
    given = []

    def change(a, z):
        given.append(a.dtype)
        return (
            np.array([f"{x}>{y}" for x, y in zip(a, z, strict=True)])
            if a.dtype == object
            else z - a
        )

    stream = SOURCE.reduce("2s", change=sj.aggregate(change, a=sj.first("v"), z=sj.last("v")))
    rows = [{"v": each} for each in (1, "2.5", BIG, BIG + 2, "007", "E12")]
    results, _ = written(tmp_path, stream, rows)
    assert [each["change"] for each in results] == [1.5, 2, "007>E12"]
    assert set(given) == {np.dtype(each) for each in (float, np.longdouble, object)}


@pytest.mark.parametrize(
    ("fill", "between"),
    [
        ("null", {"high": None, "word": None, "last": None}),
        ("previous", {"high": BIG, "word": "007x", "last": 1}),
        ("linear", {"high": pytest.approx(BIG + 1), "word": None, "last": 1.5}),
    ],
)
def test_fills_keep_each_value(tmp_path, fill, between):
    stream = SOURCE.reduce("1s", fill=fill, high=sj.max("v"), word=sj.last("w"), last=sj.last("n"))
    rows = [{"v": BIG, "w": "007x", "n": 1}, {"ts": T + 2_000, "v": BIG + 2, "w": "b", "n": 2}]
    real = [{"high": row["v"], "word": row["w"], "last": row["n"]} for row in rows]
    assert written(tmp_path, stream, rows) == ([real[0], between, real[1]], [])


def test_a_linear_fill_of_integers_keeps_its_fractions():
    rows = frame(v=[1, 0, 2]).filter(pl.col("v") > 0)
    out, _ = collect(SOURCE.reduce("1s", fill="linear", high=sj.max("v")), rows)
    assert out["high"].to_list() == [1, 1.5, 2]


async def test_values_outlast_early_results_crashes_and_rescaling():
    source = sj.source("in", key="k", time="ts", columns={"word": str})
    stream = source.reduce("1m", early="1s", z=sj.max("word"), at=sj.arg_max("v", of="any"))
    now = datetime.fromtimestamp(T / 1_000, UTC)
    rows = [{"k": k, "ts": T, "word": "NA", "v": BIG + 1, "any": [k]} for k in "abcd"]
    async with sj.in_memory(sj.Job("typed", {"out": stream}), now=now, parallelism=3) as topics:
        await topics.send("in", rows)
        await topics.advance("2s")
        assert len(topics.rows("out")) == len(rows)
        await topics.restart(parallelism=2)
        await topics.send("in", [row | {"word": "9", "v": BIG, "any": 0} for row in rows])
        await topics.restart(crash=True, until_end=True)
        await topics.finished()
    assert sorted(row["k"] for row in topics.rows("out") if row["final"]) == list("abcd")
    assert all((row["z"], row["at"]) == ("NA", [row["k"]]) for row in topics.rows("out"))


def test_a_result_without_rows_has_its_columns_and_types(tmp_path):
    aggregates = {"n": sj.count(), "mean": sj.mean("v"), "max": sj.max("v"), "last": sj.last("w")}
    aggregates |= {"kinds": sj.distinct("w"), "usual": sj.most_common("w", 1)}
    rows = frame(v=[1], w=[date(2026, 1, 1)])
    for make in (lambda s: s, lambda s: s.rollup("1h")):
        some, _ = collect(make(SOURCE.reduce("1m", **aggregates)), rows)
        nothing = make(SOURCE.filter(pl.col("v") < 0).reduce("1m", **aggregates))
        assert collect(nothing, rows)[0].schema == some.schema
    (path := tmp_path / "empty.jsonl").touch()
    schema = collect(SOURCE.reduce("1m", **aggregates), path)[0].schema
    assert (schema["k"], schema["n"], schema["mean"]) == (pl.String, pl.Int64, pl.Float64)
    assert schema.names() == some.columns and pl.Null not in schema.dtypes()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: sj.max("v") - sj.min("v"), "sj.aggregate"),
        (lambda: 2 * sj.mean("v"), "sj.aggregate"),
        (lambda: sj.mean("v") > 1, "sj.aggregate"),
        (lambda: sj.mean(3), "a column is"),
        (lambda: sj.arg_max("v", of=None), "a column is"),
        (lambda: sj.percentile("v", 200), "between 0 and 100"),
        (lambda: sj.percentile("v", "95"), "between 0 and 100"),
        (lambda: sj.top("v", "3"), "whole number"),
        (lambda: sj.aggregate("max", v=sj.max("v")), "takes a function"),
        (lambda: sj.aggregate(abs, v="v"), "not an aggregate"),
        (lambda: sj.t_test("v", alternative="bigger"), "two-sided"),
        (lambda: sj.t_test("v", mean="0"), "finite number"),
        (lambda: sj.z_test("v", sigma="1"), "sigma"),
        (lambda: sj.mean_interval("v", level="95%"), "confidence level"),
        (lambda: sj.chi2_fit("v", {"a": "1", "b": 2}), "weights"),
        (lambda: sj.regression(3, "v"), "a column is"),
        (lambda: sj.Range(1, 1), "two different"),
        (lambda: sj.Range("0", 1), "two different"),
        (lambda: sj.Bands(3, [1, 2]), "finite numbers"),
        (lambda: sj.ZScore(0, None), "deviation"),
    ],
)
def test_a_wrong_word_or_type_is_a_job_error(mistake, message):
    with pytest.raises(sj.JobError, match=message):
        mistake()
