"""Spark Structured Streaming: `spark_job.py WORKLOAD BROKER OUTPUT TRAFFIC JAR_FOLDER`.

Python only submits the job: every row stays in the JVM. Spark's Kafka sink has no transactions,
so this job is at least once.
"""

import os
import sys
from pathlib import Path

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as f

workload, broker, output, traffic, jars = sys.argv[1:]
# Of each input. Spark commits once a batch, and one of these takes it some seconds.
BATCH_ROWS = 300_000
SETTINGS = {
    "spark.master": "local[2]",
    "spark.sql.shuffle.partitions": 2,
    "spark.driver.memory": "4g",
    "spark.driver.extraJavaOptions": "-XX:+UseParallelGC",
    "spark.jars": ",".join(map(str, Path(jars).glob("*.jar"))),
    "spark.local.dir": str(Path.cwd()),
    "spark.sql.session.timeZone": "UTC",
    "spark.ui.enabled": False,
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.host": "127.0.0.1",
}
CLIENT = {"kafka.bootstrap.servers": broker, "kafka.enable.metrics.push": "false"}

os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
spark = SparkSession.builder.config(map=SETTINGS).getOrCreate()


def read(name: str) -> DataFrame:
    if traffic == "field":
        schema, time, value = "ts TIMESTAMP, reading STRUCT<value: DOUBLE>", "ts", "reading.value"
    else:
        schema, time, value = "ts BIGINT, value DOUBLE", "timestamp_millis(ts)", "value"
    return (
        spark.readStream.format("kafka")
        .options(**CLIENT, **{"kafka.isolation.level": "read_committed"})
        .options(subscribe=name, startingOffsets="earliest", maxOffsetsPerTrigger=BATCH_ROWS)
        .load()
        .select(f.from_json(f.col("value").cast("string"), f"sensor STRING, {schema}").alias("row"))
        .select("row.*")
        .selectExpr("sensor", f"{time} AS ts", f"{value} AS value")
        .withWatermark("ts", "1 minute")
        .alias(name)
    )


def written(time: str) -> Column:
    return f.expr(time if traffic == "field" else f"unix_millis({time})")


if workload == "join":
    near = "b.ts BETWEEN a.ts - INTERVAL 500 MILLISECONDS AND a.ts + INTERVAL 500 MILLISECONDS"
    results = (
        read("a")
        .join(read("b"), f.expr(f"a.sensor = b.sensor AND {near}"))
        .select(
            "a.sensor",
            written("greatest(a.ts, b.ts)").alias("ts"),
            written("a.ts").alias("a_ts"),
            f.col("a.value").alias("a_value"),
            written("b.ts").alias("b_ts"),
            f.col("b.value").alias("b_value"),
        )
    )
else:
    results = (
        read("a")
        .groupBy("sensor", f.window("ts", "60 seconds", "10 seconds"))
        .agg(
            f.count("*").alias("count"),
            f.mean("value").alias("value_mean"),
            f.min("value").alias("value_min"),
            f.max("value").alias("value_max"),
        )
        .withColumns({f"window_{edge}": written(f"window.{edge}") for edge in ("start", "end")})
        .drop("window")
    )

(
    results.selectExpr("sensor AS key", "to_json(struct(*)) AS value")
    .writeStream.format("kafka")
    .options(**CLIENT, **{"kafka.batch.size": "262144", "kafka.linger.ms": "20"})
    .options(topic=output, checkpointLocation="checkpoints")
    .trigger(availableNow=True)
    .start()
    .awaitTermination()
)
