"""Output files: what is in them, and that they appear whole or not at all."""

import csv
import gzip
import resource
import subprocess

import duckdb
import polars as pl
import pytest

import streamjoin as sj
from streamjoin.formats import chunks
from tests.reading import run, write
from tests.support import T, cli, parse, spawn, write_jsonl

EACH_ROW = ["--time", "ts", "--window", "1rows", "--agg", "sum:value"]


def copy(rows, out):
    given = write_jsonl(out.with_name("in.jsonl"), rows)
    sj.Job("copy", {"out": sj.source("in")}).run(inputs={"in": given}, outputs={"out": out})
    return out


@pytest.fixture
def many(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", [{"ts": T + i, "value": i**2} for i in range(20_000)])


def test_formulas_stay_text_and_negative_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "-inf"]
    harmless = [-3, -2.5, "-4", "a=b", 'say "hi", twice\n']
    out = copy([{"=name": each, "n": -1} for each in formulas + harmless], tmp_path / "out.csv")
    with out.open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "n"]
    assert rows == [[c, "-1"] for c in [*("'" + f for f in formulas), *map(str, harmless)]]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.csv.gz", "out.parquet"])
def test_columns_that_come_late_or_change_type(name, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 200)
    rows = [{"v": i, "id": 2**62 + i, "m": i} for i in range(30)]
    rows += [{"v": 0.5}] * 30 + [{"v": 1, "id": 0.5, "m": "x", "late": "yes"}]
    reader = "read_parquet('{}')" if "parquet" in name else "read_csv('{}', all_varchar = true)"
    query = f"SELECT v::DOUBLE, id, m, late FROM {reader.format(copy(rows, tmp_path / name))}"
    texts = [[None if r.get(c) is None else str(r[c]) for c in ("id", "m", "late")] for r in rows]
    assert duckdb.sql(query).fetchall() == [(r["v"], *t) for r, t in zip(rows, texts, strict=True)]


def test_batches_without_a_number_leave_whole_numbers_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 16)
    (tmp_path / "in.jsonl").write_text('{"n":9007199254740993}\n' + '{"n":null}\n' * 9 + '{"n":1}')
    job = sj.Job("j", {"out": sj.source("s").select(pl.col("n") + 1)})
    job.run(inputs={"s": tmp_path / "in.jsonl"}, outputs={"out": tmp_path / "out.parquet"})
    written = pl.read_parquet(tmp_path / "out.parquet")["n"]
    assert written.to_list() == [9007199254740994, *[None] * 9, 2]


def test_compressed_json_and_no_rows(tmp_path):
    out = copy([{"a": [1]}], tmp_path / "out.jsonl.gz")
    assert parse(gzip.decompress(out.read_bytes()).decode()) == [{"a": [1]}]
    for name in ("out.csv", "out.jsonl"):
        assert copy([], tmp_path / name).read_text() == ""
    assert copy([], tmp_path / "out.parquet").read_bytes().startswith(b"PAR1")


def test_output_never_overwrites_an_input(many, tmp_path):
    (tmp_path / "link.jsonl").symlink_to(many)
    before = many.read_bytes()
    for given, option in [(many, "-o"), (many, "--rejects"), (tmp_path / "i*.jsonl", "-o")]:
        with pytest.raises(sj.JobError, match="is an input"):
            run("reduce", given, *EACH_ROW, option, tmp_path / "link.jsonl")
    with pytest.raises(sj.JobError, match="is an input"):
        run("replay", tmp_path / "i*.jsonl", "--time", "ts", "-o", many)
    with many.open() as piped:
        assert (
            "is an input" in cli("reduce", "-", *EACH_ROW, "-o", many, stdin=piped, status=2).stderr
        )
    assert many.read_bytes() == before


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_a_full_disk_leaves_the_old_file(name, many, tmp_path):
    run("reduce", many, *EACH_ROW, "-o", tmp_path / name)
    out, limits = write(tmp_path / name, "old"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(sj.RunError, match=f"cannot write .*{name}: .*too large"):
            run("reduce", many, *EACH_ROW, "-o", out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (out.read_text(), set(tmp_path.iterdir())) == ("old", {many, out})


def test_a_closed_pipe_ends_quietly(many):
    with spawn(
        "reduce", many, *EACH_ROW, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert "value_sum" in process.stdout.readline()
        process.stdout.close()
        assert "Error" not in process.stderr.read()
    assert process.returncode == 1
