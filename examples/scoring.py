"""Score a stream with a fitted scikit-learn model: is the room occupied?

    pip install scikit-learn
    python examples/scoring.py occupancy.csv IN OUT

IN and OUT are files or kafka://HOST:PORT/TOPIC. The model is fitted to Occupancy Detection
(Candanedo and Feldheim, Energy and Buildings 112, 2016; UCI Machine Learning Repository).
"""

import argparse

from sklearn.ensemble import RandomForestClassifier

import streamjoin as sj

FEATURES = ["Temperature", "Humidity", "Light", "CO2", "HumidityRatio"]
readings = sj.source("readings", columns=dict.fromkeys(FEATURES, float))


def fit(labelled):
    """`labelled` is a file or a DataFrame, with the features and `Occupancy`."""
    rows = sj.Job("training", {"rows": readings}).collect(readings=labelled)["rows"]
    model = RandomForestClassifier(random_state=0)
    return model.fit(rows.select(FEATURES).to_numpy(), rows["Occupancy"].to_numpy())


def make_job(model):
    def score(rows):
        return rows.with_columns(occupied=model.predict(rows.select(FEATURES).to_numpy()))

    return sj.Job("scoring", {"scored": readings.map_batches(score)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    for name in ("labelled", "input", "output"):
        parser.add_argument(name)
    given = parser.parse_args()
    job = make_job(fit(given.labelled))
    job.run(inputs={"readings": given.input}, outputs={"scored": given.output})
