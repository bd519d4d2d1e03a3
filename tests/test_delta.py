"""Delta tables in and out, in a folder and on an S3 server."""

import random
from collections import Counter
from datetime import date
from pathlib import Path

import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake

import streamjoin as sj
from streamjoin.connectors.delta import files, writer
from streamjoin.connectors.destination import Layout
from streamjoin.connectors.places import destination
from tests.connecting import (
    MINUTE,
    at,
    duck,
    eventually,
    lake,
    passing,
    publish,
    reading,
    running,
    summing,
)
from tests.support import T, parse, write_jsonl

DAY = 1_440
LAYOUT = Layout(("k",), {"ts": passing().plan.outputs["out"].schema.fields["ts"].time})


@pytest.fixture(params=["folder", "s3"])
def uri(request, tmp_path, unique):
    if request.param == "folder":
        return str(tmp_path / "a lake")
    request.getfixturevalue("s3")
    return f"s3://lake/{unique}"


@pytest.fixture
def write(tmp_path):
    """Runs a job on rows. Returns the rejects' reasons."""

    def run(rows, uri, job=None):
        source = write_jsonl(tmp_path / "in.jsonl", rows) if isinstance(rows, list) else rows
        rejects, out = tmp_path / "rejects.jsonl", f"delta:{uri}"
        (job or passing()).run(inputs={"in": source}, outputs={"out": out}, rejects=rejects)
        return [each["reason"] for each in parse(rejects.read_text())] if rejects.exists() else []

    return run


@pytest.fixture
def small_files(monkeypatch):
    for module in files, writer:
        monkeypatch.setattr(module, "FILE_ROWS", 100)


def three_days():
    return [reading(n * 3.6, n, f"k{n * 7 % 20:02}") for n in range(1_200)]


def test_a_job_on_the_lake_equals_duckdb_on_what_was_written(uri, write):
    assert write(three_days(), uri) == []
    assert lake(uri).schema == {
        "k": pl.String,
        "ts": pl.Datetime("us", "UTC"),
        "v": pl.Int64,
        "day": pl.Date,
    }
    daily = sj.source("in", key="k", time="ts").reduce("1d", total=sj.sum("v"))
    assert sorted(
        daily.collect(f"delta:{uri}").select("k", "window_start", "total").rows()
    ) == duck(
        "SELECT k, to_timestamp(ts // 86400000 * 86400), sum(v) FROM r GROUP BY 1, 2 ORDER BY 1, 2",
        r=pl.DataFrame(three_days()),
    )


def test_duckdb_reads_files_of_local_days_in_key_order(tmp_path, write, small_files):
    job = sj.Job("j", passing().outputs, timezone="Asia/Kolkata")
    write(three_days(), tmp_path / "t", job)
    paths = DeltaTable(tmp_path / "t").file_uris()
    found = duck(f"SELECT day, k, ts, v, filename FROM read_parquet({paths}, filename = true)")
    assert sorted(row[:4] for row in found) == sorted(
        (at(r["ts"] + 330 * MINUTE).date(), r["k"], at(r["ts"]), r["v"]) for r in three_days()
    )
    by_file = sorted([row[:3] for row in found if row[4] == path] for path in paths)
    assert max(map(len, by_file)) <= 100 and len(by_file) <= 14
    assert [row for rows in by_file for row in rows] == sorted(row[:3] for row in found)


def test_a_backfill_of_some_days_or_keys_opens_only_their_files(tmp_path, write, small_files):
    write(three_days(), tmp_path / "t")
    paths = [Path(each) for each in DeltaTable(tmp_path / "t").file_uris()]
    contents = {path: path.read_bytes() for path in paths}

    def read(stream, options, needed):
        kept = [path for path in paths if needed(path, pl.read_parquet(contents[path]))]
        assert len(kept) <= len(paths) / 2
        for path in paths:
            path.write_bytes(contents[path] if path in kept else b"spoilt")
        return sorted(stream.collect(f"delta:{tmp_path}/t{options}")["v"])

    source = sj.source("in", key="k", time="ts")
    second = read(source, "?from=2026-01-02&to=2026-01-03", lambda path, _: "01-02" in str(path))
    assert second == list(range(400, 800))
    # The file with the last row says where the input ends.
    one = read(
        source.filter(pl.col("k") == "k07"), "", lambda _, r: "k07" in r["k"] or 1199 in r["v"]
    )
    assert one == list(range(1, 1_200, 20))


def test_columns_are_added_and_widened_and_a_misfit_is_rejected(uri, write):
    assert write([reading(0, 1) | {"later": None}], uri) == []
    assert write([reading(1, 2) | {"later": True, "new": {"a": [1]}}], uri) == []
    assert write([reading(DAY, 2.5)], uri) == []
    assert write([reading(DAY + 1, "warm"), reading(DAY + 2, 4)], uri) == ["not Float64: v"]
    assert lake(uri).sort("ts").select("v", "later", "new").rows() == [
        (1, None, None),
        (2, True, '{"a":[1]}'),
        (2.5, None, None),
        (4, None, None),
    ]


def test_any_names_are_written_and_read_back(tmp_path, write):
    odd = {"é.x": 2, "a b,=;": 3, "day": "Monday"}
    rows = [reading(minute) | odd for minute in (DAY, 0)]
    assert write([*rows, rows[0] | {"DAY": 1}], tmp_path / "t") == [
        "two columns differ only in case: DAY"
    ]
    found = sj.source("in", time="ts").collect(f"delta:{tmp_path}/t")
    assert found.to_dicts() == [row | {"ts": at(row["ts"])} for row in rows[::-1]]


def test_a_later_column_may_have_the_partitions_name_or_none(tmp_path, write):
    for minute, more in enumerate([{}, {"day": "Monday", "": 1}]):
        assert write([reading(minute) | more], tmp_path / "t") == []
    assert write([reading(0) | {"Day": 1}], tmp_path / "u") == []
    found = lake(tmp_path / "t").sort("ts").select("day", "day_", "_").rows()
    assert found == [(at(T).date(), None, None), (at(T).date(), "Monday", 1)]
    assert lake(tmp_path / "u").select("_day", "Day").rows() == [(at(T).date(), 1)]


def test_a_nested_value_is_never_cut_to_fit(tmp_path, write):
    def frame(**more):
        return pl.DataFrame([reading(0) | more, reading(1), reading(2)])

    assert write(frame(list=[1], place={"x": 1}), tmp_path / "t") == []
    assert write(frame(list=[2.0], place={"x": 2}), tmp_path / "t") == []
    assert write(frame(list=[1.5]), tmp_path / "t") == ["not List: list"]
    assert write(frame(place={"x": 1, "y": 2}), tmp_path / "t") == ["not Struct: place"]
    assert sorted(lake(tmp_path / "t")["list"].drop_nulls().to_list()) == [[1], [2]]


def test_anothers_table_is_read_and_appended_to_or_refused(tmp_path, write):
    theirs = pl.DataFrame({"k": ["x", "y"], "ts": [at(T), at(T + 1)], "v": [1.5, 2.5]})
    write_deltalake(tmp_path / "plain", theirs)
    write_deltalake(tmp_path / "keyed", theirs, partition_by="k")
    assert write([reading(1, 4)], tmp_path / "plain") == []
    assert sorted(pl.read_delta(str(tmp_path / "plain"))["v"]) == [1.5, 2.5, 4]
    source = sj.source("in", key="k", time="ts")
    for place in "plain?version=0", "keyed":
        found = source.collect(f"delta:{tmp_path}/{place}")
        assert found.select(theirs.columns).sort("ts").equals(theirs)
    with pytest.raises(sj.JobError, match="partitioned by k"):
        write([reading(1)], tmp_path / "keyed")
    with pytest.raises(sj.JobError, match="no Delta table"):
        source.collect(f"delta:{tmp_path}/absent")


def test_a_bucket_that_is_not_there_is_named(s3, write):
    with pytest.raises(sj.JobError, match=r"s3://absent/t: .*no such bucket"):
        write([reading(0)], "s3://absent/t")


async def test_many_commits_with_retractions_leave_few_files_and_the_right_rows(tmp_path):
    draw, place, kept = random.Random(3), destination(f"delta:{tmp_path}"), Counter()
    schema = {"k": pl.String, "ts": pl.Int64, "v": pl.Float64}
    await place.open(LAYOUT, "log")
    for position in range(1, 41):
        choices = (["a", "b", None], [T + position // 25 * DAY * MINUTE], [0.5, 2.0, None])
        rows = [tuple(map(draw.choice, choices)) for _ in range(10)]
        gone = sorted((kept + Counter(rows)).elements(), key=repr)
        gone = draw.sample(gone, 8 * (position % 10 == 0))
        for some, retracts in (rows, False), (gone, True):
            await place.write(pl.DataFrame(some, schema, orient="row"), retracts=retracts)
        await place.commit(position)
        kept = kept + Counter(rows) - Counter(gone)
    assert Counter(lake(tmp_path).rows()) == {
        (k, at(ts), v, at(ts).date()): n for (k, ts, v), n in kept.items()
    }
    days = Counter(Path(each).parent.name for each in DeltaTable(tmp_path).file_uris())
    assert days[f"day={date(2026, 1, 1)}"] == 1 and days.total() < 10


async def test_a_late_row_is_corrected_in_place(uri, mosquitto, unique, tmp_path):
    def totals():
        return sorted((row["window_start"], row["total"]) for row in lake(uri).to_dicts())

    places = f"mqtt://{mosquitto.address}/{unique}", f"delta:{uri}?commit_every=100ms"
    async with running(summing(), *places, state=tmp_path / "state"):
        publish(mosquitto, unique, [reading(0, 1), reading(DAY, 2), reading(DAY + 1, 4)])
        await eventually(totals, [(at(T), 1), (at(T + DAY * MINUTE), 2)])
        publish(mosquitto, unique, [reading(0.5, 0.5)])
        await eventually(totals, [(at(T), 1.5), (at(T + DAY * MINUTE), 2)])


async def test_the_lake_is_the_history_before_a_live_stream(mosquitto, unique, tmp_path, write):
    write([reading(0, 1), reading(1.1, 2)], tmp_path / "t")
    inputs, found = [f"delta:{tmp_path}/t", f"mqtt://{mosquitto.address}/{unique}"], []
    out = sj.sink(lambda rows: found.extend(rows["total"]))
    async with running(summing(), inputs, out, state=tmp_path / "state"):
        publish(mosquitto, unique, [reading(1.5, 4), reading(2, 8)])
        await eventually(lambda: found, [1, 6])
