"""Kernels for the records inside a Kafka batch, so that no message becomes a Python object.

A record is its length, a byte of attributes, its timestamp and offset less the batch's, its key,
its value and its headers. Numbers are zigzag varints, and a length of -1 is null.
"""

import numpy as np

from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Ints
from streamjoin.kernels.compiling import inlined, kernel

# The most that framing adds to a message without headers.
OVERHEAD = 22

# What is told of each batch. In one that the broker stamped, every record has its TIMESTAMP.
COUNT, BASE_OFFSET, TIMESTAMP, BROKER_STAMPED, START, STOP = BATCH_FIELDS = range(6)
# What is found of each record.
OFFSET, STAMP, KEY_AT, KEY_LENGTH, VALUE_AT, VALUE_LENGTH, END_AT = RECORD_FIELDS = range(7)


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


@kernel
def find(data: Bytes, batches: Ints, found: Ints) -> int:
    """Locate the records with offsets in their batch's [START, STOP). Returns -1 if damaged."""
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
            found[OFFSET, n], found[END_AT, n] = batch[BASE_OFFSET] + further, end
            found[STAMP, n] = batch[TIMESTAMP] + (0 if batch[BROKER_STAMPED] else later)
            n, at = n + (batch[START] <= found[OFFSET, n] < batch[STOP]), end
    return n


@kernel
def whole(data: Bytes, most: int, stop: int) -> tuple[int, int, int]:
    """Of a batch's records, those at the start of `data` that are whole, up to offset `stop`.

    Returns their number, their size and the offset after them. Offsets count from the batch's.
    """
    at = reached = 0
    for n in range(most):
        length, body = _varint(data, at)
        if length <= 0 or body + length > len(data) or reached >= stop:
            return n, at, reached
        further, _ = _varint(data, _varint(data, body + 1)[1])
        if further >= stop:
            return n, at, stop
        at, reached = body + length, further + 1
    return most, at, reached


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
