"""One task of a job: its operators, its partitions, and the steps that move both on.

A step is one fetch and the watermarks that followed it. Given the same steps, a task reaches the
same state and makes the same rows, which is all that recovery needs.
"""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace

from streamjoin.connectors.base import NO_STOP, Fetch, Reader
from streamjoin.connectors.locations import Topic
from streamjoin.errors import RunError, WrongGuessError
from streamjoin.runtime import exchange
from streamjoin.runtime.context import Context
from streamjoin.runtime.decoder import Arrival
from streamjoin.runtime.diagnosis import Diagnosis, holder
from streamjoin.runtime.exchange import Received
from streamjoin.runtime.graph import Emitted, Rejected, Result, lowest
from streamjoin.runtime.journal import Json
from streamjoin.runtime.progress import Feed, JobClock, Summary, summarize
from streamjoin.runtime.stats import Counts
from streamjoin.windows.durations import END, SECOND, START, nanoseconds

EXCHANGE = "exchange"
# How often a task tells the others that its idle partitions still are, while that matters.
_HEARTBEAT = 2 * SECOND


@dataclass
class Step:
    feed: str = ""
    # For each partition, the offsets [start, next).
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    at: int = 0
    # Each has the job's watermark under "", and those of the edges under their names.
    watermarks: list[dict[str, int]] = field(default_factory=list)
    # The rows that came in, that went into state, and that left: as results, for other tasks,
    # or as rejects.
    rows: Counter[str] = field(default_factory=Counter)


class Task:
    def __init__(self, context: Context, index: int, count: int) -> None:
        self.context, self.index, self.count = context, index, count
        self.graph = context.graph(count)
        job = context.job
        self._idle, lateness = nanoseconds(job.idle, "idle"), nanoseconds(job.lateness, "lateness")
        self.feeds = {
            name: Feed(
                None if not decoder.source.time else lateness if decoder.origin.is_topic else 0
            )
            for name, decoder in context.decoders.items()
        }
        self.tables = [
            name for name, decoder in context.decoders.items() if decoder.source.is_table
        ]
        self._streams = [feed for name, feed in self.feeds.items() if name not in self.tables]
        if count > 1:
            self.feeds[EXCHANGE] = Feed(None)
        # How many steps in a row may each wait for word from the other tasks.
        self._depth = len(self.graph.stateful) if count > 1 else 0
        self._clock = JobClock(self._idle)
        # The latest summary from each task, through the exchange, and the latest of our own.
        self.peers: dict[int, Summary] = {}
        self.summary = Summary()
        self._goal = {
            f"{name}/{partition}": extent.stable_end
            for name, extents in context.extents.items()
            for partition, extent in extents.items()
            if context.options.catch_up and name not in self.tables and context.topic(name)
        }
        self.totals = Counts()
        self.is_new = True
        # When its latest checkpoint was made.
        self.saved_at = 0.0
        self._diagnosis = Diagnosis(self)
        self._sizes: dict[str, int] = {}

    def owns(self, feed: str, partition: int) -> bool:
        if feed == EXCHANGE:
            return partition == self.index
        turn = list(self.feeds).index(feed)
        return feed in self.tables or (partition + turn) % self.count == self.index

    def place(self, feed: str, partition: int, position: int, time: int = START) -> None:
        if self.owns(feed, partition):
            stop = NO_STOP if feed == EXCHANGE else self.context.stop_of(feed, partition)
            ended = self.summary.ended and feed != EXCHANGE and feed not in self.tables
            self.feeds[feed].add(partition, position, position if ended else stop, time)

    def topic(self, feed: str) -> Topic | None:
        if feed == EXCHANGE and self.context.binding.home:
            return Topic(self.context.binding.home, exchange.exchange_topic(self.context.job.name))
        return self.context.topic(feed)

    async def reader(self, feed: str) -> Reader:
        if feed == EXCHANGE:
            return await self.context.home.reader(
                exchange.exchange_topic(self.context.job.name), keys=True
            )
        return await self.context.reader(feed)

    def decode(self, feed: str, fetch: Fetch) -> Arrival | Received:
        return (
            exchange.unpack(fetch)
            if feed == EXCHANGE
            else self.context.decoders[feed].decode(fetch)
        )

    def wanted(self, feed: str) -> dict[int, tuple[int, int]]:
        pace = self.graph.watermark
        if self._goal:
            # A partition that has caught up holds the watermark, but must not hold the reading.
            pace = max(pace, min(each.pace for each in self._summaries()))
        sharing = sum(len(each.partitions) for each in self._streams) or 1
        return self.feeds[feed].wanted(pace, sharing)

    def loading(self) -> list[str]:
        """The tables that have not yet reached where they ended when the run began."""
        return [
            table
            for table in self.tables
            for number, extent in self.context.extents[table].items()
            if self.feeds[table].partitions[number].position < extent.stable_end
        ]

    def admit(self, feed: str, arrival: Arrival | Received) -> Step:
        """Move the partitions on. This is the only part of a step that runs on the event loop."""
        fetch = arrival.fetch
        self.feeds[feed].update(fetch, arrival.reached if isinstance(arrival, Arrival) else {})
        if isinstance(arrival, Received):
            self.peers |= arrival.summaries
            self._agree_on_goal()
        elif self.context.decoders[feed].surveyed.is_guess:
            if arrival.earliest < self.graph.watermark:
                raise WrongGuessError
            if fetch.marks[0].next == fetch.marks[0].end:
                self.feeds[feed].partitions[0].stop = fetch.marks[0].end
        elif self.context.binding.live:
            for partition in set(range(fetch.partitions)) - self.feeds[feed].partitions.keys():
                self.place(feed, partition, 0)
        ranges = {str(p): (m.start, m.next) for p, m in fetch.marks.items() if m.next > m.start}
        return Step(feed, ranges, fetch.at)

    def _agree_on_goal(self) -> None:
        """Tasks that began at different moments catch up to the latest of their stops."""
        for summary in self.peers.values() if self._goal else ():
            for name in summary.goal.keys() & self._goal.keys():
                self._goal[name] = max(self._goal[name], summary.goal[name])
                feed, partition = name.split("/")
                if self.owns(feed, int(partition)):
                    self.feeds[feed].partitions[int(partition)].stop = self._goal[name]

    def take(self, step: Step, arrival: Arrival | Received) -> Iterator[Emitted]:
        if isinstance(arrival, Received):
            for edge, batch in arrival.batches:
                step.rows["in"] += len(batch)
                yield from self.graph.feed(*self.graph.edges[edge], batch)
            return
        step.rows["in"] += arrival.rows
        trial = self.context.decoders[step.feed].column_check
        if self.is_new and trial.missing:
            trial.see(arrival.columns, arrival.found, arrival.rows)
        # Every task reads a table, and one report of its bad rows will do.
        for rejects in () if self.index and step.feed in self.tables else arrival.rejects:
            yield Rejected(step.feed, rejects)
        for batch in arrival.batches:
            yield from self.graph.push(self.context.nodes[step.feed], batch)

    def advance(self, step: Step, own: Summary, now: int) -> Iterator[Emitted]:
        """Move the watermark as far as it may go, given what our partitions now are."""
        if self.loading():
            return
        if own.ended:
            self.conclude()
        while True:
            self.summary = self._completed(own)
            summaries, before = self._summaries(), self.graph.watermark
            watermark = max(before, self._clock.watermark(summaries, before, now))
            reached = {"": watermark} | lowest([each.edges for each in summaries])
            if step.watermarks[-1:] == [reached]:
                break
            step.watermarks.append(reached)
            yield from self.graph.advance(watermark, reached)
        if self.context.clusters and watermark < END:
            yield from self.graph.tick(now)
        self._check_size()

    def counting(self, step: Step, emitted: Iterator[Emitted]) -> Iterator[Emitted]:
        before = self.graph.rows_kept
        for each in emitted:
            if isinstance(each, Rejected):
                step.rows["rejected"] += len(each.rejects)
                self.graph.traffic.rejects(each.operator, each.rejects)
            elif not each.batch.early:
                step.rows["out" if isinstance(each, Result) else "sent"] += len(each.batch)
            yield each
        step.rows["kept"] += self.graph.rows_kept - before

    def own_summary(self) -> Summary:
        return summarize(
            self._streams, self._idle, ending=self.context.binding.ending or self.summary.ended
        )

    def _completed(self, own: Summary) -> Summary:
        caught_up = bool(self._goal) and all(feed.finished for feed in self._streams)
        pending = self.graph.pending() if own.low == END and not own.ended else START
        waiting = (
            max([pending, *(each.pending for each in self.peers.values())]) > self.graph.watermark
        )
        busy = waiting or any(each.low < END for each in (own, *self.peers.values()))
        return replace(
            own,
            at=own.at if own.at == END else own.at // _HEARTBEAT * _HEARTBEAT if busy else 0,
            # A silence that nothing waits for would only keep the exchange busy.
            silence=own.silence if waiting or own.silence == END else self._idle,
            pending=pending,
            edges=self.graph.sent_watermarks(),
            goal=dict(self._goal),
            round=min(self._round() + 1, self._depth + 1) if caught_up else 0,
        )

    def _summaries(self) -> list[Summary]:
        if self.count == 1:
            return [self.summary]
        return [self.peers.get(task, Summary()) for task in range(self.count)]

    def _round(self) -> int:
        """After round 1 every input row has been sent, and each further one drains a step."""
        return min(each.round if each.goal == self._goal else 0 for each in self._summaries())

    @property
    def done(self) -> bool:
        return self.graph.ended or (bool(self._goal) and self._round() > self._depth)

    def conclude(self) -> None:
        """Raise if a column that the job needs never came."""
        for decoder in self.context.decoders.values() if self.is_new else ():
            decoder.column_check.conclude()

    def _check_size(self) -> None:
        stateful, limit = self.graph.stateful, self.context.max_state
        self._sizes = {name: operator.size() for name, operator in stateful.items()}
        if sum(self._sizes.values()) <= limit:
            return
        for name, operator in stateful.items():
            operator.tidy(now=True)
            self._sizes[name] = operator.size()
        if sum(self._sizes.values()) > limit:
            name = max(self._sizes, key=self._sizes.__getitem__)
            text = next(node.text for node, named in self.graph.names.items() if named == name)
            raise RunError(
                f"the state of {name} ({text}) has grown to {self._sizes[name] / 1e6:,.1f} MB, "
                f"and --max-state is {limit / 1e6:,.1f} MB: shorten the window or the lateness, "
                "or allow more"
            )

    def checkpoint(self) -> Json:
        """Where the task stands, but for its operators' state."""
        return {
            "partitions": {
                name: {
                    str(number): [each.position, each.time]
                    for number, each in feed.partitions.items()
                }
                for name, feed in self.feeds.items()
            },
            "peers": {str(task): asdict(summary) for task, summary in self.peers.items()},
            "ended": self.summary.ended,
            "status": self.status(),
        }

    def resume(self, checkpoint: Json) -> None:
        self.summary = Summary(ended=checkpoint["ended"])
        self.peers = {int(task): Summary(**each) for task, each in checkpoint["peers"].items()}
        self.saved_at = checkpoint.get("status", {}).get("at", 0.0)
        self.totals = Counts.of(checkpoint.get("totals", {}))
        for name in self.feeds:
            firsts = {
                str(p): [extent.first, START]
                for p, extent in self.context.extents.get(name, {}).items()
            }
            for number, (position, reached) in (
                firsts | checkpoint["partitions"].get(name, {})
            ).items():
                self.place(name, int(number), position, reached)

    def status(self) -> Json:
        partitions = [each for feed in self._streams for each in feed.partitions.values()]
        return {
            "owner": self.context.worker,
            "at": time.time(),
            "watermark": self.graph.watermark,
            "state": dict(self._sizes),
            "why": self._diagnosis.why(),
            "held_by": str(holder(self) or "") or None,
            "lag": sum(max(each.end - each.position, 0) for each in partitions),
            "read": sum(each.position for each in partitions),
        }
