"""Live jobs whose state spills: what is stored, what is cleared, and what comes back."""

import asyncio
import random
import resource
import signal
from weakref import WeakSet

import duckdb
import polars as pl
import pytest

import streamjoin as sj
from streamjoin.connectors.kafka.cluster import KafkaCluster
from streamjoin.connectors.memory import MemoryCluster
from streamjoin.runtime import (
    agents,
    checkpointer,
    control,
    rescale,
    segment_log,
    snapshots,
    worker,
)
from streamjoin.runtime.segment_log import SegmentLog
from streamjoin.state import merging, store
from streamjoin.state.segment import Segment
from tests.support import T, consume, create_topic, produce
from tests.test_live_time import NOW, counting, row

A, B = (sj.source(name, key="k", time="ts") for name in "ab")


@pytest.fixture
def eager(monkeypatch):
    """Every step is followed by a snapshot, which evicts all but the smallest state."""
    monkeypatch.setattr(agents, "_LONGEST_REPLAY_SECONDS", 0)
    monkeypatch.setattr(agents, "_SNAPSHOT_SHARE", 1e9)
    monkeypatch.setattr(store, "_SMALL_HOT_BYTES", 5_000)


def compact(cluster, topic):
    """As Kafka may at any moment: of the committed messages with one key, only the last stays."""
    for partition in cluster.topics.get(topic, ()):
        committed = [written for written in partition.log if written.committed]
        last = {key: (w.serial, i) for w in committed for i, key in enumerate(w.keys)}
        partition.log = [written for written in partition.log if written.committed is None]
        for written in committed:
            for i, key in enumerate(written.keys):
                if last[key] == (written.serial, i):
                    one = written.keys[i : i + 1], written.values[i : i + 1]
                    kept = type(written)(written.first + i, *one, written.timestamp, True)
                    partition.log.append(kept)
        partition.log.sort(key=lambda written: written.first)


def held(topics, topic):
    """The bytes that a topic holds."""
    partitions = topics.cluster.topics.get(topic, ())
    return sum(w.values.bin.size().sum() for each in partitions for w in each.log)


async def stored(topics):
    """Wait until no snapshot is on its way."""
    own = [each.committer.checkpointer for each in topics.worker.working.values()]
    while any(each.is_busy or each.has_news for each in own):
        await topics.advance("1ms")
    await topics.settle()


@pytest.mark.parametrize("seed", range(2))
async def test_spilled_state_comes_through_crashes_and_rescaling(seed, eager, monkeypatch):
    rng, write = random.Random(seed), SegmentLog.write

    async def slowly(self, content):
        await asyncio.sleep(rng.choice([0, 0, 0.02]))
        return await write(self, content)

    async def denied(*_):
        pass

    monkeypatch.setattr(SegmentLog, "write", slowly)
    monkeypatch.setattr(snapshots, "_MOST_BYTES_COMMITTED", rng.choice([5_000, 1 << 20]))
    monkeypatch.setattr(segment_log, "_SLACK", 0)
    for name, value in {"_FAN_IN": 2, "_FEW_RUNS": 3, "_TOO_MANY_RUNS": 3}.items():
        monkeypatch.setattr(merging, name, value)
    if seed % 2:
        monkeypatch.setattr(MemoryCluster, "delete_before", denied)
    outputs = {
        "outer": sj.join(A, B, within="40s", how="full"),
        "asof": sj.join(A, B, sj.table("rooms", key="k"), asof=True, how="left"),
    }
    rows = {"a": [], "b": []}
    async with sj.in_memory(sj.Job("j", outputs, lateness="30s"), now=NOW, max_state=1) as topics:
        for key in range(20):
            await topics.send("rooms", [{"k": f"k{key}", "floor": key}], key=f"k{key}")
        for turn in range(10):
            for name, sent in rows.items():
                seconds = rng.sample(range(20 * turn, 20 * turn + 20), 12)
                new = [{"k": f"k{rng.randrange(25)}", "ts": T + 1_000 * at} for at in seconds]
                sent += new
                await topics.send(name, new)
            for topic in ("j.state", "j.segments", "rooms"):
                compact(topics.cluster, topic)
            if rng.random() < 0.6:
                await topics.restart(crash=rng.random() < 0.7, parallelism=rng.choice([1, 1, 2, 3]))
        await topics.restart(until_end=True)
        await topics.finished()
    a, b = pl.DataFrame(rows["a"]), pl.DataFrame(rows["b"])  # noqa: F841
    queries = {
        "outer": "SELECT coalesce(a.k, b.k), a.ts, b.ts, NULL FROM a FULL JOIN b"
        " ON a.k = b.k AND abs(a.ts - b.ts) <= 40000",
        "asof": "SELECT a.k, a.ts, if(n < 20, b.ts, NULL), if(n < 20 AND b.ts > 0, n, NULL)"
        " FROM (SELECT *, k[2:]::INT n FROM a) a ASOF LEFT JOIN b ON a.k = b.k AND a.ts >= b.ts",
    }
    for name, query in queries.items():
        found = [tuple(map(r.get, ("k", "a_ts", "b_ts", "rooms_floor"))) for r in topics.rows(name)]
        assert sorted(found, key=str) == sorted(duckdb.sql(query).fetchall(), key=str)
    assert topics.rejects() == []


def unique_keys(turn, count=2_000):
    numbers = pl.int_range(count * turn, count * (turn + 1))
    return pl.select(k=numbers.hash().cast(pl.String), ts=T + 60_000 * turn, v=numbers)


async def test_a_rescale_has_one_old_task_s_segments_on_disk_at_a_time(eager, monkeypatch):
    on_disk, most, spill = WeakSet(), [], Segment.spill

    def watched(segment, folder):
        on_disk.add(segment)
        most.append(sum(each.live for each in on_disk))
        spill(segment, folder)

    job = sj.Job("j", {"out": sj.join(A, B, within="1h")}, correct_for="0")
    async with sj.in_memory(job, now=NOW, max_state=1, parallelism=4) as topics:
        for turn in range(4):
            await topics.send("a", unique_keys(turn))
        await stored(topics)

        async def lay_out(*arguments):
            with monkeypatch.context() as patch:
                patch.setattr(Segment, "spill", watched)
                return await rescale.lay_out(*arguments)

        monkeypatch.setattr(worker, "lay_out", lay_out)
        await topics.restart(parallelism=3)
        await topics.send("b", unique_keys(0, 8_000))
        assert sorted(each["a_v"] for each in topics.rows("out")) == list(range(8_000))
    assert 1_500 < max(most) < 2_500


async def test_fewer_tasks_take_over_state_that_spilled_and_was_never_stored(monkeypatch):
    monkeypatch.setattr(agents, "_LONGEST_REPLAY_SECONDS", 1e9)
    monkeypatch.setattr(checkpointer.Checkpointer, "has_much_to_store", False)
    job = sj.Job("j", {"out": sj.join(A, B, within="1s", how="left")})
    rows = [{"k": f"k{n}", "ts": T, "v": n} for n in range(2_000)]
    async with sj.in_memory(job, now=NOW, parallelism=2, max_state=40_000) as topics:
        await topics.send("a", rows)
        assert "j.segments" not in topics.cluster.topics
        await topics.restart(crash=True, parallelism=1)
        await topics.send("b", rows)
        assert sorted(row["b_v"] for row in topics.rows("out")) == list(range(2_000))


async def test_several_tasks_of_an_inner_join_that_has_spilled_are_laid_out_anew(eager):
    job = sj.Job("j", {"out": sj.join(A, B, within="1s")})
    async with sj.in_memory(job, now=NOW, parallelism=2) as topics:
        for turn in range(3):
            await topics.send("a", unique_keys(turn, 400))
            await topics.send("b", [{"k": "other", "ts": T + 60_000 * turn}])
        assert all(
            each.task.graph.stores["join"].spilled() for each in topics.worker.working.values()
        )
        await topics.restart(parallelism=3)
        await topics.send("b", unique_keys(0, 400))
        assert sorted(each["a_v"] for each in topics.rows("out")) == list(range(400))


async def test_a_snapshot_writes_what_is_new_and_the_topic_levels_off(eager, monkeypatch):
    written, write = [], SegmentLog.write

    async def counted(self, content):
        written[-1] += len(content)
        return await write(self, content)

    monkeypatch.setattr(SegmentLog, "write", counted)
    job = sj.Job("j", {"out": sj.join(A, B, within="6m")}, lateness="0s", correct_for="0")
    sizes = []
    async with sj.in_memory(job, now=NOW) as topics:
        for turn in range(24):
            written.append(0)
            await topics.send("a", unique_keys(turn))
            await topics.send("b", [row(60 * turn, "none")])
            await stored(topics)
            sizes.append(held(topics, "j.segments") + held(topics, "j.state"))
        assert 0 < max(written) < 1.2 * written[0]
        # Clearing trails the commit, by a segment or two. Without it, this would be 2.7 times.
        assert 6 * written[0] < sizes[-1] < 1.35 * sizes[8]
        await topics.restart(crash=True)
        await topics.send("b", unique_keys(20).with_columns(ts=T + 60_000 * 23))
        assert len(topics.rows("out")) == 2_000


async def test_results_commit_while_segments_are_written(eager, monkeypatch):
    may_write, write = asyncio.Event(), SegmentLog.write

    async def held_up(self, content):
        await may_write.wait()
        return await write(self, content)

    monkeypatch.setattr(SegmentLog, "write", held_up)
    monkeypatch.setattr(store, "_SMALL_HOT_BYTES", 0)
    async with sj.in_memory(sj.Job("j", {"out": sj.join(A, B, within="1h")}), now=NOW) as topics:
        await topics.send("a", [row(0)])
        for second in range(1, 4):
            await topics.send("b", [row(second)])
            assert len(topics.rows("out")) == second
        may_write.set()
        await stored(topics)
        await topics.restart(crash=True)
        await topics.send("a", [row(9)])
        assert len(topics.rows("out")) == 6


async def test_a_large_hot_part_is_stored_outside_the_transaction(monkeypatch):
    monkeypatch.setattr(store, "_SMALL_HOT_BYTES", 1 << 40)
    async with sj.in_memory(counting(correct_for="0"), now=NOW) as topics:
        await topics.send("in", unique_keys(0, 150_000))
        await topics.restart()
        once = held(topics, "counts.segments")
        await topics.restart()
        assert held(topics, "counts.state") < 10_000 < 2 << 20 < once
        assert held(topics, "counts.segments") < 1.1 * once
        await topics.advance("5m")
        assert topics.worker.context.stats.counts.rows_out["out"] == 150_000


@pytest.mark.parametrize("rule", [{"latest": True}, {"time": "ts"}])
async def test_a_crash_after_a_table_is_compacted_loses_no_row(rule):
    enriched = sj.join(A, sj.table("limits", key="k", **rule))
    job = sj.Job("j", {"out": enriched.reduce("1h", n=sj.count(), total=sj.sum("limits_v"))})
    async with sj.in_memory(job, now=NOW) as topics:
        for version in (1, 10, 100):
            await topics.send("limits", [row(version, value=version)], key="k")
            await topics.send("a", [row(version), row(version)])
        compact(topics.cluster, "limits")
        await topics.restart(crash=True, until_end=True)
        await topics.finished()
        assert [(each["n"], each["total"]) for each in topics.rows("out")] == [(6, 222)]


@pytest.fixture
def full_disk():
    """No file can grow beyond a few kB."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(is_full):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000, before[1]) if is_full else before)

    yield fill
    fill(False)
    signal.signal(signal.SIGXFSZ, handler)


async def test_a_full_spill_disk_stops_the_job_and_loses_nothing(full_disk, tmp_path):
    job = sj.Job("j", {"out": sj.join(A, B, within="1h")})
    async with sj.in_memory(job, now=NOW, max_state=1, spill_dir=tmp_path) as topics:
        await topics.send("a", unique_keys(0))
        await topics.send("b", unique_keys(0, 10))
        full_disk(True)
        with pytest.raises(sj.RunError, match=rf"cannot spill to {tmp_path}: .*--spill-dir"):
            await topics.send("a", unique_keys(1))
        full_disk(False)
        await topics.restart()
        await topics.send("b", unique_keys(0, 4_000))
        assert len(topics.rows("out")) == 4_010


async def test_segments_on_a_real_broker_are_read_back_cleared_and_reset(broker, unique):
    a, b = (sj.source(f"{unique}.{name}", key="k", time="ts") for name in "ab")
    job = sj.Job(unique, {unique: sj.join(a.named("a"), b.named("b"), within="1h")})
    options = {"brokers": broker.address, "max_state": 1}
    for name in "ab":
        create_topic(broker, f"{unique}.{name}")
    rows = unique_keys(0).to_dicts()
    produce(broker, f"{unique}.a", rows)
    await job.serve(catch_up=True, **options)
    produce(broker, f"{unique}.b", rows)
    await job.serve(until_end=True, parallelism=2, **options)
    assert sorted(each["a_v"] for each in consume(broker, unique)) == list(range(len(rows)))
    async with KafkaCluster(broker.address) as cluster:
        extents = (await cluster.extents(f"{unique}.segments")).values()
        assert [each.first > 0 for each in extents] == [True, True]
    await control.reset(broker.address, unique)
    async with KafkaCluster(broker.address) as cluster:
        assert not await cluster.extents(f"{unique}.segments")


async def test_an_inner_join_of_keys_that_never_repeat_holds_the_horizon_that_it_reports():
    job, sizes = sj.Job("j", {"out": sj.join(A, B, within="1s")}), []
    async with sj.in_memory(job, now=NOW, correct_budget=200_000) as topics:
        for turn in range(24):
            await topics.send("a", unique_keys(turn, 500))
            await topics.send("b", [{"k": "other", "ts": T + 60_000 * turn}])
            sizes.append(topics.worker.working[0].task.sizes["join"])
        assert max(sizes[16:]) < 1.25 * max(sizes[:16]) < 500_000
        await topics.restart(crash=True)
        watermark = topics.worker.working[0].task.graph.watermark
        since = (watermark - topics.worker.context.stats.tasks[0]["horizon"]) / 1e6
        late = pl.concat([unique_keys(turn, 500) for turn in range(24)])
        await topics.send("b", late)
        counted = late.filter(pl.col("ts") >= since)["v"].to_list()
        assert 1_000 < len(counted) < len(late) / 2
        assert sorted(each["a_v"] for each in topics.rows("out")) == counted
        assert len(topics.rejects()) == len(late) - len(counted)
