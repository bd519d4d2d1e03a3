"""Fetched record batches to arrays.

aiokafka carries the batches. But it would make a Python object of each message, under the GIL,
which costs more than all the rest of a job, and it would unpack a batch of any size at once.
A sensor may send each message as a batch of its own, so nothing here is done batch by batch
either: neighbours with one codec are unpacked as one stream.
"""

from functools import cached_property
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa

from streamjoin.connectors.kafka import framing
from streamjoin.connectors.kafka.framing import AFTER, AT, COUNT, EPOCH, FIRST, LENGTH
from streamjoin.connectors.kafka.protocol import NO_EPOCH, Answer
from streamjoin.data import slices
from streamjoin.data.batch import OFFSET_BITS
from streamjoin.errors import RunError
from streamjoin.kernels.arrays import Bytes, Ints

_SNAPPY, _STREAMS = 2, {1: "gzip", 3: "lz4", 4: "zstd"}
# One partition has at least one part in so many of a fetch.
_MOST_SHARES = 16
# So that a few small messages are not given the room of a whole fetch.
_LIKELY_EXPANSION = 32


class _Run:
    """Neighbouring batches with one codec, unpacked a piece at a time."""

    def __init__(self, data: Bytes, batches: Ints, codec: int) -> None:
        self.batches, self.is_read = batches, False
        # What is unpacked and not yet taken, and the stream that unpacks more.
        self._rest: Bytes = np.empty(batches[:, LENGTH].sum() + 5, np.uint8)
        self._stream: Any = None
        if codec == _SNAPPY:
            size, unpacked = framing.join_snappy(data, batches, self._rest)
            plain = pa.decompress(self._rest[: max(size, 0)], unpacked, "snappy")
            self._rest = np.frombuffer(plain, np.uint8)
            return
        self._rest = self._rest[: framing.join_payloads(data, batches, self._rest)]
        self._most_at_once = _LIKELY_EXPANSION * len(self._rest)
        if codec:
            self._stream = pa.CompressedInputStream(pa.BufferReader(self._rest), _STREAMS[codec])
            self._rest = self._rest[:0]

    def piece(self, size: int, stop: int) -> tuple[Bytes, Ints, int]:
        """Whole records, the batches that they are of, and the offset after them."""
        while True:
            self._read(size)
            finished, more, used, reached = framing.whole(self._rest[:size], self.batches, stop)
            if reached:
                break
            if self.is_read:
                raise EOFError
            size *= 2
        taken, self.batches = self.batches[: finished + 1].copy(), self.batches[finished:]
        taken[finished:, COUNT] = more
        self.batches[:1, COUNT] -= more
        data, self._rest = self._rest[:used], self._rest[used:]
        # The last is the one whose leader epoch holds at that offset, even if it gave no record.
        is_within_next = not finished or reached > taken[finished - 1, AFTER]
        return data, taken[: finished + int(is_within_next)], reached

    def _read(self, size: int) -> None:
        while self._stream is not None and (held := len(self._rest)) < size:
            data = np.empty(min(size, 2 * held + self._most_at_once + 1), np.uint8)
            data[:held] = self._rest
            self._rest = data[: held + self._stream.readinto(data[held:])]
            if len(self._rest) < len(data):
                self._stream = None
        self.is_read = len(self._rest) < size


class Batches:
    """What a broker sent of one partition. Its committed messages go into one or more fetches."""

    def __init__(self, answer: Answer, start: int) -> None:
        self.position, self.epoch, self.end = start, NO_EPOCH, answer.end
        self._answer, self._data = answer, np.frombuffer(answer.batches, np.uint8)
        self._run: _Run | None = None
        # The bytes that are not yet unpacked.
        self.left = len(self._data)

    @cached_property
    def _waiting(self) -> Ints:
        """The batches that are in no run yet."""
        batches = np.empty((len(self._data) // framing.HEADER, len(framing.BATCH_FIELDS)), np.int64)
        checked = np.empty(len(self._data), np.uint8)
        count, size = framing.list_batches(self._data, batches, checked)
        if count < 0 or google_crc32c.value(checked[:size]):
            raise RunError(f"a batch after offset {self.position} is damaged, or from Kafka 0.10")
        if self._answer.aborted:
            framing.skip_aborted(batches[:count], np.array(self._answer.aborted, np.int64))
        return batches[:count]

    def unpack(self, records: "Records", stop: int) -> None:
        """Add the messages from `position` to `stop`, or as many as are its share of `records`."""
        start, room = self.position, records.share
        try:
            while self.left and room > 0 and self.position < stop and (run := self._next(stop)):
                data, batches, reached = run.piece(room, stop)
                if reached > start:
                    records.add(data, batches, self._answer.partition << OFFSET_BITS, start)
                    self.position, self.epoch = reached, int(batches[-1, EPOCH])
                    room = 0 if len(run.batches) else room - len(data)
        except (EOFError, KeyError, OSError, pa.ArrowInvalid):
            raise RunError(f"a batch after offset {self.position} cannot be unpacked") from None
        self._note_what_is_left(stop)

    def _next(self, stop: int) -> _Run | None:
        if not (self._run and len(self._run.batches)):
            count, codec = framing.codec_run(self._waiting, stop)
            batches, self._waiting = self._waiting[:count], self._waiting[count:]
            self._run = _Run(self._data, batches, codec) if count else None
        return self._run

    def _note_what_is_left(self, stop: int) -> None:
        run = self._run if self._run and len(self._run.batches) else None
        # Past `stop` it is fetched again if it is wanted, unless that means unpacking much again.
        if not self.left or (self.position >= stop and (not run or run.is_read)):
            self.left = 0
            return
        batches = run.batches if run else self._waiting
        self.left = len(self._data) - int(batches[0, AT]) + framing.HEADER if len(batches) else 0


class Records:
    """Messages gathered from the partitions of one fetch."""

    def __init__(self, size: int, partitions: int) -> None:
        """It takes about `size` bytes, unless a single message is more."""
        self._size, self.share = size, size // min(max(partitions, 1), _MOST_SHARES)
        self._found: list[tuple[Bytes, Ints]] = []
        # The bytes of its records, and about how many those took as the broker sent them.
        self.unpacked = self.packed = self.largest_batch = 0

    @property
    def full(self) -> bool:
        return self.unpacked >= self._size

    def add(self, payload: Bytes, batches: Ints, base: int, start: int) -> None:
        """A position is an offset plus `base`. Messages before `start` are not wanted."""
        batches[:, FIRST] += base
        found = np.empty((len(framing.RECORD_FIELDS), batches[:, COUNT].sum()), np.int64)
        if (count := framing.find(payload, batches, base + start, found)) < 0:
            raise RunError("the broker sent a batch whose records do not fit it")
        self._found.append((payload, found[:, :count]))
        sizes = batches[:, LENGTH] + framing.HEADER
        self.unpacked, self.packed = self.unpacked + len(payload), self.packed + int(sizes.sum())
        self.largest_batch = int(sizes.max(initial=self.largest_batch))

    def arrays(self, *, keys: bool, headers: bool = False) -> tuple[Any, Ints, Ints, Any, Any]:
        """The values, positions, timestamps and, if wanted, keys and headers."""

        def joined(field: int) -> Ints:
            return np.concatenate([np.empty(0, np.int64), *(f[field] for _, f in self._found)])

        def gathered(at: int, length: int) -> Any:
            return slices.joined([(data, found[at], found[length]) for data, found in self._found])

        return (
            gathered(framing.VALUE_AT, framing.VALUE_LENGTH),
            joined(framing.OFFSET),
            joined(framing.STAMP),
            gathered(framing.KEY_AT, framing.KEY_LENGTH) if keys else None,
            gathered(framing.HEADERS_AT, framing.HEADERS_LENGTH) if headers else None,
        )
