"""The job that docker-compose.yml runs: each room's last minute, every five seconds."""

import streamjoin as sj

temperature = sj.source("temperature", key="room", time="ts")
humidity = sj.source("humidity", key="room", time="ts")
comfort = sj.join(temperature, humidity, within="500ms").reduce(
    window="1m",
    slide="5s",
    warmth=sj.mean("temperature_value"),
    damp=sj.max("humidity_value"),
    count=sj.count(),
)
job = sj.Job("comfort", outputs={"comfort": comfort}, lateness="2s", idle="10s")
