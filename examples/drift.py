"""Calibration drift: each day, how far does a sensor read from the reference beside it?

    pip install scipy
    streamjoin run examples/drift.py --brokers localhost:9092

The rows of both inputs are like {"room": "lab", "ts": 1767225600000, "value": 21.4}.
"""

import polars as pl

import streamjoin as sj

# How far apart, in their unit, the two may read on average.
TOLERANCE = 0.2

sensor = sj.source("sensor", key="room", time="ts")
reference = sj.source("reference", key="room", time="ts")
daily = sj.join(sensor, reference, asof=True, within="5s").reduce(
    "1d",
    pairs=sj.count(),
    bias=sj.difference_interval("sensor_value", "reference_value", paired=True, level=0.99),
    # To correct the sensor: reference ≈ offset + gain × sensor.
    gain=sj.slope("sensor_value", "reference_value"),
    offset=sj.intercept("sensor_value", "reference_value"),
)
# Enough pairs make any bias significant, so it takes a whole interval beyond the tolerance.
beyond = (pl.col("bias_low") > TOLERANCE) | (pl.col("bias_high") < -TOLERANCE)
job = sj.Job("drift", {"drift": daily.with_columns(drifted=beyond)})
