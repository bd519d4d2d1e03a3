"""The job of tests/connector_faults.py.

When a file in the folder FAULT_TRIGGER names a moment, the worker kills itself on reaching it.
"""

import os
import signal
from contextlib import suppress
from pathlib import Path

import streamjoin as sj
from streamjoin.connectors.delta.destination import DeltaDestination
from streamjoin.connectors.inbox import InboxSource
from streamjoin.connectors.kafka import group
from streamjoin.connectors.mqtt.session import Session
from streamjoin.connectors.postgres.destination import PostgresDestination
from streamjoin.runtime import agents
from streamjoin.runtime.outbox import Outbox

agents._LONGEST_REPLAY_SECONDS, agents._SNAPSHOT_SHARE = 0.5, 1
group.SESSION_SECONDS = 6


def die_at(moment):
    with suppress(FileNotFoundError):
        Path(os.environ["FAULT_TRIGGER"], moment).unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def dying_after(owner, name, moment):
    method = getattr(owner, name)

    async def or_die(*arguments, **named):
        result = await method(*arguments, **named)
        die_at(moment)
        return result

    setattr(owner, name, or_die)


def acknowledge_and_die(self, ids, acknowledge=Session.acknowledge):
    acknowledge(self, ids)
    die_at("acknowledged")


Session.acknowledge = acknowledge_and_die
dying_after(InboxSource, "store", "unacknowledged")
dying_after(Outbox, "write", "in the outbox")
dying_after(PostgresDestination, "write", "copied")
dying_after(PostgresDestination, "commit", "in the table")
dying_after(DeltaDestination, "commit", "in the lake")

readings = sj.source("readings", key="k", time="ts").drop_duplicates()
sums = readings.reduce("1h", n=sj.count(), total=sj.sum("v"))
job = sj.Job("faults", {"table": sums, "lake": sums, "raw": readings}, lateness="5m", idle="1h")
