"""Writing whole record batches to Kafka, in transactions."""

import asyncio
import logging
import re
import time
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from typing import Any

from aiokafka import AIOKafkaProducer, errors
from aiokafka.producer import sender

from streamjoin.connectors.base import (
    FencedError,
    Headers,
    InterruptionError,
    TransactionTimeoutError,
)
from streamjoin.connectors.kafka import records as kafka_records
from streamjoin.connectors.kafka.client import REQUEST_SECONDS, RETRY_SECONDS, Connection, refusal
from streamjoin.connectors.kafka.contact import Client
from streamjoin.connectors.kafka.group import signed
from streamjoin.connectors.kafka.outage import Wait
from streamjoin.connectors.kafka.protocol import INVALID_RECORD
from streamjoin.errors import RunError
from streamjoin.kernels.arrays import Ints

# A writer that is killed hides its topics from committed readers this long, unless it is fenced.
TRANSACTION_SECONDS = 60
_GOODBYE_SECONDS = 2
_MOST_UNCHECKED = 100
_HOPELESS = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
    errors.TransactionalIdAuthorizationFailed,
    errors.MessageSizeTooLargeError,
    errors.RecordListTooLargeError,
    errors.InvalidTimestampError,
    errors.UnknownError,
)
_NO_ANSWER = "no answer to a write"


def _is_not_of_a_dead_producer(record: logging.LogRecord) -> bool:
    """A log filter. A failed producer leaves errors in its own futures, which nobody can await."""
    error = record.exc_info[1] if record.exc_info else None
    return not (
        isinstance(error, errors.KafkaError) or re.search(r"[< ]Sender\._", record.getMessage())
    )


logging.getLogger("asyncio").addFilter(_is_not_of_a_dead_producer)
# The wait when a transaction begins before the broker has finished the last, as ours often do.
sender.BACKOFF_OVERRIDE = 0.004


class KafkaWriter:
    def __init__(self, connection: Connection, producer: Any, name: str | None, seconds: int):
        self._connection, self._producer = connection, producer
        self._transactional, self.transaction_seconds = name is not None, seconds
        self._client: Client = producer.client
        self._sender: asyncio.Task[None] = producer._sender.sender_task
        self._in_transaction = False
        self._began: float | None = None
        self._wait = Wait(_NO_ANSWER)
        self._sent: list[asyncio.Future[Any]] = []
        self._first_offsets: dict[tuple[str, int], int] = {}

    @classmethod
    async def open(
        cls, connection: Connection, name: str | None, seconds: int | None = None
    ) -> "KafkaWriter":
        seconds = seconds or TRANSACTION_SECONDS
        producer = AIOKafkaProducer(
            **connection.settings,
            enable_idempotence=True,
            transactional_id=name,
            transaction_timeout_ms=seconds * 1000,
            request_timeout_ms=REQUEST_SECONDS * 1000,
            retry_backoff_ms=20,
        )
        Client.replacing(producer.client, connection.settings)
        kafka_records.wrap_sequences(producer)
        try:
            await producer.start()
        except BaseException:
            await producer.stop()
            raise
        return cls(connection, producer, name, seconds)

    def pack(
        self, partitions: Ints, keys: Any, values: Any, limit: int, headers: Headers = {}
    ) -> list[Any]:
        now = time.time_ns() // 1_000_000
        return kafka_records.build(
            partitions, keys, values, limit, now, transactional=self._transactional, headers=headers
        )

    async def send(self, topic: str, packed: list[Any]) -> None:
        await self._watch(self._send(topic, packed))

    async def flush(self) -> dict[tuple[str, int], int]:
        await self._watch(self._check_sent())
        first, self._first_offsets = self._first_offsets, {}
        return first

    async def commit(self, group: str = "", offsets: Mapping[tuple[str, int], int] = {}) -> None:
        await self._watch(self._commit(group, offsets))

    async def _watch(self, work: Coroutine[Any, Any, None]) -> None:
        """aiokafka's sender dies of a fatal error, and what waits for it may then wait for ever."""
        working = asyncio.create_task(work)
        endings: list[asyncio.Future[Any]] = [working, self._sender, self._connection.lost]
        try:
            with self._connection.outage.waiting(_NO_ANSWER) as self._wait:
                while True:
                    done, _ = await asyncio.wait(endings, timeout=1, return_when="FIRST_COMPLETED")
                    if done:
                        break
                    # The leader may have changed, which a silent broker does not tell us.
                    self._client.force_metadata_update()
                    for code, topic in self._client.write_errors.items():
                        self._wait.cause = f"{errors.for_code(code).__name__}: {topic}"
        finally:
            working.cancel()
        error = working.exception() if working.done() else None
        self._connection.check()
        if self._sender.done():
            error = self._sender.exception() or errors.ProducerClosed()
        if error:
            raise self._explained(error)

    def _explained(self, error: BaseException) -> BaseException:
        if topic := self._client.write_errors.get(INVALID_RECORD):
            return RunError(
                f"Kafka refused the messages for {topic} as invalid. A compacted topic does so "
                "with any that has no key: give the results a key (--key, or key_by), or set "
                "its cleanup.policy to delete. Rejects have no key"
            )
        if isinstance(error, errors.ProducerFenced):
            if self._began and time.monotonic() - self._began > self.transaction_seconds:
                return TransactionTimeoutError(
                    f"a transaction took more than {self.transaction_seconds} s"
                )
            return FencedError("another worker has taken over")
        if isinstance(error, _HOPELESS):
            topics = ", ".join(self._client.write_errors.values())
            return refusal(error if error.args else type(error)(topics))
        if isinstance(error, OSError | errors.KafkaError):
            return InterruptionError(repr(error.__cause__ or error))
        return error

    async def _begin(self) -> None:
        if self._transactional and not self._in_transaction:
            await self._producer.begin_transaction()
            self._in_transaction, self._began = True, time.monotonic()

    async def _send(self, topic: str, packed: list[Any]) -> None:
        if len(self._sent) > _MOST_UNCHECKED:
            await self._check_sent()
        for partition, batch in packed:
            await self._begin()
            while partition not in await self._producer.partitions_for(topic):
                await asyncio.sleep(RETRY_SECONDS)
                await self._client.force_metadata_update()
            self._sent.append(await self._producer.send_batch(batch, topic, partition=partition))
            self._sent[-1].add_done_callback(self._answered)

    def _answered(self, _: object) -> None:
        self._wait.since = time.monotonic()

    async def _check_sent(self) -> None:
        sent, self._sent = self._sent, []
        for result in await asyncio.gather(*sent):
            self._first_offsets.setdefault((result.topic, result.partition), result.offset)
        self._client.write_errors.clear()

    async def _commit(self, group: str, offsets: Mapping[tuple[str, int], int]) -> None:
        if offsets and self._transactional:
            await self._begin()
            await self._producer.send_offsets_to_transaction(signed(offsets), group)
        # aiokafka would commit a transaction in which a send has failed.
        await self._check_sent()
        self._first_offsets = {}
        if self._in_transaction:
            # From here the outcome is the broker's: `close` must not try to abort.
            self._in_transaction = False
            await self._producer.commit_transaction()
            self._began = None

    async def close(self) -> None:
        with suppress(Exception):
            async with asyncio.timeout(_GOODBYE_SECONDS):
                # An open transaction would hold up every committed reader until it timed out.
                if self._in_transaction:
                    await self._watch(self._producer.abort_transaction())
        # In an outage the sender retries for ever, and when cancelled it waits for its requests.
        while not self._sender.done():
            self._sender.cancel()
            await asyncio.wait([self._sender], timeout=0.05)
        await self._producer.stop()
