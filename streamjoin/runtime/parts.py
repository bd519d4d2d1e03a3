"""Messages of any size, on topics that take about 1 MB: a long one travels as numbered parts.

A part's key is `part/N/` and the message's key. Its value starts with the message's id, N and the
number of parts. The message counts as being where its first part is, and only if it has them all.
"""

import secrets
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl
import pyarrow as pa

from streamjoin.connectors.base import (
    NO_STOP,
    Cluster,
    Fetch,
    Message,
    Reader,
    Writer,
    messages_of,
    send_each,
)

Envelope = tuple[int, str, bytes]

_PREFIX = b"part/"
_HEADER = struct.Struct(">8sII")
_MOST_BYTES, _FRAMING = 1 << 20, 256
_TOMBSTONE_BYTES = 16 << 10
# What is being sent is held several times over.
_BYTES_AT_ONCE = 8 << 20
# Without transactions, a writer may die between two parts. We wait this many seconds for the next.
_PATIENCE = 30


async def send(
    cluster: Cluster,
    writer: Writer,
    topic: str,
    messages: Sequence[Envelope],
    most_bytes: int = _MOST_BYTES,
) -> int:
    """Returns how many it sent, counting each part."""
    limit = min(await cluster.batch_limit(topic), most_bytes)
    waiting: list[Envelope] = []
    count = size = 0
    for part in (part for each in messages for part in _split(*each, limit)):
        if size > _BYTES_AT_ONCE:
            await send_each(writer, topic, waiting, limit)
            waiting, size = [], 0
        waiting.append(part)
        count, size = count + 1, size + len(part[2])
    await send_each(writer, topic, waiting, limit)
    return count


async def delete(writer: Writer, topic: str, partition: int, sent: Mapping[str, int]) -> None:
    """Send tombstones for the messages with these keys, which had so many parts each."""
    keys = [
        _part_key(key, number) if count > 1 else key
        for key, count in sent.items()
        for number in range(count)
    ]
    nothing = pl.Series(dtype=pl.Binary).clear(len(keys))
    places = np.full(len(keys), partition)
    await writer.send(topic, writer.pack(places, pl.Series(keys), nothing, _TOMBSTONE_BYTES))


def _part_key(key: str, number: int) -> str:
    return f"{_PREFIX.decode()}{number}/{key}"


def _split(partition: int, key: str, value: bytes, limit: int) -> Iterator[Envelope]:
    room = max(limit - _FRAMING - len(key.encode()), _FRAMING)
    if len(value) <= room:
        yield partition, key, bytes(value)
        return
    name, starts = secrets.token_bytes(8), range(0, len(value), room)
    for number, start in enumerate(starts):
        part = _HEADER.pack(name, number, len(starts)) + memoryview(value)[start : start + room]
        yield partition, _part_key(key, number), part


class Joiner:
    """Puts one partition's messages together, in the order of their first parts."""

    def __init__(self, messages: Iterable[Message]) -> None:
        self._messages: list[tuple[Message, list[bytes] | None, int]] = []
        # The parts so far of each message that lacks some, and how many it has in all.
        self.unfinished: dict[bytes, tuple[list[bytes], int]] = {}
        for message in messages:
            if not _is_part(message):
                self._messages.append((message, None, 0))
                continue
            assert message.key and message.value
            name, number, count = _HEADER.unpack_from(message.value)
            if not number:
                self.unfinished[name] = [], count
                whole = message._replace(key=message.key.split(b"/", 2)[2])
                self._messages.append((whole, *self.unfinished[name]))
            self.complete(message)

    def complete(self, message: Message) -> bool:
        """Returns whether it was the next part of an unfinished message."""
        if not (_is_part(message) and message.value):
            return False
        name, number, count = _HEADER.unpack_from(message.value)
        if name not in self.unfinished or len(parts := self.unfinished[name][0]) != number:
            return False
        parts.append(message.value[_HEADER.size :])
        if len(parts) == count:
            del self.unfinished[name]
        return True

    def messages(self) -> list[Message]:
        return [
            message if parts is None else message._replace(value=b"".join(parts))
            for message, parts, count in self._messages
            if parts is None or len(parts) == count
        ]


def _is_part(message: Message) -> bool:
    return bool(message.key and message.key.startswith(_PREFIX))


class JoiningReader:
    """Reads one partition, and on beyond a fetch for the rest of a message that begins in it.

    So the same offsets always give the same messages, wherever a fetch happens to end.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    async def fetch(self, wanted: Mapping[int, tuple[int, int]], wait: float) -> Fetch:
        fetch = await self._reader.fetch(wanted, wait)
        if not len(fetch.positions) or not any(
            key.startswith(_PREFIX) for key in fetch.keys.to_pylist()
        ):
            return fetch
        ((partition, mark),) = fetch.marks.items()
        joiner, position, waited = Joiner(messages_of(fetch)), mark.next, 0
        while joiner.unfinished and waited < _PATIENCE:
            further = await self._reader.fetch({partition: (position, NO_STOP)}, 1)
            if reached := further.marks.get(partition):
                found = sum(map(joiner.complete, messages_of(further)))
                waited = 0 if found else waited + (position == reached.end)
                position = reached.next
        messages = joiner.messages()
        return replace(
            fetch,
            positions=np.array([partition * NO_STOP + each.offset for each in messages], np.int64),
            keys=pa.array([each.key for each in messages], pa.large_binary()),
            content=pa.array([each.value for each in messages], pa.large_binary()),
            timestamps=None,
        )

    async def close(self) -> None:
        await self._reader.close()
