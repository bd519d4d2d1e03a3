"""Retractions on a real broker: in Avro, in another place, and without transactions."""

import asyncio
from collections import Counter

import pytest

import streamjoin as sj
from tests.registry import Registry
from tests.support import T, consume, create_topic, messages, parse, produce, wait_until
from tests.test_avro import deserialized
from tests.test_corrections import at, clock, of


def sums(name):
    stream = sj.source(f"{name}.in", key="k", time="ts")
    return sj.Job(name, {name: stream.reduce("15m", kwh=sj.sum("v"))})


def runs(broker, name, *sends, **options):
    """The job catches up after each."""
    create_topic(broker, f"{name}.in")
    for rows in sends:
        produce(broker, f"{name}.in", rows, key="k")
        sums(name).run(brokers=broker.address, catch_up=True, **options)


def sent(broker, topic):
    return Counter((each.partition(), each.key(), each.value()) for each in messages(broker, topic))


def test_an_avro_retraction_has_its_rows_bytes_after_the_schema_has_widened(broker, unique):
    whole, fractions = [at(1, 5), *clock(20)], [at(21, 0.5), *clock(40)]
    with Registry() as registry:
        options = {"output_format": "avro", "schema_registry": registry.url}
        runs(broker, unique, whole, fractions, [at(2, 1), at(22, 1)], **options)
        assert len(registry.schemas) == 2
        assert of(deserialized(registry, broker, unique), "kwh") == [0.5, 1.5, 5, 6]
        retracted = sent(broker, f"{unique}.retractions")
        assert retracted.total() == 2 and not retracted - sent(broker, unique)

        quarters = sj.source(unique, key="k", time="window_start")
        hours = sj.Job(
            f"{unique}.hours", {f"{unique}.hours": quarters.reduce("1h", s=sj.sum("kwh"))}
        )
        hours.run(brokers=broker.address, schema_registry=registry.url, until_end=True)
        assert of(consume(broker, f"{unique}.hours"), "s") == [7.5]


@pytest.mark.parametrize("guarantee", ["exactly-once", "at-least-once"])
def test_retractions_go_to_the_topic_that_is_named(broker, unique, guarantee):
    options = {"retractions": f"kafka://{broker.address}/{unique}.gone", "guarantee": guarantee}
    runs(broker, unique, [at(1, 5), *clock(20)], [at(2, 1)], **options)
    assert of(consume(broker, unique), "kwh") == [5, 6]
    (retraction,) = messages(broker, f"{unique}.gone")
    first, second = (each for each in messages(broker, unique) if each.key() == b"x")
    assert retraction.value() == first.value() and not messages(broker, f"{unique}.retractions")
    assert first.offset() < int(retraction.headers()[0][1].split(b":")[1]) <= second.offset()


async def test_a_running_job_finds_retractions_that_begin_after_it(broker, unique):
    create_topic(broker, unique)
    copy = sj.Job(
        f"{unique}.copy", {f"{unique}.copy": sj.source(unique, key="k", time="window_end")}
    )
    async with copy.start(brokers=broker.address):
        await asyncio.to_thread(runs, broker, unique, [at(1, 5), *clock(20)], [at(2, 1)])
        gone = await asyncio.to_thread(
            wait_until, lambda: consume(broker, f"{unique}.copy.retractions")
        )
    assert of(gone, "kwh") == [5]


def test_retractions_go_to_a_file_across_runs(broker, unique, tmp_path):
    path = tmp_path / "gone.jsonl"
    runs(broker, unique, [at(1, 5), *clock(20)], [at(2, 1)], [at(3, 1)], retractions=path)
    found = of(parse(path.read_text()), "window_start", "kwh", "_retracted")
    assert found == [(T, 5, True), (T, 6, True)]
