"""Pieces of the DuckDB queries that say what each case must give, and the comparison with those.

The inputs are the tables `a`, `b` and `c`. A row's `i` is its number, and its `place` orders it by
time and then by that number.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import duckdb
import polars as pl

from benchmarks.inputs import START_MS
from benchmarks.timing import RunError
from benchmarks.workloads import read_json

# Of `place`, for each millisecond.
TICK = 1 << 30
IN_ORDER = "(PARTITION BY sensor ORDER BY i)"
USUAL = "count(*) count, avg(value) value_mean, min(value) value_min, max(value) value_max"
PAIR = "greatest(a.ts, b.ts) ts, a.ts a_ts, b.ts b_ts, a.value a_value, b.value b_value"


def check(inputs: Mapping[str, pl.DataFrame], query: str, outputs: Sequence[Path]) -> None:
    """`outputs` are JSON Lines: the results, and perhaps their retractions.

    Floats are compared by a sum that the row's other columns weigh, and those by a sum of hashes.
    """
    with duckdb.connect() as database:
        for name, rows in inputs.items():
            place = (pl.col("ts") - START_MS) * TICK + pl.col("i")
            numbered = rows.with_columns(i=pl.int_range(len(rows))).with_columns(place=place)
            database.register("numbered", numbered.to_arrow())
            database.execute(f"CREATE TABLE {name} AS FROM numbered")
        types = {name: kind for name, kind, *_ in database.sql(f"DESCRIBE {query}").fetchall()}
        exact = ", ".join(f'"{name}"' for name, kind in types.items() if kind != "DOUBLE")
        floats = [f'"{name}"' for name, kind in types.items() if kind == "DOUBLE"]
        sums = [f"fsum((1 + hashed % 997) * coalesce({name}, 12.3))" for name in floats]

        def summary(rows: str) -> list[float]:
            hashed = f"SELECT *, hash({exact}) hashed FROM ({rows})"
            totals = f"SELECT count(*), sum(hashed), {', '.join(sums)} FROM ({hashed})"
            return [total or 0 for total in database.sql(totals).fetchall()[0]]

        wanted, found = summary(query), summary(read_json(outputs[0], types))
        for path in outputs[1:]:
            found = [a - b for a, b in zip(found, summary(read_json(path, types)), strict=True)]
    pairs = zip(found[2:], wanted[2:], strict=True)
    is_close = all(math.isclose(*pair, rel_tol=1e-11, abs_tol=1e-6) for pair in pairs)
    if found[:2] != wanted[:2] or not is_close or not wanted[0]:
        raise RunError(f"the rows, hashes and sums of {floats} are {found}, and DuckDB's {wanted}")


def near(on: str = "a.sensor = b.sensor", *, other: str = "b", **widths: float) -> str:
    """The (i, j) whose columns are within these widths. Buckets spare DuckDB most comparisons."""
    rows, conditions = "a", [on]
    for name, width in widths.items():
        low, high = (f"floor(({name} {s} {width * 1.001}) / {2 * width})::BIGINT" for s in "-+")
        rows = f"(SELECT *, unnest(range({low}, {high} + 1)) {name}_bucket FROM {rows})"
        conditions += [f"{name}_bucket = floor(b.{name} / {2 * width})::BIGINT"]
        conditions += [f"abs(a.{name} - b.{name}) <= {width}"]
    return f"SELECT a.i, b.i j FROM {rows} a JOIN {other} b ON {' AND '.join(conditions)}"


def as_of(*, forward: bool = False) -> str:
    """The (i, j) of each row and the other input's last at or before its time, or first after."""
    on = "a.place - a.i <= b.place" if forward else f"a.place - a.i + {TICK} > b.place"
    return f"SELECT a.i, b.i j FROM a ASOF JOIN b ON a.sensor = b.sensor AND {on}"


def joined(pairs: str, how: str = "INNER", columns: str = f"a.sensor, {PAIR}") -> str:
    return f"SELECT {columns} FROM a {how} JOIN ({pairs}) p ON a.i = p.i {how} JOIN b ON b.i = p.j"


def windows(
    size: int, aggregates: str = USUAL, *, slide: int = 0, rows: str = "a", key: str = "sensor"
) -> str:
    """`size` and `slide` are in seconds."""
    step = (slide or size) * 1_000
    start = f"(ts // {step} - unnest(range({size * 1_000 // step}))) * {step}"
    return f"""SELECT {key}, window_start, window_start + {size * 1_000} window_end, {aggregates}
        FROM (SELECT *, {start} window_start FROM {rows}) GROUP BY {key}, window_start"""


def filled(mean: str) -> str:
    """Windows of 1 s. `p` is the last with rows at or before each, and `n` the first after."""
    return f"""WITH w AS MATERIALIZED (SELECT *, window_start t FROM ({windows(1)})),
        grid AS (SELECT sensor, unnest(range(min(t), max(t) + 1, 1000)) t FROM w GROUP BY sensor)
        SELECT g.sensor, g.t window_start, if(p.t = g.t, p.count, 0) count,
               if(p.t = g.t, p.value_mean, {mean}) value_mean
        FROM grid g ASOF JOIN w p ON g.sensor = p.sensor AND g.t >= p.t
                    ASOF JOIN w n ON g.sensor = n.sensor AND g.t <= n.t"""


def holding(aggregate: str) -> str:
    """Windows of a minute, over each value that is in force in them for `held` milliseconds."""
    return f"""WITH ends AS (
            SELECT *, coalesce(lead(ts) OVER {IN_ORDER}, (ts // 60000 + 1) * 60000) till FROM a),
        parts AS (SELECT *, unnest(range(ts // 60000 * 60000, till, 60000)) window_start FROM ends)
        SELECT sensor, window_start, {aggregate} x FROM (
            SELECT *, least(till, window_start + 60000) - greatest(ts, window_start) held
            FROM parts)
        GROUP BY sensor, window_start"""


def sessions(gap: int) -> str:
    """`gap` is in seconds."""
    by_time = "(PARTITION BY sensor ORDER BY place)"
    return f"""SELECT sensor, min(ts) window_start, max(ts) window_end, {USUAL} FROM (
            SELECT *, count(*) FILTER (gap > {gap * 1_000}) OVER {by_time} number
            FROM (SELECT *, ts - lag(ts) OVER {by_time} gap FROM a))
        GROUP BY sensor, number"""


def by_row(value: str) -> str:
    return f"SELECT sensor, ts, {value} x FROM a WINDOW w AS (PARTITION BY sensor ORDER BY place)"


THREE_WAY_FULL = f"""WITH t AS (
        SELECT ab.i, ab.j, ac.j k FROM ({near(ts=500)}) ab
        JOIN ({near(other="c", ts=500)}) ac USING (i) JOIN b ON b.i = ab.j JOIN c ON c.i = ac.j
        WHERE abs(b.ts - c.ts) <= 500)
    SELECT coalesce(a.sensor, b.sensor, c.sensor) sensor, a.ts a_ts, b.ts b_ts, c.ts c_ts,
           c.value c_value
    FROM t FULL JOIN a ON a.i = t.i FULL JOIN b ON b.i = t.j FULL JOIN c ON c.i = t.k"""

LAST_TWO = """WITH counted AS MATERIALIZED (
        SELECT *, count(*) FILTER (side = 0) OVER w n0, count(*) FILTER (side = 1) OVER w n1
        FROM (SELECT sensor, ts, i, 0 side FROM a UNION ALL SELECT sensor, ts, i, 1 FROM b)
        WINDOW w AS (PARTITION BY sensor ORDER BY ts, side, i))
    SELECT if(x.side = 0, x.i, y.i) i, if(x.side = 0, y.i, x.i) j
    FROM (SELECT *, if(side = 0, n1, n0) - unnest([0, 1]) wanted FROM counted) x JOIN counted y
    ON x.sensor = y.sensor AND y.side = 1 - x.side AND wanted = if(y.side = 0, y.n0, y.n1)"""

NEAREST = f"""SELECT p.i, arg_min(p.j, 2 * abs(a.ts - b.ts) + later) j FROM (
        SELECT *, 0 later FROM ({as_of()}) UNION ALL SELECT *, 1 FROM ({as_of(forward=True)})) p
    JOIN a ON a.i = p.i JOIN b ON b.i = p.j WHERE abs(a.ts - b.ts) <= 2000 GROUP BY p.i"""

# Before a key's first version, that one.
VERSIONS = f"""SELECT a.i, coalesce(p.j, earliest) j FROM a LEFT JOIN ({as_of()}) p USING (i)
    JOIN (SELECT sensor, arg_min(i, place - 2 * i) earliest FROM b GROUP BY 1) USING (sensor)"""

# Of 30 rows every 10. The last is cut short.
TUPLE_WINDOWS = f"""SELECT sensor, min(ts) window_start, max(ts) window_end, {USUAL} FROM (
        SELECT *, (number + 9) // 10 + unnest(range(3)) nth FROM (
            SELECT *, row_number() OVER {IN_ORDER} number, count(*) OVER (PARTITION BY sensor) total
            FROM a))
    WHERE nth <= (total + 9) // 10 GROUP BY sensor, nth"""

# A value over 25 for 2 s.
ALERTS = f"""WITH turns AS (
        SELECT sensor, ts, i, value > 25 high FROM a
        QUALIFY high != lag(high, 1, false) OVER {IN_ORDER}),
    spells AS (SELECT *, lead(ts) OVER (PARTITION BY sensor ORDER BY ts, i) till FROM turns),
    raised AS (FROM spells WHERE high AND ts + 2000 < coalesce(till, (SELECT max(ts) + 1 FROM a)))
    SELECT sensor, ts + 2000 ts, 'raised' state FROM raised
    UNION ALL SELECT sensor, till, 'cleared' FROM raised WHERE till IS NOT NULL"""

# With a timeout of 3 s.
PRESENCE = f"""SELECT sensor, ts, 'online' state FROM a
    QUALIFY coalesce(ts - lag(ts) OVER {IN_ORDER} > 3000, true)
    UNION ALL SELECT sensor, ts + 3000, 'offline' FROM a
    QUALIFY ts + 3000 < coalesce(lead(ts) OVER {IN_ORDER}, max(ts) OVER () + 1)"""
