"""From the places that a user names to sources and sinks. Only this module tells them apart."""

import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import Any

from streamjoin.connectors.base import Cluster
from streamjoin.connectors.files.opening import is_device
from streamjoin.connectors.files.sinks import AppendingSink, FileSink, StreamSink
from streamjoin.connectors.files.source import FileSource, FrameSource
from streamjoin.connectors.locations import STANDARD, Topic, expand, locate
from streamjoin.connectors.patterns import PatternSource
from streamjoin.connectors.routing import RoutingSink
from streamjoin.connectors.sink import Sink
from streamjoin.connectors.source import Request, Source
from streamjoin.connectors.topics import Clusters, RejectsTopicSink, TopicSink, TopicSource
from streamjoin.errors import JobError
from streamjoin.formats.frames import frame_of
from streamjoin.formats.suffixes import input_format


def connect_kafka(brokers: str, client_config: Any = None) -> AbstractAsyncContextManager[Cluster]:
    from streamjoin.connectors.kafka.cluster import KafkaCluster

    return KafkaCluster(brokers, client_config)


class Connectors:
    """Makes a run's sources and sinks, and holds the connections that they share."""

    def __init__(self, clusters: Clusters) -> None:
        self.clusters = clusters
        self._avro: Callable[[Topic, str], TopicSink] | None = None
        self._piped = False

    def write_avro(self, registry: str | None, schema: str | Path | None) -> None:
        """`schema` is the path of one to keep to."""
        from streamjoin.connectors.kafka.avro import AvroSink
        from streamjoin.connectors.registry import Registry
        from streamjoin.formats.avro.avro_rows import load

        client, given = Registry(registry) if registry else None, schema and load(schema)
        self._avro = lambda topic, zone: AvroSink(topic, self.clusters, client, given, zone)

    def history(self, given: Any) -> tuple[Any, Any]:
        """Parts files, or a DataFrame, from the topic that follows them. The first may be None."""
        if not isinstance(given, list | tuple) or len(given) < 2:
            return None, given
        topics = [isinstance(p, str | Topic) and isinstance(locate(p), Topic) for p in given]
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
        return FileSource(files, request)

    def sink(self, given: Any, *, avro_timezone: str | None = None) -> Sink:
        """With `avro_timezone`, a topic gets Avro, whose times are read in that zone."""
        if isinstance(given, Sink):
            return given
        if not isinstance(given, str | Path | Topic):
            raise JobError(f"an output is a path, - or kafka://HOST:PORT/TOPIC, not {given!r}")
        place = locate(given)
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
