"""A join without a bound in time, on input that goes on and may retract.

Rows and retractions alike meet the rows that the other inputs hold, and give results or
retractions of them. An outer row keeps count of its matches, and stands alone while it has none.
"""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, Batch, Rejects, no_order
from streamjoin.data.keys import Keys
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.base import Output, Setup
from streamjoin.operators.rowwise import Condition
from streamjoin.operators.updating.base import (
    RESULTS_AT_ONCE,
    Rows,
    UpdatingOperator,
    own_columns,
)
from streamjoin.plan import updating

_MATCHES = OURS + "matches"
# By input: rows, and which of them take part in each result.
_Parts = Mapping[int, tuple[pl.DataFrame, Ints]]


class RegularJoin(UpdatingOperator):
    def __init__(self, node: updating.RegularJoin, setup: Setup) -> None:
        super().__init__(node, setup)
        self._plan = plan = node.plan
        self._sides = [Rows(setup.state.table(f"rows {port}")) for port in range(plan.streams)]
        self._outer = {"inner": (), "left": (0,), "full": (0, 1)}[plan.how]
        self._where = (
            None
            if plan.where is None
            else Condition(plan.where, node.schema, setup.timezone, setup.trials)
        )

    def take(self, port: int, batch: Batch) -> Output:
        retracts, table = batch.retracts, Rows.of(batch, retractable=self.retractable)
        own = self._sides[port].withdraw(table) if retracts else table
        if own is None or not len(own):
            return
        keys = own[KEY].unique()
        others = {
            other: side.take(keys) if other in self._outer else side.read(keys)
            for other, side in enumerate(self._sides)
            if other != port
        }
        met = {other: rows for other, rows in others.items() if rows is not None}
        inputs = {port: own} | met
        counts = {each: np.zeros(len(inputs[each]), np.int64) for each in inputs}
        results: list[Batch] = []
        for found in _combinations(inputs) if len(met) == len(others) else ():
            made = self._assembled({each: (inputs[each], found[each]) for each in inputs})
            passed = yield from self._matching(replace(made, retracts=retracts))
            for each in self._outer:
                counts[each] += np.bincount(found[each][passed], minlength=len(counts[each]))
            results.append(replace(made.take(passed), retracts=retracts))
            if not self._outer:
                yield results.pop()
        if port in self._outer:
            own = own.with_columns(pl.Series(_MATCHES, counts[port]))
            results += self._alone(port, own, counts[port] == 0, retracts=retracts)
        for other in met.keys() & self._outer:
            before = met[other][_MATCHES].to_numpy()
            after = before - counts[other] if retracts else before + counts[other]
            changed = (before == 0) != (after == 0)
            results += self._alone(other, met[other], changed, retracts=not retracts)
            self._sides[other].add(met[other].with_columns(pl.Series(_MATCHES, after)))
        if not retracts:
            self._sides[port].add(own)
        # A consumer should see a row go before its replacement comes.
        yield from sorted(results, key=lambda each: not each.retracts)

    def _matching(self, batch: Batch) -> Generator[Rejects, None, Ints]:
        if not self._where:
            return np.arange(len(batch))
        passed, faults = self._where.verdicts(batch.rows)
        yield from batch.rejected({} if batch.retracts else faults)
        return np.flatnonzero(passed)

    def _alone(
        self, port: int, table: pl.DataFrame, which: np.ndarray, *, retracts: bool
    ) -> list[Batch]:
        # Segments give their keys in an order of their own.
        rows = table.filter(which).sort(KEY, maintain_order=True)
        made = self._assembled({port: (rows, np.arange(len(rows)))})
        return [replace(made, retracts=retracts)] if len(rows) else []

    def _assembled(self, parts: _Parts) -> Batch:
        """An input that takes no part has no columns, and later steps read those as null."""
        plan, lead = self._plan, min(parts)
        made: list[pl.Series] = []
        for port, (table, which) in sorted(parts.items()):
            rows, key = columns.take(own_columns(table), columns.index(which)), plan.keys[port]
            if port == lead:
                pairs = zip(key, plan.keys[0], strict=True)
                made += [json_rows.column(rows, own).alias(name) for own, name in pairs]
            made += [c.alias(f"{plan.names[port]}_{c.name}") for c in rows if c.name not in key]
        table, which = parts[lead]
        keys, length = table[KEY][which] if plan.keys[0] else None, len(which)
        time = np.zeros(length, np.int64)
        return Batch(columns.frame(made, length), time, no_order(length), keys, self.form)


def _combinations(inputs: Mapping[int, pl.DataFrame]) -> Iterator[dict[int, Ints]]:
    """Row numbers for each way to take a row of one key from every input, in the first's order."""
    known = Keys()
    (first, keys), *rest = ((port, known.number(rows[KEY])) for port, rows in inputs.items())
    sizes = {port: np.bincount(own, minlength=known.count) for port, own in rest}
    starts = {port: np.cumsum(each) - each for port, each in sizes.items()}
    orders = {port: np.argsort(own, kind="stable") for port, own in rest}
    ways = np.prod([each[keys] for each in sizes.values()], axis=0)
    ends = np.cumsum(ways)
    for at in range(0, int(ends[-1]), RESULTS_AT_ONCE):
        numbers = np.arange(at, min(at + RESULTS_AT_ONCE, int(ends[-1])))
        rows = np.searchsorted(ends, numbers, "right")
        found, left, key = {first: rows}, numbers - (ends - ways)[rows], keys[rows]
        for port, order in orders.items():
            left, place = np.divmod(left, sizes[port][key])
            found[port] = order[starts[port][key] + place]
        yield found
