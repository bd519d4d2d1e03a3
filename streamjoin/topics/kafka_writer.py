"""Writing whole record batches to Kafka, in transactions."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import polars as pl
from aiokafka import AIOKafkaProducer, TopicPartition, errors

from streamjoin.topics import kafka_records
from streamjoin.topics.base import FencedError, InterruptionError
from streamjoin.topics.kafka_client import refusal
from streamjoin.windows.arrays import Ints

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
)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except errors.ProducerFenced:
        raise FencedError("another worker has taken over") from None
    except _HOPELESS as error:
        raise refusal(error) from None
    except (OSError, errors.KafkaError) as error:
        raise InterruptionError(repr(error.__cause__ or error)) from None


class KafkaWriter:
    def __init__(self, producer: Any, *, transactional: bool) -> None:
        self._producer, self._transactional = producer, transactional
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

    def pack(
        self, partitions: Ints, keys: pl.Series | None, values: pl.Series, limit: int
    ) -> list[Any]:
        now = time.time_ns() // 1_000_000
        return kafka_records.build(
            partitions, keys, values, limit, now, transactional=self._transactional
        )

    async def _begin(self) -> None:
        if self._transactional and not self._in_transaction:
            self._check()
            await self._producer.begin_transaction()
            self._in_transaction = True

    def _check(self) -> None:
        """aiokafka's sender dies of a fatal error, and the next call would fail an assertion."""
        sender = self._producer._sender.sender_task
        if sender.done():
            raise sender.exception() or errors.ProducerClosed()

    async def send(self, topic: str, packed: list[Any]) -> None:
        if len(self._sent) > _MOST_UNCHECKED:
            await self._check_sent()
        with _translated():
            for partition, batch in packed:
                await self._begin()
                self._check()
                if partition not in await self._producer.partitions_for(topic):
                    await self._producer.client.force_metadata_update()
                self._sent.append(
                    await self._producer.send_batch(batch, topic, partition=partition)
                )

    async def flush(self) -> dict[tuple[str, int], int]:
        await self._check_sent()
        first, self._first_offsets = self._first_offsets, {}
        return first

    async def _check_sent(self) -> None:
        sent, self._sent = self._sent, []
        # aiokafka would commit a transaction in which a send has failed.
        with _translated():
            for result in await asyncio.gather(*sent, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result
                self._first_offsets.setdefault((result.topic, result.partition), result.offset)

    async def commit(self, group: str = "", offsets: Mapping[tuple[str, int], int] = {}) -> None:
        await self.flush()
        with _translated():
            if offsets and self._transactional:
                await self._begin()
                self._check()
                places = {TopicPartition(*place): offset for place, offset in offsets.items()}
                await self._producer.send_offsets_to_transaction(places, group)
            if self._in_transaction:
                self._check()
                # From here the outcome is the broker's: `close` must not try to abort.
                self._in_transaction = False
                await self._producer.commit_transaction()

    async def close(self) -> None:
        for future in self._sent:
            future.cancel()
        # An open transaction would hold up every committed reader until it timed out.
        with suppress(Exception):
            if self._in_transaction:
                await asyncio.wait_for(self._producer.abort_transaction(), _GOODBYE_SECONDS)
        with suppress(Exception):
            await asyncio.wait_for(self._producer.stop(), _GOODBYE_SECONDS)
        # In an outage its sender retries for ever, and must first stop waiting for its requests.
        sender = self._producer._sender.sender_task
        while not sender.done():
            sender.cancel()
            await asyncio.wait([sender], timeout=0.05)
        await self._producer.client.close()
