"""Other copies of a step's operator, and moving keys' state between them as a rescale would."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, TIME, Batch
from streamjoin.kernels.arrays import Flags
from streamjoin.operators.base import Output, State, Stateful
from streamjoin.state.store import HotPart, StateStore
from streamjoin.state.table import Lookup, Selection, StateTable
from streamjoin.windows.durations import START

# Moving a key costs as much as the whole hot part, so a larger one is evicted first.
_MOST_HOT_BYTES = 16 << 20


class Section(StateStore):
    """The tables of one of several operators in a step's store, which keeps to the budget."""

    def __init__(self, whole: StateStore, prefix: str) -> None:
        super().__init__(whole.budget)
        self._whole, self._prefix = whole, prefix

    def table(self, name: str, *, by_key: bool = True) -> StateTable:
        self.tables[name] = self._whole.table(self._prefix + name, by_key=by_key)
        return self.tables[name]

    def fit(self, hot: HotPart) -> None:
        if hot.size() > self.budget.limit // 3:
            self.evict(hot)

    def evict(self, hot: HotPart) -> None:
        hot.evict()


@dataclass(frozen=True)
class Instance:
    operator: Stateful
    # Its own state tables, by the names that it gave them.
    tables: dict[str, StateTable]

    def _selections(self, keys: pl.Series | None) -> dict[str, Selection]:
        lookup = None if keys is None else Lookup(keys)
        return {
            name: table.of_keys(lookup) if lookup and table.by_key else table.between()
            for name, table in self.tables.items()
            if table and name not in self.operator.broadcast
        }

    def _saved(self) -> State:
        if self.operator.size() > _MOST_HOT_BYTES:
            self.operator.evict()
        return self.operator.save()

    def copy(self, keys: pl.Series | None) -> tuple[State, State]:
        """The hot and the cold state of these keys, or of all."""

        def own(rows: pl.DataFrame) -> pl.DataFrame:
            return rows.filter(_among(rows, keys)) if KEY in rows else rows

        shared = self.operator.broadcast
        hot = {name: own(rows) for name, rows in self._saved().items() if name not in shared}
        found = {name: each.read() for name, each in self._selections(keys).items()}
        return hot, {name: own(rows) for name, rows in found.items() if rows is not None}

    def start_from(self, other: "Instance", keys: pl.Series | None) -> None:
        hot, cold = other.copy(keys)
        for name, table in self.tables.items():
            table.clear()
            table.horizon = other.tables[name].horizon
        self.operator.watermark = other.operator.watermark
        self.operator.restore(hot)
        self._append(cold)

    def replace(self, keys: pl.Series | None, hot: State, cold: State) -> None:
        """Replace the state of these keys, or of all, with a copy taken at the same watermark."""
        if keys is None or not self.operator.swap(keys, hot):
            self._replace_hot(keys, hot)
        for selection in self._selections(keys).values():
            selection.take(lambda rows: _among(rows, keys))
        self._append(cold)

    def _replace_hot(self, keys: pl.Series | None, hot: State) -> None:
        state = self._saved()
        for name, new in hot.items():
            old = state[name]
            old = old.filter(~_among(old, keys)) if KEY in old else old
            both = columns.concat([rows for rows in (old, new) if len(rows)] or [old])
            if KEY in both:
                # Even with no rows, a table tells an operator of its input's columns.
                lacking = [column for column in old.clear(len(both)) if column.name not in both]
                both = both.hstack(lacking)
            state[name] = both
        self.operator.restore(state)

    def _append(self, cold: State) -> None:
        for name, rows in cold.items():
            self.tables[name].append(rows)

    def latest(self) -> int:
        """An upper bound on the times of the rows that have gone into its state."""
        own = (rows for n, rows in self.operator.save().items() if n not in self.operator.broadcast)
        hot = (int(rows[TIME].to_numpy().max(initial=START)) for rows in own if TIME in rows)
        cold = (selection.table.latest() for selection in self._selections(None).values())
        return max(self.operator.watermark, self.operator.pending() - 1, *hot, *cold)


def _among(rows: pl.DataFrame, keys: pl.Series | None) -> Flags:
    if keys is None or not len(rows):
        return np.ones(len(rows), np.bool_)
    return columns.flags(rows[KEY].is_in(keys.implode()))


class Replica:
    """A second copy of a step's operator.

    For a rollup it includes the finer windows that feed it.
    """

    def __init__(self, chain: Sequence[Instance]) -> None:
        self.chain = chain
        self.last = chain[-1]

    def process(self, port: int, batch: Batch) -> Output:
        return self._onward(0, self.chain[0].operator.process(port, batch))

    def advance(self, watermarks: Sequence[int]) -> Output:
        for place, (each, watermark) in enumerate(zip(self.chain, watermarks, strict=True)):
            reached = max(watermark, each.operator.watermark)
            yield from self._onward(place, each.operator.advance(reached))

    def advance_all(self, watermark: int) -> Output:
        return self.advance([watermark] * len(self.chain))

    def _onward(self, place: int, output: Output) -> Output:
        if place + 1 == len(self.chain):
            yield from output
            return
        for each in output:
            if isinstance(each, Batch):
                yield from self._onward(place + 1, self.chain[place + 1].operator.process(0, each))

    def start_from(self, other: "Replica", keys: pl.Series | None) -> None:
        for own, theirs in zip(self.chain, other.chain, strict=True):
            own.start_from(theirs, keys)

    def save(self, prefix: str) -> State:
        return {
            f"{prefix}{place} {name}": rows
            for place, each in enumerate(self.chain)
            for name, rows in each.operator.save().items()
        }

    def restore(self, prefix: str, state: State, watermark: int) -> None:
        for place, each in enumerate(self.chain):
            own = f"{prefix}{place} "
            each.operator.watermark = watermark
            each.operator.restore({n[len(own) :]: t for n, t in state.items() if n.startswith(own)})


# Makes a step's operator anew, on the given store; and for a rollup, with the states it needs.
Factory = Callable[[StateStore, bool], Stateful]


def replica(factories: Sequence[Factory], stores: Sequence[StateStore]) -> Replica:
    return Replica(
        [
            Instance(make(store, place + 1 < len(stores)), store.tables)
            for place, (make, store) in enumerate(zip(factories, stores, strict=True))
        ]
    )
