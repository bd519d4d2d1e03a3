"""The command line on files."""

import os
import pty
import signal
import subprocess
import sys

import polars as pl
import pytest
from click.testing import CliRunner

from streamjoin.cli import command
from tests.support import ENV, ROOT, T, cli, parse, spawn, wait_until, write_jsonl

WINDOW = ["--time", "ts", "--window", "1m", "--agg", "count,mean:v"]


@pytest.fixture
def readings(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", [{"k": "k", "ts": T + n, "v": n} for n in range(4)])


@pytest.mark.parametrize("name", command.commands)
def test_every_command_shows_an_example(name):
    assert f"  streamjoin {name}" in CliRunner().invoke(command, [name, "--help"]).output


def test_help_imports_nothing_heavy():
    code = "import sys, streamjoin.cli; print(*{'polars', 'numpy', 'aiokafka'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], env=ENV, text=True) == "\n"


def test_a_joins_columns_are_the_key_the_time_and_then_each_inputs(tmp_path):
    a = write_jsonl(
        tmp_path / "a.jsonl", [{"v": 1.50, "at": "2026-01-01 01:00:00+01:00", "room": 7}]
    )
    b = write_jsonl(tmp_path / "other.jsonl", [{"place": "7", "ts": T + 250, "tags": ["x"]}])
    columns = ["--key", "room", "--key", "b=place", "--time", "a=at", "--time", "b=ts"]
    done = cli("join", a, f"b={b}", *columns, "--before=-100ms", "--after", "1s")
    assert done.stdout == (
        '{"room":7,"at":"2026-01-01T00:00:00.250+00:00","a_v":1.5,'
        '"a_at":"2026-01-01 01:00:00+01:00","b_ts":1767225600250,"b_tags":["x"]}\n'
    )
    assert "2 rows in, 1 out, 0 rejected" in done.stderr


def test_rejects_go_beside_the_output_only_when_there_are_any(readings, tmp_path):
    out, rejects = tmp_path / "out.jsonl", tmp_path / "out.jsonl.rejects.jsonl"
    clean = readings.read_text()
    readings.write_text(clean + "{oops\n")
    cli("reduce", readings, *WINDOW, "-o", out)
    assert parse(out.read_text()) == [
        {"window_start": T, "window_end": T + 60_000, "count": 4, "v_mean": 1.5}
    ]
    assert parse(rejects.read_text()) == [
        {"reason": "not JSON", "operator": "source", "source": "in", "position": 5, "raw": "{oops"}
    ]
    assert '"raw":"{oops"' in cli("reduce", "-", *WINDOW, input=readings.read_text()).stderr
    readings.write_text(clean + "{oops\n" * 5)
    assert "more than half" in cli("reduce", readings, *WINDOW, "-o", out, status=1).stderr
    readings.write_text(clean)
    cli("reduce", readings, *WINDOW, "-o", out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_fuse_takes_every_kind_of_rule(tmp_path):
    rows = [{"ts": T, "s": s, "v": v} for s, v in (("t", 20), ("h", 50), ("co2", 900))]
    rules = [
        "--normalize",
        "t=-10:30",
        "h=z:40:20",
        "--normalize=co2=bands:800,1200:5,3,1",
    ]
    rules += ["--weight", "t=2", "h=1", "--weight=co2=1"]
    columns = ["--sensor", "s", "--value", "v", "--time", "ts", "--window", "1m"]
    done = cli(
        "fuse",
        write_jsonl(tmp_path / "in.jsonl", rows),
        *columns,
        "--order",
        "normalize-merge-reduce",
        *rules,
    )
    assert [(each["value"], each["sensors"]) for each in parse(done.stdout)] == [
        ((2 * 0.75 + 0.5 + 3) / 4, 3)
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["reduce", "nowhere.jsonl", *WINDOW], "no file nowhere.jsonl"),
        (
            ["reduce", "IN", *WINDOW, "--key", "room"],
            "no column 'room'; its columns are 'k', 'ts', 'v'",
        ),
        (["reduce", "IN", *WINDOW, "--agg", "max:w"], "no column 'w'"),
        (["reduce", "IN", *WINDOW, "--agg", "mode:v"], "no aggregate"),
        (["reduce", "IN", *WINDOW, "-o", "IN"], "is an input"),
        (["join", "IN", "IN", "--key", "k"], "NAME=IN"),
        (["join", "a.jsonl", "b.jsonl", "--key", "c=k"], "no input is named c"),
        (["run", "nowhere.py"], "no file nowhere.py"),
        (["run", ROOT / "examples" / "comfort.py"], "say where the input temperature is"),
    ],
)
def test_a_wrong_call_gets_one_line_and_leaves_no_file(readings, tmp_path, arguments, message):
    arguments = [readings if each == "IN" else each for each in arguments]
    out = [] if "-o" in arguments or arguments[0] == "run" else ["-o", "out.jsonl"]
    lines = cli(*arguments, *out, status=2, cwd=tmp_path).stderr.splitlines()
    assert [message in line for line in lines if not line.startswith("Compiling")] == [True]
    assert list(tmp_path.iterdir()) == [readings]


def test_a_mistake_in_a_job_file_is_told_with_its_line(tmp_path):
    (tmp_path / "job.py").write_text(
        'import streamjoin as sj\n\nsj.source("in", time="ts").reduce("soon", n=sj.count())\n'
    )
    assert (
        "job.py, line 3: window: 'soon' is not a duration"
        in cli("run", tmp_path / "job.py", status=2).stderr
    )


def test_an_interrupted_run_leaves_no_output(readings, tmp_path):
    (tmp_path / "job.py").write_text(
        "import pathlib, time, streamjoin as sj\n"
        "def slow(row):\n    pathlib.Path('began').touch()\n    time.sleep(0.5)\n    return row\n"
        "job = sj.Job('j', {'out': sj.source('in').map_rows(slow)})\n"
    )
    readings.write_text(readings.read_text() + " " * 10_000_000 + "\n{}\n" * 2)
    running = spawn(
        "run",
        "job.py",
        "--input=in=in.jsonl",
        "--output=out=out.jsonl",
        cwd=tmp_path,
        stderr=subprocess.PIPE,
    )
    wait_until((tmp_path / "began").exists)
    running.send_signal(signal.SIGINT)
    assert "stopped before the end" in running.communicate()[1]
    assert running.returncode == 1
    assert not list(tmp_path.glob("*out*"))


def test_a_terminal_shows_progress(readings, tmp_path):
    ours, theirs = pty.openpty()
    running = spawn(
        "reduce",
        readings,
        *WINDOW,
        "-o",
        tmp_path / "out.csv",
        stderr=theirs,
        env={"TERM": "xterm"},
    )
    assert running.wait(60) == 0
    assert "━" in os.read(ours, 100_000).decode(errors="replace")
    os.close(ours)
    os.close(theirs)


def test_explain_gives_the_algorithm_the_state_and_what_cannot_be_split():
    joined = ["a.jsonl", "b.jsonl", "--time", "ts", "--within", "40s", "--band", "v=1"]
    told = cli("explain", "--rate", 5_000, "join", *joined, "--parallelism", 4).stdout
    # Two inputs of 5,000 rows a second, held for the window and a minute of lateness.
    assert all(each in told for each in ("sort-merge, because", "state: about 170 MB", "one task"))
    told = cli("explain", ROOT / "examples" / "comfort.py").stdout
    assert "symmetric-hash" in told and "window 1m, slide 10s" in told
    assert "for ever" in cli("explain", "reduce", "in.csv", *WINDOW, "--window", "9rows").stdout


def test_the_demo_shows_results_and_ends_by_itself():
    done = cli("demo")
    assert "room-6" in done.stdout and ", 0 rejected" in done.stderr


def test_times_from_a_column_without_a_zone_are_written_with_an_offset(tmp_path):
    pl.select(ts=pl.datetime(2026, 1, 1, 8), v=1).write_parquet(tmp_path / "in.parquet")
    (result,) = parse(
        cli("reduce", tmp_path / "in.parquet", *WINDOW, "--timezone", "Europe/Berlin").stdout
    )
    assert result["window_start"] == "2026-01-01T08:00:00+01:00"
