"""The best few rows of each key in each time window. Rows that cannot be among them are dropped."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import FORM, KEY, ORDER, OURS, TIME, Batch, no_order
from streamjoin.data.numbers import NUMBER
from streamjoin.formats import times
from streamjoin.formats.json import json_rows
from streamjoin.operators.base import Output, Setup, State, Stateful
from streamjoin.operators.expressions import Expression
from streamjoin.operators.values import BatchValues
from streamjoin.plan import top
from streamjoin.plan.reductions import is_text
from streamjoin.state.table import key_spans
from streamjoin.windows.aggregates import Column, plain_name
from streamjoin.windows.durations import END, START
from streamjoin.windows.layout import identity

# In a stored row, TIME is its window's last instant.
_ROW_TIME, _BY, _RANK = OURS + "row_time", OURS + "by ", OURS + "rank"
_LEAST_WORTH_CUTTING = 50_000


class Top(Stateful):
    def __init__(self, node: top.Top, setup: Setup) -> None:
        self._node, self._setup, schema = node, setup, setup.inputs[0]
        self._grid = node.window.grid(setup.timezone)
        self.order_width = node.order_width(setup.order_widths, setup.ranked)
        self._expressions = {
            identity(each): Expression(each, schema, setup.timezone, setup.trials)
            for each in node.by
            if not isinstance(each, str)
        }
        self._times = {name: each.time for name, each in schema.fields.items() if each.time}
        self._cold = setup.state.table("rows")
        self._header: Batch | None = None
        self._hold(None)

    def _hold(self, rows: pl.DataFrame | None) -> None:
        self._frames = [] if rows is None or not len(rows) else [rows]
        self._rows = self._rows_when_cut = sum(map(len, self._frames))
        self._earliest = min((int(f[TIME].to_numpy().min()) for f in self._frames), default=END)

    def process(self, port: int, batch: Batch) -> Output:
        self._header = batch.slice(0, 0)
        zone = self._setup.timezone
        values = BatchValues(batch.rows, self._expressions, batch.form, zone, self._times)
        last = self._grid.bounds(self._grid.windows_of(batch.time)[1])[1] - 1
        ours = [pl.Series(_ROW_TIME, batch.time), pl.Series(TIME, last)]
        for place, column in enumerate(self._node.by):
            ours += (c.alias(f"{_BY}{place} {i}") for i, c in self._compared(values, column))
        present = np.all([values.present(each) for each in self._node.by], axis=0)
        late_by = self.watermark - int(last.min(initial=self.watermark))
        dropped = yield from batch.rejected(
            values.faults | {"late": last < self.watermark}, late_by
        )
        rows = batch.to_table().drop(TIME).hstack(ours)
        if len(rows := rows if (kept := present & ~dropped).all() else rows.filter(kept)):
            self._frames.append(rows)
            self._rows += len(rows)
            self._earliest = min(self._earliest, int(last[kept].min()))
        if self._rows > 2 * self._rows_when_cut + _LEAST_WORTH_CUTTING or len(self._frames) > 200:
            self._hold(self._hot())

    def _compared(self, values: BatchValues, column: Column) -> Iterator[tuple[int, pl.Series]]:
        """Declared text as it is, and anything else as the two floats of an exact number."""
        given = values.column(column)
        if plain_name(column) in self._times and given.dtype in (columns.JSON, pl.String):
            pairs = values.instants(column)
        elif is_text(given.dtype):
            yield 2, given.cast(pl.String)
            return
        else:
            pairs = values.pairs(column, NUMBER if columns.is_untyped(given) else given.dtype)
        yield from enumerate([pl.Series(pairs.high + 0.0), pl.Series(pairs.low + 0.0)])

    def _best(self, rows: pl.DataFrame) -> pl.DataFrame:
        """In order, with their `_RANK`."""
        by = sorted(name for name in rows.columns if name.startswith(_BY))
        order = [name for name in rows.columns if name.startswith(ORDER)]
        highest = [int(name.split(" ")[1]) not in self._node.lowest for name in by]
        ranking = pl.arg_sort_by(
            [TIME, *by, _ROW_TIME, *order],
            descending=[False, *highest, *[False] * (1 + len(order))],
            nulls_last=True,
        )
        best = (
            rows.lazy()
            .select(pl.col(KEY, TIME).gather(ranking), row=ranking)
            .select("row", (pl.int_range(pl.len()).over(KEY, TIME) + 1).alias(_RANK))
            .filter(pl.col(_RANK) <= self._node.n)
            .collect()
        )
        return columns.take(rows, best["row"]).hstack([best[_RANK]])

    def _hot(self) -> pl.DataFrame:
        if not self._frames:
            return pl.DataFrame(schema={KEY: pl.String, TIME: pl.Int64})
        return columns.detached(self._best(columns.concat(self._frames)).drop(_RANK))

    def advance(self, watermark: int) -> Output:
        ending, self.watermark = watermark == END > self.watermark, watermark
        if self._cold and self._cold.earliest() < watermark:
            self.evict()
            for span in key_spans([self._cold], high=watermark):
                if (rows := self._cold.between(high=watermark, keys=span).take()) is not None:
                    yield self._results(self._best(rows))
        elif self._earliest < watermark:
            rows = columns.concat(self._frames)
            closed = rows[TIME] < watermark
            self._hold(rows.filter(~closed))
            yield self._results(self._best(rows.filter(closed)))
        if ending and self._header is not None:
            # No rows, so that even an output without results has its columns.
            none = [pl.Series(name, dtype=pl.Int64) for name in (_ROW_TIME, _RANK)]
            yield self._results(self._header.to_table().hstack(none), self._header.form)

    def _results(self, best: pl.DataFrame, form: str | None = None) -> Batch:
        node, batch = self._node, Batch.from_table(best)
        form, bounds = batch.form or form, self._grid.bounds(self._grid.windows_of(batch.time)[1])
        own = [json_rows.column(batch.rows, name) for name in node.key]
        for name, bound in zip(top.OWN_COLUMNS, bounds, strict=False):
            own.append(times.write(name, bound, form, self._setup.timezone))
        own.append(best[_RANK].alias("rank"))
        rest = (each.alias(node.renamed.get(each.name, each.name)) for each in batch.rows)
        own += [each for each in rest if each.name not in (*node.key, *top.OWN_COLUMNS)]
        order = no_order(len(best))
        if self.order_width:
            before = batch.with_order_width(self.order_width - 2).order
            order = np.column_stack([best[_RANK], best[_ROW_TIME], before])
        return Batch(columns.frame(own, len(best)), batch.time, order, batch.key, form)

    def pending(self) -> int:
        hot = (int(each[TIME].to_numpy().max()) for each in self._frames)
        latest = max(hot, default=START), self._cold.latest()
        return max(latest) + 1 if self._frames or self._cold else START

    def size(self) -> int:
        return int(sum(each.estimated_size() for each in self._frames))

    def evict(self) -> None:
        if self._frames:
            rows = self._hot()
            self._cold.append(rows.with_columns(rows[FORM].cast(pl.Categorical)))
            self._hold(None)

    def save(self) -> State:
        return {"rows": self._hot()}

    def restore(self, state: State) -> None:
        self._hold(state["rows"])
