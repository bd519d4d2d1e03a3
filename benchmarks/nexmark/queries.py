"""The queries, and DuckDB's check of an engine's final results."""

import re
from pathlib import Path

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


def check(name: str, inputs: Path, output: Path, *, changes: bool = False) -> int:
    """`output` is a folder of JSON Lines: rows, or Debezium's `changes`. Returns how many rows."""
    with duckdb.connect() as database:
        database.execute(f"SET TimeZone = 'UTC'; {_MACROS}")
        for table in TABLES:
            database.read_parquet(f"{inputs}/{table}.parquet/*").create_view(table)
        expected = database.sql(_for_duckdb(name))
        types = dict(zip(expected.columns, map(str, expected.types), strict=True))
        types = {column: "TIMESTAMP" if "TIMESTAMP" in t else t for column, t in types.items()}
        settled = [column for column in types if column not in _UNSETTLED.get(name, ())]

        def digest(rows: duckdb.DuckDBPyRelation, sign: str = "1", of: str = "") -> tuple:
            hashed = ", ".join(f'{of}"{column}"::{types[column]}' for column in settled)
            totals = f"sum({sign}), sum({sign} * hash({hashed})::HUGEINT)"
            return tuple(each or 0 for each in rows.aggregate(totals).fetchall()[0])

        wanted, found = digest(expected), (0, 0)
        if files := [str(each) for each in output.iterdir() if each.stat().st_size]:
            row = f"""STRUCT({", ".join(f'"{column}" {t}' for column, t in types.items())})"""
            shape = {"before": row, "after": row} if changes else types
            rows = database.read_json(files, columns=shape, format="newline_delimited")
            how = ("if(after IS NULL, -1, 1)", "coalesce(after, before).") if changes else ()
            found = digest(rows, *how)
    if found != wanted:
        raise RunError(f"{name} gave {found[0]:,} rows, which differ from DuckDB's {wanted[0]:,}")
    return wanted[0]
