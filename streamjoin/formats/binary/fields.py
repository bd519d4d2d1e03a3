"""A schema of Avro or Protobuf as a tree of fields, and as the table that the kernels follow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streamjoin.formats.binary import scan


@dataclass(eq=False)
class Field:
    encoding: int
    # What its column holds: one of the cases in `tape.py`.
    meaning: str
    name: str = ""
    # A record's fields, a union's branches or an array's item. Fields of one named type share the
    # list, which may therefore lead back to them.
    children: list["Field"] = field(default_factory=list)
    size: int = 0
    # Of a decimal, its places; of a time, its ticks in a second.
    scale: int = 0
    symbols: Mapping[int, str] = field(default_factory=dict)
    # Whether its parent holds any number of it. They make a list; or if they are entries, a map.
    repeated: bool = False
    # In Protobuf: its number, and its value where a message leaves it out.
    number: int = 0
    default: Any = None


class Schema:
    def __init__(self, kind: str, root: Field, kernel: Callable[..., tuple[int, int]]) -> None:
        self.kind, self.root, self.kernel = kind, root, kernel
        ordered, firsts = [root], dict[int, int]()
        for each in ordered:
            if id(each.children) not in firsts:
                firsts[id(each.children)] = len(ordered)
                ordered += each.children
        self.ids = {each: number for number, each in enumerate(ordered)}
        rows = [
            (f.encoding, f.size, firsts[id(f.children)], len(f.children), f.number, f.repeated)
            for f in ordered
        ]
        self.table = np.array(rows, np.int64)

    def branches(self, of: Field) -> list[Field]:
        """The fields that the tape may give for it."""
        return of.children if of.encoding == scan.UNION else [of]
