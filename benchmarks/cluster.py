"""A broker for one engine's runs, and the clients that fill, watch and read its topics."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import count
from time import sleep

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from benchmarks import backlog
from benchmarks.checking import CLOSING_SENSOR
from benchmarks.inputs import INPUTS, ROWS_PER_SECOND, START_MS
from benchmarks.traffic import FIELD, TIDY, Traffic
from tools.broker import Broker

PARTITIONS = TIDY.partitions
# Messages carry their event time, which is longer ago than the default retention.
SETTINGS = {"log.retention.ms": -1}
# After the last reading, by more than a window's length and the lateness.
CLOSING_MS = 130_000
_OUTPUTS = count()


class Cluster:
    """Its topics have as many partitions as those of its traffic."""

    def __init__(self, address: str, traffic: Traffic = TIDY) -> None:
        self.address, self.traffic = address, traffic
        self._partitions = range(traffic.partitions)
        self._client = {"bootstrap.servers": address, "log_level": 2}
        self._admin = AdminClient(self._client)

    def create(self, topic: str) -> None:
        self._admin.create_topics([NewTopic(topic, self.traffic.partitions, 1)])[topic].result()
        # The client would remember for a while that it did not find the topic.
        while not self.has(topic):
            sleep(0.05)

    def has(self, topic: str) -> bool:
        return topic in self._admin.list_topics(timeout=30).topics

    def new_output(self) -> str:
        topic = f"out-{next(_OUTPUTS)}"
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

    def close_windows(self, topic: str, time: int) -> None:
        """Kafka Streams, Spark and Quix close a window only when a later row arrives."""
        row = {"sensor": CLOSING_SENSOR, "ts": time, "value": 0.5}
        if self.traffic is FIELD:
            iso = f"{datetime.fromtimestamp(time // 1000, UTC):%FT%T}.{time % 1000:03}Z"
            row = {"sensor": CLOSING_SENSOR, "ts": iso, "reading": {"value": 0.5}}
        producer = self.producer(linger_ms=5)
        for partition in self._partitions:
            producer.produce(topic, json.dumps(row), CLOSING_SENSOR, partition, timestamp=time)
        producer.flush()

    def committed(self, topic: str) -> int:
        """How many offsets are committed. Transactions' markers take offsets too."""
        return sum(self.committed_offsets(topic))

    def committed_offsets(self, topic: str) -> list[int]:
        return self._offsets(topic, IsolationLevel.READ_COMMITTED)

    def written(self, topic: str) -> int:
        return sum(self._offsets(topic, IsolationLevel.READ_UNCOMMITTED))

    def _offsets(self, topic: str, isolation: IsolationLevel, retries: int = 50) -> list[int]:
        latest = {TopicPartition(topic, number): OffsetSpec.latest() for number in self._partitions}
        offsets = self._admin.list_offsets(latest, isolation_level=isolation)
        try:
            return [offsets[partition].result().offset for partition in latest]
        except KafkaException:
            # For a moment, the client may know no leader for a new topic's partitions.
            if not retries:
                raise
            sleep(0.1)
            return self._offsets(topic, isolation, retries - 1)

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
            [TopicPartition(topic, number, OFFSET_BEGINNING) for number in self._partitions]
        )
        try:
            yield consumer
        finally:
            consumer.close()

    def values(self, topic: str) -> Iterator[bytes]:
        return (message.value() for message in self.messages(topic))

    def messages(self, topic: str) -> Iterator[Message]:
        """All that is committed."""
        unfinished = set(self._partitions)
        with self.consumer(topic, report_end=True) as consumer:
            while unfinished:
                for message in consumer.consume(10_000, 0.2):
                    if not message.error():
                        yield message
                    elif message.error().code() == KafkaError._PARTITION_EOF:
                        unfinished.discard(message.partition())
                    else:
                        raise KafkaException(message.error())


def new_broker(shares_partitions: bool) -> Broker:
    # Lets all of an engine's consumers join before any is given partitions.
    delay = {"group.initial.rebalance.delay.ms": 1500 if shares_partitions else 0}
    return Broker(settings=SETTINGS | delay)


@contextmanager
def with_backlog(
    traffic: Traffic, inputs: Collection[str], rows: int, shares_partitions: bool = False
) -> Iterator[Cluster]:
    with new_broker(shares_partitions) as broker:
        backlog.load(broker, {name: (traffic, rows, INPUTS.index(name)) for name in inputs})
        cluster = Cluster(broker.address, traffic)
        for name in inputs:
            cluster.close_windows(name, START_MS + rows * 1000 // ROWS_PER_SECOND + CLOSING_MS)
        yield cluster
