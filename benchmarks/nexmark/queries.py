"""The queries, and DuckDB's check of an engine's final results."""

import json
import re
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import duckdb

from benchmarks.nexmark.events import TABLES
from benchmarks.timing import RunError

_TEXT = Path(__file__).with_name("queries.sql").read_text()
DECLARATIONS, *_PARTS = re.split(r"^-- (q\d+):.*\n", _TEXT.removeprefix("-- tables"), flags=re.M)
QUERIES = dict(zip(_PARTS[::2], map(str.strip, _PARTS[1::2]), strict=True))
# Their results change, so Flink cannot write them as plain JSON.
UPDATING = ("q4", "q9", "q15", "q16", "q17", "q18", "q19")

# Where rows tie in a rank, either may win. These are the columns in which they may differ.
_UNSETTLED = {
    "q9": ("bidder", "bid_extra"),
    "q18": ("price", "channel", "url", "extra"),
    "q19": ("bidder", "channel", "url", "dateTime", "extra"),
}
# Flink's functions in DuckDB's terms.
_MACROS = """
    CREATE MACRO date_format(t, p) AS strftime(t, if(p = 'HH:mm', '%H:%M', '%Y-%m-%d'));
    CREATE MACRO split_index(s, by_, i) AS split_part(s, by_, i + 1);
    CREATE MACRO whole_mean(x) AS (sum(x) // count(x))::BIGINT;
    CREATE MACRO extracted(s, p, i) AS if(regexp_matches(s, p), regexp_extract(s, p, i), NULL);
    CREATE MACRO windows(name, slide, size) AS TABLE
        SELECT *, time_bucket(to_seconds(slide), dateTime) - to_seconds(back) AS window_start,
            window_start + to_seconds(size) AS window_end
        FROM query_table(name), range(0, size, slide) earlier (back)"""
_SESSIONS = """
    SELECT bidder, count(*) AS bids, min(dateTime) AS opening,
        max(dateTime) + INTERVAL 10 SECOND AS closing
    FROM (SELECT *, count(*) FILTER (opens) OVER (PARTITION BY bidder ORDER BY dateTime) AS session
          FROM (SELECT bidder, dateTime, dateTime - INTERVAL 10 SECOND
                    > lag(dateTime) OVER (PARTITION BY bidder ORDER BY dateTime) AS opens FROM bid))
    GROUP BY bidder, session"""


def _for_duckdb(name: str) -> str:
    text = QUERIES[name].replace("`", '"').replace("AVG(", "whole_mean(")
    text = text.replace("REGEXP_EXTRACT", "extracted")
    window = (
        r"TABLE\(\w+\(TABLE (\w+), \S+ INTERVAL '(\d+)' SECOND(?:, INTERVAL '(\d+)' SECOND)?\)\)"
    )
    text = re.sub(window, lambda m: f"windows('{m[1]}', {m[2]}, {m[3] or m[2]})", text)
    return _SESSIONS if "SESSION" in text else text


class Answer(NamedTuple):
    """Each column's type, how many rows there are, and the sum of their hashes."""

    types: dict[str, str]
    rows: int
    hashes: int


def _connected() -> duckdb.DuckDBPyConnection:
    settings = "SET TimeZone = 'UTC'; SET preserve_insertion_order = false"
    return duckdb.connect().execute(f"{settings}; SET enable_progress_bar = false; {_MACROS}")


def _summed(
    name: str, rows: duckdb.DuckDBPyRelation, types: dict[str, str], sign: str = "1", of: str = ""
) -> Answer:
    settled = (column for column in types if column not in _UNSETTLED.get(name, ()))
    hashed = ", ".join(f'{of}"{column}"::{types[column]}' for column in settled)
    totals = rows.aggregate(f"sum({sign}), sum({sign} * hash({hashed})::HUGEINT)").fetchall()[0]
    return Answer(types, *(each or 0 for each in totals))


def answer(name: str, inputs: Path) -> Answer:
    """DuckDB's. It is worked out once, and kept beside the inputs."""
    query = _for_duckdb(name)
    asked = repr([query, _MACROS, _UNSETTLED.get(name), duckdb.__version__])
    path = inputs / "answers" / f"{name}-{sha256(asked.encode()).hexdigest()[:12]}.json"
    if not path.exists():
        with _connected() as database:
            for table in TABLES:
                database.read_parquet(f"{inputs}/{table}.parquet/*").create_view(table)
            rows = database.sql(query)
            types = zip(rows.columns, map(str, rows.types), strict=True)
            found = _summed(
                name, rows, {c: "TIMESTAMP" if "TIMESTAMP" in t else t for c, t in types}
            )
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(found))
    return Answer(*json.loads(path.read_text()))


def check(name: str, inputs: Path, output: Path, *, changes: bool = False) -> int:
    """`output` is a folder of JSON Lines: rows, or Debezium's `changes`. Returns how many rows."""
    wanted = answer(name, inputs)
    types, found = wanted.types, Answer(wanted.types, 0, 0)
    if files := [str(each) for each in output.iterdir() if each.stat().st_size]:
        row = f"""STRUCT({", ".join(f'"{column}" {t}' for column, t in types.items())})"""
        shape = {"before": row, "after": row} if changes else types
        how = ("if(after IS NULL, -1, 1)", "coalesce(after, before).") if changes else ()
        with _connected() as database:
            rows = database.read_json(files, columns=shape, format="newline_delimited")
            found = _summed(name, rows, types, *how)
    if found != wanted:
        raise RunError(
            f"{name} gave {found.rows:,} rows, which differ from DuckDB's {wanted.rows:,}"
        )
    return wanted.rows
