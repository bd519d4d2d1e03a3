"""Quix Streams: `quix_job.py WORKLOAD BROKER OUTPUT TRAFFIC COMMIT_SECONDS`, once for each core.

A message's Kafka timestamp is its event time.
"""

import os
import sys
from datetime import UTC, datetime
from typing import Any

from quixstreams import Application
from quixstreams.dataframe import StreamingDataFrame
from quixstreams.dataframe.windows import Count, Max, Mean, Min

Row = dict[str, Any]

LATENESS_MS = 60_000
workload, broker, output, traffic, commit_seconds = sys.argv[1:]
app = Application(
    broker_address=broker,
    consumer_group=output,
    auto_offset_reset="earliest",
    processing_guarantee="exactly-once",
    commit_interval=float(commit_seconds),
    state_dir=f"quix-{os.getpid()}",
    # Quix pauses partitions to keep its inputs in step, and the default waits then leave it idle.
    consumer_poll_timeout=0.05,
    max_partition_buffer_size=50_000,
    consumer_extra_config={
        "enable.metrics.push": False,
        "fetch.queue.backoff.ms": 10,
        "fetch.wait.max.ms": 10,
    },
    producer_extra_config={"enable.metrics.push": False, "linger.ms": 20},
    loglevel="WARNING",
)


def from_field(row: Row) -> Row:
    time = round(datetime.fromisoformat(row["ts"]).timestamp() * 1000)
    return {"sensor": row["sensor"], "ts": time, "value": row["reading"]["value"]}


def with_iso_times(row: Row) -> Row:
    times = (name for name in row if name.endswith(("ts", "_start", "_end")))
    return row | {name: datetime.fromtimestamp(row[name] / 1000, UTC).isoformat() for name in times}


def read(name: str) -> StreamingDataFrame:
    rows = app.dataframe(app.topic(name))
    return rows.apply(from_field) if traffic == "field" else rows


def join(left: StreamingDataFrame, name: str) -> StreamingDataFrame:
    time, value = f"{name}_ts", f"{name}_value"

    def merge(row: Row, other: Row) -> Row:
        return {**row, "ts": max(row["ts"], other["ts"]), time: other["ts"], value: other["value"]}

    return left.join_interval(
        read(name), on_merge=merge, backward_ms=500, forward_ms=500, grace_ms=LATENESS_MS, name=name
    )


def two_way_join() -> StreamingDataFrame:
    def named(row: Row) -> Row:
        return {
            "sensor": row["sensor"],
            "ts": row["ts"],
            "a_ts": row["ts"],
            "a_value": row["value"],
        }

    return join(read("a").apply(named), "b")


def windows(rows: StreamingDataFrame, column: str) -> StreamingDataFrame:
    def named(window: Row, key: bytes, *_: object) -> Row:
        bounds = {"window_start": window.pop("start"), "window_end": window.pop("end")}
        return {"sensor": key.decode(), **bounds, **window}

    return (
        rows.hopping_window(duration_ms=60_000, step_ms=10_000, grace_ms=LATENESS_MS)
        .agg(count=Count(), value_mean=Mean(column), value_min=Min(column), value_max=Max(column))
        .final(closing_strategy="partition")
        .apply(named, metadata=True)
    )


match workload:
    case "join":
        results = two_way_join()
    case "join3":
        results = join(two_way_join(), "c").filter(
            lambda row: row["ts"] - min(row["a_ts"], row["b_ts"], row["c_ts"]) <= 500
        )
    case "window":
        results = windows(read("a"), "value")
    case _:
        results = windows(two_way_join(), "a_value")

if traffic == "field":
    results = results.apply(with_iso_times)
results.to_topic(app.topic(output))
app.run()
