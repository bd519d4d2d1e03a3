"""A job of the page on signals, on a real broker at default settings."""

import re
import subprocess
from collections import Counter
from datetime import datetime, timedelta

from tests.support import ROOT, create_topic, messages, parse, produce, spawn, wait_until


def from_the_docs(name):
    """Its code block, up to where it is tried on a DataFrame."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "signals.md").read_text(), re.S)
    code = next(each for each in blocks if f'sj.Job("{name}"' in each).split("\n\n")[0]
    return f"import polars as pl\nimport streamjoin as sj\n{code}\n"


def standing(broker, topic):
    gone, rows = (
        Counter(each.value().decode() for each in messages(broker, name))
        for name in (f"{topic}.retractions", topic)
    )
    return parse("\n".join((rows - gone).elements()))


def test_availability_survives_a_kill_and_takes_a_late_row(broker, unique, tmp_path):
    (job := tmp_path / "job.py").write_text(from_the_docs("availability"))
    places = f"--input=machines={create_topic(broker, f'{unique}.in')}"
    command = ["run", job, places, f"--output=shifts=kafka://{broker.address}/{unique}"]

    def send(*states):
        rows = [
            {
                "machine": name,
                "ts": f"{datetime(2026, 1, 5) + timedelta(hours=at)}Z",
                "state": state,
            }
            for names, at, state in states
            for name in names
        ]
        produce(broker, f"{unique}.in", rows, key="machine")

    def shares(machine):
        rows = sorted(standing(broker, unique), key=lambda row: row["window_start"])
        return [row["share"] for row in rows if row["machine"] == machine]

    send(("abc", 6, "running"), ("a", 12, "fault"), ("bc", 23, "running"))
    workers = [spawn(*command, "--name", unique, stderr=subprocess.DEVNULL)]
    try:
        wait_until(lambda: shares("a") == [0.75], 180)
        workers[0].kill()
        send(("a", 26, "running"), ("bc", 31, "running"))
        workers.append(spawn(*command, "--name", unique, stderr=subprocess.DEVNULL))
        wait_until(lambda: shares("a") == [0.75, 0, 0.5], 180)
        send(("a", 20, "running"))
        wait_until(lambda: shares("a") == [0.75, 0.25, 1], 180)
    finally:
        for each in workers:
            each.kill()
            each.wait()
    assert shares("b") == [1, 1, 1]
