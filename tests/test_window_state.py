"""A window's state may be evicted at any moment, and outlives edits of its aggregates."""

import random
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import streamjoin as sj
from streamjoin.data.batch import Batch
from streamjoin.formats import python_rows
from streamjoin.operators.base import Setup
from streamjoin.operators.window.build import build
from streamjoin.plan.optimiser import optimise
from streamjoin.runtime import journal
from streamjoin.state.budget import Budget
from streamjoin.state.store import StateStore
from streamjoin.windows.durations import END, START
from tests.driver import MS, assert_same, batch_of, readings
from tests.support import T

SOURCE = sj.source("in", key="k", time="ts")
WORD = pl.col("n").cast(pl.String)


class Steps:
    """A window, and its rollup if it has one, on stores that may be those of an earlier job."""

    def __init__(self, stream, stores, order_width=2, **options):
        job = sj.Job("j", {"out": stream})
        self.plan = optimise(job.plan, resumes=True)
        self.stores, self.order_width, self.operators = stores, order_width, []
        nodes = [node for node in self.plan.names if node.stateful]
        for node, store in zip(nodes, stores, strict=False):
            rolled_up = node is not nodes[-1]
            own = {"ranked": rolled_up, "watched": True, "bounded": True} | options
            setup = Setup("UTC", (order_width,), (node.inputs[0].schema,), state=store, **own)
            self.operators.append(build(node.spec, replace(setup, rolled_up=rolled_up)))
            order_width = self.operators[-1].order_width

    def resume(self, earlier):
        for new, old in zip(self.operators, earlier.operators, strict=True):
            new.watermark = old.watermark
            new.restore(journal.unpack(journal.pack({}, {"step": old.save()}))[1]["step"])

    def _onward(self, place, output):
        for batch in output:
            assert isinstance(batch, Batch)
            if place + 1 < len(self.operators):
                yield from self._onward(place + 1, self.operators[place + 1].process(0, batch))
            else:
                yield from python_rows.to_dicts(batch.rows)

    def step(self, rows, watermark):
        emitted = []
        if rows:
            batch = batch_of(self.plan, next(iter(self.plan.names)), [(r["n"], r) for r in rows])
            order = np.pad(batch.order[:, :1], ((0, 0), (0, self.order_width - 1)))
            emitted += self._onward(0, self.operators[0].process(0, replace(batch, order=order)))
        for place, operator in enumerate(self.operators):
            emitted += self._onward(place, operator.advance(watermark))
            watermark = operator.passed()
        return emitted

    def evict(self):
        for operator, store in zip(self.operators, self.stores, strict=False):
            store.evict(operator)


def stores(limit=1 << 40):
    budget = Budget(limit)
    budget.segment_bytes, budget.piece_bytes = 4_000, 1_500
    return [StateStore(budget), StateStore(budget)]


def schedule(rng, rows=72):
    """Rows a little out of order, in steps, each with the highest watermark that it allows."""
    rows = readings(rng, rows, keys=5)
    rows.sort(key=lambda row: row["ts"] + rng.uniform(0, 6_000))
    steps = [
        (rows[at : at + 9], min((row["ts"] * MS for row in rows[at + 9 :]), default=END))
        for at in range(0, len(rows), 9)
    ]
    return rows, steps


def counted(rows, previous):
    return {"rows": len(rows) + (0 if previous is None else previous["rows"].item())}


WINDOWS = {
    "tumbling": lambda a: SOURCE.reduce("10s", **a),
    "sliding": lambda a: SOURCE.reduce("25s", slide="4s", **a),
    "rollup": lambda a: SOURCE.reduce("5s", **a).rollup("20s"),
    "trailing": lambda a: SOURCE.reduce("12s", slide="1row", **a),
    "tuples": lambda a: SOURCE.reduce("5rows", slide="2rows", forget="9s", **a),
    "sessions": lambda a: SOURCE.reduce(gap="4s", **a),
}
EVER = {
    "running": lambda a: SOURCE.reduce("all", slide="5s", forget="12s", **a),
    "each row": lambda a: SOURCE.reduce("all", slide="1row", **a),
}
OTHERS = {
    "filled": lambda a: SOURCE.reduce("2s", fill="previous", max_gap="9s", **a),
    "apply": lambda _: SOURCE.apply(counted, "10s", slide="5s", previous=True, forget="6s"),
    "apply to sessions": lambda _: SOURCE.apply(counted, gap="4s", previous=True, forget="7s"),
    "early": lambda a: SOURCE.reduce("20s", early="1s", **a),
    "early sessions": lambda a: SOURCE.reduce(gap="4s", early="1s", **a),
}


def merging():
    return {"n": sj.count(), "sum": sj.sum("n"), "last": sj.last("v"), "word": sj.max(WORD)}


@pytest.mark.parametrize("limit", [1, 1 << 40], ids=["too large to load", "loaded again"])
@pytest.mark.parametrize("kind", WINDOWS | EVER | OTHERS)
def test_eviction_changes_nothing_that_a_step_emits_or_passes(kind, limit):
    rng = random.Random(f"{kind} {limit}")
    kept = {} if kind in EVER else {"median": sj.median("v")}
    stream = (WINDOWS | EVER | OTHERS)[kind](merging() | kept)
    hot, cold = Steps(stream, stores()), Steps(stream, stores(limit))
    spilt = False
    for now, (rows, watermark) in enumerate(schedule(rng)[1]):
        assert_same(cold.step(rows, watermark), hot.step(rows, watermark))
        if rng.random() < 0.7:
            cold.evict()
            spilt |= cold.stores[0].nbytes() > 0
        for a, b in zip(hot.operators, cold.operators, strict=True):
            assert a.passed() == b.passed()
            assert max(a.pending(), watermark) == max(b.pending(), watermark)
            early = (
                [row for each in op.tick(now * 10**10) for row in python_rows.to_dicts(each.rows)]
                for op in (a, b)
                if watermark < END
            )
            assert_same(next(early, []), next(early, []))
    assert spilt and not any(store.nbytes() for store in cold.stores)


@pytest.mark.parametrize("kind", ["sliding", "sessions", "trailing", "running", "apply", "filled"])
def test_cold_state_expires(kind):
    steps = Steps((WINDOWS | EVER | OTHERS)[kind](merging()), stores(1))
    steps.step(readings(random.Random(0), 30), (T + 30_000) * MS)
    steps.evict()
    assert steps.stores[0].nbytes()
    for minutes in 5, 10:
        steps.step([], (T + minutes * 60_000) * MS)
    assert steps.stores[0].nbytes() < 500 and steps.operators[0].pending() < (T + 600_000) * MS


def before_and_after(*, keeps_rows, v="v", word=WORD):
    """What an edit removes, renames, reorders, changes and adds."""
    stays = {"n": sj.count(), "first": sj.first("n"), "twice": sj.sum(pl.col("n") * 2)}
    before = {"changed": sj.mean(pl.col("v") + 1), "gone": sj.min("v"), "was": sj.max("n")} | stays
    new = {
        "changed": sj.mean(pl.col("v") + 2 if isinstance(v, str) else v + 2),
        "values": sj.count(v),
        "last": sj.last(v),
        "top": sj.top(v, 2),
        "var": sj.var(v),
        "word": sj.min(word),
        "at": sj.arg_max(word, of=v),
        "range": sj.aggregate(
            lambda a, z: z - a,
            a=sj.min(pl.col("v") * 1 if isinstance(v, str) else v),
            z=sj.max("n"),
        ),
    }
    if keeps_rows:
        new |= {"median": sj.median(v), "kinds": sj.distinct(v)}
    return before, new | dict(reversed(stays.items())) | {"is": sj.max("n")}, new


def run(steps, schedule):
    return [row for rows, watermark in schedule for row in steps.step(rows, watermark)]


def edited(make, before, after, steps, rng, **options):
    """The results from the edit on. Some state is evicted before it, and some is not."""
    own = stores(rng.choice([1, 1 << 40]))
    old, new = Steps(make(before), own), Steps(make(after), own, **options)
    run(old, steps[:3])
    old.evict()
    run(old, steps[3:4])
    new.resume(old)
    results = run(new, steps[4:5])
    new.evict()
    return results + run(new, steps[5:])


def never_stopped(stream, steps):
    whole = Steps(stream, stores())
    run(whole, steps[:4])
    return run(whole, steps[4:])


def is_new(column, new):
    return column in new or column.startswith("top_")


@pytest.mark.parametrize("order_width", [1, 3])
@pytest.mark.parametrize("kind", WINDOWS)
def test_a_new_aggregate_is_null_where_rows_came_before_it(kind, order_width):
    rng = random.Random(f"{kind} {order_width}")
    rows, steps = schedule(rng)
    for place, row in enumerate(rows):
        row["old"] = int(place < 36)
    before, after, new = before_and_after(keeps_rows=True)
    before |= {"kinds": sj.distinct("n")} if order_width == 1 else {}
    expected = never_stopped(WINDOWS[kind](after | {"old": sj.max("old")}), steps)
    spanning = [row for row in expected if row.pop("old")]
    for row in spanning:
        row |= {column: None for column in row if is_new(column, new)}
    assert 0 < len(spanning) < len(expected)
    options = {"order_width": order_width, "ranked": True}
    assert_same(edited(WINDOWS[kind], before, after, steps, rng, **options), expected)


@pytest.mark.parametrize("kind", EVER)
def test_on_window_all_a_new_aggregate_counts_from_the_edit(kind):
    rng = random.Random(kind)
    rows, steps = schedule(rng)
    for place, row in enumerate(rows):
        row["since"], row["m"] = (None, None) if place < 36 else (row["v"], row["n"])
    before, after, _ = before_and_after(keeps_rows=False)
    since = before_and_after(keeps_rows=False, v=pl.col("since"), word=pl.col("m").cast(str))[1]
    results = edited(EVER[kind], before, after, steps, rng)
    assert_same(results, never_stopped(EVER[kind](since), steps))


def test_a_fill_never_carries_a_changed_aggregate_over_an_edit():
    def row(second, n):
        return {"k": "k", "ts": T + second * 1_000, "n": n}

    own = stores()
    old = Steps(SOURCE.reduce("1s", fill="previous", a=sj.max("n"), b=sj.mean("n")), own)
    new = Steps(SOURCE.reduce("1s", fill="previous", a=sj.min("n"), c=sj.mean("n")), own)
    old.step([row(0, 1), row(0, 2)], (T + 1_000) * MS)
    old.evict()
    new.resume(old)
    results = new.step([row(2, 5)], END)
    assert [(each["a"], each["c"]) for each in results] == [(None, 1.5), (5, 5)]


@pytest.mark.parametrize("kind", [*WINDOWS, *EVER, "filled"])
def test_a_new_step_gives_null_for_windows_that_may_have_missed_rows(kind):
    since = T + 21_000
    stream = (WINDOWS | EVER | OTHERS)[kind](merging())
    steps = schedule(random.Random(kind))[1]
    expected = run(Steps(stream, stores()), steps)
    reach = {"sessions": since + 4_000, "tuples": START} | dict.fromkeys(EVER, START)
    for row in expected:
        if row["window_start"] <= reach.get(kind, since):
            row |= dict.fromkeys(merging())
    results = run(Steps(stream, stores(), since=since * MS), steps)
    if kind == "filled":
        # What is carried forward from such a window is null too.
        results, expected = ([r for r in rows if r["n"] != 0] for rows in (results, expected))
    assert_same(results, expected)


def test_a_new_apply_skips_those_windows():
    stream = SOURCE.apply(lambda rows: {"rows": len(rows)}, "10s")
    steps = schedule(random.Random(0))[1]
    expected = [r for r in run(Steps(stream, stores()), steps) if r["window_start"] > T + 20_000]
    assert_same(run(Steps(stream, stores(), since=(T + 20_000) * MS), steps), expected)


def test_a_window_by_key_with_ten_times_its_budget(tmp_path):
    n = 400_000
    number = pl.int_range(n)
    rows = pl.select(k=number * 7_919 % 150_000, ts=T + number // 4, v=number % 1_000)
    stream = SOURCE.reduce("60s", slide="20s", n=sj.count(), sum=sj.sum("v"), last=sj.last("v"))
    out = tmp_path / "out.parquet"
    sj.Job("big", {"out": stream}).run(inputs={"in": rows}, outputs={"out": out}, max_state=4e6)
    slid = pl.concat(
        rows.with_columns(window_start=(pl.col("ts") // 20_000 - back) * 20_000)
        for back in range(3)
    )
    v = pl.col("v").sort_by("ts")
    expected = slid.group_by("k", "window_start").agg(n=pl.len(), sum=v.sum(), last=v.last())
    found = pl.read_parquet(out).select(expected.columns)
    assert found.sort("k", "window_start").equals(expected.sort("k", "window_start"))
