"""Binding a job's inputs and outputs to sources and sinks, and refusing what cannot work."""

import asyncio
from collections.abc import Hashable, Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import Enum, auto
from pathlib import Path
from typing import Any

from streamjoin.connectors.destination import Layout
from streamjoin.connectors.inbox import InboxSource
from streamjoin.connectors.locations import LOCAL, OUTBOX, STANDARD, TEMPORARY, Topic, box_name
from streamjoin.connectors.patterns import splits_topic
from streamjoin.connectors.places import Connectors, destination
from streamjoin.connectors.retractions import SUFFIX
from streamjoin.connectors.routing import RoutingSink
from streamjoin.connectors.sink import Sink
from streamjoin.connectors.source import Request, Source
from streamjoin.connectors.stdin import StdinSource
from streamjoin.connectors.topics import Clusters
from streamjoin.errors import JobError
from streamjoin.formats import times
from streamjoin.plan import selectors
from streamjoin.plan.joins import Join
from streamjoin.plan.nodes import Node
from streamjoin.plan.plan import Plan
from streamjoin.plan.unmatched import Unmatched
from streamjoin.runtime.column_check import ColumnCheck
from streamjoin.runtime.exchange import exchange_topic
from streamjoin.runtime.home import store_of
from streamjoin.runtime.journal import segment_topic, state_topic
from streamjoin.runtime.options import Options
from streamjoin.runtime.outbox import Outbox
from streamjoin.runtime.requests import requests


class Until(Enum):
    """How long a run goes on."""

    STOPPED = auto()
    # Up to where its inputs ended when it began: to be resumed, or as the end of the job.
    CAUGHT_UP = auto()
    END = auto()


@dataclass(frozen=True)
class Input:
    source: Source
    request: Request
    # Checks that its key and time columns exist, over all tasks.
    check: ColumnCheck
    # The bounded input that comes before it, in a backfill. It is discovered only if needed.
    history: "Input | None" = None
    # If it is another input's retractions: that one's name.
    retracts: str | None = None

    @property
    def sources(self) -> list[Source]:
        return [self.source, *(self.history.sources if self.history else ())]

    @property
    def is_table(self) -> bool:
        return self.request.declared.is_table

    @property
    def is_endless_stream(self) -> bool:
        return self.source.unbounded and not self.is_table

    async def discover(self, *, may_restart: bool) -> None:
        await self.source.discover(may_restart=may_restart)
        self.check.see(self.source.columns, self.source.found, 0)
        if self.source.columns:
            self.check.conclude()

    async def starts(self, start: str | datetime) -> dict[int, int]:
        """Where a new job starts, given `--from`."""
        splits = self.source.splits
        if not self.is_endless_stream or start == "earliest":
            return {number: extent.first for number, extent in splits.items()}
        if start == "latest":
            return {number: extent.stable_end for number, extent in splits.items()}
        return await self.source.positions_at(times.instant("--from", start, self.request.timezone))


@dataclass(frozen=True)
class Binding:
    connectors: Connectors
    # By the names of the plan's source nodes, and of its outputs.
    inputs: dict[str, Input]
    outputs: Mapping[str, Sink]
    rejects: Sink
    until: Until
    # The brokers of its store or of its sinks' topics, and whether it has a store.
    home: str | None
    resumable: bool
    # For each topic output that may retract, once the run is open: where its retractions go.
    retractions: dict[str, Topic | Sink] = field(default_factory=dict)

    @property
    def sinks(self) -> list[Sink]:
        return [*self.outputs.values(), self.rejects]

    def retractions_of(self, topic: str) -> str:
        """The name of the retractions topic of an output's topic, whether or not it exists."""
        for name, place in self.retractions.items():
            if isinstance(place, Topic) and self.outputs[name].topic == Topic(place.brokers, topic):
                return place.name
        return topic + SUFFIX

    @property
    def provisional(self) -> bool:
        return any(each.source.provisional for each in self.inputs.values())

    def introduce(self, job: str) -> None:
        """Tell patterns, and outputs that a column chooses, which topics the job has in use."""
        sources = [each.source for each in self.inputs.values()]
        written = [sink.topic for sink in self.sinks if sink.topic]
        home = self.connectors.clusters[self.home] if self.resumable and self.home else None
        own = [state_topic(job), segment_topic(job), exchange_topic(job), splits_topic(job)]
        written += (Topic(self.home, name) for name in own) if self.home else ()
        for source in sources:
            source.belongs_to(job, home, written)
        for sink in self.sinks:
            if isinstance(sink, RoutingSink):
                sink.forbidden = [*own, *(source.topic.name for source in sources if source.topic)]

    async def open(self, stack: AsyncExitStack, *, repeatable: bool) -> None:
        """Open the sources and sinks. Topics come last, so that a mistaken call creates none.

        A run that is `repeatable` may be restarted, so its sources may guess.
        """
        sources = [each.source for each in self.inputs.values()]
        if self.home:
            await self.connectors.clusters.open(self.home, stack)
        for source in (source for each in self.inputs.values() for source in each.sources):
            await source.open(stack)
        for sink in self.sinks:
            if not sink.topic:
                await sink.open(stack, None)
        unseen = all(sink.discardable for sink in self.sinks)
        await self._discover(repeatable and unseen and not any(s.unbounded for s in sources))
        await self.add_retractions()
        widest = max(len(source.splits) for source in sources)
        for sink in self.sinks:
            if sink.topic:
                await sink.open(stack, 1 if sink is self.rejects else widest)

    def lacks_retractions(self, name: str) -> bool:
        """Whether it is an input that would take retractions, if its topic had any."""
        if (
            not (own := self.inputs.get(name))
            or own.retracts
            or _retractions_of(name) in self.inputs
        ):
            return False
        return own.is_endless_stream or (own.is_table and bool(own.request.declared.time))

    async def add_retractions(self) -> None:
        for name, each in list(self.inputs.items()):
            if self.lacks_retractions(name) and (other := await each.source.retractions()):
                own = replace(each, source=other, history=None, retracts=name)
                self.inputs[_retractions_of(name)] = own

    async def restart(self) -> None:
        """Drop all that was written, since a provisional source has asked for that."""
        for sink in self.sinks:
            sink.discard()
        await self._discover(may_restart=False)

    async def _discover(self, may_restart: bool) -> None:
        await asyncio.gather(*(i.discover(may_restart=may_restart) for i in self.inputs.values()))

    def length(self) -> int:
        """About where the streams of a bounded run stop, summed over their splits."""
        return sum(s.length() for i in self.inputs.values() if not i.is_table for s in i.sources)


def _retractions_of(name: str) -> str:
    return f"{name} retractions"


def bind(plan: Plan, options: Options, clusters: Clusters) -> Binding:
    asked, connectors = requests(plan, options), Connectors(clusters, follow=options.follow)
    names = dict.fromkeys(request.declared.name for request in asked.values())
    for kind, given, known in (
        ("input", options.inputs, names),
        ("output", options.outputs, plan.outputs),
        (
            "output",
            set(options.retractions) - {""} if isinstance(options.retractions, Mapping) else (),
            plan.outputs,
        ),
        *(("input", each.keys() - {""}, names) for each in options.by_input()),
    ):
        if unknown := [name for name in given if name not in known]:
            raise JobError(f"the job has no {kind} {unknown[0]!r}, only {', '.join(known)}")
    if options.writes_avro:
        connectors.write_avro(options.registry_url, options.output_schema)
    inputs = {name: _input(request, options, connectors) for name, request in asked.items()}
    outputs = {name: _sink(name, plan, options, connectors) for name in plan.outputs}
    live = [each.source for each in inputs.values() if each.is_endless_stream]
    endless = [source.origin.source for source in live]
    until = Until.CAUGHT_UP if options.catch_up else Until.STOPPED
    until = Until.END if options.until_end or not endless else until
    store = store_of(options, live, outputs.values())
    resumable = bool(store)
    for source in (each.source for each in inputs.values()):
        if isinstance(source, InboxSource):
            source.keep_in(store or TEMPORARY, plan.name, live=until is Until.STOPPED)
    for name, sink in outputs.items():
        if isinstance(sink, Outbox):
            sink.log = Topic(store or TEMPORARY, box_name(plan.name, name, OUTBOX))
    by_preference = sorted(outputs.values(), key=lambda sink: not sink.topic)
    if store and isinstance(next(iter(outputs.values())), Outbox):
        # A job that writes a table keeps its rejects where they are when it gains a topic.
        by_preference = [sink for sink in by_preference if not sink.topic]
    beside = next(filter(None, (sink.rejects_place() for sink in by_preference)), None)
    if not beside and store and any(isinstance(sink, Outbox) for sink in outputs.values()):
        name = f"{plan.name}.rejects"
        beside = (
            Path(options.state or "", f"{name}.jsonl") if store == LOCAL else Topic(store, name)
        )
    rejects = connectors.rejects_sink(
        beside if options.rejects is None else options.rejects,
        endless=resumable or until is Until.STOPPED,
    )
    homes = {sink.topic.brokers for sink in (*outputs.values(), rejects) if sink.topic}
    if homes and store == LOCAL:
        raise JobError("with --state, rejects go to a file")
    homes.update(filter(None, [store]))
    if len(homes) > 1:
        raise JobError(
            "outputs and rejects commit together, so their topics must have one --brokers"
        )
    home = next(iter(homes), None)
    binding = Binding(connectors, inputs, outputs, rejects, until, home, resumable)
    _check(plan, options, binding, endless)
    check_apart(inputs.values(), binding.sinks)
    return binding


def _input(request: Request, options: Options, connectors: Connectors) -> Input:
    name = request.declared.name
    if name in options.inputs:
        place = options.inputs[name]
    elif options.brokers is None:
        raise JobError(
            f"say where the input {name} is: --input {name}=IN, or --brokers for a topic"
        )
    else:
        place = Topic(options.brokers, name)

    def made(given: Any, history: Input | None = None) -> Input:
        check = ColumnCheck(name, request.needed)
        return Input(connectors.source(given, request), request, check, history)

    before, place = connectors.history(place)
    if before is not None and (request.declared.is_table or not request.declared.time):
        raise JobError(
            f"the topic of {name} takes over from its files by time, so {name} must be a stream "
            "with a --time"
        )
    return made(place, None if before is None else made(before))


def _sink(name: str, plan: Plan, options: Options, connectors: Connectors) -> Sink:
    given, node = _output(name, options, alone=len(plan.outputs) == 1), plan.outputs[name]
    if place := destination(given):
        timed = {column: each.time for column, each in node.schema.fields.items() if each.time}
        return Outbox(place, Layout(node.key, timed, plan.timezone), connectors.clusters)
    return connectors.sink(given, avro_timezone=plan.timezone if options.writes_avro else None)


def _output(name: str, options: Options, *, alone: bool) -> Any:
    if name in options.outputs:
        return options.outputs[name]
    if options.brokers is None and not alone:
        raise JobError(
            f"say where the output {name} goes: --output {name}=OUT, or --brokers for a topic"
        )
    return STANDARD if options.brokers is None else Topic(options.brokers, name)


def _check(plan: Plan, options: Options, binding: Binding, endless: list[str]) -> None:
    outputs = binding.outputs.values()
    whole = next((sink for sink in outputs if sink.needs_end), None)
    if options.writes_avro and not any(sink.topic for sink in outputs):
        raise JobError("Avro is written to topics, and no output is one")
    if whole and binding.until is Until.STOPPED:
        raise JobError(
            f"{endless[0]} is a live topic, so {whole} would never be whole: "
            "add --until-end, or write to a topic, or to a series of files such as 'out/*.parquet'"
        )
    if options.follow and not any(
        isinstance(i.source, StdinSource) for i in binding.inputs.values()
    ):
        raise JobError("--follow is for a stream on standard input, which is written -")
    if options.retractions and not any(sink.topic for sink in outputs):
        raise JobError("--retractions is for outputs that are topics, and none is one")
    if whole and binding.resumable:
        raise JobError(f"a job that stores its state can resume, which {whole} could not")
    if options.parallelism > 1 and not binding.resumable:
        raise JobError(
            "parallelism is for jobs that store their state; others use every core as it is"
        )
    if binding.until is not Until.END and any(isinstance(node, Unmatched) for node in plan.names):
        raise JobError(
            f"which of a table's rows meet nothing is known only when {endless[0]} ends: "
            "add --until-end, or use how left; for keys that fall silent, use presence"
        )
    if binding.until is not Until.END and any(
        type(node) is Join and node.plan.window.kind == "bounded" for node in plan.names
    ):
        raise JobError(
            f"a join without a window would keep all of the topic {endless[0]} for ever: "
            "give --within, --last or --asof, or add --until-end"
        )
    of_messages: set[Node] = set()
    for node in plan.names:
        if (node.source and node.source.name in endless) or of_messages.intersection(node.inputs):
            of_messages |= {node} if node.schema.rest else set()
            for term in node.terms if not node.source else ():
                selectors.check(term)


def check_apart(inputs: Iterable[Input], sinks: Iterable[Sink]) -> None:
    read = {identity for each in inputs for s in each.sources for identity in s.identities()}
    written: set[Hashable] = set()
    for sink in sinks:
        if (identity := sink.identity()) in read:
            raise JobError(f"{sink} is an input, so it cannot also be written")
        if identity and identity in written and not sink.topic:
            raise JobError(f"{sink} cannot take two outputs")
        written.add(identity)
