"""The rows of several streams as one."""

from collections.abc import Sequence
from functools import cached_property

from streamjoin.plan.nodes import Node, Placement
from streamjoin.plan.schema import Field, Schema


class Union(Node):
    """Its inputs have the same key. A row has just the columns that it came with."""

    kind = "union"

    @cached_property
    def schema(self) -> Schema:
        schemas, fields = [each.schema for each in self.inputs], {}
        for name in dict.fromkeys(name for each in schemas for name in each.fields):
            found = [each[name] for each in schemas if each.rest or name in each.fields]
            dtypes, times = {each.dtype for each in found}, [f.time for f in found if f.time]
            fields[name] = Field(
                dtypes.pop() if len(dtypes) == 1 else None, next(iter(times), None)
            )
        rest = any(each.rest for each in schemas)
        return Schema(fields, rest, schemas[0].epoch_unit).keyed(self.key)

    @cached_property
    def placement(self) -> Placement:
        placements = {each.placement for each in self.inputs}
        return placements.pop() if len(placements) == 1 else "any"

    def order_width(self, inputs: Sequence[int], ranked: bool) -> int:
        """Which input a row is of settles what its own order leaves tied."""
        return max(inputs) + ranked

    def origins(self, column: str) -> Sequence[tuple[int, str]]:
        return [(port, column) for port in range(len(self.inputs))]
