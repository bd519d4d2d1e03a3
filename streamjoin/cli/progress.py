"""A line of progress on a terminal."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from streamjoin.cli import logs
from streamjoin.runtime.binding import Until
from streamjoin.runtime.context import Context
from streamjoin.runtime.stats import moment


@asynccontextmanager
async def showing(context: Context) -> AsyncIterator[None]:
    results_shown = any(sink.on_terminal for sink in context.binding.outputs.values())
    if results_shown or logs.is_json() or not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    text = TextColumn("{task.description}", markup=False)
    bar = BarColumn(bar_width=12)
    with Progress(
        bar,
        TimeElapsedColumn(),
        text,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as progress:
        line = progress.add_task("starting", total=None)

        async def update() -> None:
            stats, before, then = context.stats, 0, time.monotonic()
            while True:
                await asyncio.sleep(0.5)
                rows, now, tasks = (
                    stats.counts.rows_in.total(),
                    time.monotonic(),
                    stats.tasks.values(),
                )
                parts = [f"{rows:,} in ({(rows - before) / (now - then):,.0f}/s)"]
                parts += [
                    f"{stats.counts.rows_out.total():,} out",
                    f"{stats.counts.rejects.total():,} rejected",
                ]
                if context.binding.until is Until.STOPPED and tasks:
                    parts.append(f"lag {sum(task['lag'] for task in tasks):,}")
                    parts.append(f"watermark {moment(min(task['watermark'] for task in tasks))}")
                elif tasks:
                    done, total = sum(task["read"] for task in tasks), context.binding.length()
                    # The length of a compressed file is not known, and its bar must not stop.
                    progress.update(line, completed=done, total=max(total, done * 1.1))
                progress.update(line, description=", ".join(parts))
                before, then = rows, now

        updating = asyncio.create_task(update())
        try:
            yield
        finally:
            updating.cancel()
