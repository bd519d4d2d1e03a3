"""The horizon: the time before which nothing is corrected any more.

It travels as the watermark does. Each task proposes one, from the job's setting and its share of
the budget, and the latest wins. A step with history passes on the time before which its results
are settled, and the next keeps its own history back to there. Steps record all that was agreed.
"""

from collections import Counter
from collections.abc import Mapping

from streamjoin.operators.base import Operator
from streamjoin.operators.corrections.base import Floor, Remembering
from streamjoin.plan.corrections import Ledger
from streamjoin.plan.keyed import Reduce
from streamjoin.plan.nodes import Node
from streamjoin.plan.plan import Plan, is_table
from streamjoin.plan.reshaping import Retime
from streamjoin.windows.durations import EARLIEST, END, START

# Among edges' watermarks. Of all tasks' the highest counts for the first two, else the lowest.
HORIZON, _AFFORDED, _READ = "(horizon)", "(horizon) afforded", "(retractions read)"
# It moves in so many jumps over its own length, since each has a cost.
_JUMPS = 64
# How much of the budget is left in use when the oldest history has gone.
_SHARE_KEPT = 0.85


class Horizon:
    def __init__(
        self, plan: Plan, operators: Mapping[Node, Operator], budget: float, *, shared: bool
    ) -> None:
        self._plan, self._budget = plan, budget
        self.steps = {node: op for node, op in operators.items() if isinstance(op, Remembering)}
        self._edges = {
            (node, port): f"{edge} settled"
            for edge, (node, port) in plan.edges.items()
            if shared and node.inputs[port] in plan.retracting
        }
        self._gaps = {n for n in plan.late_gaps if n in self.steps and isinstance(n, Reduce)}
        self._awaited = plan.upstream_of(lambda node: isinstance(node, Ledger) and node.holds)
        self.time, self.is_over_budget = START, False
        # The budget has no room for history before this.
        self._afforded = START
        self._agreed: Mapping[str, int] = {}
        # The watermark up to which this task has read its sources' retractions. In a backlog, the
        # horizon must not pass those that are still to be read.
        self.read, self._reads = START, any(node.source for node in plan.retracting)

    def agree(self, agreed: Mapping[str, int]) -> None:
        self.time, self._agreed = max(self.time, agreed.get(HORIZON, START)), agreed
        self._afforded = max(self._afforded, agreed.get(_AFFORDED, START))

    def held(self, watermark: int) -> int:
        """The time from which a source's rows count."""
        if watermark == END or not self._plan.horizon:
            return watermark
        return max(self.time, watermark - self._plan.horizon, START)

    def length(self, watermark: int) -> int:
        """How far behind the watermark a row still counts, in every step."""
        if watermark in (START, END):
            return self._plan.horizon
        whole_from = (step.complete_from for step in self.steps.values())
        return max(watermark - max([self.held(watermark), *whole_from]), 0)

    def floors(self, node: Node, watermark: int) -> list[Floor]:
        floors = []
        for port, each in enumerate(node.inputs):
            if not is_table(each):
                kept = self._kept(node, each)
                if edge := self._edges.get((node, port)):
                    kept = min(kept, self._agreed.get(edge, START))
                exact = each not in self._plan.retracting and watermark < END
                floors.append(Floor(self.held(watermark) if exact else kept, kept))
        return floors

    def _kept(self, node: Node, given: Node) -> int:
        """How far `given`'s results are settled for `node`.

        A rollup ignores a silent key's empty windows.
        """
        if node.kind == "rollup" and given in self._gaps:
            return self.steps[given].horizon
        return self._settled(given)

    def _settled(self, node: Node) -> int:
        if node in self._gaps:
            # Later steps keep what a silent key's return would correct, while the budget lasts.
            # Not for rows that wait to be final, since they would wait as long.
            step, limit = self.steps[node], END if node in self._awaited else self._afforded
            return max(step.settled, min(step.horizon, limit))
        if node in self.steps:
            return self.steps[node].settled
        streams = (each for each in node.inputs if not is_table(each))
        settled = min(map(self._settled, streams), default=self.time)
        return max(settled - node.lag, START) if isinstance(node, Retime) else settled

    def proposal(self, watermark: int) -> dict[str, int]:
        if not self.steps:
            return {}
        wanted, affordable = self.time, START
        if EARLIEST < watermark < END:
            now = min(watermark, self._agreed.get(_READ, START)) if self._reads else watermark
            jump = max(self._plan.horizon // _JUMPS, 1)
            affordable = min(self._affordable(), now)
            self.is_over_budget |= affordable > max(wanted, now - self._plan.horizon)
            due = max((now - self._plan.horizon) // jump * jump, affordable)
            wanted = max(wanted, due if due > EARLIEST else START)
        told = {
            edge: self._kept(node, node.inputs[port]) for (node, port), edge in self._edges.items()
        }
        told |= {_AFFORDED: max(self._afforded, affordable)} if self._gaps else {}
        return told | {HORIZON: wanted} | ({_READ: self.read} if self._reads else {})

    def nbytes(self) -> int:
        return int(sum(size for _, size in self._chunks()))

    def _chunks(self) -> list[tuple[int, float]]:
        return [chunk for step in self.steps.values() for chunk in step.chunks()]

    def _affordable(self) -> int:
        chunks = self._chunks()
        if sum(size for _, size in chunks) <= self._budget:
            return START
        room = self._budget * _SHARE_KEPT
        for latest, size in sorted(chunks, reverse=True):
            if (room := room - size) < 0:
                return latest + 1
        return START

    def take_late_rows(self) -> Counter[str]:
        """How many each step has counted since this was last asked."""
        counts = Counter({self._plan.names[node]: op.late_rows for node, op in self.steps.items()})
        for step in self.steps.values():
            step.late_rows = 0
        return +counts
