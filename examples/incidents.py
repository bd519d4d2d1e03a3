"""For each incident, the earlier ones most like it, by TF-IDF on the texts of their alarms.

    pip install scikit-learn
    streamjoin run examples/incidents.py --input alarms=alarms.csv --output similar=-

Rows are like {"site": "north", "ts": ..., "text": "Pump 2 bearing temperature high"}.
"""

import numpy as np
import polars as pl
from sklearn.feature_extraction.text import TfidfVectorizer

import streamjoin as sj

MOST_ALIKE, REMEMBERED = 3, "500rows"


def incident(alarms):
    return {"text": " ".join(alarms["text"].drop_nulls())}


def most_like_the_last(incidents):
    # A word is any run of letters or digits, so that the 2 of "pump 2" counts.
    words = TfidfVectorizer(token_pattern=r"\w+")
    texts = incidents["text"].to_list()
    if len(texts) < 2 or not words.build_analyzer()(texts[-1]):
        return None
    vectors = words.fit_transform(texts)
    cosines = (vectors[:-1] @ vectors[-1].T).toarray().ravel()
    best = np.argsort(-cosines, kind="stable")[:MOST_ALIKE]
    found = incidents[best].select(
        began=pl.lit(incidents["began"][-1:]).first(),
        earlier="began",
        earlier_text="text",
        similarity=cosines[best],
    )
    return found.filter(pl.col("similarity") > 0)


alarms = sj.source("alarms", key="site", time="ts", columns={"text": str})
incidents = alarms.apply(incident, gap="10m").select("text", began="window_start")
job = sj.Job(
    "incidents", {"similar": incidents.apply(most_like_the_last, REMEMBERED, slide="1row")}
)
