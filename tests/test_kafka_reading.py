"""The Kafka client when hosts are silent, brokers refuse or are old, and batches are huge."""

import asyncio
import random
import socket
from contextlib import AsyncExitStack

import pytest

from streamjoin.connectors.base import NO_STOP, read_range, send_each
from streamjoin.connectors.kafka import contact, protocol
from streamjoin.connectors.kafka import reader as kafka_reader
from streamjoin.connectors.kafka.cluster import KafkaCluster
from streamjoin.errors import RunError
from tests.support import admin, create_topic, messages, produce, producer


@pytest.fixture
async def cluster(broker):
    async with KafkaCluster(broker.address) as opened:
        yield opened


@pytest.fixture
async def reader(cluster, unique):
    opened = await cluster.reader(unique, keys=True)
    yield opened
    await opened.close()


async def test_a_silent_host_among_the_bootstrap_servers_holds_nothing_up(
    broker, unique, monkeypatch
):
    create_topic(broker, unique)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hosts = [("127.0.0.1", port, 0) for port in (silent.getsockname()[1], broker.port)]
        # They are usually shuffled. Here the silent one is always first.
        monkeypatch.setattr(contact.Client, "hosts", hosts)
        async with asyncio.timeout(30), AsyncExitStack() as stack:
            addresses = ",".join(f"{host}:{port}" for host, port, _ in hosts)
            cluster = await stack.enter_async_context(KafkaCluster(addresses))
            member = await stack.enter_async_context(cluster.membership(unique, unique, 0, "w", ""))
            writer = await cluster.writer(unique)
            stack.push_async_callback(writer.close)
            await send_each(writer, unique, [(0, "k", b"v")])
            await writer.commit()
            assert member.changed.is_set()
    assert [each.value() for each in messages(broker, unique)] == [b"v"]


@pytest.mark.parametrize("code", [9, -1, 74, 75, 78, 100, 103, 6])
async def test_fetch_errors_that_java_retries_cost_no_other_partition_its_turn(
    broker, unique, reader, monkeypatch, code
):
    create_topic(broker, unique, 2)
    for partition in (0, 1):
        produce(broker, unique, [b"%d" % partition], partition=partition)
    real = protocol.answers
    with monkeypatch.context() as patched:
        patched.setattr(
            protocol,
            "answers",
            lambda got: (a if a.partition else a._replace(error=code) for a in real(got)),
        )
        fetch = await reader.fetch({0: (0, 1), 1: (0, 1)}, 0)
    assert (list(fetch.marks), fetch.content.to_pylist()) == ([1], [b"1"])
    assert [each.value for each in await read_range(reader, 0, 0, 1)] == [b"0"]


@pytest.mark.parametrize("partitions", [2, 4])
async def test_a_large_message_does_not_wait_for_a_busy_partition(
    broker, unique, reader, partitions
):
    create_topic(broker, unique, partitions, max_message_bytes=3_000_000)
    client = producer(broker, message_max_bytes=3_000_000)
    client.produce(unique, b"x" * 2_000_000, partition=1)
    positions = dict.fromkeys(range(partitions), 0)
    for _ in range(2):
        client.produce(unique, b"busy", partition=0)
        client.flush()
        fetch = await reader.fetch({p: (at, NO_STOP) for p, at in positions.items()}, 1)
        positions |= {p: mark.next for p, mark in fetch.marks.items()}
    assert positions[1] == 1


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
async def test_any_range_of_compressed_batches_comes_in_bounded_pieces(
    broker, unique, reader, monkeypatch, codec
):
    monkeypatch.setattr(kafka_reader, "_LARGEST_FETCH", 10_000)
    reader._size = 10_000
    create_topic(broker, unique)
    chance = random.Random(codec)
    sent = [b"%d" % n + b"." * chance.choice([0, 9, 200, 200, 900]) for n in range(1_500)]
    sent[700] *= 50_000 // len(sent[700])
    client = producer(broker, compression_type=codec, linger_ms=500)
    for n, value in enumerate(sent):
        client.produce(unique, value)
        if n >= 1_000 and n % 20 == 0:
            client.flush()
    client.flush()
    for _ in range(5):
        # As in recovery, each range starts where the last one stopped.
        cuts = sorted(chance.sample(range(len(sent) + 1), 6))
        start = cuts[0]
        for stop in cuts[1:]:
            while start < stop:
                fetch = await reader.fetch({0: (start, stop)}, 1)
                values, reached = fetch.content.to_pylist(), fetch.marks[0].next
                assert start < reached <= stop and values == sent[start:reached]
                # Finding the end of the long message may unpack as much again.
                near_it = start < 1_000 and reached > 700
                assert sum(map(len, values)) < (110_000 if near_it else 20_000)
                start = reached


async def test_one_batch_of_sixty_megabytes_is_not_unpacked_at_once(broker, unique, reader):
    create_topic(broker, unique)
    huge = {"batch_size": 10**8, "message_max_bytes": 10**8, "linger_ms": 5_000}
    client = producer(broker, compression_type="zstd", **huge)
    for n in range(6_000):
        client.produce(unique, b"%010000d" % n)
    assert client.flush(30) == 0
    numbers = []
    while len(numbers) < 6_000:
        fetch = await reader.fetch({0: (len(numbers), NO_STOP)}, 1)
        assert fetch.content.nbytes < 16_000_000
        numbers += [int(value[-9:]) for value in fetch.content.to_pylist()]
    assert numbers == list(range(6_000))


async def test_a_broker_without_topic_ids_is_read(broker, unique, reader, cluster, monkeypatch):
    monkeypatch.setattr(protocol, "_offered", lambda *_: False)
    create_topic(broker, unique)
    produce(broker, unique, [b"a", b"b"])
    assert await cluster.topic_id(unique) == ""
    assert [each.value for each in await read_range(reader, 0, 0, 2)] == [b"a", b"b"]


async def test_a_topic_made_anew_between_two_fetches_is_never_read_on(
    broker, unique, reader, cluster
):
    client = admin(broker)
    create_topic(broker, unique)
    produce(broker, unique, [b"old"])
    assert len(await read_range(reader, 0, 0, 1)) == 1
    client.delete_topics([unique])[unique].result()
    create_topic(broker, unique)
    produce(broker, unique, [b"new"] * 3)
    with pytest.raises(RunError, match=f"{unique} was deleted and made anew"):
        await read_range(reader, 0, 1, 3)


async def test_trimming_asks_after_no_other_topic(broker, unique, cluster, monkeypatch):
    create_topic(broker, unique)
    produce(broker, unique, [b"a", b"b"])
    asked, real = [], contact.Client._first_answer

    def noting(self, request):
        asked.append(request.topics)
        return real(self, request)

    monkeypatch.setattr(contact.Client, "_first_answer", noting)
    await cluster.delete_before(unique, 0, 1)
    assert {name for topics in asked for name in topics} == {unique}
    assert [each.value() for each in messages(broker, unique)] == [b"b"]
