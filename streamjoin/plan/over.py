"""Nodes that add to each row what they find among its key's other rows, by event time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from streamjoin.plan.keyed import Keyed, Reduce
from streamjoin.plan.nodes import Reads
from streamjoin.plan.reshaping import Adding
from streamjoin.plan.schema import Field
from streamjoin.plan.terms import Term
from streamjoin.plan.updating import Ranking, reduction
from streamjoin.windows.aggregates import Aggregate
from streamjoin.windows.kinds import Window


@dataclass(frozen=True, eq=False)
class Over(Adding, Keyed):
    """Each row, with the aggregates of the window that it ends. The window slides by one row."""

    window: Window
    aggregates: Mapping[str, Aggregate]
    # Whether a row's window also holds the later rows of its own time.
    peers: bool = False
    kind = "over"
    holds_rows = uses_order = True

    @cached_property
    def as_reduce(self) -> Reduce:
        """The step that gives the aggregates without the rows."""
        return Reduce(self.inputs, reduction(self.inputs[0], self.window, self.aggregates))

    @property
    def settings(self) -> str:
        return f"{self.as_reduce.spec}{', with rows of equal time' * self.peers}"

    @property
    def form(self) -> str:
        return f"{self.as_reduce.form}, {self.peers}"

    @property
    def parts(self) -> Sequence[str]:
        return self.as_reduce.parts

    @property
    def terms(self) -> Sequence[Term]:
        return self.as_reduce.terms

    @property
    def added(self) -> dict[str, Field]:
        return {name: self.as_reduce.schema[name] for name in self.as_reduce.spec.columns}

    def reads(self, port: int) -> Reads:
        return self.as_reduce.reads(port)


class WindowRank(Ranking):
    """Among a key's rows of one event time, as all those of one window are."""

    kind = "window_rank"
