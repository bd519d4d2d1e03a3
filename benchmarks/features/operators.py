"""Timing operators alone: rows that are already decoded, and results that are not encoded."""

import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import polars as pl

import streamjoin as sj
from benchmarks.timing import measure
from streamjoin.data.batch import Batch
from streamjoin.runtime.graph import Graph, Result
from streamjoin.windows.durations import END

MS = 1_000_000


def seconds_and_results(
    stream: sj.Stream,
    inputs: Mapping[str, pl.DataFrame],
    step: int,
    timed_from: int = 0,
    repeats: int = 3,
    clock: Callable[[], float] = time.process_time,
) -> tuple[float, int]:
    """Feeds each input `step` milliseconds at a time. The best of several runs.

    Rows before `timed_from` only fill the windows: they are stored, and look for no matches.
    """
    job = sj.Job("benchmark", {"out": stream})
    nodes = [node for node in Graph(job.plan).names if node.source]
    first = min(frame["ts"][0] for frame in inputs.values())
    steps = []
    for start in range(first, max(frame["ts"][-1] for frame in inputs.values()) + 1, step):
        batches = []
        for node in nodes:
            frame = inputs[node.source.name]
            rows = frame[slice(*np.searchsorted(frame["ts"].to_numpy(), [start, start + step]))]
            order = np.zeros((len(rows), 2), np.int64)
            key = rows[node.source.key[0]] if node.source.key else None
            batches.append(Batch(rows, rows["ts"].to_numpy() * MS, order, key, "ms"))
        steps.append((start, batches))

    def once() -> tuple[float, int]:
        graph, results, began = Graph(job.plan), 0, clock()
        for start, batches in steps:
            if start < timed_from:
                join = graph.stateful["join"]
                for port, batch in enumerate(batches):
                    join._insert(port, batch, join._store.keys.number(batch.key_texts()), None)
                began = clock()
                continue
            work = [graph.push(node, batch) for node, batch in zip(nodes, batches, strict=True)]
            work.append(graph.advance(END if start == steps[-1][0] else (start + step) * MS))
            results += sum(len(e.batch) for each in work for e in each if isinstance(e, Result))
        return clock() - began, results

    return min(once() for _ in range(repeats))


def peak_megabytes(inputs: Mapping[str, pl.DataFrame], command: str, *options: str) -> float:
    """Of the whole process, from JSON Lines to JSON Lines."""
    with tempfile.TemporaryDirectory() as folder:
        for name, frame in inputs.items():
            frame.write_ndjson(Path(folder, f"{name}.jsonl"))
        call = [sys.executable, "-m", "streamjoin", command, *(f"{name}.jsonl" for name in inputs)]
        call += ["--key", "sensor", "--time", "ts", *options, "-o", "/dev/null"]
        # Compiling takes memory of its own, and only the first run does.
        return min(measure(call, Path(folder)).peak_bytes for _ in range(2)) / 1e6
