"""Beijing's air-quality stations as one array: PM2.5 by the hour, the day and the week.

    python examples/beijing.py FOLDER [--plot beijing.png]

FOLDER holds a PRSA_Data_STATION_*.csv for each station, from Beijing Multi-Site Air-Quality
(Song Xi Chen, UCI Machine Learning Repository, CC BY 4.0). The plot needs Matplotlib.
"""

import argparse
from datetime import datetime
from pathlib import Path

import polars as pl

import streamjoin as sj


def make_job(stations):
    inputs = [sj.source(name, time=["year", "month", "day", "hour"]) for name in stations]
    # A station that misses an hour is left out of that hour's mean.
    city = sj.fuse(*inputs, value="PM2.5", window="1h", order="merge-reduce")
    hourly = city.reduce("1h", mean=sj.mean("value"), peak=sj.max("value"), hours=sj.count("value"))
    daily = hourly.rollup("1d")
    levels = {"hourly": hourly, "daily": daily, "weekly": daily.rollup("1w")}
    return sj.Job("beijing", levels, timezone="Asia/Shanghai")


def plot(levels, path, since=datetime(2013, 12, 2), until=datetime(2014, 3, 31)):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(3, sharex=True, sharey=True, figsize=(9, 5.5), layout="tight")
    for panel, (name, rows) in zip(panels, levels.items(), strict=True):
        local = pl.col("window_start").str.head(19).str.to_datetime()
        shown = rows.with_columns(local).filter(pl.col("window_start").is_between(since, until))
        panel.fill_between(shown["window_start"], shown["mean"], step="post", linewidth=0)
        panel.set_title(name, loc="left", y=0.8, x=0.01)
        panel.set(ylabel="µg/m³", xlim=(since, until), ymargin=0)
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Mean PM2.5 across Beijing stations, winter 2013–14")
    credit = "Data: Song Xi Chen, Beijing Multi-Site Air-Quality, UCI ML Repository, CC BY 4.0"
    figure.supxlabel(credit, fontsize=8, color="dimgray")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    files = {path.name.split("_")[2]: path for path in sorted(given.folder.glob("PRSA_Data_*.csv"))}
    if not files:
        parser.error(f"{given.folder} holds no PRSA_Data_*.csv")
    levels = make_job(files).collect(**files)
    for name, rows in levels.items():
        print(f"{name}: {len(rows):,} windows", rows.head(3), sep="\n")
    if given.plot:
        plot(levels, given.plot)
