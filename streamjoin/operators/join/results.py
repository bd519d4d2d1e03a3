"""Turning the row numbers that an algorithm found into a join's result rows."""

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np
import polars as pl

from streamjoin.data.batch import OURS, Batch, no_order
from streamjoin.errors import JobError
from streamjoin.formats import times
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.base import Setup
from streamjoin.operators.join.store import Store
from streamjoin.operators.join.tables import TableRows
from streamjoin.plan.joins import JoinPlan
from streamjoin.windows.durations import START


def assemble(
    plan: JoinPlan,
    setup: Setup,
    store: Store,
    tables: Sequence[TableRows],
    form: str | None,
    found: Mapping[int, Ints],
) -> Batch:
    """`found` has the row numbers of each input that takes part. The others' columns are null."""
    lead = min(found)
    length = len(found[lead])
    time = reduce(
        np.maximum, (s.time.take(found[p]) for p, s in enumerate(store.sides) if p in found)
    )
    front: list[pl.Series] = []
    rest: list[pl.Series] = []
    takers = [side.rows.take for side in store.sides] + [table.take for table in tables]
    for port, (take, key) in enumerate(zip(takers, plan.keys, strict=True)):
        rows = take(found[port]) if port in found else take(found[lead][:0]).clear(length)
        if port == lead:
            front = [
                json_rows.column(rows, a).alias(b) for a, b in zip(key, plan.keys[0], strict=True)
            ]
        rest += [
            c.alias(f"{plan.names[port]}_{c.name}")
            for c in rows
            if c.name not in key and not c.name.startswith(OURS)
        ]
    if plan.time and plan.time not in plan.keys[0]:
        written = time + (time % 1_000 == 999) if plan.of_windows else time
        front.append(times.write(plan.time, written, form, setup.timezone))
    try:
        rows = pl.DataFrame(front + rest or None, height=length)
    except pl.exceptions.DuplicateError:
        names = [column.name for column in front + rest]
        twice = next(name for name in names if names.count(name) > 1)
        raise JobError(f"the join would have two columns {twice!r}: name an input anew") from None
    key_text = store.key_texts(lead, found[lead]) if plan.keys[0] else None
    order = _order(store, len(tables), found) if setup.ranked else no_order(length)
    return Batch(rows, time, order, key_text, form)


def _order(store: Store, tables: int, found: Mapping[int, Ints]) -> Ints:
    """Results of equal time follow the order of their first input's rows, then the second's."""
    length = len(found[min(found)])
    ranks = []
    for port, side in enumerate(store.sides):
        if port in found:
            ranks += [side.time[found[port]], side.order[found[port]]]
        else:
            ranks.append(np.full((length, 1 + side.order.shape[1]), START))
    ports = range(len(store.sides), len(store.sides) + tables)
    return np.column_stack([*ranks, *(found.get(port, np.full(length, -1)) for port in ports)])
