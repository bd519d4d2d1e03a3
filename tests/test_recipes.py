"""The analytics recipes and the sensor-array examples, each on files and on topics."""

import runpy
import sys
from collections import Counter

import duckdb
import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.spatial.distance import cdist

import streamjoin as sj
from tests.support import ROOT, T, consume, create_topic, produce, public_data

HOUR = 3_600_000


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def script(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


@pytest.fixture(params=["files", "topics"])
def run(request, tmp_path):
    """Runs a job on DataFrames: as CSV files, or as messages with a crash half way."""

    async def on_files(job, **inputs):
        for name, rows in inputs.items():
            rows.write_csv(tmp_path / f"{name}.csv")
        results = job.collect(**{name: tmp_path / f"{name}.csv" for name in inputs})
        assert results.rejects.is_empty()
        return results

    async def on_topics(job, **inputs):
        async with sj.in_memory(job) as topics:
            for name, rows in inputs.items():
                await topics.send(name, rows[: len(rows) // 2])
            await topics.restart(crash=True)
            for name, rows in inputs.items():
                await topics.send(name, rows[len(rows) // 2 :])
            await topics.advance("70d")
            assert not topics.rejects()
            return {n: pl.DataFrame(topics.rows(n), infer_schema_length=None) for n in job.outputs}

    return on_files if request.param == "files" else on_topics


async def test_alarms_that_fire_together(run):
    baskets = ["PL", "LBE", "PBEC", "PEC", "PLB", "PLBE", "PI", "PLB", "PLE", "LBC"]
    alarms = [
        {"site": "north", "ts": T + i * HOUR + j * 5_000, "alarm": alarm}
        for i, basket in enumerate(baskets)
        for j, alarm in enumerate(basket + basket[0])
    ]
    results = await run(example("alarms")["job"], alarms=pl.DataFrame(alarms))
    counts = {"".join(row["alarms"]): row["bursts"] for row in results["itemsets"].to_dicts()}
    pairs = {"LP": 5, "BL": 5, "BP": 4, "EP": 4, "BE": 3, "EL": 3}
    assert counts == {"P": 8, "L": 7, "B": 6, "E": 5, "C": 3} | pairs | {"BLP": 3}
    rules = {
        ("".join(row["when"]), "".join(row["then"])): (row["support"], row["confidence"])
        for row in results["rules"].to_dicts()
    }
    of_three = {rule: figures for rule, figures in rules.items() if len("".join(rule)) == 3}
    assert of_three == {("BP", "L"): (0.3, 0.75), ("BL", "P"): (0.3, 0.6), ("LP", "B"): (0.3, 0.6)}


async def test_operating_modes_keep_their_numbers_from_hour_to_hour(run):
    rng = np.random.default_rng(0)
    centres = np.array([[5, 0.5], [40, 2], [80, 6]])
    hour, mode = np.repeat([0, 1, 3], 60), rng.integers(3, size=180)
    points = centres[mode] + hour[:, None] * [2, 0.1] + rng.normal(0, [1, 0.1], (180, 2))
    rows = pl.DataFrame(points, ["power", "vibration"]).with_columns(
        machine=pl.lit("press"), ts=T + hour * HOUR + np.arange(180)
    )
    too_few = rows[:2].with_columns(ts=pl.lit(T + 2 * HOUR))
    result = (await run(example("modes")["job"], machines=pl.concat([rows, too_few]).sort("ts")))[
        "modes"
    ]
    true_modes = cdist(result[:3].select("power", "vibration"), centres).argmin(axis=1)
    assert len(result) == 9
    for row in result.to_dicts():
        own = (hour == (row["window_start"] - T) // HOUR) & (mode == true_modes[row["mode"]])
        assert (row["power"], row["vibration"]) == pytest.approx(points[own].mean(axis=0), 1e-9)
        assert row["rows"] == own.sum()


def machines(seed, count):
    rng = np.random.default_rng(seed)
    rows = {"model": rng.choice(["007", "P200"], count), "state": rng.choice(["ok", "worn"], count)}
    return pl.DataFrame(
        rows | {"power": rng.normal(40, 9, count), "vibration": rng.random(count) * 4}
    )


def vote(labelled, distances):
    nearest = sorted(range(len(labelled)), key=lambda i: distances[i])[:3]
    return Counter(labelled["state"][i] for i in nearest).most_common(1)[0][0]


async def test_nearest_neighbours(run):
    labelled, rows = machines(0, 40), machines(1, 50).drop("state")
    blank = pl.DataFrame({"model": ["other"]})
    job = example("neighbours")["make_job"](labelled)
    result = (await run(job, readings=pl.concat([rows, blank], how="diagonal")))["classified"]
    known, points = (each.select("power", "vibration").to_numpy() for each in (labelled, rows))
    distances = cdist(points, known, "seuclidean", V=known.var(axis=0))
    assert result["by_distance"].to_list() == [*(vote(labelled, d) for d in distances), None]
    mismatches = [
        [
            (a["model"] != b["model"])
            + 2 * (abs(a["power"] - b["power"]) > 5)
            + 3 * (abs(a["vibration"] - b["vibration"]) > 0.5)
            for b in labelled.to_dicts()
        ]
        for a in rows.to_dicts()
    ]
    assert result["by_matches"].to_list() == [*(vote(labelled, m) for m in mismatches), None]


def test_nearest_neighbours_as_a_script(monkeypatch, tmp_path):
    labelled = machines(0, 5).with_columns(state=pl.lit("ok"))
    labelled.write_csv(tmp_path / "labelled.csv")
    script(monkeypatch, "neighbours", *[tmp_path / "labelled.csv"] * 2, tmp_path / "out.csv")
    assert pl.read_csv(tmp_path / "out.csv")["by_distance"].to_list() == ["ok"] * 5


async def test_scoring_gives_what_the_model_does(run):
    scoring, rng = example("scoring"), np.random.default_rng(0)
    rows = pl.DataFrame(rng.normal(size=(300, 5)), scoring["FEATURES"])
    model = scoring["fit"](rows[:100].with_columns(Occupancy=(pl.col("Light") > 0).cast(int)))
    rows = rows.with_columns(CO2=pl.when(pl.col("CO2") < 1).then("CO2"))
    result = (await run(scoring["make_job"](model), readings=rows))["scored"]
    assert result["occupied"].to_list() == model.predict(rows.to_numpy()).tolist()


def test_scoring_predicts_the_occupancy_of_rows_it_has_not_seen(monkeypatch, tmp_path):
    header, *lines = public_data("occupancy.csv").read_text().splitlines(keepends=True)
    paths = [tmp_path / name for name in ("first day.csv", "later.csv", "out.csv")]
    paths[0].write_text("".join([header, *lines[:1_440]]))
    paths[1].write_text("".join([header, *lines[1_440:]]))
    script(monkeypatch, "scoring", *paths)
    scored = pl.read_csv(paths[2], infer_schema_length=None)
    assert len(scored) == 1_225
    assert (scored["occupied"] == scored["Occupancy"]).mean() > 0.9


def drifting():
    """Two days of a sensor that reads 5% high on the second."""
    rng, ts = np.random.default_rng(0), T + np.arange(96) * HOUR // 2
    true = rng.normal(21, 2, 96)
    read = true * np.repeat([1, 1.05], 48) + rng.normal(0, 0.1, 96)
    return {
        "sensor": pl.DataFrame({"room": "lab", "ts": ts + 700, "value": read}),
        "reference": pl.DataFrame({"room": "lab", "ts": ts, "value": true}),
    }


async def test_calibration_drift(run):
    inputs = drifting()
    result = (await run(example("drift")["job"], **inputs))["drift"]
    assert result["drifted"].to_list() == [False, True]
    read, true = (rows["value"].to_numpy()[48:] for rows in inputs.values())
    line, interval = (
        stats.linregress(read, true),
        stats.ttest_rel(read, true).confidence_interval(0.99),
    )
    assert result.select("bias_low", "bias_high", "gain", "offset").row(1) == pytest.approx(
        (*interval, line.slope, line.intercept), 1e-9
    )


def test_calibration_drift_on_kafka(broker, unique):
    places = {name: create_topic(broker, f"{unique}-{name}") for name in drifting()}
    for name, rows in drifting().items():
        produce(broker, f"{unique}-{name}", rows.to_dicts())
    output = {"drift": f"kafka://{broker.address}/{unique}"}
    sj.Job(unique, example("drift")["job"].outputs).run(
        inputs=places, outputs=output, until_end=True
    )
    assert [row["drifted"] for row in consume(broker, unique)] == [False, True]


async def test_the_squirrel_census(run):
    inputs = {
        name: pl.read_csv(public_data(f"squirrel_{name}.csv"), infer_schema=False)
        for name in ("sightings", "hectares")
    }
    (row,) = (await run(example("squirrels")["job"], **inputs))["running"].to_dicts()
    assert (row["cold_running"], row["cold"] - row["cold_running"]) == (296, 799)
    assert (row["warm_running"], row["warm"] - row["warm_running"]) == (368, 1_264)
    assert (round(row["test_chi2"], 3), round(row["test_p"], 5)) == (6.908, 0.00858)
    assert len((ROOT / "examples" / "squirrels.py").read_text().splitlines()) < 40


async def test_the_comfort_score(run):
    comfort = example("comfort_score")
    inputs = comfort["simulated_day"](rooms=2)
    scores = {}
    for quantity, rows in inputs.items():
        bands = comfort["SCORES"][quantity]
        query = f"select room, ts // {HOUR}, avg(value) from t group by all"
        for room, hour, mean in duckdb.from_arrow(rows.to_arrow()).query("t", query).fetchall():
            score = bands.scores[sum(mean >= edge for edge in bands.edges)]
            rooms = scores.setdefault(hour * HOUR, Counter())
            rooms[room] += score * comfort["WEIGHTS"][quantity] / 6
    result = (await run(comfort["job"], **inputs))["building-comfort"]
    assert result["window_start"].to_list() == sorted(scores)
    for row in result.to_dicts():
        rooms = list(scores[row["window_start"]].values())
        assert (row["comfort"], row["worst_room"]) == pytest.approx((np.mean(rooms), min(rooms)))


def test_the_comfort_score_as_a_script(monkeypatch, capsys):
    script(monkeypatch, "comfort_score")
    assert "2026-01-01 23:00:00" in capsys.readouterr().out


def test_beijing_by_the_hour_the_day_and_the_week(monkeypatch):
    folder = public_data("PRSA_Data_Dongsi_20130301-20170228.csv").parent
    levels = script(monkeypatch, "beijing", folder)["levels"]
    assert len(levels["daily"]) == 1_461
    day = levels["daily"].filter(window_start="2014-07-08T00:00:00+08:00")
    assert round(day["mean"].item(), 3) == 89.146
    hours = f"""select make_timestamp(year, month, day, hour, 0, 0) as t, avg("PM2.5") as v
        from read_csv('{folder}/PRSA_Data_*.csv', nullstr='NA') group by all"""
    for name, unit in {"hourly": "hour", "daily": "day", "weekly": "week"}.items():
        query = f"select date_trunc('{unit}', t), avg(v), max(v) from ({hours}) group by 1"
        expected = {at.isoformat(): row for at, *row in duckdb.sql(query).fetchall() if row[0]}
        actual = levels[name].drop_nulls().sort("window_start")
        assert actual["window_start"].str.head(19).to_list() == sorted(expected)
        np.testing.assert_allclose(
            actual["mean", "peak"], [expected[at] for at in sorted(expected)]
        )


async def test_the_earlier_incidents_most_like_this_one(run):
    incidents = [["pump 2 hot", "pump 2 stopped"], ["door open"], ["fan hot"], ["pump 2 hot"]]
    alarms = [
        {"site": "north", "ts": T + i * HOUR + j * 1_000, "text": text}
        for i, texts in enumerate(incidents)
        for j, text in enumerate(texts)
    ]
    found = (await run(example("incidents")["job"], alarms=pl.DataFrame(alarms)))["similar"]
    counts = [Counter(" ".join(texts).split()) for texts in incidents]
    idf = {w: np.log(5 / (1 + sum(w in c for c in counts))) + 1 for each in counts for w in each}
    vectors = np.array([[each[word] * weight for word, weight in idf.items()] for each in counts])
    cosines = 1 - cdist(vectors[-1:], vectors, "cosine")[0]
    last = found.filter(pl.col("began") == T + 3 * HOUR)
    assert last["earlier"].to_list() == [T, T + 2 * HOUR]
    assert last["similarity"].to_list() == pytest.approx(cosines[[0, 2]])


async def test_a_failed_sensor_is_estimated_from_those_most_like_it(run):
    wave = np.sin(np.arange(14) / 2)
    values = {"failed": 20 + 2 * wave, "like": 5 + wave, "also": 9 + 4 * wave, "unlike": -wave}
    rows = [
        {"site": "north", "sensor": sensor, "ts": T + hour * HOUR, "value": own[hour]}
        for hour in range(14)
        for sensor, own in values.items()
        if sensor != "failed" or hour < 11
    ]
    found = (await run(example("stand_ins")["job"], readings=pl.DataFrame(rows)))["estimates"]
    assert found["sensor"].to_list() == ["failed"] * 3
    assert found["estimate"].to_list() == pytest.approx(values["failed"][11:])
