"""What many tests use. Kafka is read and written here with librdkafka, never with our own code."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import confluent_kafka
import confluent_kafka.admin
import pytest

ROOT = Path(__file__).parent.parent
T = 1_767_225_600_000  # 2026-01-01T00:00:00Z
COMMAND = [sys.executable, "-m", "streamjoin"]
ENV = os.environ | {"PYTHONPATH": str(ROOT)}


def public_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public data set {name} is not beside this checkout")
    return path


def cli(*arguments, status=0, **options):
    """Run the command in a process of its own."""
    command = [*COMMAND, *map(str, arguments)]
    options = {"env": ENV, "timeout": 180, "text": True} | options
    done = subprocess.run(command, capture_output=True, check=False, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in str(done.stderr), done.stderr
    return done


def spawn(*arguments, env={}, **options):
    return subprocess.Popen([*COMMAND, *map(str, arguments)], env=ENV | env, text=True, **options)


def parse(text):
    return [json.loads(line) for line in text.splitlines()]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def admin(broker):
    return confluent_kafka.admin.AdminClient({"bootstrap.servers": broker.address, "log_level": 0})


def create_topic(broker, topic, partitions=1, **config):
    client = admin(broker)
    config = {name.replace("_", "."): str(value) for name, value in config.items()}
    client.create_topics([confluent_kafka.admin.NewTopic(topic, partitions, config=config)])[
        topic
    ].result()
    wait_until(lambda: topic in client.list_topics(timeout=10).topics)
    return f"kafka://{broker.address}/{topic}"


def producer(broker, **settings):
    settings = {name.replace("_", "."): value for name, value in settings.items()}
    common = {"bootstrap.servers": broker.address, "enable.idempotence": True, "log_level": 0}
    return confluent_kafka.Producer(common | settings)


def produce(broker, topic, rows, key=None, **options):
    """Dicts go as JSON, keyed by their field `key`; bytes and None as they are."""
    client = producer(broker)
    for row in rows:
        value = json.dumps(row) if isinstance(row, dict) else row
        client.produce(topic, value, str(row[key]) if key else None, **options)
    assert client.flush(60) == 0


def messages(broker, topic):
    """All committed messages of a topic; none if it does not exist."""
    settings = {"group.id": "tests", "enable.auto.commit": False, "enable.partition.eof": True}
    settings |= {"isolation.level": "read_committed", "fetch.wait.max.ms": 10, "log_level": 0}
    consumer = confluent_kafka.Consumer({"bootstrap.servers": broker.address} | settings)
    known = consumer.list_topics(timeout=30).topics
    unread, found = set(known[topic].partitions if topic in known else ()), []
    consumer.assign(
        [confluent_kafka.TopicPartition(topic, p, confluent_kafka.OFFSET_BEGINNING) for p in unread]
    )
    deadline = time.monotonic() + 60
    while unread:
        assert time.monotonic() < deadline, f"could not read {topic} to its end"
        for message in consumer.consume(10_000, 0.05):
            if not message.error():
                found.append(message)
            elif message.error().code() == confluent_kafka.KafkaError._PARTITION_EOF:
                unread.discard(message.partition())
    consumer.close()
    return found


def consume(broker, topic):
    return [json.loads(message.value()) for message in messages(broker, topic)]
