"""Record batches to arrays and back, through aiokafka's compiled reader and builder.

Its public API makes a Python object and a coroutine step for each message, which costs several
times what the rest of a job does. Every private name of aiokafka's that we use for messages is
here, and the contract tests compare what they give with its public API.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np
import polars as pl
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.memory_records import MemoryRecords

from streamjoin.errors import RunError
from streamjoin.windows.arrays import Ints

# The most that framing adds to a message, and to a batch.
MESSAGE_OVERHEAD, BATCH_OVERHEAD = 22, 64


@dataclass
class Records:
    """Messages gathered from the partitions of one fetch."""

    with_keys: bool
    values: list[bytes | None] = field(default_factory=list)
    keys: list[bytes | None] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    timestamps: list[int] = field(default_factory=list)

    def add(self, data: bytes, aborted: Sequence[tuple[int, int]], start: int, stop: int) -> int:
        """Take the committed messages in [start, stop). Returns the offset to go on from.

        `aborted` has the producer and the first offset of each aborted transaction.
        """
        batches, position = MemoryRecords(data), start
        to_come, aborting = deque(sorted(aborted, key=lambda each: each[1])), set()
        while batches.has_next() and position < stop:
            batch = batches.next_batch()
            if not batch.validate_crc():
                raise RunError(f"the broker sent a damaged batch after offset {position}")
            while to_come and to_come[0][1] <= batch.base_offset:
                aborting.add(to_come.popleft()[0])
            if batch.is_control_batch:
                if any(ControlRecord.parse(marker.key) == ABORT_MARKER for marker in batch):
                    aborting.discard(batch.producer_id)
            elif not (batch.is_transactional and batch.producer_id in aborting):
                records = list(batch)
                if batch.base_offset < position or batch.next_offset > stop:
                    records = [each for each in records if position <= each.offset < stop]
                self.values += map(attrgetter("value"), records)
                self.keys += map(attrgetter("key"), records) if self.with_keys else ()
                self.offsets += map(attrgetter("offset"), records)
                self.timestamps += [each.timestamp or -1 for each in records]
            # A batch keeps its last offset even when compaction has removed that message.
            position = max(position, min(batch.next_offset, stop))
        return position


def build(
    partitions: Ints,
    keys: pl.Series | None,
    values: pl.Series,
    limit: int,
    timestamp: int,
    *,
    transactional: bool,
) -> list[tuple[int, Any]]:
    """(partition, batch) pairs, the partitions taking turns so that requests carry several."""
    values = values.cast(pl.Binary)
    keys = values.clear(len(values)) if keys is None else keys.cast(pl.Binary)
    order = np.argsort(partitions.astype(np.int16), kind="stable")
    partitions, keys, values = partitions[order], keys[order], values[order]
    sizes = (values.bin.size().fill_null(0) + keys.bin.size().fill_null(0)).to_numpy()
    ends = np.cumsum(sizes + MESSAGE_OVERHEAD, dtype=np.int64)
    turns: dict[int, list[tuple[int, Any]]] = defaultdict(list)
    start = turn = 0
    while start < len(values):
        partition = int(partitions[start])
        turn = turn + 1 if start and partitions[start - 1] == partition else 0
        fitting = np.searchsorted(
            ends, (ends[start - 1] if start else 0) + limit - BATCH_OVERHEAD, "right"
        )
        end = int(min(max(fitting, start + 1), np.searchsorted(partitions, partition, "right")))
        batch = BatchBuilder(2**31 - 1, 0, is_transactional=int(transactional))
        messages = keys[start:end].to_list(), values[start:end].to_list()
        deque(
            map(
                batch._builder.append, range(end - start), repeat(timestamp), *messages, repeat([])
            ),
            0,
        )
        batch._relative_offset = end - start
        batch.close()
        turns[turn].append((partition, batch))
        start = end
    return [pair for turn in sorted(turns) for pair in turns[turn]]


class _Sequences(defaultdict[Any, int]):
    def __setitem__(self, partition: Any, number: int) -> None:
        super().__setitem__(partition, number & 0x7FFFFFFF)


def wrap_sequences(producer: Any) -> None:
    """After 2³¹ messages on a partition the broker expects 0, where aiokafka would go negative."""
    producer._txn_manager._sequence_numbers = _Sequences(int)
