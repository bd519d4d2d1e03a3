"""Bringing a task back: load its snapshot, and repeat the steps since, emitting nothing."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace

from streamjoin.connectors.base import InterruptionError, Reader
from streamjoin.errors import JobError, RunError
from streamjoin.runtime import journal
from streamjoin.runtime.decoder import Arrival
from streamjoin.runtime.exchange import Received
from streamjoin.runtime.journal import Journal
from streamjoin.runtime.stats import log
from streamjoin.runtime.task import EXCHANGE, Step, Task


async def arrivals(
    task: Task, reader: Reader, feed: str, ranges: dict[int, tuple[int, int]], at: int = 0
) -> AsyncIterator[Arrival | Received]:
    """Exactly these offsets, as they would have been read when the clock was `at`."""
    while wanted := {number: span for number, span in ranges.items() if span[0] < span[1]}:
        fetch = await reader.fetch(wanted, 0.05)
        ranges = wanted | {
            number: (mark.next, wanted[number][1]) for number, mark in fetch.marks.items()
        }
        yield await asyncio.to_thread(task.decode, feed, replace(fetch, at=at))


async def recover(task: Task, log_of_task: Journal) -> bool:
    """Returns whether the task now differs from what its journal would give."""
    name, history = task.context.job.name, await log_of_task.load()
    if history is None:
        raise RunError(
            f"the state of {name} is gone from its topic: `streamjoin reset` starts it over"
        )
    meta, states = await asyncio.to_thread(journal.unpack, history.snapshot)
    if meta["tasks"] != task.count:
        raise InterruptionError("the job's parallelism has just changed")
    if states or not task.graph.stateful:
        await asyncio.to_thread(task.graph.restore, meta["watermarks"], states)
    task.resume(history.checkpoints[-1])
    task.is_new = not task.totals.rows_in.total()
    if not task.is_new:
        task.graph.column_checks.clear()

    changed = False
    async with AsyncExitStack() as stack:
        readers: dict[str, Reader] = {}
        for recorded in (
            Step(**step) for each in history.checkpoints for step in each.get("steps", ())
        ):
            if recorded.ranges and recorded.feed not in readers:
                readers[recorded.feed] = await task.reader(recorded.feed)
                stack.push_async_callback(readers[recorded.feed].close)
            repeated = await _repeat(task, recorded, readers)
            if repeated.rows != Counter(recorded.rows) and not changed:
                changed = True
                _report_change(task, recorded, repeated)
    return changed


async def _repeat(task: Task, recorded: Step, readers: dict[str, Reader]) -> Step:
    step = Step(recorded.feed)
    if ranges := {int(number): (start, end) for number, (start, end) in recorded.ranges.items()}:
        async for arrival in arrivals(task, readers[step.feed], step.feed, ranges, recorded.at):
            await asyncio.to_thread(deque, task.counting(step, task.take(step, arrival)), 0)
    for reached in recorded.watermarks:
        emitted = task.graph.advance(reached[""], reached)
        await asyncio.to_thread(deque, task.counting(step, emitted), 0)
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


def reload_files(task: Task) -> bool:
    """A table's file may have been edited, so it is read anew once the old steps are repeated."""
    files = [table for table in task.tables if not task.context.topic(table)]
    for table in files:
        task.graph.forget(task.context.nodes[table])
        task.place(table, 0, 0)
    return bool(files)


async def check_ended(task: Task) -> None:
    """A task whose input has ended has told the others so, and cannot take more rows."""
    name, context = task.context.job.name, task.context
    way_out = "forget it with `streamjoin reset`, or start another with --name"
    if not task.graph.ended:
        if not context.options.until_end:
            raise JobError(f"{name} was stopped while --until-end finished it: give that again")
        return
    if task.saved_at > context.started_at:
        # Another worker of this same run has finished it.
        return
    if context.binding.live:
        raise JobError(f"{name} was finished by --until-end: {way_out}")
    for feed, state in task.feeds.items():
        if feed == EXCHANGE or feed in task.tables or not task.context.topic(feed):
            continue
        extents = task.context.extents[feed]
        ranges = {
            number: (max(each.position, extents[number].first), extents[number].stable_end)
            for number, each in state.partitions.items()
            if number in extents
        }
        reader = await task.reader(feed)
        try:
            async for arrival in arrivals(task, reader, feed, ranges):
                if len(arrival.fetch.positions):
                    raise JobError(
                        f"{name} was finished by --until-end, and has new input: {way_out}"
                    )
        finally:
            await reader.close()
