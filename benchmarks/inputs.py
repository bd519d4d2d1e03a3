"""Seeded sensor readings, `{sensor, ts, value}`, in time order."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import polars as pl

from tools.broker import CACHE

START_MS = 1_767_225_600_000  # 2026-01-01T00:00:00Z
KEYS = 10_000
ROWS_PER_SECOND = 10_000
INPUTS = ("a", "b", "c")


def readings(
    rows: int, seed: int, keys: int = KEYS, rows_per_second: int = ROWS_PER_SECOND
) -> pl.DataFrame:
    """Evenly spaced readings, each from a sensor drawn at random."""
    random = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "sensor": random.integers(keys, size=rows),
            "ts": START_MS + np.arange(rows) * 1000 // rows_per_second,
            "value": random.normal(20, 5, size=rows).round(2),
        }
    ).with_columns(sensor=pl.format("s{}", "sensor"))


def input_folder(rows: int, names: Iterable[str] = INPUTS) -> Path:
    """A folder with `a.jsonl` and so on, of `rows` rows each, made once."""
    folder = CACHE / "inputs" / f"{rows}-rows-{KEYS}-keys-{ROWS_PER_SECOND}-a-second"
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        path = folder / f"{name}.jsonl"
        if not path.exists():
            unfinished = path.with_suffix(".partial")
            readings(rows, INPUTS.index(name)).write_ndjson(unfinished)
            unfinished.rename(path)
    return folder
