"""Every algorithm, window and kind of join against brute force."""

import itertools
import random

import polars as pl
import pytest

import streamjoin as sj
from streamjoin.operators.join import handshake
from streamjoin.operators.join.handshake import meetings
from tests.driver import assert_same, drive, readings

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


@pytest.mark.parametrize("seed", range(4))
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
