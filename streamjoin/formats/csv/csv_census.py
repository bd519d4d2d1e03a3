"""A column of CSV is numbers if all its cells are, so the first pass counts their kinds."""

import logging
from dataclasses import dataclass, field

from streamjoin.errors import JobError
from streamjoin.formats.csv import csv_scan
from streamjoin.formats.csv.csv_scan import COMMA_NUMBER, NUMBER, TEXT, WHOLE
from streamjoin.formats.source import Reading
from streamjoin.kernels.arrays import Ints

log = logging.getLogger("streamjoin")


@dataclass
class Census:
    """What the cells of an input's columns are, over all its files."""

    reading: Reading
    # For each column, how many cells of each kind.
    counts: dict[str, Ints] = field(default_factory=dict)
    # For each column, where it has a number such as 1.234 that could be read in two ways;
    # and one such as 1,234 that is not read until the decimal mark is known.
    doubts: dict[str, str] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)
    # Until then it has seen only the start of the input.
    settled: bool = False

    def clear(self) -> None:
        for counts in self.counts.values():
            counts[:] = 0
        self.doubts, self.unread = {}, {}

    def foresees(self, name: str, counts: Ints) -> bool:
        """Whether a column with these cells is read as its start was, whatever else follows."""
        known = self.counts[name] > 0
        commas = (self.doubts and known[COMMA_NUMBER]) or self._seems_grouped(name)
        unclear = commas or name in self.unread or (known[TEXT] and known[NUMBER:].any())
        return not ((counts > 0) & ~known)[TEXT:].any() and (
            name in self.reading.texts or not unclear
        )

    def _seems_grouped(self, name: str) -> bool:
        """Whether points seem to group thousands, as in a column of 998 and 1.023."""
        counts = self.counts[name]
        return name in self.doubts and bool(counts[WHOLE]) and not counts[NUMBER]

    def is_numbers(self, name: str) -> bool:
        return self.mode(name) == csv_scan.AS_NUMBERS and not self.counts[name][TEXT]

    def mode(self, name: str) -> int:
        """A few words among numbers make a column text, but its numbers must still be usable."""
        if name in self.reading.texts:
            return csv_scan.AS_KEY
        mostly = self.counts[name][NUMBER:].sum() >= self.counts[name][TEXT]
        return csv_scan.AS_NUMBERS if mostly else csv_scan.AS_TEXT

    def settle(self) -> None:
        self.settled = True
        for where in self.unread.values():
            log.warning("%s is text: if it is a number, give --decimal point or comma", where)
        numeric = [name for name in self.counts if self.mode(name) == csv_scan.AS_NUMBERS]
        if any(self.counts[name][COMMA_NUMBER] for name in numeric):
            for name in numeric:
                if name in self.doubts and name in self.reading.named:
                    raise JobError(
                        f"{self.doubts[name]} may group thousands, since other numbers have "
                        "decimal commas: if so give --decimal comma; if the commas do, "
                        "--decimal point; or else --decimal either"
                    )
                self.counts[name][TEXT] += name in self.doubts
        elif not any(self.counts[name][NUMBER] for name in numeric):
            for name in filter(self._seems_grouped, self.reading.named.intersection(numeric)):
                raise JobError(
                    f"{self.doubts[name]} may group thousands, since the column's other numbers "
                    "are whole: if so give --decimal comma, or else --decimal point"
                )
