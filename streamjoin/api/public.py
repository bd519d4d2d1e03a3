"""The public names, which users reach as `streamjoin.NAME`."""

from streamjoin.api.fusing import fuse
from streamjoin.api.job import Job, Results, explain
from streamjoin.api.joins import join
from streamjoin.api.signals import aggregate, diff, ewma, held, increase, lag, rate
from streamjoin.api.sinks import sink
from streamjoin.api.sources import Table, source, table
from streamjoin.api.sql import sql, sql_outputs
from streamjoin.api.stream import Reduced, Stream, union
from streamjoin.api.testing import MemoryTopics, in_memory
from streamjoin.errors import JobError, RunError
from streamjoin.operators.keyed.calls import Rows, Timer
from streamjoin.producers.simulation import Sensors
from streamjoin.sensors.scales import Bands, Range, ZScore
from streamjoin.windows.aggregates import (
    Aggregate,
    approx_distinct,
    approx_percentile,
    arg_max,
    arg_min,
    bottom,
    count,
    distinct,
    first,
    integral,
    last,
    max,
    mean,
    median,
    min,
    percentile,
    std,
    sum,
    time_in,
    time_weighted_mean,
    top,
    var,
)
from streamjoin.windows.statistics.categories import chi2_fit, chi2_test, most_common
from streamjoin.windows.statistics.inference import (
    difference_interval,
    mean_interval,
    proportion_interval,
    t_test,
    z_test,
)
from streamjoin.windows.statistics.regression import (
    corr,
    corr_test,
    cov,
    intercept,
    r2,
    regression,
    slope,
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
    "Rows",
    "RunError",
    "Sensors",
    "Stream",
    "Table",
    "Timer",
    "ZScore",
    "aggregate",
    "approx_distinct",
    "approx_percentile",
    "arg_max",
    "arg_min",
    "bottom",
    "chi2_fit",
    "chi2_test",
    "corr",
    "corr_test",
    "count",
    "cov",
    "diff",
    "difference_interval",
    "distinct",
    "ewma",
    "explain",
    "first",
    "fuse",
    "held",
    "in_memory",
    "increase",
    "integral",
    "intercept",
    "join",
    "lag",
    "last",
    "max",
    "mean",
    "mean_interval",
    "median",
    "min",
    "most_common",
    "percentile",
    "proportion_interval",
    "r2",
    "rate",
    "regression",
    "sink",
    "slope",
    "source",
    "sql",
    "sql_outputs",
    "std",
    "sum",
    "t_test",
    "table",
    "time_in",
    "time_weighted_mean",
    "top",
    "union",
    "var",
    "z_test",
]
