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
