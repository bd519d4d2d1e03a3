"""A worker that knows whether it is healthy, and may say so over HTTP."""

from contextlib import AsyncExitStack

from streamjoin.connectors.kafka import client_logs
from streamjoin.errors import checking
from streamjoin.runtime.context import Context
from streamjoin.runtime.worker import Worker
from streamjoin.service.addresses import address
from streamjoin.service.health import Health
from streamjoin.windows.durations import SECOND, positive


class ServiceWorker(Worker):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        options = context.options
        self.address = None if options.http is None else address(options.http)
        with checking():
            self.health = Health(self, positive(options.stuck_after, "stuck_after") / SECOND)
        # Where the page is, while it is served.
        self.url: str | None = None

    async def run(self) -> None:
        async with AsyncExitStack() as stack:
            if self.address:
                from streamjoin.service.web import serving

                self.url = await stack.enter_async_context(serving(self.health, self.address))
            with client_logs.quietly():
                await super().run()
