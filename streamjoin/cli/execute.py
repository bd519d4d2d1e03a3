"""Running a declared job from the command line: its settings, signals, workers and progress."""

import gc
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from streamjoin.cli import logs, options
from streamjoin.errors import JobError
from streamjoin.service.addresses import Address

if TYPE_CHECKING:
    from streamjoin.api.job import Job
    from streamjoin.runtime.worker import Worker

log = logging.getLogger("streamjoin")

_OF_THE_JOB = ("name", "lateness", "idle", "max_ahead", "timezone", "correct_for", "origin")
# How long a run may take to stop after a signal: longer if it stores a snapshot first.
_SECONDS_TO_STOP, _SECONDS_TO_STORE = 8, 28


def execute(job: "Job", settings: dict[str, Any], **places: Any) -> None:
    given = {name: value for name, value in settings.items() if value is not None}
    for name, _, length in (each.rpartition("=") for each in given.pop("lateness", ())):
        if name:
            given.setdefault("input_lateness", {})[name] = length
        else:
            given["lateness"] = length
    job = replace(job, **{name: given.pop(name) for name in _OF_THE_JOB if name in given})
    workers, dry_run = given.pop("workers", 1), given.pop("dry_run", False)
    given.setdefault("parallelism", workers)
    if "max_state" in given:
        given["max_state"] = options.size(given["max_state"])
    if "correct_budget" in given:
        given["correct_budget"] = options.size(given["correct_budget"], "--correct-budget")
    if places_given := given.pop("retractions", None):
        split = (re.fullmatch(r"(?:([\w.-]+)=)?(.*)", each, re.S) for each in places_given)
        given["retractions"] = {each[1] or "": each[2] for each in split if each}
    if (load := click.get_current_context().obj) is not None:
        from streamjoin.plan.explain import explain
        from streamjoin.plan.optimiser import optimise
        from streamjoin.runtime.options import Options
        from streamjoin.runtime.requests import configured

        tasks = given["parallelism"]
        plan = optimise(configured(job.plan, Options(**given)), resumes=tasks > 1)
        click.echo(explain(plan, parallelism=tasks, **load))
        return
    worker = job.worker(**places, **given)
    logs.about["job"] = job.name
    if dry_run:
        import asyncio

        from streamjoin.runtime.control import rehearse

        click.echo("\n".join(asyncio.run(rehearse(worker.context))))
    elif workers == 1:
        patience = _SECONDS_TO_STORE if worker.context.binding.resumable else _SECONDS_TO_STOP
        run_until_stopped(lambda: serve(worker), worker.stop, patience)
    elif "state" in given:
        raise JobError("--state is one process's folder: for --workers, store the job in Kafka")
    elif worker.context.binding.resumable:
        sys.exit(_start_workers(workers, given["parallelism"], worker.address))
    else:
        raise JobError("workers are for jobs from topics to topics; others use every core as it is")


async def serve(worker: "Worker") -> None:
    from streamjoin.cli.progress import showing

    async with showing(worker.context):
        await worker.run()
    stats = worker.context.stats
    log.info("%s", stats.summary(), extra={"fields": vars(stats.counts)})


def run_until_stopped(
    work: Callable[[], Coroutine[Any, Any, None]],
    stop: Callable[[], object],
    patience: float = _SECONDS_TO_STOP,
) -> None:
    """The first SIGINT or SIGTERM calls `stop`, and the second ends the process.

    The process also ends if stopping takes over `patience` seconds, as when stderr is a full pipe.
    """
    import asyncio

    watchdog = threading.Timer(patience, os._exit, [1])
    watchdog.daemon = True

    def handle_signals(handler: Callable[..., None] | signal.Handlers) -> None:
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, handler)

    async def watched() -> None:
        loop = asyncio.get_running_loop()

        def on_signal(*_: object) -> None:
            handle_signals(signal.SIG_DFL)
            watchdog.start()
            loop.call_soon_threadsafe(stop)

        handle_signals(on_signal)
        try:
            await work()
        finally:
            # `on_signal` needs the loop, which is about to close.
            handle_signals(signal.SIG_DFL)

    # What the imports made lives until the end, so the collector need never look at it.
    gc.freeze()
    gc.set_threshold(2_000)
    # A thread that comes back from a kernel should not wait long for one that reads messages.
    sys.setswitchinterval(0.001)
    try:
        asyncio.run(watched())
    finally:
        watchdog.cancel()


def _start_workers(count: int, parallelism: int, http: Address | None) -> int:
    """Run this same command in several processes. If one fails, the others are stopped."""
    import subprocess
    import time

    command = [sys.executable, "-m", "streamjoin", *sys.argv[1:]]
    command += ["--workers", "1", "--parallelism", str(parallelism)]
    # Each has a page of its own, on the ports from the given one up.
    pages = [
        ["--http", str(Address(http.host, http.port and http.port + number))] if http else []
        for number in range(count)
    ]
    # In a group of their own, they get a terminal's Ctrl-C once, from us.
    children = [
        subprocess.Popen(command + page, process_group=0, env=os.environ | {"TERM": "dumb"})
        for page in pages
    ]

    def stop(*_: object) -> None:
        for child in children:
            child.terminate()

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    while None in (codes := [child.poll() for child in children]):
        # A worker that was killed (a negative code) is no failure: the others take its tasks.
        if any(code and code > 0 for code in codes):
            stop()
            return max(child.wait() for child in children)
        time.sleep(0.1)
    return max(code or 0 for code in codes) or int(0 not in codes and codes[0] != -signal.SIGTERM)
