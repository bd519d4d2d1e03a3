"""What a join is asked to do, checked when it is declared, and which algorithm does it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, get_args

import polars as pl

from streamjoin.errors import JobError
from streamjoin.plan import terms, uses
from streamjoin.plan.nodes import Node, Placement, Reads
from streamjoin.plan.schema import Demand, Field, Schema, TimeSpelling
from streamjoin.plan.terms import Term
from streamjoin.windows.durations import END, Duration, nanoseconds, positive, spell

MOST_INPUTS = 16
How = Literal["inner", "left", "full"]
Direction = Literal["backward", "forward", "nearest"]
Scope = Literal["key", "stream"]
Remedy = Literal["twice", "gaps"]
Algorithm = Literal[
    "auto", "symmetric-hash", "mjoin", "amjoin", "handshake", "sort-merge", "nested-loop"
]
ALGORITHMS = get_args(Algorithm)[1:]
HASHED = ALGORITHMS[:3]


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
    direction: Direction = "backward"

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
        asof: bool | Direction = False,
        forget: Duration | None = None,
    ) -> "JoinWindow":
        options = {"within": within, "before": before, "after": after, "slide": slide}
        given = {name for name, value in (options | {"last": last}).items() if value is not None}
        given |= {"asof"} if asof else set()
        allowed = ({"before", "after"}, {"within", "slide"}, {"within", "last"}, {"within", "asof"})
        if not any(given <= each for each in allowed):
            raise JobError(f"{' and '.join(sorted(given))} do not go together in one join")
        if scope == "stream" and last is None:
            raise JobError("scope goes with last")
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
        direction: Direction = "backward" if isinstance(asof, bool) else asof
        if direction != "backward" and forget is not None:
            raise JobError(f"forget is for an as-of join that looks back: give {direction} within")
        words = ["as of" if asof else f"last {last} per {scope}", text]
        words[0] += f" {direction}" * (direction != "backward")
        words += [f"forget {spell(silence)}"] if forget is not None else []
        kind: Literal["asof", "tuple"] = "asof" if asof else "tuple"
        text = ", ".join(filter(None, words))
        return JoinWindow(kind, text, span, span, 1, last or 1, scope == "key", silence, direction)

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
        for column, width in self.bands.items():
            if not (isinstance(width, int | float) and 0 <= width < float("inf")):
                raise JobError(f"the band on {column} is a number from 0 up, not {width!r}")
        if self.threads is not None and not 1 <= self.threads <= 256:
            raise JobError(f"threads is a number from 1 to 256, not {self.threads}")
        for column in () if self.where is None else self.where.meta.root_names():
            if not (self.origins(column) or column in (*self.keys[0], self.time)):
                prefixes = ", ".join(f"{name}_" for name in self.names)
                raise JobError(f"where uses {column!r}, but a join's columns begin with {prefixes}")
        windowless = self.window.kind in ("bounded", "lookup")
        if windowless and not (self.keys[0] or self.bands or self.where is not None):
            raise JobError("a join without a window needs a key or a band")
        if self.algorithm != "auto" and self.window.direction != "backward":
            raise JobError(f"the join {self.window.text} has no choice of algorithm")
        if self.algorithm != "auto" and self.algorithm not in (able := self._able()):
            keyed = "keyed" if self.keys[0] else "keyless"
            raise JobError(
                f"{self.algorithm} cannot do a {keyed} join of {self.streams} streams; "
                f"these can: {', '.join(('auto', *able))}"
            )

    def origins(self, column: str) -> list[tuple[int, str]]:
        """The inputs and their columns that a result's column may carry, the longest name first."""
        owners = [name for name in self.names if column.startswith(f"{name}_")]
        if column in (*self.keys[0], self.time):
            return []
        owners.sort(key=len, reverse=True)
        return [(self.names.index(owner), column[len(owner) + 1 :]) for owner in owners]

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
                f"{self.streams} streams are probed in one step, the most selective first; "
                "it turns to amjoin while most keys are missing from some input",
            )
        if self.bands and not self.keys[0]:
            return "sort-merge", "there is no key to hash, and the band's column can be kept sorted"
        return "symmetric-hash", "two streams, whose rows are found by key and then by time"

    def __str__(self) -> str:
        bands = [f"band {column}={width:g}" for column, width in self.bands.items()]
        tables = [f"table {name}" for name in self.names[self.streams :]]
        return ", ".join([self.how, self.window.text, *bands, *tables])


@dataclass(frozen=True, eq=False)
class Join(Node):
    plan: JoinPlan
    # For each table: whether a row meets its own time's version. `corrections.live` sets these.
    follows_time: tuple[bool, ...] = ()
    # The tables, by number, that keep every version: they cannot grow, and a row may be of any age.
    whole_tables: tuple[int, ...] = ()
    # Whether even a lookup must have a key's rows in one task, where their retractions will come.
    placed_by_key: bool = False
    kind = "join"
    stateful = holds_rows = True

    @property
    def text(self) -> str:
        by = f" by {', '.join(self.key)}" if self.key else ""
        return f"{' and '.join(self.plan.names)}{by}, {self.plan}"

    @property
    def form(self) -> str:
        """The form leaves out a time window's length, which may be edited.

        Inputs count by position.
        """
        plan, window = self.plan, self.plan.window
        timed = f"in time, by steps of {window.step}" if window.kind == "time" else window.text
        return f"{plan.names} by {plan.keys}, {replace(plan, window=replace(window, text=timed))}"

    @cached_property
    def terms(self) -> Sequence[Term]:
        return [] if self.plan.where is None else [terms.parse(self.plan.where)]

    @cached_property
    def schema(self) -> Schema:
        plan, first = self.plan, self.inputs[0].schema
        # A key's columns are the first input's, unless the row is another's that met nothing.
        fields = {name: first[name] if plan.how != "full" else Field() for name in self.key}
        if plan.time and plan.time not in fields:
            fields[plan.time] = Field(time=TimeSpelling(first.epoch_unit))
        for name, each in zip(plan.names, self.inputs, strict=True):
            own = each.schema.fields.items()
            fields |= {f"{name}_{column}": field for column, field in own if column not in each.key}
        rest = any(each.schema.rest for each in self.inputs)
        return Schema(fields, rest, first.epoch_unit).keyed(self.key)

    @property
    def needs(self) -> Placement:
        if self.plan.window.kind == "lookup":
            return "key" if self.placed_by_key else "any"
        return "key" if self.key and self.plan.window.per_key else "first"

    @property
    def uses_order(self) -> bool:
        return bool(self.plan.window.last)

    def order_width(self, inputs: Sequence[int], ranked: bool) -> int:
        return (sum(inputs[: self.plan.streams]) + len(inputs)) * ranked

    def reads(self, port: int) -> Reads:
        for term in self.terms:
            for name, use in uses.reads(term, self.schema, "bool"):
                yield from ((own, use) for owner, own in self.origins(name)[:1] if owner == port)
        if port < self.plan.streams or self.plan.streams == 1:
            yield from ((name, "float") for name in self.plan.bands)

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        return self.plan.origins(column)

    def wants_all(self, wanted: Demand) -> bool:
        return wanted.rest or any(map(uses.selects, self.terms))

    def demand(self, port: int, wanted: Demand) -> Demand:
        where = [each for term in self.terms for each in uses.reads(term, self.schema, "bool")]
        # A table counts in the bands whose columns it has.
        bands = Demand.of((name, "float") for name in self.plan.bands)
        return super().demand(port, wanted | Demand.of(where)) | bands

    def filtered_through(self, port: int) -> bool:
        """Not where a row also pushes others out of a tuple window, or keeps its key alive."""
        plan, window = self.plan, self.plan.window
        if plan.how == "full" or window.kind == "tuple" or window.forget < END:
            return False
        return port == 0 or (plan.how == "inner" and window.kind != "asof" and port < plan.streams)
