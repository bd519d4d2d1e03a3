"""What becomes of a stored job's state when the job is edited: what is kept, new and dropped."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import count

import numpy as np

from streamjoin.errors import JobError
from streamjoin.plan.arrays import Merge
from streamjoin.plan.identity import Held, Identity, matches
from streamjoin.plan.joins import Join
from streamjoin.plan.keyed import Windowed
from streamjoin.plan.nodes import Node, digest
from streamjoin.plan.plan import Plan, is_table
from streamjoin.runtime.journal import Json
from streamjoin.windows.durations import LATEST, START


@dataclass(frozen=True)
class Edit:
    """The mapping from a stored job's steps to a plan's. At most starts, nothing has changed."""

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
        """The plan, with kept steps under their stored names and new ones under unused names."""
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
            name = self.plan.names[node]
            notes = {"turn": self.plan.turns[name]} if node.source else {}
            added = self.plan.added.get(name, START)
            # A merge counts the sensors that had a value, so it must know of nulls that edits make.
            if node not in self.kept or (isinstance(node, Merge) and missed[node] > latest):
                added = missed[node]
            notes |= {"added": added} if added > START else {}
            notes |= self.plan.added_parts.get(name, {})
            notes |= dict.fromkeys(self.added_parts(node) if latest > START else (), missed[node])
            made[name] = asdict(replace(identity, notes=notes))
        # As it will be read back, so that it can be compared with what is stored.
        stored: Json = json.loads(json.dumps(made))
        return stored

    def _missed(self, latest: int) -> dict[Node, int]:
        """For each step, the last time at which a row may lack what the edit adds."""
        taken: dict[Node, int] = {}
        given: dict[Node, int] = {}
        for node in self.declared.names:
            # A new input is read from its start, and so is a table.
            own = latest if node in self.kept and not is_table(node) else START
            given[node] = taken[node] = max([own, *(given[each] for each in node.inputs)])
            if taken[node] == START:
                continue
            if isinstance(node, Windowed) and node.spec.window.kind == "time":
                if node not in self.kept or self.added_parts(node):
                    # Its last result with such nulls has the time of that window's last instant.
                    grid = node.spec.window.grid(self.declared.timezone)
                    last = int(grid.windows_of(np.array([taken[node]]))[1][0])
                    given[node] = max(taken[node], grid.end(last) - 1)
            elif isinstance(node, Join) and node.plan.window.timed and self._loses_columns(node):
                reach = max(map(abs, node.plan.window.reach(0)))
                given[node] = min(taken[node] + reach, LATEST)
        return taken

    def added_parts(self, node: Node) -> list[str]:
        """A kept step's aggregates that are new, or that read an aggregate which has changed."""
        return _added(self.now[node], self.stored[self.kept[node]]) if node in self.kept else []

    def moved_columns(self, node: Node) -> list[dict[str, str | None]]:
        """For each input whose rows a step holds: the columns of earlier aggregates that now have
        another name, or None for those whose aggregate has changed."""
        stored = self.stored[self.kept[node]].holds if node in self.kept else ()
        return [_moved(now, was) for now, was in zip(self.now[node].holds, stored, strict=False)]

    def _loses_columns(self, node: Node) -> bool:
        """Whether the rows that it holds will have nulls for a changed aggregate."""
        pairs = zip(self.now[node].holds, self.moved_columns(node), strict=False)
        return any(new is None and old in now for now, own in pairs for old, new in own.items())

    def behind(self, plan: Plan) -> list[Node]:
        """The new steps of the `plan` that tasks run which take a new input from its first rows."""
        found: set[Node] = set()
        for node in (node for node, name in plan.names.items() if name not in self.kept.values()):
            new = [each in found for each in node.inputs if not is_table(each)]
            if isinstance(node, Join) and node.plan.how != "inner" and not all(new):
                # An outer row would seem to have had no partner among rows that have gone by.
                new = [node.plan.how == "left" and not new[0] and any(new)]
            if any(new) or (node.source and node.source.time and not is_table(node)):
                found.add(node)
        return [node for node in found if node.stateful]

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
        """A digest of the job's state and outputs.

        Only workers with equal ones may share its tasks.
        """
        return digest(
            *sorted(
                f"{e.text} {e.outputs} {e.columns} {e.reads} {e.holds}" for e in self.now.values()
            )
        )

    @property
    def new(self) -> list[str]:
        steps = [str(each) for node, each in self.now.items() if node not in self.kept]
        return steps + [
            f"{p} of {was.text}" for now, was in self._pairs() for p in _added(now, was)
        ]

    @property
    def dropped(self) -> list[str]:
        steps = [str(each) for name, each in self.stored.items() if name not in self.kept.values()]
        return steps + [
            f"{p} of {was.text}"
            for now, was in self._pairs()
            for p in was.parts
            if not _goes_on(p, now, was)
        ]

    @property
    def changes_state(self) -> bool:
        """Whether the state must be laid out anew, so that no step is repeated on a new plan."""
        moved = any(any(self.moved_columns(node)) for node in self.kept)
        return bool(self.new or self.dropped or self.tables_to_read_again or moved) or any(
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


def _goes_on(part: str, now: Identity, was: Identity) -> bool:
    reads_alike = set(was.reads.get(part, ())) <= set(now.reads.get(part, ()))
    return part in now.parts and part in was.parts and reads_alike


def _added(now: Identity, was: Identity) -> list[str]:
    return [part for part in now.parts if not _goes_on(part, now, was)]


def _moved(now: Held, was: Held) -> dict[str, str | None]:
    changed = (c for c, (own, _) in was.items() if c not in now or not set(own) <= set(now[c][0]))
    return {
        old: next(
            (new for new, own in now.items() if own == (was[old][0], True) and was[old][1]), None
        )
        for old in changed
    }
