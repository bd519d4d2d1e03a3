"""A job inside an asyncio application, and its results through `async for`."""

import asyncio
import subprocess
import sys

import polars as pl
import pytest
from prometheus_client import CollectorRegistry, generate_latest

import streamjoin as sj
from tests.serving import metric, paired, until
from tests.support import ENV, T, consume, create_topic, produce


def readings(count):
    return pl.select(room=pl.lit("lab"), ts=T + pl.int_range(count), value=pl.int_range(count))


def passing(function=None):
    stream = sj.source("a", key="room", time="ts")
    return sj.Job("passing", {"out": stream.map_rows(function) if function else stream})


async def test_results_that_go_nowhere_else_wait_for_their_reader(capfd):
    async with passing().start(inputs={"a": readings(5)}) as running:
        await asyncio.sleep(0.3)
        assert [row async for row in running.rows()] == readings(5).to_dicts()
    assert running.counts.rows_out == {"out": 5} and capfd.readouterr().out == ""


async def test_a_slow_reader_misses_nothing_and_one_that_leaves_holds_nothing_up(monkeypatch):
    monkeypatch.setattr("streamjoin.service.running._BATCHES_IN_HAND", 1)

    async def leaves():
        async for _ in running.frames("out"):
            break

    async def dawdles():
        return [await asyncio.sleep(0.02, frame) async for frame in running.frames("out")]

    async with passing().start(inputs={"a": readings(400_000)}) as running:
        _, frames = await asyncio.gather(leaves(), dawdles())
    assert len(frames) > 2 and pl.concat(frames).equals(readings(400_000))


async def test_leaving_early_is_no_error():
    async with passing().start(inputs={"a": readings(400_000)}) as running:
        async for row in running.rows():
            assert row["value"] == 0
            break


async def test_a_wrong_call_raises_on_entering_and_a_failure_reaches_the_reader(tmp_path):
    with pytest.raises(sj.JobError, match="absent"):
        await passing().start(inputs={"a": tmp_path / "absent.jsonl"}).__aenter__()
    with pytest.raises((sj.JobError, sj.RunError), match="stamp"):
        async with passing().start(inputs={"a": readings(3).rename({"ts": "stamp"})}) as running:
            async for _ in running.rows():
                pytest.fail("there is no result")
    async with passing().start(inputs={"a": readings(1)}) as running:
        with pytest.raises(sj.JobError, match="outputs: out"):
            await anext(running.rows("other"))
        assert (await running.wait()).rows_in == {"a": 1}


async def test_on_kafka_a_result_is_committed_before_it_is_read(broker, unique):
    a, b = f"{unique}a", f"{unique}b"
    for topic in (a, b):
        create_topic(broker, topic)
    job, registry = paired(unique, a, b, unique), CollectorRegistry()
    produce(broker, a, [{"room": "lab", "ts": T, "value": 1}])
    for value in (2, 3):
        async with job.start(brokers=broker.address) as running:
            reading = asyncio.ensure_future(anext(running.rows()))
            await until(lambda running=running: running.worker.working)
            produce(broker, b, [{"room": "lab", "ts": T, "value": value}])
            row = await asyncio.wait_for(reading, 60)
            # This blocks the job's loop, so what it finds was committed already.
            assert consume(broker, unique)[-1] == row
            assert (row["a_value"], row["b_value"], running.problem) == (1, value, None)
    registry.register(running.collector())
    assert metric(generate_latest(registry).decode(), "rows_in_total") == 1
    assert len(consume(broker, unique)) == 2


HOST_THAT_IMPORTS_LATE = """
import asyncio, os, signal, time

async def main():
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append("heard"))
    import polars as pl
    import streamjoin as sj

    def interrupted(values):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)
        return values

    def query(rows):
        twice = pl.col("v").map_batches(interrupted, pl.self_dtype())
        return rows.lazy().with_columns(twice).sort("v").with_columns(twice).collect()

    job = sj.Job("j", {"out": sj.source("in").map_batches(query)})
    async with job.start(inputs={"in": pl.DataFrame({"v": [2, 1]})}) as running:
        print([row["v"] async for row in running.rows()], heard[0])

asyncio.run(main())
"""


def test_ctrl_c_in_mid_query_reaches_only_the_handler_of_a_host_that_imports_us_late():
    command = [sys.executable, "-c", HOST_THAT_IMPORTS_LATE]
    done = subprocess.run(
        command, env=ENV, capture_output=True, text=True, timeout=120, check=False
    )
    assert done.stdout == "[1, 2] heard\n", done.stderr
