"""A table's header: the first line that holds the columns that the job names."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from streamjoin.errors import JobError
from streamjoin.formats.csv import csv_lines, csv_scan
from streamjoin.formats.json.json_scan import MOST_COLUMNS
from streamjoin.formats.source import Reading

# Columns that runs of spaces separate are given tabs, and then read as any others are.
SPACES = " "
HEAD_BYTES = 1 << 20
_LINES_SEARCHED = 200
_ROWS_SAMPLED = 50


@dataclass(frozen=True)
class Header:
    separator: str
    # Each column's name, as it is written; empty if it has none.
    cells: Sequence[str]
    # The header's own bytes, and the offset and the line at which the rows start.
    text: bytes
    end: int
    next_line: int
    # The job's columns that it lacks. With any, this is only the line most like a header.
    missing: Sequence[str]
    # The first rows that have as many cells, and whether most of the first three rows do.
    sample: Sequence[Sequence[str]] = ()
    fits: bool = True
    # How many of those rows give units, and lie before `end`.
    units: int = 0
    # Whether it more likely stands above the header.
    is_title: bool = False

    @property
    def delimiter(self) -> str:
        return self.separator.replace(SPACES, "\t")


class _Lines:
    def __init__(self, head: bytes, separator: str, most: int) -> None:
        self._separator = separator
        self.raw = head.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)[:most]
        lines = self.raw
        if separator == SPACES:
            text = np.frombuffer(bytearray(b"".join(lines)), np.uint8)
            csv_scan.delimit(text)
            lines = text.tobytes().splitlines(keepends=True)
        self._lines = [line.decode(errors="replace") for line in lines]

    def rows(self, first: int) -> Iterator[tuple[list[str], int]]:
        """Each row's cells, and the index of the line after it."""
        delimiter = self._separator.replace(SPACES, "\t")
        reader = csv.reader(self._lines[first:], delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):
            for cells in reader:
                yield [cell.strip() for cell in cells], first + reader.line_num

    def header(self, cells: Sequence[str], first: int, stop: int, reading: Reading) -> Header:
        """Of these cells, which are on the lines from `first` to `stop`."""
        below = [(row, end) for row, end in islice(self.rows(stop), _ROWS_SAMPLED) if any(row)]
        uncommented = [row for row, _ in below if not row[0].startswith("#")]
        cells = _aligned(cells, uncommented, reading)
        width = len(cells)
        fitting = [(row[:width], end) for row, end in below if _fits(row, width)]
        sample = [row for row, _ in fitting]
        places = [i for i, cell in enumerate(cells) if cell.casefold() in _folded(reading.time)]
        units = csv_lines.units_rows(sample, places)
        end = fitting[units - 1][1] if units else stop
        if units and below[units - 1][1] != end:
            # Lines that do not fit lie between, and must not be lost with them.
            units, end = 0, stop
        fits = 2 * sum(_fits(row, width) for row in uncommented[:3]) >= len(uncommented[:3])
        return Header(
            self._separator,
            cells,
            b"".join(self.raw[first:stop]),
            sum(map(len, self.raw[:end])),
            end + 1,
            _lacked(cells, reading),
            sample[units:],
            fits,
            units,
            csv_lines.is_title(cells, uncommented) or not (fits or reading.needed),
        )


def find(head: bytes, reading: Reading) -> Header | None:
    """`head` is the start of the file. None if there is nothing in it."""
    most = _LINES_SEARCHED + _ROWS_SAMPLED
    split = {separator: _Lines(head, separator, most) for separator in ",;\t"}
    if not head.removeprefix(codecs.BOM_UTF8).strip():
        return None
    if reading.header:
        split[SPACES] = _Lines(head, SPACES, most)
        given = (lines.header(reading.header, 0, 0, reading) for lines in split.values())
        return max(given, key=lambda header: len(header.sample))
    best = _best(list(split.values()), reading)
    if best and (best.missing or sum(map(bool, best.cells)) == 1 or not best.fits):
        # Any title has spaces in it, so they count only if there are numbers in columns below.
        spaced = _best([_Lines(head, SPACES, most)], reading, with_numbers=True)
        if spaced and len(spaced.missing) <= len(best.missing) and spaced.cells[1:]:
            return spaced
    return best


def _best(
    split: Sequence[_Lines], reading: Reading, *, with_numbers: bool = False
) -> Header | None:
    """If the job names no column, the first line that is no comment and that the rows fit."""
    best = None
    for first in range(min(len(split[0].raw), _LINES_SEARCHED)):
        found = ((lines, *next(lines.rows(first), ([], first))) for lines in split)
        lines, cells, stop = min(found, key=lambda each: _rank(each[1], reading))
        is_empty = not any(cell.strip(",;") for cell in cells)
        if is_empty or (best and _rank(cells, reading)[0] > best[0][0]):
            continue
        header = lines.header(cells, first, stop, reading)
        is_table = header.fits and csv_lines.anchor(header.sample) is not None
        if with_numbers and not (is_table or (reading.needed[1:] and not header.missing)):
            continue
        lacks, is_title = len(header.missing), header.is_title
        if best and not reading.needed and csv_lines.has_numbers(cells):
            # The rows have begun, so the header was among the lines before.
            break
        # Of lines that lack as much, the one that an error should show.
        likeness = (csv_lines.has_numbers(cells), -sum(map(bool, cells))) if lacks else ()
        rank = lacks, is_title, likeness
        if best is None or rank < best[0]:
            best = rank, header
        if not lacks and not is_title:
            break
    return best and best[1]


def at_start(text: bytes, earlier: Header, reading: Reading) -> Header:
    """The header of a later table, with which `text` begins."""
    lines = _Lines(text, earlier.separator, _ROWS_SAMPLED)
    cells, stop = next(lines.rows(0))
    return replace(lines.header(cells, 0, stop, reading), missing=())


def cells_of(record: bytes, header: Header) -> list[str]:
    return next(_Lines(record, header.separator, _ROWS_SAMPLED).rows(0), ([], 0))[0]


def _folded(names: Sequence[str]) -> set[str]:
    return {name.strip().casefold() for name in names}


def _lacked(cells: Sequence[str], reading: Reading) -> list[str]:
    held = _folded([*cells, *(cell.removeprefix("#") for cell in cells[:1])])
    return [name for name in reading.needed if name.strip().casefold() not in held]


def _rank(cells: Sequence[str], reading: Reading) -> tuple[int, int]:
    return len(_lacked(cells, reading)), -sum(map(bool, cells))


def _fits(row: Sequence[str], width: int) -> bool:
    return len(row) >= width and not any(row[width:])


def _aligned(cells: Sequence[str], rows: Sequence[list[str]], reading: Reading) -> list[str]:
    """Without the `#` that makes a header a comment to other tools; and with R's row numbers."""
    first, named = cells[0], _folded([*reading.named])
    if first == "#" and rows and all(len(row) == len(cells) - 1 for row in rows[:3]):
        return list(cells[1:])
    if first.casefold() not in named and first[1:].strip().casefold() in named:
        cells = [first.removeprefix("#").strip(), *cells[1:]]
    # R writes each row's number before its cells, and no name above them.
    longer = [row for row in rows if len(row) == len(cells) + 1]
    numbers = {row[0] for row in longer if re.fullmatch(r"\d{1,9}", row[0])}
    is_numbered = 2 * len(numbers) > len(rows) and any(row[-1] for row in longer)
    return [""] * (is_numbered and not reading.header) + list(cells)


def names(header: Header, label: str, reading: Reading, known: Mapping[str, str]) -> list[str]:
    """A different name for each column, spelt as the job spells it, or else as in `known`.

    `known` has the names in earlier files, by their case-folded form.
    """
    if len(header.cells) > MOST_COLUMNS:
        raise JobError(f"{label} has more than {MOST_COLUMNS} columns")
    wanted = {name.strip().casefold(): name for name in (*sorted(reading.named), *reading.needed)}
    alike = Counter(cell.casefold() for cell in header.cells)
    made: dict[str, None] = {}
    for number, cell in enumerate(header.cells, 1):
        folded, name = cell.casefold(), cell.replace("\0", "\\0") or f"column_{number}"
        if alike[folded] == 1 and cell:
            name = wanted.get(folded) or known.get(folded, name)
        elif wanted.get(folded) in reading.needed and header.cells.count(wanted[folded]) != 1:
            raise JobError(f"{label} has {alike[folded]} columns named {wanted[folded]!r}")
        while name in made:
            name = f"{name}_{number}"
        made[name] = None
    return list(made)
