"""Flink SQL in streaming mode. Python only submits the job: every row stays in the JVM."""

import argparse
import os
from pathlib import Path

from pyflink.common import Configuration
from pyflink.datastream import StreamExecutionEnvironment
from pyflink.table import Schema, StreamTableEnvironment

SETTINGS = {
    "execution.runtime-mode": "streaming",
    "parallelism.default": "2",
    "pipeline.object-reuse": "true",
    "pipeline.auto-watermark-interval": "10 ms",
    "state.backend.type": "hashmap",
    "table.local-time-zone": "UTC",
    "restart-strategy.type": "none",
    "io.tmp.dirs": str(Path.cwd()),
    "jobmanager.bind-host": "127.0.0.1",
    "jobmanager.rpc.address": "127.0.0.1",
    "taskmanager.bind-host": "127.0.0.1",
    "taskmanager.host": "127.0.0.1",
    "rest.bind-address": "127.0.0.1",
    "rest.address": "127.0.0.1",
}
ON_TOPICS = {
    "execution.checkpointing.mode": "EXACTLY_ONCE",
    "execution.checkpointing.dir": Path("checkpoints").resolve().as_uri(),
}
LIVE = {"execution.buffer-timeout.interval": "10 ms"}
ON_DISK = {
    "state.backend.type": "rocksdb",
    "taskmanager.memory.managed.size": "500m",
    "execution.checkpointing.incremental": "true",
    "execution.checkpointing.interval": "3 s",
    "execution.checkpointing.dir": ON_TOPICS["execution.checkpointing.dir"],
}
ENVIRONMENT = {
    "JVM_ARGS": f"-XX:+UseParallelGC -Xmx{os.environ.get('FLINK_HEAP_MB', '4096')}m",
    "FLINK_LOG_DIR": str(Path.cwd()),
    # Otherwise PyFlink starts a server for Python functions, on all interfaces.
    "_python_worker_execution_mode": "process",
}


def near(time: str, other: str) -> str:
    half = "INTERVAL '0.5' SECOND"
    return f"{time} BETWEEN {other} - {half} AND {other} + {half}"


def written(time: str, is_field: bool) -> str:
    """A window's edge, in the form of the input's times."""
    if is_field:
        return f"CAST({time} AS TIMESTAMP_LTZ(3))"
    return f"CAST(TIMESTAMPDIFF(SECOND, TIMESTAMP '1970-01-01 00:00:00', {time}) AS BIGINT) * 1000"


TIDY_COLUMNS = "ts BIGINT, `value` DOUBLE, event_time AS TO_TIMESTAMP_LTZ(ts, 3)"
FIELD_COLUMNS = """
    ts TIMESTAMP_LTZ(3), reading ROW<`value` DOUBLE>, `value` AS reading.`value`,
    event_time TIMESTAMP_LTZ(3) METADATA FROM 'timestamp'"""
ISO_TIMES = "json.timestamp-format.standard"

JOIN = f"""
    SELECT a.sensor, GREATEST(a.ts, b.ts) AS ts,
           a.ts AS a_ts, a.`value` AS a_value, b.ts AS b_ts, b.`value` AS b_value
    FROM a JOIN b ON a.sensor = b.sensor AND {near("b.event_time", "a.event_time")}"""


def three_way_join(is_field: bool) -> str:
    return f"""
    SELECT ab.sensor, GREATEST(a_ts, b_ts, c.ts) AS ts,
           a_ts, a_value, b_ts, b_value, c.ts AS c_ts, c.`value` AS c_value
    FROM ({JOIN.replace("SELECT", "SELECT a.event_time,")}) ab
    JOIN c ON ab.sensor = c.sensor AND {near("c.event_time", "ab.event_time")}
    WHERE {near("c.ts", "b_ts") if is_field else "ABS(c.ts - b_ts) <= 500"}"""


def windows(table: str, value: str, is_field: bool) -> str:
    return f"""
    SELECT sensor, {written("window_start", is_field)} AS window_start,
           {written("window_end", is_field)} AS window_end,
           COUNT(*) AS `count`, AVG({value}) AS value_mean,
           MIN({value}) AS value_min, MAX({value}) AS value_max
    FROM TABLE(HOP(TABLE {table}, DESCRIPTOR(event_time),
                   INTERVAL '10' SECOND, INTERVAL '60' SECOND))
    GROUP BY sensor, window_start, window_end"""


def windows_of_join(tables: StreamTableEnvironment, is_field: bool) -> str:
    # In SQL alone, GREATEST of two event times is no event time. A pass through a DataStream
    # makes it one again, and keeps the join's watermarks.
    joined = tables.sql_query(f"SELECT sensor, ts, a_value FROM ({JOIN})")
    schema = (
        Schema.new_builder()
        .column_by_expression("event_time", "ts" if is_field else "TO_TIMESTAMP_LTZ(ts, 3)")
        .watermark("event_time", "SOURCE_WATERMARK()")
        .build()
    )
    tables.create_temporary_view(
        "ab", tables.from_data_stream(tables.to_data_stream(joined), schema)
    )
    return windows("ab", "a_value", is_field)


def source_options(name: str, call: argparse.Namespace) -> dict[str, str]:
    if not call.kafka_jar:
        return {"connector": "filesystem", "path": f"{call.source}/{name}.jsonl", "format": "json"}
    return {
        "connector": "kafka",
        "topic": name,
        "format": "json",
        ISO_TIMES: "ISO-8601",
        "properties.bootstrap.servers": call.source,
        "properties.isolation.level": "read_committed",
        "properties.enable.metrics.push": "false",
        "scan.startup.mode": "earliest-offset",
        # No partition runs far ahead and fills the state. This drift does not limit the rate.
        # The source has no end, since the connector fails if it pauses a partition that has ended.
        "scan.watermark.alignment.group": "inputs",
        "scan.watermark.alignment.max-drift": "20 s",
        "scan.watermark.alignment.update-interval": "100 ms",
    }


def sink_options(call: argparse.Namespace) -> dict[str, str]:
    if not call.kafka_jar:
        return {"connector": "filesystem", "path": call.output, "format": "json"}
    return {
        "connector": "kafka",
        "topic": call.output,
        "key.format": "raw",
        "key.fields": "sensor",
        "value.format": "json",
        f"value.{ISO_TIMES}": "ISO-8601",
        "sink.delivery-guarantee": "exactly-once",
        "sink.transactional-id-prefix": call.output,
        "sink.transaction-naming-strategy": "POOLING",
        "properties.bootstrap.servers": call.source,
        "properties.transaction.timeout.ms": "600000",
        "properties.batch.size": "262144",
        "properties.linger.ms": "20",
        "properties.enable.metrics.push": "false",
    }


def clause(options: dict[str, str]) -> str:
    return "WITH (" + ", ".join(f"'{name}' = '{value}'" for name, value in options.items()) + ")"


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("workload", "source", "output"):
        parser.add_argument(name)
    parser.add_argument("traffic", nargs="?", default="tidy")
    parser.add_argument("commit_seconds", nargs="?", type=float)
    parser.add_argument("--kafka-jar", type=Path)
    parser.add_argument("--live", action="store_true")
    parser.add_argument("--rocksdb", action="store_true")
    call = parser.parse_args()

    os.environ.update(ENVIRONMENT)
    configuration = Configuration()
    settings = SETTINGS | (LIVE if call.live else {}) | (ON_DISK if call.rocksdb else {})
    if call.kafka_jar:
        interval = f"{call.commit_seconds * 1000:.0f} ms"
        settings |= ON_TOPICS | {"execution.checkpointing.interval": interval}
    for name, value in settings.items():
        configuration.set_string(name, value)
    streams = StreamExecutionEnvironment.get_execution_environment(configuration)
    if call.kafka_jar:
        streams.add_jars(call.kafka_jar.as_uri())
    tables = StreamTableEnvironment.create(streams)

    is_field = call.traffic == "field"
    # The files are in order.
    lateness = "'1' MINUTE" if call.kafka_jar else "'0.001' SECOND"
    for name in "abc":
        tables.execute_sql(f"""
            CREATE TABLE {name} (
                sensor STRING, {FIELD_COLUMNS if is_field else TIDY_COLUMNS},
                WATERMARK FOR event_time AS event_time - INTERVAL {lateness}
            ) {clause(source_options(name, call))}""")
    queries = {
        "join": JOIN,
        "join3": three_way_join(is_field),
        "window": windows("a", "`value`", is_field),
        "day-join": JOIN.replace("'0.5' SECOND", "'1' DAY"),
    }
    query = queries.get(call.workload) or windows_of_join(tables, is_field)
    tables.execute_sql(f"CREATE TABLE results {clause(sink_options(call))} AS {query}").wait()


if __name__ == "__main__":
    main()
