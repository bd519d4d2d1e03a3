"""Merging the sensors of an array at one instant.

Frames have the columns `array`, `instant`, `sensor` and `value`, which may be null.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import polars as pl

from streamjoin.errors import JobError, is_number

Order = Literal["reduce-merge", "merge-reduce", "reduce-normalize-merge", "normalize-merge-reduce"]
Method = Literal["mean", "median", "weighted", "min", "max"]

_TOGETHER = ("array", "instant")
# Scales the median absolute deviation to the standard deviation of normal noise.
_NORMAL = 1.4826


@dataclass(frozen=True)
class Merging:
    method: Method = "mean"
    weights: Mapping[str, float] | None = None
    # A sensor is left out if it is further from its array's median than this many deviations,
    # and than the tolerance.
    outliers: float | None = None
    tolerance: float = 0.0

    def __post_init__(self) -> None:
        if (self.method == "weighted") != bool(self.weights):
            raise JobError("the merge `weighted` needs weights, and no other takes them")
        for sensor, weight in (self.weights or {}).items():
            if not (is_number(weight) and 0 <= weight < math.inf):
                raise JobError(f"the weight of {sensor} is a number from 0 up, not {weight!r}")
        positive = self.outliers is None or (is_number(self.outliers) and self.outliers > 0)
        if not (positive and is_number(self.tolerance) and self.tolerance >= 0):
            raise JobError("outliers is a number of deviations above 0, and tolerance from 0 up")

    def disagrees(self) -> pl.Expr:
        """Which sensors are outliers, given one row for each.

        It takes three to say which is wrong.
        """
        value = pl.col("value")
        distance = (value - value.median()).abs()
        limit = (distance.median() * _NORMAL * (self.outliers or 0)).clip(self.tolerance)
        return ((distance > limit) & (value.count() > 2)).over(_TOGETHER).fill_null(False)

    def merge(self, sensors: pl.DataFrame) -> pl.DataFrame:
        """From one row for each sensor: `value`, `sensors`, and the `row` of the first."""
        value = pl.col("value")
        if self.weights:
            weights = {sensor: float(weight) for sensor, weight in self.weights.items()}
            weight = pl.col("sensor").replace_strict(weights, return_dtype=pl.Float64)
            sensors = sensors.with_columns(weight=pl.when(value.is_not_null()).then(weight))
            merged = ((value * pl.col("weight")).sum() / pl.col("weight").sum()).fill_nan(None)
        else:
            merged = getattr(value, self.method)()
        return sensors.group_by(_TOGETHER, maintain_order=True).agg(
            pl.first("row"), value=merged, sensors=value.count().cast(pl.Int64)
        )


def by_sensor(readings: pl.DataFrame) -> pl.DataFrame:
    """A sensor with several readings at an instant counts once, by their mean."""
    groups = readings.with_row_index("row").group_by(*_TOGETHER, "sensor", maintain_order=True)
    return groups.agg(pl.first("row"), pl.mean("value"))
