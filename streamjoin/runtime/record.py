"""The job's record: what it reads, does and writes, and how a run differs from that.

Another topic behind an input's name is refused, and so is another output topic unless the user
accepts it. Any other edit that leaves the state its meaning resumes, and is logged.
"""

import hashlib
from collections import defaultdict
from difflib import SequenceMatcher

from streamjoin.connectors.base import Bookmark, Cluster, Writer
from streamjoin.connectors.locations import OUTBOX, box_name
from streamjoin.connectors.sink import Sink
from streamjoin.errors import JobError, RunError
from streamjoin.plan.corrections import held_outputs
from streamjoin.plan.identity import updating_lineage
from streamjoin.plan.nodes import digest
from streamjoin.plan.updating import Remember
from streamjoin.runtime import outbox, placement
from streamjoin.runtime.claim import unsigned_topics
from streamjoin.runtime.context import Context
from streamjoin.runtime.journal import FORMAT, Json
from streamjoin.runtime.outbox import Outbox
from streamjoin.runtime.stats import log, printable
from streamjoin.runtime.store import Store
from streamjoin.runtime.task import Task

_TOPIC = "topic "
# The prefixes of outputs whose readers expect all results, so that moving one must be accepted.
_LASTING = (_TOPIC, "table ", "delta:")
_LONGEST_TEXT = 300
# After the lineage of an output whose rows are kept as they were written, and found by their key.
_KEPT = ", kept by key"


async def describe(context: Context, stored: Json | None) -> Json:
    """This run's part of the record. An older record lacks some of it until it is resumed."""
    binding, known = context.binding, stored["inputs"] if stored else {}
    inputs = {
        name: {
            "topic": str(topic),
            "at home": topic.brokers == binding.home,
            "backfilled": known[name].get("backfilled", False)
            if name in known
            else bool(each.history),
            "id": ""
            if topic.is_pattern
            else await context.clusters[topic.brokers].topic_id(topic.name)
            or (stored["inputs"].get(name, {}).get("id", "") if stored else ""),
        }
        for name, each in binding.inputs.items()
        if (topic := each.source.topic)
    }
    return {
        "format": FORMAT,
        "first format": stored.get("first format", stored["format"]) if stored else FORMAT,
        "state": context.edit(stored).recorded(),
        "inputs": inputs,
        "outputs": {name: _place(sink) for name, sink in binding.outputs.items()},
        "rejects": _place(binding.rejects),
        "partitions": placement.recorded(partition_counts(context, stored), stored),
        "held": held_outputs(context.plan_for(stored)),
        "updated": _updated(context, stored),
        "steps": [f"{node.kind} ({_short(node.text)})" for node in context.job.names],
        "unsigned": unsigned_topics(stored) if stored else [],
    }


def _updated(context: Context, stored: Json | None) -> dict[str, list[str]]:
    """By place: how the rows of each output there are made, if any of them may yet be retracted."""
    plan, found = context.plan_for(stored), defaultdict(list)
    for name, sink in sorted(context.binding.outputs.items()):
        if plan.outputs[name] in plan.retracting and (lineage := updating_lineage(plan, name)):
            is_kept = isinstance(end := plan.outputs[name], Remember) and bool(end.by)
            found[_place(sink)].append(lineage + _KEPT * is_kept)
    return dict(found)


def _remade(was: Json, now: Json) -> list[str]:
    """The places whose rows, as `_updated` has them, are now made in another way."""
    return [place for place in now if not set(was.get(place, ())) <= set(now[place])]


def _check_updated(context: Context, was: Json, now: Json) -> None:
    """Today's steps make the retractions, which must find the rows that earlier ones wrote."""
    name = context.job.name
    for sink in context.binding.outputs.values():
        if (place := _place(sink)) not in _remade(was, now):
            continue
        if isinstance(sink, Outbox) and sink.destination.transactional:
            raise JobError(
                f"{name} updates {place} in place, and has changed how those rows are made, so it "
                "could not find the ones that it has written. Put it back; or write to another "
                "table, with --accept-changes; or empty that one and `streamjoin reset` the job"
            )
        if not all(each.endswith(_KEPT) for each in (*was[place], *now[place])):
            raise JobError(
                f"{name} has changed how the results in {place} are made, and they have no key "
                "to upsert by, so its retractions would not match the rows that it has written. "
                "Put it back, or run it under another --name, to another output"
            )
        if not context.options.accept_changes:
            raise JobError(
                f"{name} has changed how the results in {place} are made, and those that it has "
                "written would stay as they are until their key next changes. Put it back, allow "
                "that with --accept-changes, or run it under another --name, to another output"
            )


def check_repeatable(context: Context, stored: Json) -> None:
    """For a job with steps to repeat, which is how it learns what rows those wrote."""
    if places := _remade(stored.get("updated", {}), _updated(context, stored)):
        raise JobError(
            f"{context.job.name} has changed how the results in {places[0]} are made, and did not "
            "stop cleanly, so its retractions would not match the last rows that it wrote. Run it "
            "once as it was with --catch-up, or run it under another --name, to another output"
        )


async def stranded(context: Context, cluster: Cluster, stored: Json) -> dict[str, str]:
    """By topic, in words: the undelivered rows of outboxes that this run would not deliver."""
    found = {}
    for name, place in stored.get("outputs", {}).items():
        sink = context.binding.outputs.get(name)
        if not (sink and (isinstance(sink, Outbox) or _place(sink) == place)):
            topic = box_name(context.job.name, name, OUTBOX)
            if (backlog := await outbox.backlog(cluster, topic)) and backlog["waiting"]:
                found[topic] = f"undelivered rows for {place} ({backlog['waiting']:,})"
    return found


def partition_counts(context: Context, stored: Json | None) -> dict[str, int]:
    return placement.counts(context.binding, context.plan_for(stored))


def version(context: Context, stored: Json | None) -> str:
    """Only workers that have the same may share the job's tasks."""
    counts = sorted(partition_counts(context, stored).items())
    updated = sorted(each for own in _updated(context, stored).values() for each in own)
    return digest(context.edit(stored).version, str(counts), *updated)


def needs_layout(context: Context, stored: Json) -> bool:
    """Whether all tasks must change at once before any goes on."""
    return (
        context.adopt(stored).changes_state
        or stored["tasks"] != context.options.parallelism
        or placement.has_changed(partition_counts(context, stored), stored)
        or bool(_remade(stored.get("updated", {}), _updated(context, stored)))
    )


def _place(sink: Sink) -> str:
    """A place as the record has it: without the brokers, whose addresses may change."""
    if sink.topic:
        return _TOPIC + sink.topic.name
    if isinstance(sink, Outbox):
        return sink.destination.describe()
    return type(sink).__name__ if type(sink).__str__ is object.__str__ else str(sink)


def _short(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:_LONGEST_TEXT]}… {hashlib.sha256(text.encode()).hexdigest()[:8]}"


async def check_record(context: Context, stored: Json | None, *, tell: bool = False) -> None:
    """Raise if this run may not go on from the stored job. If it may, `tell` what has changed."""
    if not stored:
        return
    name, now = context.job.name, await describe(context, stored)
    for feed, place in now["inputs"].items():
        if context.binding.inputs[feed].history and not place["backfilled"]:
            raise JobError(
                f"{name} began on {place['topic']} without files, so none can come before it "
                "now: leave them out, use another --name, or start over with `streamjoin reset`"
            )
        if (was := stored["inputs"].get(feed, {}).get("id")) and was != place["id"]:
            raise RunError(
                f"{place['topic']} is not the topic that {name} has been reading: it was deleted "
                f"and made anew, or this is another cluster (its id was {was}, and is "
                f"{place['id']}). `streamjoin reset` starts the job over; add --from to pass over "
                "input that already has its results"
            )
    if "outputs" not in stored:
        return
    assert context.binding.home
    cluster = context.clusters[context.binding.home]
    if (left := await stranded(context, cluster, stored)) and not context.options.accept_changes:
        raise JobError(
            f"{name} has {' and '.join(left.values())}, and would drop them. Run it once as it was "
            "with --catch-up, which delivers them, or allow that with --accept-changes"
        )
    outputs = _output_changes(stored["outputs"], now["outputs"])
    if _is_redirected(stored["outputs"], now["outputs"]) and not context.options.accept_changes:
        raise JobError(
            f"a job named {name} has already read some of this input, and {'; '.join(outputs)}. "
            "If this is another job, give it its own --name. To send the old one's results there "
            "from now on, give --accept-changes"
        )
    lost = [output for output in stored.get("held", ()) if output not in now["held"]]
    if lost and not context.options.accept_changes:
        raise JobError(
            f"{name} holds results of its output {lost[0]} until they are final, and would drop "
            "them. Run it once as it was with --correct-for 0, which writes them, and then go on "
            "with --accept-changes"
        )
    _check_updated(context, stored.get("updated", {}), now["updated"])
    for topic, rows in left.items():
        log.warning("%s drops %s", name, printable(rows))
        await outbox.discard(cluster, topic)
    changes = outputs + _step_changes(stored["steps"], now["steps"])
    changes += (f"it drops the state of {each}" for each in context.edit(stored).dropped)
    if stored["rejects"] != now["rejects"]:
        changes.append(f"its rejects went to {stored['rejects']}, and now go to {now['rejects']}")
    if tell and changes:
        log.warning(
            "%s goes on from its stored offsets, and has changed: %s. Input that it has read is "
            "not read again: for that, use another --name or `streamjoin reset`",
            name,
            printable("; ".join(changes)),
        )


def _is_redirected(was: Json, now: Json) -> bool:
    """Whether a topic's or table's results now go elsewhere. Adding or removing outputs is not."""
    if any(was[name].startswith(_LASTING) and was[name] != now[name] for name in was.keys() & now):
        return True
    left, new = set(was.values()) - set(now.values()), set(now.values()) - set(was.values())
    return bool(new) and any(place.startswith(_LASTING) for place in left)


def _output_changes(was: Json, now: Json) -> list[str]:
    def change(name: str) -> str:
        if name not in was:
            return f"its output {name} is new, and goes to {now[name]}"
        if name not in now:
            return f"its output {name}, which went to {was[name]}, is gone"
        return f"its output {name} went to {was[name]}, and now goes to {now[name]}"

    return [change(name) for name in was | now if was.get(name) != now.get(name)]


def _step_changes(was: list[str], now: list[str]) -> list[str]:
    changes = []
    for edit, *ends in SequenceMatcher(None, was, now, autojunk=False).get_opcodes():
        old, new = ", ".join(was[ends[0] : ends[1]]), ", ".join(now[ends[2] : ends[3]])
        told = {
            "replace": f"{old} is now {new}",
            "delete": f"{old} is gone",
            "insert": f"{new} is new",
        }
        changes += [told[edit]] if edit in told else []
    return changes


async def update_record(context: Context, store: Store, writer: Writer, stored: Json) -> None:
    if (now := stored | await describe(context, stored)) != stored:
        await store.write_record(writer, now)
        await writer.commit()


async def confirm_positions(task: Task) -> None:
    """Raise unless each topic still has what the task last read of it, at the same offsets."""
    for feed in task.inputs:
        if topic := feed.source.topic:
            splits, bookmarks = feed.source.splits, defaultdict[str, dict[int, Bookmark]](dict)
            for number, (name, partition) in feed.source.partitions_of(feed.partitions).items():
                each = feed.partitions[number]
                # What retention has removed matters only if it is needed, as reading will show.
                if number not in splits or each.position >= splits[number].first:
                    bookmarks[name][partition] = Bookmark(each.position, each.epoch)
            for name, own in bookmarks.items():
                await task.context.clusters[topic.brokers].confirm(name, own)
