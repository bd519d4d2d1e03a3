"""Operators: they take batches and watermarks, return batches, do no I/O and read no clock."""
