"""Event time on live topics: watermarks, idleness, future stamps, back-pressure and rejects."""

import asyncio
import json
import random
from datetime import UTC, datetime

import duckdb
import polars as pl
import pytest

import streamjoin as sj
from streamjoin.runtime.coordination import Coordinator
from tests.driver import assert_same
from tests.support import T

NOW = datetime.fromtimestamp(T / 1_000 + 3_600, UTC)
MINUTE = 60_000


def row(seconds, key="k", value=1):
    return {"k": key, "ts": T + round(seconds * 1_000), "v": value}


def counting(window="1m", **settings):
    stream = sj.source("in", key="k", time="ts").reduce(window, n=sj.count(), total=sj.sum("v"))
    return sj.Job("counts", {"out": stream}, **settings)


def joining(**window):
    left, right = (sj.source(name, key="k", time="ts") for name in "ab")
    return sj.Job("pairs", {"out": sj.join(left, right, **window)})


def counts(topics):
    return [((each["window_start"] - T) // 1_000, each["n"]) for each in topics.rows("out")]


def reasons(topics):
    return [each["reason"] for each in topics.rejects()]


@pytest.fixture(params=[1, 3], ids=["one task", "three tasks"])
def running(request):
    return lambda job, **options: sj.in_memory(job, now=NOW, parallelism=request.param, **options)


async def test_one_row_and_then_silence_closes_its_window(running):
    async with running(counting()) as topics:
        await topics.send("in", [row(10)])
        await topics.advance("109s")
        assert counts(topics) == []
        await topics.advance("2s")
        assert counts(topics) == [(0, 1)]


async def test_a_window_closes_when_every_partition_is_the_lateness_past_it(running):
    async with running(counting(), partitions=2) as topics:
        await topics.send("in", [row(5), row(500)], partition=0)
        await topics.send("in", [row(6), row(119.999)], partition=1)
        assert counts(topics) == []
        await topics.send("in", [row(120)], partition=1)
        assert counts(topics) == [(0, 2)]


async def test_a_partition_that_is_never_written_holds_results_only_until_it_is_idle(running):
    async with running(counting(), partitions=4) as topics:
        for minute in range(3):
            assert counts(topics) == []
            for partition in range(3):
                await topics.send("in", [row(minute * 200)], partition=partition)
            await topics.advance("25s")
        assert counts(topics) == [(0, 3), (180, 3)]


async def test_an_open_transaction_is_not_silence():
    async with sj.in_memory(counting(), now=NOW, partitions=2) as topics:
        held = topics.cluster.append("in", 1, pl.Series(["k"]), pl.Series([json.dumps(row(1))]))
        await topics.send("in", [row(0), row(900)])
        await topics.advance("10m")
        assert counts(topics) == []
        held.committed = True
        await topics.advance("1s")
        await topics.advance("5m")
        assert counts(topics) == [(0, 2), (900, 1)]


async def test_our_own_downtime_is_not_silence():
    async with sj.in_memory(counting(), now=NOW) as topics:
        await topics.send("in", [row(0)])
        topics.worker.stop()
        await asyncio.sleep(0.05)
        topics.cluster.advance(3_600 * 10**9)
        await topics.restart()
        await topics.send("in", [row(1)])
        await topics.advance("5m")
        assert counts(topics) == [(0, 2)]


async def test_the_input_that_is_ahead_waits_and_no_row_is_late(running):
    rows = 600_000
    backlog = pl.select(k=pl.int_range(rows) % 50, ts=T + pl.int_range(rows) * 6, v=1)
    async with running(joining(within="0s")) as topics:
        await topics.send("a", backlog)
        totals = topics.worker.context.stats.counts
        assert 0 < totals.rows_in["a"] < rows / 2
        for part in backlog.gather_every(100).iter_slices(2_000):
            await topics.send("b", part)
        assert (totals.rows_out["out"], topics.rejects()) == (rows / 100, [])


@pytest.mark.parametrize("backlog", [False, True])
async def test_a_device_a_day_ahead_makes_no_other_row_late(running, backlog):
    start = -50 * 3_600 if backlog else 3_600
    async with running(counting()) as topics:
        for second in range(start, start + 300, 30):
            ahead = [row(second + 86_400, "fast"), row(second + 1_800, "a little fast")]
            await topics.send("in", [*ahead, row(second)], timestamp=row(second)["ts"])
            await topics.advance("0s" if backlog else "30s")
        await topics.advance("1h")
        # In a backlog, such a row cannot be told from one whose producer's clock is slow.
        assert reasons(topics) == ([] if backlog else ["future"] * 10)
        assert sum(n for _, n in counts(topics)) == 20


async def test_a_gateway_that_returns_with_its_buffer_corrects_the_window_that_closed(running):
    async with running(counting(), partitions=2) as topics:
        await topics.send("in", [row(0), row(20)])
        await topics.advance("10m")
        assert counts(topics) == [(0, 2)]
        for partition in (0, 1):
            await topics.send(
                "in", [row(s + partition) for s in range(40, 620, 20)], partition=partition
            )
        await topics.advance("10m")
        assert not topics.rejects()
        latest = [((each["window_start"] - T) // 1_000, each["n"]) for each in topics.latest("out")]
        assert latest == [(0, 4), *((start, 6) for start in range(60, 600, 60)), (600, 2)]


async def test_a_row_older_than_the_last_closed_window_is_rejected_without_corrections(caplog):
    async with sj.in_memory(counting(correct_for="0"), now=NOW) as topics:
        await topics.send("in", [row(0), row(200)])
        await topics.send("in", [row(59), row(121)])
        position = {"partition": 0, "offset": 2}
        raw = '{"k":"k","ts":1767225659000,"v":1}'
        assert topics.rejects() == [
            {
                "reason": "late",
                "operator": "reduce",
                "source": "in",
                "position": position,
                "raw": raw,
            }
        ]
    assert "up to 1.3m behind the watermark" in caplog.text


async def test_bad_messages_are_rejected_and_their_neighbours_count(running):
    bad = [
        b"{oops",
        row(1, value="warm"),
        None,
        {"k": "k"},
        {"ts": T},
        b"\xff",
        b"",
        row(1) | {"ts": 5},
    ]
    async with running(counting()) as topics:
        await topics.send("in", [row(0, value=21), *bad, row(2, value="21.5"), row(3, value=None)])
        await topics.advance("5m")
        assert [(each["n"], each["total"]) for each in topics.rows("out")] == [(3, 42.5)]
        kinds = {
            each["position"]["offset"]: each["reason"].partition(":")[0]
            for each in topics.rejects()
        }
        assert kinds == {
            1: "not JSON",
            2: "not a number",
            4: "no time",
            5: "no key",
            6: "not JSON",
            7: "empty message",
            8: "bad time",
        }
        assert topics.worker.context.stats.counts.skipped["in"] == 1


async def test_inner_results_come_at_once_and_outer_ones_only_when_no_match_can(running):
    async with running(joining(within="3s", how="left")) as topics:
        await topics.send("a", [row(0), row(0, "alone")])
        await topics.send("b", [row(2)])
        assert [(each["k"], each["b_ts"]) for each in topics.rows("out")] == [("k", T + 2_000)]
        await topics.advance("5m")
        assert [(each["k"], each.get("b_ts")) for each in topics.rows("out")[1:]] == [
            ("alone", None)
        ]


async def test_stopping_emits_nothing_early(running):
    async with running(counting()) as topics:
        await topics.send("in", [row(0)])
    assert topics.rows("out") == []


async def test_early_results_go_only_to_outputs():
    hourly = sj.source("in", key="k", time="ts").reduce("1h", early="1s", n=sj.count())
    outputs = {"out": hourly.filter(pl.col("n") > 0), "again": hourly.reduce("1h", n=sj.sum("n"))}
    async with sj.in_memory(sj.Job("early", outputs), now=NOW) as topics:
        for second in range(2):
            await topics.send("in", [row(second)])
            await topics.advance("1s")
        await topics.advance("2h")
        assert [(each["n"], each["final"]) for each in topics.rows("out")] == [
            (1, False),
            (2, False),
            (2, True),
        ]
        assert [each["n"] for each in topics.rows("again")] == [2]


async def test_partitions_added_to_an_input_are_picked_up(running):
    async with running(counting()) as topics:
        await topics.send("in", [row(0)])
        await topics.cluster.grow("in", 3)
        await topics.send("in", [row(1)], partition=2)
        await topics.advance("5m")
        assert counts(topics) == [(0, 2)]


async def test_a_table_is_followed_through_updates_and_tombstones(running):
    rooms = sj.table("rooms", key="k", latest=True)
    enriched = sj.join(sj.source("in", key="k", time="ts"), rooms, how="left")
    async with running(sj.Job("enrich", {"out": enriched})) as topics:
        for update in ({"k": "k", "floor": 1}, {"k": "k", "floor": 2}, None):
            await topics.send("rooms", [update], key="k")
            await topics.restart(crash=update is None)
            await topics.send("in", [row(0)])
        assert [each["rooms_floor"] for each in topics.rows("out")] == [1, 2, None]


async def test_a_messages_own_key_and_time_can_be_used():
    stream = sj.source("in", key="_key", time="_timestamp").reduce("1m", n=sj.count())
    async with sj.in_memory(sj.Job("own", {"out": stream}), now=NOW) as topics:
        await topics.send("in", [{"v": 1}, {"v": 2}], key="lab", timestamp=T + 5)
        await topics.advance("5m")
        assert topics.rows("out") == [
            {"_key": "lab", "window_start": T, "window_end": T + MINUTE, "n": 2}
        ]


@pytest.mark.parametrize("seed", range(3))
async def test_any_batching_interleaving_crash_and_parallelism_gives_the_same(seed):
    rng = random.Random(seed)
    inputs = {
        name: [
            row(rng.randrange(600), f"k{rng.randrange(9)}", rng.randrange(4)) for _ in range(150)
        ]
        for name in "ab"
    }
    pairs = sj.join(
        *(sj.source(name, key="k", time="ts") for name in "ab"), within="20s", how="left"
    )
    job = sj.Job(
        "any",
        {"out": pairs.key_by("a_v").reduce("2m", slide="1m", n=sj.count(), top=sj.max("b_v"))},
    )
    queues = {
        name: sorted(rows, key=lambda r: r["ts"] + rng.randrange(MINUTE))
        for name, rows in inputs.items()
    }
    async with sj.in_memory(
        job, now=NOW, partitions={"a": 3, "b": 2}, parallelism=seed % 3 + 1
    ) as topics:
        while waiting := [name for name in queues if queues[name]]:
            name, size = rng.choice(waiting), rng.randint(1, 25)
            await topics.send(name, queues[name][:size], partition=rng.randrange(2))
            await topics.send("a", queues["a"][size : size + 1] if name == "a" else [], partition=2)
            del queues[name][: size + (name == "a")]
            if rng.random() < 0.3:
                await topics.restart(crash=rng.random() < 0.6, parallelism=rng.randint(1, 4))
        await topics.advance("1h")
        oracle = duckdb.connect()
        for name, rows in inputs.items():
            oracle.register(name, pl.DataFrame(rows))
        expected = oracle.sql("""
            select a.v as a_v, (greatest(a.ts, b.ts) // 60000 - back) * 60000 as window_start,
                window_start + 120000 as window_end, count(*) as n, max(b.v) as top
            from a left join b on a.k = b.k and abs(a.ts - b.ts) <= 20000, (values (0), (1)) t(back)
            group by 1, 2""")
        assert topics.rejects() == []
        assert_same(topics.rows("out"), expected.pl().to_dicts())


async def test_outer_rows_have_every_column_and_the_first_inputs_time_on_any_task(running):
    async with running(joining(within="1s", how="full")) as topics:
        await topics.send("a", [row(0)])
        await topics.send("b", [{"k": f"k{n}", "ts": "2026-01-01T00:00:01Z"} for n in range(9)])
        await topics.advance("5m")
        alone = [(each["ts"], each["a_v"]) for each in topics.rows("out") if each["k"] != "k"]
        assert alone == [(T + 1_000, None)] * 9


async def test_a_task_that_hears_of_a_silence_only_after_the_others_went_on_follows(monkeypatch):
    hear, deaf = Coordinator.hear, set()

    def miss_some(coordinator, summaries):
        """As if each had come in one fetch with the next from its sender."""
        missed = coordinator in deaf and {n for n, s in summaries.items() if n and s.silence > hour}
        hear(coordinator, {n: each for n, each in summaries.items() if n not in (missed or ())})
        if missed:
            deaf.clear()

    hour = 3_599 * 10**9
    monkeypatch.setattr(Coordinator, "hear", miss_some)
    counts = sj.source("a", key="k", time="ts").reduce("10m", n=sj.count())
    job = sj.Job("job", {"out": counts})
    async with sj.in_memory(job, now=NOW, partitions=2, parallelism=2) as topics:
        for partition in range(2):
            await topics.send("a", [row(1, f"k{n}", 0) for n in range(20)], partition=partition)
        deaf.add(topics.worker.working[0].task.coordinator)
        await topics.advance("1h")
        assert not deaf
        assert sum(each["n"] for each in topics.rows("out")) == 40
