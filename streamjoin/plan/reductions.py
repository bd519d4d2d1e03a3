"""What a `reduce` or an `apply` is to compute: all that the plan needs to know of a window."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import polars as pl

from streamjoin.data.columns import JSON
from streamjoin.data.numbers import NUMBER
from streamjoin.errors import JobError
from streamjoin.plan import terms
from streamjoin.plan.schema import TimeSpelling, Use
from streamjoin.windows.aggregates import Aggregate, Column, Part, plain_name
from streamjoin.windows.durations import END, spell
from streamjoin.windows.kinds import Window
from streamjoin.windows.layout import Layout

Fill = Literal["null", "previous", "linear"]
# A column's type; None where that is not known.
Type = pl.DataType | None

_BYTES_BESIDE_A_STATE = _BYTES_BESIDE_A_ROW = 40
_CARRIED_BYTES = 24
_ENDLESS_REMEDIES = {
    "labels": ": declare its categories",
    "numbers": ": use approx_percentile (approx_p95)",
    "texts": ": use approx_distinct",
}


@dataclass(frozen=True)
class Reduction:
    key: tuple[str, ...]
    window: Window
    aggregates: Mapping[str, Aggregate]
    early: int | None = None
    fill: Fill | None = None
    max_gap: int = END
    # Whether it merges the states of a finer reduction, rather than rows.
    rollup: bool = False
    # The input's columns that hold times, which `min` and `max` compare as such even in ISO form.
    times: Mapping[str, TimeSpelling] = field(default_factory=dict)
    # Of a rollup: the silence after which the finer one starts a key anew.
    finer_forget: int = END

    @property
    def forget(self) -> int:
        return min(self.window.silence, self.finer_forget)

    @property
    def follows_rows(self) -> bool:
        """Whether a row's effect depends on its key's row before, however long ago that came."""
        return any(part.follows_rows for part in self.parts)

    @property
    def holds(self) -> bool:
        return any(part.kind == "held" for part in self.parts)

    @property
    def folds(self) -> bool:
        """Whether a pane can stand for its rows, wherever they were merged into it."""
        needs_rows = self.follows_rows or any(part.keeps_rows for part in self.parts)
        return self.window.on_grid and not (needs_rows or self.rollup)

    @property
    def fills_gaps(self) -> bool:
        """Whether a key's next row may bring results for windows that closed long ago."""
        return self.window.kind == "time" and bool(self.fill or self.holds)

    @property
    def parts(self) -> list[Part]:
        return [part for each in self.aggregates.values() for part in each.parts]

    @property
    def reads(self) -> list[tuple[Column, Use]]:
        """The columns and expressions that it reads, each perhaps in several ways."""
        layout = self.layout(0, ranked=False)
        return [
            (column, _use(part, place, layout))
            for part in ([] if self.rollup else self.parts)
            for place, column in enumerate(part.columns)
        ]

    @property
    def columns(self) -> list[str]:
        """The columns of its aggregates, as far as they are known before there is a result."""
        return [column for name, each in self.aggregates.items() for column in each.columns(name)]

    @property
    def open(self) -> bool:
        """Whether it may have other columns than those: a user's function may return a dict."""
        return any(each.inputs for each in self.aggregates.values())

    def types(self, type_of: Callable[[Column], Type]) -> dict[str, Type]:
        """The types of `columns`, given those of the rows; of a rollup, the rows first reduced."""
        layout = self.layout(0, ranked=False)
        types: dict[str, Type] = {}
        for name, each in self.aggregates.items():
            part = each.parts[0]
            dtype: Type = None if each.inputs else pl.Float64()
            if each.typed:
                dtype = type_of(part.columns[-1])
                dtype = dtype if layout.carries(part) else result_type(part, dtype)
                dtype = interpolated_type(dtype) if self.fill == "linear" else dtype
            elif (
                part.kind == "mean" and not each.inputs and type_of(part.columns[0]) == pl.Duration
            ):
                dtype = type_of(part.columns[0])
            names = each.columns(name)
            types |= zip(names, each.dtypes or [dtype] * len(names), strict=True)
        return types

    def spelling(self, column: Column) -> TimeSpelling | None:
        """How one of the input's columns spells its times, if it holds times."""
        return self.times.get(plain_name(column) or "")

    @property
    def result_times(self) -> dict[str, TimeSpelling]:
        """The results that carry one of the input's times."""
        layout = self.layout(0, ranked=False)
        return {
            name: spelling
            for name, each in self.aggregates.items()
            if each.typed and layout.carries(each.parts[0])
            if (spelling := self.spelling(each.parts[0].columns[-1]))
        }

    @property
    def uses_order(self) -> bool:
        ordered = any(part.picks_row or part.kind == "numbers" for part in self.parts)
        return ordered or self.follows_rows or not self.window.on_grid

    def layout(self, input_width: int, ranked: bool) -> Layout:
        if self.rollup:
            # It has the finer window's layout, whose results are ordered by a row's time and order.
            input_width, ranked = max(input_width - 1, 0), input_width > 0
        return Layout(self.parts, input_width, ranked=ranked, times=self.times, spell=spelt)

    def order_width(self, input_width: int, ranked: bool) -> int:
        """The width of the results' order. They are `ranked` if a later step uses that."""
        return input_width if self.rollup else (1 + input_width) * ranked

    def state_bytes(self, input_width: int, ranked: bool) -> tuple[int, int]:
        """About what a pane takes, and what each row takes if rows are kept."""
        layout = self.layout(input_width, ranked)
        carried = _CARRIED_BYTES * sum(map(layout.carries, layout.merged))
        row = _BYTES_BESIDE_A_ROW + 8 * len(layout.kept) if layout.kept else 0
        return _BYTES_BESIDE_A_STATE + 8 * layout.width + carried, row

    @property
    def endless(self) -> bool:
        """Whether it keeps something for each key for ever."""
        fills = bool(self.fill) and self.max_gap == END and self.window.silence == END
        follows = self.follows_rows and (self.forget == END or self.window.kind == "session")
        return fills or follows or self.window.endless

    def rolled_up(self, window: Window) -> "Reduction":
        return Reduction(
            self.key,
            window,
            self.aggregates,
            rollup=True,
            times=self.times,
            finer_forget=self.forget,
        )

    def check(self) -> None:
        window = self.window
        taken = _check_window(self.key, window, self.early)
        for column in self.columns:
            if column in taken:
                raise JobError(
                    f"an aggregate cannot be named {column!r}, which the result already has"
                )
            taken.add(column)
        for aggregate in self.aggregates.values():
            if window.size == "all" and any(part.keeps_rows for part in aggregate.parts):
                remedy = _ENDLESS_REMEDIES.get(aggregate.parts[0].kind, "")
                raise JobError(
                    f"{aggregate} is exact, so on window all it would grow without end{remedy}"
                )
        for read, _ in self.reads:
            if not isinstance(read, str):
                terms.check(read)
        if self.fill not in (None, *get_args(Fill)):
            raise JobError(f"fill is one of {', '.join(get_args(Fill))}, not {self.fill!r}")
        if self.fill and window.kind != "time":
            raise JobError(f"only time windows can be empty and so filled, not {window}")
        if self.max_gap < END and not (self.fill or self.holds):
            raise JobError(
                "max_gap is the longest gap to fill, or that a value holds for: it goes with fill, "
                "time_weighted_mean, integral or time_in"
            )

    def __str__(self) -> str:
        fill = f"fill {self.fill}" if self.fill else ""
        longest = f"up to {spell(self.max_gap)}" if self.max_gap < END else ""
        results = ", ".join(f"{name}={each}" for name, each in self.aggregates.items())
        return ", ".join(filter(None, [str(self.window), fill, longest, results]))


@dataclass(frozen=True)
class Application:
    """It reads every column as it came, and only its results tell its own."""

    key: tuple[str, ...]
    window: Window
    function: Callable[..., Any]
    previous: bool = False
    # The silence after which a key has no previous result.
    forget: int = END
    early: int | None = None

    uses_order = True
    follows_rows = False

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "your function")

    def layout(self, input_width: int, ranked: bool) -> Layout:
        return Layout([], input_width, ranked=ranked)

    def order_width(self, input_width: int, ranked: bool) -> int:
        """A window's result rows are in the order in which the function gave them."""
        return (2 + input_width) * ranked

    def state_bytes(self, input_width: int, ranked: bool) -> tuple[int, int]:
        pane = _BYTES_BESIDE_A_STATE + 8 * self.layout(input_width, ranked).width
        return pane, _BYTES_BESIDE_A_ROW + 8

    @property
    def endless(self) -> bool:
        return self.window.endless or (self.previous and self.forget == END)

    def check(self) -> None:
        if not callable(self.function):
            raise JobError(f"apply takes a function and then its window, not {self.function!r}")
        if self.window.size == "all":
            raise JobError(
                "apply keeps a window's rows, so on window all it would grow without end: "
                "use a finite window, and previous=True to carry a result forward"
            )
        _check_window(self.key, self.window, self.early)
        arguments = ["rows", "previous"] if self.previous else ["rows"]
        try:
            # Some compiled functions have no signature to check.
            with suppress(ValueError):
                inspect.signature(self.function).bind(*arguments)
        except TypeError:
            raise JobError(
                f"with previous={self.previous}, apply calls {self.name}({', '.join(arguments)}), "
                "which does not fit its parameters"
            ) from None

    def __str__(self) -> str:
        # The function's name is left out, so that a job still resumes after it is renamed.
        return f"{self.window}{', given its previous result' if self.previous else ''}"


def own_columns(early: int | None) -> set[str]:
    """The columns that every window's result has, beside the key."""
    return {"window_start", "window_end", *(["final"] if early else [])}


def _check_window(key: tuple[str, ...], window: Window, early: int | None) -> set[str]:
    """Returns the names that are taken."""
    if clash := own_columns(early) & set(key):
        raise JobError(f"a key cannot be named {clash.pop()}: give it another name")
    if early and window.kind == "trailing":
        raise JobError("a slide of 1row has no open windows to emit early")
    return {*key, *own_columns(early)}


def spelt(column: Column) -> str:
    return column if isinstance(column, str) else f"={terms.parse(column)}"


def _use(part: Part, place: int, layout: Layout) -> Use:
    if part.kind == "count":
        return "presence"
    carried = layout.carries(part) and place == len(part.columns) - 1
    compared_as_time = layout.carries(part) and layout.is_time(part.columns[place])
    as_text = part.kind in ("tally", "labels", "texts", "hashes") or bool(part.categories)
    if carried or compared_as_time or as_text:
        return "carried"
    return "number" if part.typed else "float"


def is_text(dtype: Type) -> bool:
    return isinstance(dtype, pl.String | pl.Categorical)


def result_type(part: Part, dtype: Type) -> pl.DataType:
    """The type of a sum, minimum or maximum.

    It is Polars', but a whole sum has at least 64 bits.
    """
    if dtype in (None, JSON, pl.Null):
        return NUMBER
    assert dtype is not None
    if part.kind == "sum":
        if dtype == pl.Boolean or dtype.is_integer():
            return dtype if dtype in (pl.UInt64, pl.Int128) else pl.Int64()
        if isinstance(dtype, pl.Decimal):
            return pl.Decimal(38, dtype.scale)
        return dtype if dtype.is_float() or dtype == pl.Duration else NUMBER
    if is_text(dtype) or dtype == pl.Enum:
        return NUMBER if part.kind in ("top", "bottom") else dtype
    return dtype if dtype.is_numeric() or dtype.is_temporal() or dtype == pl.Boolean else NUMBER


def interpolated_type(dtype: Type) -> Type:
    """The type after linear filling, which may put a fraction between two whole numbers."""
    return NUMBER if dtype is not None and dtype.is_integer() else dtype
