"""Early results: now and then, what a window operator would emit if its input ended here."""

from collections.abc import Callable
from dataclasses import replace

import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, Batch
from streamjoin.operators.base import Output, State, Stateful
from streamjoin.operators.window.base import WindowOperator
from streamjoin.windows.durations import END, START


class EarlyResults(Stateful):
    def __init__(self, inner: WindowOperator, fresh: Callable[[], Stateful], every: int) -> None:
        """`fresh` makes an operator that can take `inner`'s state, and be run to its end."""
        self.inner, self._fresh, self._every = inner, fresh, every
        self.order_width, self.lag = inner.order_width, inner.lag
        self._changed: list[pl.Series] = []
        self._due = START

    def process(self, port: int, batch: Batch) -> Output:
        if accepted := (yield from self.inner.accept(batch)):
            self._changed.append(accepted.key_texts().unique())

    def advance(self, watermark: int) -> Output:
        self.watermark = watermark
        for each in self.inner.advance(watermark):
            yield _marked(each, final=True) if isinstance(each, Batch) else each

    def tick(self, now: int) -> Output:
        if not self._changed or now < self._due:
            return
        changed, self._changed = pl.concat(self._changed).implode(), []
        self._due = now + self._every
        copy = self._fresh()
        copy.watermark = self.watermark
        copy.restore(
            {
                name: table.filter(table[KEY].is_in(changed)) if KEY in table else table
                for name, table in self.save().items()
            }
        )
        for each in copy.advance(END):
            if isinstance(each, Batch) and len(each):
                yield _marked(each, final=False)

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
