"""A stored job is edited, and keeps all the state that the edit does not touch."""

import sys
import threading

import polars as pl
import pytest

import streamjoin as sj
from streamjoin.plan import terms
from streamjoin.state import store
from tests.support import T, cli, consume, create_topic, parse, produce, spawn, wait_until
from tests.test_correction_properties import messages
from tests.test_live_time import NOW

A, B = (sj.source(name, key="k", time="ts") for name in "ab")
V = pl.col("v")


def rows(*seconds, **fields):
    return [{"k": "k", "ts": T + second * 1_000, "v": second} | fields for second in seconds]


def job(**outputs):
    return sj.Job("edited", outputs)


def found(topics, output, *names):
    return sorted(tuple(row.get(name) for name in names) for row in topics.rows(output))


@pytest.mark.parametrize("parallelism", [1, 2])
@pytest.mark.parametrize("crash", [False, True])
async def test_outputs_are_added_and_reordered(crash, parallelism):
    low, high = (A.filter(each).reduce("1m", total=sj.sum("v")) for each in (V < 25, V >= 25))
    other = B.reduce("1m", n=sj.count())
    async with sj.in_memory(
        job(low=low, high=high, other=other), now=NOW, parallelism=parallelism
    ) as topics:
        await topics.send("a", rows(10, 30))
        await topics.send("b", rows(10))
        new = A.reduce("1m", n=sj.count())
        await topics.restart(job(new=new, other=other, high=high, low=low), crash=crash)
        await topics.send("a", rows(20, 40, 70))
        await topics.send("b", rows(20))
        await topics.advance("10m")
        assert found(topics, "low", "total") == [(30,)]
        assert found(topics, "high", "total") == [(70,), (70,)]
        assert found(topics, "other", "n") == [(2,)]
        # The first minute began before the edit, and a part of its count would be wrong.
        assert found(topics, "new", "window_start", "n") == [(T, None), (T + 60_000, 1)]


async def test_a_changed_aggregate_is_dropped_only_if_accepted_and_is_never_mixed():
    def minutes(value):
        return job(out=A.reduce("1m", n=sj.count(), mean=sj.mean(value)))

    async with sj.in_memory(minutes(V * 1), now=NOW) as topics:
        await topics.send("a", rows(10))
        with pytest.raises(
            sj.JobError, match=r"was mean\(v \* 1\).* now mean\(v \* 2\).*--accept-changes"
        ):
            await topics.restart(minutes(V * 2))
        await topics.restart(minutes(V * 2), accept_changes=True)
        await topics.send("a", rows(20, 70))
        await topics.advance("10m")
        assert found(topics, "out", "n", "mean") == [(1, 140), (2, None)]


async def test_an_option_of_an_aggregates_expression_is_part_of_its_definition():
    def inside(closed):
        return job(out=A.reduce("1m", n=sj.sum(V.is_between(10, 70, closed).cast(int))))

    async with sj.in_memory(inside("both"), now=NOW) as topics:
        await topics.send("a", rows(10))
        with pytest.raises(sj.JobError, match="would drop"):
            await topics.restart(inside("none"))
        await topics.restart(inside("none"), accept_changes=True)
        await topics.send("a", rows(20, 60, 70))
        await topics.advance("10m")
        assert [row["n"] for row in topics.rows("out")] == [None, 1]


@pytest.mark.filterwarnings("ignore::polars.exceptions.PolarsInefficientMapWarning")
@pytest.mark.parametrize("later", [False, True])
async def test_the_code_in_an_aggregates_expression_is_part_of_its_definition(later):
    def minutes(function):
        if later:
            seconds = A.reduce("1s", v=sj.aggregate(function, x=sj.max("v")))
            return job(out=seconds.reduce("1m", total=sj.sum("v")))
        return job(out=A.reduce("1m", total=sj.sum(V.map_elements(function, pl.Float64) + 0)))

    same, changed = (lambda x: abs(x) * 2.0), (lambda x: abs(x) + 2.0)
    async with sj.in_memory(minutes(lambda x: abs(x) * 2.0), now=NOW) as topics:
        await topics.send("a", rows(10, 20, 40))
        await topics.restart(minutes(same))
        with pytest.raises(sj.JobError, match="would drop"):
            await topics.restart(minutes(changed))
        await topics.restart(minutes(changed), accept_changes=True)
        await topics.send("a", rows(50, 70))
        await topics.advance("10m")
        assert [row["total"] for row in topics.rows("out")] == [None, 72]


def test_a_functions_code_is_known_without_cloudpickle_and_whatever_it_refers_to(monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    lock = threading.Lock()

    def first(x):
        """Words change nothing."""
        with lock:
            return x

    def second(x):
        with lock:
            return x

    def third(x):
        with lock:
            return -x

    def known(function, then=lambda e: e * 2):
        return terms.exact(terms.parse(then(V.map_batches(function, pl.Float64))))

    assert known(first) == known(second)
    others = [known(third), known(first, lambda e: e + 2), known(abs), known(round)]
    assert len({known(first), *others}) == 5


async def test_an_own_aggregate_with_other_code_keeps_its_state_and_starts_its_horizon_anew():
    def minutes(finish):
        return job(out=A.reduce("1m", s=sj.aggregate(finish, x=sj.sum("v"))))

    async with sj.in_memory(minutes(lambda x: x), now=NOW) as topics:
        await topics.send("a", rows(10, 130, 170))
        await topics.restart(minutes(lambda x: -x))
        await topics.send("a", rows(20))
        assert topics.worker.context.stats.tasks[0]["horizon"] == 0
        await topics.advance("10m")
        assert standing(topics, "out", "s") == [(-300,), (10,)]
        assert [each["reason"] for each in topics.rejects()] == ["late"]


async def test_a_filters_listed_values_count_in_an_edit_and_their_order_does_not():
    def among(*totals):
        return job(out=A.reduce("1m", s=sj.sum("v")).filter(pl.col("s").is_in(totals)))

    async with sj.in_memory(among(*range(50)), now=NOW) as topics:
        await topics.send("a", rows(10, 70, 200))
        await topics.restart(among(*reversed(range(50))))
        await topics.send("a", rows(20))
        assert standing(topics, "out", "s") == [(30,)]
        await topics.restart(among(*range(49), 70))
        await topics.send("a", rows(71))
        assert standing(topics, "out", "s") == [(30,)]


async def test_a_step_is_inserted_before_a_window_and_an_id_outlasts_any_edit():
    def counts(stream, output, **named):
        return job(**{output: stream.reduce("1m", n=sj.count(), **named)})

    async with sj.in_memory(counts(A, "out"), now=NOW) as topics:
        await topics.send("a", rows(10))
        await topics.restart(counts(A.drop_duplicates(), "out", id="minutes"))
        await topics.send("a", rows(20, 20))
        moved = A.filter(V > 0).drop_duplicates(id="once")
        with pytest.raises(sj.JobError, match=r"would drop .*drop_duplicates"):
            await topics.restart(
                counts(moved, "renamed", id="minutes"), outputs={"renamed": "kafka://memory/out"}
            )
        await topics.restart(counts(A.drop_duplicates(id="once"), "out", id="minutes"), outputs={})
        await topics.restart(
            counts(moved, "renamed", id="minutes"), outputs={"renamed": "kafka://memory/out"}
        )
        await topics.advance("10m")
        assert found(topics, "out", "n") == [(2,)]


@pytest.mark.parametrize(
    ("within", "expected"),
    [("2s", [(10, 11), (20, 21)]), ("20s", [(10, 11), (10, 21), (20, 11), (20, 21)])],
)
async def test_a_joins_window_is_made_shorter_or_longer(within, expected):
    async with sj.in_memory(job(out=sj.join(A, B, within="10s")), now=NOW) as topics:
        await topics.send("a", rows(10, 20))
        await topics.restart(job(out=sj.join(A, B, within=within)))
        await topics.send("b", rows(11, 21))
        assert found(topics, "out", "a_v", "b_v") == expected


async def test_a_newly_needed_column_is_null_in_stored_rows():
    joined = sj.join(A, B, within="10s")
    async with sj.in_memory(job(out=joined.select("a_v")), now=NOW) as topics:
        await topics.send("a", rows(10, note="old"))
        await topics.restart(job(out=joined.select("a_v", "a_note")))
        await topics.send("a", rows(11, note="new"))
        await topics.send("b", rows(12))
        assert found(topics, "out", "a_v", "a_note") == [(10, None), (11, "new")]


async def test_a_window_that_is_added_after_a_backfill_has_values():
    old, inputs = A.reduce("1m", n=sj.count()), {"a": [pl.DataFrame(rows(1)), "kafka://memory/a"]}
    async with sj.in_memory(job(old=old), now=NOW, inputs=inputs) as topics:
        await topics.restart(job(old=old, new=A.reduce("30s", n=sj.count())))
        await topics.send("a", rows(10, 70))
        await topics.advance("10m")
        assert found(topics, "new", "window_start", "n") == [(T, None), (T + 60_000, 1)]


@pytest.mark.parametrize(("latest", "parallelism"), [(False, 1), (True, 2)])
async def test_a_new_join_has_all_of_a_table_that_the_job_had_read(latest, parallelism):
    table = sj.table("t", key="k", latest=latest)
    old = sj.join(A, table)
    async with sj.in_memory(job(old=old), now=NOW, parallelism=parallelism) as topics:
        await topics.send("t", [{"k": "k", "x": 1}], timestamp=T)
        await topics.send("t", [{"k": "k", "x": 2}], timestamp=T + 5_000)
        await topics.send("a", rows(10))
        await topics.restart(job(old=old, new=sj.join(A.filter(V > 0), table)))
        await topics.send("a", rows(20))
        assert found(topics, "old", "a_v", "t_x") == [(10, 2), (20, 2)]
        assert found(topics, "new", "a_v", "t_x") == [(20, 2)]


@pytest.mark.parametrize(("stream", "parallelism"), [(A.drop_duplicates(), 1), (A, 2)])
async def test_a_new_aggregate_is_null_if_a_row_was_still_on_its_way(stream, parallelism):
    old = job(out=stream.reduce("1m", n=sj.count()))
    async with sj.in_memory(old, now=NOW, parallelism=parallelism) as topics:
        await topics.send("a", rows(10))
        await topics.restart(job(out=stream.reduce("1m", n=sj.count(), s=sj.sum("v"))), crash=True)
        await topics.restart()
        await topics.send("a", rows(20, 70))
        await topics.advance("10m")
        assert found(topics, "out", "n", "s") == [(1, 70), (2, None)]


async def test_a_join_whose_inputs_swap_names_does_not_take_their_rows():
    def joined(left, right):
        return job(out=sj.join(left.named("left"), right.named("right"), within="10s"))

    async with sj.in_memory(joined(A, B), now=NOW) as topics:
        with pytest.raises(sj.JobError, match=r"would drop .*join"):
            await topics.restart(joined(B, A))
        await topics.restart(joined(A, B))


async def test_an_output_without_state_is_added_after_a_crash():
    counts = A.reduce("1m", n=sj.count())
    async with sj.in_memory(job(counts=counts), now=NOW) as topics:
        await topics.send("a", rows(10))
        await topics.restart(job(counts=counts, plain=A), crash=True)
        await topics.send("a", rows(20))
        await topics.advance("10m")
        assert (found(topics, "counts", "n"), found(topics, "plain", "v")) == ([(2,)], [(20,)])


async def test_a_new_aggregate_of_a_new_aggregate_is_null_while_it_reads_nulls():
    def twice(**more):
        sliding = A.reduce("3m", slide="1m", n=sj.count(), **more)
        return job(out=sliding.reduce("3m", **{name: sj.sum(name) for name in ("n", *more)}))

    async with sj.in_memory(twice(), now=NOW) as topics:
        await topics.send("a", rows(170))
        await topics.restart(twice(s=sj.sum("v")))
        await topics.send("a", rows(190, 370))
        await topics.advance("20m")
        assert found(topics, "out", "n", "s") == [(1, None), (3, 1110), (5, None)]


async def test_windows_that_only_their_readers_tell_apart_keep_their_own_state():
    low, high = (
        A.map_rows(function).reduce("1m", s=sj.sum("v")).named(name)
        for name, function in [
            ("low", lambda row: row if row["v"] < 20 else None),
            ("high", lambda row: row if row["v"] >= 20 else None),
        ]
    )
    one, other = sj.join(low, high, within="1s"), sj.join(high, low, within="1s")
    async with sj.in_memory(job(one=one, other=other), now=NOW) as topics:
        await topics.send("a", rows(1, 30))
        await topics.restart(job(other=other, one=one))
        await topics.send("a", rows(2, 40))
        await topics.advance("10m")
        assert found(topics, "one", "low_s", "high_s") == [(3, 70)]


@pytest.mark.parametrize(
    "made",
    [
        lambda column: A.key_by(group=pl.col(column) // 10).reduce("1m", n=sj.count()),
        lambda column: sj.fuse(A, sensor="k", value=column, window="1m", order="reduce-merge"),
    ],
)
async def test_state_is_not_kept_under_another_key_or_reading(made):
    async with sj.in_memory(job(out=made("v")), now=NOW) as topics:
        await topics.send("a", rows(10, w=1_000))
        with pytest.raises(sj.JobError, match="would drop stored state"):
            await topics.restart(job(out=made("w")))


async def test_a_table_is_read_again_for_a_newly_needed_column():
    joined = sj.join(A, sj.table("rooms", key="k"))
    async with sj.in_memory(job(out=joined.select("a_v")), now=NOW) as topics:
        await topics.send("rooms", [{"k": "k", "floor": 3}])
        await topics.restart(job(out=joined.select("a_v", "rooms_floor")))
        await topics.send("a", rows(10))
        assert found(topics, "out", "a_v", "rooms_floor") == [(10, 3)]


def standing(topics, output, *names):
    rows = [tuple(row.get(name) for name in names) for row in topics.latest(output)]
    assert not messages(topics, f"{output}.retractions") - messages(topics, output)
    return sorted(rows, key=str)


@pytest.mark.parametrize(("crash", "parallelism"), [(False, 1), (True, 2)])
async def test_only_the_outputs_that_an_edit_changes_start_their_horizon_anew(crash, parallelism):
    def outputs(factor, **more):
        minutes = A.reduce("1m", n=sj.count(), **more)
        made = {"same": minutes.select("n"), "scaled": minutes.select(n=pl.col("n") * factor)}
        made["other"] = A.reduce("2m", n=sj.count())
        return made | ({"all": minutes, "rolled": minutes.rollup("2m")} if more else {})

    async with sj.in_memory(job(**outputs(1)), now=NOW, parallelism=parallelism) as topics:
        await topics.send("a", rows(10, 200))
        await topics.restart(job(**outputs(10, s=sj.sum("v"))), crash=crash)
        await topics.send("a", rows(20, 370, 600))
        await topics.restart(crash=crash)
        await topics.send("a", rows(30, 380))
        assert standing(topics, "same", "n") == [(1,), (2,), (3,)]
        assert standing(topics, "other", "n") == [(1,), (2,), (3,)]
        assert standing(topics, "scaled", "n") == [(1,), (10,), (20,)]
        assert standing(topics, "all", "n", "s") == [(1, None), (2, 750)]
        assert standing(topics, "rolled", "n", "s") == [(2, 750), (None, None)]
        assert {each["reason"].partition(":")[0] for each in topics.rejects()} == {"late"}


async def test_a_step_that_now_keeps_other_columns_still_finds_its_retracted_rows():
    minutes = A.reduce("1m", n=sj.count(), s=sj.sum("v"))
    joined = sj.join(minutes, B, within="5m")
    counts = joined.select("a_n")
    wider = job(counts=counts, sums=joined.reduce("1h", s=sj.last("a_s")))
    async with sj.in_memory(job(counts=counts), now=NOW, accept_changes=True) as topics:
        await topics.send("b", rows(5) + rows(900, k="other") + rows(900, k="third"))
        await topics.send("a", rows(10, 900))
        for count, edited in enumerate([wider, job(counts=counts)], 2):
            await topics.restart(edited)
            await topics.send("a", rows(10 + count))
            assert standing(topics, "counts", "a_n") == [(count,)]


async def test_an_output_that_is_moved_gets_no_retraction_of_a_row_that_it_never_had():
    minutes = A.reduce("1m", n=sj.count())
    async with sj.in_memory(job(stays=minutes, out=minutes), now=NOW) as topics:
        await topics.send("a", rows(10, 200))
        await topics.restart(outputs={"out": "kafka://memory/moved"}, accept_changes=True)
        await topics.send("a", rows(20, 400))
        await topics.send("a", rows(210))
        assert standing(topics, "stays", "n") == [(2,), (2,)]
        assert standing(topics, "moved", "window_start", "n") == [(T + 180_000, 2)]


@pytest.mark.parametrize(("crash", "parallelism", "files"), [(False, 1, True), (True, 2, False)])
async def test_a_new_input_counts_from_its_first_row(crash, parallelism, files):
    old, past = A.reduce("1m", n=sj.count()), rows(-3_000_000, 10, 20, 290)
    new = {"new": B.reduce("1m", n=sj.count()), "asof": sj.join(A, B, asof=True, how="left")}
    async with sj.in_memory(job(old=old), now=NOW, parallelism=parallelism) as topics:
        await topics.cluster.create("b", 1)
        await topics.send("b", [] if files else past)
        await topics.send("a", rows(10, 400))
        inputs = {"b": [pl.DataFrame(past), "kafka://memory/b"]} if files else {}
        await topics.restart(job(old=old, **new), crash=crash, inputs=inputs)
        await topics.send("a", rows(410))
        await topics.advance("10m")
        await topics.send("b", rows(30))
        await topics.send("a", rows(415))
        assert standing(topics, "new", "n") == [(1,), (1,), (3,)]
        assert standing(topics, "old", "n") == [(1,), (3,)]
        assert standing(topics, "asof", "a_v", "b_v") == [(410, 290), (415, 290)]
        assert topics.rejects() == []


async def test_a_looser_filter_behind_a_join_finds_the_stored_rows():
    joined = sj.join(A, B, within="30s")
    async with sj.in_memory(job(out=joined.filter(pl.col("a_v") > 15)), now=NOW) as topics:
        await topics.send("a", rows(10, 20))
        await topics.restart(job(out=joined.filter(pl.col("a_v") > 5)))
        await topics.send("b", rows(21))
        assert found(topics, "out", "a_v") == [(10,), (20,)]


@pytest.mark.parametrize(
    ("window", "expected"), [("5m", [None, 310_000]), ("all", [190_000, 500_000])]
)
async def test_a_later_window_never_mixes_an_aggregates_definitions(window, expected):
    def totals(value):
        minutes = A.reduce("1m", s=sj.sum(value)).with_columns(t=pl.col("s") + 0)
        return job(out=minutes.reduce(window, slide="5m", t=sj.sum("t"), n=sj.count()))

    async with sj.in_memory(totals(V), now=NOW) as topics:
        await topics.send("a", rows(10, 130))
        await topics.restart(totals(V * 1_000), accept_changes=True)
        await topics.send("a", rows(190, 310))
        await topics.advance("20m")
        assert [row["t"] for row in topics.rows("out")] == expected
        assert topics.rows("out")[0]["n"] == 3


async def test_a_total_that_is_removed_and_added_again_starts_from_nothing(monkeypatch):
    monkeypatch.setattr(store, "_SMALL_HOT_BYTES", 0)

    def totals(**more):
        return job(out=A.reduce("all", slide="1row", n=sj.count(), **more))

    async with sj.in_memory(totals(s=sj.sum("v")), now=NOW, accept_changes=True) as topics:
        await topics.send("a", rows(10))
        await topics.advance("10m")
        await topics.restart(totals())
        await topics.restart(totals(s=sj.sum("v")))
        await topics.send("a", rows(1_000))
        await topics.advance("30m")
        assert found(topics, "out", "n", "s") == [(1, 10), (2, 1_000)]


async def test_a_signal_never_reaches_back_to_an_aggregate_that_has_changed():
    def changes(value):
        minutes = A.reduce("1m", s=sj.sum(value), n=sj.count())
        return job(out=minutes.with_columns(d=sj.diff("s"), m=sj.diff("n")))

    async with sj.in_memory(changes(V), now=NOW) as topics:
        await topics.send("a", rows(10, 70, 200))
        await topics.restart(changes(V * 1_000), accept_changes=True)
        await topics.send("a", rows(250, 251, 310))
        await topics.advance("20m")
        found = [(row["d"], row["m"]) for row in topics.rows("out")]
        assert found == [(None, None), (60, 0), (None, 0), (None, 1), (-191_000, -1)]


async def test_a_signal_that_is_removed_and_added_again_starts_from_nothing(monkeypatch):
    monkeypatch.setattr(store, "_SMALL_HOT_BYTES", 0)

    def earlier(**more):
        return job(out=A.with_columns(d=sj.diff("v"), **more))

    async with sj.in_memory(earlier(last=sj.lag("v")), now=NOW, accept_changes=True) as topics:
        await topics.send("a", rows(10))
        await topics.advance("10m")
        await topics.restart(earlier())
        await topics.restart(earlier(last=sj.lag("v")))
        await topics.send("a", rows(1_000))
        await topics.advance("30m")
        assert [(r["d"], r["last"]) for r in topics.rows("out")] == [(None, None), (990, None)]


@pytest.mark.parametrize("cold", [False, True])
async def test_the_rows_that_a_join_holds_follow_an_aggregates_name_and_meaning(cold, monkeypatch):
    monkeypatch.setattr(store, "_SMALL_HOT_BYTES", 0 if cold else 1 << 30)

    def joined(**aggregates):
        return job(out=sj.join(A.reduce("1m", **aggregates), B, within="3m"))

    before = joined(x=sj.sum("v"), y=sj.count(), z=sj.max("v"))
    async with sj.in_memory(before, now=NOW, accept_changes=True) as topics:
        await topics.send("a", rows(10, 20, 200))
        await topics.send("b", rows(200, k="other"))
        await topics.restart(joined(y=sj.sum("v"), count=sj.count(), z=sj.min("v")))
        await topics.send("b", rows(210))
        assert found(topics, "out", "a_x", "a_y", "a_count", "a_z") == [(None, 30, 2, None)]


async def test_results_that_wait_to_be_final_are_not_lost_in_an_edit(tmp_path):
    def minutes(output, **timing):
        return sj.Job("edited", {output: A.reduce("1m", s=sj.sum("v"))}, **timing)

    files = f"{tmp_path}/*.jsonl"
    async with sj.in_memory(minutes("out"), now=NOW, outputs={"out": files}) as topics:
        await topics.send("a", rows(10, 70, 200))
        await topics.send("a", rows(20))
        with pytest.raises(sj.JobError, match="holds results of its output out"):
            await topics.restart(minutes("renamed"), outputs={"renamed": files})
        await topics.restart(minutes("out", correct_for="0"), outputs={"out": files})
        await topics.send("a", rows(400))
    written = [row["s"] for path in tmp_path.glob("*.jsonl") for row in parse(path.read_text())]
    assert sorted(written) == [30, 70, 200]


async def test_a_new_fuse_does_not_know_its_sensors_in_a_window_that_began_before_it():
    old = A.reduce("1m", n=sj.count())
    fused = sj.fuse(A, sensor="s", value="v", window="1m", order="reduce-merge")
    async with sj.in_memory(job(old=old), now=NOW) as topics:
        await topics.send("a", rows(10, s="one"))
        await topics.restart(job(old=old, fused=fused))
        await topics.send("a", rows(20, 70, s="one"))
        await topics.advance("10m")
        assert standing(topics, "fused", "value", "sensors") == [(70, 1), (None, None)]


def test_an_aggregate_may_still_be_named_id():
    stream = A.reduce("1m", id=sj.first("v"), n=sj.count())
    assert stream.collect(rows(3)).columns[-2:] == ["id", "n"]
    with pytest.raises(sj.JobError, match="two steps have the id 'x'"):
        job(out=A.drop_duplicates(id="x").drop_duplicates(id="x"))


JOB = """
import streamjoin as sj
readings = sj.source("{name}.in", key="k", time="ts")
minutes = readings.reduce("1m", n=sj.count(){more})
job = sj.Job("{name}", {{"{name}": minutes}}, lateness="0s", idle="1s")
"""


def test_a_dry_run_tells_and_two_workers_are_upgraded_in_turn(broker, unique, tmp_path):
    create_topic(broker, f"{unique}.in", 2)
    calls = {}
    for version, more in ("old", ""), ("new", ', total=sj.sum("v")'):
        (path := tmp_path / f"{version}.py").write_text(JOB.format(name=unique, more=more))
        calls[version] = "run", path, "--brokers", broker.address, "--parallelism", 2
    assert "new: reduce" in cli(*calls["old"], "--dry-run").stdout

    def send(*seconds):
        produce(
            broker, f"{unique}.in", [row for k in "wxyz" for row in rows(*seconds, k=k)], key="k"
        )

    send(10, 70)
    workers = [spawn(*calls["old"]) for _ in range(2)]
    try:
        wait_until(lambda: len(consume(broker, unique)) >= 4)
        told = cli(*calls["new"], "--dry-run").stdout
        assert "kept: reduce" in told and "new: sum(v)" in told and "dropped" not in told
        for turn in range(2):
            workers[turn].terminate()
            assert workers[turn].wait(60) == 0
            workers.append(spawn(*calls["new"]))
        send(130, 140, 190)
        wait_until(lambda: len(consume(broker, unique)) >= 12)
    finally:
        for worker in workers:
            worker.terminate()
            worker.wait(60)
    results = [(r["window_start"] - T, r["n"], r.get("total")) for r in consume(broker, unique)]
    assert (
        sorted(results)[:12]
        == [(0, 1, None)] * 4 + [(60_000, 1, None)] * 4 + [(120_000, 2, 270)] * 4
    )


def whole(column):
    coded = sj.source("a", key="k", time="ts", columns={"code": str})
    return coded.with_columns(number=pl.col(column).cast(pl.Int64)).reduce("1m", n=sj.count())


def coded(count, **fields):
    return [{"k": "?", "ts": T, **fields}] * count


@pytest.mark.parametrize("how", [{}, {"crash": True}, {"parallelism": 2}])
async def test_bad_rows_after_a_restart_are_not_taken_for_a_mistake_in_the_job(how):
    async with sj.in_memory(job(out=whole("code")), partitions=2, now=NOW) as topics:
        await topics.send("a", coded(1, code="1"), partition=0)
        await topics.restart(**how)
        await topics.send("a", [{"noise": 1}] * 1_000, partition=1)
        await topics.send("a", coded(1_000, code="?"), partition=1)
        await topics.restart(crash=True)
        assert len(topics.rejects()) == 2_000


async def test_an_expression_that_an_edit_brings_is_still_checked():
    with pytest.raises(sj.JobError, match="each of the first 1,000 rows"):
        async with sj.in_memory(job(out=whole("code")), now=NOW) as topics:
            await topics.send("a", coded(1, code="1"))
            await topics.restart(job(out=whole("k")))
            await topics.send("a", coded(1_000, code="1"))


async def test_an_edit_is_logged_once(caplog):
    caplog.set_level("INFO", "streamjoin")
    async with sj.in_memory(job(out=A.presence("1m")), now=NOW) as topics:
        await topics.restart(job(out=A.reduce("1m", n=sj.count())), accept_changes=True)
    [told] = [each for each in caplog.messages if "presence" in each]
    assert "is now reduce" in told and "drops the state of presence" in told
