"""What all destinations share; `--state`; `sj.sink`; series of files; and `--follow`."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from functools import partial

import polars as pl
import pytest
from click.testing import CliRunner

import streamjoin as sj
from streamjoin.cli import command
from streamjoin.runtime import control
from tests.conftest import PASSWORD, started
from tests.connecting import (
    MINUTE,
    at,
    eventually,
    passing,
    publish,
    reading,
    running,
    sql,
    summing,
    table,
)
from tests.serving import ended, get, metric, until
from tests.support import T, admin, create_topic, parse, produce, spawn, wait_until
from tools.processes import free_port
from tools.servers import Mosquitto, Postgres


def say(*words):
    done = CliRunner().invoke(command, list(map(str, words)), catch_exceptions=False)
    return done.output


@pytest.mark.parametrize("home", ["kafka", "folder"])
async def test_a_function_that_fails_and_a_restart_lose_no_row(broker, unique, tmp_path, home):
    topic, found, calls = create_topic(broker, unique), [], []
    job = sj.Job(unique, passing().outputs)
    options = {"state": tmp_path} if home == "folder" else {}

    def fails(rows):
        calls.append(len(rows))
        raise ConnectionError("no route")

    async def takes(rows):
        found.extend(rows["v"])

    produce(broker, unique, [reading(n, n) for n in range(10)])
    async with running(job, topic, sj.sink(fails), **options):
        await until(lambda: len(calls) > 2)
        [task] = await control.status(options.get("state", broker.address), unique)
        told = task["destinations"]["out"]
        assert (told["waiting"], told["trouble"]) == (10, "it raised ConnectionError: no route")
    for more in [reading(10, 10)], [reading(11, 11)]:
        produce(broker, unique, more)
        places = {"inputs": {"in": topic}, "outputs": {"out": sj.sink(takes)}}
        await job.serve(**places, catch_up=True, **options)
    assert found == list(range(12))
    await control.reset(options.get("state", broker.address), unique)
    await until(lambda: f"{unique}.out.outbox" not in admin(broker).list_topics().topics)
    await job.serve(**places, catch_up=True, **options)
    assert found == list(range(12)) * 2


async def test_an_output_is_not_removed_with_its_undelivered_rows(mosquitto, unique, tmp_path):
    rows, found, tried = passing().outputs["out"], [], []
    takes = sj.sink(lambda some: found.extend(some["v"]))
    options = {"inputs": {"in": f"mqtt://{mosquitto.address}/{unique}"}, "state": tmp_path}
    both, one = sj.Job("j", {"a": rows, "b": rows}), sj.Job("j", {"a": rows})
    kept = {"outputs": {"a": sj.sink(len)}, "catch_up": True, **options}

    async def strand(v):
        def fails(some):
            tried.append(v)
            raise ConnectionError

        async with both.start(outputs={"a": sj.sink(len), "b": sj.sink(fails)}, **options):
            publish(mosquitto, unique, [reading(v, v)])
            await until(lambda: v in tried)

    async def deliver():
        await both.serve(outputs={"a": sj.sink(len), "b": takes}, catch_up=True, **options)

    await strand(1)
    with pytest.raises(sj.JobError, match=r"undelivered rows for a function \(1\)"):
        await one.serve(**kept)
    assert (await control.rehearse(one.worker(**kept).context))[-2:] == [
        "dropped: undelivered rows for a function (1)",
        "That takes --accept-changes.",
    ]
    await deliver()
    await one.serve(**kept)
    await strand(2)
    await one.serve(**kept, accept_changes=True)
    await deliver()
    assert found == [1]


@pytest.mark.parametrize(
    "call",
    [
        ["status", "j", f"postgresql://me:{PASSWORD}@127.0.0.1:1/db"],
        ["reduce", "a.jsonl", "--parallelism", f"mqtt://me@plant:{PASSWORD}@127.0.0.1:1/t"],
        ["peek", f"postgresql:/me:{PASSWORD}@127.0.0.1:1/db"],
        ["peek", f"mqtt:me:{PASSWORD}@127.0.0.1:1/t"],
        ["peek", "postgresql://127.0.0.1:7654?3@127.0.0.1:1/db?table=t"],
    ],
)
def test_a_mistyped_command_shows_no_password(call):
    try:
        told = say(*call)
    except sj.JobError as error:
        told = str(error)
    assert re.search(r":\*\*\*@|%3F", told) and not re.search(f"{PASSWORD}|7654", told)


async def test_a_function_gets_retractions_marked(mosquitto, unique, tmp_path):
    found = []
    out = sj.sink(lambda rows: found.extend(rows.to_dicts()))
    async with running(summing(), f"mqtt://{mosquitto.address}/{unique}", out, state=tmp_path):
        publish(mosquitto, unique, [reading(0), reading(1)])
        await eventually(lambda: len(found), 1)
        publish(mosquitto, unique, [reading(0.5, 2)])
        await eventually(lambda: len(found), 3)
    assert found[1:] == [found[0] | {"_retracted": True}, found[0] | {"n": 2, "total": 3}]


async def test_several_tasks_and_workers_deliver_each_row_once(broker, postgres, unique):
    topic, job = create_topic(broker, unique, 2), sj.Job(unique, summing().outputs, lateness="0s")
    places = job, topic, table(postgres, unique)

    def add(minute):
        for part in 0, 1:
            rows = [reading(minute, n, f"k{n}") for n in (part, part + 2)]
            produce(broker, unique, rows, partition=part)

    def total():
        return sql(postgres, f"SELECT count(*), sum(total) FROM {unique}")

    first = job.worker(inputs={"in": topic}, outputs={"out": places[2]}, parallelism=2)
    first.context.worker = "first"
    serving = asyncio.create_task(first.run())
    add(0), add(1)
    await eventually(total, [(4, 6)])
    async with running(*places, parallelism=2):
        add(2)
        await eventually(total, [(8, 12)])
        first.stop()
        await serving
        add(0.5), add(3)
        await eventually(total, [(12, 24)])


def test_a_folder_keeps_state_beyond_memory_through_a_rescale(broker, postgres, unique, tmp_path):
    topic, state = create_topic(broker, unique), tmp_path / "state"
    run = partial(summing().run, inputs={"in": topic}, outputs={"out": table(postgres, unique)})
    for minute, tasks in (0, 1), (0.5, 2), (1, 1):
        produce(broker, unique, [reading(minute, n, f"k{n}") for n in range(5_000)])
        run(state=state, catch_up=True, parallelism=tasks, max_state=100_000)
        if not minute:
            shutil.copytree(state, tmp_path / "backup")
    found = sql(postgres, f"SELECT k, n, total FROM {unique} ORDER BY total")
    assert found == [(f"k{n}", 2, 2 * n) for n in range(5_000)]
    with pytest.raises(sj.RunError, match="has later results than the job's store"):
        run(state=tmp_path / "backup", catch_up=True)


def test_an_outage_is_told_everywhere_and_no_password_is(tmp_path):
    port, state, log = free_port(), tmp_path / "state", tmp_path / "log"
    page = f"http://127.0.0.1:{port}"

    def both(minute):
        """PostgreSQL refuses the second key."""
        return [reading(minute), reading(minute, k="\0")]

    for mqtt in started(Mosquitto(users={"job": PASSWORD})):
        for postgres in started(Postgres(password=PASSWORD)):
            call = ["reduce", f"mqtt://job:{PASSWORD}@{mqtt.address}/plant/#", "--key", "k"]
            call += ["--time", "ts", "--window", "1m", "--agg", "count", "--lateness", "0s"]
            call += ["-o", table(postgres, "counts"), "--state", state]
            watched = ["--http", port, "--stuck-after", "1s"]
            with log.open("w") as out, ended(spawn(*call, *watched, stderr=out)) as job:
                wait_until(lambda: "running" in get(f"{page}/healthz")[1])
                publish(mqtt, "plant/a", both(0) + both(1), user="job")
                wait_until(lambda p=postgres: sql(p, "SELECT * FROM counts"))
                postgres.stop()
                publish(mqtt, "plant/a", both(2), user="job")
                wait_until(lambda: "The job waits for it" in say("status", "--state", state))
                wait_until(lambda: "waiting for postgresql:" in get(f"{page}/healthz")[1])
                shown = [get(f"{page}/{path}")[1] for path in ("healthz", "metrics", "overview")]
                assert metric(shown[1], "destination_waiting_rows") == 2
                assert metric(shown[1], "destination_lag_seconds") > 0
                assert "table=counts" in shown[2] and "refused by the table" in shown[2]
                shown += [
                    say("status", "--state", state),
                    say("status", "--json", "--state", state),
                ]
                assert "s behind, with 2 waiting, and has rejected 1." in shown[3]
                shown += [say(*call, "--dry-run"), say("explain", *call)]
                with pytest.raises(sj.RunError, match="counts is running on"):
                    say("reset", "--state", state, "--yes")
                postgres.start()
                wait_until(lambda: "is up to date" in say("status", "--state", state))
                job.terminate()
                assert job.wait(60) == 0
            assert sql(postgres, "SELECT count FROM counts") == [(1,), (1,)]
    assert "Waiting for postgresql:" in log.read_text() and "is back" in log.read_text()
    stored = [path.read_bytes().decode("latin-1") for path in (log, *state.iterdir())]
    assert [text for text in shown + stored if PASSWORD in text] == []


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl.gz"])
def test_a_live_topic_goes_to_a_series_of_files_once(broker, unique, tmp_path, suffix):
    topic, job = create_topic(broker, unique), sj.Job(unique, passing().outputs)
    places = {"inputs": {"in": topic}, "outputs": {"out": f"{tmp_path}/raw/*.{suffix}"}}
    places |= {} if suffix == "parquet" else {"state": tmp_path}
    for rows in [reading(0, 0), reading(1, 1)], [], [reading(2, 2)]:
        produce(broker, unique, rows)
        job.run(**places, catch_up=True)
    read = {"parquet": pl.read_parquet, "csv": pl.read_csv, "jsonl.gz": pl.read_ndjson}[suffix]
    assert [list(read(path)["v"]) for path in sorted((tmp_path / "raw").iterdir())] == [[0, 1], [2]]


async def test_files_get_a_window_only_once_it_is_final(mosquitto, unique, tmp_path):
    def totals():
        paths = (tmp_path / "sums").glob("*.jsonl")
        return [row["total"] for path in paths for row in parse(path.read_text())]

    places = f"mqtt://{mosquitto.address}/{unique}", f"{tmp_path}/sums/*.jsonl?commit_every=10ms"
    async with running(summing(correct_for="10m"), *places, state=tmp_path) as run:
        publish(mosquitto, unique, [reading(0, 1), reading(5, 2)])
        await until(lambda: run.counts.rows_in.total() == 2)
        publish(mosquitto, unique, [reading(0.5, 4)])
        await until(lambda: run.counts.rows_in.total() == 3)
        publish(mosquitto, unique, [reading(12, 8)])
        await eventually(totals, [5])


@pytest.mark.parametrize("form", ["json", "csv"])
def test_followed_input_counts_as_it_comes_and_ends_with_the_pipe(form):
    call = ["reduce", "-", "--follow", "--key", "k", "--time", "ts", "--window", "1m"]
    call += ["--agg", "sum:v", "--lateness", "0s"]
    with ended(spawn(*call, stdin=subprocess.PIPE, stdout=subprocess.PIPE)) as job:
        watchdog = threading.Timer(120, job.kill)
        watchdog.start()

        def ask(count, *rows):
            for row in rows:
                line = json.dumps(row) if form == "json" else '"a";{ts};{v}'.format(**row)
                print(line, file=job.stdin, flush=True)
            found = (json.loads(job.stdout.readline()) for _ in range(count))
            return [(row["v_sum"], row.get("_retracted")) for row in found]

        job.stdin.write("k;ts;v\n" * (form == "csv"))
        assert ask(1, reading(0, 1), reading(1, 2)) == [(1, None)]
        assert ask(2, reading(0.5, 4)) == [(1, True), (5, None)]
        job.stdin.close()
        assert (ask(1), job.wait(60)) == ([(2, None)], 0)
        watchdog.cancel()


def test_a_followed_pipe_with_a_store_goes_on_in_the_next_run(
    postgres, unique, tmp_path, monkeypatch
):
    places = {"inputs": {"in": "-"}, "outputs": {"out": table(postgres, unique)}}
    for rows in [reading(0, 1), reading(1, 2)], [reading(1.5, 4), reading(2, 8)]:
        read, write = os.pipe()
        os.write(write, "\n".join(map(json.dumps, rows)).encode())
        os.close(write)
        with os.fdopen(read) as pipe:
            monkeypatch.setattr(sys, "stdin", pipe)
            summing().run(**places, follow=True, state=tmp_path)
    found = sql(postgres, f"SELECT window_start, total FROM {unique} ORDER BY 1")
    assert found == [(at(T), 1), (at(T + MINUTE), 6)]


@pytest.mark.parametrize(
    ("module", "extra", "place"),
    [
        ("paho", "mqtt", "mqtt://127.0.0.1:1/t"),
        ("psycopg", "postgres", "postgresql://127.0.0.1:1/db?table=t"),
        ("deltalake", "delta", "delta:t"),
    ],
)
def test_a_missing_extra_is_named_with_its_install_command(monkeypatch, module, extra, place):
    for name in list(sys.modules):
        if name.startswith((module, f"streamjoin.connectors.{extra}")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, module, None)
    for source, out in (place, "-"), ([reading(0)], place):
        with pytest.raises(sj.JobError, match=rf"pip install 'streamjoin\[{extra}\]'"):
            passing().run(inputs={"in": source}, outputs={"out": out})


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        (print, {}, "wrap it in sj.sink"),
        ("kafka://127.0.0.1:1/t", {"state": "s"}, "leave out --state"),
        ("one.csv", {"state": "s"}, "a series of files"),
        ("*/a.csv", {"state": "s"}, r"needs one \* in its file name"),
        ("-", {"follow": True}, "--follow is for a stream on standard input"),
        ("-", {"rejects": "delta:t"}, "goes to a file or a topic"),
        (f"mysql://me:{PASSWORD}@127.0.0.1:1/db", {}, "mysql:// is unknown"),
    ],
)
def test_what_cannot_work_is_refused_at_once(out, options, message):
    with pytest.raises(sj.JobError, match=message):
        passing().worker(inputs={"in": "mqtt://127.0.0.1:1/t"}, outputs={"out": out}, **options)
