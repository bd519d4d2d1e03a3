"""A table and a lake, corrected in place, end as a batch run of the same job would write them."""

import random
from collections import Counter

import polars as pl
import pytest

import streamjoin as sj
from tests.connecting import duck, eventually, lake, publish, reading, sql, table

# Columns that come and go, and must change their types.
ODD = {
    "a number": [1, 2.5, None],
    "text": ["x", "é'\\", 7, None],
    "list": [[1, {"a": None}], {}, None],
}


def outputs():
    rows = sj.source("in", key="k", time="ts")
    sessions = rows.reduce(gap="3m", n=sj.count(), high=sj.max("v"), **{"*": sj.last("w")})
    return {
        "sessions": sessions.filter(pl.col("n") > 1),
        "pairs": sj.join(
            rows.named("a"), rows.filter(pl.col("v") > 5).named("b"), within="1m", how="left"
        ),
        "keyless": rows.key_by().reduce("10m", n=sj.count()).select("n"),
    }


def brute(rows):
    sessions = """
        WITH marked AS (SELECT *, ts - lag(ts) OVER (PARTITION BY k ORDER BY ts) > 180000 AS new
                        FROM r),
        numbered AS (SELECT *, count_if(coalesce(new, true)) OVER (PARTITION BY k ORDER BY ts) AS s
                     FROM marked)
        SELECT k, count(*), max(v) FROM numbered GROUP BY k, s HAVING count(*) > 1"""
    pairs = """SELECT a.k, a.v, b.v FROM r a LEFT JOIN r b
               ON a.k = b.k AND b.v > 5 AND abs(a.ts - b.ts) <= 60000"""
    keyless = "SELECT count(*) FROM r GROUP BY ts // 600000"
    frame = pl.DataFrame([(r["k"], r["ts"], r["v"]) for r in rows], ["k", "ts", "v"], orient="row")
    return [Counter(duck(query, r=frame)) for query in (sessions, pairs, keyless)]


@pytest.mark.parametrize("kind", ["postgres", "delta"])
async def test_rows_in_any_order_end_as_duckdb_has_them(
    kind, postgres, mosquitto, unique, tmp_path
):
    draw, job = random.Random(4), sj.Job("j", outputs(), lateness="0s")
    rows = [
        reading(draw.random() * 120, draw.randrange(10) + (n > 60) / 2, draw.choice("abc"))
        | {name: draw.choice(values) for name, values in ODD.items() if draw.random() < 0.7}
        | {"w": draw.choice(ODD["text"][:2])}
        for n in range(120)
    ]
    places = {
        name: table(postgres, unique + name)
        if kind == "postgres"
        else f"delta:{tmp_path}/{name}?commit_every=0s"
        for name in job.outputs
    }

    def read(name, *names):
        if kind == "delta":
            found = lake(tmp_path / name).to_dicts()
        else:
            found = [row for (row,) in sql(postgres, f"SELECT to_json(t) FROM {unique}{name} t")]
        return Counter(tuple(map(row.get, names)) for row in found)

    def found():
        pairs = read("pairs", "k", "a_v", "b_v")
        return [read("sessions", "k", "n", "high"), pairs, read("keyless", "n")]

    inputs = {"in": f"mqtt://{mosquitto.address}/{unique}"}
    async with job.start(inputs=inputs, outputs=places, state=tmp_path) as run:
        for start in range(0, len(rows), 20):
            publish(mosquitto, unique, rows[start : start + 20])
            await eventually(lambda start=start: run.counts.rows_in.total() > start, True)
        publish(mosquitto, unique, [reading(200, 0, k) for k in "abc"])
        await eventually(found, brute(rows))
        assert run.counts.retracted.keys() == job.outputs.keys()
    assert (tmp_path / "j.rejects.jsonl").read_text() == ""
