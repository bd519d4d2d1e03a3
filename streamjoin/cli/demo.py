"""`streamjoin demo`: simulated sensors, a join and running aggregates, on topics in memory."""

import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from itertools import count
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import click

import streamjoin as sj
from streamjoin.cli import logs, options
from streamjoin.cli.execute import run_until_stopped
from streamjoin.service.addresses import Address, address

if TYPE_CHECKING:
    import asyncio

    import polars as pl

_ROOMS = 6
_SECONDS, _STEPS_A_SECOND = 7, 5
# Each step of the demo is this much of the sensors' day, in seconds.
_STEP = 600
_STEPS_BETWEEN_FAULTS = 12
_RETRACTIONS = "comfort.retractions", "so_far.retractions"


def demo_job() -> "sj.Job":
    temperature = sj.source("temperature", key="room", time="ts")
    humidity = sj.source("humidity", key="room", time="ts")
    paired = sj.join(temperature, humidity, within="500ms")
    warmth, damp = sj.mean("temperature_value"), sj.max("humidity_value")
    outputs = {
        "comfort": paired.reduce("30m", slide="10m", warmth=warmth, damp=damp),
        "so_far": paired.reduce("all", slide="10m", pairs=sj.count(), warmth=warmth),
    }
    return sj.Job("demo", outputs, idle="1h", correct_for="3h")


def _stretches(sensors: "sj.Sensors") -> Iterator["pl.DataFrame"]:
    """The readings that arrive in each step, without end."""
    import polars as pl

    blocks, until = sensors.blocks(), sensors.start
    readings = next(blocks)
    while True:
        until += _STEP * 1_000
        while readings["arrival"][-1] < until:
            readings = pl.concat([readings, next(blocks)])
        arrived = readings["arrival"].search_sorted(until)
        yield readings.head(arrived).drop("arrival", "room number")
        readings = readings.slice(arrived)


async def _steps(topics: "sj.MemoryTopics", *, live: bool) -> AsyncIterator[int]:
    start = topics.cluster.now() // 1_000_000
    feeds = {
        name: _stretches(
            sj.Sensors(
                name,
                _ROOMS,
                start=start,
                dropouts=0.02,
                disorder=5_000,
                outages=0.04 * live,
                outage=2_400_000,
            )
        )
        for name in ("temperature", "humidity")
    }
    for step in count(1) if live else range(1, _SECONDS * _STEPS_A_SECOND + 1):
        await topics.advance(f"{_STEP}s")
        for name, stretches in feeds.items():
            await topics.send(name, next(stretches))
        if live and step % _STEPS_BETWEEN_FAULTS == 0:
            await topics.send("temperature", [_faulty(step, topics.cluster.now() // 1_000_000)])
        yield step
        # Topics in memory have no retention of their own.
        for name in (*feeds, "comfort", "so_far", "comfort.rejects", *_RETRACTIONS):
            extents = await topics.cluster.extents(name)
            await topics.cluster.delete_before(name, 0, extents[0].stable_end)


def _faulty(step: int, now: int) -> dict[str, Any] | str:
    """What real sensors also send, so that the page has rejects to show."""
    faults: list[dict[str, Any] | str] = [
        {"room": "room-2", "ts": now - 86_400_000, "value": 20.5},
        '{"room": "room-5", "ts": 17',
        {"ts": now, "value": 22.1},
    ]
    return faults[step // _STEPS_BETWEEN_FAULTS % len(faults)]


def _table(recent: dict[str, Any], so_far: dict[str, Any]) -> Any:
    from rich.table import Table

    table = Table("room", "up to", "30 min mean", "30 min max damp", "pairs so far", "mean so far")
    for room in sorted(recent.keys() & so_far.keys()):
        table.add_row(
            room,
            f"{datetime.fromtimestamp(recent[room]['window_end'] / 1_000, UTC):%H:%M}",
            f"{recent[room]['warmth']:.1f} °C",
            f"{recent[room]['damp']:.0f} %",
            f"{so_far[room]['pairs']:,}",
            f"{so_far[room]['warmth']:.1f} °C",
        )
    return table


async def _watch(topics: "sj.MemoryTopics", stopped: "asyncio.Event", *, live: bool) -> None:
    import asyncio

    from rich.live import Live

    latest: dict[str, dict[str, Any]] = {"comfort": {}, "so_far": {}}
    due = time.monotonic()
    with Live(auto_refresh=False) as display:
        async for step in _steps(topics, live=live):
            for name, rooms in latest.items():
                # A correction of an earlier window is not the latest news.
                rows = sorted([*rooms.values(), *topics.rows(name)], key=itemgetter("window_end"))
                rooms |= {row["room"]: row for row in rows}
            table = _table(*latest.values())
            display.update(table, refresh=True)
            if not display.console.is_terminal and step % (2 * _STEPS_A_SECOND) == 0:
                display.console.print(table)
            # A live demo begins at the same pace, so that its chart soon has something to show.
            slowly = step > _SECONDS * _STEPS_A_SECOND
            due = max(due + (1 if slowly else 1 / _STEPS_A_SECOND), time.monotonic())
            await asyncio.sleep(due - time.monotonic())
            if stopped.is_set():
                return


async def _show(stopped: "asyncio.Event", http: Address | None, *, live: bool) -> None:
    morning = datetime(2026, 1, 1, 6, tzinfo=UTC)
    click.echo("Simulated sensors → two topics → join by room within 500 ms → aggregates", err=True)
    # The log of which worker runs which task is noise here, where there is only one.
    logs.log.addFilter(lambda record: record.module != "worker" or record.levelno > logging.INFO)
    async with sj.in_memory(demo_job(), now=morning) as topics, AsyncExitStack() as stack:
        if http:
            from streamjoin.service.health import Health
            from streamjoin.service.web import serving

            await stack.enter_async_context(serving(Health(topics.worker), http))
        await _watch(topics, stopped, live=live)
        click.echo(f"\n{topics.worker.context.stats.summary()}", err=True)


@click.command()
@click.option("--live", is_flag=True, help="Run until stopped, as --http also does.")
@options.http
def demo(live: bool, http: str | None) -> None:
    """Watch simulated sensors being joined and aggregated, with no Kafka needed.

    \b
    Examples:
      streamjoin demo
      streamjoin demo --live --http 8080
    """
    import asyncio

    stopped, page = asyncio.Event(), None if http is None else address(http)
    run_until_stopped(lambda: _show(stopped, page, live=live or bool(page)), stopped.set)
