"""Signals, unions and `top`, against Polars, DuckDB and brute force."""

import random
from datetime import UTC, datetime, timedelta

import duckdb
import polars as pl
import pytest
from polars.testing import assert_frame_equal, assert_series_equal

import streamjoin as sj
from tests.driver import assert_same, drive, readings
from tests.support import T, public_data, write_jsonl

v = pl.col("v")
source = sj.source("s", key="k", time="ts")


def in_order(rows):
    return sorted(rows, key=lambda row: row["ts"])


def frame(values, dtype=None):
    times = [T + 1_000 * i for i in range(len(values))]
    return pl.DataFrame({"k": "a", "ts": times, "v": pl.Series(values, dtype=dtype)})


def signals_by_hand(rows):
    seen, smooth = {}, {}
    for row in in_order(rows):
        before, value = seen.setdefault(row["k"], []), row["v"]
        made = dict.fromkeys(["diff", "rate", "ewma", "gain", "wrapped"])
        made["lag"] = before[-1]["v"] if before else None
        made["lag3"] = before[-3]["v"] if len(before) > 2 else None
        made["held"] = made["lag"] if value is None else value
        if value is not None and before:
            change, seconds = value - before[-1]["v"], (row["ts"] - before[-1]["ts"]) / 1_000
            smooth[row["k"]] += (1 - 2 ** (-seconds / 4)) * (value - smooth[row["k"]])
            made |= {"diff": change, "rate": 60 * change / seconds if seconds else None}
            made |= {"gain": change if change >= 0 else value, "wrapped": change % 10}
        elif value is not None:
            smooth[row["k"]], made["gain"], made["wrapped"] = value, 0, 0
        if value is not None:
            made["ewma"] = smooth[row["k"]]
            before.append(row)
        yield row | made


@pytest.mark.parametrize("seed", range(12))
def test_signals_in_any_batches_spilled_and_restored(seed):
    rows = readings(random.Random(seed), 70)
    made = source.with_columns(
        lag=sj.lag("v"),
        lag3=sj.lag("v", 3),
        held=sj.held("v"),
        diff=sj.diff("v"),
        rate=sj.rate("v", per="1m"),
        ewma=sj.ewma("v", half_life="4s"),
        gain=sj.increase("v"),
        wrapped=sj.increase("v", rollover=10),
    )
    found = drive(sj.Job("j", {"out": made}), {"s": rows}, seed)["out"]
    assert_same(*([r | {"k": r["n"]} for r in each] for each in (found, signals_by_hand(rows))))


def test_signals_of_the_public_data_are_polars_own():
    path = public_data("PRSA_Data_Dongsi_20130301-20170228.csv")
    rows = pl.read_csv(path, null_values="NA", infer_schema_length=None)
    rows = rows.select("station", "TEMP", ts=pl.datetime("year", "month", "day", "hour"))
    made = sj.source("s", key="station", time="ts").with_columns(
        smooth=sj.ewma("TEMP", half_life="6h"), change=sj.diff("TEMP"), day=sj.lag("TEMP", 24)
    )
    temperature = pl.col("TEMP")
    wanted = rows.drop_nulls().with_columns(
        smooth=temperature.ewm_mean_by("ts", half_life="6h"),
        change=temperature.diff(),
        day=temperature.shift(24),
    )
    assert_frame_equal(made.collect(rows).drop_nulls("TEMP"), wanted)


def test_signals_are_expressions_that_nest_and_leave_no_column_behind():
    rows = frame([1, 4, 9, 16, 25])
    made = source.with_columns(sj.lag("v"), bend=sj.diff(sj.diff(v * 2)), up=v - sj.lag("v"))
    wanted = rows.with_columns(v.shift(), bend=(v * 2).diff().diff(), up=v.diff())
    assert_frame_equal(made.collect(rows), wanted)
    assert_frame_equal(source.filter(sj.diff("v") > 5).collect(rows), rows[3:])
    assert source.select(sj.diff("v")).collect(rows).columns == ["k", "v"]


@pytest.mark.parametrize(
    "values",
    [
        pl.Series([2**53 + 1, 2**53 + 4, 2**62 + 1]),
        pl.Series([200, 3, 9], dtype=pl.UInt8),
        pl.Series(["1.10", "2.35", "0.01"]).cast(pl.Decimal(38, 2)),
        pl.Series([datetime(2026, 1, d, tzinfo=UTC) for d in (1, 2, 9)]),
        pl.Series([timedelta(seconds=s) for s in (1, 5, 2)]),
    ],
    ids=lambda values: str(values.dtype),
)
def test_a_difference_is_exact_in_any_type(values):
    found = source.select(d=sj.diff("v"), lag=sj.lag("v")).collect(frame(values))
    assert found["d"].to_list() == values.diff().to_list()
    assert_series_equal(found["lag"], values.shift(), check_names=False)


def test_a_bad_reading_is_rejected_and_the_next_is_compared_with_the_one_before(tmp_path):
    values = [2**64 - 2**63 - 2, "broken", "NA", "3", 2**63 - 1]
    path = write_jsonl(
        tmp_path / "s.jsonl", [{"k": "a", "ts": T + i, "v": x} for i, x in enumerate(values)]
    )
    job = sj.Job("j", {"out": source.select(gain=sj.increase("v", rollover=2**63))})
    results = job.collect(s=path)
    assert results["out"]["gain"].to_list() == [0, None, 5, 2**63 - 4]
    assert results.rejects["reason"].to_list() == ["not a number: v"]


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (lambda: source.with_columns(v.shift()), "sj.lag"),
        (lambda: source.filter(v.diff() > 1), "sj.diff"),
        (lambda: source.with_columns(v.ewm_mean(half_life=2)), "sj.ewma"),
        (lambda: source.with_columns(v.cum_sum()), "sj.sum"),
        (lambda: source.with_columns(v.forward_fill()), "sj.held"),
        (lambda: source.reduce("1h", m=sj.mean(sj.diff("v"))), "goes in with_columns"),
        (lambda: sj.source("s").with_columns(sj.lag("v")), "needs event time"),
        (lambda: sj.lag("v", 0), "from 1 to"),
        (lambda: sj.ewma("v", half_life="soon"), "not a duration"),
        (lambda: sj.increase("v", rollover=-1), "above zero"),
        (lambda: source.with_columns(sj.diff(pl.all())), "one column"),
        (lambda: sj.union(source, source.key_by("n")), "same key"),
        (lambda: source.top(3, by="v", window="5rows"), "time windows"),
    ],
)
def test_a_mistake_is_told_with_its_remedy(make, told):
    with pytest.raises(sj.JobError, match=told):
        make()


@pytest.mark.parametrize("seed", range(4))
def test_a_union_has_every_row_and_feeds_any_step(seed):
    rng = random.Random(seed)
    a, b = readings(rng, 30), [row | {"w": row["n"]} for row in readings(rng, 30)]
    both = sj.union(source, sj.source("b", key="k", time="ts"))
    outputs = {"rows": both, "sums": both.reduce("all", slide="1m", n=sj.count(), w=sj.sum("w"))}
    found = drive(sj.Job("j", outputs), {"s": a, "b": b}, seed)
    assert sorted(map(str, found["rows"])) == sorted(map(str, a + b))
    assert {row["k"]: (row["n"], row["w"]) for row in found["sums"]} == {
        k: (sum(r["k"] == k for r in a + b), sum(r["w"] for r in b if r["k"] == k))
        for k in ("k0", "k1", "k2")
    }


@pytest.mark.parametrize("per", [None, "k"])
@pytest.mark.parametrize("seed", range(6))
def test_top_is_duckdbs_row_number(seed, per):
    rows = readings(random.Random(seed), 80)
    job = sj.Job("j", {"out": source.top(3, by="v", window="20s", per=per)})
    table = pl.DataFrame(rows, {"k": str, "ts": int, "v": float, "n": int})  # noqa: F841
    wanted = duckdb.sql(f"""
        select *, ts // 20000 * 20000 as window_start, ts // 20000 * 20000 + 20000 as window_end,
            row_number() over (partition by ts // 20000, {per or "0"} order by v desc, ts, n) rank
        from "table" where v is not null qualify rank <= 3""")
    assert_same(drive(job, {"s": rows}, seed)["out"], wanted.pl().to_dicts())


def test_top_of_a_windows_results_keeps_their_bounds_only_if_they_differ():
    rows = pl.DataFrame({"k": ["a", "b", "b"], "ts": [T, T, T + 60_000], "v": [5, 3, 9]})
    minutes = source.reduce("1m", high=sj.max("v"))
    same = minutes.top(1, by="high", window="1m").collect(rows)
    assert same.columns == ["window_start", "window_end", "rank", "k", "high"]
    assert same["high"].to_list() == [5, 9]
    (best,) = minutes.top(1, by=-pl.col("high"), window="1h").collect(rows).to_dicts()
    assert (best["k"], best["window_end"], best["s_window_end"]) == ("b", T + 3_600_000, T + 60_000)
    assert minutes.top(1, by="high", window="1m").collect(rows[:0]).columns == same.columns
