"""Alarms that fire together: each day's frequent sets of alarms, and the rules between them.

    pip install efficient-apriori
    streamjoin run examples/alarms.py --brokers localhost:9092

Rows are like {"site": "north", "ts": "2026-01-01T08:00:00Z", "alarm": "overheat"}.
"""

import polars as pl
from efficient_apriori import apriori

import streamjoin as sj

# The least share of bursts that a set must be in, and how often a rule must hold.
SUPPORT, CONFIDENCE = 0.3, 0.6


def burst(rows):
    return {"alarms": rows["alarm"].cast(pl.String).unique().sort().to_list()}


def itemsets(bursts):
    found, _ = apriori(bursts["alarms"].to_list(), SUPPORT, CONFIDENCE)
    return [
        {"alarms": list(alarms), "bursts": count, "support": count / len(bursts)}
        for of_one_size in found.values()
        for alarms, count in sorted(of_one_size.items())
    ]


def rules(bursts):
    _, found = apriori(bursts["alarms"].to_list(), SUPPORT, CONFIDENCE)
    return [
        {"when": list(rule.lhs), "then": list(rule.rhs)}
        | {"support": rule.support, "confidence": rule.confidence, "lift": rule.lift}
        for rule in sorted(found, key=lambda rule: (rule.lhs, rule.rhs))
    ]


alarms = sj.source("alarms", key="site", time="ts").filter(pl.col("alarm").is_not_null())
bursts = alarms.apply(burst, gap="30s")
job = sj.Job(
    "alarms", {"itemsets": bursts.apply(itemsets, "1d"), "rules": bursts.apply(rules, "1d")}
)
