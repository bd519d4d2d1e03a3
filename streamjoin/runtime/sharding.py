"""When a task spreads a step over threads.

A shard costs each batch some Python, and splitting costs a pass over the step's state. So a step
is split only once large batches have brought it as many bytes as it holds. It stays split until
its task stops; recovery repeats steps on one thread.
"""

import os
from collections import Counter

from streamjoin.operators.corrections.base import Remembering
from streamjoin.operators.sharding import Sharded, ShardedCorrecting, ShardedStore
from streamjoin.plan.nodes import Node
from streamjoin.runtime.graph import Graph
from streamjoin.state.store import StateStore

# With more, the time that shards hold the GIL outweighs what they do without it.
_MOST_SHARDS = 8
# A step of this many rows for each shard is large, and it takes this many such rows in all.
LARGE_STEP, LEAST_ROWS = 2_000, 100_000
_ROW_BYTES = 200


def default_shards(tasks: int) -> int:
    """Reading, decoding and encoding take the other half of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max((cores or 1) // 2 // tasks, 1), _MOST_SHARDS)


class Sharding:
    def __init__(self, graph: Graph, shards: int) -> None:
        self._graph, self.shards = graph, shards
        self._keyed = [n for n in graph.names if n.stateful and n.needs == "key" and shards > 1]
        # By step: the rows that it had been given at the last look, and those in large steps.
        self._given, self._load = Counter[Node](), Counter[Node]()

    def split_busy_steps(self) -> None:
        """Between two steps."""
        graph = self._graph
        for node in self._keyed:
            name, given = graph.names[node], graph.traffic.given[node]
            rows, self._given[node] = given - self._given[node], given
            if rows < LARGE_STEP * self.shards or not graph.stateful[name].is_divisible():
                continue
            self._load[node] += rows
            held = graph.stores[name].hot_bytes() + graph.stores[name].nbytes()
            if self._load[node] >= max(LEAST_ROWS, held // _ROW_BYTES):
                self.split(node)

    def split(self, node: Node) -> None:
        """If it can be, and is not yet."""
        graph, name = self._graph, self._graph.names[node]
        if not (node in self._keyed and graph.stateful[name].is_divisible()):
            return
        whole, store = graph.stateful[name], graph.stores[name]
        stores = [StateStore(store.budget) for _ in range(self.shards)]
        shards = [graph.another(node, each) for each in stores]
        if isinstance(whole, Remembering):
            remembering = [each for each in shards if isinstance(each, Remembering)]
            sharded: Sharded = ShardedCorrecting(whole, remembering)
        else:
            sharded = Sharded(whole, shards)
        graph.install(node, sharded, ShardedStore(store, stores, shards))
