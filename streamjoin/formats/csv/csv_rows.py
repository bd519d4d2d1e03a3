"""Reading CSV. A column is numbers if all its cells are, so the first pass counts them."""

import codecs
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.errors import JobError, RestartError
from streamjoin.formats import chunks
from streamjoin.formats.chunks import Chunk
from streamjoin.formats.csv import csv_header, csv_scan
from streamjoin.formats.csv.csv_header import Header
from streamjoin.formats.csv.csv_scan import (
    COMMA,
    COMMA_NUMBER,
    GROUPED,
    GROUPING,
    NUMBER,
    POINT,
    TEXT,
)
from streamjoin.formats.decoded import Decoded
from streamjoin.formats.source import Reading
from streamjoin.kernels.arrays import Bytes, Ints

log = logging.getLogger("streamjoin")

_NOT_UTF8 = -9
_REASONS = {
    csv_scan.RAGGED: "wrong number of fields: the header has {width}",
    csv_scan.UNCLOSED: "a quote is not closed",
    _NOT_UTF8: "not UTF-8",
}
_MARKS = {"point": POINT | GROUPING, "comma": COMMA | GROUPING}


@dataclass
class Census:
    """What the cells of an input's columns are, over all its files."""

    reading: Reading
    # For each column, how many cells of each kind.
    counts: dict[str, Ints] = field(default_factory=dict)
    # For each column, where it has a number such as 1.234 that could be read in two ways;
    # and one such as 1,234.5 that is not read until the decimal mark is known.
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
        commas = self.doubts and known[COMMA_NUMBER]
        unclear = commas or name in self.unread or (known[TEXT] and known[NUMBER:].any())
        return not ((counts > 0) & ~known)[TEXT:].any() and (
            name in self.reading.texts or not unclear
        )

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
                        "decimal commas: if so give --decimal comma, or else --decimal either"
                    )
                self.counts[name][TEXT] += name in self.doubts


class CsvFile:
    def __init__(self, path: Path, label: str, header: Header, census: Census) -> None:
        self._path, self._label, self._header, self._census = path, label, header, census
        known = {name.casefold(): name for name in census.counts}
        self._names = csv_header.names(header, label, census.reading, known)
        for name in self._names:
            census.counts.setdefault(name, np.zeros(len(csv_scan.KINDS), np.int64))
        decimal = census.reading.decimal
        either = decimal == "either" or header.separator == ";"
        self._marks = _MARKS.get(decimal or "", POINT | COMMA * either)

    def chunks(self, *, surveying: bool) -> Iterator[Chunk]:
        header, cut = self._header, partial(self._cut, surveying)
        encoding = self._census.reading.encoding
        return chunks.text_chunks(self._path, encoding, cut, header.end, header.next_line)

    def _cut(
        self, surveying: bool, buffer: Any, data: Bytes, last: bool, line: int
    ) -> tuple[Chunk, int, int]:
        # A record ends in a control character, and a row takes a byte for each cell at least.
        width, most = len(self._names), int(np.count_nonzero(data <= ord("\r"))) + 2
        spans = np.empty((min(most, len(data) // width + 2), width, 2), np.int64)
        offsets, lines, faults = np.empty((3, most), np.int64)
        separator = ord(self._header.separator)
        count, rows = csv_scan.split(data, last, separator, spans, offsets, lines, faults)
        raw, faults = chunks.messages(buffer, offsets[: count + 1]), faults[:count]
        lines, message = lines[: count + 1] + line, np.flatnonzero(faults == 0)
        self._flag_strays(raw, lines, faults)
        spans = spans[:rows]
        if not (kept := faults[message] == 0).all():
            spans, message = spans[kept], message[kept]
        if surveying:
            self._count(data, spans, lines[message])
        elif not self._census.settled:
            counts = self._tally(data, spans)[0]
            if not all(map(self._census.foresees, self._names, counts)):
                raise RestartError
        unreadable = {
            _REASONS[fault].format(width=width): np.flatnonzero(faults == fault)
            for fault in np.unique(faults[faults < 0]).tolist()
        }
        make = partial(self._columns, surveying, data, spans)
        decoded = Decoded(self._kept(), message, make, unreadable)
        return Chunk(lines[:-1], raw, lambda _: decoded), int(offsets[count]), int(lines[-1])

    def _flag_strays(self, raw: Any, lines: Ints, faults: Ints) -> None:
        """Rows in another encoding, and the header again where files were put end to end."""
        records, header = pl.Series(raw), self._header.text
        for spelling in (header, codecs.BOM_UTF8 + header, header.rstrip(b"\r\n")):
            if (again := records == pl.Series([spelling])).any():
                faults[again.to_numpy()] = csv_scan.BLANK
        longest = max(self._census.reading.needed or self._header.cells, key=len).encode()
        for row in np.flatnonzero(columns.flags(records.bin.contains(longest)) & (faults <= 0)):
            if csv_header.is_another(self._header, records[int(row)]):
                raise JobError(
                    f"{self._label}, line {lines[row]}, is another header, with its columns in "
                    "other places: cut the file in two there, and give both with a pattern"
                )
        try:
            records.cast(pl.String)
        except pl.exceptions.ComputeError:
            strays = np.array([each != each.decode(errors="ignore").encode() for each in records])
            strays &= faults == 0
            if strays.any() and not self._census.reading.encoding:
                raise not_utf8(f"{self._label}, line {lines[strays.argmax()]},") from None
            faults[strays] = _NOT_UTF8

    def _tally(self, data: Bytes, spans: Ints) -> tuple[Ints, Ints]:
        counts, examples = np.zeros((2, len(self._names), len(csv_scan.KINDS)), np.int64)
        csv_scan.tally(data, spans, self._marks, counts, examples)
        return counts, examples

    def _count(self, data: Bytes, spans: Ints, lines: Ints) -> None:
        counts, examples = self._tally(data, spans)
        reading = self._census.reading

        def example(column: int, kind: int) -> tuple[str, str]:
            row, name = examples[column, kind], self._names[column]
            value = self._columns(True, data, spans, [name], row, row + 1)[0].item()
            return value, f"{self._label}, line {lines[row]}: {value} in {name}"

        for column, name in enumerate(self._names):
            self._census.counts[name] += counts[column]
            if not reading.decimal and counts[column, GROUPED]:
                self._census.doubts.setdefault(name, example(column, GROUPED)[1])
            if (
                not reading.decimal
                and counts[column, TEXT]
                and name in reading.named - reading.texts
            ):
                value, where = example(column, TEXT)
                if re.fullmatch(r"-?\d[\d.]*,\d[\d.,]*", value):
                    self._census.unread.setdefault(name, where)

    def _kept(self) -> list[str]:
        """Without a name, a first column only numbers the rows, and an empty one is nothing."""
        counts, cells = self._census.counts, self._header.cells
        return [
            name
            for column, name in enumerate(self._names)
            if cells[column] or (column and counts[name][TEXT:].any())
        ]

    def _columns(
        self, surveying: bool, data: Bytes, spans: Ints, names: Sequence[str], start: int, stop: int
    ) -> list[pl.Series]:
        made, spans, census = [], spans[start:stop], self._census
        for name in names:
            column = self._names.index(name)
            mode = csv_scan.AS_NUMBERS if surveying else census.mode(name)
            room = int(np.abs(spans[:, column, 1]).sum() - spans[:, column, 0].sum()) + len(spans)
            fill = partial(csv_scan.copy, data, spans, column, mode, self._marks)
            as_text = surveying or not census.is_numbers(name)
            cells = columns.filled(len(spans), room, fill, as_text=as_text).alias(name)
            undeclared = name in census.reading.undeclared and not surveying
            made.append(columns.to_json(cells) if undeclared else cells)
        return made


def not_utf8(where: str) -> JobError:
    return JobError(
        f"{where} is not UTF-8: give its --encoding, such as cp1252 or utf-16 "
        "(with --encoding utf-8, such rows are rejected)"
    )
