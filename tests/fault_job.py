"""The job of the fault test: an outer join feeding a window with another key.

It snapshots and merges often, and its group notices a death quickly. When a file in the folder
FAULT_TRIGGER names a moment, the next worker to reach that moment kills itself.
"""

import asyncio
import os
import signal
from pathlib import Path

import polars as pl

import streamjoin as sj
from streamjoin.connectors.kafka import group as kafka_group
from streamjoin.connectors.kafka import writer as kafka_writer
from streamjoin.runtime import agents, journal, segment_log, snapshots
from streamjoin.state import merging, store

agents._LONGEST_REPLAY_SECONDS, agents._SNAPSHOT_SHARE = 0.5, 1
snapshots._MOST_BYTES_COMMITTED, store._SMALL_HOT_BYTES = 10_000, 10_000
merging._FAN_IN, merging._FEW_RUNS, merging._TOO_MANY_RUNS = 2, 3, 3
kafka_group.SESSION_SECONDS = 2


def die_at(moment):
    try:
        Path(os.environ["FAULT_TRIGGER"], moment).unlink()
    except FileNotFoundError:
        return
    os.kill(os.getpid(), signal.SIGKILL)


def dying(owner, name, moment):
    """The worker may die when this method has done its work, and nothing has come of that yet."""
    method = getattr(owner, name)

    async def or_die(*arguments):
        result = await method(*arguments)
        die_at(moment)
        return result

    setattr(owner, name, or_die)


dying(journal.Journal, "write_base", "mid-snapshot")
dying(segment_log.SegmentLog, "write", "mid-upload")
dying(segment_log.SegmentLog, "read", "mid-recovery")
dying(journal.Journal, "trim", "mid-clearing")
merge_front, commit = merging.merge_front, kafka_writer.KafkaWriter.commit


def merge_or_die(*arguments):
    merged = merge_front(*arguments)
    die_at("mid-merge")
    return merged


async def commit_or_die(self, *arguments):
    await self.flush()
    die_at("before commit")
    # The request is on its way, and its answer is never seen.
    pending = asyncio.get_running_loop().call_later(0.001, die_at, "mid-commit")
    await commit(self, *arguments)
    pending.cancel()
    die_at("after commit")


merging.merge_front, kafka_writer.KafkaWriter.commit = merge_or_die, commit_or_die

a, b = (sj.source(name, key="k", time="ts") for name in "ab")
pairs = sj.join(a, b, within="300ms", how="left")
# Each edit reverses the outputs. Every other one adds an aggregate and three outputs,
# which the next removes. The two outputs that stay must take every late row all the same.
adds = int(os.environ["FAULT_EDITS"]) % 2
kept = {"pairs": sj.count(), "a": sj.sum("a_n"), "b": sj.sum("b_n")}
more = {"top": sj.max("a_n")} if adds else {}
windows = pairs.key_by(zone=pl.col("a_n") % 7).reduce("4s", slide="2s", **kept, **more)
outputs = {"windows": windows.select("window_start", *kept), "pairs": pairs}
if adds:
    outputs["added.whole"] = windows
    outputs["added.sessions"] = pairs.reduce(gap="1s", n=sj.count())
    outputs["added.counts"] = b.reduce("5s", n=sj.count())
    outputs = dict(reversed(outputs.items()))
job = sj.Job("faults", outputs, lateness="3s", idle="1h")
