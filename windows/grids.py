"""Where time windows lie. Windows are numbered in order: neither starts nor ends ever go back."""

from abc import ABC, abstractmethod
from calendar import monthrange
from collections.abc import Mapping
from datetime import UTC, datetime, time, timedelta
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np

from streamjoin.kernels.arrays import Ints
from streamjoin.windows.durations import DAY, EARLIEST, LATEST, Duration, Extent, positive, spell

_EPOCH = datetime(1970, 1, 1)
_DAY_OF_2024 = 19_723
_FIRST_MONDAY = datetime(1969, 12, 29)


class Grid(ABC):
    @abstractmethod
    def windows_of(self, times: Ints) -> tuple[Ints, Ints]:
        """The first and the last window that holds each time."""

    @abstractmethod
    def bounds(self, windows: Ints) -> tuple[Ints, Ints]:
        """The start and the end of each window."""

    def first_open(self, watermark: int) -> int:
        """The first window whose end is after the watermark."""
        first, last = self.windows_of(np.array([min(max(watermark, EARLIEST), LATEST)]))
        return int(last[0] + 1 if watermark > LATEST else first[0])

    def end(self, window: int) -> int:
        return int(self.bounds(np.array([window]))[1][0])

    def nests_in(self, outer: "Grid") -> bool:
        """Whether every bound of `outer` is one of ours, judged on its 400 windows from 2024."""
        since = _DAY_OF_2024 * DAY
        first = outer.first_open(since)
        starts, _ = outer.bounds(np.arange(first, min(first + 400, outer.first_open(2 * since))))
        return np.array_equal(self.bounds(self.windows_of(starts)[1])[0], starts)

    def is_like(self, other: "Grid") -> bool:
        """Whether the two have the same windows, judged on each day of 2024."""
        times = (_DAY_OF_2024 + np.arange(366)) * DAY
        own, theirs = (each.bounds(each.windows_of(times)[1]) for each in (self, other))
        return np.array_equal(own, theirs)


class Fixed(Grid):
    """Windows of one length that start at multiples of the slide since the epoch, or `origin`."""

    def __init__(self, size: int, slide: int, origin: int = 0) -> None:
        self.size, self.slide, self._origin = size, slide, origin % slide

    def windows_of(self, times: Ints) -> tuple[Ints, Ints]:
        times = times - self._origin if self._origin else times
        last = times // self.slide
        return last if self.size == self.slide else (times - self.size) // self.slide + 1, last

    def bounds(self, windows: Ints) -> tuple[Ints, Ints]:
        starts = windows * self.slide + self._origin
        return starts, starts + self.size


class Daily(Fixed):
    """Windows that start anew at one local time each day. The slide divides 24 hours, so only a
    change of the clock can break their run, and it cuts the day's last window short."""

    def __init__(self, size: int, slide: int, zone: ZoneInfo, at: int) -> None:
        super().__init__(size, slide)
        days = _day_starts(zone, at)
        # Each unbroken run's start, and the number of its first window.
        self._starts = days[np.append(True, np.diff(days % slide) != 0)]
        counts = np.diff(self._starts // slide) + (np.diff(self._starts % slide) > 0)
        firsts = np.append(0, np.cumsum(counts))
        # Counted from 2024, so that a correction of a zone's history renumbers no stored window.
        anchor = np.searchsorted(self._starts, _DAY_OF_2024 * DAY, "right") - 1
        self._firsts = firsts - firsts[anchor] + self._starts[anchor] // slide

    def _last_window(self, times: Ints) -> Ints:
        run = _runs(self._starts, times)
        numbers: Ints = (times - self._starts[run] % self.slide) // self.slide
        numbers += self._firsts[run] - self._starts[run] // self.slide
        return numbers

    def _start(self, windows: Ints) -> Ints:
        run = _runs(self._firsts, windows)
        slides = windows - self._firsts[run] + self._starts[run] // self.slide
        starts: Ints = slides * self.slide + self._starts[run] % self.slide
        return starts

    def windows_of(self, times: Ints) -> tuple[Ints, Ints]:
        last = self._last_window(times)
        return last if self.size == self.slide else self._last_window(times - self.size) + 1, last

    def bounds(self, windows: Ints) -> tuple[Ints, Ints]:
        starts = self._start(windows)
        return starts, self._start(windows + 1) if self.size == self.slide else starts + self.size


def _runs(firsts: Ints, values: Ints) -> Ints:
    """The run that each value is in; just one number if all are in the same."""
    ends = np.array([values.min(), values.max()]) if len(values) else np.zeros(2, np.int64)
    low, high = np.searchsorted(firsts, ends, "right")
    return np.maximum((low if low == high else np.searchsorted(firsts, values, "right")) - 1, 0)


@cache
def _day_starts(zone: ZoneInfo, at: int) -> Ints:
    """The instant of that local time on each day. No zone has changed its clock before 1840."""
    days = np.append(EARLIEST // DAY - 1, np.arange(-47_500, LATEST // DAY + 2))
    local = days * DAY + at
    offsets = map(zone.utcoffset, (local // 1_000).astype("datetime64[us]").tolist())
    seconds = np.array([each.total_seconds() if each else 0 for each in offsets], np.int64)
    # A day that a zone has skipped starts when the next does.
    return np.unique(local - seconds * 10**9)


class _Tabled(Grid):
    """Windows that follow a zone's clock, listed for the stretch of time that rows have touched."""

    def __init__(self, zone: ZoneInfo, period: float, margin: int) -> None:
        """Windows start about `period` apart, and one is within `margin` of where that puts it."""
        self._zone, self._period, self._margin = zone, period, margin
        self._first = 0
        self._starts = self._ends = np.empty(0, np.int64)

    @abstractmethod
    def _window(self, number: int) -> tuple[int, int]: ...

    def _instant(self, local: datetime) -> int:
        elapsed = local.replace(tzinfo=self._zone) - _EPOCH.replace(tzinfo=UTC)
        return min(max(elapsed // timedelta(microseconds=1) * 1_000, -(2**63)), 2**63 - 1)

    def _cover(self, low: int, high: int) -> None:
        low, high = low - self._margin, high + self._margin
        listed = range(self._first, self._first + len(self._starts))
        if low in listed and high in listed:
            return
        # Listing a while around what is asked for is cheaper than all since the earliest row.
        self._first = low - self._margin
        table = np.array([self._window(n) for n in range(self._first, high + self._margin + 64)])
        # A local time that a clock change skips reads as later than the times just after the gap.
        self._starts, self._ends = np.minimum.accumulate(table[::-1])[::-1].T.copy()

    def windows_of(self, times: Ints) -> tuple[Ints, Ints]:
        if len(times):
            self._cover(int(times.min() / self._period), int(times.max() / self._period))
        first = np.searchsorted(self._ends, times, "right") + self._first
        return first, np.searchsorted(self._starts, times, "right") + self._first - 1

    def bounds(self, windows: Ints) -> tuple[Ints, Ints]:
        if len(windows):
            self._cover(int(windows.min()), int(windows.max()))
        return self._starts[windows - self._first], self._ends[windows - self._first]


class Calendar(_Tabled):
    """Windows that start every so many local days, weeks (from Monday) or months."""

    def __init__(self, size: Extent, slide: Extent, zone: ZoneInfo, at: int = 0) -> None:
        self._size, self._slide = size, slide
        self._time_of_day = timedelta(microseconds=at // 1_000)
        period = slide.count * 30.436875 * DAY if slide.unit == "mo" else slide.length
        super().__init__(zone, period, size.length // slide.length + 4)

    def _window(self, number: int) -> tuple[int, int]:
        origin = _FIRST_MONDAY if self._slide.unit == "w" else _EPOCH
        start = _later(origin, number * self._slide.count, self._slide.unit) + self._time_of_day
        if self._size.unit == "ns":
            return self._instant(start), self._instant(start) + self._size.count
        return self._instant(start), self._instant(_later(start, self._size.count, self._size.unit))


def _later(local: datetime, count: int, unit: str) -> datetime:
    if unit != "mo":
        return local + timedelta(days=count * (7 if unit == "w" else 1))
    year, month = divmod(local.year * 12 + local.month - 1 + count, 12)
    return local.replace(year, month + 1, min(local.day, monthrange(year, month + 1)[1]))


class Schedule(_Tabled):
    """Non-overlapped windows whose length depends on the local time of day."""

    def __init__(self, lengths: Mapping[str, Duration], zone: ZoneInfo) -> None:
        changes = sorted(
            (time_of_day(at, "window"), positive(lengths[at], "window")) for at in lengths
        )
        if not changes:
            raise ValueError('window: a schedule is like {"06:00": "6h", "18:00": "1h"}, not empty')
        ends = [start for start, _ in changes[1:]] + [changes[0][0] + DAY]
        self._offsets: list[int] = []
        for (start, length), end in zip(changes, ends, strict=True):
            if (end - start) % length or length < DAY // 1440:
                raise ValueError(
                    f"window: {spell(length)} must be at least 1m and divide the "
                    f"{spell(end - start)} until the schedule's next change"
                )
            self._offsets += range(start, end, length)
        super().__init__(zone, DAY / len(self._offsets), 4 * len(self._offsets))

    def _start(self, number: int) -> int:
        day, slot = divmod(number, len(self._offsets))
        return self._instant(_EPOCH + timedelta(day, microseconds=self._offsets[slot] // 1_000))

    def _window(self, number: int) -> tuple[int, int]:
        return self._start(number), self._start(number + 1)


def time_of_day(text: str, name: str) -> int:
    try:
        local = datetime.combine(_EPOCH, time.fromisoformat(text), None)
    except (ValueError, TypeError):
        raise ValueError(f"{name}: {text!r} is not a time of day such as 06:00") from None
    return (local - _EPOCH) // timedelta(microseconds=1) * 1_000
