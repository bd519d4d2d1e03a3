"""Are squirrels seen running more often in the cold? From raw files to a chi-squared test.

    pip install scipy
    streamjoin run examples/squirrels.py --output running=- \\
        --input sightings=squirrel_sightings.csv --input hectares=squirrel_hectares.csv

The data: the 2018 Central Park Squirrel Census, by The Squirrel Census, through NYC Open Data.
"""

import polars as pl

import streamjoin as sj

census = {"key": ["Hectare", "Shift", "Date"], "time": "Date", "time_format": "%m%d%Y"}

# The weather is free text, such as "70º F, Foggy", "18º C" or "low 50s": take its first number.
weather = pl.col("Sighter Observed Weather Data")
degrees = weather.str.extract(r"(\d+(?:\.\d+)?)").cast(pl.Float64)
marked_celsius = weather.str.contains(r"^\D*[\d.]+\s*[º°]?\s*C\b")
celsius = pl.when(marked_celsius).then(degrees).otherwise((degrees - 32) * 5 / 9).round()

hectares = sj.source("hectares", **census).select(cold=celsius < 15)
sightings = sj.source("sightings", **census, columns={"Running": bool}).select("Running")
seen = sj.join(sightings, hectares, within="0ms").key_by()

cold, running = pl.col("hectares_cold"), pl.col("sightings_Running")
result = seen.reduce(
    "1mo",
    cold=sj.sum(cold),
    cold_running=sj.sum(pl.when(cold).then(running)),
    warm=sj.sum(~cold),
    warm_running=sj.sum(pl.when(~cold).then(running)),
    test=sj.chi2_test(cold, running),
)
# The census took two weeks, and its rows are in no order.
job = sj.Job("squirrels", {"running": result}, lateness="30d")
