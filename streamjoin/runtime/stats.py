"""What a run has done so far, for its log, its progress display and its summary."""

import logging
import shlex
import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import inf
from typing import Any, NamedTuple

import polars as pl

from streamjoin.connectors.outage import Outage
from streamjoin.data.batch import Batch, Rejects
from streamjoin.runtime.delivery_status import DeliveryStatus
from streamjoin.windows.durations import END, SECOND, START, UNITS, spell

log = logging.getLogger("streamjoin")

_SECONDS_BETWEEN_WARNINGS, _SECONDS_BETWEEN_REMINDERS = 30, 3_600
_LONGEST_ATTEMPT_SECONDS = 300
_REASONS_KEPT, REJECTS_A_REASON, _CHARACTERS_KEPT = 50, 3, 300
_MANY_OF_A_WORD, _LONGEST_WORD = 3, 30
COMMIT_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, inf)


def printable(text: str) -> str:
    """Escape control characters, with which a user's text could forge lines in a log."""
    return text if text.isprintable() else repr(text)


def moment(instant: int) -> str:
    if instant in (START, END):
        return "finished" if instant == END else "none yet"
    return datetime.fromtimestamp(instant // SECOND, UTC).isoformat()


def lasting(length: int) -> str:
    """A measured duration as text, rounded to about two digits."""
    units = [unit for unit in ("d", "h", "m", "s") if length >= 0.99 * UNITS[unit]] or ["ms"]
    return f"{round(length / UNITS[units[0]], 1):g}{units[0]}"


@dataclass
class Counts:
    rows_in: Counter[str] = field(default_factory=Counter)
    rows_out: Counter[str] = field(default_factory=Counter)
    # By reason.
    rejects: Counter[str] = field(default_factory=Counter)
    # By input: tombstones and overlap; and overlap alone, which a backfill's files stand for.
    skipped: Counter[str] = field(default_factory=Counter)
    overlap: Counter[str] = field(default_factory=Counter)
    # Late rows that counted, by the step that took them, and retractions by output.
    late: Counter[str] = field(default_factory=Counter)
    retracted: Counter[str] = field(default_factory=Counter)

    @property
    def tombstones(self) -> Counter[str]:
        return self.skipped - self.overlap

    def add(self, other: "Counts") -> None:
        for name, counter in vars(other).items():
            getattr(self, name).update(counter)

    @staticmethod
    def of(saved: dict[str, Any]) -> "Counts":
        return Counts(**{name: Counter(counter) for name, counter in saved.items()})


class Setbacks(NamedTuple):
    first: float
    last: float
    cause: str


class Stats:
    """Counts are of this run, and of what it has committed."""

    def __init__(self, rejects_place: str) -> None:
        self.counts = Counts()
        self.began = time.monotonic()
        # For each task: its latest `Diagnosis.status()`.
        self.tasks: dict[int, dict[str, Any]] = {}
        # Each is given every output's name and rows, once they are committed.
        self.listeners: list[Callable[[str, Batch], Awaitable[None]]] = []
        # Each is given a task's index after its every step, while its operators stand still.
        self.step_listeners: list[Callable[[int], None]] = []
        # How many commits took up to each of `COMMIT_BUCKETS`, and how long they all took.
        self.commits = [0] * len(COMMIT_BUCKETS)
        self.commit_seconds = 0.0
        # For each task that has committed no input since Kafka last turned it back.
        self.setbacks: dict[int, Setbacks] = {}
        # A few for each reason, so that a frequent one hides no other. Committed or not.
        self.latest_rejects: dict[str, deque[dict[str, Any]]] = {}
        self.rejects_place = rejects_place
        # By output and by input: the destinations and the servers that this worker attends to.
        self.deliveries: dict[str, DeliveryStatus] = {}
        self.receivers: dict[str, Outage] = {}
        # The rows that those destinations could not take, by reason. No task's totals have them.
        self.undeliverable: Counter[str] = Counter()
        self._late_by, self._late_for_event = 0, False
        # The commonest words that stood where a number was needed.
        self._words: Counter[str] = Counter()
        self._warned: dict[str, float] = {}
        self._corrected: set[str] = set()
        # The horizon that the job asks for.
        self._horizon = 0

    def warn(self, subject: str, message: str, every: int = _SECONDS_BETWEEN_WARNINGS) -> None:
        now = time.monotonic()
        if now - self._warned.get(subject, -inf) >= every:
            self._warned[subject] = now
            log.warning("%s", message)

    def corrected(self, output: str, advice: Callable[[], str]) -> None:
        if output not in self._corrected:
            self._corrected.add(output)
            log.info("Late rows are correcting %s: %s", printable(output), advice())

    def holds(self, asked: int, held: int, *, by_budget: bool) -> None:
        """Note the horizon that was `asked` for, and warn if the budget holds less."""
        self._horizon = asked
        if by_budget and held < asked:
            self.warn(
                "horizon",
                f"--correct-budget holds {lasting(held)} of history, not the {spell(asked)} of "
                "--correct-for: rows that are later than that are rejected",
                _SECONDS_BETWEEN_REMINDERS,
            )

    def set_back(self, task: int, cause: str) -> None:
        now, before = time.monotonic(), self.setbacks.get(task)
        first = before.first if before and now - before.last < _LONGEST_ATTEMPT_SECONDS else now
        self.setbacks[task] = Setbacks(first, now, cause)

    def committed(self, seconds: float) -> None:
        self.commits[bisect_left(COMMIT_BUCKETS, seconds)] += 1
        self.commit_seconds += seconds

    def stepped(self, task: int) -> None:
        for listener in self.step_listeners:
            listener(task)

    def waits(self) -> list[Outage]:
        """The destinations and the servers of inputs that are down."""
        return [e for e in (*self.deliveries.values(), *self.receivers.values()) if e.trouble]

    def rejected(self, rejects: Rejects, rows: pl.DataFrame) -> None:
        reason, operator, source = (rows.item(0, n) for n in ("reason", "operator", "source"))
        self._late_by = max(self._late_by, rejects.late_by if reason == "late" else 0)
        latest = self.latest_rejects.pop(rejects.reason, deque(maxlen=REJECTS_A_REASON))
        self.latest_rejects[rejects.reason] = latest
        if len(self.latest_rejects) > _REASONS_KEPT:
            del self.latest_rejects[next(iter(self.latest_rejects))]
        for row in rows.tail(REJECTS_A_REASON).iter_rows(named=True):
            raw = (row["raw"] or "")[:_CHARACTERS_KEPT]
            latest.append(row | {"raw": raw, "at": time.time()})
        shown = printable(reason)
        if reason == "late":
            self._late_for_event = operator.partition("-")[0] in ("alert", "presence", "process")
        advice = f"; {self._advice()}" if reason == "late" else ""
        if rejects.words is not None:
            short = rejects.words.filter(rejects.words.str.len_chars() <= _LONGEST_WORD)
            self._words.update(dict(short.alias("word").value_counts(sort=True).head(5).rows()))
            self._words = Counter(dict(self._words.most_common(_REASONS_KEPT)))
            advice = self._missing_advice()
        if reason == "future":
            advice = "; their time is over --max-ahead beyond the clock"
        self.warn(
            reason.partition(":")[0],
            f"Rejecting rows of {source or operator} to {self.rejects_place}: {shown}{advice}",
        )

    def _missing_advice(self) -> str:
        words = [word for word, count in self._words.most_common(3) if count >= _MANY_OF_A_WORD]
        if not words or 2 * sum(self._words[word] for word in words) < self._words.total():
            return ""
        listed = ",".join(f'"{word}"' if "," in word else word for word in words)
        return f"; where a word means no value, give --missing={printable(shlex.quote(listed))}"

    def _advice(self) -> str:
        behind = f"the late rows were up to {lasting(self._late_by)} behind the watermark"
        if self._late_for_event:
            return f"{behind}, and not after their key's last: only a longer --lateness counts them"
        if not self._horizon:
            return f"{behind}, and --correct-for is 0: a longer one would count them"
        if self._late_by > self._horizon:
            return f"{behind}, and --correct-for is {spell(self._horizon)}"
        return (
            f"{behind}, before the oldest history: that goes when --correct-budget is full, and "
            "when the job is edited"
        )

    def summary(self) -> str:
        counts, seconds = self.counts, time.monotonic() - self.began
        parts = [f"{counts.rows_in.total():,} rows in", f"{counts.rows_out.total():,} out"]
        if counts.tombstones:
            parts.append(f"{counts.tombstones.total():,} tombstones skipped")
        if counts.overlap.total():
            parts.append(f"{counts.overlap.total():,} skipped as not after the files")
        if counts.late.total() or counts.retracted.total():
            parts.append(f"{counts.late.total():,} late and counted")
            parts.append(f"{counts.retracted.total():,} retracted")
        rejected = f"{counts.rejects.total():,} rejected"
        if counts.rejects.total():
            reasons = ", ".join(
                f"{n:,} {printable(why)}" for why, n in counts.rejects.most_common(5)
            )
            rejected += f" ({reasons}) to {self.rejects_place}"
        advice = f"; {self._advice()}" if counts.rejects["late"] else ""
        advice += self._missing_advice()
        return f"{', '.join(parts)}, {rejected}, in {seconds:.1f} s{advice}"
