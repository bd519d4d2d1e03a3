"""Time-weighted aggregates, counters, fills, sketches and origins, against brute force."""

import itertools
import math
import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import duckdb
import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from polars.testing import assert_frame_equal

import streamjoin as sj
from streamjoin import cli
from tests.driver import assert_same, drive, readings
from tests.support import T, public_data

SOURCE = sj.source("in", key="k", time="ts")
HOUR = 3_600_000
HELD = {
    "n": sj.count(),
    "mean": sj.time_weighted_mean("v"),
    "area": sj.integral("v", per="1s"),
    "at_3": sj.time_in("v", 3),
    "gain": sj.increase("v"),
}


def by_key(rows):
    ordered = sorted(rows, key=lambda row: (row["k"], row["ts"], row["n"]))
    return [(key, list(own)) for key, own in itertools.groupby(ordered, lambda row: row["k"])]


def second_by_second(rows, size, slide, longest):
    for key, own in by_key(rows):
        valued = [row for row in own if row["v"] is not None]
        gains = {row["n"]: 0 for row in valued}
        for a, b in itertools.pairwise(valued):
            gains[b["n"]] = b["v"] - a["v"] if b["v"] >= a["v"] else b["v"]
        for start in range((T - size) // slide * slide, own[-1]["ts"] + 1, slide):
            inside, held = [row for row in own if start <= row["ts"] < start + size], []
            for second in range(start, start + size, 1_000):
                last = [row for row in valued if row["ts"] <= second][-1:]
                held += [row["v"] for row in last if second - row["ts"] < longest]
            gained = [gains[row["n"]] for row in inside if row["n"] in gains]
            if inside or held:
                yield {
                    "k": key,
                    "window_start": start,
                    "window_end": start + size,
                    "n": len(inside),
                    "mean": sum(held) / len(held) if held else None,
                    "area": float(sum(held)) if held else None,
                    "at_3": float(held.count(3)) if held else None,
                    "gain": float(sum(gained)) if gained else None,
                }


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("longest", [None, 4])
def test_values_hold_across_windows_and_rollups_equal_the_direct_result(longest, seed):
    rows, gap = readings(random.Random(seed), 8 + 8 * seed), longest and f"{longest}s"
    fine = SOURCE.reduce("2s", max_gap=gap, **HELD)
    outputs = {
        (2, 2): fine,
        (6, 6): fine.rollup("6s"),
        (12, 12): fine.rollup("6s").rollup("12s"),
        (7, 3): SOURCE.reduce("7s", slide="3s", max_gap=gap, **HELD),
    }
    counted = {"counted": fine.rollup("6s").key_by().reduce("1h", n=sj.count())}
    job = sj.Job("j", {str(name): each for name, each in outputs.items()} | counted)
    found = drive(job, {"in": rows}, seed, restores=0.15)
    for size, slide in outputs:
        wanted = second_by_second(rows, size * 1_000, slide * 1_000, (longest or 99) * 1_000)
        assert_same(found[str((size, slide))], list(wanted))
    assert [row["n"] for row in found["counted"]] == [len(found["(6, 6)"])]


@pytest.mark.parametrize(
    ("window", "means"),
    [
        ({"window": "2h", "slide": "1row"}, [2, 2, 4, 2.5]),
        ({"window": "2rows"}, [2, 1]),
        ({"gap": "90m"}, [2, 1]),
        ({"window": "all", "slide": "1row"}, [2, 2, 3.5, 3]),
    ],
)
def test_windows_of_rows_weigh_the_time_between_their_bounds(window, means):
    rows = pl.DataFrame({"k": "a", "ts": [T + h * HOUR for h in (0, 1, 4, 5)], "v": [2, 4, 1, 9]})
    assert (
        SOURCE.reduce(**window, m=sj.time_weighted_mean("v")).collect(rows)["m"].to_list() == means
    )


def test_on_all_they_cover_the_time_since_the_start():
    rows = pl.DataFrame({"k": "a", "ts": [T, T + HOUR // 2, T + 2 * HOUR], "v": [2, 4, 1]})
    found = SOURCE.reduce("all", slide="1h", wh=sj.integral("v"), up=sj.increase("v")).collect(rows)
    assert found["wh", "up"].rows() == [(3.0, 2), (8.0, 3)]


def test_a_silence_beyond_forget_carries_nothing_over():
    rows = pl.DataFrame({"k": "a", "ts": [T, T + 5 * HOUR + HOUR // 2], "v": [2, 4]})
    found = SOURCE.reduce("1h", forget="2h", wh=sj.integral("v"), up=sj.increase("v")).collect(rows)
    assert found["wh", "up"].rows() == [(2.0, 0), (2.0, 0)]


def command(tmp_path, rows, *options):
    rows.write_csv(tmp_path / "in.csv")
    arguments = ["reduce", tmp_path / "in.csv", "--time", "ts", *options, "-o", tmp_path / "o.csv"]
    done = CliRunner().invoke(cli.command, list(map(str, arguments)))
    assert done.exit_code == 0, done.output
    return pl.read_csv(tmp_path / "o.csv")


def test_a_kettle_that_reports_on_change(tmp_path):
    times = ["2026-01-05T09:00:00Z", "2026-01-05T10:54:00Z", "2026-01-05T11:06:00Z"]
    rows = pl.DataFrame({"ts": times, "w": [0, 1000, 0], "is": ["off", "on", "off"]})
    agg = "twmean:w,integral:w:per=1h,time_in:is:value=on,time_in:is:value=off,time_in:w:value=0"
    found = command(tmp_path, rows, "--window", "1h", "--agg", agg)
    assert found.drop("window_start", "window_end").to_dict(as_series=False) == {
        "w_twmean": [0, 100, 100],
        "w_integral": [0, 100, 100],
        "is_time_in_on": [0, 360, 360],
        "is_time_in_off": [3600, 3240, 3240],
        "w_time_in": [3600, 3240, 3240],
    }


def test_a_meters_windows_add_up_to_the_whole(tmp_path):
    rows = pl.DataFrame({"ts": [T + 600_000 * i for i in range(13)], "kwh": range(13)})
    rows = rows.with_columns(wraps=pl.col("kwh") % 4)
    agg = "increase:kwh,increase:wraps:rollover=4,approx_distinct:wraps,approx_p0:kwh"
    found = command(tmp_path, rows, "--window", "1h", "--agg", agg)
    assert found["kwh_increase"].to_list() == found["wraps_increase"].to_list() == [5, 6, 1]
    assert found["wraps_approx_distinct"].to_list() == [4, 4, 1]
    assert found["kwh_approx_p0"].to_list() == pytest.approx([0, 6, 12], rel=0.01)


def test_increase_is_exact_and_an_input_of_your_own_aggregate():
    rows = pl.DataFrame({"k": "a", "ts": [T, T + 1, T + 2], "v": [2**60, 2**60 + 3, 2**61 + 1]})
    half = sj.aggregate(lambda up: up / 2, up=sj.increase(pl.col("v") % 8))
    found = SOURCE.reduce(gap="1s", up=sj.increase("v"), half=half).collect(rows)
    assert found["up", "half"].row(0) == (2**60 + 1, 2.0)


def test_the_public_datas_rain_and_wind_by_local_day():
    path = public_data("PRSA_Data_Dongsi_20130301-20170228.csv")
    rows = pl.read_csv(path, null_values="NA", infer_schema_length=None)
    time = pl.datetime("year", "month", "day", "hour", time_zone="Asia/Shanghai")
    rows = rows.select("TEMP", "wd", k="station", ts=time)
    # As a device that reports on change would send them.
    changes = rows.filter((pl.col("TEMP").diff() != 0) | (pl.col("wd") != pl.col("wd").shift()))
    hourly = SOURCE.reduce("1h", mean=sj.time_weighted_mean("TEMP"), north=sj.time_in("wd", "N"))
    found = hourly.rollup("1d").collect(pl.concat([rows[:1], changes]), timezone="Asia/Shanghai")
    held = pl.concat([rows[:1], changes]).to_pandas().set_index("ts").ffill().resample("1h").ffill()
    wanted = held.assign(north=(held["wd"] == "N") * 3600).resample("1D")
    assert np.allclose(found["mean"][:-1], wanted["TEMP"].mean()[:-1])
    assert np.array_equal(found["north"][:-1], wanted["north"].sum()[:-1])


def filled_by_hand(rows, fill, longest):
    for key, own in by_key(rows):
        windows = {}
        for row in own:
            windows.setdefault(row["ts"] // 3_000, []).append(row)
        values = {
            c: {w: max(vs) for w, rs in windows.items() if (vs := [r[c] for r in rs if r[c]])}
            for c in "vw"
        }
        for w in range(min(windows), max(windows) + 1):
            gap = min(x for x in windows if x >= w) - max(x for x in windows if x <= w) - 1
            if 3 * gap > longest:
                continue
            inside = [row["v"] for row in windows.get(w, []) if row["v"]]
            made = {"k": key, "window_start": w * 3_000, "window_end": w * 3_000 + 3_000}
            made |= {"total": float(sum(inside)) if inside or fill != "null" else None}
            for c, known in values.items():
                a = max((x for x in known if x <= w), default=-math.inf)
                b = min((x for x in known if x >= w), default=math.inf)
                made[c] = known.get(w)
                if fill == "previous" and 3 * (w - a) <= longest:
                    made[c] = known[a]
                elif fill == "linear" and a < b and 3 * (b - a - 1) <= longest:
                    made[c] = known[a] + (known[b] - known[a]) * (w - a) / (b - a)
            yield made


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("longest", [None, 6])
@pytest.mark.parametrize("fill", ["null", "previous", "linear"])
def test_each_column_is_filled_from_its_own_values(fill, longest, seed):
    rng = random.Random(seed)
    rows = readings(rng, 14 + 6 * seed, missing=0.4)
    rows = [r | {"v": r["v"] or None, "w": rng.choice([None, None, 2, 7])} for r in rows]
    wanted = {"v": sj.max("v"), "w": sj.max("w"), "total": sj.sum("v")}
    filled = SOURCE.reduce("3s", fill=fill, max_gap=longest and f"{longest}s", **wanted)
    later = {"counted": filled.key_by().reduce("1h", n=sj.count()), "whole": filled.rollup("1h")}
    found = drive(sj.Job("j", {"out": filled} | later), {"in": rows}, f"{fill} {seed}")
    assert_same(found["out"], list(filled_by_hand(rows, fill, longest or 99)))
    assert [row["n"] for row in found["counted"]] == [len(found["out"])]
    total = sum(row["v"] or 0 for row in rows)
    assert sum(row["total"] or 0 for row in found["whole"]) == pytest.approx(total)


@pytest.mark.parametrize("seed", range(4))
def test_sketches_merge_alike_in_any_window_spilled_and_restored(seed):
    rows = readings(random.Random(seed), 60)
    exact = {"d": sj.distinct("v"), "p": sj.percentile("v", 75)}
    sketched = {"ad": sj.approx_distinct("v"), "ap": sj.approx_percentile("v", 75)}
    outputs = {
        "rolled": SOURCE.reduce("5s", **exact, **sketched).rollup("20s"),
        "sliding": SOURCE.reduce("20s", slide="5s", **exact, **sketched),
        "tuples": SOURCE.reduce("6rows", slide="2rows", **exact, **sketched),
    }
    for found in drive(sj.Job("j", outputs), {"in": rows}, seed, restores=0.1).values():
        assert [row["ad"] for row in found] == [row["d"] for row in found]
        sketch, exactly = (np.array([row[name] for row in found], float) for name in ("ap", "p"))
        assert np.allclose(sketch, exactly, rtol=0.001, equal_nan=True)


def test_sketches_keep_their_stated_bounds_on_all():
    rng, count = np.random.default_rng(0), 120_000
    values = {"v": np.exp(rng.uniform(0, np.log(25_000), count)), "w": rng.normal(0, 1, count)}
    rows = pl.DataFrame(
        {"k": "a", "ts": T + np.arange(count), "id": np.arange(count) // 2} | values
    )
    shares = {f"p{p}": sj.approx_percentile("v", p) for p in (0, 1, 50, 99, 100)}
    others = {"ids": sj.approx_distinct("id"), "low": sj.approx_percentile("w", 5)}
    found = SOURCE.reduce("all", slide="10s", **shares, **others).collect(rows)
    for n, row in zip(range(10_000, count + 1, 10_000), found.to_dicts(), strict=True):
        assert row["ids"] == pytest.approx(n / 2, rel=3 * 0.016)
        assert row["low"] == pytest.approx(np.percentile(values["w"][:n], 5), rel=0.04)
        for name in shares:
            wanted = np.percentile(values["v"][:n], int(name[1:]))
            assert row[name] == pytest.approx(wanted, rel=0.01)
    whole = SOURCE.reduce("1h", **shares, **others).collect(rows.reverse())
    assert_frame_equal(whole.drop("window_end"), found[-1].drop("window_end"))


def test_sketches_of_the_public_data_are_near_duckdbs_exact_results():
    rows = pl.read_csv(
        public_data("PRSA_Data_Huairou_20130301-20170228.csv"),
        null_values="NA",
        infer_schema_length=None,
    )
    rows = rows.select(k="station", v="PM2.5", ts=pl.datetime("year", "month", "day", "hour"))
    daily = SOURCE.reduce("1d", d=sj.approx_distinct("v"), p=sj.approx_percentile("v", 95))
    found = daily.rollup("1mo").collect(rows)
    wanted = duckdb.sql(
        "select count(distinct v) d, quantile_cont(v, 0.95) p from rows "
        "group by date_trunc('month', ts) order by min(ts)"
    ).pl()
    assert np.allclose(found["d"], wanted["d"], rtol=0.048)
    assert np.allclose(found["p"], wanted["p"], rtol=0.01)


def test_hours_start_from_local_midnight_and_roll_up_to_days(tmp_path):
    times = ["2026-01-05T09:10:00+05:30", "2026-01-05T09:50:00+05:30"]
    rows, options = pl.DataFrame({"ts": times, "v": [1, 3]}), ["--timezone", "Asia/Kolkata"]

    def starts(*more):
        found = command(tmp_path, rows, "--agg", "mean:v", *options, *more)
        return [each[8:16] for each in found["window_start"]]

    assert starts("--window", "1h", "--rollup", f"1d={tmp_path}/days.csv") == ["05T09:00"]
    assert pl.read_csv(tmp_path / "days.csv")["v_mean"].to_list() == [2]
    assert starts("--window", "1h", "--origin", "epoch") == ["05T08:30", "05T09:30"]
    assert starts("--window", "8h", "--origin", "06:00") == ["05T06:00"]
    assert starts("--window", "1d", "--origin", "09:30") == ["04T09:30", "05T09:30"]


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Santiago", "Australia/Lord_Howe"])
@pytest.mark.parametrize(("size", "slide", "origin"), [(6, 6, 0), (8, 8, 6), (1, 1, 0), (5, 2, 0)])
def test_a_change_of_the_clock_cuts_the_days_last_window_short(zone, size, slide, origin):
    first = datetime(2025, 12, 30, origin, tzinfo=ZoneInfo(zone))
    days = [
        int((first + timedelta(days=n)).astimezone(UTC).timestamp()) * 1_000 for n in range(330)
    ]
    starts = [t for a, b in itertools.pairwise(days) for t in range(a, b, slide * HOUR)]
    ends = starts[1:] if size == slide else [start + size * HOUR for start in starts]
    times = np.arange(T, T + 320 * 24 * HOUR, HOUR // 2)
    counts = np.searchsorted(times, ends) - np.searchsorted(times, starts[: len(ends)])
    wanted = [each for each in zip(starts, ends, counts, strict=False) if each[2]]
    moved = {"origin": f"0{origin}:00"} if origin else {}
    made = SOURCE.reduce(f"{size}h", slide=f"{slide}h", n=sj.count(), **moved)
    found = made.collect(pl.DataFrame({"k": "a", "ts": times}), timezone=zone)
    assert found.drop("k").rows() == wanted


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (lambda: SOURCE.reduce("1h", origin="dawn", n=sj.count()), "not a time of day"),
        (lambda: sj.Job("j", {"o": SOURCE}, origin="25:00"), "not a time of day"),
        (lambda: SOURCE.reduce(gap="1h", origin="06:00", n=sj.count()), "origin moves"),
        (lambda: SOURCE.reduce("1h", max_gap="1h", n=sj.count()), "goes with fill"),
        (lambda: SOURCE.reduce("all", slide="1h", m=sj.median("v")), "approx_percentile"),
        (lambda: sj.integral("v", per="often"), "not a duration"),
        (lambda: sj.time_in("v", None), "text, number or Boolean"),
    ],
)
def test_a_mistake_is_told(make, told):
    with pytest.raises(sj.JobError, match=told):
        make()


async def test_a_job_from_format_1_keeps_its_windows_until_it_is_told(monkeypatch, caplog):
    def job(**origin):
        hourly = SOURCE.reduce("1h", n=sj.count())
        return sj.Job("j", {"out": hourly}, timezone="Asia/Kolkata", correct_for="0", **origin)

    async def start_of_window(hour):
        await topics.send("in", [{"k": "a", "ts": T + hour * HOUR}])
        await topics.advance("3h")
        return (topics.rows("out")[-1]["window_start"] - T) / HOUR

    caplog.set_level("INFO", "streamjoin")
    async with sj.in_memory(
        job(origin="epoch"), now=datetime.fromtimestamp(T / 1e3, UTC)
    ) as topics:
        for module in ("context", "retractions"):
            monkeypatch.setattr(f"streamjoin.runtime.{module}.began_in_format_1", lambda _: True)
        await topics.restart(job())
        assert await start_of_window(0) == 0
        assert "keeps --origin epoch" in caplog.text
        await topics.restart(job(origin="00:00"), accept_changes=True)
        assert await start_of_window(3) == 2.5
