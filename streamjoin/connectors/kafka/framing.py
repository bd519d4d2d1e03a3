"""Kernels for Kafka's batches and records, so that neither becomes a Python object.

A batch begins with its offset, length, leader epoch, format and CRC. What the CRC covers begins
with its attributes, last offset, first and last timestamps, producer, epoch, sequence and count.

A record is its length, a byte of attributes, its timestamp and offset less the batch's, its key,
its value and its headers. Numbers are zigzag varints, and a length of -1 is null.
"""

import numpy as np

from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Ints, Ints2D
from streamjoin.kernels.compiling import inlined, kernel

# The most that framing adds to a message without headers.
OVERHEAD = 22

HEADER, BEFORE_LENGTH, UNCHECKED, FORMAT = 61, 12, 21, 2
CODEC, BROKER_STAMPED, TRANSACTIONAL, CONTROL = 0x7, 0x8, 0x10, 0x20
# The four bytes whose CRC-32C is 0.
_CRC_RESET = 0x9BE09BAB
_XERIAL, _XERIAL_HEADER = int.from_bytes(b"\x82SNAPPY\0", "little"), 16

# What is found of each batch. AT and LENGTH are of its records' bytes. In a batch that the broker
# stamped, every record has its TIMESTAMP.
COUNT, FIRST, AFTER, TIMESTAMP, FLAGS, PRODUCER, EPOCH, AT, LENGTH = BATCH_FIELDS = range(9)
# What is found of each record.
RECORD_FIELDS = range(8)
OFFSET, STAMP, KEY_AT, KEY_LENGTH, VALUE_AT, VALUE_LENGTH, HEADERS_AT, HEADERS_LENGTH = (
    RECORD_FIELDS
)


@inlined
def _varint(data: Bytes, at: int) -> tuple[int, int]:
    """The number, and the position after it."""
    number = shift = 0
    while at < len(data):
        byte = int(data[np.uint64(at)])
        number, shift, at = number | (byte & 0x7F) << shift, shift + 7, at + 1
        if byte < 0x80:
            break
    return number >> 1 ^ -(number & 1), at


@inlined
def _big_endian(data: Bytes, at: int, length: int) -> int:
    number = int(np.int8(data[np.uint64(at)]))
    for i in range(at + 1, at + length):
        number = number << 8 | bytewise.byte_at(data, i)
    return number


@kernel
def list_batches(data: Bytes, batches: Ints2D, checked: Bytes) -> tuple[int, int]:
    """The number of whole batches, or -1 if one is damaged; and how much of `checked` they fill.

    That gets what each CRC covers, and then four bytes that bring a right CRC back to its start.
    So one CRC checks them all: it must be 0.
    """
    at = n = filled = 0
    while at + UNCHECKED <= len(data):
        end = at + BEFORE_LENGTH + _big_endian(data, at + 8, 4)
        if data[at + 16] != FORMAT or end < at + HEADER:
            return -1, 0
        if end > len(data):
            break
        batch, flags = batches[n], _big_endian(data, at + 21, 2)
        batch[FIRST], batch[EPOCH] = _big_endian(data, at, 8), _big_endian(data, at + 12, 4)
        # A batch keeps its last offset even when compaction has removed that message.
        batch[AFTER] = batch[FIRST] + _big_endian(data, at + 23, 4) + 1
        batch[TIMESTAMP] = _big_endian(data, at + (35 if flags & BROKER_STAMPED else 27), 8)
        batch[FLAGS], batch[PRODUCER] = flags, _big_endian(data, at + 43, 8)
        batch[COUNT] = 0 if flags & CONTROL else _big_endian(data, at + 57, 4)
        batch[AT], batch[LENGTH] = at + HEADER, end - at - HEADER
        filled = bytewise.copy(data, at + UNCHECKED, end - at - UNCHECKED, checked, filled)
        reset = _big_endian(data, at + 17, 4) ^ _CRC_RESET
        for i in range(4):
            checked[filled + i] = reset >> 8 * i & 0xFF
        at, n, filled = end, n + 1, filled + 4
    return n, filled


@kernel
def skip_aborted(batches: Ints2D, aborted: Ints2D) -> None:
    """`aborted` has each such transaction's producer and first offset."""
    for transaction in aborted:
        for batch in batches:
            if batch[PRODUCER] == transaction[0] and batch[FIRST] >= transaction[1]:
                # A producer has one transaction at a time, so its next marker ends this one.
                if batch[FLAGS] & CONTROL:
                    break
                batch[COUNT] *= not batch[FLAGS] & TRANSACTIONAL


@kernel
def codec_run(batches: Ints2D, stop: int) -> tuple[int, int]:
    """How many batches in a row begin before `stop` and have one codec; and that codec."""
    codec = -1
    for n, batch in enumerate(batches):
        # One that begins later is taken if it is the first: it shows that nothing lies between.
        is_late = n > 0 and batch[FIRST] >= stop
        if is_late or (batch[COUNT] and codec not in (-1, batch[FLAGS] & CODEC)):
            return n, max(codec, 0)
        codec = batch[FLAGS] & CODEC if batch[COUNT] else codec
    return len(batches), max(codec, 0)


@kernel
def join_payloads(data: Bytes, batches: Ints2D, out: Bytes) -> int:
    at = 0
    for batch in batches:
        at = bytewise.copy(data, batch[AT], batch[LENGTH] if batch[COUNT] else 0, out, at)
    return at


@kernel
def join_snappy(data: Bytes, batches: Ints2D, out: Bytes) -> tuple[int, int]:
    """Write all their blocks as one. Returns its size or -1, and what it unpacks to.

    A block is its unpacked size and then steps that only look back, so steps can be joined.
    librdkafka sends one block, and Java a header and blocks that each follow their length.
    """
    filled, total = 5, 0
    for batch in batches:
        at, end = batch[AT], batch[AT] + (batch[LENGTH] if batch[COUNT] else 0)
        framed = end - at >= _XERIAL_HEADER and bytewise.word(data, at, 8) == _XERIAL
        at += _XERIAL_HEADER * framed
        while at + 4 * framed < end:
            stop = at + 4 + _big_endian(data, at, 4) if framed else end
            size, steps = bytewise.varint(data, at + 4 * framed, min(stop, end))
            # It packs at most 22 to 1.
            if steps < 0 or stop > end or not 0 <= size <= 22 * (stop - steps):
                return -1, 0
            filled = bytewise.copy(data, steps, stop - steps, out, filled)
            at, total = stop, total + size
    for i in range(5):
        out[i] = total >> 7 * i & 0x7F | (0x80 if i < 4 else 0)
    return filled, total


@kernel
def find(data: Bytes, batches: Ints2D, start: int, found: Ints2D) -> int:
    """Locate the records from the offset `start` on. Returns -1 if damaged."""
    at = n = 0
    for batch in batches:
        for _ in range(batch[COUNT]):
            length, at = _varint(data, at)
            end = at + length
            later, at = _varint(data, at + 1)
            further, at = _varint(data, at)
            found[KEY_LENGTH, n], found[KEY_AT, n] = key_length, at = _varint(data, at)
            found[VALUE_LENGTH, n], found[VALUE_AT, n] = size, at = _varint(
                data, at + max(key_length, 0)
            )
            if not (max(key_length, size) <= length and at + max(size, 0) <= end <= len(data)):
                return -1
            at += max(size, 0)
            found[HEADERS_AT, n], found[HEADERS_LENGTH, n] = at, end - at
            found[OFFSET, n] = batch[FIRST] + further
            found[STAMP, n] = batch[TIMESTAMP] + (0 if batch[FLAGS] & BROKER_STAMPED else later)
            n, at = n + (found[OFFSET, n] >= start), end
    return n


@kernel
def whole(data: Bytes, batches: Ints2D, stop: int) -> tuple[int, int, int, int]:
    """Of these batches' records, those at the start of `data` that are whole, up to offset `stop`.

    Returns how many batches that finishes, how many records of the next it has, their size, and
    the offset after them.
    """
    at = reached = 0
    for finished, batch in enumerate(batches):
        for n in range(batch[COUNT]):
            length, body = _varint(data, at)
            if length <= 0 or body + length > len(data):
                return finished, n, at, min(reached, stop)
            further, _ = _varint(data, _varint(data, body + 1)[1])
            if batch[FIRST] + further >= stop:
                return finished, n, at, stop
            at, reached = body + length, batch[FIRST] + further + 1
        reached = batch[AFTER]
    return len(batches), 0, at, min(reached, stop)


@inlined
def _put(number: int, out: Bytes, at: int) -> int:
    number = number << 1 ^ number >> 63
    while number >= 0x80:
        out[np.uint64(at)], number, at = number & 0x7F | 0x80, number >> 7, at + 1
    out[np.uint64(at)] = number
    return at + 1


@inlined
def _width(number: int) -> int:
    return 1 + (number >= 1 << 6) + (number >= 1 << 13) + (number >= 1 << 20) + (number >= 1 << 27)


@kernel
def frame(
    rows: Ints,
    key_offsets: Ints,
    keys: Bytes,
    key_lengths: Ints,
    value_offsets: Ints,
    values: Bytes,
    value_lengths: Ints,
    headers: Bytes,
    out: Bytes,
) -> tuple[int, int]:
    """Write these rows as one batch's records, while they fit. Returns how many, and their size."""
    at = 0
    for n, row in enumerate(rows):
        key, value = key_lengths[row], value_lengths[row]
        if at + OVERHEAD + len(headers) - 1 + key + value > len(out):
            return n, at
        length = (
            2 + len(headers) + _width(n) + _width(key) + max(key, 0) + _width(value) + max(value, 0)
        )
        # No attributes, and the batch's own timestamp.
        at = _put(n, out, _put(0, out, _put(0, out, _put(length, out, at))))
        at = bytewise.copy(keys, key_offsets[row], key, out, _put(key, out, at))
        at = bytewise.copy(values, value_offsets[row], value, out, _put(value, out, at))
        for i in range(len(headers)):
            out[np.uint64(at + i)] = headers[i]
        at += len(headers)
    return len(rows), at
