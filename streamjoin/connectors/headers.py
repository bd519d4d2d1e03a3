"""A message's headers, in Kafka's form: their number, then each name and value after its length."""

import io
from typing import Any

import numpy as np

from streamjoin.data import columns, slices
from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Bytes, Ints
from streamjoin.kernels.compiling import kernel

_MESSAGES_NAMED = 100


def header_bytes(*headers: tuple[str, bytes | None] | None) -> bytes:
    given = [header for header in headers if header]
    parts = (part for name, value in given for part in (name.encode(), value))
    sized = (_varint(-1) if part is None else _varint(len(part)) + part for part in parts)
    return _varint(len(given)) + b"".join(sized)


def _varint(number: int) -> bytes:
    number, written = number << 1 ^ number >> 63, bytearray()
    while number >= 0x80:
        written.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*written, number])


def header_names(headers: Any) -> list[str]:
    """The header names in the last few messages, except those that a schema registry adds."""
    names: dict[str, None] = {}
    for raw in () if headers is None else headers[-_MESSAGES_NAMED:].to_pylist():
        stream = io.BytesIO(raw or b"\0")
        for _ in range(_read_varint(stream)):
            names[stream.read(_read_varint(stream)).decode(errors="replace")] = None
            stream.read(max(_read_varint(stream), 0))
    return [name for name in names if not name.startswith("__")]


def _read_varint(stream: io.BytesIO) -> int:
    number = shift = 0
    while (byte := stream.read(1)) >= b"\x80":
        number, shift = number | (byte[0] & 0x7F) << shift, shift + 7
    number |= int.from_bytes(byte) << shift
    return number >> 1 ^ -(number & 1)


def header_values(headers: Any, name: str) -> Any:
    """Each message's last header of that name, as an Arrow array. None if no message has one."""
    if headers is None:
        return None
    offsets, data = columns.buffers(headers)
    if offsets[-1] - offsets[0] < len(name) or np.diff(offsets).max() <= 1:
        return None
    starts, lengths = np.empty((2, len(headers)), np.int64)
    _locate(offsets, data, np.frombuffer(name.encode(), np.uint8), starts, lengths)
    return slices.gathered(data, starts, lengths) if (lengths >= 0).any() else None


@kernel
def _locate(offsets: Ints, data: Bytes, name: Bytes, starts: Ints, lengths: Ints) -> None:
    for i in range(len(starts)):
        end, starts[i], lengths[i] = offsets[i + 1], 0, -1
        at = bytewise.zigzag(data, offsets[i], end)[1]
        while 0 <= at < end:
            size, first = bytewise.zigzag(data, at, end)
            if first < 0 or not 0 <= size < end - first:
                break
            length, at = bytewise.zigzag(data, first + size, end)
            if at < 0 or length > end - at:
                break
            if size == len(name) and bytewise.same(data, first, name, 0, size):
                starts[i], lengths[i] = at, max(length, -1)
            at += max(length, 0)
