"""Requests to a cluster's brokers, waiting out their absence, and watching the topics in use.

A topic is in use from when we first find it. If it is then deleted, or made anew under its name,
every reader and writer of the cluster fails: our offsets would mean other messages.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, TypeVar

from aiokafka import errors
from aiokafka.client import AIOKafkaClient

from streamjoin.connectors.kafka import protocol
from streamjoin.connectors.kafka.contact import Client
from streamjoin.connectors.kafka.outage import Outage
from streamjoin.connectors.kafka.protocol import Layout, PassingError, raise_for
from streamjoin.errors import RunError

REQUEST_SECONDS = 15
RETRY_SECONDS = 0.2
FAILURES = (OSError, errors.KafkaError)
_WATCH_SECONDS = 1.0
# One broker may lag behind the others, so a topic must be missed this many times in a row.
_MISSES = 3
_Result = TypeVar("_Result")


def refusal(error: BaseException) -> RunError:
    return RunError(f"Kafka refused: {error}")


def cause_if_passing(error: BaseException) -> str:
    """What to tell the user while we try again. Raises if there is no point in that."""
    passing = OSError | errors.KafkaConnectionError | errors.KafkaTimeoutError
    if not (isinstance(error, passing) or getattr(error, "retriable", False)):
        raise refusal(error) from None
    if isinstance(error, errors.NodeNotReadyError):
        return "a broker cannot be reached"
    return str(error) or type(error).__name__


class Connection:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self.brokers: str = settings["bootstrap_servers"]
        self.outage = Outage(self.brokers)
        self._client = self._new_client()
        self._layouts: dict[str, Layout] = {}
        self._misses: Counter[str] = Counter()
        # Its result is the message for a topic in use that is gone.
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._watching: list[asyncio.Task[None]] = []

    @classmethod
    async def open(cls, settings: Mapping[str, Any]) -> Self:
        connection = cls(settings)
        try:
            await connection._client.discover(protocol.Metadata([]))
        except PassingError as error:
            await connection.close()
            raise RunError(str(error)) from None
        connection._watching += map(
            asyncio.create_task, (connection._watch(), connection.outage.tell())
        )
        return connection

    def _new_client(self) -> Client:
        client = AIOKafkaClient(**self.settings, request_timeout_ms=REQUEST_SECONDS * 1000)
        return Client.replacing(client, self.settings)

    def another(self) -> Client:
        """A second client, with its own sockets to the brokers that we know of."""
        client = self._new_client()
        client.cluster = self._client.cluster
        return client

    async def close(self) -> None:
        for task in self._watching:
            task.cancel()
        await asyncio.gather(*self._watching, return_exceptions=True)
        await self._client.close()

    async def send(self, node: int | None, request: Any) -> Any:
        """Send a request to a broker. None is the controller, or one that forwards to it."""
        if node is None:
            node = (await self._client.discover(protocol.Metadata([]))).controller_id
        return await self._client.send(node, request)

    async def patiently(
        self, attempt: Callable[[], Awaitable[_Result]], usual_seconds: float = 0
    ) -> _Result:
        with self.outage.waiting("no answer") as wait:
            wait.since += usual_seconds
            while True:
                self.check()
                try:
                    return await attempt()
                except FAILURES as error:
                    wait.cause = cause_if_passing(error)
                await asyncio.sleep(RETRY_SECONDS)

    def check(self) -> None:
        if self.lost.done():
            raise RunError(self.lost.result())

    async def layout(self, topic: str, *, fresh: bool = True) -> Layout | None:
        """None if there is no such topic. One that need not be `fresh` is about a second old."""
        if (fresh or topic not in self._layouts) and await self._refresh([topic]):
            raise PassingError(f"the topic {topic} seems to be gone")
        return self._layouts.get(topic)

    def forget(self, topic: str) -> None:
        """Stop watching a topic, before we delete it ourselves."""
        self._layouts.pop(topic, None)

    async def _refresh(self, topics: Sequence[str]) -> dict[str, str]:
        """Returns what seems to have happened to those in use that are not as they were."""
        in_use, missed = self._layouts.keys() & topics, dict[str, str]()
        response = await self._client.discover(protocol.Metadata(topics))
        for name, error, layout in protocol.layouts(response):
            known = self._layouts.get(name)
            if error == errors.UnknownTopicOrPartitionError.errno:
                missed |= {name: "deleted"} if known and name in in_use else {}
                continue
            raise_for(error, name, reading=True)
            if known and known.id and layout.id and known.id != layout.id:
                missed[name] = "deleted and made anew"
            elif known or name not in in_use:
                self._layouts[name] = layout._replace(id=layout.id or (known.id if known else ""))
        return missed

    async def _watch(self) -> None:
        while not self.lost.done():
            await asyncio.sleep(_WATCH_SECONDS)
            # Whoever uses a topic that we may no longer describe will be told so.
            with suppress(RunError):
                missed = await self.patiently(lambda: self._refresh(list(self._layouts)))
                self._misses = Counter({name: self._misses[name] + 1 for name in missed})
                if gone := [name for name in missed if self._misses[name] >= _MISSES]:
                    told = "; ".join(f"{name} was {missed[name]}" for name in gone)
                    self.lost.set_result(
                        f"topics in use at {self.brokers} are gone: {told}. An output is made "
                        "again at the next start. For an input or the job's own topics, the "
                        "stored offsets are void: `streamjoin reset` starts the job over"
                    )
