"""Record batches to arrays and back.

aiokafka carries the batches. But it would make a Python object of each message, under the GIL,
which costs more than all the rest of a job, and it would unpack a batch of any size at once. Its
private names that we use for messages are all here, and tested against its public API and against
librdkafka.
"""

import io
import struct
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any

import cramjam
import google_crc32c
import numpy as np
import pyarrow as pa
from aiokafka import codec

from streamjoin.connectors.base import Headers
from streamjoin.connectors.headers import header_bytes
from streamjoin.connectors.kafka import framing
from streamjoin.connectors.kafka.protocol import NO_EPOCH, Answer
from streamjoin.data import columns, slices
from streamjoin.data.batch import OFFSET_BITS
from streamjoin.errors import RunError
from streamjoin.kernels.arrays import Bytes, Ints

# A batch begins with its offset, length, leader epoch, format and CRC. What the CRC covers begins
# with its attributes, last offset, first and last timestamps, producer, epoch, sequence and count.
_UNCHECKED, _CHECKED = struct.Struct(">qiibI"), struct.Struct(">hiqqqhii")
_HEADER = _UNCHECKED.size + _CHECKED.size
_BEFORE_LENGTH, _FORMAT = 12, 2
_CODEC, _BROKER_STAMPED, _TRANSACTIONAL, _CONTROL = 0x7, 0x8, 0x10, 0x20
_CODECS = {1: "gzip", 2: "snappy", 3: "lz4", 4: "zstd"}
# A fetch starts on no more compressed batches once it has this much, and takes no more than this
# of one batch, unless that is a single message.
_UNPACKED_BYTES = 4 << 20


class _Compressed:
    """One batch's records, unpacked a piece at a time."""

    def __init__(self, payload: memoryview, name: str, count: int) -> None:
        # Snappy has no stream, but it packs at most 22 to 1.
        self._stream = (
            io.BytesIO(codec.snappy_decode(payload))
            if name == "snappy"
            else pa.CompressedInputStream(pa.BufferReader(payload), name)
        )
        self._rest, self.count = b"", count

    def piece(self, stop: int) -> tuple[Any, int, int | None]:
        """Whole records, their number, and unless they are the last, the offset after them."""
        data, size = self._rest, _UNPACKED_BYTES
        while True:
            data += self._stream.read(max(size - len(data), 0))
            if len(data) < size:
                count, self.count = self.count, 0
                return data, count, None
            count, used, reached = framing.whole(np.frombuffer(data, np.uint8), self.count, stop)
            if reached:
                self._rest, self.count = data[used:], self.count - count
                return memoryview(data)[:used], count, reached if self.count else None
            size *= 2


class Batches:
    """What a broker sent of one partition. Its committed messages go into one or more fetches."""

    def __init__(self, answer: Answer, start: int) -> None:
        self.position, self.epoch, self.end = start, NO_EPOCH, answer.end
        self._data, self._base, self._at = answer.batches, answer.partition << OFFSET_BITS, 0
        self._to_come = deque(sorted(answer.aborted, key=lambda each: each[1]))
        self._aborting: set[int] = set()
        self._compressed: _Compressed | None = None
        # The bytes that are not yet unpacked.
        self.left = len(self._data)

    def unpack(self, records: "Records", stop: int) -> None:
        """Add the messages from `position` to `stop`, or as many as `records` has room for."""
        data, base, start = self._data, self._base, self.position
        while self.left >= _HEADER and self.position < stop:
            offset, length, epoch, version, checksum = _UNCHECKED.unpack_from(data, self._at)
            checked, end = self._at + _UNCHECKED.size, self._at + _BEFORE_LENGTH + length
            if end > len(data):
                break
            if records.full:
                return
            if not self._compressed and (
                version != _FORMAT or google_crc32c.value(data[checked:end]) != checksum
            ):
                raise RunError(f"the batch after offset {start} is damaged, or from Kafka 0.10")
            flags, last, first_stamp, last_stamp, producer, _, _, count = _CHECKED.unpack_from(
                data, checked
            )
            payload, reached = memoryview(data)[self._at + _HEADER : end], None
            if self._is_committed(offset, flags, producer) and count:
                if flags & _CODEC:
                    payload, count, reached = self._piece(
                        records, payload, flags, count, stop - offset
                    )
                    if reached is not None and offset + reached <= start:
                        continue
                    records.unpacked += len(payload)
                by_broker = flags & _BROKER_STAMPED
                stamp = last_stamp if by_broker else first_stamp
                records.add(
                    payload, (count, base + offset, stamp, by_broker, base + start, base + stop)
                )
            # A batch keeps its last offset even when compaction has removed that message.
            after = offset + (last + 1 if reached is None else reached)
            self.position, self.epoch = max(self.position, min(after, stop)), epoch
            if reached is None:
                self._at, self.left, self._compressed = end, len(data) - end, None
        if not self._compressed:
            self.left = 0

    def _is_committed(self, offset: int, flags: int, producer: int) -> bool:
        while self._to_come and self._to_come[0][1] <= offset:
            self._aborting.add(self._to_come.popleft()[0])
        if flags & _CONTROL:
            # A producer has one transaction at a time, so its next marker ends the aborted one.
            self._aborting.discard(producer)
            return False
        return not (flags & _TRANSACTIONAL and producer in self._aborting)

    def _piece(
        self, records: "Records", payload: memoryview, flags: int, count: int, stop: int
    ) -> tuple[Any, int, int | None]:
        try:
            name = _CODECS[flags & _CODEC]
            if not self._compressed and (whole := records.decompress(payload, name)) is not None:
                return whole, count, None
            self._compressed = self._compressed or _Compressed(payload, name, count)
            return self._compressed.piece(stop)
        except (KeyError, OSError, cramjam.DecompressionError):
            raise RunError(f"the batch after offset {self.position} cannot be unpacked") from None


class Records:
    """Messages gathered from the partitions of one fetch."""

    def __init__(self) -> None:
        self._payloads: list[Any] = []
        self._batches: list[tuple[int, ...]] = []
        self.unpacked = 0

    @property
    def full(self) -> bool:
        return self.unpacked >= _UNPACKED_BYTES

    @cached_property
    def _room(self) -> Bytes:
        return np.empty(2 * _UNPACKED_BYTES, np.uint8)

    def decompress(self, payload: memoryview, name: str) -> Any:
        """A whole batch, or None if it is too large. A stream costs a small one twice as much."""
        if name == "snappy":
            return None
        room = self._room[self.unpacked : self.unpacked + _UNPACKED_BYTES]
        try:
            return room.data[: getattr(cramjam, name).decompress_into(payload, room)]
        except cramjam.DecompressionError:
            return None

    def add(self, payload: Any, told: tuple[int, ...]) -> None:
        """`told` has `framing.BATCH_FIELDS`."""
        self._payloads.append(payload)
        self._batches.append(told)

    def arrays(self, *, keys: bool, headers: bool = False) -> tuple[Any, Ints, Ints, Any, Any]:
        """The values, positions, timestamps and, if wanted, keys and headers."""
        data = np.frombuffer(b"".join(self._payloads), np.uint8)
        batches = np.array(self._batches, np.int64).reshape(-1, len(framing.BATCH_FIELDS))
        found = np.empty((len(framing.RECORD_FIELDS), batches[:, framing.COUNT].sum()), np.int64)
        if (count := framing.find(data, batches, found)) < 0:
            raise RunError("the broker sent a batch whose records do not fit it")
        positions, stamps, key_at, key_length, value_at, value_length, end = found[:, :count]

        gathered = partial(slices.gathered, data)
        return (
            gathered(value_at, value_length),
            positions,
            stamps,
            gathered(key_at, key_length) if keys else None,
            gathered(at := value_at + value_length.clip(0), end - at) if headers else None,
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
            room = max(min(left, limit - _HEADER), sizes[rows[0]] + len(own) - 1)
            buffer = np.empty(_HEADER + room, np.uint8)
            count, size = framing.frame(rows, *messages, own, buffer[_HEADER:])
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
