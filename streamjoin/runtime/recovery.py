"""Bringing a task back: load its snapshot, and repeat the steps since, emitting nothing."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace

from streamjoin.connectors.base import InterruptionError, Reader
from streamjoin.errors import JobError, RunError
from streamjoin.operators.window import migration
from streamjoin.runtime import backfill, journal
from streamjoin.runtime.binding import Until
from streamjoin.runtime.decoder import Arrival
from streamjoin.runtime.exchange import Received
from streamjoin.runtime.feeds import AnyFeed
from streamjoin.runtime.graph import Watermarks
from streamjoin.runtime.journal import History, Journal
from streamjoin.runtime.progress import Partition
from streamjoin.runtime.record import confirm_positions
from streamjoin.runtime.stats import log
from streamjoin.runtime.task import Step, Task


async def arrivals(
    feed: AnyFeed, reader: Reader, ranges: dict[int, tuple[int, int]], at: int = 0
) -> AsyncIterator[Arrival | Received]:
    """Exactly these positions, as they would have been read when the clock was `at`."""
    while wanted := {number: span for number, span in ranges.items() if span[0] < span[1]}:
        fetch = await reader.fetch(wanted, 0.05)
        ranges = wanted | {
            number: (mark.next, wanted[number][1]) for number, mark in fetch.marks.items()
        }
        yield await asyncio.to_thread(feed.decode, replace(fetch, at=at))


async def load(task: Task, own: Journal) -> History:
    history = await own.load()
    if history is None:
        raise RunError(
            f"the state of {task.plan.name} is gone from its topic: "
            "`streamjoin reset` starts it over"
        )
    return history


async def recover(task: Task, history: History) -> bool:
    """Returns whether the task now differs from what its journal would give."""
    meta, states = await asyncio.to_thread(journal.unpack, history.snapshot)
    if meta["tasks"] != task.count:
        raise InterruptionError("the job's parallelism has just changed")
    if meta.get("format", 1) == 1:
        states = await asyncio.to_thread(migration.from_format_1, task.graph.stateful, states)
    if states or not task.graph.stateful:
        await asyncio.to_thread(task.graph.restore, Watermarks.of(meta["watermarks"]), states)
    for name, bound in () if task.index else task.context.binding.inputs.items():
        await backfill.reopen(name, bound, history.checkpoints[0])
    task.resume(history.checkpoints[-1])
    await confirm_positions(task)

    changed = False
    async with AsyncExitStack() as stack:
        readers: dict[str, Reader] = {}
        for recorded in (
            Step.of(step) for each in history.checkpoints for step in each.get("steps", ())
        ):
            if recorded.feed and recorded.ranges and recorded.feed not in readers:
                readers[recorded.feed] = await task.feeds[recorded.feed].reader()
                stack.push_async_callback(readers[recorded.feed].close)
            repeated = await _repeat(task, recorded, readers)
            # Format 1 counted the rows that are now filtered out before they are kept or sent.
            kinds = (
                ("in", "out") if meta.get("format", 1) == 1 else {*repeated.rows, *recorded.rows}
            )
            if any(repeated.rows[kind] != recorded.rows[kind] for kind in kinds) and not changed:
                changed = True
                _report_change(task, recorded, repeated)
    return changed


async def _repeat(task: Task, recorded: Step, readers: dict[str, Reader]) -> Step:
    step = Step(recorded.feed)
    if step.feed and recorded.ranges:
        feed = task.feeds[step.feed]
        async for arrival in arrivals(feed, readers[step.feed], recorded.ranges, recorded.at):
            await asyncio.to_thread(deque, task.counting(step, task.take(step, feed, arrival)), 0)
    for reached in recorded.watermarks:
        await asyncio.to_thread(deque, task.counting(step, task.graph.advance(*reached)), 0)
    return step


def _report_change(task: Task, recorded: Step, repeated: Step) -> None:
    def told(step: Step) -> str:
        kinds = ("in", "kept", "sent", "out", "rejected")
        return "rows " + ", ".join(
            f"{step.rows[kind]} {kind}" for kind in kinds if kind in step.rows
        )

    message = (
        f"repeating a step of {task.context.job.name} after a crash gave {told(repeated)}, "
        f"where it first gave {told(recorded)}: the code has changed, a function is not "
        "deterministic, or the input was compacted"
    )
    if not task.context.options.accept_changes:
        raise RunError(f"{message}. Put back what changed, or go on with --accept-changes")
    log.warning("Going on although %s", message)


def reload_tables(task: Task) -> bool:
    """A bounded table may have been edited, so it is read anew once the old steps are repeated."""
    feeds = [feed for feed in task.inputs if feed.reloaded]
    for feed in feeds:
        task.graph.forget(feed.node)
        for number, extent in feed.source.splits.items():
            feed.place(number, Partition(extent.first))
    return bool(feeds)


async def check_ended(task: Task, history: History) -> None:
    """A task whose input has ended has told the others so, and cannot take more rows."""
    name, context = task.plan.name, task.context
    way_out = "forget it with `streamjoin reset`, or start another with --name"
    if not task.graph.ended:
        if context.binding.until is not Until.END:
            raise JobError(f"{name} was stopped while --until-end finished it: give that again")
        return
    if history.checkpoints[-1].get("status", {}).get("at", 0) > context.started_at:
        # Another worker of this same run has finished it.
        return
    if context.binding.until is Until.STOPPED:
        raise JobError(f"{name} was finished by --until-end: {way_out}")
    for feed in (each for each in task.streams if each.unbounded):
        extents = feed.source.splits
        ranges = {
            number: (max(each.position, extents[number].first), extents[number].stable_end)
            for number, each in feed.partitions.items()
            if number in extents
        }
        reader = await feed.reader()
        try:
            async for arrival in arrivals(feed, reader, ranges):
                if len(arrival.fetch.positions):
                    raise JobError(
                        f"{name} was finished by --until-end, and has new input: {way_out}"
                    )
        finally:
            await reader.close()
