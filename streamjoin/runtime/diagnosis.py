"""Why is there no output? Follows a quiet output upstream, to where its rows stop.

It is asked only between steps, while the operators stand still. What it says holds no running
clock, so that an idle job has nothing new to commit.
"""

import json
import logging
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl

from streamjoin.plan.events import Events
from streamjoin.plan.joins import Join, JoinPlan
from streamjoin.plan.nodes import Node
from streamjoin.runtime.feeds import InputFeed
from streamjoin.runtime.progress import Partition
from streamjoin.runtime.silence import Silence
from streamjoin.runtime.stats import lasting, log, moment, printable
from streamjoin.runtime.task import Task
from streamjoin.windows.durations import END, SECOND, START, nanoseconds

_QUIET = 10 * SECOND
_BETWEEN_LOOKS = 2 * SECOND
_BETWEEN_REMINDERS = 600 * SECOND
# A partition that trails the newest by less is not worth naming as the cause.
_FAR_BEHIND = 10 * SECOND
# Where an output has never had a row, these say more than that its input has since stopped.
_MISTAKES = ("rejects", "input", "keys", "times")


class Reason(NamedTuple):
    # silence, rejects, input, keys, times, condition, partition, or window if all is well.
    cause: str
    text: str


@dataclass
class _Mark:
    """The counts when an output last had rows."""

    made: Counter[Node] = field(default_factory=Counter)
    given: Counter[Node | tuple[Node, int]] = field(default_factory=Counter)
    rejected: Counter[str] = field(default_factory=Counter)
    quiet_from: int | None = None


class Place(NamedTuple):
    source: str
    number: int
    partition: Partition

    def __str__(self) -> str:
        return f"partition {self.number} of {self.source}"


def places(task: Task) -> Iterator[Place]:
    """The partitions of a task's inputs."""
    for feed in task.inputs:
        for number, partition in feed.partitions.items():
            yield Place(feed.source.origin.source, number, partition)


def holder(task: Task) -> Place | None:
    """The partition whose time is the watermark, if this task reads it."""
    low = task.coordinator.summary.low
    is_lowest = all(peer.low >= low for peer in task.coordinator.peers.values())
    return slowest(task) if is_lowest else None


def slowest(task: Task) -> Place | None:
    """The one of this task's partitions that would hold the watermark if no other task's did."""
    low = task.coordinator.summary.low
    for feed in task.inputs if low < END else ():
        lowest = [
            Place(feed.source.origin.source, number, partition)
            for number, partition in feed.partitions.items()
            if feed.lateness is not None and feed.watermark(partition) == low
        ]
        if lowest:
            return min(lowest, key=lambda place: place.partition.silence)
    return None


def _live_feeds(task: Task, end: Node) -> list[InputFeed]:
    """Those that a node's rows come from, if they are read without end."""
    upstream = task.plan.upstream_of(lambda node: node is end) | {end}
    return [feed for feed in task.streams if feed.grows and feed.node in upstream]


class Diagnosis:
    def __init__(self, task: Task) -> None:
        self._task, self._traffic = task, task.graph.traffic
        self._marks = {name: _Mark() for name in task.plan.outputs}
        self._feeds = {name: _live_feeds(task, end) for name, end in task.plan.outputs.items()}
        idle, now = nanoseconds(task.plan.idle, "idle"), task.context.clusters.now()
        self._silences = {name: Silence(idle, now) for name in task.plan.outputs}
        self._due = START
        self._told: dict[tuple[str, str], int] = {}
        self._mismatches: dict[Node, tuple[int, Reason | None]] = {}
        self._why: dict[str, dict[str, str]] = {}

    def status(self) -> dict[str, Any]:
        """For `streamjoin status`, the metrics and the live page."""
        task = self._task
        partitions = [each for feed in task.streams for each in feed.partitions.values()]
        return {
            "owner": task.context.worker,
            "at": time.time(),
            "watermark": task.graph.watermark,
            "state": dict(task.sizes),
            "spilled": {name: store.spilled() for name, store in task.graph.stores.items()},
            "horizon": task.graph.horizon.length(task.graph.watermark),
            "history": task.graph.horizon.nbytes(),
            "why": self.why(),
            "held_by": str(holder(task) or "") or None,
            "lag": sum(max(each.end - each.position, 0) for each in partitions),
            "read": sum(each.position for each in partitions),
        }

    def why(self) -> dict[str, dict[str, str]]:
        """For each output that gets no rows: the cause, and a sentence."""
        task, now = self._task, self._task.context.clusters.now()
        for output, feeds in self._feeds.items():
            heard = (task.coordinator.heard(feed.name) for feed in feeds)
            in_touch_since = max((feed.in_touch_since for feed in feeds), default=START)
            self._silences[output].hear(max(heard, default=START), in_touch_since)
        # Bounded input has no clock, and is judged at its end.
        if task.done or (now and now >= self._due and not self._is_cut_off()):
            self._due = now + _BETWEEN_LOOKS
            self._why = {}
            for output in self._marks:
                if reason := self._reason(output, now):
                    self._tell(output, reason, now)
                    self._why[output] = reason._asdict()
        return self._why

    def _is_cut_off(self) -> bool:
        """While a server is down, a lack of rows says nothing of the job or its producers."""
        context = self._task.context
        return bool(context.stats.waits()) or any(c.outage() for c in context.clusters.values())

    def _reason(self, output: str, now: int) -> Reason | None:
        reason = self._look(output, now)
        has_worked = self._traffic.made[self._task.plan.outputs[output]]
        if reason and reason.cause in _MISTAKES and not has_worked:
            return reason
        return self._silence(output, now) or reason

    def _silence(self, output: str, now: int) -> Reason | None:
        feeds, silence = self._feeds[output], self._silences[output]
        if not (feeds and silence.is_unusual(now)):
            return None
        if any(p.end > p.position for feed in feeds for p in feed.partitions.values()):
            return None
        names = ", ".join(dict.fromkeys(feed.source.origin.source for feed in feeds))
        start = f"the start at {moment(silence.began)}"
        since = moment(silence.heard) if silence.heard > START else start
        return Reason("silence", f"no rows since {since} from {names}: check the producers")

    def _look(self, output: str, now: int) -> Reason | None:
        task, traffic, mark = self._task, self._traffic, self._marks[output]
        node = task.plan.outputs[output]
        if traffic.made[node] > mark.made[node]:
            rejected = traffic.rejected.copy()
            self._marks[output] = _Mark(traffic.made.copy(), traffic.given.copy(), rejected)
            return None
        if task.done and (traffic.made[node] or task.count > 1):
            return None
        if mark.quiet_from is None and self._has_input(node, mark):
            mark.quiet_from = now
        if mark.quiet_from is None or (now - mark.quiet_from < _QUIET and not task.done):
            return None
        return self._follow(node, mark)

    def _tell(self, output: str, reason: Reason, now: int) -> None:
        task, told = self._task, self._told.get((output, reason.cause))
        if told is not None and (reason.cause == "window" or now - told < _BETWEEN_REMINDERS):
            return
        self._told[output, reason.cause] = now
        log.log(
            logging.INFO if reason.cause == "window" else logging.WARNING,
            "No output%s%s: %s",
            f" to {output}" if len(self._marks) > 1 else "",
            f" from task {task.index}" if task.count > 1 else "",
            reason.text,
            extra={"fields": {"output": output, "task": task.index, "cause": reason.cause}},
        )

    def _rejected(self, node: Node, mark: _Mark) -> int:
        name = self._task.graph.names[node]
        return self._traffic.rejected[name] - mark.rejected[name]

    def _has_input(self, node: Node, mark: _Mark) -> bool:
        return (
            self._traffic.given[node] > mark.given[node]
            or self._rejected(node, mark) > 0
            or any(self._has_input(each, mark) for each in node.inputs)
        )

    def _follow(self, node: Node, mark: _Mark) -> Reason | None:
        task, traffic = self._task, self._traffic
        if traffic.made[node] > mark.made[node]:
            return None
        name, stats = task.graph.names[node], task.context.stats
        given = traffic.given[node] - mark.given[node]
        if self._rejected(node, mark) >= max(given, 1):
            whose = f"of {node.source.name}" if node.source else f"that reaches {name}"
            whose += " in this task" if task.count > 1 else ""
            reason = printable(traffic.last_reasons[name])
            return Reason(
                "rejects", f"every row {whose} is rejected ({reason}): see {stats.rejects_place}"
            )
        upstream = next(filter(None, (self._follow(each, mark) for each in node.inputs)), None)
        if upstream or not given:
            return upstream
        step = f"{name} ({node.text})" if node.text else name
        if isinstance(node, Join) and node.plan.how == "inner":
            if self._mismatches.get(node, (0,))[0] != traffic.given[node]:
                self._mismatches[node] = traffic.given[node], self._mismatch(node, node.plan, mark)
            if mismatch := self._mismatches[node][1]:
                return mismatch
        operator = task.graph.operators[node]
        if operator.pending() > operator.watermark:
            wait = self._wait(step)
            if isinstance(node, Events) and wait.cause == "window":
                return Reason("window", f"{step} has no new event up to the watermark")
            return wait
        if isinstance(node, Join):
            return Reason("condition", f"keys are in common, but no rows meet {step}")
        if node.stateful:
            return Reason("window", f"{step} needs more rows for its next result")
        return Reason("condition", f"{step} lets no row through")

    def _mismatch(self, node: Node, plan: JoinPlan, mark: _Mark) -> Reason | None:
        arrivals = [self._traffic.arrivals[node, port] for port in range(len(plan.names))]
        if silent := [name for name, rows in zip(plan.names, arrivals, strict=True) if not rows]:
            return Reason("input", f"the join has had no rows from {', '.join(silent)}")
        for port in range(plan.streams if plan.window.kind == "time" else 0):
            if self._traffic.given[node, port] == mark.given[node, port]:
                name = plan.names[port]
                return Reason(
                    "input", f"the join has had no rows from {name} since its last result"
                )
        first, *others = (each.frame().sort("time") for each in arrivals)
        for port, other in enumerate(others, 1):
            pair = plan.names[0], plan.names[port]
            if first.join(other, on="key", how="semi").is_empty():
                return Reason(
                    "keys",
                    f"{pair[0]} and {pair[1]} have no key in common in their latest rows: "
                    f"{pair[0]} has {_some_keys(first)}; {pair[1]} has {_some_keys(other)}",
                )
            if port < plan.streams and plan.window.timed:
                nearest = _nearest(first, other)
                if nearest > max(plan.window.reach(0)):
                    ahead = first["time"][-1] - other["time"][-1]
                    later, earlier = pair if ahead > 0 else pair[::-1]
                    return Reason(
                        "times",
                        f"the times of {earlier} are {lasting(abs(ahead))} behind those of "
                        f"{later}, and no two rows with one key are closer than "
                        f"{lasting(nearest)} (the join is {plan.window.text}): "
                        "check their clocks and time zones, or widen the window",
                    )
        return None

    def _wait(self, step: str) -> Reason:
        task, job = self._task, self._task.plan
        newest = max((place.partition.time for place in places(task)), default=START)
        if place := holder(task):
            if place.partition.time == START:
                return Reason(
                    "partition",
                    f"waiting for {place}, which has had no rows; "
                    f"it is passed over once it has been empty for {job.idle} (--idle)",
                )
            if START < newest < END and newest - place.partition.time > _FAR_BEHIND:
                behind = lasting(newest - place.partition.time)
                unread = place.partition.end > place.partition.position
                until = "it has a backlog" if unread else f"--idle is {job.idle}"
                return Reason(
                    "partition",
                    f"waiting for {place}, which is at {moment(place.partition.time)}, "
                    f"{behind} behind the newest rows; {until}",
                )
        elif task.count > 1:
            peers = task.coordinator.peers
            lows = {n: peers[n].low if n in peers else START for n in range(task.count)}
            other = min(lows, key=lows.__getitem__)
            if (
                lows[other] == START
                or lows[other] + _FAR_BEHIND < task.coordinator.summary.low < END
            ):
                return Reason("partition", f"waiting for a partition that task {other} reads")
        return Reason(
            "window",
            f"{step} waits for the watermark, which is at {moment(task.graph.watermark)}: "
            f"it trails the rows' times by {job.lateness} (--lateness)",
        )


def _some_keys(rows: pl.DataFrame) -> str:
    keys = rows["key"].unique().sort()
    shown = [printable(json.dumps(key[:40], ensure_ascii=False)) for key in keys.head(3)]
    return ", ".join(shown + ["…"] * (len(keys) > 3))


def _nearest(first: pl.DataFrame, second: pl.DataFrame) -> int:
    met = first.join_asof(
        second, on="time", by="key", strategy="nearest", coalesce=False, check_sortedness=False
    )
    distance: Any = (met["time"].cast(pl.Int128) - met["time_right"]).abs().min()
    return int(distance)
