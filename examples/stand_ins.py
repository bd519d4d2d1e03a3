"""A failed sensor's reading, estimated from those that behave most like it.

    pip install scikit-learn
    streamjoin run examples/stand_ins.py --input readings=readings.csv --output estimates=-

Rows are like {"site": "north", "sensor": "t3", "ts": ..., "value": 21.5}. This is neighbourhood
collaborative filtering, with sensors for users and hours for items.
"""

import numpy as np
import polars as pl
from sklearn.metrics.pairwise import cosine_similarity

import streamjoin as sj

NEIGHBOURS, FEWEST_HOURS = 3, 6


def estimate(past, now, failed):
    """Its own mean, moved as its neighbours have moved from theirs, in standard deviations."""
    known = past[~np.isnan(past[:, failed])]
    usable = np.flatnonzero(~np.isnan(now) & ((~np.isnan(known)).sum(axis=0) >= FEWEST_HOURS))
    if not len(usable):
        return None
    own, others = known[:, failed], known[:, usable]
    mean, spread = np.nanmean(others, axis=0), np.nanstd(others, axis=0)
    alike = cosine_similarity([own - own.mean()], np.nan_to_num(others - mean).T)[0]
    best = [each for each in np.argsort(-alike, kind="stable")[:NEIGHBOURS] if alike[each] > 0]
    if not best:
        return None
    moved = (now[usable] - mean)[best] / spread[best]
    return own.mean() + own.std() * np.average(moved, weights=alike[best])


def stand_ins(hours):
    """For the latest hour of the two days, each sensor that has no reading in it."""
    table = hours.pivot("sensor", index="hour", values="value").sort("hour")
    values = table.drop("hour").cast(float).to_numpy()
    estimates = {
        sensor: estimate(values[:-1], values[-1], place)
        for place, sensor in enumerate(table.columns[1:])
        if np.isnan(values[-1, place])
    }
    return [
        {"hour": table["hour"][-1], "sensor": sensor, "estimate": value}
        for sensor, value in estimates.items()
        if value is not None
    ]


readings = sj.source("readings", key=["site", "sensor"], time="ts", columns={"sensor": str})
hourly = readings.reduce("1h", value=sj.mean("value")).key_by("site")
recent = hourly.select("sensor", "value", hour="window_end").apply(stand_ins, "48h", slide="1h")
# Once a site has gone silent, its windows go on with an older hour as their latest.
current = recent.filter(pl.col("hour") == pl.col("window_end"))
job = sj.Job("stand-ins", {"estimates": current.select("sensor", "window_end", "estimate")})
