"""Our use of aiokafka's private names, against its public API and against librdkafka."""

import asyncio
import random
from types import SimpleNamespace

import aiokafka
import aiokafka.partitioner
import polars as pl
import pytest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from streamjoin.connectors.base import NO_STOP, read_range, send_each
from streamjoin.connectors.kafka.cluster import KafkaCluster
from streamjoin.connectors.kafka.group import place
from streamjoin.connectors.kafka.unpacking import Batches, Records
from streamjoin.data.keys import murmur2
from streamjoin.errors import RunError
from tests.support import create_topic, messages, producer


async def ours(broker, topic):
    async with KafkaCluster(broker.address) as cluster:
        extent, reader = (await cluster.extents(topic))[0], await cluster.reader(topic, keys=True)
        found = await read_range(reader, 0, extent.first, extent.end)
        await reader.close()
        return found


def theirs(broker, topic):
    return [(each.offset(), each.key(), each.value()) for each in messages(broker, topic)]


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
async def test_every_codec_is_read(broker, unique, codec):
    create_topic(broker, unique)
    client = producer(broker, compression_type=codec, linger_ms=50)
    sent = [(n, b"k%d" % n, b'{"value": %d}' % n) for n in range(3_000)]
    for _, key, value in sent:
        client.produce(unique, value, key, headers={"trace": "x"})
    client.flush()
    assert await ours(broker, unique) == sent


async def test_small_batches_of_mixed_codecs_and_clients_are_read_from_any_offset(broker, unique):
    create_topic(broker, unique)
    chance, codecs = random.Random(0), [None, "gzip", "snappy", "lz4", "zstd"]
    clients = [producer(broker, compression_type=codec or "none") for codec in codecs]
    # It frames snappy as the Java client does.
    framed = aiokafka.AIOKafkaProducer(bootstrap_servers=broker.address, compression_type="snappy")
    async with framed:
        for turn in range(40):
            client = chance.choice([*clients, framed])
            for _ in range(chance.randint(1, 3)):
                for n in range(chance.choice([1, 1, 10])):
                    value = b"%d.%d" % (turn, n) * chance.choice([1, 30, 9_000])
                    if client is framed:
                        await client.send(unique, value)
                    else:
                        client.produce(unique, value)
                await client.flush() if client is framed else client.flush()
    expected = theirs(broker, unique)
    async with KafkaCluster(broker.address) as cluster:
        reader = await cluster.reader(unique, keys=True)
        for _ in range(20):
            start, stop = sorted(chance.sample(range(len(expected) + 1), 2))
            assert await read_range(reader, 0, start, stop) == expected[start:stop]
        await reader.close()
    assert await ours(broker, unique) == expected


def test_any_changed_byte_that_a_checksum_covers_is_noticed():
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 1_000)
    builder.append(0, 5, b"key", b"value", [])
    one = bytes(builder.build())

    def values(data):
        answer = SimpleNamespace(batches=data, partition=0, end=1, aborted=())
        Batches(answer, 0).unpack(records := Records(1_000, 1), NO_STOP)
        return records.arrays(keys=False)[0].to_pylist()

    assert values(one * 3 + one[:30]) == [b"value"] * 3
    for at in range(len(one) + 16, 2 * len(one)):
        damaged = bytearray(one * 3)
        damaged[at] ^= 4
        with pytest.raises(RunError, match="damaged"):
            values(bytes(damaged))


@pytest.mark.parametrize(("stop", "epoch"), [(10, 1), (12, 2), (16, 2), (21, 3)])
def test_a_read_that_stops_in_a_compacted_gap_has_the_epoch_of_that_place(stop, epoch):
    """With an earlier one, the broker would answer the next read that the log was cut back."""

    def batch(first, further, leader):
        builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 1_000)
        builder.append(further, 5, None, b"value", [])
        built = bytearray(builder.build())
        built[:8], built[12:16] = first.to_bytes(8), leader.to_bytes(4)
        return bytes(built)

    data = batch(0, 9, 1) + batch(10, 5, 2) + batch(20, 0, 3)
    batches = Batches(SimpleNamespace(batches=data, partition=0, end=21, aborted=()), 0)
    batches.unpack(records := Records(1_000, 1), stop)
    assert list(records.arrays(keys=False)[1]) == [n for n in (9, 15, 20) if n < stop]
    assert (batches.position, batches.epoch) == (stop, epoch)


async def test_interleaved_transactions_are_read_as_other_clients_read_them(broker, unique):
    create_topic(broker, unique)
    writers = [producer(broker, transactional_id=f"{unique}-{n}") for n in range(2)]
    for each in writers:
        each.init_transactions()
    for turn in range(4):
        for n, each in enumerate(writers):
            each.begin_transaction()
            each.produce(unique, f"{turn}.{n}")
            each.flush()
        for n, each in enumerate(writers):
            each.commit_transaction() if turn >> n & 1 else each.abort_transaction()
    found = await ours(broker, unique)
    assert [each.value for each in found] == [b"1.0", b"2.1", b"3.0", b"3.1"]
    assert found == theirs(broker, unique)
    async with aiokafka.AIOKafkaConsumer(
        unique,
        bootstrap_servers=broker.address,
        isolation_level="read_committed",
        auto_offset_reset="earliest",
    ) as public:
        assert [(await public.getone()).offset for _ in found] == [each.offset for each in found]


async def test_the_gaps_that_compaction_leaves_are_crossed(broker, unique):
    compacted = {"cleanup_policy": "compact", "min_cleanable_dirty_ratio": 0, "segment_ms": 50}
    create_topic(broker, unique, **compacted)
    client = producer(broker)
    for turn in range(300):
        for n in range(6):
            client.produce(unique, str(turn), f"k{n}" if n % 2 else f"once {turn} {n}")
        client.flush()
        if len(kept := theirs(broker, unique)) < 6 * turn:
            break
    assert kept[-1][0] + 1 > len(kept), "nothing was compacted"
    found = await ours(broker, unique)
    # The cleaner may go on between two readings, but never takes a key's last message.
    assert set(found) <= set(kept)
    assert {key: value for _, key, value in found} == {key: value for _, key, value in kept}


async def test_sequence_numbers_wrap_to_zero(broker, unique):
    create_topic(broker, unique)
    async with KafkaCluster(broker.address) as cluster:
        writer, place = await cluster.writer(None), aiokafka.TopicPartition(unique, 0)
        # A producer that is new to a partition may begin at any number once the log has a message.
        client = producer(broker)
        client.produce(unique, b"first")
        client.flush()
        writer._producer._txn_manager._sequence_numbers[place] = 2**31 - 3
        for _ in range(3):
            await send_each(writer, unique, [(0, "k", b"a"), (0, "k", b"b")])
            await writer.flush()
        assert writer._producer._txn_manager.sequence_number(place) == 3
        await writer.close()
    assert len(theirs(broker, unique)) == 7


async def test_a_member_that_cannot_leave_stops_its_heartbeats(broker, unique):
    create_topic(broker, unique, 2)
    async with KafkaCluster(broker.address) as cluster:
        async with cluster.membership(unique, unique, 1, "worker", "version") as member:
            await member.changed.wait()
            consumer = member._consumer
            while not (heartbeats := consumer._coordinator._heartbeat_task):
                await asyncio.sleep(0.01)
            consumer.stop = asyncio.Event().wait
        async with asyncio.timeout(30):
            await asyncio.wait([heartbeats])
        await consumer._fetcher.close()


def test_murmur2_is_the_java_clients():
    keys = ["", "a", "ab", "abc", "abcd", "room-1", "Küche", "x" * 101]
    expected = [aiokafka.partitioner.murmur2(key.encode()) & 0x7FFFFFFF for key in keys]
    assert murmur2(pl.Series(keys)).tolist() == expected


def test_tasks_are_spread_evenly_and_stay_where_they_are():
    assert place({"new": (1, []), "old": (1, [0])}) == {"new": [], "old": [0]}
    assert place({"a": (4, [0, 1, 2, 3]), "b": (4, [])}) == {"a": [0, 1], "b": [2, 3]}
    assert place({"a": (3, [2]), "b": (3, [2]), "c": (3, [1])}) == {"a": [2], "b": [0], "c": [1]}
    assert place({"edited": (2, [], "b"), "old": (2, [1], "a")}) == {"edited": [], "old": [1, 0]}
    assert place({"changed": (4, []), "old": (2, [1])}) == {"changed": [], "old": [1, 0]}
