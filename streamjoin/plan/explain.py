"""What a job will do, in words: its graph, its algorithms, and the state that a load makes."""

import math
from dataclasses import dataclass

from streamjoin.api.job import Job
from streamjoin.operators.base import Setup
from streamjoin.plan.joins import JoinPlan
from streamjoin.plan.nodes import Node
from streamjoin.plan.reductions import Application, Reduction
from streamjoin.runtime.graph import Graph
from streamjoin.windows.durations import END, SECOND, nanoseconds

# A stored row of a few short columns, and a key, with the structures that find them.
_ROW_BYTES, _KEY_BYTES = 170, 100


@dataclass(frozen=True)
class _Load:
    keys: int
    lateness: float


def explain(job: Job, *, rate: float = 1_000, keys: int = 1_000, parallelism: int = 1) -> str:
    """`rate` is the rows a second of each input, spread evenly over `keys`."""
    graph = Graph(job.plan, shared=parallelism > 1)
    load = _Load(keys, nanoseconds(job.lateness, "lateness") / SECOND)
    lines = [
        f"{job.name}: lateness {job.lateness}, idle {job.idle}, timezone {job.timezone}",
        f"State is estimated for {rate:,g} rows a second on each input, over {keys:,} keys.",
    ]
    rates: dict[Node, float] = {}
    for node, name in graph.names.items():
        given = [rates[each] for each in node.inputs] or [rate]
        rates[node], size = sum(given), 0.0
        notes: list[str] = []
        if isinstance(node.plan, JoinPlan):
            rates[node], size, notes = _join(node.plan, given, load)
        elif isinstance(node.plan, Reduction | Application):
            rates[node], size, notes = _reduce(node.plan, graph.setups[node], given[0], load)
        elif node.stateful:
            size = given[0] * load.lateness * _ROW_BYTES
        if node.stateful:
            notes.append(f"state: {_amount(size)}")
        if node.needs == "first":
            notes.append("cannot be split by key, so it runs as one task at any parallelism")
        if any(consumer is node for consumer, _ in graph.cut):
            notes.append("its rows come through the exchange topic")
        notes += [f"written to {out}" for out, stream in job.outputs.items() if stream.node is node]
        inputs = (
            f" of {', '.join(graph.names[each] for each in node.inputs)}" if node.inputs else ""
        )
        lines += [
            "",
            f"{name}{inputs}: {node.text}".rstrip(": "),
            *(f"    {note}" for note in notes),
        ]
    return "\n".join(lines)


def _join(plan: JoinPlan, rates: list[float], load: _Load) -> tuple[float, float, list[str]]:
    window, rates = plan.window, rates[: plan.streams]
    keys = load.keys if plan.keys[0] else 1
    notes = ["algorithm: {}, because {}".format(*plan.choice())]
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


def _reduce(
    reduction: Reduction | Application, setup: Setup, rate: float, load: _Load
) -> tuple[float, float, list[str]]:
    window, keys = reduction.window, load.keys if reduction.key else 1
    waiting = rate * load.lateness
    if window.on_grid:
        grid = window.grid(setup.timezone)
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
    pane, row = reduction.state_bytes(setup.order_widths[0], setup.ranked)
    notes = [_FOR_EVER] if reduction.endless else []
    return results, states * pane + rows * row + keys * _KEY_BYTES, notes


def _amount(size: float) -> str:
    if size == math.inf:
        return "all of its input, which must therefore end"
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"about {float(f'{size / scale:.2g}'):,g} {unit}"
    return "under 1 kB"
