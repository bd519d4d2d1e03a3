"""streamjoin's features against each other. Each module's `run` gives (what, measured, target)."""

Rows = list[tuple[str, str, str]]
