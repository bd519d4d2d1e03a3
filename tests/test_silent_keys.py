"""A key that falls silent holds back neither later steps nor the history."""

import random
from datetime import UTC, datetime

import polars as pl
import pytest

import streamjoin as sj
from tests.driver import assert_same
from tests.support import T
from tests.test_correction_properties import run_live

SOURCE = sj.source("in", key="k", time="ts")
NOW = datetime.fromtimestamp(T / 1e3 + 86_400, UTC)
HELD = SOURCE.reduce("1m", m=sj.time_weighted_mean("v"))
LINEAR = SOURCE.reduce("1m", fill="linear", m=sj.mean("v"))
GAPS = {"held": HELD, "previous": SOURCE.reduce("1m", fill="previous", m=sj.mean("v"))}


def rows(keys, minutes, value=1):
    return [{"k": key, "ts": T + 60_000 * at, "v": value} for at in minutes for key in keys]


def of(key, found, column="m"):
    own = (row for row in found if row["k"] == key)
    return sorted(((row["window_end"] - T) // 60_000, row[column]) for row in own)


@pytest.mark.parametrize(("step", "parallelism"), [("held", 1), ("previous", 3)])
async def test_later_steps_go_on_and_take_the_gap_when_its_key_returns(step, parallelism):
    outputs = {
        "alarms": GAPS[step].alert(pl.col("m") > 5),
        "sums": GAPS[step].reduce("5m", m=sj.sum("m")),
        "all": GAPS[step].key_by().reduce("5m", n=sj.count()),
    }
    async with sj.in_memory(sj.Job("j", outputs), now=NOW, parallelism=parallelism) as topics:
        await topics.send("in", rows("a", [0], 2) + rows("bc", range(8)))
        await topics.send("in", rows("bc", range(8, 13), 9))
        assert of("b", topics.rows("alarms"), "state") == [(9, "raised")]
        assert of("b", topics.rows("sums")) == [(5, 5), (10, 21)]
        await topics.restart(crash=True)
        await topics.send("in", rows("abc", range(13, 18), 9))
        assert of("a", topics.rows("alarms"), "state") == [(14, "raised")]
        assert of("a", topics.latest("sums")) == [(5, 10), (10, 10), (15, 24)]
        assert [row["n"] for row in topics.latest("all")] == [15, 15, 15]
        assert not topics.rejects()


@pytest.mark.parametrize("to_file", [False, True])
async def test_a_gap_beyond_the_horizon_is_still_corrected(to_file, tmp_path):
    outputs = {"out": LINEAR, "sums": LINEAR.reduce("5m", m=sj.sum("m"))}
    job = sj.Job("j", outputs | {"mapped": LINEAR.map_rows(dict), "f": LINEAR}, correct_for="10m")
    places = {"f": f"{tmp_path}/*.parquet"} if to_file else {}
    async with sj.in_memory(job, now=NOW, outputs=places) as topics:
        await topics.send("in", rows("a", [0], 0) + rows("bc", range(60)))
        await topics.send("in", rows("abc", range(60, 64), 60))
        await topics.send("in", rows("a", [55], 110))
        line = [2 * at for at in range(56)] + [100, 90, 80, 70, 60, 60]
        assert [m for _, m in of("a", topics.latest("out"))] == pytest.approx(line)
        assert [at for at, _ in of("a", topics.latest("mapped"))] == list(range(1, 63))
        sums = [m for _, m in of("a", topics.latest("sums"))]
        if to_file:
            written = topics.worker.working[0].task.graph.stateful["ledger of f"].passed()
            assert written > (T + 45 * 60_000) * 10**6
            assert sums[-1] == pytest.approx(sum(line[55:60]))
            assert {each["reason"] for each in topics.rejects()} == {"late", "late: a retraction"}
        else:
            assert sums == pytest.approx([sum(line[at : at + 5]) for at in range(0, 60, 5)])
            assert not topics.rejects()


async def test_the_history_keeps_to_its_budget_and_the_horizon_to_its_length():
    job = sj.Job("j", {"out": HELD.reduce("5m", m=sj.sum("m"))}, correct_for="10m")
    async with sj.in_memory(job, now=NOW, correct_budget=200_000) as topics:
        await topics.send("in", rows("a", [0]))
        for start in range(0, 1_200, 60):
            await topics.send("in", rows("bcdefghi", range(start, start + 60)))
        horizon = topics.worker.working[0].task.graph.horizon
        assert horizon.nbytes() <= 200_000
        await topics.send("in", rows("b", [1_191], 6) + rows("bc", [1_203]))
        assert dict(of("b", topics.latest("out")))[1_195] == 10


async def test_an_events_late_row_gets_true_advice(caplog):
    async with sj.in_memory(sj.Job("j", {"out": SOURCE.presence("1h")}), now=NOW) as topics:
        await topics.send("in", rows("abc", range(8)))
        await topics.send("in", rows("a", [2]))
    assert "not after their key's last: only a longer --lateness" in caplog.text


async def test_a_late_return_fills_a_gap_that_began_before_an_edit():
    async with sj.in_memory(sj.Job("j", {"out": HELD}), now=NOW) as topics:
        await topics.send("in", rows("a", [0], 2) + rows("bc", range(8)))
        await topics.restart(sj.Job("j", {"out": HELD.with_columns(m=pl.col("m") * 2)}))
        await topics.send("in", rows("bc", range(8, 14)))
        await topics.send("in", rows("a", [10], 3))
        assert of("a", topics.latest("out")) == [(1, 2), *((at, 4) for at in range(2, 11)), (11, 6)]


async def test_a_row_that_waits_for_its_nearest_partner_holds_no_later_step_back():
    pairs = sj.join(SOURCE, sj.source("to", key="k", time="ts"), asof="nearest")
    job = sj.Job("j", {"out": pairs.reduce("5m", m=sj.sum("to_v"))})
    async with sj.in_memory(job, now=NOW) as topics:
        await topics.send("to", rows("a", [0], 7) + rows("bc", range(13)))
        await topics.send("in", rows("a", [1]) + rows("bc", range(13)))
        assert of("b", topics.rows("out")) == [(5, 5), (10, 5)]
        for topic in "to", "in":
            await topics.send(topic, rows("abc", range(13, 16)))
        assert of("a", topics.latest("out")) == [(5, 7)]
        assert not topics.rejects()


async def test_windows_of_gaps_equal_brute_force_through_crashes():
    rng = random.Random(1)
    values = {(k, at): rng.randrange(9) for k in "abc" for at in rng.sample(range(40), 6)}
    sent = sorted(values, key=lambda each: each[1] + rng.choice([0, 0, 12]))
    sends = [
        ("in", at % 2, [row for k, m in sent[at : at + 3] for row in rows(k, [m], values[k, m])])
        for at in range(0, len(sent), 3)
    ]
    job = sj.Job("job", {"out": HELD.key_by().reduce("10m", m=sj.sum("m"))})
    latest, rejects, _ = await run_live(job, sends, rng)
    sums = dict.fromkeys(range(0, 40, 10), 0.0)
    for key in "abc":
        minutes = sorted(at for k, at in values if k == key)
        for at in range(minutes[0], minutes[-1] + 1):
            sums[at // 10 * 10] += values[key, max(m for m in minutes if m <= at)]
    wanted = [{"window_start": T + 60_000 * at, "m": total} for at, total in sums.items()]
    assert_same([{name: row[name] for name in wanted[0]} for row in latest], wanted)
    assert not rejects
