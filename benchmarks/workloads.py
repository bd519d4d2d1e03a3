"""What every engine computes, defined by a DuckDB query."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

# streamjoin's default, which the jobs in `jobs/` give every peer on topics.
LATENESS_SECONDS = 60


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    inputs: tuple[str, ...]
    columns: Mapping[str, str]
    query: str
    # How many seconds' worth of results are still open when the input ends.
    open_seconds: int = 0

    @property
    def times(self) -> list[str]:
        return [name for name in self.columns if name.endswith(("ts", "_start", "_end"))]

    def sql(self, tables: Mapping[str, str]) -> str:
        """The query, given one for each input."""
        inputs = (f"{name} AS ({tables[name]})" for name in self.inputs)
        return f"WITH {', '.join(inputs)} {self.query}"


READING = {"sensor": "VARCHAR", "ts": "BIGINT", "value": "DOUBLE"}
WINDOW_COLUMNS = {
    "sensor": "VARCHAR",
    "window_start": "BIGINT",
    "window_end": "BIGINT",
    "count": "BIGINT",
    "value_mean": "DOUBLE",
    "value_min": "DOUBLE",
    "value_max": "DOUBLE",
}


def read_json(path: Path, columns: Mapping[str, str] = READING) -> str:
    quoted = str(path).replace("'", "''")
    return f"FROM read_json('{quoted}', format = 'newline_delimited', columns = {dict(columns)})"


def _join_columns(inputs: str) -> dict[str, str]:
    carried = {f"{name}_{column}": READING[column] for name in inputs for column in ("ts", "value")}
    return {"sensor": "VARCHAR", "ts": "BIGINT", **carried}


# DuckDB is fast on a time join only when it also joins on a time bucket. The 1,001 ms around a
# row of `a` lie in two whole seconds, so that row is tried in both.
_A_IN_BUCKETS = "(SELECT *, unnest([(ts - 500) // 1000, (ts + 500) // 1000]) AS bucket FROM a) a"

_JOIN = f"""
    SELECT a.sensor, greatest(a.ts, b.ts) AS ts,
           a.ts AS a_ts, a.value AS a_value, b.ts AS b_ts, b.value AS b_value
    FROM {_A_IN_BUCKETS} JOIN b ON a.sensor = b.sensor AND a.bucket = b.ts // 1000
    WHERE abs(a.ts - b.ts) <= 500"""

_THREE_WAY_JOIN = f"""
    SELECT ab.sensor, greatest(ab.ts, c.ts) AS ts,
           a_ts, a_value, b_ts, b_value, c.ts AS c_ts, c.value AS c_value
    FROM (SELECT *, unnest([(ts - 500) // 1000, (ts + 500) // 1000]) AS bucket FROM ({_JOIN})) ab
    JOIN c ON ab.sensor = c.sensor AND ab.bucket = c.ts // 1000
    WHERE greatest(a_ts, b_ts, c.ts) - least(a_ts, b_ts, c.ts) <= 500"""


def _windows(rows: str, value: str) -> str:
    """Aggregates each 10 s pane once, then merges the six panes of each window."""
    return f"""
    SELECT sensor, (pane - back) * 10000 AS window_start, window_start + 60000 AS window_end,
           sum(n)::BIGINT AS count, sum(total) / sum(n) AS value_mean,
           min(low) AS value_min, max(high) AS value_max
    FROM (SELECT sensor, ts // 10000 AS pane, count(*) AS n,
                 sum({value}) AS total, min({value}) AS low, max({value}) AS high
          FROM {rows} GROUP BY ALL), range(6) AS steps(back)
    GROUP BY sensor, window_start"""


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("join", "Two-way join", ("a", "b"), _join_columns("ab"), _JOIN),
        Workload("join3", "Three-way join", ("a", "b", "c"), _join_columns("abc"), _THREE_WAY_JOIN),
        Workload(
            "window",
            "60 s windows every 10 s",
            ("a",),
            WINDOW_COLUMNS,
            _windows("a", "value"),
            open_seconds=50,
        ),
        Workload(
            "join-window",
            "Join feeding a window",
            ("a", "b"),
            WINDOW_COLUMNS,
            _windows(f"({_JOIN})", "a_value"),
            open_seconds=50,
        ),
    )
}
