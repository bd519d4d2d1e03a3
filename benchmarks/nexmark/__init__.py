"""Nexmark: the same queries on streamjoin and on Flink, checked against DuckDB."""
