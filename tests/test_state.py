"""State tables against a list of rows, and joins that spill against those that do not."""

import random
from decimal import Decimal

import duckdb
import numpy as np
import polars as pl
import pytest

import streamjoin as sj
from streamjoin.data.batch import KEY, TIME, Batch
from streamjoin.operators.join.tables import MESSAGE_KEY, Table
from streamjoin.state.budget import Budget
from streamjoin.state.history import History, Ranges
from streamjoin.state.store import StateStore
from streamjoin.state.table import Lookup, key_spans, time_stops
from streamjoin.windows.durations import END, START
from tests.driver import budget_for
from tests.support import T


def tiny(limit=1):
    budget = Budget(limit)
    budget.segment_bytes, budget.piece_bytes = 4_000, 1_000
    return StateStore(budget)


def frame(rows):
    return pl.DataFrame(rows, {KEY: pl.String, TIME: pl.Int64, "n": pl.Int64}, orient="row")


def rows_of(found):
    return [] if found is None else found.rows()


@pytest.mark.parametrize("seed", range(6))
def test_a_table_holds_what_a_list_would(seed):
    rng, store = random.Random(seed), tiny([1, 1 << 30][seed % 2])
    table, model, keys = store.table("t"), [], [2, 30, 2_000][seed % 3]
    for turn in range(150):
        times = [turn + rng.randrange(40) for _ in range(rng.randrange(60))]
        new = [
            (f"a long sensor name {rng.randrange(keys)}", t, 100 * turn + n)
            for n, t in enumerate(times)
        ]
        table.append(frame(new))
        model += new
        table.compact()
        table.catch_up()
        asked = [
            (
                f"a long sensor name {rng.randrange(keys)}",
                low := rng.randrange(turn + 40),
                low + rng.randrange(9),
            )
            for _ in range(rng.randrange(1, 6))
        ]
        names, lows, highs = zip(*asked, strict=True)
        found = table.of_keys(Lookup(pl.Series(names), np.array(lows), np.array(highs)))
        expected = [r for r in model if any(k == r[0] and a <= r[1] < b for k, a, b in asked)]
        taking = rng.random() < 0.5
        got = rows_of(found.take() if taking else found.read())
        # Sorting by key and time alone shows that ties have kept their order.
        assert sorted(got, key=lambda row: row[:2]) == sorted(expected)
        model = [row for row in model if not (taking and row in expected)]
        assert table.earliest() == min((row[1] for row in model), default=END) or turn > 100
        assert table.latest() == max((row[1] for row in model), default=START)
        if turn >= 100:
            table.expire(turn - 90)
            model = [row for row in model if row[1] >= turn - 90]
    assert len(table.runs) < 40
    assert all(each.is_spilled != seed % 2 for each in table.segments())
    pieces = [rows_of(table.between(keys=span).take()) for span in key_spans([table])]
    assert sorted(row for piece in pieces for row in piece) == sorted(model)
    assert sum(len({row[0] for row in piece}) for piece in pieces) == len({r[0] for r in model})
    assert keys == 2 or max(map(len, pieces)) < len(model) / 4


def test_a_table_by_time_is_released_in_order_and_in_pieces():
    rng, table = random.Random(0), tiny().table("t", by_key=False)
    rows = [("k", rng.randrange(5_000), n) for n in range(3_000)]
    for at in range(0, len(rows), 100):
        table.append(frame(rows[at : at + 100]))
        table.compact()
    pieces = [rows_of(table.between(high=stop).take()) for stop in time_stops([table], END)]
    assert [row for piece in pieces for row in sorted(piece)] == sorted(rows)
    assert max(map(len, pieces)) < 100 and not table


def test_expired_segments_are_dropped_whole():
    table = tiny().table("t")
    for hour in range(5):
        table.append(frame([(f"k{n}", 60 * hour + n, n) for n in range(60)]))
    table.expire(150)
    assert min(each.earliest for each in table.segments()) >= 120
    assert table.between().read()[TIME].sort().to_list() == list(range(150, 300))


def test_every_type_comes_back_from_disk_and_columns_may_come_and_go():
    table = tiny().table("t")
    values = {
        "": pl.Series([1 << 100], dtype=pl.Int128),
        "nested": pl.Series(
            [{"a": [1], "b": "a text that is not short"}],
            dtype=pl.Struct({"a": pl.List(pl.Int128), "b": pl.String}),
        ),
        "kind": pl.Series(["on"], dtype=pl.Enum(["off", "on"])),
        "label": pl.Series(["x"], dtype=pl.Categorical),
        "price": pl.Series([Decimal("1.50")]),
        "state": pl.Series([[1.0, 2.0]], dtype=pl.Array(pl.Float64, 2)),
        "at": pl.Series([1]).cast(pl.Datetime("ns", "Asia/Kolkata")),
        "nothing": pl.Series([None]),
    }
    rows = pl.DataFrame({KEY: ["k"], TIME: [1]} | values)
    table.append(rows)
    back = table.between().read()
    assert (back.schema, back.rows()) == (rows.schema, rows.rows())
    table.append(frame([("k", 2, 7)]))
    assert table.between().read().select("n", "kind").rows() == [(None, "on"), (7, None)]


@pytest.mark.parametrize("seed", range(8))
def test_a_join_table_holds_each_message_keys_last_row(seed):
    rng, table, model = random.Random(seed), Table(StateStore(budget_for(seed)), "table 0"), {}
    for turn in range(40):
        updates = [
            (f"m{rng.randrange(25)}", rng.choice([None, *"abcdefg"]), 100 * turn + n)
            for n in range(rng.randint(1, 9))
        ]
        for message, key, n in updates:
            model[message] = key, n
        rows = pl.DataFrame(
            updates, {MESSAGE_KEY: pl.String, "k": pl.String, "n": pl.Int64}, orient="row"
        )
        table.update(
            Batch(rows, np.zeros(len(rows), np.int64), np.empty((len(rows), 0)), rows["k"])
        )
        if rng.random() < 0.4:
            table.evict()
        keys = pl.Series(rng.choices("abcdefgh", k=4))
        held = table.holding(keys)
        found = [
            pair
            for which, numbers in held.look_up(keys)
            for pair in zip(which, held.take(numbers)["n"], strict=True)
        ]
        assert found == sorted(
            (i, n) for i, k in enumerate(keys) for key, n in model.values() if key == k
        )


def test_a_lookup_meets_no_replaced_row():
    table = Table(StateStore(), "table 0")
    rows = pl.DataFrame({MESSAGE_KEY: "m", "k": "k", "n": range(20_000)})
    table.update(Batch(rows, np.zeros(len(rows), np.int64), np.empty((len(rows), 0)), rows["k"]))
    ((which, numbers),) = table.hot.look_up(pl.Series(["k"] * 5_000))
    assert (len(which), set(numbers)) == (5_000, {19_999})


def shuffled(rows, seed):
    rng = np.random.default_rng(seed)
    times = T + rng.permutation(rows) * 10
    return pl.DataFrame({"k": rng.integers(rows // 3, size=rows), "ts": times, "n": range(rows)})


@pytest.mark.parametrize(
    ("window", "condition"),
    [({"within": "100s"}, "AND abs(a.ts - b.ts) <= 100000"), ({}, "")],
    ids=["within", "bounded"],
)
def test_files_in_any_order_join_beyond_the_budget(window, condition, tmp_path):
    a, b = shuffled(150_000, 1), shuffled(150_000, 2)
    for name, rows in (("a", a), ("b", b)):
        rows.write_parquet(tmp_path / f"{name}.parquet", row_group_size=10_000)
    sources = [sj.source(name, key="k", time="ts") for name in "ab"]
    sj.Job("j", {"out": sj.join(*sources, how="full", **window)}).run(
        inputs={name: tmp_path / f"{name}.parquet" for name in "ab"},
        outputs={"out": tmp_path / "out.parquet"},
        max_state=2_000_000,
        spill_dir=tmp_path / "spill",
    )
    expected = duckdb.sql(
        f"SELECT a.n a_n, b.n b_n FROM a FULL JOIN b ON a.k = b.k {condition}"
    ).pl()
    actual = pl.read_parquet(tmp_path / "out.parquet").select("a_n", "b_n")
    assert actual.sort(pl.all()).equals(expected.sort(pl.all()))
    assert list((tmp_path / "spill").iterdir()) == []


def test_a_history_that_is_saved_and_restored_while_it_packs_a_chunk_has_each_row_once():
    """As a join does with its tables' versions, whenever it tidies or is corrected."""
    history = History(StateStore(), "past", chunk_bytes=100)
    rows = pl.DataFrame({KEY: ["k"] * 50, TIME: range(50)})
    history.add(rows)
    history.restore(history.save())
    assert history.read(Ranges(pl.Series(["k"]))).equals(rows)
