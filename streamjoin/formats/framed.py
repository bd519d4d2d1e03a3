"""Messages that name their schema in a registry: at their start, or in a header."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.formats.binary import scan
from streamjoin.formats.binary.fields import Schema
from streamjoin.formats.binary.scan import GUID_BYTES, ID_BYTES
from streamjoin.kernels.arrays import Bytes, Ints


class Name(NamedTuple):
    """What a registry is asked for. An id means something only in its subject's context."""

    subject: str | None
    # A zero byte and the id, or a one and a GUID.
    frame: bytes


class MessageTypes(Protocol):
    def at(self, indexes: list[int]) -> Schema | None: ...


@dataclass(frozen=True)
class Registered:
    """A schema from the registry. If it is neither Avro nor Protobuf, its messages are JSON."""

    schema: Schema | None = None
    protobuf: MessageTypes | None = None
    # Why its messages cannot be read.
    fault: str | None = None


class Group(NamedTuple):
    """Messages that name the same schema, or none."""

    name: Name | None
    which: Ints
    # If a header names it: what that holds after the frame.
    header_rest: bytes | None = None


def groups(messages: Any, headers: Any, subjects: Mapping[str | None, Ints]) -> Iterator[Group]:
    """`subjects` has each one's messages. Tombstones are in no group."""
    offsets, data, present = columns.parts(messages)
    ids = np.empty(len(messages), np.int64)
    scan.frames(offsets, data, present, ids)
    for subject, which in subjects.items():
        which = which if present.all() else which[present[which]]
        if headers is not None:
            named = columns.parts(headers)[2][which]
            for header, own in _by_value(pl.Series(headers), which[named]):
                size = GUID_BYTES if header.startswith(b"\1") else ID_BYTES
                yield Group(Name(subject, header[:size]), own, header[size:])
            which = which[~named]
        for number, own in _by_number(ids[which], which):
            if number == scan.BY_GUID:
                frames = _by_value(pl.Series(messages).bin.head(GUID_BYTES), own)
                yield from (Group(Name(subject, frame), some) for frame, some in frames)
            else:
                yield Group(Name(subject, number.to_bytes(ID_BYTES)) if number >= 0 else None, own)


def message_types(
    group: Group, data: Bytes, starts: Ints, ends: Ints
) -> Iterator[tuple[list[int], Ints]]:
    """For Protobuf: the indexes of each type of message, and the places of those in the group.

    Indexes that are in the messages are taken off their `starts`. Damaged ones are empty.
    """
    paths = np.empty(len(starts), np.int64)
    if (rest := group.header_rest) is None:
        scan.message_indexes(data, starts, ends, paths)
    else:
        span = np.array([[0], [len(rest) or 1]])
        scan.message_indexes(np.frombuffer(rest or b"\0", np.uint8), span[0], span[1], paths)
        paths[:] = paths[0]
    for path, own in _by_number(paths, np.arange(len(paths))):
        places = range(0, max(path, 0).bit_length(), 12)
        yield [(path >> place) % 4096 - 1 for place in places], own


def _by_number(numbers: Ints, which: Ints) -> Iterator[tuple[int, Ints]]:
    if len(numbers) and (numbers == numbers[0]).all():
        yield int(numbers[0]), which
    elif len(numbers):
        order = np.argsort(numbers, kind="stable")
        different, firsts = np.unique(numbers[order], return_index=True)
        yield from zip(different.tolist(), np.split(which[order], firsts[1:]), strict=True)


def _by_value(values: pl.Series, which: Ints) -> Iterator[tuple[bytes, Ints]]:
    rows = pl.DataFrame({"value": values.gather(which), "which": which})
    for (value,), own in rows.group_by("value", maintain_order=True):
        yield value, own["which"].to_numpy(writable=True)
