"""A window's state of format 1, as today's.

It had every part in one array, `state`, and each number as one float. The user's columns were told
from ours by a word in front of their names. A time-weighted mean had no state, and kept its rows.
"""

from collections.abc import Mapping

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.data.batch import KEY, ORDER, OURS
from streamjoin.data.numbers import EXACT_FLOATS, NUMBER
from streamjoin.kernels.arrays import Flags, Floats
from streamjoin.operators import exact
from streamjoin.operators.base import State, Stateful
from streamjoin.operators.window import saved
from streamjoin.operators.window.accumulators import FLOAT_MARK, States, sign_of
from streamjoin.operators.window.base import WindowOperator
from streamjoin.operators.window.early import EarlyResults
from streamjoin.operators.window.filling import WINDOW, FilledWindows
from streamjoin.operators.window.kept import POSITION, ROW_TIME
from streamjoin.operators.window.migration_held import from_rows, held_parts, lifted
from streamjoin.operators.window.ordered import OrderingWindows
from streamjoin.plan.arrays import SENSOR
from streamjoin.windows.aggregates import Part
from streamjoin.windows.engines import array_of
from streamjoin.windows.layout import Layout, identity


def windows_among(operators: Mapping[str, Stateful]) -> dict[str, OrderingWindows]:
    plain = {n: op.inner if isinstance(op, EarlyResults) else op for n, op in operators.items()}
    return {name: each for name, each in plain.items() if isinstance(each, OrderingWindows)}


def from_format_1(
    windows: Mapping[str, OrderingWindows],
    finer: Mapping[str, str],
    states: dict[str, State],
    watermarks: Mapping[str, int],
) -> dict[str, State]:
    """`finer` has the step that each rollup follows. Only windows' states change."""

    def coarser(name: str) -> list[State]:
        rollups = [rollup for rollup in finer if finer[rollup] == name and rollup in states]
        return [each for rollup in rollups for each in (states[rollup], *coarser(rollup))]

    own = (name for name in windows if name in states)
    return states | {
        name: _window(
            windows[name], states[name], coarser(name), watermarks.get(name, watermarks[""])
        )
        for name in own
    }


def _window(operator: OrderingWindows, old: State, coarser: list[State], watermark: int) -> State:
    layout, key, new = operator.layout, operator.spec.key, {}
    for name in old.keys() & {"panes", "queues", "counted"}:
        new[name] = _by_part(operator, old[name], layout.merged)
    ours = {"position": POSITION, "time": ROW_TIME}
    ours |= {f"order {i}": f"{ORDER}{i}" for i in range(layout.order_width)}
    new["kept"] = _kept(layout, old["kept"], ours)
    if isinstance(operator, FilledWindows) and "filled" in old:
        filled = _renamed(old["filled"], {"number": WINDOW}, "value ")
        new["filled"] = filled.rename(lambda c: c if c in (KEY, WINDOW) else operator.saved_name(c))
    # Rollups have the rows before those of this step's own open windows.
    kept = [_kept(layout, each["kept"], ours, held=True) for each in (old, *coarser)]
    if held_parts(layout) and any(map(len, kept)):
        new |= from_rows(operator, watermark, new, kept[0], kept[1:])
    # The key's columns were in a table of their own, except for rows that waited.
    labels = columns.concat([each["labels"] for each in (old, *coarser)])
    labels = labels.rename(dict(zip(key, operator.labels.saved_as, strict=True)))
    labels = labels.unique(KEY, keep="first")
    new = {
        name: each.join(labels, KEY, "left", maintain_order="left") for name, each in new.items()
    }
    if len(waiting := old["waiting"]):
        names = {f"key {a}": b for a, b in zip(key, operator.labels.saved_as, strict=True)}
        parts = _by_part(operator, waiting.select("state"), operator.accumulators.parts)
        held = lifted(layout, _kept(layout, waiting, {}, held=True))
        parts = parts.with_columns(saved.to_columns(layout, held, held_parts(layout)))
        new["waiting"] = _kept(layout, waiting, names).hstack(parts.get_columns())
    return old | new | {"types": pl.DataFrame()}


def _renamed(table: pl.DataFrame, names: Mapping[str, str], theirs: str) -> pl.DataFrame:
    """Only the reserved columns, those in `names`, and those that begin with `theirs`."""
    new = {name: name for name in table.columns if name.startswith(OURS)} | dict(names)
    new |= {name: name.removeprefix(theirs) for name in table.columns if name.startswith(theirs)}
    return columns.frame((c.alias(new[c.name]) for c in table if c.name in new), len(table))


def _kept(
    layout: Layout, table: pl.DataFrame, ours: Mapping[str, str], *, held: bool = False
) -> pl.DataFrame:
    """With the columns of the parts that still keep rows, or else of those that are `held`."""
    names = dict(ours)
    # A time-weighted mean kept its rows, which it shared with any percentile of its column.
    was_kept = (part for part in layout.merged if part.keeps_rows or part.kind == "held")
    numbers = list(
        dict.fromkeys(_known_as(p.kind if p.keeps_rows else "numbers", p) for p in was_kept)
    )
    for part in held_parts(layout) if held else layout.kept:
        number = numbers.index(_known_as("numbers" if held else part.kind, part))
        names |= {f"kept {number}.{i}": name for i, name in enumerate(layout.kept_names(part))}
        if identity(part.columns[0]) == SENSOR and len(table):
            table = table.with_columns(table[f"kept {number}.0"].str.strip_prefix(":"))
    return _renamed(table, names, "row ")


def _old_slots(layout: Layout) -> dict[tuple[object, ...], slice]:
    """A sum and a mean were each a total and a count, which they shared with any that had them."""
    slots: dict[tuple[object, ...], slice] = {}
    at = 0
    for part in (part for part in layout.merged if not part.keeps_rows and part.kind != "held"):
        width = layout.slots(part).stop - layout.slots(part).start
        if part.kind == "mean" or (part.typed and not part.picks_row):
            width = part.size
        for kind in ("sum", "count") if part.kind in ("sum", "mean") else (part.kind,):
            if _known_as(kind, part) not in slots:
                slots[_known_as(kind, part)] = slice(at, at + width)
                at += width
    return slots


def _known_as(kind: str, part: Part) -> tuple[object, ...]:
    return kind, part.size, part.categories, *map(identity, part.columns)


def _by_part(operator: WindowOperator, table: pl.DataFrame, parts: list[Part]) -> pl.DataFrame:
    layout = operator.layout
    old, places = array_of(table["state"]), _old_slots(layout)
    states = States(np.zeros((len(table), layout.width)), {})
    for part in (part for part in parts if not part.keeps_rows and part.kind != "held"):
        new = states.slots[:, layout.slots(part)]
        was = old[:, places[_known_as("sum" if part.kind == "mean" else part.kind, part)]]
        if part.kind in ("sum", "mean"):
            new[:, 0], new[:, 2] = was[:, 0], old[:, places[_known_as("count", part)].start]
            new[:, 3:] = _is_float(was)
        elif not part.typed or part.picks_row:
            new[:] = was
        else:
            new[:] = np.inf
            new[:, : 2 * part.size : 2] = was
            marks = FLOAT_MARK * _is_float(was) * (not layout.carries(part))
            new[:, 1 : 2 * part.size : 2] = np.where(was == np.inf, np.inf, marks)
        if layout.carries(part):
            value = was[:, -1] if part.picks_row else sign_of(part) * was[:, 0]
            value = np.where(was[:, 0] == np.inf, np.nan, value)
            pairs = exact.Pairs(value, np.zeros(len(value)), _is_float(value))
            states.values[layout.value_name(part)] = exact.join(pairs, NUMBER)[0]
    rest = (column for column in table if column.name != "state")
    return columns.frame([*rest, *saved.to_columns(layout, states, parts)], len(table))


def _is_float(values: Floats) -> Flags:
    """Format 1 did not store which values were floats.

    Whole ones count as integers, so sums stay exact.
    """
    is_float: Flags = (np.floor(values) != values) | (np.abs(values) > EXACT_FLOATS)
    return is_float
