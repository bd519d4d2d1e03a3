"""The header of a CSV file: the first line that holds the columns that the job names."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile, islice
from operator import not_

from streamjoin.errors import JobError
from streamjoin.formats.json.json_scan import MOST_COLUMNS
from streamjoin.formats.source import Reading

SEPARATORS = ",;\t"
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


def find(head: bytes, needed: Sequence[str]) -> Header | None:
    """`head` is the start of the file. None if there is nothing in it."""
    raw = head.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
    lines = [line.decode(errors="replace") for line in raw[: _LINES_SEARCHED + _ROWS_SAMPLED]]
    best = None
    for first in range(min(len(lines), _LINES_SEARCHED)):
        for separator in SEPARATORS:
            rows = _rows(lines, first, separator)
            cells, stop = next(rows, ([], first))
            held = {cell.casefold() for cell in cells}
            missing = [name for name in needed if name.strip().casefold() not in held]
            rank = len(missing), -sum(map(bool, cells))
            if any(cells) and (best is None or rank < best[0]):
                unnamed = [""] * _has_row_numbers(len(cells), rows)
                text, end = b"".join(raw[first:stop]), sum(map(len, raw[:stop]))
                best = rank, Header(separator, unnamed + cells, text, end, stop + 1, missing)
        if best and not best[1].missing:
            break
    return best and best[1]


def _rows(lines: Sequence[str], first: int, separator: str) -> Iterator[tuple[list[str], int]]:
    """Each row's cells, and the index of the line after it."""
    reader = csv.reader(lines[first:], delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):
        for cells in reader:
            yield [cell.strip() for cell in cells], first + reader.line_num


def _has_row_numbers(width: int, rows: Iterator[tuple[list[str], int]]) -> bool:
    """R writes each row's number before its cells, and no name above them."""
    sample = [cells for cells, _ in islice(rows, _ROWS_SAMPLED) if any(cells)]
    longer = [cells for cells in sample if len(cells) == width + 1]
    numbers = {cells[0] for cells in longer if re.fullmatch(r"\d{1,9}", cells[0])}
    return 2 * len(numbers) > len(sample) and any(cells[-1] for cells in longer)


def is_another(header: Header, record: bytes) -> bool:
    """Whether it names mostly the header's columns, and puts some of them in other places."""
    cells, _ = next(_rows([record.decode(errors="replace")], 0, header.separator), ([], 0))
    own = list(dropwhile(not_, header.cells))
    cells = list(dropwhile(not_, cells))
    shared = set(filter(None, cells)) & set(own)
    moved = any(cells.index(name) != own.index(name) for name in shared)
    return moved and 2 * len(shared) > len(cells)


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
