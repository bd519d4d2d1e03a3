"""Joins: which kind a condition makes, and chains of them that one M-join can do."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sqlglot import exp

from streamjoin.plan.joins import MOST_INPUTS, How, JoinWindow
from streamjoin.plan.nodes import Scan
from streamjoin.plan.plan import is_table
from streamjoin.plan.reshaping import HIDDEN, Retime
from streamjoin.query import names
from streamjoin.query.combining import Side, combined
from streamjoin.query.conditions import Condition, Equality, Span, sides_of
from streamjoin.query.dialect import Tree, blaming, conjuncts, only, refuse
from streamjoin.query.expressions import Binder, Library
from streamjoin.query.filters import filtered
from streamjoin.query.functions import operators, times
from streamjoin.query.relations import Column, Relation, Rest
from streamjoin.query.tables import as_stream
from streamjoin.query.values import Type
from streamjoin.windows.durations import END, spell

_UNBOUNDED = JoinWindow.of(2)


@dataclass
class Joining:
    """The tables of a FROM, taken in turn. An inner join waits, since more may be added to it."""

    sides: list[Side]
    library: Library
    # The parts of WHERE that no join has taken.
    where: list[Tree]
    window: JoinWindow = _UNBOUNDED
    # What is left of the conditions of those that wait.
    rest: list[Tree] = field(default_factory=list)

    def relation(self) -> Relation:
        if len(self.sides) > 1:
            made = combined(self.sides, self.window, "inner", self.library)
            made = filtered(made, self.rest, self.library)
            own = (c for c in made.columns if isinstance(c, Rest) or not c.name.startswith(HIDDEN))
            self.restart(replace(made, columns=tuple(own)))
        return self.sides[0].relation

    def restart(self, relation: Relation) -> None:
        self.sides, self.window, self.rest = [Side(relation)], _UNBOUNDED, []

    def add(self, join: exp.Join, right: Relation, *, sees_where: bool) -> None:
        """An outer join that is still to come keeps it from using WHERE."""
        only(join, "this", "on", "side", "kind", "using", "method", "match_condition")
        if join.kind in ("SEMI", "ANTI") or join.method not in ("", "ASOF"):
            refuse(join, f"{join.method or join.kind} JOIN is not supported: write JOIN … ON")
        taken = {table for side in self.sides for table in side.relation.tables}
        if twice := taken & {*right.tables}:
            refuse(join.this, f"two tables are called {twice.pop()}: give one another name with AS")
        if len(self.sides) == 1:
            self.restart(as_stream(self.sides[0].relation).assigned())
        using = [each.name for each in join.args.get("using") or ()]
        on = [*conjuncts(join.args.get("on")), *conjuncts(join.args.get("match_condition"))]
        on = [each for each in on if each != exp.true()]
        right, version = right.assigned(), join.this.args.get("version")
        is_special = bool(version or join.method or is_table(right.node))
        optional = self.where if sees_where and not (join.side or is_special) else []
        if not (join.side or is_special or using) and self._extended(right, on, optional):
            return
        left = self.relation()
        if using:
            left, right = _both_named(left, right)
            on += [_equality(left, right, each) for each in join.args["using"]]
        with blaming(join):
            if is_special:
                self.restart(self._following(join, left, right, on))
            else:
                self._symmetric(join.side, left, right, on, optional)
        if using:
            self.restart(_merged(self.relation(), left, right, join, self.library))

    def _take(self, used: Sequence[Tree], on: Sequence[Tree]) -> list[Tree]:
        """Remove the `used` conditions from WHERE, and return those of `on` that are left."""
        taken = set(map(id, used))
        self.where[:] = [each for each in self.where if id(each) not in taken]
        return [each for each in on if id(each) not in taken]

    def _symmetric(
        self, side: str, left: Relation, right: Relation, on: list[Tree], optional: list[Tree]
    ) -> None:
        condition, window = Condition([left, right], on, optional), _UNBOUNDED
        closed = (each for each in condition.spans if each.is_closed)
        span = min(closed, key=lambda each: (each.high or 0) - (each.low or 0), default=None)
        bounding = span.trees if span else []
        equal = [each for each in condition.equalities if not _among(each.whole, bounding)]
        rest = self._take([*bounding, *(each.whole for each in equal)], on)
        sides = [Side(left, [e.earlier for e in equal]), Side(right, [e.joined for e in equal])]
        if span:
            sides = [_timed(*each) for each in zip(sides, (span.earlier, span.joined), strict=True)]
            low, high = _in_event_time(span, *sides)
            low, high = (-high, -low) if side == "RIGHT" else (low, high)
            within = {"within": spell(high)} if low == -high <= 0 else {}
            window = JoinWindow.of(2, **(within or {"before": spell(-low), "after": spell(high)}))  # type: ignore[arg-type]
        for place in {"": (0, 1), "LEFT": (1,), "RIGHT": (0,)}.get(side, ()):
            rest = self._pushed(sides, place, rest)
        if not side:
            rest = self._with_times_read(sides, rest, optional)
            self.sides, self.window, self.rest = sides, window, rest
            return
        how: How = "full" if side == "FULL" else "left"
        self.restart(combined(sides, window, how, self.library, rest, flipped=side == "RIGHT"))

    def _pushed(self, sides: list[Side], place: int, trees: list[Tree]) -> list[Tree]:
        """Filter one input by the conditions that read only it. Returns the others."""
        relations = [each.relation for each in sides]
        own = [each for each in trees if sides_of(each, relations) == {place}]
        sides[place] = replace(sides[place], relation=filtered(relations[place], own, self.library))
        return [each for each in trees if not _among(each, own)]

    def _with_times_read(self, sides: list[Side], on: list[Tree], where: list[Tree]) -> list[Tree]:
        """The inputs read the times that are compared between them: once a row, not once a pair.

        Returns `on`, with those of `where` that compare times.
        """
        relations = [each.relation for each in sides]
        known = [each for each in where if sides_of(each, relations, guess=False)]
        compared = [each for each in [*on, *known] if _compares_times(each, relations)]
        others = self._take(compared, on)
        compared = [each.copy() for each in compared]
        for column in [column for each in compared for column in each.find_all(exp.Column)]:
            place = min(sides_of(column, relations) or ())
            binder = Binder(sides[place].relation, self.library)
            value, table = binder.value(column), names.resolve(relations[place], column)[0][0].table
            name = binder.hold(replace(value, expression=times.instant_of(value)))
            read = Column(name, name, Type.TIMESTAMP, table, starred=False)
            relation = replace(binder.relation, columns=(*binder.relation.columns, read))
            sides[place] = replace(sides[place], relation=relation)
            column.replace(exp.column(name, table))
        return [*compared, *others]

    def _extended(self, right: Relation, on: list[Tree], optional: list[Tree]) -> bool:
        """Add an input to those that wait, if it has their key and their window with each."""
        if not 1 < len(self.sides) < MOST_INPUTS:
            return False
        condition = Condition([*(each.relation for each in self.sides), right], on, optional)
        equal = [self._same_key(condition, place) for place in range(len(self.sides[0].key))]
        spans, side = [each for each in condition.spans if each.is_closed], Side(right)
        if None in equal or bool(spans) != self.window.timed or not (equal or spans):
            return False
        if spans:
            side, (back, ahead) = _timed(side, spans[0].joined), self.window.reach(0)
            spans = [
                each
                for each in spans
                if (each.earlier, each.joined) == (self.sides[each.side].time, side.time)
                and _in_event_time(each, self.sides[each.side], side) == (-back, back)
            ]
            # Times that are equal to one are equal to all, which near ones need not be.
            if back != ahead or len(spans) < (len(self.sides) if back else 1):
                return False
        found = [each for each in equal if each]
        rest = self._take([*(e.whole for e in found), *(t for s in spans for t in s.trees)], on)
        self.sides.append(replace(side, key=[each.joined for each in found]))
        self.rest += self._pushed(self.sides, len(self.sides) - 1, rest)
        return True

    def _same_key(self, condition: Condition, place: int) -> Equality | None:
        for each in condition.equalities:
            relation, key = self.sides[each.side].relation, self.sides[each.side].key
            if names.spelling(relation, each.earlier) == names.spelling(relation, key[place]):
                return each
        return None

    def _following(
        self, join: exp.Join, left: Relation, right: Relation, on: list[Tree]
    ) -> Relation:
        """A join in which each row on the left looks something up on the right."""
        if join.side in ("RIGHT", "FULL"):
            refuse(
                join, "only the rows on the left of such a join can stand alone: write LEFT JOIN"
            )
        how: How = "left" if join.side else "inner"
        time = None
        if version := join.this.args.get("version"):
            if version.args.get("kind") != "AS OF":
                refuse(
                    join.this, "write FOR SYSTEM_TIME AS OF the event time of the rows on its left"
                )
            at = Binder(left, self.library).value(version.expression)
            time = left.clock(at, "FOR SYSTEM_TIME AS OF")
            right = _versions(right)
        condition = Condition([left, right], on, [])
        equal, scan = condition.equalities, right.node
        if (source := scan.source) and (source.is_table or (version and not right.clocks)):
            keyed = _on_key(right, source.key or right.primary_key, equal, join)
            table = (
                scan if source.is_table else Scan((), replace(source, key=(*keyed,), is_table=True))
            )
            right, equal = replace(right, node=table, clocks={}), list(keyed.values())
            left = left.timed_by(time) if time else left
            sides = [Side(left, [each.earlier for each in equal]), Side(right)]
            rest = self._take([each.whole for each in equal], on)
            return combined(sides, JoinWindow.of(1), how, self.library, rest)
        if version and right.primary_key:
            equal = list(_on_key(right, right.primary_key, equal, join).values())
        rest = self._take([each.whole for each in equal], on)
        sides = [Side(left, [e.earlier for e in equal]), Side(right, [e.joined for e in equal])]
        if time:
            if not right.clocks:
                refuse(join.this, "FOR SYSTEM_TIME AS OF needs an input, or rows with event time")
            span = Span(0, time, next(iter(right.clocks)), None, 0)
        else:
            spans = [each for each in condition.spans if not each.is_closed]
            rest = self._pushed(
                sides, 1, self._take([t for each in spans for t in each.trees], rest)
            )
            others = [each for each in rest if sides_of(each, [left, right]) != {0}]
            if len(spans) != 1 or others:
                refuse(
                    others[0] if spans and others else join,
                    "ASOF JOIN takes equal keys and one comparison of event times, as in ON a.k = "
                    "b.k AND a.ts >= b.ts: put anything else in WHERE",
                )
            span = spans[0]
        sides, window = _as_of(sides, span)
        return combined(sides, window, how, self.library, rest)


def _among(tree: Tree, trees: Sequence[Tree]) -> bool:
    return any(tree is each for each in trees)


def _compares_times(tree: Tree, sides: Sequence[Relation]) -> bool:
    """Whether it orders columns of both inputs, each of which is a time."""
    if not isinstance(tree, exp.LT | exp.LTE | exp.GT | exp.GTE | exp.Between):
        return False
    if sides_of(tree, sides) != {0, 1}:
        return False
    for each in tree.iter_expressions():
        if not (isinstance(each, exp.Column) and (own := sides_of(each, sides))):
            return False
        (column, *others), path = names.resolve(sides[min(own)], each)
        if others or path or not column.table or column.type != Type.TIMESTAMP:
            return False
    return True


def _timed(side: Side, column: str) -> Side:
    return replace(side, relation=side.relation.timed_by(column, slack=END), time=column)


def _in_event_time(span: Span, earlier: Side, joined: Side) -> tuple[int, int]:
    assert span.low is not None and span.high is not None
    ahead = joined.relation.clocks[span.joined].low - earlier.relation.clocks[span.earlier].low
    return span.low - ahead, span.high - ahead


def _as_of(sides: Sequence[Side], span: Span) -> tuple[list[Side], JoinWindow]:
    """The right's event time is moved, so that a row of just our time may be the one to meet."""
    left, right = _timed(sides[0], span.earlier), sides[1].relation
    offset = -left.relation.clocks[span.earlier].low - (span.high or span.low or 0)
    low, high = right.clocks[span.joined]
    if not low == high == -offset:
        right = right.then(Retime((right.node,), span.joined, max(-low - offset, 0), offset))
    window = JoinWindow.of(2, asof="forward" if span.high is None else "backward")
    return [left, replace(sides[1], relation=right)], window


def _versions(relation: Relation) -> Relation:
    """A view of each key's latest row stands for the rows that it picks from."""
    if not (versions := relation.versions):
        return relation
    later = relation.node.schema.fields.keys() - versions.node.schema.fields.keys()
    gone = {name for name in later if HIDDEN in name}
    kept = (c for c in relation.columns if isinstance(c, Rest) or c.held_as not in gone)
    return replace(versions, columns=tuple(kept))


def _on_key(
    right: Relation, key: Sequence[str], equal: Sequence[Equality], join: Tree
) -> dict[str, Equality]:
    """By its columns, the equalities of a key; or given none, of all that ON names."""
    found = {}
    for each in equal:
        if isinstance(each.joined, exp.Column):
            columns, path = names.resolve(right, each.joined)
            found[".".join([columns[0].held_as, *path])] = each
    if not found or not found.keys() >= {*key}:
        refuse(
            join, f"it is looked up by {' and '.join(key) or 'a key'}: say in ON what that equals"
        )
    return {name: found[name] for name in key or found}


def _both_named(left: Relation, right: Relation) -> tuple[Relation, Relation]:
    return left if left.tables else left.called("left"), right if right.tables else right.called(
        "right"
    )


def _equality(left: Relation, right: Relation, name: Tree) -> Tree:
    """What USING says of a column."""
    found = [names.find(side, None, name.name, name)[0] for side in (left, right)]
    first, second = (exp.column(name.name, each.table) for each in found)
    first.meta.update(name.meta)
    return exp.EQ(this=first, expression=second)


def _merged(
    joined: Relation, left: Relation, right: Relation, join: exp.Join, library: Library
) -> Relation:
    """The columns of USING come first, and only once."""
    binder, first = Binder(joined, library), []
    for name in join.args["using"]:
        equality = _equality(left, right, name)
        values = [binder.value(equality.this), binder.value(equality.expression)]
        value = values[join.side == "RIGHT"]
        if join.side == "FULL":
            (own, other), common = operators.alike(values)
            value = replace(value, expression=own.fill_null(other), type=common)
        first.append(Column(name.name, binder.hold(value), value.type, _USING))
    used = {each.name for each in first}
    others = (
        replace(each, but=each.but | used)
        if isinstance(each, Rest)
        else replace(each, starred=each.starred and each.name not in used)
        for each in joined.columns
        if isinstance(each, Rest) or not (each.table == _USING and each.name in used)
    )
    return replace(binder.relation, columns=(*first, *others))


# The table of such columns, which no query can name.
_USING = "(using)"
