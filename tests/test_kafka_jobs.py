"""The command line on a real broker, as users run it."""

import json
import signal
import subprocess
import time

import confluent_kafka
import duckdb
import polars as pl
import pytest

import streamjoin as sj
from tests.driver import assert_same
from tests.support import (
    ROOT,
    T,
    admin,
    cli,
    consume,
    create_topic,
    messages,
    parse,
    produce,
    producer,
    spawn,
    wait_until,
    write_jsonl,
)
from tools.processes import free_port

COUNT = ["--key", "k", "--time", "ts", "--window", "1m", "--agg", "count"]


def row(seconds, key="k"):
    return {"k": key, "ts": T + seconds * 1_000}


@pytest.fixture
def topics(broker, unique):
    """An input of one partition, and the output that its job is named after."""
    return create_topic(broker, f"{unique}.in"), f"kafka://{broker.address}/{unique}"


@pytest.fixture
def workers():
    started = []

    def start(*arguments):
        started.append(spawn(*arguments, stderr=subprocess.PIPE))
        return started[-1]

    yield start
    for each in started:
        each.kill()
        each.communicate()


def counts(broker, topic):
    return sorted(
        ((each["window_start"] - T) // 1_000, each["count"]) for each in consume(broker, topic)
    )


def test_the_main_job_gives_the_same_on_kafka_in_memory_and_on_files(broker, unique, tmp_path):
    places = {
        name: f"kafka://{broker.address}/{unique}.{name}" for name in ("temperature", "humidity")
    }
    settings = [
        "--rows",
        3_000,
        "--rooms",
        7,
        "--disorder",
        "5s",
        "--dropouts",
        0.1,
        "--duplicates",
        0.05,
    ]
    oracle = duckdb.connect()
    for (name, place), layout in zip(
        places.items(), (["range", 3], ["round-robin", 5]), strict=True
    ):
        cli(
            "simulate",
            name,
            *settings,
            "--placement",
            layout[0],
            "--partitions",
            layout[1],
            "-o",
            place,
        )
        oracle.register(name, pl.DataFrame(consume(broker, f"{unique}.{name}")))
    expected = (
        oracle.sql("""
        select room, (greatest(t.ts, h.ts) // 10000 - back) * 10000 as window_start,
            window_start + 60000 as window_end, avg(t.value) as warmth, max(h.value) as damp
        from temperature t join humidity h using (room), range(6) r(back)
        where abs(t.ts - h.ts) <= 2000 group by 1, 2""")
        .pl()
        .to_dicts()
    )
    job = ROOT / "examples" / "comfort.py"
    inputs = [f"--input={name}={place}" for name, place in places.items()]
    for parallelism in (1, 3):
        out = f"{unique}.{parallelism}"
        bound = [*inputs, f"--output=comfort=kafka://{broker.address}/{out}", "--name", out]
        cli("run", job, *bound, "--until-end", "--parallelism", parallelism)
        assert_same(consume(broker, out), expected)

    files = [
        f"--input={n}={write_jsonl(tmp_path / f'{n}.jsonl', oracle.table(n).pl().to_dicts())}"
        for n in places
    ]
    assert_same(parse(cli("run", job, *files).stdout), expected)


async def test_the_main_jobs_test_is_short():
    from examples.comfort import job

    async with sj.in_memory(job) as topics:
        await topics.send("temperature", [{"room": "lab", "ts": T, "value": 21.0}])
        await topics.send("humidity", [{"room": "lab", "ts": T + 500, "value": 40.0}])
        await topics.advance("5m")
        assert [(each["warmth"], each["damp"]) for each in topics.rows("comfort")] == [(21, 40)] * 6


def test_inputs_placed_in_different_ways_still_match_and_results_are_placed_as_java_would(
    broker, unique, workers
):
    urls = [create_topic(broker, f"{unique}.{name}", n) for name, n in (("a", 3), ("b", 5))]
    for name, partitioner in ("a", "consistent"), ("b", "murmur2"):
        client = producer(broker, partitioner=partitioner)
        for n in range(300):
            client.produce(f"{unique}.{name}", json.dumps(row(0, f"k{n}")), f"k{n}")
        client.flush()
    out = f"kafka://{broker.address}/{unique}"
    cli(
        "join",
        *urls,
        "--key",
        "k",
        "--time",
        "ts",
        "--within",
        "1s",
        "-o",
        out,
        "--until-end",
        "--workers",
        2,
        "--parallelism",
        4,
    )

    def places(topic):
        return sorted((each.key(), each.partition()) for each in messages(broker, topic))

    assert places(unique) == places(f"{unique}.b")


def test_a_live_job_closes_its_last_window_past_an_empty_partition_and_bad_messages(
    broker, unique, workers
):
    source, out = create_topic(broker, f"{unique}.in", 4), f"kafka://{broker.address}/{unique}"
    future = {"k": "k", "ts": round(time.time() + 86_400) * 1_000}
    produce(broker, f"{unique}.in", [row(59), b"not json", None, future, row(59)], partition=1)
    timing = "--idle", "1s", "--lateness", "1s", "--correct-for", "0"
    worker = workers("reduce", source, *COUNT, "-o", out, *timing)
    assert wait_until(lambda: counts(broker, unique)) == [(0, 2)]
    produce(broker, f"{unique}.in", [row(1)], partition=2)
    wait_until(lambda: len(consume(broker, f"{unique}.rejects")) == 3)
    assert sorted(each["reason"] for each in consume(broker, f"{unique}.rejects")) == [
        "future",
        "late",
        "not JSON",
    ]

    client = admin(broker)
    client.create_partitions([confluent_kafka.admin.NewPartitions(f"{unique}.in", 5)])
    wait_until(
        lambda: len(admin(broker).list_topics(timeout=9).topics[f"{unique}.in"].partitions) == 5
    )
    produce(broker, f"{unique}.in", [row(119)], partition=4)
    wait_until(lambda: counts(broker, unique) == [(0, 2), (60, 1)])

    (task,) = parse(cli("status", out, "--json").stdout)
    assert (task["lag"], task["totals"]["rejects"]["late"]) == (0, 1)
    assert task["owner"].endswith(f"-{worker.pid}")
    assert task["owner"] in cli("status", unique, "--brokers", broker.address).stdout
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(30) == 0
    assert "6 rows in, 2 out, 1 tombstones skipped, 3 rejected" in worker.stderr.read()
    lag_tool = confluent_kafka.Consumer({"bootstrap.servers": broker.address, "group.id": unique})
    assert lag_tool.committed([confluent_kafka.TopicPartition(f"{unique}.in", 1)])[0].offset == 5
    lag_tool.close()


def test_a_standby_takes_over_from_a_killed_worker_with_its_open_windows(
    broker, unique, topics, workers
):
    command = ["reduce", topics[0], *COUNT, "-o", topics[1]]
    produce(broker, f"{unique}.in", [row(0), row(70), row(125)])
    first = workers(*command)
    wait_until(lambda: counts(broker, unique))
    standby = workers(*command)
    next(line for line in standby.stderr if "standing by" in line)
    first.kill()
    produce(broker, f"{unique}.in", [row(71), row(300)])
    wait_until(lambda: len(counts(broker, unique)) >= 3)
    assert counts(broker, unique) == [(0, 1), (60, 2), (120, 1)]


@pytest.mark.parametrize("guarantee", ["exactly-once", "at-least-once"])
def test_catching_up_finishing_refusing_and_resetting(broker, unique, topics, guarantee):
    command = ["reduce", topics[0], *COUNT, "-o", topics[1], "--guarantee", guarantee]
    client = producer(broker, transactional_id=unique)
    client.init_transactions()
    for rows, end in (
        ([row(0), row(130)], client.commit_transaction),
        ([row(131)], client.abort_transaction),
    ):
        client.begin_transaction()
        for each in rows:
            client.produce(f"{unique}.in", json.dumps(each))
        client.flush()
        end()
    wait_until(lambda: len(messages(broker, f"{unique}.in")) == 2)
    cli(*command, "--catch-up")
    assert counts(broker, unique) == [(0, 1)]
    assert "is now" in cli(*command, "--catch-up", "--window", "2m", status=2).stderr
    cli(*command, "--until-end")
    cli(*command, "--until-end")
    assert counts(broker, unique) == [(0, 1), (120, 1)]

    produce(broker, f"{unique}.in", [row(500)])
    assert "reset" in cli(*command, "--until-end", status=2).stderr
    cli("reset", topics[1], input="n\n", status=1)
    cli("reset", topics[1], input="y\n")
    cli(*command, "--until-end")
    assert counts(broker, unique) == [(0, 1), (0, 1), (120, 1), (120, 1), (480, 1)]


def test_a_new_job_can_start_at_a_time_or_at_the_end(broker, unique, topics):
    for seconds in (0, 600):
        produce(
            broker,
            f"{unique}.in",
            [row(seconds)],
            timestamp=int(time.time() * 1_000) - 3_600_000 + seconds * 1_000,
        )
    command = ["reduce", topics[0], *COUNT, "--until-end", "--from"]
    assert [
        each["window_start"] for each in parse(cli(*command, int(time.time()) - 3_300).stdout)
    ] == [T + 600_000]
    assert cli(*command, "latest").stdout == ""
    assert (
        set(admin(broker).list_topics(timeout=9).topics) & {unique, f"{unique}.state", "job.state"}
        == set()
    )


def test_a_result_too_large_for_the_topic_is_a_reject(broker, unique, tmp_path):
    out = create_topic(broker, unique, max_message_bytes=5_000)
    left = write_jsonl(
        tmp_path / "a.jsonl",
        [{"k": n, "text": "x" * (9_000 if n == 3 else 900)} for n in range(40)],
    )
    cli(
        "join",
        left,
        write_jsonl(tmp_path / "b.jsonl", [{"k": n} for n in range(40)]),
        "--key",
        "k",
        "-o",
        out,
    )
    assert sorted(each["k"] for each in consume(broker, unique)) == [n for n in range(40) if n != 3]
    (reject,) = consume(broker, f"{unique}.rejects")
    assert reject["reason"].startswith("too large") and json.loads(reject["raw"])["k"] == 3


def test_a_recording_is_replayed_in_time_order(broker, unique, tmp_path):
    recording = write_jsonl(
        tmp_path / "day.jsonl",
        [row(seconds) | {"n": n} for n, seconds in enumerate([50, 0, 20, 0])],
    )
    cli(
        "replay",
        recording,
        "--time",
        "ts",
        "--key",
        "k",
        "--speed",
        10,
        "-o",
        f"kafka://{broker.address}/{unique}",
    )
    played = messages(broker, unique)
    assert [(each.key(), json.loads(each.value())["n"]) for each in played] == [
        (b"k", n) for n in (1, 3, 2, 0)
    ]
    # They are due five seconds apart, but a busy machine may send the first late.
    assert played[-1].timestamp()[1] - played[0].timestamp()[1] >= 1_000


def test_wrong_calls_get_one_line(broker, unique, topics):
    def refused(status, source, *more):
        (line,) = [
            each
            for each in cli("reduce", source, *COUNT, *more, status=status).stderr.splitlines()
            if "Error" in each
        ]
        return line

    assert "no Kafka broker answers" in refused(1, f"kafka://127.0.0.1:{free_port()}/in")
    assert "no topic" in refused(2, topics[1])
    assert unique not in admin(broker).list_topics(timeout=9).topics
    assert "live topic" in refused(2, topics[0], "-o", "out.jsonl")
    assert "is an input" in refused(2, topics[0], "-o", topics[0])
    produce(broker, f"{unique}.in", [{"room": "lab", "ts": T}] * 1_000)
    assert "no column 'k'; its columns are 'room', 'ts'" in refused(2, topics[0], "-o", topics[1])
    cli("reduce", topics[0], *COUNT[2:], "--key", "room", "-o", topics[1], "--until-end")
    assert counts(broker, unique) == [(0, 1_000)]
