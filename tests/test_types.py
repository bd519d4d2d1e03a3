"""No value changes silently: declared types are final, and the others follow from their use."""

from datetime import UTC, datetime, timedelta

import pandas as pd
import polars as pl
import pytest

import streamjoin as sj
from tests.reading import run, write
from tests.support import T, write_jsonl

LONG = 2**53 + 1
ID, V = pl.col("id"), pl.col("v")


async def live(stream, rows, together=True, **job):
    """The results and the reasons for rejects, with rows sent at once or one by one."""
    async with sj.in_memory(sj.Job("j", {"out": stream}, **job)) as topics:
        for some in [rows] if together else [[row] for row in rows]:
            await topics.send("in", some)
        await topics.advance("3h")
        return topics.rows("out"), [each["reason"] for each in topics.rejects()]


@pytest.mark.parametrize("declared", [{}, {"id": int, "v": float}])
async def test_a_long_id_stays_exact_beside_a_fraction(declared):
    source, rows = sj.source("in", columns=declared), [{"id": LONG, "v": 1}]
    assert await live(source.select(x=pl.when(V > 0.5).then(ID)), rows) == ([{"x": LONG}], [])
    assert await live(source.filter((ID == LONG - 1) & (V > 0.5)), rows) == ([], [])


@pytest.mark.parametrize("declared", [{}, {"zip": str}])
async def test_a_code_keeps_its_zeros(declared):
    picked = pl.when(V > 0).then("zip")
    stream = sj.source("in", columns=declared).select(x=picked, y=picked.otherwise(0))
    assert (await live(stream, [{"zip": "01234", "v": 1}]))[0] == [{"x": "01234", "y": "01234"}]


async def test_declared_text_is_text():
    frame = pl.DataFrame({"a": ["12"], "b": ["34"]})
    assert sj.source("in").select(pl.col("a") + pl.col("b")).collect(frame).item() == "1234"
    source, rows = sj.source("in", columns={"country": str}), [{"country": "NA"}]
    assert (await live(source.filter(pl.col("country").is_not_null()), rows))[0] == rows
    for each in (source, sj.source("in")):
        assert (await live(each.filter(pl.col("country") == "NA").select("country"), rows))[
            0
        ] == rows


@pytest.mark.parametrize(
    ("expression", "value", "advice"),
    [
        (V + 1, 2**70, "declare it float or str"),
        (V * V, 2**40, "multiply by 1.0"),
        (V.fill_null(0.5), LONG, "would round v"),
    ],
    ids=str,
)
async def test_a_value_that_its_type_cannot_hold_is_rejected(expression, value, advice):
    results, (reason,) = await live(sj.source("in").select(expression), [{"v": value}, {"v": 1}])
    assert len(results) == 1 and advice in reason


async def test_a_declared_float_rounds_no_whole_number():
    results, (reason,) = await live(
        sj.source("in", columns={"v": float}), [{"v": LONG}, {"v": 2**60}]
    )
    assert results == [{"v": 2**60}] and "declare it int" in reason


async def test_only_the_step_that_needs_a_number_rejects_a_word():
    source = sj.source("in", time="ts")
    rows = [{"ts": T, "kind": "state", "v": "open"}, {"ts": T, "kind": "heat", "v": "21"}]
    heat = pl.col("kind") == "heat"
    for stream in (
        source.filter(heat).reduce("1m", total=sj.sum("v")),
        source.filter(heat & (V > 0)).reduce("1m", total=sj.sum("v")),
        source.reduce("1m", total=sj.sum(pl.when(heat).then(V * 1))),
    ):
        results, rejects = await live(stream, rows)
        assert ([each["total"] for each in results], rejects) == ([21], [])


def test_a_whole_float_is_its_integer_as_a_key(tmp_path):
    left = pd.DataFrame({"id": [7.0, 8.0, float("nan"), 1e20], "a": [1, 2, 3, 4]})
    right = write(tmp_path / "r.jsonl", '{"id":7}\n{"id":8.00}\n{"id":"7.0"}\n{"id":1e20}\n')
    joined = sj.join(sj.source("l", key="id"), sj.source("r", key="id"))
    assert sorted(joined.collect(l=left, r=right)["l_a"]) == [1, 2, 4]


MOMENT = datetime(2026, 1, 1, 5, 30, tzinfo=UTC)


@pytest.mark.parametrize("as_frame", [False, True])
@pytest.mark.parametrize(
    ("time", "spelling"),
    [
        (MOMENT.isoformat(), {}),
        ("2026-01-01 06:30", {}),
        (T + 19_800_000, {}),
        (T // 1000 + 19_800, {"time_unit": "s"}),
        ("01.01.2026 06:30", {"time_format": "%d.%m.%Y %H:%M"}),
    ],
)
def test_times_work_as_times_in_any_form(time, spelling, as_frame):
    source, rows = sj.source("in", time="ts", **spelling), [{"ts": time}]
    given = {"in": pl.DataFrame(rows) if as_frame else rows, "timezone": "Europe/Berlin"}
    ts, start, end = pl.col("ts"), pl.col("window_start"), pl.col("window_end")
    found = source.select(
        ts, hour=ts.dt.hour(), same=ts == MOMENT, after=ts > datetime(2026, 1, 1, 6)
    )
    assert found.collect(**given).rows() == [(time, 6, True, True)]
    windows = source.reduce("1h", n=sj.count())
    found = windows.select(end.dt.hour(), (start - end).dt.total_seconds(), length=end - start)
    length = timedelta(hours=1) if isinstance(time, str) else 3600 if spelling else 3_600_000
    assert found.collect(**given).rows() == [(7, -3600, length)]


def test_an_epoch_time_is_a_number_and_a_time_in_one_expression():
    ts = pl.col("ts")
    stream = sj.source("in", time="ts").filter((ts > T) & (ts.dt.hour() == 1))
    assert stream.collect([{"ts": T + n * 3_600_000} for n in range(3)]).item() == T + 3_600_000


def test_unreadable_dates_cost_only_their_rows_and_no_search(monkeypatch):
    texts = [f"{n % 28 + 1}.03.2026" if n % 100 else "soon" for n in range(5_000)]
    queries, collect = [], pl.LazyFrame.collect
    monkeypatch.setattr(
        pl.LazyFrame, "collect", lambda *a, **k: queries.append(1) or collect(*a, **k)
    )
    days = sj.source("in").select(V.str.to_datetime("%d.%m.%Y").dt.day())
    results = sj.Job("j", {"out": days}).collect(**{"in": pl.DataFrame({"v": texts})})
    assert results["out"]["v"].to_list() == [n % 28 + 1 for n in range(5_000) if n % 100]
    assert results.rejects["position"].to_list() == list(range(1, 5_000, 100))
    assert len(queries) < 200


def test_no_rows_have_the_usual_columns_and_types(tmp_path):
    source = sj.source("in", key="k", time="ts")
    none = source.filter(V > 9)
    outputs = {
        "rows": none.select(big=V > 1, half=V / 2, name=pl.col("k").str.to_uppercase()),
        "windows": none.reduce("1m", n=sj.count(), mean=sj.mean("v")),
    }
    path = write_jsonl(tmp_path / "in.jsonl", [{"k": "a", "ts": T, "v": 1}])
    results = sj.Job("j", outputs).collect(**{"in": path})
    assert results["rows"].dtypes == [pl.String, pl.Boolean, pl.Float64, pl.String]
    assert results["windows"].dtypes == [pl.String, pl.Int64, pl.Int64, pl.Int64, pl.Float64]
    assert results.rejects["reason"].dtype == pl.String and results.rejects.is_empty()


@pytest.mark.parametrize("together", [True, False])
async def test_map_batches_gets_a_value_in_the_same_type_in_any_batch(together):
    def typed(rows):
        return rows.with_columns(type=pl.lit(str(rows["v"].dtype)), text=V.cast(pl.String))

    values = [1, 2.5, LONG, "007", True]
    results, _ = await live(
        sj.source("in").map_batches(typed), [{"v": v} for v in values], together
    )
    assert [tuple(each.values()) for each in results] == [
        (1, "Float64", "1.0"),
        (2.5, "Float64", "2.5"),
        (LONG, "Int64", str(LONG)),
        ("007", "String", "007"),
        (True, "Boolean", "true"),
    ]


def test_the_text_of_a_csv_file_is_undeclared_until_columns_declares_it(tmp_path):
    path = write(tmp_path / "in.csv", f"ts,v\n{T},9\n{T},010\n{T},NA\n")
    call = "reduce", path, "--time", "ts", "--window", "1m", "--agg", "max:v,count:v"
    for declared, expected in ([], (10, 2)), (["--columns", "v:str"], ("NA", 3)):
        ((row,), _) = run(*call, *declared)
        assert (row["v_max"], row["v_count"]) == expected
    with pytest.raises(sj.JobError, match="NAME:TYPE"):
        run(*call, "--columns", "v:double")


def test_explain_shows_the_types_and_what_is_not_read():
    source = sj.source("in", key="k", time="ts", columns={"n": int})
    stream = source.filter(pl.col("state") == "on").reduce(
        "1m", m=sj.mean(V * 2), s=sj.last("note")
    )
    told = sj.explain(sj.Job("j", {"out": stream}))
    reads = "k (key), ts (time), note (as it comes), state (str), v (number), n (declared int)"
    assert f"reads {reads}, and nothing else" in told
    assert 'state == "on"' in told and "computes v * 2" in told


SOURCE = sj.source("in", key="k", time="ts")
JOB = sj.Job("j", {"out": SOURCE})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: JOB.run(broker="localhost:1"), "no option broker: did you mean brokers"),
        (lambda: JOB.run(parallelism="2"), "parallelism is a whole number"),
        (lambda: JOB.run(inputs=["a.csv"]), "inputs is a dict"),
        (lambda: JOB.start(guarantee="twice"), "one of exactly-once, at-least-once"),
        (lambda: sj.in_memory(JOB, now=0), "now is a datetime"),
        (lambda: sj.in_memory(SOURCE), "job is a Job"),
        (lambda: sj.in_memory(JOB, until=True), "no option until"),
        (lambda: sj.max("v") - sj.min("v"), "sj.aggregate"),
        (lambda: SOURCE.reduce("1m", fill=sj.mean("v")), "cannot be named fill"),
        (lambda: SOURCE.reduce("1m", gap=sj.mean("v")), "cannot be named gap"),
        (lambda: SOURCE.reduce("1m", fill="last", n=sj.count()), "one of null, previous, linear"),
        (lambda: sj.join(SOURCE, SOURCE.named("b"), asof="sideways"), "True or False"),
        (lambda: sj.join(SOURCE, SOURCE.named("b"), how="outer"), "one of inner, left, full"),
        (lambda: sj.join(SOURCE, SOURCE.named("b"), whithin="1s"), "did you mean within"),
        (lambda: sj.source("in", key=7), "key is text or a list"),
        (lambda: sj.source(), "missing a required argument"),
        (lambda: sj.Job("j", {"out": SOURCE}, timezone=2), "timezone is text"),
        (lambda: sj.Job("j", {"out": SOURCE}, latenes="1s"), "did you mean lateness"),
        (lambda: sj.explain(SOURCE), "job is a Job"),
    ],
)
def test_a_wrong_word_or_type_is_a_job_error(call, message):
    with pytest.raises(sj.JobError, match=message):
        call()


BIG, J, STRUCT = pl.col("i"), pl.col("j"), pl.col("o").struct
PLAIN = [
    {"i": 10, "j": 9, "v": 3, "z": "007", "o": {"x": 1, "y": 2}, "words": ["a", "b"], "ns": [1]},
    {"i": 2**63 - 1, "j": 0, "v": None, "z": "7", "o": {"x": 3, "y": 4}, "words": [], "ns": []},
]


@pytest.mark.parametrize(
    "expression",
    [
        (BIG + J).cast(pl.String),
        pl.format("{}", J + 1),
        pl.when(J > 0).then(BIG + J).otherwise(pl.lit("none")),
        pl.max_horizontal(BIG, J).cast(pl.String),
        (pl.col("z") + pl.col("z")).str.len_chars(),
        STRUCT.unnest(),
        STRUCT.field("x", "y"),
        (J * 2).name.keep(),
        pl.col("z").hash() == pl.lit("7").hash(),
        pl.col("z").repeat_by(1),
        V.is_in([3, None], nulls_equal=True),
        BIG + 0 - J,
        (BIG.cast(pl.Int128) * 10**6).cast(pl.String),
        pl.col("words").list.join(","),
        pl.col("ns").list.sum(),
    ],
    ids=str,
)
def test_undeclared_values_give_what_polars_gives_of_typed_ones(expression):
    expected = pl.DataFrame(PLAIN).select(expression)
    assert sj.source("in").select(expression).collect(PLAIN).to_dicts() == expected.to_dicts()


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(
    ("expression", "good", "result", "bad"),
    [
        (V.struct.field("a"), {"a": 2**63 - 1, "z": 1}, 2**63 - 1, {"a": 2, "z": 10**40}),
        (V.struct.field("a") * 4, {"a": 1}, 4, {"a": 2**62}),
        (V.list.len(), [1], 1, [2**63]),
        (V.list.sum(), [1, 2], 3, [2**62, 2**62]),
        (V.list.first(), [0.12345678901234567, 0.5], 0.12345678901234567, [LONG, 0.5]),
        (V.cast(pl.Int32) * 1_000, 3, 3_000, 3_000_000),
        (V.abs(), -1, 1, -(2**63)),
    ],
    ids=str,
)
async def test_a_value_that_would_change_costs_only_its_row(
    expression, good, result, bad, together
):
    rows, reasons = await live(
        sj.source("in").select(x=expression), [{"v": good}, {"v": bad}], together
    )
    assert rows == [{"x": result}]
    assert len(reasons) == 1 and "whole number" in reasons[0]


def test_several_columns_are_no_condition_and_may_not_look_at_other_rows():
    with pytest.raises(sj.JobError, match="2 columns where one is wanted"):
        sj.source("in").filter(pl.col("i", "j") > 0).collect(PLAIN)
    with pytest.raises(sj.JobError, match="depends on other rows"):
        sj.source("in").select(pl.col("i", "j").cum_sum())


async def test_a_messages_timestamp_is_a_time():
    stream = sj.source("in").select(year=pl.col("_timestamp").dt.year() > 2000)
    assert await live(stream, [{"v": 1}]) == ([{"year": True}], [])
