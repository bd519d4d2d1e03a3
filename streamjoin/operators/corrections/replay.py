"""Working keys out again from a step's history, and finding what differs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, TIME, Batch, Rejects
from streamjoin.kernels.arrays import argsort
from streamjoin.operators.base import Output
from streamjoin.operators.corrections import verdicts
from streamjoin.operators.corrections.reach import Reach
from streamjoin.operators.corrections.replicas import Factory, Replica, replica
from streamjoin.operators.corrections.restarts import Rule, restarts
from streamjoin.operators.corrections.rows import StreamHistory, only
from streamjoin.operators.multiset import Multiset, identities
from streamjoin.plan.arrays import Merge
from streamjoin.plan.joins import Join
from streamjoin.plan.keyed import Reduce
from streamjoin.plan.nodes import Node
from streamjoin.state.history import History, Ranges
from streamjoin.state.store import StateStore
from streamjoin.state.table import time_stops
from streamjoin.windows.durations import END, START

# What one replica takes on: keys, the bytes of their rows, and rows between two watermarks.
_KEYS_AT_ONCE, _BYTES_AT_ONCE, _ROWS_AT_ONCE = 4_096, 32 << 20, 1 << 16


@dataclass(frozen=True)
class Replay:
    node: Node
    reach: Reach | None
    factories: Sequence[Factory]
    live: Replica
    base: Replica | None
    inputs: Sequence[StreamHistory]
    # The results that stand, and those of them that the base has made and no replica will.
    results: StreamHistory
    final: StreamHistory
    # The results that were rejected, so that none is rejected twice; and the rejects that may be
    # retracted. Both are kept under their key, and so go with it to another task or shard.
    rejects: History
    restart: Rule | None = None

    @property
    def by_key(self) -> bool:
        return self.node.needs != "first"

    def _replica(self) -> Replica:
        return replica(self.factories, [StateStore() for _ in self.factories])

    def faults(self, port: int, batch: Batch) -> Iterator[Rejects]:
        """The rows that the operator would reject even if they were on time."""
        return (each for each in self._replica().process(port, batch) if isinstance(each, Rejects))

    def note(self, made: Batch | Rejects) -> None:
        if isinstance(made, Batch):
            self.results.add(self.results.table(made))
        elif made.judged_at is not None:
            self.rejects.add(verdicts.table(made))
        elif made.origin is None:
            # It is needed for as long as its rows are, which may be far ahead of the watermark.
            latest = max(self.live.last.operator.watermark, *(h.latest() for h in self.inputs))
            time = np.full(len(made), min(latest, END - 1))
            self.rejects.add(pl.DataFrame({KEY: _keys(made), TIME: time, "raw": _texts(made)}))

    def correct(self, marked: Ranges) -> Output:
        for piece in self.pieces(marked):
            yield from self._correct(*piece)

    def pieces(self, marked: Ranges) -> Iterator[tuple[Ranges, Ranges, int]]:
        """Keys for one replica at a time: the results that may change, the rows that decide them,
        and the time before which nothing differs from what it was."""
        watermark = self.live.last.operator.watermark
        changed = needed = Ranges(marked.keys)
        if self.reach:
            (low, high), (_, until) = self.reach.of(marked.low, marked.high)
            if not self._is_lookup:
                # A key whose rows may still be in the operator's state is followed to the present.
                high, until = (np.where(until > watermark, END, each) for each in (high, until))
            first = marked.low if self._is_lookup else np.minimum(marked.low, watermark)
            since = self.reach.of(first, marked.high)[1][0]
            changed, needed = Ranges(marked.keys, low, high), Ranges(marked.keys, since, until)
        elif self.restart and self.base:
            # Where a history began anew, the base also has the rows that then waited.
            base = self.base.last.operator
            before = Ranges(marked.keys, np.minimum(marked.low, watermark))
            whole_from = max(base.watermark, base.pending())
            changed, needed = restarts(
                self.node, self.restart, before, self.inputs, self.results, whole_from
            )
        weights = sum(history.weigh(needed) for history in self.inputs)
        groups = np.cumsum(weights / _BYTES_AT_ONCE + np.full(len(marked), 1 / _KEYS_AT_ONCE)) // 1
        for group in np.split(np.arange(len(marked)), np.flatnonzero(np.diff(groups)) + 1):
            if len(group):
                fork = min(int(marked.low[group].min()), watermark)
                yield changed.take(group), needed.take(group), fork

    @property
    def _is_lookup(self) -> bool:
        return isinstance(self.node, Join) and self.node.plan.window.kind == "lookup"

    @property
    def _fills_gaps(self) -> bool:
        return isinstance(self.node, Reduce) and self.node.spec.fills_gaps

    def _correct(self, changed: Ranges, needed: Ranges, fork: int) -> Output:
        again = self._replica()
        if self.base:
            began = self.base.chain[0].operator.watermark
            if (old := needed.low < max(began, START + 1)).any():
                again.start_from(self.base, needed.keys.filter(old) if self.by_key else None)
            needed = Ranges(needed.keys, np.maximum(needed.low, began), needed.high)
        if self._fills_gaps:
            # A base that began as a copy of the live operator has passed its keys' open gaps.
            again.last.operator.may_emit_from(START)
        rows = [history.read(needed) for history in self.inputs]
        batches = self._introduce(again, rows)
        made: list[Batch] = []
        judged: list[Rejects] = []
        if not self.reach:
            if (final := self.final.read(changed)) is not None:
                made += self.final.batches(final)
            for stop in _stops(batches, fork):
                made += (b for b in _feed(again, batches, stop) if isinstance(b, Batch))
                made += (b for b in again.advance_all(stop) if isinstance(b, Batch))
                changed = Ranges(needed.keys, np.maximum(changed.low, again.last.operator.passed()))
                made = list(filter(None, (self._within(changed, each) for each in made)))
        watermarks = [each.operator.watermark for each in self.live.chain]
        for output in (_feed(again, batches, END), again.advance(watermarks)):
            for each in output:
                if isinstance(each, Rejects) and each.judged_at is not None:
                    judged.append(each)
                elif isinstance(each, Rejects):
                    yield from self._new_rejects(each)
                elif batch := self._within(changed, each):
                    made.append(replace(batch, states=None, origin=None, raw=None))
        yield from self._differences(changed, made)
        if isinstance(self.node, Merge):
            yield from verdicts.differences(self.rejects, changed, judged)
        if not self._is_lookup and (present := changed.high == END).any():
            keys = changed.keys.filter(present) if self.by_key else None
            self.live.last.replace(keys, *again.last.copy(keys))

    def _introduce(self, again: Replica, rows: Sequence[pl.DataFrame | None]) -> dict[int, Batch]:
        """Tell a replica of its inputs' columns. Returns the rows in order of time."""
        batches = {}
        for port, (history, table) in enumerate(zip(self.inputs, rows, strict=True)):
            if (header := history.header()) is not None:
                list(again.process(port, header))
            if table is not None:
                batch = history.batch(table)
                batches[port] = batch.take(argsort(batch.time))
        return batches

    def _within(self, ranges: Ranges, batch: Batch) -> Batch:
        return only(batch, ranges.hold(self.results.keys(batch), batch.time))

    def _new_rejects(self, rejects: Rejects) -> Iterator[Rejects]:
        # An input row has no text here. It was rejected when it came.
        if not len(rejects) or rejects.raw.is_null().all():
            return
        if (known := self.rejects.read(Ranges(_keys(rejects).unique()))) is not None:
            new = ~_texts(rejects).is_in(known["raw"].implode())
            keys = _keys(rejects).filter(new)
            details = None if rejects.details is None else rejects.details.filter(new)
            rejects = replace(rejects, raw=rejects.raw.filter(new), details=details, keys=keys)
        if len(rejects):
            self.note(rejects)
            yield rejects

    @cached_property
    def _rounded(self) -> list[str]:
        aggregates = self.node.spec.aggregates if isinstance(self.node, Reduce) else {}
        return [
            column
            for name, each in aggregates.items()
            if any(part.kind in ("moments", "pairs") for part in each.parts)
            for column in each.columns(name)
        ]

    def _differences(self, changed: Ranges, made: Sequence[Batch]) -> Iterator[Batch]:
        def named(rows: pl.DataFrame) -> pl.Series:
            return identities(rows, rounded=self._rounded)

        tables = [self.results.table(batch) for batch in made]
        new = Multiset(named(columns.concat(tables)) if tables else pl.Series(dtype=pl.String))
        yield from self.results.retractions(
            self.results.take(changed, lambda rows: ~new.match(named(rows)))
        )
        lengths = np.cumsum([len(batch) for batch in made], dtype=np.int64)
        for batch, flags in zip(made, np.split(new.unmatched(), lengths), strict=False):
            if flags.any():
                self.note(batch := only(batch, flags))
                yield batch

    def settle(self, horizon: int) -> int:
        """Let go of what no correction from the horizon on needs. Returns the time before which
        no result will change."""
        settled, needed = self.reach.at(horizon)[:2] if self.reach else (START, START)
        if self.base:
            passed = self._move_base(self.base, horizon)
            settled, needed = settled if self.reach else passed, horizon
        for history in self.inputs:
            history.expire(needed)
        for each in (self.results, self.final, self.rejects):
            each.expire(settled) if self.reach else each.delete_before(settled)
        if self._fills_gaps:
            self.rejects.delete_before(horizon)
        return settled

    def _move_base(self, base: Replica, horizon: int) -> int:
        for stop in time_stops([history.cold for history in self.inputs], horizon):
            batches = self._introduce(base, [history.before(stop) for history in self.inputs])
            made = [*_feed(base, batches, stop), *base.advance_all(stop)]
            passed = base.last.operator.passed()
            for batch in (each for each in made if isinstance(each, Batch) and not self.reach):
                self._finalize(only(batch, batch.time >= passed))
            for history in self.inputs:
                history.expire(stop)
            for each in base.chain:
                each.operator.tidy()
        return passed

    def _finalize(self, batch: Batch) -> None:
        """Results that the base has made, and that are not before all that it may still make."""
        if not self._fills_gaps:
            self.final.add(self.final.table(batch))
        elif len(batch):
            # A silent key may keep that time back for ever, but each key's results come in order.
            first = np.full(len(batch), START)
            self.results.take(Ranges.around(self.results.keys(batch), first, batch.time + 1))


def _stops(batches: dict[int, Batch], until: int) -> list[int]:
    times = np.concatenate([np.empty(0, np.int64), *(each.time for each in batches.values())])
    stops = np.unique(np.sort(times[times < until])[_ROWS_AT_ONCE::_ROWS_AT_ONCE])
    return [*stops.tolist(), until]


def _feed(again: Replica, batches: dict[int, Batch], stop: int) -> Output:
    """Move the rows before `stop` from the batches to the replica."""
    for port, batch in batches.items():
        cut = int(np.searchsorted(batch.time, stop))
        batches[port] = batch.slice(cut, len(batch))
        for at in range(0, cut, _ROWS_AT_ONCE):
            some = batch.slice(at, min(at + _ROWS_AT_ONCE, cut))
            untold = columns.repeated(None, len(some), pl.String)
            yield from again.process(port, replace(some, raw=untold))


def _keys(rejects: Rejects) -> pl.Series:
    """Without a key, each is found soonest under its own text."""
    return _texts(rejects) if rejects.keys is None else rejects.keys


def _texts(rejects: Rejects) -> pl.Series:
    return rejects.reason + rejects.raw.cast(pl.String)
