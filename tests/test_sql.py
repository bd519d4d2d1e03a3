"""SQL: Flink's results, each kind of clause, and the command."""

import json
import random
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal
from itertools import product

import polars as pl
import pytest
from click.testing import CliRunner

import streamjoin as sj
from streamjoin.cli import command
from streamjoin.data.keys import group_text, key_text
from streamjoin.operators.join.store import Store
from tests.queries import DECLARATIONS, by_duckdb, comparable, frames
from tests.support import ROOT, T, cli, consume, create_topic, parse, produce, write_jsonl

FLINK = json.loads((ROOT / "tests/fixtures/flink-expressions.json").read_text())
READINGS = [
    {"room": "lab", "ts": T, "value": 21, "device": {"id": 7}, "parts": [{"w": 1}, {"w": 2}]},
    {"room": "hall", "ts": T + 20_000, "value": 18.5, "device": {"id": 8}, "parts": []},
    {"room": "lab", "ts": T + 30_000, "value": 24, "device": {"id": 7}, "parts": [{"w": 5}]},
    {"room": None, "ts": T + 70_000, "value": 3, "device": {"id": 9}, "parts": None},
    {"room": "lab", "ts": T + 90_000, "value": 27, "device": {"id": 7}, "parts": [{"w": 6}]},
]
ROOMS = [{"room": "lab", "floor": 2}, {"room": "attic", "floor": 3}]
MINUTES = "TABLE(TUMBLE(TABLE t, DESCRIPTOR(ts), INTERVAL '1' MINUTE))"


@pytest.fixture
def files(tmp_path):
    return {
        "t": write_jsonl(tmp_path / "t.jsonl", READINGS),
        "rooms": write_jsonl(tmp_path / "rooms.jsonl", ROOMS),
    }


def job_of(query, timezone="UTC", **streams):
    streams = {"t": sj.source("t", time="ts"), "rooms": sj.source("rooms")} | streams
    return sj.Job("query", {"out": sj.sql(query, **streams)}, timezone=timezone)


def run(query, inputs, **streams):
    job = job_of(query, **streams)
    read = {node.source.name for node in job.plan.names if node.source}
    results = job.collect(**{name: inputs[name] for name in read})
    assert results.rejects["reason"].to_list() == []
    return results["out"]


def rows(query, inputs, **streams):
    return sorted(run(query, inputs, **streams).rows(), key=str)


def test_expressions_give_what_flink_gave(tmp_path):
    answers = FLINK["answers"]
    listed = ", ".join(f"{each} AS c{place}" for place, each in enumerate(answers))
    path = write_jsonl(tmp_path / "t.jsonl", [FLINK["row"]])
    (row,) = sj.sql(f"{FLINK['table']}; SELECT {listed} FROM t").collect(path).rows()

    def as_written(value):
        if isinstance(value, datetime):
            return f"{value:%Y-%m-%d %H:%M:%S.%f}".rstrip("0").rstrip(".")
        return float(value) if isinstance(value, Decimal) else value

    found = {each: as_written(value) for each, value in zip(answers, row, strict=True)}
    assert {e: repr(v) for e, v in found.items()} == {e: repr(v) for e, v in answers.items()}


def test_division_follows_the_type_and_never_the_value(files):
    query = (
        "SELECT SUM(value) / 2 AS half, AVG(value) AS mean FROM t WHERE room = 'lab' AND value < 25"
    )
    assert rows(query, files) == [(22.5, 22.5)]
    typed = pl.DataFrame({"room": "lab", "ts": T, "value": [21, 24]})
    assert repr(rows(query, {"t": typed})) == "[(22, 22)]"
    assert rows(query, {"t": typed.cast({"value": pl.Float64})}) == [(22.5, 22.5)]


def test_the_least_integer_divides_as_any_other():
    given = pl.DataFrame({"n": [-(2**63), 2**63 - 1, -7], "m": [123, -(2**63), -2], "ts": T})
    query = "SELECT n % 123, n % m, n / 2, n / m, 9 / m FROM t"
    wanted = by_duckdb(query.replace("/", "//"), {"t": given}).rows()
    assert run(f"CREATE TABLE t (n BIGINT, m BIGINT); {query}", {"t": given}).rows() == wanted
    unsigned = pl.DataFrame({"n": [7], "m": [2], "ts": [T]}).cast(pl.UInt64)
    assert rows("SELECT n / m, n % m FROM t", {"t": unsigned}) == [(3, 1)]


@pytest.mark.parametrize("value", ["v", "SQRT(square)", "part / whole"])
@pytest.mark.parametrize("as_text", [False, True])
def test_nan_is_a_missing_value(value, as_text, tmp_path):
    given = {"v": [float("nan"), 3], "square": [-1, 9], "part": [0.0, 6], "whole": [0.0, 2]}
    given = pl.DataFrame(given, strict=False).with_columns(ts=T)
    if as_text:
        given.write_ndjson(tmp_path / "t.jsonl")
    query = f"""SELECT {value} > 2, {value} IS NULL, COALESCE({value}, 0.0) = 0,
        RANK() OVER (ORDER BY {value} DESC) FROM t"""
    found = rows(query, {"t": tmp_path / "t.jsonl" if as_text else given})
    assert found == [(None, True, True, 2), (True, False, False, 1)]


def test_conditions_that_differ_only_in_their_operands_are_told_apart():
    given = pl.DataFrame({"a": [3.0], "b": [None], "c": [2.0], "ts": T}, strict=False)
    query = "SELECT a + c > 2, a - c > 2, COALESCE(a, 0), COALESCE(b, 0) FROM t WHERE c > 1"
    assert rows(query, {"t": given}) == [(True, False, 3, 0)]
    assert "filter of source: c > 1" in sj.explain(job_of(query))


def test_columns_come_in_order_and_a_repeated_name_gets_a_number(files):
    query = "SELECT value, r.room, t.room, value + 1, floor FROM t JOIN rooms r ON t.room = r.room"
    assert run(query, files).columns == ["value", "room", "room0", "EXPR$3", "floor"]
    query = "SELECT * EXCEPT (device, parts) FROM t JOIN rooms ON t.room = rooms.room"
    assert run(query, files).columns == ["room", "ts", "value", "room0", "floor"]
    query = "SELECT * FROM (SELECT room, value FROM t) FULL JOIN rooms USING (room) WHERE floor = 3"
    assert run(query, files).to_dicts() == [{"room": "attic", "value": None, "floor": 3}]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT t.device.id, parts[2].w FROM t WHERE device.id = 7 AND value = 21", [(7, 2)]),
        ("SELECT room, p.w FROM t, UNNEST(parts) AS p WHERE p.w > 2", [("lab", 5), ("lab", 6)]),
        (
            """SELECT p.w, place FROM t LEFT JOIN UNNEST(t.parts) WITH ORDINALITY AS u (p, place)
               ON TRUE WHERE ts < 1767225630000""",
            [(1, 1), (2, 2), (None, None)],
        ),
        (
            """CREATE TABLE t (parts ARRAY<ROW<w INT>>);
               SELECT SUM(w / 2) FROM t CROSS JOIN UNNEST(parts) AS u (w)""",
            [(6,)],
        ),
        ("SELECT x FROM t, UNNEST(SPLIT(room, 'a')) AS u (x) WHERE value = 21", [("b",), ("l",)]),
        (
            """CREATE VIEW warm (place) AS SELECT room FROM t WHERE value > 20;
               WITH known AS (SELECT room FROM rooms) SELECT place FROM warm UNION SELECT *
               FROM known""",
            [("attic",), ("lab",)],
        ),
        (
            "SELECT COUNT(room), COUNT(floor) FROM (SELECT * FROM t UNION ALL SELECT * FROM rooms)",
            [(6, 2)],
        ),
        ("SELECT COUNT(*), SUM(value) FROM t WHERE value > 99", [(0, None)]),
        ("SELECT COUNT(*) FROM t, rooms", [(10,)]),
        ("SELECT UPPER(room) AS r, COUNT(*) AS n FROM t GROUP BY r HAVING n > 1", [("LAB", 3)]),
        (
            """SELECT FIRST_VALUE(value), LAST_VALUE(room), MAX_BY(ts, value), MIN(ts),
               ARG_MIN(value, of => device.id) FROM t""",
            [(21, "lab", T + 90_000, T, 9)],
        ),
        (
            """SELECT value FROM t WINDOW w AS (PARTITION BY room ORDER BY ts DESC)
               QUALIFY ROW_NUMBER() OVER w = 1""",
            [(18.5,), (27.0,), (3.0,)],
        ),
        (
            """SELECT RATE(value, INTERVAL '1' MINUTE) OVER (PARTITION BY room ORDER BY ts)
               FROM t WHERE room = 'lab'""",
            [(3.0,), (6.0,), (None,)],
        ),
        (
            f"""SELECT MEDIAN(value), PERCENTILE(value, 1), TOP(value, 2) AS best,
               SLOPE(value, value)
                FROM {MINUTES} WHERE room = 'lab' AND value < 25
                GROUP BY window_start, window_end""",
            [(22.5, 24.0, 24, 21, 1.0)],
        ),
        (
            """SELECT window_start, window_end, COUNT(*)
               FROM SESSION(DATA => TABLE t PARTITION BY room, TIMECOL => DESCRIPTOR(ts),
                            GAP => INTERVAL '30' SECOND)
               WHERE room = 'lab' GROUP BY room, window_start, window_end""",
            [(T, T + 60_000, 2), (T + 90_000, T + 120_000, 1)],
        ),
        (
            """SELECT HOP_END(ts, INTERVAL '1' MINUTE, INTERVAL '2' MINUTE), COUNT(*) FROM t
               GROUP BY HOP(ts, INTERVAL '1' MINUTE, INTERVAL '2' MINUTE)""",
            [(T + 60_000, 3), (T + 120_000, 5), (T + 180_000, 2)],
        ),
        (
            f"""WITH m AS (SELECT window_start, window_end, window_time, COUNT(*) AS n
               FROM {MINUTES}
                           GROUP BY window_start, window_end, window_time)
                SELECT window_end, MAX(n)
               FROM TUMBLE(TABLE m, DESCRIPTOR(window_time), INTERVAL '1' HOUR)
                GROUP BY window_start, window_end""",
            [(T + 3_600_000, 3)],
        ),
        (
            """SELECT t.room, r.room, floor FROM t LEFT JOIN rooms FOR SYSTEM_TIME AS OF t.ts AS r
               ON r.room = t.room WHERE value < 22""",
            [("hall", None, None), ("lab", "lab", 2), (None, None, None)],
        ),
        (
            """CREATE VIEW latest AS SELECT room, value FROM
                 (SELECT *, ROW_NUMBER() OVER (PARTITION BY room ORDER BY ts DESC) AS n FROM t)
               WHERE n = 1;
               SELECT t.value, v.value FROM t JOIN latest FOR SYSTEM_TIME AS OF t.ts v
               ON v.room = t.room
               WHERE t.room = 'lab'""",
            [(21, 21), (24, 24), (27, 27)],
        ),
        (
            f"""SELECT SESSION_START(window_time, INTERVAL '1' HOUR) FROM {MINUTES}
                GROUP BY SESSION(window_time, INTERVAL '1' HOUR)""",
            [(T + 59_999,)],
        ),
        (
            """SELECT window_start, COUNT(*), INCREASE(value), TIME_WEIGHTED_MEAN(value)
               FROM TUMBLE(TABLE t, DESCRIPTOR(ts), INTERVAL '2' MINUTE, INTERVAL '-90' SECOND)
               WHERE room = 'lab' AND value > 21 GROUP BY window_start, window_end""",
            [(T + 30_000, 2, 3, 25.5)],
        ),
        (
            "SELECT a.value, b.value FROM t a ASOF JOIN t b ON a.room = b.room AND a.ts < b.ts",
            [(21, 24), (24, 27)],
        ),
        (
            """SELECT a.value, b.value FROM t a ASOF JOIN t b MATCH_CONDITION (a.ts > b.ts)
               USING (room)""",
            [(24, 21), (27, 24)],
        ),
        (
            """CREATE TEMPORARY TABLE t (
                 room STRING NOT NULL, ts BIGINT, hot AS `value` > 25, `value` DOUBLE,
                 at AS TO_TIMESTAMP_LTZ(ts, 3), WATERMARK FOR at AS at,
               PRIMARY KEY (room) NOT ENFORCED
               ) WITH ('connector' = 'kafka');
               SELECT hot, MAX(ts / 1000), MINUTE(MIN(at)) FROM t
               GROUP BY hot, TUMBLE(at, INTERVAL '1' DAY)""",
            [(False, T // 1_000 + 70, 0), (True, T // 1_000 + 90, 1)],
        ),
    ],
)
def test_clauses_on_undeclared_files(query, expected, files):
    assert rows(query, files) == expected


_LATER = "(SELECT ts AS x FROM a UNION ALL SELECT ts + INTERVAL '1' SECOND FROM b)"
_CENTS, _TENTHS = "CAST(a.v AS DECIMAL(5, 2))", "CAST(b.v AS DECIMAL(6, 1))"


@pytest.mark.parametrize(
    "query",
    [
        f"SELECT x, COUNT(*) AS n, RANK() OVER (ORDER BY x) AS r FROM {_LATER} GROUP BY x",
        f"SELECT COUNT(DISTINCT x) AS n FROM {_LATER}",
        "SELECT COUNT(*) AS n FROM (SELECT ts FROM a UNION SELECT ts FROM b)",
        "SELECT COUNT(DISTINCT ts) AS n FROM (SELECT ts FROM a UNION ALL SELECT ts FROM b)",
        f"SELECT a.id FROM a JOIN b ON {_CENTS} = b.v",
        f"SELECT a.id FROM a JOIN b ON {_CENTS} = {_TENTHS}",
        f"SELECT {_CENTS} AS x FROM a UNION SELECT {_TENTHS} FROM b",
        "SELECT COUNT(*) AS n, MAX(ts) AS last FROM c WHERE v > 0",
    ],
)
def test_equal_values_meet_however_they_are_spelt(query, tmp_path):
    """The times of a are epochs, and those of b ISO 8601. c has no rows."""
    own = [{"id": n, "v": n / 2, "ts": T + 1_000 * n} for n in range(5)]
    given = {"a": own, "b": own[1:], "c": []}
    spelt = [r | {"ts": datetime.fromtimestamp(r["ts"] / 1e3, UTC).isoformat()} for r in own[1:]]
    inputs = {n: write_jsonl(tmp_path / f"{n}.jsonl", r) for n, r in (given | {"b": spelt}).items()}
    found = run(DECLARATIONS + query, inputs)
    assert comparable(found) == comparable(by_duckdb(query, frames(given)))


def test_whole_constants_have_64_bits(files):
    query = """SELECT MAX(x * 2000000000), MAX(IF(floor > 2, 3, 0) * 2000000000)
               FROM (SELECT 2 AS x, floor FROM rooms)"""
    assert rows(query, files) == [(4 * 10**9, 6 * 10**9)]


def test_rows_without_columns_are_given_windows(tmp_path):
    minutes = MINUTES.replace("TABLE t", "TABLE a")
    query = f"SELECT window_start, COUNT(*) FROM {minutes} GROUP BY window_start"
    found = rows(DECLARATIONS + query, {"a": write_jsonl(tmp_path / "a.jsonl", READINGS)})
    assert found == [(T, 3), (T + 60_000, 2)]


def test_statistics_agree_with_duckdb():
    frame = pl.DataFrame({"k": [1, 1, 1, 2], "x": [1.0, 2, 4, 8], "y": [3.0, 1, 9, 2], "ts": T})
    query = """SELECT k, VAR_POP(x) AS a, STDDEV_POP(x) AS b, STDDEV(x) AS c, COVAR_SAMP(x, y) AS d
               FROM t GROUP BY k"""
    assert comparable(run(query, {"t": frame})) == comparable(by_duckdb(query, {"t": frame}))


def test_a_null_key_is_a_group_apart_from_any_text():
    frame = pl.DataFrame({"k": [None, "", "\0", "\0\0", "NA", None], "ts": T})
    found = dict(run("SELECT k, COUNT(*) FROM t GROUP BY k", {"t": frame}).rows())
    assert found == {None: 2, "": 1, "\0": 1, "\0\0": 1, "NA": 1}


def test_times_follow_the_zone_of_the_job(files):
    query = """SELECT HOUR(ts), DATE_FORMAT(ts, 'dd HH:mm') FROM t
               WHERE ts < TIMESTAMP '2026-01-01 05:30:10'"""
    zoned = pl.DataFrame(
        {"ts": [datetime(2026, 1, 1, tzinfo=UTC), datetime(2026, 1, 2, tzinfo=UTC)]}
    )
    for given in files["t"], zoned:
        assert rows(query, {"t": given}, timezone="Asia/Kolkata") == [(5, "01 05:30")]


def test_python_functions_get_batches_and_results_feed_python_steps(files):
    def fahrenheit(celsius):
        assert isinstance(celsius, pl.Series)
        return celsius * 1.8 + 32

    stream = sj.sql(
        "SELECT ts, room, Fahrenheit(value - 1) AS f FROM t WHERE room = 'lab'",
        t=sj.source("t", time="ts").filter(pl.col("value") < 25),
        functions={"fahrenheit": fahrenheit},
    )
    result = stream.key_by("room").reduce("1h", low=sj.min("f")).collect(files["t"])
    assert result["room", "low"].rows() == [("lab", 68.0)]


def test_rows_with_null_keys_have_every_column_of_an_outer_join(files, tmp_path):
    query = "SELECT t.value, r.* FROM t LEFT JOIN rooms r ON t.room = r.room WHERE t.value < 22"
    job_of(query).run(inputs=files, outputs={"out": tmp_path / "out.csv"})
    header, *lines = (tmp_path / "out.csv").read_text().split()
    assert (header, sorted(lines)) == ("value,room,floor", ["18.5,,", "21,lab,2", "3,,"])


def test_keys_of_several_columns_never_run_together():
    parts = ["", "a", "\x1f", "\\", "\\\x1f", None]
    frame = pl.DataFrame(list(product(parts, repeat=3)), ["a", "b", "c"], orient="row")
    found = run("SELECT DISTINCT a, b, c FROM rooms", {"rooms": frame})
    assert len(found) == len(frame)


def test_a_table_is_looked_up(files):
    query = "SELECT SUM(rooms.floor) FROM t JOIN rooms ON rooms.room = t.room"
    assert rows(query, files, rooms=sj.table("rooms", key="room")) == [(6,)]


def test_a_row_that_cannot_be_cast_is_rejected_alone():
    job = job_of("SELECT CAST(s AS INT) AS n FROM t")
    results = job.collect(t=pl.DataFrame({"s": ["1", "x"], "ts": T}))
    assert (results["out"].rows(), len(results.rejects)) == ([(1,)], 1)


def test_explain_warns_of_state_and_shows_one_join_for_a_chain():
    def explained(on):
        joins = " ".join(f"JOIN t {name} ON {on(name)}" for name in "bc")
        return sj.explain(job_of(f"SELECT a.value FROM t a {joins}"))

    unbounded = explained(lambda name: f"{name}.room = a.room")
    assert unbounded.count("state grows without bound") == 1
    assert "mjoin, because 3 streams" in unbounded
    assert "mjoin, because 3" in explained(
        lambda name: f"{name}.room = a.room AND {name}.ts = a.ts"
    )
    near = "BETWEEN a.ts - INTERVAL '1' SECOND AND a.ts + INTERVAL '1' SECOND"
    pairwise = explained(lambda name: f"{name}.room = a.room AND {name}.ts {near}")
    assert pairwise.count("symmetric-hash") == 2
    assert "grows" not in pairwise
    totals = sj.explain(job_of("SELECT room AS r, COUNT(*) FROM t GROUP BY room"))
    assert "may upsert by r," in totals


async def test_null_keys_of_outer_joins_stay_on_their_task():
    query = "SELECT a.n FROM t a LEFT JOIN t b ON a.k = b.k LEFT JOIN t c ON b.k = c.k"
    async with sj.in_memory(job_of(query), parallelism=2) as topics:
        await topics.send("t", [{"k": None, "n": n, "ts": T} for n in range(9)])
        assert len(topics.latest("out")) == 9
        tasks = [each.task for each in topics.worker.working.values()]
        assert sum(task.graph.rows_kept for task in tasks) == 0


async def test_a_result_that_updates_is_retracted_whatever_its_batch_had():
    query = """SELECT * FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY k ORDER BY v DESC) AS n
               FROM t)
               WHERE n = 1"""
    async with sj.in_memory(job_of(query)) as topics:
        await topics.send("t", [{"k": 1, "v": 1, "ts": T}])
        await topics.send("t", [{"k": 2, "v": 1, "ts": T, "note": "new"}])
        await topics.restart()
        await topics.send("t", [{"k": 1, "v": 2, "ts": T}, {"k": 2, "v": 0, "ts": T}])
        assert topics.rows("out.retractions") == topics.rows("out")[:1]
        assert [(row["k"], row["v"]) for row in topics.latest("out")] == [(2, 1), (1, 2)]


async def test_after_an_edit_a_retraction_is_still_the_row_that_was_written():
    query = "SELECT k, SUM(v) AS total FROM t GROUP BY k"
    async with sj.in_memory(job_of(query)) as topics:
        await topics.send("t", [{"k": 1, "v": 1, "ts": T}, {"k": 2, "v": 5, "ts": T}])
        await topics.restart(job_of(query.replace("GROUP", "WHERE v > 0 GROUP")))
        await topics.send("t", [{"k": 1, "v": 2, "ts": T}])
        assert topics.rows("out.retractions") == [{"k": 1, "total": 1}]
        with pytest.raises(sj.JobError, match="retractions would not match"):
            await topics.restart(job_of(query + " HAVING SUM(v) > 4"), accept_changes=True)
        renamed = job_of("SELECT k AS id, 2 * SUM(v) AS twice FROM t GROUP BY k")
        with pytest.raises(sj.JobError, match="allow that with --accept-changes"):
            await topics.restart(renamed, accept_changes=False)
        await topics.restart(renamed, accept_changes=True)
        for v in 4, 1:
            await topics.send("t", [{"k": 1, "v": v, "ts": T}])
        assert topics.rows("out.retractions")[1:] == [{"k": 1, "total": 3}, {"id": 1, "twice": 14}]
        assert topics.latest("out") == [{"k": 2, "total": 5}, {"id": 1, "twice": 16}]
        # This edit drops the sums, so no retraction comes of them.
        await topics.restart(job_of("SELECT k, MAX(v) AS most FROM t GROUP BY k"))
        await topics.send("t", [{"k": 2, "v": 1, "ts": T}])
        assert topics.latest("out") == [{"id": 1, "twice": 16}, {"k": 2, "most": 1}]


@pytest.mark.parametrize("parallelism", [1, 2])
async def test_an_edit_of_results_that_update_waits_for_a_clean_stop(parallelism):
    first, edited = (job_of(f"SELECT k, {n} * SUM(v) AS total FROM t GROUP BY k") for n in (2, 3))
    async with sj.in_memory(first, parallelism=parallelism) as topics:
        await topics.send("t", [{"k": 1, "v": 1, "ts": T}])
        with pytest.raises(sj.JobError, match="did not stop cleanly"):
            await topics.restart(edited, accept_changes=True, crash=True)
        await topics.restart(first, accept_changes=False)
        await topics.restart(edited, accept_changes=True)
        await topics.send("t", [{"k": 1, "v": 4, "ts": T}])
        assert topics.rows("out") == [{"k": 1, "total": 2}, {"k": 1, "total": 15}]
        assert topics.rows("out.retractions") == [{"k": 1, "total": 2}]


@pytest.mark.parametrize("declared", ["", "CREATE TABLE t (v DOUBLE, ts TIMESTAMP(3));"])
@pytest.mark.parametrize("window", ["", "GROUP BY TUMBLE(ts, INTERVAL '1' DAY)"])
def test_zero_is_one_value_whatever_its_sign(declared, window, tmp_path):
    given = [{"v": v, "ts": T} for v in (0.0, -0.0, 0, 1.5)]
    query = f"{declared} SELECT COUNT(DISTINCT v) FROM t {window}"
    assert rows(query, {"t": write_jsonl(tmp_path / "t.jsonl", given)}) == [(2,)]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT room, value * 2 AS v FROM t QUALIFY RANK() OVER (PARTITION BY room ORDER BY v) = 1",
        "SELECT room AS r FROM t QUALIFY ROW_NUMBER() OVER (PARTITION BY r ORDER BY ts) = 2",
        "SELECT room, SUM(value) AS s FROM t GROUP BY room QUALIFY RANK() OVER (ORDER BY s) <= 2",
        "SELECT room, RANK() OVER (ORDER BY value) AS place FROM t QUALIFY MOD(place, 2) = 1",
        "SELECT room, RANK() OVER (ORDER BY value) AS place FROM t QUALIFY place <= 2",
        "SELECT room, MAX(ts) AS value FROM t GROUP BY room HAVING SUM(value) > 20",
        "SELECT room, MIN(value) AS low FROM t GROUP BY room HAVING ABS(low - 20) < 2",
    ],
)
def test_qualify_and_having_know_the_names_that_select_gives(query, files):
    given = pl.DataFrame(READINGS, strict=False).select("room", "ts", "value")
    wanted = comparable(by_duckdb(query, {"t": given}))
    assert wanted
    assert comparable(run(query, files)) == wanted
    assert sum(node.kind == "rank" for node in job_of(query).plan.names) <= 1


@pytest.mark.parametrize("numbering", ["ROW_NUMBER", "RANK", "DENSE_RANK"])
@pytest.mark.parametrize("order", ["ASC NULLS FIRST", "DESC NULLS LAST", "DESC NULLS FIRST"])
def test_ranks_order_values_of_every_type(numbering, order, monkeypatch):
    monkeypatch.setattr("streamjoin.operators.updating.rank._ROWS_A_PIECE", 20)
    rng = random.Random(numbering + order)
    choices = {
        "f": [-1e300, -2.5, -0.0, 0.0, 5e-324, 2.5, float("inf")],
        "i": [-(2**63), -1, 0, 2**63 - 1],
        "s": ["", "a", "B", "é", "a text too long for a view"],
        "b": [False, True],
        "d": [Decimal("-1.5"), Decimal("0.0"), Decimal("10.2")],
    }
    given = {name: rng.choices([*own, None], k=120) for name, own in choices.items()}
    given = pl.DataFrame(given).with_columns(k=pl.int_range(120) % 3, ts=T)
    for first, second in ("f", "s"), ("s", "i"), ("b", "d"), ("i", "f"):
        over = f"OVER (PARTITION BY k ORDER BY {first} {order}, {second} NULLS LAST)"
        query = f"SELECT k, {first}, {second}, {numbering}() {over} AS n FROM t QUALIFY n <= 17"
        found, wanted = run(query, {"t": given}), by_duckdb(query, {"t": given})
        assert Counter(found.rows()) == Counter(wanted.rows()), query


@pytest.mark.parametrize("how", ["", "LEFT", "RIGHT", "FULL"])
def test_a_join_of_files_holds_only_the_smaller(how, monkeypatch):
    held, add = [], Store.add

    def noting(store, *arguments):
        held.append(sum(side.count for side in store.sides))
        return add(store, *arguments)

    monkeypatch.setattr(Store, "add", noting)
    many = pl.select(k=pl.int_range(300_000) % 50_000, ts=T + pl.int_range(300_000))
    few = pl.select(k=pl.int_range(49_990, 50_010) // 2 * 2, floor=pl.int_range(20))
    query = f"""SELECT COUNT(*) AS n, SUM(floor) AS floors, COUNT(ts) AS times
                FROM t {how} JOIN rooms ON t.k = rooms.k"""
    inputs = {"t": many, "rooms": few}
    assert rows(query, inputs) == by_duckdb(query, inputs).rows()
    assert len(held) > 3
    assert max(held) == len(few)


@pytest.mark.parametrize(
    ("joins", "max_state"),
    [
        ("JOIN b ON a.k = b.k JOIN c ON a.k = c.k", 10**9),
        ("FULL JOIN b ON a.k = b.k AND a.n < b.n LEFT JOIN c ON b.n = c.n", 10**9),
        ("FULL JOIN b ON a.k = b.k JOIN c ON b.n = c.n", 100_000),
    ],
)
def test_joins_of_files_that_are_read_in_turn(joins, max_state, monkeypatch, tmp_path):
    monkeypatch.setattr("streamjoin.formats.chunks.CHUNK_ROWS", 300)
    rng, query = random.Random(joins), f"SELECT a.n AS x, b.n AS y, c.n AS z FROM a {joins}"
    inputs = {
        name: pl.DataFrame({"k": rng.choices([*range(900), None], k=size), "n": range(size)})
        for name, size in zip("abc", (2_000, 700, 1_100), strict=True)
    }
    job = sj.Job("query", {"out": sj.sql(query, **{name: sj.source(name) for name in inputs})})
    job.run(inputs=inputs, outputs={"out": tmp_path / "out.parquet"}, max_state=max_state)
    found = pl.read_parquet(tmp_path / "out.parquet")
    assert Counter(found.rows()) == Counter(by_duckdb(query, inputs).rows())


def test_what_expressions_share_is_worked_out_once(tmp_path):
    given = [{"url": url, "ts": T} for url in ("a/B/c", "A/b", "d", None)]
    query = """CREATE TABLE t (url STRING);
        SELECT SPLIT_INDEX(url, '/', 1) AS second, SPLIT_INDEX(url, '/', 2) AS third,
            LOWER(url) AS low
        FROM t WHERE LOWER(url) LIKE 'a%'"""
    found = rows(query, {"t": write_jsonl(tmp_path / "t.jsonl", given)})
    assert found == [("B", "c", "a/b/c"), ("b", None, "a/b")]
    told = sj.explain(job_of(query))
    assert (told.count("=url.str.split("), told.count("=url.str.lowercase(")) == (1, 1)


def test_of_expressions_evaluated_together_the_one_that_fails_is_named():
    given = pl.DataFrame({"s": ["1", "x", "3"], "n": [1, 2, 3], "ts": T})
    results = job_of("SELECT n + 1 AS next, CAST(s AS DOUBLE) AS v FROM t").collect(t=given)
    assert results["out"].rows() == [(2, 1.0), (4, 3.0)]
    (reason,) = results.rejects["reason"]
    assert "cast(Float64)" in reason
    assert "n + 1" not in reason


def test_keys_of_several_columns_are_told_apart():
    texts = ["", "a", "a\\", "a\x1f", "\x1f1", "\\" * 40, "é" * 20 + "\x1f" + "z" * 40, None]
    wholes = [0, -1, 10**8, -(2**63), 2**63 - 1, 12345678901234567]
    given = pl.DataFrame(list(product(texts, wholes, texts)), ["a", "n", "b"], orient="row")

    def spelt(value):
        return str(value).replace("\\", "\\\\").replace("\x1f", "\\\x1f")

    wanted = [
        None if {"", None} & {a, b} else f"{spelt(a)}\x1f{n}\x1f{spelt(b)}"
        for a, n, b in given.rows()
    ]
    assert key_text(given.get_columns()).to_list() == wanted
    assert key_text([pl.Series([*wholes, None])]).to_list() == [*map(str, wholes), None]
    assert group_text(given.get_columns()).n_unique() == len(given)


def test_with_brokers_a_table_that_is_not_declared_is_a_topic(broker, unique):
    create_topic(broker, unique)
    produce(broker, unique, READINGS)
    query = f"""CREATE VIEW v AS SELECT * FROM `{unique}`;
                SELECT COUNT(*) AS n FROM v GROUP BY TUMBLE(ts, INTERVAL '1' MINUTE)"""
    options = ["--brokers", broker.address, "--time", f"{unique}=ts", "--until-end", "-o", "-"]
    result = CliRunner().invoke(command, ["sql", query, *options])
    assert parse(result.stdout) == [{"n": 3}, {"n": 2}], result.stderr


async def test_a_topic_meets_the_totals_of_a_file_at_once(files):
    query = "SELECT t.v, r.top FROM t, (SELECT MAX(floor) AS top FROM rooms) r WHERE t.v < r.top"
    async with sj.in_memory(job_of(query), inputs={"rooms": files["rooms"]}) as topics:
        await topics.send("t", [{"v": v, "ts": T} for v in (2, 4)])
        assert topics.latest("out") == [{"v": 2, "top": 3}]


async def test_results_that_update_for_ever_cannot_go_to_a_series_of_files(tmp_path):
    job, series = job_of("SELECT COUNT(*) FROM t"), str(tmp_path / "*.jsonl")
    with pytest.raises(sj.JobError, match="never become final"):
        async with sj.in_memory(job, outputs={"out": series}, state=tmp_path / "state"):
            pass


def test_the_command(files, tmp_path):
    script = tmp_path / "rooms.sql"
    script.write_text(f"""
        CREATE TABLE counts (place STRING, n DOUBLE);
        INSERT INTO counts SELECT room, COUNT(*) FROM t GROUP BY room;
        INSERT INTO minutes SELECT window_end, MAX(value) AS high FROM {MINUTES}
            GROUP BY window_start, window_end""")
    given = "--input", f"t={files['t']}", "--time", "ts"
    done = cli("sql", script, *given, "-o", f"counts={tmp_path / 'counts.csv'}", "-o", "minutes=-")
    assert parse(done.stdout) == [
        {"window_end": T + 60_000, "high": 24},
        {"window_end": T + 120_000, "high": 27},
    ]
    assert (tmp_path / "counts.csv").read_text().split() == [
        "place,n",
        "lab,3.0",
        "hall,1.0",
        ",1.0",
    ]
    assert "totals of group_by" in cli("explain", script, *given).stdout
    wrong = cli("sql", "SELECT room,\n  valeu FROM t", *given, status=2).stderr
    assert "line 2, column 3: t has no column 'valeu'" in wrong
    assert "did you mean 'value'?" in wrong


def test_the_watermark_is_the_lateness_unless_the_command_gives_one():
    table = "CREATE TABLE t (ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND);"
    call = ["explain", f"{table} SELECT COUNT(*) OVER (ORDER BY ts) FROM t"]
    assert "waits 5s" in CliRunner().invoke(command, call).output
    assert "waits 2m" in CliRunner().invoke(command, [*call, "--lateness", "2m"]).output


def test_the_same_steps_in_python(files):
    t = sj.source("t", time="ts").filter(pl.col("room") == "lab").key_by("room")

    def column(stream, name):
        return stream.collect(files["t"])[name].to_list()

    assert column(t.totals(total=sj.sum("value")), "total") == [72]
    assert column(t.rank(2, by="value"), "value") == [27, 24]
    assert column(t.over("2rows", total=sj.sum("value")), "total") == [21, 45, 51]
    assert column(t.cumulate("3m", step="1m", n=sj.count()), "n") == [2, 3, 3]
    assert column(t.unnest("parts", "part").select(w="part.w"), "w") == [1, 2, 5, 6]
    assert len(column(sj.join(t.named("a"), t.named("b"), updating=True), "room")) == 9


def test_totals_of_totals_resume_on_kafka(broker):
    """The second job takes the first's retractions."""
    rows_at, counts_at, sizes_at = (
        create_topic(broker, f"sql-{name}", 2) for name in ("rows", "counts", "sizes")
    )

    def caught_up(query, place, output):
        cli("sql", query, "--input", f"t={place}", "-o", output, "--catch-up")
        topic = output.rpartition("/")[2]
        standing = comparable(consume(broker, topic))
        standing.subtract(comparable(consume(broker, f"{topic}.retractions")))
        assert min(standing.values()) >= 0
        return sorted(tuple(value for _, value in row) for row in standing.elements())

    counts = "SELECT k, COUNT(*) AS n FROM t GROUP BY k", rows_at, counts_at
    produce(broker, "sql-rows", [{"k": k} for k in "aab"], key="k")
    assert caught_up(*counts) == [("a", 2), ("b", 1)]
    produce(broker, "sql-rows", [{"k": k} for k in "bc"], key="k")
    assert caught_up(*counts) == [("a", 2), ("b", 2), ("c", 1)]
    sizes = "SELECT n, COUNT(*) AS keys FROM t GROUP BY n", counts_at, sizes_at
    assert caught_up(*sizes) == [(1, 1), (2, 2)]
