"""Where time windows lie. Windows are numbered in order: neither starts nor ends ever go back."""

from abc import ABC, abstractmethod
from calendar import monthrange
from collections.abc import Mapping
from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np

from streamjoin.kernels.arrays import Ints
from streamjoin.windows.durations import DAY, EARLIEST, LATEST, Duration, Extent, positive, spell

_EPOCH = datetime(1970, 1, 1)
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
        since = 19_723 * DAY
        first = outer.first_open(since)
        starts, _ = outer.bounds(np.arange(first, min(first + 400, outer.first_open(2 * since))))
        return np.array_equal(self.bounds(self.windows_of(starts)[1])[0], starts)


class Fixed(Grid):
    """Windows of one length that start at multiples of the slide since the epoch."""

    def __init__(self, size: int, slide: int) -> None:
        self.size, self.slide = size, slide

    def windows_of(self, times: Ints) -> tuple[Ints, Ints]:
        last = times // self.slide
        return last if self.size == self.slide else (times - self.size) // self.slide + 1, last

    def bounds(self, windows: Ints) -> tuple[Ints, Ints]:
        return windows * self.slide, windows * self.slide + self.size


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

    def __init__(self, size: Extent, slide: Extent, zone: ZoneInfo) -> None:
        self._size, self._slide = size, slide
        period = slide.count * 30.436875 * DAY if slide.unit == "mo" else slide.length
        super().__init__(zone, period, size.length // slide.length + 4)

    def _window(self, number: int) -> tuple[int, int]:
        origin = _FIRST_MONDAY if self._slide.unit == "w" else _EPOCH
        start = _later(origin, number * self._slide.count, self._slide.unit)
        if self._size.unit == "ns":
            return self._instant(start), self._instant(start) + self._size.count
        return self._instant(start), self._instant(_later(start, self._size.count, self._size.unit))


def _later(local: datetime, count: int, unit: str) -> datetime:
    if unit != "mo":
        return local + timedelta(days=count * (7 if unit == "w" else 1))
    year, month = divmod(local.year * 12 + local.month - 1 + count, 12)
    return datetime(year, month + 1, min(local.day, monthrange(year, month + 1)[1]))


class Schedule(_Tabled):
    """Non-overlapped windows whose length depends on the local time of day."""

    def __init__(self, lengths: Mapping[str, Duration], zone: ZoneInfo) -> None:
        changes = sorted((_time_of_day(at), positive(lengths[at], "window")) for at in lengths)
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


def _time_of_day(text: str) -> int:
    try:
        local = datetime.combine(_EPOCH, time.fromisoformat(text), None)
    except (ValueError, TypeError):
        raise ValueError(f"window: {text!r} is not a time of day such as 06:00") from None
    return (local - _EPOCH) // timedelta(microseconds=1) * 1_000
