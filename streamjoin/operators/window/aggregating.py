"""The window function of `reduce`: rows into states, and states into the aggregates' columns."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import Batch
from streamjoin.kernels.arrays import Flags
from streamjoin.operators.base import Setup
from streamjoin.operators.expressions import Expression
from streamjoin.operators.values import BatchValues
from streamjoin.operators.window import gaps, user_aggregates
from streamjoin.operators.window.accumulators import States
from streamjoin.operators.window.base import Results, WindowFunction, WindowOperator
from streamjoin.operators.window.kept import by_key
from streamjoin.plan.keyed import part_of
from streamjoin.plan.reductions import Reduction
from streamjoin.windows import holding
from streamjoin.windows.aggregates import Aggregate, Part
from streamjoin.windows.engines import Closed
from streamjoin.windows.layout import identity


class Aggregating(WindowFunction):
    def __init__(self, reduction: Reduction, setup: Setup) -> None:
        self._reduction = reduction
        self._used = {identity(column): column for column, _ in reduction.reads}
        self._expressions = {
            name: Expression(column, setup.inputs[0], setup.timezone, setup.trials)
            for name, column in self._used.items()
            if not isinstance(column, str)
        }
        kinds = {part.kind for part in reduction.parts if part.keeps_rows}
        self.keeps_rows, self.needs_order = bool(kinds), "numbers" in kinds
        self.needs_repeats = kinds != {"texts"}
        self._input_types: dict[str | int, pl.DataType] = {}
        self._header: list[pl.Series] | None = None
        # Rows that earlier steps held at an edit lack what an aggregate that it added may read.
        self._since = {
            name: setup.parts_since[part]
            for name, each in reduction.aggregates.items()
            if (part := part_of(each)) in setup.parts_since and reduction.window.size != "all"
        }

    def read(
        self, operator: WindowOperator, batch: Batch
    ) -> tuple[States, list[pl.Series], dict[str, Flags]]:
        zone, spellings = operator.setup.timezone, self._reduction.times
        values = BatchValues(batch.rows, self._expressions, operator.form, zone, spellings)
        states = operator.accumulators.lift(values, batch.time, batch.order)
        kept = [
            (
                pl.Series(values.numbers(column), nan_to_null=True)
                if part.kind == "numbers"
                else values.texts(column)
            ).alias(name)
            for part in operator.layout.kept
            for name, column in zip(operator.layout.kept_names(part), part.columns, strict=True)
        ]
        for name, column in self._used.items() if self._header is None else ():
            if (dtype := values.column(column).dtype) != pl.Null:
                self._input_types[name] = dtype
        return states, kept, values.faults

    def kept_in(self, operator: WindowOperator, table: pl.DataFrame) -> list[pl.Series]:
        return [
            table.get_column(name, default=columns.repeated(None, len(table)))
            .cast(pl.Float64 if part.kind == "numbers" else pl.String)
            .alias(name)
            for part in operator.layout.kept
            for name in operator.layout.kept_names(part)
        ]

    def results(self, operator: WindowOperator, closed: Closed) -> Iterator[Results]:
        grouped, back = by_key(closed) if self.keeps_rows else (closed, None)
        spans = operator.kept.of(grouped) if self.keeps_rows else None
        states = operator.accumulators.fetch(grouped.states)

        def read(part: Part) -> tuple[Any, Flags]:
            if spans and part.keeps_rows:
                fine = np.zeros(len(closed.key), np.bool_)
                return spans.select(operator.layout.kept_names(part)), fine
            found, overflowed = operator.accumulators.read(part, states)
            if part.kind == "held":
                held = holding.within(found, grouped.start, grouped.end)
                return held, ~np.isfinite(held.area)
            return found, overflowed

        values, faults = [], {}
        for name, aggregate in self._reduction.aggregates.items():
            with np.errstate(all="ignore"):
                result, overflowed = self._finish(aggregate, read, operator)
            unknown = np.any(
                [operator.accumulators.is_unknown(part, states.slots) for part in aggregate.parts],
                0,
            )
            if name in self._since:
                unknown = unknown | (grouped.start <= self._since[name])
            reason = f"overflow: {name}={aggregate} is too large for its type"
            faults[reason] = overflowed & ~unknown
            for column in user_aggregates.as_columns(name, result):
                if aggregate.is_amount and self._reduction.fill in ("previous", "linear"):
                    column = gaps.zeroed(column, column.is_null().to_numpy())
                column = columns.without(column, unknown)
                whole = column.dtype.is_integer() and aggregate.typed
                interpolated = whole and self._reduction.fill == "linear"
                values.append(columns.exact(column)[0] if interpolated else column)
        if back is not None:
            values = [column[back] for column in values]
            faults = {reason: flagged[back] for reason, flagged in faults.items()}
        self._header = self._header or [column.clear() for column in values]
        yield Results(closed, operator.layout.order(closed.states), values, faults)

    def _finish(
        self,
        aggregate: Aggregate,
        read: Callable[[Part], tuple[Any, Flags]],
        operator: WindowOperator,
    ) -> tuple[Any, Flags]:
        """What `finish` returns, and in which windows anything has overflowed."""
        if aggregate.inputs:
            given, overflows = zip(
                *(self._finish(each, read, operator) for each in aggregate.inputs.values()),
                strict=True,
            )
            result, overflowed = user_aggregates.call(
                aggregate, given, self._reduction, operator.setup.timezone
            )
            return result, np.any([overflowed, *overflows], axis=0)
        parts, overflows = zip(*map(read, aggregate.parts), strict=True)
        result = aggregate.finish(*parts)
        for column in result.values() if isinstance(result, dict) else [result]:
            overflows += (np.isinf(column),) if isinstance(column, np.ndarray) else ()
        return result, np.any(overflows, axis=0)

    def expect(self, header: list[pl.Series]) -> None:
        self._header = self._header or header

    def trust(self) -> None:
        for each in self._expressions.values():
            each.trusted()

    def header(self) -> list[pl.Series]:
        if self._header is not None:
            return self._header
        types = self._reduction.types(lambda c: self._input_types.get(identity(c), pl.Null()))
        return [pl.Series(name, dtype=dtype or pl.Float64) for name, dtype in types.items()]
