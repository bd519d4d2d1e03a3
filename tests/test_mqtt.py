"""MQTT in and out, on a real mosquitto."""

import asyncio
import signal

import polars as pl
import pytest

import streamjoin as sj
from streamjoin.runtime import sampling
from streamjoin.runtime.options import Options
from tests.conftest import PASSWORD, started
from tests.connecting import eventually, passing, publish, reading, running, subscribed, summing
from tests.serving import until
from tests.support import consume, parse
from tests.test_security import certificate
from tools.processes import free_port
from tools.servers import Mosquitto


def collector(column="v"):
    found = []
    return found, sj.sink(lambda rows: found.extend(rows[column]))


@pytest.mark.parametrize("version", ["5", "3.1.1"])
async def test_wildcards_topics_and_a_session_that_outlasts_the_job(
    mosquitto, unique, tmp_path, version
):
    room = pl.col("_topic").str.split("/").list.get(1)
    job = sj.Job("j", {"out": sj.source("in", time="ts").key_by(room=room)})
    found, out = collector("room")
    source = f"mqtt://{mosquitto.address}/{unique}/+/t/#?version={version}"
    async with running(job, source, out, state=tmp_path):
        publish(mosquitto, f"{unique}/lab/t/1", [reading(0), b"{spoilt", b"", reading(1)])
        publish(mosquitto, f"{unique}/lab/h/1", [reading(2)])
        await eventually(lambda: found, ["lab", "lab"])
    publish(mosquitto, f"{unique}/häll/t", [reading(3)])
    await job.serve(inputs={"in": source}, outputs={"out": out}, state=tmp_path, catch_up=True)
    assert found == ["lab", "lab", "häll"]
    assert [row["raw"] for row in parse((tmp_path / "j.rejects.jsonl").read_text())] == ["{spoilt"]


async def test_a_burst_far_beyond_the_brokers_default_queue_arrives_whole(
    mosquitto, unique, tmp_path
):
    found, out = collector()
    rows = [reading(n / 1_000, n) for n in range(5_000)] + [reading(6, 5_000) | {"x": "x" * 10**6}]
    async with running(passing(), f"mqtt://{mosquitto.address}/{unique}", out, state=tmp_path):
        # The event loop stands still meanwhile, so nothing is acknowledged.
        publish(mosquitto, unique, rows)
        await eventually(lambda: len(found), len(rows))
    assert found == list(range(len(rows)))


async def test_a_session_that_is_taken_over_gives_only_the_new_filter(mosquitto, unique, tmp_path):
    found, out = collector()

    async def catch_up(topics, state):
        source = f"mqtt://{mosquitto.address}/{unique}/{topics}?client_id={unique}"
        places = {"inputs": {"in": source}, "outputs": {"out": out}}
        await passing().serve(**places, state=tmp_path / state, catch_up=True)

    publish(mosquitto, f"{unique}/a.b/1", [reading(0, 9)], retain=True)
    await catch_up("other/#", "old")
    await catch_up("a.b/+/#", "new")
    for v, topic in enumerate(["other/1", "a.b/1", "a.b/1/2/3", "other"]):
        publish(mosquitto, f"{unique}/{topic}", [reading(v, v)])
    await catch_up("a.b/+/#", "new")
    assert found == [9, 1, 2]


async def test_jobs_with_a_shared_subscription_share_its_messages(mosquitto, unique, tmp_path):
    source = f"mqtt://{mosquitto.address}/$share/both/{unique}"
    (first, one), (second, other) = collector(), collector()
    async with (
        running(passing(), source, one, state=tmp_path / "1"),
        running(passing(), source, other, state=tmp_path / "2"),
    ):
        publish(mosquitto, unique, [reading(n, n) for n in range(20)])
        await eventually(lambda: sorted(first + second), list(range(20)))
    assert first and second


async def test_results_go_to_their_topics_and_a_retraction_is_marked(mosquitto, unique, tmp_path):
    place = f"mqtt://{mosquitto.address}/{unique}"
    with subscribed(mosquitto, f"{unique}/sums/#") as found:
        async with running(summing(), f"{place}/in", place + "/sums/{k}", state=tmp_path):
            rows = [reading(minute, k=k) for minute in (0, 1) for k in ("a", "b/#")]
            publish(mosquitto, f"{unique}/in", rows)
            await eventually(lambda: len(found), 1)
            publish(mosquitto, f"{unique}/in", [reading(0.5, 2)])
            await eventually(lambda: len(found), 3)
    topics, (first, retraction, second) = zip(*found, strict=True)
    assert set(topics) == {f"{unique}/sums/a"}
    assert (retraction, second) == (first | {"_retracted": True}, first | {"n": 2, "total": 3})
    [reject] = parse((tmp_path / "j.rejects.jsonl").read_text())
    assert reject["reason"].startswith("no MQTT topic") and "b/#" in reject["raw"]


@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_a_file_is_published_in_order_and_its_last_row_retained(mosquitto, unique, version):
    rows = [reading(n, "x" * n) for n in range(300)]
    out = f"mqtt://{mosquitto.address}/{unique}?retain=true&version={version}"
    with subscribed(mosquitto, unique) as found:
        passing().run(inputs={"in": rows}, outputs={"out": out})
        asyncio.run(eventually(lambda: [row for _, row in found], rows))
    with subscribed(mosquitto, unique) as found:
        asyncio.run(eventually(lambda: found, [(unique, rows[-1])]))


async def test_mqtt_goes_to_kafka_with_its_inbox_there(mosquitto, broker, unique):
    job = sj.Job(unique, passing().outputs)
    places = f"mqtt://{mosquitto.address}/{unique}", f"kafka://{broker.address}/{unique}"
    for rows in [reading(0)], [reading(0), reading(1)]:
        async with running(job, *places):
            publish(mosquitto, unique, rows[-1:])
            await eventually(lambda: consume(broker, unique), rows)


@pytest.fixture(scope="module")
def secured():
    lines = ["cafile authority.crt", "certfile broker.crt", "keyfile broker.key"]
    lines += ["require_certificate true", "acl_file acl"]

    class Secured(Mosquitto):
        def _prepare(self):
            authority = certificate(self.folder, "authority")
            for name in "broker", "client":
                certificate(self.folder, name, authority)
            (self.folder / "acl").write_text("user job\ntopic readwrite open/#\n")
            super()._prepare()

    yield from started(Secured(lines=lines, users={"job": PASSWORD}))


def secure(server, topic):
    keys = f"cafile={server.folder}/authority.crt&certfile={server.folder}/client.pem"
    return f"mqtts://job:{PASSWORD}@{server.address}/{topic}?{keys}"


async def test_tls_with_a_certificate_and_a_password_both_ways(secured, tmp_path, monkeypatch):
    found, out = collector()
    rows = [reading(n, n) | {"x": "x" * 1_000} for n in range(500)]
    async with running(passing(), secure(secured, "open/a"), out, state=tmp_path):
        monkeypatch.setenv("STREAMJOIN_MQTT_PASSWORD", PASSWORD)
        place = secure(secured, "open/a").replace(f":{PASSWORD}", "")
        await passing().serve(inputs={"in": rows}, outputs={"out": place})
        await eventually(lambda: found, list(range(500)))
    with pytest.raises(sj.RunError, match="does not allow it"):
        await passing().serve(inputs={"in": rows}, outputs={"out": secure(secured, "shut")})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ((PASSWORD, "not-it"), "Not authorized"),
        (("authority.crt", "client.crt"), "cafile="),
        (("client.pem", "absent.pem"), "cannot load the certificates"),
        (("mqtts", "mqtt"), "is not encrypted"),
        (("open/a", "open/#/a"), "# the whole of the last"),
        (("cafile", "qos"), "no option 'qos'"),
    ],
)
async def test_a_wrong_address_says_what_is_wrong(secured, tmp_path, change, message):
    source = secure(secured, "open/a").replace(*change)
    with pytest.raises(sj.JobError, match=message) as raised:
        async with running(passing(), source, collector()[1], state=tmp_path):
            pass
    assert PASSWORD not in str(raised.value) and "not-it" not in str(raised.value)


async def test_the_job_waits_for_a_broker_and_says_when_that_forgot_it(tmp_path, caplog):
    server, (found, out) = Mosquitto(free_port()), collector()
    source, options = f"mqtt://{server.address}/t", {"state": tmp_path, "stuck_after": "100ms"}
    async with running(passing(), source, out, **options) as run:
        assert "Connection refused" in await until(lambda: run.problem and str(run.problem))
        for _ in started(server):
            publish(server, "t", [reading(0, 1)], retain=True)
            await eventually(lambda: found, [1])
            server.stop(signal.SIGTERM)
            server.start()
            await until(lambda: "has no session of this job's" in caplog.text)
            publish(server, "t", [reading(1, 2)])
            await eventually(lambda: found, [1, 2])


def test_without_a_store_it_asks_for_one():
    with pytest.raises(sj.JobError, match="give --state DIR"):
        passing().run(inputs={"in": "mqtt://127.0.0.1:1/t"}, outputs={"out": collector()[1]})


async def test_peek_listens_and_takes_nothing_from_a_job(mosquitto, unique, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_SECONDS_TO_LISTEN", 1)
    source = f"mqtt://{mosquitto.address}/$share/g/{unique}/+?client_id={unique}"
    (found, out), job = collector(), passing()
    places = {"inputs": {"in": source}, "outputs": {"out": out}}
    await job.serve(**places, state=tmp_path, catch_up=True)
    looking = asyncio.create_task(sampling.sample(job.plan, Options(inputs={"in": source}), 10))
    sent = 0
    while not looking.done():
        await asyncio.to_thread(publish, mosquitto, f"{unique}/a", [reading(0, sent)])
        sent += 1
        await asyncio.sleep(0.05)
    assert set(looking.result().rows["_topic"]) == {f"{unique}/a"}
    await job.serve(**places, state=tmp_path, catch_up=True)
    assert found == list(range(sent))
