"""Telling a misspelt column from one that some rows lack."""

from collections.abc import Iterable

import polars as pl

from streamjoin.errors import JobError
from streamjoin.formats.json import json_rows
from streamjoin.operators.base import TRIAL_ROWS

_NAMES_SHOWN = 40


def present(rows: pl.DataFrame, names: Iterable[str]) -> list[str]:
    return [name for name in names if json_rows.find(rows, name) is not None]


class ColumnCheck:
    """Columns must show up in the first rows, or by the end of the input."""

    def __init__(self, subject: str, needed: Iterable[str]) -> None:
        self._subject = subject
        self.missing = dict.fromkeys(needed)
        self._seen: dict[str, None] = {}
        self._rows = 0

    def see(self, columns: Iterable[str], found: Iterable[str], rows: int) -> None:
        self._seen |= dict.fromkeys(columns)
        self.missing = {name: None for name in self.missing if name not in found}
        self._rows += rows
        if self._rows >= TRIAL_ROWS:
            self.conclude(readable=False)

    def doubt(self, *, readable: bool = True) -> str | None:
        """What looks wrong so far. Unless any row was `readable`, the rows may be at fault."""
        if not self.missing or (readable and not self._seen):
            return None
        found = [repr(name) for name in self._seen][:_NAMES_SHOWN]
        more = ", …" if len(self._seen) > _NAMES_SHOWN else ""
        return (
            f"{self._subject} has no column {' or '.join(map(repr, self.missing))}; "
            f"its columns are {', '.join(found) or 'none, since no row could be read'}{more}"
        )

    def conclude(self, *, readable: bool = True) -> None:
        if doubt := self.doubt(readable=readable):
            raise JobError(doubt)
