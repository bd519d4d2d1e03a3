"""What an input's messages look like, and how their producers batch them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from benchmarks.inputs import ROWS_PER_SECOND, START_MS, readings

FIELD_KEYS = 20_000
# Every hundredth device is behind by twice the lateness.
BEHIND_EVERY, BEHIND_MS, DISORDER_MS = 100, 120_000, 5_000


@dataclass(frozen=True)
class Traffic:
    name: str
    title: str
    # Given a number of rows and a seed: `sensor`, `ts` in milliseconds and `line`, as they arrive.
    messages: Callable[[int, int], pl.DataFrame]
    partitions: int = 2
    batch_messages: int = 10_000
    codec: str = "none"


def _with_lines(rows: pl.DataFrame, *fields: pl.Expr) -> pl.DataFrame:
    return rows.select("sensor", "ts", line=pl.struct(*fields).struct.json_encode())


def _tidy(rows: int, seed: int) -> pl.DataFrame:
    return _with_lines(readings(rows, seed), pl.all())


def _wide(rows: int, seed: int) -> pl.DataFrame:
    unused = ((pl.col("value") * n).round(2).alias(f"field{n}") for n in range(1, 21))
    return _with_lines(readings(rows, seed), pl.all(), *unused)


def _field(rows: int, seed: int) -> pl.DataFrame:
    """The n-th device sends in proportion to 1/√n, so the busiest 141 times what the last does."""
    random, weights = np.random.default_rng(seed), np.arange(1, FIELD_KEYS + 1) ** -0.5
    device = random.choice(FIELD_KEYS, rows, p=weights / weights.sum())
    times = START_MS + np.arange(rows) * 1000 // ROWS_PER_SECOND
    is_behind = device % BEHIND_EVERY == BEHIND_EVERY - 1
    arrival = times + random.integers(DISORDER_MS, size=rows) + BEHIND_MS * is_behind
    table = pl.DataFrame(
        {
            "device": device,
            "ts": times,
            "value": random.normal(20, 5, rows).round(2),
            "battery": random.uniform(3, 4.2, rows).round(3),
            "rssi": random.integers(-110, -40, rows),
        }
    ).with_columns(sensor=pl.format("s{}", "device"), seq=pl.int_range(pl.len()).over("device"))
    n = pl.col("device")
    return _with_lines(
        table[np.argsort(arrival, kind="stable")],
        pl.col("sensor"),
        pl.from_epoch("ts", "ms").dt.strftime("%Y-%m-%dT%H:%M:%S%.3fZ"),
        pl.col("seq"),
        pl.format("plant-{}", n % 40).alias("site"),
        pl.struct("value", unit=pl.lit("°C")).alias("reading"),
        pl.when(pl.col("rssi") < -105)
        .then(pl.lit("weak link"))
        .otherwise(pl.lit("ok"))
        .alias("status"),
        pl.col("battery", "rssi"),
        (pl.col("battery") < 3.2).alias("charging"),
        pl.format("2.{}.{}", n % 5, n % 3).alias("firmware"),
        pl.struct(lat=48 + n % 997 / 1000, lon=11 + n % 991 / 1000).alias("location"),
        pl.concat_list(pl.lit("hvac"), pl.format("floor-{}", n % 9)).alias("tags"),
    )


TIDY = Traffic("tidy", "tidy input", _tidy)
FIELD = Traffic("field", "field input", _field, partitions=12, batch_messages=10, codec="lz4")
# Each differs from the tidy one in one way.
VARIANTS = (
    replace(TIDY, name="single", title="a message to a batch", batch_messages=1),
    replace(TIDY, name="zstd", title="zstd batches of ten", batch_messages=10, codec="zstd"),
    replace(TIDY, name="wide", title="20 unused fields", messages=_wide, batch_messages=2_000),
)
