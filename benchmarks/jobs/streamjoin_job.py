"""The join feeding a window. streamjoin's other workloads need only its command line."""

import streamjoin as sj

a = sj.source("a", key="sensor", time="ts")
b = sj.source("b", key="sensor", time="ts")
windows = sj.join(a, b, within="500ms").reduce(
    window="60s",
    slide="10s",
    count=sj.count(),
    value_mean=sj.mean("a_value"),
    value_min=sj.min("a_value"),
    value_max=sj.max("a_value"),
)
job = sj.Job("join-window", outputs={"out": windows})
