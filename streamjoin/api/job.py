"""A job: named outputs, how it keeps time, and the ways to run it."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import polars as pl

from streamjoin.api import running
from streamjoin.api.arguments import checked, checked_fields, taking
from streamjoin.api.stream import Stream
from streamjoin.connectors.files.sinks import FrameSink
from streamjoin.data.batch import Rejects
from streamjoin.errors import JobError, checking
from streamjoin.plan import explain as explaining
from streamjoin.plan.nodes import in_order
from streamjoin.plan.optimiser import optimise, with_origin
from streamjoin.plan.plan import CORRECT_FOR, Plan
from streamjoin.runtime.options import Options
from streamjoin.runtime.stats import Counts
from streamjoin.service.running import Running
from streamjoin.service.worker import ServiceWorker
from streamjoin.windows.durations import Duration
from streamjoin.windows.kinds import Window


class Results(dict[str, pl.DataFrame]):
    """Each output's rows by its name, and the rows that were rejected."""

    rejects: pl.DataFrame


@checked_fields
@dataclass(frozen=True)
class Job:
    """`name` is the identity under which it resumes on Kafka."""

    name: str
    outputs: Mapping[str, Stream]
    _: KW_ONLY
    # How long results wait for rows that are out of order.
    lateness: Duration = "1m"
    # How long a partition may be empty before it stops holding the others back.
    idle: Duration = "1m"
    # How far ahead of the clock a row may be stamped, and still count.
    max_ahead: Duration = "1h"
    # The zone of times without an offset, of calendar windows, and of the times written.
    timezone: str = "UTC"
    # How far behind the watermark a row still counts, by correcting results. 0 rejects it.
    correct_for: Duration = CORRECT_FOR
    # Where time windows start: "epoch", or a local time such as "06:00". By default, midnight.
    origin: str | None = None
    plan: Plan = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", self.name):
            raise JobError(
                f"{self.name!r} cannot name a job, which takes letters, digits and . _ -"
            )
        streams = self.outputs.values()
        if (
            not streams
            or not all(isinstance(each, Stream) for each in streams)
            or "" in self.outputs
        ):
            raise JobError('a job needs its outputs by name, as in outputs={"hourly": stream}')
        nodes = {name: stream.node for name, stream in self.outputs.items()}
        if self.origin is not None:
            with checking():
                Window.of("1h", origin=self.origin)
            nodes = dict(
                with_origin(Plan(self.name, nodes, in_order(nodes.values())), self.origin).outputs
            )
        timing = {
            name: getattr(self, name)
            for name in ("lateness", "idle", "max_ahead", "timezone", "correct_for")
        }
        object.__setattr__(self, "plan", Plan.of(self.name, nodes, **timing))

    @taking(Options)
    def worker(self, options: Options) -> ServiceWorker:
        """A worker to `run` and to `stop`."""
        return running.worker(self.plan, options)

    @taking(Options)
    def start(self, options: Options) -> Running:
        """The job, running for the length of an `async with`. `async for` reads its results."""
        return Running(self.plan, options)

    @taking(Options)
    async def serve(self, options: Options) -> Counts:
        """Run until the input ends. Cancelling stops the job cleanly, with a snapshot."""
        return await running.serve(self.plan, options)

    @taking(Options)
    def run(self, options: Options) -> Counts:
        """`serve`, from code that is not asynchronous."""
        return running.wait_for(running.serve(self.plan, options))

    def collect(self, **inputs: Any) -> Results:
        """Run on DataFrames (Polars or pandas) or files, given by name, and return DataFrames."""
        rejects = FrameSink(Rejects.empty())
        results = Results(running.collect(self.plan, inputs, rejects))
        results.rejects = rejects.frame()
        return results


@checked
def explain(job: Job, *, rate: float = 1_000, keys: int = 1_000, parallelism: int = 1) -> str:
    """`rate` is the rows a second of each input, spread evenly over `keys`."""
    return explaining.explain(optimise(job.plan, resumes=parallelism > 1), rate, keys, parallelism)
