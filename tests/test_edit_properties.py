"""Random edits, among late rows: what an edit leaves alone is as in a job that never stopped."""

import random
from collections import Counter

import polars as pl
import pytest

import streamjoin as sj
from tests import test_correction_properties as corrections
from tests.support import T
from tests.test_correction_properties import FIRST, SEEDS, messages
from tests.test_edits import A, B, V, job
from tests.test_live_time import NOW

AGGREGATES = {
    "n": sj.count(),
    "total": sj.sum("v"),
    "latest": sj.last("v"),
    "middle": sj.median("v"),
    "spread": sj.std("v"),
}
JOINED = sj.join(A, B, within="8s").with_columns(v=pl.col("a_v") + pl.col("b_v"))
OUTER = sj.join(A, B, within="2s", how="left").with_columns(v=pl.col("b_v").fill_null(-1))
SUMS = A.reduce("10s", v=sj.sum("v"))
STEPS = {
    "minutes": lambda some: A.reduce("1m", **some),
    "sliding": lambda some: B.filter(V > 2).reduce("1m", slide="20s", **some),
    "sessions": lambda some: A.reduce(gap="9s", **some),
    "pairs": lambda some: JOINED.reduce("30s", **some),
    "overall": lambda some: JOINED.key_by().reduce("1m", **some),
    "rolled": lambda some: B.reduce("20s", **some).rollup("1m"),
    "outer": lambda some: OUTER.reduce("1m", slide="30s", **some),
    "stacked": lambda some: SUMS.reduce(gap="25s", **some),
    "long": lambda some: SUMS.reduce("1h", **some),
}


def edited(rng, before=None):
    """Some outputs in some order, each with some aggregates in some order. Two keep theirs."""
    made = {name: rng.sample(list(AGGREGATES), rng.randint(2, 4)) for name in STEPS}
    names = rng.sample(list(STEPS), 4)
    for place, name in enumerate(rng.sample(list(before), 3) if before else ()):
        made[name] = rng.sample(before[name], len(before[name])) if place else made[name]
        names.append(name)
    return {name: made[name] for name in names}


def built(chosen):
    made = {name: STEPS[name]({a: AGGREGATES[a] for a in own}) for name, own in chosen.items()}
    shared = {"pairs_alone": JOINED, "outer_alone": OUTER, "sums_alone": SUMS}
    return job(**made, **{name: stream.select("v") for name, stream in shared.items()})


def in_bursts(rng):
    """Rows in order of time, and the burst in which each is sent. A fifth come bursts later."""
    for second in range(0, 600, 4):
        row = {"k": rng.choice("xyz"), "ts": T + second * 1_000, "v": rng.randrange(9)}
        yield row, second // 100 + (rng.randint(1, 3) if rng.random() < 0.2 else 0)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + 2 * SEEDS // 3))
async def test_every_untouched_column_equals_that_of_a_job_that_was_never_stopped(seed):
    """An output that is as it was takes every late row. Another takes those from the edit on."""
    rng = random.Random(seed)
    before, crashes = edited(rng), seed % 2 == 1
    after = edited(rng, before)
    if crashes:
        # After a crash, even another order of its aggregates changes an output.
        after |= {n: own for n, own in before.items() if set(own) == set(after.get(n, ()))}
    sent = {name: list(in_bursts(rng)) for name in "ab"}
    options = {"now": NOW, "parallelism": 1 + 2 * (seed % 3 == 2), "accept_changes": True}
    async with sj.in_memory(built(before), **options) as topics:
        for burst in range(9):
            if burst in (2, 4):
                await topics.restart(built(after), crash=crashes or burst == 4)
            for name, own in sent.items():
                await topics.send(name, [row for row, at in own if at == burst])
        await topics.restart(until_end=True)
        await topics.finished()
        assert {each["reason"].partition(":")[0] for each in topics.rejects()} <= {"late"}
        whole = built(after).collect(**{n: [row for row, _ in own] for n, own in sent.items()})
        for name, frame in whole.items():
            assert not messages(topics, f"{name}.retractions") - messages(topics, name)
            expected, results = frame.to_dicts(), topics.latest(name)
            if name in after:
                assert len({(r.get("k"), r["window_end"]) for r in results}) == len(results)
            if set(after.get(name, ())) != set(before.get(name, ())) and name in after:
                expected, results = (
                    [row for row in own if row["window_start"] >= T + 360_000]
                    for own in (expected, results)
                )
            assert rounded(results, frame.columns) == rounded(expected, frame.columns), name


def rounded(rows, names):
    values = ([row.get(name) for name in names] for row in rows)
    return Counter(tuple(round(v, 6) if isinstance(v, float) else v for v in own) for own in values)


class Widened:
    """A stream whose next window also has these aggregates, which no later step reads."""

    def __init__(self, stream, more):
        self._stream, self._more = stream, more

    def __getattr__(self, name):
        return getattr(self._stream, name)

    def reduce(self, window=None, **settings):
        # A new total counts from the edit, and so starts the horizon of its window anew.
        return self._stream.reduce(window, **settings, **({} if window == "all" else self._more))


def random_tree(rng):
    """Steps of any kind, each as the steps that lead to it. Many branch off from another."""
    paths = [()]
    for _ in range(6):
        step = rng.choice(list(corrections.STEPS)), rng.randrange(len(corrections.BETWEEN))
        paths.append((*rng.choice([each for each in paths if len(each) < 2]), step))
    return {f"out{number}": path for number, path in enumerate(paths[1:])}


def grown(tree, names, rng):
    """A job with these outputs, whose windows have some more aggregates."""
    first, *others = (sj.source(name, key="k", time="ts") for name in "abc")
    streams = {(): first}
    for path in tree.values():
        (name, between), before = path[-1], streams[path[:-1]]
        more = {each: AGGREGATES[each] for each in ("total", "spread") if rng.random() < 0.3}
        before = before if name == "union" else Widened(before, more)
        made = corrections.STEPS[name](before, others[len(path) - 1])
        streams[path] = corrections.BETWEEN[between](made.select("v"))
    return sj.Job("job", {name: streams[tree[name]] for name in names}, lateness="2s")


@pytest.mark.parametrize("seed", range(FIRST, FIRST + SEEDS // 2))
async def test_outputs_take_every_late_row_while_others_come_and_go(seed, tmp_path):
    rng = random.Random(seed)
    tree = random_tree(rng)
    kept = rng.sample(list(tree), 2)

    def version():
        names = kept + [name for name in tree if name not in kept and rng.random() < 0.4]
        return grown(tree, rng.sample(names, len(names)), rng)

    sends = corrections.traffic(rng, "abc")
    options = {"now": corrections.NOW, "partitions": 2, "parallelism": rng.choice([1, 1, 2])}
    options |= {"outputs": {}, "rejects": "kafka://memory/rejects", "accept_changes": True}
    edits = rng.sample(range(len(sends)), 3)
    async with sj.in_memory(version(), **options) as topics:
        for topic in "abc":
            await topics.cluster.create(topic, 2)
        for number, (topic, partition, rows) in enumerate(sends):
            await topics.send(topic, rows, partition=partition)
            if number in edits:
                rescaled = {"parallelism": rng.choice([1, 2, 3])} if rng.random() < 0.3 else {}
                await topics.restart(version(), crash=rng.random() < 0.5, **rescaled)
        await topics.restart(until_end=True)
        await topics.finished()
        assert {each["reason"].partition(":")[0] for each in topics.rejects()} <= {"late"}
        for name in tree:
            assert not messages(topics, f"{name}.retractions") - messages(topics, name), tree[name]
        whole = grown(tree, kept, rng)
        read = [node.source.name for node in whole.plan.names if node.source]
        for name, frame in whole.collect(**corrections.as_files(sends, read, tmp_path)).items():
            found = rounded(topics.latest(name), ["k", "v"])
            assert found == rounded(frame.to_dicts(), ["k", "v"]), tree[name]
