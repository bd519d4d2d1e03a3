"""A real Faust worker that hosts a job, on the real broker."""

import json
import subprocess
import sys

import faust
import pytest

import streamjoin as sj
import streamjoin.faust as sjf
from tests.serving import ended
from tests.support import ENV, ROOT, T, consume, create_topic, produce, producer, wait_until

ROOMS = ["lab", "hall", "attic", "cellar", "porch", "shed"]


@pytest.fixture
def faust_worker(broker, unique, tmp_path):
    for name in ("fahrenheit", "comfort", "seen"):
        create_topic(broker, f"{unique}-{name}", 2)
    create_topic(broker, f"{unique}-humidity")
    log = tmp_path / "faust.log"

    def start(**variables):
        variables = {"NAME": unique, "BROKERS": broker.address} | variables
        command = [
            sys.executable,
            ROOT / "tests/faust_app.py",
            "worker",
            "--without-web",
            "-l",
            "info",
        ]
        with log.open("w") as out:
            return ended(
                subprocess.Popen(command, cwd=tmp_path, env=ENV | variables, stdout=out, stderr=out)
            )

    start.log = log
    yield start
    print(log.read_text()[-5000:])


def feed(broker, unique, seconds):
    """Each room warms by a degree Celsius a second."""
    rows = [{"room": room, "ts": T + s * 1000, "value": s} for s in seconds for room in ROOMS]
    produce(broker, f"{unique}-humidity", rows)
    in_fahrenheit = [row | {"value": row["value"] * 1.8 + 32} for row in rows]
    produce(broker, f"{unique}-fahrenheit", in_fahrenheit, key="room")


@pytest.mark.parametrize("guarantee", ["at_least_once", "exactly_once"])
def test_agents_feed_a_job_and_see_committed_results_through_a_restart(
    broker, unique, faust_worker, guarantee
):
    def seen(count):
        return len(rows := consume(broker, f"{unique}-seen")) >= count and sorted(rows)

    # What a worker that died in a transaction leaves behind.
    dead = producer(broker, transactional_id=f"{unique}-dead")
    dead.init_transactions()
    dead.begin_transaction()
    ghost = {"room": "ghost", "window_start": T, "pairs": 1, "warmth": 0.0}
    dead.produce(f"{unique}-comfort", json.dumps(ghost))
    dead.flush()
    dead.abort_transaction()

    with faust_worker(GUARANTEE=guarantee) as worker:
        feed(broker, unique, range(0, 90, 10))
        assert wait_until(lambda: seen(6), 90) == [[room, T, 6, 25] for room in sorted(ROOMS)]
        worker.terminate()
        assert worker.wait(60) == 0
    assert "108 rows in, 6 out, 0 rejected" in faust_worker.log.read_text()
    # What aiokafka has to say of the job's own clients stays out of the app's log.
    assert f"{unique}.state" not in faust_worker.log.read_text()
    with faust_worker(GUARANTEE=guarantee):
        feed(broker, unique, range(90, 140, 10))
        minutes = [[T, 6, 25], [T + 60_000, 6, 85]]
        expected = [[room, *minute] for room in sorted(ROOMS) for minute in minutes]
        assert wait_until(lambda: seen(12), 90) == expected
    assert len(consume(broker, f"{unique}-comfort")) == 12


def test_a_job_that_fails_stops_the_worker(broker, unique, faust_worker):
    produce(broker, f"{unique}-humidity", [{"room": "lab", "ts": T, "value": 1}] * 1_001)
    with faust_worker(GUARANTEE="at_least_once", TIME="stamp") as worker:
        assert worker.wait(90) != 0
    assert "has no column 'stamp'" in faust_worker.log.read_text()


async def test_only_topics_join_a_job_to_agents():
    app = faust.App("channels", web_enabled=False)
    for wrong in (app.channel(), app.topic("a", "b"), app.topic(pattern="a.*")):
        with pytest.raises(sj.JobError, match=r"app\.topic"):
            sjf.source(wrong)
