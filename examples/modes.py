"""Operating modes: k-means on each hour, started from the centres of the hour before.

    pip install scikit-learn
    streamjoin run examples/modes.py --brokers localhost:9092

Rows are like {"machine": "press", "ts": 1767225600000, "power": 41.5, "vibration": 2.3}.
"""

import numpy as np
import polars as pl
from sklearn.cluster import KMeans

import streamjoin as sj

MODES = 3
# A difference of this much counts alike in each feature.
SCALES = {"power": 10.0, "vibration": 1.0}
FEATURES, SCALE = list(SCALES), np.array(list(SCALES.values()))


def modes(rows, previous):
    points = rows.select(FEATURES).drop_nulls()
    if points.n_unique() < MODES:
        return None
    start = "k-means++" if previous is None else previous.select(FEATURES).to_numpy() / SCALE
    # The seed is fixed because recovery repeats windows, which must come out the same.
    model = KMeans(MODES, init=start, n_init=1, random_state=0).fit(points.to_numpy() / SCALE)
    centres = pl.DataFrame(model.cluster_centers_ * SCALE, FEATURES, orient="row")
    counts = np.bincount(model.labels_, minlength=MODES)
    return centres.with_columns(rows=counts).with_row_index("mode")


machines = sj.source("machines", key="machine", time="ts", columns=dict.fromkeys(FEATURES, float))
job = sj.Job("modes", {"modes": machines.apply(modes, "1h", previous=True)})
