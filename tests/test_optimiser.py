"""The optimiser changes what a job costs, and never its results."""

import random

import polars as pl
import pytest

import streamjoin as sj
from streamjoin.plan.optimiser import optimise
from streamjoin.runtime.graph import Graph
from tests.driver import assert_same, batch_of, drive, readings
from tests.support import T

A, B = (sj.source(name, key="k", time="ts") for name in "ab")
A_V, B_V = pl.col("a_v"), pl.col("b_v")


def steps(*streams, resumes=False):
    job = sj.Job("j", {str(n): stream for n, stream in enumerate(streams)})
    return list(optimise(job.plan, resumes=resumes).names.values())


def test_a_filter_goes_before_what_it_does_not_use_and_is_also_tested_before_a_join():
    doubled = A.with_columns(w=pl.col("v") * 2)
    assert steps(doubled.filter(pl.col("v") > 1)) == ["source", "filter", "with_columns"]
    assert steps(doubled.filter(pl.col("w") > 1)) == ["source", "with_columns", "filter"]
    assert steps(doubled.filter(pl.col("v") > 1), doubled) == ["source", "with_columns", "filter"]
    joined = sj.join(doubled, B, within="1s").filter((A_V > 1) & (A_V > B_V))
    assert steps(joined) == ["source", "prefilter", "with_columns", "source-2", "join", "filter"]


def test_equal_steps_are_shared_and_others_are_not():
    def hourly(aggregate, above=1):
        source = sj.source("a", key="k", time="ts")
        return source.filter(pl.col("v").round(above) > 0).reduce("1h", x=aggregate)

    assert steps(hourly(sj.mean("v")), hourly(sj.mean("v"))) == ["source", "filter", "reduce"]
    assert len(steps(hourly(sj.mean("v")), hourly(sj.mean("v"), 2))) == 5
    assert len(steps(hourly(sj.t_test("v", mean=1)), hourly(sj.t_test("v", mean=2)))) == 4
    assert len(steps(A.map_rows(lambda row: row), A.map_rows(lambda row: None))) == 3
    twice = [A.filter(pl.col("v") > 0).reduce("1h", x=sj.count()) for _ in range(2)]
    assert steps(*twice, resumes=True) == ["source", "filter", "reduce", "reduce-2"]


def test_a_signature_follows_what_is_written_and_not_the_objects():
    def signature(factor):
        source = sj.source("a", key="k", time="ts")
        return source.reduce("1h", x=sj.mean(pl.col("v") * factor)).node.signature

    assert signature(2) == signature(2) != signature(3)


def test_a_join_holds_only_the_columns_that_are_used_after_it():
    joined = sj.join(A.filter(pl.col("n") >= 0), B, within="1h").select("a_v", "b_device.id")
    plan = sj.Job("j", {"out": joined, "all": A}).plan
    graph, row = Graph(plan), {"k": "k", "ts": T, "v": 1, "n": 0, "device": {"id": 7, "note": "x"}}
    for node in (node for node in plan.names if node.source):
        list(graph.push(node, batch_of(plan, node, [(0, row)])))
    held = {name for table in graph.save()[1]["join"].values() for name in table.columns}
    assert held & {*row, "device.id"} == {"k", "v", "device.id"}


WINDOWS = [
    {"within": "3s"},
    {"last": 2},
    {"asof": True},
    {"asof": True, "forget": "4s"},
    {},
]


@pytest.mark.parametrize("seed", range(12))
def test_filters_around_a_join_give_what_filtering_its_whole_result_gives(seed):
    rng = random.Random(seed)
    inputs = {name: readings(rng, 40) for name in "ab"}
    conditions = [A_V > 3, B_V < 5, B_V.is_null(), A_V.is_null(), pl.col("k") != "k1", A_V > B_V]
    condition = pl.all_horizontal(*rng.sample(conditions, 1)) & rng.choice(conditions)
    how = rng.choice(["inner", "inner", "left", "full"])
    joined = sj.join(A.with_columns(w=pl.col("n") + 1), B, how=how, **WINDOWS[seed % 5])
    everything = drive(sj.Job("j", {"out": joined}), inputs, seed)["out"]
    wanted = ["k", "a_w", "b_n"]
    expected = pl.DataFrame(everything, infer_schema_length=None).filter(condition).select(wanted)
    found = drive(sj.Job("j", {"out": joined.filter(condition).select(*wanted)}), inputs, seed)
    assert_same(found["out"], expected.to_dicts())


def test_a_filter_that_is_tested_early_rejects_only_rows_that_reach_it():
    a = [{"k": k, "ts": T, "v": v} for k, v in [("x", 1), ("x", "warm"), ("y", "warm"), ("x", 2)]]
    joined = sj.join(A, B, within="1s").filter(A_V > 0).select("a_v")
    results = sj.Job("j", {"out": joined}).collect(a=a, b=[{"k": "x", "ts": T}])
    assert sorted(results["out"]["a_v"]) == [1, 2]
    assert results.rejects["operator"].to_list() == ["filter"]


def test_a_used_field_is_found_however_json_spells_its_name(tmp_path):
    lines = [r'{"v":1,"é":{"a":2},"w":0}', r'{"w":0,"\u0076":3,"\u00e9":{"a":4}}', '{"w":0,"v":5}']
    (path := tmp_path / "in.jsonl").write_text("\n".join(lines))
    stream = sj.source("in").select("v", a=pl.col("é.a"))
    assert stream.collect(path).rows() == [(1, 2), (3, 4), (5, None)]
