"""What a run has done so far, for its log, its progress display and its summary."""

import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from streamjoin.windows.durations import SECOND, spell

log = logging.getLogger("streamjoin")

_SECONDS_BETWEEN_WARNINGS = 30


@dataclass
class Counts:
    rows_in: Counter[str] = field(default_factory=Counter)
    rows_out: Counter[str] = field(default_factory=Counter)
    # By reason, and tombstones by input.
    rejects: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Counts") -> None:
        for name, counter in vars(other).items():
            getattr(self, name).update(counter)

    @staticmethod
    def of(saved: dict[str, Any]) -> "Counts":
        return Counts(**{name: Counter(counter) for name, counter in saved.items()})


class Stats:
    """Counts are of this run, and of what it has committed."""

    def __init__(self, lateness: int) -> None:
        self.counts = Counts()
        self.began = time.monotonic()
        # For each task: its latest `Task.status()`.
        self.tasks: dict[int, dict[str, Any]] = {}
        # Each is given every output's name and rows, once they are committed.
        self.listeners: list[Callable[[str, pl.DataFrame], Awaitable[None]]] = []
        self.commit_seconds = 0.0
        self.rejects_place = ""
        self._lateness, self._late_by = lateness, 0
        self._warned: dict[str, float] = {}

    def warn(self, subject: str, message: str) -> None:
        now = time.monotonic()
        if now - self._warned.get(subject, -_SECONDS_BETWEEN_WARNINGS) >= _SECONDS_BETWEEN_WARNINGS:
            self._warned[subject] = now
            log.warning("%s", message)

    def rejected(self, rows: pl.DataFrame, late_by: int) -> None:
        reason, operator, source = rows.select("reason", "operator", "source").row(0)
        self._late_by = max(self._late_by, late_by if reason == "late" else 0)
        # The particulars may be the user's text, which must not break the log's lines.
        shown = reason if reason.isprintable() else repr(reason)
        advice = f"; {self._advice()}" if reason == "late" else ""
        self.warn(
            reason.partition(":")[0],
            f"Rejecting rows of {source or operator} to {self.rejects_place}: {shown}{advice}",
        )

    def _advice(self) -> str:
        enough = -(-(self._lateness + self._late_by) // SECOND) * SECOND
        return f"--lateness {spell(enough)} would have kept the late rows"

    def summary(self) -> str:
        counts, seconds = self.counts, time.monotonic() - self.began
        parts = [f"{counts.rows_in.total():,} rows in", f"{counts.rows_out.total():,} out"]
        if counts.skipped.total():
            parts.append(f"{counts.skipped.total():,} tombstones skipped")
        rejected = f"{counts.rejects.total():,} rejected"
        if counts.rejects.total():
            reasons = ", ".join(f"{n:,} {reason}" for reason, n in counts.rejects.most_common(5))
            rejected += f" ({reasons}) to {self.rejects_place}"
        advice = f"; {self._advice()}" if counts.rejects["late"] else ""
        return f"{', '.join(parts)}, {rejected}, in {seconds:.1f} s{advice}"
