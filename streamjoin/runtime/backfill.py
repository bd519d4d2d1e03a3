"""An input that is files and then a topic: one stream, with one state.

- The files are a feed of their own, which the first task reads into the same node as the topic.
- The handover is fixed once, when the job first starts: the files' last time, and where each
  partition of the topic then ends. Rows before that end and not after that time are skipped.
- It is stored with the partitions' positions, so recovery skips the same rows, and a job that has
  stored the end of its files needs them no more.
"""

from streamjoin.errors import JobError
from streamjoin.runtime.binding import Input
from streamjoin.runtime.context import Context
from streamjoin.runtime.journal import Json
from streamjoin.runtime.progress import Handover, Partition
from streamjoin.runtime.stats import log, moment
from streamjoin.windows.durations import END, START, nanoseconds


def history_feed(name: str) -> str:
    return f"{name} history"


async def first_partitions(context: Context, name: str) -> dict[str, dict[int, Partition]]:
    """Where a new input starts, for each of its feeds."""
    bound = context.binding.inputs[name]
    starts = await bound.starts(context.options.start)
    if not bound.history:
        return {name: {number: Partition(at) for number, at in starts.items()}}
    await bound.history.discover(may_restart=False)
    files, topic, label = bound.history.source, bound.source, bound.request.declared.name
    if files.latest > topic.discovered_at + nanoseconds(context.job.max_ahead, "max_ahead"):
        raise JobError(
            f"the files of {label} end at {moment(files.latest)}, in the future, so all of its "
            "topic would be skipped: take out the rows with wrong times, or check --timezone"
        )
    log.info("The topic of %s takes over from its files after %s", label, moment(files.latest))
    ends = await topic.extents()
    own = Partition(0, handover=Handover(files.latest, files.splits[0].end, files.describe()))
    partitions = {
        number: Partition(
            at,
            time=files.latest,
            spoke_at=START,
            handover=Handover(files.latest, ends[number].stable_end),
        )
        for number, at in starts.items()
    }
    return {name: partitions, history_feed(name): {0: own}}


async def reopen(name: str, bound: Input, snapshot: Json) -> None:
    """Survey the files again, if the first task had not finished them by that snapshot."""
    stored = snapshot["partitions"].get(history_feed(name), {}).get("0")
    if not stored or (partition := Partition.of(stored)).time == END:
        return
    if bound.history:
        await bound.history.discover(may_restart=False)
        files = bound.history.source
        if partition.handover == (files.latest, files.splits[0].end, files.describe()):
            return
    raise JobError(
        f"the job has not finished the files before the topic of {bound.request.declared.name}: "
        "give the same files again, unchanged, or start over with `streamjoin reset`"
    )
