"""Aggregates without a window: a state for each key, of the kind that windows have for a pane.

A retraction is subtracted where every aggregate is a count, a sum or a mean. Otherwise the rows
are kept too, and a key that has lost one is worked out again from the rest.
"""

from collections.abc import Generator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, TIME, Batch, Rejects
from streamjoin.kernels import bytewise
from streamjoin.kernels.arrays import Flags, Floats, Floats2D, Ints, grown
from streamjoin.kernels.compiling import kernel
from streamjoin.operators.base import Output, Setup, State
from streamjoin.operators.expressions import Expression
from streamjoin.operators.updating.base import Rows, UpdatingOperator, append, pieces, taken
from streamjoin.operators.updating.distinct import DistinctValues
from streamjoin.operators.values import BatchValues
from streamjoin.operators.window import saved, user_aggregates
from streamjoin.operators.window.accumulators import Accumulators, States, set_empty
from streamjoin.operators.window.labels import Labels
from streamjoin.plan import updating
from streamjoin.plan.keyed import part_of
from streamjoin.windows import aggregates
from streamjoin.windows.aggregates import Column
from streamjoin.windows.layout import identity
from streamjoin.windows.merging import Rules, merge

_ROWS = OURS + "rows"
_SUBTRACTING = ("count", "tally", "sum", "mean", "texts")
_AHEAD = 8


class _Groups(NamedTuple):
    """Some keys: their numbers, columns, states, and counts of distinct values by its name."""

    keys: Ints
    labels: list[pl.Series]
    slots: Floats
    distinct: dict[str, Ints]


class _Folder:
    """A state for each key, by its number."""

    def __init__(self, accumulators: Accumulators) -> None:
        self._accumulators, self._count = accumulators, 0
        self._states, self._begun = np.zeros((0, accumulators.width)), np.zeros(0, np.bool_)

    def add(self, keys: Ints, slots: Floats) -> None:
        self._count = count = max(self._count, int(keys.max(initial=-1)) + 1)
        self._states, self._begun = grown(self._states, count), grown(self._begun, count)
        _fold(self._accumulators.rules(), self._states, self._begun, keys, slots)

    def slots(self) -> Floats:
        return self._states[: self._count]

    def size(self) -> int:
        return self.slots().nbytes


@kernel
def _fold(rules: Rules, states: Floats2D, begun: Flags, keys: Ints, lifted: Floats2D) -> None:
    for row, key in enumerate(keys):
        coming = keys[min(row + _AHEAD, len(keys) - 1)] * states.shape[1]
        bytewise.prefetch(states, coming)
        bytewise.prefetch(states, coming + lifted.shape[1] - 1)
        if begun[key]:
            merge(rules, states, key, lifted, row)
        else:
            for slot in range(lifted.shape[1]):
                states[key, slot] = lifted[row, slot]
            begun[key] = True


class Totals(UpdatingOperator):
    def __init__(self, node: updating.Totals, setup: Setup) -> None:
        super().__init__(node, setup)
        spec, self._aggregates, self._key = node.as_reduce.spec, node.aggregates, node.key
        self._spec = spec = replace(spec, aggregates={**spec.aggregates, _ROWS: aggregates.count()})
        self._layout = spec.layout(setup.order_widths[0], ranked=False)
        self._expressions = {
            identity(column): Expression(column, setup.inputs[0], setup.timezone, setup.trials)
            for column, _ in spec.reads
            if not isinstance(column, str)
        }
        self._groups, self._rows = setup.state.table("groups"), Rows(setup.state.table("rows"))
        self._subtracts = all(part.kind in _SUBTRACTING for part in spec.parts)
        # Whether it could take retractions with only its states.
        self._trusts = self._subtracts and not node.checks_retractions
        self.retractable |= self._trusts
        self._counted = {
            part_of(each): each.parts[0].columns[0]
            for each in self._aggregates.values()
            if each.parts[0].keeps_rows
        }
        self._distinct = {name: DistinctValues(setup.state.table(name)) for name in self._counted}
        self._labels, self._accumulators = Labels(node.key), Accumulators(self._layout)
        self._clear()

    def _clear(self) -> None:
        """The hot part has only what has changed since the last `commit`."""
        self._labels, self._accumulators = self._labels.emptied(), self._accumulators.emptied()
        self._changes = _Folder(self._accumulators)
        self._shrunk: list[Ints] = []

    def _values(self, batch: Batch) -> BatchValues:
        zone, spellings = self.setup.timezone, self._spec.times
        return BatchValues(batch.rows, self._expressions, self.form, zone, spellings)

    def take(self, port: int, batch: Batch) -> Output:
        keeps_rows = self.retractable and not self._trusts
        if keeps_rows and batch.retracts:
            if (found := self._rows.withdraw(Rows.of(batch, retractable=True))) is None:
                return
            batch = replace(Rows.batch(found), retracts=True)
        batch = batch.with_order_width(self._layout.order_width)
        values = self._values(batch)
        states = self._accumulators.lift(values, batch.time, batch.order)
        counted = {name: _told_apart(values, column) for name, column in self._counted.items()}
        faulty = yield from _faulty(batch, values)
        if faulty.any():
            good = np.flatnonzero(~faulty)
            batch, states = batch.take(good), states.take(good)
            counted = {name: each[good] for name, each in counted.items()}
        keys, sign = self._labels.number(batch), -1 if batch.retracts else 1
        slots = self._accumulators.store(states)
        if keeps_rows and not batch.retracts:
            self._rows.add(Rows.of(batch, retractable=True))
        self._shrunk += [keys] * (batch.retracts and not self._subtracts)
        for part in self._accumulators.parts if batch.retracts else ():
            slots[:, self._layout.slots(part)] *= -1 if part.kind in _SUBTRACTING else 1
        self._changes.add(keys, slots)
        for name, each in counted.items():
            self._distinct[name].add(keys, each, sign)

    def _stored(self, table: pl.DataFrame) -> _Groups:
        states = saved.from_columns(self._layout, table, self._accumulators.parts, ever=True)
        distinct = {name: table[OURS + name].to_numpy() for name in self._distinct}
        labels = list(map(pl.Series.alias, table[self._labels.saved_as], self._key))
        slots = self._accumulators.store(states)
        return _Groups(self._labels.numbers_of(table), labels, slots, distinct)

    def _merged(self, *, last: bool) -> tuple[_Groups | None, _Groups]:
        """The keys that have changed, as they were and as they are. They leave the table."""
        known = self._labels.keys
        keys = np.arange(known.count)
        distinct = {name: each.commit(known, last=last) for name, each in self._distinct.items()}
        table = taken(self._groups, known.texts(keys)) if self._groups else None
        before = None if table is None else self._stored(table)
        labels = self._labels.of(keys)
        if before:
            # A key stays as it was first written, though it may since have come as 7.0 for 7.
            places = keys.copy()
            places[before.keys] = len(keys) + np.arange(len(before.keys))
            both = columns.concat([pl.DataFrame(labels), pl.DataFrame(before.labels)])
            labels = [each[places] for each in both]
            self._changes.add(before.keys, before.slots)
            for name, counts in before.distinct.items():
                distinct[name][before.keys] += counts
        slots = self._changes.slots()
        shrunk = np.unique(np.concatenate([keys[:0], *self._shrunk]))
        if (rows := self._rows.read(known.texts(shrunk))) is not None:
            batch = Rows.batch(rows).with_order_width(self._layout.order_width)
            states = self._accumulators.lift(self._values(batch), batch.time, batch.order)
            numbers, again = known.number(batch.key_texts()), _Folder(self._accumulators)
            again.add(numbers, self._accumulators.store(states))
            remade = np.unique(numbers)
            slots[remade] = again.slots()[remade]
        after, stands = _Groups(keys, labels, slots, distinct), self._count(slots) > 0
        return before, after if stands.all() else _picked(after, stands)

    def _count(self, slots: Floats) -> Floats:
        return slots[:, self._layout.slots(self._spec.aggregates[_ROWS].parts[0]).start]

    def commit(self) -> Output:
        before, after = self._merged(last=False)
        states = self._accumulators.fetch(after.slots)
        texts = self._labels.keys.texts(after.keys)
        table = pl.DataFrame({KEY: texts, TIME: np.zeros(len(after.keys), np.int64)})
        table = table.hstack(list(map(pl.Series.alias, after.labels, self._labels.saved_as)))
        table = table.hstack(saved.to_columns(self._layout, states, self._accumulators.parts))
        table = table.hstack([pl.Series(OURS + name, n) for name, n in after.distinct.items()])
        append(self._groups, table)
        if not self.holds:
            yield from self._differences(before, after)
        self._clear()

    def _differences(self, before: _Groups | None, after: _Groups) -> Output:
        new, faults = self._finished(after)
        changed = np.ones(len(new), np.bool_)
        if before:
            # Segments give their keys in an order of their own.
            before = _picked(before, np.argsort(before.keys))
            old, old_faults = self._finished(before)
            _, then, now = np.intersect1d(before.keys, after.keys, True, return_indices=True)
            same = ~(_any(old_faults, len(old))[then] | _any(faults, len(new))[now])
            for name in self._spec.columns if len(now) else ():
                if name in new:
                    both = columns.concat([old[then][name,], new[now][name,]]).to_series()
                    same &= both[: len(now)].eq_missing(both[len(now) :]).to_numpy()
            gone = ~_any(old_faults, len(old))
            changed[now[same]] = gone[then[same]] = False
            yield from self._emit(before.keys[gone], old.filter(gone), {}, retracts=True)
        faults = {reason: flagged[changed] for reason, flagged in faults.items()}
        yield from self._emit(after.keys[changed], new.filter(changed), faults, retracts=False)

    def finish(self) -> Output:
        groups = self._merged(last=True)[1]
        if not (self._key or len(groups.keys) or self._groups):
            groups = self._of_no_rows()
        yield from self._emit(groups.keys, *self._finished(groups), retracts=False)
        for table in pieces(self._groups):
            self._clear()
            groups = self._stored(table)
            yield from self._emit(groups.keys, *self._finished(groups), retracts=False)
        self._clear()

    def _of_no_rows(self) -> _Groups:
        """The result of no rows. A stream without a key has one even so, with counts of 0."""
        slots, zero = np.zeros((1, self._layout.width)), np.zeros(1, np.int64)
        for part in self._accumulators.parts:
            set_empty(part, slots[:, self._layout.slots(part)], np.ones(1, np.bool_))
        return _Groups(zero, [], slots, dict.fromkeys(self._distinct, zero))

    def _finished(self, groups: _Groups) -> tuple[pl.DataFrame, dict[str, Flags]]:
        states: States = self._accumulators.fetch(groups.slots)
        made, faults = list(groups.labels), {}
        for name, aggregate in self._aggregates.items():
            if aggregate.parts[0].keeps_rows:
                made.append(pl.Series(name, groups.distinct[part_of(aggregate)]))
                continue
            with np.errstate(all="ignore"):
                read = [self._accumulators.read(part, states) for part in aggregate.parts]
                result = aggregate.finish(*(value for value, _ in read))
            reason = f"overflow: {name}={aggregate} is too large for its type"
            faults[reason] = np.any([overflowed for _, overflowed in read], axis=0)
            made += user_aggregates.as_columns(name, result)
        return columns.frame(made, len(groups.keys)), faults

    def _emit(
        self, keys: Ints, rows: pl.DataFrame, faults: dict[str, Flags], *, retracts: bool
    ) -> Output:
        texts = self._labels.keys.texts(keys) if self._key else None
        at = 0
        for batch in self.results(rows, texts, retracts=retracts):
            assert isinstance(batch, Batch)
            own = {reason: flagged[at : at + len(batch)] for reason, flagged in faults.items()}
            at += len(batch)
            yield (yield from batch.without(own))

    def size(self) -> int:
        own = self._labels.size() + self._accumulators.size() + self._changes.size()
        return own + sum(each.size() for each in self._distinct.values())

    def save(self) -> State:
        return super().save() | {"types": self._accumulators.saved_types()}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._accumulators.types = {}
        self._accumulators.learn_saved(state["types"])


def _told_apart(values: BatchValues, column: Column) -> pl.Series:
    given = values.column(column)
    return given if given.dtype == pl.Int64 else values.texts(column)


def _faulty(batch: Batch, values: BatchValues) -> Generator[Rejects, None, Flags]:
    """A row that is retracted was rejected when it came, if at all."""
    if batch.retracts:
        return _any(values.faults, len(batch))
    return (yield from batch.rejected(values.faults))


def _any(faults: dict[str, Flags], length: int) -> Flags:
    flagged: Flags = np.any([np.zeros(length, np.bool_), *faults.values()], axis=0)
    return flagged


def _picked(groups: _Groups, which: Ints | Flags) -> _Groups:
    distinct = {name: counts[which] for name, counts in groups.distinct.items()}
    rows = np.arange(len(groups.keys))[which]
    labels = [each[rows] for each in groups.labels]
    return _Groups(groups.keys[rows], labels, groups.slots[rows], distinct)
