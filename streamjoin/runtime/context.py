"""What the tasks of one run have in common."""

import os
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path

from streamjoin.connectors.topics import Clusters, Connect, connect_kafka
from streamjoin.plan.plan import Plan
from streamjoin.runtime.binding import Binding, bind
from streamjoin.runtime.journal import Json
from streamjoin.runtime.options import Options
from streamjoin.runtime.stats import Stats
from streamjoin.state.budget import Budget
from streamjoin.windows.durations import nanoseconds


@dataclass(frozen=True)
class Context:
    job: Plan
    options: Options
    clusters: Clusters
    binding: Binding
    stats: Stats
    max_state: int
    budget: Budget
    worker: str = field(default_factory=lambda: f"{socket.gethostname()}-{os.getpid()}")
    started_at: float = field(default_factory=time.time)

    @staticmethod
    def of(job: Plan, options: Options, connect: Connect = connect_kafka) -> "Context":
        clusters = Clusters(connect, options.client_config)
        binding = bind(job, options, clusters)
        stats = Stats(nanoseconds(job.lateness, "lateness"), str(binding.rejects))
        max_state = options.max_state or _available_memory() // 2
        folder = Path(options.spill_dir) if options.spill_dir else None
        budget = Budget(checkpointed=True) if binding.resumable else Budget(max_state, folder)
        return Context(job, options, clusters, binding, stats, max_state, budget)

    def plan_for(self, record: Json | None) -> Plan:
        """The plan that tasks run, given the job's stored record if it has one."""
        return self.job


def _available_memory() -> int:
    import psutil

    # In a container, the limit that counts is its control group's.
    limit = Path("/sys/fs/cgroup/memory.max")
    allowed = limit.read_text().strip() if limit.exists() else "max"
    return int(min(psutil.virtual_memory().available, float(allowed.replace("max", "inf"))))
