"""How a source or a step with state is known again, in a job that has since been edited.

A step may take stored state if it has the same `form` and either the same `id`, or reads the same
sources and is still fed, or still read, as it was. Among several, the most alike pair off first.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

from streamjoin.plan import origins, terms
from streamjoin.plan.arrays import Readings
from streamjoin.plan.events import Process
from streamjoin.plan.joins import Join
from streamjoin.plan.keyed import Apply, Reduce, part_of
from streamjoin.plan.nodes import Node, digest, in_order
from streamjoin.plan.plan import Plan, is_table
from streamjoin.plan.provenance import (
    aggregates_behind,
    aggregates_read,
    expressions_of,
    is_carried,
)
from streamjoin.plan.rowwise import KeyBy, Map, WithColumns
from streamjoin.plan.schema import Demand
from streamjoin.plan.signals import PREFIX, Signals
from streamjoin.plan.updating import updates
from streamjoin.plan.user_code import spelled

# By column: the earlier aggregates behind it, and whether it has an aggregate's own values.
Held = Mapping[str, tuple[list[str], bool]]


@dataclass(frozen=True)
class Identity:
    # What it does, in words; and what must stay the same for its state to keep its meaning.
    text: str
    form: str
    id: str | None
    # Digests: of the sources behind it; and of all steps behind it, with or without state.
    sources: str
    lineage: str
    # What may come and go while the rest of its state is kept: a window's aggregates.
    parts: list[str]
    # The job's outputs that depend on it.
    outputs: list[str]
    # The ways to those, by the inputs of the joins between: all that tells some steps apart.
    routes: list[str] = field(default_factory=list)
    # Of a table: the columns that joins keep of it, or * for all.
    columns: list[str] = field(default_factory=list)
    # Digests of earlier steps' aggregates: those that each of its parts reads, and those behind the
    # rows that it holds of each input.
    reads: Mapping[str, list[str]] = field(default_factory=dict)
    holds: Sequence[Held] = ()
    # What the job has noted of it: for a source, its turn in being dealt out among tasks; for a
    # step or a part that was added, the latest event time that had been read by then.
    notes: Mapping[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.text + (f" [id {self.id}]" if self.id else "")

    def likeness(self, stored: "Identity") -> tuple[int, ...] | None:
        """A score of how like a stored step this one is.

        None if it may not take over that one's state.
        """
        same_id = bool(self.id) and self.id == stored.id
        fed_alike = self.lineage == stored.lineage
        read_alike = not set(self.outputs).isdisjoint(stored.outputs)
        unnamed = not (self.id and stored.id)
        related = unnamed and self.sources == stored.sources and (fed_alike or read_alike)
        if self.form != stored.form or not (same_id or related):
            return None
        common = len(set(self.parts) & set(stored.parts))
        return (
            same_id,
            fed_alike,
            self.outputs == stored.outputs,
            read_alike,
            len(set(self.routes) & set(stored.routes)),
            self.text == stored.text,
            common,
        )


def identities(plan: Plan, place_of: Callable[[Node], str]) -> dict[Node, Identity]:
    """`place_of` says what a source's positions are positions in."""
    sources: dict[Node, set[str]] = {}
    meanings: dict[Node, set[str]] = {}
    texts: dict[Node, str] = {}
    forms: dict[Node, str] = {}
    for node in plan.names:
        text, form = f"{node.kind} ({node.text})", f"{node.kind} {node.form}"
        sources[node] = {name for each in node.inputs for name in sources[each]}
        if node.source:
            text, form = f"{text} from {place_of(node)}", f"{form} from {place_of(node)}"
            sources[node] = {f"{form} by {node.key}"}
        elif node.stateful and plan.timezone != "UTC":
            text, form = (f"{each} in timezone {plan.timezone}" for each in (text, form))
        text, form = (each + origins.said(node, plan.timezone) for each in (text, form))
        meanings[node] = {*_defines(node), *(text for n in node.inputs for text in meanings[n])}
        if node.stateful and meanings[node]:
            text, form = (f"{each} of {', '.join(sorted(meanings[node]))}" for each in (text, form))
        texts[node], forms[node] = text, form
    lineages = _digests(plan.names, lambda n: [forms[n], *(() if n.parts else map(str, n.terms))])
    found, routes = {}, _routes(plan)
    for node, text, form in zip(plan.names, texts.values(), forms.values(), strict=True):
        if node.source or node.stateful:
            outputs = sorted({output for output, _ in routes[node]})
            ways = sorted(output + ports for output, ports in routes[node])
            # A source keeps its positions under another key, though the steps after it do not.
            # They are listed input by input, since a join's rows are stored so.
            behind = [name for each in node.inputs for name in sorted(sources[each])]
            origin = "" if node.source else digest(*behind)
            demand = plan.demands[node]
            kept = (["*"] if demand.rest else demand.names) if is_table(node) else []
            found[node] = Identity(
                text,
                form,
                node.id,
                origin,
                lineages[node],
                list(node.parts),
                outputs,
                ways,
                kept,
                _reads(node),
                [_held(each) for each in node.inputs if node.holds_rows],
            )
    return found


def _reads(node: Node) -> dict[str, list[str]]:
    read: dict[str, set[str]] = {}
    if isinstance(node, Reduce):
        for each in node.spec.aggregates.values():
            part, own = part_of(each), aggregates_read(node, each)
            # The states of those that are only spelt alike are told apart by their order.
            before = read.get(part, own)
            read[part] = own if before == own else {repr([sorted(before), sorted(own)])}
    elif isinstance(node, Signals):
        read = {name.removeprefix(PREFIX): aggregates_behind(node, name) for name in node.signals}
    return {part: sorted(map(digest, own)) for part, own in read.items() if own}


def _held(rows: Node) -> Held:
    behind = {column: aggregates_behind(rows, column) for column in rows.schema.fields}
    return {c: (sorted(map(digest, own)), is_carried(rows, c)) for c, own in behind.items() if own}


def _digests(nodes: Iterable[Node], told: Callable[[Node], Iterable[str]]) -> dict[Node, str]:
    """For each node, a digest of what `told` says of it and of all nodes upstream.

    Inputs come first.
    """
    found: dict[Node, str] = {}
    for node in nodes:
        found[node] = digest(*told(node), *(found[each] for each in node.inputs))
    return found


def output_lineage(plan: Plan, output: str, *, ordered: bool = False) -> str:
    """A digest of all that decides an output's rows, and of where they go.

    Its earlier rows can be retracted for as long as this stays the same. The job's other outputs
    have no part in it, and nor has the order of its aggregates unless it is `ordered`.
    """
    end = (plan.declared or plan.outputs)[output]
    alone = Plan(plan.name, {output: end}, in_order([end]))
    written = _digests(alone.names, lambda node: _computes(node, alone.demands[node], ordered))
    rules = [
        (node.source, node.follows_time if isinstance(node, Join) else (), node in plan.retracting)
        for node in in_order([plan.outputs[output]])
        if node.source or node.stateful
    ]
    return digest(written[end], repr(rules), plan.places.get(output, ""))


def updating_lineage(plan: Plan, output: str) -> str | None:
    """A digest of the steps that make an output's retractions from state, if its results update.

    They have no horizon, so after a change to these steps a retraction is not the row as written.
    """
    end = (plan.declared or plan.outputs)[output]
    alone = Plan(plan.name, {output: end}, in_order([end]))
    steps = [_computes(n, alone.demands[n], False) for n in alone.names if updates(n)]
    # A column's type is declared before those steps, and decides how their stored rows are written.
    types = [(name, each.dtype) for name, each in end.schema.fields.items()]
    return digest(repr(steps), repr(types)) if steps else None


def _computes(node: Node, wanted: Demand, ordered: bool) -> list[str]:
    """What a step does towards the columns that are wanted of it."""
    if not isinstance(node, Reduce):
        code = spelled(node.function) if isinstance(node, Map | Process) else ""
        if isinstance(node, Apply):
            code = spelled(node.spec.function)
        elif node.source and (read_by := node.source.decode or node.source.format):
            code = spelled(read_by)
        return [node.kind, node.text, code, *map(terms.exact, node.terms)]
    # A new total counts from the edit, which it would not if earlier rows were gone through again.
    every = wanted.rest or node.spec.window.size == "all"
    aggregates = [
        f"{name}={each} {part_of(each)} {expressions_of(each)}"
        for name, each in node.spec.aggregates.items()
        if every or any(column.startswith(name) for column in wanted.names)
    ]
    return [node.kind, node.form, *(aggregates if ordered and wanted.rest else sorted(aggregates))]


def _defines(node: Node) -> Iterator[str]:
    """What a step without state decides of the meaning of all state after it."""
    if isinstance(node, Readings):
        yield f"readings {node.text}"
    elif isinstance(node, KeyBy) and isinstance(before := node.inputs[0], WithColumns):
        made = (before.made[name] for name in node.columns if name in before.made)
        yield from (
            f"key {term}{terms.code_of(term)}" for term in made if term.operation != "Column"
        )


def _routes(plan: Plan) -> dict[Node, set[tuple[str, str]]]:
    """Each output that a node's rows reach, and by which inputs of the steps that have several."""
    routes: dict[Node, set[tuple[str, str]]] = {node: set() for node in plan.names}
    for name, end in plan.outputs.items():
        routes[end].add((name, ""))
    for node in reversed(plan.names):
        for port, each in enumerate(node.inputs):
            turn = f"/{port}" if len(node.inputs) > 1 else ""
            routes[each] |= {(output, ports + turn) for output, ports in routes[node]}
    return routes


def matches(now: Mapping[Node, Identity], stored: Mapping[str, Identity]) -> dict[Node, str]:
    """For each node that goes on from a stored one, that one's name."""

    def candidates() -> Iterator[tuple[tuple[int, ...], Node, str]]:
        for node, name in product(now, stored):
            if (likeness := now[node].likeness(stored[name])) is not None:
                yield likeness, node, name

    found: dict[Node, str] = {}
    for _, node, name in sorted(candidates(), key=lambda each: each[0], reverse=True):
        if node not in found and name not in found.values():
            found[node] = name
    return found
