"""Reading a join's condition: its equal keys, its bounds in time, and the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlglot import exp

from streamjoin.query import literals, names
from streamjoin.query.dialect import Tree, bare, refuse
from streamjoin.query.relations import Relation
from streamjoin.windows.cumulating import Cumulating

# For `a OP b`: the least and the most that a - b may be, in nanoseconds.
_ALLOWED: dict[type, tuple[int | None, int | None]] = {
    exp.EQ: (0, 0),
    exp.GT: (1, None),
    exp.GTE: (0, None),
    exp.LT: (None, -1),
    exp.LTE: (None, 0),
}


class Equality(NamedTuple):
    """An equality between an earlier input, by its number, and the one being joined."""

    side: int
    earlier: Tree
    joined: Tree
    whole: Tree


@dataclass
class Span:
    """The joined input's time attribute is from `low` to `high` after an earlier input's."""

    side: int
    earlier: str
    joined: str
    low: int | None = None
    high: int | None = None
    trees: list[Tree] = field(default_factory=list)

    @property
    def is_closed(self) -> bool:
        return self.low is not None and self.high is not None


def sides_of(tree: Tree, sides: Sequence[Relation], *, guess: bool = True) -> set[int] | None:
    """The inputs that it reads. None if only their rows could tell, or if it is wrong.

    Unless it may `guess`, other inputs may follow, and a name must be known to be of one of these.
    """
    tables, found = [table for each in sides for table in each.tables], set()
    for column in tree.find_all(exp.Column):
        table, name, _ = names.split(column, tables)
        known, possible = zip(*(each.candidates(table, name) for each in sides), strict=True)
        among = known if any(known) or not (table or guess) else possible
        if len(owners := [place for place, own in enumerate(among) if own]) != 1:
            return None
        found.add(owners[0])
    return found


class Condition:
    """The condition that joins the last of `sides`.

    Parts of WHERE are `optional`: those that do not help the join stay in WHERE.
    """

    def __init__(
        self, sides: Sequence[Relation], on: Sequence[Tree], optional: Sequence[Tree]
    ) -> None:
        self._sides, self._last = sides, len(sides) - 1
        self.equalities: list[Equality] = []
        self._spans: dict[tuple[int, str, str], Span] = {}
        for tree in [*on, *(t for t in optional if sides_of(t, sides, guess=False))]:
            self._add_span(tree)
            if isinstance(tree, exp.EQ):
                self._add_equality(tree)

    @property
    def spans(self) -> list[Span]:
        return list(self._spans.values())

    def _add_equality(self, tree: exp.EQ) -> None:
        pair = [tree.this, tree.expression]
        owners = [sides_of(each, self._sides) for each in pair]
        for each, own in zip(pair, owners, strict=True):
            is_open = sum(side.is_open for side in self._sides) > 1
            if own is None and is_open and isinstance(each, exp.Column) and not each.table:
                tables = (table for side in self._sides for table in side.tables)
                refuse(each, f"name its table: {' or '.join(f'{t}.{each.name}' for t in tables)}")
        for (earlier, joined), (own, other) in (pair, owners), (pair[::-1], owners[::-1]):
            if own and len(own) == 1 and own != other == {self._last}:
                self.equalities.append(Equality(min(own), earlier, joined, tree))

    def _add_span(self, tree: Tree) -> None:
        compared: list[tuple[type, Tree]] = []
        if isinstance(tree, exp.Between) and not tree.args.get("symmetric"):
            compared = [(exp.GTE, tree.args["low"]), (exp.LTE, tree.args["high"])]
        elif type(tree) in _ALLOWED:
            compared = [(type(tree), tree.expression)]
        found = [each for kind, other in compared for each in self._span(kind, tree.this, other)]
        if len(found) < len(compared) or len({(s.side, s.earlier, s.joined) for s in found}) != 1:
            return
        for each in found:
            own = self._spans.setdefault((each.side, each.earlier, each.joined), each)
            own.low = max((n for n in (own.low, each.low) if n is not None), default=None)
            own.high = min((n for n in (own.high, each.high) if n is not None), default=None)
        own.trees.append(tree)

    def _span(self, kind: type, first: Tree, second: Tree) -> Iterator[Span]:
        a, b = self._moment(first), self._moment(second)
        if not (a and b) or (a[0] == self._last) == (b[0] == self._last):
            return
        low, high = (None if n is None else n + b[2] - a[2] for n in _ALLOWED[kind])
        if b[0] == self._last:
            a, b, low, high = b, a, high and -high, low and -low
        earlier, joined, columns = self._sides[b[0]], self._sides[a[0]], (b[1], a[1])
        for own, other in ((x, y) for x in earlier.bounds for y in joined.bounds):
            # Windows of one kind that start together also end together.
            same = own.window == other.window and not isinstance(own.window, Cumulating)
            if same and low == high == 0 and columns == (own.start, other.start):
                columns = own.end, other.end
        if columns[0] in earlier.clocks and columns[1] in joined.clocks:
            yield Span(b[0], *columns, low, high)

    def _moment(self, tree: Tree) -> tuple[int, str, int] | None:
        """An input, its column, and the nanoseconds that are added to that."""
        tree = bare(tree)
        if isinstance(tree, exp.Add | exp.Sub):
            time, amount = tree.this, tree.expression
            if isinstance(tree, exp.Add) and literals.is_interval(time):
                time, amount = amount, time
            if not literals.is_interval(amount) or (by := literals.interval(amount)).months:
                return None
            found, sign = self._moment(time), 1 if isinstance(tree, exp.Add) else -1
            return found and (found[0], found[1], found[2] + sign * by.nanoseconds)
        if not (isinstance(tree, exp.Column) and (owners := sides_of(tree, self._sides))):
            return None
        columns, path = names.resolve(self._sides[min(owners)], tree)
        return min(owners), ".".join([columns[0].held_as, *path]), 0
