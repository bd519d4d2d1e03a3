"""Aggregates beside each row: a window that slides by one row makes them, and the rows wait."""

from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import Batch
from streamjoin.data.keys import Keys
from streamjoin.operators.base import Output, Setup, State, Stateful
from streamjoin.operators.waiting import Waiting, stops
from streamjoin.operators.window.build import build
from streamjoin.plan import over

_ROWS = "rows"


class Over(Stateful):
    def __init__(self, node: over.Over, setup: Setup) -> None:
        self.order_width, self._peers = setup.order_widths[0], node.peers
        self._names = node.as_reduce.spec.columns
        self._waiting = Waiting(setup.state.table(_ROWS, by_key=False), self.order_width)
        # It is given each row's place for its order, and gives that back as its result's.
        inner = replace(setup, order_widths=(1,), ranked=True, watched=False, rolled_up=False)
        self._window = build(node.as_reduce.spec, inner)
        self._store = setup.state

    def process(self, port: int, batch: Batch) -> Output:
        self._waiting.add((yield from batch.on_time(batch.time, self.watermark)))

    def advance(self, watermark: int) -> Output:
        for stop in stops([self._waiting], watermark):
            batch = self._waiting.release(stop)
            if batch:
                numbered = replace(batch, order=np.arange(len(batch))[:, None], origin=None)
                yield from self._window.process(0, numbered)
            self.watermark, results = max(stop, self.watermark), []
            for made in self._window.advance(self.watermark):
                if isinstance(made, Batch):
                    results += [made] * bool(len(made))
                else:
                    yield made
            if batch and results:
                yield self._beside(batch, Batch.concat(results))
            if stop < watermark:
                self._store.fit(self)

    def _beside(self, batch: Batch, results: Batch) -> Batch:
        """The rows, each with its window's aggregates. One that the window rejected is left out."""
        found = np.argsort(results.order[:, 1])
        if len(found) < len(batch):
            batch = batch.take(results.order[found, 1])
        if self._peers:
            known = Keys()
            keys = known.number(batch.key_texts())
            instants = np.cumsum(np.diff(batch.time, prepend=batch.time[:1]) != 0)
            _, peers = np.unique(instants * known.count + keys, return_inverse=True)
            last = np.zeros(len(batch), np.int64)
            np.maximum.at(last, peers, np.arange(len(batch)))
            found = found[last[peers]]
        added = columns.take(
            pl.DataFrame([results.rows[n] for n in self._names]), columns.index(found)
        )
        return replace(batch, rows=batch.rows.with_columns(added), origin=None)

    def pending(self) -> int:
        return self._waiting.pending()

    def held(self) -> int:
        return self._window.held()

    def needed(self) -> int:
        return self._window.needed()

    def size(self) -> int:
        return self._waiting.size() + self._window.size()

    def evict(self) -> None:
        self._waiting.evict()
        self._window.evict()

    def save(self) -> State:
        return self._window.save() | {_ROWS: self._waiting.save()}

    def restore(self, state: State) -> None:
        self._waiting.restore(state[_ROWS])
        self._window.watermark = self.watermark
        self._window.restore({name: rows for name, rows in state.items() if name != _ROWS})
