"""A Faust app whose agents feed a job and read its results. `test_faust.py` runs it."""

import os

import faust

import streamjoin as sj
import streamjoin.faust as sjf

NAME = os.environ["NAME"]
app = faust.App(
    f"{NAME}-app",
    broker=f"kafka://{os.environ['BROKERS']}",
    processing_guarantee=os.environ["GUARANTEE"],
    web_enabled=False,
    web_bind="127.0.0.1",
    web_host="127.0.0.1",
    topic_partitions=2,
    broker_commit_interval=0.1,
    stream_recovery_delay=0,
)


class Reading(faust.Record):
    room: str
    ts: int
    value: float


class Comfort(faust.Record):
    room: str
    window_start: int
    pairs: int
    warmth: float


fahrenheit = app.topic(f"{NAME}-fahrenheit", value_type=Reading)
temperature = app.topic(f"{NAME}-temperature", value_type=Reading)
humidity = app.topic(f"{NAME}-humidity", value_type=Reading)
comfort = app.topic(f"{NAME}-comfort", value_type=Comfort)
seen = app.topic(f"{NAME}-seen")


@app.agent(fahrenheit)
async def convert(readings):
    async for each in readings:
        celsius = Reading(each.room, each.ts, (each.value - 32) / 1.8)
        await temperature.send(key=each.room, value=celsius)


@app.agent(comfort)
async def consume(results):
    async for each in results:
        assert isinstance(each, Comfort)
        await seen.send(value=[each.room, each.window_start, each.pairs, round(each.warmth, 6)])


minutes = sj.join(
    sjf.source(temperature, key="room", time="ts").named("temperature"),
    sjf.source(humidity, key="room", time=os.environ.get("TIME", "ts")).named("humidity"),
    within="1s",
).reduce("1m", pairs=sj.count(), warmth=sj.mean("temperature_value"))
job = sj.Job(NAME, {"comfort": minutes}, lateness="0s", idle="1h")
sjf.host(app, job, outputs={"comfort": comfort})

if __name__ == "__main__":
    app.main()
