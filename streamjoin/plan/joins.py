"""What a join is asked to do, checked when it is declared, and which algorithm does it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

from streamjoin.errors import JobError
from streamjoin.windows.durations import END, Duration, nanoseconds, positive, spell

MOST_INPUTS = 16
HASHED = ("symmetric-hash", "mjoin", "amjoin")
ALGORITHMS = (*HASHED, "handshake", "sort-merge", "nested-loop")
HOWS = ("inner", "left", "full")
REMEDIES = ("twice", "gaps")


@dataclass(frozen=True)
class JoinWindow:
    """Which rows of the other inputs a row meets.

    By time, those from `back` before the end of its step to `ahead` after the start of its step;
    the second input of a before/after window has the two swapped. By count, the `last` so many.
    """

    kind: Literal["time", "tuple", "asof", "bounded", "lookup"]
    text: str
    back: int | None = None
    ahead: int | None = None
    step: int = 1
    last: int = 0
    per_key: bool = True
    forget: int = END

    @staticmethod
    def of(
        inputs: int,
        *,
        within: Duration | None = None,
        before: Duration | None = None,
        after: Duration | None = None,
        slide: Duration | None = None,
        last: int | None = None,
        scope: str = "key",
        asof: bool = False,
        forget: Duration | None = None,
    ) -> "JoinWindow":
        options = {"within": within, "before": before, "after": after, "slide": slide}
        given = {name for name, value in (options | {"last": last}).items() if value is not None}
        given |= {"asof"} if asof else set()
        allowed = ({"before", "after"}, {"within", "slide"}, {"within", "last"}, {"within", "asof"})
        if not any(given <= each for each in allowed):
            raise JobError(f"{' and '.join(sorted(given))} do not go together in one join")
        if scope not in ("key", "stream") or (scope == "stream" and last is None):
            raise JobError("scope is key or stream, and goes with last")
        if inputs == 1:
            if given:
                raise JobError("a join of one stream with tables has no window")
            return JoinWindow("lookup", "tables only")
        if before is not None or after is not None:
            if inputs != 2:
                raise JobError(f"before and after are for two inputs, not {inputs}: use within")
            back = nanoseconds("0s" if before is None else before, "before", signed=True)
            ahead = nanoseconds("0s" if after is None else after, "after", signed=True)
            text = f"before {spell(back)}, after {spell(ahead)}"
            if back + ahead < 0:
                raise JobError(f"no two times are as far apart as {text} asks")
            return JoinWindow("time", text, back, ahead)
        span = None if within is None else nanoseconds(within, "within")
        text = "" if span is None else f"within {spell(span)}"
        if slide is not None:
            step = positive(slide, "slide")
            if not span or span % step:
                raise JobError(f"a slide of {spell(step)} needs a within that is a multiple of it")
            return JoinWindow("time", f"{text}, slide {spell(step)}", span - 1, span - 1, step)
        if not asof and last is None:
            return (
                JoinWindow("time", text, span, span) if text else JoinWindow("bounded", "bounded")
            )
        if last is not None and not (isinstance(last, int) and 0 < last < 2**31):
            raise JobError(f"last is a number of rows from 1 up, not {last!r}")
        silence = END if forget is None else positive(forget, "forget")
        words = ["as of" if asof else f"last {last} per {scope}", text]
        words += [f"forget {spell(silence)}"] if forget is not None else []
        kind: Literal["asof", "tuple"] = "asof" if asof else "tuple"
        text = ", ".join(filter(None, words))
        return JoinWindow(kind, text, span, span, 1, last or 1, scope == "key", silence)

    def reach(self, port: int) -> tuple[int, int]:
        assert self.back is not None and self.ahead is not None
        return (self.ahead, self.back) if port else (self.back, self.ahead)

    @property
    def timed(self) -> bool:
        return self.back is not None


@dataclass(frozen=True)
class JoinPlan:
    # The streams and then the tables: each one's name, and the columns of its key.
    names: tuple[str, ...]
    keys: tuple[tuple[str, ...], ...]
    streams: int
    # The name of the result's time, if it has one.
    time: str | None
    window: JoinWindow
    how: str = "inner"
    bands: Mapping[str, float] = field(default_factory=dict)
    where: pl.Expr | None = None
    algorithm: str = "auto"
    remedy: str | None = "twice"
    threads: int | None = None
    # Whether an input is a time window's result, whose last instant is written as its end.
    of_windows: bool = False

    def check(self) -> None:
        if not 2 <= len(self.names) <= MOST_INPUTS or not self.streams:
            raise JobError(f"a join takes 2 to {MOST_INPUTS} inputs, a stream among them")
        if len(set(self.names)) < len(self.names):
            raise JobError(
                f"a join's inputs need different names, and are {', '.join(self.names)}: "
                "use NAME=IN on the command line, or .named() in Python"
            )
        if len(set(map(len, self.keys))) > 1:
            keys = "; ".join(
                f"{n}: {', '.join(k) or 'none'}" for n, k in zip(self.names, self.keys, strict=True)
            )
            raise JobError(f"a join's inputs need keys of as many columns, and have {keys}")
        for name, value, choices in (
            ("how", self.how, HOWS),
            ("algorithm", self.algorithm, ("auto", *ALGORITHMS)),
            ("remedy", self.remedy, REMEDIES),
        ):
            if value not in choices:
                raise JobError(f"{name} is one of {', '.join(choices)}, not {value!r}")
        for column, width in self.bands.items():
            if not (isinstance(width, int | float) and 0 <= width < float("inf")):
                raise JobError(f"the band on {column} is a number from 0 up, not {width!r}")
        if self.threads is not None and not 1 <= self.threads <= 256:
            raise JobError(f"threads is a number from 1 to 256, not {self.threads}")
        for column in () if self.where is None else self.where.meta.root_names():
            if not (self.origin_of(column) or column in (*self.keys[0], self.time)):
                prefixes = ", ".join(f"{name}_" for name in self.names)
                raise JobError(f"where uses {column!r}, but a join's columns begin with {prefixes}")
        if self.streams == 1 and self.how == "full":
            raise JobError(
                "a table's rows are never emitted alone: use how left, or make it an input"
            )
        windowless = self.window.kind in ("bounded", "lookup")
        if windowless and not (self.keys[0] or self.bands or self.where is not None):
            raise JobError("a join without a window needs a key or a band")
        if self.algorithm != "auto" and self.algorithm not in (able := self._able()):
            keyed = "keyed" if self.keys[0] else "keyless"
            raise JobError(
                f"{self.algorithm} cannot do a {keyed} join of {self.streams} streams; "
                f"these can: {', '.join(('auto', *able))}"
            )

    def origin_of(self, column: str) -> tuple[int, str] | None:
        """The input and the column of it that a result's column carries."""
        owners = [name for name in self.names if column.startswith(f"{name}_")]
        if not owners or column in (*self.keys[0], self.time):
            return None
        owner = max(owners, key=len)
        return self.names.index(owner), column[len(owner) + 1 :]

    def _able(self) -> tuple[str, ...]:
        if self.streams != 2:
            return HASHED[1:] if self.keys[0] or not self.bands else ()
        return ALGORITHMS if self.keys[0] or not self.bands else ALGORITHMS[len(HASHED) :]

    def choice(self) -> tuple[str, str]:
        """The algorithm, and why it was chosen."""
        if self.algorithm != "auto":
            return self.algorithm, "it was asked for"
        if self.streams == 1:
            return "mjoin", "each row looks its key up in the tables"
        if self.streams > 2:
            return (
                "mjoin",
                f"{self.streams} streams are probed in one step, the most selective first",
            )
        if self.bands and not self.keys[0]:
            return "sort-merge", "there is no key to hash, and the band's column can be kept sorted"
        return "symmetric-hash", "two streams, whose rows are found by key and then by time"

    def __str__(self) -> str:
        bands = [f"band {column}={width:g}" for column, width in self.bands.items()]
        tables = [f"table {name}" for name in self.names[self.streams :]]
        return ", ".join([self.how, self.window.text, *bands, *tables])
