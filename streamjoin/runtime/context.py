"""What the tasks of one run have in common."""

import os
import socket
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from streamjoin.connectors.places import connect_kafka
from streamjoin.connectors.sink import Sink
from streamjoin.connectors.topics import Clusters, Connect
from streamjoin.data.keys import key_text_of_format_1
from streamjoin.errors import RunError
from streamjoin.plan import corrections
from streamjoin.plan.identity import identities
from streamjoin.plan.nodes import Node
from streamjoin.plan.optimiser import optimise, with_origin
from streamjoin.plan.plan import Plan
from streamjoin.runtime.binding import Binding, Until, bind
from streamjoin.runtime.edits import Edit
from streamjoin.runtime.fingerprint import check_unchanged
from streamjoin.runtime.journal import Json
from streamjoin.runtime.options import Options
from streamjoin.runtime.outbox import Outbox
from streamjoin.runtime.requests import configured
from streamjoin.runtime.stats import Stats
from streamjoin.state.budget import Budget


@dataclass
class Context:
    # Once the job's record is `adopt`ed, its steps go by the names that they are stored under.
    job: Plan
    options: Options
    clusters: Clusters
    binding: Binding
    stats: Stats
    budget: Budget
    worker: str = field(default_factory=lambda: f"{socket.gethostname()}-{os.getpid()}")
    started_at: float = field(default_factory=time.time)
    # A cache: the stored steps, and the `Edit` from those to this job.
    _edit: tuple[object, Edit] | None = None

    @staticmethod
    def of(job: Plan, options: Options, connect: Connect = connect_kafka) -> "Context":
        state = None if options.state is None else Path(options.state)
        clusters = Clusters(connect, options.client_config, state, job.name)
        declared = configured(job, options)
        job = optimise(declared, resumes=True)
        binding = bind(job, options, clusters)
        # Only the binding tells whether the job resumes. One that does not is optimised further.
        shared = job if binding.resumable else optimise(declared, resumes=False)
        if [*shared.names.values()] != [*job.names.values()]:
            job, binding = shared, bind(shared, options, clusters)
        stats = Stats(str(binding.rejects))
        max_state = int(options.max_state or 0) or _available_memory() // 2
        folder = Path(options.spill_dir) if options.spill_dir else None
        budget = Budget(max_state, folder, checkpointed=binding.resumable)
        return Context(job, options, clusters, binding, stats, budget)

    def edit(self, record: Json | None) -> Edit:
        """How this job differs from the stored one: the state that it keeps, adds and drops."""

        def place_of(node: Node) -> str:
            return self.binding.inputs[self.job.names[node]].source.describe()

        job = self._declared(record)
        if record and "state" not in record:
            check_unchanged(job, place_of, record)
        stored = record and record.get("state", {})
        if not (self._edit and self._edit[0] == stored):
            self._edit = stored, Edit.of(job, identities(job, place_of), record)
        return self._edit[1]

    def _declared(self, record: Json | None) -> Plan:
        """The job as declared.

        One from format 1 keeps windows from the epoch, as its panes were cut so.
        """
        return with_origin(self.job, "epoch") if record and began_in_format_1(record) else self.job

    def adopt(self, record: Json | None, *, opened: bool = True) -> Edit:
        """Take over the stored job's state.

        Raises if some would be dropped without `--accept-changes`.
        """
        edit = self.edit(record)
        edit.check(accepted=self.options.accept_changes)
        renamed = any(n.source and edit.plan.names[n] != name for n, name in self.job.names.items())
        if renamed and opened:
            raise RunError(
                f"another version of {self.job.name} has run since this one began: start it again"
            )
        self.job = edit.plan
        if renamed:
            self.binding = bind(self.job, self.options, self.clusters)
        return edit

    def plan_for(self, record: Json | None) -> Plan:
        """The plan that tasks run, given the job's stored record if it has one."""
        binding, is_old = self.binding, bool(record and began_in_format_1(record))
        ends = binding.until is not Until.STOPPED and not binding.resumable
        run = corrections.Run(
            [name for name, each in binding.inputs.items() if each.source.unbounded],
            [
                each.retracts
                for each in binding.inputs.values()
                if each.retracts and not each.is_table
            ],
            [
                name
                for name, sink in binding.outputs.items()
                if sink.final_only or (ends and not sink.topic)
            ],
            is_old,
            {name: _place(sink) for name, sink in binding.outputs.items()},
            record.get("held", ()) if record else (),
            ends and binding.until is Until.END,
        )
        plan = corrections.live(self._declared(record), run)
        if record:
            turns = {**plan.turns, **dict.fromkeys(record.get("aligned", ()), 0)}
            plan = replace(plan, partitions=record.get("partitions", {}), turns=turns)
        return replace(plan, key_text=key_text_of_format_1) if is_old else plan


def _place(sink: Sink) -> str:
    """The topic or destination that keeps a sink's rows; empty for a file or standard output."""
    if isinstance(sink, Outbox):
        return sink.destination.describe()
    return sink.topic.name if sink.topic else ""


def began_in_format_1(record: Json) -> bool:
    return bool(record.get("first format", record["format"]) == 1)


def _available_memory() -> int:
    import psutil

    # In a container, the limit that counts is its control group's.
    limit = Path("/sys/fs/cgroup/memory.max")
    allowed = limit.read_text().strip() if limit.exists() else "max"
    return int(min(psutil.virtual_memory().available, float(allowed.replace("max", "inf"))))
