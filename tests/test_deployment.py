"""docker-compose.yml's own commands, environment and health check, run without Docker.

Only addresses change: each becomes a free port on loopback.
"""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack

import pytest
import yaml

from tests.conftest import PASSWORD, started
from tests.connecting import sql
from tests.serving import ended, get
from tests.support import COMMAND, ENV, ROOT, consume, wait_until
from tools.broker import POM, LightBroker
from tools.processes import free_port

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def on_loopback(text, ports):
    pattern = rf"(?:kafka|mosquitto|postgres|0\.0\.0\.0|127\.0\.0\.1)?:({'|'.join(ports)})\b"
    return re.sub(pattern, lambda found: f"127.0.0.1:{ports[found[1]]}", str(text))


@pytest.fixture
def kafka(tmp_path):
    ports = {port: free_port() for port in ("9092", "19092", "19093")}
    # As the image turns its variables into the broker's settings.
    settings = {
        name.removeprefix("KAFKA_").lower().replace("_", "."): on_loopback(value, ports)
        for name, value in SERVICES["kafka"]["environment"].items()
    }
    for broker in started(LightBroker(ports["9092"], settings | {"log.dirs": tmp_path / "kafka"})):
        yield broker, ports


def test_ports_stay_on_loopback_and_the_image_is_the_tested_kafka():
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)
    assert f"<version>{SERVICES['kafka']['image'].split(':')[1]}</version>" in POM.read_text()
    assert re.search(r"^USER [1-9]", (ROOT / "Dockerfile").read_text(), re.MULTILINE)


def test_the_services_make_results_and_an_outage_fails_the_health_check(kafka):
    broker, ports = kafka
    pages = {name: {"8080": free_port()} for name in ("worker-1", "worker-2")}

    def start(name, *more):
        words = shlex.split(on_loopback(SERVICES[name]["command"], ports | pages.get(name, {})))
        environment = ENV | SERVICES[name]["environment"]
        return ended(subprocess.Popen([*COMMAND, *words, *more], cwd=ROOT, env=environment))

    def healthy(name):
        _, _, *check = (on_loopback(w, pages[name]) for w in SERVICES[name]["healthcheck"]["test"])
        return not subprocess.run([sys.executable, *check], capture_output=True).returncode

    def said(name):
        return get(f"http://127.0.0.1:{pages[name]['8080']}/healthz")[1]

    assert not healthy("worker-1")
    consume(broker, "comfort")  # Returns once the broker serves, as its own health check would.
    with start("topics") as topics:
        assert topics.wait(60) == 0
    with ExitStack() as stack:
        stack.enter_context(start("sensors"))
        stack.enter_context(start("worker-1"))
        stack.enter_context(start("worker-2", "--stuck-after", "2s"))
        wait_until(lambda: len({row["room"] for row in consume(broker, "comfort")}) == 12, 120)
        wait_until(lambda: all(said(name) == "ok: running\n" and healthy(name) for name in pages))
        assert all(10 < row["warmth"] < 30 for row in consume(broker, "comfort"))
        broker.stop()
        wait_until(lambda: "has not answered" in said("worker-2"))
        assert not healthy("worker-2")


def test_the_mqtt_profile_fills_its_table(mosquitto, postgres, tmp_path):
    ports = {"1883": mosquitto.port, "5432": postgres.port, "8080": free_port()}
    with ExitStack() as stack:
        for service in SERVICES["mqtt-sensors"], SERVICES["mqtt-worker"]:
            words = shlex.split(on_loopback(service["command"], ports))
            environment = ENV | {
                name: re.sub(r"\$\{POSTGRES_PASSWORD.*\}", PASSWORD, value)
                for name, value in service["environment"].items()
            }
            process = subprocess.Popen([*COMMAND, *words], cwd=tmp_path, env=environment)
            stack.enter_context(ended(process))
        rooms = "SELECT DISTINCT room FROM temperature WHERE value_mean BETWEEN 10 AND 30"
        wait_until(lambda: len(sql(postgres, rooms)) == 12, 120)
