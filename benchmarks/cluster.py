"""A broker for one engine's runs, and the clients that fill, watch and read its topics."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from time import sleep

import polars as pl
from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    IsolationLevel,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from benchmarks.checking import CLOSING_SENSOR
from benchmarks.engines import Engine
from benchmarks.inputs import input_folder
from tools.broker import Broker

PARTITIONS = 2


class Cluster:
    def __init__(self, address: str) -> None:
        self.address = address
        self._client = {"bootstrap.servers": address, "log_level": 2}
        self._admin = AdminClient(self._client)
        self._numbers = count()

    def create(self, topic: str) -> None:
        self._admin.create_topics([NewTopic(topic, PARTITIONS, 1)])[topic].result()

    def new_output(self) -> str:
        topic = f"out-{next(self._numbers)}"
        self.create(topic)
        return topic

    def delete_all_but(self, keep: Iterable[str]) -> None:
        """Frees the disk of outputs and changelogs."""
        topics = set(self._admin.list_topics(timeout=30).topics) - set(keep)
        ours = [topic for topic in topics if not topic.startswith("__")]
        for deletion in self._admin.delete_topics(ours).values():
            deletion.result()

    def producer(self, linger_ms: int) -> Producer:
        """Places keys as the Java client does, so that the inputs are co-partitioned."""
        return Producer(
            {
                **self._client,
                "partitioner": "murmur2_random",
                "linger.ms": linger_ms,
                "enable.idempotence": True,
                "queue.buffering.max.messages": 0,
            }
        )

    def load(self, name: str, rows: int) -> None:
        """Creates the topic of an input, and fills it."""
        self.create(name)
        producer = self.producer(linger_ms=100)
        table = messages(name, rows)
        for chunk in table.iter_slices(200_000):
            for key, time, line in chunk.iter_rows():
                producer.produce(name, line, key, timestamp=time)
            producer.flush()
        # Kafka Streams and Quix close a window only when a later row arrives in its partition.
        time = table["ts"][-1] + 120_000
        closing = json.dumps({"sensor": CLOSING_SENSOR, "ts": time, "value": 0.5})
        for partition in range(PARTITIONS):
            producer.produce(name, closing, CLOSING_SENSOR, partition, timestamp=time)
        producer.flush()

    def committed(self, topic: str, retries: int = 50) -> int:
        """How many offsets are committed. Transactions' markers take offsets too."""
        latest = {
            TopicPartition(topic, number): OffsetSpec.latest() for number in range(PARTITIONS)
        }
        offsets = self._admin.list_offsets(latest, isolation_level=IsolationLevel.READ_COMMITTED)
        try:
            return sum(offset.result().offset for offset in offsets.values())
        except KafkaException:
            # For a moment, the client may know no leader for a new topic's partitions.
            if not retries:
                raise
            sleep(0.1)
            return self.committed(topic, retries - 1)

    @contextmanager
    def consumer(self, topic: str, report_end: bool = False) -> Iterator[Consumer]:
        """Reads what is committed, from the start."""
        consumer = Consumer(
            {
                **self._client,
                "group.id": "benchmark",
                "enable.auto.commit": False,
                "isolation.level": "read_committed",
                "enable.partition.eof": report_end,
                "fetch.queue.backoff.ms": 5,
            }
        )
        consumer.assign(
            [TopicPartition(topic, number, OFFSET_BEGINNING) for number in range(PARTITIONS)]
        )
        try:
            yield consumer
        finally:
            consumer.close()


def messages(name: str, rows: int) -> pl.DataFrame:
    """The key, the time and the text of each line of an input."""
    path = input_folder(rows) / f"{name}.jsonl"
    lines = pl.read_csv(path, has_header=False, separator="\t", quote_char=None).to_series()
    return pl.read_ndjson(path).select("sensor", "ts", line=lines)


@contextmanager
def cluster_for(engine: Engine) -> Iterator[Cluster]:
    settings = {
        # Messages carry their event time, which is longer ago than the default retention.
        "log.retention.ms": -1,
        # Lets all of an engine's consumers join before any is given partitions.
        "group.initial.rebalance.delay.ms": 1500 if engine.shares_partitions else 0,
    }
    with Broker(settings=settings) as broker:
        yield Cluster(broker.address)
