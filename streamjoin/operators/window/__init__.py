"""Operators that cut a stream into windows."""
