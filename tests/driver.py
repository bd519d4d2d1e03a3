"""Runs a job's operators the hard way: in pieces, out of order, spilled, sharded and restored."""

import json
import math
import random
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from streamjoin.data import columns
from streamjoin.data.batch import Batch
from streamjoin.formats import python_rows
from streamjoin.formats.json import json_rows
from streamjoin.operators.keying import keyed
from streamjoin.operators.projection import Projection
from streamjoin.plan.optimiser import optimise
from streamjoin.runtime import journal
from streamjoin.runtime.graph import Graph, Result
from streamjoin.runtime.sharding import Sharding
from streamjoin.state import checkpoint
from streamjoin.state.budget import Budget
from streamjoin.windows.durations import END, START
from tests.support import T

MS = 1_000_000


def readings(rng, count, keys=3, span=60, step=1_000, missing=0.15):
    """Rows in no order, many with equal times. Their order at a tie is their place in the list."""
    return [
        {
            "k": f"k{rng.randrange(keys)}",
            "ts": T + rng.randrange(span) * step,
            "v": None
            if rng.random() < missing
            else rng.choice([rng.randrange(8), round(rng.uniform(0, 8), 1)]),
            "n": n,
        }
        for n in range(count)
    ]


def batch_of(plan, node, numbered):
    texts = pl.Series([json.dumps(row).encode() for _, row in numbered], dtype=pl.Binary)
    rows = json_rows.decode(*columns.buffers(texts)).rows
    time = np.array([row["ts"] * MS for _, row in numbered], np.int64)
    order = np.array([(n, 0) for n, _ in numbered], np.int64).reshape(-1, 2)
    with pytest.raises(StopIteration) as done:
        next(keyed(Batch(rows, time, order, form="ms"), node.key, plan.key_text))
    batch = done.value.value
    return replace(batch, rows=Projection(plan.demands[node]).typed(batch.rows))


def budget_for(seed):
    """Ample, or so small that state is evicted, cut in tiny pieces, merged and spilled."""
    rng = random.Random(f"budget {seed}")
    limit = rng.choice([1, 8_000, 1 << 40, 1 << 40])
    budget = Budget(limit, checkpointed=rng.random() < 0.75)
    budget.segment_bytes, budget.piece_bytes = rng.choice([(600, 150), (3_000, 800)])
    return budget


def restored(old, new):
    """`new`, with the state of `old` as a checkpoint would bring it back."""
    watermarks, states = old.save()
    new.restore(watermarks, journal.unpack(journal.pack({}, states))[1])
    for name, store in old.stores.items():
        if name not in new.stores:
            continue
        listed, segments = checkpoint.describe(store)
        checkpoint.restore_horizons(new.stores[name], listed[checkpoint.HORIZONS])
        for entry, segment in zip(listed[checkpoint.SEGMENTS].to_dicts(), segments, strict=True):
            checkpoint.restore(new.stores[name], entry, segment.encoded())
    return new


def shard_now_and_then(graph, rng):
    for node in graph.names if rng.random() < 0.1 else ():
        Sharding(graph, rng.choice([2, 3])).split(node)


def drive(job, inputs, seed, restores=0.3, rejects=None, largest=None):
    """Each output's rows. The watermark is as high as it can be with no row late."""
    plan = optimise(job.plan, resumes=False)
    rng, budget = random.Random(seed), budget_for(seed)
    graph = Graph(plan, budget, bounded=True)
    disorder, usual = rng.choice([0, 3_000, 10**12]), rng.choice([1, 5, 30, 1_000])
    nodes = [node for node in graph.names if node.source]
    queues = {
        node: sorted(
            enumerate(inputs[node.source.name]),
            key=lambda each: each[1]["ts"] + rng.uniform(0, disorder),
        )
        for node in nodes
    }
    outputs = {name: [] for name in job.outputs}

    def collect(emitted):
        for each in emitted:
            if rejects is not None and not isinstance(each, Result):
                rejects.extend(each.rejects.rows(each.operator).to_dicts())
                continue
            assert isinstance(each, Result), each.rejects.rows(each.operator).to_dicts()
            outputs[each.output] += python_rows.to_dicts(each.batch.rows)

    # As a file does, every input tells its columns first.
    for node, queue in queues.items():
        if queue:
            collect(graph.push(node, batch_of(plan, node, queue[:1]).slice(0, 0)))
    watermark, threads = START, random.Random(f"threads {seed}")
    while waiting := [node for node in nodes if queues[node]]:
        node, size = rng.choice(waiting), rng.randint(1, largest or usual)
        collect(graph.push(node, batch_of(plan, node, queues[node][:size])))
        del queues[node][:size]
        if rng.random() < 0.8:
            watermark = min(
                (row["ts"] * MS for q in queues.values() for _, row in q), default=watermark
            )
        collect(graph.advance(watermark))
        shard_now_and_then(graph, threads)
        if rng.random() < restores and budget.checkpointed:
            graph = restored(graph, Graph(plan, budget, bounded=True))
    collect(graph.advance(END))
    return outputs


def assert_same(actual, expected):
    """The same rows in any order, with floats equal up to rounding."""

    def rank(row):
        return [
            (name, f"{v:.6f}" if isinstance(v, int | float) else str(v))
            for name, v in sorted(row.items())
        ]

    def exact_first(row):
        return [each for each in rank(row) if each[0] in ("k", "window_start", "window_end")], rank(
            row
        )

    actual, expected = sorted(actual, key=exact_first), sorted(expected, key=exact_first)
    assert len(actual) == len(expected), (actual, expected)
    for got, wanted in zip(actual, expected, strict=True):
        assert got.keys() == wanted.keys()
        for name, value in wanted.items():
            close = (
                isinstance(value, float)
                and got[name] is not None
                and math.isclose(got[name], value, rel_tol=1e-13, abs_tol=1e-9)
            )
            assert close or got[name] == value, (name, got, wanted)
