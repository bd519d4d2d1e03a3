"""The public names, which users reach as `streamjoin.NAME`."""

from streamjoin.errors import JobError, RunError
from streamjoin.explaining import explain
from streamjoin.fusing import fuse
from streamjoin.job import Job, Results
from streamjoin.joining import join
from streamjoin.producers.simulation import Sensors
from streamjoin.sensors.scales import Bands, Range, ZScore
from streamjoin.sources import Table, source, table
from streamjoin.stream import Reduced, Stream
from streamjoin.testing import MemoryTopics, in_memory
from streamjoin.windows.aggregates import (
    Aggregate,
    aggregate,
    count,
    distinct,
    first,
    last,
    max,
    mean,
    median,
    min,
    percentile,
    std,
    sum,
    time_weighted_mean,
    var,
)

__all__ = [
    "Aggregate",
    "Bands",
    "Job",
    "JobError",
    "MemoryTopics",
    "Range",
    "Reduced",
    "Results",
    "RunError",
    "Sensors",
    "Stream",
    "Table",
    "ZScore",
    "aggregate",
    "count",
    "distinct",
    "explain",
    "first",
    "fuse",
    "in_memory",
    "join",
    "last",
    "max",
    "mean",
    "median",
    "min",
    "percentile",
    "source",
    "std",
    "sum",
    "table",
    "time_weighted_mean",
    "var",
]
