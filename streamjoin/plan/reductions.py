"""What a `reduce` is to compute, checked when it is declared."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import get_args

from streamjoin.errors import JobError
from streamjoin.operators import expressions
from streamjoin.windows.aggregates import Aggregate, Column
from streamjoin.windows.durations import END
from streamjoin.windows.filling import Fill
from streamjoin.windows.kinds import Window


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

    @property
    def used(self) -> list[Column]:
        """The columns and expressions that it reads."""
        return [c for each in self.aggregates.values() for part in each.parts for c in part.columns]

    @property
    def columns(self) -> list[str]:
        """The columns of its aggregates, as far as they are known before there is a result."""
        return [column for name, each in self.aggregates.items() for column in each.columns(name)]

    def check(self) -> None:
        window = self.window
        ours = {"window_start", "window_end", *(["final"] if self.early else [])}
        taken = {*self.key, *ours}
        for column in self.columns:
            if column in taken:
                raise JobError(
                    f"an aggregate cannot be named {column!r}, which the result already has"
                )
            taken.add(column)
        if clash := ours & set(self.key):
            raise JobError(f"a key cannot be named {clash.pop()}: give it another name")
        for aggregate in self.aggregates.values():
            if window.size == "all" and any(part.keeps_rows for part in aggregate.parts):
                remedy = ": declare its categories" if aggregate.parts[0].kind == "labels" else ""
                raise JobError(
                    f"{aggregate} is exact, so on window all it would grow without end{remedy}"
                )
        for used in self.used:
            if not isinstance(used, str):
                expressions.check(used)
        if self.fill not in (None, *get_args(Fill)):
            raise JobError(f"fill is one of {', '.join(get_args(Fill))}, not {self.fill!r}")
        if self.fill and window.kind != "time":
            raise JobError(f"only time windows can be empty and so filled, not {window}")
        if self.max_gap < END and not self.fill:
            raise JobError("max_gap is the longest gap to fill, and goes with fill")
        if self.early and window.kind == "trailing":
            raise JobError("a slide of 1row has no open windows to emit early")
