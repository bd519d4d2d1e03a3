"""A hand-written Faust agent: `faust_job.py WORKLOAD BROKER OUTPUT TRAFFIC COMMIT_SECONDS`.

One runs for each core. Its state is a plain dictionary. A Faust table would survive a crash, and be
slower.
"""

import asyncio
import os
import sys
from collections import defaultdict
from datetime import datetime

import faust
import orjson
import uvloop
from interval_join import Reading, Row, SensorJoin

workload, broker, output, traffic, commit_seconds = sys.argv[1:]
inputs = {"join": "ab", "join3": "abc"}[workload]

asyncio.set_event_loop(uvloop.new_event_loop())
app = faust.App(
    output,
    broker=f"kafka://{broker}",
    processing_guarantee="exactly_once",
    broker_commit_interval=float(commit_seconds),
    broker_max_poll_records=10_000,
    stream_buffer_maxsize=32_768,
    producer_linger=0.02,
    producer_max_batch_size=262_144,
    key_serializer="raw",
    value_serializer="raw",
    topic_partitions=12 if traffic == "field" else 2,
    topic_disable_leader=True,
    datadir=f"faust-{os.getpid()}",
    web_enabled=False,
    web_bind="127.0.0.1",
    web_host="127.0.0.1",
    # The assignor tells workers apart by their address, though nothing listens on it.
    canonical_url=f"http://127.0.0.1/{os.getpid()}",
)
results = app.topic(output)


def reading(row: Row) -> Reading:
    time = row["ts"]
    if traffic == "field":
        return round(datetime.fromisoformat(time).timestamp() * 1000), time, row["reading"]["value"]
    return time, time, row["value"]


@app.agent(app.topic(*inputs))
async def join(stream: faust.StreamT) -> None:
    sensors: dict[bytes, SensorJoin] = defaultdict(lambda: SensorJoin(inputs, lateness_ms=60_000))
    async for event in stream.events():
        row = orjson.loads(event.value)
        for result in sensors[event.key].add(event.message.topic, row["sensor"], reading(row)):
            await results.send(key=event.key, value=orjson.dumps(result))


app.finalize()
faust.Worker(app, loglevel="warning").execute_from_commandline()
