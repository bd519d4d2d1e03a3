"""The as-of joins that look ahead: to each other input's next row, or to its nearest.

A row of the first input is undecided until every other input has a row at or after it, or `within`
has passed. Between steps all rows lie in state tables, and the store only assembles results.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, TIME, Batch
from streamjoin.kernels.arrays import Flags, Ints, argsort
from streamjoin.operators.base import Output, Setup
from streamjoin.operators.join.cold import Batches
from streamjoin.operators.join.operator import Join
from streamjoin.operators.join.store import MATCHED, RESULTS_AT_ONCE, Probe
from streamjoin.operators.values import BatchValues
from streamjoin.plan import joins
from streamjoin.state.table import Lookup, key_spans
from streamjoin.windows.durations import END, START


class ForwardJoin(Join):
    def __init__(self, node: joins.Join, setup: Setup) -> None:
        super().__init__(node, setup)
        self._held = [setup.state.table(f"undecided rows {port}") for port in self._ports]
        self._within = self._window.reach(0)[1] if self._window.timed else END
        self._nearest = self._window.direction == "nearest"
        self.lag = self._wait(max(self._outer, default=0)) if self._window.timed else 0
        self._partners: Ints = np.empty((0, 0), np.int64)

    def _wait(self, port: int) -> int:
        """How long an input's row may be held. Another's waits for the first's that may meet it."""
        return self._within * (2 if port else 1)

    def _meet(self, batches: Batches) -> Output:
        """Take new rows. Only a row of another input can decide an earlier row of the first."""
        others = [batch.key_texts() for port, batch in batches.items() if port]
        moved = pl.concat(others).unique() if others else pl.Series(dtype=pl.String)
        earlier = self._take(0, moved)
        keys = pl.concat([batch.key_texts() for batch in batches.values()])
        yield from self._decide(earlier, keys, batches, moved)

    def _take(self, port: int, keys: pl.Series) -> pl.DataFrame | None:
        if not (self._held[port] and len(keys)):
            return None
        wanted = keys.unique()
        found = self._held[port].of_keys(Lookup(wanted))
        return found.take(lambda rows: columns.flags(rows[KEY].is_in(wanted.implode())))

    def _expire(self) -> Output:
        for port, table in enumerate(self._held):
            high = END if self.watermark == END else max(self.watermark - self._wait(port), START)
            high = high if self._window.timed or high == END else START
            for span in key_spans([table], high=high) if table.earliest() < high else ():
                if (due := table.between(high=high, keys=span).take()) is None:
                    continue
                if port:
                    self._fill(port, due, None)
                    yield from self._alone(port, np.ones(len(due), np.bool_))
                    self._empty_store()
                else:
                    yield from self._decide(due, due[KEY], {}, due[KEY].clear())

    def _fill(self, port: int, held: pl.DataFrame | None, new: Batch | None) -> None:
        """Put rows in the store, each key's in order."""
        store, batches = self._store, [new] if new else []
        if held is not None and len(held):
            held = held.sort(TIME, maintain_order=True)
            batches.insert(0, Batch.from_table(self._current(port, held)))
        for batch in (each.with_order_width(self._widths[port]) for each in batches):
            bands = self._bands(BatchValues(batch.rows), len(batch))
            store.add(port, batch, store.keys.number(batch.key_texts()), None, bands)
        if held is not None:
            store.sides[port].matched[: len(held)] = held[MATCHED].to_numpy()

    def _decide(
        self, undecided: pl.DataFrame | None, keys: pl.Series, new: Batches, moved: pl.Series
    ) -> Output:
        """Emit the rows whose partners are now known.

        The store has all undecided rows of the `moved` keys.
        """
        for port in self._ports:
            self._fill(port, self._take(port, keys) if port else undecided, new.get(port))
        store, first = self._store, self._store.sides[0]
        key, time = first.key[: first.count], first.time[: first.count]
        timed_out = (time < max(self.watermark - self._within, START)) & self._window.timed
        found = [self._partner(port, key, time) for port in self._ports[1:]]
        decided = np.all([sure for _, sure in found], axis=0) | timed_out | (self.watermark == END)
        partners = np.vstack([np.arange(first.count), *(rows for rows, _ in found)])
        self._partners = partners[:, decided & (partners >= 0).all(axis=0)]
        yield from self._match([])
        yield from self._alone(0, decided)
        self._keep(0, ~decided)
        moved_keys = store.keys.number(moved)
        needed_from = np.full(store.keys.count, START)
        needed_from[moved_keys] = END
        np.minimum.at(needed_from, key[~decided], time[~decided])
        for port in self._ports[1:]:
            needed = self._needed(port, needed_from)
            yield from self._alone(port, ~needed)
            self._keep(port, needed)
        self._empty_store()

    def _partner(self, port: int, key: Ints, time: Ints) -> tuple[Ints, Flags]:
        """Each row's partner so far in an input, or -1; and whether no later row can be."""
        side = self._store.sides[port]
        order = argsort(side.key[: side.count])
        keys, times = np.append(side.key[order], -1), np.append(side.time[order], 0)
        instants = np.unique(side.time[order])
        places = keys[:-1] * (len(instants) + 1) + np.searchsorted(instants, times[:-1])
        after, before = (
            np.searchsorted(places, key * (len(instants) + 1) + np.searchsorted(instants, time, at))
            for at in ("left", "right")
        )
        sure, before = keys[after] == key, before - 1
        chosen, distance = after, np.where(sure, times[after] - time, END)
        if self._nearest:
            back = np.where(keys[before] == key, time - times[before], END)
            chosen, distance = np.where(back <= distance, before, after), np.minimum(back, distance)
        near = (distance < END) & (distance <= self._within)
        return np.where(near, np.append(order, -1)[chosen], -1), sure

    def _needed(self, port: int, needed_from: Ints) -> Flags:
        """The rows from their keys' times on, and for the nearest, each key's last before that."""
        side = self._store.sides[port]
        keys = side.key[: side.count]
        needed: Flags = side.time[: side.count] >= needed_from[keys]
        if self._nearest:
            last = np.full(len(needed_from), -1)
            np.maximum.at(last, keys[~needed], np.flatnonzero(~needed))
            needed[last[last >= 0]] = True
        return needed

    def _candidates(self, probes: Sequence[Probe]) -> Iterator[Ints]:
        for at in range(0, self._partners.shape[1], RESULTS_AT_ONCE):
            yield self._partners[:, at : at + RESULTS_AT_ONCE]

    def _alone(self, port: int, done: Flags) -> Output:
        matched = self._store.sides[port].matched[: len(done)]
        alone = np.flatnonzero(done & ~matched & (port in self._outer))
        for at in range(0, len(alone), RESULTS_AT_ONCE):
            yield self._assemble({port: alone[at : at + RESULTS_AT_ONCE]})

    def _keep(self, port: int, kept: Flags) -> None:
        side, rows = self._store.sides[port], np.flatnonzero(kept)
        if len(rows):
            order = side.order[rows] if side.order.shape[1] else np.empty((len(rows), 0), np.int64)
            batch = Batch(
                side.rows.take(rows), side.time[rows], order, self._store.key_texts(port, rows)
            )
            self._held[port].append(
                batch.to_table().hstack([pl.Series(MATCHED, side.matched[rows])])
            )

    def passed(self) -> int:
        holds = self._setup.watched and not self._setup.late_gaps
        emitting = {0, *self._outer} if holds else ()
        return min([self.watermark, *(self._held[port].earliest() for port in emitting)])

    def pending(self) -> int:
        needed = [waiting.pending() for waiting in self._waiting]
        for port in {0, *self._outer} if self._window.timed else ():
            latest = max(self._held[port].latest(), needed[port] - 1)
            needed += [latest + self._wait(port) + 1] if latest > START else []
        return max(needed)
