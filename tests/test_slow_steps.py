"""A step may outlast a transaction, and a stop must outlast nothing."""

import os
import select
import signal
import subprocess
import sys
import time

import pytest

import streamjoin as sj
from streamjoin.connectors.base import NO_STOP
from streamjoin.connectors.kafka import writer
from streamjoin.connectors.memory import MemoryWriter
from streamjoin.runtime import agents, step_size
from streamjoin.runtime.step_size import StepSize
from tests.conftest import started
from tests.support import T, consume, create_topic, produce, wait_until, write_jsonl
from tools.broker import LightBroker


@pytest.fixture(scope="module")
def strict():
    """A broker that ends a transaction as soon as it has timed out."""
    every = "transaction.abort.timed.out.transaction.cleanup.interval.ms"
    yield from started(LightBroker(settings={every: 100}))


def slowly(seconds):
    def pause(rows):
        time.sleep(seconds)
        return rows

    return pause


def three_outputs(name, seconds):
    """Each step writes the first at once, and the others `seconds` apart."""
    first = sj.source(f"{name}in")
    second = first.map_batches(slowly(seconds))
    third = second.map_batches(slowly(seconds))
    return sj.Job(name, {f"{name}{n}": each for n, each in enumerate([first, second, third])})


@pytest.mark.parametrize("case", ["held", "too many to hold", "from a file"])
def test_a_step_that_outlasts_a_transaction_is_written_once(
    strict, unique, case, monkeypatch, caplog, tmp_path
):
    monkeypatch.setattr(writer, "TRANSACTION_SECONDS", 2)
    monkeypatch.setattr(agents, "_ROWS_AT_ONCE", 1)
    rows, inputs = [{"v": "x" * 100}], {}
    if case != "held":
        monkeypatch.setattr(step_size, "_HELD_BYTES", 90)
    if case == "from a file":
        inputs = {f"{unique}in": write_jsonl(tmp_path / "in.jsonl", rows)}
    else:
        create_topic(strict, f"{unique}in")
        produce(strict, f"{unique}in", rows)
    three_outputs(unique, 1.4).run(brokers=strict.address, inputs=inputs, until_end=True)
    assert [consume(strict, f"{unique}{n}") for n in range(3)] == [rows] * 3
    assert caplog.text.count("longer than a transaction") == (case == "too many to hold")
    assert "fenced" not in caplog.text and "another worker" not in caplog.text


async def test_a_step_that_can_neither_be_held_nor_written_in_time_stops_the_job(monkeypatch):
    monkeypatch.setattr(MemoryWriter, "transaction_seconds", 0.02)
    monkeypatch.setattr(agents, "_ROWS_AT_ONCE", 1)
    monkeypatch.setattr(step_size, "_HELD_BYTES", 10)
    async with sj.in_memory(three_outputs("j", 0.1), max_state=20) as topics:
        with pytest.raises(sj.RunError, match=r"longer than a transaction.*--max-state"):
            await topics.send("jin", [{"v": "x" * 100}])
        assert topics.rows("j0") == []


async def test_no_transaction_is_open_while_postponed_corrections_are_made(monkeypatch):
    monkeypatch.setattr(
        StepSize, "limited", lambda _, __, wanted: {0: (wanted[0][0], wanted[0][0] + 1)}
    )
    monkeypatch.setattr(agents, "_LONGEST_POSTPONED_SECONDS", 600)
    source, pending = sj.source("in", key="k", time="ts"), []
    minutes = source.reduce("1m", n=sj.count())

    def correcting(rows):
        # A transaction would have begun by now.
        time.sleep(0.1)
        written = topics.cluster.topics["raw"][0].log
        pending.append(sum(each.committed is None for each in written))
        return rows

    job = sj.Job("j", {"raw": source, "out": minutes.map_batches(correcting)})
    async with sj.in_memory(job) as topics:
        await topics.send("in", [{"k": "k", "ts": T}, {"k": "k", "ts": T + 600_000}])
        pending.clear()
        await topics.send("in", [{"k": "k", "ts": T + 1}] * 3)
        assert [row["n"] for row in topics.rows("out")] == [1, 4]
        assert pending and not any(pending)


@pytest.mark.parametrize(
    ("each_call", "each_message", "least", "most"),
    [(0, 0.05, 80, 100), (0.5, 1e-6, 80_000, 80_000), (15, 0, 80_000, 80_000), (0, 20, 1, 1)],
)
def test_steps_shrink_only_where_that_makes_them_quicker(each_call, each_message, least, most):
    size = StepSize(cautious=True)
    for _ in range(30):
        messages = min(size.limited("in", {0: (0, NO_STOP)})[0][1], 80_000)
        size.took("in", messages, each_call + each_message * messages)
    assert least <= messages <= most


def is_full(pipe):
    return not select.select([], [pipe], [], 0)[1]


@pytest.mark.parametrize("case", ["file", "topic", "log too"])
def test_sigterm_ends_a_run_whose_standard_output_is_blocked(case, strict, unique, tmp_path):
    rows = [{"k": n, "ts": T + n} for n in range(10_000)]
    given = write_jsonl(tmp_path / "in.jsonl", rows)
    if case == "topic":
        given = create_topic(strict, unique)
        produce(strict, unique, rows)
    job = tmp_path / "copy_job.py"
    job.write_text('import streamjoin as sj\njob = sj.Job("copy", {"out": sj.source("in")})\n')
    command = [sys.executable, "-m", "streamjoin", "run", job, "--input", f"in={given}"]
    reading, writing = os.pipe()
    errors = writing if case == "log too" else subprocess.PIPE
    with subprocess.Popen(command, stdout=writing, stderr=errors, text=True) as run:
        try:
            wait_until(lambda: is_full(writing))
            run.send_signal(signal.SIGTERM)
            said = run.communicate(timeout=15)[1]
        finally:
            run.kill()
            os.close(reading)
            os.close(writing)
    assert run.returncode == (0 if case == "topic" else 1)
    assert case == "log too" or ("results unwritten" in said and "Traceback" not in said)
