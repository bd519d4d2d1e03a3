"""The nodes that, with windows, make up `fuse`. Their rows are the key, SENSOR and `value`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from streamjoin.plan.keyed import Keyed
from streamjoin.plan.nodes import Node, Placement, Reads
from streamjoin.plan.schema import Demand, Field, Schema
from streamjoin.sensors.merging import Merging
from streamjoin.sensors.scales import Scale
from streamjoin.windows.durations import spell

SENSOR = "(sensor)"


@dataclass(frozen=True, eq=False)
class Readings(Node):
    """Puts every input's readings in one shape.

    Without a `sensor` column, a sensor is named by its value column if there are several,
    and otherwise by its input.
    """

    names: tuple[str, ...]
    sensor: str | None
    values: tuple[str, ...]
    # For each kind of rule that a sensor must have, the sensors that do.
    rules: Mapping[str, Collection[str]]
    kind = "readings"

    @property
    def text(self) -> str:
        return f"{', '.join(self.values)}{f' of {self.sensor}' if self.sensor else ''}"

    @cached_property
    def placement(self) -> Placement:
        return "any"

    @cached_property
    def schema(self) -> Schema:
        before = self.inputs[0].schema
        own = {SENSOR: Field(pl.String()), "value": Field(pl.Float64())}
        return Schema(own, rest=False, epoch_unit=before.epoch_unit).keyed(self.key)

    def reads(self, port: int) -> Reads:
        for name in self.values:
            yield name, "float"
        if self.sensor:
            yield self.sensor, "key"

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        return []

    def wants_all(self, wanted: Demand) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class Normalize(Node):
    scales: Mapping[str, Scale]
    kind = "normalize"

    @property
    def text(self) -> str:
        return ", ".join(self.scales)


@dataclass(frozen=True, eq=False)
class Merge(Keyed):
    merging: Merging
    tick: int
    # Whether a window follows. Then it emits a row for each sensor, so that the window can count
    # them.
    reduced_later: bool
    kind = "merge"

    @property
    def settings(self) -> str:
        return self.merging.method + (f", aligned to {spell(self.tick)}" if self.tick > 1 else "")

    @cached_property
    def schema(self) -> Schema:
        before = self.inputs[0].schema
        if self.reduced_later:
            return before
        fields = {name: field for name, field in before.fields.items() if name != SENSOR}
        return Schema(fields | {"sensors": Field(pl.Int64())}, False, before.epoch_unit)

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        return []

    def wants_all(self, wanted: Demand) -> bool:
        return True
