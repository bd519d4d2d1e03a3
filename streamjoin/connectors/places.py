"""From the places that a user names to sources and sinks. Only this module tells them apart."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from streamjoin.connectors.base import Cluster
from streamjoin.connectors.destination import Destination
from streamjoin.connectors.files.opening import is_device
from streamjoin.connectors.files.sinks import AppendingSink, FileSink, StreamSink
from streamjoin.connectors.files.source import FileSource, FrameSource
from streamjoin.connectors.folder import FolderDestination
from streamjoin.connectors.locations import STANDARD, Topic, expand, locate
from streamjoin.connectors.patterns import PatternSource
from streamjoin.connectors.routing import RoutingSink
from streamjoin.connectors.sink import Sink
from streamjoin.connectors.source import Request, Source
from streamjoin.connectors.stdin import StdinSource
from streamjoin.connectors.topics import Clusters, RejectsTopicSink, TopicSink, TopicSource
from streamjoin.connectors.urls import Url, options_of
from streamjoin.errors import JobError, checking
from streamjoin.formats.frames import frame_of
from streamjoin.formats.suffixes import input_format
from streamjoin.windows.durations import SECOND, nanoseconds

# The top-level modules that each extra brings.
_EXTRAS = {"mqtt": ("paho",), "postgres": ("psycopg",), "delta": ("deltalake", "arro3")}


def connect_kafka(brokers: str, client_config: Any = None) -> AbstractAsyncContextManager[Cluster]:
    from streamjoin.connectors.kafka.cluster import KafkaCluster

    return KafkaCluster(brokers, client_config)


@contextmanager
def _extra(url: Url) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        if error.name and error.name.partition(".")[0] not in _EXTRAS[url.kind]:
            raise
        raise JobError(
            f"{url.scheme}: needs the extra {url.kind}: pip install 'streamjoin[{url.kind}]', "
            f"or in a clone, pip install '.[{url.kind}]'"
        ) from None


def _commit_seconds(given: str) -> float:
    with checking():
        return nanoseconds(given, "commit_every") / SECOND


def _is_live(given: Any) -> bool:
    place = locate(given) if isinstance(given, str | Topic) else None
    return isinstance(place, Topic) or (isinstance(place, Url) and place.kind == "mqtt")


def destination(given: Any) -> Destination | None:
    """The `Destination` for a place that is written through an outbox, such as a table.

    None for a topic or a single file, which tasks write themselves.
    """
    if isinstance(given, Destination):
        return given
    place = locate(given) if isinstance(given, str | Path) else None
    if isinstance(place, Path) and "*" in str(place):
        pattern, _, query = str(place).partition("?")
        if (options := options_of(query)).keys() - {"commit_every"}:
            raise JobError(f"{pattern} takes no option but commit_every")
        return FolderDestination(Path(pattern), _commit_seconds(options.get("commit_every", "1m")))
    if not isinstance(place, Url):
        return None
    with _extra(place):
        if place.kind == "mqtt":
            from streamjoin.connectors.mqtt.destination import MqttDestination

            return MqttDestination(place)
        if place.kind == "postgres":
            from streamjoin.connectors.postgres.destination import PostgresDestination

            return PostgresDestination(place)
        from streamjoin.connectors.delta.destination import DeltaDestination

        return DeltaDestination(place, _commit_seconds(place.options.get("commit_every", "5s")))


class Connectors:
    """Makes a run's sources and sinks, and holds the connections that they share."""

    def __init__(self, clusters: Clusters, *, follow: bool = False) -> None:
        """With `follow`, standard input is a live stream."""
        self.clusters, self._follow = clusters, follow
        self._avro: Callable[[Topic, str], TopicSink] | None = None
        self._piped = False

    def write_avro(self, registry: str | None, schema: str | Path | None) -> None:
        """Write results to topics as Avro: of the schema in this file, or else of a derived one."""
        from streamjoin.connectors.kafka.avro import AvroSink
        from streamjoin.connectors.registry import Registry
        from streamjoin.formats.avro.avro_rows import load

        client, given = Registry(registry) if registry else None, schema and load(schema)
        self._avro = lambda topic, zone: AvroSink(topic, self.clusters, client, given, zone)

    def history(self, given: Any) -> tuple[Any, Any]:
        """Split a backfill's `[files..., topic]` into (files, topic).

        Other inputs give (None, input).
        """
        if not isinstance(given, list | tuple) or len(given) < 2:
            return None, given
        topics = list(map(_is_live, given))
        if any(topics[:-1]) or not topics[-1]:
            return None, given
        return given[0] if len(given) == 2 else given[:-1], given[-1]

    def source(self, given: Any, request: Request) -> Source:
        name = request.declared.name
        several = given if isinstance(given, list | tuple) and given else [given]
        if not all(isinstance(each, str | Path | Topic) for each in several):
            return FrameSource(frame_of(given, name), request)
        places = [locate(each) for each in several]
        if len(places) == 1 and isinstance(places[0], Topic):
            make = PatternSource if places[0].is_pattern else TopicSource
            return make(places[0], request, self.clusters)
        if len(places) == 1 and isinstance(places[0], Url):
            return self._source_at(places[0], request)
        if not all(isinstance(place, Path) for place in places):
            raise JobError(
                f"the input {name} is any number of files, or one topic, or files and then a topic"
            )
        files = [file for place in places if isinstance(place, Path) for file in expand(place)]
        for file in files:
            input_format(file, request.reading)
            if file == STANDARD and self._piped:
                raise JobError("standard input can be only one of the inputs")
            self._piped |= file == STANDARD
        if self._follow and files == [STANDARD] and not request.declared.is_table:
            return StdinSource(request, self.clusters)
        return FileSource(files, request)

    def _source_at(self, url: Url, request: Request) -> Source:
        with _extra(url):
            if url.kind == "mqtt":
                from streamjoin.connectors.mqtt.source import MqttSource

                return MqttSource(url, request, self.clusters)
            if url.kind == "postgres":
                from streamjoin.connectors.postgres.source import source

                return source(url, request, self.clusters)
            from streamjoin.connectors.delta.source import DeltaSource

            return DeltaSource(url, request)

    def sink(self, given: Any, *, avro_timezone: str | None = None) -> Sink:
        """With `avro_timezone`, a topic gets Avro, whose times are read in that zone."""
        if isinstance(given, Sink):
            return given
        if not isinstance(given, str | Path | Topic):
            advice = ": wrap it in sj.sink" * callable(given)
            raise JobError(f"an output is a path, - or an address, not {given!r}{advice}")
        if isinstance(place := locate(given), Url):
            raise JobError(f"{place} can take a job's results, but this goes to a file or a topic")
        if isinstance(place, Topic):
            make = partial(self._topic_sink, avro_timezone)
            return RoutingSink(place, self.clusters, make) if place.is_pattern else make(place)
        if place == STANDARD:
            return StreamSink(sys.stdout.buffer, "standard output")
        return AppendingSink(place) if is_device(place) else FileSink(place)

    def _topic_sink(self, avro_timezone: str | None, topic: Topic) -> TopicSink:
        if self._avro and avro_timezone:
            return self._avro(topic, avro_timezone)
        return TopicSink(topic, self.clusters)

    def rejects_sink(self, given: Any, *, endless: bool) -> Sink:
        """None is standard error. A job that is `endless`, or resumes, adds to its file."""
        if given is None:
            return StreamSink(sys.stderr.buffer, "standard error")
        sink = self.sink(given)
        if sink.topic:
            return RejectsTopicSink(sink.topic, self.clusters)
        if isinstance(sink, FileSink):
            return AppendingSink(sink.path) if endless else FileSink(sink.path, optional=True)
        return sink
