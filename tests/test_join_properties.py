"""Every algorithm, window and kind of join against brute force."""

import itertools
import random

import polars as pl
import pytest

import streamjoin as sj
from streamjoin.formats import python_rows
from streamjoin.operators.join import handshake
from streamjoin.operators.join.handshake import meetings
from streamjoin.plan.optimiser import optimise
from streamjoin.runtime.graph import Graph, Result
from streamjoin.state.budget import Budget
from streamjoin.windows.durations import END
from tests.driver import MS, assert_same, batch_of, drive, readings, restored
from tests.support import T

NAMES = "abcd"
WINDOWS = {
    "within": {"within": 5},
    "equal times": {"within": 0},
    "between": {"before": 2, "after": 7},
    "only later": {"before": -2, "after": 6},
    "only earlier": {"before": 6, "after": -1},
    "steps": {"within": 12, "slide": 4},
    "tumbling": {"within": 6, "slide": 6},
    "last": {"last": 2},
    "last of stream": {"last": 3, "scope": "stream"},
    "last within": {"last": 3, "within": 9},
    "last forgotten": {"last": 2, "forget": 4},
    "asof": {"asof": True},
    "asof within": {"asof": True, "within": 6},
    "asof forgotten": {"asof": True, "forget": 4},
    "bounded": {},
}
TWO_WAY = ["symmetric-hash", "amjoin", "handshake", "sort-merge", "nested-loop"]


def meets(rows, inputs, window, keyed):
    """Whether one row of each input makes a result, straight from the table of windows."""
    if keyed and len({row["k"] for row in rows}) > 1:
        return False
    times = [row["ts"] // 1_000 for row in rows]
    if "before" in window:
        return times[0] - window["before"] <= times[1] <= times[0] + window["after"]
    if "slide" in window:
        step = window["slide"]
        return max(times) // step - min(times) // step < window["within"] // step
    if max(times) - min(times) > window.get("within", 10**9):
        return False
    if not ("last" in window or "asof" in window):
        return True

    def place(port, row):
        return row["ts"], (port == 0) if "asof" in window else port, row["n"]

    def counted(row):
        return not keyed or window.get("scope") == "stream" or row["k"] == rows[0]["k"]

    latest = 0 if "asof" in window else max(range(len(rows)), key=lambda p: place(p, rows[p]))
    for port, row in enumerate(rows):
        earlier = [
            each
            for each in inputs[port]
            if counted(each) and place(port, each) < place(latest, rows[latest])
        ]
        recent = sorted(earlier, key=lambda each: place(port, each))[-window.get("last", 1) :]
        if port != latest and row not in recent:
            return False
    heard = {r["ts"] // 1_000 for each in inputs for r in each if counted(r)}
    heard = sorted(time for time in heard if min(times) <= time <= max(times))
    return all(b - a <= window.get("forget", 10**9) for a, b in itertools.pairwise(heard))


def brute_force(inputs, window, how, keyed=True, condition=lambda rows: True):
    found = [
        rows
        for rows in itertools.product(*inputs)
        if condition(rows) and meets(rows, inputs, window, keyed)
    ]
    for port in {"inner": [], "left": [0], "full": range(len(inputs))}[how]:
        matched = {rows[port]["n"] for rows in found if rows[port]}
        alone = [row for row in inputs[port] if row["n"] not in matched]
        found += [[row if p == port else None for p in range(len(inputs))] for row in alone]
    results = []
    for rows in found:
        present = [row for row in rows if row]
        result = {"k": present[0]["k"]} if keyed else {}
        result["ts"] = max(row["ts"] for row in present)
        for name, row in zip(NAMES, rows, strict=False):
            result |= {
                f"{name}_{c}": row and row[c] for c in ["k"] * (not keyed) + ["ts", "v", "n"]
            }
        results.append(result)
    return results


def joined(count, window, keyed=True, **options):
    timed = ("within", "before", "after", "slide", "forget")
    spelt = {name: f"{value}s" if name in timed else value for name, value in window.items()}
    sources = [sj.source(name, key="k" if keyed else None, time="ts") for name in NAMES[:count]]
    return sj.join(*sources, **spelt, **options)


def check(seed, count, window, how, keyed=True, condition=lambda rows: True, **options):
    rng = random.Random(seed)
    inputs = [
        readings(rng, rng.randint(1, {2: 25, 3: 14, 4: 8}[count]), span=40 // (count - 1))
        for _ in range(count)
    ]
    job = sj.Job("j", {"out": joined(count, window, keyed, how=how, **options)})
    actual = drive(job, dict(zip(NAMES, inputs, strict=False)), seed)["out"]
    assert_same(actual, brute_force(inputs, window, how, keyed, condition))


def in_band(rows):
    values = [row["v"] for row in rows]
    return None not in values and max(values) - min(values) <= 1.5


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("algorithm", TWO_WAY)
def test_two_inputs(algorithm, window):
    for how in ("inner", "left", "full"):
        seed = f"{algorithm} {window} {how}"
        check(seed, 2, WINDOWS[window], how, algorithm=algorithm)
    check(seed, 2, WINDOWS[window], "full", condition=in_band, algorithm=algorithm, band={"v": 1.5})


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("algorithm", ["auto", "handshake", "nested-loop"])
def test_band_without_a_key(algorithm, window):
    options = {"algorithm": algorithm, "band": {"v": 1.5}, "remedy": "gaps", "threads": 3}
    check(algorithm + window, 2, WINDOWS[window], "left", False, in_band, **options)


@pytest.mark.parametrize("window", [name for name in WINDOWS if "before" not in WINDOWS[name]])
@pytest.mark.parametrize("algorithm", ["mjoin", "amjoin"])
def test_many_inputs(algorithm, window):
    for count, how in [(3, "inner"), (3, "full"), (4, "left")]:
        check(f"{algorithm} {window} {how}", count, WINDOWS[window], how, algorithm=algorithm)


@pytest.mark.parametrize("seed", range(3))
def test_where_decides_what_is_a_match(seed):
    def rising(rows):
        return None not in (rows[0]["v"], rows[1]["v"]) and rows[0]["v"] < rows[1]["v"]

    check(seed, 2, WINDOWS["within"], "full", condition=rising, where=pl.col("a_v") < pl.col("b_v"))


@pytest.mark.parametrize("window", ["within", "only earlier", "steps", "last", "asof", "bounded"])
@pytest.mark.parametrize("seed", range(3))
def test_derived_rows_are_never_late_and_keep_their_order(window, seed):
    rng = random.Random(seed)
    inputs = [readings(rng, 20, span=30, missing=0) for _ in "ab"]
    counted = joined(2, WINDOWS[window], how="full").reduce(
        "4s", n=sj.count(), first=sj.first("b_n")
    )
    actual = drive(sj.Job("j", {"out": counted}), dict(zip("ab", inputs, strict=True)), seed)["out"]

    def order(row):
        return [-1 if row[c] is None else row[c] for c in ("ts", "a_ts", "a_n", "b_ts", "b_n")]

    groups = {}
    for row in sorted(brute_force(inputs, WINDOWS[window], "full"), key=order):
        groups.setdefault((row["k"], row["ts"] // 4_000 * 4_000), []).append(row["b_n"])
    expected = [
        {
            "k": k,
            "window_start": at,
            "window_end": at + 4_000,
            "n": len(ns),
            "first": next((n for n in ns if n is not None), None),
        }
        for (k, at), ns in groups.items()
    ]
    assert_same(actual, expected)


@pytest.mark.parametrize("packets", [2, 3, 8, 9])
@pytest.mark.parametrize("segments", [1, 2, 3])
def test_the_handshake_needs_a_remedy_and_each_finds_every_pair_once(packets, segments):
    def met(remedy):
        return sorted(pair for segment in meetings(packets, segments, remedy) for pair in segment)

    everything = list(itertools.product(range(packets), repeat=2))
    assert set(met(None)) < set(everything)
    assert met("gaps") == met("twice") == everything


def test_the_handshake_without_a_remedy_misses_rows(monkeypatch):
    frame = pl.DataFrame({"k": "k", "ts": [1_800_000_000] * 40, "n": range(40)})

    def pairs(remedy):
        monkeypatch.setattr(handshake, "meetings", lambda p, s, _: meetings(p, s, remedy))
        job = sj.Job("j", {"out": joined(2, {"within": 1}, algorithm="handshake")})
        return sorted(job.collect(a=frame, b=frame)["out"].select("a_n", "b_n").rows())

    everything = list(itertools.product(range(40), repeat=2))
    assert set(pairs(None)) < set(everything)
    assert pairs("gaps") == pairs("twice") == everything


@pytest.mark.parametrize("seed", range(8))
def test_a_stored_join_takes_another_window_other_columns_and_a_later_step(seed):
    """Rows before second 20 come before the edit, at which the watermark is there."""
    rng, (before, after) = random.Random(seed), [(9, 3), (3, 9)][seed % 2]
    inputs = [readings(rng, 40, span=40, missing=0) for _ in "ab"]
    cut, budget, found = T + 20_000, Budget([1, 1 << 40][seed // 2 % 2], checkpointed=True), []
    sources = [sj.source(name, key="k", time="ts") for name in "ab"]
    plans = {}

    def graph(within, column, ranked):
        pairs = sj.join(*(s.select("n", column) for s in sources), within=within, how="left")
        outputs = {"out": pairs} | (
            {"ordered": pairs.reduce("2rows", n=sj.count())} if ranked else {}
        )
        plan = optimise(sj.Job("j", outputs).plan, resumes=True)
        plans[made := Graph(plan, budget)] = plan
        return made

    def run(edited, rows_of, watermark):
        for node in (node for node in edited.names if node.source):
            rows = list(enumerate(rows_of(inputs["ab".index(node.source.name)])))
            found.extend(edited.push(node, batch_of(plans[edited], node, rows)))
        found.extend(edited.advance(watermark))

    old = graph(f"{before}s", "v", seed < 4)
    run(old, lambda rows: [row for row in rows if row["ts"] < cut], cut * MS)
    # A snapshot may follow the edit before any step does.
    new = restored(
        restored(old, graph(f"{after}s", "ts", seed >= 4)), graph(f"{after}s", "ts", seed >= 4)
    )
    earlier = len(found)
    run(new, lambda rows: [row for row in rows if row["ts"] >= cut], END)

    def meet(a, b):
        early, late = sorted([a["ts"], b["ts"]])
        if late < cut:
            return a["k"] == b["k"] and late - early <= before * 1_000
        return a["k"] == b["k"] and late - early <= after * 1_000 and early + before * 1_000 >= cut

    expected = [(a["n"], b["n"]) for a, b in itertools.product(*inputs) if meet(a, b)]
    expected += [(a["n"], None) for a in inputs[0] if a["n"] not in dict(expected)]
    assert all(isinstance(each, Result) for each in found)
    results = [python_rows.to_dicts(e.batch.rows) if e.output == "out" else [] for e in found]
    actual = [(row["a_n"], row["b_n"]) for rows in results for row in rows]
    assert sorted(actual, key=str) == sorted(expected, key=str)
    assert not any("a_v" in row for rows in results[earlier:] for row in rows)
