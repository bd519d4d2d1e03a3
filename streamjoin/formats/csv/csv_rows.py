"""Reading CSV: the tables of a file, one after another, and their rows."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from streamjoin.data import columns
from streamjoin.errors import JobError, RestartError
from streamjoin.formats import chunks, missing
from streamjoin.formats.chunks import Chunk
from streamjoin.formats.csv import csv_header, csv_lines, csv_scan
from streamjoin.formats.csv.csv_census import Census
from streamjoin.formats.csv.csv_header import Header
from streamjoin.formats.csv.csv_scan import COMMA, GROUPED, GROUPING, NEEDS_NUMBER, POINT, TEXT
from streamjoin.formats.decoded import Decoded
from streamjoin.kernels.arrays import Bytes, Ints

_NOT_UTF8 = -9
_REASONS = {
    csv_scan.RAGGED: "wrong number of fields: the header has {width}",
    csv_scan.UNCLOSED: "a quote is not closed",
    _NOT_UTF8: "not UTF-8",
}
_MARKS = {"point": POINT | GROUPING, "comma": COMMA | GROUPING}
# How much is looked at first of a table that follows another, since it may be as short.
_FIRST_REACH = 1 << 16


def csv_chunks(
    path: Path, label: str, header: Header, census: Census, *, surveying: bool
) -> Iterator[Chunk]:
    table, reach, reading = Table(label, header, census), chunks.LONGEST_MESSAGE + 1, census.reading

    def cut(buffer: Any, data: Bytes, last: bool, line: int) -> tuple[Chunk, int, int]:
        nonlocal table, reach
        if header.separator == csv_header.SPACES:
            csv_scan.delimit(data)
        whole = reach >= len(data)
        chunk, used, after, ends = table.cut(buffer, data[:reach], last and whole, line, surveying)
        reach *= 1 if whole else 4
        # The next table's first rows tell what is no row of it, so it waits for more text.
        if ends and (last or not used or len(data) - used >= _FIRST_REACH):
            following = csv_header.at_start(data[used:][:_FIRST_REACH].tobytes(), header, reading)
            table, reach = Table(label, following, census), _FIRST_REACH
            used, after = used + following.end, after + following.next_line - 1
        return chunk, used, after

    return chunks.text_chunks(path, reading.encoding, cut, header.end, header.next_line)


class Table:
    def __init__(self, label: str, header: Header, census: Census) -> None:
        self._label, self._header, self._census = label, header, census
        reading, known = census.reading, {name.casefold(): name for name in census.counts}
        self._names = csv_header.names(header, label, reading, known)
        for name in self._names:
            census.counts.setdefault(name, np.zeros(len(csv_scan.KINDS), np.int64))
        either = reading.decimal == "either" or header.separator == ";"
        marks = _MARKS.get(reading.decimal or "", POINT | COMMA * either)
        self._marks = np.array([marks | NEEDS_NUMBER * (n in reading.numbers) for n in self._names])
        self._anchor = csv_lines.anchor(header.sample)
        # A line that has one of these as a cell is looked at more closely.
        names = {*header.cells, *reading.needed, *csv_lines.LOGGER_FORMATS, *csv_lines.TIME_NAMES}
        self._names_as_cells = [
            f"{before}{name}{after}"
            for name in names - {""}
            for before in (header.delimiter, '"', " ", "\n", "#", "\ufeff")
            for after in (header.delimiter, '"', " ", "\n", "\r")
        ]

    def cut(
        self, buffer: Any, data: Bytes, last: bool, line: int, surveying: bool
    ) -> tuple[Chunk, int, int, bool]:
        """As a `Cut`, and whether another table's header comes next."""
        # A record ends in a control character, and a row takes a byte for each cell at least.
        width, most = len(self._names), int(np.count_nonzero(data <= ord("\r"))) + 2
        spans = np.empty((min(most, len(data) // width + 2), width, 2), np.int32)
        offsets, lines, faults = np.empty((3, most), np.int64)
        separator = ord(self._header.delimiter)
        count, rows = csv_scan.split(data, last, separator, spans, offsets, lines, faults)
        raw, faults = chunks.messages(buffer, offsets[: count + 1]), faults[:count]
        spans, lines, message = spans[:rows], lines[: count + 1] + line, np.flatnonzero(faults == 0)
        suspects, anchor = np.empty(count, np.bool_), -1 if self._anchor is None else self._anchor
        csv_scan.suspects(data, offsets, faults, spans, anchor, suspects)
        stop = self._skip_others(raw, np.flatnonzero(suspects), faults) if suspects.any() else count
        faults[stop:] = csv_scan.BLANK
        if data[: offsets[count]].max(initial=0) >= 0x80:
            self._check_encoding(raw, lines, faults)
        if not (kept := faults[message] == 0).all():
            spans, message = spans[kept], message[kept]
        self._empty_missing(data, spans)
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
        chunk = Chunk(lines[:stop], raw[:stop], lambda _: decoded)
        return chunk, int(offsets[stop]), int(lines[stop]), stop < count

    def _skip_others(self, raw: Any, suspects: Ints, faults: Ints) -> int:
        """Blank out comments and repeats of the header. Returns the record at which the table ends.

        A repeat that has units under it begins a table, so that they are skipped with it.
        """
        header, records = self._header, pl.Series(raw).gather(suspects)
        try:
            texts = records.cast(pl.String)
        except pl.exceptions.ComputeError:
            texts = pl.Series([each.decode(errors="replace") for each in records])
        hashed = texts.str.contains('^\ufeff?"?#')
        named = ("\n" + texts + "\n").str.contains_any(
            self._names_as_cells, ascii_case_insensitive=True
        )
        if 2 * sum(row[0].startswith("#") for row in header.sample) > len(header.sample):
            # Its rows begin so, and are too many to look at one by one.
            hashed &= pl.Series(faults[suspects] < 0)
        closer = columns.flags(hashed | named)
        verdicts: dict[bytes, str] = {}
        for number, record in zip(suspects[closer].tolist(), records.filter(closer), strict=True):
            if record not in verdicts:
                verdicts[record] = self._judge(record)
            if verdicts[record] == "header":
                return int(number)
            if verdicts[record] == "skipped":
                faults[number] = csv_scan.BLANK
        return len(faults)

    def _judge(self, record: bytes) -> str:
        header, cells = self._header, csv_header.cells_of(record, self._header)
        if not any(cells):
            return "row"
        is_repeat = record.rstrip().endswith(header.text.rstrip()) and len(cells) <= len(
            header.cells
        )
        if header.text and is_repeat and cells[0] in header.cells[:2]:
            return "header" if header.units else "skipped"
        is_comment = cells[0][:1] == "#" and csv_lines.is_comment(
            cells, header.cells, header.sample
        )
        # Where the first header is written as a comment, so are the others.
        is_comment = is_comment and not (header.text.startswith(b"#") and self._heads(cells))
        if is_comment or (cells[0] in csv_lines.LOGGER_FORMATS and header.units):
            return "skipped"
        if not self._heads(cells):
            return "row"
        # `--header` stands in for one that has too few names, as for a date and a time with one.
        return "header" if header.text or len(cells) >= len(header.cells) else "skipped"

    def _heads(self, cells: Sequence[str]) -> bool:
        header = self._header
        return csv_lines.is_header(cells, header.cells, header.sample, self._census.reading.needed)

    def _check_encoding(self, raw: Any, lines: Ints, faults: Ints) -> None:
        records = pl.Series(raw)
        try:
            records.cast(pl.String)
        except pl.exceptions.ComputeError:
            strays = np.array([each != each.decode(errors="ignore").encode() for each in records])
            strays &= faults == 0
            if strays.any() and not self._census.reading.encoding:
                raise not_utf8(f"{self._label}, line {lines[strays.argmax()]},") from None
            faults[strays] = _NOT_UTF8

    def _empty_missing(self, data: Bytes, spans: csv_scan.Spans) -> None:
        """Blank the `--missing` words first, so that `n/a` does not make a column text."""
        reading = self._census.reading
        for column, name in enumerate(self._names if reading.missing else ()):
            if name not in reading.texts:
                cells = self._columns(True, data, spans, [name], 0, len(spans))[0]
                spans[missing.among(cells, reading.missing), column] = 0

    def _tally(self, data: Bytes, spans: csv_scan.Spans) -> tuple[Ints, Ints]:
        counts, examples = np.zeros((2, len(self._names), len(csv_scan.KINDS)), np.int64)
        csv_scan.tally(data, spans, self._marks, counts, examples)
        return counts, examples

    def _count(self, data: Bytes, spans: csv_scan.Spans, lines: Ints) -> None:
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
        """The columns to keep.

        Of those without a name, the first (row numbers) and empty ones are dropped.
        """
        counts, cells = self._census.counts, self._header.cells
        return [
            name
            for column, name in enumerate(self._names)
            if cells[column] or (column and counts[name][TEXT:].any())
        ]

    def _columns(
        self,
        surveying: bool,
        data: Bytes,
        spans: csv_scan.Spans,
        names: Sequence[str],
        start: int,
        stop: int,
    ) -> list[pl.Series]:
        made, spans, census = [], spans[start:stop], self._census
        for name in names:
            column = self._names.index(name)
            mode = csv_scan.AS_NUMBERS if surveying else census.mode(name)
            room = csv_scan.room(spans, column)
            fill = partial(csv_scan.copy, data, spans, column, mode, int(self._marks[column]))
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
