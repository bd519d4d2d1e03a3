"""Several topics as one input, and outputs whose topic a column chooses."""

import asyncio
import json
from datetime import UTC, datetime

import pytest

import streamjoin as sj
from streamjoin.runtime import control
from tests.reading import peek, run
from tests.support import T, admin, consume, create_topic, produce, producer

NOW = datetime.fromtimestamp(T / 1000 + 3600, UTC)


def test_a_pattern_resumes_when_topics_come_and_go(broker, unique):
    def send(name, partitions, *values):
        create_topic(broker, f"{unique}.{name}", partitions)
        produce(broker, f"{unique}.{name}", values, partition=partitions - 1)

    def catch_up(parallelism):
        places = {"in": f"kafka://{broker.address}/{unique}.*"}
        job.run(brokers=broker.address, inputs=places, catch_up=True, parallelism=parallelism)
        rows = consume(broker, f"{unique}.out")
        return sorted((row["_topic"].partition(".")[2], row["v"]) for row in rows)

    # Its own output, rejects and state all match the pattern.
    job = sj.Job(unique, {f"{unique}.out": sj.source("in").select("_topic", "v")})
    send("m", 2, {"v": 1}, b"{")
    send("pump.state", 1, {"v": 2})
    send("other.retractions", 1, {"v": 99})
    assert catch_up(1) == [("m", 1), ("pump.state", 2)]
    [reject] = consume(broker, f"{unique}.out.rejects")
    assert reject["position"] == {"topic": f"{unique}.m", "partition": 1, "offset": 1}

    send("a", 3, {"v": 3})
    produce(broker, f"{unique}.m", [{"v": 4}], partition=0)
    assert [task["lag"] for task in asyncio.run(control.status(broker.address, unique))] == [1]
    client = admin(broker)
    client.delete_topics([f"{unique}.pump.state"])[f"{unique}.pump.state"].result()
    assert catch_up(2) == [("a", 3), ("m", 1), ("m", 4), ("pump.state", 2)]
    with pytest.raises(sj.JobError, match=r"no topic at .* matches"):
        sj.Job("j", {"o": sj.source("in")}).run(
            inputs={"in": f"kafka://{broker.address}/no{unique}-*"}
        )


def test_headers_choose_the_topic_on_a_broker(broker, unique):
    given, sender = create_topic(broker, unique), producer(broker)
    for v, site in enumerate(["north", "south", "north", "no such", None]):
        sender.produce(unique, b'{"v": %d}' % v, headers={"trace": "x" * 200, "site": site})
    sender.flush()
    job = sj.Job(unique, {"out": sj.source("in").select("v", site="_headers.site")})
    counts = job.run(inputs={"in": given}, outputs={"out": given + "-{site}"}, until_end=True)
    assert [row["v"] for row in consume(broker, f"{unique}-north")] == [0, 2]
    assert consume(broker, f"{unique}-south") == [{"v": 1, "site": "south"}]
    assert [each["reason"][:8] for each in consume(broker, f"{unique}-site.rejects")] == [
        "no topic"
    ] * 2
    assert counts.rows_out.total() == 3
    options = ["--key", "_headers.site", "--time", "_timestamp", "--window", "1d", "--until-end"]
    run("reduce", given, *options, "--agg", "sum:v", "-o", given + "-sums.{_headers.site}")
    assert sum(row["v_sum"] for row in consume(broker, f"{unique}-sums.north")) == 2


async def test_a_topic_that_appears_is_read_and_corrections_follow_their_rows():
    counts = sj.source("in", key="_topic", time="ts").reduce("1m", n=sj.count())
    options = {
        "inputs": {"in": "kafka://memory/plant-*"},
        "outputs": {"out": "kafka://memory/plant-sums.{_topic}"},
        "partitions": {"plant-b": 1},
    }
    async with sj.in_memory(
        sj.Job("j", {"out": counts}, lateness="0s"), now=NOW, **options
    ) as topics:
        await topics.send("plant-b", [{"ts": T}])
        await topics.cluster.create("plant-a", 1)
        await topics.send("plant-a", [{"ts": T}, {"ts": T + 1}, {"ts": T + 60_000}])
        await topics.send("plant-b", [{"ts": T + 60_000}])
        await topics.restart(crash=True)
        await topics.send("plant-b", [{"ts": T + 2}])
        assert [row["n"] for row in topics.rows("plant-sums.plant-a")] == [2]
        assert [row["n"] for row in topics.rows("plant-sums.plant-b")] == [1, 2]
        assert [row["n"] for row in topics.latest("plant-sums.plant-b")] == [2]


async def test_a_pattern_takes_its_topics_retractions():
    sums = sj.source("in", key="room", time="ts").reduce("1m", v=sj.sum("v"))
    job, row = sj.Job("j", {"out": sums}, lateness="0s"), {"room": "lab", "ts": T, "v": 5}
    topics = sj.in_memory(job, now=NOW, inputs={"in": "kafka://memory/p.*"}, partitions={"p.a": 1})
    await topics.cluster.create("p.a.retractions", 1)
    async with topics:
        await topics.send("p.a", [row, row | {"v": 1}, row | {"ts": T + 60_000}])
        await topics.send("p.a.retractions", [row])
        await topics.advance("5m")
        assert topics.latest("out")[0]["v"] == 1


def test_peek_shows_a_topics_latest_messages_and_leaves_nothing(broker, unique):
    given, sender = create_topic(broker, unique, 2), producer(broker)
    for i in range(3_000):
        value, key = json.dumps({"ts": T + i, "at": {"v": [i]}}), json.dumps({"id": f"d{i % 2}"})
        sender.produce(unique, value, key, i % 2, timestamp=T + i, headers={"site": "north"})
    sender.produce(unique, b"{", partition=0)
    sender.flush()
    before = set(admin(broker).list_topics(timeout=30).topics)
    shown = peek(given, "-n", 3)
    assert shown[0] == "1 could not be read: not JSON"
    assert [line.split()[0] for line in shown[4:7]] == [str(T + i) for i in (2997, 2998, 2999)]
    described = [line.split()[:2] for line in shown]
    assert all(
        each in described
        for each in (["at.v.0", "number"], ["_key.id", "text"], ["_headers.site", "text"])
    )
    assert f'sj.source("{unique}", key="_key.id", time="ts")' in shown[-2]
    assert set(admin(broker).list_topics(timeout=30).topics) == before
