"""Resuming a job: what carries on, and what is refused rather than done wrongly."""

import asyncio
import base64
import json
import time
from pathlib import Path

import polars as pl
import pytest

import streamjoin as sj
from streamjoin.connectors.memory import MemoryReader
from streamjoin.runtime.progress import JobClock, Summary
from streamjoin.windows.durations import END
from tests.support import T
from tests.test_live_time import NOW, counting, counts, row

SOURCE = sj.source("in", key="k", time="ts")
FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1.json"


def filtered(above):
    return sj.Job("counts", {"out": SOURCE.filter(pl.col("v") > above).reduce("1m", n=sj.count())})


@pytest.mark.parametrize("guarantee", ["exactly-once", "at-least-once"])
@pytest.mark.parametrize("crash", [False, True])
async def test_restored_windows_close_once_like_any_others(crash, guarantee):
    async with sj.in_memory(counting(), now=NOW, guarantee=guarantee) as topics:
        await topics.send("in", [row(0), row(70), row(130)])
        await topics.restart(crash=crash)
        await topics.send("in", [row(71)])
        await topics.restart(crash=crash)
        await topics.advance("10m")
        assert counts(topics) == [(0, 1), (60, 2), (120, 1)]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (counting("2m"), "was .*window 1m.* is now .*window 2m.*--name.*reset"),
        (counting(timezone="Asia/Tokyo"), "timezone Asia/Tokyo"),
        (
            sj.Job(
                "counts", {"out": SOURCE.key_by("v").reduce("1m", n=sj.count(), total=sj.sum("v"))}
            ),
            "by v",
        ),
    ],
)
async def test_a_job_whose_windows_or_keys_changed_is_refused(changed, message):
    async with sj.in_memory(counting(), now=NOW) as topics:
        await topics.send("in", [row(0)])
        with pytest.raises(sj.JobError, match=message):
            await topics.restart(changed)
        await topics.restart(counting())
        await topics.advance("5m")
        assert counts(topics) == [(0, 1)]


async def test_a_changed_filter_resumes_after_a_clean_stop():
    async with sj.in_memory(filtered(0), now=NOW) as topics:
        await topics.send("in", [row(0, value=1)])
        await topics.restart(filtered(5))
        await topics.send("in", [row(1, value=1), row(2, value=9)])
        await topics.advance("5m")
        assert counts(topics) == [(0, 2)]


async def test_a_step_that_repeats_differently_stops_the_job_unless_accepted():
    async with sj.in_memory(filtered(0), now=NOW) as topics:
        await topics.send("in", [row(0, value=1), row(200, value=9)])
        with pytest.raises(
            sj.RunError,
            match=r"2 in, 1 kept.*first gave rows 2 in, 2 kept, 1 out.*--accept-changes",
        ):
            await topics.restart(filtered(5), crash=True)
        await topics.restart(accept_changes=True)
        await topics.restart(crash=True, accept_changes=False)
        await topics.advance("5m")
        assert counts(topics) == [(0, 1), (180, 1)]


async def test_a_change_that_only_the_state_shows_is_caught_too():
    async with sj.in_memory(filtered(0), now=NOW) as topics:
        await topics.send("in", [row(0, value=1)])
        with pytest.raises(sj.RunError, match="--accept-changes"):
            await topics.restart(filtered(5), crash=True)


@pytest.mark.parametrize(
    "read", [True, False], ids=["before it was replayed", "before it was read"]
)
async def test_input_that_retention_removed_stops_the_job(read):
    async with sj.in_memory(counting(), now=NOW) as topics:
        if read:
            await topics.send("in", [row(0)])
        else:
            topics.cluster.append("in", 0, pl.Series(["k"]), pl.Series(["{}"])).committed = True
        await topics.cluster.delete_before("in", 0, 1)
        with pytest.raises(sj.RunError, match=r"no longer has offset 0.*retention"):
            await topics.restart(crash=True)


@pytest.mark.parametrize("step", ["map_rows", "map_batches"])
async def test_an_exception_in_a_function_names_the_row_and_loses_nothing(step):
    def job(poison):
        def check(given):
            if poison in (given["v"].to_list() if step == "map_batches" else [given["v"]]):
                raise ValueError("too hot")
            return given

        return sj.Job("counts", {"out": getattr(SOURCE, step)(check).reduce("1m", n=sj.count())})

    async with sj.in_memory(job(99), now=NOW) as topics:
        with pytest.raises(
            sj.RunError, match=r'check raised ValueError.*too hot.*"v":99.*offset\W+3'
        ):
            await topics.send("in", [row(0), row(1), row(2), row(3, value=99), row(4)])
        await topics.restart(job(-1))
        await topics.advance("5m")
        assert counts(topics) == [(0, 5)]


async def test_a_worker_that_wakes_after_its_successor_cleared_the_exchange_carries_on(monkeypatch):
    fetch, pausing, awake = MemoryReader.fetch, [True], asyncio.Event()

    async def pausable(reader, wanted, wait):
        if pausing:
            await (awake if reader._topic.endswith(".exchange") else asyncio.Event()).wait()
        return await fetch(reader, wanted, wait)

    async with sj.in_memory(counting(), now=NOW, parallelism=2) as topics:
        await topics.send("in", [row(0)])
        monkeypatch.setattr(MemoryReader, "fetch", pausable)
        await asyncio.sleep(0.7)
        pausing.clear()
        successor = sj.in_memory(counting(), parallelism=2)
        successor.cluster = topics.cluster
        async with successor:
            await successor.send("in", [row(1), row(2)])
        awake.set()
        await topics.send("in", [row(3)])
        await topics.restart(until_end=True)
        await topics.finished()
    assert sum(each["n"] for each in topics.rows("out")) == 4


async def test_state_that_cannot_spill_stops_the_job_and_loses_nothing():
    other = sj.source("b", key="k", time="ts")
    job = sj.Job("big", {"out": sj.join(SOURCE, other, last=5_000, scope="stream")}, lateness="0s")
    async with sj.in_memory(job, now=NOW, max_state=100_000) as topics:
        await topics.send("b", [row(400, "k0"), row(400, "k2999")])
        with pytest.raises(sj.RunError, match=r"state of join \(.*last 5000.*\).*--max-state"):
            await topics.send("in", [row(n / 10, f"k{n}") for n in range(3_000)])
        await topics.restart(max_state=None, until_end=True)
        await topics.finished()
        assert len(topics.rows("out")) == 2


async def test_a_finished_job_refuses_new_input_and_is_content_without():
    async with sj.in_memory(counting(), now=NOW) as topics:
        await topics.send("in", [row(0)])
        for _ in range(2):
            await topics.restart(until_end=True)
            await topics.finished()
        assert counts(topics) == [(0, 1)]
        await topics.send("in", [row(1)])
        with pytest.raises(sj.JobError, match=r"reset.*--name"):
            await topics.restart()


@pytest.mark.parametrize("parallelism", [1, 3])
async def test_catching_up_emits_nothing_early_and_resumes(parallelism):
    job = sj.Job("c", {"out": counting().outputs["out"].key_by().reduce("1m", n=sj.sum("n"))})
    async with sj.in_memory(job, now=NOW, parallelism=parallelism, catch_up=True) as topics:
        await topics.finished()
        for rows, closed in (
            ([row(0, "a"), row(1, "b"), row(130, "a"), row(130, "b")], [(0, 2)]),
            ([row(250, "a"), row(250, "b")], [(0, 2), (120, 2)]),
        ):
            await topics.send("in", rows)
            await topics.restart()
            await topics.finished()
            assert counts(topics) == closed


async def test_a_table_file_is_read_anew_at_each_start(tmp_path):
    rooms = tmp_path / "rooms.csv"
    job = sj.Job("enrich", {"out": sj.join(SOURCE, sj.table("rooms", key="k"))})
    rooms.write_text("k,floor\nk,1\n")
    async with sj.in_memory(job, now=NOW, inputs={"rooms": rooms}) as topics:
        for floor, crash in (2, True), (3, True), (4, False), (5, True):
            await topics.send("in", [row(0)])
            rooms.write_text(f"k,floor\nother,0\nk,{floor}\n")
            await topics.restart(crash=crash)
        assert [each["rooms_floor"] for each in topics.rows("out")] == [1, 2, 3, 4]


def every_operator():
    other = sj.source("b", key="k", time="ts")
    outputs = {
        "outer": sj.join(SOURCE, other, within="5s", how="full").select("ts", "in_v", "b_v"),
        "asof": sj.join(SOURCE, other, sj.table("rooms", key="k"), asof=True).select(
            "in_v", "b_v", "rooms_floor"
        ),
        "slid": SOURCE.reduce(
            "2m", slide="1m", fill="null", mean=sj.mean("v"), median=sj.median("v")
        ),
        "rolled": SOURCE.drop_duplicates()
        .reduce("1m", last=sj.last("v"), var=sj.var("v"))
        .rollup("1h"),
        "tuples": SOURCE.reduce("3rows", total=sj.sum("v")),
        "fused": sj.fuse(SOURCE, other, value="v", window="1h", order="merge-reduce"),
    }
    return sj.Job("stored", outputs)


async def before_the_crash(topics):
    """What the fixture holds: a snapshot, and a step after it."""
    await topics.send("rooms", [{"k": "k", "floor": 7}], key="k")
    await topics.send("b", [row(2, value=10), row(150, value=20)])
    await topics.send("in", [row(0, value=1), row(70, value=2), row(140, value=3)])
    await topics.restart()
    await topics.send("in", [row(151, value=4)])


async def test_format_1_still_opens():
    topics = sj.in_memory(every_operator(), now=NOW, until_end=True)
    for topic, partitions in json.loads(FORMAT_1.read_text()).items():
        await topics.cluster.create(topic, len(partitions))
        for number, partition in enumerate(partitions):
            for key, value in partition:
                message = pl.Series([key], dtype=pl.String), pl.Series([base64.b64decode(value)])
                topics.cluster.append(topic, number, *message, T + 3_600_000).committed = True
    async with topics:
        await topics.finished()

        def found(topic, *names):
            return [tuple(each[name] for name in names) for each in topics.rows(topic)]

        assert set(found("outer", "in_v", "b_v")) == {(1, 10), (2, None), (3, None), (4, 20)}
        assert found("asof", "in_v", "b_v", "rooms_floor") == [(2, 10, 7), (3, 10, 7), (4, 20, 7)]
        assert found("slid", "mean", "median") == [(1, 1), (1.5, 1.5), (3, 3), (3.5, 3.5)]
        assert found("rolled", "last", "var") == [(4, pytest.approx(5 / 3))]
        assert found("tuples", "total") == [(6,), (4,)]
        assert found("fused", "value", "sensors") == [(pytest.approx(40 / 6), 2)]


async def finish(topics, **options):
    await topics.restart(until_end=True, **options)
    await topics.finished()


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        (SOURCE.reduce("1m", fill="null", n=sj.count()), [(0, 5), (300, 5), (600, 3)]),
        (SOURCE.reduce(gap="10m", n=sj.count()), [(0, 1), (600, 1)]),
    ],
    ids=["fill", "sessions"],
)
async def test_a_step_that_one_task_holds_back_survives_a_change_of_parallelism(first, expected):
    job = sj.Job("held", {"out": first.reduce("5m", n=sj.count())}, lateness="0s", correct_for="0")
    keys = ["a", "b", "c", "d"]
    for quiet in keys:
        async with sj.in_memory(job, now=NOW, parallelism=4) as topics:
            await topics.send("in", [row(0, quiet)])
            await topics.send("in", [row(second, "busy") for second in range(0, 500, 60)])
            await topics.restart(parallelism=1)
            await topics.send("in", [row(720, quiet)])
            await finish(topics)
            own = [each for each in topics.rows("out") if each["k"] == quiet]
            assert [((each["window_start"] - T) // 1_000, each["n"]) for each in own] == expected
            assert topics.rejects() == []


@pytest.mark.parametrize("parallelism", [(1, 1), (2, 3)])
async def test_nothing_meets_a_table_file_before_it_is_loaded_again(tmp_path, parallelism):
    (rooms := tmp_path / "rooms.csv").write_text("k,floor\nk,7\n")
    job = sj.Job(
        "t", {"out": sj.join(SOURCE.reduce("1h", n=sj.count()), sj.table("rooms", key="k"))}
    )
    async with sj.in_memory(
        job, now=NOW, inputs={"rooms": rooms}, parallelism=parallelism[0]
    ) as topics:
        await topics.send("in", [row(0)])
        await finish(topics, parallelism=parallelism[1])
        assert [each["rooms_floor"] for each in topics.rows("out")] == [7]


@pytest.mark.parametrize("parallelism", [1, 2])
async def test_a_restart_does_not_count_a_silence_twice(parallelism):
    async with sj.in_memory(counting("1h"), now=NOW, parallelism=parallelism) as topics:
        await topics.send("in", [row(0)])
        await topics.advance("35m")
        await topics.restart()
        await topics.send("in", [row(2_100)])
        await topics.advance("2h")
        assert (counts(topics), topics.rejects()) == ([(0, 2)], [])


def test_a_partition_is_not_passed_over_on_old_word_of_its_idleness():
    second = 10**9
    busy, idle = (
        Summary(low=900, floor=900),
        Summary(low=END, floor=100, high=100, silence=60 * second, at=0),
    )
    assert JobClock(60 * second).watermark([busy, idle], 0, now=5 * second) == 900
    assert JobClock(60 * second).watermark([busy, idle], 0, now=3_600 * second) == 100


async def test_a_step_without_state_can_be_added_between_two_with_it():
    def job(between):
        return sj.Job(
            "added", {"out": between(counting().outputs["out"]).reduce("5m", n=sj.sum("n"))}
        )

    async with sj.in_memory(job(lambda same: same), now=NOW, parallelism=2) as topics:
        await topics.send("in", [row(0), row(130)])
        await topics.restart(job(lambda stream: stream.map_rows(dict)))
        await topics.advance("1h")
        assert counts(topics) == [(0, 2)]


async def test_an_early_result_that_a_later_step_drops_does_not_upset_recovery():
    job = sj.Job("early", {"out": SOURCE.reduce("1h", early="1s", m=sj.max("v")).key_by("m")})
    async with sj.in_memory(job, now=NOW) as topics:
        await topics.send("in", [row(0, value=None)])
        await topics.restart(crash=True)
        await topics.send("in", [row(1, value=5)])
        await topics.advance("2h")
        assert [each["m"] for each in topics.rows("out") if each["final"]] == [5]


async def test_a_job_that_was_stopped_while_it_finished_can_only_be_finished():
    async with sj.in_memory(counting(), now=NOW, partitions=2, parallelism=2) as topics:
        await topics.send("in", [row(0)])
        topics.worker.stop()
        await topics.finished()
        # Task 0 has a row to read before it ends, and raises on it; task 1 ends at once.
        topics.cluster.append(
            "in", 0, pl.Series(["k"]), pl.Series([json.dumps(row(1))])
        ).committed = True
        slow = SOURCE.map_rows(lambda _: time.sleep(0.5) or 1 / 0).reduce(
            "1m", n=sj.count(), total=sj.sum("v")
        )
        with pytest.raises(sj.RunError, match="ZeroDivision"):
            await finish(topics, job=sj.Job("counts", {"out": slow}), accept_changes=True)
        with pytest.raises(sj.JobError, match="give that again"):
            await topics.restart(counting(), until_end=False)
        await finish(topics)
        assert counts(topics) == [(0, 2)]
        with pytest.raises(sj.JobError, match=r"was finished.*reset"):
            await topics.restart(until_end=False)


async def test_a_file_beside_a_topic_cannot_change_between_runs(tmp_path):
    (path := tmp_path / "b.jsonl").write_text(json.dumps(row(0)) + "\n")
    job = sj.Job("mixed", {"out": sj.join(SOURCE, sj.source("b", key="k", time="ts"), within="1s")})
    async with sj.in_memory(job, now=NOW, inputs={"b": path}) as topics:
        await topics.restart(crash=True)
        await topics.send("in", [row(1)])
        assert len(topics.rows("out")) == 1
        path.write_text(path.read_text() * 2)
        with pytest.raises(sj.JobError, match=r"is now .*a file of"):
            await topics.restart()
