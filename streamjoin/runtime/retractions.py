"""Where a run's retractions go, and the feed that reads another job's."""

from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import cast

import numpy as np

from streamjoin.connectors import retractions
from streamjoin.connectors.base import Fetch, Reader, Writer
from streamjoin.connectors.locations import Topic, locate
from streamjoin.connectors.routing import RoutingSink
from streamjoin.connectors.sink import Sink
from streamjoin.errors import JobError
from streamjoin.plan import origins
from streamjoin.plan.corrections import Ledger
from streamjoin.plan.events import Events
from streamjoin.plan.joins import Join
from streamjoin.plan.plan import CORRECT_FOR, Plan
from streamjoin.plan.updating import Updating
from streamjoin.runtime.binding import Input, Until, check_apart
from streamjoin.runtime.context import Context, began_in_format_1
from streamjoin.runtime.decoder import Arrival
from streamjoin.runtime.feeds import AnyFeed, InputFeed
from streamjoin.runtime.graph import Emitted, Graph, Rejected
from streamjoin.runtime.journal import Json
from streamjoin.runtime.options import for_input
from streamjoin.runtime.stats import log
from streamjoin.windows.durations import END, SECOND, START, nanoseconds

_BETWEEN_LOOKS = 10 * SECOND


async def open_places(context: Context, record: Json | None, stack: AsyncExitStack) -> None:
    """Make the place of each topic's retractions, so that its readers find it from the start."""
    binding, plan = context.binding, context.plan_for(record)
    if record and began_in_format_1(record):
        _tell_of_old_rules(context, plan)
    places: dict[Topic, Topic] = {}
    for name, sink in binding.outputs.items():
        given = for_input(context.options.retractions, name)
        if not sink.topic or plan.outputs[name] not in plan.retracting:
            continue
        if isinstance(binding.retractions.get(name), Sink):
            continue
        place = retractions.topic_of(sink.topic) if given is None else locate(given)
        if not isinstance(place, Topic):
            own = binding.connectors.rejects_sink(given, endless=True)
            check_apart(binding.inputs.values(), [*binding.sinks, own])
            await own.open(stack, None)
            binding.retractions[name] = own
            continue
        read = {each.source.topic for each in binding.inputs.values()}
        if place.brokers != sink.topic.brokers:
            raise JobError("outputs and retractions commit together, so they need one --brokers")
        if place in read or place in (each.topic for each in binding.sinks):
            raise JobError(f"{place} is in use by the job, so it cannot also take retractions")
        if places.setdefault(place, sink.topic) != sink.topic:
            raise JobError(f"{place} cannot take the retractions of two topics")
        if isinstance(sink, RoutingSink):
            if given is not None:
                raise JobError(f"each topic of {sink} has its own TOPIC.retractions")
        else:
            cluster = context.clusters[place.brokers]
            await retractions.create(cluster, sink.topic, place, sink.partitions)
        binding.retractions[name], sink.retracts = place, True


async def check_inputs(context: Context, record: Json | None) -> None:
    """Refuse a job that would make wrong results of another job's corrections."""
    plan = context.plan_for(record)
    for node, name in plan.names.items():
        if node.source and node in plan.retracting:
            if "_timestamp" in (*node.source.time, *plan.demands[node].names):
                raise JobError(
                    f"{node.source.name} has retractions, whose _timestamp is not their row's: use "
                    "a column of the rows, such as window_end"
                )
        elif (
            node.stateful
            and not (node in plan.corrected or isinstance(node, Ledger | Events | Updating))
            and not plan.retracting.isdisjoint(node.inputs)
        ):
            raise JobError(
                f"an input of {name} has retractions, and only rows with a time can be corrected: "
                "give its source a time, such as window_end"
            )
    for each in () if record and began_in_format_1(record) else context.binding.inputs.values():
        table = each.request.declared
        if each.is_table and not (table.time or table.latest) and await each.source.retractions():
            raise JobError(
                f"the table {table.name} comes of a job that corrects its results, so its last "
                "message may be of an old window: give the table a time, such as window_start, or "
                "latest=True (--table-latest) to meet the last message all the same"
            )


def _tell_of_old_rules(context: Context, plan: Plan) -> None:
    kept = []
    if plan.correct_for is CORRECT_FOR and any(node.stateful for node in plan.names):
        kept.append("rejects late rows (give --correct-for 7d to correct its results instead)")
    tables = (
        (table.source, follows)
        for node in plan.names
        if isinstance(node, Join)
        for table, follows in zip(node.inputs[node.plan.streams :], node.follows_time, strict=True)
        if context.binding.inputs[plan.names[table]].source.unbounded
    )
    if any(source and source.latest is None and not follows for source, follows in tables):
        kept.append(
            "meets its tables' latest rows (give --no-table-latest, or latest=False, for those of "
            "a row's own time)"
        )
    if any(origins.said(node, plan.timezone) == " from epoch" for node in plan.names):
        kept.append("keeps --origin epoch (give --origin 00:00 for windows from local midnight)")
    if kept:
        log.info(
            "%s was first stored by an earlier release, and so %s", plan.name, " and ".join(kept)
        )


def sinks(context: Context, writer: Writer | None) -> dict[str, Sink]:
    """By output, as one task writes to them. The other outputs take their own, marked."""
    made = {}
    for name, place in context.binding.retractions.items():
        if isinstance(place, Topic):
            assert writer
            diverted = retractions.RetractionWriter(writer, context.clusters[place.brokers], place)
            made[name] = context.binding.outputs[name].within(cast(Writer, diverted))
        else:
            made[name] = place
    return made


async def withdraw_rejects(context: Context, writer: Writer | None, rejected: Rejected) -> None:
    """Retract rejects: on a topic as results are, and elsewhere by a second reject."""
    sink, rejects = context.binding.rejects, rejected.rejects
    if sink.topic:
        assert writer
        cluster, place = context.clusters[sink.topic.brokers], retractions.topic_of(sink.topic)
        await retractions.create(cluster, sink.topic, place, sink.partitions)
        writer = cast(Writer, retractions.RetractionWriter(writer, cluster, place))
    else:
        rejects = replace(rejects, reason=f"retracted: {rejects.reason}")
    own = sink.within(writer)
    await own.write(own.encode(rejects.rows(rejected.operator), None).content)


class Lookout:
    """Notices an input's retractions topic that is made while the job runs.

    A job makes it before its first result, so a look at the first message comes in time.
    """

    def __init__(self, context: Context, plan: Plan, feed: AnyFeed) -> None:
        self._context, self._name = context, feed.name
        takes = nanoseconds(plan.correct_for, "correct_for") > 0
        self._looks = takes and feed.grows and context.binding.lacks_retractions(feed.name)
        self._due, self._has_heard = START, False

    async def sees_any(self, fetch: Fetch) -> bool:
        """Whether the job must be opened anew before it takes this fetch."""
        is_first = bool(len(fetch.positions)) and not self._has_heard
        if not self._looks or not (is_first or fetch.at >= self._due):
            return False
        self._due, self._has_heard = fetch.at + _BETWEEN_LOOKS, self._has_heard or is_first
        binding = self._context.binding
        if not await (source := binding.inputs[self._name].source).retractions():
            return False
        self._looks = False
        if binding.resumable:
            log.info(
                "%s has begun to take retractions, which are read from now on", source.describe()
            )
        else:
            log.warning(
                "%s has begun to take retractions. Until this is started again, it counts both a "
                "corrected row and its replacement",
                source.describe(),
            )
        return binding.resumable


class RetractionFeed(InputFeed):
    """It has the same share of the partitions as the feed of the rows that it retracts."""

    def __init__(
        self, name: str, bound: Input, rows: InputFeed, graph: Graph, until: Until
    ) -> None:
        super().__init__(
            name, rows.node, bound, rows.decoder, graph.plan, until, rows.share, reports=True
        )
        self.lateness, self._rows, self._graph = None, rows, graph
        # By partition: what the reader last found, and the watermark that steps have reached so.
        self._found: dict[int, list[tuple[int, int]]] = {}
        self._read: dict[int, int] = {}

    async def reader(self) -> Reader:
        return await self.source.retraction_reader(self)

    def reached(self) -> tuple[int, Mapping[int, int]]:
        going = ((n, each) for n, each in self._rows.partitions.items() if not each.finished)
        return self._graph.watermark, {number: each.position for number, each in going}

    def cleared(self, partition: int, position: int, watermark: int) -> None:
        self._found.setdefault(partition, []).append((position, watermark))

    def read_until(self) -> int:
        """The watermark up to which the rows' retractions have been taken too."""
        for number, found in self._found.items():
            while found and found[0][0] <= self.partitions[number].position:
                self._read[number] = found.pop(0)[1]
        going = (number for number, each in self.partitions.items() if not each.finished)
        return min((self._read.get(number, START) for number in going), default=END)

    def admit(self, arrival: Arrival, watermark: int) -> None:
        self.update(arrival.fetch)
        self._grow(arrival.fetch)

    def deliver(self, arrival: Arrival, graph: Graph) -> Iterator[Emitted]:
        """Pass retractions on. An unreadable one is dropped: its row was rejected already."""
        for batch in arrival.batches:
            if self.input.is_table or self.node in graph.plan.retracting:
                yield from graph.push(self.node, replace(batch, retracts=True))
            else:
                # Its position would be taken for one in the rows' topic.
                reason = "correction: a retraction, which a job without --correct-for cannot take"
                untaken = replace(batch, origin=None).rejected({reason: np.ones(len(batch), bool)})
                yield from (Rejected(graph.names[self.node], each) for each in untaken)
