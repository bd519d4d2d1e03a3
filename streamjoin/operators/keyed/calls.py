"""What the function of `process` is given: one key's rows and timers, and a way to emit events."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data.batch import Batch
from streamjoin.formats import python_rows
from streamjoin.kernels.arrays import Ints
from streamjoin.operators.functions import ROW_NUMBER
from streamjoin.operators.window.apply import as_frame, typed_frames
from streamjoin.operators.window.labels import Labels
from streamjoin.windows.durations import Duration, positive, zone

Row = dict[str, Any]
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_delay = lru_cache(maxsize=256)(positive)


@dataclass(frozen=True)
class Timer:
    """A timer that has fired."""

    name: str = ""


class Calls:
    """What the calls for one batch share. Rows are converted when a call first wants them."""

    def __init__(self, batch: Batch | None, labels: Labels, timezone: str) -> None:
        """The batch has each key's rows together."""
        self._rows = pl.DataFrame() if batch is None else batch.rows
        self.times: list[int] = [] if batch is None else batch.time.tolist()
        self.labels, self.zone = labels, zone(timezone)
        # The events: each one's key and time, and in turn their columns, as dicts or as frames.
        self.keys: list[int] = []
        self.event_times: list[int] = []
        self.dicts: list[Row] = []
        self.frames: list[pl.DataFrame] = []

    @cached_property
    def rows(self) -> list[Row]:
        return python_rows.to_dicts(self._rows)

    @cached_property
    def _frame_of(self) -> Callable[[int, int], pl.DataFrame]:
        return typed_frames(self._rows)

    def frame(self, start: int, end: int) -> pl.DataFrame:
        rows = self._frame_of(start, end)
        return rows.hstack([pl.Series(ROW_NUMBER, np.arange(end - start))])

    def flush(self) -> None:
        """Move the dicts to the frames."""
        if self.dicts:
            self.frames.append(python_rows.from_dicts(self.dicts))
            self.dicts = []


class Rows:
    """One key's next rows, in order of time, or else its `timer`.

    Looping over it gives each row as a dict, and a `Timer` wherever one fires between them.
    """

    __slots__ = ("_calls", "_end", "_key", "_next", "_now", "_start", "_timers", "timer")

    def __init__(
        self, calls: Calls, key: int, timers: dict[str, int], start: int, end: int
    ) -> None:
        """With no rows, it fires the earliest timer."""
        self._calls, self._key, self._timers = calls, key, timers
        self._start = self._next = start
        self._end = end
        # The timer that this call is for, if it has no rows.
        self.timer = self._fire() if start == end else None
        if start < end:
            self._now: int = calls.times[end - 1]

    def _fire(self) -> Timer:
        name = min(self._timers, key=self._timers.__getitem__)
        self._now = self._timers.pop(name)
        return Timer(name)

    def __len__(self) -> int:
        return self._end - self._start

    def __iter__(self) -> Iterator[Row | Timer]:
        if self.timer:
            yield self.timer
            return
        rows, times, timers = self._calls.rows, self._calls.times, self._timers
        for at in range(self._next, self._end):
            while timers and min(timers.values()) < times[at]:
                yield self._fire()
            self._now, self._next = times[at], at + 1
            yield rows[at]

    @property
    def frame(self) -> pl.DataFrame:
        """The rows, numbered in the column `_row`."""
        return self._calls.frame(self._start, self._end)

    @property
    def key(self) -> Row:
        """The key's columns."""
        labels = self._calls.labels.of(np.array([self._key]))
        return python_rows.to_dicts(pl.DataFrame(labels))[0] if labels else {}

    @property
    def now(self) -> datetime:
        """The time of the row or timer that a loop is at. Without a loop, of the last row."""
        return (_EPOCH + timedelta(microseconds=self._now // 1_000)).astimezone(self._calls.zone)

    def set_timer(self, when: Duration | datetime, name: str = "") -> None:
        """So long after `now`, or at that time. It replaces the key's timer of that name."""
        if not isinstance(name, str):
            raise TypeError(f"a timer's name is text, not {name!r}")
        if isinstance(when, datetime):
            zoned = when if when.tzinfo else when.replace(tzinfo=self._calls.zone)
            self._timers[name] = self._now + _delay(zoned - self.now.astimezone(UTC), "a timer")
            self._timers[name] -= self._now % 1_000
        else:
            self._timers[name] = self._now + _delay(when, "a timer")

    def cancel_timer(self, name: str = "") -> None:
        self._timers.pop(name, None)

    def emit(self, event: Any = None, /, **named: Any) -> None:
        """An event at `now`: its columns by name, a dict, a list of dicts or a DataFrame.

        In a DataFrame that has `_row`, each event has that row's time instead.
        """
        calls = self._calls
        if event is None or isinstance(event, Mapping):
            calls.dicts.append({**event, **named} if event else named)
            calls.keys.append(self._key)
            calls.event_times.append(self._now)
        elif len(rows := as_frame(event, "process").with_columns(**_literals(named))):
            times: Ints = np.full(len(rows), self._now)
            if ROW_NUMBER in rows:
                rows = rows.sort(ROW_NUMBER, maintain_order=True)
                times = np.array(calls.times[self._start : self._end])[rows[ROW_NUMBER].to_numpy()]
            calls.flush()
            calls.frames.append(rows.drop(ROW_NUMBER, strict=False))
            calls.keys += [self._key] * len(rows)
            calls.event_times += times.tolist()


def _literals(named: Mapping[str, Any]) -> dict[str, pl.Expr]:
    return {name: pl.lit(value) for name, value in named.items()}
