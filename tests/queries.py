"""Seeded random queries, each in Flink's dialect and in DuckDB's, and the rows that they read.

Every query has the columns id, k, n and v, and ts if it has event time, so any may read any other.
Floats are quarters, whose sums are exact.
"""

import random
from collections import Counter
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import NamedTuple

import duckdb
import polars as pl

from tests.support import T

TABLES = "abc"
DECLARATIONS = "".join(
    f"""CREATE TABLE {name} (id BIGINT, k STRING, n INT, v DOUBLE, ts TIMESTAMP(3),
        WATERMARK FOR ts AS ts - INTERVAL '1' SECOND);\n"""
    for name in TABLES
)
TYPES = {"id": pl.Int64, "k": pl.String, "n": pl.Int64, "v": pl.Float64, "ts": pl.Int64}


def tables(rng, count=30):
    """Within a table no two times are equal, so that the order of its rows is settled."""
    return {
        name: [
            {
                "id": place,
                "k": rng.choice(["x", "x", "y", "z", "", None]),
                "n": rng.choice([None, *range(-3, 5)]),
                "v": rng.choice([None, *(quarter / 4 for quarter in range(-4, 9))]),
                "ts": T + second * 1_000,
            }
            for place, second in enumerate(sorted(rng.sample(range(2 * count), count)))
        ]
        for name in TABLES
    }


def frames(rows):
    time = pl.col("ts").cast(pl.Datetime("ms"))
    return {name: pl.DataFrame(own, TYPES).with_columns(time) for name, own in rows.items()}


def by_duckdb(query, inputs):
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("SET TimeZone = 'UTC'")
        for name, frame in inputs.items():
            connection.register(name, frame.to_arrow())
        return connection.sql(query).pl()


def comparable(rows):
    """A multiset of rows, whatever the form of their times and the last digits of their floats."""

    def plain(value):
        if isinstance(value, str) and value[:5] in ("2025-", "2026-") and "T" in value:
            value = datetime.fromisoformat(value)
        if isinstance(value, datetime):
            return round(value.replace(tzinfo=value.tzinfo or UTC).timestamp() * 1_000)
        if isinstance(value, date):
            return str(value)
        return round(float(value), 7) if isinstance(value, float | Decimal) else value

    given = rows.to_dicts() if isinstance(rows, pl.DataFrame) else rows
    return Counter(tuple((name, plain(each)) for name, each in row.items()) for row in given)


class Query(NamedTuple):
    ours: str
    duckdb: str
    timed: bool = True
    # Whether no two rows have one time.
    ordered: bool = False


def _seconds(count):
    return f"INTERVAL '{count}' SECOND"


class _Writer:
    def __init__(self, rng):
        self.rng, self.pick = rng, rng.choice

    def query(self, depth, *, timed=False, ordered=False):
        if not depth:
            name = self.pick(TABLES)
            return Query(f"SELECT * FROM {name}", f"SELECT * FROM {name}", True, True)
        steps = [self.project, self.over_rows, self.lag, self.keep_first, self.as_of]
        if not ordered:
            steps += [self.union, self.window, self.window, self.session, self.over_range]
            steps += [self.interval_join, self.interval_join, self.window_join, self.window_top]
            steps += [self.chain]
        if not (timed or ordered):
            steps += [self.group, self.distinct, self.top, self.join] * 3
        return self.pick(steps)(depth - 1, {"timed": timed, "ordered": ordered})

    def _made(self, text, *inputs, duckdb=None, **about):
        """`text` has {0} for its first input."""
        ours = text.format(*(f"({each.ours})" for each in inputs))
        other = (duckdb or text).format(*(f"({each.duckdb})" for each in inputs))
        return Query(ours, other.replace(" / ", " // "), **about)

    def _condition(self, p=""):
        return self.pick(
            [
                f"{p}n > 0",
                f"{p}v BETWEEN 0 AND 1.5",
                f"{p}k IN ('x', 'z') OR {p}n IS NULL",
                f"NOT ({p}n = 2 AND {p}v < 1)",
                f"{p}k NOT LIKE 'y%'",
                f"{p}n NOT IN (1, 3)",
                f"{p}k IS DISTINCT FROM 'x'",
            ]
        )

    def _aggregates(self, over=""):
        where = self.pick(["", f" FILTER (WHERE {self._condition()})"])
        whole = ["COUNT(*)", "COUNT(v)", "SUM(n)", "MIN(n)", "MAX(n)"]
        whole += ["COUNT(DISTINCT n)", "COUNT(DISTINCT k)"] * ("UNBOUNDED" not in over)
        first = self.pick(["SUM(id)", "MAX(id)", "COUNT(*)"])
        last = self.pick(["SUM(v)", "SUM(v)", "MIN(v)", "MAX(v)"])
        return f"{first}{over} AS id", f"{self.pick(whole)}{where}{over} AS n, {last}{over} AS v"

    def project(self, depth, needs):
        rows = self.query(depth, **needs)
        k = self.pick(["k", "UPPER(k)", "COALESCE(k, 'x')", "NULLIF(k, 'y')", "k || 'x'"])
        n = self.pick(["n", "n / 2", "n % 3", "-n + 1", "CASE WHEN v > 0 THEN n ELSE 7 END"])
        v = self.pick(["v", "v * n", "ABS(v)", "COALESCE(v, n)", "CAST(n AS DOUBLE)"])
        where = self.pick(["", f"WHERE {self._condition()}"])
        text = f"SELECT id, {k} AS k, {n} AS n, {v} AS v{', ts' * rows.timed} FROM {{0}} t {where}"
        return self._made(text, rows, timed=rows.timed, ordered=rows.ordered)

    def union(self, depth, needs):
        first, second = self.query(depth, **needs), self.query(depth, **needs)
        columns = "id, k, n, v" + ", ts" * (timed := first.timed and second.timed)
        text = f"SELECT {columns} FROM {{0}} t UNION ALL SELECT {columns} FROM {{1}} u"
        return self._made(text, first, second, timed=timed)

    def _windows(self, rows, kind=None):
        """Rows with their windows."""
        kind, step = kind or self.pick(["TUMBLE", "HOP", "CUMULATE"]), 5
        size = step if kind == "TUMBLE" else 15
        intervals = ", ".join(map(_seconds, dict.fromkeys([step, size])))
        end = f"time_bucket({_seconds(step)}, ts) + (i + 1) * {_seconds(step)}"
        start = f"{end} - {_seconds(size)}"
        start = f"time_bucket({_seconds(size)}, ts)" if kind == "CUMULATE" else start
        other = f"""(SELECT *, window_end - INTERVAL 1 MILLISECOND AS window_time FROM
            (SELECT t.*, {start} AS window_start, {end} AS window_end
             FROM ({rows.duckdb}) t, range({size // step}) r (i))
            WHERE window_end <= window_start + {_seconds(size)})"""
        call = f"TABLE({kind}(({rows.ours}), DESCRIPTOR(ts), {intervals}))"
        return Query(f"SELECT * FROM {call}", other)

    def window(self, depth, needs):
        rows, (first, rest) = self._windows(self.query(depth, timed=True)), self._aggregates()
        key = self.pick(["k", "k", "k, n", ""])
        where = self.pick(["", "", "WHERE n <> 1", "WHERE ts < window_start + INTERVAL '4' SECOND"])
        text = f"""SELECT {first}, {key[:1] or "MAX(k)"} AS k, {rest}, window_time AS ts
            FROM {{0}} t {where} GROUP BY window_start, window_end, window_time{key and f", {key}"}
            {self.pick(["", "HAVING COUNT(*) > 1"])}"""
        return self._made(text, rows)

    def session(self, depth, needs):
        rows, (first, rest), gap = self.query(depth, timed=True), self._aggregates(), _seconds(4)
        text = f"""SELECT {first}, k, {rest}, SESSION_ROWTIME(ts, {gap}) AS ts
            FROM {{0}} t GROUP BY k, SESSION(ts, {gap})"""
        other = f"""SELECT {first}, k, {rest}, MAX(ts) + {gap} - INTERVAL 1 MILLISECOND AS ts FROM
            (SELECT *, COUNT(*) FILTER (opens) OVER (PARTITION BY k ORDER BY ts) AS session FROM
             (SELECT *, ts > LAG(ts) OVER (PARTITION BY k ORDER BY ts) + {gap} AS opens FROM {{0}}))
            GROUP BY k, session"""
        return self._made(text, rows, duckdb=other)

    def _over(self, rows, frame):
        over = f" OVER ({self.pick(['PARTITION BY k', ''])} ORDER BY ts {frame} PRECEDING)"
        first, rest = self._aggregates(over)
        return self._made(f"SELECT {first}, k, {rest}, ts FROM {{0}} t", rows, ordered=rows.ordered)

    def over_rows(self, depth, needs):
        frame = f"ROWS {self.pick([0, 2, 'UNBOUNDED'])}"
        return self._over(self.query(depth, ordered=True), frame)

    def over_range(self, depth, needs):
        frame = f"RANGE {self.pick([_seconds(6), 'UNBOUNDED'])}"
        return self._over(self.query(depth, timed=True), frame)

    def lag(self, depth, needs):
        over = "OVER (PARTITION BY k ORDER BY ts)"
        text = f"SELECT id, k, LAG(n, 2, 9) {over} AS n, v - LAG(v) {over} AS v, ts FROM {{0}} t"
        return self._made(text, self.query(depth, ordered=True), ordered=True)

    def _numbered(self, rows, over, most, columns, **about):
        text = (
            f"SELECT {columns} FROM (SELECT *, {over} AS place FROM {{0}} t) u WHERE place {most}"
        )
        # Flink's nulls are the least of values.
        other = text.replace(" ASC", " ASC NULLS FIRST")
        return self._made(text, rows, duckdb=other, **about)

    def keep_first(self, depth, needs):
        over = "ROW_NUMBER() OVER (PARTITION BY k, n ORDER BY ts)"
        rows = self.query(depth, ordered=True)
        return self._numbered(rows, over, "= 1", "id, k, n, v, ts", ordered=True)

    def _ranking(self, key):
        by = f"n {self.pick(['ASC', 'DESC'])}"
        numbering = self.pick(["ROW_NUMBER", "ROW_NUMBER", "RANK", "DENSE_RANK"])
        by += ", v DESC, id ASC, k ASC" * (numbering == "ROW_NUMBER")
        return f"{numbering}() OVER ({key and f'PARTITION BY {key}'} ORDER BY {by})"

    def top(self, depth, needs):
        rows, over = self.query(depth), self._ranking(self.pick(["k", "k", ""]))
        if rows.ordered and self.rng.random() < 0.5:
            over = "ROW_NUMBER() OVER (PARTITION BY k ORDER BY ts DESC)"
        columns = self.pick(["id, k, n, v", "id, k, place AS n, v"])
        return self._numbered(rows, over, self.pick(["= 1", "<= 3", "= 2"]), columns, timed=False)

    def window_top(self, depth, needs):
        rows = self._windows(self.query(depth, timed=True))
        over = self._ranking(self.pick(["k, ", ""]) + "window_start, window_end")
        return self._numbered(rows, over, "< 3", "id, k, place AS n, v, window_time AS ts")

    def group(self, depth, needs):
        key, (first, rest) = self.pick(["k", "k", "k, n % 2", ""]), self._aggregates()
        having = self.pick(["", "HAVING COUNT(*) % 2 = 1"]) if key else "HAVING COUNT(*) > 0"
        text = f"""SELECT {first}, {key[:1] or "MIN(k)"} AS k, {rest}
            FROM {{0}} t {key and f"GROUP BY {key}"} {having}"""
        return self._made(text, self.query(depth), timed=False)

    def distinct(self, depth, needs):
        text = "SELECT DISTINCT id % 2 AS id, k, n / 2 AS n, FLOOR(v) AS v FROM {0} t"
        return self._made(text, self.query(depth), timed=False)

    def _joined(self, left, right, on, time, hows=("", "LEFT", "RIGHT", "FULL"), **about):
        how = self.pick(hows)
        if how == "FULL" and time:
            how = ""
        time = time and f", {self.pick({'LEFT': 'l', 'RIGHT': 'r'}.get(how, 'lr'))}.{time} AS ts"
        key = self.pick(["l.k = r.k", "l.k = r.k", "r.n = l.n", "l.k = r.k AND l.n + 1 = r.n"])
        more = self.pick(["", "", "l.v <= r.v", self._condition("l."), self._condition("r.")])
        on = " AND ".join(filter(None, [key, on, more and f"({more})"]))
        text = f"""SELECT COALESCE(l.id, 0) + COALESCE(r.id, 0) AS id, COALESCE(l.k, r.k) AS k,
            l.n, r.v{time} FROM {{0}} l {how} JOIN {{1}} r ON {on}"""
        return self._made(text, left, right, timed=bool(time), **about)

    def join(self, depth, needs):
        return self._joined(self.query(depth), self.query(depth // 2), "", "")

    def interval_join(self, depth, needs):
        left, right = self.query(depth, timed=True), self.query(depth // 2, timed=True)
        on = self.pick(
            [
                f"r.ts BETWEEN l.ts - {_seconds(5)} AND l.ts + {_seconds(2)}",
                f"l.ts > r.ts + {_seconds(1)} AND l.ts - {_seconds(9)} < r.ts",
            ]
        )
        return self._joined(left, right, on, "ts" * (needs["timed"] or self.rng.random() < 0.5))

    def window_join(self, depth, needs):
        kind = self.pick(["TUMBLE", "HOP", "CUMULATE"])
        left, right = (self._windows(self.query(d, timed=True), kind) for d in (depth, 0))
        on = "l.window_start = r.window_start AND l.window_end = r.window_end"
        return self._joined(left, right, on, "window_time" * needs["timed"])

    def as_of(self, depth, needs):
        left, right = self.query(depth, **needs | {"timed": True}), self.query(0)
        how, compare = self.pick(["", "LEFT"]), self.pick([">=", ">"])
        text = "SELECT l.id, l.k, r.n, r.v, l.ts FROM {0} l "
        other = f"{text} ASOF {how} JOIN {{1}} r ON l.k = r.k AND l.ts {compare} r.ts"
        temporal = (
            f"{text} {how} JOIN {right.ours[-1]} FOR SYSTEM_TIME AS OF l.ts AS r ON l.k = r.k"
        )
        text = temporal if compare == ">=" and self.rng.random() < 0.5 else other
        return self._made(text, left, right, duckdb=other, ordered=left.ordered)

    def chain(self, depth, needs):
        def near(first, second):
            reach = _seconds(4)
            return f" AND {first}.ts BETWEEN {second}.ts - {reach} AND {second}.ts + {reach}"

        timed = needs["timed"] or self.rng.random() < 0.6
        how = self.pick(["", "", "LEFT"])
        second, third = (near("b", "l"), near("c", "l") + self.pick(["", near("c", "b")]))
        text = f"""SELECT l.id, l.k, b.n, c.v{", l.ts" * timed} FROM {{0}} l
            {how} JOIN b ON l.k = b.k AND b.n > 0{second * timed}
            {how} JOIN c ON c.k = b.k AND c.n < l.n{third * timed}"""
        return self._made(text, self.query(depth, timed=timed), timed=timed)


def random_query(seed):
    rng = random.Random(seed)
    return _Writer(rng).query(rng.choice([1, 1, 2, 2, 3])), tables(rng)
