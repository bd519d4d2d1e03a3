"""Messages that have been checked, and whose values become columns only when they are asked for."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.kernels.arrays import Ints


@dataclass(frozen=True)
class Decoded:
    names: list[str]
    # Which message each row came from. A message may hold no row, or several.
    message: Ints
    # Makes these columns, which are among `names`, for the rows from a start to a stop.
    columns: Callable[[Sequence[str], int, int], list[pl.Series]]
    # The messages that could not be read, by the reason; and those that hold nothing.
    unreadable: Mapping[str, Ints] = field(default_factory=dict)
    blank: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    # Where rows differ in their columns: those that the rows from a start to a stop have.
    names_in: Callable[[int, int], list[str]] | None = None
    # The messages whose columns have other types than those before, and so begin a batch.
    cuts: Sequence[int] = ()
    # Whether its messages are no text, so that a rejected row is better shown by its columns.
    is_binary: bool = False
    # The messages that say that a row is gone, each with what it tells of that row.
    deleted: Sequence["Decoded"] = ()
    # Where rows differ in their columns: the names, start and stop of each stretch that does not.
    stretches: Callable[[], Iterable[tuple[list[str], int, int]]] | None = None

    @staticmethod
    def of(rows: pl.DataFrame) -> "Decoded":
        return Decoded(
            rows.columns,
            np.arange(len(rows)),
            lambda names, start, stop: [rows[name][start:stop] for name in names],
        )

    @staticmethod
    def failed(unreadable: Mapping[str, Ints]) -> "Decoded":
        found = {reason: which for reason, which in unreadable.items() if len(which)}
        return Decoded([], np.empty(0, np.int64), lambda *_: [], found)

    def __len__(self) -> int:
        return len(self.message)

    def names_of(self, start: int, stop: int) -> list[str]:
        return self.names_in(start, stop) if self.names_in else self.names

    def take(self, names: Sequence[str], start: int, stop: int) -> pl.DataFrame:
        """Columns that it lacks are null."""
        known = set(self.names)
        found = {c.name: c for c in self.columns([n for n in names if n in known], start, stop)}
        absent = columns.repeated(None, stop - start)
        made = (found[name] if name in found else absent.alias(name) for name in names)
        return columns.frame(made, stop - start)

    @property
    def rows(self) -> pl.DataFrame:
        return self.take(self.names, 0, len(self))

    def renumbered(self, messages: Ints) -> "Decoded":
        """As a part of more messages, among which its own have these numbers."""
        return replace(
            self,
            message=messages[self.message],
            unreadable={reason: messages[which] for reason, which in self.unreadable.items()},
            blank=messages[self.blank],
        )

    def only(self, rows: Ints) -> "Decoded":
        """With just these rows, and nothing of other messages."""

        def make(names: Sequence[str], start: int, stop: int) -> list[pl.Series]:
            some = rows[start:stop]
            first, last = (int(some[0]), int(some[-1]) + 1) if len(some) else (0, 0)
            return [each.gather(some - first) for each in self.columns(names, first, last)]

        return Decoded(self.names, self.message[rows], make, is_binary=self.is_binary)


# Whether a job could tell a column of this name and type from the same values in JSON.
TypeMatters = Callable[[str, pl.DataType], bool]


def merged(parts: Sequence[Decoded], matters: TypeMatters = lambda *_: True) -> Decoded:
    """Parts that share no message, such as those of different schemas, in the messages' order."""
    if len(parts) == 1:
        return parts[0]
    faults = defaultdict(list)
    for reason, which in (each for part in parts for each in part.unreadable.items()):
        faults[reason].append(which)
    filled = [part for part in parts if len(part)] or [Decoded.failed({})]
    return replace(
        _interleaved(filled, matters) if filled[1:] else filled[0],
        unreadable={reason: np.sort(np.concatenate(each)) for reason, each in faults.items()},
        blank=np.sort(np.concatenate([filled[0].blank[:0], *(part.blank for part in parts)])),
        deleted=[each for part in parts for each in part.deleted],
    )


def _interleaved(parts: Sequence[Decoded], matters: TypeMatters) -> Decoded:
    message = np.concatenate([part.message for part in parts])
    order = np.argsort(message, kind="stable")
    message, owner = message[order], np.repeat(range(len(parts)), list(map(len, parts)))[order]
    places = [np.flatnonzero(owner == number) for number in range(len(parts))]

    def spans(start: int, stop: int) -> list[tuple[Decoded, Ints, int, int]]:
        bounds = (np.searchsorted(own, [start, stop]).tolist() for own in places)
        found = zip(parts, places, bounds, strict=True)
        return [(part, own[a:b], a, b) for part, own, (a, b) in found if a < b]

    def make(names: Sequence[str], start: int, stop: int) -> list[pl.Series]:
        some = spans(start, stop) or [(parts[0], places[0][:0], 0, 0)]
        rows = columns.concat([part.take(names, a, b) for part, _, a, b in some])
        back = np.argsort(np.concatenate([own for _, own, _, _ in some]), kind="stable")
        return columns.take(rows, columns.index(back)).get_columns()

    def names_in(start: int, stop: int) -> list[str]:
        return list({n: None for part, _, a, b in spans(start, stop) for n in part.names_of(a, b)})

    names = list({name: None for part in parts for name in part.names})
    cuts, is_binary = _cuts(parts, owner, message, matters), any(part.is_binary for part in parts)
    return Decoded(names, message, make, names_in=names_in, cuts=cuts, is_binary=is_binary)


def _cuts(parts: Sequence[Decoded], owner: Ints, message: Ints, matters: TypeMatters) -> list[int]:
    """Parts that agree on the types of the columns that they share can be in one batch."""
    schemas = (part.take(part.names, 0, 0).schema for part in parts)
    types = [{n: t if matters(n, t) else columns.JSON for n, t in s.items()} for s in schemas]
    agree = [[all(a.get(n, t) == t for n, t in b.items()) for a in types] for b in types]
    if all(map(all, agree)):
        return []
    cuts, members = [], set[int]()
    firsts = np.flatnonzero(np.diff(owner, prepend=-1))
    for part, first in zip(owner[firsts].tolist(), message[firsts].tolist(), strict=True):
        if not all(agree[part][other] for other in members):
            cuts.append(first)
            members = set()
        members.add(part)
    return cuts
