"""A task at work: an agent that reads each input, one that computes, and one that commits.

They are joined by short queues, so a slow one makes those before it wait. Decoding, computing and
encoding run on threads and mostly without the GIL, so they overlap and heartbeats never starve.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

from streamjoin.runtime.binding import Until
from streamjoin.runtime.checkpointer import Checkpointer
from streamjoin.runtime.committer import Boundary, Committer
from streamjoin.runtime.decoder import Arrival
from streamjoin.runtime.diagnosis import Diagnosis
from streamjoin.runtime.exchange import Received
from streamjoin.runtime.feeds import AnyFeed
from streamjoin.runtime.graph import Emitted, Rejected, Watermarks
from streamjoin.runtime.progress import Summary
from streamjoin.runtime.retractions import Lookout
from streamjoin.runtime.stats import Counts
from streamjoin.runtime.step_size import StepSize
from streamjoin.runtime.task import Step, Task
from streamjoin.state.store import unloaded_segment

_FETCHES_IN_HAND = 2
_ROWS_AT_ONCE = 20_000
# How long a fetch waits for rows; and how long while other partitions may soon be wanted again.
_PATIENT_SECONDS, _HASTY_SECONDS = 0.5, 0.02
# A snapshot is taken when repeating the steps since the last would take this long...
_LONGEST_REPLAY_SECONDS = 3.0
_SECONDS_TO_FETCH_A_STEP = 0.002
# ...though never so often as to take more than this share of the time, and always this soon,
# or when there are many new segments.
_SNAPSHOT_SHARE = 0.05
_LONGEST_UNSAVED_SECONDS = 240.0
# Much of what a correction costs is the same for one late row as for thousands. So in a backlog,
# it and the watermark wait for more steps, up to this many rows or this long.
_MOST_ROWS_POSTPONED, _LONGEST_POSTPONED_SECONDS = 500_000, 0.7


@dataclass
class _Postponed:
    """The steps that have left their corrections, and the watermark, to a later one."""

    rows: int = 0
    since: float = field(default_factory=time.monotonic)

    def may_grow(self) -> bool:
        waited = time.monotonic() - self.since
        return self.rows < _MOST_ROWS_POSTPONED and waited < _LONGEST_POSTPONED_SECONDS


def pull(emitted: Iterator[Emitted]) -> tuple[list[Emitted], bool]:
    """Run a step until it has made enough to hand over. Also returns whether it has ended."""
    made, rows = [], 0
    for each in emitted:
        made.append(each)
        rows += len(each.rejects if isinstance(each, Rejected) else each.batch)
        if rows >= _ROWS_AT_ONCE:
            return made, False
    return made, True


class Agents:
    def __init__(
        self, task: Task, committer: Committer, size: StepSize, reopen: Callable[[], None]
    ) -> None:
        """`reopen` has the worker open the job again, once an input gains retractions."""
        self.task, self.committer, self._size, self._reopen = task, committer, size, reopen
        # They are decoded at once, so their number is how many cores decoding can fill.
        in_hand = max(_FETCHES_IN_HAND, task.sharding.shards)
        self._queues: dict[AnyFeed, asyncio.Queue[asyncio.Future[Arrival | Received]]] = {
            feed: asyncio.Queue(in_hand) for feed in task.feeds.values()
        }
        self._fetched, self._stepped = asyncio.Event(), asyncio.Event()
        self.stopping = self.stepping = False
        self._diagnosis = Diagnosis(task)
        self._last_watermarks: list[Watermarks] = []
        self._replay_seconds = 0.0
        self._unsaved_since: float | None = None
        self._turn = 0
        # The feeds whose last fetch did not reach their end.
        self._behind: set[AnyFeed] = set()
        self._postponed: _Postponed | None = None
        self.latest: Boundary | None = None

    def stop(self) -> None:
        """End after the present step, with a snapshot."""
        self.stopping = True
        self._fetched.set()

    async def run(self, *, snapshot_first: bool = False) -> None:
        try:
            async with asyncio.TaskGroup() as agents:
                readers = [agents.create_task(self._read(feed)) for feed in self._queues]
                agents.create_task(self.committer.run())
                await self._compute(snapshot_first)
                for reader in readers:
                    reader.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__

    async def _read(self, feed: AnyFeed) -> None:
        partitions, reader = feed.partitions, await feed.reader()
        lookout = Lookout(self.task.context, self.task.plan, feed)
        try:
            while True:
                wanted = self.task.wanted(feed)
                # A task with no partition of a growing input still looks out for new ones.
                if not wanted and (partitions or not feed.grows):
                    await self._stepped.wait()
                    continue
                unread = sum(each.cursor < each.stop for each in partitions.values())
                wanted = self._size.limited(feed.name, wanted)
                fetch = await reader.fetch(
                    wanted, _HASTY_SECONDS if len(wanted) < unread else _PATIENT_SECONDS
                )
                if await lookout.sees_any(fetch):
                    self._reopen()
                    return
                for number, mark in fetch.marks.items():
                    partitions[number].cursor = mark.next
                decoding = asyncio.get_running_loop().run_in_executor(None, feed.decode, fetch)
                await self._queues[feed].put(decoding)
                self._fetched.set()
                if any(mark.next < mark.end for mark in fetch.marks.values()):
                    self._behind.add(feed)
                else:
                    self._behind.discard(feed)
                    # Results wait for the commit anyway, and a step for each message would keep
                    # a core busy on a trickle.
                    await asyncio.sleep(self.task.context.options.commit_seconds / 3)
                    # Nor is it worth queueing small fetches that one larger could stand for.
                    await self._queues[feed].join()
        finally:
            await reader.close()

    def _next_feed(self) -> AnyFeed | None:
        """Tables first. Of bounded feeds only the one furthest behind, so that results repeat."""
        feeds: list[AnyFeed] = [feed for feed in self.task.inputs if feed.loading]
        if not feeds:
            bounded = [feed for feed in self._queues if not (feed.unbounded or feed.finished)]
            in_turn: list[AnyFeed] = [feed for feed in self.task.in_turn if feed in bounded]
            feeds = (in_turn or sorted(bounded, key=lambda feed: feed.lowest()))[:1]
            feeds += [feed for feed in self._queues if feed.unbounded]
        self._turn += 1
        ready = [feed for feed in feeds if not self._queues[feed].empty()]
        return ready[self._turn % len(ready)] if ready else None

    async def _compute(self, snapshot: bool) -> None:
        task = self.task
        await self._step(Step(), snapshot=snapshot)
        while not (self.stopping or task.done):
            self._fetched.clear()
            if feed := self._next_feed():
                decoding = self._queues[feed].get_nowait()
                self._queues[feed].task_done()
                await self._take(feed, await decoding)
            elif self._postponed:
                try:
                    await asyncio.wait_for(self._fetched.wait(), _LONGEST_POSTPONED_SECONDS / 4)
                except TimeoutError:
                    await self._step(Step())
            elif not self._behind and (segment := unloaded_segment(task.graph.stores.values())):
                # Load history while idle, so that a late row will not have to wait for it.
                await asyncio.to_thread(segment.load)
            else:
                await self._fetched.wait()
        if task.done:
            task.conclude()
        await self._step(Step(), snapshot=True, last=True)

    async def _take(self, feed: AnyFeed, arrival: Arrival | Received) -> None:
        task, counts, began = self.task, Counts(), time.monotonic()
        step = task.admit(feed, arrival)
        own = next((each for each in task.inputs if each is feed), None)
        if own and own.reports and isinstance(arrival, Arrival):
            name = own.source.origin.source
            counts.rows_in[name], counts.overlap[name] = arrival.rows, arrival.overlap
            counts.skipped[name] = arrival.skipped + arrival.overlap
        # A table from a file may have changed by the time of a recovery, so its steps are not
        # recorded: its rows go in a snapshot.
        recorded = not (own and own.reloaded)
        taken = task.take(step, feed, arrival)
        # From the end of a bounded input on, recovery need not read it.
        snapshot = not feed.unbounded and feed.finished
        marks = arrival.fetch.marks.items()
        more = any(mark.next < min(mark.end, feed.partitions[n].stop) for n, mark in marks)
        more &= feed.unbounded
        await self._step(step, taken, counts, recorded=recorded, snapshot=snapshot, more=more)
        self._size.took(feed.name, len(arrival.fetch.positions), time.monotonic() - began)
        self._warn_of_columns()

    async def _step(
        self,
        step: Step,
        taken: Iterable[Emitted] = (),
        counts: Counts | None = None,
        *,
        recorded: bool = True,
        snapshot: bool = False,
        last: bool = False,
        more: bool = False,
    ) -> None:
        """`more` says that its feed has a backlog."""
        task, began = self.task, time.monotonic()
        self.stepping, may_correct = True, self._postponed is not None
        advanced = self._advance(step, task.coordinator.look(), task.context.clusters.now(), more)
        emitted = task.counting(step, chain(taken, advanced))
        ended = False
        while not ended:
            made, ended = await asyncio.to_thread(pull, emitted)
            for each in made:
                await self.committer.put(each)
        self._stepped.set()
        self._stepped = asyncio.Event()

        watermarks = step.watermarks[-1:] or self._last_watermarks
        moved = bool(step.ranges) or any(step.rows.values()) or watermarks != self._last_watermarks
        self._last_watermarks = watermarks
        # Corrections change the state even if they change no result, so recovery must repeat them.
        moved = (moved or may_correct) and recorded
        if moved:
            self._replay_seconds += time.monotonic() - began + _SECONDS_TO_FETCH_A_STEP
            self._unsaved_since = self._unsaved_since or began
        counts = replace(counts or Counts(), late=task.graph.horizon.take_late_rows())
        checkpoint = task.checkpoint() | {"status": self._diagnosis.status()}
        task.context.stats.stepped(task.index)
        summary, ended = task.coordinator.summary, last and task.done
        postponed = self._postponed is not None
        # An open transaction at a topic's end also leaves offsets unread, but brings no rows.
        is_behind = more and step.rows["in"] >= _ROWS_AT_ONCE
        self.latest = Boundary(
            step, counts, checkpoint, summary, moved, last, ended, postponed, is_behind
        )
        checkpointer = self.committer.checkpointer
        if checkpointer and not postponed and (snapshot or self._snapshot_due(checkpointer)):
            storing = await checkpointer.take_snapshot(wait=snapshot)
            self._replay_seconds, self._unsaved_since = 0.0, None
            self.latest = replace(self.latest, snapshot=storing)
        await self.committer.put(self.latest)
        self.stepping = False
        if checkpointer:
            await checkpointer.keep_pace()

    def _advance(self, step: Step, own: Summary, now: int, more: bool) -> Iterator[Emitted]:
        task, postponed = self.task, self._postponed or _Postponed()
        postponed.rows += step.rows["in"]
        corrects = any(each.has_corrections for each in task.graph.horizon.steps.values())
        if more and corrects and postponed.may_grow():
            self._postponed = postponed
            task.coordinator.postpone(own)
        else:
            self._postponed = None
            yield from task.advance(step, own, now)

    def _warn_of_columns(self) -> None:
        task = self.task
        if task.is_new and task.context.binding.until is Until.STOPPED:
            for check in task.graph.column_checks.values():
                if doubt := check.doubt():
                    task.context.stats.warn(doubt[:60], f"So far {doubt}")

    def _snapshot_due(self, checkpointer: Checkpointer) -> bool:
        if self._unsaved_since is None or checkpointer.is_busy:
            return False
        worth_it = max(_LONGEST_REPLAY_SECONDS, checkpointer.snapshot_seconds / _SNAPSHOT_SHARE)
        overdue = time.monotonic() - self._unsaved_since > _LONGEST_UNSAVED_SECONDS
        return overdue or checkpointer.has_much_to_store or self._replay_seconds > worth_it
