"""Laying a job out among its tasks: when it is new, and when its parallelism has changed.

The worker that has task 0 does it, in one transaction, while the others wait for the job's record
to show their parallelism.
"""

import asyncio
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from difflib import ndiff

import polars as pl

from streamjoin.connectors.base import Writer
from streamjoin.connectors.locations import Topic
from streamjoin.data import columns
from streamjoin.data.batch import KEY
from streamjoin.errors import JobError
from streamjoin.operators.base import State
from streamjoin.operators.window.reduce import Reduce
from streamjoin.plan.nodes import Node
from streamjoin.runtime import exchange, journal
from streamjoin.runtime.agents import pull
from streamjoin.runtime.committer import Committer
from streamjoin.runtime.context import Context
from streamjoin.runtime.graph import Emitted, Graph, Sent, lowest
from streamjoin.runtime.journal import Journal, Json
from streamjoin.runtime.recovery import arrivals, recover
from streamjoin.runtime.stats import Counts, log
from streamjoin.runtime.task import EXCHANGE, Step, Task
from streamjoin.windows.durations import START


def fingerprint(context: Context) -> list[str]:
    """All that gives a job's stored state its meaning. Steps without state may change."""
    graph = context.graph(1)
    lines = [f"timezone {context.job.timezone}"]

    def behind(node: Node) -> list[str]:
        kept = node.stateful or node.source
        return (
            [graph.names[node]] if kept else [name for each in node.inputs for name in behind(each)]
        )

    for node, name in graph.names.items():
        if node.source:
            place = context.binding.inputs[node.source.name]
            where = f"topic {place.name}" if isinstance(place, Topic) else "a file"
            if isinstance(place, list) and not node.source.is_table:
                # It is resumed by position, which means nothing once it is edited.
                where += (
                    f" of {sum(path.stat().st_size for path in place if path.is_file()):,} bytes"
                )
            lines.append(f"{name} from {where}: {node.text}")
        elif node.stateful:
            inputs = ", ".join(name for each in node.inputs for name in behind(each))
            # How the state is laid out also depends on whether a later step needs its order.
            operator = graph.stateful[name]
            widths = f"order {operator.order_width}"
            widths += f", state {operator.layout.width}" if isinstance(operator, Reduce) else ""
            lines.append(f"{name} of {inputs}: {node.text} [{widths}]")
    return lines


def check_unchanged(context: Context, record: Json | None) -> None:
    if record and record["fingerprint"] != (now := fingerprint(context)):
        changes = [line for line in ndiff(record["fingerprint"], now) if line[0] in "+-"]
        told = "; ".join(
            ("was " if line[0] == "-" else "is now ") + repr(line[2:]) for line in changes
        )
        raise JobError(
            f"{context.job.name} has stored state, and has changed: {told}. Put it back, run it "
            "under another --name, or forget the old one with `streamjoin reset`"
        )


async def writer_of(context: Context, task: int | str) -> Writer:
    exactly_once = context.options.guarantee == "exactly-once"
    return await context.home.writer(f"{context.job.name}.{task}" if exactly_once else None)


async def lay_out(context: Context) -> bool:
    """Returns whether the job was new."""
    name, count, home = context.job.name, context.options.parallelism, context.home
    async with AsyncExitStack() as stack:
        writer = await writer_of(context, 0)
        stack.push_async_callback(writer.close)
        record = await journal.read_record(home, name, wait=True)
        check_unchanged(context, record)
        if record and record["tasks"] == count:
            return False
        for index in range(1, max(count, record["tasks"] if record else 0)):
            await (await writer_of(context, index)).close()
        old = (
            [Task(context, index, record["tasks"]) for index in range(record["tasks"])]
            if record
            else []
        )
        if old:
            log.info("Changing the parallelism of %s from %d to %d", name, len(old), count)
            for task in old:
                await recover(task, Journal(home, name, task.index))
            await _drain(old, Committer(old[0], writer, None, None))
        checkpoint = await _checkpoint(context, old)
        watermarks, shares = await asyncio.to_thread(_shares, [task.graph for task in old], count)
        totals = Counts()
        for task in old:
            totals.add(task.totals)
        for index, states in enumerate(shares):
            snapshot = journal.pack({"tasks": count, "watermarks": watermarks}, states)
            own = checkpoint | {"totals": vars(Counts() if index else totals)}
            await Journal(home, name, index).write_snapshot(writer, snapshot, own)
        await writer.flush()
        inputs = {
            feed: {"topic": str(topic), "at home": topic.brokers == context.binding.home}
            for feed in context.decoders
            if (topic := context.topic(feed))
        }
        new = {"tasks": count, "fingerprint": fingerprint(context), "inputs": inputs}
        new["transactional"] = context.options.guarantee == "exactly-once"
        await journal.write_record(writer, name, new)
        await writer.commit()
    return not old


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
                    work.append(
                        tasks[owner].graph.feed(*tasks[owner].graph.edges[each.edge], batch)
                    )

    context = tasks[0].context
    ends = await context.home.extents(exchange.exchange_topic(context.job.name))
    for task in tasks:
        unread = {
            task.index: (task.feeds[EXCHANGE].partitions[task.index].position, ends[task.index].end)
        }
        reader = await task.reader(EXCHANGE)
        try:
            async for received in arrivals(task, reader, EXCHANGE, unread):
                work.append(task.take(Step(EXCHANGE), received))
                await settle()
        finally:
            await reader.close()
    watermark = max(task.graph.watermark for task in tasks)
    for _ in range(len(tasks[0].graph.stateful) + 1):
        edges = lowest([task.graph.sent_watermarks() for task in tasks])
        work.extend(task.graph.advance(watermark, edges) for task in tasks)
        await settle()


async def _checkpoint(context: Context, old: Sequence[Task]) -> Json:
    """Every partition's place. Each task takes its own."""
    partitions: Json = {}
    for feed in context.decoders:
        if not old:
            partitions[feed] = {
                str(p): [start, START] for p, start in (await context.starts(feed)).items()
            }
        # Each task has its own copy of a table, and the first's is kept.
        for task in reversed(old):
            partitions.setdefault(feed, {}).update(task.checkpoint()["partitions"][feed])
    ends = await context.home.extents(exchange.exchange_topic(context.job.name))
    partitions[EXCHANGE] = {str(p): [extent.end, START] for p, extent in ends.items()}
    ended = bool(old) and all(task.summary.ended for task in old)
    return {"partitions": partitions, "peers": {}, "ended": ended}


def _shares(
    graphs: Sequence[Graph], count: int
) -> tuple[Mapping[str, int], list[dict[str, State]]]:
    """The old tasks' state, dealt out by key to `count` new ones."""
    shares: list[dict[str, State]] = [{} for _ in range(count)]
    if not graphs:
        return {"": START}, shares
    watermarks, states = zip(*(graph.save() for graph in graphs), strict=True)
    for node, operator in graphs[0].names.items():
        for name in states[0].get(operator, ()):
            tables = [state[operator][name] for state in states]
            table = tables[0] if name.startswith("table") else _joined(tables)
            for index, share in enumerate(shares):
                if KEY not in table:
                    own = table
                elif node.needs == "key":
                    own = table.filter(exchange.owners(table[KEY], count) == index)
                else:
                    own = table.clear() if index else table
                share.setdefault(operator, {})[name] = own
    return {name: max(each[name] for each in watermarks) for name in watermarks[0]}, shares


def _joined(tables: Sequence[pl.DataFrame]) -> pl.DataFrame:
    return columns.concat([table for table in tables if len(table)] or tables[:1])
