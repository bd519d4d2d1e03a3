"""Streams: immutable descriptions of rows, each step returning a new one."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, Self

import msgspec
import polars as pl

from streamjoin.api import running
from streamjoin.api.arguments import checked
from streamjoin.errors import JobError, checking
from streamjoin.plan import events, keyed, over, reshaping, rowwise, signals, terms, top, updating
from streamjoin.plan.nodes import Node
from streamjoin.plan.plan import Plan
from streamjoin.plan.reductions import Application, Fill, Reduction
from streamjoin.plan.union import Union
from streamjoin.windows import aggregates
from streamjoin.windows.aggregates import Aggregate, Column, plain_name
from streamjoin.windows.cumulating import Cumulating
from streamjoin.windows.durations import END, Duration, nanoseconds, positive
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
        return self._using([condition], lambda node, made: rowwise.Filter((node,), made[0]))

    def select(self, *columns: str | pl.Expr, **named: str | pl.Expr) -> "Stream":
        """Only these columns and expressions, and the key."""
        return self._using(_expressions(columns, named), lambda n, made: rowwise.Select((n,), made))

    def with_columns(self, *columns: pl.Expr, **named: str | pl.Expr) -> "Stream":
        """These expressions as new columns, or in place of those with their names."""
        given = _expressions(columns, named)
        return self._using(given, lambda node, made: rowwise.WithColumns((node,), made))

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
        """The same rows with another key. `key_by()` removes the key."""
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
        **results: Aggregate | pl.Expr | str,
    ) -> "Reduced":
        """Aggregates for each key and window, as in `reduce("1h", warmth=sj.mean("value"))`.

        `id="..."` names the step's state, and `origin="06:00"` moves its windows. But with an
        aggregate as their value, as in `id=sj.last("id")`, those two are ordinary result columns.
        """
        given = signals.as_aggregates(results)
        step, origin = (
            given.pop(name) if isinstance(given.get(name), str) else None
            for name in ("id", "origin")
        )
        with checking():
            aggregates.check(given)
            return self._reduced(
                Reduction(
                    self.key,
                    Window.of(window, slide, gap, forget, origin),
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
        origin: str | None = None,
        id: str | None = None,
    ) -> "Stream":
        """Each key's rows in each window, in order, through a function of a DataFrame.

        It returns a DataFrame, a dict, a list of dicts or None. With `previous`, it is also given
        its latest result for that key, as a DataFrame, or None.
        """
        with checking():
            application = Application(
                self.key,
                Window.of(window, slide, gap, forget, origin),
                function,
                previous,
                END if forget is None else positive(forget, "forget"),
                None if early is None else positive(early, "early"),
            )
        application.check()
        return replace(self.then(keyed.Apply((self.node,), application, id=id)), time="window_end")

    @checked
    def top(
        self,
        n: int,
        *,
        by: Column,
        window: Size,
        per: Names = None,
        origin: str | None = None,
        id: str | None = None,
    ) -> "Stream":
        """The `n` whole rows with the highest `by` in each window, with their `rank` from 1.

        Rows of all keys compete, or those that agree in the columns `per`, the result's key.
        """
        with checking():
            windows = Window.of(window, origin=origin)
        if n < 1:
            raise JobError(f"n is a number of rows from 1 up, not {n}")
        if windows.kind != "time":
            raise JobError(f"top takes time windows, such as 1h, not {windows}")
        if clash := set(names(per)) & set(top.OWN_COLUMNS):
            raise JobError(f"per cannot be {clash.pop()}, which the result has: name it anew")
        renamed = {name: f"{self.name}_{name}" for name in top.OWN_COLUMNS}
        if isinstance(self, Reduced) and self.reduction.window == windows:
            del renamed["window_start"], renamed["window_end"]
        rows = self if names(per) == self.key else self.key_by(*names(per))
        compared = plain_name(by) or terms.check(by)
        node = top.Top((rows.node,), int(n), (compared,), windows, renamed, id=id)
        return replace(self.then(node), time="window_end")

    @checked
    def cumulate(self, window: Duration, *, step: Duration, **results: Aggregate) -> "Reduced":
        """As `reduce`, with a result after each `step` for the window so far."""
        with checking():
            aggregates.check(results)
            growing = Cumulating.by(step, window)
            return self._reduced(updating.reduction(self.node, growing, results), None)

    @checked
    def over(self, window: Duration, **results: Aggregate) -> "Stream":
        """Each row, with aggregates of its key's rows in the window that it ends: such as 10m,
        100rows or all."""
        with checking():
            aggregates.check(results)
            node = over.Over((self.node,), Window.of(window, "1row"), results)
        node.as_reduce.spec.check()
        return self.then(node)

    @checked
    def totals(self, **results: Aggregate) -> "Stream":
        """Aggregates of all of each key's rows. A live result is retracted whenever it changes."""
        aggregates.check(results)
        for each in results.values():
            updating.check_total(each)
        node = updating.Totals((self.node,), results)
        replace(node.as_reduce.spec, window=Window.of("1h")).check()
        return Stream(node, self.name, None)

    @checked
    def rank(self, n: int, *, by: Names, lowest: bool = False, id: str | None = None) -> "Stream":
        """As `top`, among all of each key's rows. A live result is retracted when it drops out."""
        if n < 1 or not names(by):
            raise JobError("rank takes a number of rows from 1 up, and columns to order them by")
        order = tuple(updating.SortKey(name, not lowest, False) for name in names(by))
        return Stream(updating.Rank((self.node,), order, "rank", int(n), id=id), self.name, None)

    @checked
    def unnest(self, column: str, name: str, *, keep_empty: bool = False) -> "Stream":
        """A row for each member of an array, which is the further column `name`."""
        if name in self.key:
            raise JobError(f"{name} is in the key: give the members another name")
        return self.then(reshaping.Unnest((self.node,), column, name, outer=keep_empty))

    @checked
    def alert(
        self,
        condition: pl.Expr,
        hold: Duration = "0s",
        clear: pl.Expr | None = None,
        *,
        id: str | None = None,
    ) -> "Stream":
        """An event whose `state` is `raised` once the condition has held for so long, and then
        one that is `cleared` at the first row that meets `clear`, by default not the condition."""
        with checking():
            length, time = nanoseconds(hold, "hold"), self._event_time("alert", events.STATE)

        def alert(node: Node, made: Sequence[pl.Expr]) -> Node:
            clearing, own_state = made[1] if made[1:] else None, f"{self.name}_{events.STATE}"
            return events.Alert((node,), time, made[0], clearing, length, own_state, id=id)

        return self._using([condition] if clear is None else [condition, clear], alert)

    @checked
    def presence(self, timeout: Duration, *, id: str | None = None) -> "Stream":
        """An event whose `state` is `online` at a key's first row and at its return, and one that
        is `offline` when it has been silent for `timeout`."""
        with checking():
            length, time = positive(timeout, "timeout"), self._event_time("presence", events.STATE)
        return self.then(events.Presence((self.node,), time, length, id=id))

    @checked
    def process(
        self, function: Callable[..., Any], *, state: type, id: str | None = None
    ) -> "Stream":
        """The events that `function(rows, state)` emits, given each key's `Rows` and timers in
        order. `state` is a dataclass, of which each key has one for the function to change."""
        _check_process(function, state)
        time = self._event_time("process")
        return self.then(events.Process((self.node,), time, function, state, id=id))

    @checked
    def collect(
        self, given: Any = None, /, *, timezone: str = "UTC", **inputs: Any
    ) -> pl.DataFrame:
        """Run on DataFrames or files, and return this stream's rows as a DataFrame.

        Inputs are given by their sources' names; a single one needs no name. Rejected rows go to
        standard error.
        """
        plan = Plan.of("collect", {"rows": self.node}, timezone=timezone)
        if given is not None:
            if len(sources := {node.source.name for node in plan.names if node.source}) > 1:
                raise JobError(f"give each input by its name: {', '.join(sorted(sources))}")
            inputs = {sources.pop(): given} | inputs
        return running.collect(plan, inputs)["rows"]

    def then(self, node: Node) -> "Stream":
        """The stream of `node`, a step that reads this one."""
        if node.stateful and self.time is None:
            raise JobError(f"{node.kind} needs event time: give {self.name} a time column")
        return Stream(node, self.name, self.time)

    def _using(
        self, given: Sequence[object], step: Callable[[Node, tuple[pl.Expr, ...]], Node]
    ) -> "Stream":
        """A step on expressions, which may hold signals."""
        node, made = signals.lowered(self.node, given)
        if node is self.node:
            return self.then(step(node, tuple(made)))
        return self.then(node).then(signals.DropSignals((step(node, tuple(made)),)))

    def _event_time(self, step: str, *own: str) -> str:
        """The name of the events' time column. Refuses a key or time named like one of `own`."""
        if self.time is None:
            raise JobError(f"{step} needs event time: give {self.name} a time column")
        if clash := {*self.key, self.time} & {*own} or {*self.key} & {self.time}:
            raise JobError(f"{step} has a column {clash.pop()} of its own: name yours anew")
        return self.time

    def _reduced(self, reduction: Reduction, id: str | None) -> "Reduced":
        reduction.check()
        node = self.then(keyed.Reduce((self.node,), reduction, id=id)).node
        return Reduced(node, self.name, "window_end", reduction)


@dataclass(frozen=True)
class Reduced(Stream):
    reduction: Reduction = field(repr=False)

    @checked
    def rollup(
        self, window: Size, *, origin: str | None = None, id: str | None = None
    ) -> "Reduced":
        """The same aggregates over longer windows, from these windows' states."""
        with checking():
            coarser = Window.of(window, origin=origin or self.reduction.window.origin)
        finer = self.reduction
        for each in (finer.window, coarser):
            if each.kind != "time" or each.overlapped:
                raise JobError(
                    f"a rollup is from and to time windows that do not overlap, not {each}"
                )
        return self._reduced(finer.rolled_up(coarser), id)


def union(*streams: Stream) -> Stream:
    """All the rows of streams with the same key, each with the columns that it has."""
    if not streams or not all(isinstance(each, Stream) for each in streams):
        raise JobError("union takes streams, as in sj.union(east, west)")
    if len({each.key for each in streams}) > 1:
        keys = "; ".join(f"{each.name}: {', '.join(each.key) or 'none'}" for each in streams)
        raise JobError(f"a union's inputs need the same key, and have {keys}: use key_by")
    time = streams[0].time if all(each.time for each in streams) else None
    name = "_".join(dict.fromkeys(each.name for each in streams))
    return Stream(Union(tuple(each.node for each in streams)), name, time)


def _check_process(function: Callable[..., Any], state: type) -> None:
    try:
        inspect.signature(function).bind("rows", "state")
    except TypeError:
        raise JobError("process calls its function with two arguments: rows, and state") from None
    try:
        if not is_dataclass(state):
            raise TypeError(f"{state.__name__} is no dataclass")
        msgspec.msgpack.decode(msgspec.msgpack.encode(state()), type=state)
    except (TypeError, NameError, msgspec.MsgspecError) as error:
        raise JobError(
            "state is a dataclass whose fields have defaults, and types such as float, "
            f"str | None, datetime, list[int] or other dataclasses: {error}"
        ) from None


def _expressions(plain: Sequence[Any], named: Mapping[str, Any]) -> list[pl.Expr]:
    def read(each: Any) -> pl.Expr:
        if isinstance(each, str):
            return pl.col(each)
        return each if isinstance(each, pl.Expr) else terms.check(each)

    return [*map(read, plain), *(read(each).alias(name) for name, each in named.items())]
