"""Pathway: `pathway_job.py WORKLOAD INPUT_FOLDER OUTPUT_FOLDER`."""

import os
import sys

# Read on import.
os.environ["PATHWAY_THREADS"] = "2"

import pathway as pw

# Pathway sends telemetry only with a licence key or a monitoring server.
pw.set_license_key(None)
pw.set_monitoring_config(server_endpoint=None)

workload, source, output = sys.argv[1:]
WITHIN = pw.temporal.interval(-500, 500)


class Reading(pw.Schema):
    sensor: str
    ts: int
    value: float


def read(name: str) -> pw.Table:
    # In streaming mode it would watch the file for ever.
    return pw.io.jsonlines.read(f"{source}/{name}.jsonl", schema=Reading, mode="static")


def later(one: pw.ColumnExpression, other: pw.ColumnExpression) -> pw.ColumnExpression:
    return pw.if_else(one > other, one, other)


def join() -> pw.Table:
    a, b = read("a"), read("b")
    return a.interval_join(b, a.ts, b.ts, WITHIN, a.sensor == b.sensor).select(
        a.sensor, ts=later(a.ts, b.ts), a_ts=a.ts, a_value=a.value, b_ts=b.ts, b_value=b.value
    )


def three_way_join() -> pw.Table:
    ab, c = join(), read("c")
    return (
        ab.interval_join(c, ab.a_ts, c.ts, WITHIN, ab.sensor == c.sensor)
        .select(*pw.left.without("ts"), ts=later(ab.ts, c.ts), c_ts=c.ts, c_value=c.value)
        .filter(abs(pw.this.c_ts - pw.this.b_ts) <= 500)
    )


def windows(rows: pw.Table, column: str) -> pw.Table:
    sliding = pw.temporal.sliding(hop=10_000, duration=60_000)
    return rows.windowby(rows.ts, window=sliding, instance=rows.sensor).reduce(
        sensor=pw.this._pw_instance,
        window_start=pw.this._pw_window_start,
        window_end=pw.this._pw_window_end,
        count=pw.reducers.count(),
        value_mean=pw.reducers.avg(pw.this[column]),
        value_min=pw.reducers.min(pw.this[column]),
        value_max=pw.reducers.max(pw.this[column]),
    )


match workload:
    case "join":
        results = join()
    case "join3":
        results = three_way_join()
    case "window":
        results = windows(read("a"), "value")
    case _:
        results = windows(join(), "a_value")

pw.io.jsonlines.write(results, f"{output}/out.jsonl")
pw.run(monitoring_level=pw.MonitoringLevel.NONE, with_http_server=False)
