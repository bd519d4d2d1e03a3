"""Checking that the topics and the consumer group that go with a job's name are really its own.

A group is the job's if it has no other application's members or offsets. A job is new only if
nothing of an earlier run is there, or it would write results twice. Its topics must keep what it
stores, whoever made them.
"""

import asyncio
from collections.abc import Mapping

from streamjoin.connectors.base import Cluster, ForeignGroupError, Group
from streamjoin.connectors.locations import topic_at
from streamjoin.errors import JobError, RunError
from streamjoin.runtime import exchange, journal
from streamjoin.runtime.journal import Json
from streamjoin.runtime.stats import log

# A worker that starts at the same moment may be about to write the record.
_LOOKS, _SECONDS_BETWEEN_LOOKS = 8, 0.25


def unsigned_topics(record: Json) -> list[str]:
    """The topics on which the job itself may have committed offsets without our signature."""
    if "unsigned" in record:
        return list(record["unsigned"])
    return [topic.name for each in record["inputs"].values() if (topic := topic_at(each["topic"]))]


def foreign_topics(group: Group, record: Json | None) -> list[str]:
    return sorted(group.unsigned - set(unsigned_topics(record) if record else ()))


async def claim(cluster: Cluster, job: str) -> Json | None:
    """Returns the job's record, or None if it is new."""
    group = await cluster.group(job)
    if group.has_strangers:
        raise ForeignGroupError(job)
    if record := await journal.read_record(cluster, job):
        if foreign := foreign_topics(group, record):
            raise JobError(
                f"another application has committed offsets for {', '.join(foreign)} to the "
                f"consumer group {job}, which is this job's: give that one another group, and "
                f"then delete this group with `kafka-consumer-groups --delete --group {job}`. "
                "The job keeps its own offsets elsewhere"
            )
        return record
    has_state = await has_stored(cluster, job)
    if not (has_state or group.signed or group.unsigned):
        return None
    for _ in range(_LOOKS):
        if await journal.was_recorded(cluster, job):
            return await journal.read_record(cluster, job, wait=True)
        await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
    if not (has_state or group.signed):
        raise JobError(
            f"the consumer group {job} has offsets for {', '.join(sorted(group.unsigned))} that "
            "are another application's, or those of a job whose state is gone: give this job "
            f"another --name, or if nothing needs them, `kafka-consumer-groups --delete "
            f"--group {job}`"
        )
    raise RunError(
        f"{job} has run before, but its record is gone from {journal.state_topic(job)}: retention "
        "removed it, or the topic was deleted. Starting over writes its results again; "
        "to do so, `streamjoin reset` it"
    )


async def has_stored(cluster: Cluster, job: str) -> bool:
    """Whether the job's topics have committed messages, or have had some removed."""
    for topic in (journal.state_topic(job), exchange.exchange_topic(job)):
        extents = await cluster.extents(topic)
        if any(extent.first for extent in extents.values()):
            return True
        for partition, extent in extents.items():
            if extent.stable_end and await journal.read(cluster, topic, partition, wait=False):
                return True
    return False


async def settle_config(cluster: Cluster, topic: str, wanted: Mapping[str, str]) -> None:
    """Correct the settings of one of our topics. If we may not, refuse those that lose data."""
    config = await cluster.config(topic)
    if not config:
        log.warning("The settings of %s cannot be checked: allow DescribeConfigs on it", topic)
        return
    wrong = {
        name: value
        for name, value in wanted.items()
        if name in config and _values(config[name]) != _values(value)
    }
    if not wrong:
        return
    was, needed = (", ".join(f"{n}={each[n]}" for n in wrong) for each in (config, wrong))
    try:
        await cluster.configure(topic, wrong)
    except RunError as error:
        told = f"{topic} has {was}, and needs {needed}: set that, or allow AlterConfigs ({error})"
        if _loses_data(config, wanted):
            raise RunError(told) from None
        log.warning("%s", told)
    else:
        log.warning("%s had %s, and now has %s", topic, was, needed)


def _values(setting: str) -> set[str]:
    return {each.strip() for each in setting.split(",")}


def _loses_data(config: Mapping[str, str], wanted: Mapping[str, str]) -> bool:
    """A state topic must not expire, and an exchange, whose keys repeat, must not be compacted."""
    policy = _values(config.get("cleanup.policy", ""))
    if "compact" not in wanted["cleanup.policy"]:
        return "compact" in policy
    limits = (config.get(name, "-1") for name in ("retention.ms", "retention.bytes"))
    return "delete" in policy and any(limit != "-1" for limit in limits)
