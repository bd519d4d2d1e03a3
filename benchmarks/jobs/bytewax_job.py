"""Bytewax: `bytewax_job.py WORKLOAD INPUT_FOLDER OUTPUT_FOLDER`."""

import os
import socket
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import bytewax.operators as op
import orjson
from bytewax.connectors.files import FileSink, FileSource
from bytewax.dataflow import Dataflow, Stream
from bytewax.operators.windowing import EventClock, SlidingWindower, fold_window
from bytewax.run import cli_main
from interval_join import Row, SensorJoin

EPOCH = datetime.fromtimestamp(0, UTC)
Totals = tuple[int, float, float, float]

workload, source, output = sys.argv[1:]
flow = Dataflow("benchmark")


def read(name: str) -> Stream[tuple[str, tuple[str, Row]]]:
    """Each reading under its sensor, with the name of its input."""
    lines = op.input(f"read_{name}", flow, FileSource(Path(source, f"{name}.jsonl"), 10_000))
    return op.flat_map_batch(
        f"decode_{name}",
        lines,
        lambda batch: [(row["sensor"], (name, row)) for row in map(orjson.loads, batch)],
    )


def join(inputs: str) -> Stream[tuple[str, Row]]:
    def step(state: SensorJoin | None, item: tuple[str, Row]) -> tuple[SensorJoin, list[Row]]:
        state = state or SensorJoin(inputs)
        name, row = item
        return state, state.add(name, row["sensor"], (row["ts"], row["ts"], row["value"]))

    return op.stateful_flat_map("join", op.merge("inputs", *map(read, inputs)), step)


def windows(rows: Stream[tuple[str, Row]], column: str) -> Stream[tuple[str, Row]]:
    def add(totals: Totals, row: Row) -> Totals:
        value = row[column]
        return totals[0] + 1, totals[1] + value, min(totals[2], value), max(totals[3], value)

    def merge(one: Totals, other: Totals) -> Totals:
        return one[0] + other[0], one[1] + other[1], min(one[2], other[2]), max(one[3], other[3])

    def finish(item: tuple[str, tuple[int, Totals]]) -> tuple[str, Row]:
        sensor, (number, (count, total, low, high)) = item
        return sensor, {
            "sensor": sensor,
            "window_start": number * 10_000,
            "window_end": number * 10_000 + 60_000,
            "count": count,
            "value_mean": total / count,
            "value_min": low,
            "value_max": high,
        }

    # A stopped system clock, or the time spent on a backlog would make its rows late.
    clock = EventClock(
        lambda row: datetime.fromtimestamp(row["ts"] / 1000, UTC),
        wait_for_system_duration=timedelta(seconds=1),
        now_getter=lambda: EPOCH,
        to_system_utc=lambda _: None,
    )
    sliding = SlidingWindower(timedelta(seconds=60), timedelta(seconds=10), align_to=EPOCH)
    empty = (0, 0.0, float("inf"), float("-inf"))
    folded = fold_window("windows", rows, clock, sliding, lambda: empty, add, merge, ordered=False)
    return op.map("finish", folded.down, finish)


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


match workload:
    case "join":
        results = join("ab")
    case "join3":
        results = join("abc")
    case "window":
        results = windows(op.map_value("rows", read("a"), lambda item: item[1]), "value")
    case _:
        results = windows(join("ab"), "a_value")

lines = op.flat_map_batch(
    "encode", results, lambda batch: [("", orjson.dumps(row).decode()) for _, row in batch]
)
op.output("write", lines, FileSink(Path(output, "out.jsonl")))
os.environ.pop("BYTEWAX_DATAFLOW_API_ENABLED", None)  # Its web server would bind all interfaces.
if workload in ("join", "join3"):
    # A second process gains a join no more than it costs to pickle the rows between them.
    cli_main(flow)
else:
    addresses = [free_address(), free_address()]
    child = os.fork()
    cli_main(flow, process_id=0 if child else 1, addresses=addresses)
    if child:
        os.waitpid(child, 0)
