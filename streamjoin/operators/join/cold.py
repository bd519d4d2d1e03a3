"""The rows that a join has evicted, and which of them must come back.

A row comes back to the store when a new row may meet it, or when it is due to be emitted alone.
So the algorithms only ever see the store. In a tuple or as-of window a key leaves and comes back
whole, with its ranks.
"""

from collections.abc import Iterator, Mapping, Sequence
from weakref import WeakSet

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import FORM, KEY, TIME, Batch
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.base import State
from streamjoin.operators.join.store import RANK, Store
from streamjoin.plan.joins import JoinWindow
from streamjoin.state.segment import HASH, Segment, ordering
from streamjoin.state.store import StateStore
from streamjoin.state.table import Lookup, Selection, StateTable, key_spans, next_stop
from streamjoin.windows.durations import END, START

Batches = Mapping[int, Batch]
# Rows of state tables, each with its name in `Store.save`.
Found = Sequence[tuple[str, Selection]]

# Hashes have 31 bits, of which so many choose a slot of `_Latest`.
_SLOT_BITS = 17


class _Latest:
    """Bounds on the time of each key's latest evicted row, which spare most rows a lookup."""

    def __init__(self) -> None:
        self._by_slot: Ints | None = None
        # Of any other segment, restored or merged, only its own latest time is known.
        self._noted: WeakSet[Segment] = WeakSet()

    def note(self, run: Sequence[Segment]) -> None:
        if self._by_slot is None:
            self._by_slot = np.full(1 << _SLOT_BITS, START)
        for segment in run:
            np.maximum.at(self._by_slot, segment.hashes >> 31 - _SLOT_BITS, segment.times)
            self._noted.add(segment)

    def of(self, hashes: Ints, tables: Sequence[StateTable]) -> Ints | int:
        others = (s.latest for table in tables for s in table.segments() if s not in self._noted)
        latest = max(others, default=START)
        if self._by_slot is None:
            return latest
        bounds: Ints = np.maximum(self._by_slot.take(hashes >> 31 - _SLOT_BITS), latest)
        return bounds


class ColdRows:
    def __init__(
        self, window: JoinWindow, inputs: int, outer: Sequence[int], state: StateStore
    ) -> None:
        self._window, self._piece_bytes = window, state.budget.piece_bytes
        self._rows = [state.table(f"rows {port}") for port in range(inputs)]
        # These must be emitted as they expire. The others are dropped unread.
        self.unmatched = {port: state.table(f"unmatched {port}") for port in outer}
        self._ranks = state.table("ranks")
        self._latest = [_Latest() for _ in range(inputs)]
        self._tables = [
            *((f"rows {port}", table) for port, table in enumerate(self._rows)),
            *((f"rows {port}", table) for port, table in self.unmatched.items()),
            ("ranks", self._ranks),
        ]

    def __bool__(self) -> bool:
        return any(table for _, table in self._tables)

    def add(self, store: Store, watermark: int) -> None:
        """All its rows that have not expired."""
        live = [store.live(port, watermark) for port in range(len(self._rows))]
        for port, (table, rows) in enumerate(zip(self._rows, live, strict=True)):
            if port in self.unmatched:
                matched = store.sides[port].matched[rows]
                self._append(self.unmatched[port], store, port, rows[~matched])
                rows = rows[matched]
            if not table:
                table.clear()
            self._append(table, store, port, rows)
        if self._window.last:
            self._ranks.append(store.ranks(live).rename({"seen": TIME}))

    def _append(self, table: StateTable, store: Store, port: int, rows: Ints) -> None:
        """Sorting the rows' numbers first, their columns are copied only once."""
        if not len(rows):
            return
        side = store.sides[port]
        hashes = store.hashes(side.key.take(rows))
        order = ordering(hashes, side.time.take(rows))
        hashed = pl.Series(HASH, hashes.astype(np.uint32).take(order))
        table.append(store.table(port, rows.take(order)).drop(FORM).hstack([hashed]))
        if self._window.kind == "time":
            self._latest[port].note(table.runs[-1])

    def last_seen(self) -> int:
        return self._ranks.latest()

    def reached_by(self, batches: Batches, hashes: Ints) -> Iterator[tuple[Batches, State]]:
        """New rows with the evicted rows that they may meet, in pieces that fit in memory.

        In a time window, the rows are one input's. `hashes` are their keys', input after input.
        """
        asking, found = self._find(batches, hashes)
        if sum(each.nbytes() for _, each in found) <= 2 * self._piece_bytes:
            yield batches, self._take(found)
            return
        weights = np.zeros(len(asking))
        for _, each in found:
            each.weigh(weights)
        # The first query of a key bears the weight of all rows that its others also want.
        piece_of = np.zeros(len(hashes), np.int64)
        piece_of[asking] = np.cumsum(weights) // self._piece_bytes
        by_port = np.split(piece_of, np.cumsum([len(batch) for batch in batches.values()]))
        for number in np.unique(piece_of):
            piece = {
                port: batch.take(rows)
                for (port, batch), pieces in zip(batches.items(), by_port, strict=False)
                if len(rows := np.flatnonzero(pieces == number))
            }
            yield piece, self._take(self._find(piece, hashes[piece_of == number])[1])

    def _find(self, batches: Batches, hashes: Ints) -> tuple[Ints, Found]:
        """Also which of the rows each query is."""
        window = self._window
        if window.last:
            lookup = Lookup(hashes)
            return lookup.order, self._of_keys(lookup)
        ((port, batch),) = batches.items()
        if not window.timed:
            lookup = Lookup(hashes)
            return lookup.order, self._of_keys(lookup, but=f"rows {port}")
        back, ahead = window.reach(port)
        start = batch.time if window.step == 1 else batch.time // window.step * window.step
        low, reaches = start + (window.step - 1 - back), np.zeros(len(batch), np.bool_)
        for other, latest in enumerate(self._latest):
            if other != port:
                tables = [table for name, table in self._tables if name == f"rows {other}"]
                reaches |= low <= latest.of(hashes, tables)
        rows = np.flatnonzero(reaches)
        lookup = Lookup(hashes[rows], low[rows], start[rows] + ahead + 1)
        return rows[lookup.order], self._of_keys(lookup, but=f"rows {port}")

    def _of_keys(self, lookup: Lookup, but: str = "") -> Found:
        return [(name, table.of_keys(lookup)) for name, table in self._tables if name != but]

    def _take(self, found: Found) -> State:
        """As `Store.save` gives them, but without the tables that would be empty."""
        frames: dict[str, list[pl.DataFrame]] = {}
        for name, selection in found:
            if (rows := selection.take()) is not None:
                frames.setdefault(name, []).append(rows)
        # Their text would else keep all of its segment's alive.
        taken = {name: columns.detached(columns.concat(each)) for name, each in frames.items()}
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
                    yield self._take(self._of_keys(Lookup(rows[KEY])))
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
