"""What users pass as a DataFrame, as one of Polars."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import polars as pl
import pyarrow as pa

from streamjoin.data import columns
from streamjoin.errors import JobError
from streamjoin.formats import python_rows


def frame_of(given: Any, name: str) -> pl.DataFrame:
    if isinstance(given, pl.DataFrame | pl.LazyFrame):
        rows = columns.foreign(given.lazy().collect())
        objects = (column for column in rows if column.dtype == pl.Object)
        return rows.with_columns(python_rows.column(c.name, c.to_list()) for c in objects)
    if isinstance(given, list | tuple) and all(isinstance(row, Mapping) for row in given):
        return columns.untyped(python_rows.from_dicts(given))
    try:
        if type(given).__module__.partition(".")[0] == "pandas":
            return _from_pandas(given)
        return columns.foreign(pl.DataFrame(given))
    except (TypeError, ValueError, AttributeError, pl.exceptions.PolarsError) as error:
        cause = str(error).partition("\n")[0]
        raise JobError(f"the input {name} is no path, topic or DataFrame: {cause}") from None


def _from_pandas(frame: Any) -> pl.DataFrame:
    """An index that has a name, or that holds times, is a column too."""
    levels = [name for name in frame.index.names if name and name not in frame.columns]
    if levels or (frame.index.dtype.kind == "M" and not frame.index.name):
        frame = frame.reset_index(levels or None)
    made = [_from_pandas_column(str(name), values) for name, values in frame.items()]
    return pl.DataFrame(made or None, height=len(frame))


def _from_pandas_column(name: str, values: Any) -> pl.Series:
    with suppress(pa.ArrowException, OverflowError):
        array = pa.array(values, from_pandas=True)
        # Periods and intervals would become the bare numbers that they are stored as.
        if not isinstance(array.type, pa.ExtensionType):
            return columns.foreign(pl.DataFrame({name: array})).to_series()
    # Arrow takes one type a column, where a spreadsheet leaves words among numbers.
    return python_rows.column(name, values.astype(object).where(values.notna(), None).tolist())
