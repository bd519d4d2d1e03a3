"""Rules that put unlike quantities on one scale."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from streamjoin.errors import JobError, is_number
from streamjoin.kernels.arrays import Floats


def _finite(numbers: Any) -> bool:
    listed = isinstance(numbers, Collection)
    return listed and all(is_number(each) and math.isfinite(each) for each in numbers)


@dataclass(frozen=True)
class Range:
    """`low` becomes 0 and `high` becomes 1. Values beyond them are not clipped."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not (_finite([self.low, self.high]) and 0 < abs(self.high - self.low) < math.inf):
            raise JobError(f"a range needs two different numbers, not {self.low}:{self.high}")

    def __call__(self, values: Floats) -> Floats:
        return (values - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Bands:
    """A score for each band between `edges`. A value on an edge is in the band above it."""

    edges: Sequence[float]
    scores: Sequence[float]

    def __post_init__(self) -> None:
        if not (_finite(self.edges) and _finite(self.scores)):
            raise JobError("the edges and scores of bands must be finite numbers")
        if not len(self.edges) or any(a >= b for a, b in pairwise(self.edges)):
            raise JobError(f"the edges of bands must rise, and are {list(self.edges)}")
        if len(self.scores) != len(self.edges) + 1:
            raise JobError(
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
        if not (_finite([self.mean, self.deviation]) and self.deviation > 0):
            raise JobError(f"a z-score needs a mean and a deviation above zero, not {self}")

    def __call__(self, values: Floats) -> Floats:
        return (values - self.mean) / self.deviation


Scale = Range | Bands | ZScore


def scale_of(rule: object) -> Scale:
    if isinstance(rule, Scale):
        return rule
    if not (isinstance(rule, Sequence) and len(rule) == 2):
        raise JobError(
            f"a normalization rule is a Range, Bands, ZScore or (low, high), not {rule!r}"
        )
    return Range(*rule)


def normalize(sensors: pl.Series, values: Floats, scales: Mapping[str, Scale]) -> Floats:
    """Each value on its sensor's scale; NaN for a sensor that has none."""
    scaled = np.full(len(values), np.nan)
    rows = sensors.to_frame("sensor").with_row_index().group_by("sensor").agg("index")
    for sensor, members in zip(rows["sensor"], rows["index"], strict=True):
        if sensor in scales:
            scaled[members.to_numpy()] = scales[sensor](values[members.to_numpy()])
    return scaled
