"""The keyed operator with event-time timers, which emits events.

- A timer fires once the watermark has passed its time: after the rows of that time.
- A key with a timer is stored by the timer's time, and so comes back when that is due.
- A row behind the watermark is taken if it is later than its key's last. No event is withdrawn,
  and one that would be earlier than its key's last event takes that one's time.
- On input that ends, no timer fires that is later than the input's last row.
"""

from abc import abstractmethod
from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import FORM, OURS, Batch, Rejects, no_order
from streamjoin.data.keys import murmur2
from streamjoin.formats import times
from streamjoin.kernels.arrays import Flags, Ints
from streamjoin.operators.base import Output, Setup, State
from streamjoin.operators.keyed.base import ROWS_AT_ONCE, KeyedOperator
from streamjoin.plan import events
from streamjoin.sensors.events import NO_TIMER
from streamjoin.state.table import next_stop
from streamjoin.windows.durations import END, START

_LAST_ROW, _LAST_EVENT, _DUE = (OURS + name for name in ("last row", "last event", "due"))


class Made(NamedTuple):
    """Events, each key's in order."""

    keys: Ints
    time: Ints
    # Their columns. Those of the key are added unless they are there, and the time is.
    rows: pl.DataFrame


class EventOperator(KeyedOperator):
    TABLES = ("keys", "timers")

    def __init__(self, node: events.Events, setup: Setup, labelled: Sequence[str] = ()) -> None:
        self._key, self._time_name = node.key, node.time
        self._form: str | None = None
        self._input_end = START
        self._emitted = 0
        super().__init__(setup, labelled)
        self.order_width = node.order_width(setup.order_widths, setup.ranked)

    def _clear(self) -> None:
        super()._clear()
        # For each key: the time of its earliest timer, and of its last event.
        self._due: Ints = np.empty(0, np.int64)
        self._last_event: Ints = np.empty(0, np.int64)
        # No hot key has an earlier timer.
        self._earliest = NO_TIMER

    def _reserve(self, count: int) -> None:
        self._due = self._grown(self._due, count, NO_TIMER)
        self._last_event = self._grown(self._last_event, count, START)
        super()._reserve(count)

    @abstractmethod
    def _on_rows(self, batch: Batch, keys: Ints) -> Made:
        """Take rows in order. A key's timers that are earlier than a row fire before it."""

    @abstractmethod
    def _on_timers(self, keys: Ints, until: int) -> Made:
        """Fire these keys' timers that are before that time."""

    def _read(self, batch: Batch) -> Generator[Rejects, None, Batch]:
        return (yield from self._in_time(batch, {}))[0]

    def _in_time(
        self, batch: Batch, faults: dict[str, Flags]
    ) -> Generator[Rejects, None, tuple[Batch, Ints | slice]]:
        """The rows that are neither faulty nor too late, and which those are."""
        self._form = self._form or batch.form
        late = batch.time < self.watermark
        if late.any():
            rows = np.flatnonzero(late)
            keys = self._numbered(batch.take(rows))
            late[rows] = batch.time[rows] <= self._last[keys]
        late_by = self.watermark - int(batch.time[late].min(initial=self.watermark))
        dropped = yield from batch.rejected(faults | {"late": late}, late_by)
        if not dropped.any():
            return batch, slice(None)
        return batch.take(np.flatnonzero(~dropped)), np.flatnonzero(~dropped)

    def process(self, port: int, batch: Batch) -> Output:
        if batch.retracts:
            reason = "correction: an event is never withdrawn"
            yield from batch.rejected({reason: np.ones(len(batch), np.bool_)})
        else:
            yield from super().process(port, batch)

    def input_reached(self, time: int) -> None:
        self._input_end = time

    def _until(self) -> int:
        """Timers before this time fire."""
        ends = self._setup.bounded or self.watermark == END
        return min(self.watermark, self._input_end + 1) if ends else self.watermark

    def advance(self, watermark: int) -> Output:
        ending, self.watermark = watermark == END > self.watermark, watermark
        for batch, keys in self._released(watermark):
            made = self._on_rows(batch, keys)
            self._earliest = min(self._earliest, int(self._due[keys].min()))
            # With the first of the timers that those rows have passed, so that all are in order.
            passed = min(int(batch.time[-1]), self._until())
            due = self._due_before(passed)[:ROWS_AT_ONCE]
            yield from self._batches([made, *([self._on_timers(due, passed)] if len(due) else [])])
        yield from self._fire(self._until())
        if ending and self._header is not None:
            if not self.labels.keys.count:
                self.labels.number(self._header)
            yield self._batch(self._on_rows(self._header, np.empty(0, np.int64)))

    def _due_before(self, until: int) -> Ints:
        """The hot keys that have such a timer, the earliest first."""
        if self._earliest >= until:
            return np.empty(0, np.int64)
        due = self._due[: self.labels.keys.count]
        self._earliest, keys = int(due.min(initial=NO_TIMER)), np.flatnonzero(due < until)
        return keys[np.argsort(due[keys], kind="stable")]

    def _fire(self, until: int) -> Output:
        cold = self._cold["timers"]
        while True:
            due = self._due_before(until)
            for at in range(0, len(due), ROWS_AT_ONCE):
                yield from self._batches([self._on_timers(due[at : at + ROWS_AT_ONCE], until)])
            if not (cold and cold.earliest() < until):
                return
            self._setup.state.fit(self)
            # Finding rows by time is a scan, so those that are soon due come too.
            self._load(cold.between(high=next_stop([cold])).take())

    def _batches(self, made: Iterable[Made]) -> Output:
        if batches := [self._batch(each) for each in made if len(each.keys)]:
            batch = Batch.concat(batches)
            in_order = (batch.time[1:] >= batch.time[:-1]).all()
            yield batch if in_order else batch.take(np.argsort(batch.time, kind="stable"))

    def _batch(self, made: Made) -> Batch:
        keys, time = made.keys, np.maximum(made.time, self._last_event[made.keys])
        np.maximum.at(self._last_event, keys, time)
        # A time window's result has its last instant, which is written as its end.
        written = time + (time % 1_000 == 999) if self._time_name == "window_end" else time
        front = self.labels.of(keys) or [made.rows[name] for name in self._key]
        front = [*front, times.write(self._time_name, written, self._form, self._setup.timezone)]
        rows = columns.frame([*front, *made.rows, *front], len(keys))
        texts, order = self.labels.keys.texts(keys), no_order(len(keys))
        if self.order_width:
            order = np.column_stack([murmur2(texts), self._emitted + np.arange(len(keys))])
        self._emitted += len(keys)
        return Batch(rows, time, order, texts if self._key else None, self._form)

    def passed(self) -> int:
        return END if self.watermark == END else self._until()

    def pending(self) -> int:
        due, cold = self._due[: self.labels.keys.count], self._cold["timers"]
        latest = int(due.max(initial=cold.latest(), where=due < NO_TIMER))
        return max(super().pending(), latest + 1 if latest > START else START)

    def _columns(self, keys: Ints) -> list[pl.Series]:
        arrays = {_LAST_ROW: self._last, _LAST_EVENT: self._last_event, _DUE: self._due}
        return [pl.Series(name, array[keys]) for name, array in arrays.items()]

    def _load_columns(self, keys: Ints, table: pl.DataFrame) -> None:
        arrays = {_LAST_ROW: self._last, _LAST_EVENT: self._last_event, _DUE: self._due}
        for name, array in arrays.items():
            array[keys] = table[name].to_numpy()
        self._earliest = min(self._earliest, int(self._due[keys].min()))

    def _tables(self) -> State:
        has_timer = self._due[: self.labels.keys.count] < NO_TIMER
        timed, others = np.flatnonzero(has_timer), np.flatnonzero(~has_timer)
        return {
            "keys": self._table(others, self._last[others]),
            "timers": self._table(timed, self._due[timed]),
        }

    def size(self) -> int:
        return super().size() + 16 * self.labels.keys.count

    def save(self) -> State:
        meta = {FORM: pl.Series([self._form], dtype=pl.String), "emitted": [self._emitted]}
        return super().save() | {"meta": pl.DataFrame(meta)}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._form = next(iter(state["meta"][FORM].drop_nulls()), None)
        self._emitted = max(state["meta"]["emitted"])
