"""What has passed through a task's graph, for the live page and to tell why nothing comes out."""

from collections import Counter, defaultdict, deque

import polars as pl

from streamjoin.data.batch import Batch, Rejects
from streamjoin.kernels.arrays import Ints
from streamjoin.plan.nodes import Node

_ROWS_KEPT, _BATCHES_KEPT = 20_000, 256
LATEST_ROWS = 20


class Arrivals:
    """The keys and times of the rows that came last to one input of a join."""

    def __init__(self) -> None:
        self._batches: deque[tuple[pl.Series | None, Ints]] = deque()
        self._rows = 0

    def add(self, batch: Batch) -> None:
        self._batches.append((batch.key, batch.time))
        self._rows += len(batch)
        while (
            len(self._batches) > _BATCHES_KEPT
            or self._rows - len(self._batches[0][1]) >= _ROWS_KEPT
        ):
            self._rows -= len(self._batches.popleft()[1])

    def __len__(self) -> int:
        return self._rows

    def frame(self) -> pl.DataFrame:
        return pl.concat(
            pl.DataFrame({"key": "" if key is None else key, "time": time})
            for key, time in self._batches
        )


class Traffic:
    def __init__(self) -> None:
        self.made: Counter[Node] = Counter()
        # Those of them that were retractions.
        self.retracted: Counter[Node] = Counter()
        # Once a page is served: the batches that hold each node's `LATEST_ROWS`, not copied.
        self.latest: dict[Node, tuple[Batch, ...]] | None = None
        # By node, and by each of its inputs.
        self.given: Counter[Node | tuple[Node, int]] = Counter()
        self.arrivals: defaultdict[tuple[Node, int], Arrivals] = defaultdict(Arrivals)
        # By the operator's name.
        self.rejected: Counter[str] = Counter()
        self.last_reasons: dict[str, str] = {}

    def rejects(self, operator: str, rejects: Rejects) -> None:
        self.rejected[operator] += len(rejects)
        self.last_reasons[operator] = rejects.reason

    def leaves(self, node: Node, batch: Batch) -> None:
        self.made[node] += len(batch)
        if batch.retracts:
            self.retracted[node] += len(batch)
        if self.latest is not None and len(batch):
            # A new tuple, since the page reads it from another thread.
            kept = (*self.latest.get(node, ()), batch)
            while sum(len(each) for each in kept[1:]) >= LATEST_ROWS:
                kept = kept[1:]
            self.latest[node] = kept

    def enters(self, node: Node, port: int, batch: Batch) -> None:
        self.given[node] += len(batch)
        self.given[node, port] += len(batch)
        if node.kind == "join" and len(batch):
            self.arrivals[node, port].add(batch)
