"""The figures of a run, and the medians of several."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from statistics import median
from typing import TypeVar

from benchmarks.engines import Engine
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
    workload: Workload
    engine: Engine
    rows: int
    figures: Figures | None
    failure: str = ""


def medians(runs: Sequence[Measures]) -> Measures:
    """Of each field of a dataclass by itself."""
    return type(runs[0])(*(median(field) for field in zip(*map(astuple, runs), strict=True)))
