"""The keys of an output's recent results: which there are, which are alive, and which match.

A key is alive until the output's newest result is ahead of the key's own by three of its periods,
or by `idle` if it has had only one result.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data.batch import Batch
from streamjoin.service.cells import milliseconds

# How many a worker remembers, tells the others of, and a page lists.
_KEPT, _TOLD, _LISTED = 50_000, 500, 50
_PERIODS, _SHORTEST_LIFE_MS = 3, 10_000
_KEY, _LAST = pl.col("key"), pl.col("last")
_SEEN = pl.Schema({"key": pl.String, "first": pl.Int64, "last": pl.Int64, "times": pl.Int64})
_TOLD_OF = pl.Schema({"key": pl.String, "last": pl.Int64, "expires": pl.Int64})

Json = dict[str, Any]


class KeyIndex:
    """The keys of an output, updated when a page asks. It keeps keys whose results are gone."""

    def __init__(self, idle: int) -> None:
        self._idle_ms = milliseconds(idle)
        self._seen = pl.DataFrame(schema=_SEEN)
        self._is_full = False

    def add(self, batches: Sequence[Batch]) -> None:
        if not (batches := [batch for batch in batches if not batch.retracts]):
            return
        keys = pl.concat([batch.key_texts() for batch in batches])
        times = milliseconds(np.concatenate([batch.time for batch in batches]))
        time = pl.col("time")
        new = pl.DataFrame({"key": keys, "time": times}).group_by("key")
        both = [self._seen, new.agg(first=time.min(), last=time.max(), times=time.n_unique())]
        seen = pl.concat(both, how="vertical_relaxed").group_by("key")
        self._seen = seen.agg(pl.min("first"), _LAST.max(), pl.sum("times")).drop_nulls()
        if len(self._seen) > _KEPT:
            self._seen, self._is_full = self._seen.top_k(_KEPT, by="last"), True

    def tell(self, search: str) -> Json:
        """This worker's keys that best match a search. `choices` merges all workers' answers."""
        period = (_LAST - pl.col("first")) // (pl.col("times") - 1).clip(1)
        life = (
            pl.when(period > 0)
            .then((_PERIODS * period).clip(_SHORTEST_LIFE_MS))
            .otherwise(self._idle_ms)
        )
        keys = self._seen.select("key", "last", expires=_LAST + life)
        return {
            "keys": _ranked(keys, search, keys["last"].max(), _TOLD).rows(),
            "count": len(keys),
            "matching": len(keys.filter(_matches(search))),
            "newest": keys["last"].max(),
            "is_full": self._is_full,
        }


def _folded(text: pl.Expr) -> pl.Expr:
    """A key's text for searching: in lower case, with its columns joined as the page shows them."""
    return text.str.replace_all("\x1f", ", ", literal=True).str.to_lowercase()


def _matches(search: str) -> pl.Expr:
    return _folded(_KEY).str.contains(search.lower(), literal=True)


def _ranked(keys: pl.DataFrame, search: str, newest: Any, most: int) -> pl.DataFrame:
    """Sort keys: the exact match, then other matches; those that are alive first; 9 before 10."""
    order = [
        _KEY.ne(search),
        _folded(_KEY) != search.lower(),
        ~_matches(search),
        pl.col("expires") < (newest or 0),
        _KEY.str.len_bytes(),
        _KEY,
    ]
    return keys.bottom_k(most, by=order).sort(order)


def choices(told: Sequence[Json], search: str) -> Json:
    """What a page lists, from what each worker has told."""
    rows = [row for each in told for row in each["keys"]]
    keys = pl.DataFrame(rows, _TOLD_OF, orient="row").group_by("key").max()
    newest = max((each["newest"] for each in told if each["count"]), default=0)
    matching = keys.filter(_matches(search))
    listed = _ranked(matching, search, newest, _LISTED)
    # The counts are nearly exact: only a job without state has one key on several workers.
    count, matches = len(keys), len(matching)
    if any(each["count"] > _TOLD for each in told):
        count, matches = (sum(each[name] for each in told) for name in ("count", "matching"))
    return {
        "keys": listed.select("key", "last", alive=pl.col("expires") >= newest).to_dicts(),
        "count": count,
        "matching": matches,
        "has_more": any(each["is_full"] for each in told),
    }
