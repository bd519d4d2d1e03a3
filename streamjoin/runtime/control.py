"""Looking at a stored job, and forgetting one."""

import asyncio
import re
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from streamjoin.connectors import patterns
from streamjoin.connectors.base import Cluster
from streamjoin.connectors.kafka.cluster import KafkaCluster
from streamjoin.connectors.kafka.group import SESSION_SECONDS
from streamjoin.connectors.local.cluster import LocalCluster, jobs_in
from streamjoin.connectors.locations import INBOX, OUTBOX, box_name, topic_at
from streamjoin.connectors.retractions import SUFFIX
from streamjoin.errors import JobError, RunError
from streamjoin.runtime import exchange, journal, outbox
from streamjoin.runtime.claim import foreign_topics, has_stored
from streamjoin.runtime.context import Context
from streamjoin.runtime.journal import Journal, Json
from streamjoin.runtime.record import stranded
from streamjoin.runtime.stats import log, printable


def _store(home: str | Path, name: str) -> AbstractAsyncContextManager[Cluster]:
    """Open a job's store for reading: in Kafka at these brokers, or in this folder."""
    if not isinstance(home, Path):
        return KafkaCluster(home)
    return LocalCluster(home, name, read_only=True) if name in jobs_in(home) else LocalCluster(None)


async def status(home: str | Path, name: str) -> list[Json]:
    """Each task's owner, lag, watermark, state size and totals, as last committed.

    The first task also has the job's `destinations`.
    """
    async with _store(home, name) as cluster:
        record = await journal.read_record(cluster, name)
        if record is None:
            raise JobError(f"there is no job {name} at {home}")
        owners = (await cluster.group(name)).owners
        ends: dict[str, Any] = {}
        for feed, place in record["inputs"].items():
            topic = topic_at(place["topic"])
            assert topic
            async with (
                nullcontext(cluster) if place["at home"] else KafkaCluster(topic.brokers) as at
            ):
                if topic.is_pattern:
                    suffix = SUFFIX * feed.endswith(" retractions")
                    ends[feed] = await patterns.stored_extents(at, topic, cluster, name, suffix)
                else:
                    ends[feed] = await at.extents(topic.name)
        tasks = []
        for task in range(record["tasks"]):
            history = await Journal(cluster, name, task).load(wait=False)
            latest = history.checkpoints[-1] if history else {}
            lag = sum(
                max(ends[feed][int(number)].stable_end - position, 0)
                for feed, partitions in latest.get("partitions", {}).items()
                for number, (position, *_) in partitions.items()
                if "status" in latest and int(number) in ends.get(feed, ())
            )
            told = latest.get("status", {}) | {"totals": latest.get("totals", {})}
            tasks.append(told | {"task": task, "owner": owners.get(task), "lag": lag})
        for output in record.get("outputs", ()):
            if backlog := await outbox.backlog(cluster, box_name(name, output, OUTBOX)):
                tasks[0].setdefault("destinations", {})[output] = backlog
        return tasks


async def rehearse(context: Context) -> list[str]:
    """For `--dry-run`: what a run would do with each step's stored state. Nothing is written."""
    if not (context.binding.resumable and (home := context.binding.home)):
        raise JobError("--dry-run is for jobs that store their state, in Kafka or in --state")
    async with AsyncExitStack() as stack:
        name, folder = context.job.name, context.options.state
        cluster = await (
            context.clusters.open(home, stack)
            if folder is None
            else stack.enter_async_context(_store(Path(folder), name))
        )
        record = await journal.read_record(cluster, name)
        left = await stranded(context, cluster, record) if record else {}
    edit = context.edit(record) if record else replace(context.edit(None), stored={})
    lines = [*edit.listed(), *(f"dropped: {rows}" for rows in left.values())]
    return [*map(printable, lines), *["That takes --accept-changes."] * bool(edit.dropped or left)]


async def reset(home: str | Path, name: str) -> None:
    """Delete a job's state and offsets. What it has written stays."""
    if not isinstance(home, Path):
        await _reset_in_kafka(home, name)
    elif name in jobs_in(home):
        async with LocalCluster(home, name) as cluster:
            cluster.erase()
    else:
        raise JobError(f"there is no job {name} at {home}")


async def _reset_in_kafka(brokers: str, name: str) -> None:
    async with KafkaCluster(brokers) as cluster:
        has_topic = bool(await cluster.extents(journal.state_topic(name)))
        if not (has_topic or (await cluster.group(name)).signed):
            raise JobError(f"there is no job {name} at {brokers}")
        record = await journal.read_record(cluster, name)
        # A worker that was killed stays in the group until its session runs out.
        for _ in range(2 * (SESSION_SECONDS + 2)):
            if not (owners := (group := await cluster.group(name)).owners):
                break
            await asyncio.sleep(0.5)
        else:
            raise RunError(
                f"{name} is running on {', '.join(sorted(set(owners.values())))}: stop it first"
            )
        for task in range(record["tasks"] if record and record["transactional"] else 0):
            # Ends a dead worker's transaction, which would hold up readers of the outputs.
            await (await cluster.writer(f"{name}.{task}")).close()
        # Without a record, unsigned offsets are ours if the job has stored anything.
        foreign = foreign_topics(group, record) and (record or not await has_stored(cluster, name))
        if group.has_strangers or foreign:
            log.warning("The consumer group %s stays, since another application uses it", name)
        else:
            await cluster.delete_group(name)
        boxes = rf"{re.escape(name)}\.[\w-]+({re.escape(INBOX)}|{re.escape(OUTBOX)})"
        for topic in filter(re.compile(boxes).fullmatch, await cluster.partition_counts()):
            await cluster.delete(topic)
        await cluster.delete(exchange.exchange_topic(name))
        await cluster.delete(patterns.splits_topic(name))
        await cluster.delete(journal.segment_topic(name))
        await cluster.delete(journal.page_topic(name))
        await cluster.delete(journal.state_topic(name))
