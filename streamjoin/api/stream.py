"""Streams: immutable descriptions of rows, each step returning a new one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import polars as pl

from streamjoin.api import running
from streamjoin.api.arguments import checked
from streamjoin.errors import JobError, checking
from streamjoin.plan import keyed, rowwise, terms
from streamjoin.plan.nodes import Node
from streamjoin.plan.plan import Plan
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
    # The column that event time came from.
    time: str | None

    @property
    def key(self) -> tuple[str, ...]:
        return self.node.key

    @checked
    def named(self, name: str) -> Self:
        """The same rows under another name, which a join puts in front of their columns."""
        return replace(self, name=name)

    def filter(self, condition: pl.Expr) -> "Stream":
        """The rows for which a Polars expression is true."""
        return self.then(rowwise.Filter((self.node,), terms.check(condition)))

    def select(self, *columns: str | pl.Expr, **named: str | pl.Expr) -> "Stream":
        """Only these columns and expressions, and the key."""
        return self.then(rowwise.Select((self.node,), _expressions(columns, named)))

    def with_columns(self, *columns: pl.Expr, **named: str | pl.Expr) -> "Stream":
        """These expressions as new columns, or in place of those with their names."""
        return self.then(rowwise.WithColumns((self.node,), _expressions(columns, named)))

    @checked
    def map_batches(self, function: Callable[[pl.DataFrame], pl.DataFrame]) -> "Stream":
        """Rows through a function of a DataFrame, which may be of any length.

        The frame has a column `_row`. A function that drops, adds or reorders rows must keep it.
        """
        return self.then(rowwise.MapBatches((self.node,), function))

    @checked
    def map_rows(self, function: Callable[[dict[str, Any]], Any]) -> "Stream":
        """Each row, as a dict, through a function that returns a dict, a list of them, or None."""
        return self.then(rowwise.MapRows((self.node,), function))

    def key_by(self, *columns: str, **computed: pl.Expr) -> "Stream":
        """The same rows with another key; given nothing, with none."""
        stream = self.with_columns(**computed) if computed else self
        return self.then(rowwise.KeyBy((stream.node,), names([*columns, *computed])))

    @checked
    def key_by_place(self, region: str, sensor: str, *, detailed: Collection[object]) -> "Stream":
        """Keyed by region, and by sensor too in the `detailed` regions. Elsewhere it is "all"."""
        chosen = pl.col(region).cast(pl.String).is_in([str(each) for each in detailed])
        own = pl.when(chosen).then(pl.col(sensor).cast(pl.String)).otherwise(pl.lit("all"))
        return self.key_by(region, sensor).key_by(region, **{sensor: own})

    @checked
    def drop_duplicates(self, *, id: str | None = None) -> "Stream":
        """Of the rows with one key and time, only the first. Rows wait for the watermark."""
        return self.then(keyed.DropDuplicates((self.node,), id=id))

    @checked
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
        **results: Aggregate | str,
    ) -> "Reduced":
        """Aggregates for each key and window, as in `reduce("1h", warmth=sj.mean("value"))`.

        `id="..."` names the step's state. Given an aggregate, `id` is a column like any other.
        """
        given: dict[str, Any] = dict(results)
        step = given.pop("id") if isinstance(given.get("id"), str) else None
        with checking():
            aggregates.check(given)
            return self._reduced(
                Reduction(
                    self.key,
                    Window.of(window, slide, gap, forget),
                    given,
                    None if early is None else positive(early, "early"),
                    fill,
                    END if max_gap is None else positive(max_gap, "max_gap"),
                    times={
                        n: each.time for n, each in self.node.schema.fields.items() if each.time
                    },
                ),
                step,
            )

    @checked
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
        id: str | None = None,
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
        return replace(self.then(keyed.Apply((self.node,), application, id=id)), time="window_end")

    @checked
    def collect(
        self, given: Any = None, /, *, timezone: str = "UTC", **inputs: Any
    ) -> pl.DataFrame:
        """Its rows, from DataFrames or files given by their sources' names; of one, without it.

        Rejected rows go to standard error.
        """
        plan = Plan.of("collect", {"rows": self.node}, timezone=timezone)
        if given is not None:
            if len(sources := {node.source.name for node in plan.names if node.source}) > 1:
                raise JobError(f"give each input by its name: {', '.join(sorted(sources))}")
            inputs = {sources.pop(): given} | inputs
        return running.collect(plan, inputs)["rows"]

    def then(self, node: Node) -> "Stream":
        """The stream that a next step makes of it."""
        if node.stateful and self.time is None:
            raise JobError(f"{node.kind} needs event time: give {self.name} a time column")
        return Stream(node, self.name, self.time)

    def _reduced(self, reduction: Reduction, id: str | None) -> "Reduced":
        reduction.check()
        node = self.then(keyed.Reduce((self.node,), reduction, id=id)).node
        return Reduced(node, self.name, "window_end", reduction)


@dataclass(frozen=True)
class Reduced(Stream):
    reduction: Reduction = field(repr=False)

    @checked
    def rollup(self, window: Size, *, id: str | None = None) -> "Reduced":
        """The same aggregates over longer windows, from these windows' states."""
        with checking():
            coarser = Window.of(window)
        finer = self.reduction
        for each in (finer.window, coarser):
            if each.kind != "time" or each.overlapped:
                raise JobError(
                    f"a rollup is from and to time windows that do not overlap, not {each}"
                )
        return self._reduced(finer.rolled_up(coarser), id)


def _expressions(plain: Sequence[Any], named: Mapping[str, Any]) -> tuple[pl.Expr, ...]:
    def read(each: Any) -> pl.Expr:
        return terms.check(pl.col(each) if isinstance(each, str) else each)

    return (*map(read, plain), *(read(each).alias(name) for name, each in named.items()))
