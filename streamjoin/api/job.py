"""A job: named outputs, how it keeps time, and the ways to run it."""

import asyncio
import re
from collections.abc import Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import polars as pl

from streamjoin.api.stream import Stream
from streamjoin.connectors.files.sinks import FrameSink
from streamjoin.data.batch import Rejects
from streamjoin.errors import JobError, checking
from streamjoin.plan.nodes import in_order
from streamjoin.plan.plan import Plan
from streamjoin.plan.reductions import Reduction
from streamjoin.windows.durations import Duration, nanoseconds, positive, zone

if TYPE_CHECKING:
    from streamjoin.runtime.stats import Counts
    from streamjoin.service.running import Running
    from streamjoin.service.worker import ServiceWorker


class Results(dict[str, pl.DataFrame]):
    """Each output's rows by its name, and the rows that were rejected."""

    rejects: pl.DataFrame


@dataclass(frozen=True)
class Job:
    """`name` is the identity under which it resumes on Kafka."""

    name: str
    outputs: Mapping[str, Stream]
    _: KW_ONLY
    # How far behind its partition a row may be, and still count.
    lateness: Duration = "1m"
    # How long a partition may be empty before it stops holding the others back.
    idle: Duration = "1m"
    # How far ahead of the clock a row may be stamped, and still count.
    max_ahead: Duration = "1h"
    # The zone of times without an offset, of calendar windows, and of the times written.
    timezone: str = "UTC"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", self.name):
            raise JobError(
                f"{self.name!r} cannot name a job, which takes letters, digits and . _ -"
            )
        streams = self.outputs.values() if isinstance(self.outputs, Mapping) else ()
        if (
            not streams
            or not all(isinstance(each, Stream) for each in streams)
            or "" in self.outputs
        ):
            raise JobError('a job needs its outputs by name, as in outputs={"hourly": stream}')
        with checking():
            nanoseconds(self.lateness, "lateness")
            nanoseconds(self.max_ahead, "max_ahead")
            positive(self.idle, "idle")
            zone(self.timezone)
        for node in in_order(each.node for each in streams):
            finer, coarser = node.inputs[0].plan if node.rollup else None, node.plan
            if isinstance(finer, Reduction) and isinstance(coarser, Reduction):
                grids = finer.window.grid(self.timezone), coarser.window.grid(self.timezone)
                if not grids[0].nests_in(grids[1]):
                    raise JobError(
                        f"{finer.window} does not nest in {coarser.window} in {self.timezone}, "
                        "so it cannot be rolled up: reduce the rows themselves"
                    )

    @cached_property
    def plan(self) -> Plan:
        outputs = {name: stream.node for name, stream in self.outputs.items()}
        keys = {stream.node: stream.key for stream in self.outputs.values()}
        timing = self.lateness, self.idle, self.max_ahead, self.timezone
        return Plan(self.name, outputs, in_order(outputs.values()), keys, *timing)

    def worker(
        self, *, http: int | str | None = None, stuck_after: Duration = "1m", **options: Any
    ) -> "ServiceWorker":
        """A worker to `run` and to `stop`. The options are those of `docs/api.md`."""
        from streamjoin.runtime.context import Context
        from streamjoin.runtime.options import Options
        from streamjoin.service.worker import ServiceWorker

        return ServiceWorker(Context.of(self.plan, Options(**options)), http, stuck_after)

    def start(self, **options: Any) -> "Running":
        """The job, running for the length of an `async with`. `async for` reads its results."""
        from streamjoin.service.running import Running

        return Running(self.worker, self.outputs, options)

    async def serve(self, **options: Any) -> "Counts":
        """Run until the input ends. Cancelling stops the job cleanly, with a snapshot."""
        worker = self.worker(**options)
        running = asyncio.create_task(worker.run())
        try:
            await asyncio.shield(running)
        except asyncio.CancelledError:
            worker.stop()
            await asyncio.gather(running, return_exceptions=True)
            raise
        return worker.context.stats.counts

    def run(self, **options: Any) -> "Counts":
        """`serve`, from code that is not asynchronous."""
        counts: Counts = _wait_for(self.serve(**options))
        return counts

    def collect(self, **inputs: Any) -> Results:
        """Run on DataFrames (Polars or pandas) or files, given by name, and return DataFrames."""
        sinks, rejects = {name: FrameSink() for name in self.outputs}, FrameSink(Rejects.empty())
        self.run(inputs=inputs, outputs=sinks, rejects=rejects, until_end=True)
        results = Results({name: sink.frame() for name, sink in sinks.items()})
        results.rejects = rejects.frame()
        return results


def _wait_for(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        # A notebook's event loop is already running, so ours needs a thread of its own.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()
    return asyncio.run(work)
