"""Compares an engine's output, in any order, with DuckDB's answer."""

import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import duckdb

from benchmarks.inputs import input_folder
from benchmarks.timing import RunError
from benchmarks.workloads import WORKLOADS, Workload, read_json

# The sensor of the rows that end each partition of a topic. Its results are not counted.
CLOSING_SENSOR = "end"


@dataclass(frozen=True)
class Fingerprint:
    rows: int
    checksum: int
    weighted_means: float


@cache
def expected(workload_name: str, rows: int) -> Fingerprint:
    workload = WORKLOADS[workload_name]
    return _fingerprint(workload, workload.sql(input_folder(rows)))


def check(workload: Workload, rows: int, output: Path) -> None:
    """Raise unless the JSON Lines files in the folder `output` hold exactly the right rows."""
    wanted = expected(workload.name, rows)
    try:
        found = _fingerprint(workload, read_json(output / "*", workload.columns))
    except duckdb.Error as error:
        raise RunError(f"unreadable output\n{error}") from error
    if found.rows != wanted.rows:
        raise RunError(f"wrong output: {found.rows:,} rows, not {wanted.rows:,}")
    if found.checksum != wanted.checksum:
        raise RunError("wrong output: the values differ")
    if not math.isclose(found.weighted_means, wanted.weighted_means, rel_tol=1e-11):
        raise RunError("wrong output: the means differ")


def _fingerprint(workload: Workload, query: str) -> Fingerprint:
    # A mean's last digits depend on the order of addition, so it cannot be hashed. It is summed
    # with a weight from its row's hash, which still notices a mean in the wrong row.
    exact = ", ".join(f'"{name}"' for name in workload.columns if name != "value_mean")
    mean = "value_mean" if "value_mean" in workload.columns else "0"
    with duckdb.connect() as database:
        database.execute("SET enable_progress_bar = false")
        [totals] = database.execute(f"""
            SELECT count(*), coalesce(sum(digest), 0), coalesce(fsum(mean * (1 + digest % 16)), 0)
            FROM (SELECT hash({exact}) AS digest, {mean} AS mean FROM ({query})
                  WHERE sensor IS DISTINCT FROM '{CLOSING_SENSOR}')""").fetchall()
    return Fingerprint(*totals)
