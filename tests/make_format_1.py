"""Writes the samples of format 1, with the code that was released and against its API.

    git worktree add ../released 558c5a6
    PYTHONPATH=../released python tests/make_format_1.py [SAMPLE...]

A sample has every topic as a crash left it, and the results of the same job when it never stopped.
"""

import asyncio
import json
import lzma
import sys
from unittest.mock import patch

from stored_jobs import SAMPLES, dumped, never_stopped
from streamjoin.topics.memory import MemoryReader

from streamjoin.runtime import agents, journal


async def crashed(sample):
    async with sample.topics() as topics:
        await sample.send_tables(topics, 0)
        await sample.send_rows(topics, 0)
        await topics.restart()
        await sample.send_tables(topics, 1)
        if sample.parallelism == 1:
            await sample.send_rows(topics, 1)
        else:
            await strand_rows_in_the_exchange(sample, topics)
        for task in range(sample.parallelism):
            history = await journal.Journal(topics.cluster, "stored", task).load()
            assert any(each.get("steps") for each in history.checkpoints)
        return {
            name: [dumped(partition) for partition in partitions]
            for name, partitions in topics.cluster.topics.items()
        }


async def strand_rows_in_the_exchange(sample, topics):
    """The tasks exchange the rows of one input. Those of the others are sent, and never read."""
    fetch = MemoryReader.fetch

    async def stuck(reader, wanted, wait):
        if reader._topic.endswith(".exchange"):
            await asyncio.Event().wait()
        return await fetch(reader, wanted, wait)

    for topic in "abc":
        if topic == "b":
            patch.object(MemoryReader, "fetch", stuck).start()
            patch.object(topics, "settle", lambda: asyncio.sleep(2)).start()
            await topics.settle()
        if topic in topics.cluster.topics:
            for number, rows in enumerate(sample.rows(topic, 1)):
                await topics.send(topic, rows, partition=number)
    await asyncio.sleep(5)
    patch.stopall()
    for index, working in topics.worker.working.items():
        read = working.task.feeds["exchange"].partitions[index].position
        unread = topics.cluster.topics["stored.exchange"][index].between(read, 2**62)
        assert any(b"edge" in key for written in unread for key in written.keys)


if __name__ == "__main__":
    assert journal.FORMAT == 1
    # Only a clean stop takes a snapshot, however slow the machine is.
    agents._LONGEST_REPLAY_SECONDS = agents._LONGEST_UNSAVED_SECONDS = float("inf")
    for sample in SAMPLES:
        if sample.name in sys.argv[1:] or not sys.argv[1:]:
            stored = {"topics": asyncio.run(crashed(sample))}
            stored["results"] = asyncio.run(never_stopped(sample))
            sample.path.write_bytes(lzma.compress(json.dumps(stored).encode()))
