"""Laying a job out among its tasks: when it is new or edited, and when its parallelism has changed.

The worker that has task 0 does it, in one transaction, while the others wait for the job's record
to show their parallelism.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack

from streamjoin.runtime import placement
from streamjoin.runtime.backfill import first_partitions
from streamjoin.runtime.committer import Committer
from streamjoin.runtime.context import Context
from streamjoin.runtime.dealing import deal
from streamjoin.runtime.feeds import ExchangeFeed
from streamjoin.runtime.journal import Json
from streamjoin.runtime.old_tasks import OldTasks
from streamjoin.runtime.progress import Partition
from streamjoin.runtime.record import (
    check_record,
    check_repeatable,
    describe,
    needs_layout,
    partition_counts,
)
from streamjoin.runtime.recovery import load, recover
from streamjoin.runtime.state_edits import rewind
from streamjoin.runtime.stats import Counts, log
from streamjoin.runtime.store import Store
from streamjoin.runtime.task import Task
from streamjoin.windows.durations import END, START

# If the old tasks had many results left, the transaction is open while all their state is dealt.
# Any worker that starts next fences it.
_TRANSACTION_SECONDS = 300


async def lay_out(context: Context, store: Store) -> bool:
    """Write each task's first snapshot for this plan and parallelism.

    Returns whether the job was new.
    """
    count = context.options.parallelism
    async with AsyncExitStack() as stack:
        writer = await store.transaction(0, _TRANSACTION_SECONDS)
        stack.push_async_callback(writer.close)
        record = await store.record(wait=True)
        edit = context.adopt(record)
        await check_record(context, record)
        before = record["tasks"] if record else 0
        if record and not needs_layout(context, record):
            return False
        for index in range(1, max(count, before)):
            await (await store.transaction(index)).close()
        journals = [store.journal(index) for index in range(max(count, before))]
        histories = [await load(store.job, each) for each in journals[:before]]
        if record and any(each.has_steps for each in histories):
            check_repeatable(context, record)
        read = [each.checkpoints[-1]["partitions"] for each in histories]
        record = record and record | {"state": edit.recorded(_latest(read))}
        context.adopt(record)
        plan = context.plan_for(record)
        old = [Task(context, plan, index, before, store) for index in range(before)]
        # An old task may write the first segment of all, so the topic needs its partition too.
        logs = [store.segment_log(index, len(journals)) for index in range(len(journals))]
        for each in logs:
            stack.push_async_callback(each.close)
        turns = OldTasks(old, logs)
        if old:
            if before != count:
                log.info("Changing the parallelism of %s from %d to %d", plan.name, before, count)
            async for task in turns.in_turn():
                await recover(task, histories[task.index], logs[task.index], edit)
            await turns.drain(Committer(old[0], writer, None, None))
        if record:
            since = await asyncio.to_thread(placement.after_results, [each.graph for each in old])
            record["partitions"] = placement.recorded(
                partition_counts(context, record), record, since
            )
        async for task in turns.in_turn():
            for feed in (each for each in task.inputs if each.input.retracts):
                # A version that was read twice would outlast its retraction.
                if feed.input.retracts in edit.tables_to_read_again:
                    await asyncio.to_thread(task.graph.forget, feed.node)
        for task in old if (behind := edit.behind(plan)) else ():
            if not task.coordinator.summary.ended:
                rewind(task.graph, Task(context, plan, task.index, before, store).graph, behind)
        known = {name for each in read for name in each} - edit.tables_to_read_again
        checkpoint = await _checkpoint(context, store, old, known)
        dealt, totals = await deal(turns, logs[:count]), Counts()
        await turns.write_results()
        for task in old:
            totals.add(task.totals)
        for index, stored in enumerate(dealt):
            own = checkpoint | {"totals": vars(Counts() if index else totals)}
            base = await journals[index].write_base(writer, own)
            await journals[index].write_snapshot(writer, stored.content, base)
        await writer.flush()
        await store.write_record(writer, await _record(context, store, record))
        await writer.commit()
        for index, segments in enumerate(logs[:before]):
            kept = dealt[index].kept if index < count else frozenset()
            await segments.release(segments.known - kept, kept)
    return not old


def _latest(read: Sequence[Json]) -> int:
    """The latest event time in any of the tasks' partitions."""
    stored = (each for task in read for feed in task.values() for each in feed.values())
    times = (time for p in map(Partition.of, stored) for time in (p.time, p.devices.lead))
    # Files that are finished stand at the end of time.
    return max((time for time in times if time < END), default=START)


async def _record(context: Context, store: Store, stored: Json | None) -> Json:
    tasks, inputs = context.options.parallelism, context.binding.inputs
    return await describe(context, stored) | {
        "tasks": tasks,
        # Partition i of these goes to task i, which owns its keys if they are placed as Java does.
        "aligned": [name for name, each in inputs.items() if not len(each.source.splits) % tasks],
        "transactional": store.atomic,
    }


async def _checkpoint(context: Context, store: Store, old: Sequence[Task], known: set[str]) -> Json:
    """Every partition's place, of `known` inputs and new ones. Each task takes its own."""

    def placed(positions: Mapping[int, int]) -> Json:
        return {str(number): Partition(at).stored() for number, at in positions.items()}

    partitions: Json = {}
    for name in context.binding.inputs.keys() - known:
        for feed, first in (await first_partitions(context, name)).items():
            partitions[feed] = {str(number): each.stored() for number, each in first.items()}
    # Each task has its own copy of a table, and the first's is kept.
    for own in (feed for task in reversed(old) for feed in task.inputs):
        if context.job.names[own.node] in known:
            partitions.setdefault(own.name, {}).update(own.checkpoint())
    extents = await store.exchange_extents()
    partitions[ExchangeFeed.name] = placed({n: extent.end for n, extent in extents.items()})
    ended = bool(old) and all(task.coordinator.summary.ended for task in old)
    return {
        "partitions": partitions,
        "peers": {},
        "ended": ended,
        "new": all(task.is_new for task in old),
        "trials": sorted({each for task in old for each in task.graph.trials.stored()}),
    }
