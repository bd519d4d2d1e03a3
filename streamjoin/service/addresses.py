"""Where `--http [HOST:]PORT` listens."""

import re
from typing import NamedTuple

from streamjoin.errors import JobError


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def address(given: int | str) -> Address:
    found = re.fullmatch(r"(?:(?:\[([0-9A-Fa-f:]+)\]|([\w.-]*)):)?([0-9]{1,5})", str(given))
    if not found or int(found[3]) > 65_535:
        raise JobError(f"--http takes PORT or HOST:PORT, not {given!r}")
    return Address(found[1] or found[2] or "127.0.0.1", int(found[3]))
