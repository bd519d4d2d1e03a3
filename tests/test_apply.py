"""`apply`: the function is given just the rows that brute force puts in each window."""

import itertools
import random
from datetime import UTC, datetime

import polars as pl
import pytest

import streamjoin as sj
from tests.driver import assert_same, drive, readings
from tests.support import T, consume, create_topic, produce
from tests.test_window_properties import SOURCE, WINDOWS

FINITE = [kind for kind, (options, _) in WINDOWS.items() if options.get("window") != "all"]


def windows(rows, cut):
    ordered = sorted(rows, key=lambda row: (row["k"], row["ts"], row["n"]))
    for key, own in itertools.groupby(ordered, lambda row: row["k"]):
        yield key, [each for each in cut(list(own)) if each[2]]


def type_of(values):
    types = set(map(type, values)) - {type(None)}
    return "Float64" if float in types else "Int64" if types else "Null"


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", FINITE)
def test_the_function_gets_each_window_in_order_and_typed(kind, seed):
    def describe(rows):
        return {"ns": rows["n"].to_list(), "vs": rows["v"].to_list(), "type": str(rows["v"].dtype)}

    options, cut = WINDOWS[kind]
    rows = readings(random.Random(seed), 40)
    expected = [
        {"k": key, "window_start": start, "window_end": end}
        | {"ns": [row["n"] for row in inside], "vs": [row["v"] for row in inside]}
        | {"type": type_of(row["v"] for row in inside)}
        for key, own in windows(rows, cut)
        for start, end, inside in own
    ]
    actual = drive(sj.Job("j", {"out": SOURCE.apply(describe, **options)}), {"in": rows}, seed)

    def place(row):
        return row["k"], row["window_end"], row["window_start"], row["ns"]

    assert sorted(actual["out"], key=place) == sorted(expected, key=place)


def chain(rows, previous):
    """Leaves out the windows that start with a multiple of 3."""
    if rows["n"][0] % 3:
        return {"chain": (0 if previous is None else previous["chain"][0]) * 7 % 1_009 + len(rows)}
    return None


@pytest.mark.parametrize("forget", [None, 4])
@pytest.mark.parametrize("kind", ["non-overlapped", "overlapped", "sessions", "tuples each row"])
def test_the_previous_result_survives_restarts(kind, forget):
    options, cut = WINDOWS["tuples forgotten" if forget and "tuples" in kind else kind]
    rows, expected = readings(random.Random(kind), 45, span=120), []
    for key, own in windows(rows, cut):
        value, seen = 0, T
        for start, end, inside in own:
            value = 0 if forget and inside[0]["ts"] - seen > forget * 1_000 else value
            seen = inside[-1]["ts"]
            if inside[0]["n"] % 3:
                value = value * 7 % 1_009 + len(inside)
                expected.append(
                    {"k": key, "window_start": start, "window_end": end, "chain": value}
                )
    stream = SOURCE.apply(chain, **options | {"forget": forget and f"{forget}s"}, previous=True)
    for seed in range(2):
        assert_same(drive(sj.Job("j", {"out": stream}), {"in": rows}, seed, 0.7)["out"], expected)


@pytest.mark.parametrize("seed", range(3))
def test_results_feed_other_windows_in_the_order_given(seed):
    rows = readings(random.Random(seed), 50)
    backwards = SOURCE.apply(lambda rows: rows.reverse(), "10s")
    job = sj.Job("j", {"out": backwards.reduce("10s", a=sj.first("n"), z=sj.last("n"))})
    expected = [
        {"k": key, "window_start": a, "window_end": b, "a": inside[-1]["n"], "z": inside[0]["n"]}
        for key, own in windows(rows, WINDOWS["non-overlapped"][1])
        for a, b, inside in own
    ]
    assert_same(drive(job, {"in": rows}, seed)["out"], expected)


def test_a_function_that_never_has_a_result_is_no_mistake():
    job = sj.Job("j", {"out": SOURCE.apply(lambda rows: None, "1m").reduce("1h", n=sj.sum("odd"))})
    assert job.collect(**{"in": pl.DataFrame({"k": "a", "ts": T})})["out"].is_empty()


def test_columns_may_have_any_name_and_type():
    frame = pl.DataFrame(
        {
            "time": [datetime(2026, 1, 1, hour, tzinfo=UTC) for hour in (0, 1)],
            "state": [[1, 2], [3]],
            "position": ["007", "8"],
            "key": [True, None],
            "pane": [0.5, 0.5],
        }
    )
    stream = sj.source("a", time="time").apply(lambda rows: rows, "2rows")
    result = sj.Job("j", {"out": stream}).collect(a=frame)["out"]
    assert result.drop("window_start", "window_end").equals(frame)


def test_the_previous_result_keeps_its_types():
    first = pl.DataFrame({"day": [datetime(2026, 1, 1)], "centre": [[1.0, 2.0]]})
    first = first.with_columns(small=pl.lit(1, pl.UInt8))

    def same(rows, previous):
        assert previous is None or (previous.equals(first) and previous.schema == first.schema)
        return first

    job = sj.Job("j", {"out": SOURCE.apply(same, "1row", previous=True)})
    assert len(drive(job, {"in": readings(random.Random(0), 12)}, 1, restores=1)["out"]) == 12


def test_an_exception_names_the_window_and_the_key():
    def invert(rows):
        return {"inverse": 1 / rows["v"].sum()}

    frame = pl.DataFrame({"k": ["hall", "lab"], "ts": "2026-01-01T08:10:00Z", "v": [1, 0]})
    with pytest.raises(sj.RunError) as raised:
        sj.Job("j", {"out": SOURCE.apply(invert, "1h")}).collect(**{"in": frame})
    assert str(raised.value) == (
        "invert raised ZeroDivisionError('division by zero') on the window "
        "from 2026-01-01T08:00:00+00:00 to 2026-01-01T09:00:00+00:00, k 'lab'"
    )


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("1h", {}, "must be a function|give a window"),
        (len, {"window": "all", "slide": "1m"}, "grow without end"),
        (chain, {"window": "1h"}, r"calls chain\(rows\)"),
        (lambda rows: rows, {"window": "1h", "previous": True}, r"\(rows, previous\)"),
        (lambda rows: 3, {"window": "1h"}, "needs a Polars DataFrame"),
        (lambda rows: {"window_end": 1}, {"window": "1h"}, "already has"),
    ],
)
def test_mistakes_are_named(function, options, message):
    with pytest.raises((sj.JobError, sj.RunError), match=message):
        job = sj.Job("j", {"out": SOURCE.apply(function, **options)})
        job.collect(**{"in": pl.DataFrame({"k": "a", "ts": T})})


def total(rows, previous):
    return {"total": rows["v"].sum() + (0 if previous is None else previous["total"].item())}


def ones(seconds):
    return [{"k": f"k{k}", "ts": T + at * 1_000, "v": k} for at in seconds for k in range(1, 7)]


TOTALS = sorted((f"k{k}", k * n) for k in range(1, 7) for n in (2, 4, 6))


async def test_it_recovers_from_a_crash_and_changes_its_parallelism():
    job = sj.Job("j", {"out": SOURCE.apply(total, "10s", previous=True)}, lateness="0s")
    async with sj.in_memory(job) as topics:
        await topics.send("in", ones([0, 5, 10]))
        await topics.restart(crash=True)
        await topics.send("in", ones([15, 20]))
        await topics.restart(parallelism=3)
        await topics.send("in", ones([25, 30]))
        assert sorted((row["k"], row["total"]) for row in topics.rows("out")) == TOTALS


async def test_early_results_do_not_become_the_previous_result():
    job = sj.Job("j", {"out": SOURCE.apply(total, "10s", previous=True, early="1s")}, lateness="0s")
    async with sj.in_memory(job) as topics:
        for at in (0, 5, 10):
            await topics.send("in", [{"k": "a", "ts": T + at * 1_000, "v": 1}])
            await topics.advance("2s")
        results = [(row["total"], row["final"]) for row in topics.rows("out")]
        assert results == [(1, False), (2, False), (2, True), (3, False)]


def test_it_resumes_on_kafka(broker, unique):
    job = sj.Job(unique, {"out": SOURCE.apply(total, "10s", previous=True)}, lateness="0s")
    places = {"inputs": {"in": create_topic(broker, unique)}}
    places["outputs"] = {"out": f"kafka://{broker.address}/{unique}-out"}
    produce(broker, unique, ones([0, 5, 10]))
    job.run(**places, catch_up=True)
    produce(broker, unique, ones([15, 20, 25]))
    job.run(**places, until_end=True)
    assert sorted((row["k"], row["total"]) for row in consume(broker, f"{unique}-out")) == TOTALS
