"""Reading a Kafka topic by offset, whole record batches at a time.

What a reader remembers only saves work or finds faults: batches that it has fetched and not yet
unpacked, and the leader epoch of the last message that it gave of each partition.
"""

import asyncio
import time
from collections.abc import Mapping
from itertools import count
from typing import Any

from aiokafka import errors

from streamjoin.connectors.base import Bookmark, Fetch, LostInputError, Mark, TruncatedInputError
from streamjoin.connectors.kafka import protocol
from streamjoin.connectors.kafka.client import FAILURES, RETRY_SECONDS, Connection, cause_if_passing
from streamjoin.connectors.kafka.protocol import NO_EPOCH, Answer, Layout, PassingError, raise_for
from streamjoin.connectors.kafka.unpacking import Batches, Records
from streamjoin.windows.durations import SECOND

# Each fetch has a cost of its own, so it takes this many messages, within these sizes.
_MESSAGES_AT_ONCE, _SMALLEST_FETCH, _LARGEST_FETCH = 50_000, 4 << 20, 12 << 20
_LEAST_BYTES, _USUAL_BATCH_LIMIT = 16 << 10, 1 << 20
# Longer than this between two answers, and it is we who were away.
_LONGEST_GAP_SECONDS = 5
_SLOW_ANSWER_SECONDS = 1.0

_Wanted = Mapping[int, tuple[int, int]]


class KafkaReader:
    def __init__(
        self,
        connection: Connection,
        topic: str,
        *,
        keys: bool,
        headers: bool,
        after: Mapping[int, Bookmark],
    ) -> None:
        self._connection, self._topic, self._keys = connection, topic, keys
        self._headers = headers
        # A fetch that waits blocks its socket.
        self._client = connection.another()
        self._layout = Layout("", {}, {})
        # One request to each broker. A quiet broker's stays out while the others' come and go.
        self._asking: dict[int, tuple[asyncio.Task[Any], _Wanted]] = {}
        self._fetched: dict[int, Batches] = {}
        self._bookmarks = dict(after)
        # Since when each partition has gone unanswered, and for those that failed, when last.
        self._unanswered: dict[int, float] = {}
        self._failed: dict[int, float] = {}
        self._cause, self._returned = "", 0.0
        self._last_answer = self._in_touch_since = 0
        self._served: dict[int, int] = {}
        self._turns, self._size = count(1), _SMALLEST_FETCH
        # What to ask for, to have that much unpacked; and the least to ask of a partition.
        self._packed_size, self._least_share = _SMALLEST_FETCH, _USUAL_BATCH_LIMIT

    async def fetch(self, wanted: _Wanted, wait: float) -> Fetch:
        self._connection.check()
        for partition, (start, _) in wanted.items():
            if partition in self._fetched and self._fetched[partition].position != start:
                del self._fetched[partition]
        began = time.monotonic()
        # The time between two fetches is not the broker's.
        waited = {p: self._returned - since for p, since in self._unanswered.items()}
        self._unanswered = {p: began - waited.get(p, 0) for p in wanted if p not in self._fetched}
        try:
            await self._ask(wanted, wait)
        except FAILURES as error:
            self._fail(error, *self._unanswered)
            await asyncio.sleep(RETRY_SECONDS)
        self._returned = time.monotonic()
        since = min(self._unanswered.values(), default=self._returned)
        overdue = self._returned - since > wait + 2 * _SLOW_ANSWER_SECONDS
        cause = self._cause if self._failed else f"no answer to a read of {self._topic}"
        self._connection.outage.note(self, since if overdue else None, cause)

        now = time.time_ns()
        if not 0 <= now - self._last_answer < _LONGEST_GAP_SECONDS * SECOND:
            self._in_touch_since = now
        self._last_answer = 0 if self._failed or overdue else now
        if any(self._fetched[partition].left for partition in self._fetched.keys() & wanted):
            return await asyncio.to_thread(self._unpack, wanted, now)
        return self._unpack(wanted, now)

    def _fail(self, error: BaseException, *partitions: int) -> None:
        self._cause = cause_if_passing(error)
        self._failed |= dict.fromkeys(partitions, time.monotonic())

    async def _ask(self, wanted: _Wanted, wait: float) -> None:
        now = time.monotonic()
        self._failed = {p: at for p, at in self._failed.items() if p in self._unanswered}
        resting = {p for p, at in self._failed.items() if now - at < RETRY_SECONDS}
        stale = len(resting) < len(self._failed) or not wanted.keys() <= self._layout.leaders.keys()
        self._layout = await self._connection.layout(self._topic, fresh=stale) or self._layout
        in_hand = sum(self._fetched[p].left for p in self._fetched.keys() & wanted)
        by_node: dict[int, dict[int, tuple[int, int]]] = {}
        for partition in self._unanswered.keys() - resting if in_hand < self._packed_size else ():
            if (node := self._layout.leaders.get(partition, -1)) < 0:
                leaderless = f"partition {partition} of {self._topic} has no leader"
                self._fail(PassingError(leaderless), partition)
            elif node not in self._asking:
                by_node.setdefault(node, {})[partition] = wanted[partition]
        if in_hand >= self._packed_size:
            self._unanswered.clear()
        for node, own in by_node.items():
            request = self._client.send(node, self._request(own, 0 if in_hand else wait))
            self._asking[node] = asyncio.create_task(request), own
        if not in_hand:
            tasks = [task for task, _ in self._asking.values()]
            patience = RETRY_SECONDS if self._failed else wait + _SLOW_ANSWER_SECONDS
            if tasks:
                await asyncio.wait(tasks, timeout=patience, return_when="FIRST_COMPLETED")
            else:
                await asyncio.sleep(RETRY_SECONDS if self._failed else wait)
        for node in [node for node, (task, _) in self._asking.items() if task.done()]:
            self._collect(*self._asking.pop(node), wanted)

    def _request(self, wanted: _Wanted, wait: float) -> protocol.FetchCommitted:
        share = max(self._packed_size // len(wanted), self._least_share)
        spans = []
        # The broker fills its answer in this order, and only the first may exceed its share.
        for partition in self._in_turn(wanted):
            start, stop = wanted[partition]
            size = max(min(share, (stop - start) << 10), _LEAST_BYTES)
            spans.append((partition, start, self._epoch_before(partition, start), size))
        return protocol.FetchCommitted(
            self._topic, self._layout, spans, int(wait * 1000), self._packed_size
        )

    def _in_turn(self, wanted: _Wanted) -> list[int]:
        """The partitions, first those that have gone longest without giving messages."""
        return sorted(wanted, key=lambda partition: self._served.get(partition, 0))

    def _epoch_before(self, partition: int, offset: int) -> int:
        bookmark = self._bookmarks.get(partition)
        return bookmark.epoch if bookmark and bookmark.offset == offset else NO_EPOCH

    def _collect(self, task: asyncio.Task[Any], asked: _Wanted, wanted: _Wanted) -> None:
        # A former leader may answer after its successor has.
        needed = {p for p in asked.keys() & self._unanswered if wanted[p][0] == asked[p][0]}
        try:
            raise_for(getattr(task.result(), "error_code", 0), self._topic, reading=True)
        except FAILURES as error:
            self._fail(error, *needed)
            return
        for answer in protocol.answers(task.result()):
            if (partition := answer.partition) not in needed:
                continue
            try:
                self._check(answer, asked[partition][0])
            except FAILURES as error:
                self._fail(error, partition)
                continue
            self._fetched[partition] = Batches(answer, asked[partition][0])
            del self._unanswered[partition]
            self._failed.pop(partition, None)

    def _check(self, answer: Answer, offset: int) -> None:
        partition, subject = answer.partition, f"partition {answer.partition} of {self._topic}"
        if answer.error != errors.OffsetOutOfRangeError.errno and answer.diverges_at is None:
            raise_for(answer.error, subject, reading=True)
            return
        deposed = self._layout.epochs.get(partition, NO_EPOCH) < self._epoch_before(
            partition, offset
        )
        if deposed and time.monotonic() - self._unanswered[partition] < _LONGEST_GAP_SECONDS:
            raise PassingError(f"{subject} has a later leader than the one that answered")
        if answer.diverges_at is not None:
            raise TruncatedInputError(self._topic, partition, answer.diverges_at, offset)
        raise LostInputError(self._topic, partition, offset)

    def _unpack(self, wanted: _Wanted, now: int) -> Fetch:
        in_hand = sum(self._fetched[each].left > 0 for each in self._fetched.keys() & wanted)
        records, marks, epochs = Records(self._size, in_hand), {}, {}
        for partition in self._in_turn(wanted):
            batches = self._fetched.get(partition)
            if batches is None or (batches.left and records.full):
                continue
            start, stop = wanted[partition]
            batches.unpack(records, stop)
            marks[partition] = Mark(start, batches.position, batches.end)
            if batches.position > start:
                self._served[partition] = next(self._turns)
                self._bookmarks[partition] = Bookmark(batches.position, batches.epoch)
                epochs[partition] = batches.epoch
            if not batches.left:
                del self._fetched[partition]
        content, positions, stamps, keys, headers = records.arrays(
            keys=self._keys, headers=self._headers
        )
        if len(positions):
            fitting = _MESSAGES_AT_ONCE * records.unpacked // len(positions)
            self._size = min(max(fitting, _SMALLEST_FETCH), _LARGEST_FETCH)
            # A little less than fits, so that little is left over for the next fetch.
            packed = self._size * records.packed // records.unpacked * 7 // 8
            self._packed_size = min(max(packed, _USUAL_BATCH_LIMIT), self._size)
            # A share ends within a batch, which is then sent again.
            self._least_share = min(16 * records.largest_batch, _USUAL_BATCH_LIMIT)
        return Fetch(
            marks,
            content,
            positions,
            stamps,
            keys,
            headers=headers,
            at=now,
            in_touch_since=self._in_touch_since,
            partitions=len(self._layout.leaders),
            epochs=epochs,
        )

    async def close(self) -> None:
        self._connection.outage.note(self, None)
        tasks = [task for task, _ in self._asking.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._client.close()
