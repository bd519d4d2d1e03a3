"""The figures of a run, and the medians of several."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from statistics import median
from typing import TypeVar

from benchmarks.engines import Engine
from benchmarks.traffic import Traffic
from benchmarks.workloads import Workload

Measures = TypeVar("Measures")


@dataclass(frozen=True)
class Figures:
    """Rates count the rows of all inputs. A steady rate is NaN if the run was too short for one."""

    wall_seconds: float
    cpu_seconds: float
    peak_bytes: float
    rate: float
    steady_rate: float
    steady_rate_per_cpu: float


@dataclass(frozen=True)
class Result:
    medium: str
    traffic: Traffic
    workload: Workload
    engine: Engine
    rows: int
    commit_seconds: float | None = None
    figures: Figures | None = None
    failure: str = ""

    @property
    def title(self) -> str:
        return f"{self.workload.title}, {self.traffic.name} {self.medium}"


def best(results: Sequence[Result]) -> Result:
    """The fastest of one engine's results at several commit intervals."""
    measured = [each for each in results if each.figures]
    if any(math.isnan(each.figures.steady_rate) for each in measured):
        return max(measured, key=lambda each: each.figures.rate)
    return max(measured, key=lambda each: each.figures.steady_rate, default=results[0])


def medians(runs: Sequence[Measures]) -> Measures:
    """Of each field of a dataclass by itself."""
    return type(runs[0])(*(median(field) for field in zip(*map(astuple, runs), strict=True)))
