"""Random queries give DuckDB's result: on files, and live in random batches through restarts."""

import os
import random

import pytest

import streamjoin as sj
from tests.queries import DECLARATIONS, by_duckdb, comparable, frames, random_query
from tests.support import write_jsonl

# For a longer search: SQL_SEEDS=1000-2000.
_FIRST, _LAST = map(int, os.environ.get("SQL_SEEDS", "0-48").split("-"))


@pytest.mark.parametrize("seed", range(_FIRST, _LAST))
def test_on_files(seed, tmp_path):
    query, rows = random_query(seed)
    # Declared JSON, declared DataFrames, and DataFrames whose columns are not declared.
    declarations = "" if seed % 3 == 2 else DECLARATIONS
    streams = {name: sj.source(name, time="ts") for name in rows}
    job = sj.Job("query", {"out": sj.sql(declarations + query.ours, **streams)})
    inputs = frames(rows)
    if seed % 3 == 0:
        inputs = {name: write_jsonl(tmp_path / f"{name}.jsonl", own) for name, own in rows.items()}
    read = {node.source.name for node in job.plan.names if node.source}
    results = job.collect(**{name: inputs[name] for name in read})
    assert not len(results.rejects), query.ours
    assert comparable(results["out"]) == comparable(by_duckdb(query.duckdb, frames(rows))), (
        query.ours
    )


@pytest.mark.parametrize("seed", range(_FIRST + 10_000, _FIRST + 10_000 + (_LAST - _FIRST) // 3))
async def test_live(seed):
    """Rows are up to 20 seconds out of order, so that most are late and correct the results."""
    (query, rows), rng = random_query(seed), random.Random(seed)
    job = sj.Job("query", {"out": sj.sql(DECLARATIONS + query.ours)}, idle="1h")
    read = sorted({node.source.name for node in job.plan.names if node.source})
    disorder = rng.choice([0, 20_000])
    queues = {
        name: sorted(rows[name], key=lambda row: row["ts"] + rng.uniform(0, disorder))
        for name in read
    }
    options = {"parallelism": rng.choice([1, 1, 2]), "max_state": rng.choice([10**6, 10**9])}
    async with sj.in_memory(job, **options) as topics:
        while waiting := [name for name in read if queues[name]]:
            name, size = rng.choice(waiting), rng.randint(1, 14)
            await topics.send(name, queues[name][:size])
            del queues[name][:size]
            if rng.random() < 0.15:
                crash = rng.random() < 0.5
                await topics.restart(
                    crash=crash, **{} if crash else {"parallelism": rng.choice([1, 2])}
                )
        await topics.restart(until_end=True)
        await topics.finished()
        assert not topics.rejects(), query.ours
        found = topics.latest("out")
        retracted = topics.cluster.topics.get("out.retractions") and topics.rows("out.retractions")
        assert len(topics.rows("out")) - len(retracted or ()) == len(found), query.ours
    assert comparable(found) == comparable(by_duckdb(query.duckdb, frames(rows))), query.ours
