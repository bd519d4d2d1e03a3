"""Operators that call a function of the user's on rows."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import Batch
from streamjoin.errors import JobError, RunError
from streamjoin.formats import python_rows
from streamjoin.kernels.arrays import Ints
from streamjoin.operators import kinds
from streamjoin.operators.base import Output, Setup
from streamjoin.operators.rowwise import Rekeying

Row = dict[str, Any]
ROW_NUMBER = "_row"


def failure(function: Callable[..., Any], error: Exception, batch: Batch, row: int) -> RunError:
    """Names the row on which a user's function raised."""
    reject = next(batch.slice(row, row + 1).without({"": np.ones(1, np.bool_)})).rows("")
    source, position, raw = reject.select("source", "position", "raw").row(0)
    place = f" ({source}, at {position})" if source else ""
    name = getattr(function, "__name__", "your function")
    return RunError(f"{name} raised {error!r} on the row {raw[:1000]}{place}")


class MapRows(Rekeying):
    def __init__(self, function: Callable[[Row], Any], key: Sequence[str], setup: Setup) -> None:
        super().__init__(key, setup)
        self._function = function

    def process(self, port: int, batch: Batch) -> Output:
        results: list[Row] = []
        origins: list[int] = []
        for number, row in enumerate(python_rows.to_dicts(batch.rows)):
            try:
                result = self._function(row)
                several = () if result is None else [result] if isinstance(result, dict) else result
                for each in several:
                    if not isinstance(each, Mapping):
                        raise TypeError("map_rows needs a dict, a list of dicts or None")
                    results.append(dict(each))
                    origins.append(number)
            except Exception as error:
                raise failure(self._function, error, batch, number) from error
        if results:
            batch = batch.take(np.array(origins))
            rows = columns.untyped(python_rows.from_dicts(results))
            yield (yield from self._keyed(self._with_key(batch, rows)))


class MapBatches(Rekeying):
    def __init__(
        self, function: Callable[[pl.DataFrame], Any], key: Sequence[str], setup: Setup
    ) -> None:
        super().__init__(key, setup)
        self._function = function

    def process(self, port: int, batch: Batch) -> Output:
        if not len(batch):
            return
        parts = [
            self._mapped(batch, given) for given in kinds.frames(batch.rows, self._setup.inputs[0])
        ]
        origins, rows = (
            np.concatenate([part[0] for part in parts]),
            columns.concat([part[1] for part in parts]),
        )
        if len(parts) > 1:
            order = np.argsort(origins, kind="stable")
            origins, rows = origins[order], columns.take(rows, columns.index(order))
        if not np.array_equal(origins, np.arange(len(batch))):
            batch = batch.take(origins)
        yield (yield from self._keyed(self._with_key(batch, rows)))

    def _mapped(self, batch: Batch, some: tuple[Ints, pl.DataFrame]) -> tuple[Ints, pl.DataFrame]:
        """The function's results for some of the rows, and the row that each came from."""
        members, given = some
        given = given.with_columns(pl.int_range(len(members)).alias(ROW_NUMBER))
        try:
            result = self._function(given.clone())
        except Exception as error:
            raise failure(self._function, error, batch, members[self._culprit(given)]) from error
        if not isinstance(result, pl.DataFrame):
            raise JobError(f"map_batches needs a Polars DataFrame, and got {type(result).__name__}")
        if ROW_NUMBER in result:
            origins = result[ROW_NUMBER].to_numpy()
            members, given = members[origins], given[origins]
        elif len(result) != len(given) or _reordered(given, result):
            raise JobError(
                f"a map_batches function that drops, adds or reorders rows must keep the column "
                f"{ROW_NUMBER}, which gives each its time"
            )
        # What the function left alone stays as it was read.
        alone = [
            c.name
            for c in result
            if c.name in batch.rows and c.equals(given[c.name], check_dtypes=True)
        ]
        same = columns.take(batch.rows[alone], columns.index(members))
        return members, columns.foreign(result.drop(ROW_NUMBER, strict=False)).with_columns(same)

    def _culprit(self, given: pl.DataFrame) -> int:
        """A row that makes the function raise, found by halves; failing that, the first tried."""
        while len(given) > 1:
            half = len(given) // 2
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._function(given[:half])
            except Exception:
                given = given[:half]
            else:
                given = given[half:]
        return int(given[ROW_NUMBER][0])


def _reordered(given: pl.DataFrame, result: pl.DataFrame) -> bool:
    shared = [c.name for c in result if given.schema.get(c.name) == c.dtype]
    before, after = given[shared], result[shared]
    return not before.equals(after) and before.hash_rows().sort().equals(after.hash_rows().sort())
