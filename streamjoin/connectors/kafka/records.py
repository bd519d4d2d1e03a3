"""Arrays to record batches, for aiokafka's producer to carry.

Its private names that we use for messages are all here, and tested against its public API and
against librdkafka.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa

from streamjoin.connectors.base import Headers
from streamjoin.connectors.headers import header_bytes
from streamjoin.connectors.kafka import framing
from streamjoin.connectors.kafka.framing import BEFORE_LENGTH, FORMAT, HEADER, TRANSACTIONAL
from streamjoin.data import columns
from streamjoin.kernels.arrays import Bytes, Ints

# The two parts of a batch's header, which `framing` describes.
_UNCHECKED, _CHECKED = struct.Struct(">qiibI"), struct.Struct(">hiqqqhii")


class _Batch:
    """What aiokafka's producer needs of a batch. `buffer` has room for the header."""

    def __init__(self, buffer: Bytes, count: int, timestamp: int, *, transactional: bool) -> None:
        self._buffer, self._count = buffer, count
        self._front = TRANSACTIONAL * transactional, count - 1, timestamp, timestamp

    def closed(self) -> bool:
        return True

    def close(self) -> None:
        pass

    def record_count(self) -> int:
        return self._count

    def _set_producer_state(self, producer: int, epoch: int, sequence: int) -> None:
        buffer = self._buffer.data
        _CHECKED.pack_into(
            buffer, _UNCHECKED.size, *self._front, producer, epoch, sequence, self._count
        )
        checksum = google_crc32c.value(self._buffer[_UNCHECKED.size :])
        _UNCHECKED.pack_into(buffer, 0, 0, len(buffer) - BEFORE_LENGTH, -1, FORMAT, checksum)

    def _build(self) -> memoryview:
        return self._buffer.data


def build(
    partitions: Ints,
    keys: Any,
    values: Any,
    limit: int,
    timestamp: int,
    *,
    transactional: bool,
    headers: Headers = {},
) -> list[tuple[int, Any]]:
    """(partition, batch) pairs, the partitions taking turns so that requests carry several."""
    keys = pa.nulls(len(values), pa.large_binary()) if keys is None else keys
    messages = (*_parts(keys), *_parts(values))
    sizes = messages[2] + messages[5] + framing.OVERHEAD

    def batches(partition: int, rows: Ints) -> Iterator[tuple[int, _Batch]]:
        own = np.frombuffer(header_bytes(headers.get(partition)), np.uint8)
        left = int(sizes[rows].sum()) + (len(own) - 1) * len(rows)
        while len(rows):
            room = max(min(left, limit - HEADER), sizes[rows[0]] + len(own) - 1)
            buffer = np.empty(HEADER + room, np.uint8)
            count, size = framing.frame(rows, *messages, own, buffer[HEADER:])
            yield (
                partition,
                _Batch(buffer[: HEADER + size], count, timestamp, transactional=transactional),
            )
            rows = rows[count:]

    order, counts = np.argsort(partitions.astype(np.int16), kind="stable"), np.bincount(partitions)
    each = map(batches, range(len(counts)), np.split(order, np.cumsum(counts)))
    return [pair for turn in zip_longest(*each) for pair in turn if pair]


def _parts(column: Any) -> tuple[Ints, Bytes, Ints]:
    offsets, data, present = columns.parts(column)
    return offsets, data, np.where(present, np.diff(offsets), -1)


class _Sequences(defaultdict[Any, int]):
    def __setitem__(self, partition: Any, number: int) -> None:
        super().__setitem__(partition, number & 0x7FFFFFFF)


def wrap_sequences(producer: Any) -> None:
    """After 2³¹ messages on a partition the broker expects 0, where aiokafka would go negative."""
    producer._txn_manager._sequence_numbers = _Sequences(int)
