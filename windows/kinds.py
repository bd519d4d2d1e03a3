"""The kinds of window, checked when they are declared."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal

from streamjoin.windows.durations import DAY, END, Duration, Extent, positive, spell, zone
from streamjoin.windows.grids import Calendar, Daily, Fixed, Grid, Schedule, time_of_day

MOST_OVERLAP = 100_000
_ONE_ROW = Extent(1, "rows")

# A length, "all", or lengths by the time of day at which each starts to apply.
Size = Duration | Mapping[str, Duration]


@dataclass(frozen=True)
class Window:
    """`time` and `running` windows close on a grid. The rest take rows in order and count them."""

    kind: Literal["time", "running", "trailing", "tuple", "session"]
    size: Size | None = None
    slide: Duration | None = None
    # The silence after which a key starts anew: a session's gap, or `forget`.
    silence: int = END
    # Where a grid starts: "epoch" or a local time of day. None if unsaid.
    origin: str | None = None

    @staticmethod
    def of(
        size: Size | None,
        slide: Duration | None = None,
        gap: Duration | None = None,
        forget: Duration | None = None,
        origin: str | None = None,
    ) -> "Window":
        if origin is not None:
            window = Window.of(size, slide, gap, forget)
            if not window.on_grid or isinstance(size, Mapping):
                raise ValueError(f"origin moves windows of one length in time, not {window}")
            return window.anchored(origin)
        if gap is not None:
            if size is not None or slide is not None:
                raise ValueError("gap makes sessions, which have no window or slide: give one kind")
            return Window("session", silence=positive(gap, "gap"))
        if size is None:
            raise ValueError("give a window (such as 1h, 100rows or all), or a gap for sessions")
        silence = END if forget is None else positive(forget, "forget")
        if isinstance(size, Mapping):
            if slide is not None:
                raise ValueError("windows that follow a schedule cannot slide")
            Schedule(size, zone("UTC"))
            return Window("time", dict(size), None, silence)
        if size == "all":
            step = Extent.parse(slide, "slide") if slide is not None else None
            if step is None or (step.unit == "rows" and step != _ONE_ROW):
                raise ValueError("window all needs a slide: a duration such as 1m, or 1row")
            return Window("trailing" if step == _ONE_ROW else "running", size, str(step), silence)
        extent = Extent.parse(size, "window")
        step = extent if slide is None else Extent.parse(slide, "slide")
        return Window(_kind(extent, step), str(extent), str(step), silence)

    @property
    def on_grid(self) -> bool:
        return self.kind in ("time", "running")

    @property
    def overlapped(self) -> bool:
        return self.slide not in (None, self.size)

    @property
    def endless(self) -> bool:
        """Whether it keeps something for each key for ever."""
        return (self.kind == "tuple" or self.size == "all") and self.silence == END

    def extents(self) -> tuple[Extent, Extent]:
        """The size and the slide. A running window takes its rows a slide at a time."""
        assert isinstance(self.size, str) and self.slide is not None
        slide = Extent.parse(self.slide, "slide")
        return slide if self.size == "all" else Extent.parse(self.size, "window"), slide

    def grid(self, timezone: str) -> Grid:
        if isinstance(self.size, Mapping):
            return Schedule(self.size, zone(timezone))
        size, slide = self.extents()
        local = zone(timezone)
        at = 0 if self.origin in (None, "epoch") else time_of_day(str(self.origin), "origin")
        if slide.unit != "ns":
            return Calendar(size, slide, local, at)
        divides = not DAY % slide.length
        if self.origin == "epoch" or not (self.origin or (divides and size.length < DAY)):
            return Fixed(size.length, slide.length)
        if divides and local.utcoffset(None) is None:
            return Daily(size.length, slide.length, local, at)
        offset = local.utcoffset(datetime(1970, 1, 1)) or timedelta()
        return Fixed(size.length, slide.length, at - int(offset.total_seconds()) * 10**9)

    def anchored(self, origin: str) -> "Window":
        """The window with the job's origin, unless it has its own."""
        if origin != "epoch":
            time_of_day(origin, "origin is epoch or a time of day")
        return replace(self, origin=self.origin or origin) if self.on_grid else self

    def is_moved(self, timezone: str, usual: str | None = None) -> bool:
        """Whether its windows lie elsewhere than they would from the `usual` origin."""
        if self.origin == usual or not self.on_grid:
            return False
        return not self.grid(timezone).is_like(replace(self, origin=usual).grid(timezone))

    def __str__(self) -> str:
        if self.kind == "session":
            return f"gap {spell(self.silence)}"
        slide = f", slide {self.slide}" if self.overlapped else ""
        forget = f", forget {spell(self.silence)}" if self.silence != END else ""
        return f"window {self.size}{slide}{forget}"


def _kind(size: Extent, slide: Extent) -> Literal["time", "trailing", "tuple"]:
    if size.unit == "mo" and slide.unit in ("ns", "rows"):
        raise ValueError(f"a window of {size} slides by days, weeks or months, not by {slide}")
    if size.unit != "rows" and slide == _ONE_ROW:
        return "trailing"
    if (size.unit == "rows") != (slide.unit == "rows"):
        raise ValueError(
            f"a window of {size} cannot slide by {slide}: tuple windows slide by rows, "
            "and time windows by time or by 1row"
        )
    # Months may be as short as 28 days, and a local day as long as 25 hours.
    shortest = size.count * 28 * DAY if size.unit == "mo" != slide.unit else size.length
    longest = slide.length + (DAY // 24 if size.unit == "ns" != slide.unit else 0)
    if longest > shortest:
        raise ValueError(f"a slide of {slide} would leave rows outside every window of {size}")
    if size.unit == "rows":
        return "tuple"
    if (overlap := -(-size.length // slide.length)) > MOST_OVERLAP:
        raise ValueError(
            f"a window of {size} every {slide} puts each row in {overlap:,} windows, and the "
            f"limit is {MOST_OVERLAP:,}: use a longer slide, or 1row for a result per row"
        )
    return "time"
