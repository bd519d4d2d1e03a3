"""The join operator: lateness, the store, bands, tables and outer rows, for every algorithm."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import FORM, OURS, Batch
from streamjoin.data.keys import murmur2
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Floats, Ints
from streamjoin.operators.base import Output, Setup, State, Stateful
from streamjoin.operators.join.choosing import Chooser
from streamjoin.operators.join.cold import Batches, ColdRows
from streamjoin.operators.join.hashed import MJoin
from streamjoin.operators.join.results import assemble
from streamjoin.operators.join.sorting import Sorter
from streamjoin.operators.join.store import MATCHED, RANK, RESULTS_AT_ONCE, Probe, Side, Store
from streamjoin.operators.join.tables import TableRows
from streamjoin.operators.join.versions import JoinTables
from streamjoin.operators.rowwise import Condition
from streamjoin.operators.values import BatchValues
from streamjoin.operators.waiting import Waiting, stops
from streamjoin.plan import joins
from streamjoin.state.history import Ranges
from streamjoin.state.store import HotPart
from streamjoin.windows.durations import END, START

_NO_LIMITS = np.empty((0, 0), np.int64)


class Join(Stateful):
    def __init__(self, node: joins.Join, setup: Setup) -> None:
        plan = node.plan
        self._plan, self._setup, self._window = plan, setup, plan.window
        self._ports = range(plan.streams)
        self._open = set(self._ports)
        self._outer = {"inner": (), "left": (0,), "full": self._ports}[plan.how]
        self._where = (
            None
            if plan.where is None
            else Condition(plan.where, node.schema, setup.timezone, setup.trials)
        )
        self._widths = [width * setup.ranked for width in setup.order_widths[: plan.streams]]
        self.order_width = (sum(self._widths) + len(plan.names)) * setup.ranked
        window = plan.window
        if self._outer and window.timed:
            self.lag = max(0, *(window.reach(port)[1] for port in self._outer))
        elif self._outer and window.forget < END:
            self.lag = window.forget
        self._forms: list[str | None] = [None] * plan.streams
        state = self._state = setup.state
        self._cold = ColdRows(window, plan.streams, self._outer, state)
        self._waiting = [
            Waiting(state.table(f"waiting {port}", by_key=False), setup.order_widths[port])
            for port in self._ports
        ]
        self._sorter = Sorter(window, self._widths, setup)
        self._tables = JoinTables(state, len(plan.names) - plan.streams, node.follows_time)
        self.broadcast, self._whole_tables = self._tables.names, node.whole_tables
        self._looked_up, self._versions_kept = self._tables, False
        self._chooser = Chooser(plan)
        self._new_store()

    def _new_store(self) -> None:
        plan, sides = self._plan, []
        for port, width in enumerate(self._widths):
            # A result has the first input's key columns, unless it is another's row alone.
            unused = set(plan.keys[port]) - set(plan.bands) if port and plan.how != "full" else ()
            sides.append(Side(width, len(plan.bands), unused))
        self._store = Store(plan.window, sides, self._outer)
        self._index()

    def _index(self) -> None:
        self.algorithm = self._chooser.algorithm(self._store)
        for port, side in enumerate(self._store.sides):
            if side.count:
                self.algorithm.insert(port, 0)

    def _empty_store(self) -> None:
        headers = [side.rows.header for side in self._store.sides]
        self._new_store()
        for side, header in zip(self._store.sides, headers, strict=True):
            side.rows.add(header)

    def forget(self, port: int) -> None:
        self._tables.clear(port - self._plan.streams)

    def input_ended(self, port: int) -> None:
        """Once one input is left, its rows meet all that they ever will as they come."""
        self._open.discard(port)
        may_pass = self._window.kind == "bounded" and isinstance(self.algorithm, MJoin)
        if len(self._open) == 1 and may_pass and not (self._sorter.is_on or self._cold):
            self._store.passing = {*self._open}

    def stale_tables(self) -> Sequence[int]:
        return [self._plan.streams + number for number in self._tables.stale]

    def update_table(self, port: int, batch: Batch) -> Ranges | None:
        """Returns the keys and times whose results may change."""
        return self._tables.update(port - self._plan.streams, batch)

    def keep_versions(self, since: int) -> None:
        """Keep its tables' versions back to this time.

        By default they are kept from its watermark on.
        """
        self._versions_kept = True
        self._tables.expire(since, but=self._whole_tables)

    def borrow_tables(self, lender: "Join") -> None:
        self._looked_up, self._tables = lender._tables, JoinTables(self._state, 0, ())

    def process(self, port: int, batch: Batch) -> Output:
        if port not in self._ports:
            self.update_table(port, batch)
            return
        self._forms[port] = self._forms[port] or batch.form
        if self._window.kind not in ("bounded", "lookup"):
            batch = yield from batch.on_time(batch.time, self.watermark)
        if self._plan.bands:
            values = BatchValues(batch.rows)
            self._bands(values, len(batch))
            batch = yield from batch.without(values.faults)
        if self._window.last or self._sorter.wants(port, batch, self.watermark, bool(self._cold)):
            self._store.sides[port].learn(batch.rows)
            if self._window.last:
                self._waiting[port].add(batch)
            else:
                self._sorter.add(port, batch)
            return
        yield from self._meet({port: batch})
        if port in self._store.passing:
            yield from self._expire_hot(END, [port])
            self._store.sides[port].clear()
        elif self._outer:
            # Some rows expire as they come, and an eviction would drop them.
            yield from self._expire_hot(self.watermark)

    def _meet(self, batches: Batches) -> Output:
        """Store and match one input's rows, or in a tuple or as-of window, those of all."""
        keys = None if self._window.last else self._number(*batches.values())
        pieces: Iterable[tuple[Batches, State]] = [(batches, {})]
        if self._cold and keys is not None:
            pieces = self._cold.reached_by(batches, self._store.hashes(keys))
        elif self._cold:
            texts = pl.concat([batch.key_texts() for batch in batches.values()])
            pieces = self._cold.reached_by(batches, murmur2(texts))
        for piece, returning in pieces:
            self._load(returning)
            if keys is None:
                yield from self._match(self._rank(piece))
            else:
                ((port, batch),) = piece.items()
                own = keys if piece is batches else self._number(batch)
                start = self._insert(port, batch, own, None)
                yield from self._match([Probe(port, start, _NO_LIMITS)])
            if piece is not batches:
                yield from self._expire_hot(self.watermark)
                self._state.fit(self)
        rows = sum(map(len, batches.values()))
        if not self._store.passing and self._chooser.changes(self._store, rows):
            self._index()

    def _number(self, batch: Batch) -> Ints:
        return self._store.keys.number(batch.key_texts())

    def _bands(self, values: BatchValues, rows: int) -> Floats:
        read = [values.numbers(column) for column in self._plan.bands]
        return np.column_stack(read) if read else np.empty((rows, 0))

    def _insert(self, port: int, batch: Batch, keys: Ints, ranks: Ints | None) -> int:
        bands = self._bands(BatchValues(batch.rows), len(batch))
        start = self._store.add(port, batch, keys, ranks, bands)
        self.algorithm.insert(port, start)
        return start

    def advance(self, watermark: int) -> Output:
        ending = watermark == END > self.watermark
        for stop, batches in self._released(watermark):
            for each in batches:
                yield from self._meet(each)
            if stop is None:
                yield from self._expire_hot(END)
                self._empty_store()
                continue
            self.watermark = max(stop, self.watermark)
            yield from self._expire()
            if stop < watermark:
                self.tidy()
                self._state.fit(self)
        if not self._versions_kept and watermark < END and self._window.kind != "bounded":
            self._tables.expire(watermark, but=self._whole_tables)
        if ending:
            # No rows, so that even an output without results has its columns.
            yield self._assemble({0: np.empty(0, np.int64)})

    def _released(self, watermark: int) -> Iterator[tuple[int | None, Sequence[Batches]]]:
        """Rows that have waited, and the watermark that follows them.

        None stands for the end of those rows' keys, when the store has no others.
        """
        if self._window.last:
            for stop in stops(self._waiting, watermark):
                released = {p: b for p in self._ports if (b := self._waiting[p].release(stop))}
                yield stop, [released] if released else []
        elif self._sorter.by_key and self._sorter.is_on and watermark == END:
            self._state.evict(self)
            yield from ((None, batches) for batches in self._sorter.release_keys())
            yield END, []
        else:
            yield from self._sorter.release(watermark)

    def _expire(self) -> Output:
        yield from self._expire_hot(self.watermark)
        for due in self._cold.due(self.watermark) if self._cold else ():
            self._load(due)
            yield from self._expire_hot(self.watermark)
            self._state.fit(self)

    def _expire_hot(self, watermark: int, among: Container[int] | None = None) -> Output:
        for port in (each for each in self._outer if among is None or each in among):
            gone = self._store.expire(port, watermark)
            alone = gone[~self._store.sides[port].matched[gone]]
            for at in range(0, len(alone), RESULTS_AT_ONCE):
                yield self._assemble({port: alone[at : at + RESULTS_AT_ONCE]})

    def _rank(self, released: Batches) -> list[Probe]:
        """Number the rows of a tuple or as-of window in their one order, and store them."""
        asof = self._window.kind == "asof"
        # An as-of row meets the others' rows of its own time, so at a tie it comes last.
        ports = sorted(released, reverse=asof)
        keys = [self._number(released[port]) for port in ports]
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
            for candidates, tables in self._with_tables(found, []):
                rows = self._in_bands(candidates, tables)
                if not rows.shape[1]:
                    continue
                batch = self._assemble(dict(enumerate(rows)), tables)
                if self._where:
                    passed = np.flatnonzero((yield from self._where.holds(batch)))
                    batch, rows = batch.take(passed), rows[:, passed]
                for port in self._outer:
                    self._store.sides[port].matched[rows[port]] = True
                yield batch

    def _in_bands(self, found: Ints, tables: Sequence[TableRows]) -> Ints:
        """A table counts in the bands whose columns it has."""
        for band, (name, width) in enumerate(self._plan.bands.items()):
            values = [side.bands[found[port], band] for port, side in enumerate(self._store.sides)]
            for table, rows in zip(tables, found[self._plan.streams :], strict=True):
                if (column := json_rows.find(table.take(rows), name)) is not None:
                    values.append(columns.numbers(column)[0])
            found = found[:, np.maximum.reduce(values) - np.minimum.reduce(values) <= width]
        return found

    def _candidates(self, probes: Sequence[Probe]) -> Iterator[Ints]:
        if self._plan.streams > 1:
            return self.algorithm.probe(probes)
        return iter([np.arange(probes[0].start, self._store.sides[0].count)[None]])

    def _with_tables(
        self, found: Ints, met: list[TableRows]
    ) -> Iterator[tuple[Ints, Sequence[TableRows]]]:
        """`found` with the rows that it meets in each table after those already `met`."""
        if len(met) == len(self._looked_up.latest):
            yield found, met
            return
        times = np.maximum.reduce([side.time[found[p]] for p, side in enumerate(self._store.sides)])
        table, pairs = self._looked_up.meeting(len(met), self._store.key_texts(0, found[0]), times)
        for which, rows in pairs:
            yield from self._with_tables(np.vstack([found[:, which], rows]), [*met, table])

    def _assemble(self, found: Mapping[int, Ints], tables: Sequence[TableRows] = ()) -> Batch:
        tables = tables or [table.hot for table in self._looked_up.latest]
        form = next(filter(None, self._forms), None)
        return assemble(self._plan, self._setup, self._store, tables, form, found)

    def passed(self) -> int:
        if self.watermark == END or (self._window.kind == "bounded"):
            return END if self.watermark == END else START
        if not self._setup.watched or not self._outer:
            return self.watermark
        if self._window.kind == "time":
            # Rows are older than the lag only just after an edit has shortened the window.
            passed = max(self.watermark - self.lag, START)
            hot = [self._store.earliest_unexpired(port) for port in self._outer]
        else:
            passed = self.watermark
            hot = [int(self._store.unmatched_times(p).min(initial=END)) for p in self._outer]
        return min(passed, *hot, *(table.earliest() for table in self._cold.unmatched.values()))

    def pending(self) -> int:
        needed = max(waiting.pending() for waiting in self._waiting)
        for port in self._outer:
            hot = self._store.unmatched_times(port).max(initial=START)
            latest = max(int(hot), self._cold.unmatched[port].latest())
            if latest > START and self._window.timed:
                needed = max(needed, int(self._store.deadlines(port, np.array(latest))) + 1)
            elif latest > START and self._window.forget < END:
                seen = max(int(self._store.seen.max(initial=START)), self._cold.last_seen())
                needed = max(needed, seen + self._window.forget + 1)
        return needed

    def is_divisible(self) -> bool:
        # Each copy would need all of a table; and the handshake has threads of its own.
        if self._tables.latest or self._sorter.is_on or self._plan.choice()[0] == "handshake":
            return False
        return not (self._setup.watched and self._outer) or self._window.kind == "time"

    def held(self) -> int:
        tables = sum(table.hot.held() for table in self._tables.latest)
        return tables + self._store.rows

    def needed(self) -> int:
        live = (self._store.live(port, self.watermark) for port in self._ports)
        return sum(map(len, live)) + sum(table.hot.alive() for table in self._tables.latest)

    def compact(self) -> None:
        self._store.compact(self.watermark)
        self._index()
        for table in self._tables.latest:
            if 3 * table.hot.alive() < 2 * table.hot.held():
                table.restore(table.save())

    def size(self) -> int:
        return self._store.size() + sum(part.size() for part in self._parts())

    def _parts(self) -> Sequence[HotPart]:
        return [self._sorter, *self._waiting, self._tables]

    def evict(self) -> None:
        for part in self._parts():
            part.evict()
        # The last rows of a whole stream are as many as were asked for, and all in use.
        if self._window.per_key:
            store = self._store
            self._empty_store()
            self._cold.add(store, self.watermark)

    def save(self) -> State:
        forms = pl.DataFrame({"port": self._ports, FORM: pl.Series(self._forms, dtype=pl.String)})
        state = {n: columns.detached(t) for n, t in self._store.save(self.watermark).items()}
        state |= {f"waiting {port}": each.save() for port, each in enumerate(self._waiting)}
        state |= self._tables.save()
        return state | {"forms": forms}

    def restore(self, state: State) -> None:
        self._new_store()
        self._load(state)
        for port, form in state["forms"].iter_rows():
            self._forms[port] = form or self._forms[port]
        for port, waiting in enumerate(self._waiting):
            waiting.restore(state[f"waiting {port}"])
        names = (f"table {i}" for i in range(len(self._tables.latest)))
        ports = enumerate(names, self._plan.streams)
        self._tables.restore(state | {n: self._current(port, state[n]) for port, n in ports})

    def _current(self, port: int, stored: pl.DataFrame) -> pl.DataFrame:
        """Stored rows, less the columns that an edit has removed from the input."""
        schema = self._setup.inputs[port]
        if schema.rest:
            return stored
        wanted = {name.partition(".")[0] for name in schema.fields} | schema.fields.keys()
        kept = (each for each in stored if each.name in wanted or each.name.startswith(OURS))
        return columns.frame(kept, len(stored))

    def _load(self, saved: State) -> None:
        """Add what `Store.save` gave, or some of it."""
        store = self._store
        if "ranks" in saved:
            store.restore_ranks(saved["ranks"])
        for port in self._ports:
            if (table := saved.get(f"rows {port}")) is not None:
                batch = Batch.from_table(self._current(port, table))
                batch = batch.with_order_width(self._widths[port])
                ranks = table[RANK].to_numpy() if self._window.last else None
                start = self._insert(port, batch, self._number(batch), ranks)
                store.sides[port].matched[start : start + len(table)] = table[MATCHED].to_numpy()
