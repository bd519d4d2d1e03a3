"""Lists and JSON containers, from their members and the offsets between them."""

import numpy as np
import polars as pl
import pyarrow as pa

from streamjoin.data import columns
from streamjoin.kernels.arrays import Ints


def lists(values: pl.Series, offsets: Ints) -> pl.Series:
    return pl.Series(
        pa.LargeListArray.from_arrays(pl.Series(offsets).to_arrow(), values.to_arrow())
    )


def members(column: pl.Series) -> tuple[pl.Series, Ints]:
    """The members of lists, and the offsets between them. A null counts as an empty list."""
    lengths = column.list.len().fill_null(0).to_numpy()
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    return column.explode(empty_as_null=False, keep_nulls=False), offsets


def tokens(values: pl.Series) -> tuple[pl.Series, Ints]:
    """The pieces of compact JSON: a name with its colon, a string, a mark, or any other value."""
    token = r'"(?:[^"\\]|\\.)*":?|[\[\]{},]|[^"\[\]{},]+'
    return members(values.cast(pl.String).str.extract_all(token))


def untokenised(pieces: pl.Series, offsets: Ints) -> pl.Series:
    return lists(pieces, offsets).list.join("").cast(columns.JSON)


def joined(members: pl.Series, offsets: Ints, brackets: str) -> pl.Series:
    """Members are JSON: values for `[]`, and for `{}` each a name, a colon and a value."""
    inside = lists(members.cast(pl.String).fill_null("null"), offsets).list.join(",")
    return (brackets[0] + inside + brackets[1]).cast(columns.JSON)
