"""As-of joins that look ahead, against pandas; and a table's rows that met nothing."""

import random
from datetime import UTC, datetime

import duckdb
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner

import streamjoin as sj
from streamjoin import cli
from tests.driver import assert_same, drive, readings
from tests.support import T, public_data

A, B, C = (sj.source(name, key="k", time="ts") for name in "abc")


def partners(first, other, direction, within):
    a, b = (
        pd.DataFrame(rows)[["k", "ts", "n"]].sort_values(["ts", "n"]) for rows in (first, other)
    )
    met = pd.merge_asof(a, b, on="ts", by="k", direction=direction, tolerance=within)
    return {x: int(y) for x, y in zip(met["n_x"], met["n_y"], strict=True) if pd.notna(y)}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("within", [None, 4_000])
@pytest.mark.parametrize("direction", ["forward", "nearest"])
def test_as_of_in_a_direction_is_pandas_merge_asof(direction, within, seed):
    rng, how = random.Random(seed), ["inner", "left", "full"][seed % 3]
    inputs = {name: readings(rng, 25) for name in "abc"[: 2 + seed // 3]}
    streams, names = (A, B, C)[: len(inputs)], [f"{name}_n" for name in inputs]
    joined = sj.join(*streams, asof=direction, within=within and f"{within}ms", how=how)
    met = [partners(inputs["a"], rows, direction, within) for rows in list(inputs.values())[1:]]
    wanted = [(n, *(each[n] for each in met)) for n in range(25) if all(n in each for each in met)]
    for port in range({"inner": 0, "left": 1, "full": len(inputs)}[how]):
        alone = set(range(25)) - {each[port] for each in wanted}
        wanted += [tuple(n if p == port else None for p in range(len(inputs))) for n in alone]
    counted = joined.key_by().reduce("1h", n=sj.count())
    found = drive(sj.Job("j", {"out": joined.select(*names), "n": counted}), inputs, seed)
    rows = [{name: row[name] for name in names} for row in found["out"]]
    assert_same(rows, [dict(zip(names, each, strict=True)) for each in wanted])
    assert sum(row["n"] for row in found["n"]) == len(wanted)


def test_the_nearest_reading_of_another_station():
    def read(station, every):
        path = public_data(f"PRSA_Data_{station}_20130301-20170228.csv")
        rows = pl.read_csv(path, null_values="NA", infer_schema_length=None).drop_nulls("CO")
        return rows.select("CO", ts=pl.datetime("year", "month", "day", "hour"))[::every]

    a, b = read("Dongsi", 1), read("Huairou", 6)
    joined = sj.join(*(sj.source(n, time="ts") for n in "ab"), asof="nearest", within="4h")
    within = pd.Timedelta("4h")
    wanted = pd.merge_asof(
        a.to_pandas(), b.to_pandas(), "ts", direction="nearest", tolerance=within
    )
    found = joined.collect(a=a, b=b).sort("a_ts")
    assert found["b_CO"].to_list() == wanted["CO_y"].dropna().to_list()


async def test_a_row_without_a_partner_comes_when_within_has_passed_in_silence():
    job = sj.Job("j", {"out": sj.join(A, B, asof="forward", within="5m", how="left")})
    async with sj.in_memory(job, now=datetime.fromtimestamp(T / 1_000, UTC)) as topics:
        await topics.send("a", [{"k": "x", "ts": T}])
        await topics.advance("4m")
        assert topics.rows("out") == []
        await topics.advance("4m")
        assert [row["a_ts"] for row in topics.rows("out")] == [T]


@pytest.mark.parametrize("conditional", [False, True])
def test_a_full_join_with_a_table_is_duckdbs(conditional):
    a = pl.DataFrame({"k": ["x", "x", "y", "z"], "ts": [T, T + 1, T + 2, T + 3], "v": [1, 5, 2, 9]})
    t = pl.DataFrame({"id": ["x", "x", "y", "w", "w"], "low": [0, 7, 3, 1, 1]})
    where = pl.col("a_v") > pl.col("t_low") if conditional else None
    found = sj.join(A, sj.table("t", key="id"), how="full", where=where).collect(a=a, t=t)
    wanted = duckdb.sql(
        "select coalesce(k, id) k, ts, ts a_ts, v a_v, low t_low from a full join t on k = id"
        + " and v > low" * conditional
    )
    assert_same(found.to_dicts(), wanted.pl().to_dicts())


@pytest.mark.parametrize("parallelism", [1, 3])
async def test_which_registered_devices_never_reported(parallelism):
    joined = sj.join(A, sj.table("devices", key="k"), how="full")
    silent = joined.filter(pl.col("a_ts").is_null()).select("devices_site")
    job, now = sj.Job("j", {"out": silent}), datetime.fromtimestamp(T / 1_000 + 60, UTC)
    with pytest.raises(sj.JobError, match="--until-end"):
        job.worker(brokers="localhost:9092")
    options = {"partitions": 3, "parallelism": parallelism, "now": now}
    filler = sj.Job("filler", {"rows": sj.join(A, sj.table("devices", key="k"))})
    async with sj.in_memory(filler, **options) as filled:
        for n in range(20):
            await filled.send("devices", [{"k": f"d{n}", "site": n}], key=f"d{n}")
        for n in range(0, 30, 2):
            await filled.send("a", [{"k": f"d{n}", "ts": T + n}], partition=n % 3)
        await filled.restart(job=job, until_end=True)
        await filled.finished()
        assert sorted(row["devices_site"] for row in filled.latest("out")) == [*range(1, 20, 2)]


def test_a_wrong_direction_is_refused():
    with pytest.raises(sj.JobError, match="forward, nearest"):
        sj.join(A, B, asof="sideways")


def test_the_command_line_has_the_direction_and_each_inputs_lateness():
    join = ["explain", "join", "a.csv", "b.csv", "--time", "ts", "--asof-direction", "nearest"]
    options = ["--within", "5s", "--lateness", "2s", "--lateness", "b=9s"]
    told = CliRunner().invoke(cli.command, [*join, *options]).output
    assert "as of nearest" in told
    assert "waits 9s, the lateness of b, and then up to 5s for a partner" in told
