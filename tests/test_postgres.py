"""PostgreSQL in and out, on a real server."""

import json
import random
from collections import Counter
from datetime import date, time, timedelta
from decimal import Decimal
from math import inf

import polars as pl
import pytest

import streamjoin as sj
from streamjoin.connectors.destination import Layout
from streamjoin.connectors.places import destination
from streamjoin.runtime import delivery
from tests.conftest import PASSWORD
from tests.connecting import (
    MINUTE,
    at,
    duck,
    eventually,
    passing,
    publish,
    reading,
    running,
    sql,
    summing,
    table,
)
from tests.support import T, parse, write_jsonl
from tools.processes import free_port


@pytest.fixture
def write(postgres, unique, tmp_path):
    """Runs a job on rows, into this test's table. Returns the rejects' reasons."""

    def run(rows, job=None, name=unique):
        source = write_jsonl(tmp_path / "in.jsonl", rows) if isinstance(rows, list) else rows
        rejects, out = tmp_path / "rejects.jsonl", table(postgres, name)
        (job or passing()).run(inputs={"in": source}, outputs={"out": out}, rejects=rejects)
        return [each["reason"] for each in parse(rejects.read_text())] if rejects.exists() else []

    return run


def types(postgres, name):
    query = """SELECT column_name, data_type FROM information_schema.columns
               WHERE table_name = %s ORDER BY ordinal_position"""
    return dict(sql(postgres, query, name))


def test_windows_equal_duckdbs_in_a_table_of_proper_types(postgres, unique, write):
    draw = random.Random(1)
    rows = [reading(draw.random() * 30, draw.random(), draw.choice("abc")) for _ in range(2_000)]
    assert write(rows, summing()) == []
    assert types(postgres, unique) == {
        "k": "text",
        "window_start": "timestamp with time zone",
        "window_end": "timestamp with time zone",
        "n": "bigint",
        "total": "double precision",
    }
    wanted = duck(
        "SELECT k, to_timestamp(ts // 60000 * 60), count(*), sum(v) FROM r GROUP BY 1, 2 "
        "ORDER BY 1, 2",
        r=pl.DataFrame(rows),
    )
    found = sql(postgres, f"SELECT k, window_start, n, total FROM {unique} ORDER BY 1, 2")
    assert found == [(*row[:3], pytest.approx(row[3])) for row in wanted]
    assert sql(postgres, "SELECT * FROM streamjoin_positions WHERE target ~ %s", unique) == []


def test_typed_columns_keep_their_types_and_values(postgres, unique, write):
    row = {
        "k": 7,
        "ts": at(T) + timedelta(microseconds=5),
        "on": True,
        "day": date(2026, 2, 3),
        "clock": time(1, 2, 3, 4),
        "price": Decimal("12345678901234567890.25"),
        "took": timedelta(seconds=1.5),
        "tags": ["a", "b"],
        "place": {"x": 1.5},
        "big": 2**63 - 1,
        "none": None,
    }
    assert write(pl.DataFrame([row])) == []
    assert sql(postgres, f"SELECT * FROM {unique}") == [tuple(row.values())]


def test_names_and_values_stay_text(postgres, unique, write):
    name = f'{unique} "a"; DROP TABLE b --%s'
    texts = ["", "\\.", "a,b\n\"c'", "NULL", "\\N", "é😀", None, "%s {}"]
    odd = 'Temp, "°C" %s {}'
    rows = [{"k": "a", "ts": T + n, odd: text} for n, text in enumerate(texts)]
    assert write(rows, passing(columns={odd: str}), name.replace("%", "%25")) == []
    assert list(types(postgres, name)) == ["k", "ts", odd]
    quoted = name.replace('"', '""')
    assert sql(postgres, f'SELECT * FROM "{quoted}" ORDER BY ts') == [
        ("a", at(T + n), text) for n, text in enumerate(texts)
    ]


def test_columns_are_added_and_widened_and_no_value_changes(postgres, unique, write):
    assert write([reading(0, 1) | {"later": None, "id": 2**60 + 1}]) == []
    assert write([reading(1, 2.5) | {"later": True, "id": 0.5, "new": {"a": [1]}}]) == []
    assert write([reading(2, "warm"), reading(3, "4"), reading(4, "NA")]) == [
        "not double precision: v"
    ]
    assert sql(postgres, f"SELECT v, later, id, new FROM {unique} ORDER BY ts") == [
        (1, None, 2**60 + 1, None),
        (2.5, True, 0.5, {"a": [1]}),
        (4, None, None, None),
        (None, None, None, None),
    ]


def test_a_row_that_the_users_table_refuses_costs_only_itself(postgres, unique, write):
    sql(
        postgres,
        f"""CREATE TABLE {unique} (id serial PRIMARY KEY, k varchar(3), ts timestamptz UNIQUE,
                                   v smallint NOT NULL CHECK (v < 900))""",
    )
    bad = {3: {"k": "long"}, 40: {"v": 901}, 41: {"v": None}, 42: {"v": 1.5}, 70: {"k": "a\0"}}
    rows = [reading(n, n) | bad.get(n, {}) for n in range(100)]
    reasons = write([*rows, reading(99, 1), reading(100, 70_000)])
    assert len(reasons) == 7 and "not smallint: v" in reasons
    assert sql(postgres, f"SELECT v FROM {unique} ORDER BY id") == [
        (n,) for n in range(100) if n not in bad
    ]


def test_names_that_postgresql_refuses_or_shortens_keep_their_values(postgres, unique, write):
    long = "é" * 31 + "x"
    assert write([reading(0) | {"xmin": 2, "a\0b": 3, "": 4, long + "1": 5}]) == []
    assert write([reading(1) | {long + "2": 6}]) == []
    assert write([reading(2) | {long + "2": 7, long + "1": 8, long: 9}]) == []
    assert list(types(postgres, unique))[3:7] == ["xmin_", r"a\0b", "_", long]
    assert [row[3:] for row in sql(postgres, f"SELECT * FROM {unique} ORDER BY ts")] == [
        (2, 3, 4, 5, None, None),
        (None, None, None, None, 6, None),
        (None, None, None, 8, 7, 9),
    ]


def test_a_full_table_and_a_deferred_constraint_cost_only_their_rows(postgres, unique, write):
    filling = ", ".join(f"c{n} int" for n in range(1_597))
    late = "UNIQUE DEFERRABLE INITIALLY DEFERRED"
    sql(postgres, f"CREATE TABLE {unique} (k text, ts timestamptz, v int {late}, {filling})")
    rows = [reading(0, 1), reading(1, 1), reading(2, 2) | {"more": 1}, reading(3, 3)]
    assert len(write(rows)) == 2
    assert sql(postgres, f"SELECT v FROM {unique} ORDER BY v") == [(1,), (3,)]


def test_a_result_without_rows_still_makes_its_table(postgres, unique, write):
    source = sj.source("in", key="k", time="ts")
    write([reading(0)], sj.Job("j", {"out": source.filter(pl.col("v") > 5)}))
    assert list(types(postgres, unique)) == ["k", "ts", "v"]


def test_a_run_on_files_that_fails_leaves_no_rows(postgres, unique, write, monkeypatch):
    monkeypatch.setattr("streamjoin.formats.chunks.CHUNK_ROWS", 10)

    def fail(rows):
        assert rows["v"].max() < 90
        return rows

    job = sj.Job("j", {"out": sj.source("in", key="k", time="ts").map_batches(fail)})
    with pytest.raises((sj.JobError, sj.RunError)):
        write(pl.DataFrame([reading(n, n) for n in range(100)]), job)
    assert sql(postgres, f"SELECT * FROM {unique}") == []


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ((PASSWORD, "not-it"), sj.JobError, "password authentication failed"),
        (("/postgres?", "/other?"), sj.JobError, '"other" does not exist'),
        (("table=", "tabel="), sj.JobError, "needs a table"),
        (("table=", "ssl=on&table="), sj.JobError, "no option 'ssl'"),
        (("table=", "table=nowhere."), sj.RunError, '"nowhere" does not exist'),
        ((PASSWORD, f"{PASSWORD}/x"), sj.JobError, "%2F"),
    ],
)
def test_a_wrong_address_says_what_is_wrong_without_the_password(postgres, change, error, message):
    with pytest.raises(error, match=message) as raised:
        out = table(postgres, "t").replace(*change)
        passing().run(inputs={"in": [reading(0)]}, outputs={"out": out})
    assert PASSWORD not in str(raised.value) and "not-it" not in str(raised.value)


def test_a_run_that_should_end_gives_up_on_a_server_that_stays_down(monkeypatch):
    monkeypatch.setattr(delivery, "PATIENCE_SECONDS", 0.2)
    out = f"postgresql://127.0.0.1:{free_port()}/db?table=t"
    with pytest.raises(sj.RunError, match=r"cannot write .* Connection refused"):
        passing().run(inputs={"in": [reading(0)]}, outputs={"out": out})


async def test_a_late_row_is_corrected_in_place_across_a_restart(
    postgres, mosquitto, unique, tmp_path
):
    def totals():
        return sql(postgres, f"SELECT window_start, n, total FROM {unique} ORDER BY 1")

    places = summing(), f"mqtt://{mosquitto.address}/{unique}", table(postgres, unique)
    async with running(*places, state=tmp_path):
        publish(mosquitto, unique, [reading(0, 1), reading(1, 2), reading(2, 4)])
        await eventually(totals, [(at(T), 1, 1), (at(T + MINUTE), 1, 2)])
    publish(mosquitto, unique, [reading(0.5, 0.5)])
    async with running(*places, state=tmp_path):
        await eventually(totals, [(at(T), 2, 1.5), (at(T + MINUTE), 1, 2)])


# The first is also a type, and the second a part of the query that deletes.
@pytest.mark.parametrize("name", ["point", "given"])
async def test_retractions_take_one_of_equal_rows_each(postgres, unique, name):
    draw, place, kept = random.Random(2), destination(table(postgres, name)), Counter()
    floats = [0.1 + 0.2, 1e300, -inf, None]
    layout = Layout(("k",), {"ts": passing().plan.outputs["out"].schema.fields["ts"].time})
    schema = {"k": pl.String, "ts": pl.Int64, "v": pl.Float64, "tags": pl.List(pl.String)}
    await place.open(layout, unique)
    for position in range(1, 9):
        choices = (["a", "'", None], [T, T + 1], floats, [("x",), (), None])
        rows = [tuple(map(draw.choice, choices)) for _ in range(30)]
        gone = draw.sample(sorted((kept + Counter(rows)).elements(), key=repr), 20)
        for some, retracts in (rows, False), (gone, True):
            frame = pl.DataFrame(some, schema, orient="row")
            assert await place.write(frame, retracts=retracts) == []
        await place.commit(position)
        kept = kept + Counter(rows) - Counter(gone)
    await place.close()
    found = sql(postgres, f"SELECT * FROM {name}")
    assert Counter((k, ts, v, tags and tuple(tags)) for k, ts, v, tags in found if tags != []) == {
        (k, at(ts), v, tags): n for (k, ts, v, tags), n in kept.items() if tags != ()
    }
    assert len(found) == kept.total()


def test_a_table_is_an_input_and_a_lookup(postgres, unique):
    sql(postgres, f"CREATE TABLE {unique} (k text, ts timestamptz, v numeric, note json)")
    rows = [("a", at(T), 1, '{"x":\n"\\\\"}'), ("b\n", at(T + 1), 2.5, None)]
    for row in rows:
        sql(postgres, f"INSERT INTO {unique} VALUES (%s, %s, %s, %s)", *row)
    found = summing().collect(**{"in": table(postgres, unique)})["out"]
    assert found.select("k", "total").sort("k").rows() == [("a", 1), ("b\n", 2.5)]
    joined = sj.join(sj.source("in", key="k", time="ts"), sj.table("t", key="k"))
    [row] = joined.collect(**{"in": [reading(5)], "t": table(postgres, unique)}).to_dicts()
    assert (row["t_v"], json.dumps(row["t_note"])) == (1, '{"x": "\\\\"}')
    with pytest.raises(sj.RunError, match="does not exist"):
        summing().collect(**{"in": table(postgres, "absent")})


async def test_a_refreshed_table_follows_updates_and_deletes(postgres, mosquitto, unique, tmp_path):
    sql(postgres, f"CREATE TABLE {unique} AS VALUES ('a', 1), ('b', 2)")
    limits, seen = sj.table("t", key="column1", latest=True), {}
    job = sj.Job("j", {"out": sj.join(sj.source("in", key="k", time="ts"), limits, how="left")})
    inputs = {
        "in": f"mqtt://{mosquitto.address}/{unique}",
        "t": table(postgres, unique) + "&refresh=100ms",
    }

    def note(rows):
        seen.update({row["k"]: row.get("t_column2") for row in rows.to_dicts()})

    def limits_now():
        publish(mosquitto, unique, [reading(0, k=k) for k in "abc"])
        return dict(seen)

    options = {"inputs": inputs, "outputs": {"out": sj.sink(note)}, "state": tmp_path}
    async with job.start(**options):
        await eventually(limits_now, {"a": 1, "b": 2, "c": None})
        sql(postgres, f"UPDATE {unique} SET column2 = 5 WHERE column1 = 'a'")
        await eventually(limits_now, {"a": 5, "b": 2, "c": None})
    sql(postgres, f"UPDATE {unique} SET column1 = 'c' WHERE column1 = 'b'")
    async with job.start(**options):
        await eventually(limits_now, {"a": 5, "b": None, "c": 2})


async def test_a_refreshed_version_can_be_put_back(postgres, mosquitto, unique, tmp_path):
    sql(postgres, f"CREATE TABLE {unique} AS SELECT 'a' k, {T} since, 0 top")
    limits, found = sj.table("t", key="k", time="since"), []
    job = sj.Job("j", {"out": sj.join(sj.source("in", key="k", time="ts"), limits)}, lateness="0s")
    inputs = {"in": f"mqtt://{mosquitto.address}/{unique}"}
    inputs["t"] = table(postgres, unique) + "&refresh=1h"

    def note(rows):
        found.extend(row["t_top"] for row in rows.to_dicts() if not row.get("_retracted"))

    for minute, top in enumerate([1, 2, 1]):
        sql(postgres, f"UPDATE {unique} SET top = {top}")
        async with job.start(inputs=inputs, outputs={"out": sj.sink(note)}, state=tmp_path):
            publish(mosquitto, unique, [reading(2 * minute + n) for n in (1, 2)])
            await eventually(lambda: found[-1:], [top])


async def test_an_updating_query_keeps_its_table_current(postgres, mosquitto, unique, tmp_path):
    source = sj.source("in", time="ts", columns={"k": str, "v": int})
    job = sj.Job("j", {"out": sj.sql("SELECT k, SUM(v) AS total FROM r GROUP BY k", r=source)})
    places = f"mqtt://{mosquitto.address}/{unique}", table(postgres, unique)
    async with running(job, *places, state=tmp_path):
        for n in 1, 2:
            publish(mosquitto, unique, [reading(n, 1), reading(n, 5, "b")])
            wanted = [("a", n), ("b", 5 * n)]
            await eventually(lambda: sql(postgres, f"SELECT * FROM {unique} ORDER BY k"), wanted)

    def edited(query, out):
        job = sj.Job("j", {"out": sj.sql(query, r=source)})
        options = {"state": tmp_path, "catch_up": True, "accept_changes": True}
        return job.serve(inputs={"in": places[0]}, outputs={"out": out}, **options)

    doubled = "SELECT k, 2 * SUM(v) AS total FROM r GROUP BY k"
    with pytest.raises(sj.JobError, match="could not find the ones that it has written"):
        await edited(doubled, places[1])
    await edited("SELECT k, SUM(v) AS total FROM r WHERE v > 0 GROUP BY k", places[1])
    await edited(doubled, places[1] + "_new")
