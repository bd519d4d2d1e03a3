"""The latest time in the input of each step with timers. When input ends, no later timer fires,
and a table's unmatched rows take that time.

Each task tells the others what it has seen, as it does its watermarks, and the latest wins.
"""

from collections.abc import Iterator, Mapping

from streamjoin.data.batch import Batch
from streamjoin.plan.events import Events
from streamjoin.plan.nodes import Node
from streamjoin.plan.plan import Plan, is_table
from streamjoin.plan.unmatched import Unmatched
from streamjoin.windows.durations import START

# The prefix of these times, which travel in one dict with the watermarks of edges.
LATEST_OF = "(latest) "


class InputTimes:
    def __init__(self, plan: Plan) -> None:
        self._names = {
            n: LATEST_OF + name
            for n, name in plan.names.items()
            if isinstance(n, Events | Unmatched)
        }
        self.times = dict.fromkeys(self._names.values(), START)
        self._watched: dict[Node, list[str]] = {}
        for step, name in self._names.items():
            # Also the sources, since a filter may leave their last rows out.
            for node in {*step.inputs, *_sources(step)}:
                self._watched.setdefault(node, []).append(name)

    def see(self, node: Node, batch: Batch) -> None:
        for name in () if batch.early else self._watched.get(node, ()):
            self.times[name] = int(batch.time.max(initial=self.times[name]))

    def agree(self, agreed: Mapping[str, int]) -> None:
        self.times = {name: max(at, agreed.get(name, START)) for name, at in self.times.items()}

    def of(self, step: Node) -> int:
        return self.times[self._names[step]] if step in self._names else START


def _sources(node: Node) -> Iterator[Node]:
    if node.source and not is_table(node):
        yield node
    for each in node.inputs:
        yield from _sources(each)
