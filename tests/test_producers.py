import time

import numpy as np
import polars as pl
import pytest

import streamjoin as sj
from streamjoin.producers.pacing import Pacer, when_due
from streamjoin.producers.placement import place
from tests.support import T, cli, parse

HOUR = 3_600_000


def test_a_seed_always_gives_the_same_rows_however_many_are_taken():
    sensors = sj.Sensors(rooms=50, disorder=3_000, dropouts=0.1, duplicates=0.1, seed=4)
    assert sensors.frame(120_000).head(70_000).equals(sensors.frame(70_000))
    assert not sensors.frame(100).equals(sj.Sensors(rooms=50, seed=5).frame(100))


def test_every_sensor_of_every_room_reads_once_a_period():
    rows = sj.Sensors("humidity", rooms=3, per_room=2, every=5_000).frame(600)
    steps = rows.group_by("room", "sensor").agg(pl.col("ts").diff().drop_nulls().unique(), pl.len())
    assert steps.select("ts", "len").rows() == [([5_000], 100)] * 6


@pytest.mark.parametrize(
    ("quantity", "peak"), [("temperature", 15), ("humidity", 4), ("air_quality", 8)]
)
def test_the_day_has_its_peak(quantity, peak):
    day = sj.Sensors(quantity, rooms=1, every=HOUR, noise=0).frame(24)
    assert day["value"].arg_max() == peak


def test_noise_drift_dropouts_and_duplicates_are_as_large_as_asked():
    def values(**settings):
        return (
            sj.Sensors(rooms=2_000, every=24 * HOUR, **settings)
            .frame(4_000)["value"]
            .to_numpy()
            .reshape(2, -1)
        )

    assert np.diff(values(noise=5), axis=0).std() == pytest.approx(2**0.5 * 5 * 0.2, rel=0.1)
    assert np.diff(values(noise=0, drift=3), axis=0).std() == pytest.approx(3, rel=0.1)
    rows = sj.Sensors(rooms=1, dropouts=0.2, duplicates=0.1).frame(20_000)
    assert rows["ts"].n_unique() / ((rows["ts"].max() - T) / 1_000) == pytest.approx(0.8, abs=0.02)
    assert len(rows) / rows.n_unique() == pytest.approx(1.1, abs=0.02)


def test_disorder_stays_within_its_bound_and_delay_is_added():
    rows = pl.concat(sj.Sensors(rooms=100, delay=7_000, disorder=2_000).blocks(120_000))
    assert rows["arrival"].is_sorted()
    assert ((late := rows["arrival"] - rows["ts"]).min(), late.max()) == (7_000, 9_000)
    assert 1_500 < (rows["ts"].cum_max() - rows["ts"]).max() <= 2_000


def test_placements():
    keys = np.arange(16)
    assert place("range", keys, 16, 2, 0).tolist() == [0] * 8 + [1] * 8
    assert place("round-robin", keys * 0, 16, 3, 1).tolist()[:4] == [1, 2, 0, 1]
    assert place("range-round-robin", keys, 16, 2, 0).tolist() == [0, 0, 1, 1] * 4


async def test_no_row_goes_before_it_is_due():
    due, sent = Pacer(100).due(np.arange(10.0)), []
    assert np.diff(due) == pytest.approx(0.01, abs=1e-4)
    async for stretch in when_due(due):
        assert time.time() >= due[stretch].max()
        sent += range(10)[stretch]
    assert sent == list(range(10))


def test_rows_made_faster_than_real_time_start_in_the_past_and_others_now():
    assert parse(cli("simulate", "--rows", 5).stdout)[0]["ts"] == T
    live = parse(cli("simulate", "--rows", 2, "--rate", 4).stdout)
    assert 0 <= time.time() - live[-1]["ts"] / 1_000 < 120
