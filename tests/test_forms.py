"""JSON, times, Parquet and DataFrames as people have them; declared types; limits; damage."""

import gzip
import json
import random
from collections import Counter
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from zoneinfo import ZoneInfo

import duckdb
import pandas as pd
import polars as pl
import pytest

import streamjoin as sj
from streamjoin.formats import chunks
from streamjoin.runtime import decoder as decoder
from tests.reading import read, run, write
from tests.support import T, write_jsonl

ROWS = [{"ts": T + i, "room": "lab", "value": 20 + i / 2} for i in range(3)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
HOURLY = ["--time", "ts", "--window", "1h"]
JSON_FORMS = {
    "byte order mark and CRLF": "\ufeff" + LINES.replace("\n", "\r\n"),
    "blank lines": "\n" + LINES.replace("\n", "\n \n"),
    "spread over lines": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "an array": json.dumps(ROWS),
    "an indented array": json.dumps(ROWS, indent=2),
    "an array of lines": "[\n" + ",\n".join(map(json.dumps, ROWS)) + "\n]\n",
    "arrays among lines": f"{json.dumps(ROWS[0])}\n[]\n{json.dumps(ROWS[1:])}\n",
    "from Faust": LINES.replace("}", ', "__faust": {"ns": "app.Reading"}}'),
}


@pytest.mark.parametrize("form", JSON_FORMS)
def test_each_form_of_json_gives_the_same_rows(form, tmp_path):
    assert read(write(tmp_path / "in.json", JSON_FORMS[form]), tmp_path, time="ts") == (ROWS, [])


def test_json_compressed_and_piped(tmp_path):
    path = write(tmp_path / "in.jsonl.gz", gzip.compress(LINES.encode()))
    assert read(path, tmp_path) == (ROWS, [])
    results, rejects = run("reduce", "-", *HOURLY, "--agg", "count", stdin="starting\n" + LINES)
    assert (results[0]["count"], rejects[0]["raw"]) == (3, "starting")
    with pytest.raises(sj.RunError, match=r"cannot read .*in\.jsonl\.gz"):
        read(write(path, path.read_bytes()[:-20]), tmp_path)


def test_an_array_of_many_chunks_keeps_its_order(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 300)
    monkeypatch.setattr(chunks, "LONGEST_MESSAGE", 600)
    rows = [{"ts": T, "value": i} for i in range(100)]
    path = write(tmp_path / "in.json", json.dumps([*rows[:50], None, *rows[50:]]))
    results, rejects = run(
        "reduce", path, "--time", "ts", "--window", "1rows", "--agg", "sum:value"
    )
    assert [row["value_sum"] for row in results] == list(range(100))
    assert [(each["reason"], each["raw"].strip()) for each in rejects] == [
        ("not a JSON object", "null")
    ]


def test_nested_fields_and_values_that_change_kind(tmp_path):
    values = [21, 21.5, "22.5", None, "NA"]
    rows = [{"device": {"id": 2**63 + 1}, "at": {"ts": T}, "m": {"v": each}} for each in values]
    rows += [{"device": {"id": 2**63}, "at": {"ts": T}}, {"device": 5, "at": {"ts": T}}]
    options = ["--key", "device.id", "--time", "at.ts", "--window", "1h", "--agg", "count,sum:m.v"]
    results, [reject] = run("reduce", write_jsonl(tmp_path / "in.jsonl", rows), *options)
    found = {row["device.id"]: (row["count"], row["m.v_sum"]) for row in results}
    assert found == {2**63 + 1: (5, 65), 2**63: (1, None)}
    assert (reject["reason"], reject["position"]) == ("no key: device.id", 7)


def test_carried_fields_come_out_as_they_went_in(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100)
    notes = [1, "1", 1.5, [1, {"a": None}], {"b": "\n"}, True, 10**30, "NA"]
    rows = [{"id": i} for i in range(20)] + [{"id": 20, "note": note} for note in notes]
    found, _ = read(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path, key="id")
    assert json.dumps([row["note"] for row in found]) == json.dumps([None] * 20 + notes)


async def test_readings_in_a_message_share_its_other_fields(tmp_path):
    messages = [
        {"room": "lab", "data": [{"ts": T, "v": 1}, {"ts": T + 1, "v": 2, "room": "hall"}]},
        {"room": "lab", "data": []},
        {"room": "roof", "ts": T + 2, "v": 3},
        {"room": "lab", "data": [1, 2]},
    ]
    expected = [("lab", T, 1), ("hall", T + 1, 2), ("roof", T + 2, 3)]
    declared = {"key": "room", "time": "ts", "readings": "data"}
    async with sj.in_memory(sj.Job("j", {"out": sj.source("in", **declared)})) as topics:
        await topics.send("in", messages)
        on_topic = topics.rows("out"), topics.rejects()
    from_file = read(write_jsonl(tmp_path / "in.jsonl", messages), tmp_path, **declared)
    for rows, [reject] in (on_topic, from_file, read(messages, tmp_path, **declared)):
        assert [(row["room"], row["ts"], row["v"]) for row in rows] == expected
        assert reject["reason"] == "not an array of objects: data"


async def test_a_message_may_be_spread_or_an_array():
    async with sj.in_memory(sj.Job("j", {"out": sj.source("in", time="ts")})) as topics:
        await topics.send(
            "in", [json.dumps(ROWS[0], indent=2), json.dumps(ROWS[1:]), b"\0\0\0\0\1ab"]
        )
        assert topics.rows("out") == ROWS
        assert (
            topics.rejects()[0]["reason"]
            == "not JSON: for Avro or Protobuf, give --schema-registry"
        )


def test_wide_rows_fuse_as_long_ones_do(tmp_path):
    wide = write(tmp_path / "wide.csv", f"ts,A,B\n{T},1,10\n{T + 1},3,NA\n")
    order = ["--order", "reduce-merge"]
    [result], _ = run("fuse", wide, *HOURLY, "--value", "a,b", *order)
    assert (result["value"], result["sensors"]) == ((2 + 10) / 2, 2)


def instants(text, folder, *options, time="t"):
    path = write(folder / "in.csv", text)
    window = ["--time", time, "--window", "1rows", "--agg", "count"]
    results, rejects = run("reduce", path, *window, *options)
    return [row["window_start"] for row in results], [each["reason"] for each in rejects]


@pytest.mark.parametrize(
    ("columns", "cells", "layout", "expected"),
    [
        ("y,m,d,h", "2026,3,4,5", None, "05:00:00"),
        ("y,m,d", "2026,03,04", None, "00:00:00"),
        ("y,m,d,h,n,s", "2026.0,3,4,5,6,7.5", None, "05:06:07.500"),
        ("y,m,d,t", "2026,3,4,5:06", None, "05:06:00"),
        ("d,t", "2026-03-04,05:06:07", None, "05:06:07"),
        ("d,h,n", "2026-03-04,5,6", None, "05:06:00"),
        ("t", "2026/03/04 5:06", None, "05:06:00"),
        ("t", "2026-03-04 05:06:07 UTC", None, "05:06:07"),
        ("t", "04/03/2026 05:06", "%d/%m/%Y %H:%M", "05:06:00"),
        ("t", "3/4/2026 5:06 PM", "%m/%d/%Y %I:%M %p", "17:06:00"),
        ("d,t", "04.03.2026,05:06:07.25", "%d.%m.%Y %H:%M:%S.%f", "05:06:07.250"),
        ("d,h", "03042026,5", "%m%d%Y %H", "05:00:00"),
        ("t", "4 Mar 2026 07:06+0200", "%d %b %Y %H:%M%z", "05:06:00"),
    ],
)
def test_times_spread_or_formatted(columns, cells, layout, expected, tmp_path):
    options = ["--time-format", layout] if layout else []
    found = instants(f"{columns}\n{cells}\n", tmp_path, *options, time=columns)
    assert found == ([f"2026-03-04T{expected}+00:00"], [])


def test_day_and_month_are_never_guessed(tmp_path):
    with pytest.raises(sj.RunError, match="give --time-format"):
        instants("t\n03/04/2026\n13/04/2026\n", tmp_path)
    text = "t,v\n03/04/2026,1\n03/05/2026,1\n13/04/2026,1\nNA,1\n"
    assert sorted(instants(text, tmp_path, "--time-format", "%m/%d/%Y")[1]) == [
        "bad time: t does not fit the format %m/%d/%Y",
        "no time: t",
    ]
    for layout in ("%H:%M", "dd/mm/yyyy", "%Q", "%Y-%m-%d %Z"):
        with pytest.raises(sj.JobError, match=r"format|zone"):
            instants(text, tmp_path, "--time-format", layout)


@pytest.mark.parametrize("options", [[], ["--time-format", "%Y-%m-%d %H:%M"]])
def test_a_clock_change_shifts_no_time(options, tmp_path):
    text = "t\n2026-03-29 02:30\n2026-10-25 02:30\n2026-10-25 01:30\n2026-10-25 03:30\n"
    found, reasons = instants(text, tmp_path, "--timezone", "Europe/Berlin", *options)
    assert found == ["2026-10-25T01:30:00+02:00", "2026-10-25T03:30:00+01:00"]
    assert (
        reasons
        == ["bad time: a clock change in Europe/Berlin skips or repeats t; add its offset"] * 2
    )


def test_inputs_with_times_of_their_own_forms_join(tmp_path):
    a = write(tmp_path / "a.csv", "k,day,hour\nx,2026-01-01,0\n")
    b = write(tmp_path / "b.csv", "k,at\nx,01.01.2026\n")
    options = ["--key", "k", "--time", "a=day,hour", "--time", "b=at", "--within", "0ms"]
    [row], _ = run("join", a, b, *options, "--time-format", "b=%d.%m.%Y")
    assert row == {"k": "x", "time": "2026-01-01T00:00:00+00:00"} | {
        "a_day": "2026-01-01",
        "a_hour": 0,
        "b_at": "01.01.2026",
    }
    with pytest.raises(sj.JobError, match="no input 'c'"):
        run("join", a, b, *options, "--time-format", "c=%d.%m.%Y")


def daily(given, time="ts"):
    windows = sj.source("in", time=time).reduce("1d", total=sj.sum("value"))
    return sj.Job("j", {"out": windows}, timezone="Asia/Tokyo").collect(**{"in": given})


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
@pytest.mark.parametrize("zone", [None, "UTC", "America/New_York"])
def test_typed_times_keep_their_unit_and_zone(unit, zone, tmp_path):
    tokyo = ZoneInfo("Asia/Tokyo")
    stamps = pl.Series([datetime(2026, 1, 1, 23), datetime(2026, 1, 2, 1)], dtype=pl.Datetime(unit))
    if zone:
        stamps = stamps.dt.replace_time_zone("Asia/Tokyo").dt.convert_time_zone(zone)
    frame = pl.DataFrame({"ts": stamps, "value": [1, 2]})
    frame.write_parquet(tmp_path / "in.parquet")
    indexed = frame.to_pandas().set_index("ts")
    for given in (frame, frame.lazy(), frame.to_pandas(), indexed, tmp_path / "in.parquet"):
        result = daily(given)["out"]
        assert result["window_start"].dtype == stamps.dtype
        days = [datetime(2026, 1, day, tzinfo=tokyo if zone else None) for day in (1, 2)]
        assert result.select("window_start", "total").rows() == list(zip(days, [1, 2], strict=True))


def test_pandas_as_a_spreadsheet_leaves_it():
    stamps = pd.to_datetime(["2026-01-01T00:00+02:00"] * 3 + [None])
    result = daily(pd.DataFrame({"ts": stamps, "value": [1, "2.5", "broken", 4], 0: [b"x"] * 4}))
    assert result["out"]["total"].to_list() == [3.5]
    assert sorted(result.rejects["reason"]) == ["no time: ts", "not a number: value"]
    spread = pl.DataFrame(
        {"day": [date(2026, 1, 1)], "at": [time(5, 6)], "value": [Decimal("1.5")]}
    )
    assert daily(spread, ["day", "at"])["out"]["total"].to_list() == [1.5]
    periods = pd.DataFrame({"ts": pd.period_range("2026-01-01", periods=2), "value": [1, 2]})
    assert daily(periods)["out"]["total"].to_list() == [1, 2]
    with pytest.raises(sj.JobError, match="no path, topic or DataFrame"):
        daily(5)


def test_parquet_of_many_row_groups_and_types(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 7)
    frame = pl.DataFrame({"i": range(50)}).with_columns(
        ts=T - pl.col("i"),
        room=pl.lit("lab", pl.Categorical),
        device=pl.struct(id=pl.col("i") % 2, blob=pl.lit(b"\xff")),
        blob=pl.lit(b"\xff"),
        blobs=pl.lit([b"\xff"]),
        took=pl.duration(seconds=1),
    )
    frame.write_parquet(tmp_path / "in.parquet", row_group_size=5)
    rows, rejects = read(tmp_path / "in.parquet", tmp_path, key=["room", "device.id"], time="ts")
    assert ([row["i"] for row in rows], rejects) == (list(range(50)), [])
    assert (rows[1]["blob"], rows[1]["device"]) == ("/w==", {"id": 1, "blob": "/w=="})
    with pytest.raises(sj.RunError, match="cannot read"):
        read(write(tmp_path / "in.parquet", "no"), tmp_path)


def test_a_uuid_in_parquet_is_its_text(tmp_path):
    device = "76998745-e74f-4690-9fec-61ad120cd9f5"
    duckdb.sql(f"COPY (SELECT '{device}'::UUID AS id) TO '{tmp_path / 'in.parquet'}'")
    assert read(tmp_path / "in.parquet", tmp_path, key="id")[0] == [{"id": device}]


@dataclass
class Reading:
    room: str
    value: "float | None"
    count: int
    on: bool
    tags: list[str]


def faust_record():
    import faust

    class Record(faust.Record):
        room: str
        temperature: float | None = faust.models.FieldDescriptor(input_name="value")
        count: int
        on: bool
        tags: list[str]

    return Record


@pytest.mark.parametrize("make", [lambda: Reading, faust_record])
def test_a_class_declares_the_columns(make):
    good = {"room": 7, "value": "21", "count": 2.0, "on": "TRUE", "tags": ["a"]}
    rows = [good, good | {"value": None}, good | {"count": 2.5}]
    result = sj.Job("j", {"out": sj.source("in", columns=make())}).collect(**{"in": rows})
    assert result["out"].dtypes == [pl.String, pl.Float64, pl.Int64, pl.Boolean, pl.List(pl.String)]
    assert result["out"].rows() == [("7", 21.0, 2, True, ["a"]), ("7", None, 2, True, ["a"])]
    assert result.rejects["reason"].to_list() == ["not int: count"]
    assert json.loads(result.rejects["raw"][0])["count"] == 2.5


def test_faust_records_leave_no_trace(tmp_path):
    import faust

    class Place(faust.Record):
        room: str

    class Nested(faust.Record):
        place: Place
        note: str

    note = ',"__faust":{"ns":"text"}'
    path = write(tmp_path / "in.jsonl", Nested(Place("lab"), note).dumps(serializer="json"))
    assert path.read_text().count('"__faust"') == 2
    assert read(path, tmp_path, columns=Nested)[0] == [{"place": {"room": "lab"}, "note": note}]
    with pytest.raises(sj.JobError, match="a dataclass or a faust"):
        sj.source("in", columns=dict)


@pytest.mark.parametrize("ending", ["jsonl", "csv"])
def test_a_row_past_a_limit_is_rejected_alone(ending, tmp_path):
    long = "x" * chunks.LONGEST_MESSAGE
    if ending == "csv":
        text, expected = f"id,a\n1,{long[:-9]}\n2,{long}\n3,b\n", {3: "longer than 16 MiB"}
    else:
        deep = json.loads("[" * 63 + "]" * 63)
        rows = [{"id": "1", "a": long[:-30]}, {"a": long}, {"a": deep}, dict.fromkeys(range(2_001))]
        text = "".join(json.dumps(row) + "\n" for row in [*rows, {"id": "3", "a": deep[0]}])
        expected = {
            2: "longer than 16 MiB",
            3: "nested deeper than 62",
            4: "more than 2000 columns",
        }
    rows, rejects = read(write(tmp_path / f"in.{ending}", text), tmp_path, key="id")
    assert [row["id"] for row in rows] == ["1", "3"]
    assert {each["position"]: each["reason"] for each in rejects} == expected


async def test_sparse_rows_come_in_batches_of_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "MOST_CELLS", 2_000)
    rows = [{"ts": T + i if i % 10 else None, f"s{i % 50}": i} for i in range(300)]
    cells = []

    def measured(frame):
        cells.append(frame.height * frame.width)
        return frame

    job = sj.Job("j", {"out": sj.source("in", time="ts").map_batches(measured)})
    async with sj.in_memory(job) as topics:
        await topics.send("in", rows)
        on_topic = topics.rows("out"), topics.rejects()
    result = job.collect(**{"in": write_jsonl(tmp_path / "in.jsonl", rows)})
    for found, rejects in (on_topic, (result["out"].to_dicts(), result.rejects)):
        kept = [{name: v for name, v in row.items() if v is not None} for row in found]
        assert (kept, len(rejects)) == ([row for row in rows if row["ts"]], 30)
    assert 1_000 < max(cells) <= 2_000


@pytest.mark.parametrize("ending", ["jsonl", "csv"])
@pytest.mark.parametrize("seed", range(5))
def test_every_damaged_row_is_rejected_and_the_rest_count(seed, ending, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", rng.choice([1_000, 5_000, 1 << 20]))
    layout = '"{1}",{0},{2}' if ending == "csv" else '{{"room":"{1}","ts":{0},"value":{2}}}'
    lines, damaged, expected = ["room,ts,value" if ending == "csv" else ""], set(), Counter()
    for _ in range(400):
        ts, room, value = T + rng.randrange(300_000), rng.choice("abc"), rng.randrange(100)
        line = layout.format(ts, room, value)
        if rng.random() < 0.2:
            damaged.add(len(lines) + 1)
            faults = [('"soon"', room, value), (ts, "", value), (ts, room, '"hot"'), (5, room, 1)]
            cut = line[: rng.randrange(2, line.rindex(","))]
            line = rng.choice([layout.format(*rng.choice(faults)), cut, line + ",1", "[INFO] up"])
        else:
            expected[room, ts - ts % 60_000] += value + 1_000
        lines.append(line)
    path = write(tmp_path / f"in.{ending}", "\n".join(lines))
    window = ["--key", "room", "--time", "ts", "--window", "1m", "--agg", "count,sum:value"]
    results, rejects = run("reduce", path, *window)
    found = {(r["room"], r["window_start"]): r["value_sum"] + 1_000 * r["count"] for r in results}
    assert found == expected
    assert sorted(each["position"] for each in rejects) == sorted(damaged)
    assert all(each["raw"] == lines[each["position"] - 1] for each in rejects)
