"""Aggregates of how often values occur.

Declared categories are counters, which merge. Otherwise a finite window keeps its rows. Either way
they are finished from a tally: a row for each `window` and combination of values (`0`, `1`…) that
it has, with its `count`.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from streamjoin.errors import JobError, is_number
from streamjoin.kernels.arrays import Floats
from streamjoin.windows import spans
from streamjoin.windows.aggregates import MOST_SLOTS, Aggregate, Column, Part, ranks, several
from streamjoin.windows.statistics import distributions

Category = str | int | float | bool

_TEST_FIELDS = ["chi2", "df", "p"]


def _declared(columns: tuple[Column, ...], given: Sequence[Collection[Category]]) -> Part:
    for each in given:
        if isinstance(each, str) or not isinstance(each, Collection) or not len(each):
            raise JobError(f'categories are a list such as ["open", "shut"], not {each!r}')
    # A set's order differs from run to run, and saved counters must find their categories again.
    categories = tuple(tuple(sorted(map(_text, each))) for each in given)
    if any(len(set(each)) < len(each) for each in categories):
        raise JobError(f"a category is named twice in {[list(each) for each in given]}")
    if (cells := math.prod(map(len, categories))) > MOST_SLOTS:
        raise JobError(
            f"these categories need {cells:,} counters, and the limit is {MOST_SLOTS}: "
            "group some, or leave them undeclared on a finite window"
        )
    return Part("tally", columns, categories=categories)


def _text(category: Category) -> str:
    text = str(category).lower() if isinstance(category, bool | np.bool_) else str(category)
    return str(spans.canonical(pl.Series([text])).item())


def _tally(counts: Floats, part: Part) -> pl.DataFrame:
    window, cell = np.nonzero(counts)
    codes = np.unravel_index(cell, tuple(map(len, part.categories)))
    values = {str(i): pl.Series(each)[codes[i]] for i, each in enumerate(part.categories)}
    return pl.DataFrame({"window": window, "count": counts[window, cell]} | values)


def _of_tally(
    name: str,
    part: Part,
    fields: Sequence[str],
    summarise: Callable[[pl.DataFrame], pl.DataFrame],
    *,
    needs_scipy: bool = False,
) -> Aggregate:
    """`summarise` gives the fields, and the `window`, for the windows that have a result."""

    def finish(state: Any) -> list[pl.Series]:
        runs = spans.tallies(state) if part.keeps_rows else [(len(state), _tally(state, part))]
        results = (
            pl.DataFrame({"window": np.arange(windows)}).join(
                summarise(tally), "window", "left", maintain_order="left"
            )
            for windows, tally in runs
        )
        return pl.concat(results).select(fields).get_columns()

    return several(_named(name, part), [part], fields, finish, needs_scipy=needs_scipy)


def _named(name: str, part: Part) -> str:
    """Put the categories in the aggregate's name, so that stored counters never change meaning."""
    return name + "".join(f"[{', '.join(each)}]" for each in part.categories)


def most_common(
    column: Column, k: int, *, categories: Collection[Category] | None = None
) -> Aggregate:
    """The `k` most frequent values, as text, and their counts: `_1`, `_1_count`, `_2`…

    Of values that are as frequent, the first in the order of their text comes first.
    """
    picks = [
        pl.col(source).get(i, null_on_oob=True).alias(rank + suffix)
        for i, rank in enumerate(ranks(k))
        for source, suffix in (("0", ""), ("count", "_count"))
    ]

    def summarise(tally: pl.DataFrame) -> pl.DataFrame:
        ordered = tally.cast({"count": pl.Int64}).sort("count", "0", descending=[True, False])
        return ordered.group_by("window").agg(picks)

    part = Part("labels", (column,)) if categories is None else _declared((column,), [categories])
    made = _of_tally("most_common", part, [each.meta.output_name() for each in picks], summarise)
    return replace(made, dtypes=(pl.String(), pl.Int64()) * k)


def chi2_fit(column: Column, expected: Mapping[Any, float] | Collection[Category]) -> Aggregate:
    """Pearson's test of whether values occur in the `expected` ratio: `_chi2`, `_df` and `_p`.

    `expected` has a weight for each category, or lists categories that are equally likely.
    """
    part = _declared((column,), [expected])
    given = expected if isinstance(expected, Mapping) else dict.fromkeys(expected, 1.0)
    if len(given) < 2 or not all(is_number(w) and 0 < w < math.inf for w in given.values()):
        raise JobError(f"chi2_fit needs two or more categories with weights above 0, not {given}")
    weights = np.array([given[each] for each in sorted(given, key=_text)], np.float64)

    def finish(counts: Floats) -> list[Floats]:
        due = counts.sum(axis=1, keepdims=True) * weights / weights.sum()
        chi2 = ((counts - due) ** 2 / due).sum(axis=1)
        df = np.where(np.isnan(chi2), np.nan, len(weights) - 1)
        return [chi2, df, distributions.chi2_p_value(chi2, df)]

    return several(_named("chi2_fit", part), [part], _TEST_FIELDS, finish, needs_scipy=True)


def chi2_test(
    x: Column,
    y: Column,
    *,
    x_categories: Collection[Category] | None = None,
    y_categories: Collection[Category] | None = None,
    yates: bool = True,
) -> Aggregate:
    """Pearson's test of whether two columns are independent: `_chi2`, `_df` and `_p`.

    Only the categories that a window has count. Yates' correction applies to two by two.
    """
    if x_categories is not None and y_categories is not None:
        part = _declared((x, y), [x_categories, y_categories])
    elif x_categories is None and y_categories is None:
        part = Part("labels", (x, y))
    else:
        raise JobError("chi2_test takes both x_categories and y_categories, or neither")
    return _of_tally(
        "chi2_test", part, _TEST_FIELDS, lambda t: _independence(t, yates), needs_scipy=True
    )


def _independence(tally: pl.DataFrame, yates: bool) -> pl.DataFrame:
    count, margins, n = pl.col("count"), pl.col("margins"), pl.col("n")
    tally = tally.with_columns(
        margins=count.sum().over("window", "0") * count.sum().over("window", "1"),
        n=count.sum().over("window"),
    )
    rows, columns = (pl.col(name).n_unique().cast(pl.Float64) for name in "01")
    # A cell that no row is in adds what is expected of it.
    unseen = pl.when(pl.len() < rows * columns).then(n.first() ** 2 - margins.sum()).otherwise(0)
    tables = tally.group_by("window").agg(
        chi2=((count - margins / n) ** 2 / (margins / n)).sum() + unseen / n.first(),
        df=(rows - 1) * (columns - 1),
        apart=(count - margins / n).abs().max(),
    )
    tables = tables.filter(pl.col("df") > 0)
    chi2, df, apart = (tables[name].to_numpy() for name in ("chi2", "df", "apart"))
    if yates:
        # In two by two, every cell is as far from what is expected of it.
        chi2 = np.where(df == 1, chi2 * np.maximum(1 - 0.5 / apart, 0) ** 2, chi2)
    return tables.with_columns(chi2=chi2, p=distributions.chi2_p_value(chi2, df))
