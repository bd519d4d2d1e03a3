"""What the tasks of one run share: its places, opened, and where its inputs start and stop."""

import asyncio
import os
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from streamjoin.connectors.base import NO_STOP, Cluster, Extent, Reader, Writer
from streamjoin.connectors.files import FileReader, Files, open_files
from streamjoin.connectors.locations import STANDARD, Topic, file_format, is_compressed, suffix
from streamjoin.connectors.sinks import (
    FileSink,
    FrameSink,
    RejectsTopicSink,
    Sink,
    StreamSink,
    TopicSink,
)
from streamjoin.data.batch import Origin
from streamjoin.errors import JobError
from streamjoin.formats import times
from streamjoin.formats.source import Reading
from streamjoin.plan.nodes import Node
from streamjoin.plan.plan import Plan
from streamjoin.runtime.binding import Output, bind, is_device
from streamjoin.runtime.decoder import Decoder
from streamjoin.runtime.graph import Graph
from streamjoin.runtime.options import Options, for_input
from streamjoin.runtime.stats import Counts, Stats
from streamjoin.windows.durations import nanoseconds

if TYPE_CHECKING:
    from streamjoin.connectors.kafka.avro import Avro

Connect = Callable[[str, Any], AbstractAsyncContextManager[Cluster]]
REJECTS = ""
# Steps that call a function of the user's, which may have effects that must not be repeated.
_CALLING = ("map_batches", "map_rows", "apply")


def connect_kafka(brokers: str, client_config: Any = None) -> AbstractAsyncContextManager[Cluster]:
    from streamjoin.connectors.kafka.cluster import KafkaCluster

    return KafkaCluster(brokers, client_config)


class Context:
    def __init__(self, job: Plan, options: Options, connect: Connect = connect_kafka) -> None:
        self.job, self.options, self.binding = job, options, bind(job, options)
        self.stats = Stats(nanoseconds(job.lateness, "lateness"))
        self.stats.rejects_place = str(self.binding.rejects)
        self.started_at = time.time()
        self.worker = f"{socket.gethostname()}-{os.getpid()}"
        self.clusters: dict[str, Cluster] = {}
        self._connect = connect
        graph = self.graph(1)
        self.nodes = {name: node for node, name in graph.names.items() if node.source}
        used = {name for trial in graph.column_checks.values() for name in trial.missing}
        self.decoders = {name: self._decoder(node, used) for name, node in self.nodes.items()}
        self._readings = {name: self._reading(name, graph, used) for name in self.nodes}
        # For each input, its partitions' offsets when the run began.
        self.extents: dict[str, dict[int, Extent]] = {}
        self._files: dict[str, Files] = {}
        self._outputs = {**self.binding.outputs, REJECTS: self.binding.rejects}
        self._sinks: dict[str, Sink] = {}
        self._writing = ExitStack()
        self._repeatable = all(node.kind not in _CALLING for node in graph.names)
        self._topics: dict[str, tuple[str, int, int]] = {}
        self._avro: Avro | None = None
        self.max_state = options.max_state or _available_memory() // 2

    def graph(self, tasks: int) -> Graph:
        return Graph(self.job, shared=tasks > 1, bounded=self.binding.ending)

    def _decoder(self, node: Node, used: set[str]) -> Decoder:
        assert node.source
        name, options = node.source.name, self.options
        source = replace(
            node.source,
            time_unit=node.source.time_unit or options.time_unit,
            time_format=node.source.time_format or for_input(options.time_format, name),
            readings=node.source.readings or for_input(options.readings, name),
        )
        place = self.binding.inputs[name]
        files = tuple(map(str, place)) if isinstance(place, list) and len(place) > 1 else ()
        origin = Origin(name, isinstance(place, Topic), files)
        as_text = any(
            isinstance(out, Topic) or (isinstance(out, Path) and suffix(out) != ".parquet")
            for out in self.binding.outputs.values()
        )
        return Decoder(source, self.job, used, origin, as_text=as_text)

    def _reading(self, name: str, graph: Graph, used: set[str]) -> Reading:
        source = self.decoders[name].source
        trial = graph.column_checks.get(self.nodes[name])
        needed = tuple(
            dict.fromkeys([*self.decoders[name].needed, *(trial.missing if trial else ())])
        )
        keys = {*source.key, *(key for node in graph.names if not node.source for key in node.key)}
        # After a join, a column goes by `<input>_<column>`.
        named = {column.removeprefix(f"{source.name}_") for column in used | keys}
        return Reading(
            needed,
            frozenset({*named, *needed, *source.columns}),
            frozenset(keys | {column for column, kind in source.columns.items() if kind is str}),
            for_input(self.options.encoding, source.name),
            for_input(self.options.decimal, source.name),
        )

    def topic(self, decoder: str) -> Topic | None:
        place = self.binding.inputs[self.decoders[decoder].source.name]
        return place if isinstance(place, Topic) else None

    @property
    def home(self) -> Cluster:
        assert self.binding.home
        return self.clusters[self.binding.home]

    def now(self) -> int:
        return next((cluster.now() for cluster in self.clusters.values()), 0)

    async def open(self, stack: AsyncExitStack) -> None:
        """Inputs first, so that a wrong call makes nothing."""
        cleanup = stack.enter_context(ExitStack())
        places = (*self.binding.inputs.values(), *self._outputs.values())
        if any(isinstance(place, Topic) for place in places):
            self._open_avro(stack)
        for place in places:
            if isinstance(place, Topic) and place.brokers not in self.clusters:
                self.clusters[place.brokers] = await stack.enter_async_context(
                    self._connect(place.brokers, self.options.client_config)
                )
        for name, decoder in self.decoders.items():
            place = self.binding.inputs[decoder.source.name]
            if isinstance(place, Topic):
                self.extents[name] = await self.clusters[place.brokers].extents(place.name)
                if not self.extents[name]:
                    raise JobError(f"there is no topic {place.name} at {place.brokers}")
            else:
                self._files[name] = await asyncio.to_thread(
                    open_files, place, self._readings[name], cleanup
                )
        stack.enter_context(self._writing)
        self._open_sinks()
        unseen = all(isinstance(sink, FileSink | FrameSink) for sink in self._sinks.values())
        await self._survey(
            may_guess=self._repeatable and unseen and not (self.clusters or self.stats.listeners)
        )
        widest = max((len(each) for each in self.extents.values()), default=1)
        for name, output in self._outputs.items():
            if isinstance(output, Topic):
                partitions = await self.home.create(output.name, 1 if name == REJECTS else widest)
                self._topics[name] = (
                    output.name,
                    partitions,
                    await self.home.batch_limit(output.name),
                )

    def _open_avro(self, stack: AsyncExitStack) -> None:
        options = self.options
        if options.registry_url or options.avro_schema or options.writes_avro:
            from streamjoin.connectors.kafka.avro import Avro

            inputs = {name: for_input(options.avro_schema, name) for name in self.binding.inputs}
            self._avro = Avro(options.registry_url, inputs, options.output_schema)
            stack.push_async_callback(self._avro.close)

    async def _survey(self, *, may_guess: bool) -> None:
        async def survey(name: str, files: Files) -> None:
            decoder = self.decoders[name]
            suits = bool(files.text_chunks) and not decoder.source.is_table
            await decoder.survey(files.read, may_guess=may_guess and suits)
            end = NO_STOP if decoder.surveyed.is_guess else len(decoder.surveyed.floors) - 1
            self.extents[name] = {0: Extent(0, end, end)}

        unknown = (n for n in self._files if not self.decoders[n].surveyed.floors)
        await asyncio.gather(*(survey(name, self._files[name]) for name in unknown))

    @property
    def guessing(self) -> bool:
        return any(decoder.surveyed.is_guess for decoder in self.decoders.values())

    async def start_again(self) -> None:
        """Drop all that was made on a wrong guess, and survey the files in full."""
        self._writing.close()
        for sink in self._sinks.values():
            if isinstance(sink, FrameSink):
                sink.clear()
        self._open_sinks()
        self.stats.counts = Counts()
        await self._survey(may_guess=False)

    def length(self) -> int:
        """About where the streams of a bounded run stop, summed over their partitions."""
        return sum(
            self._files[name].text_chunks or 0 if decoder.surveyed.is_guess else extent.stable_end
            for name, decoder in self.decoders.items()
            if not decoder.source.is_table
            for extent in self.extents[name].values()
        )

    def _open_sinks(self) -> None:
        for name, output in self._outputs.items():
            if not isinstance(output, Topic):
                self._sinks[name] = self._sink(output, is_rejects=name == REJECTS)

    def _sink(self, place: Output, *, is_rejects: bool) -> Sink:
        if not isinstance(place, Path):
            assert not isinstance(place, Topic)
            return place
        if place == STANDARD:
            return StreamSink(sys.stdout.buffer, "standard output")
        if not (is_device(place) or self.binding.live or self.binding.resumable):
            return FileSink(place, self._writing, only_if_needed=is_rejects)
        if file_format(place) != "json" or is_compressed(place):
            raise JobError(f"{place} is written as rows come, so it must be plain JSON Lines")
        try:
            return StreamSink(self._writing.enter_context(place.open("ab")), str(place))
        except OSError as error:
            raise JobError(f"cannot write {place}: {error.strerror}") from None

    def sinks(self, writer: Writer | None) -> Mapping[str, Sink]:
        """Each output's, and under REJECTS the rejects'."""
        return self._sinks | {
            name: self._topic_sink(name, writer) for name in self._topics if writer
        }

    def _topic_sink(self, name: str, writer: Writer) -> Sink:
        if name == REJECTS:
            return RejectsTopicSink(writer, *self._topics[name])
        sink = TopicSink(writer, *self._topics[name])
        if self._avro and self.options.writes_avro:
            return self._avro.sink(sink, self.job.timezone)
        return sink

    async def finish(self) -> None:
        for sink in self._sinks.values():
            await sink.finish()

    async def reader(self, decoder: str) -> Reader:
        if topic := self.topic(decoder):
            own = self.decoders[decoder]
            reader = await self.clusters[topic.brokers].reader(topic.name, keys=own.wants_keys)
            return self._avro.reader(reader, own.origin) if self._avro else reader
        return FileReader(self._files[decoder].read)

    def stop_of(self, decoder: str, partition: int) -> int:
        if self.topic(decoder) and self.binding.live:
            return NO_STOP
        return (
            self.extents[decoder][partition].stable_end if partition in self.extents[decoder] else 0
        )

    async def starts(self, decoder: str) -> dict[int, int]:
        """Where a new job starts on an input."""
        topic, start, extents = self.topic(decoder), self.options.start, self.extents[decoder]
        if not topic or self.decoders[decoder].source.is_table or start == "earliest":
            return {partition: extent.first for partition, extent in extents.items()}
        if start == "latest":
            return {partition: extent.stable_end for partition, extent in extents.items()}
        instant = times.instant("--from", start, self.job.timezone)
        return await self.clusters[topic.brokers].offsets_at(topic.name, instant)


def _available_memory() -> int:
    import psutil

    # In a container, the limit that counts is its control group's.
    limit = Path("/sys/fs/cgroup/memory.max")
    allowed = limit.read_text().strip() if limit.exists() else "max"
    return int(min(psutil.virtual_memory().available, float(allowed.replace("max", "inf"))))
