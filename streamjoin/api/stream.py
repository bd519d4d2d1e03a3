"""Streams: immutable descriptions of rows, each step returning a new one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from streamjoin.errors import JobError, checking
from streamjoin.operators import expressions, rowwise
from streamjoin.operators.base import Operator, Setup
from streamjoin.operators.waiting import DropDuplicates
from streamjoin.operators.window.build import build
from streamjoin.plan.nodes import Node, Placement
from streamjoin.plan.reductions import Application, Fill, Reduction
from streamjoin.windows import aggregates
from streamjoin.windows.aggregates import Aggregate
from streamjoin.windows.durations import END, Duration, positive
from streamjoin.windows.kinds import Size, Window

Names = str | Sequence[str] | None


def names(given: Names) -> tuple[str, ...]:
    listed = () if given is None else (given,) if isinstance(given, str) else tuple(given)
    if not all(isinstance(name, str) and name for name in listed) or len(set(listed)) < len(listed):
        raise JobError(f"{given!r} is not a column's name, or a list of different ones")
    return listed


@dataclass(frozen=True)
class Stream:
    node: Node = field(repr=False)
    # What a join puts in front of this stream's columns.
    name: str
    key: tuple[str, ...]
    # The column that event time came from.
    time: str | None

    def named(self, name: str) -> "Stream":
        """The same rows under another name, which a join puts in front of their columns."""
        return replace(self, name=name)

    def filter(self, condition: pl.Expr) -> "Stream":
        """The rows for which a Polars expression is true."""
        expressions.check(condition)
        return self._then("filter", str(condition), lambda _: rowwise.Filter(condition, self.key))

    def select(self, *columns: str | pl.Expr, **named: str | pl.Expr) -> "Stream":
        """Only these columns and expressions, and the key."""
        return self._compute("select", columns, named)

    def with_columns(self, *columns: pl.Expr, **named: str | pl.Expr) -> "Stream":
        """These expressions as new columns, or in place of those with their names."""
        return self._compute("with_columns", columns, named)

    def map_batches(self, function: Callable[[pl.DataFrame], pl.DataFrame]) -> "Stream":
        """Rows through a function of a DataFrame, which may be of any length.

        The frame has a column `_row`. A function that drops, adds or reorders rows must keep it.
        """
        return self._map("map_batches", function, lambda _: rowwise.MapBatches(function, self.key))

    def map_rows(self, function: Callable[[dict[str, Any]], Any]) -> "Stream":
        """Each row, as a dict, through a function that returns a dict, a list of them, or None."""
        return self._map("map_rows", function, lambda _: rowwise.MapRows(function, self.key))

    def key_by(self, *columns: str, **computed: pl.Expr) -> "Stream":
        """The same rows with another key; given nothing, with none."""
        stream, key = (
            self.with_columns(**computed) if computed else self,
            names([*columns, *computed]),
        )
        keyed = stream._then("key_by", ", ".join(key), lambda _: rowwise.KeyBy(key), moved=True)
        return replace(keyed, node=replace(keyed.node, key=key), key=key)

    def key_by_place(self, region: str, sensor: str, *, detailed: Collection[object]) -> "Stream":
        """Keyed by region, and by sensor too in the `detailed` regions. Elsewhere it is "all"."""
        chosen = pl.col(region).cast(pl.String).is_in([str(each) for each in detailed])
        own = pl.when(chosen).then(pl.col(sensor).cast(pl.String)).otherwise(pl.lit("all"))
        return self.key_by(region, sensor).key_by(region, **{sensor: own})

    def drop_duplicates(self) -> "Stream":
        """Of the rows with one key and time, only the first. Rows wait for the watermark."""
        return self.keeping("drop_duplicates", "", DropDuplicates, uses_order=True)

    def reduce(
        self,
        window: Size | None = None,
        *,
        slide: Duration | None = None,
        gap: Duration | None = None,
        early: Duration | None = None,
        fill: Fill | None = None,
        max_gap: Duration | None = None,
        forget: Duration | None = None,
        **results: Aggregate,
    ) -> "Reduced":
        """Aggregates for each key and window, as in `reduce("1h", warmth=sj.mean("value"))`."""
        with checking():
            aggregates.check(results)
            return self._reduced(
                Reduction(
                    self.key,
                    Window.of(window, slide, gap, forget),
                    results,
                    None if early is None else positive(early, "early"),
                    fill,
                    END if max_gap is None else positive(max_gap, "max_gap"),
                    times=("window_start", "window_end", self.time or ""),
                )
            )

    def apply(
        self,
        function: Callable[..., Any],
        window: Size | None = None,
        *,
        slide: Duration | None = None,
        gap: Duration | None = None,
        previous: bool = False,
        early: Duration | None = None,
        forget: Duration | None = None,
    ) -> "Stream":
        """Each key's rows in each window, in order, through a function of a DataFrame.

        It returns a DataFrame, a dict, a list of dicts or None. With `previous`, it is also given
        its latest result for that key, as a DataFrame, or None.
        """
        with checking():
            application = Application(
                self.key,
                Window.of(window, slide, gap, forget),
                function,
                previous,
                END if forget is None else positive(forget, "forget"),
                None if early is None else positive(early, "early"),
            )
        application.check()
        stream = self.keeping(
            "apply", str(application), lambda setup: build(application, setup), uses_order=True
        )
        return Stream(replace(stream.node, plan=application), self.name, self.key, "window_end")

    def _reduced(self, reduction: Reduction) -> "Reduced":
        reduction.check()
        stream = self.keeping(
            "rollup" if reduction.rollup else "reduce",
            str(reduction),
            lambda setup: build(reduction, setup),
            uses_order=reduction.uses_order,
        )
        node = replace(stream.node, rollup=reduction.rollup, plan=reduction)
        return Reduced(node, self.name, self.key, "window_end", reduction)

    def keeping(
        self, kind: str, text: str, make: Callable[[Setup], Operator], *, uses_order: bool
    ) -> "Stream":
        """A step that keeps state for each key, by event time."""
        if self.time is None:
            raise JobError(f"{kind} needs event time: give {self.name} a time column")
        place: Placement = "key" if self.key else "first"
        node = Node(
            kind,
            ", ".join(filter(None, [f"by {', '.join(self.key)}" if self.key else "", text])),
            (self.node,),
            make,
            stateful=True,
            uses_order=uses_order,
            needs=place,
            placement=place,
        )
        return Stream(node, self.name, self.key, self.time)

    def _then(
        self, kind: str, text: str, make: Callable[[Setup], Operator], *, moved: bool = False
    ) -> "Stream":
        """A step without state. If keys may have `moved`, rows are no longer with their task."""
        placement = "any" if moved and self.node.placement == "key" else self.node.placement
        node = Node(kind, text, (self.node,), make, placement=placement)
        return Stream(node, self.name, self.key, self.time)

    def _compute(self, kind: str, plain: Sequence[Any], named: Mapping[str, Any]) -> "Stream":
        def checked(each: Any) -> pl.Expr:
            return expressions.check(pl.col(each) if isinstance(each, str) else each)

        made = [*map(checked, plain), *(checked(each).alias(name) for name, each in named.items())]
        outputs = {
            e.meta.output_name(raise_if_undetermined=False) for e in made if not e.meta.is_column()
        }
        return self._then(
            kind,
            ", ".join(map(str, made)),
            lambda _: rowwise.Compute(made, self.key, keep=kind == "with_columns"),
            moved=bool(outputs & {None, *self.key}),
        )

    def _map(self, kind: str, function: object, make: Callable[[Setup], Operator]) -> "Stream":
        if not callable(function):
            raise JobError(f"{kind} takes a function, not {function!r}")
        return self._then(kind, getattr(function, "__name__", "a function"), make, moved=True)


@dataclass(frozen=True)
class Reduced(Stream):
    reduction: Reduction = field(repr=False)

    def rollup(self, window: Size) -> "Reduced":
        """The same aggregates over longer windows, from these windows' states."""
        with checking():
            coarser = Window.of(window)
        for each in (self.reduction.window, coarser):
            if each.kind != "time" or each.overlapped:
                raise JobError(
                    f"a rollup is from and to time windows that do not overlap, not {each}"
                )
        return self._reduced(self.reduction.rolled_up(coarser))
