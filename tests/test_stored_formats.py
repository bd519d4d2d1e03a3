"""Jobs that the released code stored resume today, and end as if they had never stopped."""

import base64
import json
import lzma

import polars as pl
import pytest

from tests.driver import assert_same
from tests.stored_jobs import FORMAT_2, SAMPLES


def column(texts):
    return pl.Series([each and base64.b64decode(each) for each in texts], dtype=pl.Binary)


async def load(cluster, stored):
    for topic, partitions in stored.items():
        await cluster.create(topic, len(partitions))
        for number, saved in enumerate(partitions):
            partition = cluster.topics[topic][number]
            for partition.end, timestamp, keys, values in saved["log"]:
                written = cluster.append(topic, number, column(keys), column(values), timestamp)
                written.committed = True
            partition.first, partition.end = saved["first"], saved["end"]


def under_both_rules(output, rows):
    """Without what has changed since format 1: the time-weighted mean, and how nulls are filled."""
    changed = {"held"}
    if output.endswith(("filled_previous", "filled_linear", "filled")):
        changed = {"mean", "total", "last", "high"}
    if output.endswith("filled_linear"):
        # A result with a null that came just before the crash now waits, and so comes again.
        rows = {(row["k"], row["window_end"]): row for row in rows}.values()
    return [{name: value for name, value in row.items() if name not in changed} for row in rows]


CASES = [(each, each.parallelism) for each in SAMPLES] + [
    (each, 2) for each in SAMPLES if each.name.endswith("exchange")
]
CASES.append((FORMAT_2, 1))


@pytest.mark.parametrize(
    ("sample", "parallelism"), CASES, ids=[f"{each.name} on {tasks}" for each, tasks in CASES]
)
async def test_a_stored_job_resumes_after_a_crash(sample, parallelism):
    stored = json.loads(lzma.decompress(sample.path.read_bytes()))
    waits_now = sample.stored_in == 1 and any(n.endswith("linear") for n in stored["results"])
    topics = sample.topics(parallelism=parallelism, accept_changes=waits_now)
    await load(topics.cluster, stored["topics"])
    async with topics:
        results = await sample.finish(topics)
    for name, expected in stored["results"].items():
        assert expected, name
        found = results[name]
        if sample.stored_in == 1:
            found, expected = (under_both_rules(name, rows) for rows in (found, expected))
        try:
            assert_same(found, expected)
        except AssertionError as error:
            error.add_note(f"in the output {name}")
            raise
