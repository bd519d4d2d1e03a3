"""Making each retraction just the row that was written.

Worked out anew, its columns might differ: they depend on its batch, and on edits of the job.
"""

import json

import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, OURS, TIME, Batch
from streamjoin.data.keys import group_text, murmur2
from streamjoin.formats.json import json_rows
from streamjoin.operators.base import Output, Setup
from streamjoin.operators.updating.base import Rows, UpdatingOperator, stored_identities
from streamjoin.plan import updating
from streamjoin.plan.nodes import digest

_COLUMNS, _IDENTITY = OURS + "columns", OURS + "identity"


class Remember(UpdatingOperator):
    def __init__(self, node: updating.Remember, setup: Setup) -> None:
        super().__init__(node, setup)
        self._by, self._place, self._is_keyed = node.by, digest(node.place)[:6], bool(node.key)
        identify = _stored_identity if node.by else stored_identities
        self._rows = Rows(setup.state.table("rows"), identify)

    def take(self, port: int, batch: Batch) -> Output:
        table = Rows.of(batch, retractable=not self._by)
        if self._by:
            own = self._place + group_text([json_rows.column(batch.rows, n) for n in self._by])
            table = table.with_columns(own.alias(_IDENTITY), pl.Series(TIME, murmur2(own)))
        # A new row too may find one standing, if an edit has dropped the state that made that.
        if (batch.retracts or self._by) and (found := self._rows.withdraw(table)) is not None:
            for rows in found.partition_by(_COLUMNS):
                written = columns.frame(
                    map(rows.get_column, json.loads(rows[_COLUMNS][0])), len(rows)
                )
                yield from self.results(
                    written, rows[KEY] if self._is_keyed else None, retracts=True
                )
        if not batch.retracts:
            names = pl.lit(json.dumps(batch.rows.columns), pl.Categorical)
            self._rows.add(table.with_columns(names.alias(_COLUMNS)))
            yield from self.results(batch.rows, batch.key, retracts=False)


def _stored_identity(table: pl.DataFrame) -> pl.Series:
    """Rows that were kept for another output, which had no such columns, have none."""
    return table.get_column(_IDENTITY, default=columns.repeated("", len(table))).fill_null("")
