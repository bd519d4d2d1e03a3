"""What the runtime relies on, the same for topics in memory and on a real broker."""

import time

import numpy as np
import polars as pl
import pytest

from streamjoin.connectors.base import NO_STOP, FencedError, read_range, send_each
from streamjoin.connectors.kafka.cluster import KafkaCluster
from streamjoin.connectors.memory import MemoryCluster
from streamjoin.errors import RunError


@pytest.fixture(params=["memory", "kafka"])
async def cluster(request):
    if request.param == "memory":
        yield MemoryCluster(time.time_ns())
    else:
        async with KafkaCluster(request.getfixturevalue("broker").address) as opened:
            yield opened


@pytest.fixture
async def topic(cluster, unique):
    assert await cluster.create(unique, 2) == 2
    return unique


@pytest.fixture
async def closing():
    opened = []

    async def close_later(opening):
        opened.append(await opening)
        return opened[-1]

    yield close_later
    for each in opened:
        await each.close()


async def write(writer, topic, *values, partition=0):
    await send_each(writer, topic, [(partition, "key", value) for value in values])
    return await writer.flush()


async def settled(cluster, topic):
    """Kafka writes a transaction's markers just after it says that the transaction has ended."""
    while (extent := (await cluster.extents(topic))[0]).stable_end < extent.end:
        pass
    return extent


async def values(cluster, topic, closing):
    extent = await settled(cluster, topic)
    reader = await closing(cluster.reader(topic))
    return [each.value for each in await read_range(reader, 0, extent.first, extent.end)]


async def test_asking_after_a_topic_does_not_make_it(cluster, unique):
    assert await cluster.extents(unique) == await cluster.extents(unique) == {}


async def test_an_existing_topic_keeps_its_partitions_until_it_is_grown(cluster, topic, closing):
    assert await cluster.create(topic, 5) == 2
    await cluster.grow(topic, 3)
    fetch = await (await closing(cluster.reader(topic))).fetch({0: (0, NO_STOP)}, 0)
    assert fetch.partitions == 3


async def test_exactly_the_offsets_asked_for_come_back_as_often_as_asked(cluster, topic, closing):
    writer, reader = (
        await closing(cluster.writer(None)),
        await closing(cluster.reader(topic, keys=True)),
    )
    await write(writer, topic, b"0", b"1", None, b"3", b"4")
    assert await write(writer, topic, b"5") == {(topic, 0): 5}
    for _ in range(2):
        assert await read_range(reader, 0, 1, 4) == [
            (1, b"key", b"1"),
            (2, b"key", None),
            (3, b"key", b"3"),
        ]


async def test_a_partition_that_is_left_out_waits(cluster, topic, closing):
    writer, reader = await closing(cluster.writer(None)), await closing(cluster.reader(topic))
    await write(writer, topic, b"zero")
    await write(writer, topic, b"one", partition=1)
    fetch = await reader.fetch({1: (0, NO_STOP)}, 1)
    assert (fetch.content.to_pylist(), fetch.marks) == ([b"one"], {1: (0, 1, 1)})
    assert fetch.positions.tolist() == [NO_STOP]
    assert abs(fetch.timestamps[0] - time.time() * 1_000) < 60_000


async def test_a_transaction_shows_only_once_committed(cluster, topic, closing):
    writer, reader = await closing(cluster.writer(topic)), await closing(cluster.reader(topic))
    await write(writer, topic, b"a", b"b")
    fetch = await reader.fetch({0: (0, NO_STOP)}, 0.05)
    assert (len(fetch.content), fetch.marks) == (0, {0: (0, 0, 2)})
    await writer.commit()
    assert await values(cluster, topic, closing) == [b"a", b"b"]


async def test_what_was_given_up_never_shows_and_reading_gets_past_it(cluster, topic, closing):
    for value, keep in (b"kept", True), (b"dropped", False), (b"also", True), (b"last", False):
        writer = await cluster.writer(topic)
        await write(writer, topic, value)
        if keep:
            await writer.commit()
        await writer.close()
    assert await values(cluster, topic, closing) == [b"kept", b"also"]


async def test_a_new_writer_fences_the_old_one_of_its_name(cluster, topic, closing):
    old = await closing(cluster.writer(topic))
    await write(old, topic, b"zombie")
    new = await closing(cluster.writer(topic))
    with pytest.raises(FencedError):
        await old.commit()
    await write(new, topic, b"alive")
    await new.commit()
    assert await values(cluster, topic, closing) == [b"alive"]


async def test_offsets_that_are_gone_are_an_error_and_never_skipped(cluster, topic, closing):
    await write(await closing(cluster.writer(None)), topic, b"0", b"1", b"2")
    await cluster.delete_before(topic, 0, 2)
    assert await values(cluster, topic, closing) == [b"2"]
    with pytest.raises(RunError, match="no longer has offset 1 of partition 0"):
        await read_range(await closing(cluster.reader(topic)), 0, 1, 3)


async def test_more_than_fits_in_a_batch_keeps_its_order(cluster, topic, closing):
    writer, texts = await closing(cluster.writer(topic)), [f"{n:0100}" for n in range(50_000)]
    places, limit = np.arange(len(texts)) % 2, await cluster.batch_limit(topic)
    await writer.send(topic, writer.pack(places, None, pl.Series(texts), limit))
    await writer.commit()
    assert await values(cluster, topic, closing) == [text.encode() for text in texts[::2]]


async def test_offsets_are_found_by_time(cluster, topic, closing):
    await write(await closing(cluster.writer(None)), topic, b"0", b"1")
    assert await cluster.offsets_at(topic, 0) == {0: 0, 1: 0}
    assert await cluster.offsets_at(topic, time.time_ns() + 10**12) == {0: 2, 1: 0}
