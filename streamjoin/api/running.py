"""Running a plan from Python."""

import asyncio
from collections.abc import Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import polars as pl

from streamjoin.connectors.files.sinks import FrameSink
from streamjoin.data import columns
from streamjoin.plan.plan import Plan
from streamjoin.plan.schema import Schema
from streamjoin.runtime.context import Context
from streamjoin.runtime.options import Options
from streamjoin.runtime.stats import Counts
from streamjoin.service.worker import ServiceWorker

_Result = TypeVar("_Result")


def worker(plan: Plan, options: Options) -> ServiceWorker:
    return ServiceWorker(Context.of(plan, options))


async def serve(plan: Plan, options: Options) -> Counts:
    own = worker(plan, options)
    running = asyncio.create_task(own.run())
    try:
        await asyncio.shield(running)
    except asyncio.CancelledError:
        own.stop()
        await asyncio.gather(running, return_exceptions=True)
        raise
    return own.context.stats.counts


def wait_for(work: Coroutine[Any, Any, _Result]) -> _Result:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        # A notebook's event loop is already running, so ours needs a thread of its own.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()
    return asyncio.run(work)


def collect(
    plan: Plan, inputs: Mapping[str, Any], rejects: FrameSink | None = None
) -> dict[str, pl.DataFrame]:
    sinks = {name: FrameSink() for name in plan.outputs}
    wait_for(serve(plan, Options(inputs=inputs, outputs=sinks, rejects=rejects, until_end=True)))
    return {name: _typed(sink.frame(), plan.outputs[name].schema) for name, sink in sinks.items()}


def _typed(rows: pl.DataFrame, schema: Schema) -> pl.DataFrame:
    """Give a result without rows the plan's column types, and text where the plan has none."""
    if len(rows):
        return rows
    planned = {n: f.dtype for n, f in schema.fields.items() if f.dtype not in (None, pl.Null)}
    types = (dict.fromkeys(schema.fields, pl.Null()) if not rows.width else {}) | rows.schema
    found = {n: planned.get(n) or pl.String() if t == pl.Null else t for n, t in types.items()}
    return columns.plain(pl.DataFrame(schema=found))
