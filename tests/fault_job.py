"""The job of the fault test: an outer join feeding a window with another key.

It snapshots often, and its group notices a death quickly. When the file named by FAULT_TRIGGER
names a moment, the next worker to reach that moment kills itself.
"""

import asyncio
import os
import signal
from pathlib import Path

import polars as pl

import streamjoin as sj
from streamjoin.connectors.kafka import group as kafka_group
from streamjoin.connectors.kafka import writer as kafka_writer
from streamjoin.runtime import agents, journal

agents._LONGEST_REPLAY_SECONDS, agents._SNAPSHOT_SHARE = 0.5, 1
journal._CHUNK_BYTES = 20_000
kafka_group.SESSION_SECONDS = 2


def die_at(moment):
    try:
        Path(os.environ["FAULT_TRIGGER"], moment).unlink()
    except FileNotFoundError:
        return
    os.kill(os.getpid(), signal.SIGKILL)


send, commit = journal.Journal._send, kafka_writer.KafkaWriter.commit


async def send_or_die(self, writer, key, value):
    if key == "snapshot":
        die_at("mid-snapshot")
    await send(self, writer, key, value)


async def commit_or_die(self, *arguments):
    await self.flush()
    die_at("before commit")
    # The request is on its way, and its answer is never seen.
    pending = asyncio.get_running_loop().call_later(0.001, die_at, "mid-commit")
    await commit(self, *arguments)
    pending.cancel()
    die_at("after commit")


journal.Journal._send, kafka_writer.KafkaWriter.commit = send_or_die, commit_or_die

a, b = (sj.source(name, key="k", time="ts") for name in "ab")
pairs = sj.join(a, b, within="300ms", how="left")
windows = pairs.key_by(zone=pl.col("a_n") % 7).reduce(
    "4s", slide="2s", pairs=sj.count(), a=sj.sum("a_n"), b=sj.sum("b_n")
)
job = sj.Job("faults", {"windows": windows, "pairs": pairs}, lateness="3s", idle="1h")
