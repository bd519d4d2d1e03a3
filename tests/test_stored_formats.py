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


CASES = [(each, each.parallelism) for each in SAMPLES] + [
    (each, 2) for each in SAMPLES if each.name.endswith("exchange")
]
CASES.append((FORMAT_2, 1))


@pytest.mark.parametrize(
    ("sample", "parallelism"), CASES, ids=[f"{each.name} on {tasks}" for each, tasks in CASES]
)
async def test_a_stored_job_resumes_after_a_crash(sample, parallelism):
    stored = json.loads(lzma.decompress(sample.path.read_bytes()))
    topics = sample.topics(parallelism=parallelism)
    await load(topics.cluster, stored["topics"])
    async with topics:
        results = await sample.finish(topics)
    for name, expected in stored["results"].items():
        assert expected, name
        try:
            assert_same(results[name], expected)
        except AssertionError as error:
            error.add_note(f"in the output {name}")
            raise
