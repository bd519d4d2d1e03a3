"""`alert`, `presence` and `process`, against brute force; and their timers, live."""

import random
from dataclasses import dataclass, field
from datetime import UTC, datetime

import polars as pl
import pytest

import streamjoin as sj
from tests.driver import drive, readings
from tests.support import T

v = pl.col("v")
source = sj.source("s", key="k", time="ts")
NOW = datetime.fromtimestamp(T / 1_000 + 3_600, UTC)


def by_key(rows):
    return {k: [row for row in rows if row["k"] == k] for k in {row["k"] for row in rows}}


def each_key(rows, events_of):
    end, ordered = max(row["ts"] for row in rows), sorted(rows, key=lambda row: row["ts"])
    made = {k: list(events_of(own, end)) for k, own in by_key(ordered).items()}
    return {k: events for k, events in made.items() if events}


def alarms(hold, low):
    def events_of(rows, end):
        rows = [row for row in rows if row["v"] is not None]
        while start := next((row for row in rows if row["v"] > 3), None):
            rows = rows[rows.index(start) :]
            held = [row for row in rows if row["ts"] <= start["ts"] + hold]
            if broken := next((row for row in held if row["v"] <= 3), None):
                rows = rows[rows.index(broken) :]
                continue
            if start["ts"] + hold > end:
                return
            yield held[-1] | {"ts": start["ts"] + hold, "state": "raised"}
            if not (clear := next((row for row in rows[len(held) :] if row["v"] <= low), None)):
                return
            yield clear | {"state": "cleared"}
            rows = rows[rows.index(clear) :]

    return events_of


@pytest.mark.parametrize("seed", range(8))
def test_alerts_in_any_batches_spilled_and_restored(seed):
    rows = readings(random.Random(seed), 90)
    outputs = {"plain": source.alert(v > 3), "held": source.alert(v > 3, hold="2s", clear=v <= 1)}
    found = drive(sj.Job("j", outputs), {"s": rows}, seed)
    assert by_key(found["plain"]) == each_key(rows, alarms(0, 3))
    assert by_key(found["held"]) == each_key(rows, alarms(2_000, 1))


def comings_and_goings(rows, end):
    for before, row, after in zip([None, *rows], rows, [*rows[1:], None], strict=False):
        if not before or row["ts"] - before["ts"] > 4_000:
            yield {"k": row["k"], "ts": row["ts"], "state": "online"}
        if (after["ts"] if after else end + 1) > row["ts"] + 4_000:
            yield {"k": row["k"], "ts": row["ts"] + 4_000, "state": "offline"}


@dataclass
class Seen:
    online: bool = False


def watch(rows, state):
    for each in rows:
        if isinstance(each, sj.Timer):
            state.online = False
            rows.emit(state="offline")
        else:
            if not state.online:
                rows.emit(state="online")
            state.online = True
            rows.set_timer("4s")


@dataclass
class Total:
    rows: int = 0
    times: list[datetime] = field(default_factory=list)


def numbered(rows, state):
    made = rows.frame.select("_row", "n", number=pl.col("_row") + state.rows + 1)
    state.rows += len(rows)
    state.times = [rows.now]
    return made


@pytest.mark.parametrize("seed", range(8))
def test_presence_and_process_in_any_batches_spilled_and_restored(seed):
    rows = readings(random.Random(seed), 60, keys=5)
    outputs = {
        "presence": source.presence("4s"),
        "process": source.process(watch, state=Seen),
        "frames": source.process(numbered, state=Total),
    }
    found = drive(sj.Job("j", outputs), {"s": rows}, seed)
    assert by_key(found["presence"]) == by_key(found["process"])
    assert by_key(found["presence"]) == each_key(rows, comings_and_goings)
    assert by_key(found["frames"]) == each_key(
        rows,
        lambda own, _: (
            {"k": row["k"], "ts": row["ts"], "n": row["n"], "number": i + 1}
            for i, row in enumerate(own)
        ),
    )


def at(second, k="a", **more):
    return {"k": k, "ts": T + 1_000 * second, **more}


def told(rows):
    return [(row["k"], (row["ts"] - T) // 1_000, row["state"]) for row in rows]


def test_the_end_of_input_is_the_sources_own_whatever_is_filtered_or_read_beside_it():
    rows = pl.DataFrame([at(0, v=1), at(8, "b", v=1), at(10, "b", v=0)])
    other = sj.source("other", key="k", time="ts").reduce("1h", n=sj.count())
    job = sj.Job("j", {"out": source.filter(v > 0).presence("10s"), "other": other})
    found = job.collect(s=rows, other=pl.DataFrame([at(second) for second in range(0, 500, 5)]))
    assert told(found["out"].to_dicts()) == [
        ("a", 0, "online"),
        ("b", 8, "online"),
        ("a", 10, "offline"),
    ]


def test_an_alert_keeps_a_rows_own_state_and_has_its_columns_without_events():
    rows = pl.DataFrame([at(0, state="run"), at(1, state="fault")])
    alert = source.alert(sj.lag("state") != pl.col("state"))
    assert alert.collect(rows).to_dicts() == [at(1, state="raised", s_state="fault")]
    assert alert.collect(rows[:1]).columns == ["k", "ts", "state", "s_state"]
    assert alert.select("s_state").collect(rows)["s_state"].to_list() == ["fault"]


async def test_timers_fire_in_silence_survive_a_crash_and_move_with_their_keys():
    job = sj.Job("j", {"out": source.presence("10m"), "own": source.process(watch, state=Seen)})
    async with sj.in_memory(job, partitions=2, now=NOW) as topics:
        for partition in range(2):
            rows = [at(0, f"k{partition}{i}") for i in range(4)]
            await topics.send("s", rows, partition=partition)
        await topics.advance("2m")
        await topics.restart(crash=True)
        await topics.restart(parallelism=3)
        assert {row["state"] for row in topics.rows("out")} == {"online"}
        await topics.advance("2m")
        await topics.advance("15m")
        keys = [f"k{partition}{i}" for partition in range(2) for i in range(4)]
        for output, timeout in ("out", 600), ("own", 4):
            assert sorted(told(topics.rows(output))) == [
                event for k in keys for event in ((k, 0, "online"), (k, timeout, "offline"))
            ]


async def test_a_late_row_counts_if_it_is_its_keys_latest_and_no_event_goes_back():
    job = sj.Job("j", {"out": source.presence("10s")}, lateness="0s")
    async with sj.in_memory(job, now=NOW) as topics:
        await topics.send("s", [at(5), at(100, "b"), at(100, "c")])
        await topics.send("s", [at(8), at(5), at(2)])
        await topics.send("s", [at(111, k) for k in "bc"])
        assert told(by_key(topics.rows("out"))["a"]) == [
            ("a", 5, "online"),
            ("a", 15, "offline"),
            ("a", 15, "online"),
            ("a", 18, "offline"),
        ]
        assert [each["reason"] for each in topics.rejects()] == ["late", "late"]


@pytest.mark.parametrize("ending", ["caught up", "silence", "end"])
async def test_a_buffer_that_comes_in_pieces_brings_its_key_online_once(ending):
    job = sj.Job("j", {"out": source.presence("10s")}, lateness="0s")
    async with sj.in_memory(job, now=NOW) as topics:
        await topics.send("s", [at(0), at(100, "b"), at(100, "c")])
        for piece, seconds in enumerate([(5, 14), (22, 30), (50,), (58,)]):
            await topics.send("s", [*map(at, seconds), *(at(101 + piece, k) for k in "bc")])
            await topics.restart(crash=piece % 2 == 1)
        if ending == "end":
            await topics.restart(until_end=True)
            await topics.finished()
        else:
            await topics.send("s", [*map(at, range(60, 111, 10))] * (ending == "caught up"))
            await topics.advance("5m")
        events = [event[1:] for event in told(by_key(topics.rows("out"))["a"])]
    # The first outage was announced before its rows came. The second is in the rows themselves.
    times = [0, 10, 10, 40, 50, 120 if ending == "caught up" else 68]
    assert events == list(zip(times, ["online", "offline"] * 3, strict=True))


@pytest.mark.parametrize("ending", ["silence", "end"])
@pytest.mark.parametrize("seed", range(3))
async def test_a_buffer_that_comes_in_pieces_raises_the_alarms_of_its_file(ending, seed):
    rng = random.Random(seed)
    rows = [at(s) | {"v": rng.choice([0, 9, 9, 9, None])} for s in range(0, 88, 4)]
    rows += [at(88) | {"v": 0}, at(89) | {"v": 9}]
    wanted = told(alarms(10_000, 3)(rows, T + 100_000))
    assert wanted[-1] == ("a", 99, "raised")
    job = sj.Job("j", {"out": source.alert(v > 3, hold="10s")}, lateness="0s")
    async with sj.in_memory(job, now=NOW) as topics:
        await topics.send("s", [at(100, k) | {"v": 0} for k in "bc"])
        for piece in range(8):
            others = (at(101 + piece, k) | {"v": 0} for k in "bc")
            await topics.send("s", [*rows[3 * piece : 3 * piece + 3], *others])
            if piece % 3 == 1:
                await topics.restart(crash=piece > 3)
        if ending == "end":
            await topics.restart(until_end=True)
            await topics.finished()
        else:
            await topics.advance("5m")
        assert told(topics.rows("out")) == wanted


async def test_a_retraction_is_rejected_and_withdraws_no_alarm():
    means = source.reduce("10s", v=sj.mean("v"))
    async with sj.in_memory(sj.Job("j", {"out": means.alert(v > 3)}), now=NOW) as topics:
        await topics.send("s", [at(1, v=5), at(100, "b", v=0), at(100, "c", v=0)])
        await topics.send("s", [at(2, v=0)])
        (alarm,) = topics.latest("out")
        assert (alarm["state"], alarm["window_end"], alarm["v"]) == ("raised", T + 10_000, 5)
        reasons = sorted(each["reason"].split(":")[0] for each in topics.rejects())
        assert reasons == ["correction", "late"]


async def test_an_edited_threshold_goes_on_from_the_alarms_that_are_raised():
    async with sj.in_memory(sj.Job("j", {"out": source.alert(v > 3)}), now=NOW) as topics:
        await topics.send("s", [at(1, v=5)])
        await topics.advance("3m")
        await topics.restart(sj.Job("j", {"out": source.alert(v > 6)}))
        await topics.send("s", [at(300, v=5)])
        await topics.advance("3m")
        assert told(topics.rows("out")) == [("a", 1, "raised"), ("a", 300, "cleared")]


@dataclass
class Needy:
    count: int


def spoil(rows, state):
    state.online = object()


def test_mistakes_in_process_name_their_cause():
    rows = pl.DataFrame([at(0)])
    with pytest.raises(sj.JobError, match="have defaults"):
        source.process(watch, state=Needy)
    with pytest.raises(sj.JobError, match="two arguments"):
        source.process(lambda rows: None, state=Seen)
    with pytest.raises(sj.RunError, match=r"state of spoil .* cannot be stored"):
        source.process(spoil, state=Seen).collect(rows)
    with pytest.raises(sj.RunError, match=r"longer than zero.* at 2026-01-01T00:00:00.*, k 'a'"):
        source.process(lambda rows, state: rows.set_timer("0s"), state=Seen).collect(rows)


@pytest.mark.parametrize("parallelism", [1, 2])
async def test_an_alarm_waits_only_for_its_own_sources_lateness(parallelism):
    doors = sj.source("doors", key="k", time="ts", lateness="2s")
    meters = sj.source("meters", key="k", time="ts")
    outputs = {"open": doors.alert(pl.col("v") > 0), "kwh": meters.reduce("10s", n=sj.count())}
    job = sj.Job("j", outputs, lateness="10m", idle="30s")
    told = sj.explain(job)
    assert "waits 2s, the lateness of doors" in told and "waits 10m, the lateness of meters" in told
    now = datetime.fromtimestamp(T / 1_000 + 60, UTC)
    async with sj.in_memory(job, now=now, parallelism=parallelism) as topics:
        await topics.send("meters", [{"k": "a", "ts": T}, {"k": "a", "ts": T + 40_000}])
        await topics.send("doors", [{"k": "a", "ts": T + 1_000 * s, "v": s % 2} for s in range(5)])
        assert [row["state"] for row in topics.rows("open")] == ["raised"]
        await topics.restart(crash=True)
        await topics.advance("40s")
        assert [row["state"] for row in topics.rows("open")] == ["raised", "cleared"] * 2
        await topics.send("meters", [{"k": "a", "ts": T + 1}])
        assert topics.rows("kwh") == []
        await topics.advance("15m")
        assert [row["n"] for row in topics.rows("kwh")] == [2, 1]
        assert topics.rejects() == []
