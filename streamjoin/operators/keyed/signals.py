"""The operator of `lag`, `diff`, `ewma` and the other signals.

A row waits with what each signal has read of it, in the column that the signal's result replaces.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import TIME, Batch, Rejects
from streamjoin.data.numbers import NUMBER
from streamjoin.kernels.arrays import Flags, Floats, Ints, grown
from streamjoin.operators import exact
from streamjoin.operators.base import Operator, Output, Setup
from streamjoin.operators.expressions import Expression
from streamjoin.operators.keyed.base import KeyedOperator
from streamjoin.operators.keyed.carried import Carried
from streamjoin.operators.values import BatchValues
from streamjoin.plan import signals
from streamjoin.plan.signals import Signal
from streamjoin.sensors import signals as kernels
from streamjoin.windows.durations import END
from streamjoin.windows.layout import identity

_RULES = {"diff": kernels.DIFF, "rate": kernels.RATE, "increase": kernels.INCREASE}


class _Memory(ABC):
    """What one signal remembers of each key. Its saved columns begin with its name."""

    def __init__(self, name: str, signal: Signal) -> None:
        self.name, self.signal = name, signal

    @abstractmethod
    def read(self, values: BatchValues) -> pl.Series:
        """Null where the value is missing."""

    @abstractmethod
    def step(self, keys: Ints, time: Ints, read: pl.Series) -> tuple[pl.Series, Flags]:
        """The results, and which of them their type cannot hold."""

    @abstractmethod
    def reserve(self, count: int) -> None: ...

    @abstractmethod
    def columns(self, keys: Ints) -> list[pl.Series]: ...

    @abstractmethod
    def load(self, keys: Ints, table: pl.DataFrame) -> None: ...

    @abstractmethod
    def size(self, count: int) -> int: ...


class _Values(_Memory):
    """Earlier values, as they came."""

    def __init__(self, name: str, signal: Signal) -> None:
        super().__init__(name, signal)
        self._places = range(int(signal.amount) or 1)
        self._carried = Carried(len(self._places))

    def read(self, values: BatchValues) -> pl.Series:
        column = self.signal.column
        return columns.without(values.column(column), ~values.present(column))

    def step(self, keys: Ints, time: Ints, read: pl.Series) -> tuple[pl.Series, Flags]:
        kind, carried, found = self.signal.kind, self._carried, np.empty(len(keys), np.int64)
        present = read.is_not_null().to_numpy() | (kind == "previous")
        first = carried.add(read.to_frame("value"))
        kernels.earlier(keys, present, first, kind == "held", carried.kept, found)
        return carried.take(found).to_series(), np.zeros(len(keys), np.bool_)

    def reserve(self, count: int) -> None:
        self._carried.reserve(count)

    def columns(self, keys: Ints) -> list[pl.Series]:
        nulls = columns.repeated(None, len(keys))
        taken = (self._carried.take(self._carried.kept[keys, place]) for place in self._places)
        return [
            rows.get_column("value", default=nulls).alias(f"{self.name} {place}")
            for place, rows in enumerate(taken)
        ]

    def load(self, keys: Ints, table: pl.DataFrame) -> None:
        for place in self._places:
            if (name := f"{self.name} {place}") in table:
                first = self._carried.add(table[name].to_frame("value"))
                self._carried.kept[keys, place] = first + np.arange(len(keys))

    def size(self, count: int) -> int:
        return self._carried.size()


class _Readings(_Memory):
    """The last number, and its time."""

    def __init__(self, name: str, signal: Signal) -> None:
        super().__init__(name, signal)
        self._last: Floats = np.zeros((0, len(kernels.READING_FIELDS)))
        self._times: Ints = np.zeros(0, np.int64)

    def read(self, values: BatchValues) -> pl.Series:
        column = self.signal.column
        if self.signal.kind == "ewma":
            return pl.Series(values.numbers(column), nan_to_null=True)
        given = values.column(column)
        dtype = self.signal.result_type(given.dtype)
        pairs = values.pairs(column, dtype)
        if given.dtype == NUMBER or given.dtype.is_numeric() or dtype.is_temporal():
            return given
        unfit = np.any([np.isnan(pairs.high), *values.faults.values()], axis=0)
        high = np.where(unfit, np.nan, pairs.high)
        return exact.join(pairs._replace(high=high), NUMBER)[0]

    def step(self, keys: Ints, time: Ints, read: pl.Series) -> tuple[pl.Series, Flags]:
        signal, state = self.signal, (self._last, self._times)
        if signal.kind == "ewma":
            floats = np.array(read.cast(pl.Float64).to_numpy())
            kernels.smooth(float(signal.amount), keys, time, floats, *state)
        else:
            pairs = exact.split(read)[0]
            rollover = exact.pair(signal.amount if signal.kind == "increase" else 0)
            kernels.changes(_RULES[signal.kind], rollover, END, keys, time, *pairs, *state)
            if signal.kind != "rate":
                return exact.join(pairs, signal.result_type(read.dtype))
            floats = pairs.high * signal.amount
        return pl.Series(floats, nan_to_null=True), np.isinf(floats)

    def reserve(self, count: int) -> None:
        self._last, self._times = grown(self._last, count), grown(self._times, count)

    def columns(self, keys: Ints) -> list[pl.Series]:
        fields = [*(self._last[keys, field] for field in kernels.READING_FIELDS), self._times[keys]]
        return [pl.Series(f"{self.name} {i}", each) for i, each in enumerate(fields)]

    def load(self, keys: Ints, table: pl.DataFrame) -> None:
        for i, array in enumerate([*self._last.T, self._times]):
            if (name := f"{self.name} {i}") in table:
                array[keys] = table[name].fill_null(0).to_numpy()

    def size(self, count: int) -> int:
        return 32 * count


class Signals(KeyedOperator):
    def __init__(self, node: signals.Signals, setup: Setup) -> None:
        self._node = node
        self._expressions = {
            identity(each.column): Expression(
                each.column, setup.inputs[0], setup.timezone, setup.trials
            )
            for each in node.signals.values()
            if not isinstance(each.column, str)
        }
        super().__init__(setup)

    def _clear(self) -> None:
        super()._clear()
        self._memories = [
            (_Values if signal.kind in signals.CARRYING else _Readings)(name, signal)
            for name, signal in self._node.signals.items()
        ]

    def _reserve(self, count: int) -> None:
        super()._reserve(count)
        for each in self._memories:
            each.reserve(count)

    def _read(self, batch: Batch) -> Generator[Rejects, None, Batch]:
        values = BatchValues(batch.rows, self._expressions)
        read = [each.read(values).alias(each.name) for each in self._memories]
        late_by = self.watermark - int(batch.time.min(initial=self.watermark))
        faults = values.faults | {"late": batch.time < self.watermark}
        dropped = yield from batch.rejected(faults, late_by)
        batch = replace(batch, rows=columns.frame([*batch.rows, *read], len(batch)), states=None)
        return batch.take(np.flatnonzero(~dropped)) if dropped.any() else batch

    def advance(self, watermark: int) -> Output:
        ending, self.watermark = watermark == END > self.watermark, watermark
        for batch, keys in self._released(watermark):
            yield from self._with_results(batch, keys)
        if ending and self._header is not None:
            yield from self._with_results(self._header, np.empty(0, np.int64))

    def _with_results(self, batch: Batch, keys: Ints) -> Output:
        made, faults, time = [], {}, np.array(batch.time)
        for each in self._memories:
            read = batch.rows.get_column(each.name, default=columns.repeated(None, len(batch)))
            result, unfit = each.step(keys, time, read)
            made.append(result.alias(each.name))
            faults[f"overflow: {each.signal} is too large for its type"] = unfit
        rows = columns.frame([*batch.rows, *made], len(batch))
        yield (yield from replace(batch, rows=rows, origin=None).without(faults))

    def _columns(self, keys: Ints) -> list[pl.Series]:
        return [column for each in self._memories for column in each.columns(keys)]

    def _load_columns(self, keys: Ints, table: pl.DataFrame) -> None:
        self._last[keys] = table[TIME].to_numpy()
        for each in self._memories:
            each.load(keys, table)

    def size(self) -> int:
        return super().size() + sum(each.size(self.labels.keys.count) for each in self._memories)


class DropSignals(Operator):
    def process(self, port: int, batch: Batch) -> Output:
        kept = (each for each in batch.rows if not each.name.startswith(signals.PREFIX))
        yield replace(batch, rows=columns.frame(kept, len(batch)))
