"""What a job will do, in words: its graph, types and algorithms, and the state of a load."""

import math
from dataclasses import dataclass

from streamjoin.plan import corrections, origins, waiting
from streamjoin.plan.joins import Join, JoinPlan
from streamjoin.plan.keyed import Reduce, Windowed
from streamjoin.plan.nodes import Node
from streamjoin.plan.over import Over
from streamjoin.plan.plan import Plan
from streamjoin.plan.schema import Demand
from streamjoin.plan.updating import Updating
from streamjoin.windows.durations import END, SECOND, nanoseconds

# A stored row of a few short columns, and a key, with the structures that find them.
_ROW_BYTES, _KEY_BYTES = 170, 100
_TYPES = dict.fromkeys(["real", "float"], "number") | dict.fromkeys(
    ["carried", "presence", "any", "choice", "numeric", "difference"], ""
)


@dataclass(frozen=True)
class _Load:
    keys: int
    lateness: float


def explain(plan: Plan, rate: float, keys: int, parallelism: int) -> str:
    load = _Load(keys, nanoseconds(plan.lateness, "lateness") / SECOND)
    # As it would run on live topics, less the steps that only that adds.
    live = corrections.live(plan, corrections.Run(plan.names.values()))
    lines = [
        f"{plan.name}: lateness {plan.lateness}, idle {plan.idle}, timezone {plan.timezone}, "
        f"correct for {plan.correct_for}",
        f"State is estimated for {rate:,g} rows a second on each input, over {keys:,} keys.",
    ]
    rates: dict[Node, float] = {}
    for node, name in plan.names.items():
        given = [rates[each] for each in node.inputs] or [rate]
        rates[node], size = sum(given), given[0] * load.lateness * _ROW_BYTES
        notes: list[str] = []
        if node.source:
            notes = [f"reads {_columns(node, plan.demands[node])}"]
        elif isinstance(node, Updating):
            notes = [f"warning: its state grows without bound, since it keeps {node.keeps}"]
            if isinstance(node, Join):
                notes += ["algorithm: {}, because {}".format(*node.plan.choice())]
                notes += [f"where {term}" for term in node.terms]
        elif isinstance(node, Over):
            _, size, notes = _window(plan, node.as_reduce, given[0], load)
        elif isinstance(node, Join):
            rates[node], size, notes = _join(node.plan, given, load)
            notes += [f"where {term}" for term in node.terms]
        elif isinstance(node, Windowed):
            rates[node], size, notes = _window(plan, node, given[0], load)
            notes += [f"computes {term}" for term in node.terms]
        notes += (
            [f"its windows start{moved}"] if (moved := origins.said(node, plan.timezone)) else []
        )
        if node.stateful and not isinstance(node, Updating):
            notes.append(f"state: {_amount(size)}")
        if node.needs == "first":
            notes.append("cannot be split by key, so it runs as one task at any parallelism")
        if parallelism > 1 and any(consumer is node for consumer, _ in plan.exchanged):
            folds = isinstance(node, Reduce) and node.spec.folds
            panes = ", as panes where that halves them" if folds else ""
            notes.append(f"its rows come through the exchange topic{panes}")
        for output in (output for output, end in plan.outputs.items() if end is node):
            notes.append(f"written to {output}")
            notes.append(f"from topics, it {waiting.told(plan, node)}")
            notes.append(f"from topics, {corrections.advice(live, output)}")
        inputs = f" of {', '.join(plan.names[each] for each in node.inputs)}" if node.inputs else ""
        lines += ["", f"{name}{inputs}: {node.text}".rstrip(": "), *(f"    {n}" for n in notes)]
    return "\n".join(lines)


def _columns(source: Node, demand: Demand) -> str:
    """With the types that they take from their uses, where the input has none of its own."""
    assert source.source
    uses: dict[str, set[str]] = {name: {"key"} for name in source.key}
    for name in source.source.time:
        uses.setdefault(name, set()).add("time")
    for name, use in sorted(demand.uses):
        uses.setdefault(name, set()).update({_TYPES.get(use, use)} - {""})
    uses |= {name: {f"declared {kind.__name__}"} for name, kind in source.source.columns.items()}
    named = [f"{name} ({', '.join(sorted(each)) or 'as it comes'})" for name, each in uses.items()]
    rest = "carries every column as it comes" if demand.rest else "nothing else"
    return (
        f"{', '.join(named)}, and {rest}"
        if named
        else "every column as it comes"
        if demand.rest
        else "no column"
    )


def _join(plan: JoinPlan, rates: list[float], load: _Load) -> tuple[float, float, list[str]]:
    window, rates = plan.window, rates[: plan.streams]
    keys = load.keys if plan.keys[0] else 1
    notes = ["algorithm: {}, because {}".format(*plan.choice())]
    if window.direction != "backward":
        notes = ["each row's partners are found by bisection, among its key's rows in order"]
    notes += [f"holds all of the table {name}" for name in plan.names[plan.streams :]]
    if window.kind in ("bounded", "lookup"):
        return rates[0], math.inf if window.kind == "bounded" else 0, notes
    span = max(window.reach(0)) / SECOND if window.timed else math.inf
    most = window.last * (keys if window.per_key else 1) or math.inf
    held = [min(rate * span, most) for rate in rates]
    probing = range(1 if window.kind == "asof" else plan.streams)
    results = sum(
        rates[port] * math.prod(n / keys for other, n in enumerate(held) if other != port)
        for port in probing
    )
    if window.last and window.per_key and not window.timed and window.forget == END:
        notes.append(_FOR_EVER)
    return results, (sum(held) + sum(rates) * load.lateness) * _ROW_BYTES + keys * _KEY_BYTES, notes


_FOR_EVER = "keeps something for each key for ever, unless given forget"


def _window(plan: Plan, node: Windowed, rate: float, load: _Load) -> tuple[float, float, list[str]]:
    window, keys = node.spec.window, load.keys if node.key else 1
    waiting = rate * load.lateness
    if window.on_grid:
        grid = window.grid(plan.timezone)
        first = grid.first_open(1_800_000_000 * SECOND)
        slide = (grid.end(first + 100) - grid.end(first)) / 100 / SECOND
        size = window.extents()[0].length / SECOND if window.overlapped else slide
        rows = rate * size + waiting
        states = min(keys * (math.ceil((size + load.lateness) / slide) + 1), rows)
        results = min(keys, rate * size) / slide
    elif window.kind == "tuple":
        size, slide = (extent.length for extent in window.extents())
        rows, results = keys * size + waiting, rate / slide
        states = keys * size / math.gcd(int(size), int(slide)) + waiting
    else:
        span = window.extents()[0].length / SECOND if window.size not in (None, "all") else 0
        rows = states = max(rate * span, keys) + waiting
        results = rate if window.kind == "trailing" else min(rate, keys * SECOND / window.silence)
    pane, row = node.spec.state_bytes(plan.order_widths[node.inputs[0]], node in plan.ranked)
    return results, states * pane + rows * row + keys * _KEY_BYTES, [_FOR_EVER] * node.spec.endless


def _amount(size: float) -> str:
    if size == math.inf:
        return "all of its input, which must therefore end"
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"about {float(f'{size / scale:.2g}'):,g} {unit}"
    return "under 1 kB"
