"""A step of a job, as frozen data. `operators/build.py` makes the operator that does it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from typing import ClassVar, Literal

from streamjoin.data.batch import SOURCE_ORDER_WIDTH
from streamjoin.formats.declared import DTYPES
from streamjoin.formats.source import Source
from streamjoin.plan.schema import Demand, Field, Schema, TimeSpelling, Use
from streamjoin.plan.terms import Term

# Which task has a row when a job has several: the one of its key, the first, or any.
Placement = Literal["key", "first", "any"]
Reads = Iterator[tuple[str, Use]]


@dataclass(frozen=True, eq=False)
class Node:
    """By default, a step that passes on the rows of one input, with all their columns."""

    inputs: tuple["Node", ...]
    # The user's name for its state, which finds that again whatever else is edited.
    id: str | None = field(default=None, kw_only=True)
    stateful: ClassVar[bool] = False
    # Whether it keeps whole rows, which are therefore cut down to the columns that are used.
    holds_rows: ClassVar[bool] = False

    @property
    def kind(self) -> str:
        raise NotImplementedError

    @property
    def text(self) -> str:
        """What it does, in words."""
        return ""

    @property
    def form(self) -> str:
        """The part of `text` that must stay the same for stored state to fit.

        The rest may be edited.
        """
        return self.text

    @property
    def parts(self) -> Sequence[str]:
        """The parts of its state that an edit may add or remove one by one, such as aggregates."""
        return ()

    @property
    def terms(self) -> Sequence[Term]:
        """The expressions that it evaluates."""
        return ()

    @property
    def source(self) -> Source | None:
        return None

    @cached_property
    def key(self) -> tuple[str, ...]:
        return self.inputs[0].key

    @cached_property
    def schema(self) -> Schema:
        return self.inputs[0].schema

    @cached_property
    def signature(self) -> str:
        """The same in any process for steps that are written alike, on inputs that are."""
        inputs = (each.signature for each in self.inputs)
        return digest(self.kind, self.text, *map(str, self.terms), *inputs)

    @property
    def needs(self) -> Placement:
        """Which task must have its input rows."""
        return ("key" if self.key else "first") if self.stateful else "any"

    @cached_property
    def placement(self) -> Placement:
        """Which task has the rows that it emits."""
        before = self.inputs[0].placement if self.inputs else "any"
        if self.needs != "any":
            return self.needs
        return "any" if before == "key" and self.changes_key else before

    @property
    def changes_key(self) -> bool:
        return False

    @property
    def uses_order(self) -> bool:
        """Whether its results depend on the order of rows of equal time."""
        return False

    def order_width(self, inputs: Sequence[int], ranked: bool) -> int:
        """The width of its `Batch.order`, given its inputs', and whether a later step uses it."""
        return max(inputs, default=SOURCE_ORDER_WIDTH)

    def reads(self, port: int) -> Reads:
        """The columns that it uses of an input, beside the key."""
        yield from ()

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        """The inputs and their columns that a column of ours may carry, the likeliest first."""
        return [(0, column)]

    def wants_all(self, wanted: Demand) -> bool:
        """Whether it needs every column of its inputs."""
        return wanted.rest

    def demand(self, port: int, wanted: Demand) -> Demand:
        """What it needs of an input, when later steps want this of it."""
        passed = [
            (origin, use)
            for name, use in wanted.uses
            for owner, origin in self.origins(name)
            if owner == port
        ]
        key: list[tuple[str, Use]] = [(name, "key") for name in self.inputs[port].key]
        return Demand.of([*passed, *key, *self.reads(port)], rest=self.wants_all(wanted))

    def filtered_through(self, port: int) -> bool:
        """Whether dropping a row of this input drops the results that carry it, and no more."""
        return False


@dataclass(frozen=True, eq=False)
class Scan(Node):
    """Reads an input."""

    declared: Source

    @property
    def source(self) -> Source:
        return self.declared

    @property
    def kind(self) -> str:
        return "table" if self.source.is_table else "source"

    @property
    def text(self) -> str:
        key = f"key {', '.join(self.key)}" if self.key else ""
        time = f"time {', '.join(self.source.time)}" if self.source.time else ""
        return ", ".join(filter(None, [self.source.name, key, time]))

    @property
    def form(self) -> str:
        return f"time {self.source.time}"

    @cached_property
    def key(self) -> tuple[str, ...]:
        return self.source.key

    @cached_property
    def schema(self) -> Schema:
        source = self.source
        fields = {name: Field(DTYPES[kind]) for name, kind in source.columns.items()}
        spelling = TimeSpelling(source.time_unit, source.time_format)
        for name in (*(source.time if len(source.time) == 1 else ()), *source.other_times):
            fields[name] = replace(fields.get(name, Field()), time=spelling)
        return Schema(fields, epoch_unit=source.time_unit).keyed(self.key)


def digest(*texts: str) -> str:
    return sha256(repr(texts).encode()).hexdigest()[:16]


def in_order(ends: Iterable[Node]) -> dict[Node, str]:
    """Every node after its inputs, with a name that stays when steps without state change."""
    named: dict[Node, str] = {}

    def visit(node: Node) -> None:
        if node not in named:
            for each in node.inputs:
                visit(each)
            named[node] = numbered(node.kind, named)

    for end in ends:
        visit(end)
    return named


def numbered(kind: str, earlier: Iterable[Node]) -> str:
    count = sum(other.kind == kind for other in earlier)
    return f"{kind}-{count + 1}" if count else kind
