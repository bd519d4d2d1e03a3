"""Steps spread over threads, rows folded before the exchange, and rows that need no exchange."""

import asyncio
import os
import random
from collections import Counter

import duckdb
import numpy as np
import polars as pl
import pytest

import streamjoin as sj
from streamjoin.data.keys import murmur2
from streamjoin.operators import sharding as shards
from streamjoin.operators.window import folding
from streamjoin.runtime import exchange, sharding
from streamjoin.runtime.coordination import Coordinator
from tests.driver import assert_same
from tests.support import T, parse
from tests.test_correction_properties import (
    NOW,
    as_files,
    random_job,
    run_live,
    traffic,
    without_nulls,
    without_rejected,
)

FIRST, SEEDS = int(os.environ.get("FIRST_SEED", "0")), int(os.environ.get("SEEDS", "4"))
DIVISIBLE = ["sliding", "join", "running", "full", "long", "fill", "rollup", "asof"]


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(sharding, "LARGE_STEP", 1)
    monkeypatch.setattr(sharding, "LEAST_ROWS", 0)
    monkeypatch.setattr(sharding, "_ROW_BYTES", 10**9)
    monkeypatch.setattr(folding, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(folding._Folder, "_halves", lambda *_: True)


@pytest.fixture
def splits(monkeypatch):
    made, begin = [], shards.Sharded.__init__
    monkeypatch.setattr(shards.Sharded, "__init__", lambda *given: made.append(begin(*given)))
    return made


@pytest.fixture
def exchanged(monkeypatch):
    """How many rows have come through the exchange."""
    counts, unpack = [], exchange.unpack

    def counting(fetch):
        counts.append((received := unpack(fetch)).rows)
        return received

    monkeypatch.setattr(exchange, "unpack", counting)
    return counts


def readings(count, keys, seed=0):
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "k": [f"k{key}" for key in rng.integers(keys, size=count)],
            "ts": T + np.arange(count) * 60_000 // count,
            "v": rng.integers(1_000, size=count),
        }
    )


@pytest.mark.parametrize("seed", range(FIRST, FIRST + SEEDS))
def test_live_equals_batch_through_crashes_and_rescales(seed, tmp_path, at_any_size):
    rng = random.Random(seed)
    first = DIVISIBLE[seed % len(DIVISIBLE)]
    names, job = random_job(rng, first, correct_for=rng.choice(["7d", "7d", "60s"]))
    topics = [node.source.name for node in job.plan.names if node.source]
    sends = traffic(rng, topics)
    latest, rejects, _ = asyncio.run(run_live(job, sends, rng, shards=3))
    assert {each["reason"] for each in rejects} <= {"late"}, names
    counted, out = list(without_rejected(sends, rejects)), tmp_path / "out.jsonl"
    job.run(inputs=as_files(counted, topics, tmp_path), outputs={"out": out}, shards=1)
    assert_same(without_nulls(latest), without_nulls(parse(out.read_text())))


def test_sharded_windows_of_a_file_equal_duckdb_and_stay_in_order_of_time(
    tmp_path, splits, monkeypatch
):
    monkeypatch.setattr(shards, "_ROWS_AT_ONCE", 1)
    rows = readings(150_000, 20_000)
    rows.write_ndjson(tmp_path / "in.jsonl")
    sums = sj.source("a", key="k", time="ts").reduce("10s", slide="2s", v=sj.sum("v"))
    out = tmp_path / "out.jsonl"
    sj.Job("j", {"out": sums}).run(
        inputs={"a": tmp_path / "in.jsonl"}, outputs={"out": out}, shards=3
    )
    made = pl.read_ndjson(out)
    expected = duckdb.sql(
        "select k, (ts // 2000 - back) * 2000 as window_start, sum(v)::bigint as v "
        "from rows, range(5) as each(back) group by all order by all"
    ).pl()
    assert len(splits) == 1
    assert made["window_start"].is_sorted()
    assert made.select(expected.columns).sort("k", "window_start").equals(expected)


def test_a_few_rows_are_not_worth_threads(splits, capfd):
    counts = sj.source("a", key="k", time="ts").reduce("10s", n=sj.count())
    sj.Job("j", {"out": counts}).run(inputs={"a": readings(1_000, 5)}, shards=4)
    assert sum(row["n"] for row in parse(capfd.readouterr().out)) == 1_000
    assert not splits


async def test_a_window_without_a_key_is_sent_panes_and_rejects_the_rows_themselves(exchanged):
    rows = readings(4_000, 50).with_columns(state=pl.format("s{}", pl.col("v") % 7))
    totals = sj.source("a", time="ts", columns={"state": str}).reduce(
        "20s",
        slide="10s",
        n=sj.count(),
        total=sj.sum("v"),
        least=sj.min("v"),
        worst=sj.max("state"),
        who=sj.last("k"),
    )
    job = sj.Job("job", {"out": totals})
    async with sj.in_memory(job, partitions=2, parallelism=2, now=NOW) as topics:
        await topics.send("a", rows[:2_000].to_dicts(), partition=1)
        await topics.restart(crash=True)
        bad = {"k": "k", "ts": T + 50_000, "v": "broken"}
        await topics.send("a", [bad, *rows[2_000:].to_dicts()], partition=1)
        await topics.restart(until_end=True)
        await topics.finished()
        made, [reject] = topics.latest("out"), topics.rejects()
    expected = duckdb.sql(
        "select (ts // 10000 - back) * 10000 as window_start, window_start + 20000 as window_end, "
        "count(*) as n, sum(v)::bigint as total, min(v) as least, max(state) as worst, "
        "arg_max(k, ts) as who from rows, range(2) as each(back) group by all"
    ).pl()
    assert_same(made, expected.to_dicts())
    assert reject["position"] == {"partition": 1, "offset": 2_000}
    assert sum(exchanged) < 30


async def test_inputs_that_are_placed_by_their_key_need_no_exchange(exchanged):
    a, b = (sj.source(name, key="k", time="ts") for name in "ab")
    inputs = {"a": readings(300, 40, 1), "b": readings(300, 40, 2)}
    job = sj.Job("job", {"out": sj.join(a, b, within="3s")})
    async with sj.in_memory(job, partitions=4, parallelism=2, now=NOW) as topics:
        for name, rows in inputs.items():
            for partition in range(4):
                own = rows.filter(murmur2(rows["k"]) % 4 == partition)
                await topics.send(name, own.to_dicts(), partition=partition)
            await topics.restart(crash=True)
        await topics.restart(until_end=True)
        await topics.finished()
        made = Counter((row["k"], row["a_v"], row["b_v"]) for row in topics.latest("out"))
    pairs = inputs["a"].join(inputs["b"], on="k")
    near = pairs.filter((pl.col("ts") - pl.col("ts_right")).abs() <= 3_000)
    assert made == Counter(near.select("k", "v", "v_right").iter_rows())
    assert not sum(exchanged)


def coded(count, key, code, start=0):
    return [{"k": key, "ts": T + start + row, "code": code} for row in range(count)]


@pytest.mark.parametrize("where", ["shard", "sender", "receiver", "replica"])
async def test_a_broken_device_among_good_ones_does_not_stop_the_job(where, at_any_size):
    total = sj.sum(pl.col("code").cast(pl.Int64))
    totals = sj.source("a", key="k", time="ts", columns={"code": str}).reduce("10s", v=total)
    options = {"shard": {"shards": 3}, "replica": {}}.get(where, {"parallelism": 2})
    # The task that reads does not own this key.
    key = next(k for k in "abcdef" if murmur2(pl.Series([k]))[0] % 2)
    start = 20_000 if where == "replica" else 0
    job = sj.Job("job", {"out": totals}, lateness="1s")
    async with sj.in_memory(job, now=NOW, **options) as topics:
        await topics.send("a", coded(10, key, "1", start))
        if where == "receiver":
            for _ in range(2):
                await topics.send("a", coded(600, key, "?") + coded(1, key, "0"))
        else:
            await topics.send("a", coded(1_200, key, "?"))
        await topics.restart(until_end=True)
        await topics.finished()
        assert [row["v"] for row in topics.latest("out")] == [10]
        assert len(topics.rejects()) == 1_200


@pytest.mark.parametrize("options", [{"shards": 3}, {"parallelism": 3}])
async def test_a_rejected_pair_is_not_rejected_again_where_its_key_has_moved(options, monkeypatch):
    a, b = (sj.source(name, key="k", time="ts", columns={"code": str}) for name in "ab")
    same = pl.col("a_code").cast(pl.Int64) == pl.col("b_code").cast(pl.Int64)
    pairs = sj.join(a, b, within="2s", how="left", where=same)

    def each_key(code, start):
        return [row for key in "abcdefgh" for row in coded(1, key, code, start)]

    async with sj.in_memory(sj.Job("job", {"out": pairs}, lateness="1s"), now=NOW) as topics:
        for start, code in ((0, "?"), (20_000, "1")):
            await topics.send("a", each_key("1", start))
            await topics.send("b", each_key(code, start))
        for name, value in (("LARGE_STEP", 1), ("LEAST_ROWS", 0), ("_ROW_BYTES", 10**9)):
            monkeypatch.setattr(sharding, name, value)
        await topics.restart(**options)
        await topics.send("a", each_key("1", 21_000))
        await topics.send("b", each_key("1", 1))
        await topics.restart(crash=True)
        assert len(topics.rejects()) == 8


async def test_shards_and_tasks_keep_a_duration_a_duration(at_any_size):
    read = pl.col("code").str.to_datetime("%Y-%m-%d", time_zone="UTC")
    days = sj.source("a", key="k", time="ts", columns={"code": str}).with_columns(day=read)
    since = sj.max(pl.col("day") - pl.col("day").dt.truncate("1mo"))
    job = sj.Job("job", {"out": days.reduce("10s", since=since)})
    async with sj.in_memory(job, now=NOW, parallelism=2, shards=3) as topics:
        await topics.send("a", [row for key in "abcdefgh" for row in coded(2, key, "2026-01-08")])
        await topics.restart(parallelism=3)
        await topics.restart(until_end=True)
        await topics.finished()
        assert [row["since"] for row in topics.latest("out")] == ["P7D"] * 8


async def test_a_task_that_was_idle_sends_rows_until_it_knows_how_far_the_others_are(
    at_any_size, exchanged, monkeypatch
):
    totals = sj.source("a", time="ts").reduce("10s", n=sj.count())
    job = sj.Job("job", {"out": totals}, lateness="0s", correct_for="0")
    async with sj.in_memory(job, partitions=2, parallelism=2, now=NOW) as topics:
        await topics.send("a", [{"ts": T}], partition=0)
        await topics.send("a", [{"ts": T}], partition=1)
        await topics.advance("50s")
        await topics.send("a", [{"ts": T + 1}], partition=0)
        await topics.advance("30s")
        # The second task is idle, and is slow to hear that the first goes on without it.
        hear = Coordinator.hear
        with monkeypatch.context() as patched:

            def deaf(self, summaries):
                hear(self, {} if self._graph.router._index else summaries)

            patched.setattr(Coordinator, "hear", deaf)
            await topics.send("a", [{"ts": T + 60_000}], partition=0)
            for second in 20, 21:
                await topics.send("a", [{"ts": T + second * 1_000}] * 5, partition=1)
        assert [each["position"]["offset"] for each in topics.rejects()] == [*range(1, 11)]
        for partition in 0, 1:
            await topics.send("a", [{"ts": T + 61_000}], partition=partition)
        exchanged.clear()
        await topics.send("a", [{"ts": T + 62_000}] * 5, partition=1)
        assert sum(exchanged) == 1
