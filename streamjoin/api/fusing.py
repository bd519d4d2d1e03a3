"""Declaring a sensor array: reduce, normalise and merge, in the order named."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from streamjoin.api.arguments import checked
from streamjoin.api.stream import Names, Stream, names
from streamjoin.errors import JobError, checking
from streamjoin.plan.arrays import SENSOR, Merge, Normalize, Readings
from streamjoin.sensors.merging import Merging, Method, Order
from streamjoin.sensors.scales import Scale, scale_of
from streamjoin.windows import aggregates, spans
from streamjoin.windows.aggregates import Aggregate
from streamjoin.windows.durations import DAY, Duration, positive, spell
from streamjoin.windows.kinds import Size, Window


@checked
def fuse(
    *inputs: Stream,
    value: Names,
    window: Size,
    order: Order,
    sensor: str | None = None,
    slide: Duration | None = None,
    align: Duration | None = None,
    reduce: Callable[[str], Aggregate] = aggregates.mean,
    merge: Method | None = None,
    weights: Mapping[str, float] | None = None,
    normalize: Mapping[str, Scale | tuple[float, float]] = {},
    outliers: float | None = None,
    tolerance: float = 0.0,
    drop_duplicates: bool = False,
    id: str | None = None,
) -> Stream:
    """One `value` for each array (the key) and window, and how many `sensors` had one.

    A reading's sensor is in the column `sensor`. Without one, each `value` column is a sensor if
    there are several, and otherwise each input is.
    """
    with checking():
        kind = Window.of(window, slide)
        merging = Merging(
            merge or ("weighted" if weights else "mean"), weights, outliers, tolerance
        )
        tick = 1 if align is None else positive(align, "align")
        scales = {str(name): scale_of(rule) for name, rule in normalize.items()}
    _check(inputs, names(value), sensor, order, kind, tick, bool(scales))
    rules: dict[str, Collection[str]] = {"normalization rule": scales} if scales else {}
    rules |= {"weight": weights} if weights else {}
    called, nodes = tuple(each.name for each in inputs), tuple(each.node for each in inputs)
    stream, key = (
        inputs[0].then(Readings(nodes, called, sensor, names(value), rules)),
        inputs[0].key,
    )
    ids = {step: f"{id} {step}" for step in ("drop_duplicates", "merge", "reduce") if id}
    named: dict[str, Any] = {"id": ids["reduce"]} if id else {}
    if drop_duplicates:
        stream = (
            stream.key_by(*key, SENSOR).drop_duplicates(id=ids.get("drop_duplicates")).key_by(*key)
        )
    for step in order.split("-"):
        if step == "normalize":
            stream = stream.then(Normalize((stream.node,), scales))
        elif step == "merge":
            later = order.endswith("reduce")
            stream = stream.then(
                Merge((stream.node,), merging, tick if later else 1, later, id=ids.get(step))
            )
        elif order.startswith("reduce"):
            by_sensor = stream.key_by(*key, SENSOR)
            stream = by_sensor.reduce(window, slide=slide, value=reduce("value"), **named).key_by(
                *key
            )
        else:
            counted = replace(aggregates.distinct(SENSOR), finish=spans.distinct)
            stream = stream.reduce(
                window, slide=slide, value=reduce("value"), sensors=counted, **named
            )
    return Stream(stream.node, stream.name, "window_end")


def _check(
    inputs: tuple[Stream, ...],
    values: tuple[str, ...],
    sensor: str | None,
    order: str,
    window: Window,
    tick: int,
    scaled: bool,
) -> None:
    if not inputs or not all(isinstance(each, Stream) and each.time for each in inputs):
        raise JobError("fuse takes one or more streams, each with a time column")
    if len({len(each.key) for each in inputs}) > 1:
        raise JobError("the inputs of fuse need keys of as many columns")
    if {"value", "sensors"} & set(inputs[0].key):
        raise JobError("a key cannot be named value or sensors, which the result already has")
    if not values or (sensor and len(values) > 1):
        raise JobError(
            "give one value column and a sensor column, or a value column for each sensor"
        )
    if scaled != ("normalize" in order):
        raise JobError(f"the order {order} {'takes no' if scaled else 'needs'} normalization rules")
    if window.kind != "time":
        raise JobError(f"fuse needs time windows, which all sensors share, and not {window}")
    lengths = [DAY] if isinstance(window.size, Mapping) else [e.length for e in window.extents()]
    if any(length % tick for length in lengths):
        raise JobError(f"align must divide the window and its slide, and {spell(tick)} does not")
