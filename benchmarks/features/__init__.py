"""streamjoin's features against each other. Each module's `run` gives (what, measured)."""

Rows = list[tuple[str, str]]
