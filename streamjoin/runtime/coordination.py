"""How a task agrees with the others on the job's watermark, and on when they have caught up.

Each task sums its partitions up, and sends that summary to all through the exchange. All of them
work the watermark out from the same summaries. A job of one task is its own only peer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from streamjoin.runtime.binding import Until
from streamjoin.runtime.feeds import AnyFeed, InputFeed
from streamjoin.runtime.graph import OF_SOURCE, Graph, Watermarks, lowest
from streamjoin.runtime.progress import JobClock, Summary, summarize
from streamjoin.runtime.promise import Promise
from streamjoin.windows.durations import END, SECOND, START

# How often a task tells the others that its idle partitions still are, while that matters.
_HEARTBEAT = 2 * SECOND


class Coordinator:
    def __init__(
        self,
        streams: Sequence[InputFeed],
        graph: Graph,
        index: int,
        tasks: int,
        idle: int,
        until: Until,
    ) -> None:
        self._streams, self._graph, self._tasks, self._idle = streams, graph, tasks, idle
        self._ending = until is Until.END
        self._clock = JobClock(idle)
        self._sources = {graph.names[node]: node for node in graph.plan.own_watermarks}
        self._longest = max(map(graph.plan.lateness_of, self._sources.values()), default=None)
        self._clocks = {name: JobClock(idle) for name in self._sources}
        # The latest summary from each task, through the exchange, and the latest of our own.
        self.peers: dict[int, Summary] = {}
        self.summary = Summary()
        self.promise = Promise(index)
        self._due = START
        # Where the run stops, if it only catches up.
        self._goal = {
            (feed.name, number): extent.stable_end
            for feed in streams
            if until is Until.CAUGHT_UP and feed.unbounded
            for number, extent in feed.source.splits.items()
        }
        # How many steps in a row may each wait for word from the other tasks.
        self._depth = len(graph.stateful) if tasks > 1 else 0

    def hear(self, summaries: Mapping[int, Summary]) -> None:
        """Take in other tasks' summaries.

        Under `--catch-up`, all adopt the latest of their stop offsets.
        """
        self.peers |= summaries
        feeds = {feed.name: feed for feed in self._streams}
        for summary in self.peers.values() if self._goal else ():
            for name, number in summary.goal.keys() & self._goal.keys():
                stop = max(self._goal[name, number], summary.goal[name, number])
                self._goal[name, number] = stop
                if feeds[name].owns(number):
                    feeds[name].partitions[number].stop = stop

    def pace(self, feed: AnyFeed) -> int:
        """How far the job has got, for holding back the partitions that are ahead."""
        # A partition that has caught up holds the watermark, but must not hold the reading.
        lowest_unread = min(each.pace for each in self._summaries()) if self._goal else START
        reached = max(self._graph.watermark, lowest_unread, self._due)
        # A source with a shorter lateness has a later watermark, which must not make it wait.
        return self._ahead_of(reached, feed.lateness or 0)

    def _ahead_of(self, watermark: int, lateness: int) -> int:
        """The watermark for a source of this lateness. The job's uses the longest lateness."""
        if self._longest is None or watermark in (START, END):
            return watermark
        return min(watermark + self._longest - lateness, END - 1)

    def postpone(self, own: Summary) -> None:
        """The watermark stays for now, but the reading goes on as if it had moved."""
        lows = [each.floor for each in (self._summaries() if self._tasks > 1 else [own])]
        self._due = min(lows)

    def heard(self, feed: str) -> int:
        """The clock when any task last had messages of an input."""
        return max(each.heard.get(feed, START) for each in (self.summary, *self.peers.values()))

    def look(self) -> Summary:
        """Summarise this task's partitions.

        Unlike `agree`, it must run on the event loop, which moves them.
        """
        ending, logs = self._ending or self.summary.ended, [f for f in self._streams if f.unbounded]
        ending = ending or any(feed.is_closed for feed in logs)
        stops_at = min(feed.source.discovered_at for feed in logs) if self._goal else None
        summed = partial(summarize, idle=self._idle, ending=ending, stops_at=stops_at)
        sources = {
            # Only the job's watermark ends, since a source's retractions may outlast its rows.
            name: replace(summed(f for f in self._streams if f.node is node), ended=False)
            for name, node in self._sources.items()
        }
        return replace(summed(self._streams, lateness=self._longest), sources=sources)

    def agree(self, own: Summary, now: int) -> Watermarks:
        """How far the graph may advance."""
        self.summary, self._due = self._completed(own), START
        if self._tasks > 1:
            graph, peers = self._graph, self._summaries()
            graph.router.promised = self.promise.renew(own, peers, now)
            highest = max([graph.watermark, *graph.of_sources.values()])
            self.summary = self.promise.told(self.summary, peers, highest)
        summaries, before = self._summaries(), self._graph.watermark
        watermark = max(before, self._clock.watermark(summaries, before, now))
        named = lowest([each.edges for each in summaries])
        for name, node in self._sources.items():
            own_summaries = [each.sources.get(name, Summary()) for each in summaries]
            least = self._ahead_of(watermark, self._graph.plan.lateness_of(node))
            reached = max(self._graph.watermark_of(node), least)
            named[OF_SOURCE + name] = self._clocks[name].watermark(own_summaries, reached, now)
        return Watermarks(watermark, named)

    @property
    def caught_up(self) -> bool:
        return bool(self._goal) and self._round() > self._depth

    def _completed(self, own: Summary) -> Summary:
        graph, peers = self._graph, list(self.peers.values())
        at_goal = bool(self._goal) and all(feed.finished for feed in self._streams)
        any_idle = any(each.low == END for each in (own, *own.sources.values()))
        pending = graph.pending() if any_idle and not own.ended else START
        sources = {
            name: self._steadied(
                each,
                [peer.sources.get(name, Summary()) for peer in peers],
                pending,
                graph.watermark_of(self._sources[name]),
            )
            for name, each in own.sources.items()
        }
        return replace(
            self._steadied(own, peers, pending, graph.watermark),
            sources=sources,
            edges=graph.sent_watermarks(),
            goal=dict(self._goal),
            round=min(self._round() + 1, self._depth + 1) if at_goal else 0,
            heard={
                f.name: f.heard_at // SECOND * SECOND for f in self._streams if f.heard_at > START
            },
        )

    def _steadied(
        self, own: Summary, peers: Sequence[Summary], pending: int, watermark: int
    ) -> Summary:
        pending = pending if own.low == END else START
        waits = max([pending, *(each.pending for each in peers)]) > watermark
        # A peer may have missed the summaries by which this task went on.
        waiting = waits or any(each.waits for each in peers)
        busy = waiting or any(each.low < END for each in (own, *peers))
        return replace(
            own,
            at=own.at if own.at == END else own.at // _HEARTBEAT * _HEARTBEAT if busy else 0,
            # A silence that nothing waits for would only keep the exchange busy.
            silence=own.silence if waiting or own.silence == END else self._idle,
            pending=pending,
            waits=waits,
        )

    def _summaries(self) -> list[Summary]:
        if self._tasks == 1:
            return [self.summary]
        peers = (self.peers.get(task, Summary()) for task in range(self._tasks))
        # What a task passed over on the way to another goal may have had rows since.
        return [_doubted(each) if each.goal and each.goal != self._goal else each for each in peers]

    def _round(self) -> int:
        """The round of catching up that all tasks have reached.

        After round 1 all input is sent, and each further one drains a step.
        """
        return min(each.round if each.goal == self._goal else 0 for each in self._summaries())


def _doubted(summary: Summary) -> Summary:
    sources = {name: _doubted(each) for name, each in summary.sources.items()}
    return replace(summary, low=summary.floor, sources=sources)
