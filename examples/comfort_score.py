"""A building's comfort score, from 1 to 5, out of sensors that measure different things.

    python examples/comfort_score.py          # on a simulated day
    streamjoin run examples/comfort_score.py --brokers localhost:9092

The rows of each input are like {"room": "lab", "ts": 1767225600000, "value": 21.4}.
"""

import polars as pl

import streamjoin as sj

SCORES = {
    "temperature": sj.Bands([17, 19, 20, 23, 24, 26], [1, 2, 4, 5, 4, 2, 1]),  # °C
    "humidity": sj.Bands([25, 35, 40, 55, 60, 70], [1, 2, 4, 5, 4, 2, 1]),  # % relative
    "air_quality": sj.Bands([12, 20, 35, 55], [5, 4, 3, 2, 1]),  # µg/m³ of PM2.5
}
WEIGHTS = {"temperature": 3, "humidity": 1, "air_quality": 2}

# Each quantity's hourly mean is scored, and then a room's scores are merged.
rooms = sj.fuse(
    *(sj.source(quantity, key="room", time="ts") for quantity in SCORES),
    value="value",
    window="1h",
    order="reduce-normalize-merge",
    normalize=SCORES,
    weights=WEIGHTS,
)
building = rooms.key_by().reduce(
    "1h", comfort=sj.mean("value"), worst_room=sj.min("value"), rooms=sj.count("value")
)
job = sj.Job("comfort-score", {"room-comfort": rooms, "building-comfort": building})


def simulated_day(rooms=4):
    """A reading a minute of each quantity in each room."""
    return {each: sj.Sensors(each, rooms, every=60_000).frame(rooms * 1_440) for each in SCORES}


if __name__ == "__main__":
    hours = job.collect(**simulated_day())["building-comfort"].drop("window_end")
    with pl.Config(tbl_rows=24, float_precision=2):
        print(hours.with_columns(pl.from_epoch("window_start", "ms")))
