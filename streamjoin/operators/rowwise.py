"""Operators that keep nothing. A row keeps its event time and, unless it is replaced, its key."""

import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import Batch, Rejects
from streamjoin.errors import JobError, RunError
from streamjoin.formats import python_rows
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Flags
from streamjoin.operators.base import Operator, Output
from streamjoin.operators.expressions import Expression

Row = dict[str, Any]
ROW_NUMBER = "_row"


class Condition(Expression):
    def holds(self, batch: Batch) -> Generator[Rejects, None, Flags]:
        """Which rows pass. Those on which it cannot be evaluated are rejected."""
        result, faults = self.evaluate(batch.rows)
        verdict = columns.typed(result.to_series())
        if verdict.dtype not in (pl.Boolean, pl.Null):
            raise JobError(f"{self._expression} is not a condition: it is neither true nor false")
        yield from batch.without(faults)
        return columns.flags(verdict.cast(pl.Boolean))


class Filter(Operator):
    def __init__(self, condition: pl.Expr, key: Sequence[str]) -> None:
        self._condition = Condition(condition, key)

    def needs(self, port: int) -> Sequence[str]:
        return self._condition.needs

    def origin_of(self, column: str) -> tuple[int, str] | None:
        return 0, column

    def process(self, port: int, batch: Batch) -> Output:
        passed = yield from self._condition.holds(batch)
        yield batch if passed.all() else batch.take(np.flatnonzero(passed))


class KeyBy(Operator):
    def __init__(self, key: Sequence[str]) -> None:
        self._key = key

    def needs(self, port: int) -> Sequence[str]:
        return self._key

    def origin_of(self, column: str) -> tuple[int, str] | None:
        return 0, column

    def process(self, port: int, batch: Batch) -> Output:
        yield (yield from batch.keyed(self._key))


def _with_key(batch: Batch, rows: pl.DataFrame, key: Sequence[str]) -> Batch:
    """The batch with other columns, and in front of them those of its key that they lack."""
    lost = [name for name in key if json_rows.find(rows, name) is None]
    kept = [json_rows.column(batch.rows, name) for name in lost]
    return replace(batch, rows=columns.frame([*kept, *rows], len(batch)), states=None)


class Compute(Operator):
    """`select`, or `with_columns` if it keeps the other columns."""

    def __init__(self, expressions: Sequence[pl.Expr], key: Sequence[str], *, keep: bool) -> None:
        self._expressions = [Expression(each, key) for each in expressions]
        self._key, self._keep = key, keep
        self._made = {each.meta.output_name(raise_if_undetermined=False) for each in expressions}

    def needs(self, port: int) -> Sequence[str]:
        return [name for each in self._expressions for name in each.needs]

    def origin_of(self, column: str) -> tuple[int, str] | None:
        return (
            (0, column)
            if self._keep and not self._made & {None, column, column.partition(".")[0]}
            else None
        )

    def process(self, port: int, batch: Batch) -> Output:
        computed: dict[str, pl.Series] = {}
        faults: dict[str, Flags] = {}
        for expression in self._expressions:
            result, failed = expression.evaluate(batch.rows)
            if twice := computed.keys() & result.columns:
                raise JobError(f"two expressions are both named {twice.pop()!r}: name one anew")
            computed |= result.to_dict()
            faults |= failed
        kept = batch.rows.to_dict() if self._keep else {}
        rows = pl.DataFrame(kept | computed or None, height=len(batch))
        batch = yield from _with_key(batch, rows, self._key).without(faults)
        yield (yield from batch.keyed(self._key)) if computed.keys() & self._key else batch


def failure(function: Callable[..., Any], error: Exception, batch: Batch, row: int) -> RunError:
    """Names the row on which a user's function raised."""
    reject = next(batch.slice(row, row + 1).without({"": np.ones(1, np.bool_)})).rows("")
    source, position, raw = reject.select("source", "position", "raw").row(0)
    place = f" ({source}, at {position})" if source else ""
    name = getattr(function, "__name__", "your function")
    return RunError(f"{name} raised {error!r} on the row {raw[:1000]}{place}")


class MapRows(Operator):
    def __init__(self, function: Callable[[Row], Any], key: Sequence[str]) -> None:
        self._function, self._key = function, key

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
            rows = python_rows.from_dicts(results)
            yield (yield from _with_key(batch, rows, self._key).keyed(self._key))


class MapBatches(Operator):
    def __init__(self, function: Callable[[pl.DataFrame], Any], key: Sequence[str]) -> None:
        self._function, self._key = function, key

    def process(self, port: int, batch: Batch) -> Output:
        if not len(batch):
            return
        given = columns.plain(batch.rows).with_columns(pl.int_range(len(batch)).alias(ROW_NUMBER))
        try:
            result = self._function(given.clone())
        except Exception as error:
            raise failure(self._function, error, batch, self._culprit(given)) from error
        if not isinstance(result, pl.DataFrame):
            raise JobError(f"map_batches needs a Polars DataFrame, and got {type(result).__name__}")
        if ROW_NUMBER in result:
            origins = result[ROW_NUMBER].to_numpy()
            batch, given = batch.take(origins), given[origins]
        elif len(result) != len(batch) or _reordered(given, result):
            raise JobError(
                f"a map_batches function that drops, adds or reorders rows must keep the column "
                f"{ROW_NUMBER}, which gives each its time"
            )
        # What the function left alone stays as it was read.
        same = [c.name for c in result if c.name in batch.rows and c.equals(given[c.name])]
        rows = columns.foreign(result.drop(ROW_NUMBER, strict=False)).with_columns(batch.rows[same])
        yield (yield from _with_key(batch, rows, self._key).keyed(self._key))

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
