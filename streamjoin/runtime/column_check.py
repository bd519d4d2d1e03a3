"""Telling a misspelt column from one that some rows lack."""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from itertools import islice

import polars as pl

from streamjoin.errors import NoColumnError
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
        """The error message for a column that has not shown up so far, if there is one."""
        if not self.missing or (readable and not self._seen):
            return None
        found = [repr(name) for name in self._seen][:_NAMES_SHOWN]
        more = ", …" if len(self._seen) > _NAMES_SHOWN else ""
        close = get_close_matches(next(iter(self.missing)), self._seen, 1)
        more += f": did you mean {close[0]!r}?" if close else ""
        return (
            f"{self._subject} has no column {' or '.join(map(repr, self.missing))}; "
            f"its columns are {', '.join(found) or 'none, since no row could be read'}{more}"
        )

    def conclude(self, *, readable: bool = True) -> None:
        if doubt := self.doubt(readable=readable):
            raise NoColumnError(doubt, next(iter(self.missing)))


class DeclaredCheck:
    """Checks that each name in `--columns` occurs in its input, or else in any input."""

    def __init__(self, declared: Mapping[str, Iterable[str]]) -> None:
        """`declared` is by an input's name, with "" for all."""
        self._absent = {(name, column) for name, columns in declared.items() for column in columns}
        self._seen: dict[str, None] = {}
        self.rows = 0

    def see(self, name: str, columns: Collection[str], rows: int) -> None:
        if self._absent:
            self._seen |= dict.fromkeys(islice(columns, max(_NAMES_SHOWN - len(self._seen), 0)))
            self.rows += rows
            self._absent = {
                (of, column)
                for of, column in self._absent
                if of not in ("", name) or not json_rows.roots(columns, [column])
            }

    def doubt(self) -> str | None:
        if not (self._absent and self._seen):
            return None
        absent = " and ".join(repr(column) for _, column in sorted(self._absent))
        found = ", ".join(map(repr, self._seen))
        return f"--columns names {absent}, which no row has; the columns are {found}"
