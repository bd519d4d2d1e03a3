"""Why is there no output? Each cause is set up, and must be the one that is named."""

import logging
import random
from datetime import UTC, datetime

import polars as pl
import pytest

import streamjoin as sj
from streamjoin.runtime.silence import Silence
from streamjoin.windows.durations import SECOND
from tests.serving import paired
from tests.support import T

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


def rows(*seconds, room="lab"):
    return [{"room": room, "ts": T + second * 1000, "value": 1} for second in seconds]


def hourly(stream=None, **settings):
    stream = stream or sj.source("a", key="room", time="ts")
    return sj.Job("hourly", {"out": stream.reduce("1h", n=sj.count())}, **settings)


def told(topics):
    tasks = topics.worker.context.stats.tasks.values()
    return [(why["cause"], why["text"]) for task in tasks for why in task["why"].values()]


async def why(topics):
    for _ in range(2):
        await topics.advance("11s")
    return told(topics)


@pytest.mark.parametrize(
    ("a", "b", "cause", "words"),
    [
        (rows(0), [], "input", "no rows from b"),
        (rows(0), rows(0, room="Lab\n"), "keys", 'a has "lab"; b has "Lab\\n"'),
        (rows(0, 60), rows(3600, 3660), "times", "times of a are 1h behind those of b"),
        (rows(3600), rows(0), "times", "times of b are 1h behind those of a"),
        (rows(0, 10), rows(5, 15), "times", "closer than 5s (the join is within 2s)"),
        (rows(0), ["{"], "rejects", "every row of b is rejected (not JSON)"),
        (rows(0), rows(86_400), "rejects", "every row of b is rejected (future)"),
    ],
)
async def test_a_join_without_results(a, b, cause, words, caplog):
    async with sj.in_memory(paired("pairs"), now=NOON) as topics:
        await topics.send("b", b)
        await topics.send("a", a)
        assert told(topics) == []
        ((found, text),) = await why(topics)
        assert found == cause and words in text
        await why(topics)
        assert caplog.messages.count(f"No output: {text}") == 1
        await topics.send("a", rows(4000))
        await topics.send("b", rows(4000))
        assert await why(topics) == []


async def test_an_input_that_falls_silent_is_named():
    async with sj.in_memory(paired("pairs"), now=NOON) as topics:
        for name in "ab":
            await topics.send(name, rows(0))
        assert await why(topics) == []
        await topics.send("a", rows(30))
        assert await why(topics) == [
            ("input", "the join has had no rows from b since its last result")
        ]


async def test_an_empty_partition_is_named_until_it_is_passed_over():
    async with sj.in_memory(hourly(idle="5m"), partitions=3, now=NOON) as topics:
        for partition in (0, 2):
            await topics.send("a", rows(0, 7200), partition=partition)
        ((cause, text),) = await why(topics)
        assert cause == "partition" and "partition 1 of a, which has had no rows" in text
        await topics.send("a", rows(60), partition=1)
        ((cause, text),) = await why(topics)
        assert "partition 1 of a, which is at 2026-01-01T00:01:00+00:00, 2h behind" in text
        await topics.advance("6m")
        assert topics.rows("out") and [cause for cause, _ in await why(topics)] == ["silence"]


@pytest.mark.parametrize("tasks", [1, 2])
async def test_producers_that_stop_are_named_and_not_the_lateness(tasks, caplog):
    """Only one partition has rows, so a second task learns of them from the first."""
    async with sj.in_memory(hourly(), partitions=2, parallelism=tasks, now=NOON) as topics:
        for second in range(0, 80, 2):
            await topics.advance("2s")
            await topics.send("a", rows(second))
            assert "silence" not in dict(told(topics))
        said = ("silence", "no rows since 2026-01-01T12:01:20+00:00 from a: check the producers")
        for pause in ("12s", "1m", "2h"):
            await topics.advance(pause)
            assert told(topics) == [said] * tasks
        assert topics.rows("out") and said[1] in caplog.text
        await topics.send("a", rows(9000))
        await topics.advance("3s")
        assert "silence" not in dict(told(topics))


async def test_the_pauses_of_slow_sensors_are_no_silence():
    async with sj.in_memory(hourly(idle="20m"), now=NOON) as topics:
        for minute in range(16):
            await topics.send("a", rows(minute * 60)) if minute % 5 == 0 else None
            await topics.advance("1m")
            assert "silence" not in dict(told(topics))
        await topics.advance("15m")
        assert "no rows since 2026-01-01T12:15:00" in dict(told(topics))["silence"]


def test_an_outage_is_no_silence_and_no_usual_pause():
    silence = Silence(60 * SECOND, 0)
    for second in (1, 2, 3):
        silence.hear(second * SECOND, 0)
    silence.hear(3 * SECOND, 30 * SECOND)
    assert not silence.is_unusual(35 * SECOND) and silence.is_unusual(41 * SECOND)
    silence.hear(42 * SECOND, 30 * SECOND)
    assert silence.is_unusual(53 * SECOND)


async def test_an_input_that_never_has_rows_is_silent_after_idle():
    async with sj.in_memory(hourly(), now=NOON) as topics:
        await topics.advance("61s")
        assert "no rows since the start at 2026-01-01T12:00:00" in dict(told(topics))["silence"]


async def test_a_task_names_the_one_that_it_waits_for():
    async with sj.in_memory(hourly(), partitions=2, parallelism=2, now=NOON) as topics:
        await topics.send("a", [row for room in "abcdefgh" for row in rows(0, 7200, room=room)])
        texts = sorted(text for _, text in await why(topics))
        assert "task 1 reads" in texts[0] and "partition 1 of a" in texts[1]


async def test_an_open_window_is_no_warning(caplog):
    async with sj.in_memory(hourly(), now=NOON) as topics:
        assert await why(topics) == []
        await topics.send("a", rows(600))
        ((cause, text),) = await why(topics)
        assert cause == "window" and "2026-01-01T00:09:00" in text
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_the_first_step_that_stops_rows_is_named():
    hot = sj.source("a", key="room", time="ts").filter(pl.col("value") > 5)
    async with sj.in_memory(hourly(hot), now=NOON) as topics:
        await topics.send("a", [rows(0)[0] | {"value": 9}, rows(7200)[0] | {"value": 9}])
        assert await why(topics) == []
        await topics.send("a", rows(7300))
        ((cause, text),) = await why(topics)
        assert cause == "condition" and text.startswith("filter")


def test_files_are_judged_at_their_end_as_brute_force_would(caplog):
    chance, job, met = random.Random(6), paired("pairs"), set()
    for _ in range(40):
        a, b = (
            [rows(chance.randrange(12), room=chance.choice("xyz"))[0] for _ in range(2)]
            for _ in "ab"
        )
        apart = [abs(x["ts"] - y["ts"]) for x in a for y in b if x["room"] == y["room"]]
        caplog.clear()
        job.collect(a=pl.DataFrame(a), b=pl.DataFrame(b))
        said = [message for message in caplog.messages if message.startswith("No output")]
        if not apart:
            assert "no key in common" in said[0]
        elif min(apart) > 2000:
            assert f"closer than {min(apart) // 1000}s" in said[0]
        else:
            assert not said
        met.add((bool(apart), bool(said)))
    assert len(met) == 3


def test_a_file_whose_rows_an_operator_rejects_is_not_said_to_be_too_short(caplog):
    stream = sj.source("a", key="room", time="ts").reduce("1h", mean=sj.mean("room"))
    with pytest.raises(sj.RunError, match="more than half"):
        sj.Job("j", {"out": stream}).collect(a=pl.DataFrame(rows(0, 1)))
    assert "every row that reaches reduce is rejected (not a number: room)" in caplog.text


async def test_an_alert_that_has_nothing_to_tell_is_not_said_to_wait():
    alarms = sj.source("a", key="room", time="ts").alert(pl.col("value") > 5)
    async with sj.in_memory(sj.Job("alarms", {"out": alarms}), now=NOON) as topics:
        await topics.send("a", rows(0, 100))
        ((cause, text),) = await why(topics)
        assert cause == "window" and "has no new event" in text
