"""The lines of a logger's file that are no data: titles, comments, units and further headers.

Each is told from the rows around it, and in doubt a line is data: a row that is rejected is seen,
and one that is skipped is not.
"""

import re
from collections.abc import Collection, Sequence

from streamjoin.data.json_text import MISSING

Row = Sequence[str]

_MOST_UNITS_ROWS = 3
_LEADS_WITH_DIGIT = re.compile(r"[-+.]?\d")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d|\d\d?:\d\d")
_UNIT = re.compile(
    r"[\[(].*[\])]|.*[°%²³µμ].*|(?!(?i:n/a))\w+/\w+|deg\w*|pp[mb]|lu?x|dB\w?|rpm"
    r"|[CFK]|[mkchM]?(m|s|g|V|A|W|Wh|Pa|bar|Hz)"
)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?]|#+)")
# What the first line of a Campbell Scientific logger's file begins with.
LOGGER_FORMATS = ("TOA5", "TOACI1")
# By one of these, a header is known that shares no name with the one before it.
TIME_NAMES = ("time", "date", "datetime", "date_time", "date time", "date/time", "timestamp", "ts")


def _numeric(rows: Sequence[Row]) -> list[int]:
    """The columns in which most cells begin as a number or a time does."""
    return [
        place
        for place, cells in enumerate(zip(*rows, strict=True))
        if 2 * sum(bool(_LEADS_WITH_DIGIT.match(cell)) for cell in cells) > len(cells)
    ]


def anchor(rows: Sequence[Row]) -> int | None:
    """The column that best tells a row from other lines: of those, the one with longest cells."""
    return max(_numeric(rows), key=lambda place: sum(len(row[place]) for row in rows), default=None)


def is_title(cells: Row, rows: Sequence[Row]) -> bool:
    """Whether a line is a logger's own first one, or has the header below it.

    So has a comment with more words below it, and a line with fewer words than the next.
    """
    if cells[0] in LOGGER_FORMATS:
        return True
    if rows and sum(map(bool, rows[0])) > sum(map(bool, cells)) and not _has_digits(rows[0]):
        below = [row for row in rows[1:] if len(row) == len(rows[0])]
        if any(rows[0][place] not in MISSING for place in _numeric(below)):
            return True
    return cells[0].startswith("#") and cells[0] != "#" and not (rows and _has_digits(rows[0]))


def has_numbers(row: Row) -> bool:
    return any(_DATE.match(cell) or _NUMBER.fullmatch(cell) for cell in row)


def _has_digits(row: Row) -> bool:
    return any(_LEADS_WITH_DIGIT.match(cell) for cell in row)


def units_rows(rows: Sequence[Row], times: Collection[int]) -> int:
    """How many of the first rows under a header give units. `times` are the columns of the time."""
    count = 0
    while count < min(len(rows), _MOST_UNITS_ROWS) and _is_wordy(rows[count]):
        count += 1
    data = rows[count:]
    numeric = _numeric(data)
    times = times or [place for place in numeric if _DATE.match(data[0][place])]
    for number, row in enumerate(rows[:count]):
        timeless = bool(times) and not any(
            _is_like_a_time(row[place], data, place) for place in times
        )
        named = any(row[place] not in MISSING for place in times) or "-" in row
        has_unit = any(_UNIT.fullmatch(row[place]) for place in numeric or range(len(row)))
        only_units = bool(numeric) and all(_UNIT.fullmatch(row[p] or "%") for p in numeric)
        if not (timeless and (named or has_unit or number) if times else only_units and has_unit):
            return number
    return count


def _is_wordy(row: Row) -> bool:
    """Whether cells look like units rather than readings. A `1` may be the unit of a ratio."""
    return not has_numbers([cell for cell in row if cell != "1"])


def _is_like_a_time(cell: str, data: Sequence[Row], place: int) -> bool:
    if data and _LEADS_WITH_DIGIT.match(data[0][place]):
        return bool(_LEADS_WITH_DIGIT.match(cell))
    return any(map(str.isdigit, cell))


def is_comment(cells: Row, header: Row, rows: Sequence[Row]) -> bool:
    """A line that begins with `#` is a row, as with the id `#12`, if it looks like `rows`."""
    if _SPREADSHEET_ERROR.fullmatch(cells[0]) and len(cells) == len(header):
        return False
    hashed = sum(row[0].startswith("#") for row in rows)
    if len(cells) != len(header) or not header[0]:
        return 2 * hashed <= len(rows) or cells[0].startswith("# ")
    if 2 * hashed <= len(rows) and _is_commented_out(cells[0], rows):
        return True
    if (place := anchor(rows)) is None:
        return cells[0].startswith("# ") and len(cells) > 1 and not any(cells[1:])
    return 2 * hashed <= len(rows) and not _LEADS_WITH_DIGIT.match(cells[place])


def _is_commented_out(first: str, rows: Sequence[Row]) -> bool:
    """Whether the `#` stands before a row's first cell, and is no part of it."""
    rows = [row for row in rows if not row[0].startswith("#")]
    if first.startswith("# ") or any(row[0] == first[1:] for row in rows):
        return True
    return 0 in _numeric(rows) and bool(_LEADS_WITH_DIGIT.match(first, 1))


def is_header(cells: Row, header: Row, rows: Sequence[Row], needed: Collection[str]) -> bool:
    """Whether it heads another table: by naming this one's columns, the job's, or a time."""
    given = [cell.casefold().removeprefix("#").strip() for cell in cells if cell]
    shared = {*given} & {cell.casefold() for cell in header}
    wanted = {name.strip().casefold() for name in needed}
    if 2 * len(shared) > len(given) or (len(wanted) > 1 and wanted <= {*given}):
        return True
    # Where a row has a number or a time, it has a word, and the same everywhere else.
    places = [place for place, name in enumerate(header) if name.casefold() in shared]
    numeric = _numeric(rows)
    is_named = bool({*places} & {*numeric}) or bool(numeric and {*given} & {*TIME_NAMES})
    return is_named and len(given) > 1 and not _has_digits(cells)
