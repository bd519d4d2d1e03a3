"""Requests to a cluster's brokers, and waiting out their absence."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from math import inf
from typing import Any, Self, TypeVar

from aiokafka import errors
from aiokafka.client import AIOKafkaClient
from aiokafka.protocol.metadata import MetadataRequest

from streamjoin.connectors.kafka.contact import why_refused
from streamjoin.errors import RunError

log = logging.getLogger("streamjoin")

READ_COMMITTED = 1
_FIRST_CONTACT_SECONDS = 5
_RETRY_SECONDS = 0.2
_OUTAGE_WORTH_TELLING = 3.0
# Failures further apart than a request can take are not one outage.
_REQUEST_SECONDS, _OUTAGE_GAP_SECONDS = 15, 20
_Result = TypeVar("_Result")


def raise_for(code: int, subject: str) -> None:
    if code:
        raise errors.for_code(code)(subject)


def is_passing(error: BaseException) -> bool:
    """Whether trying again may help."""
    passing = (
        OSError,
        errors.KafkaConnectionError,
        errors.NodeNotReadyError,
        errors.KafkaTimeoutError,
    )
    return isinstance(error, passing) or bool(getattr(error, "retriable", False))


def refusal(error: BaseException) -> RunError:
    return RunError(f"Kafka refused: {error}")


class Connection:
    def __init__(self, settings: Mapping[str, Any], family: set["Connection"]) -> None:
        """`family` is the connections that are open to this cluster."""
        self._settings, self._family = settings, family
        family.add(self)
        self._client = AIOKafkaClient(**settings, request_timeout_ms=_REQUEST_SECONDS * 1000)
        self._failing_since = self._failed_at = -inf
        self._told = False

    @classmethod
    async def open(cls, settings: Mapping[str, Any]) -> Self:
        brokers = settings["bootstrap_servers"]
        connection = cls(settings, set())
        try:
            await asyncio.wait_for(connection._client.bootstrap(), _FIRST_CONTACT_SECONDS)
        except (OSError, errors.KafkaError):
            await connection.close()
            cause = await why_refused(settings)
            raise RunError(cause or f"no Kafka broker answers at {brokers}") from None
        return connection

    async def another(self) -> "Connection":
        connection = Connection(self._settings, self._family)
        await self.patiently(connection._client.bootstrap)
        return connection

    async def close(self) -> None:
        self._family.discard(self)
        await self._client.close()

    async def send(self, node: int | None, request: Any) -> Any:
        return await self._client.send(
            self._client.get_random_node() if node is None else node, request
        )

    async def leaders(self, topic: str) -> dict[int, int]:
        """Each partition's broker; nothing if there is no such topic, which asking never makes."""
        response = await self.send(None, MetadataRequest([topic], allow_auto_topic_creation=False))
        self._client.cluster.update_metadata(response)
        error, *_, partitions = response.topics[0]
        if error != errors.UnknownTopicOrPartitionError.errno:
            raise_for(error, topic)
        return {partition[1]: partition[2] for partition in partitions}

    async def patiently(self, attempt: Callable[[], Awaitable[_Result]]) -> _Result:
        while True:
            try:
                result = await attempt()
            except (OSError, errors.KafkaError) as error:
                await self.failed(error)
            else:
                self.succeeded()
                return result

    async def failed(self, error: BaseException) -> None:
        """Pause before the next attempt, or raise if there is no point in one."""
        if not is_passing(error):
            raise refusal(error) from None
        now = time.monotonic()
        self._failing_since, self._failed_at = now - self._failing_for(now), now
        told = any(each._told for each in self._family)
        if not told and self._failing_for(now) > _OUTAGE_WORTH_TELLING:
            self._told = True
            cause = await why_refused(self._settings) or repr(error)
            log.warning("Waiting for Kafka at %s (%s)", self._settings["bootstrap_servers"], cause)
        await asyncio.sleep(_RETRY_SECONDS)

    def succeeded(self) -> None:
        if self._told:
            log.info("Kafka at %s is back", self._settings["bootstrap_servers"])
        self._failed_at, self._told = -inf, False

    def _failing_for(self, now: float) -> float:
        return now - self._failing_since if now - self._failed_at < _OUTAGE_GAP_SECONDS else 0

    def outage_seconds(self) -> float:
        """The longest that any connection to the cluster has now been failing."""
        return max((each._failing_for(time.monotonic()) for each in self._family), default=0)
