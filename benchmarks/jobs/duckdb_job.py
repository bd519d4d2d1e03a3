"""DuckDB, as a batch: `duckdb_job.py QUERY OUTPUT`."""

import sys

import duckdb

query, output = sys.argv[1:]
duckdb.execute("SET threads = 2; SET preserve_insertion_order = false")
duckdb.execute(f"COPY ({query}) TO '{output}' (FORMAT json)")
