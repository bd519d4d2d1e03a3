"""Operators that keep nothing. A row keeps its event time and, unless it is replaced, its key."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import Batch, Rejects
from streamjoin.errors import JobError
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Flags, Ints
from streamjoin.operators.base import Operator, Output, Setup
from streamjoin.operators.expressions import Expression
from streamjoin.operators.keying import keyed
from streamjoin.operators.together import Together
from streamjoin.plan import rowwise


class Condition(Expression):
    use = "bool"

    def truth(
        self, rows: pl.DataFrame, times: Mapping[str, Ints] = {}
    ) -> tuple[pl.Series, dict[str, Flags]]:
        """True, false or null; and the rows on which it cannot be evaluated, by the reason."""
        result, faults = self.single(rows, times)
        verdict = columns.typed(result)
        if verdict.dtype != pl.Boolean and verdict.null_count() < len(verdict):
            raise JobError(f"{self.term} is not a condition: it is neither true nor false")
        return verdict.cast(pl.Boolean, strict=False), faults

    def verdicts(
        self, rows: pl.DataFrame, times: Mapping[str, Ints] = {}
    ) -> tuple[Flags, dict[str, Flags]]:
        """The same, with null as false."""
        verdict, faults = self.truth(rows, times)
        return columns.flags(verdict), faults

    def holds(
        self, batch: Batch, times: Mapping[str, Ints] = {}
    ) -> Generator[Rejects, None, Flags]:
        """Which rows pass. Those on which it cannot be evaluated are rejected."""
        passed, faults = self.verdicts(batch.rows, times)
        yield from batch.rejected(faults)
        return passed


class Filter(Operator):
    def __init__(self, condition: pl.Expr, setup: Setup) -> None:
        self._condition = Condition(condition, setup.inputs[0], setup.timezone, setup.trials)
        self._setup = setup

    def process(self, port: int, batch: Batch) -> Output:
        passed = yield from self._condition.holds(batch, self._setup.times_of(batch))
        yield batch if passed.all() else batch.take(np.flatnonzero(passed))


class Prefilter(Operator):
    def __init__(self, node: rowwise.Prefilter, setup: Setup) -> None:
        self._condition = Condition(node.condition, node.renamed, setup.timezone)
        self._columns = node.columns

    def process(self, port: int, batch: Batch) -> Output:
        renamed = (json_rows.column(batch.rows, own).alias(n) for n, own in self._columns.items())
        passed, faults = self._condition.verdicts(columns.frame(renamed, len(batch)))
        kept = np.any([passed, *faults.values()], axis=0)
        yield batch if kept.all() else batch.take(np.flatnonzero(kept))


class Union(Operator):
    def __init__(self, setup: Setup) -> None:
        self._width, self._ranked = max(setup.order_widths), setup.ranked

    def process(self, port: int, batch: Batch) -> Output:
        order = batch.with_order_width(self._width).order
        if self._ranked:
            order = np.column_stack([order, np.full(len(batch), port)])
        yield replace(batch, order=order, states=None)


class Rekeying(Operator):
    """An operator that may give a row another key."""

    def __init__(self, key: Sequence[str], setup: Setup) -> None:
        self._key, self._setup = key, setup

    def _keyed(self, batch: Batch) -> Generator[Rejects, None, Batch]:
        return keyed(batch, self._key, self._setup.key_text)

    def _with_key(self, batch: Batch, rows: pl.DataFrame) -> Batch:
        """The batch with other columns, and in front of them those of its key that they lack."""
        lost = [name for name in self._key if json_rows.find(rows, name) is None]
        if kept := [json_rows.column(batch.rows, name) for name in lost]:
            rows = columns.frame([*kept, *rows], len(batch))
        return replace(
            batch, rows=rows if rows.width else columns.frame([], len(batch)), states=None
        )


class KeyBy(Rekeying):
    def process(self, port: int, batch: Batch) -> Output:
        yield (yield from self._keyed(batch))


class Compute(Rekeying):
    """`with_columns` or `select`."""

    def __init__(self, node: rowwise.WithColumns, setup: Setup) -> None:
        super().__init__(node.key, setup)
        self._expressions = [
            Expression(each, setup.inputs[0], setup.timezone, setup.trials)
            for each in node.expressions
        ]
        self._together = Together(self._expressions, setup)
        self._keeps, self._changes_key = not isinstance(node, rowwise.Select), node.changes_key

    def process(self, port: int, batch: Batch) -> Output:
        computed: dict[str, pl.Series] = {}
        faults: dict[str, Flags] = {}
        times = self._setup.times_of(batch)
        done = self._together.evaluate(batch.rows, times)
        for expression in self._expressions:
            if expression in done:
                made = {done[expression].name: done[expression]}
            else:
                result, failed = expression.evaluate(batch.rows, times)
                made, faults = result.to_dict(), faults | failed
            if twice := computed.keys() & made.keys():
                raise JobError(f"two expressions are both named {twice.pop()!r}: name one anew")
            computed |= made
        kept = batch.rows.to_dict() if self._keeps else {}
        rows = columns.frame((kept | computed).values(), len(batch))
        failed_rows = yield from batch.rejected(faults)
        batch = self._with_key(batch, rows)
        batch = batch.take(np.flatnonzero(~failed_rows)) if failed_rows.any() else batch
        yield (yield from self._keyed(batch)) if self._changes_key else batch
