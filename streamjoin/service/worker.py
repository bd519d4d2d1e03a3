"""A worker that knows whether it is healthy, and may say so over HTTP."""

import time
from contextlib import AsyncExitStack

from streamjoin.errors import checking
from streamjoin.runtime.context import Context
from streamjoin.runtime.worker import Worker
from streamjoin.service.addresses import address
from streamjoin.windows.durations import SECOND, Duration, positive


class ServiceWorker(Worker):
    def __init__(
        self, context: Context, http: int | str | None = None, stuck_after: Duration = "1m"
    ) -> None:
        super().__init__(context)
        self.address = None if http is None else address(http)
        with checking():
            self._stuck_seconds = positive(stuck_after, "stuck_after") / SECOND
        # Where the page is, while it is served.
        self.url: str | None = None

    async def run(self) -> None:
        async with AsyncExitStack() as stack:
            if self.address:
                from streamjoin.service.web import serving

                self.url = await stack.enter_async_context(serving(self, self.address))
            await super().run()

    @property
    def role(self) -> str:
        if self.assigned:
            return "running" if self.working.keys() >= self.assigned else "recovering"
        opened = len(self.context.extents) == len(self.context.inlets)
        return "standing by" if opened and self.context.binding.resumable else "starting"

    def problem(self) -> str | None:
        """Why the job is stuck, if it is. Quiet input, a backlog and standing by are not that."""
        for brokers, cluster in self.context.clusters.items():
            if (seconds := getattr(cluster, "outage_seconds", 0)) > self._stuck_seconds:
                return f"Kafka at {brokers} has not answered for {seconds:.0f} s"
        # A task ends a step at least twice a second, with or without rows.
        for index, status in self.context.stats.tasks.items():
            seconds = time.time() - status["at"]
            if index in self.working and seconds > self._stuck_seconds:
                return f"task {index} has not finished a step for {seconds:.0f} s"
        return None
