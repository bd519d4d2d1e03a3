"""Aggregates that need a window's rows themselves."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from streamjoin.windows.arrays import Floats, Ints, kernel


@dataclass(frozen=True)
class Spans:
    """Window i is rows low[i] up to high[i], in order. Neither bound ever goes back."""

    values: pl.DataFrame
    time: Ints
    low: Ints
    high: Ints
    end: Ints

    def complete(self) -> "Spans":
        """Without the rows in which a value is missing."""
        if not any(column.has_nulls() for column in self.values):
            return self
        kept = self.values.select(pl.all_horizontal(pl.all().is_not_null())).to_series().to_numpy()
        before = np.concatenate([[0], np.cumsum(kept)])
        return Spans(
            self.values.filter(kept), self.time[kept], before[self.low], before[self.high], self.end
        )


def quantile(spans: Spans, fraction: float) -> Floats:
    spans = spans.complete()
    position = (spans.high - spans.low - 1) * fraction
    values, found = _ranked(spans, np.floor(position).astype(np.int64))
    below, above = np.append(values.to_numpy(), np.nan)[found[:2]]
    result: Floats = below + (above - below) * (position % 1)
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
    codes: Ints, low: Ints, high: Ints, wanted: Ints, tree: Ints, counts: Ints, found: Ints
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


@kernel
def _count(tree: Ints, counts: Ints, code: int, change: int) -> int:
    node = code + 1
    while node < len(tree):
        tree[node] += change
        node += node & -node
    counts[code] += change
    return change if counts[code] == max(change, 0) else 0


@kernel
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


def time_weighted_mean(spans: Spans) -> Floats:
    spans = spans.complete()
    values, means = np.array(spans.values.to_series(), np.float64), np.empty(len(spans.low))
    _weigh(values, spans.time, spans.low, spans.high, spans.end, np.empty(len(values)), means)
    return means


@kernel
def _weigh(
    values: Floats, time: Ints, low: Ints, high: Ints, end: Ints, front: Floats, means: Floats
) -> None:
    """As in the queues of states: suffix sums up to `pivot`, and a running sum from there on."""
    pivot = summed = 0
    back = 0.0
    for span in range(len(low)):
        first, last = low[span], high[span] - 1
        if last < first or end[span] == time[first]:
            means[span] = np.nan if last < first else values[last]
            continue
        if first > pivot or not pivot:
            pivot, summed, back = last, last, 0.0
            front[last] = 0.0
            for row in range(last - 1, first - 1, -1):
                front[row] = front[row + 1] + values[row] * (time[row + 1] - time[row])
        for row in range(summed, last):
            back += values[row] * (time[row + 1] - time[row])
        summed = last
        area = front[first] + back + values[last] * (end[span] - time[last])
        means[span] = area / (end[span] - time[first])
