"""Keeping a row, its retraction and its replacement in one partition, though the topic gains more.

The job's record has each output's numbers of partitions, each with the event time from which it
holds. A new number holds only for times after every result that may still be retracted.
"""

from collections.abc import Iterable, Mapping

from streamjoin.plan.plan import Plan
from streamjoin.runtime.binding import Binding
from streamjoin.runtime.graph import Graph
from streamjoin.runtime.journal import Json
from streamjoin.windows.durations import START


def counts(binding: Binding, plan: Plan) -> dict[str, int]:
    """The number of partitions of each output topic whose results may be retracted."""
    return {
        name: sink.partitions
        for name, sink in binding.outputs.items()
        if sink.topic and plan.outputs[name] in plan.retracting
    }


def has_changed(now: Mapping[str, int], record: Json) -> bool:
    stored = record.get("partitions", {})
    return any(stored[name][-1][1] != count for name, count in now.items() if name in stored)


def recorded(now: Mapping[str, int], record: Json | None, since: int | None = None) -> Json:
    """The record's history of partition counts.

    A changed count is added only if `since` dates it.
    """
    stored = record.get("partitions", {}) if record else {}
    made = {name: stored.get(name, [[START, count]]) for name, count in now.items()}
    for name, own in made.items() if since is not None else ():
        made[name] = own if own[-1][1] == now[name] else [*own, [since, now[name]]]
    return made


def after_results(graphs: Iterable[Graph]) -> int:
    """A time after every result so far. Those of a stream without a time all have zero."""
    steps = (step for graph in graphs for step in graph.horizon.steps.values())
    return max([0, *(step.latest() for step in steps)]) + 1
