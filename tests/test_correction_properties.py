"""Random jobs on devices with outages: the output less its retractions is the result on files."""

import asyncio
import json
import os
import random
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

import duckdb
import polars as pl
import pytest

import streamjoin as sj
from streamjoin.data import json_objects
from streamjoin.data.batch import Origin
from streamjoin.plan import corrections
from streamjoin.plan.optimiser import optimise
from streamjoin.runtime import agents
from streamjoin.runtime.coordination import Coordinator
from streamjoin.runtime.graph import Graph, Rejected
from streamjoin.runtime.step_size import StepSize
from streamjoin.windows.durations import END
from tests.driver import MS, assert_same, batch_of, budget_for, drive, restored, shard_now_and_then
from tests.support import T, parse, write_jsonl

FIRST = int(os.environ.get("FIRST_SEED", "0"))
SEEDS = int(os.environ.get("SEEDS", "6"))
PARTITIONS, SECONDS = 2, 120
NOW = datetime.fromtimestamp(T / 1000 + 3_600, UTC)
v = pl.col("v")


def spread(rows):
    return {"v": (rows["v"].max() or 0) - (rows["v"].min() or 0), "n": len(rows)}


def carried(rows, previous):
    return {"v": (len(rows) + (0 if previous is None else previous["v"][0] * 3)) % 11}


def sparse(row):
    return row | {"high": True} if (row["v"] or 0) > 4 else row


def reduced(**window):
    return lambda s, _: s.reduce(v=sj.sum("v"), last=sj.last("v"), **window)


def joined(**window):
    def step(s, other):
        made = sj.join(s.named("l"), other.named("r"), **window)
        return made.select(v=pl.col("l_v").fill_null(0) + 2 * pl.col("r_v").fill_null(0))

    return step


def fused(**settings):
    def step(s, other):
        made = sj.fuse(s.named("l"), other.named("r"), value="v", window="6s", **settings)
        return made.select("sensors", v=pl.col("value").round(3))

    return step


# Each takes and gives a stream with a column v, and may also use a second input.
STEPS = {
    "tumbling": reduced(window="10s"),
    "sliding": reduced(window="20s", slide="5s"),
    "long": reduced(window="1h"),
    "median": lambda s, _: s.reduce(window="15s", slide="5s", v=sj.median("v"), n=sj.count()),
    "session": reduced(gap="3s"),
    "tuple": reduced(window="4rows", slide="2rows"),
    "tuple forget": reduced(window="3rows", forget="6s"),
    "trailing": reduced(window="8s", slide="1row"),
    "all by row": reduced(window="all", slide="1row"),
    "running": reduced(window="all", slide="10s"),
    "fill": lambda s, _: s.reduce(window="4s", fill="previous", max_gap="20s", v=sj.max("v")),
    "fill linear": lambda s, _: s.reduce(window="4s", fill="linear", v=sj.min("v")),
    "held": lambda s, _: s.reduce(
        "4s", max_gap="9s", v=sj.integral("v", "1s"), up=sj.increase("v")
    ),
    "held rollup": lambda s, _: s.reduce("3s", v=sj.time_in("v", 2)).rollup("6s"),
    "held sliding": lambda s, _: s.reduce("6s", slide="2s", forget="9s", v=sj.integral("v", "1s")),
    "gains of sessions": lambda s, _: s.reduce(gap="3s", v=sj.increase("v")),
    "forward": joined(asof="forward", within="3s", how="full"),
    "nearest": joined(asof="nearest", how="left"),
    "nearest within": joined(asof="nearest", within="2s"),
    "rollup": lambda s, _: s.reduce(window="5s", v=sj.max("v"), n=sj.count()).rollup("20s"),
    "rollups": lambda s, _: s.reduce(window="5s", v=sj.median("v")).rollup("10s").rollup("1h"),
    "apply": lambda s, _: s.apply(spread, window="10s"),
    "apply previous": lambda s, _: s.apply(carried, window="10s", previous=True),
    "signals": lambda s, _: s.with_columns(v=sj.increase("v"), before=sj.lag("v", 2)),
    "top": lambda s, _: s.top(2, by="v", window="10s", per="k").select("v", "rank"),
    "union": lambda s, other: sj.union(s, other).reduce("10s", v=sj.sum("v")),
    "duplicates": lambda s, _: s.drop_duplicates(),
    "merge": fused(order="merge-reduce", align="2s"),
    "merge later": fused(order="reduce-merge"),
    "join": joined(within="2s"),
    "left": joined(before="1s", after="3s", how="left"),
    "full": joined(within="4s", slide="2s", how="full"),
    "asof": joined(asof=True, how="left"),
    "asof within": joined(asof=True, within="5s"),
    "last": joined(last=2, how="full", forget="10s"),
    "last within": joined(last=1, within="4s", how="left"),
    "last of stream": joined(last=3, scope="stream"),
}
BETWEEN = [
    lambda s: s,
    lambda s: s,
    lambda s: s.filter(v > 2),
    lambda s: s.map_rows(sparse),
    lambda s: s.with_columns(k=pl.when(v > 4).then(pl.lit("high")).otherwise(pl.lit("low"))),
]


def random_job(rng, first=None, **timing):
    stream, *others = (sj.source(name, key="k", time="ts") for name in "abcd")
    names = [rng.choice(list(STEPS)) for _ in range(rng.randint(1, 3))]
    names[0] = first or names[0]
    for name, other in zip(names, others, strict=False):
        stream = rng.choice(BETWEEN)(STEPS[name](stream, other))
    return names, sj.Job("job", {"out": stream}, lateness="2s", **timing)


def traffic(rng, topics):
    """(topic, partition, rows) in the order of sending. Devices go offline and return with their
    buffers, before or after a live reading, and some readings straggle."""
    sent = []
    for topic in topics:
        for device in range(4):
            # Two devices share a key, and the first never goes away.
            key, partition = f"k{device % 3}", device % PARTITIONS
            away = [(t := rng.randrange(SECONDS), t + rng.randint(5, 50)) for _ in range(2)]
            live_first = rng.random() < 0.5
            for second in range(SECONDS):
                if rng.random() > (0.6 if device < 2 else 0.25):
                    continue
                row = {"k": key, "ts": T + 1_000 * second, "v": rng.choice([None, *range(8)])}
                back = [end for start, end in away if device and start <= second < end]
                delay = rng.randint(3, 40) if rng.random() < 0.05 else 0
                due = max(back) + 1.5 * live_first if back else second + delay
                sent.append((due // 18, topic, partition, due, row))
    sends = {}
    for *batch, _, row in sorted(sent, key=lambda each: each[:4]):
        sends.setdefault(tuple(batch), []).append(row)
    return [(topic, partition, rows) for (_, topic, partition), rows in sends.items()]


def as_files(sends, topics, folder):
    """In the order that breaks ties on topics: by partition, and then by offset."""
    by_partition = sorted(sends, key=lambda each: each[1])
    return {
        topic: write_jsonl(
            folder / f"{topic}.jsonl",
            [row for own, _, rows in by_partition if own == topic for row in rows],
        )
        for topic in topics
    }


def without_nulls(rows):
    """Which null columns a row has depends on its batch."""
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def messages(topics, name):
    partitions = topics.cluster.topics.get(name, [])
    return Counter(
        (number, key, value)
        for number, partition in enumerate(partitions)
        for written in partition.log
        if written.committed
        for key, value in zip(written.keys, written.values, strict=True)
    )


async def run_live(job, sends, rng, **options):
    parallelism = rng.choice([1, 1, 3])
    options |= {"partitions": PARTITIONS, "now": NOW, "parallelism": parallelism}
    async with sj.in_memory(job, **options) as topics:
        for topic, partition, rows in sends:
            await topics.send(topic, rows, partition=partition)
            if rng.random() < 0.1:
                changed = {"parallelism": rng.choice([1, 2, 3])} if rng.random() < 0.3 else {}
                await topics.restart(crash=rng.random() < 0.6, **changed)
        await topics.restart(until_end=True)
        await topics.finished()
        assert not messages(topics, "out.retractions") - messages(topics, "out")
        return topics.latest("out"), topics.rejects(), topics.rows("out.retractions")


def drive_late(job, sends, seed):
    """The operators alone, evicted and restored at random. Returns the rows that stand, and the
    input rows that counted, by source."""
    rng, budget = random.Random(seed), budget_for(seed)
    budget.checkpointed = True
    plan = optimise(job.plan, resumes=True)
    plan = corrections.live(plan, corrections.Run(plan.names.values()))
    limit = rng.choice([1e9, 1e9, 30_000])
    if any(n.kind != "join" for n in plan.late_gaps & plan.upstream_of(lambda n: n.stateful)):
        # Past the budget a later step rejects a gap's windows, which are no rows of the input.
        limit = 1e9
    graph = Graph(plan, budget, history_bytes=limit)
    sources = {node.source.name: node for node in plan.names if node.source}
    threads = random.Random(f"threads {seed}")
    standing, sent, gone = Counter(), {name: [] for name in sources}, set()

    def collect(emitted):
        for each in emitted:
            if isinstance(each, Rejected):
                assert each.rejects.reason == "late", each.rejects.rows("").to_dicts()
                gone.update((each.rejects.origin.source, at) for at in each.rejects.positions)
                continue
            for text in json_objects.encode(each.batch.rows):
                standing[text] += -1 if each.batch.retracts else 1
                assert standing[text] >= 0, text

    def advance(watermark):
        agreed = None
        while agreed != (agreed := graph.sent_watermarks()) or graph.watermark != watermark:
            collect(graph.advance(watermark, agreed))

    for node in sources.values():
        example = [(0, {"k": "k", "ts": T, "v": 1})]
        collect(graph.push(node, batch_of(plan, node, example).slice(0, 0)))
    for topic, _, rows in sends:
        batch = batch_of(plan, sources[topic], list(enumerate(rows, len(sent[topic]))))
        sent[topic] += rows
        collect(graph.push(sources[topic], replace(batch, origin=Origin(topic, False))))
        reached = min(max((row["ts"] for row in own), default=0) for own in sent.values())
        advance((reached - 2_000) * MS)
        shard_now_and_then(graph, threads)
        if rng.random() < 0.15:
            graph = restored(graph, Graph(plan, budget, history_bytes=limit))
    advance(END)
    counted = {n: [r for at, r in enumerate(own) if (n, at) not in gone] for n, own in sent.items()}
    return [json.loads(text) for text in standing.elements()], counted


@pytest.mark.parametrize("seed", range(FIRST, FIRST + 4 * SEEDS + 1))
def test_corrected_operators_equal_plain_ones_on_sorted_rows(seed):
    rng = random.Random(seed)
    first = list(STEPS)[seed % len(STEPS)]
    _, job = random_job(rng, first, correct_for=rng.choice(["7d", "60s", "25s"]))
    topics = [node.source.name for node in job.plan.names if node.source]
    latest, counted = drive_late(job, traffic(rng, topics), seed)
    assert_same(without_nulls(latest), without_nulls(drive(job, counted, 0, restores=0)["out"]))


@pytest.mark.parametrize("seed", range(FIRST, FIRST + SEEDS))
def test_live_equals_batch(seed, tmp_path):
    rng = random.Random(seed)
    # The shorter horizons pass the first rows while the job runs.
    names, job = random_job(rng, correct_for=rng.choice(["7d", "60s", "25s"]))
    topics = [node.source.name for node in job.plan.names if node.source]
    sends = traffic(rng, topics)
    spilling = {"max_state": 40_000} if seed % 4 == 3 else {}
    latest, rejects, _ = asyncio.run(run_live(job, sends, rng, **spilling))
    assert {each["reason"] for each in rejects} <= {"late"}, names
    counted = list(without_rejected(sends, rejects))
    out = tmp_path / "out.jsonl"
    job.run(inputs=as_files(counted, topics, tmp_path), outputs={"out": out})
    assert_same(without_nulls(latest), without_nulls(parse(out.read_text())))


@pytest.mark.parametrize("seed", range(FIRST, FIRST + SEEDS // 3))
def test_a_backlog_s_postponed_corrections_survive_crashes(seed, tmp_path, monkeypatch):
    rng, postponed, postpone = random.Random(seed), [], Coordinator.postpone
    monkeypatch.setattr(
        StepSize,
        "limited",
        lambda _, __, wanted: {n: (a, min(b, a + 8)) for n, (a, b) in wanted.items()},
    )
    monkeypatch.setattr(agents, "_MOST_ROWS_POSTPONED", 40)
    monkeypatch.setattr(Coordinator, "postpone", lambda *a: postponed.append(postpone(*a)))
    a, b = (sj.source(name, key="k", time="ts") for name in "ab")
    pairs = sj.join(a, b, within="2s").select(v=pl.col("a_v") * pl.col("b_v"))
    job = sj.Job("job", {"out": pairs.reduce("10s", slide="5s", v=sj.sum("v"))}, lateness="2s")
    sends = traffic(rng, "ab")
    sends = sends[12:16] + sends[:12] + sends[16:]

    async def live():
        options = {"partitions": PARTITIONS, "now": NOW, "parallelism": 1 + seed % 2}
        async with sj.in_memory(job, **options) as topics:
            # The first sends move the watermark, so that many in the backlog are late.
            for topic, partition, rows in sends[:4]:
                await topics.send(topic, rows, partition=partition)
            with monkeypatch.context() as patch:
                patch.setattr(topics, "settle", lambda: asyncio.sleep(0))
                for topic, partition, rows in sends[4:]:
                    await topics.send(topic, rows, partition=partition)
                for _ in range(3):
                    await asyncio.sleep(rng.uniform(0.05, 0.3))
                    await topics.restart(crash=True)
            await topics.restart(until_end=True)
            await topics.finished()
            assert not topics.rejects()
            return topics.latest("out")

    out = tmp_path / "out.jsonl"
    job.run(inputs=as_files(sends, "ab", tmp_path), outputs={"out": out})
    assert_same(without_nulls(asyncio.run(live())), without_nulls(parse(out.read_text())))
    assert postponed


def without_rejected(sends, rejects):
    gone = {(each["source"], *each["position"].values()) for each in rejects}
    offsets = Counter()
    for topic, partition, rows in sends:
        first = offsets[topic, partition]
        offsets[topic, partition] += len(rows)
        kept = [row for at, row in enumerate(rows, first) if (topic, partition, at) not in gone]
        yield topic, partition, kept


@pytest.mark.parametrize("seed", range(FIRST, FIRST + SEEDS // 4))
def test_sessions_of_joined_windows_equal_duckdb_within_any_budget(seed):
    rng = random.Random(seed)
    a, b = (sj.source(name, key="k", time="ts") for name in "ab")
    pairs = sj.join(a, b, within="2s").select(v=pl.col("a_v") * pl.col("b_v"))
    sums = pairs.reduce(window="5s", v=sj.sum("v")).filter(v > 10)
    job = sj.Job("job", {"out": sums.reduce(gap="7s", v=sj.sum("v"), n=sj.count())}, lateness="2s")
    sends = traffic(rng, "ab")
    budget = 20_000 if seed % 2 else 1e9
    latest, rejects, retractions = asyncio.run(run_live(job, sends, rng, correct_budget=budget))
    assert {each["reason"] for each in rejects} == ({"late"} if seed % 2 else set())
    assert retractions or seed % 2
    counted = list(without_rejected(sends, rejects))
    a, b = (pl.DataFrame([r for t, _, rows in counted if t == n for r in rows]) for n in "ab")
    expected = duckdb.sql(
        """
        with sums as (
            select a.k, greatest(a.ts, b.ts) // 5000 * 5000 as start, sum(a.v * b.v) as v
            from a join b on a.k = b.k and abs(a.ts - b.ts) <= 2000
            group by all having sum(a.v * b.v) > 10
        ), marked as (
            select *, coalesce(start - lag(start) over (partition by k order by start) > 7000, true)
                as opens
            from sums
        ), numbered as (
            select *, sum(opens::int) over (partition by k order by start) as session from marked
        )
        select k, sum(v)::bigint as v, count(*) as n from numbered group by k, session
        """
    ).fetchall()
    assert sorted((row["k"], row["v"], row["n"]) for row in latest) == sorted(expected)


@pytest.mark.parametrize("step", ["held rollup", "fill linear", "forward"])
def test_steps_that_wait_for_a_later_row_survive_crashes_and_rescaling(step, tmp_path):
    rng, (a, b) = random.Random(step), (sj.source(name, key="k", time="ts") for name in "ab")
    job = sj.Job("job", {"out": STEPS[step](a, b)}, lateness="2s")
    topics = [node.source.name for node in job.plan.names if node.source]
    sends = traffic(rng, topics)
    latest, rejects, _ = asyncio.run(run_live(job, sends, rng))
    assert not rejects
    job.run(inputs=as_files(sends, topics, tmp_path), outputs={"out": tmp_path / "out.jsonl"})
    assert_same(without_nulls(latest), without_nulls(parse((tmp_path / "out.jsonl").read_text())))
