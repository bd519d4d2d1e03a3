"""Wrong clocks and useless messages cost no good row, and hold no result back."""

import asyncio
import json
import random
import time
from collections import Counter

import pytest

import streamjoin as sj
from tests.support import T, consume, create_topic, produce, producer, wait_until
from tests.test_live_time import NOW, counting, counts, row

HOUR = 3_600_000


def per_minute(rows):
    return Counter((each["k"], each["ts"] // 60_000 * 60_000) for each in rows)


def counted(results):
    return {(each["k"], each["window_start"]): each["n"] for each in results}


@pytest.mark.parametrize("seed", range(8))
async def test_one_fast_device_makes_no_row_late_at_any_batching(seed):
    rng, rows = random.Random(seed), []
    devices, fast_from = rng.randint(2, 5), rng.randrange(10, 200)
    fast = range(fast_from, fast_from + rng.choice([1, 1, 500]))
    for second in range(0, 600, 5):
        for device in rng.sample(range(devices), devices):
            ahead = device == 0 and (second in fast or second // 5 == fast_from // 5)
            rows.append(row(second + 1_800 * ahead, f"d{device}"))
    async with sj.in_memory(counting(correct_for="0"), now=NOW, parallelism=seed % 2 + 1) as topics:
        await topics.send("in", rows[:devices])
        at = devices
        while at < len(rows):
            some = rows[at : at + rng.choice([1, 3, 60])]
            await topics.send("in", some, timestamp=max(each["ts"] for each in some))
            at += len(some)
            if rng.random() < 0.15:
                await topics.restart(crash=True, parallelism=rng.randint(1, 2))
        assert max(start for start, _ in counts(topics)) >= 420
        await topics.advance("1h")
        assert (counted(topics.rows("out")), topics.rejects()) == (per_minute(rows), [])


async def test_without_a_key_devices_are_told_apart_by_their_messages_keys():
    job = sj.Job(
        "all", {"out": sj.source("in", time="ts").reduce("1m", n=sj.count())}, correct_for="0"
    )
    async with sj.in_memory(job, now=NOW) as topics:
        for key, second in ("a", 0), ("b", 1_800), ("a", 2):
            await topics.send("in", [row(second)], key=key)
        await topics.advance("1h")
        assert counts(topics) == [(0, 2), (1_800, 1)]


@pytest.mark.parametrize("by_clock", [False, True])
async def test_a_device_that_has_stopped_holds_nothing_back(by_clock):
    async with sj.in_memory(counting(correct_for="0"), now=NOW) as topics:
        await topics.send("in", [row(0, "stopped"), row(1)])
        if by_clock:
            for second in (2, 3, 130):
                await topics.advance("25s")
                await topics.send("in", [row(second)])
        else:
            await topics.send("in", [row(second) for second in range(70, 131, 10)])
        assert len(counts(topics)) == 2


@pytest.mark.parametrize("fault", ["reset", "stopped"])
async def test_nor_does_one_whose_clock_is_reset_or_stops(fault):
    async with sj.in_memory(counting(correct_for="0"), now=NOW) as topics:
        for second in range(0, 400, 20):
            wrong = second - 10**8 if fault == "reset" else 60
            await topics.send("in", [row(second), row(wrong if second > 60 else second, "bad")])
            await topics.advance("20s")
        good = [each["n"] for each in topics.rows("out") if each["k"] == "k"]
        assert good == [3] * 5


@pytest.mark.parametrize("live_rows", [1, 20])
async def test_a_clock_that_was_never_set_gives_way_only_to_a_steady_live_device(live_rows):
    async with sj.in_memory(counting(correct_for="0"), now=NOW) as topics:
        for step in range(20):
            live = [row(3_600 + step * 20)] * (step < live_rows)
            await topics.send("in", [row(step * 20 - 10**8, "old"), *live])
            await topics.advance("20s")
        if live_rows == 1:
            assert not topics.rejects()
        else:
            assert [each["n"] for each in topics.rows("out") if each["k"] == "k"] == [3] * 5


async def test_one_fast_upload_within_the_lateness_makes_no_row_late():
    async with sj.in_memory(counting(lateness="11m", correct_for="0"), now=NOW) as topics:
        for start in (0, 600, 1_200):
            for device in ("a", "b", "fast"):
                first = start + 1_800 * (device == "fast" and start == 600)
                await topics.send("in", [row(first + n * 10, device) for n in range(60)])
        assert not topics.rejects()


@pytest.mark.parametrize("age", [0, 50 * 3_600])
async def test_a_producer_with_a_slow_clock_loses_no_row_and_delays_no_result(age):
    async with sj.in_memory(counting(correct_for="0"), now=NOW) as topics:
        for second in range(3_600 - age, 3_900 - age, 30):
            await topics.send("in", [row(second)], timestamp=row(second)["ts"] - 2 * HOUR)
            await topics.advance("30s")
        assert [n for _, n in counts(topics)] == [2, 2, 2] and not topics.rejects()


def test_a_backlog_with_a_fast_device_and_a_slow_producer_loses_nothing(broker, unique):
    given, sender = create_topic(broker, f"{unique}in"), producer(broker)
    start = int(time.time() * 1_000) - 3 * HOUR
    rows = [{"k": f"d{n % 9}", "ts": start + n * 20, "v": "x" * 100} for n in range(60_000)]
    rows[900]["ts"] += HOUR // 2
    for each in rows:
        stamp = each["ts"] - 2 * HOUR * (each["k"] == "d5")
        sender.produce(f"{unique}in", json.dumps(each), timestamp=stamp)
    assert sender.flush(60) == 0
    job = sj.Job(
        unique,
        {"out": sj.source("in", key="k", time="ts").reduce("1m", n=sj.count())},
        correct_for="0",
    )
    out = f"kafka://{broker.address}/{unique}"
    done = job.run(inputs={"in": given}, outputs={"out": out}, until_end=True)
    assert (counted(consume(broker, unique)), done.rejects) == (per_minute(rows), {})


@pytest.mark.parametrize("junk", ["PING", {"k": "k"}, {"ts": T}, row(86_400), None])
async def test_a_partition_of_only_rejected_messages_is_passed_over(junk):
    async with sj.in_memory(counting(correct_for="0"), now=NOW, partitions=2) as topics:
        for second in range(0, 150, 20):
            await topics.send("in", [row(second)])
            await topics.send("in", [junk], partition=1)
            await topics.advance("20s")
        assert counts(topics) == [(0, 3)]


async def test_so_is_one_whose_clock_is_stuck_behind_the_watermark():
    async with sj.in_memory(counting(correct_for="0"), now=NOW, partitions=2) as topics:
        for second in range(0, 400, 20):
            await topics.send("in", [row(second)])
            await topics.send("in", [row(-500)] * (second > 100), partition=1)
            await topics.advance("20s")
        assert len(counts(topics)) == 5


@pytest.mark.parametrize("tasks", [1, 2])
async def test_catching_up_passes_over_partitions_only_once_they_are_known_to_be_silent(tasks):
    async with sj.in_memory(
        counting(correct_for="0"), now=NOW, partitions=3, parallelism=tasks
    ) as topics:

        async def catch_up(*sent):
            for partition, second in sent:
                await topics.send("in", [row(second)], partition=partition)
            await topics.restart(catch_up=True)
            await topics.finished()
            return [start for start, _ in counts(topics)]

        await catch_up()
        assert await catch_up((0, 0), (0, 200), (1, 130)) == [0]
        assert await catch_up((0, 400)) == [0]
        await topics.advance("2m")
        assert await catch_up((0, 410)) == [0, 120, 180]
        assert await catch_up((0, 900), (1, 420), (1, 430)) == [0, 120, 180]
        assert not topics.rejects()


async def test_pings_and_an_empty_partition_hold_nothing_back_on_kafka(broker, unique):
    topic = f"{unique}in"
    create_topic(broker, topic, 2)
    produce(broker, topic, [row(0), row(200)], partition=0)
    stream = sj.source(topic, key="k", time="ts").reduce("1m", n=sj.count())
    job = sj.Job(unique, {unique: stream}, idle="2s")
    assert (await job.serve(brokers=broker.address, catch_up=True)).rows_out.total() == 1

    def pinging():
        produce(broker, topic, [b"PING"], partition=1)
        produce(broker, topic, [row(400)], partition=0)
        return running.counts.rows_out.total()

    async with job.start(brokers=broker.address) as running:
        await asyncio.to_thread(wait_until, pinging, 20)
    assert [each["window_start"] for each in consume(broker, unique)] == [T, T + 180_000]
