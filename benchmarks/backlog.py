"""Topics with a backlog. Their log files are made once, and given to a stopped broker.

A producer would take minutes over small batches, and would not make the same ones twice.
"""

import shutil
import struct
from collections.abc import Mapping
from pathlib import Path

import polars as pl
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from confluent_kafka.admin import AdminClient, NewTopic

from benchmarks.checking import keep_readings
from benchmarks.traffic import Traffic
from streamjoin.data.keys import murmur2
from tools.broker import CACHE, Broker

_CODECS = ("none", "gzip", "snappy", "lz4", "zstd")
_SEGMENT = f"{0:020}.log"


def load(broker: Broker, topics: Mapping[str, tuple[Traffic, int, int]]) -> None:
    """Create these topics, each with so many rows of its traffic from a seed."""
    admin = AdminClient({"bootstrap.servers": broker.address, "log_level": 0})
    new = [NewTopic(topic, traffic.partitions, 1) for topic, (traffic, _, _) in topics.items()]
    for creation in admin.create_topics(new).values():
        creation.result()
    files = {
        broker.data / f"{topic}-{number}": logs(*wanted) / str(number)
        for topic, wanted in topics.items()
        for number in range(wanted[0].partitions)
    }
    while not all((folder / "partition.metadata").exists() for folder in files):
        admin.list_topics(timeout=30)
    broker.stop()
    for folder, log in files.items():
        # The broker indexes a segment again when it was killed.
        shutil.copy(log, folder / _SEGMENT)
    broker.start()
    admin.list_topics(timeout=120)


def logs(traffic: Traffic, rows: int, seed: int) -> Path:
    """A folder with the log of each partition, made once."""
    folder = CACHE / "inputs" / f"log-{traffic.name}-{rows}-{seed}"
    if not folder.exists():
        unfinished = folder.with_suffix(".partial")
        unfinished.mkdir(parents=True, exist_ok=True)
        messages = traffic.messages(rows, seed)
        keep_readings(traffic, rows, seed, messages)
        # As the Java client places keys, so that the inputs are co-partitioned.
        places = murmur2(messages["sensor"]) % traffic.partitions
        for number in range(traffic.partitions):
            _write(unfinished / str(number), messages.filter(places == number), traffic)
        unfinished.rename(folder)
    return folder


def _write(path: Path, messages: pl.DataFrame, traffic: Traffic) -> None:
    messages = messages.select("ts", pl.col("sensor", "line").cast(pl.Binary))
    codec, size = _CODECS.index(traffic.codec), traffic.batch_messages
    with path.open("wb") as log:
        for offset, (time, key, line) in enumerate(messages.iter_rows()):
            if not (place := offset % size):
                builder = DefaultRecordBatchBuilder(2, codec, False, -1, -1, -1, 1 << 30)
            builder.append(place, time, key, line, [])
            if place == size - 1 or offset == len(messages) - 1:
                batch = builder.build()
                # The first offset and the leader's epoch, which a broker fills in.
                struct.pack_into(">qii", batch, 0, offset - place, len(batch) - 12, 0)
                log.write(batch)
