"""The rows that a join has evicted, and which of them must come back.

A row comes back to the store when a new row may meet it, or when it is due to be emitted alone.
So the algorithms only ever see the store. In a tuple or as-of window a key leaves and comes back
whole, with its ranks.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import FORM, KEY, TIME, Batch
from streamjoin.operators.base import State
from streamjoin.operators.join.store import MATCHED, RANK
from streamjoin.plan.joins import JoinWindow
from streamjoin.state.store import StateStore
from streamjoin.state.table import Lookup, Selection, key_spans, next_stop
from streamjoin.windows.durations import END, START

Batches = Mapping[int, Batch]


class ColdRows:
    def __init__(
        self, window: JoinWindow, inputs: int, outer: Sequence[int], state: StateStore
    ) -> None:
        self._window, self._piece_bytes = window, state.budget.piece_bytes
        self._rows = [state.table(f"rows {port}") for port in range(inputs)]
        # These must be emitted as they expire. The others are dropped unread.
        self.unmatched = {port: state.table(f"unmatched {port}") for port in outer}
        self._ranks = state.table("ranks")
        self._tables = [
            *((f"rows {port}", table) for port, table in enumerate(self._rows)),
            *((f"rows {port}", table) for port, table in self.unmatched.items()),
            ("ranks", self._ranks),
        ]

    def __bool__(self) -> bool:
        return any(table for _, table in self._tables)

    def add(self, saved: State) -> None:
        for port, table in enumerate(self._rows):
            rows = saved[f"rows {port}"].drop(FORM)
            if port in self.unmatched:
                self.unmatched[port].append(rows.filter(~rows[MATCHED]))
                rows = rows.filter(rows[MATCHED])
            if not table:
                table.clear()
            table.append(rows)
        if self._window.last:
            self._ranks.append(saved["ranks"].rename({"seen": TIME}))

    def last_seen(self) -> int:
        return self._ranks.latest()

    def reached_by(self, batches: Batches) -> Iterator[tuple[Batches, State]]:
        """New rows with the evicted rows that they may meet, in pieces that fit in memory.

        In a time window, the rows are one input's.
        """
        lookup, found = self._find(batches)
        if sum(each.nbytes() for _, each in found) <= 2 * self._piece_bytes:
            yield batches, self._take(found)
            return
        weights = np.zeros(len(lookup.order))
        for _, each in found:
            each.weigh(weights)
        # The first query of a key bears the weight of all rows that its others also want.
        piece_of = np.empty(len(weights), np.int64)
        piece_of[lookup.order] = np.cumsum(weights) // self._piece_bytes
        by_port = np.split(piece_of, np.cumsum([len(batch) for batch in batches.values()]))
        for number in np.unique(piece_of):
            piece = {
                port: batch.take(rows)
                for (port, batch), pieces in zip(batches.items(), by_port, strict=False)
                if len(rows := np.flatnonzero(pieces == number))
            }
            yield piece, self._take(self._find(piece)[1])

    def _find(self, batches: Batches) -> tuple[Lookup, list[tuple[str, Selection]]]:
        window = self._window
        if window.last:
            return self._find_keys(pl.concat([batch.key_texts() for batch in batches.values()]))
        ((port, batch),) = batches.items()
        if window.timed:
            back, ahead = window.reach(port)
            start = batch.time if window.step == 1 else batch.time // window.step * window.step
            lookup = Lookup(batch.key_texts(), start + (window.step - 1 - back), start + ahead + 1)
        else:
            lookup = Lookup(batch.key_texts())
        others = (each for each in self._tables if each[0] != f"rows {port}")
        return lookup, [(name, table.of_keys(lookup)) for name, table in others]

    def _find_keys(self, keys: pl.Series) -> tuple[Lookup, list[tuple[str, Selection]]]:
        lookup = Lookup(keys)
        return lookup, [(name, table.of_keys(lookup)) for name, table in self._tables]

    def _take(self, found: Sequence[tuple[str, Selection]]) -> State:
        """As `Store.save` gives them, but without the tables that would be empty."""
        frames: dict[str, list[pl.DataFrame]] = {}
        for name, selection in found:
            if (rows := selection.take()) is not None:
                frames.setdefault(name, []).append(rows)
        taken = {name: columns.concat(each) for name, each in frames.items()}
        for name, rows in taken.items():
            if name == "ranks":
                taken[name] = rows.rename({TIME: "seen"})
                continue
            rows = rows.sort(RANK) if self._window.last else rows
            taken[name] = rows.hstack([columns.repeated(None, len(rows), pl.String).alias(FORM)])
        return taken

    def due(self, watermark: int) -> Iterator[State]:
        """Pieces that hold every unmatched row that has expired. Each is to be expired in turn."""
        if watermark == END:
            for port, table in self.unmatched.items():
                for span in key_spans([table]):
                    yield self._take([(f"rows {port}", table.between(keys=span))])
            for _, table in self._tables:
                table.clear()
            return
        window = self._window
        horizons = [self._horizon(port, watermark) for port in range(len(self._rows))]
        timers = [(f"rows {port}", table, horizons[port]) for port, table in self.unmatched.items()]
        if window.forget < END:
            timers.append(("ranks", self._ranks, max(watermark - window.forget, START)))
        for name, table, horizon in timers:
            while table and table.earliest() < horizon:
                # Finding rows by time is a scan, so those that are soon due come too.
                soon = table.between(high=next_stop([table]))
                if not window.last:
                    yield self._take([(name, soon)])
                elif (rows := soon.read()) is not None:
                    yield self._take(self._find_keys(rows[KEY])[1])
        for table, horizon in zip(self._rows, horizons, strict=True):
            # It goes back only if an edit has lengthened the window.
            table.horizon = table.horizon if window.last else START
            table.expire(horizon)
        self._ranks.expire(min(horizons))

    def _horizon(self, port: int, watermark: int) -> int:
        """The time before which an input's rows have expired."""
        window = self._window
        if not window.timed:
            return START
        steps = -((window.reach(port)[1] - watermark) // window.step)
        return min(max(steps * window.step, START), END)
