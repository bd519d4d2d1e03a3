"""The commands that make input: `simulate` and `replay`."""

import logging
import math
import time as clock
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

import click

import streamjoin as sj
from streamjoin.cli import options, reading
from streamjoin.cli.execute import run_until_stopped, serve
from streamjoin.cli.options import duration
from streamjoin.connectors.locations import Topic, topic_at
from streamjoin.errors import JobError, checking
from streamjoin.formats.names import listed

log = logging.getLogger("streamjoin")

_partitions = click.option(
    "--partitions", type=click.IntRange(1), metavar="N", help="Partitions, if the topic is new."
)


def _until_cancelled(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    import asyncio

    running: list[asyncio.Task[None]] = []

    async def watched() -> None:
        running.append(asyncio.create_task(work()))
        with suppress(asyncio.CancelledError):
            await running[0]

    run_until_stopped(watched, lambda: running[0].cancel())


@click.command()
@click.argument("quantities", metavar="[QUANTITY]...", nargs=-1)
@click.option("--brokers", metavar="HOST:PORT,...", help="Send each quantity to its own topic.")
@options.output
@click.option(
    "--rows", type=click.IntRange(1), metavar="N", help="Rows of each quantity. Default: no end."
)
@click.option(
    "--rate", metavar="N|max", help="Rows a second. Default: max with --rows, else real time."
)
@click.option("--rooms", type=int, default=4, metavar="N", show_default=True)
@click.option(
    "--per-room", type=int, default=1, metavar="N", show_default=True, help="Sensors in each room."
)
@duration("--every", "The time between a sensor's readings.", "1s")
@click.option(
    "--start", metavar="TIME", help="Default: now, or 2026-01-01 if faster than real time."
)
@click.option("--seed", type=int, default=0, metavar="N", show_default=True)
@click.option(
    "--noise", type=float, default=1.0, metavar="X", help="A multiple of the usual noise."
)
@click.option("--drift", type=float, default=0.0, metavar="X", help="Typical drift in a day.")
@click.option(
    "--dropouts", type=float, default=0.0, metavar="SHARE", help="The share of readings lost."
)
@click.option(
    "--duplicates",
    type=float,
    default=0.0,
    metavar="SHARE",
    help="The share of readings sent twice.",
)
@duration("--delay", "The time from taking a reading to sending it.", "0s")
@duration("--disorder", "The most that a reading is delayed further.", "0s")
@click.option(
    "--outages",
    type=float,
    default=0.0,
    metavar="SHARE",
    help="The share of the time that a sensor is offline. It then sends its buffer.",
)
@duration("--outage", "How long it is offline at a time.", "10m")
@_partitions
@click.option(
    "--placement",
    type=click.Choice(["hash", "range", "round-robin", "range-round-robin"]),
    default="hash",
    help="How rooms are assigned to partitions. Default: hash.",
)
def simulate(
    quantities: Sequence[str],
    brokers: str | None,
    output: str,
    rows: int | None,
    rate: str | None,
    start: str | None,
    partitions: int | None,
    placement: str,
    **settings: Any,
) -> None:
    """Simulate sensors: temperature (the default), humidity and air_quality.

    Rows are {room, sensor, ts, value}, keyed by room.

    \b
    Examples:
      streamjoin simulate temperature --rows 10000 -o temperature.jsonl
      streamjoin simulate temperature humidity --brokers localhost:9092
      streamjoin simulate air_quality --rooms 1000 --rate max --rows 5000000 --disorder 5s \\
          --partitions 4 --placement round-robin -o kafka://localhost:9092/air
    """
    import asyncio

    from streamjoin.cli import feeding
    from streamjoin.formats import times
    from streamjoin.windows.durations import nanoseconds

    if brokers and output != "-":
        raise JobError("give --brokers for a topic for each quantity, or -o for one output")
    speed = math.inf if rate is None else options.speed("--rate", rate)
    with checking():
        for name in ("every", "delay", "disorder", "outage"):
            settings[name] = nanoseconds(settings[name], name) // 1_000_000
        natural = settings["rooms"] * settings["per_room"] * 1_000 / max(settings["every"], 1)
        if start is not None:
            settings["start"] = times.instant("--start", start, "UTC") // 1_000_000
        elif (rate is None and rows is None) or speed <= natural:
            settings["start"] = int(clock.time()) * 1_000
        kinds = [
            sj.Sensors(each, **settings) for each in dict.fromkeys(quantities or ["temperature"])
        ]
    places = [Topic(brokers, each.quantity) if brokers else output for each in kinds]
    if rows is None and feeding.sink_at(places[0])[0].needs_end:
        raise JobError(f"give --rows, or {output} would never be whole")
    sent: Counter[str] = Counter()

    async def work() -> None:
        async with AsyncExitStack() as stack:
            sinks = {
                p: await stack.enter_async_context(feeding.open_sink(p, partitions))
                for p in set(places)
            }
            outputs = [
                (sensors, sinks[place]) for sensors, place in zip(kinds, places, strict=True)
            ]
            # Without --rows, Ctrl-C is the normal end, so what was sent must still be flushed.
            with suppress(*([asyncio.CancelledError] if rows is None else [])):
                await feeding.simulate(outputs, sent, rows=rows, rate=speed, placement=placement)
        log.info("%s rows sent", f"{sent.total():,}")

    _until_cancelled(work)


@click.command()
@click.argument("recording", metavar="FILE...", nargs=-1, required=True)
@click.option("--time", metavar="COLS", required=True, help="Event time, in one column or several.")
@click.option("--key", metavar="COLS", help="The messages' key, which chooses their partition.")
@click.option("--speed", metavar="X|max", default="1", help="A multiple of real time. Default: 1.")
@options.output
@_partitions
@options.timezone
@reading.file_forms
@options.rejects
def replay(
    recording: Sequence[str],
    time: str,
    key: str | None,
    speed: str,
    output: str,
    partitions: int | None,
    timezone: str | None,
    **settings: Any,
) -> None:
    """Play a recorded file into a topic or MQTT, in time order. Its rows keep their times.

    \b
    Examples:
      streamjoin replay day.csv --time ts --key room --speed 60 -o kafka://localhost:9092/temperature
      streamjoin replay temperature.jsonl --time ts --speed max
    """
    from streamjoin.cli import feeding
    from streamjoin.runtime.binding import check_apart

    pace = options.speed("--speed", speed)
    (name, source), *_ = reading.named_inputs(reading.as_one(recording))
    if any(map(topic_at, source)):
        raise JobError("replay plays a file, not a topic")
    paced = feeding.Paced(pace)
    job = feeding.in_time_order(
        sj.source(name, key=key and listed(key), time=listed(time)),
        timezone or "UTC",
    )
    worker = job.worker(inputs={name: source}, outputs={job.name: paced}, **settings)
    binding = worker.context.binding
    check_apart(binding.inputs.values(), [feeding.sink_at(output)[0], binding.rejects])

    async def work() -> None:
        async with feeding.open_sink(output, partitions) as paced.sink:
            await serve(worker)

    _until_cancelled(work)
