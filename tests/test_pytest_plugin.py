import subprocess
import sys

from tests.support import ENV

USERS_TESTS = """
import sys

def test_nothing_heavy_is_loaded():
    assert "streamjoin.api.pytest_plugin" in sys.modules
    assert not {"polars", "numba", "aiokafka"} & sys.modules.keys()

def test_a_window_survives_a_crash(streamjoin_topics):
    import streamjoin as sj

    warmth = sj.source("temperature", key="room", time="ts").reduce("1m", mean=sj.mean("value"))
    topics = streamjoin_topics(sj.Job("warmth", {"warmth": warmth}), partitions=2)
    reading = {"room": "lab", "ts": "2026-01-01T00:00:00Z", "value": 20}
    topics.send("temperature", [reading, "{"])
    topics.restart(crash=True)
    topics.send("temperature", [reading | {"value": 23}], partition=1)
    assert topics.rows("warmth") == []
    topics.advance("5m")
    assert [row["mean"] for row in topics.rows("warmth")] == [21.5]
    assert [row["raw"] for row in topics.rejects()] == ["{"]
"""


def test_the_fixture_needs_no_other_plugin(tmp_path):
    (tmp_path / "test_users.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "streamjoin.api.pytest_plugin", "-W", "error"]
    alone = ENV | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=alone, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout
