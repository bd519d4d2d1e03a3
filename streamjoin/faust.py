"""Hosting a job in a Faust app, joined to its agents through topics."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import faust
import mode
from faust.transport.drivers import aiokafka as driver

from streamjoin.api import sources
from streamjoin.api.job import Job
from streamjoin.api.stream import Names, Stream
from streamjoin.connectors.kafka.security import Credentials
from streamjoin.connectors.locations import Topic
from streamjoin.errors import JobError
from streamjoin.plan.nodes import Node

__all__ = ["host", "source", "table"]

log = logging.getLogger("streamjoin")

_topics: WeakKeyDictionary[Node, Any] = WeakKeyDictionary()


def source(topic: Any, *, key: Names = None, time: Names = None, **options: Any) -> Stream:
    """`sj.source` for a Faust topic. Its `value_type`, if a Record, declares the columns."""
    stream = sources.source(_name(topic), key=key, time=time, **_schema(topic) | options)
    _topics[stream.node] = topic
    return stream


def table(topic: Any, *, key: Names, **options: Any) -> sources.Table:
    """`sj.table` for a compacted Faust topic."""
    held = sources.table(_name(topic), key=key, **_schema(topic) | options)
    _topics[held.node] = topic
    return held


def _name(topic: Any) -> str:
    if not isinstance(topic, faust.Topic) or len(topic.topics) != 1:
        raise JobError(
            "give an app.topic() of one name: a channel is in one process, "
            "and loses events at a rebalance"
        )
    return str(topic.get_topic_name())


def _schema(topic: Any) -> dict[str, Any]:
    declared = isinstance(topic.value_type, type) and issubclass(topic.value_type, faust.Record)
    return {"columns": topic.value_type} if declared else {}


def host(app: Any, job: Job, **options: Any) -> None:
    """Run the job in each of the app's workers, on its brokers and with its credentials.

    The options are those of `Job.serve`; `inputs`, `outputs` and `rejects` take Faust topics too.
    """
    # Faust's other driver, on librdkafka, reads only what is committed as it is.
    if isinstance(app.transport, driver.Transport):
        app.transport.Consumer = _CommittedConsumer

    @app.service
    class StreamJoin(mode.Service):  # type: ignore[misc]
        _running: asyncio.Future[None] | None = None

        async def on_start(self) -> None:
            if not app.client_only:
                self._worker = job.worker(**await _bound(app, job, options))
                self._running = self.add_future(self._worker.run())

        async def on_stop(self) -> None:
            if self._running:
                self._worker.stop()
                await asyncio.wait([self._running])
                log.info("%s: %s", job.name, self._worker.context.stats.summary())


async def _bound(app: Any, job: Job, options: Mapping[str, Any]) -> dict[str, Any]:
    conf = app.conf
    if job.name == conf.id:
        raise JobError(f"the job and the Faust app are both {job.name}, and would share a group")
    brokers = ",".join(driver.server_list(conf.broker_consumer, driver.Transport.default_port))
    nodes = job.plan.names
    topics = [_topics[node] for node in nodes if node in _topics]

    def place(given: Any) -> Any:
        if not isinstance(given, faust.Channel):
            return given
        topics.append(given)
        return Topic(brokers, _name(given))

    bound: dict[str, Any] = {"brokers": brokers, **options}
    bound["rejects"] = place(options.get("rejects"))
    for kind in ("inputs", "outputs"):
        bound[kind] = {name: place(given) for name, given in options.get(kind, {}).items()}
    if conf.broker_credentials or conf.ssl_context:
        settings = driver.credentials_to_aiokafka_auth(conf.broker_credentials, conf.ssl_context)
        bound.setdefault("client_config", Credentials(settings))
    # An agent may feed the job, and then nothing else would make its input before it starts.
    for topic in topics:
        await topic.maybe_declare()
    return bound


class _CommittedThread(driver.AIOKafkaConsumerThread):  # type: ignore[misc]
    def _create_consumer(self, *arguments: Any, **options: Any) -> Any:
        consumer = super()._create_consumer(*arguments, **options)
        consumer._isolation_level = "read_committed"
        return consumer


class _CommittedConsumer(driver.Consumer):  # type: ignore[misc]
    """Outside its exactly-once mode, Faust shows agents aborted results, and has no setting."""

    def _new_consumer_thread(self) -> Any:
        return _CommittedThread(self, loop=self.loop, beacon=self.beacon)
