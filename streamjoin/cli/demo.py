"""The main job, on topics in memory: sensors, a join, and running aggregates."""

import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any

import click

import streamjoin as sj

_ROOMS = 6
_SECONDS, _STEPS_A_SECOND = 7, 5
# Each step of the demo is this much of the sensors' day, in seconds.
_STEP = 600


def demo_job() -> "sj.Job":
    temperature = sj.source("temperature", key="room", time="ts")
    humidity = sj.source("humidity", key="room", time="ts")
    paired = sj.join(temperature, humidity, within="500ms")
    warmth, damp = sj.mean("temperature_value"), sj.max("humidity_value")
    outputs = {
        "comfort": paired.reduce("30m", slide="10m", warmth=warmth, damp=damp),
        "so_far": paired.reduce("all", slide="10m", pairs=sj.count(), warmth=warmth),
    }
    return sj.Job("demo", outputs, idle="1h")


async def _steps(topics: "sj.MemoryTopics") -> AsyncIterator[None]:
    steps, rows = _SECONDS * _STEPS_A_SECOND, _ROOMS * _STEP
    start = topics.cluster.now() // 1_000_000
    feeds = {
        name: sj.Sensors(name, _ROOMS, start=start, dropouts=0.02, disorder=5_000).frame(
            steps * rows
        )
        for name in ("temperature", "humidity")
    }
    for step in range(steps):
        for name, readings in feeds.items():
            some = readings.slice(step * rows, rows)
            topics.cluster.advance(max(some["ts"][-1] * 1_000_000 - topics.cluster.now(), 0))
            await topics.send(name, some)
        yield


def _latest(topics: "sj.MemoryTopics") -> list[list[str]]:
    recent, so_far = (
        {row["room"]: row for row in topics.rows(name)} for name in ("comfort", "so_far")
    )
    return [
        [
            room,
            f"{datetime.fromtimestamp(row['window_end'] / 1_000, UTC):%H:%M}",
            f"{row['warmth']:.1f} °C",
            f"{row['damp']:.0f} %",
            f"{so_far[room]['pairs']:,}",
            f"{so_far[room]['warmth']:.1f} °C",
        ]
        for room, row in sorted(recent.items())
        if room in so_far
    ]


async def _show() -> None:
    import asyncio

    from rich.live import Live
    from rich.table import Table

    headings = ["room", "up to", "30 min mean", "30 min max damp", "pairs so far", "mean so far"]
    morning = datetime(2026, 1, 1, 6, tzinfo=UTC)
    click.echo("Simulated sensors → two topics → join by room within 500 ms → aggregates", err=True)
    async with sj.in_memory(demo_job(), now=morning) as topics:
        with Live(auto_refresh=False) as live:
            step, due = 0, time.monotonic()
            async for _ in _steps(topics):
                table: Any = Table(*headings)
                for row in _latest(topics):
                    table.add_row(*row)
                live.update(table, refresh=True)
                step, due = step + 1, due + 1 / _STEPS_A_SECOND
                if not live.console.is_terminal and step % (2 * _STEPS_A_SECOND) == 0:
                    live.console.print(table)
                await asyncio.sleep(due - time.monotonic())
        click.echo(f"\n{topics.worker.context.stats.summary()}", err=True)


@click.command()
def demo() -> None:
    """Watch simulated sensors being joined and aggregated, with no Kafka needed.

    \b
    Example:
      streamjoin demo
    """
    import asyncio

    asyncio.run(_show())
