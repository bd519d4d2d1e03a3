"""The Python API's steps without state, and running a job on DataFrames."""

import random
from datetime import datetime

import pandas as pd
import polars as pl
import pytest

import streamjoin as sj
from tests.driver import drive
from tests.support import T, write_jsonl

SOURCE = sj.source("in", key="k", time="ts")
V = pl.col("v")


def rows_of(values):
    return [{"k": "k", "ts": T + n, "v": value} for n, value in enumerate(values)]


async def through(stream, values, together=True):
    """The results and the reasons for rejects, with rows sent at once or one by one."""
    rows = rows_of(values)
    async with sj.in_memory(sj.Job("j", {"out": stream})) as topics:
        for some in [rows] if together else [[row] for row in rows]:
            await topics.send("in", some)
        return topics.rows("out"), [each["reason"] for each in topics.rejects()]


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(
    ("expression", "values", "expected"),
    [
        (V * 2, [21, 21.5, "21.5", None, "NA", "warm", True], [42, 43, 43, None, None, 2]),
        (V.clip(0.5, 1.5), [0, 1, 2, 1.25], [0.5, 1, 1.5, 1.25]),
        (V + V, ["21.5", "ab", 2], [43, "abab", 4]),
        (V == "7", [7, "7", "007", None], [True, True, False, None]),
        (V + 1, [2**62, 0.5], [2**62 + 1, 1.5]),
        (V.str.to_uppercase(), ["é\n", None], ["É\n", None]),
        (V.str.to_date("%d.%m.%Y").dt.month(), ["03.04.2026", "soon", "01.12.2026"], [4, 12]),
        (V.struct.field("a"), [{"a": 1}, {"a": "x", "b": 2}, {"b": 2}, None], [1, "x", None, None]),
        (V.list.len(), [[1, 2], [], ["a"]], [2, 0, 1]),
        (pl.lit("fixed"), [1, "a"], ["fixed", "fixed"]),
    ],
    ids=str,
)
async def test_a_rows_result_depends_on_that_row_alone(expression, values, expected, together):
    results, rejects = await through(SOURCE.select(x=expression), values, together)
    assert [each["x"] for each in results] == expected
    assert [reason.partition(":")[0] for reason in rejects] == ["cannot evaluate"] * (
        len(values) - len(expected)
    )


@pytest.mark.parametrize(
    "stream",
    [
        SOURCE.filter(pl.col("ts") > 0),
        SOURCE.with_columns(pl.col("ts") + 0),
        SOURCE.select(pl.all()),
        SOURCE.select(pl.exclude("k")),
        SOURCE.map_rows(lambda row: row),
        SOURCE.map_batches(lambda frame: frame),
        SOURCE.key_by("ts"),
    ],
)
async def test_what_is_only_carried_stays_as_it_is(stream):
    values = [1, 1.5, "1", "", "NA", None, True, 2**70, {"a": [1, {"b": None}]}, [], 'a"\\é']
    results, rejects = await through(stream, values)
    assert (results, rejects) == (rows_of(values), [])
    assert [type(each["v"]) for each in results] == list(map(type, values))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (pl.col("a", "b").fill_null(0), [{"a": 1, "b": 0}, {"a": 0, "b": 2}, {"a": 0, "b": 0}]),
        (pl.col("^[ab]$") * 2, [{"a": 2}, {"b": 4}, {}]),
        (
            pl.sum_horizontal(pl.exclude("k", "ts")).alias("a"),
            [{"a": 1}, {"a": 2, "b": 2}, {"a": 0}],
        ),
    ],
)
async def test_a_selector_gives_the_same_whatever_fields_other_messages_have(expression, expected):
    rows = [{"k": "k", "ts": T} | each for each in ({"a": 1}, {"b": 2}, {})]
    async with sj.in_memory(sj.Job("j", {"out": SOURCE.with_columns(expression)})) as topics:
        for some in [*([row] for row in rows), rows]:
            await topics.send("in", some)
        found = [{n: row[n] for n in "ab" if row.get(n) is not None} for row in topics.rows("out")]
        assert (found, topics.rejects()) == (expected * 2, [])


async def test_a_selector_that_sees_nulls_needs_columns_that_are_known():
    filled = pl.exclude("k", "ts").fill_null(0)
    assert SOURCE.with_columns(filled).collect(rows_of([1, None]))["v"].to_list() == [1, 0]
    results, _ = await through(SOURCE.select("v").with_columns(filled), [1, None])
    assert [each["v"] for each in results] == [1, 0]
    with pytest.raises(sj.JobError, match="name the columns"):
        await through(SOURCE.filter(V > 0).with_columns(filled), [1])
    with pytest.raises(sj.JobError, match="no column 'w'"):
        SOURCE.with_columns(pl.col("v", "w") * 2).collect(rows_of([1]))


async def test_map_rows_may_drop_and_add_rows_which_keep_their_time_and_key():
    repeated = SOURCE.map_rows(lambda row: [{"n": n} for n in range(row["v"])] or None)
    job = sj.Job("j", {"out": repeated.reduce("2ms", rows=sj.count(), top=sj.max("n"))})
    found = job.collect(**{"in": pl.DataFrame(rows_of([2, 0, 3]))})["out"]
    assert found.select("k", "window_start", "rows", "top").rows() == [
        ("k", T, 2, 1),
        ("k", T + 2, 3, 2),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_map_batches_may_filter_and_reorder_if_it_keeps_the_row_numbers(seed):
    values = random.Random(seed).sample(range(100), 40)
    odd = SOURCE.map_batches(lambda frame: frame.filter(V % 2 == 1).sort("v").select("v", "_row"))
    found = drive(
        sj.Job("j", {"out": odd.reduce("1ms", v=sj.sum("v"))}), {"in": rows_of(values)}, seed
    )["out"]
    assert {each["window_start"] - T: each["v"] for each in found} == {
        n: v for n, v in enumerate(values) if v % 2
    }


@pytest.mark.parametrize(
    "function", [lambda f: f.select("v").head(1), lambda f: f.select("v").sort("v")]
)
def test_map_batches_that_loses_track_of_its_rows_is_refused(function):
    with pytest.raises(sj.JobError, match="must keep the column _row"):
        sj.Job("j", {"out": SOURCE.map_batches(function)}).collect(
            **{"in": pl.DataFrame(rows_of([2, 1]))}
        )


def test_several_outputs_from_polars_or_pandas_keep_the_inputs_time_type():
    frame = pd.DataFrame(
        {
            "k": ["a", "a", None],
            "ts": pd.Timestamp("2026-06-01 12:30", tz="Europe/Berlin"),
            "v": [1, 3, 5],
        }
    )
    job = sj.Job(
        "j", {"high": SOURCE.filter(V > 1), "hourly": SOURCE.reduce("1h", mean=sj.mean("v"))}
    )
    for given in (frame, pl.DataFrame(frame), pl.DataFrame(frame).lazy()):
        results = job.collect(**{"in": given})
        assert results["high"]["v"].to_list() == [3]
        ((key, start, _, mean),) = results["hourly"].rows()
        assert (key, start.isoformat(), mean) == ("a", "2026-06-01T12:00:00+02:00", 2)
        assert results.rejects.select("reason", "position").rows() == [("no key: k", 3)]


async def test_a_job_runs_in_one_call_inside_a_notebooks_event_loop():
    frame = pl.DataFrame({"k": ["a"], "ts": datetime(2026, 1, 1, 0, 30)})
    found = sj.Job("j", {"out": SOURCE.reduce("1h", n=sj.count())}).collect(**{"in": frame})["out"]
    assert found.rows() == [("a", datetime(2026, 1, 1), datetime(2026, 1, 1, 1), 1)]


def test_a_file_in_any_order_gives_the_result_of_the_sorted_file(tmp_path, monkeypatch):
    monkeypatch.setattr("streamjoin.formats.chunks.CHUNK_BYTES", 2_000)
    rows = [{"k": "k", "ts": T + n * 3_600_000, "v": n} for n in range(500)]
    random.Random(1).shuffle(rows)
    job = sj.Job("j", {"out": SOURCE.reduce("2rows", slide="1row", total=sj.sum("v"))})
    results = job.collect(**{"in": write_jsonl(tmp_path / "in.jsonl", rows)})
    assert results["out"]["total"].to_list() == [0, *range(1, 999, 2)]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SOURCE.filter(V.mean() < V), "depends on other rows"),
        (lambda: SOURCE.with_columns(V.cum_sum()), "depends on other rows"),
        (lambda: SOURCE.filter(lambda row: True), "not a Polars expression"),
        (lambda: SOURCE.map_rows("f"), "must be a function"),
        (lambda: sj.source("in").reduce("1m", n=sj.count()), "needs event time"),
        (lambda: sj.Job("j", {}), "outputs by name"),
        (lambda: sj.Job("no spaces", {"out": SOURCE}), "cannot name a job"),
        (lambda: sj.Job("j", {"out": SOURCE}, lateness=60), "not a duration"),
        (
            lambda: sj.Job("j", {"out": SOURCE}).collect(other=pl.DataFrame()),
            "no input 'other', only in",
        ),
    ],
)
def test_mistakes_are_refused_when_built(build, message):
    with pytest.raises(sj.JobError, match=message):
        build()


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        (SOURCE.filter(pl.col("valeu") > 0), "no column 'valeu'; its columns are 'k', 'ts', 'v'"),
        (
            SOURCE.select("v").reduce("1m", m=sj.mean("ts")),
            "no column 'ts'; its columns are 'k', 'v'",
        ),
        (sj.join(SOURCE, SOURCE.named("b"), within="0s", where=pl.col("b_w") > 0), "no column 'w'"),
        (SOURCE.filter(V + 1), "not a condition"),
        (SOURCE.select(V.dt.year().str.len_chars()), "cannot evaluate"),
    ],
)
def test_mistakes_are_reported_on_the_first_batch(stream, message):
    with pytest.raises(sj.JobError, match=message):
        sj.Job("j", {"out": stream}).collect(**{"in": pl.DataFrame(rows_of(range(1_000)))})


async def test_a_test_with_a_misspelt_column_fails_however_few_its_rows():
    with pytest.raises(sj.JobError, match="no column 'valeu'"):
        await through(SOURCE.filter(pl.col("valeu") > 0), [1])


@pytest.mark.parametrize(
    ("values", "expected"),
    [([1, None, "ERR"], ["1", None, "ERR"]), ([1, "NA", 2.5], [1, None, 2.5])],
)
def test_a_column_of_several_types_comes_back_in_one(tmp_path, values, expected):
    path = write_jsonl(
        tmp_path / "in.jsonl", [row | {"^.*$": 1, "*": 2} for row in rows_of(values)]
    )
    joined = sj.join(SOURCE, SOURCE.named("b"), within="0s")
    assert sj.Job("j", {"out": joined}).collect(**{"in": path})["out"]["in_v"].to_list() == expected


def test_the_short_spellings_of_iso_8601_are_read():
    times = ["20260101T013000Z", "20260101T023000+0100", "2026-01-01T01Z", "2026-01-01T01"]
    job = sj.Job("j", {"out": SOURCE.reduce("1h", n=sj.count())})
    found = job.collect(**{"in": pl.DataFrame({"k": "k", "ts": times})})["out"]
    assert found.select("window_start", "n").rows() == [("2026-01-01T01:00:00+00:00", 4)]


def test_a_field_without_a_name_is_carried_like_any_other(tmp_path):
    rows = [{"k": "k", "ts": T, "": 5, "column_2": 6}, {"ts": T}]
    path = write_jsonl(tmp_path / "in.jsonl", rows)
    once = SOURCE.with_columns(one=pl.lit(1)).drop_duplicates()
    outputs = {"once": once, "pairs": sj.join(SOURCE.named("a"), SOURCE.named("b"), within="1s")}
    found = sj.Job("j", outputs).collect(**{"in": path})
    assert found["once"].to_dicts() == [rows[0] | {"one": 1}]
    assert found["pairs"].select("a_", "b_column_2").rows() == [(5, 6)]
