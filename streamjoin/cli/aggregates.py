"""Aggregates as the command line writes them."""

import re
from collections.abc import Sequence
from typing import Any

import streamjoin as sj
from streamjoin.errors import JobError, checking

NAMES = "count sum mean min max first last var std median distinct twmean"


def maker(name: str) -> Any:
    """What makes the aggregate of this name, from its columns."""
    if percent := re.fullmatch(r"p(\d+(?:\.\d+)?)", name):
        return lambda column: sj.percentile(column, float(percent[1]))
    if name not in NAMES.split():
        raise JobError(f"{name!r} is no aggregate; these are: {NAMES}, and such as p95")
    return getattr(sj, {"twmean": "time_weighted_mean"}.get(name, name))


def parse(given: Sequence[str]) -> dict[str, "sj.Aggregate"]:
    results = {}
    for text in (each.strip() for listed in given for each in listed.split(",")):
        name, _, column = text.partition(":")
        make = maker(name)
        if not column and name != "count":
            raise JobError(f"--agg {name} needs a column, as in {name}:value")
        with checking():
            results[f"{column}_{name}" if column else name] = make(column or None)
    return results
