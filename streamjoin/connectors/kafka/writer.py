"""Writing whole record batches to Kafka, in transactions."""

import asyncio
import logging
import re
import time
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from typing import Any

from aiokafka import AIOKafkaProducer, TopicPartition, errors

from streamjoin.connectors.base import FencedError, InterruptionError
from streamjoin.connectors.kafka import records as kafka_records
from streamjoin.connectors.kafka.client import refusal
from streamjoin.kernels.arrays import Ints

# A step's results all go into one transaction, and a hot key can make very many.
_TRANSACTION_TIMEOUT_MS = 5 * 60_000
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
    # What aiokafka calls a record that the topic finds invalid, such as one without a key.
    errors.UnknownError,
)


def _is_not_of_a_dead_producer(record: logging.LogRecord) -> bool:
    """One that fails leaves errors in futures and tasks of its own, which nobody can await."""
    error = record.exc_info[1] if record.exc_info else None
    return not (
        isinstance(error, errors.KafkaError) or re.search(r"[< ]Sender\._", record.getMessage())
    )


logging.getLogger("asyncio").addFilter(_is_not_of_a_dead_producer)


class KafkaWriter:
    def __init__(self, producer: Any, *, transactional: bool) -> None:
        self._producer, self._transactional = producer, transactional
        self._sender: asyncio.Task[None] = producer._sender.sender_task
        self._in_transaction = False
        self._sent: list[asyncio.Future[Any]] = []
        self._first_offsets: dict[tuple[str, int], int] = {}

    @classmethod
    async def open(cls, settings: Mapping[str, Any], name: str | None) -> "KafkaWriter":
        producer = AIOKafkaProducer(
            **settings,
            enable_idempotence=True,
            transactional_id=name,
            transaction_timeout_ms=_TRANSACTION_TIMEOUT_MS,
            retry_backoff_ms=20,
        )
        kafka_records.wrap_sequences(producer)
        try:
            await producer.start()
        except BaseException:
            await producer.stop()
            raise
        return cls(producer, transactional=name is not None)

    def pack(self, partitions: Ints, keys: Any, values: Any, limit: int) -> list[Any]:
        now = time.time_ns() // 1_000_000
        return kafka_records.build(
            partitions, keys, values, limit, now, transactional=self._transactional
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
        try:
            await asyncio.wait([working, self._sender], return_when="FIRST_COMPLETED")
        finally:
            working.cancel()
        error = working.exception() if working.done() else None
        if self._sender.done():
            error = self._sender.exception() or errors.ProducerClosed()
        if isinstance(error, errors.ProducerFenced):
            raise FencedError("another worker has taken over")
        if isinstance(error, _HOPELESS):
            raise refusal(error)
        if isinstance(error, OSError | errors.KafkaError):
            raise InterruptionError(repr(error.__cause__ or error))
        if error:
            raise error

    async def _begin(self) -> None:
        if self._transactional and not self._in_transaction:
            await self._producer.begin_transaction()
            self._in_transaction = True

    async def _send(self, topic: str, packed: list[Any]) -> None:
        if len(self._sent) > _MOST_UNCHECKED:
            await self._check_sent()
        for partition, batch in packed:
            await self._begin()
            while partition not in await self._producer.partitions_for(topic):
                await self._producer.client.force_metadata_update()
            self._sent.append(await self._producer.send_batch(batch, topic, partition=partition))

    async def _check_sent(self) -> None:
        sent, self._sent = self._sent, []
        for result in await asyncio.gather(*sent):
            self._first_offsets.setdefault((result.topic, result.partition), result.offset)

    async def _commit(self, group: str, offsets: Mapping[tuple[str, int], int]) -> None:
        if offsets and self._transactional:
            await self._begin()
            places = {TopicPartition(*place): offset for place, offset in offsets.items()}
            await self._producer.send_offsets_to_transaction(places, group)
        # aiokafka would commit a transaction in which a send has failed.
        await self._check_sent()
        self._first_offsets = {}
        if self._in_transaction:
            # From here the outcome is the broker's: `close` must not try to abort.
            self._in_transaction = False
            await self._producer.commit_transaction()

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
