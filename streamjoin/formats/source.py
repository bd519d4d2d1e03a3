"""How to read an input."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Source:
    name: str
    key: tuple[str, ...] = ()
    time: str | None = None
    time_unit: str | None = None
    columns: Mapping[str, type] = field(default_factory=dict)
    is_table: bool = False
