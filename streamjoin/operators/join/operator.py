"""The join operator: lateness, the store, bands, tables and outer rows, for every algorithm."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import FORM, KEY, OURS, Batch
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Floats, Ints
from streamjoin.operators.base import Output, Setup, State, Stateful
from streamjoin.operators.join.compared import NestedLoop, SortMerge
from streamjoin.operators.join.handshake import Handshake
from streamjoin.operators.join.hashed import AMJoin, MJoin
from streamjoin.operators.join.results import assemble
from streamjoin.operators.join.store import RESULTS_AT_ONCE, Algorithm, Probe, Store
from streamjoin.operators.join.tables import Table
from streamjoin.operators.rowwise import Condition
from streamjoin.operators.values import BatchValues
from streamjoin.operators.waiting import Waiting
from streamjoin.plan.joins import JoinPlan
from streamjoin.windows.durations import END, START

_MATCHED, _RANK = OURS + "matched", OURS + "rank"
_NO_LIMITS = np.empty((0, 0), np.int64)


class Join(Stateful):
    def __init__(self, plan: JoinPlan, setup: Setup) -> None:
        self._plan, self._setup, self._window = plan, setup, plan.window
        self._ports = range(plan.streams)
        self._outer = {"inner": (), "left": (0,), "full": self._ports}[plan.how]
        self._where = None if plan.where is None else Condition(plan.where, plan.keys[0])
        self._widths = [width * setup.ranked for width in setup.order_widths[: plan.streams]]
        self.order_width = (sum(self._widths) + len(plan.names)) * setup.ranked
        window = plan.window
        if self._outer and window.timed:
            self.lag = max(0, *(window.reach(port)[1] for port in self._outer))
        elif self._outer and window.forget < END:
            self.lag = window.forget
        self._forms: list[str | None] = [None] * plan.streams
        self._clear()

    def _clear(self) -> None:
        plan, name = self._plan, self._plan.choice()[0]
        watched = bool(self._outer) or name == "amjoin"
        store = self._store = Store(plan.window, self._widths, len(plan.bands), watched=watched)
        bands, keyed = list(plan.bands.values()), bool(plan.keys[0])
        self.algorithm: Algorithm
        if name == "handshake":
            remedy, threads = plan.remedy, plan.threads
            self.algorithm = Handshake(store, bands, keyed=keyed, remedy=remedy, threads=threads)
        elif name in ("sort-merge", "nested-loop"):
            self.algorithm = (SortMerge if name == "sort-merge" else NestedLoop)(
                store, bands, keyed=keyed
            )
        else:
            self.algorithm = AMJoin(store) if name == "amjoin" else MJoin(store)
        self._waiting = [Waiting() for _ in self._ports]
        self._tables = [Table() for _ in plan.names[plan.streams :]]
        self.broadcast = tuple(f"table {i}" for i in range(len(self._tables)))

    def needs(self, port: int) -> Sequence[str]:
        origins = filter(None, map(self.origin_of, self._where.needs if self._where else ()))
        used = [column for owner, column in origins if owner == port]
        return (
            [*used, *self._plan.bands] if port in self._ports or self._plan.streams == 1 else used
        )

    def origin_of(self, column: str) -> tuple[int, str] | None:
        return self._plan.origin_of(column)

    def forget(self, port: int) -> None:
        self._tables[port - self._plan.streams] = Table()

    def process(self, port: int, batch: Batch) -> Output:
        if port not in self._ports:
            self._tables[port - self._plan.streams].update(batch)
            return
        self._forms[port] = self._forms[port] or batch.form
        if self._window.kind not in ("bounded", "lookup"):
            batch = yield from batch.on_time(batch.time, self.watermark)
        if self._plan.bands:
            values = BatchValues(batch.rows)
            self._bands(values, len(batch))
            batch = yield from batch.without(values.faults)
        if self._window.last:
            # An empty frame tells the store of new columns, which outer rows have as nulls.
            if not set(batch.rows.columns) <= set(self._store.sides[port].rows.header.columns):
                self._store.sides[port].rows.add(batch.rows.clear())
            self._waiting[port].add(batch)
            return
        start = self._insert(port, batch, self._store.keys.number(batch.key_texts()), None)
        yield from self._match([Probe(port, start, _NO_LIMITS)])

    def _bands(self, values: BatchValues, rows: int) -> Floats:
        read = [values.numbers(column) for column in self._plan.bands]
        return np.column_stack(read) if read else np.empty((rows, 0))

    def _insert(self, port: int, batch: Batch, keys: Ints, ranks: Ints | None) -> int:
        bands = self._bands(BatchValues(batch.rows), len(batch))
        start = self._store.add(port, batch, keys, ranks, bands)
        self.algorithm.insert(port, start)
        return start

    def advance(self, watermark: int) -> Output:
        ending, self.watermark = watermark == END > self.watermark, watermark
        released = {p: b for p in self._ports if (b := self._waiting[p].release(watermark))}
        if released:
            yield from self._match(self._rank(released))
        for port in self._ports:
            gone = self._store.expire(port, watermark)
            if len(gone):
                self.algorithm.remove(port, gone)
            alone = gone[~self._store.sides[port].matched[gone]] if port in self._outer else ()
            for at in range(0, len(alone), RESULTS_AT_ONCE):
                yield self._assemble({port: np.asarray(alone[at : at + RESULTS_AT_ONCE])})
        if ending:
            # No rows, so that even an output without results has its columns.
            yield self._assemble({0: np.empty(0, np.int64)})

    def _rank(self, released: Mapping[int, Batch]) -> list[Probe]:
        """Number the rows of a tuple or as-of window in their one order, and store them."""
        asof = self._window.kind == "asof"
        # An as-of row meets the others' rows of its own time, so at a tie it comes last.
        ports = sorted(released, reverse=asof)
        keys = [self._store.keys.number(released[port].key_texts()) for port in ports]
        lengths = [len(each) for each in keys]
        times = np.concatenate([released[port].time for port in ports])
        order = np.argsort(times, kind="stable")
        limits = np.empty((len(times), self._plan.streams), np.int64)
        in_order = np.repeat(ports, lengths)[order], np.concatenate(keys)[order], times[order]
        limits[order] = self._store.count(*in_order)
        probes = []
        for port, numbers, own in zip(
            ports, keys, np.split(limits, np.cumsum(lengths)), strict=False
        ):
            start = self._insert(port, released[port], numbers, own[:, port])
            probes += [Probe(port, start, own)] if port == 0 or not asof else []
        return probes

    def _match(self, probes: Sequence[Probe]) -> Output:
        for found in self._candidates(probes):
            for candidates in self._with_tables(found, self._tables):
                rows = self._in_bands(candidates)
                if not rows.shape[1]:
                    continue
                batch = self._assemble(dict(enumerate(rows)))
                if self._where:
                    passed = np.flatnonzero((yield from self._where.holds(batch)))
                    batch, rows = batch.take(passed), rows[:, passed]
                for port in self._outer:
                    self._store.sides[port].matched[rows[port]] = True
                yield batch

    def _in_bands(self, found: Ints) -> Ints:
        """A table counts in the bands whose columns it has."""
        for band, (name, width) in enumerate(self._plan.bands.items()):
            values = [side.bands[found[port], band] for port, side in enumerate(self._store.sides)]
            for table, rows in zip(self._tables, found[self._plan.streams :], strict=True):
                if (column := json_rows.find(table.take(rows), name)) is not None:
                    values.append(columns.numbers(column)[0])
            found = found[:, np.maximum.reduce(values) - np.minimum.reduce(values) <= width]
        return found

    def _candidates(self, probes: Sequence[Probe]) -> Iterator[Ints]:
        if self._plan.streams > 1:
            return self.algorithm.probe(probes)
        return iter([np.arange(probes[0].start, self._store.sides[0].count)[None]])

    def _with_tables(self, found: Ints, tables: Sequence[Table]) -> Iterator[Ints]:
        if not tables:
            yield found
            return
        for which, rows in tables[0].look_up(self._store.key_texts(0, found[0])):
            yield from self._with_tables(np.vstack([found[:, which], rows]), tables[1:])

    def _assemble(self, found: Mapping[int, Ints]) -> Batch:
        form = next(filter(None, self._forms), None)
        return assemble(self._plan, self._setup, self._store, self._tables, form, found)

    def passed(self) -> int:
        if self.watermark == END or (self._window.kind == "bounded"):
            return END if self.watermark == END else START
        if not self._setup.watched or not self._outer:
            return self.watermark
        if self._window.kind == "time":
            return max(self.watermark - self.lag, START)
        alone = (self._store.unmatched_times(port) for port in self._outer)
        return min(int(times.min(initial=self.watermark)) for times in alone)

    def pending(self) -> int:
        needed = max(waiting.pending() for waiting in self._waiting)
        for port in self._outer:
            times = self._store.unmatched_times(port)
            if len(times) and self._window.timed:
                needed = max(needed, int(self._store.deadlines(port, times).max()) + 1)
            elif len(times) and self._window.forget < END:
                needed = max(needed, int(self._store.seen.max()) + self._window.forget + 1)
        return needed

    def held(self) -> int:
        return sum(side.count for side in self._store.sides) + sum(t.held() for t in self._tables)

    def needed(self) -> int:
        store = self._store
        gone = (
            store.expired(p, slice(side.count), self.watermark)
            for p, side in enumerate(store.sides)
        )
        return sum(int(np.count_nonzero(~each)) for each in gone) + sum(
            t.alive() for t in self._tables
        )

    def size(self) -> int:
        waiting = sum(each.size() for each in self._waiting)
        return self._store.size() + waiting + sum(table.size() for table in self._tables)

    def save(self) -> State:
        store = self._store
        state = {
            "forms": pl.DataFrame(
                {"port": self._ports, FORM: pl.Series(self._forms, dtype=pl.String)}
            )
        }
        used = np.zeros(store.keys.count, np.bool_)
        for port, side in enumerate(store.sides):
            live = np.flatnonzero(~store.expired(port, slice(side.count), self.watermark))
            used[side.key[live]] = True
            rows = columns.detached(side.rows.take(live))
            order = side.order[live] if side.order.shape[1] else np.empty((len(live), 0), np.int64)
            table = Batch(rows, side.time[live], order, store.key_texts(port, live)).to_table()
            extra = [pl.Series(_MATCHED, side.matched[live])]
            extra += [pl.Series(_RANK, side.rank[live])] if self._window.last else []
            state[f"rows {port}"] = table.hstack(extra)
            state[f"waiting {port}"] = self._waiting[port].save()
        if self._window.last:
            keys = np.flatnonzero(used)
            counters = keys if self._window.per_key else np.zeros_like(keys)
            counts = {f"reached {port}": store.reached[counters, port] for port in self._ports}
            state["ranks"] = pl.DataFrame(
                {KEY: store.keys.texts(keys), "seen": store.seen[counters]} | counts
            )
        return state | {f"table {i}": table.save() for i, table in enumerate(self._tables)}

    def restore(self, state: State) -> None:
        self._clear()
        store = self._store
        for port, form in state["forms"].iter_rows():
            self._forms[port] = form or self._forms[port]
        if self._window.last:
            ranks = state["ranks"]
            keys = store.keys.number(ranks[KEY])
            store.count(*np.empty((3, 0), np.int64))
            counters = keys if self._window.per_key else np.zeros_like(keys)
            store.reached[counters] = ranks.drop(KEY, "seen").to_numpy()
            store.seen[counters] = ranks["seen"].to_numpy()
        for port in self._ports:
            table = state[f"rows {port}"]
            batch = Batch.from_table(table)
            ranked = table[_RANK].to_numpy() if self._window.last else None
            self._insert(port, batch, store.keys.number(batch.key_texts()), ranked)
            store.sides[port].matched[: len(table)] = table[_MATCHED].to_numpy()
            self._waiting[port] = Waiting.restored(state[f"waiting {port}"])
        for i, held in enumerate(self._tables):
            held.restore(state[f"table {i}"])
