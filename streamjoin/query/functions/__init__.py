"""SQL's functions of one row, as Polars expressions that give Flink's results."""
