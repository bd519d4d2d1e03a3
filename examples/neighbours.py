"""Classify each reading by its nearest neighbours in a labelled table, in two ways.

    pip install scikit-learn
    python examples/neighbours.py LABELLED.csv IN OUT

IN and OUT are files or kafka://HOST:PORT/TOPIC. Rows are like
{"model": "P200", "power": 41.5, "vibration": 2.3}, and the table also has their `state`.
"""

import argparse

import numpy as np
import polars as pl
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import streamjoin as sj

K = 3
NUMBERS = ["power", "vibration"]
# Each feature's weight, and how far apart values may be and still match. None needs them equal.
MATCHES = {"model": (1.0, None), "power": (2.0, 5.0), "vibration": (3.0, 0.5)}
TYPES = {"model": str} | dict.fromkeys(NUMBERS, float)


def by_distance(model, rows):
    """The vote of the K nearest, on standardised features. Null where a feature is missing."""
    points = rows.select(NUMBERS).to_numpy()
    states = pl.Series(model.predict(np.nan_to_num(points)), dtype=pl.String)
    return states.set(pl.Series(np.isnan(points).any(axis=1)), None)


def by_matches(labelled, rows):
    """The vote of the K with the most weight of matching features. Ties go to earlier rows."""
    scores = np.zeros((len(rows), len(labelled)))
    for name, (weight, tolerance) in MATCHES.items():
        ours, theirs = rows[name].to_numpy()[:, None], labelled[name].to_numpy()
        scores += weight * (
            ours == theirs if tolerance is None else abs(ours - theirs) <= tolerance
        )
    nearest = np.argsort(-scores, kind="stable")[:, :K]
    votes = labelled["state"].rank("dense").to_numpy()[nearest]
    winner = (votes[:, :, None] == votes[:, None, :]).sum(axis=2).argmax(axis=1)
    states = labelled["state"][nearest[np.arange(len(rows)), winner]]
    return states.set(pl.Series(scores.max(axis=1) == 0), None)


def make_job(labelled):
    labelled = labelled.select(*TYPES, "state").cast(TYPES | {"state": str}).drop_nulls()
    model = make_pipeline(StandardScaler(), KNeighborsClassifier(K))
    model.fit(labelled.select(NUMBERS).to_numpy(), labelled["state"].to_numpy())

    def classify(rows):
        # A batch may be of any length, and each of its rows is compared with the whole table.
        slices = rows.iter_slices(1 + 1_000_000 // len(labelled))
        matched = pl.concat(by_matches(labelled, some) for some in slices)
        return rows.with_columns(by_distance=by_distance(model, rows), by_matches=matched)

    readings = sj.source("readings", columns=TYPES)
    return sj.Job("neighbours", {"classified": readings.map_batches(classify)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    for name in ("labelled", "input", "output"):
        parser.add_argument(name)
    given = parser.parse_args()
    job = make_job(pl.read_csv(given.labelled, infer_schema=False))
    job.run(inputs={"readings": given.input}, outputs={"classified": given.output})
