"""A long file is read once, on the guess that it goes on as it began. No result may show that."""

import gzip
import json
import random

import duckdb
import polars as pl
import pytest

import streamjoin as sj
from streamjoin.connectors.base import NO_STOP
from streamjoin.connectors.files.source import FileReader
from streamjoin.errors import RestartError
from streamjoin.formats import chunks
from streamjoin.formats.source import Reading
from streamjoin.runtime.task import Task
from tests.support import T, parse, write_jsonl

A, B = (sj.source(name, key="k", time="ts") for name in "ab")


@pytest.fixture(autouse=True)
def passes(monkeypatch):
    """Makes files long, and lists each one that is read to its end."""
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 500)
    read, ended = chunks.text_chunks, []

    def counted(path, *arguments):
        yield from read(path, *arguments)
        ended.append(path.name)

    monkeypatch.setattr(chunks, "text_chunks", counted)
    return ended


def readings(count=300):
    return [{"k": n % 3, "ts": T + n * 1_000, "v": n} for n in range(count)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_file_in_order_is_read_once(tmp_path, passes, name):
    frame = pl.DataFrame(readings())
    (frame.write_csv if name == "a.csv" else frame.write_ndjson)(tmp_path / name)
    job = sj.Job("j", {"out": A.reduce("1d", total=sj.sum("v"))})
    found = job.collect(a=tmp_path / name)["out"]
    assert found["total"].sum() == sum(range(300)) and passes == [name]


@pytest.mark.parametrize(
    ("usual", "last", "read"),
    [
        ("7", "NA", [7, None]),
        ("7", "007", ["7", "007"]),
        ("", "7", [None, 7]),
        ("on", "7", ["on", "7"]),
        ("1.234", "2,5", ["1.234", "2.5"]),
    ],
)
def test_the_last_cell_of_a_csv_column_counts_towards_its_type(tmp_path, usual, last, read):
    cells = [*[usual] * 300, last]
    lines = [f"x;{T + n};{cell}\n" for n, cell in enumerate(cells)]
    (tmp_path / "a.csv").write_text("k;ts;v\n" + "".join(lines))
    sj.Job("j", {"out": A}).run(
        inputs={"a": tmp_path / "a.csv"}, outputs={"out": tmp_path / "o.jsonl"}
    )
    found = [row["v"] for row in parse((tmp_path / "o.jsonl").read_text())]
    assert found == [read[0]] * 300 + [read[1]]


@pytest.mark.parametrize("seed", range(16))
def test_a_surprise_anywhere_leaves_no_trace_of_the_first_attempt(tmp_path, seed):
    rng, rows = random.Random(seed), {"a": readings(), "b": readings()}
    for _ in range(seed % 4):
        row = rng.choice(rows[rng.choice("ab")])
        row |= rng.choice([{"ts": T + rng.randrange(-50, 400) * 1_000}, {"note": "new"}])
    inputs = {name: write_jsonl(tmp_path / f"{name}.jsonl", each) for name, each in rows.items()}
    inputs["a"].write_text("not JSON\n" + inputs["a"].read_text())
    out = tmp_path / rng.choice(["out.jsonl", "out.jsonl.gz", "out.parquet"])
    job = sj.Job("j", {"out": sj.join(A, B, within="4s", how="left")})
    counts = job.run(inputs=inputs, outputs={"out": out})

    tables = {n: pl.DataFrame(each, infer_schema_length=None) for n, each in rows.items()}
    database = duckdb.connect()
    for name, table in tables.items():
        database.register(name, table.to_arrow())
    names = [(name, column) for name in "ab" for column in tables[name].columns if column != "k"]
    expected = database.sql(
        f"select {', '.join(f'{name}.{column}' for name, column in names)} "
        "from a left join b on a.k = b.k and abs(a.ts - b.ts) <= 4000"
    ).fetchall()
    if out.suffix == ".parquet":
        found = pl.read_parquet(out).to_dicts()
    else:
        found = parse((gzip.decompress if out.suffix == ".gz" else bytes)(out.read_bytes()))
    values = [tuple(row[f"{name}_{column}"] for name, column in names) for row in found]
    assert sorted(values, key=repr) == sorted(expected, key=repr)
    assert (counts.rows_in, counts.rows_out) == ({"a": 301, "b": 300}, {"out": len(expected)})
    rejects = tmp_path / f"{out.name}.rejects.jsonl"
    assert json.loads(rejects.read_text())["raw"] == "not JSON" and counts.rejects.total() == 1
    assert set(tmp_path.iterdir()) == {*inputs.values(), out, rejects}


async def test_asking_again_for_the_end_of_a_file_does_not_read_it_again(tmp_path, passes):
    path = write_jsonl(tmp_path / "a.jsonl", readings(2))
    reader = FileReader(lambda _: chunks.message_file(path, None, Reading()))
    marks = [(await reader.fetch({0: (at, NO_STOP)}, 0)).marks[0] for at in (0, 1, 2, 2, 2)]
    assert [mark.next for mark in marks] == [1, 2, 2, 2, 2] and passes == ["a.jsonl"]


def test_columns_are_found_after_files_that_have_none(tmp_path):
    files = enumerate([[], [], [], [{"x": 1}], [{"y": 2}]])
    paths = [write_jsonl(tmp_path / f"{number}.jsonl", rows) for number, rows in files]
    sj.Job("j", {"out": sj.source("a")}).run(
        inputs={"a": paths}, outputs={"out": tmp_path / "o.jsonl"}
    )
    assert parse((tmp_path / "o.jsonl").read_text()) == [{"x": 1, "y": None}, {"x": None, "y": 2}]


async def test_a_run_that_is_stopped_as_its_guess_fails_does_not_start_again(
    tmp_path, monkeypatch, passes
):
    def admit(*_):
        worker.stop()
        raise RestartError

    monkeypatch.setattr(Task, "admit", admit)
    inputs = {"a": write_jsonl(tmp_path / "a.jsonl", readings())}
    worker = sj.Job("j", {"out": A}).worker(inputs=inputs, outputs={"out": tmp_path / "o.jsonl"})
    with pytest.raises(sj.RunError, match="stopped before the end"):
        await worker.run()
    assert not passes and worker.context.binding.provisional


def test_frames_hold_nothing_of_the_first_attempt(tmp_path):
    rows = [{"k": "no time"}, *readings(), {"k": 0, "ts": T, "v": 1_000}]
    job = sj.Job("j", {"out": A.reduce("10s", total=sj.sum("v"))})
    found = job.collect(a=write_jsonl(tmp_path / "a.jsonl", rows))
    assert len(found["out"]) == 90 and found["out"]["total"].sum() == sum(range(300)) + 1_000
    assert len(found.rejects) == 1


@pytest.mark.parametrize("name", ["rare", "absent"])
def test_a_column_is_missing_only_if_the_whole_file_lacks_it(tmp_path, monkeypatch, name):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 5_000)
    path = write_jsonl(tmp_path / "a.jsonl", [*readings(3_000), {"k": 0, "ts": T * 2, "rare": 7}])
    job = sj.Job("j", {"out": A.reduce("1d", total=sj.sum(name))})
    if name == "rare":
        assert job.collect(a=path)["out"]["total"].to_list() == [None, None, None, 7]
    else:
        with pytest.raises(sj.JobError, match=r"no column 'absent'.*'rare'"):
            job.collect(a=path)


def test_what_others_can_see_is_never_done_twice(tmp_path, capfd):
    path, called = write_jsonl(tmp_path / "a.jsonl", [*readings(), *readings(1)]), []
    hourly = A.reduce("10s", rows=sj.count())
    sj.Job("j", {"out": hourly}).run(inputs={"a": path})
    assert sum(row["rows"] for row in parse(capfd.readouterr().out)) == 301
    sj.Job("j", {"out": A.map_rows(called.append)}).collect(a=path)
    assert len(called) == 301


async def test_a_reader_of_results_gets_each_once(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [*readings(), *readings(1)])
    job = sj.Job("j", {"out": A.reduce("10s", rows=sj.count())})
    async with job.start(inputs={"a": path}, outputs={"out": tmp_path / "out.jsonl"}) as running:
        assert sum([row["rows"] async for row in running.rows()]) == 301
