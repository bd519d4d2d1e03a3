"""Files and then a topic, under one name: one stream, with one state."""

import json
import random

import duckdb
import polars as pl
import pytest

import streamjoin as sj
from streamjoin.connectors.memory import MemoryWriter
from streamjoin.formats import chunks
from streamjoin.runtime import agents
from tests.driver import assert_same
from tests.reading import run
from tests.support import consume, create_topic, produce, write_jsonl
from tests.test_live_time import NOW, counting, counts, row

TOPIC = "kafka://memory/in"


class CrashError(Exception):
    pass


@pytest.mark.parametrize("seed", range(12))
async def test_every_row_counts_once_whichever_commit_a_crash_falls_on(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1_500)
    monkeypatch.setattr(agents, "_LONGEST_REPLAY_SECONDS", rng.choice([0, 1e9]))
    rows = [row(n * 3, f"k{rng.randrange(4)}", rng.randrange(9)) for n in range(200)]
    cut = rng.randrange(60, 140)
    kept, past = rows[cut - rng.choice([0, 1, 50]) :], rng.sample(rows[:cut], cut)
    files = [write_jsonl(tmp_path / f"{n}.jsonl", past[n::2]) for n in range(2)]
    commit, left = MemoryWriter.commit, [0]

    async def commit_or_crash(*arguments):
        left[0] -= 1
        if not left[0] and rng.random() < 0.5:
            raise CrashError
        await commit(*arguments)
        if not left[0]:
            raise CrashError

    monkeypatch.setattr(MemoryWriter, "commit", commit_or_crash)
    topics = sj.in_memory(counting(), now=NOW, inputs={"in": [*files, TOPIC]})
    await topics.cluster.create("in", 2)
    for number in range(2):
        values = pl.Series([json.dumps(each) for each in kept[number::2]])
        topics.cluster.append("in", number, values, values).committed = True
    crashes, starting = 0, topics.__aenter__()
    while True:
        left[0] = rng.randint(1, 4 + crashes)
        try:
            await starting
            break
        except CrashError:
            crashes += 1
            starting = topics.restart(crash=True, parallelism=rng.randint(1, 1 + seed % 3))
    left[0] = -1
    await topics.restart(until_end=True)
    await topics.finished()
    oracle = duckdb.connect()
    oracle.register("rows", pl.DataFrame(rows))
    expected = oracle.sql("""
        select k, ts // 60000 * 60000 as window_start, window_start + 60000 as window_end,
            count(*) as n, sum(v)::bigint as total from rows group by 1, 2""")
    assert crashes and topics.rejects() == []
    assert_same(topics.rows("out"), expected.pl().to_dicts())


async def test_old_rows_that_come_after_the_handover_count_and_the_files_may_go(tmp_path):
    path = write_jsonl(tmp_path / "past.jsonl", [row(0), row(130)])
    async with sj.in_memory(
        counting(), now=NOW, partitions=2, inputs={"in": [path, TOPIC]}
    ) as topics:
        # The topic is empty, and holds back no more than the lateness.
        assert counts(topics) == [(0, 1)]
        await topics.restart(crash=True)
        path.write_text("edited")
        await topics.restart(crash=True)
        await topics.send("in", [row(125)])
        await topics.restart(crash=True, inputs={}, parallelism=2)
        await topics.send("in", [row(140)])
        await topics.advance("10m")
        assert counts(topics) == [(0, 1), (120, 3)]


async def test_catching_up_passes_over_a_topic_that_has_nothing_yet():
    inputs = {"in": [pl.DataFrame([row(0), row(130)]), TOPIC]}
    async with sj.in_memory(counting(), now=NOW, inputs=inputs, catch_up=True) as topics:
        await topics.finished()
        assert counts(topics) == [(0, 1)]


@pytest.mark.parametrize("change", ["edited", "left out"])
async def test_files_that_are_unfinished_must_stay(change, tmp_path):
    def check(each):
        return each | {"v": 1 / each["v"]}

    path = write_jsonl(tmp_path / "past.jsonl", [row(0, value=0)])
    job = sj.Job("j", {"out": sj.source("in", time="ts").map_rows(check)})
    topics = sj.in_memory(job, now=NOW, inputs={"in": [path, TOPIC]})
    with pytest.raises(sj.RunError, match="ZeroDivision"):
        await topics.__aenter__()
    write_jsonl(path, [row(5)])
    with pytest.raises(sj.JobError, match="has not finished the files"):
        await topics.restart(**{"inputs": {}} if change == "left out" else {})


async def test_what_cannot_be_a_backfill_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "past.jsonl", [row(0), row(86_400)])
    for job, given, message in (
        (counting(), [path, TOPIC], "end at 2026-01-02.*in the future"),
        (counting(), [TOPIC, path], "files and then a topic"),
        (sj.Job("j", {"out": sj.source("in")}), [path, TOPIC], "with a --time"),
    ):
        with pytest.raises(sj.JobError, match=message):
            await sj.in_memory(job, now=NOW, inputs={"in": given}).__aenter__()
    async with sj.in_memory(counting(), now=NOW) as topics:
        with pytest.raises(sj.JobError, match="without files"):
            await topics.restart(inputs={"in": [path, TOPIC]})


def test_a_running_total_goes_on_from_parquet_to_kafka(broker, unique, tmp_path):
    given, out = create_topic(broker, f"{unique}in"), f"kafka://{broker.address}/{unique}"
    past = pl.DataFrame([row(n) for n in range(100)])
    past.with_columns(pl.col("ts").cast(pl.Datetime("ms", "UTC"))).write_parquet(
        tmp_path / "a.parquet"
    )
    produce(broker, f"{unique}in", [row(n) for n in range(90, 120)])
    stream = sj.source("in", key="k", time="ts").reduce("all", slide="1m", total=sj.sum("v"))
    job, inputs = sj.Job(unique, {"out": stream}), {"in": [str(tmp_path / "*.parquet"), given]}
    done = job.run(inputs=inputs, outputs={"out": out}, catch_up=True)
    assert (done.rows_in, done.skipped, done.overlap) == ({"in": 120}, {"in": 10}, {"in": 10})
    produce(broker, f"{unique}in", [row(120)])
    job.run(inputs=inputs, outputs={"out": out}, until_end=True)
    assert consume(broker, unique)[-1]["total"] == 121

    window = ["--key", "k", "--time", "ts", "--window", "1d", "--agg", "count", "--until-end"]
    [result], _ = run("reduce", tmp_path / "a.parquet", given, *window)
    assert result["count"] == 121
