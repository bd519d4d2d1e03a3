"""Early results: now and then, what a window operator would emit if its input ended here."""

from collections.abc import Callable
from dataclasses import replace

import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, Batch
from streamjoin.operators.base import Output, State, Stateful
from streamjoin.operators.window.base import WindowOperator
from streamjoin.windows.durations import END, START
from streamjoin.windows.engines import RESULTS_AT_ONCE


class EarlyResults(Stateful):
    def __init__(
        self, inner: WindowOperator, fresh: Callable[[], WindowOperator], every: int
    ) -> None:
        """`fresh` makes an operator that can take `inner`'s state, and be run to its end."""
        self.inner, self._fresh, self._every = inner, fresh, every
        self.order_width, self.lag = inner.order_width, inner.lag
        self._changed: list[pl.Series] = []
        self._due = START

    def process(self, port: int, batch: Batch) -> Output:
        if (accepted := (yield from self.inner.accept(batch))) and self.inner.setup.ticks:
            self._changed.append(accepted.key_texts().unique())

    def refresh(self, keys: pl.Series) -> None:
        self._changed.append(keys)

    def advance(self, watermark: int) -> Output:
        self.watermark = watermark
        for each in self.inner.advance(watermark):
            yield _marked(each, final=True) if isinstance(each, Batch) else each

    def tick(self, now: int) -> Output:
        if not self._changed or now < self._due:
            return
        changed, self._changed = pl.concat(self._changed).unique(maintain_order=True), []
        self._due = now + self._every
        hot = self.save()
        for at in range(0, len(changed), RESULTS_AT_ONCE):
            yield from self._finish(changed[at : at + RESULTS_AT_ONCE], hot)

    def _finish(self, keys: pl.Series, hot: State) -> Output:
        copy, wanted = self._fresh(), keys.implode()
        copy.watermark = self.watermark
        copy.restore(
            {
                name: table.filter(table[KEY].is_in(wanted)) if KEY in table else table
                for name, table in hot.items()
            }
        )
        copy.load(self.inner.cold_state_of(keys))
        for each in copy.advance(END):
            if isinstance(each, Batch) and len(each):
                yield _marked(each, final=False)

    def evict(self) -> None:
        self.inner.evict()

    def may_emit_from(self, time: int) -> None:
        self.inner.may_emit_from(time)

    def passed(self) -> int:
        return self.inner.passed()

    def pending(self) -> int:
        return self.inner.pending()

    def size(self) -> int:
        return self.inner.size()

    def tidy(self, *, now: bool = False) -> None:
        self.inner.tidy(now=now)

    def save(self) -> State:
        return self.inner.save()

    def restore(self, state: State) -> None:
        self.inner.watermark = self.watermark
        self.inner.restore(state)


def _marked(batch: Batch, *, final: bool) -> Batch:
    mark = columns.repeated(final, len(batch)).alias("final")
    return replace(batch, rows=batch.rows.hstack([mark]), early=not final)
