"""Giving a retraction the columns that its row had, which may have depended on its batch."""

import json

import polars as pl

from streamjoin.data.batch import KEY, OURS, Batch
from streamjoin.operators.base import Output, Setup
from streamjoin.operators.updating.base import Rows, UpdatingOperator
from streamjoin.plan import updating

_COLUMNS = OURS + "columns"


class Remember(UpdatingOperator):
    def __init__(self, node: updating.Remember, setup: Setup) -> None:
        super().__init__(node, setup)
        self._rows, self._is_keyed = Rows(setup.state.table("rows")), bool(node.key)

    def take(self, port: int, batch: Batch) -> Output:
        table = Rows.of(batch, retractable=True)
        if not batch.retracts:
            names = pl.lit(json.dumps(batch.rows.columns), pl.Categorical)
            self._rows.add(table.with_columns(names.alias(_COLUMNS)))
            yield from self.results(batch.rows, batch.key, retracts=False)
        elif (found := self._rows.withdraw(table)) is not None:
            for rows in found.partition_by(_COLUMNS):
                own = pl.DataFrame([rows[name] for name in json.loads(rows[_COLUMNS][0])])
                yield from self.results(own, rows[KEY] if self._is_keyed else None, retracts=True)
