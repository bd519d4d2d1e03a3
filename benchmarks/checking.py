"""Compares an engine's output, in any order, with DuckDB's answer."""

import hashlib
import json
import math
from dataclasses import astuple, dataclass
from operator import sub
from pathlib import Path

import duckdb
import polars as pl

from benchmarks.inputs import INPUTS
from benchmarks.timing import RunError
from benchmarks.traffic import BEHIND_EVERY, FIELD, Traffic
from benchmarks.workloads import Workload, read_json
from tools.broker import CACHE

# The sensor of the rows that end each partition of a topic. Its results are not counted.
CLOSING_SENSOR = "end"
_ANSWERS = CACHE / "answers"


@dataclass(frozen=True)
class Fingerprint:
    """Sums over rows, so that retractions can be subtracted."""

    rows: int
    checksum: int
    weighted_means: float

    def __sub__(self, other: "Fingerprint") -> "Fingerprint":
        return Fingerprint(*map(sub, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Case:
    """A workload on so many rows of each input."""

    workload: Workload
    traffic: Traffic
    rows: int
    # Whether the results of devices that are beyond the lateness count.
    with_late: bool = True

    def expected(self) -> Fingerprint:
        tables = {
            name: f"FROM '{keep_readings(self.traffic, self.rows, INPUTS.index(name))}'"
            for name in self.workload.inputs
        }
        query = self._totals(self.workload.sql(tables))
        digest = hashlib.sha256(f"{duckdb.__version__} {query}".encode()).hexdigest()
        path = _ANSWERS / f"{digest[:16]}.json"
        if not path.exists():
            path.write_text(json.dumps(astuple(_fingerprint(query))))
        return Fingerprint(*json.loads(path.read_text()))

    def check(self, output: Path, retractions: Path | None = None) -> None:
        """Raise unless these JSON Lines files (a pattern will do) leave exactly the right rows."""
        wanted, found = self.expected(), self._read(output)
        if retractions:
            found -= self._read(retractions)
        if found.rows != wanted.rows:
            raise RunError(f"wrong output: {found.rows:,} rows, not {wanted.rows:,}")
        if found.checksum != wanted.checksum:
            raise RunError("wrong output: the values differ")
        if not math.isclose(found.weighted_means, wanted.weighted_means, rel_tol=1e-11):
            raise RunError("wrong output: the means differ")

    def _read(self, path: Path) -> Fingerprint:
        columns = self.workload.columns
        iso = self.workload.times if self.traffic is FIELD else []
        rows = read_json(path, {**columns, **dict.fromkeys(iso, "VARCHAR")})
        values = (f"epoch_ms({n}::TIMESTAMP) AS {n}" if n in iso else f'"{n}"' for n in columns)
        try:
            return _fingerprint(self._totals(f"SELECT {', '.join(values)} {rows}"))
        except duckdb.Error as error:
            raise RunError(f"unreadable output\n{error}") from error

    def _totals(self, query: str) -> str:
        # A mean's last digits depend on the order of addition, so it cannot be hashed. It is summed
        # with a weight from its row's hash, which still notices a mean in the wrong row.
        exact = ", ".join(f'"{name}"' for name in self.workload.columns if name != "value_mean")
        mean = "value_mean" if "value_mean" in self.workload.columns else "0"
        counts = f"sensor IS DISTINCT FROM '{CLOSING_SENSOR}'"
        if self.traffic is FIELD and not self.with_late:
            place = f"try_cast(sensor[2:] AS INTEGER) % {BEHIND_EVERY}"
            counts += f" AND {place} IS DISTINCT FROM {BEHIND_EVERY - 1}"
        return f"""
            SELECT count(*), coalesce(sum(digest), 0), coalesce(fsum(mean * (1 + digest % 16)), 0)
            FROM (SELECT hash({exact}) AS digest, {mean} AS mean FROM ({query}) WHERE {counts})"""


def keep_readings(
    traffic: Traffic, rows: int, seed: int, messages: pl.DataFrame | None = None
) -> Path:
    """A file with an input's sensors, times and values, made once. Its `messages` save time."""
    path = _ANSWERS / f"{traffic.name}-{rows}-{seed}.parquet"
    if not path.exists():
        _ANSWERS.mkdir(parents=True, exist_ok=True)
        messages = traffic.messages(rows, seed) if messages is None else messages
        value = pl.col("line").str.extract(r'"value":([^,}]+)').cast(pl.Float64)
        messages.select("sensor", "ts", value=value).write_parquet(path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
    return path


def _fingerprint(query: str) -> Fingerprint:
    with duckdb.connect() as database:
        database.execute("SET enable_progress_bar = false")
        [totals] = database.execute(query).fetchall()
    return Fingerprint(*totals)
