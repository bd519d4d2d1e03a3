"""Late rows, retractions and tables that follow time, in cases with known answers."""

import asyncio
import json
import logging
import random
from collections import Counter
from datetime import UTC, datetime
from itertools import accumulate

import polars as pl
import pytest

import streamjoin as sj
from streamjoin.operators.corrections.rows import StreamHistory
from tests import support
from tests.support import T, cli, create_topic, parse, produce
from tests.test_correction_properties import messages

MINUTE, HOUR = 60_000, 3_600_000
NOW = datetime.fromtimestamp((T + 48 * HOUR) / 1_000, UTC)
v = pl.col("v")


def source(name="a"):
    return sj.source(name, key="k", time="ts")


def at(minute, value=1, k="x"):
    return {"k": k, "ts": T + round(minute * MINUTE), "v": value}


def clock(minute):
    """Rows of two other devices, which move the time on."""
    return [at(minute, 0, "live"), at(minute, 0, "other")]


def of(rows, *names, k="x"):
    found = [tuple(row.get(name) for name in names) for row in rows if row["k"] == k]
    return sorted((each if len(names) > 1 else each[0] for each in found), key=str)


def job_of(stream, **timing):
    return sj.Job("job", {"out": stream}, **timing)


def energy(**timing):
    return job_of(source().reduce("15m", kwh=sj.sum("v")), **timing)


async def meter(topics):
    """It sends for 5 minutes, is cut off for 20, and then sends its buffer."""
    await topics.send("a", [at(minute) for minute in range(5)])
    await topics.send("a", clock(25))
    await topics.send("a", [at(minute) for minute in range(5, 25)])
    await topics.send("a", clock(40))


async def test_a_meters_buffer_corrects_its_window_once(caplog):
    caplog.set_level(logging.INFO, "streamjoin")
    async with sj.in_memory(energy(), now=NOW) as topics:
        await meter(topics)
        assert [row["kwh"] for row in topics.rows("out") if row["k"] == "x"] == [5, 15, 10]
        assert topics.rows("out.retractions") == topics.rows("out")[:1]
        assert (of(topics.latest("out"), "kwh"), topics.rejects()) == ([10, 15], [])
        counts = topics.worker.context.stats.counts
        assert (counts.late, counts.retracted) == ({"reduce": 10}, {"out": 1})
    assert caplog.text.count("may upsert by k, window_start") == 1


async def test_without_corrections_there_is_no_topic_for_them(caplog):
    async with sj.in_memory(energy(correct_for="0"), now=NOW) as topics:
        await meter(topics)
        assert of(topics.latest("out"), "kwh") == [10, 5]
        assert "out.retractions" not in topics.cluster.topics
    assert "--correct-for is 0" in caplog.text


async def test_a_row_beyond_the_horizon_is_rejected_and_one_within_it_is_not(caplog):
    async with sj.in_memory(energy(correct_for="1h", lateness="0s"), now=NOW) as topics:
        await topics.send("a", [at(50), *clock(120)])
        await topics.send("a", [at(59.99), at(60, 7)])
        assert of(topics.latest("out"), "kwh") == [1, 7]
        assert [(r["reason"], r["position"]["offset"]) for r in topics.rejects()] == [("late", 3)]
    assert "--correct-for is 1h" in caplog.text


async def test_a_trip_three_hours_old_on_two_topics():
    paired = sj.join(source("speed"), source("fuel"), asof=True)
    job = job_of(paired.reduce(gap="5m", n=sj.count(), fuel=sj.min("fuel_v")))
    async with sj.in_memory(job, now=NOW) as topics:
        for name in ("speed", "fuel"):
            await topics.send(name, clock(200))
        await topics.send("speed", [at(minute, 50) for minute in range(10, 20)])
        await topics.send("fuel", [at(minute, 90 - minute) for minute in range(10, 20, 3)])
        assert of(topics.latest("out"), "n", "fuel") == [(10, 71)]


async def test_a_late_row_counts_in_all_its_windows():
    job = job_of(source().reduce("24h", slide="1m", n=sj.count()), lateness="0s")
    async with sj.in_memory(job, now=NOW) as topics:
        await topics.send("a", clock(10))
        await topics.send("a", [at(7)])
        assert len(of(topics.latest("out"), "n")) == 3
        await topics.send("a", clock(25 * 60))
        assert of(topics.latest("out"), "n") == [1] * 24 * 60


@pytest.mark.parametrize("sends", [1, 30])
async def test_a_backlog_and_a_live_run_count_the_same_late_rows(sends):
    numbers = pl.int_range(300_000, eager=True)
    rows = pl.DataFrame(
        {
            "k": numbers % 10,
            "ts": T + numbers * 100 - (numbers % 150 == 7).cast(pl.Int64) * 10 * MINUTE,
            "v": numbers % 13,
        }
    )
    async with sj.in_memory(energy(), now=NOW) as topics:
        for some in rows.iter_slices(len(rows) // sends):
            await topics.send("a", some)
        await topics.restart(until_end=True)
        await topics.finished()
        expected = rows.group_by("k", pl.col("ts") // 900_000 * 900_000).agg(v.sum())
        found = [(row["k"], row["window_start"], row["kwh"]) for row in topics.latest("out")]
        assert sorted(found) == sorted(expected.rows())


async def test_a_buffer_after_the_live_reading_joins_two_sessions():
    async with sj.in_memory(job_of(source().reduce(gap="3m", n=sj.count())), now=NOW) as topics:
        await topics.send("a", [at(0), at(1), at(9), *clock(10.5)])
        await topics.send("a", [at(3), at(5), at(7)])
        assert topics.latest("out") == []
        await topics.send("a", clock(20))
        assert of(topics.latest("out"), "n") == [6]


async def test_a_late_partner_retracts_an_outer_row_with_the_columns_that_it_had():
    job = job_of(sj.join(source("a"), source("b"), within="1m", how="left"))
    async with sj.in_memory(job, now=NOW) as topics:
        await topics.send("a", [at(0), *clock(10)])
        await topics.send("b", clock(10))
        await topics.send("b", [at(0.5, 2) | {"unit": "C"}])
        assert topics.rows("out.retractions") == [
            {"k": "x", "ts": T, "a_ts": T, "a_v": 1} | {"b_ts": None, "b_v": None}
        ]
        assert of(topics.latest("out"), "b_v", "b_unit") == [(2, "C")]


async def test_a_result_that_does_not_change_is_not_written_again():
    both = source().reduce("5m", top=sj.max("v"), n=sj.count(), spread=sj.std("v"))
    async with sj.in_memory(job_of(both.select("window_start", "top")), now=NOW) as topics:
        await topics.send("a", [at(0, 9), *clock(10)])
        await topics.send("a", [at(1, 3)])
        assert (of(topics.rows("out"), "top"), topics.rows("out.retractions")) == ([9], [])


async def test_a_row_that_changed_only_in_form_can_still_be_retracted():
    totals = source().reduce("15m", kwh=sj.sum("v"), n=sj.count()).filter(pl.col("n") > 0)
    async with sj.in_memory(job_of(totals.select("kwh")), now=NOW) as topics:
        await topics.send("a", [at(1, 7), *clock(30)])
        await topics.send("a", [at(2, 0.0)])
        await topics.send("a", [at(3, 1)])
        assert of(topics.latest("out"), "kwh") == [8]


async def test_a_bad_late_row_is_rejected_once():
    async with sj.in_memory(energy(), now=NOW) as topics:
        await topics.send("a", [at(0), *clock(20)])
        await topics.send("a", [at(1, "broken"), at(2)])
        await topics.send("a", [at(3)])
        assert of(topics.latest("out"), "kwh") == [3]
        assert [row["position"]["offset"] for row in topics.rejects()] == [3]


async def test_a_late_sensor_changes_a_fused_value():
    fused = sj.fuse(source(), sensor="s", value="v", window="5m", order="merge-reduce", align="1m")
    async with sj.in_memory(job_of(fused), now=NOW) as topics:
        await topics.send("a", [row | {"s": "one"} for row in (at(0, 10), *clock(10))])
        await topics.send("a", [at(0.5, 20) | {"s": "two"}])
        assert of(topics.latest("out"), "value", "sensors") == [(15, 2)]


async def test_the_budget_shortens_the_horizon_and_recovery_repeats_it(caplog):
    job = job_of(source().reduce("1m", n=sj.count()))
    async with sj.in_memory(job, now=NOW, correct_budget=100_000) as topics:
        for minute in range(60):
            await topics.send("a", [at(minute, k=f"{minute}-{n}") for n in range(100)])
            await topics.send("a", [at(minute - 2), at(minute - 30, k="old")])
        status = topics.worker.context.stats.tasks[0]
        assert 2 * MINUTE < status["horizon"] // 10**6 < 30 * MINUTE
        assert status["history"] < 120_000
        rejected = len(topics.rejects())
        await topics.restart(crash=True, correct_budget=1e9)
        await topics.restart(until_end=True)
        assert len(of(topics.latest("out"), "n")) == 60
        assert len(of(topics.latest("out"), "n", k="old")) == 60 - rejected < 30
    assert "--correct-budget holds" in caplog.text


@pytest.mark.parametrize("window", [{"window": "15m"}, {"window": "1h"}, {"gap": "8m"}])
@pytest.mark.parametrize("crash", [False, True])
async def test_corrections_that_are_turned_on_begin_from_then(window, crash):
    def counting(correct_for):
        return job_of(source().reduce(**window, n=sj.count()), correct_for=correct_for)

    async with sj.in_memory(counting("0"), now=NOW) as topics:
        await topics.send("a", [at(0), at(62), at(64), *clock(64)])
        await topics.restart(counting("7d"), crash=crash)
        await topics.send("a", [at(125), *clock(200)])
        await topics.send("a", [at(1), at(126)])
        assert of(topics.latest("out"), "n") == [1, 2, 2]
        assert [json.loads(row["raw"]) for row in topics.rejects()] == [at(1)]


async def test_an_edit_does_not_retract_a_row_in_another_form_than_it_was_written():
    def scaled(factor):
        return job_of(source().reduce("15m", kwh=sj.sum("v")).select(wh=pl.col("kwh") * factor))

    async with sj.in_memory(scaled(1), now=NOW) as topics:
        await topics.send("a", [at(0), *clock(20)])
        await topics.restart(scaled(1_000))
        await topics.send("a", [at(61), *clock(90)])
        await topics.send("a", [at(1), at(62)])
        assert of(topics.latest("out"), "wh") == [1, 2_000]
        assert of(topics.rows("out.retractions"), "wh") == [1_000]


def alarms(**table):
    limits = sj.table("limits", key="k", **table)
    return job_of(sj.join(source(), limits).filter(pl.col("a_v") > pl.col("limits_v")))


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize(("table", "expected"), [({}, [32, 34]), ({"latest": True}, None)])
async def test_a_reading_meets_the_limit_of_its_time(replayed, table, expected):
    async with sj.in_memory(alarms(**table), now=NOW) as topics:
        await topics.send("limits", [{"k": "x", "v": 30}], key="x", timestamp=T)
        await topics.send("a", [at(1, 32)])
        await topics.send("limits", [{"k": "x", "v": 35}], key="x", timestamp=T + 3 * MINUTE)
        await topics.send("a", [at(2, 34), at(4, 33)])
        output = "again" if replayed else "out"
        if replayed:
            await topics.restart(sj.Job("again", {"again": alarms(**table).outputs["out"]}))
        assert of(topics.latest(output), "a_v") == (expected or ([] if replayed else [32]))


async def test_a_limit_that_comes_late_holds_from_its_time_on():
    job = job_of(sj.join(source(), source("limits"), asof=True))
    async with sj.in_memory(job, now=NOW) as topics:
        await topics.send("limits", [at(0, 30), *clock(9)])
        await topics.send("a", [at(4), at(6), *clock(9)])
        await topics.send("limits", [at(5, 35), *clock(20)])
        await topics.send("a", [at(12), *clock(20)])
        assert of(topics.latest("out"), "limits_v") == [30, 35, 35]


@pytest.mark.parametrize("seed", range(2))
async def test_versions_in_any_order_equal_brute_force(seed):
    """Versions are keyed by a rule, which may move to another key or be deleted."""
    rng = random.Random(seed)
    joined = sj.join(source(), sj.table("rules", key="k"), how="left")
    totals = joined.reduce("5m", n=sj.count(), total=sj.sum("rules_v"))
    looked_up = sj.join(totals.named("t"), sj.table("rules", key="k"))
    job = sj.Job("job", {"out": joined, "again": looked_up})
    versions, rows = {}, []
    async with sj.in_memory(job, now=NOW, partitions=2, parallelism=1 + seed % 3) as topics:
        for n in range(25):
            rule, minute, k = rng.choice("pqr"), rng.randrange(12) * 3, rng.choice("xy")
            version = None if n and rng.random() < 0.2 else {"k": k, "v": n}
            versions.setdefault(rule, {})[minute] = version
            await topics.send("rules", [version], key=rule, timestamp=T + minute * MINUTE)
            new = [at(rng.randrange(-3, 40), len(rows) + i, rng.choice("xy")) for i in range(2)]
            await topics.send("a", new, partition=n % 2)
            rows += new
            if rng.random() < 0.12:
                await topics.restart(crash=rng.random() < 0.5, parallelism=rng.randint(1, 3))
        await topics.restart(until_end=True)
        await topics.finished()
        found, again = topics.latest("out"), topics.latest("again")

    def met(k, ts):
        for own in versions.values():
            version = own[max((m for m in own if T + m * MINUTE <= ts), default=min(own))]
            if version and version["k"] == k:
                yield version["v"]

    pairs = [(row, value) for row in rows for value in [*met(row["k"], row["ts"])] or [None]]
    assert Counter((row["a_v"], row.get("rules_v")) for row in found) == Counter(
        (row["v"], value) for row, value in pairs
    )
    counts = Counter((row["k"], (row["ts"] // 300_000 + 1) * 300_000) for row, _ in pairs)
    assert Counter((r["k"], r["t_window_end"], r["t_n"], r["rules_v"]) for r in again) == Counter(
        (k, end, n, value) for (k, end), n in counts.items() for value in met(k, end - 1)
    )


def test_a_table_in_a_file_follows_its_time_column(tmp_path):
    limits = support.write_jsonl(tmp_path / "limits.jsonl", [at(3, 35), at(1, 30)])
    readings = support.write_jsonl(tmp_path / "a.jsonl", [at(0), at(2), at(3)])
    common = "join", readings, "--table", f"limits={limits}", "--key", "k", "--time", "ts"
    found = parse(cli(*common, "--time", "limits=ts").stdout)
    assert [row["limits_v"] for row in found] == [30, 30, 35]


async def test_a_late_row_meets_its_version_of_a_table_in_a_file(tmp_path):
    limits = support.write_jsonl(tmp_path / "limits.jsonl", [at(0, 10), at(20, 20), at(40, 30)])
    job = job_of(sj.join(source(), sj.table("limits", key="k", time="ts")))
    async with sj.in_memory(job, now=NOW, inputs={"limits": limits}) as topics:
        await topics.send("a", [at(45), *clock(60)])
        await topics.send("a", [at(5)])
        await topics.restart()
        await topics.send("a", [at(25)])
        assert of(topics.latest("out"), "limits_v") == [10, 20, 30]


async def test_an_edit_to_a_functions_code_starts_the_horizon_anew():
    def job(function):
        return job_of(source().reduce("15m", kwh=sj.sum("v")).map_rows(function))

    async with sj.in_memory(job(lambda row: {"wh": row["kwh"] * 100}), now=NOW) as topics:
        await topics.send("a", [at(1), *clock(30)])
        await topics.restart(job(lambda row: {"wh": row["kwh"] * 100}))
        await topics.send("a", [at(2)])
        await topics.restart(job(lambda row: {"wh": row["kwh"] * 1_000}))
        await topics.send("a", [at(3)])
        assert of(topics.latest("out"), "wh") == [200]
        assert [each["reason"] for each in topics.rejects()] == ["late"]


async def test_a_table_is_read_anew_when_its_rule_changes():
    async with sj.in_memory(alarms(latest=True), now=NOW) as topics:
        await topics.send("limits", [{"k": "x", "v": 30}], key="x", timestamp=T)
        await topics.send("limits", [{"k": "x", "v": 35}], key="x", timestamp=T + 3 * MINUTE)
        await topics.restart(alarms())
        await topics.send("a", [at(2, 34)])
        await topics.restart(alarms(latest=True))
        await topics.send("a", [at(2, 33), at(2, 36)])
        assert of(topics.latest("out"), "a_v", "limits_v") == [(34, 30), (36, 35)]


def hourly(column="kwh", **timing):
    quarters = sj.source("out", key="k", time="window_start")
    outputs = {"hours": quarters.reduce("1h", kwh=sj.sum(column)), "copy": quarters}
    return sj.Job("hourly", outputs, **timing)


@pytest.mark.parametrize("parallelism", [1, 2])
async def test_retractions_reach_another_job(parallelism):
    async with sj.in_memory(energy(), now=NOW) as topics:
        await meter(topics)
        await topics.send("a", clock(600))
        await topics.send("a", clock(700))
        # In the backlog, its own horizon would be past the first hour after one fetch.
        await topics.restart(hourly(correct_for="2h"), parallelism=parallelism)
        assert of(topics.latest("hours"), "kwh") == [25]
        await topics.restart(energy(), parallelism=1)
        await topics.send("a", [at(601), *clock(800)])
        await topics.send("a", [at(602)])
        await topics.restart(hourly(correct_for="2h"), parallelism=parallelism, until_end=True)
        await topics.finished()
        assert of(topics.latest("hours"), "kwh") == [2, 25]
        assert of(topics.latest("copy"), "kwh") == [10, 15, 2]


@pytest.mark.parametrize("parallelism", [1, 2])
async def test_a_job_that_starts_before_the_one_that_feeds_it_takes_retractions(parallelism):
    async with sj.in_memory(hourly(), now=NOW, parallelism=parallelism) as later:
        first = sj.in_memory(energy(), now=NOW)
        first.cluster = later.cluster
        async with first:
            await meter(first)
            await first.send("a", clock(100))
            await first.send("a", clock(200))
        await later.settle()
        assert of(later.latest("hours"), "kwh") == [25]
        assert of(later.latest("copy"), "kwh") == [10, 15]
        assert later.rejects() == []


@pytest.mark.parametrize("parallelism", [1, 2])
async def test_a_table_takes_the_retractions_of_another_job(parallelism):
    """Its versions are the quarters with an odd total, which come, go, and come back."""
    odd = job_of(source().reduce("15m", kwh=sj.sum("v")).filter(pl.col("kwh") % 2 == 1))
    table = sj.table("out", key="k", time="window_start")
    met = sj.Job("met", {"met": sj.join(source("b"), table, how="left")})
    totals = {0: 0, 15: 0}
    async with sj.in_memory(odd, now=NOW) as topics:
        await topics.send("a", clock(60))
        await topics.restart(met, parallelism=parallelism)
        await topics.send("b", [at(5), at(20), *clock(60)])
        for late in [(0, 1), (15, 3)], [(15, 1)], [(0, 2), (0, -2), (15, 1)], [(0, 1)], [(15, 1)]:
            await topics.restart(odd, parallelism=1)
            for quarter, value in late:
                await topics.send("a", [at(quarter, value)])
                totals[quarter] += value
            await topics.restart(met, parallelism=parallelism)
            await topics.restart(crash=True, parallelism=3 - parallelism)
            versions = [total for total in totals.values() if total % 2] or [None]
            found = {
                row["b_ts"]: row.get("out_kwh") for row in topics.latest("met") if row["k"] == "x"
            }
            assert found == {at(5)["ts"]: versions[0], at(20)["ts"]: versions[-1]}


async def test_a_version_from_beyond_the_horizon_is_met_by_every_row_within_it():
    job = job_of(sj.join(source(), sj.table("t", key="k", time="ts")), correct_for="1h")
    async with sj.in_memory(job, now=NOW) as topics:
        await topics.send("t", [at(0, 10)])
        await topics.send("a", [at(20), at(170), *clock(200)])
        await topics.send("t", [at(10, 20)])
        await topics.send("a", [at(210)])
        assert of(topics.latest("out"), "t_v") == [10, 20, 20]


async def test_a_retraction_follows_its_row_after_the_topic_has_gained_partitions():
    keys = [f"k{n}" for n in range(20)]
    async with sj.in_memory(energy(), now=NOW, parallelism=2) as topics:
        for minute, count in (0, 3), (60, 5):
            await topics.send("a", [at(minute, k=k) for k in keys] + clock(minute + 30))
            await topics.cluster.grow("out", count)
            await topics.restart(crash=count == 3)
        await topics.send("a", [at(120, k=k) for k in keys] + clock(150))
        await topics.restart(parallelism=1)
        await topics.send("a", [at(minute, 2, k) for k in keys for minute in (1, 61, 121)])
        retracted = messages(topics, "out.retractions")
        assert retracted.total() == 60 and not retracted - messages(topics, "out")
        assert {number for number, *_ in retracted} == set(range(5))
        assert [of(topics.latest("out"), "kwh", k=k) for k in keys] == [[3, 3, 3]] * 20


async def test_a_job_without_a_time_retracts_the_very_bytes_that_it_wrote():
    first = job_of(source().drop_duplicates())
    copy = sj.Job("copy", {"copy": sj.source("out", key="k").filter(v > 0)})
    async with sj.in_memory(first, now=NOW, partitions=2) as topics:
        await topics.send("a", [at(1), *clock(30)], partition=1)
        await topics.send("a", clock(30))
        await topics.send("a", [{"note": "n"} | at(2)])
        await topics.restart(copy)
        await topics.restart(first)
        await topics.send("a", [at(1, 100)])
        await topics.restart(copy)
        assert of(topics.latest("copy"), "v") == [1, 100]
        assert messages(topics, "copy.retractions").total() == 1
        assert not messages(topics, "copy.retractions") - messages(topics, "copy")


async def test_a_reading_that_is_an_outlier_no_longer_leaves_the_rejects():
    fused = sj.fuse(source(), sensor="s", value="v", window="5m", order="reduce-merge", outliers=3)
    early = [
        at(0, value) | {"s": name} for name, value in zip("abcd", (10, 11, 12, 50), strict=True)
    ]
    late = [
        at(1, value) | {"s": name} for name, value in zip("efgh", (49, 50, 51, 52), strict=True)
    ]

    def outliers(rejects):
        return sorted(each["reason"] for each in rejects)

    async with sj.in_memory(job_of(fused), now=NOW) as topics:
        await topics.send("a", early + [row | {"s": "a"} for row in clock(20)])
        assert outliers(topics.rejects()) == ["outlier: d"]
        await topics.restart()
        await topics.send("a", late)
        await topics.send("a", late[:1])
        assert outliers(topics.rejects()) == ["outlier: a", "outlier: b", "outlier: c"]
        assert len(topics.rows("out.rejects")) == 4


async def test_a_late_row_refreshes_the_early_results():
    job = job_of(source().reduce("20m", slide="10m", early="1s", s=sj.sum("v")))
    async with sj.in_memory(job, now=NOW) as topics:
        await topics.send("a", [at(15), *clock(25)])
        await topics.advance("2s")
        await topics.send("a", [at(16, 5)])
        await topics.advance("2s")
        assert [r["s"] for r in topics.rows("out") if r["k"] == "x" and not r["final"]][-1] == 6


@pytest.fixture
def lengths(monkeypatch):
    """How many rows each read of a history gives."""
    found, read = [], StreamHistory.read

    def counting(*arguments):
        rows = read(*arguments)
        found.append(0 if rows is None else len(rows))
        return rows

    monkeypatch.setattr(StreamHistory, "read", counting)
    return found


@pytest.mark.parametrize(
    "window",
    [
        {"gap": "90s"},
        {"window": "5rows", "slide": "1rows"},
        {"window": "5rows", "slide": "3rows"},
        {"window": "4rows", "forget": "90s"},
        {"window": "2m", "slide": "1m", "fill": "previous"},
        {"window": "1m", "fill": "linear"},
    ],
)
async def test_a_correction_goes_back_only_as_far_as_it_must(window, lengths):
    rng = random.Random(1)
    minutes = accumulate(rng.choice([0, 0.5, 0.5, 1, 3]) for _ in range(1_000))
    rows = [at(minute, rng.choice([None, "bad", *range(6)])) for minute in minutes]
    job = job_of(source().reduce(**window, s=sj.sum("v"), n=sj.count()))
    async with sj.in_memory(job, now=NOW) as topics:
        await topics.send("a", rows)
        for back in rng.sample(range(5, 60), 8):
            rows.append(rows[999 - back] | {"ts": rows[999 - back]["ts"] + back, "v": back})
            await topics.send("a", rows[-1:])
        assert 0 < max(lengths) < 400
        await topics.restart(until_end=True)
        await topics.finished()
        names = "window_start", "window_end", "s", "n"
        usable = [row for row in rows if row["v"] != "bad"]
        assert Counter(of(topics.latest("out"), *names)) == Counter(
            job.collect(a=usable)["out"][names].rows()
        )


@pytest.mark.parametrize(
    ("stream", "names"),
    [
        (source().with_columns(d=sj.diff("v"), back=sj.lag("v", 3)), ("ts", "d", "back")),
        (sj.join(source(), source("b"), asof=True, how="left"), ("ts", "a_v", "b_v")),
        (sj.join(source(), source("b"), last=3), ("ts", "a_v", "b_v")),
    ],
)
async def test_nor_does_one_of_signals_or_of_the_last_partners(stream, names, lengths):
    rng, job = random.Random(2), job_of(stream)
    sent = {
        name: [at(m + rng.randrange(2) / 2, rng.choice([None, *range(6)])) for m in range(1_000)]
        for name in ("a", "b")[: 1 + ("b_v" in names)]
    }
    async with sj.in_memory(job, now=NOW) as topics:
        for name, rows in sent.items():
            await topics.send(name, rows)
        for back in rng.sample(range(5, 60), 6):
            sent[name := rng.choice(list(sent))].append(at(999 - back, back))
            await topics.send(name, sent[name][-1:])
        assert 0 < max(lengths) < 400
        await topics.restart(until_end=True)
        await topics.finished()
        expected = job.collect(**sent)["out"][names].rows()
        assert Counter(of(topics.latest("out"), *names)) == Counter(expected)


async def test_a_job_that_cannot_take_retractions_says_so():
    async with sj.in_memory(energy(), now=NOW) as topics:
        await meter(topics)
        await topics.restart(hourly(correct_for="0"))
        (reject,) = (each for each in topics.rejects() if each["reason"].startswith("correction"))
        assert json.loads(reject["raw"])["kwh"] == 5
        joined = sj.Job("joined", {"joined": sj.join(source("b"), sj.table("out", key="k"))})
        with pytest.raises(sj.JobError, match="give the table a time"):
            await topics.restart(joined)
        stamped = sj.source("out", time="_timestamp").reduce("1h", kwh=sj.sum("kwh"))
        with pytest.raises(sj.JobError, match="_timestamp is not their row's"):
            await topics.restart(sj.Job("stamped", {"stamped": stamped}))
        untimed = sj.join(sj.source("out", key="k"), sj.table("rooms", key="k"))
        with pytest.raises(sj.JobError, match="give its source a time"):
            await topics.restart(sj.Job("untimed", {"untimed": untimed}))


async def test_a_file_that_catches_up_has_only_the_rows_that_stand(tmp_path):
    path = tmp_path / "copy.jsonl"
    async with sj.in_memory(energy(), now=NOW) as topics:
        await meter(topics)
        copy = sj.Job("copy", {"copy": sj.source("out", key="k", time="window_start")})
        await topics.restart(copy, catch_up=True, outputs={"copy": path})
        await topics.finished()
    assert of(parse(path.read_text()), "kwh", "_retracted") == [(10, None), (15, None)]


async def test_standard_output_marks_retractions(capfd):
    async with sj.in_memory(energy(), now=NOW, outputs={"out": "-"}) as topics:
        await meter(topics)
        seen = [row for row in parse(capfd.readouterr().out) if row["k"] == "x"]
        marks = [(row["kwh"], row.get("_retracted")) for row in seen]
        assert marks == [(5, None), (5, True), (15, None), (10, None)]


@pytest.mark.parametrize(
    ("stream", "expected"),
    [
        (
            source().reduce("1h", n=sj.count()).with_columns(m=pl.lit(1)),
            "upsert by k, window_start",
        ),
        (source().reduce("1h", n=sj.count()).rollup("1d"), "upsert by k, window_start"),
        (source().reduce("1h", n=sj.count()).filter(pl.col("n") < 9), "must subtract"),
        (source().reduce("1h", n=sj.count()).select("n"), "must subtract"),
        (source().reduce(gap="1h", n=sj.count()), "must subtract"),
        (sj.join(source(), source("b"), within="1s", how="left"), "must subtract"),
        (sj.join(source(), source("b"), within="1s"), "never retracted"),
        (source().filter(v > 1), "never retracted"),
    ],
)
def test_explain_says_what_a_consumer_must_do(stream, expected):
    assert expected in sj.explain(job_of(stream))


def test_outages_delay_a_sensors_readings_and_lose_none():
    steady, flaky = (sj.Sensors(rooms=50, outages=share, outage=MINUTE) for share in (0, 0.2))
    rows = pl.concat(flaky.blocks(200_000)).with_columns(delay=pl.col("arrival") - pl.col("ts"))
    assert 0.15 < (rows["delay"] > 0).mean() < 0.25
    assert 59_000 < rows["delay"].max() <= MINUTE
    early = pl.col("ts") < T + 30 * MINUTE
    both = rows.drop("arrival", "room number", "delay"), steady.frame(200_000)
    assert both[0].filter(early).sort("ts", "room").equals(both[1].filter(early).sort("ts", "room"))


def test_on_kafka(broker, tmp_path):
    """The bytes and the header, a job that reads them, a file, `status`, and `async for`."""
    meters = create_topic(broker, "meters", 3)
    kwh = f"kafka://{broker.address}/kwh"
    quarters = "reduce", meters, "--key", "k", "--time", "ts", "--window", "15m"
    quarters += "--agg", "sum:v", "--idle", "1ms"

    def everywhere(minute):
        for partition in range(3):
            produce(broker, "meters", clock(minute), partition=partition)

    produce(broker, "meters", [at(minute) for minute in range(5)], key="k")
    everywhere(25)
    cli(*quarters, "-o", kwh, "--catch-up", "--name", "quarters")
    produce(broker, "meters", [at(minute) for minute in range(5, 25)], key="k")
    everywhere(40)
    cli(*quarters, "-o", kwh, "--catch-up", "--name", "quarters")
    (retraction,) = support.messages(broker, "kwh.retractions")
    first = next(each for each in support.messages(broker, "kwh") if each.key() == b"x")
    assert (retraction.key(), retraction.value()) == (first.key(), first.value())
    ((name, place),) = retraction.headers()
    partition, bound = map(int, place.split(b":"))
    assert (name, partition) == ("streamjoin.row", first.partition())
    assert partition == retraction.partition() and first.offset() < bound

    (status,) = parse(cli("status", "quarters", "--brokers", broker.address, "--json").stdout)
    assert (status["totals"]["retracted"], status["horizon"]) == ({kwh: 1}, 7 * 24 * HOUR * 10**6)
    inputs = {"inputs": {"out": kwh}, "until_end": True}
    files = {name: tmp_path / f"{name}.jsonl" for name in ("hours", "copy")}
    hourly("v_sum").run(**inputs, outputs=files)
    assert of(parse(files["hours"].read_text()), "kwh") == [25]
    assert of(parse(files["copy"].read_text()), "v_sum") == [10, 15]

    async def listen():
        seen = []
        async with energy(idle="1h").start(inputs={"a": meters}) as running, asyncio.timeout(60):
            async for row in running.rows():
                if row["k"] == "x" and row["window_start"] == T:
                    seen.append((row["kwh"], row.get("_retracted")))
                    if seen == [(15, None)]:
                        produce(broker, "meters", [at(1.5)], key="k")
                    if row["kwh"] == 16:
                        break
        return seen

    assert asyncio.run(listen()) == [(15, None), (15, True), (16, None)]
