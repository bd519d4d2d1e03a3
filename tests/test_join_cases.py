"""Joins with known answers, and what a join refuses."""

import numpy as np
import polars as pl
import pytest

import streamjoin as sj
from streamjoin.operators.join.store import RESULTS_AT_ONCE
from streamjoin.runtime.graph import Graph
from streamjoin.windows.durations import END
from tests.driver import MS, batch_of
from tests.support import T, cli, parse, public_data, write_jsonl

A, B, C = (sj.source(name, key="k", time="ts") for name in "abc")


def seconds(*inputs, **options):
    """Each input is its rows' seconds, or (key, second). So is each result."""
    frames = {}
    for name, rows in zip("abc", inputs, strict=False):
        keyed = [row if isinstance(row, tuple) else ("k", row) for row in rows]
        frames[name] = pl.DataFrame(
            [{"k": key, "ts": T + at * 1_000, "at": at} for key, at in keyed]
        )
    found = sj.Job("j", {"out": sj.join(*(A, B, C)[: len(inputs)], **options)}).collect(**frames)[
        "out"
    ]
    return sorted(found.select(f"{name}_at" for name in frames).rows(), key=str)


def test_a_left_row_that_finds_its_match_is_never_also_alone():
    assert seconds([0], [2], within="3s", how="left") == [(0, 2)]
    assert seconds([2], [0], within="3s", how="left") == [(2, 0)]


def test_three_rows_match_only_if_all_lie_within_the_window():
    assert seconds([0], [10], [20], within="10s") == []
    assert seconds([0], [10], [10], within="10s") == [(0, 10, 10)]


def test_the_inputs_of_the_kafka_streams_guide():
    left, right = [3, 5, 9, 15, 40, 60, 100], [4, 6, 10, 14, 80]
    inner = {(a, b) for a in left[:4] for b in right[:4]} - {(3, 14), (15, 4)}
    alone = {(40, None), (60, None), (100, None)}
    for how, expected in {
        "inner": inner,
        "left": inner | alone,
        "full": inner | alone | {(None, 80)},
    }.items():
        assert seconds(left, right, within="10s", how=how) == sorted(expected, key=str)


def test_tuple_windows_count_by_key_or_by_stream():
    assert seconds([1, 2, 3], [4], last=2) == [(2, 4), (3, 4)]
    left, right = [("k1", 1), ("k2", 2), ("k2", 3)], [("k1", 4)]
    assert seconds(left, right, last=2) == [(1, 4)]
    assert seconds(left, right, last=2, scope="stream") == []


def fed(graph, name, rows):
    (node,) = (node for node in graph.names if node.source and node.source.name == name)
    return list(graph.push(node, batch_of(graph.plan, node, list(enumerate(rows)))))


def test_amjoin_probes_nothing_until_every_input_holds_the_key():
    assert seconds([0, 100], [1], [100], within="5s", algorithm="amjoin") == []
    graph = Graph(sj.Job("j", {"out": sj.join(A, B, C, within="5s", algorithm="amjoin")}).plan)
    algorithm = graph.stateful["join"].algorithm
    for name in "aca":
        fed(graph, name, [{"k": "k", "ts": T}])
    assert algorithm._tallies.sum() == 0
    assert sum(len(each.batch) for each in fed(graph, "b", [{"k": "k", "ts": T}])) == 2


def test_auto_turns_to_amjoin_while_keys_are_sparse_and_loses_no_result(monkeypatch):
    monkeypatch.setattr("streamjoin.operators.join.choosing._LEAST_ROWS_TO_JUDGE", 100)
    graph, used, results = Graph(sj.Job("j", {"out": sj.join(A, B, C, within="5s")}).plan), [], 0
    for name in "abcccccc":
        emitted = fed(graph, name, [{"k": str(n), "ts": T} for n in range(100)])
        results += sum(len(each.batch) for each in emitted)
        used.append(type(graph.stateful["join"].algorithm).__name__)
    assert (used[0], used[-1], results) == ("AMJoin", "MJoin", 600)


def test_mjoin_learns_to_probe_the_most_selective_input_first():
    graph = Graph(sj.Job("j", {"out": sj.join(A, B, C, within="5s")}).plan)
    for turn, (full, order) in enumerate([("b", [2, 1]), ("c", [1, 2])]):
        for batch in range(6):
            rows = [{"k": f"{turn} {batch} {n}", "ts": T} for n in range(1_000)]
            fed(graph, full, rows)
            fed(graph, "a", rows)
        assert graph.stateful["join"].algorithm.order(0).tolist() == order


@pytest.mark.parametrize("algorithm", ["symmetric-hash", "handshake", "sort-merge", "nested-loop"])
def test_a_hot_key_is_emitted_in_bounded_batches(algorithm):
    graph = Graph(sj.Job("j", {"out": sj.join(A, B, within="1s", algorithm=algorithm)}).plan)
    fed(graph, "a", [{"k": "k", "ts": T, "n": n} for n in range(100_000)])
    batches = [
        each.batch.rows for each in fed(graph, "b", [{"k": "k", "ts": T, "n": n} for n in range(3)])
    ]
    assert max(map(len, batches)) <= RESULTS_AT_ONCE
    assert len(pl.concat(batches)) == pl.concat(batches).n_unique() == 300_000


@pytest.mark.parametrize(
    "stream",
    [
        sj.join(A, B, within="1s", how="left"),
        A.reduce("2s", slide="1s", p=sj.median("ts")),
        A.reduce(gap="1s", n=sj.count()),
    ],
    ids=["join", "time window", "session"],
)
def test_state_is_freed_when_keys_never_repeat(stream, monkeypatch):
    monkeypatch.setattr("streamjoin.operators.base._LEAST_WORTH_TIDYING", 2_000)
    graph, sizes = Graph(sj.Job("j", {"out": stream}).plan), []
    for second in range(400):
        fed(
            graph, "a", [{"k": f"{second:03} {n:03}", "ts": T + second * 1_000} for n in range(200)]
        )
        list(graph.advance((T + second * 1_000) * MS))
        sizes.append(sum(operator.size() for operator in graph.stateful.values()))
    assert max(sizes) <= 1.2 * max(sizes[:40])
    list(graph.advance(END))
    assert not any(
        len(table)
        for state in graph.save()[1].values()
        for name, table in state.items()
        if name not in ("meta", "forms")
    )


def test_keys_compare_by_their_text_and_are_written_as_the_first_input_has_them(tmp_path):
    numbers = write_jsonl(tmp_path / "a.jsonl", [{"k": 7}, {"k": "Küche"}])
    texts = write_jsonl(tmp_path / "b.jsonl", [{"k": "7"}])
    (tmp_path / "c.csv").write_text("k,v\n007,1\nKüche,2\n", encoding="utf-8")
    assert parse(cli("join", numbers, texts, "--key", "k").stdout) == [{"k": 7}]
    assert parse(
        cli("join", tmp_path / "c.csv", numbers, "--key", "k", "--how", "left").stdout
    ) == [{"k": "Küche", "c_v": 2}, {"k": "007", "c_v": 1}]


def test_composite_keys_with_other_names_never_run_together():
    a = pl.DataFrame({"x": ["1", "1\x1f2", "1"], "y": ["2\x1f3", "3", "23"]})
    b = pl.DataFrame({"p": ["1", "12"], "q": ["2\x1f3", "3"], "v": [1, 2]})
    joined = sj.join(sj.source("a", key=["x", "y"]), sj.source("b", key=["p", "q"]))
    assert sj.Job("j", {"out": joined}).collect(a=a, b=b)["out"].to_dicts() == [
        {"x": "1", "y": "2\x1f3", "b_v": 1}
    ]


def test_a_stream_joins_itself():
    job = sj.Job("j", {"out": sj.join(A.named("now"), A.named("then"), before="2s", after="-1ms")})
    rows = pl.DataFrame({"k": "k", "ts": [T, T + 1_000, T + 3_000], "v": [1, 2, 3]})
    assert sorted(job.collect(a=rows)["out"].select("then_v", "now_v").rows()) == [(1, 2), (2, 3)]


def test_sixteen_inputs():
    streams = [A.named(f"s{n}") for n in range(16)]
    rows = pl.DataFrame({"k": ["one", "two", "two"], "ts": T})
    for algorithm in ("mjoin", "amjoin"):
        found = sj.Job("j", {"out": sj.join(*streams, within="0s", algorithm=algorithm)}).collect(
            a=rows
        )
        assert sorted(found["out"]["k"].value_counts().rows()) == [("one", 1), ("two", 2**16)]


def test_results_of_windows_join_at_their_ends():
    hourly = [each.reduce("1h", n=sj.count()) for each in (A, B)]
    frames = {
        "a": pl.DataFrame({"k": "k", "ts": [T, T + 1]}),
        "b": pl.DataFrame({"k": ["k"], "ts": T + 9}),
    }
    found = sj.Job("j", {"out": sj.join(*hourly, within="0s")}).collect(**frames)["out"]
    assert found.select("window_end", "a_n", "b_n").rows() == [(T + 3_600_000, 2, 1)]


def test_a_table_enriches_a_join_and_every_row_of_a_file_counts(tmp_path):
    a = write_jsonl(tmp_path / "a.jsonl", [{"k": key, "ts": T} for key in ("lab", "hall")])
    b = write_jsonl(tmp_path / "b.jsonl", [{"k": key, "ts": T + 1} for key in ("lab", "hall")])
    (tmp_path / "rooms.csv").write_text("room,owner\nlab,Ada\nlab,Bo\n")
    options = [
        "--table",
        f"t={tmp_path / 'rooms.csv'}",
        "--key",
        "k",
        "--key",
        "t=room",
        "--time",
        "ts",
    ]
    found = parse(cli("join", a, b, *options, "--within", "1s", "--how", "left").stdout)
    assert [(each["k"], each["b_ts"], each["t_owner"]) for each in found] == [
        ("lab", T + 1, "Ada"),
        ("lab", T + 1, "Bo"),
        ("hall", None, None),
    ]


def test_the_squirrels_meet_their_hectares():
    files = [
        f"s={public_data('squirrel_sightings.csv')}",
        f"h={public_data('squirrel_hectares.csv')}",
    ]
    found = parse(cli("join", *files, "--key", "Hectare,Shift,Date", "--how", "full").stdout)
    present = [
        tuple(any(v is not None for c, v in row.items() if c[:2] == side) for side in ("s_", "h_"))
        for row in found
    ]
    assert [present.count(each) for each in [(True, True), (True, False), (False, True)]] == [
        3_014,
        9,
        88,
    ]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ((A, B, C), {"within": "1s", "algorithm": "handshake"}, "these can: auto, mjoin, amjoin"),
        (
            (A, B, C),
            {"within": "1s", "algorithm": "symmetric-hash"},
            "these can: auto, mjoin, amjoin",
        ),
        (
            (A.key_by(), B.key_by()),
            {"within": "1s", "band": {"v": 1}, "algorithm": "mjoin"},
            "handshake, sort-merge, nested-loop",
        ),
        ((A, B, C), {"before": "1s"}, "for two inputs"),
        ((A, B), {"before": "-2s", "after": "1s"}, "no two times"),
        ((A, B), {"within": "10s", "slide": "3s"}, "multiple"),
        ((A, B), {"asof": True, "last": 2}, "do not go together"),
        ((A, B), {"last": 0}, "from 1 up"),
        ((A, B), {"within": "soon"}, "not a duration"),
        ((A, B), {"within": "1s", "how": "outer"}, "inner, left, full"),
        ((A, B), {"within": "1s", "where": pl.col("v") > 0}, "begin with a_, b_"),
        ((A, A), {"within": "1s"}, "different names"),
        ((A, B.key_by("x", "y")), {"within": "1s"}, "as many columns"),
        ((A, sj.source("b", key="k")), {"within": "1s"}, "give b a time"),
        (tuple(A.named(f"s{n}") for n in range(17)), {"within": "1s"}, "2 to 16"),
    ],
)
def test_what_cannot_be_done_is_refused_when_built(inputs, options, message):
    with pytest.raises(sj.JobError, match=message):
        sj.join(*inputs, **options)


def test_a_join_without_a_window_is_refused_on_a_live_topic():
    with pytest.raises(sj.JobError, match="for ever"):
        sj.Job("j", {"out": sj.join(A, B)}).worker(brokers="localhost:9092")


def test_a_band_holds_against_a_table():
    joined = sj.join(A, sj.table("t", key="k"), band={"v": 1}, how="left")
    a, t = pl.DataFrame({"k": "k", "ts": T, "v": [1, 9]}), pl.DataFrame({"k": "k", "v": [2, 500]})
    found = sj.Job("j", {"out": joined}).collect(a=a, t=t)["out"]
    assert found.select("a_v", "t_v").rows() == [(1, 2), (9, None)]


def test_a_row_meets_its_version_however_long_that_was_in_force():
    chance, keys = np.random.default_rng(0), pl.int_range(300, eager=True).cast(pl.String)
    # Each key's versions last from a millisecond to twelve days, and its one row falls in any.
    lengths = (10 ** chance.uniform(0, 9, (len(keys), 12))).astype(np.int64)
    starts, chosen = T + lengths.cumsum(1) - lengths, chance.integers(12, size=len(keys))
    own = np.arange(len(keys)), chosen
    rows = pl.DataFrame(
        {"k": keys, "ts": starts[own] + chance.integers(2, size=len(keys)) * (lengths[own] - 1)}
    )
    versions = pl.DataFrame(
        {"k": keys[np.repeat(own[0], 12)], "ts": starts.ravel(), "n": np.tile(range(12), len(keys))}
    )
    joined = sj.join(A, sj.table("b", key="k", time="ts")).collect(a=rows, b=versions.sort("ts"))
    assert sorted(joined["k", "b_n"].rows()) == sorted(zip(keys, chosen.tolist(), strict=True))
