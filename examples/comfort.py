"""Each room's warmth and dampness over the last minute, every ten seconds."""

import streamjoin as sj

temperature = sj.source("temperature", key="room", time="ts")
humidity = sj.source("humidity", key="room", time="ts")
comfort = sj.join(temperature, humidity, within="2s").reduce(
    window="1m", slide="10s", warmth=sj.mean("temperature_value"), damp=sj.max("humidity_value")
)
job = sj.Job("comfort", outputs={"comfort": comfort})
