"""Bringing a task back: load its snapshot, and repeat the steps since, emitting nothing."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from dataclasses import replace

from streamjoin.connectors.base import InterruptionError, Reader
from streamjoin.errors import JobError, RunError
from streamjoin.operators.corrections.base import Correcting
from streamjoin.operators.window import migration
from streamjoin.operators.window.ordered import OrderingWindows
from streamjoin.plan.keyed import Reduce
from streamjoin.runtime import backfill, journal, snapshots
from streamjoin.runtime.binding import Until
from streamjoin.runtime.decoder import Arrival
from streamjoin.runtime.edits import Edit
from streamjoin.runtime.exchange import Received
from streamjoin.runtime.feeds import AnyFeed, InputFeed
from streamjoin.runtime.graph import Emitted, Watermarks
from streamjoin.runtime.journal import History, Journal
from streamjoin.runtime.progress import Partition
from streamjoin.runtime.record import confirm_positions
from streamjoin.runtime.segment_log import SegmentLog
from streamjoin.runtime.state_edits import rename_cold, rename_hot, renamings
from streamjoin.runtime.stats import log
from streamjoin.runtime.task import Step, Task
from streamjoin.runtime.updates import Updates
from streamjoin.windows.durations import START


async def arrivals(
    feed: AnyFeed, reader: Reader, ranges: dict[int, tuple[int, int]], at: int = 0
) -> AsyncIterator[Arrival | Received]:
    """Read exactly these positions again, and decode them as when the clock was `at`."""
    while wanted := {number: span for number, span in ranges.items() if span[0] < span[1]}:
        fetch = await reader.fetch(wanted, 0.05)
        ranges = wanted | {
            number: (mark.next, wanted[number][1]) for number, mark in fetch.marks.items()
        }
        yield await asyncio.to_thread(feed.decode, replace(fetch, at=at))


async def load(job: str, own: Journal) -> History:
    history = await own.load()
    if history is None:
        raise RunError(
            f"the state of {job} is gone from its topic: `streamjoin reset` starts it over"
        )
    return history


async def recover(
    task: Task, history: History, segments: SegmentLog, edit: Edit | None = None
) -> bool:
    """Recover a task. Returns whether it then differs from its journal, and so needs a snapshot."""
    stored_in = await _restore(task, history.snapshot, segments, edit)
    for name, bound in () if task.index else task.context.binding.inputs.items():
        await backfill.reopen(name, bound, history.checkpoints[0])
    task.resume(history.checkpoints[-1])
    await confirm_positions(task)

    if any(each.get("steps") for each in history.checkpoints):
        task.graph.renewal.will_repeat(history.checkpoints[-1].get("lineage", ()))

    changed, old_windows = False, _windows(task).values() if stored_in == 1 else ()
    for window in old_windows:
        window.repeats_format_1 = True
    task.graph.router.keeps_own_rows = stored_in > 1
    # Format 1 counted the rows that are now filtered out before they are kept or sent. And a filter
    # may now let others through, where the rule for their values has changed.
    specs = (node.spec for node in task.graph.names if isinstance(node, Reduce))
    old_kinds = ("in",) if any(spec.fill or spec.holds for spec in specs) else ("in", "out")
    async with AsyncExitStack() as stack:
        readers: dict[str, Reader] = {}
        for recorded in _steps(history):
            repeated = await _repeat(task, recorded, readers, stack)
            if edit and edit.changes_state and edit.only_adds_or_removes:
                # Other steps make other rows. The input of those that are kept must still be there.
                recorded.rows = Counter({"in": recorded.rows["in"] * (recorded.feed in task.feeds)})
                repeated.rows = Counter({"in": repeated.rows["in"]})
            kinds = old_kinds if stored_in == 1 else {*repeated.rows, *recorded.rows}
            if any(repeated.rows[kind] != recorded.rows[kind] for kind in kinds) and not changed:
                changed = True
                _report_change(task, recorded, repeated)
    for window in old_windows:
        window.repeats_format_1 = False
    task.graph.router.keeps_own_rows = True
    return task.graph.renew_history() or changed or stored_in < journal.FORMAT


async def _restore(task: Task, snapshot: bytes, segments: SegmentLog, edit: Edit | None) -> int:
    """Returns the snapshot's format."""
    meta, states = await snapshots.unseal(snapshot, segments)
    if meta["tasks"] != task.count:
        raise InterruptionError("the job's parallelism has just changed")
    stored_in: int = meta.get("format", 1)
    if stored_in == 1:
        names = task.graph.names
        finer = {name: names[n.inputs[0]] for n, name in names.items() if n.kind == "rollup"}
        states = await asyncio.to_thread(
            migration.from_format_1, _windows(task), finer, states, meta["watermarks"]
        )
    watermarks = Watermarks.of(meta["watermarks"])
    edited = renamings(task.graph, edit) if edit and states else {}
    states |= {step: rename_hot(states[step], each) for step, each in edited.items()}
    if states or watermarks.job > START:
        await snapshots.restore(task.graph, watermarks, states, segments)
    for step, each in edited.items():
        await asyncio.to_thread(rename_cold, task.graph.stores[step], each)
    return stored_in


def _windows(task: Task) -> dict[str, OrderingWindows]:
    steps = task.graph.stateful.items()
    plain = {n: op.inner if isinstance(op, Correcting) else op for n, op in steps}
    return migration.windows_among(plain)


def _steps(history: History) -> Iterator[Step]:
    for checkpoint in history.checkpoints[1:]:
        kept = Updates(history.updates[checkpoint["id"]])
        yield from (Step.of(step, kept) for step in checkpoint["steps"])


async def _repeat(
    task: Task, recorded: Step, readers: dict[str, Reader], stack: AsyncExitStack
) -> Step:
    step = Step(recorded.feed)

    async def run(emitted: Iterator[Emitted]) -> None:
        await asyncio.to_thread(deque, task.counting(step, emitted), 0)

    if step.feed in task.feeds and recorded.ranges:
        feed = task.feeds[step.feed]
        if recorded.updates and isinstance(feed, InputFeed):
            await feed.source.resolve(recorded.updates)
            await run(task.take(step, feed, await asyncio.to_thread(feed.decode, recorded.updates)))
        else:
            if step.feed not in readers:
                readers[step.feed] = await feed.reader()
                stack.push_async_callback(readers[step.feed].close)
            async for arrival in arrivals(feed, readers[step.feed], recorded.ranges, recorded.at):
                await run(task.take(step, feed, arrival))
    for reached in recorded.watermarks:
        await run(task.graph.advance(*reached))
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
    feeds = [feed for feed in task.inputs if feed.reloaded or task.graph.has_stale(feed.node)]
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
