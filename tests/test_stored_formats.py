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


def time_weighted(rows, start, end):
    """By today's rule, of one key's rows in order."""
    valued = [row for row in rows if row["v"] is not None and row["ts"] <= end]
    ends = [*(row["ts"] for row in valued[1:]), end]
    spans = [
        max(until - max(row["ts"], start), 0) for row, until in zip(valued, ends, strict=False)
    ]
    if not sum(spans):
        return valued[-1]["v"] if valued else None
    return sum(row["v"] * span for row, span in zip(valued, spans, strict=True)) / sum(spans)


def under_the_old_rules(sample, output, found, expected):
    """What was found, with the old value wherever a break allows the new one that it has."""
    if not ("held" in expected[0] or "filled" in output.removesuffix("filled_null")):
        return found
    rows = [row for phase in range(3) for each in sample.rows("a", phase) for row in each]
    rows.sort(key=lambda row: row["ts"])
    places = ("k", "window_start", "window_end", "n", "whole")
    old, restored = {tuple(map(row.get, places)): row for row in expected}, []
    for row in found:
        was = old.get(tuple(map(row.get, places)))
        if "held" in row:
            own = (each for each in rows if each["k"] == row["k"])
            today = time_weighted(own, row["window_start"], row["window_end"])
            if row["held"] == pytest.approx(today):
                if was is None and row["n"] == 0:
                    continue
                row = row | {"held": was["held"]}
        else:
            # Nulls are filled too, and an amount never is.
            row = row | {name: None for name, value in was.items() if value is None}
            row |= {"total": was["total"]} if row.get("total") == row.get("n", 1) == 0 else {}
        restored.append(row)
    return restored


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
        found = results[name]
        if sample.stored_in == 1:
            found = under_the_old_rules(sample, name, found, expected)
        try:
            assert_same(found, expected)
        except AssertionError as error:
            error.add_note(f"in the output {name}")
            raise
