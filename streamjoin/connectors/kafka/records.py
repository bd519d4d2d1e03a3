"""Record batches to arrays and back.

aiokafka describes each batch, and sends ours. But it would make a Python object of each
message, under the GIL, which costs more than all the rest of a job. Its private names that we use
for messages are all here, and tested against its public API and against librdkafka.
"""

import struct
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa
from aiokafka import codec
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.memory_records import MemoryRecords

from streamjoin.connectors.kafka import framing
from streamjoin.data import columns
from streamjoin.data.batch import OFFSET_BITS
from streamjoin.errors import RunError
from streamjoin.kernels.arrays import Bytes, Ints

# A batch begins with its offset, length, leader epoch, format and CRC. What the CRC covers begins
# with its attributes, last offset, first and last timestamps, producer, epoch, sequence and count.
_UNCHECKED, _CHECKED = struct.Struct(">qiibI"), struct.Struct(">hiqqqhii")
_HEADER = _UNCHECKED.size + _CHECKED.size
_BEFORE_LENGTH, _FORMAT, _TRANSACTIONAL = 12, 2, 0x10
_DECOMPRESS = (None, codec.gzip_decode, codec.snappy_decode, codec.lz4_decode, codec.zstd_decode)


class Records:
    """Messages gathered from the partitions of one fetch."""

    def __init__(self) -> None:
        self._payloads: list[Any] = []
        self._batches: list[tuple[int, ...]] = []

    def add(
        self, partition: int, data: bytes, aborted: Sequence[tuple[int, int]], start: int, stop: int
    ) -> int:
        """Take the committed messages in [start, stop). Returns the offset to go on from.

        `aborted` has the producer and the first offset of each aborted transaction.
        """
        batches, position, end, base = MemoryRecords(data), start, 0, partition << OFFSET_BITS
        to_come, aborting = deque(sorted(aborted, key=lambda each: each[1])), set()
        while batches.has_next() and position < stop:
            batch, at = batches.next_batch(), end
            _, length, _, version, checksum = _UNCHECKED.unpack_from(data, at)
            end = at + _BEFORE_LENGTH + length
            if (
                version != _FORMAT
                or google_crc32c.value(data[at + _UNCHECKED.size : end]) != checksum
            ):
                raise RunError(f"the batch after offset {position} is damaged, or from Kafka 0.10")
            while to_come and to_come[0][1] <= batch.base_offset:
                aborting.add(to_come.popleft()[0])
            if batch.is_control_batch:
                if any(ControlRecord.parse(marker.key) == ABORT_MARKER for marker in batch):
                    aborting.discard(batch.producer_id)
            elif not (batch.is_transactional and batch.producer_id in aborting):
                payload, decompress = (
                    memoryview(data)[at + _HEADER : end],
                    _DECOMPRESS[batch.compression_type],
                )
                self._payloads.append(decompress(bytes(payload)) if decompress else payload)
                count = _CHECKED.unpack_from(data, at + _UNCHECKED.size)[-1]
                stamp = batch.max_timestamp if batch.timestamp_type else batch.first_timestamp
                told = count, base + batch.base_offset, stamp, batch.timestamp_type
                self._batches.append((*told, base + start, base + stop))
            # A batch keeps its last offset even when compaction has removed that message.
            position = max(position, min(batch.next_offset, stop))
        return position

    def arrays(self, *, keys: bool) -> tuple[Any, Ints, Ints, Any]:
        """The values, positions, timestamps and, if wanted, keys."""
        data = np.frombuffer(b"".join(self._payloads), np.uint8)
        batches = np.array(self._batches, np.int64).reshape(-1, len(framing.BATCH_FIELDS))
        found = np.empty((len(framing.RECORD_FIELDS), batches[:, framing.COUNT].sum()), np.int64)
        if (count := framing.find(data, batches, found)) < 0:
            raise RunError("the broker sent a batch whose records do not fit it")
        positions, stamps, key_at, key_length, value_at, value_length = found[:, :count]

        def gathered(starts: Ints, lengths: Ints) -> Any:
            fill = partial(framing.gather, data, starts, lengths)
            return columns.filled_array(count, int(lengths.sum()) + count, fill)

        return (
            gathered(value_at, value_length),
            positions,
            stamps,
            gathered(key_at, key_length) if keys else None,
        )


class _Batch:
    """What aiokafka's producer needs of a batch. `buffer` has room for the header."""

    def __init__(self, buffer: Bytes, count: int, timestamp: int, *, transactional: bool) -> None:
        self._buffer, self._count = buffer, count
        self._front = _TRANSACTIONAL * transactional, count - 1, timestamp, timestamp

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
        checksum = google_crc32c.value(bytes(buffer[_UNCHECKED.size :]))
        _UNCHECKED.pack_into(buffer, 0, 0, len(buffer) - _BEFORE_LENGTH, -1, _FORMAT, checksum)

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
) -> list[tuple[int, Any]]:
    """(partition, batch) pairs, the partitions taking turns so that requests carry several."""
    keys = pa.nulls(len(values), pa.large_binary()) if keys is None else keys
    messages = (*_parts(keys), *_parts(values))
    sizes = messages[2] + messages[5] + framing.OVERHEAD

    def batches(partition: int, rows: Ints) -> Iterator[tuple[int, _Batch]]:
        left = int(sizes[rows].sum())
        while len(rows):
            buffer = np.empty(_HEADER + max(min(left, limit - _HEADER), sizes[rows[0]]), np.uint8)
            count, size = framing.frame(rows, *messages, buffer[_HEADER:])
            yield (
                partition,
                _Batch(buffer[: _HEADER + size], count, timestamp, transactional=transactional),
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
