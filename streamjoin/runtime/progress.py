"""How far each partition has got, and from that, the job's watermark.

- A partition's watermark is its event time so far less the lateness. The job's is the lowest.
  Where sources differ in lateness, the job's is by the longest. Each also has its own, by the
  same rules on its partitions, which is at least the job's plus what it waits less.
- A partition that fetches have shown silent for `idle` stops holding the others back. Messages
  that are rejected break no silence, nor do rows behind both the partition and the watermark.
- A run that only catches up waits out no silence. It passes over a partition that has never had
  a row, or that has had none since an earlier run read it, at least `idle` ago.
- Once all are idle, the watermark moves on by the silence, as far as results are pending.
- Silence of the whole job says nothing of any one partition. So when rows come again, every
  partition has `idle` to deliver its own before it is passed over.
- Idleness is only as good as the fetch that showed it. If that is old, because of an outage or
  because its task is down, the partition holds the others back again.
- A partition that has delivered many rows beyond the job's watermark waits.
"""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from streamjoin.connectors.base import NO_STOP, Fetch
from streamjoin.data.batch import OFFSET_BITS
from streamjoin.runtime.devices import Devices, Sightings
from streamjoin.windows.durations import END, SECOND, START

_IDLENESS_LASTS = 10 * SECOND
_ROWS_AHEAD = 200_000
_LEAST_ROWS_AHEAD = 2_000


class Handover(NamedTuple):
    """In a backfill: the files' last time, and where a partition ended when the job began."""

    time: int
    end: int
    # For the files' own partition: what they were.
    files: str = ""


@dataclass
class Partition:
    position: int
    stop: int = NO_STOP
    time: int = START
    # The leader epoch of the message before `position`, which shows if its log is cut back.
    epoch: int = -1
    # Where the reader is, which is ahead of `position` by what waits to be computed.
    cursor: int = 0
    end: int = 0
    silence: int = 0
    # The clock at its last fetch; and the same, if that showed it to have no more rows.
    looked_at: int = START
    seen_at: int | None = None
    # (watermark, rows) of what it has delivered beyond the job's watermark.
    ahead: deque[tuple[int, int]] = field(default_factory=deque)
    rows_ahead: int = 0
    devices: Devices = field(default_factory=Devices)
    # The clock when it last broke its silence.
    spoke_at: int | None = None
    handover: Handover | None = None

    def __post_init__(self) -> None:
        self.cursor = self.end = self.position

    @property
    def finished(self) -> bool:
        return self.position >= self.stop

    def is_passed_over(self, since: int) -> bool:
        silent = self.spoke_at is not None and self.spoke_at <= since
        return self.finished and (silent or self.time == START)

    def stored(self) -> list[Any]:
        extras = {"epoch": self.epoch, "devices": self.devices, "spoke at": self.spoke_at}
        return [
            self.position,
            self.time,
            extras | ({"handover": self.handover} if self.handover else {}),
        ]

    @staticmethod
    def of(stored: Sequence[Any]) -> "Partition":
        extras = stored[2] if stored[2:] else {}
        partition = Partition(stored[0], time=stored[1], epoch=extras.get("epoch", -1))
        partition.devices = Devices(*extras.get("devices", ()))
        partition.spoke_at = extras.get("spoke at")
        partition.handover = Handover(*extras["handover"]) if "handover" in extras else None
        return partition


class Partitions:
    """Those of one input that a task reads. `lateness` is None if they have no time."""

    def __init__(self, lateness: int | None) -> None:
        self.lateness = lateness
        self.partitions: dict[int, Partition] = {}

    def watermark(self, partition: Partition) -> int:
        return max(partition.time - (self.lateness or 0), START)

    def lowest(self) -> int:
        return min(map(self.watermark, self.partitions.values()), default=END)

    @property
    def finished(self) -> bool:
        return all(partition.finished for partition in self.partitions.values())

    def reach(self, partition: Partition, time: int, rows: int) -> None:
        """It has delivered so many more rows, and got to that time."""
        partition.time = max(partition.time, time)
        if self.lateness is not None and rows:
            partition.ahead.append((self.watermark(partition), rows))
            partition.rows_ahead += rows

    def follow(self, fetch: Fetch, seen: Sightings, idle: int, watermark: int) -> set[int]:
        """Move the times of a log's partitions on. Returns those that broke their silence."""
        numbers, spoke = seen.positions >> OFFSET_BITS, set()
        starts = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]
        spans = {int(numbers[a]): slice(a, b) for a, b in pairwise(starts) if a < b}
        for number, mark in fetch.marks.items():
            partition, agreed, count = self.partitions[number], START, 0
            lateness, behind = self.lateness or 0, min(watermark, partition.time + 1)
            if number in spans:
                rows = Sightings(*(column[spans[number]] for column in seen))
                if rows.times.max() >= behind:
                    spoke.add(number)
                count = len(rows.times)
                partition.devices, agreed = partition.devices.after(
                    rows, fetch.at, idle, lateness, behind, at_end=mark.next >= mark.end
                )
            if count or mark.next >= mark.end:
                agreed = max(agreed, partition.devices.unopposed(fetch.at, idle, lateness))
            self.reach(partition, agreed, count)
        return spoke

    def update(self, fetch: Fetch, spoke: Collection[int] = ()) -> None:
        for number, mark in fetch.marks.items():
            partition = self.partitions[number]
            partition.position, partition.end = mark.next, mark.end
            partition.epoch = fetch.epochs.get(number, partition.epoch)
            # Behind a backlog or an open transaction there may be rows, so the count stands still.
            seen_at = partition.seen_at
            partition.seen_at = fetch.at if mark.next >= mark.end else None
            if number in spoke:
                partition.silence, partition.spoke_at = 0, fetch.at
            elif fetch.in_touch_since > partition.looked_at:
                partition.silence = 0
            elif seen_at is not None and partition.seen_at is not None:
                partition.silence += max(fetch.at - seen_at, 0)
            partition.looked_at = fetch.at

    def wanted(self, pace: int, sharing: int) -> dict[int, tuple[int, int]]:
        """What to fetch, when the job has got to `pace` and has `sharing` partitions in all."""
        wanted = {}
        for number, partition in self.partitions.items():
            while partition.ahead and partition.ahead[0][0] <= pace:
                partition.rows_ahead -= partition.ahead.popleft()[1]
            if partition.rows_ahead > max(_ROWS_AHEAD // sharing, _LEAST_ROWS_AHEAD):
                partition.seen_at = None
            elif partition.cursor < partition.stop:
                wanted[number] = partition.cursor, partition.stop
        return wanted


@dataclass(frozen=True)
class Summary:
    """What one task knows that the others need. END stands for "none" among the lowest."""

    # The lowest watermark of its partitions: those not idle, all, and those with more to read.
    low: int = START
    floor: int = START
    pace: int = START
    # If all are idle: the highest watermark, and the shortest silence.
    high: int = START
    silence: int = END
    # Whether its input has ended for good.
    ended: bool = False
    pending: int = START
    # The clock when the last of its idle partitions was seen empty.
    at: int = END
    edges: Mapping[str, int] = field(default_factory=dict)
    # For catching up together: where the inputs stop, and how many rounds have passed since.
    goal: Mapping[tuple[str, int], int] = field(default_factory=dict)
    round: int = 0
    # By input: the clock, to the second, when the task last had messages of it.
    heard: Mapping[str, int] = field(default_factory=dict)
    # The same of each source alone, in a job whose sources have their own watermarks.
    sources: Mapping[str, "Summary"] = field(default_factory=dict)
    # Whether its watermark is still short of what any task has pending.
    waits: bool = False
    # The clock when it last ceased to be idle; the same of each task, as it has heard; and its
    # watermark when it last heard of a change there. See `Promise`.
    woke: int = 0
    woken: Sequence[int] = field(default_factory=list)
    reached: int = START

    def stored(self) -> dict[str, Any]:
        goal = {f"{feed}/{n}": at for (feed, n), at in self.goal.items()}
        sources = {name: each.stored() for name, each in self.sources.items()}
        return vars(self) | {"goal": goal, "sources": sources}

    @staticmethod
    def of(stored: dict[str, Any]) -> "Summary":
        parts = ((*name.split("/"), at) for name, at in stored["goal"].items())
        goal: Any = {(feed, int(number)): at for feed, number, at in parts}
        sources: Any = {name: Summary.of(each) for name, each in stored.get("sources", {}).items()}
        return Summary(**stored | {"goal": goal, "sources": sources})


def summarize(
    feeds: Iterable[Partitions],
    idle: int,
    *,
    ending: bool,
    stops_at: int | None = None,
    lateness: int | None = None,
) -> Summary:
    """If `ending`, a partition that has reached its stop will never have another row.

    A run that only catches up gives the clock at which its partitions' stops were their ends.
    `lateness` stands in for the feeds' own.
    """
    low = floor = pace = silence = at = END
    high, ended = START, ending
    for feed in feeds:
        for partition in feed.partitions.values():
            ended &= partition.finished
            if feed.lateness is None or (ending and partition.finished) or partition.time == END:
                continue
            watermark = max(
                partition.time - (feed.lateness if lateness is None else lateness), START
            )
            floor = min(floor, watermark)
            if stops_at is not None and partition.is_passed_over(stops_at - idle):
                continue
            if partition.silence < idle or partition.seen_at is None:
                low = min(low, watermark)
                pace = pace if partition.finished else min(pace, watermark)
            else:
                high, silence = max(high, watermark), min(silence, partition.silence)
                at = min(at, partition.seen_at)
    return Summary(
        low, floor, pace, *((high, silence) if low == END else (START, END)), ended, at=at
    )


class JobClock:
    def __init__(self, idle: int) -> None:
        self._idle = idle
        # While all are idle: what the silence is added to.
        self._silent_from: int | None = None
        self._patient_until = START

    def watermark(self, summaries: Sequence[Summary], current: int, now: int) -> int:
        if all(each.ended for each in summaries):
            return END
        doubtful = (each.floor for each in summaries if each.at < now - _IDLENESS_LASTS)
        return max(current, min([self._trusting(summaries, current, now), *doubtful]))

    def _trusting(self, summaries: Sequence[Summary], current: int, now: int) -> int:
        if (low := min(each.low for each in summaries)) < END:
            if self._silent_from is not None:
                self._silent_from, self._patient_until = None, now + self._idle
            return min(each.floor for each in summaries) if now < self._patient_until else low
        silence = min(each.silence for each in summaries)
        if silence == END:
            # All that is not finished is passed over.
            floor = min(each.floor for each in summaries)
            return floor if floor < END else current
        if self._silent_from is None:
            # After a restart, `current` may already hold the silence so far.
            self._silent_from = max(current - silence, *(each.high for each in summaries))
        allowed = self._silent_from + silence if self._silent_from > START else START
        return min(allowed, max(each.pending for each in summaries))
