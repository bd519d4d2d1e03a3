"""Operators that take each key's rows in order of time: signals, alerts, presence and `process`."""
