"""What becomes of a stored job's state when the job is edited: what is kept, new and dropped."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import count

import numpy as np

from streamjoin.errors import JobError
from streamjoin.plan.identity import Identity, matches
from streamjoin.plan.keyed import Windowed
from streamjoin.plan.nodes import Node, digest
from streamjoin.plan.plan import Plan, is_table
from streamjoin.runtime.journal import Json
from streamjoin.windows.durations import START


@dataclass(frozen=True)
class Edit:
    """From the steps that are stored, by their names, to those of a plan. Most change nothing."""

    declared: Plan
    now: Mapping[Node, Identity]
    stored: Mapping[str, Identity]

    @staticmethod
    def of(declared: Plan, now: Mapping[Node, Identity], record: Json | None) -> "Edit":
        if record and "state" in record:
            return Edit(declared, now, {n: Identity(**each) for n, each in record["state"].items()})
        # A new job, or one of format 1, whose fingerprint has shown it to be unchanged.
        turns = {node: {"turn": turn} for turn, node in enumerate(n for n in now if n.source)}
        own = {declared.names[n]: replace(each, notes=turns.get(n, {})) for n, each in now.items()}
        return Edit(declared, now, own)

    @cached_property
    def kept(self) -> dict[Node, str]:
        return matches(self.now, self.stored)

    @cached_property
    def plan(self) -> Plan:
        """Steps that are kept go by their stored names, and new ones by names that none has had."""
        names, taken = self.declared.names | self.kept, set(self.stored)
        for node in (each for each in self.now if each not in self.kept):
            options = (f"{node.kind}-{n}" if n > 1 else node.kind for n in count(1))
            names[node] = next(name for name in options if name not in taken)
            taken.add(names[node])
        notes = {node: self.stored[name].notes for node, name in self.kept.items()}
        spare = count(
            1 + max((each.notes.get("turn", -1) for each in self.stored.values()), default=-1)
        )
        turns = {n: notes[n]["turn"] if n in notes else next(spare) for n in self.now if n.source}
        added = {names[n]: each["added"] for n, each in notes.items() if "added" in each}
        added_parts = {
            names[n]: {part: each[part] for part in n.parts if part in each}
            for n, each in notes.items()
        }
        return replace(
            self.declared,
            names=names,
            turns={names[n]: t for n, t in turns.items()},
            added=added,
            added_parts=added_parts,
        )

    def recorded(self, latest: int = START) -> Json:
        """For the job's record. `latest` is the latest event time that it has read."""
        made, missed = {}, self._missed(latest)
        for node, identity in self.now.items():
            name, latest = self.plan.names[node], missed[node]
            notes = {"turn": self.plan.turns[name]} if node.source else {}
            if (added := self.plan.added.get(name, START) if node in self.kept else latest) > START:
                notes["added"] = added
            if node in self.kept and latest > START:
                notes |= dict.fromkeys(_lacking(identity, self.stored[name]), latest)
            notes |= self.plan.added_parts.get(name, {})
            made[name] = asdict(replace(identity, notes=notes))
        return made

    def _missed(self, latest: int) -> dict[Node, int]:
        """For each step, the last time at which a row may lack what the edit adds."""
        taken: dict[Node, int] = {}
        given: dict[Node, int] = {}
        for node in self.declared.names:
            given[node] = taken[node] = max((given[each] for each in node.inputs), default=latest)
            if latest == START or not (
                isinstance(node, Windowed) and node.spec.window.kind == "time"
            ):
                continue
            if node not in self.kept or _lacking(self.now[node], self.stored[self.kept[node]]):
                # Its last result with such nulls has the time of that window's last instant.
                grid = node.spec.window.grid(self.declared.timezone)
                last = int(grid.windows_of(np.array([taken[node]]))[1][0])
                given[node] = max(taken[node], grid.end(last) - 1)
        return taken

    @property
    def tables_to_read_again(self) -> set[str]:
        """Each join has its own copy of a table, so a new one needs it from the start.

        So does one that needs more of its columns.
        """
        new = (node for node in self.now if node not in self.kept)
        again = {each for node in new for each in node.inputs if is_table(each)}
        for node, name in self.kept.items():
            held = self.stored[name].columns
            if "*" not in held and not set(self.now[node].columns) <= set(held):
                again.add(node)
        return {self.plan.names[each] for each in again}

    @property
    def version(self) -> str:
        """Equal for jobs that have the same state and outputs, and so may share out its tasks."""
        return digest(
            *sorted(f"{each.text} {each.outputs} {each.columns}" for each in self.now.values())
        )

    @property
    def new(self) -> list[str]:
        steps = [str(each) for node, each in self.now.items() if node not in self.kept]
        return steps + [
            f"{p} of {was.text}" for now, was in self._pairs() for p in _lacking(now, was)
        ]

    @property
    def dropped(self) -> list[str]:
        steps = [str(each) for name, each in self.stored.items() if name not in self.kept.values()]
        return steps + [
            f"{p} of {was.text}" for now, was in self._pairs() for p in _lacking(was, now)
        ]

    @property
    def changes_state(self) -> bool:
        """Whether the state must be laid out anew, so that no step is repeated on a new plan."""
        return bool(self.new or self.dropped or self.tables_to_read_again) or any(
            (now.text, now.outputs) != (was.text, was.outputs) for now, was in self._pairs()
        )

    @property
    def only_adds_or_removes(self) -> bool:
        """Whether each step that is kept gets the same rows as before, and so repeats alike."""
        return all(
            now.lineage == was.lineage and (now.text == was.text or now.parts)
            for now, was in self._pairs()
        )

    def check(self, *, accepted: bool) -> None:
        if self.dropped and not accepted:
            now = f", and is now {'; '.join(self.new)}" if self.new else ""
            raise JobError(
                f"{self.declared.name} has changed, and would drop stored state: it was "
                f"{'; '.join(self.dropped)}{now}. Put it back, allow that with --accept-changes, "
                "run it under another --name, or forget the old one with `streamjoin reset`"
            )

    def listed(self) -> Iterator[str]:
        for now, was in self._pairs():
            yield f"kept: {now}" + (f", which was {was}" if now.text != was.text else "")
        yield from (f"new: {each}" for each in self.new)
        yield from (f"dropped: {each}" for each in self.dropped)

    def _pairs(self) -> list[tuple[Identity, Identity]]:
        return [(each, self.stored[self.kept[n]]) for n, each in self.now.items() if n in self.kept]


def _lacking(one: Identity, other: Identity) -> list[str]:
    return [part for part in one.parts if part not in other.parts]
