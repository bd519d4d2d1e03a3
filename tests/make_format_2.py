"""Writes the sample of format 2: `python -m tests.make_format_2`. Never after its release.

It has every topic as a crash left it, with state in segments and in hot parts, steps and table
updates since the snapshot; and the results of the same job when it never stopped.
"""

import asyncio
import json
import lzma

from streamjoin.runtime import agents, journal
from streamjoin.state import store
from tests.stored_jobs import FORMAT_2, dumped, never_stopped


async def crashed(sample):
    async with sample.topics() as topics:
        await sample.send_tables(topics, 0)
        # Snapshots evict all that they can, but for the last, which thus has hot parts too.
        for topic in "abc":
            store._SMALL_HOT_BYTES = 1 << 40 if topic == "c" else 0
            await topics.send(topic, sample.rows(topic, 0)[0])
            await topics.restart()
        await sample.send_tables(topics, 1)
        await sample.send_rows(topics, 1)
        assert topics.cluster.topics["stored.segments"][0].log
        return {
            name: [dumped(partition) for partition in partitions]
            for name, partitions in topics.cluster.topics.items()
        }


if __name__ == "__main__":
    assert journal.FORMAT == 2
    # Only a clean stop takes a snapshot, however slow the machine is.
    agents._LONGEST_REPLAY_SECONDS = agents._LONGEST_UNSAVED_SECONDS = float("inf")
    stored = {"topics": asyncio.run(crashed(FORMAT_2))}
    stored["results"] = asyncio.run(never_stopped(FORMAT_2))
    FORMAT_2.path.write_bytes(lzma.compress(json.dumps(stored).encode()))
