"""What a worker is doing, and whether it is stuck."""

import time
from typing import NamedTuple

from streamjoin.runtime.worker import Worker


class Outage(NamedTuple):
    seconds: float
    cause: str
    brokers: str

    def __str__(self) -> str:
        return f"Kafka at {self.brokers} has not answered for {self.seconds:.0f} s: {self.cause}"


class Health:
    def __init__(self, worker: Worker, stuck_seconds: float = 60) -> None:
        self.worker, self._stuck_seconds = worker, stuck_seconds

    def role(self) -> str:
        worker, context = self.worker, self.worker.context
        if worker.assigned:
            return "running" if worker.working.keys() >= worker.assigned else "recovering"
        return "standing by" if worker.opened and context.binding.resumable else "starting"

    def outage(self) -> Outage | None:
        """The longest wait for a cluster, once it has lasted a few seconds."""
        clusters = self.worker.context.clusters.items()
        waits = [Outage(*wait, brokers) for brokers, each in clusters if (wait := each.outage())]
        return max(waits, default=None)

    def problem(self) -> str | None:
        """Why the job is stuck, or None. Quiet input, a backlog and standing by are healthy."""
        outage, stuck = self.outage(), self._stuck_task()
        # A task that waits for Kafka, or for a destination, is stuck because of that.
        if outage and (stuck or outage.seconds > self._stuck_seconds):
            return str(outage)
        for each in self.worker.context.stats.waits():
            if stuck or each.trouble_seconds > self._stuck_seconds:
                return str(each)
        return stuck

    def _stuck_task(self) -> str | None:
        context = self.worker.context
        for index, (first, last, cause) in context.stats.setbacks.items():
            # Failed commits count only while they recur: a quiet job may have nothing to commit.
            if time.monotonic() - last < self._stuck_seconds < last - first:
                return f"task {index} has failed to commit for {last - first:.0f} s: {cause}"
        # On topics, a task ends a step about twice a second, with or without rows.
        for index, status in context.stats.tasks.items():
            seconds = time.time() - status["at"]
            if index in self.worker.working and seconds > self._stuck_seconds:
                return f"task {index} has not finished a step for {seconds:.0f} s"
        return None
