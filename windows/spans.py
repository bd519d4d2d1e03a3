"""Aggregates that need a window's rows themselves."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import polars as pl

from streamjoin.kernels.arrays import Floats, Ints, Ints2D
from streamjoin.kernels.compiling import inlined, kernel

_CELLS_AT_ONCE = 1_000_000


@dataclass(frozen=True)
class Spans:
    """Window i is rows low[i] up to high[i], in order. Neither bound ever goes back."""

    values: pl.DataFrame
    time: Ints
    low: Ints
    high: Ints
    end: Ints

    def select(self, names: list[str]) -> "Spans":
        return replace(self, values=pl.DataFrame([self.values[name] for name in names]))

    def complete(self) -> "Spans":
        """Without the rows in which a value is missing."""
        if not any(column.has_nulls() for column in self.values):
            return self
        kept = self.values.select(pl.all_horizontal(pl.all().is_not_null())).to_series().to_numpy()
        before = np.concatenate([[0], np.cumsum(kept)])
        return Spans(
            self.values.filter(kept), self.time[kept], before[self.low], before[self.high], self.end
        )


def canonical(texts: pl.Series) -> pl.Series:
    """The texts by which values are told apart: 21, 21.0 and "21" are one, as are 0 and -0.0.

    But "007" is not 7.
    """
    number = texts.cast(pl.Float64, strict=False)
    fractional = texts.str.contains("[.eE]") & number.is_finite()
    shortest = number.cast(pl.String).str.strip_suffix(".0")
    spelt = shortest.zip_with(fractional.fill_null(False), texts)
    return spelt.replace("-0", "0") if (spelt == "-0").any() else spelt


def quantile(spans: Spans, fraction: float) -> Floats:
    spans = spans.complete()
    position = (spans.high - spans.low - 1) * fraction
    values, found = _ranked(spans, np.floor(position).astype(np.int64))
    below, above = np.append(values.to_numpy(), np.nan)[found[:2]]
    # In halves, since the whole distance between two floats may overflow.
    result: Floats = (below / 2 + (above / 2 - below / 2) * (position % 1)) * 2
    return result


def distinct(spans: Spans) -> Ints:
    return np.array(_ranked(spans.complete(), np.full(len(spans.low), -1))[1][2])


def _ranked(spans: Spans, wanted: Ints) -> tuple[pl.Series, Ints]:
    column = spans.values.to_series()
    values = column.unique().sort()
    codes = column.replace_strict(values, np.arange(len(values)), return_dtype=pl.Int64)
    found = np.full((3, len(wanted)), -1)
    tree, counts = np.zeros((2, len(values) + 1), np.int64)
    _slide(np.array(codes, np.int64), spans.low, spans.high, wanted, tree, counts, found)
    return values, found


@kernel
def _slide(
    codes: Ints, low: Ints, high: Ints, wanted: Ints, tree: Ints, counts: Ints, found: Ints2D
) -> None:
    """Find each span's codes of rank `wanted` and the next, and its number of different codes.

    A Fenwick tree counts the codes in the current span, so each row enters and leaves once.
    """
    start = end = different = 0
    for span in range(len(low)):
        for row in range(start, min(low[span], end)):
            different += _count(tree, counts, codes[row], -1)
        for row in range(max(end, low[span]), high[span]):
            different += _count(tree, counts, codes[row], 1)
        start, end = low[span], high[span]
        found[2, span] = different
        if wanted[span] >= 0 and end > start:
            found[0, span] = _select(tree, wanted[span])
            found[1, span] = _select(tree, min(wanted[span] + 1, end - start - 1))


@inlined
def _count(tree: Ints, counts: Ints, code: int, change: int) -> int:
    node = code + 1
    while node < len(tree):
        tree[node] += change
        node += node & -node
    counts[code] += change
    return change if counts[code] == max(change, 0) else 0


@inlined
def _select(tree: Ints, rank: int) -> int:
    code, step = 0, 1
    while step * 2 < len(tree):
        step *= 2
    while step:
        if code + step < len(tree) and tree[code + step] <= rank:
            code += step
            rank -= tree[code]
        step //= 2
    return code


def tallies(spans: Spans) -> Iterator[tuple[int, pl.DataFrame]]:
    """For a run of windows at a time: how many they are, and a row for each combination of values
    that one of them has: its `window` within the run, its `count`, and the values `0`, `1`…"""
    spans = spans.complete()
    values = spans.values.rename({name: str(i) for i, name in enumerate(spans.values.columns)})
    different = values.unique().with_row_index("code")
    coded = values.join(different, values.columns, maintain_order="left")["code"]
    codes = np.array(coded, np.int64)
    most = np.minimum(spans.high - spans.low, len(different))
    cuts = np.flatnonzero(np.diff(np.cumsum(most) // _CELLS_AT_ONCE)) + 1
    for a, b in pairwise([0, *cuts.tolist(), len(most)]):
        counts, held, places = np.zeros((3, len(different)), np.int64)
        out = np.empty((3, most[a:b].sum()), np.int64)
        cells = _tally(codes, spans.low[a:b], spans.high[a:b], counts, held, places, out)
        window, code, count = out[:, :cells]
        tally = pl.DataFrame({"window": window, "count": count.astype(np.float64)})
        yield b - a, tally.hstack(different.drop("code")[code])


@kernel
def _tally(
    codes: Ints, low: Ints, high: Ints, counts: Ints, held: Ints, places: Ints, out: Ints2D
) -> int:
    """`held` lists the codes in the current span, and `places` says where in it each one is."""
    start = end = different = cells = 0
    for span in range(len(low)):
        for row in range(start, min(low[span], end)):
            counts[codes[row]] -= 1
            if not counts[codes[row]]:
                different -= 1
                places[held[different]] = places[codes[row]]
                held[places[codes[row]]] = held[different]
        for row in range(max(end, low[span]), high[span]):
            if not counts[codes[row]]:
                held[different], places[codes[row]] = codes[row], different
                different += 1
            counts[codes[row]] += 1
        start, end = low[span], high[span]
        for i in range(different):
            out[0, cells], out[1, cells], out[2, cells] = span, held[i], counts[held[i]]
            cells += 1
    return cells
