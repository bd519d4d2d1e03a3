"""Reading a Kafka topic by offset, whole record batches at a time."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from aiokafka import errors
from aiokafka.protocol.fetch import FetchRequest

from streamjoin.connectors.base import Fetch, LostInputError, Mark
from streamjoin.connectors.kafka.client import READ_COMMITTED, Connection, raise_for
from streamjoin.connectors.kafka.records import Records
from streamjoin.windows.durations import SECOND

_BYTES_AT_ONCE = 4 << 20
_LEAST_BYTES = 16 << 10
_LOOK_FOR_PARTITIONS_SECONDS = 2.0
# Longer than this between two answers, and it is we who were away.
_LONGEST_GAP = 5 * SECOND

_Wanted = Mapping[int, tuple[int, int]]


class KafkaReader:
    def __init__(self, connection: Connection, topic: str, *, keys: bool) -> None:
        self._connection, self._topic, self._keys = connection, topic, keys
        self._leaders: dict[int, int] = {}
        self._leaders_due = 0.0
        # One request to each broker. A quiet broker's stays out while the others' come and go.
        self._asking: dict[int, tuple[asyncio.Task[Any], _Wanted]] = {}
        self._last_answer = self._in_touch_since = 0
        self._turn = 0

    async def fetch(self, wanted: _Wanted, wait: float) -> Fetch:
        try:
            answers = await self._ask(wanted, wait)
        except (OSError, errors.KafkaError) as error:
            self._leaders_due = self._last_answer = 0
            await self._connection.failed(error)
            return Fetch({}, at=time.time_ns())
        self._connection.succeeded()
        now = time.time_ns()
        if not 0 <= now - self._last_answer < _LONGEST_GAP:
            self._in_touch_since = now
        self._last_answer = now
        if any(answer[-1] for answer in answers):
            return await asyncio.to_thread(self._unpack, answers, wanted, now)
        return self._unpack(answers, wanted, now)

    async def _ask(self, wanted: _Wanted, wait: float) -> list[Any]:
        if time.monotonic() > self._leaders_due or not wanted.keys() <= self._leaders.keys():
            self._leaders = await self._connection.leaders(self._topic)
            self._leaders_due = time.monotonic() + _LOOK_FOR_PARTITIONS_SECONDS
        if not wanted.keys() <= self._leaders.keys():
            raise errors.UnknownTopicOrPartitionError(self._topic)
        for node in {self._leaders[partition] for partition in wanted} - self._asking.keys():
            own = {p: span for p, span in wanted.items() if self._leaders[p] == node}
            request = self._connection.send(node, self._request(own, wait))
            self._asking[node] = asyncio.create_task(request), own
        if not self._asking:
            await asyncio.sleep(wait)
            return []
        await asyncio.wait(
            [task for task, _ in self._asking.values()], return_when="FIRST_COMPLETED"
        )
        answers = []
        for node in [node for node, (task, _) in self._asking.items() if task.done()]:
            task, asked = self._asking.pop(node)
            raise_for(getattr(task.result(), "error_code", 0), self._topic)
            for answer in (each for _, some in task.result().topics for each in some):
                partition, error = answer[:2]
                if partition not in wanted or wanted[partition][0] != asked[partition][0]:
                    continue
                if error == errors.OffsetOutOfRangeError.errno:
                    raise LostInputError(self._topic, partition, asked[partition][0])
                raise_for(error, self._topic)
                answers.append(answer)
        return answers

    def _request(self, wanted: _Wanted, wait: float) -> Any:
        share = max(_BYTES_AT_ONCE // len(wanted), 1 << 20)
        spans = [
            (partition, start, min(share, max((stop - start) << 10, _LEAST_BYTES)))
            for partition, (start, stop) in wanted.items()
        ]
        # The broker fills the answer in this order, so each partition gets its turn at the front.
        self._turn += max(_BYTES_AT_ONCE // share, 1)
        spans = spans[self._turn % len(spans) :] + spans[: self._turn % len(spans)]
        return FetchRequest(
            int(wait * 1000), 1, _BYTES_AT_ONCE, READ_COMMITTED, [(self._topic, spans)]
        )

    def _unpack(self, answers: list[Any], wanted: _Wanted, now: int) -> Fetch:
        records, marks = Records(), {}
        for partition, _, end, _, _, aborted, *_, data in answers:
            start, stop = wanted[partition]
            reached = records.add(partition, data or b"", aborted or [], start, stop)
            marks[partition] = Mark(start, reached, end)
        return Fetch(
            marks,
            *records.arrays(keys=self._keys),
            at=now,
            in_touch_since=self._in_touch_since,
            partitions=len(self._leaders),
        )

    async def close(self) -> None:
        tasks = [task for task, _ in self._asking.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._connection.close()
