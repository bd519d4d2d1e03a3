"""Telling which rows are the same, so that each retraction finds one row."""

import json
from collections.abc import Collection

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, ORDER, OURS, TIME
from streamjoin.data.keys import Keys
from streamjoin.kernels.arrays import Flags, Ints, argsort, grown

# Spreads and correlations differ in later digits with the order in which rows were merged.
_DIGITS = 12


def identities(
    rows: pl.DataFrame, *, ordered: bool = True, rounded: Collection[str] = ()
) -> pl.Series:
    """A text for each row. Types, null columns and the order of columns, which depend on the
    batch that a row is in, make no difference."""
    parts = [pl.lit("")]
    for column in sorted(rows, key=lambda each: each.name):
        name = column.name
        if name.startswith(OURS) and not (name in (KEY, TIME) or (ordered and ORDER in name)):
            continue
        if name in rounded and column.dtype.is_float():
            column = column.round_sig_figs(_DIGITS)
        text = columns.to_json(column).cast(pl.String).str.strip_suffix(".0")
        parts.append(json.dumps(name.removeprefix(OURS)) + pl.lit(text))
    made = pl.select(pl.concat_str(parts, ignore_nulls=True)).to_series()
    return made if len(made) == len(rows) else columns.repeated("", len(rows))


class Multiset:
    """Texts, each of which can be matched once."""

    def __init__(self, texts: pl.Series) -> None:
        self._known = Keys()
        self._own = self._known.number(texts)
        self._left = np.bincount(self._own)

    def match(self, texts: pl.Series) -> Flags:
        numbers = self._known.number(texts)
        self._left = grown(self._left, self._known.count)
        matched: Flags = _earlier_equals(numbers) < self._left[numbers]
        np.subtract.at(self._left, numbers[matched], 1)
        return matched

    def unmatched(self) -> Flags:
        """Which of its own are left."""
        left: Flags = _earlier_equals(self._own) < self._left[self._own]
        return left


def _earlier_equals(numbers: Ints) -> Ints:
    order = argsort(numbers)
    counts = np.empty_like(numbers)
    counts[order] = np.arange(len(numbers)) - np.searchsorted(numbers[order], numbers[order])
    return counts
