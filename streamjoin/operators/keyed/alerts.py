"""The operators of `alert` and `presence`."""

from collections.abc import Generator
from dataclasses import replace

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import OURS, Batch, Rejects
from streamjoin.formats.json import json_rows
from streamjoin.kernels.arrays import Flags, Ints, grown
from streamjoin.operators.base import Output, Setup
from streamjoin.operators.keyed.carried import Carried
from streamjoin.operators.keyed.timers import EventOperator, Made
from streamjoin.operators.rowwise import Condition
from streamjoin.plan import events
from streamjoin.plan.signals import PREFIX
from streamjoin.sensors import events as kernels
from streamjoin.sensors.events import NO_TIMER
from streamjoin.windows.durations import END, START

# A row waits with these. In a saved table, the columns of a key's latest row begin with `_ROW`.
_MEETS, _CLEARS = PREFIX + "condition", PREFIX + "clear"
_RAISED, _AWAITED, _ROW = OURS + "raised", OURS + "awaited", "row "


def _room(rows: int) -> Ints:
    """An array for the events. Each row may give two: a timer's, and then its own."""
    return np.empty((len(kernels.EVENT_FIELDS), 2 * rows), np.int64)


def _states(by_row: str, by_timer: str, which: Ints) -> pl.Series:
    return pl.Series(events.STATE, [by_row, by_timer])[columns.index(which)]


class _Awaiting(EventOperator):
    """A key with a timer awaits one event. While it is behind, the timer is later than that."""

    # The watermark behind which the rows that are being taken came.
    _before = START

    def _clear(self) -> None:
        super()._clear()
        self._awaited: Ints = np.empty(0, np.int64)

    def _reserve(self, count: int) -> None:
        self._awaited = self._grown(self._awaited, count, NO_TIMER)
        super()._reserve(count)

    def advance(self, watermark: int) -> Output:
        self._before = self.watermark
        yield from super().advance(watermark)
        if watermark == END:
            # No more rows are on their way, so no timer need wait for them.
            yield from self._fire(END)

    def _expire(self, keys: Ints) -> tuple[Ints, Ints]:
        """End their timers. Returns the keys whose event is not beyond the input, and its time."""
        time = self._awaited[keys]
        self._due[keys] = self._awaited[keys] = NO_TIMER
        reached = time < self._until()
        return keys[reached], time[reached]

    def _columns(self, keys: Ints) -> list[pl.Series]:
        return [*super()._columns(keys), pl.Series(_AWAITED, self._awaited[keys])]

    def _load_columns(self, keys: Ints, table: pl.DataFrame) -> None:
        super()._load_columns(keys, table)
        # A table that was stored without them has its events at their timers.
        due = pl.Series(self._due[keys])
        self._awaited[keys] = table.get_column(_AWAITED, default=due).fill_null(due).to_numpy()

    def size(self) -> int:
        return super().size() + 8 * self.labels.keys.count


class Alert(_Awaiting):
    def __init__(self, node: events.Alert, setup: Setup) -> None:
        self._node = node
        given = (each for each in (node.condition, node.clear) if each is not None)
        self._conditions = [
            Condition(each, setup.inputs[0], setup.timezone, setup.trials) for each in given
        ]
        super().__init__(node, setup)

    def _clear(self) -> None:
        super()._clear()
        self._raised: Flags = np.zeros(0, np.bool_)
        self._latest = Carried()

    def _reserve(self, count: int) -> None:
        super()._reserve(count)
        self._raised = grown(self._raised, count)
        self._latest.reserve(count)

    def _read(self, batch: Batch) -> Generator[Rejects, None, Batch]:
        truths, faults = zip(*(each.truth(batch.rows) for each in self._conditions), strict=True)
        meets, clears = truths[0], truths[1] if truths[1:] else ~truths[0]
        batch, rows = yield from self._in_time(batch, faults[0] | faults[-1])
        read = [meets[rows].alias(_MEETS), clears[rows].alias(_CLEARS)]
        return replace(batch, rows=columns.frame([*batch.rows, *read], len(batch)), states=None)

    def _on_rows(self, batch: Batch, keys: Ints) -> Made:
        meets, clears = batch.rows[_MEETS], batch.rows[_CLEARS]
        own = (each for each in batch.rows if each.name not in (_MEETS, _CLEARS))
        first, out = self._latest.add(columns.frame(own, len(batch))), _room(len(keys))
        flags = (np.array(columns.flags(each)) for each in (meets.is_not_null(), meets, clears))
        known, true, clearing = flags
        rows = keys, np.array(batch.time), known, true, clearing, first
        state = self._due, self._awaited, self._raised, self._latest.kept
        count = kernels.alarms(self._node.hold, self._before, *rows, *state, out)
        return self._events(*out[:, :count])

    def _on_timers(self, keys: Ints, until: int) -> Made:
        raised, time = self._expire(keys)
        made = self._events(raised, time, np.ones_like(raised), self._latest.kept[raised, 0])
        self._raised[raised], self._latest.kept[keys] = True, 0
        return made

    def _events(self, keys: Ints, time: Ints, by_timer: Ints, numbers: Ints) -> Made:
        rows, own_state = self._latest.take(numbers), self._node.own_state
        made = [json_rows.column(rows, name) for name in self._key]
        made.append(_states("cleared", "raised", by_timer))
        made += (each.alias(own_state) if each.name == events.STATE else each for each in rows)
        return Made(keys, time, columns.frame(made, len(keys)))

    def _columns(self, keys: Ints) -> list[pl.Series]:
        rows = columns.detached(self._latest.take(self._latest.kept[keys, 0]))
        latest = (each.alias(_ROW + each.name) for each in rows)
        return [*super()._columns(keys), pl.Series(_RAISED, self._raised[keys]), *latest]

    def _load_columns(self, keys: Ints, table: pl.DataFrame) -> None:
        super()._load_columns(keys, table)
        self._raised[keys] = table[_RAISED].to_numpy()
        if (timed := self._due[keys] < NO_TIMER).any():
            own = (c.alias(c.name.removeprefix(_ROW)) for c in table if c.name.startswith(_ROW))
            first = self._latest.add(columns.frame(own, len(table)))
            self._latest.kept[keys, 0] = np.where(timed, first + np.arange(len(keys)), 0)

    def size(self) -> int:
        return super().size() + self._latest.size() + self.labels.keys.count


class Presence(_Awaiting):
    def __init__(self, node: events.Presence, setup: Setup) -> None:
        self._timeout = node.timeout
        super().__init__(node, setup, node.key)

    def _on_rows(self, batch: Batch, keys: Ints) -> Made:
        out = _room(len(keys))
        times, state = np.array(batch.time), (self._due, self._awaited)
        count = kernels.presence(self._timeout, self._before, keys, times, *state, out)
        return self._events(*out[: kernels.ROW, :count])

    def _on_timers(self, keys: Ints, until: int) -> Made:
        keys, time = self._expire(keys)
        return self._events(keys, time, np.ones_like(keys))

    def _events(self, keys: Ints, time: Ints, by_timer: Ints) -> Made:
        return Made(keys, time, _states("online", "offline", by_timer).to_frame())
