"""Starting the horizon anew for the outputs that an edit has changed, and for no other.

- A step keeps its history if it feeds an output that is as it was. Any other starts it anew.
- So a step that outputs share may correct further back than some of them can follow. Where their
  ways part, such a correction is rejected: by the next step with history, or else at the output.
"""

from collections.abc import Collection, Iterator, Mapping

from streamjoin.operators.corrections.base import Correcting, Remembering
from streamjoin.plan.identity import output_lineage
from streamjoin.plan.nodes import Node, in_order
from streamjoin.plan.plan import Plan
from streamjoin.windows.durations import END, START

# The prefix, before its lineage, of an output's horizon among a snapshot's watermarks.
_OUTPUT = "(output) "


class Renewal:
    def __init__(self, plan: Plan, steps: Mapping[Node, Remembering]) -> None:
        self._plan, self._steps = plan, steps
        # A step that is repeated must also note its results with their columns in the same order.
        self._lineage, self.repeatable = (
            {n: f"{n} {output_lineage(plan, n, ordered=ordered)}" for n in plan.outputs if steps}
            for ordered in (False, True)
        )
        # By output: no correction of a row before this time reaches it.
        self.since = dict.fromkeys(plan.outputs, START)
        self._changed: set[str] = set()

    def save(self) -> dict[str, int]:
        return {_OUTPUT + lineage: self.since[name] for name, lineage in self._lineage.items()}

    def restore(self, named: Mapping[str, int]) -> None:
        stored = {n.removeprefix(_OUTPUT): at for n, at in named.items() if n.startswith(_OUTPUT)}
        for lineage, time in stored.items():
            if (name := lineage.rpartition(" ")[0]) in self.since:
                self.since[name] = time
        self._compare(self._lineage, stored)

    def will_repeat(self, lineage: Collection[str]) -> None:
        """Prepare to replay steps that a job of this lineage recorded.

        It is empty if that kept no history.
        """
        self._compare(self.repeatable, lineage)
        for step in () if lineage else self._steps.values():
            step.complete_from = END

    def _compare(self, now: Mapping[str, str], earlier: Collection[str]) -> None:
        self._changed |= {name for name, own in now.items() if own not in earlier}
        kept = in_order(e for name, e in self._plan.outputs.items() if name not in self._changed)
        for node, step in self._steps.items():
            step.is_stale |= node not in kept

    def renew(self) -> bool:
        """After recovery, restart the history of what the edit changed.

        Returns whether there was any.
        """
        changed, self._changed = self._changed, set()
        for name in changed:
            shared = self._last_shared(self._plan.outputs[name])
            self.since[name] = max((step.emitted_until() for step in shared), default=START)
        stale = {node: step for node, step in self._steps.items() if step.is_stale}
        for step in stale.values():
            step.renew()
        for node, step in stale.items():
            step.refuse_before(self._wanted_from(node))
        return bool(changed or stale)

    def _last_shared(self, node: Node) -> Iterator[Remembering]:
        """The steps that keep their history, and whose corrections come straight to this node."""
        if not isinstance(step := self._steps.get(node), Correcting):
            yield from (found for each in node.inputs for found in self._last_shared(each))
        elif not step.is_stale:
            yield step

    def _wanted_from(self, node: Node) -> int:
        """A row before this would change results that no later step can correct any more."""
        if node in self._plan.outputs.values():
            return START
        wanted = min(
            max(
                self._wanted_from(each),
                self._steps[each].complete_from if each in self._steps else START,
            )
            for each, _ in self._plan.consumers[node]
        )
        spread = self._steps[node].spread if node in self._steps else 0
        return min(wanted + spread, END - 1) if wanted > START else START
