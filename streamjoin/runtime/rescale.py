"""Laying a job out among its tasks: when it is new or edited, and when its parallelism has changed.

The worker that has task 0 does it, in one transaction, while the others wait for the job's record
to show their parallelism.
"""

import asyncio
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack

from streamjoin.runtime import exchange, placement
from streamjoin.runtime.agents import pull
from streamjoin.runtime.backfill import first_partitions
from streamjoin.runtime.committer import Committer
from streamjoin.runtime.context import Context
from streamjoin.runtime.dealing import deal
from streamjoin.runtime.feeds import AnyFeed, ExchangeFeed
from streamjoin.runtime.graph import Emitted, Sent, lowest
from streamjoin.runtime.journal import Json
from streamjoin.runtime.progress import Partition
from streamjoin.runtime.record import check_record, describe, needs_layout, partition_counts
from streamjoin.runtime.recovery import arrivals, load, recover
from streamjoin.runtime.state_edits import rewind
from streamjoin.runtime.stats import Counts, log
from streamjoin.runtime.store import Store
from streamjoin.runtime.task import Step, Task
from streamjoin.windows.durations import END, START

# The transaction stays open while all the job's state is written.
# Any worker that starts next fences it.
_TRANSACTION_SECONDS = 300


async def lay_out(context: Context, store: Store) -> bool:
    """Returns whether the job was new."""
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
        read = [each.checkpoints[-1]["partitions"] for each in histories]
        record = record and record | {"state": edit.recorded(_latest(read))}
        context.adopt(record)
        plan = context.plan_for(record)
        old = [Task(context, plan, index, before, store) for index in range(before)]
        logs = [store.segment_log(index, count) for index in range(max(count, before))]
        for each in logs:
            stack.push_async_callback(each.close)
        if old:
            if before != count:
                log.info("Changing the parallelism of %s from %d to %d", plan.name, before, count)
            for task in old:
                await recover(task, histories[task.index], logs[task.index], edit)
            await _drain(old, Committer(old[0], writer, None, None))
        if record:
            since = placement.after_results(task.graph for task in old)
            record["partitions"] = placement.recorded(
                partition_counts(context, record), record, since
            )
        for task in old:
            for feed in (each for each in task.inputs if each.input.retracts):
                # A version that was read twice would outlast its retraction.
                if feed.input.retracts in edit.tables_to_read_again:
                    task.graph.forget(feed.node)
        for task in old if (behind := edit.behind(plan)) else ():
            if not task.coordinator.summary.ended:
                rewind(task.graph, Task(context, plan, task.index, before, store).graph, behind)
        known = {name for each in read for name in each} - edit.tables_to_read_again
        checkpoint = await _checkpoint(context, store, old, known)
        dealt, totals = await deal([task.graph for task in old], logs[:count]), Counts()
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
    return await describe(context, stored) | {
        "tasks": context.options.parallelism,
        "transactional": store.atomic,
    }


async def _drain(tasks: Sequence[Task], committer: Committer) -> None:
    """Finish what is on its way between the tasks, and bring them all to one watermark."""
    if len(tasks) == 1:
        return
    work: deque[Iterator[Emitted]] = deque()

    async def settle() -> None:
        while work:
            made, ended = await asyncio.to_thread(pull, work[0])
            if ended:
                work.popleft()
            for each in made:
                if not isinstance(each, Sent):
                    await committer.prepare(each)()
                    continue
                for owner, batch in exchange.split(each, len(tasks)):
                    work.append(tasks[owner].graph.receive(each.edge, batch))

    async def read(task: Task, feed: AnyFeed, ends: Mapping[int, int]) -> None:
        unread = {n: (each.position, ends.get(n, 0)) for n, each in feed.partitions.items()}
        reader = await feed.reader()
        try:
            async for arrival in arrivals(feed, reader, unread):
                work.append(task.take(Step(), feed, arrival))
                await settle()
        finally:
            await reader.close()
        # Its retractions wait for that.
        for number, (_, end) in unread.items():
            feed.partitions[number].position = max(feed.partitions[number].position, end)

    for task in tasks:
        # The first task's tables are kept, so the others must correct what those have changed.
        for first in (each for each in tasks[0].inputs if each.input.is_table and each.unbounded):
            ends = {number: each.position for number, each in first.partitions.items()}
            await read(task, task.feeds[first.name], ends)
        assert task.exchange
        extents = await task.exchange.extents()
        await read(task, task.exchange, {number: each.end for number, each in extents.items()})
    watermark = max(task.graph.watermark for task in tasks)
    # Each round moves a watermark, the horizon or a correction one step on.
    edges, moved = None, True
    while moved:
        before = edges, sum(task.graph.rows_kept for task in tasks)
        edges = lowest([task.graph.sent_watermarks() for task in tasks])
        work.extend(task.graph.advance(watermark, edges) for task in tasks)
        await settle()
        moved = before != (edges, sum(task.graph.rows_kept for task in tasks))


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
    return {"partitions": partitions, "peers": {}, "ended": ended}
