"""Rules that put unlike quantities on one scale."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from streamjoin.kernels.arrays import Floats


@dataclass(frozen=True)
class Range:
    """`low` becomes 0 and `high` becomes 1. Values beyond them are not clipped."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if self.low == self.high or not math.isfinite(self.high - self.low):
            raise ValueError(f"a range needs two different numbers, not {self.low}:{self.high}")

    def __call__(self, values: Floats) -> Floats:
        return (values - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Bands:
    """A score for each band between `edges`. A value on an edge is in the band above it."""

    edges: Sequence[float]
    scores: Sequence[float]

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, [*self.edges, *self.scores])):
            raise ValueError("the edges and scores of bands must be finite numbers")
        if not self.edges or any(a >= b for a, b in pairwise(self.edges)):
            raise ValueError(f"the edges of bands must rise, and are {list(self.edges)}")
        if len(self.scores) != len(self.edges) + 1:
            raise ValueError(
                f"{len(self.edges)} edges make {len(self.edges) + 1} bands, "
                f"but there are {len(self.scores)} scores"
            )

    def __call__(self, values: Floats) -> Floats:
        scores = np.array(self.scores, float)[np.searchsorted(self.edges, values, "right")]
        return np.where(np.isnan(values), np.nan, scores)


@dataclass(frozen=True)
class ZScore:
    """How many deviations a value lies above the mean."""

    mean: float
    deviation: float

    def __post_init__(self) -> None:
        if not (self.deviation > 0 and math.isfinite(self.mean + self.deviation)):
            raise ValueError(f"a z-score needs a deviation above zero, not {self.deviation}")

    def __call__(self, values: Floats) -> Floats:
        return (values - self.mean) / self.deviation


Scale = Range | Bands | ZScore


def normalize(sensors: pl.Series, values: Floats, scales: Mapping[str, Scale]) -> Floats:
    """Each value on its sensor's scale; NaN for a sensor that has none."""
    scaled = np.full(len(values), np.nan)
    rows = sensors.to_frame("sensor").with_row_index().group_by("sensor").agg("index")
    for sensor, members in zip(rows["sensor"], rows["index"], strict=True):
        if sensor in scales:
            scaled[members.to_numpy()] = scales[sensor](values[members.to_numpy()])
    return scaled
