"""Finding a cluster's brokers, for our own requests and for aiokafka's producer and consumer.

aiokafka's client waits for one host at a time, forgets the bootstrap list, makes any topic that
it asks after, and only logs why it was not let in. `Client` replaces those parts.
"""

import asyncio
import random
import ssl
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from aiokafka import errors
from aiokafka.client import AIOKafkaClient, ConnectionGroup
from aiokafka.conn import create_conn
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.produce import ProduceRequest

from streamjoin.connectors.kafka.oauth import TokenError
from streamjoin.connectors.kafka.protocol import PassingError

CONTACT_SECONDS = 5
# How long one host has to answer before the next is asked as well.
_HEAD_START_SECONDS = 0.4
_BROKERS_BEFORE_BOOTSTRAP = 3
_FAILURES = (OSError, errors.KafkaError)


class Client(AIOKafkaClient):  # type: ignore[misc]
    @classmethod
    def replacing(cls, client: Any, settings: Mapping[str, Any]) -> "Client":
        """Turn a new client into one of ours. A producer or consumer cannot be handed one."""
        client.__class__ = cls
        client._set_up(settings)
        assert isinstance(client, cls)
        return client

    def _set_up(self, settings: Mapping[str, Any]) -> None:
        self._settings = {n: v for n, v in settings.items() if n != "bootstrap_servers"}
        self._connecting: dict[Any, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._answered: int | None = None
        # The error codes of writes, each with its topic.
        self.write_errors: dict[int, str] = {}

    async def bootstrap(self) -> None:
        await self.discover(MetadataRequest([], False))
        self._sync_task: Any = self._sync_task or asyncio.create_task(self._md_synchronizer())

    async def _metadata_update(self, cluster: Any, topics: Any) -> bool:
        try:
            cluster.update_metadata(await self._first_answer(MetadataRequest(list(topics), False)))
        except PassingError:
            # The producer asks again at once.
            await asyncio.sleep(0.1)
            return False
        return True

    async def discover(self, request: Any) -> Any:
        """Any broker's response to a metadata request, from which we learn their addresses."""
        response = await self._first_answer(request)
        brokers = {name: getattr(response, name) for name in ("brokers", "controller_id")}
        self.cluster.update_metadata(SimpleNamespace(API_VERSION=1, topics=[], **brokers))
        return response

    async def _first_answer(self, request: Any) -> Any:
        known = random.sample(list(self.cluster._brokers), len(self.cluster._brokers))
        known.sort(key=lambda node: node != self._answered)
        causes: list[str] = []

        async def ask_broker(node: int) -> Any:
            response = await self.send(node, request)
            self._answered = node
            return response

        async def ask_host(host: str, port: int) -> Any:
            try:
                connection = await self._connect(host, port)
                try:
                    response = await connection.send(request)
                    # aiokafka misses the refusal of a token, and reads the next one as our answer.
                    if not response.brokers and "sasl_oauth_token_provider" in self._settings:
                        raise errors.SaslAuthenticationFailed
                    return response
                finally:
                    connection.close()
            except _FAILURES as error:
                causes.extend(filter(None, [_explain(error, f"{host}:{port}", self._settings)]))
                raise

        attempts = [partial(ask_broker, node) for node in known[:_BROKERS_BEFORE_BOOTSTRAP]]
        attempts += [partial(ask_host, host, port) for host, port, _ in self.hosts]
        if response := await _race(attempts):
            # What waits for a broker that the cluster has dropped need not wait until it times out.
            alive = {broker[0] for broker in response.brokers}
            for (node, _), connection in self._conns.items():
                if node not in alive:
                    connection.close()
            return response
        raise PassingError(
            causes[0] if causes else f"no Kafka broker answers at {self._bootstrap_servers}"
        )

    async def _connect(self, host: str, port: int, **more: Any) -> Any:
        async with asyncio.timeout(CONTACT_SECONDS):
            return await create_conn(
                host, port, request_timeout_ms=self._request_timeout_ms, **self._settings, **more
            )

    async def _get_conn(self, node: Any, *, group: Any = ConnectionGroup.DEFAULT, **_: Any) -> Any:
        """Connect with a lock for each broker, so that a silent one does not hold up the others."""
        async with self._connecting[node, group]:
            broker, old = self.cluster.broker_metadata(node), self._conns.get((node, group))
            if old and old.connected() and broker and (old.host, old.port) == broker[1:3]:
                return old
            if old:
                old.close()
            try:
                if broker:
                    self._conns[node, group] = await self._connect(
                        broker.host,
                        broker.port,
                        on_close=self._on_connection_closed,
                        max_idle_ms=self._connections_max_idle_ms,
                    )
                    return self._conns[node, group]
            except _FAILURES:
                pass
            self.force_metadata_update()
            return None

    async def send(self, node: Any, request: Any, **options: Any) -> Any:
        response = await super().send(node, request, **options)
        if isinstance(request, ProduceRequest):
            # The producer keeps neither the topic, nor a code that it does not know.
            for topic, partitions in response.topics:
                self.write_errors.update((each[1], topic) for each in partitions if each[1])
        return response


async def _race(attempts: Sequence[Callable[[], Awaitable[Any]]]) -> Any:
    """The first response that lists brokers, or None. Each attempt has a head start on the next."""
    waiting, running = list(attempts), set[asyncio.Future[Any]]()
    clock = asyncio.get_running_loop().time
    deadline = clock() + CONTACT_SECONDS
    try:
        while (waiting or running) and clock() < deadline:
            if waiting:
                running.add(asyncio.ensure_future(waiting.pop(0)()))
            done, running = await asyncio.wait(
                running, timeout=_HEAD_START_SECONDS, return_when="FIRST_COMPLETED"
            )
            for each in [each for each in done if not isinstance(each.exception(), _FAILURES)]:
                if each.result().brokers:
                    return each.result()
        return None
    finally:
        for each in running:
            each.cancel()
        await asyncio.gather(*running, return_exceptions=True)


def _explain(error: BaseException, broker: str, security: Mapping[str, Any]) -> str | None:
    """Why a host did not let us in; None if nothing answered."""
    protocol = security.get("security_protocol", "PLAINTEXT")
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"the TLS certificate of {broker} is not trusted ({error.verify_message.rstrip('.')}): "
            "check the host's name, and ssl.ca.location"
        )
    if isinstance(error, TokenError):
        return str(error)
    if (
        isinstance(error, errors.SaslAuthenticationFailed)
        and "sasl_oauth_token_provider" in security
    ):
        return f"{broker} refused the OAuth token: check its issuer, audience, scope and expiry"
    if isinstance(error, errors.SaslAuthenticationFailed):
        return (
            f"SASL authentication failed at {broker}: wrong user name or password "
            f"for {security['sasl_mechanism']}"
        )
    if isinstance(error, errors.UnsupportedSaslMechanismError):
        return f"{broker} does not offer the sasl.mechanism {security['sasl_mechanism']}"
    if isinstance(error, errors.IllegalSaslStateError):
        return f"{broker} does not use SASL, and security.protocol is {protocol}"
    if isinstance(error, ssl.SSLError | ConnectionResetError | errors.KafkaError):
        also = ", and the client certificate if it needs one" if protocol.endswith("SSL") else ""
        return (
            f"no Kafka broker answers at {broker} to security.protocol={protocol}, "
            f"though something listens there: check that setting{also}"
        )
    return None
