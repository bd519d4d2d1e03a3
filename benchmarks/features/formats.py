"""What the form of the input costs: bad rows, ISO times, CSV, Parquet, Avro and Protobuf.

One windowed reduce runs on the same readings in each form, and every result is checked against
Polars. Start-up, measured on a few rows, is taken off, since it would flatter every ratio.
"""

import io
import json
import math
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import confluent_kafka
import fastavro
import numpy as np
import polars as pl
from confluent_kafka.admin import AdminClient, NewTopic
from google.protobuf import descriptor_pb2, message_factory
from polars.testing import assert_frame_equal

from benchmarks.features import Rows
from benchmarks.inputs import readings
from benchmarks.timing import RunError, measure
from tools.broker import Broker

FILE_ROWS, TOPIC_ROWS, STARTUP_ROWS = 8_000_000, 3_000_000, 1_000
REPEATS = 3
REDUCE = ["--key", "sensor", "--time", "ts", "--window", "5m", "--agg", "count,sum:value"]
FIELDS = {"sensor": "string", "ts": "long", "value": "double"}
SCHEMA = {
    "type": "record",
    "name": "Reading",
    "fields": [{"name": name, "type": kind} for name, kind in FIELDS.items()],
}

# Writes readings into a folder. Returns the arguments that read them, and the rows that count.
Form = Callable[[pl.DataFrame, Path], tuple[list[str | Path], pl.DataFrame]]


def _file(name: str, write: Callable[[pl.DataFrame, Path], None]) -> Form:
    def form(rows: pl.DataFrame, folder: Path) -> tuple[list[str | Path], pl.DataFrame]:
        write(rows, folder / name)
        return [folder / name], rows

    return form


def _iso(rows: pl.DataFrame, path: Path) -> None:
    stamps = pl.col("ts").cast(pl.Datetime("ms")).dt.to_string("%Y-%m-%dT%H:%M:%S%.3fZ")
    rows.with_columns(stamps).write_ndjson(path)


def _lines(rows: pl.DataFrame) -> pl.Series:
    return rows.select(pl.struct(pl.all()).struct.json_encode()).to_series()


def _damaged(rows: pl.DataFrame, folder: Path) -> tuple[list[str | Path], pl.DataFrame]:
    """One row in a hundred is cut short, has no key, has no time, or has a word for its value."""
    fault, line = np.random.default_rng(0).integers(400, size=len(rows)), pl.col("line")
    damages = [
        line.str.head(30),
        line.str.replace(r'"sensor":"\w+",', ""),
        line.str.replace(r'"ts":\d+', '"ts":"soon"'),
        line.str.replace(r'"value":[^}]+', '"value":"hot"'),
    ]
    lines = _lines(rows).to_frame("line")
    for kind, damage in enumerate(damages):
        lines = lines.select(line=pl.when(pl.Series(fault == kind)).then(damage).otherwise(line))
    lines.write_csv(folder / "in.jsonl", include_header=False, quote_style="never")
    return [folder / "in.jsonl"], rows.filter(fault >= len(damages))


# Given readings and a folder: their messages, and the options that read them.
Encoder = Callable[[pl.DataFrame, Path], tuple[Iterable[str | bytes], list[str | Path]]]


def _json(rows: pl.DataFrame, _: Path) -> tuple[Iterable[str | bytes], list[str | Path]]:
    return _lines(rows), []


def _avro(rows: pl.DataFrame, folder: Path) -> tuple[Iterable[str | bytes], list[str | Path]]:
    schema = fastavro.parse_schema(SCHEMA)

    def encoded(row: dict[str, object]) -> bytes:
        fastavro.schemaless_writer(out := io.BytesIO(), schema, row)
        return out.getvalue()

    (path := folder / "reading.avsc").write_text(json.dumps(SCHEMA))
    return map(encoded, rows.iter_rows(named=True)), ["--avro-schema", path]


def _protobuf(rows: pl.DataFrame, folder: Path) -> tuple[Iterable[str | bytes], list[str | Path]]:
    fields = [
        {"name": name, "number": number, "type": f"TYPE_{kind.replace('long', 'int64').upper()}"}
        for number, (name, kind) in enumerate(FIELDS.items(), 1)
    ]
    file = {"name": "r", "syntax": "proto3", "message_type": [{"name": "Reading", "field": fields}]}
    files = descriptor_pb2.FileDescriptorSet(file=[file])
    (path := folder / "reading.desc").write_bytes(files.SerializeToString())
    reading = message_factory.GetMessages(files.file)["Reading"]
    messages = (reading(**row).SerializeToString() for row in rows.iter_rows(named=True))
    return messages, ["--proto-descriptor", path]


def _topic(broker: Broker, encode: Encoder) -> Form:
    def form(rows: pl.DataFrame, folder: Path) -> tuple[list[str | Path], pl.DataFrame]:
        topic = f"readings{encode.__name__}-{len(rows)}"
        settings = {"bootstrap.servers": broker.address, "enable.idempotence": True, "log_level": 0}
        producer = confluent_kafka.Producer(settings | {"queue.buffering.max.messages": 0})
        _create(settings, topic)
        messages, options = encode(rows, folder)
        for message in messages:
            producer.produce(topic, message)
        if producer.flush(120):
            raise RunError(f"could not fill {topic}")
        return [f"kafka://{broker.address}/{topic}", "--until-end", *options], rows

    return form


def _create(settings: dict[str, object], topic: str) -> None:
    admin = AdminClient(settings)
    admin.create_topics([NewTopic(topic, 1)])[topic].result()


def _seconds(form: Form, rows: pl.DataFrame) -> float:
    """The CPU time of the best of a few checked runs."""
    with tempfile.TemporaryDirectory(prefix="streamjoin-benchmark-") as scratch:
        given, counted = form(rows, Path(scratch))
        out = Path(scratch, "out.jsonl")
        command = [sys.executable, "-m", "streamjoin", "reduce", *given, *REDUCE, "-o", out]
        seconds: float = min(getattr(measure(command)) for _ in range(REPEATS))
        _check(out, counted, len(rows) - len(counted))
    return seconds


def _check(out: Path, counted: pl.DataFrame, rejected: int) -> None:
    found, start = pl.read_ndjson(out), pl.col("window_start")
    if found.schema["window_start"] == pl.String:
        found = found.with_columns(start.str.to_datetime("%+").dt.epoch("ms"))
    expected = counted.group_by("sensor", window_start=pl.col("ts") // 300_000 * 300_000).agg(
        count=pl.len().cast(pl.Int64), value_sum=pl.col("value").sum()
    )
    order = ["sensor", "window_start"]
    assert_frame_equal(found.select(expected.columns).sort(order), expected.sort(order))
    rejects = out.with_name(f"{out.name}.rejects.jsonl")
    if (rejects.read_bytes().count(b"\n") if rejects.exists() else 0) != rejected:
        raise RunError(f"{rejected:,} rows should have been rejected")


def _rate(form: Form, rows: pl.DataFrame) -> float:
    fixed = _seconds(form, rows.head(STARTUP_ROWS))
    seconds = _seconds(form, rows)
    return (len(rows) - STARTUP_ROWS) / (seconds - fixed) if seconds > fixed else math.nan


def run(scale: float = 1.0) -> Rows:
    rows = readings(max(int(FILE_ROWS * scale), 2 * STARTUP_ROWS), seed=0)
    clean = _rate(_file("in.jsonl", pl.DataFrame.write_ndjson), rows)
    results = [("Reduce from JSON Lines", f"{clean:,.0f} rows a CPU-second")]
    for what, form in [
        ("with 1% bad rows", _damaged),
        ("with ISO 8601 times", _file("in.jsonl", _iso)),
        ("from CSV", _file("in.csv", pl.DataFrame.write_csv)),
        ("from Parquet", _file("in.parquet", pl.DataFrame.write_parquet)),
    ]:
        rate = _rate(form, rows)
        figure = f"{rate / clean:.0%} ({rate:,.0f})"
        results.append((f"The same {what}", figure))
    return results + topics(scale)


def topics(scale: float = 1.0) -> Rows:
    rows = readings(max(int(TOPIC_ROWS * scale), 2 * STARTUP_ROWS), seed=0)
    with Broker() as broker:
        plain = _rate(_topic(broker, _json), rows)
        results = [("Reduce from a topic of JSON", f"{plain:,.0f} rows a CPU-second")]
        for what, encode in (("Avro", _avro), ("Protobuf", _protobuf)):
            rate = _rate(_topic(broker, encode), rows)
            figure = f"{rate / plain:.0%} ({rate:,.0f})"
            results.append((f"The same from {what}", figure))
    return results
